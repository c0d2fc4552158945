//! The actor that holds one loop's entities.
//!
//! A key in memory is in one of two tables. `idle` has the instances that only wait for a message,
//! in LRU order, and is all that the usual message touches. `busy` has every other key.
//!
//! A message that must wait has a *ticket*: a request of the shard, made while that message is
//! handled. So it pauses its origin when too many wait, a shutdown awaits it, and the ticket's
//! outcome runs with the message's origin, weight and span. An outcome handles the oldest waiting
//! message of its key, or else takes a new ticket. A load serves as the ticket of its first message.

use std::any::type_name;
use std::collections::VecDeque;
use std::mem;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ahash::RandomState;
use hashlink::LinkedHashMap;
use pinloop::{Actor, Context, Exit, Failure, Limits, MailSuspension, Outcome, Reply, Timer};

use super::context::{Activity, EntityContext, Environment};
use super::storage::{self, SharedInstance, catch_panic, discard};
use super::{Entities, Entity, EntityConfig};

const TICKS_PER_IDLE_TIMEOUT: u32 = 4;
/// The idle timeout and the cap begin no save while this many are in flight.
const MAX_CONCURRENT_SAVES: usize = 256;
/// The longest time between two calls of `can_passivate` for an instance that returned false.
const MAX_PIN_CHECK_PERIOD: Duration = Duration::from_secs(10);

pub(super) enum Command<E: Entity> {
    Deliver(E::Key, E::Message),
    /// From an address that the application holds, so the key may belong to another shard.
    Route(E::Key, E::Message),
    Tick,
    /// The timer of a busy key has fired.
    Recheck(E::Key),
}

pub(super) struct Shard<E: Entity> {
    environment: Environment<E>,
    config: EntityConfig,
    idle: LinkedHashMap<E::Key, IdleEntry<E>, RandomState>,
    busy: LinkedHashMap<E::Key, BusyEntry<E>, RandomState>,
    /// The keys in `State::Queued`, oldest first.
    load_queue: VecDeque<E::Key>,
    /// The busy entries that count against the cap. Every idle one does.
    counted_busy_count: usize,
    saving_count: usize,
    tick_count: u64,
    is_tick_scheduled: bool,
    gate: MailGate,
    /// A panic during a shutdown, for its report.
    shutdown_failure: Option<Failure>,
}

struct IdleEntry<E> {
    entity: E,
    last_used_tick: u64,
}

struct BusyEntry<E: Entity> {
    state: State<E>,
    activity: Activity,
    waiting: VecDeque<E::Message>,
    tickets: Vec<Reply<()>>,
    /// Until it fires, no save begins: the last one failed, or the instance is pinned.
    timer: Option<Timer>,
    retry_count: u32,
    /// `can_passivate` last returned false.
    is_pinned: bool,
    is_counted: bool,
}

enum State<E: Entity> {
    /// It has no instance. The tasks of one that panicked end before the next load begins.
    Unloaded,
    /// It waits for room under the cap.
    Queued,
    /// It has room, and the next ticket's outcome begins the load.
    Admitted,
    Loading,
    Active(E),
    Saving(SharedInstance<E>),
}

/// Suspends the shard's mailbox while released tickets are on their way, so that no newer message
/// is handled with an older one's origin. It also does at the hard limit, where the mailbox then
/// refuses a sender that ignores its pause.
struct MailGate {
    released_ticket_count: usize,
    /// Waiting messages, and the tasks of instances.
    pending_count: usize,
    max_pending_count: usize,
    suspension: Option<MailSuspension>,
}

/// A shard's requests stand for waiting mail, so they get the mailbox's watermarks. None is
/// refused, since that would lose an accepted message: [`MailGate`] applies the hard limit.
pub(super) fn adapt_limits(limits: Limits) -> Limits {
    let mut requests = limits.mailbox;
    requests.items.hard = usize::MAX;
    requests.bytes.hard = usize::MAX;
    limits.requests(requests)
}

impl<E: Entity> Actor for Shard<E> {
    type Message = Command<E>;

    #[inline]
    fn message(&mut self, command: Command<E>, cx: &mut Context<Self>) {
        match command {
            Command::Deliver(key, message) => self.deliver(key, message, cx),
            Command::Route(key, message) => self.route(key, message, cx),
            Command::Tick => self.handle_tick(cx),
            Command::Recheck(key) => {
                if let Some(entry) = self.busy.get_mut(&key) {
                    entry.timer = None;
                    self.advance(&key, cx);
                }
            }
        }
    }

    /// Lifts the cap, so that a failing save cannot keep accepted messages waiting.
    fn shutting_down(&mut self, cx: &mut Context<Self>) {
        self.config.max_active = usize::MAX;
        self.enforce_limits(cx);
    }

    fn stopped(&mut self, _: &Exit, cx: &mut Context<Self>) {
        let idle = self.idle.drain().map(|(key, entry)| Rc::new((key, entry.entity)));
        let mut instances: Vec<_> = idle.collect();
        for (key, entry) in self.busy.drain() {
            for message in entry.waiting {
                cx.reject(message, Failure::Closed);
            }
            match entry.state {
                State::Active(entity) => instances.push(Rc::new((key, entity))),
                State::Saving(instance) => instances.push(instance),
                _ => {}
            }
        }
        storage::spawn_final_saves(instances, &self.environment.store, cx);
        if let Some(failure) = self.shutdown_failure.take() {
            cx.spawn(async |_| Err(failure));
        }
    }
}

impl<E: Entity> Shard<E> {
    pub fn new(
        store: E::Store,
        entities: Arc<OnceLock<Entities<E>>>,
        config: EntityConfig,
        limits: Limits,
    ) -> Self {
        let marks = limits.mailbox.items;
        Self {
            environment: Environment { store: Rc::new(store), entities },
            config,
            idle: LinkedHashMap::default(),
            busy: LinkedHashMap::default(),
            load_queue: VecDeque::new(),
            counted_busy_count: 0,
            saving_count: 0,
            tick_count: 0,
            is_tick_scheduled: false,
            gate: MailGate {
                released_ticket_count: 0,
                pending_count: 0,
                max_pending_count: marks.high.saturating_add(marks.hard),
                suspension: None,
            },
            shutdown_failure: None,
        }
    }

    fn route(&mut self, key: E::Key, message: E::Message, cx: &mut Context<Self>) {
        let entities = self.environment.entities.wait();
        if entities.find_shard(&key).commands == cx.addr() {
            self.deliver(key, message, cx);
        } else if let Err(refused) = entities.send(key, message) {
            cx.reject(refused.message, refused.reason);
        }
    }

    #[inline]
    fn deliver(&mut self, key: E::Key, message: E::Message, cx: &mut Context<Self>) {
        let Some(entry) = self.idle.to_back(&key) else { return self.enqueue(key, message, cx) };
        entry.last_used_tick = self.tick_count;
        let (environment, mut activity) = (&self.environment, Activity::default());
        let mut context = EntityContext { key: &key, environment, activity: &mut activity, cx };
        let outcome = catch_panic::<E, _>(|| entry.entity.message(message, &mut context));
        if outcome.is_err() || activity != Activity::default() {
            let entry = self.idle.remove(&key).expect("the entry was found above");
            self.busy.insert(key.clone(), BusyEntry::new(State::Active(entry.entity), activity));
            self.gate.pending_count += activity.task_count;
            self.discard_if_panicked(&key, outcome, cx);
            self.advance(&key, cx);
        }
    }

    /// Delivers a message to a key that is not idle.
    fn enqueue(&mut self, key: E::Key, message: E::Message, cx: &mut Context<Self>) {
        let has_room =
            self.load_queue.is_empty() && self.count_instances() < self.config.max_active;
        let state = if has_room { State::Admitted } else { State::Unloaded };
        let create_entry = || BusyEntry::new(state, Activity::default());
        self.busy.entry(key.clone()).or_insert_with(create_entry).waiting.push_back(message);
        self.gate.pending_count += 1;
        self.handle_waiting(&key, cx);
    }

    /// Uses one ticket of `key`: handles its oldest waiting message, or arranges to do so later.
    fn handle_waiting(&mut self, key: &E::Key, cx: &mut Context<Self>) {
        match self.busy.get_mut(key).filter(|entry| !entry.waiting.is_empty()) {
            // A failed load has rejected the message.
            None => {}
            Some(BusyEntry { state: State::Active(_), waiting, .. }) => {
                let message = waiting.pop_front().expect("`waiting` is not empty");
                self.gate.pending_count -= 1;
                self.call(key, cx, |entity, context| entity.message(message, context));
            }
            Some(BusyEntry { state: state @ State::Admitted, .. }) => {
                *state = State::Loading;
                storage::spawn_load(key.clone(), self.environment.store.clone(), cx);
            }
            Some(entry) => {
                let key = key.clone();
                entry.tickets.push(cx.reply_to(move |shard, _, cx| {
                    shard.gate.released_ticket_count -= 1;
                    shard.handle_waiting(&key, cx);
                }));
            }
        }
        self.advance(key, cx);
    }

    /// Runs a callback of the busy instance of `key`, unless a panic has discarded it.
    fn call(
        &mut self,
        key: &E::Key,
        cx: &mut Context<Self>,
        callback: impl FnOnce(&mut E, &mut EntityContext<E>),
    ) {
        let Some(BusyEntry { state: State::Active(entity), activity, .. }) = self.busy.get_mut(key)
        else {
            return discard::<E>(callback);
        };
        let previous_task_count = activity.task_count;
        let mut context = EntityContext { key, environment: &self.environment, activity, cx };
        let outcome = catch_panic::<E, _>(|| callback(entity, &mut context));
        self.gate.pending_count += activity.task_count - previous_task_count;
        self.discard_if_panicked(key, outcome, cx);
    }

    #[inline]
    fn discard_if_panicked(&mut self, key: &E::Key, outcome: Outcome<()>, cx: &mut Context<Self>) {
        let Err(failure) = outcome else { return };
        discard::<E>(get_entry(&mut self.busy, key).unload(cx));
        if cx.is_shutting_down() {
            self.shutdown_failure = Some(failure);
        }
    }

    pub fn finish_task(
        &mut self,
        key: &E::Key,
        cx: &mut Context<Self>,
        then: impl FnOnce(&mut E, &mut EntityContext<E>),
    ) {
        get_entry(&mut self.busy, key).activity.task_count -= 1;
        self.gate.pending_count -= 1;
        self.call(key, cx, then);
        self.advance(key, cx);
    }

    pub fn finish_load(&mut self, key: &E::Key, loaded: Outcome<E>, cx: &mut Context<Self>) {
        let entry = get_entry(&mut self.busy, key);
        self.gate.release_tickets(&mut entry.tickets);
        match loaded {
            Ok(entity) => entry.state = State::Active(entity),
            Err(failure) => {
                let (entity, message_count) = (type_name::<E>(), entry.waiting.len());
                tracing::warn!(entity, message_count, %failure, "a load failed");
                entry.state = State::Unloaded;
                self.gate.pending_count -= message_count;
                for message in entry.waiting.drain(..) {
                    cx.reject(message, failure.clone());
                }
            }
        }
        self.handle_waiting(key, cx);
    }

    pub fn finish_save(&mut self, key: &E::Key, outcome: Outcome<()>, cx: &mut Context<Self>) {
        let entry = get_entry(&mut self.busy, key);
        let State::Saving(instance) = entry.take_state() else {
            unreachable!("only the save's outcome ends `State::Saving`");
        };
        self.saving_count -= 1;
        self.gate.release_tickets(&mut entry.tickets);
        if let Err(failure) = &outcome {
            let delay = storage::get_retry_delay(entry.retry_count);
            tracing::warn!(entity = type_name::<E>(), %failure, retry_after = ?delay, "a save failed");
            entry.retry_count = entry.retry_count.saturating_add(1);
            entry.timer = Some(cx.after(delay, Command::Recheck(key.clone())));
        } else {
            entry.retry_count = 0;
            entry.activity.should_passivate = false;
        }
        if outcome.is_ok() && entry.waiting.is_empty() {
            discard::<E>(instance);
        } else {
            let (_, entity) = Rc::into_inner(instance).expect("the save task has ended");
            entry.state = State::Active(entity);
        }
        self.advance(key, cx);
    }

    fn handle_tick(&mut self, cx: &mut Context<Self>) {
        self.tick_count += 1;
        self.is_tick_scheduled = false;
        self.enforce_limits(cx);
        shrink_if_sparse(&mut self.idle);
        shrink_if_sparse(&mut self.busy);
    }

    /// Follows every change to the busy entry of `key`.
    fn advance(&mut self, key: &E::Key, cx: &mut Context<Self>) {
        self.advance_entry(key, cx);
        self.enforce_limits(cx);
    }

    /// Makes the transition that no message, task or timer of `key` prevents any longer.
    fn advance_entry(&mut self, key: &E::Key, cx: &mut Context<Self>) {
        let Some(entry) = self.busy.get_mut(key) else { return };
        self.counted_busy_count -= usize::from(entry.is_counted);
        match &entry.state {
            _ if entry.activity.task_count > 0 || entry.timer.is_some() => {}
            State::Unloaded if entry.waiting.is_empty() => return drop(self.busy.remove(key)),
            State::Unloaded => {
                entry.state = State::Queued;
                self.load_queue.push_back(key.clone());
            }
            State::Active(entity) if entry.waiting.is_empty() => {
                let should_passivate = entry.activity.should_passivate;
                entry.is_pinned = (should_passivate || entry.is_pinned)
                    && catch_panic::<E, _>(|| entity.can_passivate()) == Ok(false);
                if entry.is_pinned {
                    let period = self.config.idle_timeout.min(MAX_PIN_CHECK_PERIOD);
                    entry.activity.should_passivate = false;
                    entry.timer = Some(cx.after(period, Command::Recheck(key.clone())));
                } else if let State::Active(entity) = entry.take_state() {
                    if !should_passivate {
                        let (key, _) = self.busy.remove_entry(key).expect("it was found above");
                        self.idle
                            .insert(key, IdleEntry { entity, last_used_tick: self.tick_count });
                        return;
                    }
                    let instance = Rc::new((key.clone(), entity));
                    entry.state = State::Saving(instance.clone());
                    self.saving_count += 1;
                    storage::spawn_save(instance, self.environment.store.clone(), cx);
                }
            }
            _ => {}
        }
        // A task may wait for a key that is queued, so its instance must not hold room.
        let is_exempt = entry.is_pinned || entry.activity.task_count > 0;
        entry.is_counted = !is_exempt && !matches!(entry.state, State::Unloaded | State::Queued);
        self.counted_busy_count += usize::from(entry.is_counted);
    }

    /// Applies the idle timeout, the cap and the hard limit.
    fn enforce_limits(&mut self, cx: &mut Context<Self>) {
        while self.is_passivation_due()
            && let Some((key, IdleEntry { entity, .. })) = self.idle.pop_front()
        {
            let activity = Activity { task_count: 0, should_passivate: true };
            self.busy.insert(key.clone(), BusyEntry::new(State::Active(entity), activity));
            self.advance_entry(&key, cx);
        }
        while self.count_instances() < self.config.max_active
            && let Some(key) = self.load_queue.pop_front()
        {
            let entry = get_entry(&mut self.busy, &key);
            entry.state = State::Admitted;
            self.gate.release_tickets(&mut entry.tickets);
            self.advance_entry(&key, cx);
        }
        if !self.idle.is_empty() && !mem::replace(&mut self.is_tick_scheduled, true) {
            cx.after(self.config.idle_timeout / TICKS_PER_IDLE_TIMEOUT, Command::Tick);
        }
        self.gate.update_suspension(cx);
    }

    /// Whether the least recently used instance has timed out, or must make room.
    fn is_passivation_due(&self) -> bool {
        let Some((_, oldest)) = self.idle.front() else { return false };
        let has_timed_out = self.tick_count - oldest.last_used_tick > TICKS_PER_IDLE_TIMEOUT.into();
        let future_count = self.count_instances() + self.load_queue.len() - self.saving_count;
        self.saving_count < MAX_CONCURRENT_SAVES
            && (has_timed_out || future_count > self.config.max_active)
    }

    fn count_instances(&self) -> usize {
        self.idle.len() + self.counted_busy_count
    }
}

impl<E: Entity> BusyEntry<E> {
    fn new(state: State<E>, activity: Activity) -> Self {
        Self {
            state,
            activity,
            waiting: VecDeque::new(),
            tickets: Vec::new(),
            timer: None,
            retry_count: 0,
            is_pinned: false,
            is_counted: false,
        }
    }

    fn take_state(&mut self) -> State<E> {
        mem::replace(&mut self.state, State::Unloaded)
    }

    /// Takes the instance, and resets what belonged to it. Its tasks go on.
    fn unload(&mut self, cx: &mut Context<Shard<E>>) -> State<E> {
        if let Some(timer) = self.timer.take() {
            cx.cancel(timer);
        }
        self.activity.should_passivate = false;
        self.retry_count = 0;
        self.is_pinned = false;
        self.take_state()
    }
}

impl MailGate {
    fn release_tickets(&mut self, tickets: &mut Vec<Reply<()>>) {
        self.released_ticket_count += tickets.len();
        for ticket in mem::take(tickets) {
            ticket.send(());
        }
    }

    fn update_suspension(&mut self, cx: &mut Context<impl Actor>) {
        if self.released_ticket_count == 0 && self.pending_count < self.max_pending_count {
            self.suspension = None;
        } else if self.suspension.is_none() {
            self.suspension = Some(cx.suspend_mail());
        }
    }
}

fn get_entry<'a, E: Entity>(
    busy: &'a mut LinkedHashMap<E::Key, BusyEntry<E>, RandomState>,
    key: &E::Key,
) -> &'a mut BusyEntry<E> {
    busy.get_mut(key).expect("a key stays busy while it is queued or has a request in flight")
}

fn shrink_if_sparse<K: Eq + std::hash::Hash, V>(table: &mut LinkedHashMap<K, V, RandomState>) {
    if table.len() < table.capacity() / 4 {
        table.shrink_to_fit();
    }
}
