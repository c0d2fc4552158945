//! The guarantees about running actors, as statements about a journal.
//!
//! An exemption covers one node for one interval, and is counted only where a check needs it.

use pinloop::{Failure, Limits, Order, SlowMember};

use super::actors::BufferingStage;
use super::case::{Answer, Case, Ending, Kind, Route, WEIGHT};
use super::history::{Call, History, NEVER, Send};
use super::journal::{self, Event, Fault, Id, Origin, Request};
use super::termination::{check_contained, check_drained};
use crate::common::cases::{self, CheckResult, Counters, ensure};

pub fn check_run(case: &Case, events: &[Event], counters: &Counters) -> CheckResult {
    let history = &History::new(case, events);
    let check_result = cases::combine_results([
        ("Pinned", check_pinned(history)),
        ("Causal", check_send_order(history, counters).and(check_request_order(history))),
        ("Accounted", check_sends(history, counters).and(check_outcomes(history, counters))),
        ("Wire order", check_wire_order(history, counters)),
        ("Bounded", check_bounded(history, counters)),
        ("Live", check_live(history, counters)),
        ("Contained", check_contained(history, counters)),
        ("Drained", check_drained(history, counters)),
    ]);
    cases::print_events_on_failure(&check_result, events);
    check_result
}

fn check_pinned(history: &History) -> CheckResult {
    let (case, is_real) = (history.case, !history.is_simulated());
    let mut is_inside = vec![false; history.nodes.len()];
    let mut threads = Vec::new();
    for (at, event) in history.events.iter().enumerate() {
        match *event {
            Event::Enter { node, thread, is_on_its_loop } => {
                let loop_index = case.nodes[node].loop_index % case.settings.loops;
                if is_real && !threads.contains(&(loop_index, thread)) {
                    let is_new = threads.iter().all(|it| it.0 != loop_index && it.1 != thread);
                    ensure!(is_new, "node {node} ran on {thread:?} at {at}; by loop: {threads:?}");
                    threads.push((loop_index, thread));
                }
                ensure!(is_on_its_loop, "node {node} ran on another loop at {at}");
                ensure!(!is_inside[node], "node {node} was entered twice at {at}");
                is_inside[node] = true;
            }
            Event::Leave { node } => is_inside[node] = false,
            _ => {}
        }
    }
    Ok(())
}

/// It became a dead letter, and not as an ask that expired while its receiver was down.
pub fn was_dropped(history: &History, send: &Send, counters: &Counters) -> bool {
    let (Some(&time), Some(to)) = (send.dead.first(), send.to) else { return false };
    let may_have_expired = send.is_ask
        && history.case.nodes[to].kind.is_supervised()
        && history.may_be_down(to, send.began..=time);
    !counters.exempt_if(may_have_expired, "ask expired while its receiver was down")
}

fn check_send_order(history: &History, counters: &Counters) -> CheckResult {
    let History { sends, nodes, .. } = history;
    for (node, node_history) in nodes.iter().enumerate() {
        let mut latest_start = 0;
        for id in &node_history.handled {
            ensure!(sends[id].returned > latest_start, "node {node} got {id} after a later send");
            latest_start = latest_start.max(sends[id].began);
        }
        let find_dropped_before = |time| {
            let mut earlier = sends.values().filter(|it| it.to == Some(node) && it.returned < time);
            earlier.find(|send| was_dropped(history, send, counters))
        };
        let skipped = find_dropped_before(latest_start);
        ensure!(skipped.is_none(), "node {node} got a later send but not {skipped:?}");
        if let Some((requested, _)) = node_history.faults.first()
            && node_history.faults.iter().all(|(_, fault)| *fault == Fault::StopRequested)
            && let Some(lost) = find_dropped_before(*requested)
        {
            let is_evicted = history.may_be_evicted(node);
            ensure!(
                counters.exempt_if(is_evicted, "eviction before a stop")
                    || counters.exempt_if(!lost.is_awaited, "shutdown before a stop"),
                "a stop overtook {lost:?}"
            );
        }
        for (other, other_history) in nodes.iter().enumerate().take(node) {
            let is_common = |id: &&Id| {
                [node, other].iter().all(|one| sends[id].handled.iter().any(|(by, _)| by == one))
            };
            let common = node_history.handled.iter().filter(is_common);
            ensure!(
                common.eq(other_history.handled.iter().filter(is_common)),
                "nodes {node} and {other} saw publishes in different orders"
            );
        }
    }
    for (at, event) in history.events.iter().enumerate() {
        let (node, since) = match *event {
            Event::TaskCallRan { node, since } => (node, since),
            Event::Notified { node, target } => {
                let ended = nodes[target].ends.last().map_or(NEVER, |(at, _)| *at);
                ensure!(ended < at, "node {node} was notified before the end of {target}");
                (node, ended)
            }
            _ => continue,
        };
        let is_later = |(by, time): &(usize, usize)| *by == node && *time > at;
        let overtaken =
            sends.values().find(|send| send.returned < since && send.handled.iter().any(is_later));
        ensure!(overtaken.is_none(), "{event:?} at {at} overtook {overtaken:?}");
    }
    Ok(())
}

fn check_request_order(history: &History) -> CheckResult {
    for node in 0..history.nodes.len() {
        let calls = || history.calls.values().filter(move |call| call.node == node);
        let serial = calls().filter(|it| get_order(it) == Order::Serial && !it.runs.is_empty());
        let runs = serial.flat_map(|call| [call.runs[0], call.ended]);
        ensure!(runs.is_sorted(), "the serial jobs of node {node} did not run one by one in order");
        let ordered = calls().filter(|call| get_order(call) != Order::Unordered);
        let times = ordered.map(Call::get_outcome_time).filter(|time| *time != NEVER);
        ensure!(times.is_sorted(), "node {node} got outcomes out of order");
    }
    Ok(())
}

fn get_order(call: &Call) -> Order {
    if let Request::Job { order, .. } = call.request { order } else { Order::Unordered }
}

fn check_sends(history: &History, counters: &Counters) -> CheckResult {
    let History { sends, nodes, case, .. } = history;
    let mut dropped_count = 0;
    for (id, send) in sends {
        let copies = send.handled.len() + send.dead.len() + send.idle_member_copies.len();
        let may_drop = send.to.is_none() && case.settings.policy == SlowMember::Drop;
        ensure!(copies == send.copies || may_drop && copies < send.copies, "send {id}: {send:?}");
        dropped_count += (send.copies - copies) as u64;
        for (index, (by, _)) in send.handled.iter().enumerate() {
            let is_recipient = send.to.map_or(case.nodes[*by].in_group, |to| to == *by);
            let is_first = send.handled[..index].iter().all(|(earlier, _)| earlier != by);
            ensure!(is_recipient && is_first, "send {id} was handled by {by}: {send:?}");
        }
        let interval = send.began..=send.returned;
        let is_justified = match &send.refused {
            None | Some((Failure::Full, Route::TrySend)) => true,
            Some((Failure::Full, _)) => {
                let count = history.count_queued_sends(send.to, interval);
                // A message inherits the weight of the one that caused it.
                count >= case.settings.mailbox.hard
                    || count * WEIGHT >= Limits::default().mailbox.bytes.hard
                    // `check_outcomes` checks an ask against the limit of requests too.
                    || send.is_ask
            }
            Some((Failure::Closed, _)) => {
                // `check_drained` checks the sends that a shutdown refuses.
                send.returned > history.shutting_down
                    || send.to.is_some_and(|to| history.may_be_down(to, interval))
            }
            Some(_) => false,
        };
        ensure!(is_justified, "send {id} was refused for no reason: {send:?}");
    }
    ensure!(
        history.events.contains(&Event::CopiesDropped(dropped_count)),
        "{dropped_count} copies were dropped, which `GroupStats` does not show"
    );
    if history.quiet == NEVER {
        return Ok(());
    }
    for (node, node_history) in nodes.iter().enumerate().filter(|it| case.nodes[it.0].in_group) {
        let is_missed = |send: &&Send| {
            send.to.is_none()
                && send.refused.is_none()
                && send.handled.iter().all(|(by, _)| *by != node)
        };
        let missed_count = sends.values().filter(is_missed).count() as u64;
        let reported =
            if case.settings.policy == SlowMember::Drop { node_history.lagged } else { 0 };
        ensure!(
            missed_count == reported
                || missed_count > reported
                    && counters.exempt_if(
                        history.may_be_down(node, history.quiet..=NEVER)
                            || !case.nodes[node].kind.is_supervised()
                                && !node_history.faults.is_empty(),
                        "publish to a member that has ended",
                    ),
            "node {node} missed {missed_count} publishes, and was told of {reported}"
        );
    }
    Ok(())
}

/// Whether a queue that `call` needs may have been at its hard limit when it was made.
pub fn may_be_at_hard_limit(history: &History, call: &Call) -> bool {
    let settings = &history.case.settings;
    // On real threads, others may add to a queue between the journal entry and the call itself.
    let end = if history.is_simulated() { call.made } else { call.get_outcome_time() };
    let earlier = || history.calls.values().filter(|it| it.made <= end && it.made != call.made);
    let is_in_flight =
        |other: &&Call| history.get_return_time(other.node, other.get_outcome_time()) > call.made;
    let in_flight = || earlier().filter(is_in_flight);
    let is_job = |other: &&Call| matches!(other.request, Request::Job { .. });
    in_flight().filter(|other| other.node == call.node).count() >= settings.requests.hard
        || match call.request {
            Request::Job { .. } => in_flight().filter(is_job).count() >= settings.pool.hard,
            Request::Ask { to, .. } => {
                let count = history.count_queued_sends(Some(to), call.made..=end);
                count >= settings.mailbox.hard
                    || count * WEIGHT >= Limits::default().mailbox.bytes.hard
            }
            Request::Task(_) => false,
        }
}

fn check_outcomes(history: &History, counters: &Counters) -> CheckResult {
    for (id, call) in &history.calls {
        ensure!(call.outcomes.len() <= 1 && call.runs.len() <= 1, "{id} was repeated: {call:?}");
        let outcome = call.outcomes.first().map(|(_, outcome)| outcome);
        let value_count = usize::from(matches!(outcome, Some(Ok(_))));
        ensure!(value_count + call.dead_answers == call.answers, "the value of {id}: {call:?}");
        let interval = call.made..=call.get_outcome_time();
        let is_correct = match (outcome, call.request) {
            // An actor that has stopped gets no outcome.
            (None, _) if matches!(call.origin, Origin::StopHook(_)) => true,
            (None, _) => {
                // A connection finishes its requests in a graceful close, and a plain actor does not.
                let has_ended = match history.case.nodes[call.node].kind.has_socket() {
                    true => history.may_have_failed(call.node, interval),
                    false => history.may_be_down(call.node, interval),
                };
                let is_due = call.is_awaited || (call.made..NEVER).contains(&history.quiet);
                counters.exempt_if(has_ended, "request of an actor that has ended")
                    || counters.exempt_if(!is_due, "request that shutdown does not await")
            }
            (Some(Err(Failure::Full)), _) => {
                call.runs.is_empty() && may_be_at_hard_limit(history, call)
            }
            (Some(Ok(value)), _) => value == id,
            (Some(Err(Failure::Panicked(_))), Request::Job { panics, .. }) => panics,
            (Some(Err(Failure::Panicked(_))), Request::Task(ending)) => ending == Ending::Panics,
            (Some(Err(Failure::Cancelled)), Request::Task(ending)) => ending == Ending::Cancelled,
            (Some(Err(Failure::TimedOut)), Request::Ask { to, has_short_timeout, .. }) => {
                has_short_timeout
                    || counters.exempt_if(
                        history.may_be_reconnecting(to, interval),
                        "ask timed out during a reconnection",
                    )
            }
            (
                Some(Err(failure @ (Failure::Unanswered | Failure::Closed))),
                Request::Ask { to, answer, .. },
            ) => {
                let was_handled =
                    call.send.is_some_and(|id| !history.sends[&id].handled.is_empty());
                // `check_drained` checks the asks that a shutdown fails.
                was_handled == (*failure == Failure::Unanswered)
                    && (answer == Answer::Never && was_handled
                        || call.get_outcome_time() > history.shutting_down
                        || counters
                            .exempt_if(history.may_be_down(to, interval), "ask to a failed actor"))
            }
            _ => false,
        };
        ensure!(is_correct, "the wrong outcome for {id}: {call:?}");
    }
    Ok(())
}

fn check_wire_order(history: &History, counters: &Counters) -> CheckResult {
    for (node, node_history) in history.nodes.iter().enumerate() {
        for stream in &node_history.streams {
            let frames = stream.frames.iter().map(|(_, number)| *number);
            ensure!(frames.eq(0..stream.frames.len()), "node {node} got {:?}", stream.frames);
            let expected = get_expected_output(&stream.writes);
            let has_whole_lines = stream.clean_end != Some(true)
                || stream.received.last().is_none_or(|last| *last == b'\n')
                || counters.exempt_if(node_history.had(Fault::Network), "line cut by the network");
            ensure!(
                expected.as_bytes().starts_with(&stream.received) && has_whole_lines,
                "the peer of {node} got {:?}, not {expected:?}",
                String::from_utf8_lossy(&stream.received),
            );
        }
    }
    Ok(())
}

/// A push goes last. A reply goes before the first reply to a later frame.
pub fn get_expected_output(writes: &[(Id, Option<usize>)]) -> String {
    let mut ordered: Vec<(Id, Option<usize>)> = Vec::new();
    for &(id, frame) in writes {
        let later = ordered.iter().position(|(_, other)| frame.is_some() && *other > frame);
        ordered.insert(later.unwrap_or(ordered.len()), (id, frame));
    }
    ordered.into_iter().map(|(id, _)| journal::line(id)).collect()
}

/// Input is taken from an origin only while all that it has caused is within the high watermarks.
/// Only the simulator's journal is exact enough to tell.
fn check_bounded(history: &History, counters: &Counters) -> CheckResult {
    if !history.is_simulated() {
        return Ok(());
    }
    for (at, event) in history.events.iter().enumerate() {
        let Event::Admitted { origin } = *event else { continue };
        let is_queued_job = |call: &&Call| {
            // While a client's output is full, its serial jobs count as requests only.
            let is_of_client = origin == Origin::Client(call.node)
                || history.case.nodes[call.node].kind == Kind::Client;
            call.origin == origin
                && call.runs.first().is_some_and(|began| (call.made..*began).contains(&at))
                && !(is_of_client && get_order(call) == Order::Serial)
        };
        let job_count = history.calls.values().filter(is_queued_job).count();
        ensure!(
            job_count <= history.case.settings.pool.high,
            "{origin:?} was read at {at} with {job_count} jobs queued"
        );
        for node in 0..history.nodes.len() {
            check_node_queues(history, node, origin, at, counters)
                .map_err(|excess| format!("{origin:?} was read at {at} with {excess} in {node}"))?;
        }
    }
    Ok(())
}

fn check_node_queues(
    history: &History,
    node: usize,
    origin: Origin,
    at: usize,
    counters: &Counters,
) -> CheckResult {
    let (settings, kind) = (&history.case.settings, history.case.nodes[node].kind);
    let queued = history.sends.values().filter(|send| {
        (send.origin, send.to) == (origin, Some(node))
            && (send.began..send.get_completion_time()).contains(&at)
    });
    let message_count = queued.clone().count();
    if message_count > settings.mailbox.high {
        // An ask that waits for a restart counts as a request only.
        let awaits_restart = |send: &&Send| {
            send.is_ask && kind.is_supervised() && history.may_be_down(node, send.began..=at)
        };
        let is_exempt =
            message_count - queued.filter(awaits_restart).count() <= settings.mailbox.high;
        ensure!(counters.exempt_if(is_exempt, "asks await a restart"), "{message_count} messages");
    }

    let open = history.calls.values().filter(|call| {
        (call.origin, call.node) == (origin, node)
            && (call.made..call.get_outcome_time()).contains(&at)
            && !call.is_task_ask
            && matches!(call.outcomes.first(), Some((_, outcome)) if *outcome != Err(Failure::Full))
    });
    let request_count = open.count();
    ensure!(
        request_count <= settings.requests.high
            || counters.exempt_if(
                matches!(origin, Origin::Client(_)) && history.may_have_lifted_pause(node, at),
                "pause lifted after 100 ms without an outcome"
            ),
        "{request_count} requests"
    );

    let Some(stream) = history.nodes[node].streams.iter().rposition(|it| it.began < at) else {
        return Ok(());
    };
    // The output before it was full, the origin's own share of it, and a line above each.
    let limit = 2 * (settings.output.high + journal::LONGEST_LINE + settings.buffer)
        + BufferingStage::MAX_BYTES;
    let (total, direct) = count_unread_bytes(history, (node, stream), origin, at);
    let is_own_outbound = origin == Origin::Client(node) && kind.is_outbound();
    let is_isolated = kind == Kind::Client && settings.policy != SlowMember::Pace;
    ensure!(
        total <= limit
            || counters
                .exempt_if(history.may_have_failed(node, at..=at), "output of a failed actor")
            || counters.exempt_if(is_own_outbound, "own output of an outbound connection")
            || counters.exempt_if(is_isolated && direct <= limit, "broadcast by hand below lag"),
        "{total} bytes"
    );
    Ok(())
}

/// Returns lower bounds on the bytes that `origin` caused on a stream and that its peer has not
/// read at time `at`: all of them, and those that are certainly not shared traffic.
fn count_unread_bytes(
    history: &History,
    (node, stream): (usize, usize),
    origin: Origin,
    at: usize,
) -> (usize, usize) {
    let (mut total, mut direct, mut read) = (0, 0, 0);
    let accepted = Event::PeerAccepted { node, stream };
    let start = history.events[..at].iter().position(|event| *event == accepted).unwrap_or(at);
    for event in &history.events[start..at] {
        match event {
            Event::Wrote { node: writer, id, origin: cause, may_be_shared, .. }
                if (*writer, *cause) == (node, origin) =>
            {
                let length = journal::line(*id).len();
                total += length;
                direct += if *may_be_shared { 0 } else { length };
            }
            Event::ClientRead { node: writer, stream: index, bytes }
                if (*writer, *index) == (node, stream) =>
            {
                read += bytes.len();
            }
            _ => {}
        }
    }
    (total.saturating_sub(read), direct.saturating_sub(read))
}

fn check_live(history: &History, counters: &Counters) -> CheckResult {
    for (at, event) in history.events.iter().enumerate() {
        if let Event::Settled | Event::Quiet { .. } = event {
            let is_waiting =
                |it: &(&Id, &Send)| (it.1.began..it.1.get_completion_time()).contains(&at);
            for (id, send) in history.sends.iter().filter(is_waiting) {
                let is_reconnecting = |node: usize| {
                    send.to.map_or(history.case.nodes[node].in_group, |to| to == node)
                        && history.may_be_reconnecting(node, at..=at)
                };
                let is_exempt = (0..history.nodes.len()).any(is_reconnecting)
                    && send.handled.iter().all(|(by, time)| *time < at || is_reconnecting(*by));
                ensure!(
                    counters.exempt_if(is_exempt, "mail awaits a reconnection"),
                    "the loops slept at {at} with send {id} waiting: {send:?}"
                );
            }
        }
        let Event::Quiet { paused } = event else { continue };
        ensure!(paused.is_empty(), "still paused: {paused:?}");
        let is_new_work =
            |event: &&Event| matches!(event, Event::Sending { .. } | Event::Requested { .. });
        let late =
            history.events[at..].iter().take_while(|event| !is_new_work(event)).find(|event| {
                matches!(
                    event,
                    Event::Frame { .. }
                        | Event::Concluded { .. }
                        | Event::JobBegan { .. }
                        | Event::ClientRead { .. }
                )
            });
        ensure!(late.is_none(), "only the shutdown caused {late:?}");
        for (node, node_history) in history.nodes.iter().enumerate() {
            let stream = node_history.streams.last().unwrap();
            ensure!(
                stream.frames.len() == stream.frames_sent
                    || counters
                        .exempt_if(history.may_be_down(node, at..=at), "frames after a fault"),
                "node {node} has frames waiting"
            );
        }
    }
    Ok(())
}
