//! Measures the bridges to NATS and to async code, each beside its nearest plain equivalent.
//!
//! The two sides of a row take turns, and the medians are printed. A round lasts until the last
//! message is handled. Both ends of a NATS row are in this process, each with its own connection.

mod common;

use std::num::NonZero;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use bytes::Bytes;
use clap::Parser;
use common::Result;
use futures_util::StreamExt;
use pinloop::{Actor, Addr, Context, Outcome, PoolConfig, Reply, Runtime, TokioPool};
use pinloop_actors::nats::{ConnectOptions, Node, RemoteReply};
use serde::{Deserialize, Serialize};
use tokio::runtime::Runtime as Tokio;
use tokio::sync::{mpsc, oneshot};

const PATIENCE: Duration = Duration::from_secs(60);
const PAYLOAD: [u8; 16] = *b"sixteen bytes ok";
/// The default high mark of a mailbox.
const CHANNEL: usize = 1024;
/// Jobs in flight, which is below the high mark of an actor's requests.
const JOBS: u64 = 64;

#[derive(Parser)]
#[command(about = None, long_about = None)]
struct Options {
    /// A broker that nothing else uses. Without it, the NATS rows are left out
    #[arg(long, value_name = "URL")]
    nats: Option<String>,
    /// Rounds for each side of a row
    #[arg(long, value_name = "N", default_value = "5")]
    rounds: NonZero<usize>,
    /// Sends in a round. Jobs are a fifth as many, and asks a hundredth
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = clap::value_parser!(u64).range(100..))]
    messages: u64,
}

#[derive(Serialize, Deserialize)]
enum Request {
    Count([u8; 16]),
    /// Answers with the count, and starts it again.
    Take(RemoteReply<u64>),
}

struct Counter(u64);

/// Runs as many futures as it is asked to, and answers with the number that finished.
struct Runner {
    pool: TokioPool,
    unstarted: u64,
    running: u64,
    finished: u64,
    asker: Option<Reply<u64>>,
}

impl Actor for Counter {
    type Message = Request;

    fn message(&mut self, request: Request, _: &mut Context<Self>) {
        match request {
            Request::Count(payload) => self.0 += u64::from(payload == PAYLOAD),
            Request::Take(reply) => reply.send(std::mem::take(&mut self.0)),
        }
    }
}

impl Actor for Runner {
    type Message = (u64, Reply<u64>);

    fn message(&mut self, (count, asker): Self::Message, cx: &mut Context<Self>) {
        (self.unstarted, self.finished, self.asker) = (count, 0, Some(asker));
        self.refill(cx);
    }
}

impl Runner {
    fn refill(&mut self, cx: &mut Context<Self>) {
        while self.unstarted > 0 && self.running < JOBS {
            (self.unstarted, self.running) = (self.unstarted - 1, self.running + 1);
            cx.offload_then(self.pool.job(async { 1 }), Self::done);
        }
        if let Some(asker) = self.asker.take_if(|_| self.running == 0) {
            asker.send(self.finished);
        }
    }

    fn done(&mut self, one: Outcome<u64>, cx: &mut Context<Self>) {
        self.running -= 1;
        self.finished += one.unwrap_or(0);
        self.refill(cx);
    }
}

fn take(reply: Reply<u64>) -> Request {
    Request::Take(reply.into())
}

/// Prints one row. Each side does `count` operations, and returns how many it saw completed.
fn compare(
    (name, rounds, count): (&str, usize, u64),
    mut ours: impl FnMut(u64) -> Result<u64>,
    mut plain: impl FnMut(u64) -> Result<u64>,
) -> Result<()> {
    let mut rates = [Vec::new(), Vec::new()];
    let sides: [&mut dyn FnMut(u64) -> Result<u64>; 2] = [&mut ours, &mut plain];
    for round in 0..rounds {
        for side in [round % 2, 1 - round % 2] {
            let start = Instant::now();
            match sides[side](count)? {
                done if done == count => {
                    rates[side].push(count as f64 / start.elapsed().as_secs_f64())
                }
                done => return Err(format!("{name}: {done} of {count} were handled").into()),
            }
        }
    }
    let [ours, plain] = rates.map(|mut rates| {
        rates.sort_by(f64::total_cmp);
        rates[rates.len() / 2]
    });
    println!("| {name} | {ours:.0} | {plain:.0} | {:.2} |", ours / plain);
    Ok(())
}

/// Runs `work` as a task, as a server would, and not on the blocked main thread.
fn on<T: Send + 'static>(
    tokio: &Tokio,
    work: impl Future<Output = std::result::Result<T, async_nats::Error>> + Send + 'static,
) -> Result<T> {
    let work = tokio.spawn(async { tokio::time::timeout(PATIENCE, work).await });
    Ok(tokio.block_on(work)??.map_err(|error| error.to_string())?)
}

async fn send_all(to: Addr<Request>, count: u64) -> std::result::Result<u64, async_nats::Error> {
    for _ in 0..count {
        to.send_async(Request::Count(PAYLOAD)).await.map_err(|refused| refused.reason)?;
    }
    Ok(to.ask_async(PATIENCE, take).await?)
}

async fn ask_all(to: Addr<Request>, count: u64) -> std::result::Result<u64, async_nats::Error> {
    for _ in 0..count {
        to.ask_async(PATIENCE, take).await?;
    }
    Ok(count)
}

fn async_rows(runtime: &Runtime, tokio: &Tokio, rounds: usize, messages: u64) -> Result<()> {
    let counter = runtime.spawn(|| Counter(0))?;
    let channel = |count| async move {
        let (sender, mut receiver) = mpsc::channel(CHANNEL);
        let counting = tokio::spawn(async move {
            let mut total = 0;
            while let Some(payload) = receiver.recv().await {
                total += u64::from(payload == PAYLOAD);
            }
            total
        });
        for _ in 0..count {
            sender.send(PAYLOAD).await?;
        }
        drop(sender);
        Ok(counting.await?)
    };
    compare(
        ("`send_async`, beside a bounded `mpsc`", rounds, messages),
        |count| on(tokio, send_all(counter.clone(), count)),
        |count| on(tokio, channel(count)),
    )?;

    let round_trips = |count| async move {
        let (sender, mut receiver) = mpsc::channel::<oneshot::Sender<u64>>(CHANNEL);
        tokio::spawn(async move {
            while let Some(reply) = receiver.recv().await {
                let _ = reply.send(0);
            }
        });
        for _ in 0..count {
            let (reply, answer) = oneshot::channel();
            sender.send(reply).await?;
            tokio::time::timeout(PATIENCE, answer).await??;
        }
        Ok(count)
    };
    compare(
        ("`ask_async`, beside `mpsc` and `oneshot`", rounds, messages / 100),
        |count| on(tokio, ask_all(counter.clone(), count)),
        |count| on(tokio, round_trips(count)),
    )?;

    let pool = runtime.tokio_pool(PoolConfig::new("futures", JOBS as usize), tokio.handle())?;
    let runner =
        runtime.spawn(|| Runner { pool, unstarted: 0, running: 0, finished: 0, asker: None })?;
    let tasks = |count| async move {
        let tasks = futures_util::stream::iter(0..count).map(|_| tokio::spawn(async { 1 }));
        let add = |total, one: std::result::Result<u64, _>| async move { total + one.unwrap_or(0) };
        Ok(tasks.buffered(JOBS as usize).fold(0, add).await)
    };
    compare(
        ("`TokioPool`, beside `spawn` and join", rounds, messages / 5),
        |count| Ok(runner.ask(PATIENCE, |reply| (count, reply))?),
        |count| on(tokio, tasks(count)),
    )
}

fn nats_rows(
    url: &str,
    runtime: &Runtime,
    tokio: &Tokio,
    rounds: usize,
    messages: u64,
) -> Result<()> {
    let name = format!("rate-{}", std::process::id());
    Node::builder(url).connect(runtime)?.export(&name, runtime.spawn(|| Counter(0))?)?;
    let counter = Node::builder(url).connect(runtime)?.import(&name)?;

    // The bare client has no flow control, so it gets room for a whole round.
    let connect =
        || ConnectOptions::new().subscription_capacity(messages as usize + 1).connect(url);
    let (near, far) = (tokio.block_on(connect())?, tokio.block_on(connect())?);
    let subject = async_nats::Subject::from(name);
    let mut subscriber = tokio.block_on(far.subscribe(subject.clone()))?;
    // Whatever the answer, the broker has seen the subscription by then.
    let _ = tokio.block_on(far.request(far.new_inbox(), Bytes::new()));
    tokio.spawn(async move {
        let mut total = 0u64;
        while let Some(message) = subscriber.next().await {
            total += u64::from(*message.payload == PAYLOAD);
            if let Some(reply) = message.reply {
                let _ = far.publish(reply, std::mem::take(&mut total).to_string().into()).await;
            }
        }
    });
    let bare = |sends, asks| {
        let (near, subject) = (near.clone(), subject.clone());
        on(tokio, async move {
            for _ in 0..sends {
                near.publish(subject.clone(), Bytes::from_static(&PAYLOAD)).await?;
            }
            let mut total = 0;
            for _ in 0..asks {
                let answer = near.request(subject.clone(), Bytes::new()).await?;
                total += str::from_utf8(&answer.payload)?.parse::<u64>()?;
            }
            Ok(total)
        })
    };
    compare(
        ("NATS send, beside bare `publish`", rounds, messages),
        |count| on(tokio, send_all(counter.clone(), count)),
        |count| bare(count, 1),
    )?;
    compare(
        ("NATS ask, beside bare `request`", rounds, messages / 100),
        |count| on(tokio, ask_all(counter.clone(), count)),
        |count| bare(0, count).map(|_| count),
    )
}

fn main() -> ExitCode {
    common::run(|| {
        let Options { nats, rounds, messages } = Options::parse();
        let (tokio, runtime) = (Tokio::new()?, Runtime::new()?);
        println!("| Operations a second | pinloop | Plain | Ratio |\n|---|--:|--:|--:|");
        async_rows(&runtime, &tokio, rounds.get(), messages)?;
        nats.map_or(Ok(()), |url| nats_rows(&url, &runtime, &tokio, rounds.get(), messages))
    })
}
