//! What depends on exact times or on rare orders of events, in the simulator.

#[path = "../common/mod.rs"]
mod common;

mod answer_streams;
mod deadlines;
mod failed_sockets;
mod fairness;
mod groups;
mod large_groups;
mod manual_claims;
mod memory;
mod notices;
mod reuse;
mod shutdown;
mod slow_clients;
mod stop_work;
mod subscriptions;
mod task_replies;
mod tasks;
mod timers;
mod wait_cycles;
mod waiting;

use std::time::Duration;

use pinloop::sim::{self, Sim};

const AT: &str = "127.0.0.1:7";
const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// One simulation for each seed.
fn sims(loops: usize) -> impl Iterator<Item = Sim> {
    sim::seeds(10).map(move |seed| Sim::builder().loops(loops).simulate(seed).unwrap())
}

/// Runs until `condition` holds, and returns how long that took.
#[track_caller]
fn time_until(sim: &Sim, condition: impl FnMut() -> bool) -> Duration {
    let start = sim.elapsed();
    sim.until(condition);
    sim.elapsed() - start
}

/// Allows for stalls, and for the work before the clock starts.
#[track_caller]
fn assert_about(took: Duration, expected: Duration) {
    assert!(took.abs_diff(expected) < 50 * MILLISECOND, "took {took:?}, not {expected:?}");
}
