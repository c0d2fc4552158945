//! Compares what reached the sinks with the shutdown's report, in both directions.

use std::time::Duration;

use super::case::{
    Behavior, Case, Flush, NEVER_FINISHES, Reader, Request, SHUTDOWN_DEADLINE, STEP, Sink, Stage,
};
use super::peers::Run;
use crate::common::cases::{self, CheckResult, Counters, ensure};

pub fn check_run(case: &Case, run: &Run, counters: &Counters) -> CheckResult {
    let check_result = cases::combine_results([
        ("Conservation", check_conservation(run, counters)),
        ("Completion", check_completion(case, run, counters)),
        ("Order", check_stop_order(case, run, counters)),
        ("Duration", check_duration(case, run, counters)),
    ]);
    cases::print_events_on_failure(&check_result, &[run]);
    check_result
}

/// If the report is clean, nothing is missing. This check has no exemption.
fn check_conservation(run: &Run, counters: &Counters) -> CheckResult {
    let Run { ledger, report, clients, .. } = run;
    let mut is_complete = true;
    for item in &ledger.accepted_items {
        let count = ledger.stored_items.iter().filter(|stored| *stored == item).count();
        ensure!(count <= 1, "item {item} was stored {count} times");
        ensure!(count == 1 || !report.is_clean(), "the report is clean without item {item}");
        is_complete &= count == 1;
    }
    for (client, line) in &ledger.expected_lines {
        let is_received = clients[*client].text.contains(line);
        ensure!(
            is_received || !report.is_clean(),
            "the report is clean, but client {client} lacks {line}"
        );
        is_complete &= is_received;
    }
    for (client, received) in clients.iter().enumerate() {
        ensure!(received.has_clean_end.is_some(), "client {client} is still connected");
    }
    counters.record_coverage(match (report.is_clean(), is_complete) {
        (true, _) => "clean report",
        (false, false) => "unclean report, items missing",
        (false, true) => "unclean report, no item missing",
    });
    Ok(())
}

/// The converse: the report is clean unless the case has one of these reasons.
fn check_completion(case: &Case, run: &Run, counters: &Counters) -> CheckResult {
    let has_stage = |filter: fn(Behavior) -> bool| case.stages.iter().any(|it| filter(it.behavior));
    let has_stalled_peer = case.sink == Sink::Remote(Reader::Stalled)
        || case.clients.iter().any(|client| client.reader == Reader::Stalled);
    let has_endless_work = case.clients.iter().any(|it| it.request == Request::Job(NEVER_FINISHES))
        || has_stage(|behavior| {
            matches!(
                behavior,
                Behavior::Sleeps(NEVER_FINISHES)
                    | Behavior::Batches { job_duration: NEVER_FINISHES, .. }
            )
        });
    let has_slow_backlog = has_stage(
        |behavior| matches!(behavior, Behavior::Throttles { period, flush: None } if period > Duration::from_secs(1)),
    );
    let has_late_backlog = run.ledger.late_backlog_item_count > 0
        && has_stage(|behavior| matches!(behavior, Behavior::Throttles { flush: None, .. }));
    let has_panic = case.stages.iter().any(|stage| get_flush(stage) == Some(Flush::Panic));
    // Stop work and publishes are awaited, and the loops synchronize, only at a change of type.
    let has_unordered_pair = case.stages.array_windows().any(|[sender, receiver]| {
        sender.type_index == receiver.type_index
            && (!is_same_loop(case, sender, receiver)
                || sender.behavior == Behavior::Publishes
                || matches!(get_flush(sender), Some(Flush::Job | Flush::Task)))
    });
    let is_sink_misplaced = case.is_sink_spawned_last && !matches!(case.sink, Sink::Remote(_));
    ensure!(
        run.report.is_clean()
            || counters.exempt_if(has_stalled_peer, "peer that does not read")
            || counters.exempt_if(has_endless_work, "work that outlasts the deadline")
            || counters.exempt_if(has_panic, "panic in `stopped`")
            || counters.exempt_if(is_sink_misplaced, "sink spawned after its senders")
            || counters.exempt_if(has_slow_backlog, "backlog slower than an item a second")
            || counters.exempt_if(has_late_backlog, "backlog filled late and not flushed")
            || counters.exempt_if(has_unordered_pair, "adjacent stages of one type"),
        "the report has no reason to be unclean: {:?}",
        run.report
    );
    Ok(())
}

fn get_flush(stage: &Stage) -> Option<Flush> {
    match stage.behavior {
        Behavior::Batches { flush, .. } => Some(flush),
        Behavior::Throttles { flush, .. } => flush,
        _ => None,
    }
}

fn is_same_loop(case: &Case, first: &Stage, second: &Stage) -> bool {
    first.loop_index % case.loop_count == second.loop_index % case.loop_count
}

/// Plain actors stop after the clients, and in reverse order of their spawns.
fn check_stop_order(case: &Case, run: &Run, counters: &Counters) -> CheckResult {
    let order = &run.ledger.stop_order;
    ensure!(!run.ledger.stopped_with_open_clients, "a plain actor stopped before a client");
    let sink_position = case.stages.len();
    let plain_count = sink_position + usize::from(!matches!(case.sink, Sink::Remote(_)));
    ensure!(order.len() == plain_count, "not every `stopped` ran once: {order:?}");
    for (index, &earlier) in order.iter().enumerate() {
        for &later in &order[index + 1..] {
            let is_in_order = match case.is_sink_spawned_last {
                true if earlier == sink_position || later == sink_position => {
                    later != sink_position
                }
                _ => earlier < later,
            };
            let is_one_type_on_two_loops = later < earlier
                && case.stages.get(later..=earlier).is_some_and(|stages| {
                    stages.iter().all(|stage| stage.type_index == stages[0].type_index)
                        && !is_same_loop(case, &case.stages[earlier], &case.stages[later])
                });
            ensure!(
                is_in_order
                    || counters.exempt_if(is_one_type_on_two_loops, "one type on two loops")
                    || counters.exempt_if(run.report.timed_out, "stop order after a timeout"),
                "the actors stopped in the order {order:?}"
            );
        }
    }
    Ok(())
}

/// A shutdown ends by its deadline, and at once if the server is idle.
fn check_duration(case: &Case, run: &Run, counters: &Counters) -> CheckResult {
    let duration = run.shutdown_duration;
    ensure!(duration <= SHUTDOWN_DEADLINE + 2 * STEP, "the shutdown took {duration:?}");
    let is_idle = case.clients.is_empty()
        && case.source_item_count == 0
        && case.sink != Sink::Remote(Reader::Stalled)
        && case.stages.iter().all(|it| !matches!(get_flush(it), Some(Flush::Job | Flush::Task)));
    if is_idle {
        counters.record_coverage("idle server");
        ensure!(duration <= 10 * STEP, "the shutdown of an idle server took {duration:?}");
    }
    Ok(())
}
