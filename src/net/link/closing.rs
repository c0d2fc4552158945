//! Closing gracefully: finish the requests in flight, let the actor write its last words, send
//! everything, and end the stream. Also decides when a shutdown, or a listener that drains, closes
//! a client.

use std::time::Duration;

use super::{ConnectionIo, Link, Side};
use crate::actor::{Lifecycle, State, Step};
use crate::codec::Codec;
use crate::driver::Time;
use crate::error::{Exit, Timeout};
use crate::event_loop::{Callback, LoopLocal};
use crate::net::Connection;
use crate::shutdown::Phase;

/// An answer may be on its way by a plain send, which no request stands for. So a client that is to
/// be closed gets this long after a frame that has had none.
const ANSWER_TIME: Duration = Duration::from_secs(2);

/// The outbound half of the stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Half {
    Open,
    /// It ends when every reply has left the kernel.
    Closing,
    Closed,
    /// Everything has been sent, but that is not the whole stream. So it ends with a reset.
    Truncated,
}

/// A client's way out in a shutdown or a drain.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Departure {
    Staying,
    /// It is read until it closes itself.
    Finishing,
    /// It is not read, and waits for the shutdown to get to the clients.
    Waiting,
    /// It connected just before its listener drained, and is read until its first frame.
    Arriving,
    /// It is not read, and closes when it has had its answers.
    Leaving,
}

impl<K: Codec> ConnectionIo<K> {
    /// Returns false if it was on its way out already.
    pub(super) fn depart(&mut self, closes_itself: bool) -> bool {
        let link = &mut self.link;
        if link.departure != Departure::Staying {
            return false;
        }
        link.departure = match closes_itself {
            _ if !link.is_client() => Departure::Staying,
            _ if self.codec.shutting_down() => Departure::Finishing,
            true if !link.has_had_frame => Departure::Arriving,
            true => Departure::Leaving,
            false => Departure::Waiting,
        };
        true
    }

    /// Takes a close as far as it can go now.
    #[cold]
    pub(super) fn close<C: Connection<Codec = K>>(
        &mut self,
        actor: &mut C,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) {
        self.link.follow_shutdown(state, local);
        self.link.is_evicted = matches!(state.exit(), Exit::Evicted);
        // A failed socket was kept only for its input, and no event would end its close.
        if let Some(failure) =
            self.link.input.failure().filter(|_| state.lifecycle() > Lifecycle::Running)
        {
            return state.end(Exit::Io(failure.clone()));
        }
        if state.lifecycle() == Lifecycle::Stopping {
            state.close();
            self.link.input.discard(local);
        }
        if state.lifecycle() == Lifecycle::Finishing && state.requests_in_flight() == 0 {
            state.step(Step::Settled);
            let why = state.exit();
            state.call(Callback::Closing, self, local, |cx| actor.closing(&why, cx));
        }
        if state.lifecycle() == Lifecycle::Closing && state.requests_in_flight() == 0 {
            state.step(Step::Settled);
            self.write_final_frame(state, local);
        }
        if state.lifecycle() == Lifecycle::Flushing {
            self.link.flush_and_end(state, local);
        }
    }
}

impl Exit {
    /// Whether the peer misses output that it could not tell from a complete stream.
    pub(super) fn truncates_output(&self) -> bool {
        matches!(self, Self::Evicted | Self::Panicked(_) | Self::Failed(_))
    }
}

impl Link {
    pub fn close_write(&mut self) {
        if self.half == Half::Open {
            self.half = Half::Closing;
        }
    }

    pub fn finish_exchange(&mut self) {
        if self.departure != Departure::Staying {
            self.departure = Departure::Finishing;
        }
    }

    #[inline]
    pub(super) fn is_gated(&self) -> bool {
        matches!(self.departure, Departure::Waiting | Departure::Leaving)
    }

    /// When a client on its way out stops waiting for an answer, or for its first frame.
    pub(super) fn leaves_at(&self) -> Time {
        match self.departure {
            Departure::Leaving if self.input.unanswered_count == 0 => Time::default(),
            Departure::Leaving | Departure::Arriving => self.progress.read + ANSWER_TIME,
            _ => Time::NEVER,
        }
    }

    fn follow_shutdown<C: Connection>(&mut self, state: &mut State<C>, local: &mut LoopLocal) {
        let (phase, now) = (local.shutdown.phase, local.budget.now());
        if self.departure == Departure::Waiting && phase >= Phase::CloseClients
            || self.departure == Departure::Arriving && self.has_had_frame
        {
            self.departure = Departure::Leaving;
        }
        if state.lifecycle() == Lifecycle::Running
            && now >= self.leaves_at()
            && !self.has_frames(state.identity())
            && !state.has_blocking_requests(false)
            && !state.awaits_backlog(now)
        {
            state.clear_timers(local);
            state.stop(Exit::Shutdown);
        }
        if phase >= Phase::ResetStalledClients
            && self.is_client()
            && self.still_since().is_some_and(|since| now >= since + local.shutdown.stall_timeout)
        {
            state.time_out(Timeout::Shutdown);
        }
    }

    fn flush_and_end<C: Connection>(&mut self, state: &mut State<C>, local: &mut LoopLocal) {
        self.output.seal();
        self.input.discard(local);
        self.close_write();
        // Only a panic leaves a streamed write whose next piece nobody will read.
        if matches!(self.side, Side::Dialing(_))
            || self.output.awaits_piece()
            || self.transport.is_handshaking() && !self.output.has_work()
            || self.half == Half::Closed && self.peer_has_closed()
// An evicted peer gets time to read a close frame.
|| self.half == Half::Truncated && (!self.is_evicted || self.peer_has_closed())
        {
            state.step(Step::End);
        }
    }
}
