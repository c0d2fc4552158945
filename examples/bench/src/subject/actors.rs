//! Mail, asks, spawns and timers.

use anyhow::{Result, ensure};
use pinloop::{Actor, Addr, Context, Exit, Loops, Outcome, Reply, Runtime, Timer};

use crate::common::workload::{
    BATCH_SIZE, Measurement, OrderChecker, Sequenced, TIMEOUT, measure, send_from_threads,
};
use crate::common::{Options, WORKER_COUNT};

/// The most messages that one callback sends. No pause ends it while the receiver keeps up.
const SEND_LIMIT: u64 = 10_000;

/// Starts a runtime, and returns it with a handle for each loop.
pub fn start_runtime(loop_count: usize) -> Result<(Runtime, Vec<Loops>)> {
    let runtime = Runtime::builder().loops(loop_count).workers(WORKER_COUNT).build()?;
    let loops = runtime.each().collect();
    Ok((runtime, loops))
}

/// Waits for an actor to stop, and fails unless it stops cleanly.
pub fn join_actor<M: Send + 'static>(addr: &Addr<M>) -> Result<()> {
    let exit = addr.join(TIMEOUT)?;
    ensure!(exit.is_clean(), exit);
    Ok(())
}

/// Times an actor on `target` that does `count` operations and then stops.
pub fn measure_actor<A: Actor>(
    target: &Loops,
    count: u64,
    make: impl FnOnce() -> A + Send + 'static,
) -> Result<Measurement> {
    measure(count, || join_actor(&target.spawn(make)?))
}

pub fn send_local(_: &Options, count: u64) -> Result<Measurement> {
    let (runtime, _) = start_runtime(1)?;
    measure_actor(&runtime, count, move || PingPong { peer: None, count })
}

pub fn send_across_loops(_: &Options, count: u64) -> Result<Measurement> {
    let (_runtime, loops) = start_runtime(2)?;
    let receiver = loops[1].spawn(move || Receiver(OrderChecker::new(count)))?;
    let addr = receiver.clone();
    measure(count, || {
        loops[0].spawn(move || Producer::new(count, move |n| addr.send((0, n)).is_ok()))?;
        join_actor(&receiver)
    })
}

pub fn send_from_plain_threads(_: &Options, count: u64) -> Result<Measurement> {
    let (runtime, _) = start_runtime(1)?;
    let receiver = runtime.spawn(move || Receiver(OrderChecker::new(count)))?;
    measure(count, || {
        send_from_threads(count, |message| receiver.send(message).expect("the receiver is alive"));
        join_actor(&receiver)
    })
}

pub fn ask_local(_: &Options, count: u64) -> Result<Measurement> {
    measure_asks(1, count)
}

pub fn ask_across_loops(_: &Options, count: u64) -> Result<Measurement> {
    measure_asks(2, count)
}

fn measure_asks(loop_count: usize, count: u64) -> Result<Measurement> {
    let (_runtime, loops) = start_runtime(loop_count)?;
    let adder = loops[loop_count - 1].spawn(|| Adder)?;
    measure_actor(&loops[0], count, move || Asker { adder, sent: 0, count })
}

pub fn spawn_actors(_: &Options, count: u64) -> Result<Measurement> {
    let (runtime, _) = start_runtime(1)?;
    measure_actor(&runtime, count, move || Parent::new(count))
}

pub fn retain_actors(_: &Options, count: u64) -> Result<Measurement> {
    let (runtime, _) = start_runtime(1)?;
    measure(count, || {
        let mut actors = Vec::with_capacity(count as usize);
        for n in 0..count {
            let adder = runtime.spawn(|| Adder)?;
            ensure!(adder.ask(TIMEOUT, |reply| (n, reply))? == n + 1, "wrong reply to {n}");
            actors.push(adder);
        }
        Ok(actors)
    })
}

pub fn cancel_timers(_: &Options, count: u64) -> Result<Measurement> {
    let (runtime, _) = start_runtime(1)?;
    measure_actor(&runtime, count, move || Timers { timers: Vec::new(), remaining: count })
}

/// Returns a counter to its peer, one higher. The first of a pair spawns the second.
struct PingPong {
    peer: Option<Addr<u64>>,
    count: u64,
}

impl Actor for PingPong {
    type Message = u64;

    fn started(&mut self, cx: &mut Context<Self>) {
        if self.peer.is_none() {
            let second = Self { peer: Some(cx.addr()), count: self.count };
            self.peer = cx.here().spawn(|| second).ok();
            // `count` is even, so the first actor gets the last message.
            self.message(0, cx);
        }
    }

    fn message(&mut self, n: u64, cx: &mut Context<Self>) {
        match &self.peer {
            Some(peer) if n < self.count => peer.send(n + 1).expect("the peer is alive"),
            _ => {
                assert_eq!(n, self.count);
                cx.stop();
            }
        }
    }
}

/// Calls `send` with each of `0..count`, while it is not paused.
pub struct Producer<F> {
    sent: u64,
    count: u64,
    send: F,
}

impl<F: Fn(u64) -> bool> Producer<F> {
    pub fn new(count: u64, send: F) -> Self {
        Self { sent: 0, count, send }
    }
}

impl<F: Fn(u64) -> bool + 'static> Actor for Producer<F> {
    type Message = ();

    fn started(&mut self, cx: &mut Context<Self>) {
        self.resumed(cx);
    }

    fn resumed(&mut self, cx: &mut Context<Self>) {
        let end = self.count.min(self.sent + SEND_LIMIT);
        while self.sent < end {
            if cx.is_paused() {
                return;
            }
            assert!((self.send)(self.sent), "message {} was refused", self.sent);
            self.sent += 1;
        }
        if self.sent < self.count {
            cx.addr().send(()).expect("this actor is alive");
        }
    }

    fn message(&mut self, (): (), cx: &mut Context<Self>) {
        self.resumed(cx);
    }
}

pub struct Receiver(pub OrderChecker);

impl Actor for Receiver {
    type Message = Sequenced;

    fn message(&mut self, message: Sequenced, cx: &mut Context<Self>) {
        if self.0.check_message(message) {
            cx.stop();
        }
    }
}

type AddOne = (u64, Reply<u64>);

pub struct Adder;

impl Actor for Adder {
    type Message = AddOne;

    fn message(&mut self, (n, reply): AddOne, _: &mut Context<Self>) {
        reply.send(n + 1);
    }
}

struct Asker {
    adder: Addr<AddOne>,
    sent: u64,
    count: u64,
}

impl Actor for Asker {
    type Message = Outcome<u64>;

    fn started(&mut self, cx: &mut Context<Self>) {
        self.message(Ok(0), cx);
    }

    fn message(&mut self, outcome: Outcome<u64>, cx: &mut Context<Self>) {
        assert_eq!(outcome, Ok(self.sent));
        if self.sent == self.count {
            return cx.stop();
        }
        cx.ask(&self.adder, TIMEOUT, |reply| (self.sent, reply));
        self.sent += 1;
    }
}

/// Replies once, and stops.
struct Child;

impl Actor for Child {
    type Message = AddOne;

    fn message(&mut self, (n, reply): AddOne, cx: &mut Context<Self>) {
        reply.send(n + 1);
        cx.stop();
    }
}

/// Spawns, asks and watches children, [`BATCH_SIZE`] at a time.
pub struct Parent {
    /// Two for each child: its reply and its exit.
    remaining_events: u64,
}

impl Parent {
    pub fn new(child_count: u64) -> Self {
        Self { remaining_events: 2 * child_count }
    }

    fn count_event(&mut self, cx: &mut Context<Self>) {
        self.remaining_events -= 1;
        if self.remaining_events == 0 {
            cx.stop();
        } else if self.remaining_events.is_multiple_of(2 * BATCH_SIZE) {
            self.started(cx);
        }
    }

    fn check_reply(&mut self, outcome: Outcome<u64>, cx: &mut Context<Self>) {
        assert_eq!(outcome, Ok(1));
        self.count_event(cx);
    }
}

impl Actor for Parent {
    type Message = Exit;

    fn started(&mut self, cx: &mut Context<Self>) {
        for _ in 0..BATCH_SIZE {
            let child = cx.here().spawn(|| Child).expect("the runtime is running");
            cx.watch(&child, |exit| exit);
            cx.ask_then(&child, TIMEOUT, |reply| (0, reply), Self::check_reply);
        }
    }

    fn message(&mut self, exit: Exit, cx: &mut Context<Self>) {
        assert!(exit.is_clean(), "a child failed: {exit}");
        self.count_event(cx);
    }
}

struct Timers {
    timers: Vec<Timer>,
    remaining: u64,
}

impl Actor for Timers {
    type Message = ();

    fn started(&mut self, cx: &mut Context<Self>) {
        self.message((), cx);
    }

    fn message(&mut self, (): (), cx: &mut Context<Self>) {
        if self.remaining == 0 {
            return cx.stop();
        }
        self.timers.extend((0..BATCH_SIZE).map(|_| cx.after(TIMEOUT, ())));
        for timer in self.timers.drain(..) {
            assert!(cx.cancel(timer));
        }
        self.remaining -= BATCH_SIZE;
        cx.addr().send(()).expect("this actor is alive");
    }
}
