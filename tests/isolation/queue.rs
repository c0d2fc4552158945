//! The flow-control rules for one output, backlog or set of asks in flight.
//!
//! A pause or a loss is *permitted* from the moment that its condition can hold, and *required*
//! once the condition certainly holds. The two differ by the lines that the kernel is about to take,
//! by the lines that arrived below the high watermark, and by [`CLOCK_TOLERANCE`].

use std::time::Duration;

use super::case::GRACE;
use super::events::Origin;

/// Timers have a resolution of 1 ms, and simulated callbacks take time.
pub const CLOCK_TOLERANCE: Duration = Duration::from_millis(5);
/// How long a queue on a wait-for cycle must stand still before a pause is lifted.
const CYCLE_TIMEOUT: Duration = Duration::from_millis(100);

/// The runtime notices a freeze by a late timer, so this much of one may count towards a timeout.
const FREEZE_TOLERANCE: Duration = Duration::from_millis(100);

/// In lines.
#[derive(Clone, Copy)]
pub struct Thresholds {
    pub low: usize,
    pub high: usize,
    /// What the owner's input may add above `high` before it is paused.
    pub own_allowance: usize,
    pub lag: usize,
    /// The shared traffic that a client must drain to count as reading for one `grace`.
    pub step: usize,
    pub hard: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Caused by the input of the queue's owner.
    Own,
    Direct,
    Shared,
}

struct Entry {
    origin: Origin,
    class: Class,
    enqueue_time: Duration,
    /// The queue was certainly above its high watermark before this was added. An entry of
    /// `Class::Own` also counts if it filled the queue.
    is_excess: bool,
}

struct Drain {
    entry_index: usize,
    time: Duration,
    is_certainly_counted: bool,
}

/// A permitted pause.
#[derive(Debug)]
pub struct Pause {
    pub origin: Origin,
    pub class: Class,
    /// The rule that requires it, if one does.
    pub required_by: Option<&'static str>,

    /// The entries that `origin` has added while it was required.
    pub overrun_count: usize,
    /// It has been on a wait-for cycle, with the queue at a standstill.
    pub may_be_lifted: bool,
}

pub struct Queue {
    thresholds: Thresholds,
    /// Every entry so far, drained or not.
    entries: Vec<Entry>,
    /// How many entries have certainly left, and how many may have.
    min_drained: usize,
    max_drained: usize,
    /// The entries that have left and may count as shared traffic.
    shared_drains: Vec<Drain>,
    /// Shared traffic has arrived in the full queue since it was last at its low watermark.
    is_measuring_rate: bool,
    /// The length of `shared_drains` at the last low watermark, where the runtime forgets the rate.
    rate_start: usize,
    last_change_time: Duration,
    /// The last drain, or the arrival in an empty queue.
    last_progress_time: Duration,
    /// The same, without the drains that the event loop may not have seen yet.
    pub last_seen_progress_time: Duration,
    /// The position in `shared_drains` of the last step that [`Self::claim_reading`] used.
    claimed_drain_count: usize,
    claimed_reading_end: Duration,
    pub pauses: Vec<Pause>,
    /// The most shared traffic since its pause was first permitted.
    peak_shared_count: usize,
    /// The time of a freeze that happened while it had entries.
    pub freeze_time: Option<Duration>,
    /// The `SlowMember` policy may have applied since the queue was last at its low watermark.
    pub is_loss_permitted: bool,
}

impl Queue {
    pub fn new(thresholds: Thresholds) -> Self {
        Self {
            thresholds,
            entries: Vec::new(),
            min_drained: 0,
            max_drained: 0,
            shared_drains: Vec::new(),
            is_measuring_rate: false,
            rate_start: 0,
            last_change_time: Duration::ZERO,
            last_progress_time: Duration::ZERO,
            last_seen_progress_time: Duration::ZERO,
            claimed_drain_count: 0,
            claimed_reading_end: Duration::ZERO,
            pauses: Vec::new(),
            peak_shared_count: 0,
            freeze_time: None,
            is_loss_permitted: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.get_certain().is_empty()
    }

    /// The entries that may still be queued.
    fn get_possible(&self) -> &[Entry] {
        &self.entries[self.min_drained..]
    }

    /// The entries that are certainly still queued.
    fn get_certain(&self) -> &[Entry] {
        &self.entries[self.max_drained..]
    }

    fn count_possible(&self, filter: impl Fn(&Entry) -> bool) -> usize {
        self.get_possible().iter().filter(|entry| filter(entry)).count()
    }

    fn count_excess(&self, filter: impl Fn(&Entry) -> bool) -> usize {
        self.get_certain().iter().filter(|entry| entry.is_excess && filter(entry)).count()
    }

    /// Adds an entry. `drain_limit` is how many entries, from the first, can leave without waiting.
    pub fn push(&mut self, origin: Origin, class: Class, drain_limit: usize, now: Duration) {
        let Thresholds { high, own_allowance, lag, .. } = self.thresholds;
        if self.get_certain().is_empty() {
            self.last_progress_time = now;
        }
        let is_excess = self.get_certain().len() + usize::from(class == Class::Own) > high;
        self.is_measuring_rate |= is_excess && class == Class::Shared;
        let required_before = self.get_requiring_rule(origin, class, now);
        self.entries.push(Entry { origin, class, enqueue_time: now, is_excess });
        self.drain_up_to(drain_limit, now);
        let is_permitted = self.get_possible().len() > high
            && match class {
                Class::Own => self.count_possible(|it| it.origin == origin) > own_allowance,
                Class::Direct => {
                    self.count_possible(|it| it.origin == origin && it.class == class) > high
                        || self.count_possible(|it| it.origin != origin && it.class == class) >= lag
                }
                Class::Shared => self.count_possible(is_shared) >= lag,
            };
        let position = self.pauses.iter().position(|it| it.origin == origin && it.class == class);
        if !is_permitted && position.is_none() {
            return;
        }
        let required_by = match class {
            Class::Shared => required_before,
            _ => self.get_requiring_rule(origin, class, now),
        };
        self.peak_shared_count = self.peak_shared_count.max(self.count_possible(is_shared));
        let pause = match position {
            Some(position) => &mut self.pauses[position],
            None => self.pauses.push_mut(Pause {
                origin,
                class,
                required_by: None,

                overrun_count: 0,
                may_be_lifted: false,
            }),
        };
        pause.overrun_count += usize::from(pause.required_by.is_some());
        pause.required_by = required_by.or(pause.required_by);
        self.update(now);
    }

    /// Returns the rule that requires a pause of `origin` to begin or continue.
    fn get_requiring_rule(
        &self,
        origin: Origin,
        class: Class,

        now: Duration,
    ) -> Option<&'static str> {
        let Thresholds { high, own_allowance, lag, hard, .. } = self.thresholds;
        if self.get_certain().len() <= high {
            return None;
        }
        match class {
            Class::Own => {
                let own_count = self.count_excess(|it| it.origin == origin);
                (own_count > own_allowance).then_some("own input above the high watermark")
            }
            Class::Direct => {
                let own_count = self.count_excess(|it| it.class == class && it.origin == origin);
                if own_count > high {
                    return Some("direct sends above the high watermark");
                }
                let other_count = self.count_excess(|it| it.class == class && it.origin != origin);
                (own_count > 0 && other_count >= lag)
                    .then_some("direct sends of other origins at lag")
            }
            Class::Shared if self.is_loss_permitted => None,
            Class::Shared => {
                let shared_count = self.count_excess(is_shared);
                // The pause ends an eighth below the level at which it began, which is at most the peak.
                let threshold = lag.max(self.peak_shared_count - self.peak_shared_count / 8 + 1);
                if shared_count >= threshold && self.is_certainly_reading(now) {
                    return Some("shared traffic at lag, reading");
                }
                (shared_count >= threshold.max(hard / 2))
                    .then_some("shared traffic at half the hard limit")
            }
        }
    }

    /// The first `count` entries can leave. The event loop will see to it in a moment.
    pub fn drain_up_to(&mut self, count: usize, now: Duration) {
        self.last_change_time = now;
        while self.max_drained < count.min(self.entries.len()) {
            let entry = &self.entries[self.max_drained];
            // The runtime does not classify what arrives below the high watermark.
            let may_be_unclassified =
                !entry.is_excess && self.get_possible().len() > self.thresholds.low;
            if is_shared(entry) || may_be_unclassified {
                self.shared_drains.push(Drain {
                    entry_index: self.max_drained,
                    time: now,
                    is_certainly_counted: is_shared(entry) && self.is_measuring_rate,
                });
            }
            self.max_drained += 1;
            self.last_progress_time = now;
        }
        if self.get_certain().len() <= self.thresholds.low {
            self.is_measuring_rate = false;
            self.rate_start = self.shared_drains.len();
            for entry in &mut self.entries[self.max_drained..] {
                entry.is_excess = false;
            }
        }
    }

    /// Removes the oldest entry at once.
    pub fn pop(&mut self, now: Duration) {
        self.drain_up_to(self.max_drained + 1, now);
        self.min_drained = self.max_drained;
        self.update(now);
    }

    /// Applies the passage of time, and ends the requirements that no longer certainly hold.
    pub fn update(&mut self, now: Duration) {
        if now > self.last_change_time + CLOCK_TOLERANCE {
            self.min_drained = self.max_drained;
        }
        if self.min_drained == self.max_drained {
            self.last_seen_progress_time = self.last_progress_time;
        }
        if self.get_possible().len() >= self.thresholds.lag && !self.is_loss_permitted {
            let oldest = self.get_possible().iter().find(|entry| is_shared(entry));
            self.is_loss_permitted = oldest
                .is_some_and(|entry| self.get_max_age(entry.enqueue_time, now) >= GRACE)
                && self.count_possible(is_shared) >= self.thresholds.lag
                && !self.is_certainly_reading(now);
        }
        for index in 0..self.pauses.len() {
            let Pause { origin, class, required_by, .. } = self.pauses[index];
            if required_by.is_some() && self.get_requiring_rule(origin, class, now).is_none() {
                self.pauses[index].required_by = None;
                self.pauses[index].overrun_count = 0;
            }
        }
    }

    /// Ends the permissions that no longer hold. Every loop is idle, so the level is exact.
    pub fn settle(&mut self) {
        self.min_drained = self.max_drained;
        let Thresholds { low, lag, .. } = self.thresholds;
        let entries = &self.entries[self.max_drained..];
        self.is_loss_permitted &= entries.len() > low;
        self.pauses.retain(|pause| {
            let count = entries.iter().filter(|entry| entry.class == pause.class).count();
            match pause.class {
                _ if entries.len() <= low => false,
                _ if pause.may_be_lifted => true,
                Class::Shared => count > lag - lag / 8,
                _ => entries.iter().any(|entry| entry.origin == pause.origin),
            }
        });
        if self.pauses.iter().all(|pause| pause.class != Class::Shared) {
            self.peak_shared_count = 0;
        }
    }

    /// Returns the most time that the runtime may have counted since `start`.
    fn get_max_age(&self, start: Duration, now: Duration) -> Duration {
        let includes_freeze = self.freeze_time.is_some_and(|time| start <= time);
        now - start
            + CLOCK_TOLERANCE
            + if includes_freeze { FREEZE_TOLERANCE } else { Duration::ZERO }
    }

    pub fn is_at_standstill(&self, now: Duration) -> bool {
        self.get_max_age(self.last_progress_time, now) >= CYCLE_TIMEOUT
    }

    /// Whether shared traffic may be paused although the client is not reading.
    pub fn is_absorbing_flood(&self, now: Duration) -> bool {
        let half = self.thresholds.hard / 2;
        self.count_possible(is_shared) > half - half / 8 && !self.is_certainly_overdue(now)
    }

    /// Whether the `SlowMember` policy applies to the next shared message, unless the client is reading.
    pub fn is_certainly_lagging(&self, now: Duration) -> bool {
        self.get_certain().len() >= self.thresholds.lag
            && self.count_excess(is_shared) >= self.thresholds.lag
            && self.is_certainly_overdue(now)
    }

    fn is_certainly_overdue(&self, now: Duration) -> bool {
        let oldest = self.get_certain().iter().find(|entry| entry.is_excess && is_shared(entry));
        oldest.is_some_and(|entry| now > entry.enqueue_time + GRACE + CLOCK_TOLERANCE)
    }

    /// A whole step was drained within `grace`, so one has ended in that time, wherever steps begin.
    fn is_certainly_reading(&self, now: Duration) -> bool {
        let drains = self.shared_drains[self.rate_start..].iter().rev();
        let recent = drains.take_while(|drain| self.get_max_age(drain.time, now) < GRACE);
        recent
            .filter(|drain| drain.is_certainly_counted && drain.entry_index < self.min_drained)
            .count()
            >= self.thresholds.step
    }

    /// Returns the `shared_drains` count of the earliest unclaimed step that makes it reading at `time`.
    fn find_step(&self, time: Duration) -> Option<usize> {
        let mut counts = self.claimed_drain_count + self.thresholds.step..=self.shared_drains.len();
        counts.find(|count| self.shared_drains[count - 1].time + GRACE + CLOCK_TOLERANCE >= time)
    }

    pub fn may_be_reading(&self, time: Duration) -> bool {
        time <= self.claimed_reading_end || self.find_step(time).is_some()
    }

    /// Records that the library treated the client as reading at `time`, and returns whether it could.
    /// One step pays for one `grace`, so a client that trickles runs out.
    pub fn claim_reading(&mut self, time: Duration) -> bool {
        if time <= self.claimed_reading_end {
            return true;
        }
        let Some(count) = self.find_step(time) else { return false };
        self.claimed_drain_count = count;
        self.claimed_reading_end =
            self.shared_drains.last().unwrap().time + GRACE + CLOCK_TOLERANCE;
        true
    }
}

fn is_shared(entry: &Entry) -> bool {
    entry.class == Class::Shared
}
