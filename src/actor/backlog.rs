//! A queue of an actor's own that takes part in backpressure.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Actor, Context, State, System};
use crate::driver::Time;
use crate::error::{Error, Exit, Failure, Outcome, Refused};
use crate::event_loop::{LoopLocal, Role, Wake};
use crate::limits::Capacity;
use crate::mail::{self, AnyMailbox, BufferUsage, UsageReport};
use crate::pressure::{
    self, Budget, Charge, Load, Origin, Reason, STILL_PERIOD, SlowConsumerPolicy, Tag, WaitSet,
    thread_context,
};
use crate::sync::{Lock, MutexGuard};

/// A backlog's share of the memory budget is updated in steps of this size.
const CHARGE_STEP_BYTES: usize = 16 * 1024;

/// A shutdown waits for a backlog while an item leaves it at least this often.
const SHUTDOWN_IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// The mailbox of the actor whose constructor runs, and its system.
type Construction = (Arc<dyn AnyMailbox>, Arc<System>);

thread_local! {
    static UNDER_CONSTRUCTION: RefCell<Option<Construction>> = const { RefCell::new(None) };
}

/// Work that an actor has accepted and cannot pass on yet.
///
/// A mailbox always drains, so what a handler stores in a plain queue is out of sight of
/// backpressure. An item above a backlog's high watermark pauses its origin. A client's backlog
/// follows the same [slow-consumer rules](crate::manual::backpressure) as its output.
///
/// ```
/// use pinloop::{Actor, Backlog, Capacity, Context};
///
/// struct Valve(Backlog<String>);
///
/// impl Actor for Valve {
///     type Message = String;
///
///     fn message(&mut self, text: String, _: &mut Context<Self>) {
///         if let Err(refused) = self.0.push(text.len(), text) {
///             eprintln!("{refused}");
///         }
///     }
/// }
///
/// let runtime = pinloop::Runtime::new()?;
/// runtime.spawn(|| Valve(Backlog::new(Capacity::items(16, 64)).expect("the watermarks are in order")))?;
/// # Ok::<(), pinloop::Error>(())
/// ```
#[doc(alias("stash", "bounded_queue", "PendingWriteQueue"))]
pub struct Backlog<T> {
    /// Each with its weight.
    items: VecDeque<(T, u32)>,
    level: Arc<BacklogLevel>,
}

/// The part that the actor's reviews reach.
pub(super) struct BacklogLevel {
    owner: Arc<dyn AnyMailbox>,
    capacity: Capacity,
    state: Lock<LevelState>,
}

struct LevelState {
    load: Load,
    is_client: bool,
    /// Present from the first item above the high watermark until the low watermark.
    policy: Option<Box<SlowConsumerPolicy>>,
    report: UsageReport,
    charge: Charge,
    /// When an item last left, or it was empty.
    progress_at: Time,
    review_at: Time,
    /// How many of the oldest items a shutdown waits for.
    awaited_count: usize,
}

impl<A: Actor> Context<'_, A> {
    /// An empty [`Backlog`], whose pauses name this actor.
    pub fn backlog<T>(&self, capacity: Capacity) -> Result<Backlog<T>, Error> {
        Backlog::of(self.state.mail.mailbox.clone(), &System::of(self.local).budget, capacity)
    }
}

/// Runs an actor's constructor, in which it may create backlogs.
pub(super) fn construct<A: Actor, T>(
    state: &State<A>,
    local: &LoopLocal,
    make: impl FnOnce() -> T,
) -> T {
    struct Guard;

    impl Drop for Guard {
        fn drop(&mut self) {
            UNDER_CONSTRUCTION.set(None);
        }
    }

    UNDER_CONSTRUCTION.set(Some((state.mail.mailbox.clone(), System::of(local).clone())));
    let _guard = Guard;
    make()
}

impl<T> Backlog<T> {
    /// An empty backlog of the actor that is being built. Call it within the function given to
    /// `spawn`, `listen` or `connect`. In a callback, use [`Context::backlog`].
    pub fn new(capacity: Capacity) -> Result<Self, Error> {
        UNDER_CONSTRUCTION.with_borrow(|construction| {
            let Some((owner, system)) = construction else {
                return Err(Error::Config(
                    "`Backlog::new` works only while an actor is built".into(),
                ));
            };
            Self::of(owner.clone(), &system.budget, capacity)
        })
    }

    fn of(
        owner: Arc<dyn AnyMailbox>,
        budget: &Arc<Budget>,
        capacity: Capacity,
    ) -> Result<Self, Error> {
        capacity.check("backlog")?;
        let state = Lock::new(LevelState {
            load: Load::default(),
            is_client: owner.identity().role() == Role::Client,
            policy: None,
            report: UsageReport::default(),
            charge: budget.charge(0),
            progress_at: Time::default(),
            review_at: Time::NEVER,
            awaited_count: 0,
        });
        let level = Arc::new(BacklogLevel { owner, capacity, state });
        level.owner.add_backlog(Arc::<BacklogLevel>::downgrade(&level));
        Ok(Self { items: VecDeque::new(), level })
    }

    /// Treats it as a client's backlog, for an actor that stands in for a client, such as a session
    /// that outlives its connections. If it lags too far, that actor is evicted or misses messages.
    #[must_use]
    pub fn of_client(self) -> Self {
        self.level.state.lock().is_client = true;
        self
    }

    /// Adds an item that weighs `bytes`, charged to the origin of the work in hand.
    /// It is refused only at the hard limit.
    #[inline]
    pub fn push(&mut self, bytes: usize, item: T) -> Result<(), Refused<T>> {
        let weight = pressure::weight(bytes);
        if let Err(failure) = self.level.add(Load::item(weight as usize)) {
            return failure.refuse(item);
        }
        self.items.push_back((item, weight));
        Ok(())
    }

    /// Takes the oldest item, and resumes the origins that need wait no longer.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let (item, weight) = self.items.pop_front()?;
        self.level.remove(Load::item(weight as usize));
        Some(item)
    }

    /// The number of items.
    pub fn len(&self) -> usize {
        self.items.len()
    }

    /// Whether it has no item.
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }
}

impl BacklogLevel {
    fn add(&self, load: Load) -> Outcome<()> {
        let (mut state, now) = (self.state.lock(), self.get_time());
        if state.load.items == 0 {
            state.progress_at = now;
        }
        if (state.load + load).exceeds(self.capacity.get_high_watermark()) {
            let origin = thread_context::with(|send| send.origin.clone());
            self.add_above_high_watermark(&mut state, &origin, load, now)?;
            self.request_review(&mut state, now);
        }
        state.load += load;
        if self.is_shutting_down() && thread_context::with(|send| send.origin.blocks_shutdown()) {
            state.awaited_count = state.load.items;
        }
        self.report(state, now);
        Ok(())
    }

    #[cold]
    fn add_above_high_watermark(
        &self,
        state: &mut LevelState,
        origin: &Origin,
        load: Load,
        now: Time,
    ) -> Outcome<()> {
        let (identity, capacity) = (self.owner.identity(), &self.capacity);
        if state.policy.is_none() {
            // A new policy's clock starts at its first review, so that must not wait.
            state.review_at = Time::NEVER;
        }
        let policy = state.policy.get_or_insert_with(|| {
            let consumer = identity.create_consumer(
                state.is_client,
                capacity.get_high_watermark(),
                Load::default(),
            );
            let queue =
                identity.queue_info(Reason::Backlog).with_hard_limit(capacity.get_hard_limit());
            Box::new(SlowConsumerPolicy::new(consumer, queue, now))
        });
        if policy.is_at_hard_limit(origin) {
            return Err(Failure::Full);
        }
        policy.set_level(state.load, now);
        policy.add(origin, load, false, || self.owner.count_in_flight(), now);
        Ok(())
    }

    fn remove(&self, load: Load) {
        let (mut state, now) = (self.state.lock(), self.get_time());
        let LevelState { load: level, policy, progress_at, awaited_count, .. } = &mut *state;
        if self.is_shutting_down() {
            // What follows from the item is accepted work, even if a timer has taken it out.
            let tag = if *awaited_count > 0 { Tag::Awaited } else { Tag::Accounted };
            *awaited_count = awaited_count.saturating_sub(1);
            let alias = thread_context::with(|send| {
                (!send.origin.blocks_shutdown()).then(|| send.origin.with_tag(tag))
            });
            alias.into_iter().for_each(thread_context::set_origin);
        }
        *progress_at = now;
        if let Some(policy) = policy {
            policy.set_level(*level, now);
            policy.set_level(level.saturating_sub(load), now);
        }
        *level -= load;
        policy.take_if(|_| self.capacity.get_low_watermark().covers(*level));
        self.report(state, now);
    }

    /// Applies the rules that depend on time. Returns when to call it again.
    pub fn review(&self, has_job: bool, is_over_budget: bool, now: Time) -> Time {
        let (identity, mut state) = (self.owner.identity(), self.state.lock());
        let wait_set = match identity.get_connection_input() {
            Some(_) if has_job => WaitSet::default(),
            Some(input) => WaitSet { inputs: vec![input.clone()], includes_reached: false },
            None => WaitSet { inputs: Vec::new(), includes_reached: state.is_client },
        };
        let next = state.policy.as_mut().map_or(Time::NEVER, |policy| {
            let next = policy.review(!has_job, now);
            next.min(policy.paused().break_cycles(
                || wait_set,
                is_over_budget,
                identity.limits.stall,
                now,
            ))
        });
        let pauses_sender =
            state.policy.as_deref().is_some_and(SlowConsumerPolicy::pauses_direct_sender);
        let stalls_at = match identity.role() == Role::Client && pauses_sender {
            true if has_job => now + identity.limits.stall,
            true => state.progress_at + identity.limits.stall,
            false => Time::NEVER,
        };
        let next = if stalls_at > now { next.min(stalls_at) } else { next };
        state.review_at = next;
        self.report(state, now);
        if stalls_at <= now {
            tracing::warn!(
                client = %identity,
                "reset after its backlog was still for `Limits::stall`, while it kept a sender paused"
            );
            self.owner.abort(Exit::Stalled);
        }
        next
    }

    pub fn await_items(&self, now: Time) {
        let mut state = self.state.lock();
        // One that has stood still during this shutdown is not waited for again.
        if state.awaited_count == 0 {
            state.progress_at = now;
        }
        state.awaited_count = state.load.items;
    }

    pub fn is_awaited(&self, now: Time) -> bool {
        let state = self.state.lock();
        state.awaited_count > 0 && now < state.progress_at + SHUTDOWN_IDLE_TIMEOUT
    }

    fn is_shutting_down(&self) -> bool {
        self.owner.identity().loop_handle.shutdown.has_begun()
    }

    fn request_review(&self, state: &mut LevelState, now: Time) {
        if state.review_at > now + STILL_PERIOD {
            state.review_at = now;
            let identity = self.owner.identity();
            identity.loop_handle.wake(identity.key, Wake::Review);
        }
    }

    /// Updates the memory budget and the mailbox, and evicts the owner if the policy says so.
    #[inline]
    fn report(&self, mut state: MutexGuard<'_, LevelState>, now: Time) {
        let held_bytes = state.load.bytes / CHARGE_STEP_BYTES * CHARGE_STEP_BYTES;
        if held_bytes != state.charge.get_bytes() && state.charge.set_bytes(held_bytes) {
            self.request_review(&mut state, now);
        }
        let LevelState { policy, report, progress_at, .. } = &mut *state;
        let mut usage = BufferUsage::default();
        if held_bytes > 0 && self.owner.identity().get_connection_input().is_some() {
            usage.held_bytes = held_bytes;
            usage.progress_at = Some(*progress_at);
        }
        let eviction = report.update(&*self.owner, usage, policy.as_deref_mut());
        drop(state);
        if let Some(origin) = eviction {
            mail::evict(&*self.owner, &origin);
        }
    }

    fn get_time(&self) -> Time {
        self.owner.identity().loop_handle.meter.get_coarse_time()
    }
}

impl Drop for BacklogLevel {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        let _ = state.report.update(&*self.owner, BufferUsage::default(), None);
        if state.load.items > 0 && self.owner.accounts_for_losses() {
            self.owner.identity().record_lost(state.load.items);
        }
    }
}

impl<T> fmt::Debug for Backlog<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Backlog").field("len", &self.len()).finish_non_exhaustive()
    }
}
