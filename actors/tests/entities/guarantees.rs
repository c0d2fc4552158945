//! What the model does not show: timing, backpressure and the exact errors.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pinloop::sim::Sim;
use pinloop::{Capacity, Error, Failure, Limits, Outcome, Reply, Source, task};
use pinloop_actors::entities::{Entities, Entity, EntityConfig, EntityContext, EntityTask};

use crate::{MILLISECOND, SECOND};

const SLOW_KEY: u32 = u32::MAX;
const MISSING_KEY: u32 = u32::MAX - 1;
const SLOW_LOAD_TIME: Duration = Duration::from_secs(10);
const SAVE_TIME: Duration = Duration::from_millis(100);

pub type Table = Arc<Mutex<BTreeMap<u32, u64>>>;

pub struct Counter(u64);

pub enum Request {
    Increment,
    Get(Reply<u64>),
    StartTasks(usize),
    /// Increments another key, after a delay.
    Forward(Duration, u32),
}

impl Entity for Counter {
    type Key = u32;
    type Message = Request;
    type Store = Table;
    type Error = io::Error;

    async fn load(key: &u32, table: &Table, _: &EntityTask<Self>) -> io::Result<Self> {
        match *key {
            SLOW_KEY => task::sleep(SLOW_LOAD_TIME).await,
            MISSING_KEY => return Err(io::ErrorKind::NotFound.into()),
            _ => {}
        }
        Ok(Self(table.lock().unwrap().get(key).copied().unwrap_or(0)))
    }

    fn message(&mut self, request: Request, cx: &mut EntityContext<Self>) {
        match request {
            Request::Increment => self.0 += 1,
            Request::StartTasks(task_count) => {
                for _ in 0..task_count {
                    let wait = async |_| {
                        task::sleep(SLOW_LOAD_TIME).await;
                        Ok(())
                    };
                    cx.spawn_then(wait, |_, _, _| {});
                }
            }
            Request::Get(reply) => reply.send(self.0),
            Request::Forward(Duration::ZERO, key) => {
                cx.entities().send(key, Request::Increment).unwrap()
            }
            Request::Forward(delay, key) => {
                _ = cx.after(delay, Request::Forward(Duration::ZERO, key))
            }
        }
    }

    async fn save(&self, key: &u32, table: &Table, _: &EntityTask<Self>) -> io::Result<()> {
        task::sleep(SAVE_TIME).await;
        if self.0 > 0 {
            table.lock().unwrap().insert(*key, self.0);
        }
        Ok(())
    }
}

pub fn spawn_counters(sim: &Sim, config: EntityConfig) -> (Entities<Counter>, Table) {
    let table = Table::default();
    (Entities::spawn_with_config(sim, table.clone(), config).unwrap(), table)
}

pub fn get_count(sim: &Sim, counters: &Entities<Counter>, key: u32) -> Outcome<u64> {
    sim.ask(counters.get_shard(&key), 60 * SECOND, |reply| (key, Request::Get(reply)))
}

fn create_single_loop(limits: Limits) -> Sim {
    Sim::builder().loops(1).limits(limits).simulate(0).unwrap()
}

#[test]
fn slow_load_pauses_its_sender_and_delays_no_other_key() {
    let sim = create_single_loop(Limits::default());
    let ((counters, _), flooder) = (spawn_counters(&sim, EntityConfig::default()), Source::new());
    let mut sent_count = 0;
    while !flooder.is_paused() {
        flooder.enter(|| counters.send(SLOW_KEY, Request::Increment)).unwrap();
        sent_count += 1;
        assert!(sent_count < 1100, "the sender is not paused");
        sim.settle();
    }
    assert_eq!(get_count(&sim, &counters, 1), Ok(0));
    assert!(flooder.is_paused() && sim.elapsed() < SLOW_LOAD_TIME);
    sim.until(|| !flooder.is_paused());
    assert_eq!(get_count(&sim, &counters, SLOW_KEY), Ok(sent_count));
}

#[test]
fn sender_that_ignores_its_pause_is_refused_and_loses_no_accepted_message() {
    let mut mailbox = Capacity::items(2, 8);
    mailbox.items.hard = 16;
    let sim = create_single_loop(Limits::default().mailbox(mailbox));
    let ((counters, _), flooder) = (spawn_counters(&sim, EntityConfig::default()), Source::new());
    let mut accepted_count = 0;
    while flooder.enter(|| counters.send(SLOW_KEY, Request::Increment)).is_ok() {
        accepted_count += 1;
        assert!(accepted_count < 100, "the sender is not refused");
        sim.settle();
    }
    assert_eq!(get_count(&sim, &counters, SLOW_KEY), Ok(accepted_count));
}

#[test]
fn waiting_message_keeps_its_origin() {
    let sim = create_single_loop(Limits::default().mailbox(Capacity::items(0, 4)));
    let (counters, _) = spawn_counters(&sim, EntityConfig::default());
    let (first, second) = (Source::new(), Source::new());
    first.enter(|| counters.send(SLOW_KEY, Request::Increment)).unwrap();
    second.enter(|| counters.send(SLOW_KEY, Request::StartTasks(8))).unwrap();
    sim.settle();
    assert!(!first.is_paused() && !second.is_paused());
    sim.advance(SLOW_LOAD_TIME + SECOND);
    assert!(!first.is_paused() && second.is_paused());
}

#[test]
fn failed_load_fails_the_ask_with_the_applications_error() {
    let sim = Sim::new(0);
    let (counters, _) = spawn_counters(&sim, EntityConfig::default());
    let Err(Failure::Application(error)) = get_count(&sim, &counters, MISSING_KEY) else {
        panic!("expected an application error");
    };
    assert_eq!(error.downcast_ref::<io::Error>().unwrap().kind(), io::ErrorKind::NotFound);
}

#[test]
fn idle_timeout_counts_from_the_last_message() {
    let sim = Sim::new(0);
    let (counters, table) = spawn_counters(&sim, EntityConfig::default().idle_timeout(4 * SECOND));
    for _ in 0..5 {
        counters.send(1, Request::Increment).unwrap();
        sim.advance(3900 * MILLISECOND);
    }
    assert!(table.lock().unwrap().is_empty());
    sim.advance(1300 * MILLISECOND);
    assert_eq!(*table.lock().unwrap(), [(1, 5)].into());
}

#[test]
fn cap_passivates_the_least_recently_used() {
    let sim = create_single_loop(Limits::default());
    let (counters, table) = spawn_counters(&sim, EntityConfig::default().max_active(3));
    for key in [1, 2, 3, 1, 4] {
        counters.send(key, Request::Increment).unwrap();
        sim.advance(SECOND);
    }
    assert_eq!(*table.lock().unwrap(), [(2, 1)].into());
}

#[test]
fn timer_loads_its_passivated_entity() {
    let sim = Sim::new(0);
    let (counters, table) = spawn_counters(&sim, EntityConfig::default().idle_timeout(SECOND));
    counters.send(1, Request::Forward(10 * SECOND, 2)).unwrap();
    sim.advance(20 * SECOND);
    assert_eq!(*table.lock().unwrap(), [(2, 1)].into());
}

#[test]
fn message_to_another_keys_shard_is_forwarded() {
    let sim = Sim::new(0);
    let (counters, _) = spawn_counters(&sim, EntityConfig::default());
    for key in 0..16 {
        counters.get_shard(&0).send((key, Request::Increment)).unwrap();
        sim.settle();
        assert_eq!(get_count(&sim, &counters, key), Ok(1));
    }
    assert!((0..16).any(|key| counters.get_shard(&key) != counters.get_shard(&0)));
}

#[test]
fn shutdown_saves_in_parallel() {
    let mut sim = Sim::new(0);
    let (counters, table) = spawn_counters(&sim, EntityConfig::default());
    for key in 0..5000 {
        Source::new().enter(|| counters.send(key, Request::Increment)).unwrap();
    }
    assert!(sim.shutdown().is_clean());
    assert_eq!(table.lock().unwrap().len(), 5000);
    assert_eq!(counters.send(1, Request::Increment).unwrap_err().reason, Failure::Closed);
}

#[test]
fn zero_idle_timeout_or_cap_is_refused() {
    let (sim, config) = (Sim::new(0), EntityConfig::default());
    for config in [config.idle_timeout(Duration::ZERO), config.max_active(0)] {
        let spawned = Entities::<Counter>::spawn_with_config(&sim, Table::default(), config);
        assert!(matches!(spawned, Err(Error::Config(_))));
    }
}
