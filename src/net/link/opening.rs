//! The start of a connection: connect, let each stage shake hands, then call `started`.

use std::io;

use super::{ConnectionIo, Half, Hangup, Link, Progress, Side};
use crate::actor::{Lifecycle, State};
use crate::codec::Codec;
use crate::driver::attempt;
use crate::error::Exit;
use crate::event_loop::{Callback, Event, LoopLocal};
use crate::net::Connection;

impl<K: Codec> ConnectionIo<K> {
    /// Goes on with connecting, or with a handshake, which a new stage may also begin later.
    #[cold]
    pub(super) fn open<C: Connection<Codec = K>>(
        &mut self,
        event: Option<Event>,
        actor: &mut C,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) {
        let is_opening = state.lifecycle() == Lifecycle::Opening;
        let has_last_words =
            state.lifecycle() == Lifecycle::Flushing && self.link.output.has_work();
        if !(is_opening || state.lifecycle().is_active() || has_last_words) {
            return;
        }
        if self.link.transport.has_stages() && !matches!(event, Some(Event::Handshake)) {
            if !std::mem::replace(&mut self.link.awaits_handshake_turn, true) {
                local.handshakes.push_back(state.identity().key);
            }
            return;
        }
        state.announce(Callback::Stage, local);
        if self.link.transport.has_failed_handshake() {
            return self.link.linger(state, local);
        }
        match self.link.connect(state, local) {
            Ok(true) if is_opening => {
                state.start(actor, self, local);
                self.run_codec_actions(state, local);
            }
            // A client that has not got as far as `started` has no request to answer.
            Ok(false) if is_opening && self.link.is_client() && local.shutdown.has_begun() => {
                state.end(Exit::Shutdown)
            }
            Ok(_) => {}
            Err(error) if matches!(self.link.side, Side::Dialing(_)) => state.end(error),
            Err(error) => {
                let exit = Exit::from(error);
                if is_opening {
                    // Only records the exit, so that no timeout during the close replaces it.
                    state.stop(exit.clone());
                }
                let deadline = local.budget.now() + state.identity().limits.linger;
                self.link.transport.fail_handshake(exit, deadline);
                self.link.linger(state, local);
            }
        }
    }
}

impl Link {
    pub(super) fn register<C: Connection>(&mut self, state: &mut State<C>, local: &mut LoopLocal) {
        let attempts = if let Side::Dialing(dial) = &self.side { &dial.attempts[..] } else { &[] };
        let mut sockets = self.transport.socket.iter().chain(attempts);
        let key = state.identity().key;
        if let Err(error) = sockets.try_for_each(|socket| local.register(socket.descriptor(), key))
        {
            state.end(error);
        }
    }

    fn linger<C: Connection>(&mut self, state: &mut State<C>, local: &mut LoopLocal) {
        let mut scratch = local.buffers.take_scratch();
        if let Some(exit) = self.transport.linger(local.budget.now(), &mut scratch) {
            self.half = Half::Closed;
            state.end(exit);
        }
        local.buffers.return_scratch(scratch);
    }

    /// Returns whether it is connected and its stages have shaken hands.
    fn connect<C: Connection>(
        &mut self,
        state: &State<C>,
        local: &mut LoopLocal,
    ) -> io::Result<bool> {
        if let Side::Dialing(dial) = &mut self.side {
            if !dial.step(&mut self.transport.socket, state.identity(), local)? {
                return Ok(false);
            }
            // A socket that was given up on may have left its events here.
            (self.side, self.saw_hangup_or_urgent, self.writable) = (Side::Outbound, false, true);
            self.hangup = Hangup::None;
        }
        if attempt(|| self.transport.handshake(local.shared.clock()))?.is_none() {
            return Ok(false);
        }
        if self.transport.has_stages() {
            self.break_silence(state);
        }
        // A handshake may have read more than it needed, and that raises no event.
        self.intake.readable |= self.transport.has_stages();
        (self.progress, self.writable) = (Progress::new(local.budget.now()), true);
        Ok(true)
    }
}
