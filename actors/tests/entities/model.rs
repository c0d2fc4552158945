//! Racing senders, passivation, failing loads and saves, panics and a shutdown, from a seed.
//!
//! An entity's state is the list of the updates that it has handled. [`World`] is the store, and
//! checks each event against the guarantees.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use pinloop::sim::{self, Sim};
use pinloop::{Actor, Capacity, Context, Failure, Limits, Outcome, Reply, task};
use pinloop_actors::entities::{Entities, Entity, EntityConfig, EntityContext, EntityTask};

use crate::{MILLISECOND, SECOND};

const SENDER_COUNT: u8 = 3;
const IDLE_TIMEOUT: Duration = Duration::from_millis(20);

/// A sender's index, and its sequence number.
type UpdateId = (u8, u32);

#[derive(Clone)]
struct Shared(Arc<Mutex<World>>);

#[derive(Default)]
struct World {
    rng: Rng,
    /// The probability that a load or a save fails, and that a message panics.
    fault_rate: f32,
    /// Instances are pinned and start tasks, which exempts them from the cap.
    has_exemptions: bool,
    max_active: usize,
    is_store_down: bool,
    is_shutting_down: bool,
    has_shutdown_loss: bool,
    keys: BTreeMap<u8, KeyState>,
    /// The messages that were sent, and are neither handled nor rejected.
    in_flight: BTreeSet<UpdateId>,
    /// What each ask must get, until it does.
    expected_outcomes: BTreeMap<UpdateId, Expected>,
    violations: Vec<String>,
}

#[derive(Default)]
struct KeyState {
    stored: Vec<UpdateId>,
    /// The updates of every instance that did not panic, and those saved before a panic.
    acknowledged: Vec<UpdateId>,
    last_numbers: BTreeMap<u8, u32>,
    /// From the start of a load until it fails or its instance is dropped.
    activation_count: usize,
    task_count: usize,
    has_load_failed: bool,
    has_panicked: bool,
    is_pinned: bool,
    consecutive_save_failures: u32,
}

#[derive(Debug, PartialEq)]
enum Expected {
    Answer,
    LoadError,
    Unanswered,
}

#[derive(Clone, Copy)]
enum Action {
    Plain,
    Passivate,
    Panic,
    StartTask,
    SetPinned(bool),
}

struct Update {
    id: UpdateId,
    key: u8,
    action: Action,
    reply: Option<Reply<()>>,
    world: Shared,
}

struct Journal {
    updates: Vec<UpdateId>,
    activation: Activation,
}

struct Activation(u8, Shared);

struct Sender {
    index: u8,
    key_count: u8,
    next_number: u32,
    journals: Entities<Journal>,
    world: Shared,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap()
    }

    /// Waits for the store's latency, and then may fail or panic.
    async fn access_store(
        &self,
        should_fail: impl FnOnce(&mut World) -> bool,
    ) -> Result<(), String> {
        let latency = self.lock().rng.u32(0..12).saturating_sub(3) * MILLISECOND;
        if !latency.is_zero() {
            task::sleep(latency).await;
        }
        let mut world = self.lock();
        if !should_fail(&mut world) {
            return Ok(());
        } else if world.rng.bool() {
            return Err("injected error".into());
        }
        drop(world);
        resume_unwind(Box::new("injected panic"))
    }
}

impl World {
    fn get_key(&mut self, key: u8) -> &mut KeyState {
        self.keys.entry(key).or_default()
    }

    fn draw_fault(&mut self) -> bool {
        self.rng.f32() < self.fault_rate
    }

    fn check(&mut self, holds: bool, rule: &str) {
        if !holds {
            self.violations.push(rule.into());
        }
    }

    fn count_activations(&self) -> usize {
        self.keys.values().map(|state| state.activation_count).sum()
    }

    fn is_all_saved(&self) -> bool {
        self.keys.values().all(|state| state.stored == state.acknowledged)
    }
}

impl Activation {
    fn begin(key: u8, shared: &Shared) -> Self {
        let mut world = shared.lock();
        let state = world.get_key(key);
        state.activation_count += 1;
        state.has_load_failed = false;
        let is_single = state.activation_count == 1 && state.task_count == 0;
        world.check(is_single, "single activation");
        let is_exempt = world.has_exemptions || world.is_shutting_down;
        let is_bounded = is_exempt || world.count_activations() <= world.max_active;
        world.check(is_bounded, "max_active");
        Self(key, shared.clone())
    }
}

impl Drop for Activation {
    fn drop(&mut self) {
        let mut world = self.1.lock();
        let is_shutting_down = world.is_shutting_down;
        let state = world.get_key(self.0);
        state.activation_count -= 1;
        let was_pinned = std::mem::take(&mut state.is_pinned);
        let has_panicked = std::mem::take(&mut state.has_panicked);
        let is_saved = state.stored == state.acknowledged;
        let is_in_use = was_pinned || state.task_count > 0;
        world.check(is_saved || is_shutting_down, "an instance is saved before it is dropped");
        world.check(!is_in_use || has_panicked || is_shutting_down, "an instance in use is kept");
    }
}

impl Drop for Update {
    fn drop(&mut self) {
        let mut world = self.world.lock();
        if world.in_flight.remove(&self.id) {
            let has_load_failed = world.get_key(self.key).has_load_failed;
            world.check(has_load_failed, "only a failed load drops a message");
            world.has_shutdown_loss |= world.is_shutting_down;
            if self.reply.is_some() {
                world.expected_outcomes.insert(self.id, Expected::LoadError);
            }
        }
    }
}

impl Entity for Journal {
    type Key = u8;
    type Message = Update;
    type Store = Shared;
    type Error = String;

    async fn load(&key: &u8, store: &Shared, _: &EntityTask<Self>) -> Result<Self, String> {
        let activation = Activation::begin(key, store);
        let updates = store.lock().get_key(key).stored.clone();
        let should_fail = |world: &mut World| {
            world.get_key(key).has_load_failed = world.draw_fault();
            world.get_key(key).has_load_failed
        };
        store.access_store(should_fail).await?;
        Ok(Self { updates, activation })
    }

    fn message(&mut self, mut update: Update, cx: &mut EntityContext<Self>) {
        let (key, (sender, number)) = (*cx.key(), update.id);
        let shared = cx.store().clone();
        let mut world = shared.lock();
        world.in_flight.remove(&update.id);
        let state = world.get_key(key);
        let is_current = key == update.key && self.updates == state.acknowledged;
        let is_in_order = state.last_numbers.insert(sender, number) < Some(number);
        world.check(is_current, "an instance has every acknowledged update");
        world.check(is_in_order, "one sender's messages are handled in order");
        let mut expected = Expected::Answer;
        match update.action {
            Action::Plain => {}
            Action::Passivate => cx.passivate(),
            Action::SetPinned(is_pinned) => world.get_key(key).is_pinned = is_pinned,
            Action::Panic => expected = Expected::Unanswered,
            Action::StartTask => {
                world.get_key(key).task_count += 1;
                let (duration, shared) = (world.rng.u32(0..50) * MILLISECOND, shared.clone());
                let wait = async move |_| {
                    task::sleep(duration).await;
                    shared.lock().get_key(key).task_count -= 1;
                    Ok(())
                };
                cx.spawn_then(wait, |_, _, _| {});
            }
        }
        if update.reply.is_some() {
            world.expected_outcomes.insert(update.id, expected);
        }
        if let Action::Panic = update.action {
            world.has_shutdown_loss |= world.is_shutting_down;
            let state = world.get_key(key);
            state.acknowledged = state.stored.clone();
            state.has_panicked = true;
            drop(world);
            self.updates.push(update.id);
            resume_unwind(Box::new("injected panic"));
        }
        world.get_key(key).acknowledged.push(update.id);
        drop(world);
        self.updates.push(update.id);
        if let Some(reply) = update.reply.take() {
            reply.send(());
        }
    }

    async fn save(&self, &key: &u8, store: &Shared, _: &EntityTask<Self>) -> Result<(), String> {
        // Unless the store is down, a third attempt succeeds.
        let should_fail = |world: &mut World| {
            let is_fault = world.draw_fault();
            let count = &mut world.get_key(key).consecutive_save_failures;
            *count = if is_fault && *count < 2 { *count + 1 } else { 0 };
            *count > 0 || world.is_store_down
        };
        store.access_store(should_fail).await?;
        store.lock().get_key(key).stored = self.updates.clone();
        Ok(())
    }

    fn can_passivate(&self) -> bool {
        !self.activation.1.lock().get_key(self.activation.0).is_pinned
    }
}

impl Sender {
    fn send_update(&mut self, cx: &mut Context<Self>) {
        let id = (self.index, self.next_number);
        self.next_number += 1;
        let mut world = self.world.lock();
        let action = match world.rng.u8(..10) {
            0 => Action::Passivate,
            1 if world.draw_fault() => Action::Panic,
            2 if world.has_exemptions => Action::StartTask,
            3 if world.has_exemptions => Action::SetPinned(world.rng.bool()),
            _ => Action::Plain,
        };
        let (key, is_ask) = (world.rng.u8(..self.key_count), world.rng.bool());
        world.in_flight.insert(id);
        drop(world);
        let create_update = |reply| Update { id, key, action, reply, world: self.world.clone() };
        if is_ask {
            let (shard, make) =
                (self.journals.get_shard(&key), |reply| (key, create_update(Some(reply))));
            cx.ask_then(shard, 600 * SECOND, make, move |sender, outcome, _| {
                sender.check_outcome(id, outcome)
            });
        } else {
            // A refusal drops the update, which is a violation.
            let _ = self.journals.send(key, create_update(None));
        }
    }

    fn check_outcome(&self, id: UpdateId, outcome: Outcome<()>) {
        let actual = match outcome {
            Ok(()) => Some(Expected::Answer),
            Err(Failure::Unanswered) => Some(Expected::Unanswered),
            Err(Failure::Application(_) | Failure::Panicked(_)) => Some(Expected::LoadError),
            Err(_) => None,
        };
        let mut world = self.world.lock();
        let expected = world.expected_outcomes.remove(&id);
        world.check(
            actual.is_some() && actual == expected,
            "an ask gets the outcome of its message",
        );
    }
}

impl Actor for Sender {
    /// The number of bursts that remain.
    type Message = u32;

    fn message(&mut self, burst_count: u32, cx: &mut Context<Self>) {
        if burst_count == 0 || cx.is_shutting_down() {
            return;
        }
        let mut rng = self.world.lock().rng.fork();
        for _ in 0..rng.u8(1..6) {
            self.send_update(cx);
        }
        cx.after(rng.u32(0..7).pow(2) * MILLISECOND, burst_count - 1);
    }
}

/// Returns the rules that were violated.
fn run_case(seed: u64) -> BTreeSet<String> {
    let mut rng = Rng::with_seed(seed);
    let fault_rate = rng.choice([0.0, 0.1, 0.4]).unwrap();
    let max_active = rng.choice([1, 3, usize::MAX]).unwrap();
    let has_exemptions = rng.bool();
    let world =
        World { rng: rng.fork(), fault_rate, max_active, has_exemptions, ..World::default() };
    let shared = Shared(Arc::new(Mutex::new(world)));

    let limits = Limits::default().mailbox(Capacity::items(1, rng.choice([2, 1024]).unwrap()));
    let builder = Sim::builder().loops(rng.usize(1..4)).shutdown_deadline(60 * SECOND);
    let mut sim = builder.simulate(seed).unwrap();
    let config = EntityConfig::default().idle_timeout(IDLE_TIMEOUT).max_active(max_active);
    let journals =
        Entities::spawn_with_config(&sim.with_limits(limits).unwrap(), shared.clone(), config)
            .unwrap();
    let key_count = rng.u8(1..8);
    for index in 0..SENDER_COUNT {
        let (journals, world) = (journals.clone(), shared.clone());
        let sender = Sender { index, key_count, next_number: 0, journals, world };
        sim.spawn(|| sender).unwrap().send(20).unwrap();
    }

    if rng.u8(..3) == 0 {
        sim.advance(SECOND);
        sim.until(|| shared.lock().in_flight.is_empty());
        for state in shared.lock().keys.values_mut() {
            state.is_pinned = false;
        }
        sim.advance(2 * SECOND);
        let mut world = shared.lock();
        let is_passivated = world.count_activations() == 0;
        world.check(is_passivated, "idle instances are passivated");
    } else {
        sim.advance(rng.u32(0..300) * MILLISECOND);
    }
    let is_store_down = rng.u8(..4) == 0;
    shared.lock().is_store_down = is_store_down;
    shared.lock().is_shutting_down = true;
    let is_clean = sim.shutdown().is_clean();

    let mut world = shared.lock();
    let (is_saved, has_loss) = (world.is_all_saved(), world.has_shutdown_loss);
    let is_settled = world.in_flight.is_empty() && world.expected_outcomes.is_empty();
    world.check(is_settled, "every message is handled or rejected");
    world.check(is_saved || is_store_down, "the store has every acknowledged update");
    world.check(!is_clean || is_saved && !has_loss, "a loss makes the report unclean");
    world.check(is_clean || is_store_down || fault_rate > 0.0, "no fault gives a clean report");
    world.violations.drain(..).collect()
}

#[test]
fn entities_keep_their_guarantees() {
    for seed in sim::seeds(200) {
        let violations = run_case(seed);
        assert!(violations.is_empty(), "PINLOOP_SEED={seed} violates {violations:?}");
    }
}
