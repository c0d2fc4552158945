//! Tasks on tokio, and actors made of a task and a bounded `mpsc` channel.

use std::thread;

use anyhow::{Result, ensure};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio_util::time::DelayQueue;

use crate::common::workload::{
    BATCH_SIZE, Measurement, OrderChecker, Sequenced, TIMEOUT, measure, send_from_threads,
};
use crate::common::{Options, WORKER_COUNT};

const CAPACITY: usize = 1024;

type AddOne = (u64, oneshot::Sender<u64>);

pub fn send_local(_: &Options, count: u64) -> Result<Measurement> {
    let return_counter = move |mut mailbox: Receiver<u64>, peer: Sender<u64>| async move {
        while let Some(n) = mailbox.recv().await.filter(|&n| n < count) {
            peer.send(n + 1).await?;
        }
        anyhow::Ok(())
    };
    measure_task(count, async move {
        let (first, first_mailbox) = channel(CAPACITY);
        let (second, second_mailbox) = channel(CAPACITY);
        first.send(1).await?;
        let first_task = tokio::spawn(return_counter(first_mailbox, second));
        let second_task = tokio::spawn(return_counter(second_mailbox, first));
        first_task.await??;
        second_task.await?
    })
}

pub fn send_across_loops(_: &Options, count: u64) -> Result<Measurement> {
    let (addr, mailbox) = channel(CAPACITY);
    let receiver = spawn_on_new_thread(receive_messages(mailbox, count))?;
    measure_task(count, async move {
        for n in 0..count {
            addr.send((0, n)).await?;
        }
        Ok(receiver.await?)
    })
}

pub fn send_from_plain_threads(_: &Options, count: u64) -> Result<Measurement> {
    let (addr, mailbox) = channel(CAPACITY);
    let receiver = spawn_on_new_thread(receive_messages(mailbox, count))?;
    let runtime = build_runtime()?;
    measure(count, || {
        send_from_threads(count, |item| addr.blocking_send(item).expect("the receiver is alive"));
        Ok(runtime.block_on(receiver)?)
    })
}

pub fn ask_local(_: &Options, count: u64) -> Result<Measurement> {
    measure_task(count, async move { ask_repeatedly(spawn_adder(), count).await })
}

pub fn ask_across_loops(_: &Options, count: u64) -> Result<Measurement> {
    let (addr, mailbox) = channel(CAPACITY);
    spawn_on_new_thread(run_adder(mailbox))?;
    measure_task(count, ask_repeatedly(addr, count))
}

pub fn spawn_actors(_: &Options, count: u64) -> Result<Measurement> {
    measure_task(count, async move {
        let mut children = Vec::new();
        for _ in 0..count / BATCH_SIZE {
            for _ in 0..BATCH_SIZE {
                let (addr, mailbox) = channel(CAPACITY);
                let (reply, outcome) = oneshot::channel();
                children.push((tokio::spawn(run_adder(mailbox)), outcome));
                // Dropping the only sender then stops the task.
                addr.try_send((0, reply))?;
            }
            for (task, outcome) in children.drain(..) {
                ensure!(outcome.await? == 1, "wrong reply to 0");
                task.await?;
            }
        }
        Ok(())
    })
}

pub fn retain_actors(_: &Options, count: u64) -> Result<Measurement> {
    measure_task(count, async move {
        let mut actors = Vec::with_capacity(count as usize);
        for n in 0..count {
            let addr = spawn_adder();
            ask_adder(&addr, n).await?;
            actors.push(addr);
        }
        Ok(actors)
    })
}

pub fn cancel_timers(_: &Options, count: u64) -> Result<Measurement> {
    measure_task(count, async move {
        let mut timers = DelayQueue::new();
        let mut keys = Vec::new();
        for _ in 0..count / BATCH_SIZE {
            keys.extend((0..BATCH_SIZE).map(|n| timers.insert(n, TIMEOUT)));
            for key in keys.drain(..) {
                timers.remove(&key);
            }
        }
        Ok(())
    })
}

pub fn spawn_tasks(_: &Options, count: u64) -> Result<Measurement> {
    measure_task(count, async move {
        let mut tasks = Vec::new();
        for _ in 0..count / BATCH_SIZE {
            tasks.extend((0..BATCH_SIZE).map(|n| tokio::spawn(async move { n })));
            for (n, task) in (0..).zip(tasks.drain(..)) {
                ensure!(task.await? == n, "wrong value from task {n}");
            }
        }
        Ok(())
    })
}

pub fn offload_from_tasks(_: &Options, count: u64) -> Result<Measurement> {
    let work = move || async move {
        for n in 0..count / BATCH_SIZE {
            ensure!(spawn_blocking(move || n + 1).await? == n + 1, "wrong value from job {n}");
        }
        Ok(())
    };
    measure_task(count, async move {
        for task in Vec::from_iter((0..BATCH_SIZE).map(|_| tokio::spawn(work()))) {
            task.await??;
        }
        Ok(())
    })
}

fn build_runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_time().max_blocking_threads(WORKER_COUNT).build()?)
}

/// Runs `work` as a task, since tokio wakes a task more cheaply than the future in `block_on`.
fn measure_task<T: Send + 'static>(
    count: u64,
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<Measurement> {
    let runtime = build_runtime()?;
    measure(count, || runtime.block_on(runtime.spawn(work))?)
}

/// Runs `work` as a task of a second runtime, whose thread exits with it.
fn spawn_on_new_thread(work: impl Future<Output = ()> + Send + 'static) -> Result<JoinHandle<()>> {
    let runtime = build_runtime()?;
    let (running, finished) = oneshot::channel::<!>();
    let task = runtime.spawn(async move {
        work.await;
        drop(running);
    });
    thread::spawn(move || runtime.block_on(finished));
    Ok(task)
}

async fn receive_messages(mut mailbox: Receiver<Sequenced>, count: u64) {
    let mut checker = OrderChecker::new(count);
    let mut batch = Vec::new();
    while mailbox.recv_many(&mut batch, CAPACITY).await > 0 {
        if batch.drain(..).any(|message| checker.check_message(message)) {
            return;
        }
    }
}

async fn run_adder(mut mailbox: Receiver<AddOne>) {
    while let Some((n, reply)) = mailbox.recv().await {
        let _ = reply.send(n + 1);
    }
}

fn spawn_adder() -> Sender<AddOne> {
    let (addr, mailbox) = channel(CAPACITY);
    tokio::spawn(run_adder(mailbox));
    addr
}

async fn ask_adder(addr: &Sender<AddOne>, n: u64) -> Result<()> {
    let (reply, outcome) = oneshot::channel();
    addr.send((n, reply)).await?;
    ensure!(outcome.await? == n + 1, "wrong reply to {n}");
    Ok(())
}

async fn ask_repeatedly(addr: Sender<AddOne>, count: u64) -> Result<()> {
    for n in 0..count {
        ask_adder(&addr, n).await?;
    }
    Ok(())
}
