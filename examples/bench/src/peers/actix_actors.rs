//! actix. One-way mail uses `do_send`, its fastest method, which ignores the mailbox's capacity.

use actix::{Actor, ActorContext, Addr, Arbiter, AsyncContext, Context, Handler, Message, System};
use anyhow::{Result, ensure};
use flume::Sender;

use crate::common::Options;
use crate::common::workload::{
    BATCH_SIZE, Measurement, OrderChecker, Sequenced, measure, send_from_threads,
};

pub fn send_local(_: &Options, count: u64) -> Result<Measurement> {
    measure_task(count, async move {
        let (done, finished) = flume::bounded(1);
        let first = PingPong::create(|cx| {
            let second = PingPong { peer: cx.address(), count, done: done.clone() };
            PingPong { peer: second.start(), count, done }
        });
        first.do_send(Counter(1));
        Ok(finished.recv_async().await?)
    })
}

pub fn send_across_loops(_: &Options, count: u64) -> Result<Measurement> {
    measure_sends(count, |addr| {
        for n in 0..count {
            addr.do_send(Item((0, n)));
        }
    })
}

pub fn send_from_plain_threads(_: &Options, count: u64) -> Result<Measurement> {
    measure_sends(count, |addr| send_from_threads(count, |item| addr.do_send(Item(item))))
}

pub fn ask_local(_: &Options, count: u64) -> Result<Measurement> {
    measure_task(count, async move { ask_repeatedly(Adder.start(), count).await })
}

pub fn ask_across_loops(_: &Options, count: u64) -> Result<Measurement> {
    measure_task(count, async move {
        let arbiter = Arbiter::new();
        ask_repeatedly(Adder::start_in_arbiter(&arbiter.handle(), |_| Adder), count).await?;
        Ok(arbiter.stop())
    })
}

pub fn spawn_actors(_: &Options, count: u64) -> Result<Measurement> {
    measure_task(count, async move {
        let mut requests = Vec::new();
        for _ in 0..count / BATCH_SIZE {
            let (alive, all_stopped) = flume::bounded(0);
            let ask_child = |_| Child { _alive: alive.clone() }.start().send(AddOne(0));
            requests.extend((0..BATCH_SIZE).map(ask_child));
            drop(alive);
            for request in requests.drain(..) {
                ensure!(request.await? == 1, "wrong reply to 0");
            }
            let _ = all_stopped.recv_async().await;
        }
        Ok(())
    })
}

pub fn retain_actors(_: &Options, count: u64) -> Result<Measurement> {
    measure_task(count, async move {
        let mut actors = Vec::with_capacity(count as usize);
        for _ in 0..count {
            let addr = Adder.start();
            ask_repeatedly(addr.clone(), 1).await?;
            actors.push(addr);
        }
        Ok(actors)
    })
}

fn measure_task<T: 'static>(
    count: u64,
    work: impl Future<Output = Result<T>> + 'static,
) -> Result<Measurement> {
    let system = System::new();
    measure(count, || system.block_on(async { actix::spawn(work).await? }))
}

fn measure_sends(count: u64, send: impl FnOnce(&Addr<Receiver>)) -> Result<Measurement> {
    let _system = System::new();
    let arbiter = Arbiter::new();
    let (done, finished) = flume::bounded(1);
    let receiver = Receiver { checker: OrderChecker::new(count), done };
    let addr = Receiver::start_in_arbiter(&arbiter.handle(), |_| receiver);
    let measurement = measure(count, || {
        send(&addr);
        Ok(finished.recv()?)
    });
    arbiter.stop();
    measurement
}

async fn ask_repeatedly(addr: Addr<Adder>, count: u64) -> Result<()> {
    for n in 0..count {
        ensure!(addr.send(AddOne(n)).await? == n + 1, "wrong reply to {n}");
    }
    Ok(())
}

struct PingPong {
    peer: Addr<PingPong>,
    count: u64,
    done: Sender<()>,
}

#[derive(Message)]
#[rtype(result = "()")]
struct Counter(u64);

impl Actor for PingPong {
    type Context = Context<Self>;
}

impl Handler<Counter> for PingPong {
    type Result = ();

    fn handle(&mut self, Counter(n): Counter, _: &mut Context<Self>) {
        if n < self.count {
            self.peer.do_send(Counter(n + 1));
        } else {
            let _ = self.done.send(());
        }
    }
}

struct Receiver {
    checker: OrderChecker,
    done: Sender<()>,
}

#[derive(Message)]
#[rtype(result = "()")]
struct Item(Sequenced);

impl Actor for Receiver {
    type Context = Context<Self>;
}

impl Handler<Item> for Receiver {
    type Result = ();

    fn handle(&mut self, Item(message): Item, _: &mut Context<Self>) {
        if self.checker.check_message(message) {
            let _ = self.done.send(());
        }
    }
}

struct Adder;

#[derive(Message)]
#[rtype(result = "u64")]
struct AddOne(u64);

impl Actor for Adder {
    type Context = Context<Self>;
}

impl Handler<AddOne> for Adder {
    type Result = u64;

    fn handle(&mut self, AddOne(n): AddOne, _: &mut Context<Self>) -> u64 {
        n + 1
    }
}

/// Replies once, and stops. The channel closes when the last child of a batch is dropped.
struct Child {
    _alive: Sender<!>,
}

impl Actor for Child {
    type Context = Context<Self>;
}

impl Handler<AddOne> for Child {
    type Result = u64;

    fn handle(&mut self, AddOne(n): AddOne, cx: &mut Context<Self>) -> u64 {
        cx.stop();
        n + 1
    }
}
