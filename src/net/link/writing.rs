//! Sending: from the output, through the stages, to the socket.

use std::io::{self, ErrorKind};

use super::input::End;
use super::{ConnectionIo, Half, Link, Marker};
use crate::actor::{Lifecycle, State};
use crate::codec::Codec;
use crate::driver::attempt;
use crate::error::{Exit, Failure};
use crate::event_loop::{Callback, LoopLocal};
use crate::mail::{Notice, OutcomeSink};
use crate::net::Connection;

impl<K: Codec> ConnectionIo<K> {
    pub(super) fn flush<C: Connection<Codec = K>>(
        &mut self,
        actor: &mut C,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) {
        let link = &mut self.link;
        if !link.writable || !link.wants_flush(state) {
            return;
        }
        if link.transport.has_stages() {
            state.announce(Callback::Stage, local);
        }
        match attempt(|| link.send(state, local)) {
            Ok(Some(())) => {}
            Ok(None) => link.writable = false,
            Err(error) => link.fail(error, state),
        }
        let staged = if link.input.failure().is_some() { 0 } else { link.transport.buffered() };
        link.output.settle(staged, &mut local.buffers);
        let room =
            link.backpressure.is_some() && link.release_at_low_watermark(state, local.budget.now());
        if room && state.lifecycle().is_active() && link.input.failure().is_none() {
            state.call(Callback::Writable, self, local, |cx| actor.writable(cx));
        }
    }
}

impl Link {
    #[inline]
    pub(super) fn wants_flush<C: Connection>(&self, state: &State<C>) -> bool {
        let pending = self.transport.is_unflushed() || self.is_half_due(state);
        (self.output.has_work()
            || self.output.is_streaming()
            || pending && self.input.failure().is_none())
            && (Lifecycle::Running..Lifecycle::Ended).contains(&state.lifecycle())
            && !self.transport.is_handshaking()
            && !self.output.awaits_piece()
    }

    #[inline]
    fn is_half_due<C: Connection>(&self, state: &State<C>) -> bool {
        self.half == Half::Closing
            && (state.lifecycle() == Lifecycle::Flushing || state.requests_in_flight() == 0)
    }

    /// Sends until there is nothing left, or the socket would block.
    #[inline]
    fn send<C: Connection>(
        &mut self,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) -> io::Result<()> {
        if self.input.failure().is_some() {
            self.discard_output(state, local);
            return Ok(());
        }
        loop {
            self.transport.flush()?;
            self.pass_markers(state);
            let sendable = self.output.sendable();
            if self.transport.is_handshaking() {
                return Ok(());
            } else if self.output.is_streaming() {
                return self.send_piece(state, local);
            } else if sendable == 0 {
                break;
            } else if self.half == Half::Closed {
                state.end(io::Error::other("written to after `close_write`"));
                return Ok(());
            }
            let length = match self.output.contiguous(sendable) {
                Some(bytes) => self.transport.write(bytes)?,
                None => match self.output.first_in_kernel() {
                    Some((segment, sent)) => self.transport.write_segment(segment, sent)?,
                    None => self.transport.write_vectored(&self.output.slices(sendable))?,
                },
            };
            if length == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
            self.output.advance(length, &mut local.buffers);
            self.took(length, state, local);
        }
        if self.is_half_due(state) {
            // After the end nothing shows whether the peer gets the rest, and a reset would lose it.
            if !self.look_at_kernel(local.budget.now()) {
                // Otherwise each look would signal room, which brings another look.
                self.transport.socket.iter_mut().for_each(|socket| socket.signal_when_sent());
                return Err(ErrorKind::WouldBlock.into());
            }
            if state.lifecycle() == Lifecycle::Flushing && state.exit().truncates_output() {
                self.half = Half::Truncated;
                return Ok(());
            }
            self.transport.close_write()?;
            self.transport.flush()?;
            (self.half, self.progress.written) = (Half::Closed, local.budget.now());
            if self.input.end == End::Reported {
                state.stop(Exit::PeerClosed);
            }
        }
        Ok(())
    }

    /// The kernel has taken `length` bytes.
    #[inline]
    pub(super) fn took<C: Connection>(
        &mut self,
        length: usize,
        state: &State<C>,
        local: &LoopLocal,
    ) {
        self.progress.written = local.budget.now();

        self.break_silence(state);
        if let Some(backpressure) = &mut self.backpressure {
            backpressure.record_sent(length);
        }
    }

    #[inline]
    fn pass_markers<C: Connection>(&mut self, state: &State<C>) {
        while !self.transport.is_handshaking()
            && !self.output.is_streaming()
            && let Some(marker) = self.output.pass_marker()
        {
            match marker {
                Marker::Notice(id) => state.mail.mailbox.settle(id, Notice::boxed(())),
                Marker::Streamed(id) => {
                    self.input.unanswered_count = self.input.unanswered_count.saturating_sub(1);
                    self.output.begin_streamed(id);
                }
                Marker::Change(change) => {
                    let mut undecoded = self.input.take();
                    self.transport.change(change, &mut undecoded);
                    self.input.put(undecoded);
                    (self.input.unscanned, self.intake.readable) =
                        (state.lifecycle() == Lifecycle::Running, true);
                }
            }
        }
    }

    /// The peer is gone, and the actor is only reading what it had sent.
    #[cold]
    fn discard_output<C: Connection>(&mut self, state: &State<C>, local: &mut LoopLocal) {
        // A request left open could keep the input paused for ever.
        let fail = |id| state.mail.mailbox.settle(id, Box::new(Failure::Closed));
        self.output
            .streamed()
            .take()
            .and_then(|streamed| streamed.notice)
            .into_iter()
            .for_each(fail);
        while self.output.has_work() {
            self.output.advance(self.output.sendable(), &mut local.buffers);
            while let Some(marker) = self.output.pass_marker() {
                match marker {
                    Marker::Change(_) => {}
                    Marker::Notice(id) | Marker::Streamed(id) => fail(id),
                }
            }
        }
    }
}
