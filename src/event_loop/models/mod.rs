//! loom runs the cross-thread handshakes through their interleavings. A lost wake-up or resume
//! shows as a deadlock.
//!
//! ```sh
//! RUSTFLAGS='--cfg loom' cargo test -p pinloop --lib --target-dir target/loom models
//! ```
//!
//! The inbox, mailbox, receiver, queue level and origin are the real ones. The poller is a stand-in, and
//! so is the code that calls them in a turn, since loom's threads share their thread-locals.

mod mail;
mod pool;
mod pressure;
mod wake_up;

use std::sync::{Arc, Mutex};
use std::task::{self, Waker};
use std::time::Instant;

use loom::sync::Notify;
use loom::thread::{self, JoinHandle};

use super::{DeadLetter, Identity, LoopHandle, Signal, Wake};
use crate::driver::{Clock, Time};
use crate::error::Exit;
use crate::limits::{Capacity, Limits};
use crate::mail::{Addr, Item, Mailbox, Receiver, Run};
use crate::pressure::{Entry, Kind, Load, Origin, thread_context};
use crate::sync::channel;

/// The most forced switches of thread in one run. `LOOM_MAX_PREEMPTIONS` overrides it.
const PREEMPTIONS: usize = 3;

fn model(run: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(PREEMPTIONS);
    builder.check(run);
}

/// What a thread sleeps on. Like a poller, it remembers a wake-up that came before the wait.
#[derive(Clone, Default)]
struct Bed(Arc<Bell>);

#[derive(Default)]
struct Bell(Notify);

impl Bed {
    fn waker(&self) -> Waker {
        self.0.clone().into()
    }

    fn sleep(&self) {
        self.0.0.wait();
    }
}

impl task::Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

/// A loop with one idle actor, which writes down the numbers that it is sent.
struct Loop {
    loop_handle: Arc<LoopHandle>,
    inbox: channel::Receiver<Signal>,
    bed: Bed,
    mail: Receiver<u8>,
    handled: Vec<u8>,
    dead: Arc<Mutex<Vec<u8>>>,
    stopped: bool,
}

impl Loop {
    fn new(mailbox: Capacity) -> Self {
        let (bed, dead) = (Bed::default(), Arc::new(Mutex::new(Vec::new())));
        let observer = {
            let dead = dead.clone();
            move |letter: DeadLetter| dead.lock().unwrap().push(*letter.message.downcast().unwrap())
        };
        let (loop_handle, inbox) =
            LoopHandle::new(("loop", 0), clock(), bed.waker(), mailbox, Some(Arc::new(observer)));
        let limits = Arc::new(Limits { mailbox, ..Limits::default() });
        let mail = Receiver::new(Identity::new(&loop_handle, "actor", false, &limits, None), false);
        let this =
            Self { loop_handle, inbox, bed, mail, handled: Vec::new(), dead, stopped: false };
        this.mail.unpark();
        this
    }

    fn mailbox(&self) -> Arc<Mailbox<u8>> {
        self.mail.mailbox.clone()
    }

    /// Turns until `done`, giving the actor at most `cap` messages a run.
    fn turn_until(&mut self, cap: usize, done: impl Fn(&Self) -> bool) {
        while !done(self) {
            if self.loop_handle.inbox.may_sleep(&self.inbox) {
                self.bed.sleep();
                self.loop_handle.inbox.woke();
            }
            let signals: Vec<_> = self.inbox.try_iter().take(self.inbox.len()).collect();
            let count = |expected| {
                signals
                    .iter()
                    .filter(|it| matches!(it, Signal::Wake(_, wake) if *wake == expected))
                    .count()
            };
            (0..count(Wake::Publishes))
                .for_each(|_| self.loop_handle.deliver_publishes(&mut || false));
            match count(Wake::Mail) {
                0 => {}
                1 => self.run(cap),
                _ => panic!("an actor was made runnable twice"),
            }
        }
    }

    fn run(&mut self, cap: usize) {
        let recheck = match self.mail.begin() {
            Run::Lone(number, _) => return self.handled.push(number),
            Run::Batch(recheck) => recheck,
        };
        let mut load = Load::default();
        while load.items < cap
            && !self.stopped
            && let Some(item) = self.mail.next()
        {
            match item {
                Item::Message(number, weight) => {
                    load += Load::item(weight as usize);
                    self.handled.push(number);
                }
                Item::From(origin) => self.mail.origin = origin,
                Item::Stop(_) => self.stopped = true,
                _ => {}
            }
        }
        self.mail.finish(recheck, load);
        if self.stopped {
            self.mail.close(&Exit::Stopped);
            self.mail.retire(Exit::Stopped);
        }
    }

    fn dead(&self) -> Vec<u8> {
        self.dead.lock().unwrap().clone()
    }
}

fn clock() -> Clock {
    Clock::new(Instant::now(), Time::default)
}

/// Sends as a callback on another loop does, and returns the numbers that were refused.
/// It uses the thread-locals, so a model can have only one.
fn sender(to: &Loop, numbers: &'static [u8]) -> JoinHandle<Vec<u8>> {
    let addr = Addr::new(to.mailbox());
    thread::spawn(move || {
        let _scope = thread_context::scope(Entry::Inside);
        thread_context::enter(&Origin::new(Kind::Producer), 0);
        let refusals = numbers.iter().filter_map(|&number| addr.send(number).err());
        refusals.map(|refused| refused.message).collect()
    })
}
