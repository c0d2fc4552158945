//! What a connection does while backpressure stops it from reading.
//!
//! It still notices that the peer has hung up, and ends if the pause would last for ever.

use std::io::ErrorKind;
use std::time::Duration;

use super::{ConnectionIo, Link};
use crate::actor::{Lifecycle, State};
use crate::codec::Codec;
use crate::driver::Time;
use crate::error::{Exit, Timeout};
use crate::event_loop::{Callback, LoopLocal};
use crate::net::Connection;

/// How often a connection whose peer has hung up checks whether its pause is stuck.
const CHECK_PERIOD: Duration = Duration::from_secs(1);

/// The peer's end of stream, which a paused connection knows of before it has read up to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hangup {
    None,
    Seen,
    Reported,
}

/// The peer has hung up and no request is in flight, so only the pause keeps the connection.
#[derive(Clone, Copy)]
pub(super) struct Abandoned {
    since: Time,
    pub check_at: Time,
}

impl<K: Codec> ConnectionIo<K> {
    /// Follows every event while the input is paused.
    pub(super) fn handle_pause<C: Connection<Codec = K>>(
        &mut self,
        actor: &mut C,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) {
        // A broken pipe follows a clean close, whose data must still reach the actor.
        if let Some(failure) =
            self.link.input.failure().filter(|it| it.kind() != ErrorKind::BrokenPipe)
        {
            return state.end(Exit::Io(failure.clone()));
        }
        if state.identity().origin().take_deadlock() {
            return state.time_out(Timeout::Deadlock);
        }
        if self.link.hangup == Hangup::Seen {
            self.link.hangup = Hangup::Reported;
            state.call(Callback::Eof, self, local, |cx| actor.hung_up(cx));
        }
        if state.lifecycle() == Lifecycle::Running && self.link.hangup != Hangup::None {
            self.link.check_abandoned(state, local.budget.now());
        }
    }
}

impl Link {
    fn check_abandoned<C: Connection>(&mut self, state: &mut State<C>, now: Time) {
        if state.requests_in_flight() > 0 {
            return *self.abandoned() = None;
        }
        let abandoned = self.abandoned().get_or_insert(Abandoned { since: now, check_at: now });
        if now < abandoned.check_at {
            return;
        }
        let identity = state.identity();
        let stuck_since = identity.origin().get_stuck_time().unwrap_or(Time::NEVER);
        let deadline = stuck_since.max(abandoned.since) + identity.limits.stall;
        abandoned.check_at = deadline.min(now + CHECK_PERIOD);
        if now >= deadline {
            state.time_out(Timeout::Hangup);
        }
    }
}
