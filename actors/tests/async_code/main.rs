//! Async code beside actors: jobs, senders, streams, and hyper on them.

#[path = "../../../tests/common/mod.rs"]
mod common;

mod http_client;
mod http_server;
mod jobs;
mod senders;
mod streams;
mod tokio_runtime;

use std::time::Duration;

use pinloop::sim::{self, Sim};
use pinloop::{Actor, Context, Loops, Reply};

const AT: &str = "127.0.0.1:80";
const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

fn sims() -> impl Iterator<Item = Sim> {
    sim::seeds(8).map(Sim::new)
}

struct Runner;

impl Actor for Runner {
    type Message = Box<dyn FnOnce(&mut Context<Self>) + Send>;

    fn message(&mut self, start: Self::Message, cx: &mut Context<Self>) {
        start(cx);
    }
}

/// The message that has a `Runner` run `task`, pass its value to `reply`, and stop.
fn start_task<T: Send + 'static>(
    task: impl AsyncFnOnce(Loops) -> T + Send + 'static,
    reply: Reply<T>,
) -> <Runner as Actor>::Message {
    Box::new(|cx| {
        let loops = cx.loops();
        cx.spawn_then(
            async |_| Ok(task(loops).await),
            |_, value, cx| {
                reply.pass_on(value);
                cx.stop();
            },
        );
    })
}

/// Runs a task to its end.
#[track_caller]
fn run<T: Send + 'static>(sim: &Sim, task: impl AsyncFnOnce(Loops) -> T + Send + 'static) -> T {
    sim.ask(&sim.spawn(|| Runner).unwrap(), HOUR, |reply| start_task(task, reply)).unwrap()
}

#[track_caller]
fn run_on_threads<T: Send + 'static>(
    loops: &Loops,
    task: impl AsyncFnOnce(Loops) -> T + Send + 'static,
) -> T {
    let runner = loops.spawn(|| Runner).unwrap();
    runner.ask(common::TEST_TIMEOUT, |reply| start_task(task, reply)).unwrap()
}

fn connections(sim: &Sim) -> u64 {
    sim.snapshot().loops.iter().map(|one| one.connections).sum()
}

/// Bytes in which a piece out of place shows.
fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|at| (at % 251) as u8).collect()
}
