//! The rules for a full queue that drains only when a peer acts: a connection's output, or a
//! [`Backlog`](crate::Backlog).
//!
//! Pausing an origin for such a queue gives that peer control of the origin, so each write is
//! classified by how it was sent. `docs/backpressure.md` states the same rules for users.
//!
//! | [`Traffic`] | Pauses its origin |
//! |---|---|
//! | `Own` | Above the owner's allowance |
//! | `Paced` | Always |
//! | `Direct` | Above one high watermark of its own, or `lag` of other origins' |
//! | `Shared` | See [`SlowConsumerPolicy::evaluate_shared`]. Only this can evict or drop |
//!
//! Time is an argument, and nothing here knows of sockets.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use smallvec::SmallVec;

use super::{Kind, Load, Origin, PauseGuard, PausedOrigins, QueueInfo};
use crate::driver::Time;
use crate::limits::{Limits, SlowMember};

/// The longest time between reviews. Any longer gap was a blocked loop or a frozen process.
const REVIEW_PERIOD: Duration = Duration::from_millis(100);
/// Arrival times are rounded up to this, so that consecutive writes can share a run.
const AGE_RESOLUTION_NANOS: u64 = 5_000_000;
/// Consecutive writes share a run up to this load.
const MAX_RUN_LOAD: Load = Load { items: 64, bytes: 64 * 1024 };
/// A full mailbox of smaller writes fits within the default hard limit.
const LARGE_WRITE_BYTES: usize = 32 * 1024;

/// How shared traffic treats a slow consumer: a group's settings, or else the consumer's limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SlowConsumerConfig {
    pub policy: SlowMember,
    pub grace: Duration,
    pub normal_speed: NonZeroU64,
}

/// A group, as the queues that its messages reach see it.
pub(crate) struct GroupPolicy {
    pub config: SlowConsumerConfig,
    pub evicted_count: AtomicU64,
    pub dropped_count: AtomicU64,
}

/// What does not change about a queue and its owner.
pub(crate) struct Consumer {
    /// The owner's input, or `own` if it has no socket.
    pub input: Origin,
    /// The origin of what the owner produces by itself.
    pub own: Origin,
    pub limits: Arc<Limits>,
    pub is_client: bool,
    pub high_watermark: Load,
    /// The load that `input` may add to the full queue before it is paused.
    pub own_allowance: Load,
}

/// Exists from when a queue passes its high watermark until it is at its low one. Dropping it
/// resumes every origin.
pub(crate) struct SlowConsumerPolicy {
    consumer: Consumer,
    paused: Box<PausedOrigins>,
    /// The contents of the queue, oldest first.
    runs: VecDeque<Run>,
    total: Load,
    direct: Load,
    shared: Load,
    /// The load that does not count towards the hard limit.
    exempt: Load,
    /// How many more large writes are exempt, because their messages were sent before a pause.
    exempt_write_count: usize,
    /// Counts only the time that the queue has waited for its peer.
    peer_time: Time,
    updated_at: Time,
    is_waiting_for_peer: bool,
    /// When each run of shared traffic arrived, in `peer_time`.
    shared_arrivals: VecDeque<Time>,
    /// One for each configuration of the shared traffic.
    read_rates: SmallVec<ReadRate, 1>,
    /// Whether the peer drains any traffic at all, at a high watermark in each review period.
    drain_rate: ReadRate,
    last_shared_origin: Option<Origin>,
    /// While shared origins are paused: the shared load at which they resume.
    resume_level: Option<Load>,
    is_dropping: bool,
    eviction: Eviction,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Traffic {
    /// Caused by the owner's input.
    Own,
    /// The owner is trusted, or the sender chose to wait for it.
    Paced,
    Direct,
    Shared,
    /// It was added below the high watermark, or it filled the queue.
    Unclassified,
}

struct Run {
    traffic: Traffic,
    load: Load,
    is_exempt: bool,
    pause_guard: Option<PauseGuard>,
}

/// A peer is *reading* for one `period` each time that it has drained another `step`.
struct ReadRate {
    period: Duration,
    step: Load,
    drained: Load,
    reading_until: Time,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PauseDecision {
    Accept,
    Pause,
    ApplyPolicy,
}

enum Eviction {
    None,
    /// Decided on the terms of this origin, and not yet taken by the owner.
    Pending(Origin),
    Done,
}

impl GroupPolicy {
    pub fn new(config: SlowConsumerConfig) -> Arc<Self> {
        Arc::new(Self { config, evicted_count: 0.into(), dropped_count: 0.into() })
    }
}

impl SlowConsumerConfig {
    pub fn of(origin: &Origin, limits: &Limits) -> Self {
        let Limits { slow_client: policy, grace, normal_speed, .. } = *limits;
        origin.group().map_or(Self { policy, grace, normal_speed }, |group| group.config)
    }
}

impl SlowConsumerPolicy {
    pub fn new(consumer: Consumer, queue: QueueInfo, now: Time) -> Self {
        let closed_load_limit = if consumer.is_client { queue.hard_limit } else { Load::default() };
        Self {
            drain_rate: ReadRate::new(REVIEW_PERIOD, consumer.high_watermark),
            consumer,
            paused: PausedOrigins::new(queue, closed_load_limit),
            runs: VecDeque::new(),
            total: Load::default(),
            direct: Load::default(),
            shared: Load::default(),
            exempt: Load::default(),
            exempt_write_count: 0,
            peer_time: Time::default(),
            updated_at: now,
            is_waiting_for_peer: false,
            shared_arrivals: VecDeque::new(),
            read_rates: SmallVec::new(),
            last_shared_origin: None,
            resume_level: None,
            is_dropping: false,
            eviction: Eviction::None,
        }
    }

    pub fn paused(&self) -> &PausedOrigins {
        &self.paused
    }

    /// Whether a write to an output is exempt from the hard limit. A thread waits in `send` and a
    /// socket is not read, so what they have in flight is bounded by the queues before the output.
    pub fn is_exempt(&self, origin: &Origin, is_outcome: bool) -> bool {
        origin.kind() == Kind::Thread || origin.is_input() && (is_outcome || self.is_draining())
    }

    pub fn pauses_direct_sender(&self) -> bool {
        let mut entries = self.paused.entries().iter();
        entries.any(|it| it.is_active() && self.classify_write(it.origin()) == Traffic::Direct)
    }

    /// Whether `origin` has ignored its pause up to the hard limit.
    pub fn is_at_hard_limit(&self, origin: &Origin) -> bool {
        let is_own = origin.is_from(&self.consumer.input);
        let allowance = if is_own { self.consumer.own_allowance } else { Load::default() };
        let entry = self.paused.find_entry(origin);
        entry.is_some_and(|entry| entry.is_at_hard_limit(self.exempt.saturating_add(allowance)))
    }

    /// Whether the peer has recently drained a high watermark of any traffic.
    pub fn is_draining(&self) -> bool {
        self.drain_rate.is_reading(self.peer_time)
    }

    pub fn is_dropping(&self) -> bool {
        self.is_dropping
    }

    /// The shared bytes in the queue, if the oldest is past its grace and the peer is not reading.
    pub fn get_lag(&self) -> usize {
        let is_lagging = self.last_shared_origin.as_ref().is_some_and(|origin| {
            let config = self.get_config(origin);
            !self.is_reading(config) && self.get_oldest_age() >= config.grace
        });
        if is_lagging { self.shared.bytes } else { 0 }
    }

    /// Returns, once, the origin on whose terms the owner must be evicted.
    pub fn take_eviction(&mut self) -> Option<Origin> {
        let Eviction::Pending(origin) = &self.eviction else { return None };
        let origin = origin.clone();
        self.eviction = Eviction::Done;
        Some(origin)
    }

    /// Counts the write that fills an output. It pauses no other origin, so that a sender which
    /// checks `is_writable` first holds up nobody. Returns false if [`add`](Self::add) must count it.
    pub fn add_first_write(&mut self, origin: &Origin, load: Load) -> bool {
        if origin.is_from(&self.consumer.own) {
            return false;
        }
        match self.classify_write(origin) {
            Traffic::Own => return false,
            Traffic::Shared => {
                self.record_shared_origin(origin);
                self.push_run(Traffic::Shared, load, false, None);
            }
            _ => self.push_run(Traffic::Unclassified, load, false, None),
        }
        true
    }

    /// Counts `load` from `origin`, and pauses that if the rules say so. `is_exempt` keeps it from
    /// counting towards the hard limit. `count_queued_mail` returns the owner's unhandled messages.
    pub fn add(
        &mut self,
        origin: &Origin,
        load: Load,
        is_exempt: bool,
        count_queued_mail: impl FnOnce() -> usize,
        now: Time,
    ) {
        self.advance_peer_time(now);
        let traffic = self.classify_write(origin);
        let (origin_load, is_lifted) = self.paused.get_load(origin);
        let should_pause = match traffic {
            Traffic::Own => (origin_load + load).exceeds(self.consumer.own_allowance),
            Traffic::Direct => {
                (origin_load + load).exceeds(self.consumer.high_watermark)
                    || self.direct.saturating_sub(origin_load).reaches(self.get_lag_limit())
            }
            Traffic::Shared => {
                let half_limit = self.paused.queue().hard_limit.map(|it| it / 2);
                if !is_lifted && origin_load.saturating_sub(self.exempt).reaches(half_limit) {
                    self.apply_policy(origin);
                }
                self.record_shared_origin(origin);
                let level = self.shared + load;
                let should_pause = self.decide_shared(origin, level) == PauseDecision::Pause;
                if should_pause {
                    let level = level.max(self.get_lag_limit());
                    self.resume_level.get_or_insert(level.map(|it| it - it.div_ceil(8)));
                } else if !self.is_dropping && matches!(self.eviction, Eviction::None) {
                    return self.push_run(traffic, load, false, None);
                }
                should_pause
            }
            Traffic::Paced | Traffic::Unclassified => true,
        };
        let is_large = load.bytes >= LARGE_WRITE_BYTES && !origin.is_from(&self.consumer.own);
        let entry = self.paused.find_entry(origin);
        if should_pause && entry.is_none_or(|entry| !entry.is_active()) {
            self.exempt_write_count = count_queued_mail();
        }
        let was_queued = is_large && self.exempt_write_count > 0;
        self.exempt_write_count -= usize::from(was_queued);
        self.push_run(traffic, load, is_exempt || was_queued, Some((origin, should_pause)));
    }

    /// Follows the queue's level. A fall is taken from the front, and a rise is load that was added
    /// below the high watermark.
    pub fn set_level(&mut self, level: Load, now: Time) {
        if !self.total.covers(level) {
            self.push_run(Traffic::Unclassified, level.saturating_sub(self.total), false, None);
        } else if level != self.total {
            self.drain(self.total.saturating_sub(level), now);
        }
    }

    fn drain(&mut self, mut load: Load, now: Time) {
        self.advance_peer_time(now);
        self.paused.queue().record_progress();
        self.drain_rate.record(load, self.peer_time);
        while let Some(run) = self.runs.front_mut() {
            let drained = run.load.least(load);
            load -= drained;
            run.load -= drained;
            self.total -= drained;
            if run.is_exempt {
                self.exempt -= drained;
            }
            match run.traffic {
                Traffic::Direct => self.direct -= drained,
                Traffic::Shared => self.shared -= drained,
                _ => {}
            }
            // What was queued below the high watermark may have been shared traffic too.
            if matches!(run.traffic, Traffic::Shared | Traffic::Unclassified) {
                for rate in &mut self.read_rates {
                    rate.record(drained, self.peer_time);
                }
            }
            if run.load != Load::default() {
                if let Some(guard) = &mut run.pause_guard {
                    guard.remove_load(drained);
                }
                break;
            } else if run.traffic == Traffic::Shared {
                self.shared_arrivals.pop_front();
            }
            self.runs.pop_front();
        }
        self.is_dropping &= !self.shared_arrivals.is_empty();
        if self.resume_level.is_some_and(|level| level.covers(self.shared)) {
            self.release_shared_origins(|_, _| true);
        }
    }

    /// Applies the rules that depend on time. Returns when to call it again.
    pub fn review(&mut self, is_waiting_for_peer: bool, now: Time) -> Time {
        self.advance_peer_time(now);
        self.is_waiting_for_peer = is_waiting_for_peer;
        let (Some(origin), Some(&newest)) = (&self.last_shared_origin, self.shared_arrivals.back())
        else {
            return Time::NEVER;
        };
        let origin = origin.clone();
        self.decide_shared(&origin, self.shared);
        if self.resume_level.is_some() {
            self.release_shared_origins(|policy, origin| {
                let may_pause = matches!(policy.eviction, Eviction::None);
                let is_reading = may_pause && policy.is_reading(policy.get_config(origin));
                !is_reading && policy.decide_shared(origin, policy.shared) != PauseDecision::Pause
            });
        }
        // Once every message is past its grace and the peer is not reading, time changes nothing.
        let oldest = self.shared_arrivals[0];
        let events = self
            .read_rates
            .iter()
            .flat_map(|rate| [rate.reading_until, oldest + rate.period, newest + rate.period]);
        match events.filter(|time| *time > self.peer_time).min() {
            Some(time) if is_waiting_for_peer => now + REVIEW_PERIOD.min(time - self.peer_time),
            _ => Time::NEVER,
        }
    }

    fn classify_write(&self, origin: &Origin) -> Traffic {
        let Consumer { input, own, is_client, .. } = &self.consumer;
        let is_opted_in = match self.get_config(origin).policy {
            _ if origin.is_from(input) => return Traffic::Own,
            _ if origin.is_from(own) => return Traffic::Paced,
            SlowMember::Pace => return Traffic::Paced,
            policy => policy.applies_to_all(),
        };
        match is_client {
            true if is_opted_in || origin.is_shared() => Traffic::Shared,
            true => Traffic::Direct,
            false if is_opted_in && origin.group().is_some() => Traffic::Shared,
            false => Traffic::Paced,
        }
    }

    /// The rule for shared traffic, when the queue holds `shared` of it.
    fn evaluate_shared(&self, config: SlowConsumerConfig, shared: Load) -> PauseDecision {
        if !shared.reaches(self.get_lag_limit()) || !matches!(self.eviction, Eviction::None) {
            PauseDecision::Accept
        } else if self.is_reading(config) {
            PauseDecision::Pause
        } else if self.get_oldest_age() >= config.grace {
            PauseDecision::ApplyPolicy
        } else if shared.reaches(self.paused.queue().hard_limit.map(|it| it / 2)) {
            PauseDecision::Pause
        } else {
            PauseDecision::Accept
        }
    }

    fn decide_shared(&mut self, origin: &Origin, shared: Load) -> PauseDecision {
        let decision = self.evaluate_shared(self.get_config(origin), shared);
        if decision == PauseDecision::ApplyPolicy {
            self.apply_policy(origin);
        }
        decision
    }

    fn apply_policy(&mut self, origin: &Origin) {
        if self.get_config(origin).policy == SlowMember::Drop {
            self.is_dropping = true;
        } else if matches!(self.eviction, Eviction::None) {
            self.eviction = Eviction::Pending(origin.clone());
        }
    }

    fn release_shared_origins(&mut self, mut predicate: impl FnMut(&mut Self, &Origin) -> bool) {
        let mut is_any_paused = false;
        for index in 0..self.paused.entries().len() {
            let entry = self.paused.entries()[index].clone();
            if entry.is_active() && self.classify_write(entry.origin()) == Traffic::Shared {
                match predicate(self, entry.origin()) {
                    true => entry.release(),
                    false => is_any_paused = true,
                }
            }
        }
        self.resume_level.take_if(|_| !is_any_paused);
    }

    fn record_shared_origin(&mut self, origin: &Origin) {
        if self.last_shared_origin.as_ref().is_some_and(|last| last.id() == origin.id()) {
            return;
        }
        self.last_shared_origin = Some(origin.clone());
        let config = self.get_config(origin);
        if self.find_read_rate(config).is_none() {
            self.read_rates.push(ReadRate::new(config.grace, self.get_read_step(config)));
        }
    }

    /// Appends `load`. `charge` is the origin to count it for, and whether to pause that.
    fn push_run(
        &mut self,
        traffic: Traffic,
        load: Load,
        is_exempt: bool,
        charge: Option<(&Origin, bool)>,
    ) {
        self.total += load;
        if is_exempt {
            self.exempt += load;
        }
        let arrival = Time(self.peer_time.0.next_multiple_of(AGE_RESOLUTION_NANOS));
        match traffic {
            Traffic::Direct => self.direct += load,
            Traffic::Shared => self.shared += load,
            _ => {}
        }
        if let Some(last) = self.runs.back_mut()
            && (last.traffic, last.is_exempt) == (traffic, is_exempt)
            && !last.load.reaches(MAX_RUN_LOAD)
            && (traffic != Traffic::Shared || self.shared_arrivals.back() == Some(&arrival))
        {
            match (&mut last.pause_guard, charge) {
                (None, None) => return last.load += load,
                (Some(guard), Some((origin, should_pause))) if guard.is_for(origin) => {
                    guard.add_load(load, should_pause);
                    return last.load += load;
                }
                _ => {}
            }
        }
        if traffic == Traffic::Shared {
            self.shared_arrivals.push_back(arrival);
        }
        let pause_guard = charge.map(|(origin, pauses)| self.paused.add(origin, load, pauses));
        self.runs.push_back(Run { traffic, load, is_exempt, pause_guard });
    }

    fn advance_peer_time(&mut self, now: Time) {
        if self.is_waiting_for_peer {
            self.peer_time = self.peer_time + REVIEW_PERIOD.min(now - self.updated_at);
        }
        self.updated_at = self.updated_at.max(now);
    }

    fn get_config(&self, origin: &Origin) -> SlowConsumerConfig {
        SlowConsumerConfig::of(origin, &self.consumer.limits)
    }

    fn get_lag_limit(&self) -> Load {
        let items = self.paused.queue().hard_limit.items.div_ceil(2);
        Load { items, bytes: self.consumer.limits.lag }
    }

    fn get_read_step(&self, config: SlowConsumerConfig) -> Load {
        let bytes = config.normal_speed.get() as f64 * config.grace.as_secs_f64();
        Load { items: self.get_lag_limit().items.div_ceil(8), bytes: bytes as usize }
    }

    fn find_read_rate(&self, config: SlowConsumerConfig) -> Option<&ReadRate> {
        let step = self.get_read_step(config);
        self.read_rates.iter().find(|rate| (rate.period, rate.step) == (config.grace, step))
    }

    fn is_reading(&self, config: SlowConsumerConfig) -> bool {
        self.find_read_rate(config).is_some_and(|rate| rate.is_reading(self.peer_time))
    }

    fn get_oldest_age(&self) -> Duration {
        self.shared_arrivals.front().map_or(Duration::ZERO, |oldest| self.peer_time - *oldest)
    }
}

impl ReadRate {
    fn new(period: Duration, step: Load) -> Self {
        Self { period, step, drained: Load::default(), reading_until: Time::default() }
    }

    fn record(&mut self, load: Load, now: Time) {
        self.drained += load;
        if self.drained.reaches(self.step) {
            self.drained.items %= self.step.items.max(1);
            self.drained.bytes %= self.step.bytes.max(1);
            self.reading_until = now + self.period;
        }
    }

    fn is_reading(&self, now: Time) -> bool {
        now < self.reading_until
    }
}
