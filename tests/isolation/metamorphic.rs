//! Compares two runs that differ only in traffic which must not matter. It uses no rule of the model.

use std::collections::BTreeMap;

use super::case::Case;
use super::events::Event;
use super::peers::{Run, run_case};
use crate::common::cases::{CheckResult, ensure, print_events_on_failure};

/// Checks that each client of `baseline` receives the same lines in `variant`, and ends alike.
pub fn compare_runs(baseline: &Case, variant: &Case) -> CheckResult {
    let (expected_run, actual_run) = (run_case(baseline), run_case(variant));
    let check_result = (0..baseline.clients.len()).try_for_each(|client| {
        let (expected, actual) = (get_exit(&expected_run, client), get_exit(&actual_run, client));
        ensure!(actual == expected, "the exit of client {client} is {actual:?}, not {expected:?}");
        let (expected, actual) = (get_lines(&expected_run, client), get_lines(&actual_run, client));
        ensure!(actual == expected, "client {client} received {actual:?}, not {expected:?}");
        Ok(())
    });
    print_events_on_failure(&check_result, &expected_run.events);
    print_events_on_failure(&check_result, &actual_run.events);
    check_result
}

fn get_exit(run: &Run, index: usize) -> Option<String> {
    run.events.iter().find_map(|(_, event)| match event {
        Event::Stopped { client, exit } if *client == index => Some(format!("{exit:?}")),
        _ => None,
    })
}

/// Returns the lines other than heartbeats, by origin, since origins may interleave in any way.
fn get_lines(run: &Run, client: usize) -> BTreeMap<&str, Vec<&str>> {
    let mut lines = BTreeMap::<_, Vec<_>>::new();
    for line in str::from_utf8(&run.received[client]).unwrap().lines() {
        let (origin, rest) = line.split_once(' ').unwrap();
        if !origin.starts_with("Timer") {
            lines.entry(origin).or_default().push(rest.trim_ascii_end());
        }
    }
    lines
}
