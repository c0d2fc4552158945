//! The guarantees about how actors end, as statements about a journal.

use pinloop::{Failure, SlowMember};

use super::case::{Answer, Case, Kind};
use super::history::{History, NEVER, Send};
use super::journal::{End, Event, Fault, Origin, Request};
use super::model::{get_expected_output, may_be_at_hard_limit, was_dropped};
use crate::common::cases::{CheckResult, Counters, ensure};

pub fn check_contained(history: &History, counters: &Counters) -> CheckResult {
    let History { nodes, case, events, .. } = history;
    for (node, node_history) in nodes.iter().enumerate() {
        let (start_count, ends) = (node_history.streams.len(), &node_history.ends);
        ensure!(ends.len() == start_count, "node {node} began {start_count} times: {ends:?}");
        for (stream, (ended, why)) in node_history.streams.iter().zip(ends) {
            let had = |fault| history.has_fault(node, stream.began + 1..=*ended, |it| it == fault);
            let is_justified = match why {
                End::Shutdown => *ended > history.shutting_down,
                End::Stopped => had(Fault::Stop) || had(Fault::StopRequested),
                End::Aborted => had(Fault::Abort),
                End::Panicked => had(Fault::Panic),
                End::PeerClosed => had(Fault::HalfClose) || had(Fault::Network),
                End::Network => had(Fault::Network),
                End::Evicted => {
                    case.nodes[node].in_group && case.settings.policy == SlowMember::Evict
                }
                End::Other(_) => false,
            };
            ensure!(is_justified, "node {node} ended for no reason of its own: {why:?}");
            ensure!(!why.is_clean() || !had(Fault::Panic), "node {node} outlived its panic");
        }
        let Some(before) = events.get(..history.quiet) else { continue };
        for (target, other) in nodes.iter().enumerate() {
            let has_ended = other.ends.last().is_some_and(|(at, _)| *at < history.quiet);
            let count = |expected: Event| before.iter().filter(|event| **event == expected).count();
            let watch_count = if has_ended { count(Event::Watching { node, target }) } else { 0 };
            let notice_count = count(Event::Notified { node, target });
            let first_watch = before.iter().position(|it| *it == Event::Watching { node, target });
            let may_be_down = |time| history.may_be_down(node, time..=history.quiet);
            ensure!(
                notice_count == watch_count
                    || notice_count < watch_count
                        && counters
                            .exempt_if(first_watch.is_some_and(may_be_down), "watcher ended"),
                "node {node} got {notice_count} notices of {target}, not {watch_count}"
            );
        }
    }
    Ok(())
}

/// If an exit or the report is clean, nothing was lost. If nothing was lost, both are clean.
pub fn check_drained(history: &History, counters: &Counters) -> CheckResult {
    let History { nodes, case, sends, shutting_down, .. } = history;
    let Some(Event::ShutDown(report)) = history.events.last() else { unreachable!() };
    let mut has_loss = false;
    for (id, send) in sends {
        let refusal_time = send.refused.as_ref().map(|_| send.returned);
        let Some(time) = send.dead.last().copied().or(refusal_time) else { continue };
        has_loss |= time > *shutting_down;
        let Some(to) = send.to.filter(|_| !matches!(send.refused, Some((Failure::Full, _)))) else {
            continue;
        };
        let is_down = history.may_be_down(to, send.began..=time);
        ensure!(
            is_down
                || counters.exempt_if(!send.is_awaited, "send that shutdown does not await")
                || counters.exempt_if(
                    send.refused.is_some() && may_follow_slow_client(history, send.origin, to),
                    "work behind a slow client",
                ),
            "shutdown lost send {id}: {send:?}"
        );
        // On real threads, the shutdown begins a moment after its journal entry.
        if send.began < *shutting_down || !history.is_simulated() {
            continue;
        }
        let is_client = case.nodes[to].kind == Kind::Client;
        let is_accepted_work = match send.origin {
            Origin::StopHook(_) => true,
            Origin::Client(from) => case.nodes[from].kind == Kind::Client,
            Origin::TrySend => send.is_awaited && send.refused.is_none(),
            _ => send.is_awaited,
        };
        ensure!(
            !report.is_clean()
                || !is_accepted_work
                || counters.exempt_if(is_down && is_client, "mail for a client that has left")
                || counters.exempt_if(history.may_be_evicted(to), "mail after an eviction")
                || counters
                    .exempt_if(is_client && send.may_be_shared, "broadcast to a closed client"),
            "the report is clean without send {id}: {send:?}"
        );
        if let Origin::StopHook(from) = send.origin
            && !is_down
        {
            ensure!(get_depth(case, from) >= get_depth(case, to), "node {to} ended before {from}");
        }
    }
    let is_late = |time: &usize| time > shutting_down;
    has_loss |=
        nodes.iter().flat_map(|it| &it.ends).any(|(time, why)| is_late(time) && !why.is_clean());
    has_loss |= history.calls.values().any(|call| {
        let has_ended_late = nodes[call.node].ends.iter().any(|(time, _)| is_late(time));
        // A job from `stopped` has no outcome, and is lost only if the pool refuses it.
        let has_run = matches!(call.origin, Origin::StopHook(_)) && !call.runs.is_empty();
        has_ended_late && call.outcomes.is_empty() && !has_run
    });
    ensure!(report.is_clean() || has_loss && !report.timed_out, "nothing was lost: {report:?}");
    counters.record_coverage(if report.is_clean() { "clean report" } else { "unclean report" });

    for (id, call) in &history.calls {
        match (call.request, call.outcomes.first()) {
            (Request::Job { .. }, _) => ensure!(
                call.runs.len() == 1 || may_be_at_hard_limit(history, call),
                "job {id} did not run: {call:?}"
            ),
            (
                Request::Ask { to, answer: Answer::Now | Answer::Later, .. },
                Some((time, Err(Failure::Unanswered | Failure::Closed))),
            ) => ensure!(
                history.may_be_down(to, call.made..=*time)
                    || !call.is_awaited
                    || may_follow_slow_client(history, call.origin, to),
                "shutdown failed ask {id}: {call:?}"
            ),
            _ => {}
        }
    }
    (0..nodes.len())
        .filter(|node| case.nodes[*node].kind.has_socket())
        .try_for_each(|node| check_close(history, node, counters))
}

/// Other clients are not kept open for the jobs that a slow client holds back by not reading.
fn may_follow_slow_client(history: &History, origin: Origin, other: usize) -> bool {
    // These two do not say which client began the work.
    let is_hidden = matches!(origin, Origin::TrySend | Origin::Group);
    let is_cause = |node: usize| node != other && (is_hidden || origin == Origin::Client(node));
    let mut later = history.events[history.shutting_down..].iter();
    history.case.nodes[other].kind == Kind::Client
        && later.any(|event| matches!(event, Event::ClientRead { node, .. } if is_cause(*node)))
}

/// A shutdown stops clients, then plain actors, then outbound connections.
fn get_depth(case: &Case, node: usize) -> u8 {
    match case.nodes[node].kind {
        Kind::Client => 0,
        Kind::Plain | Kind::Supervised => 1,
        Kind::Outbound | Kind::Reconnecting => 2,
    }
}

fn check_close(history: &History, node: usize, counters: &Counters) -> CheckResult {
    let node_history = &history.nodes[node];
    for (stream, (ended, why)) in node_history.streams.iter().zip(&node_history.ends) {
        let has_failed = !why.is_clean() && history.may_have_failed(node, *ended..=*ended);
        // The peer may also reset after the node has ended.
        let has_network_fault = history.has_fault(node, *ended..=NEVER, |it| it == Fault::Network);
        let is_exempt =
            || counters.exempt_if(has_failed || has_network_fault, "close after a failure");
        let is_whole = stream.received.len() == get_expected_output(&stream.writes).len();
        ensure!(is_whole || is_exempt(), "the peer of {node} missed some output");
        ensure!(
            stream.clean_end == Some(why.is_clean())
                || counters.exempt_if(has_network_fault, "end of stream after a network fault"),
            "node {node} ended with {why:?}, and its peer saw clean_end={:?}",
            stream.clean_end
        );
        ensure!(
            *why != End::PeerClosed || stream.frames.len() == stream.frames_sent || is_exempt(),
            "node {node} lost frames that came before the end of the stream"
        );

        let first_fault = node_history.faults.iter().find(|(time, _)| *time > stream.began);
        let find_request = |(_, fault): &&(usize, Fault)| *fault == Fault::StopRequested;
        let stop_request_time =
            node_history.faults.iter().find(find_request).map_or(NEVER, |it| it.0);
        if let Some(&(closed, Fault::Stop)) = first_fault
            && closed < history.shutting_down.min(*ended).min(stop_request_time)
            && *why == End::Stopped
        {
            let is_skipped = |send: &&Send| {
                send.to == Some(node)
                    && send.returned < closed
                    && was_dropped(history, send, counters)
            };
            if let Some(skipped) = history.sends.values().find(is_skipped) {
                ensure!(is_exempt(), "the close of node {node} skipped {skipped:?}");
            }
        }
    }
    Ok(())
}
