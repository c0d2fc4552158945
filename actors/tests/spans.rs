//! A `tracing` span follows its request. The subscriber is global, so this has a process.

#[path = "../../tests/common/mod.rs"]
mod common;

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use common::fixtures::*;
use common::{TEST_TIMEOUT, wait_until};
use pinloop::sim::Sim;
use pinloop::{Actor, Context, Ended, Failure, PoolConfig, Reply};
use tracing::{Instrument, Span, Subscriber, info_span, span};
use tracing_subscriber::layer::{self, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

static CLOSED: Mutex<Vec<&str>> = Mutex::new(Vec::new());

struct Closes;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Closes {
    fn on_close(&self, id: span::Id, cx: layer::Context<'_, S>) {
        CLOSED.lock().unwrap().push(cx.span(&id).unwrap().name());
    }
}

fn subscribe() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| tracing_subscriber::registry().with(Closes).init());
}

fn is_closed(name: &str) -> bool {
    CLOSED.lock().unwrap().contains(&name)
}

fn current() -> &'static str {
    Span::current().metadata().map_or("none", |span| span.name())
}

#[test]
fn a_span_follows_jobs_asks_and_their_outcomes_and_closes_after_the_last() {
    subscribe();
    let (runtime, (seen, steps)) = (runtime(2), mpsc::channel());
    let note = |seen: &Sender<_>, step| seen.send((step, current())).unwrap();
    let (store_seen, (sender, untraced)) = (seen.clone(), mpsc::channel());
    let store = handler(&nth(&runtime, 1), move |reply: Option<Reply<()>>, cx| {
        let Some(reply) = reply else { return sender.send(current()).unwrap() };
        note(&store_seen, "asked");
        let seen = store_seen.clone();
        cx.offload_then(move || note(&seen, "job"), |_, _, _| reply.send(()));
    });
    let front = puppet(&nth(&runtime, 0));
    inside(&front, move |cx| {
        info_span!("request").in_scope(|| {
            cx.watch(&store, |_| step(|_| {}));
            cx.ask_then(&store, TEST_TIMEOUT, Some, move |_, _, cx| {
                note(&seen, "answer");
                cx.offload_then(|| panic!("a job"), move |_, _, _| note(&seen, "failure"));
            });
        });
        store.send(None).unwrap();
    });
    assert_eq!(take(&steps, 4), ["asked", "job", "answer", "failure"].map(|it| (it, "request")));
    wait_until("the span closes", || is_closed("request"));
    assert_eq!([next(&untraced), inside(&front, |_| current())], ["none"; 2]);
}

#[test]
fn a_span_follows_a_task_and_all_that_it_awaits() {
    subscribe();
    let (runtime, (sender, seen)) = (runtime(1), mpsc::channel());
    let store = handler(&runtime, |reply: Reply<&str>, _| reply.send(current()));
    inside(&puppet(&runtime), move |cx| {
        let _entered = info_span!("task").entered();
        cx.spawn_background(async |_| std::future::pending().await);
        let task = async move |me: pinloop::Task<Puppet>| {
            Ok([
                me.offload(current).await?,
                me.ask(&store, TEST_TIMEOUT, |reply| reply).await?,
                me.with(|_, _| current()).await?,
                me.with(|_, _| current()).instrument(info_span!("inner")).await?,
                current(),
            ])
        };
        cx.spawn_then(task, move |_, all, _| sender.send((all.unwrap(), current())).unwrap());
    });
    assert_eq!(next(&seen), (["task", "task", "task", "inner", "task"], "task"));
    wait_until("the span closes", || is_closed("task"));
}

#[test]
fn a_span_follows_asks_from_threads_and_from_tokio_and_futures_as_jobs() {
    subscribe();
    let (runtime, tokio) = (runtime(1), tokio::runtime::Runtime::new().unwrap());
    let pool = runtime.tokio_pool(PoolConfig::new("futures", 1), tokio.handle()).unwrap();
    let store = handler(&runtime, move |reply: Reply<&str>, cx| {
        cx.offload_then(pool.job(async { current() }), |_, name, _| reply.send(name.unwrap()));
    });
    let mapped = store.map(|(reply,)| reply);
    assert_eq!(
        info_span!("thread").in_scope(|| mapped.ask(TEST_TIMEOUT, |it| (it,))),
        Ok("thread")
    );
    let asking = store.ask_async(TEST_TIMEOUT, |reply| reply).instrument(info_span!("tokio"));
    assert_eq!(tokio.block_on(asking), Ok("tokio"));
    assert_eq!(store.ask(TEST_TIMEOUT, |reply| reply), Ok("none"));
}

struct Fragile(Arc<Mutex<Vec<&'static str>>>);

impl Actor for Fragile {
    type Message = Option<Reply<()>>;

    fn message(&mut self, reply: Option<Reply<()>>, cx: &mut Context<Self>) {
        self.0.lock().unwrap().push(current());
        reply.map_or_else(|| cx.abort(), |reply| reply.send(()));
    }
}

#[test]
fn an_ask_that_expires_takes_its_span_with_it() {
    subscribe();
    let (sim, seen) = (Sim::new(1), Arc::<Mutex<Vec<_>>>::default());
    let (policy, shared) = (|_: &Ended| Some(Duration::from_secs(10)), seen.clone());
    let actor = sim.spawn_supervised(policy, move || Fragile(shared.clone())).unwrap();
    actor.send(None).unwrap();
    sim.settle();
    let (sender, outcome) = mpsc::channel();
    let to = actor.clone();
    let ask = step(move |cx: &mut Context<Puppet>| {
        let _entered = info_span!("expired").entered();
        cx.ask_then(&to, Duration::from_secs(1), Some, move |_, it, _| sender.send(it).unwrap());
    });
    puppet(&sim).send(ask).unwrap();
    sim.advance(Duration::from_secs(2));
    assert_eq!((outcome.try_recv(), is_closed("expired")), (Ok(Err(Failure::TimedOut)), true));
    sim.ask(&actor, TEST_TIMEOUT, Some).unwrap();
    assert_eq!(*seen.lock().unwrap(), ["none"; 2]);
}
