//! Finds and breaks deadlocks among paused connections.
//!
//! A full queue pauses a connection's input. If that queue drains only by what the same input
//! brings, directly or through other paused connections, nothing would ever move. The owner of a
//! full queue therefore publishes which inputs the queue waits for, and searches for a cycle.
//! Nothing here runs until a queue has been still for [`STILL_PERIOD`].

use std::time::Duration;

use ahash::AHashSet;

use super::paused::PauseEntry;
use super::{Origin, PausedOrigins};
use crate::driver::Time;

/// A queue from which nothing has left for this long is still.
pub(crate) const STILL_PERIOD: Duration = Duration::from_millis(100);
/// A queue that stays still is examined less often, down to this period.
const MAX_REVIEW_PERIOD: Duration = Duration::from_secs(1);
/// Bounds the cost of one search.
const MAX_VISITED_INPUTS: usize = 1024;

/// The inputs that can drain a queue.
#[derive(Clone, Default)]
pub(crate) struct WaitSet {
    pub inputs: Vec<Origin>,
    /// It also waits for the connections that a paused origin's mail has reached.
    pub includes_reached: bool,
}

impl PausedOrigins {
    /// Lifts each pause that is on a cycle, unless `is_over_budget`. If that is not possible and the
    /// queue stays still for `stall_timeout`, the connection is told to end.
    /// Returns when to call it again. It resumes origins, so no lock that they take may be held.
    pub fn break_cycles(
        &self,
        get_wait_set: impl FnOnce() -> WaitSet,
        is_over_budget: bool,
        stall_timeout: Duration,
        now: Time,
    ) -> Time {
        let still_for = now - self.queue().get_last_progress();
        if still_for < STILL_PERIOD {
            return now + (STILL_PERIOD - still_for);
        }
        let wait_set = get_wait_set();
        if wait_set.includes_reached || !wait_set.inputs.is_empty() {
            self.queue().set_waits_for_peer(true);
        }
        *self.queue().wait_set.lock() = wait_set;
        for entry in self.entries() {
            let is_deadlocked =
                entry.origin().is_connection() && entry.is_active() && is_on_cycle(entry, now);
            if is_deadlocked && (is_over_budget || !entry.lift()) && still_for >= stall_timeout {
                entry.origin().report_deadlock();
            }
        }
        now + (still_for / 4).clamp(STILL_PERIOD, MAX_REVIEW_PERIOD)
    }
}

fn is_on_cycle(start: &PauseEntry, now: Time) -> bool {
    let mut inputs = get_awaited_inputs(start);
    let mut visited = AHashSet::new();
    while let Some(input) = inputs.pop() {
        if input.is_from(start.origin()) {
            return true;
        }
        if input.is_paused() && visited.len() < MAX_VISITED_INPUTS && visited.insert(input.id()) {
            for entry in input.get_active_entries() {
                if now >= entry.queue().get_last_progress() + STILL_PERIOD {
                    inputs.extend(get_awaited_inputs(&entry));
                }
            }
        }
    }
    false
}

fn get_awaited_inputs(entry: &PauseEntry) -> Vec<Origin> {
    let WaitSet { mut inputs, includes_reached } = entry.queue().wait_set.lock().clone();
    if includes_reached {
        inputs.extend(entry.origin().get_reached_inputs());
    }
    inputs
}
