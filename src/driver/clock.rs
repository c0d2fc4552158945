//! Time as a plain number, and where it comes from.

use std::ops::{Add, Sub};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Nanoseconds since the runtime began. Sums saturate, at a time that never comes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(pub u64);

impl Time {
    pub const NEVER: Time = Time(u64::MAX);
}

impl Add<Duration> for Time {
    type Output = Time;

    #[inline]
    fn add(self, span: Duration) -> Time {
        Time(self.0.saturating_add(span.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl Sub for Time {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Time) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

#[derive(Clone)]
pub(crate) struct Clock {
    start: Instant,
    read: Arc<dyn Fn() -> Time + Send + Sync>,
    read_tick: fn() -> Option<i64>,
}

impl Clock {
    pub fn new(start: Instant, read: impl Fn() -> Time + Send + Sync + 'static) -> Self {
        Self { start, read: Arc::new(read), read_tick: || None }
    }

    pub fn with_ticks(self, read_tick: fn() -> Option<i64>) -> Self {
        Self { read_tick, ..self }
    }

    /// A value that changes every few milliseconds, and is much cheaper to read than the time.
    /// `None` if the clock has no such thing.
    #[inline]
    pub fn get_tick(&self) -> Option<i64> {
        (self.read_tick)()
    }

    #[inline]
    pub fn now(&self) -> Time {
        (self.read)()
    }

    pub fn time_of(&self, instant: Instant) -> Time {
        Time(0) + instant.saturating_duration_since(self.start)
    }

    pub fn instant(&self) -> Instant {
        self.start + (self.now() - Time(0))
    }
}
