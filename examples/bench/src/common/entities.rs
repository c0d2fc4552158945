//! The work of the entity rows. Loads and saves complete at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub const ENTITY_COUNT: u64 = 100_000;

/// Visits every key below [`ENTITY_COUNT`] once in each cycle, in a scattered order.
fn pick_key(index: u64) -> u64 {
    index * 61_813 % ENTITY_COUNT
}

/// Maps an operation's index to its key and its message, which is whether to passivate.
pub type Plan = fn(u64) -> (u64, bool);

pub const ACTIVATE: Plan = |index| (index, false);
pub const SEND_TO_ACTIVE: Plan = |index| (pick_key(index), false);
pub const CYCLE: Plan = |index| (index, true);

/// Counts finished operations: a message that keeps its entity active, or a save.
#[derive(Clone)]
pub struct Progress {
    remaining: Arc<AtomicU64>,
    finished: (flume::Sender<()>, flume::Receiver<()>),
}

impl Progress {
    pub fn new() -> Self {
        Self { remaining: Arc::default(), finished: flume::unbounded() }
    }

    pub fn expect_operations(&self, count: u64) {
        self.remaining.store(count, Relaxed);
    }

    /// Only the contender's one thread calls it, so it needs no atomic decrement.
    pub fn finish_operation(&self) {
        let remaining = self.remaining.load(Relaxed).wrapping_sub(1);
        self.remaining.store(remaining, Relaxed);
        if remaining == 0 {
            self.finished.0.send(()).expect("`self` has a receiver");
        }
    }

    /// It gets one message when the expected operations have finished.
    pub fn get_receiver(&self) -> &flume::Receiver<()> {
        &self.finished.1
    }
}
