//! Keeps each phase of a turn to its time budget without a clock read per callback.
//!
//! The clock is read after 1, 2, 4 and at most 64 callbacks, for as long as they prove fast. The
//! callbacks of an actor that is new, or was slow, are timed one by one: it is *watched*.
//!
//! A phase that sends to many connections gets more time, 2 ms for 1,000. Otherwise it would end
//! after one message to all of them, and each message would cost each of them a system call.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{LoopHandle, run_queue};
use crate::driver::Time;

const LONGEST_STRIDE: u32 = 64;
const SLOW_NANOS: u64 = 250_000;
/// Enough to span the fast callbacks between an actor's slow ones. Timing them costs a few µs.
const WATCHED_CALLBACKS: u8 = u8::MAX;
/// Less than the write that it may save.
const TIME_PER_WOKEN: Duration = Duration::from_micros(2);

pub(crate) struct TimeBudget {
    shared: Arc<LoopHandle>,
    now: Time,
    deadline: Time,
    /// The phase's deadline before it woke anyone, and how many were runnable then.
    planned: (Time, usize),
    stride: u32,
    left: u32,
}

impl TimeBudget {
    pub(super) fn new(shared: Arc<LoopHandle>) -> Self {
        let (now, deadline) = (shared.clock().now(), Time::NEVER);
        Self { shared, now, deadline, planned: (deadline, 0), stride: 1, left: 1 }
    }

    /// The time at the last look.
    #[inline]
    pub fn now(&self) -> Time {
        self.now
    }

    pub fn look(&mut self) -> Time {
        self.now = self.shared.clock().now();
        self.shared.stats.beat(self.now);
        self.shared.meter.loop_time.store(self.now.0, Relaxed);
        self.now
    }

    /// Counts a callback, and says whether there is time for another.
    /// `watched` belongs to the actor that ran, and is how many more of its callbacks to time.
    #[inline]
    pub fn tick(&mut self, watched: &mut u8) -> bool {
        self.left -= 1;
        if self.left == 0 || *watched > 0 {
            self.measure(watched);
        }
        !self.is_spent()
    }

    #[inline]
    pub fn is_spent(&self) -> bool {
        self.now >= self.deadline
    }

    /// Whether the phase ends only when its work does.
    pub fn is_unlimited(&self) -> bool {
        self.deadline == Time::NEVER
    }

    /// Begins a turn, and returns the time.
    pub(super) fn restart(&mut self) -> Time {
        self.left = self.stride;
        self.look()
    }

    /// Begins a phase, and returns the time.
    pub(super) fn allow(&mut self, budget: Duration) -> Time {
        self.deadline = self.now + budget;
        self.planned = (self.deadline, self.runnable());
        self.now
    }

    /// How many actors have been woken, or will be by a waiting publish. They are likely the same.
    fn runnable(&self) -> usize {
        run_queue::len().max(self.shared.publishes.audience())
    }

    #[inline(never)]
    fn measure(&mut self, watched: &mut u8) {
        let before = self.now;
        (self.stride, *watched) = match self.look().0 - before.0 {
            SLOW_NANOS.. => (1, WATCHED_CALLBACKS),
            _ => (LONGEST_STRIDE.min(2 * self.stride), watched.saturating_sub(1)),
        };
        self.left = self.stride;
        let (deadline, runnable) = self.planned;
        if self.now >= deadline {
            let woken = self.runnable().saturating_sub(runnable) as u64;
            let writers = woken.min(self.shared.stats.connections.get());
            self.deadline = deadline + TIME_PER_WOKEN * writers as u32;
        }
    }
}
