//! Counts that one thread writes and any thread reads, so that counting needs no atomic addition.

mod histogram;
mod listener;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub use histogram::Histogram;
pub(crate) use histogram::Recorder;
pub use listener::ListenerSnapshot;
pub(crate) use listener::{ListenerStats, Traffic};

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.get())
    }

    /// For counters that only one thread writes, which need no atomic addition.
    #[inline]
    pub fn add(&self, amount: i64) {
        self.0.store(self.get().wrapping_add_signed(amount), Relaxed);
    }

    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    pub fn add_shared(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    /// Adds one, unless another thread has changed it since it was `seen`.
    pub fn step_from(&self, seen: u64) -> bool {
        self.0.compare_exchange(seen, seen + 1, Relaxed, Relaxed).is_ok()
    }

    #[inline]
    pub fn add_time(&self, span: Duration) {
        self.add(span.as_nanos() as i64);
    }

    #[inline]
    pub fn set_time(&self, span: Duration) {
        self.set(span.as_nanos() as u64);
    }
}
