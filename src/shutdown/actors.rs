//! What each phase asks of an actor, whether the actor blocks the phase, and what its end loses.

use super::Phase;
use super::loop_state::{Turn, advance_stop_queue};
use crate::actor::{Actor, Cell, Endpoint, Lifecycle, State, Step};
use crate::error::{Exit, Timeout};
use crate::event_loop::{LoopLocal, Role};
use crate::mail::{AnyMailbox, Item};
use crate::pressure::{Origin, Tag, thread_context};

impl<A: Actor, E: Endpoint<A>> Cell<A, E> {
    pub(crate) fn begin_shutdown(&mut self, local: &LoopLocal) {
        self.state.mail.mailbox.control(Item::ShuttingDown);
        self.state.await_backlogs(local.budget.now());
    }

    /// Follows every event during a shutdown. A client's link closes it by itself.
    #[cold]
    pub(crate) fn follow_shutdown(&mut self, local: &mut LoopLocal) {
        let (key, role) = (self.state.identity().key, self.state.identity().role());
        let (phase, lifecycle) = (local.shutdown.phase, self.state.lifecycle());
        local.shutdown.add_candidate(key);
        if lifecycle == Lifecycle::Finalizing {
            if phase == Phase::Exit {
                self.cancel_stop_work(local);
            }
        } else if lifecycle == Lifecycle::RestartPending {
            self.state.step(Step::End);
        } else if phase == Phase::Exit || role == Role::Client && phase >= Phase::ResetClients {
            // A connection that only lingers has lost nothing.
            match role == Role::Internal
                || lifecycle == Lifecycle::Flushing && !self.query(E::has_output)
            {
                true => self.state.end(Exit::Shutdown),
                false => self.state.time_out(Timeout::Shutdown),
            }
        } else if role == Role::Listener {
            self.state.mail.mailbox.stop(Exit::Shutdown);
        } else if matches!(role, Role::Plain | Role::Outbound) {
            let turn = &mut local.shutdown.get_progress(key).turn;
            if phase == Phase::CloseOutbound {
                *turn = if role == Role::Plain { Turn::Overdue } else { Turn::Begun.max(*turn) };
            }
            self.take_turn(*turn, local);
        }
    }

    fn take_turn(&mut self, turn: Turn, local: &mut LoopLocal) {
        let state = &mut self.state;
        let is_plain = state.identity().role() == Role::Plain;
        match (turn, state.lifecycle()) {
            (Turn::Begun, Lifecycle::Opening) if state.mail.count_messages(|_| true) == 0 => {
                state.end(Exit::Shutdown);
            }
            (Turn::Begun, _) => state.mail.mailbox.stop(Exit::Shutdown),
            (Turn::Finishing, Lifecycle::Running) if !state.awaits_backlog(local.budget.now()) => {
                state.clear_timers(local);
                // A connection waits for its requests as it closes.
                if !is_plain
                    || local.shutdown.is_next_to_stop(state.identity().key)
                        && state.requests_in_flight() == 0
                        && state.mail.count_messages(|_| true) == 0
                {
                    state.stop(Exit::Shutdown);
                }
            }
            (Turn::Overdue, Lifecycle::Running) => state.stop(Exit::Shutdown),
            _ => {}
        }
    }

    /// Whether the current phase waits for this actor, although its turn has not come.
    pub(crate) fn blocks_phase(&self, local: &LoopLocal) -> bool {
        let state = &self.state;
        match (state.identity().role(), state.lifecycle()) {
            (Role::Listener, _) | (_, Lifecycle::Created | Lifecycle::Finalizing) => true,
            (Role::Client, _) if local.shutdown.phase >= Phase::CloseClients => true,
            (_, lifecycle) if !lifecycle.is_active() => false,
            // Work that waits for a peer, to read or to be connected to, does not count.
            _ => {
                let is_blocked = self.query(E::is_blocked);
                state.mail.blocks_shutdown()
                    || state.has_blocking_requests(is_blocked)
                    || !is_blocked && state.awaits_backlog(local.budget.now())
                    || !is_blocked && self.query(|endpoint| endpoint.has_input(state.identity()))
            }
        }
    }

    /// Accounts for an end during a shutdown, before `stopped`.
    pub(crate) fn record_end(&mut self, exit: &Exit) {
        let (state, role) = (&self.state, self.state.identity().role());
        let is_cut = match exit {
            Exit::Shutdown => state.requests_in_flight() > 0,
            Exit::Stopped | Exit::ClosedFor(_) | Exit::PeerClosed => state.has_job_or_task(),
            // The peer, or its pace, has caused these.
            Exit::Io(_) => role == Role::Outbound && self.query(E::has_output),
            Exit::Codec(_) | Exit::Evicted => false,
            _ => self.live.is_some(),
        };
        if is_cut {
            state.identity().record_cut();
        }
    }

    /// Lets the next actor of the step stop, now that this one has run `stopped`.
    pub(crate) fn end_turn(&self, local: &mut LoopLocal) {
        advance_stop_queue(local, Some(self.state.identity().key));
    }

    fn query(&self, predicate: impl FnOnce(&E) -> bool) -> bool {
        self.live.as_ref().is_some_and(|(_, endpoint)| predicate(endpoint))
    }
}

impl<A: Actor> State<A> {
    /// Handles the stop that its turn has queued behind its mail. Returns false for any other stop.
    pub(crate) fn begin_finishing(&mut self, exit: &Exit, local: &mut LoopLocal) -> bool {
        let role = self.identity().role();
        if !matches!((exit, role), (Exit::Shutdown, Role::Plain | Role::Outbound)) {
            return false;
        }
        let turn = &mut local.shutdown.get_progress(self.identity().key).turn;
        *turn = Turn::Finishing.max(*turn);
        self.mail.refuse_background_mail();
        self.await_backlogs(local.budget.now());
        true
    }

    /// Enters the origin of a request in flight. A shutdown accounts for that work whatever began
    /// it, and waits for what it causes once the actor's turn has come.
    #[inline]
    pub(crate) fn enter_request(
        &self,
        origin: Option<&Origin>,
        weight: u32,
        local: &mut LoopLocal,
    ) {
        let origin = origin.unwrap_or(self.identity().origin());
        if local.shutdown.has_begun() && !origin.blocks_shutdown() {
            std::hint::cold_path();
            let is_finishing = local.shutdown.is_finishing(self.identity().key);
            let tag = if is_finishing { Tag::Awaited } else { Tag::Accounted };
            return thread_context::enter(&origin.with_tag(tag), weight);
        }
        thread_context::enter(origin, weight);
    }
}
