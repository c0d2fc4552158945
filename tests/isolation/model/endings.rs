//! The checks of how clients, asks and the run itself end.

use std::time::Duration;

use pinloop::{Exit, Failure, SlowMember};

use super::{ClientState, Model, QueueId};
use crate::common::cases::{CheckResult, ensure};
use crate::isolation::case::{
    Activity, FREEZE, HANG_UP_ASK_COUNT, HEALTHY_CLIENT_COUNT, KEEPALIVE, KERNEL_LINES, LINGER,
    REQUESTS, Reader, STALL, TICK,
};
use crate::isolation::events::Origin;
use crate::isolation::queue::{CLOCK_TOLERANCE, Class, Queue};

impl Model<'_> {
    pub(super) fn check_exit(&mut self, client: usize, exit: &Exit) -> CheckResult {
        let state = &self.clients[client];
        let is_hang_up = matches!(self.case.clients[client].activity, Activity::HangsUp);
        let is_permitted = match exit {
            _ if client < HEALTHY_CLIENT_COUNT => false,
            Exit::Evicted => {
                self.counters.record_coverage("eviction");
                self.case.policy != SlowMember::Drop && self.is_loss_permitted(client)
            }
            // A client that hung up while paused ends with `TimedOut`, after the same `stall`.
            Exit::TimedOut if !is_hang_up => false,
            Exit::Stalled | Exit::TimedOut => {
                self.counters.record_coverage("stall timeout");
                let get_queue = |id| self.queues.get(&id);
                let is_output_waiting = state.written_count >= state.read_count + KERNEL_LINES;
                let pauses_sender =
                    |queue: &&Queue| queue.pauses.iter().any(|pause| pause.class == Class::Direct);
                let output = get_queue(QueueId::Output(client)).filter(|_| is_output_waiting);
                let backlog = get_queue(QueueId::Backlog(client)).filter(pauses_sender);
                output.into_iter().chain(backlog).any(|queue| self.has_stalled(queue))
            }
            Exit::PeerClosed => is_hang_up,
            Exit::Io(_) => state.peer_left_time.is_some(),
            _ => false,
        };
        ensure!(is_permitted, "Isolated: client {client} ended with {exit:?}");
        let origin = Origin::Client(client);
        self.clients[client].has_stopped = true;
        self.unhandled_frame_counts.remove(&origin);
        self.asks.retain(|_, ask| ask.origin != origin);
        for id in [QueueId::Output(client), QueueId::Backlog(client), QueueId::Requests(origin)] {
            self.queues.remove(&id);
        }
        Ok(())
    }

    pub(super) fn check_outcome(&mut self, id: usize, failure: Option<&Failure>) -> CheckResult {
        let ask = self.asks.remove(&id).ok_or(format!("Accounted: ask {id} has two outcomes"))?;
        self.pop(QueueId::Requests(ask.origin));
        let Some(failure) = failure else { return Ok(()) };
        let is_timeout = *failure == Failure::TimedOut;
        if is_timeout {
            self.timed_out_asks.push(id);
        }
        let is_permitted = !ask.is_for_store
            && (is_timeout || *failure == Failure::Unanswered)
            && (self.counters.exempt_if(ask.overlaps_outage, "ask in flight during the outage")
                || self.counters.exempt_if(
                    is_timeout && ask.unpaused_tick_count < 2,
                    "ask timed out behind a permitted pause or the freeze",
                ));
        ensure!(is_permitted, "Isolated: ask {id} of {:?} failed: {failure}", ask.origin);
        Ok(())
    }

    /// Checks that the client is not kept beyond the timeout that applies to it.
    pub(super) fn check_deadlines(&self, client: usize) -> CheckResult {
        let (state, config) = (&self.clients[client], &self.case.clients[client]);
        let has_expired = |start: Option<Duration>, timeout| {
            start.is_some_and(|start| self.now > start + timeout + CLOCK_TOLERANCE)
        };
        // The simulator's keepalive fails after ten periods.
        let timeout =
            if let Reader::Vanishes(_) = config.reader { 10 * KEEPALIVE } else { TICK / 2 };
        ensure!(
            !has_expired(state.peer_left_time, timeout)
                || self.counters.exempt_if(
                    matches!(
                        (&config.activity, &config.reader),
                        (Activity::HangsUp, Reader::Resets(_))
                    ),
                    "reset after a hang-up, whose frames are still handled"
                ),
            "Reclaimed: client {client} outlived its peer"
        );
        ensure!(
            self.case.policy == SlowMember::Drop || !has_expired(state.first_miss_time, LINGER),
            "Reclaimed: client {client} outlived its eviction by more than `linger`"
        );
        if let (Activity::HangsUp, Reader::Fast | Reader::Resets(_)) =
            (&config.activity, &config.reader)
        {
            let round_count = HANG_UP_ASK_COUNT.div_ceil(REQUESTS.high) as u32;
            ensure!(
                !has_expired(state.connect_time, round_count * self.case.ask_timeout + STALL),
                "Reclaimed: client {client} hung up, and outlived the timeouts of its asks"
            );
        }
        Ok(())
    }

    /// Every peer has read and acknowledged, or has timed out, so no work may remain.
    pub(super) fn check_end(&self) -> CheckResult {
        for (origin, count) in &self.unhandled_frame_counts {
            let has_stopped = matches!(origin, Origin::Client(it) if self.clients[*it].has_stopped);
            ensure!(
                *count == 0 || has_stopped,
                "Live: {count} frames of {origin:?} were never handled"
            );
        }
        ensure!(self.asks.is_empty(), "Live: asks {:?} have no outcome", self.asks.keys());
        for (client, state) in self.clients.iter().enumerate().filter(|(_, it)| !it.has_stopped) {
            let unread_count = state.written_count - state.read_count;
            if self.case.clients[client].reader == Reader::NeverReads {
                ensure!(unread_count <= KERNEL_LINES, "Live: client {client} outlived `stall`");
                continue;
            }
            ensure!(unread_count == 0, "Live: client {client} lacks {unread_count} lines");
            ensure!(
                self.queues.get(&QueueId::Backlog(client)).is_none_or(Queue::is_empty),
                "Live: the backlog of client {client} never drained"
            );
            let ClientState { missed_count, reported_missed_count, .. } = state;
            ensure!(
                missed_count == reported_missed_count,
                "Accounted: client {client} missed {missed_count}, not {reported_missed_count}"
            );
        }
        Ok(())
    }

    fn has_stalled(&self, queue: &Queue) -> bool {
        let duration = self.now + CLOCK_TOLERANCE - queue.last_seen_progress_time;
        let includes_freeze = self
            .freeze_time
            .is_some_and(|time| time + CLOCK_TOLERANCE >= queue.last_seen_progress_time);
        duration >= STALL
            || self.counters.exempt_if(
                includes_freeze && duration + FREEZE >= STALL,
                "stall timeout that includes the freeze",
            )
    }
}
