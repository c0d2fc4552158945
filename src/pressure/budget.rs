//! The one budget for what all the connections of a runtime hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::driver::Time;

/// A loop tells the others of its use only in steps of this size.
const STEP: isize = 1 << 20;
/// Time for the clients that were reset to give their memory back.
const RECLAIM_PERIOD: Duration = Duration::from_millis(20);

pub(crate) struct Budget {
    pub limit: usize,
    used: AtomicIsize,
    next_reclaim: AtomicU64,
}

/// Counts a shared payload or a backlog until it is dropped.
pub(crate) struct Charge(Arc<Budget>, isize);

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: 0.into(), next_reclaim: 0.into() })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed).max(0) as usize
    }

    /// Takes a loop's change of use, if it has grown large enough to matter.
    pub fn settle(&self, change: &mut isize) {
        if change.abs() >= STEP.min((self.limit / 64) as isize) {
            self.used.fetch_add(std::mem::take(change), Relaxed);
        }
    }

    pub fn is_exceeded(&self) -> bool {
        self.used() > self.limit
    }

    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge(self.clone(), 0);
        charge.set_bytes(bytes);
        charge
    }

    /// How much the caller should free, if it is the first to find the budget exceeded. That is an
    /// eighth more than needed, since finding whom to reset takes a look at every actor.
    pub fn begin_reclaim(&self, now: Time) -> Option<usize> {
        let excess = self.used().checked_sub(self.limit).filter(|excess| *excess > 0)?;
        let claim = |next| (now.0 >= next).then_some((now + RECLAIM_PERIOD).0);
        self.next_reclaim.try_update(Relaxed, Relaxed, claim).ok()?;
        Some(excess + self.limit / 8)
    }
}

impl Charge {
    pub fn get_bytes(&self) -> usize {
        self.1 as usize
    }

    /// Returns whether the budget is exceeded.
    pub fn set_bytes(&mut self, bytes: usize) -> bool {
        let old_bytes = std::mem::replace(&mut self.1, bytes as isize);
        self.0.used.fetch_add(self.1 - old_bytes, Relaxed);
        self.0.is_exceeded()
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.used.fetch_sub(self.1, Relaxed);
    }
}
