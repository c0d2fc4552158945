//! What a loop lends to the actor that it is running.

use std::any::Any;
use std::collections::VecDeque;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::Waker;

use super::buffers::Buffers;
use super::time_budget::TimeBudget;
use super::timers::Timers;
use super::{Identity, LoopHandle, Wake};
use crate::arena::Id;
use crate::driver::{Poller, Ready, Time};
use crate::panic;
use crate::pool::StagedJobs;
use crate::shutdown::LoopShutdown;

/// An actor, as its loop sees it.
pub(crate) trait AnyActor {
    /// Returns false when the actor has ended. It never panics.
    fn run(&mut self, event: Event, local: &mut LoopLocal) -> bool;
    /// The same for `Wake::Mail`, which is worth a path of its own.
    fn run_mail(&mut self, local: &mut LoopLocal) -> bool;
    fn blocks_shutdown(&self, local: &LoopLocal) -> bool;
    /// Whether it has run `stopped`.
    fn has_stopped(&self) -> bool;
    fn identity(&self) -> &Identity;
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    Wake(Wake),
    /// Its socket raised an event.
    Ready(Ready),
    /// It is in the list of sockets to read.
    Read,
    /// It is in the list of handshakes to go on with.
    Handshake,
    /// It called `flush_later` during this turn, which is now ending.
    Flush,
    Timer(TimerKind),
    /// It may free the buffers that it is not using.
    Trim,
    /// The poller was rebuilt.
    Register,
    ShutdownBegins,
    /// A shutdown has moved on, or polls its blockers.
    Shutdown,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum TimerKind {
    User(Id),
    Request(Id),
    Socket,
    Stage,
    Restart,
    StopWork,
}

pub(super) enum Due {
    Timer(Id, TimerKind),
    Waker(Waker),
}

pub(crate) struct LoopLocal {
    pub shared: Arc<LoopHandle>,
    /// What the layer above shares among this loop's actors.
    pub system: Box<dyn Any>,
    pub budget: TimeBudget,
    pub buffers: Buffers,
    pub shutdown: LoopShutdown,
    /// Sockets that may have input. The poller will not tell of it again.
    pub readable: VecDeque<Id>,
    /// A handshake costs a millisecond, so these wait apart from the sockets that are open.
    pub handshakes: VecDeque<Id>,
    /// What its connections have taken of the memory budget, or given back, and not yet settled.
    pub memory_change: isize,
    pub unflushed: VecDeque<Id>,
    pub untrimmed: Vec<Id>,
    pub last_closures: Vec<Box<dyn FnOnce()>>,
    pub staged_jobs: StagedJobs,
    pub(super) timers: Timers<Due>,
    pub(super) poller: Box<dyn Poller>,
    /// By slot, each with its serial. A running actor is out of the table.
    actors: Vec<Option<(u32, Box<dyn AnyActor>)>>,
}

impl LoopLocal {
    pub(super) fn new(shared: Arc<LoopHandle>, poller: Box<dyn Poller>) -> Self {
        Self {
            budget: TimeBudget::new(shared.clone()),
            shared,
            system: Box::new(()),
            buffers: Buffers::default(),
            shutdown: LoopShutdown::default(),
            readable: VecDeque::new(),
            handshakes: VecDeque::new(),
            memory_change: 0,
            unflushed: VecDeque::new(),
            untrimmed: Vec::new(),
            last_closures: Vec::new(),
            staged_jobs: StagedJobs::default(),
            timers: Timers::default(),
            poller,
            actors: Vec::new(),
        }
    }

    pub fn adopt(&mut self, key: Id, actor: Box<dyn AnyActor>) {
        let slot = key.slot as usize;
        if self.actors.len() <= slot {
            self.actors.resize_with(slot + 1, || None);
        }
        self.actors[slot] = Some((key.serial, actor));
    }

    pub fn register(&mut self, socket: RawFd, key: Id) -> io::Result<()> {
        self.poller.register(socket, key.into())
    }

    pub fn deregister(&mut self, socket: RawFd) -> io::Result<()> {
        self.poller.deregister(socket)
    }

    pub fn watch_room(&mut self, socket: RawFd, key: Id, watch: bool) -> io::Result<()> {
        self.poller.watch_room(socket, key.into(), watch)
    }

    pub fn set_timer(&mut self, at: Time, key: Id, timer_id: TimerKind) -> Id {
        self.timers.insert(at, Due::Timer(key, timer_id))
    }

    pub fn wake_at(&mut self, at: Time, waker: Waker) -> Id {
        self.timers.insert(at, Due::Waker(waker))
    }

    pub fn cancel_timer(&mut self, timer_id: Id) {
        self.timers.cancel(timer_id);
    }

    /// Returns `None` for an actor that has ended or is running.
    pub fn get_actor(&self, key: Id) -> Option<&dyn AnyActor> {
        let (serial, actor) = self.actors.get(key.slot as usize)?.as_ref()?;
        (*serial == key.serial).then_some(&**actor)
    }

    #[inline(always)]
    pub fn dispatch(&mut self, key: Id, event: Event) {
        let slot = key.slot as usize;
        let Some(entry) = self.actors.get_mut(slot) else { return };
        let Some((serial, mut actor)) = entry.take_if(|(serial, _)| *serial == key.serial) else {
            return;
        };
        let alive = match event {
            Event::Wake(Wake::Mail) => actor.run_mail(self),
            _ => actor.run(event, self),
        };
        if alive {
            self.actors[slot] = Some((serial, actor));
        } else {
            panic::discard(actor);
        }
    }

    pub fn broadcast(&mut self, event: Event) {
        for slot in 0..self.actors.len() {
            if let Some((serial, _)) = self.actors[slot] {
                self.dispatch(Id { slot: slot as u32, serial }, event);
                self.budget.tick(&mut 0);
            }
        }
    }
}
