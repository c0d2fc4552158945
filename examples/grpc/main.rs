//! An unchanged tonic service on the loops, in front of an actor on each. `counters.proto` has
//! its interface, and `counters.rs` is what tonic-prost-build makes of that.

#[path = "../common/mod.rs"]
mod common;
#[rustfmt::skip]
mod counters;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::process::ExitCode;
use std::time::Duration;

use counters::counters_server::{Counters, CountersServer};
use counters::{Change, Name, Total};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use pinloop::{Actor, Addr, Context, Failure, Reply, StreamReply};
use pinloop_actors::hyper::Server;
use tonic::{Request, Response, Status, Streaming};

const TIMEOUT: Duration = Duration::from_secs(5);
/// How far a watcher may fall behind before its stream fails.
const CREDIT: usize = 1024;

enum Command {
    /// The answer is `None` if the total would overflow.
    Add(Change, Reply<Option<i64>>),
    Watch(String, StreamReply<i64>),
}

#[derive(Default)]
struct Shard(HashMap<String, Counter>);

#[derive(Default)]
struct Counter {
    total: i64,
    watchers: Vec<StreamReply<i64>>,
}

impl Actor for Shard {
    type Message = Command;

    fn message(&mut self, command: Command, cx: &mut Context<Self>) {
        match command {
            Command::Add(Change { name, amount }, reply) => {
                reply.send(self.0.entry(name).or_default().add(amount));
            }
            Command::Watch(_, watcher) if cx.is_shutting_down() => watcher.fail(Failure::Closed),
            Command::Watch(name, watcher) => {
                let counter = self.0.entry(name).or_default();
                counter.watchers.retain(|watcher| !watcher.is_closed());
                if watcher.try_send(counter.total).is_ok() {
                    counter.watchers.push(watcher);
                }
            }
        }
    }

    /// A watch has no end of its own, and the shutdown would wait for it.
    fn shutting_down(&mut self, _: &mut Context<Self>) {
        let watchers = self.0.values_mut().flat_map(|counter| counter.watchers.drain(..));
        watchers.for_each(|watcher| watcher.fail(Failure::Closed));
    }
}

impl Counter {
    fn add(&mut self, amount: i64) -> Option<i64> {
        self.total = self.total.checked_add(amount)?;
        let behind = self.watchers.extract_if(.., |watcher| watcher.try_send(self.total).is_err());
        behind.for_each(|watcher| watcher.fail(Failure::Full));
        Some(self.total)
    }
}

#[derive(Clone)]
struct Service {
    shards: Vec<Addr<Command>>,
    hasher: RandomState,
}

type Totals = BoxStream<'static, Result<Total, Status>>;

impl Service {
    fn shard(&self, name: &str) -> Result<&Addr<Command>, Status> {
        if !(1..=256).contains(&name.len()) {
            return Err(Status::invalid_argument("a name has 1 to 256 bytes"));
        }
        Ok(&self.shards[self.hasher.hash_one(name) as usize % self.shards.len()])
    }

    async fn apply(&self, change: Change) -> Result<Total, Status> {
        let asked =
            self.shard(&change.name)?.ask_async(TIMEOUT, |reply| Command::Add(change, reply));
        let value = asked.await.map_err(status)?;
        Ok(Total { value: value.ok_or_else(|| Status::out_of_range("the total would overflow"))? })
    }
}

#[tonic::async_trait]
impl Counters for Service {
    type AddEachStream = Totals;
    type WatchStream = Totals;

    async fn add(&self, request: Request<Change>) -> Result<Response<Total>, Status> {
        self.apply(request.into_inner()).await.map(Response::new)
    }

    async fn add_each(
        &self,
        request: Request<Streaming<Change>>,
    ) -> Result<Response<Totals>, Status> {
        let next = async |(service, mut changes): (Self, Streaming<Change>)| {
            let Some(change) = changes.message().await? else { return Ok(None) };
            Ok(Some((service.apply(change).await?, (service, changes))))
        };
        Ok(Response::new(stream::try_unfold((self.clone(), request.into_inner()), next).boxed()))
    }

    async fn watch(&self, request: Request<Name>) -> Result<Response<Totals>, Status> {
        let Name { name } = request.into_inner();
        let answers = self.shard(&name)?.ask_stream(CREDIT, |reply| Command::Watch(name, reply));
        let totals = stream::try_unfold(answers.map_err(status)?, async |mut answers| {
            Ok(answers.next().await?.map(|value| (Total { value }, answers)))
        });
        Ok(Response::new(totals.map_err(status).boxed()))
    }
}

fn status(failure: Failure) -> Status {
    match failure {
        Failure::Full => Status::resource_exhausted("too far behind"),
        Failure::TimedOut => Status::deadline_exceeded(failure.to_string()),
        _ => Status::unavailable(failure.to_string()),
    }
}

fn main() -> ExitCode {
    common::serve(|runtime, options: common::Options| {
        let shards = runtime.each().map(|one| one.spawn(Shard::default));
        let service =
            Service { shards: shards.collect::<Result<_, _>>()?, hasher: RandomState::new() };
        let listener =
            Server::new().listen(runtime, options.listen, CountersServer::new(service))?;
        Ok(listener.address().clone())
    })
}
