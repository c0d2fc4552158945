//! Reading: from the socket, through the stages and the codec, to the actor's `frame`.

use std::io::ErrorKind;

use super::input::End;
use super::{ConnectionIo, Half, Link};
use crate::actor::{Context, Lifecycle, State};
use crate::codec::Codec;
use crate::driver::attempt;
use crate::error::Exit;
use crate::event_loop::{Callback, LoopLocal};
use crate::net::Connection;
use crate::pressure::{self, thread_context};

impl<K: Codec> ConnectionIo<K> {
    /// Delivers what is buffered, then reads once.
    pub(super) fn read<C: Connection<Codec = K>>(
        &mut self,
        actor: &mut C,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) {
        self.link.intake.listed = false;
        match state.lifecycle() {
            Lifecycle::Running if self.link.input.has_pending_input() => {
                self.deliver_kept(actor, state, local)
            }
            Lifecycle::Running => {}
            Lifecycle::Draining
            | Lifecycle::Finishing
            | Lifecycle::Closing
            | Lifecycle::Flushing
                if !self.link.is_suspended() =>
            {
                return self.link.read_and_discard(state, local);
            }
            _ => return,
        }
        let link = &mut self.link;
        let should_read =
            link.intake.readable && link.input.end == End::Open && !link.input.unscanned;
        if should_read && link.may_deliver(state) && !link.is_gated() {
            self.read_socket(actor, state, local);
        }
        if self.link.input.end == End::Read
            && !self.link.input.unscanned
            && self.link.may_deliver(state)
        {
            self.report_end(actor, state, local);
        }
    }

    #[inline]
    fn read_socket<C: Connection<Codec = K>>(
        &mut self,
        actor: &mut C,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) {
        if let Some(has_segment) = self.read_segment(state, local) {
            if has_segment {
                self.deliver_kept(actor, state, local);
            }
            return;
        }
        let mut scratch = local.buffers.take_scratch();
        if let Some(length) = self.link.fill(&mut scratch, state, local) {
            let bytes = &scratch[..length];
            if self.link.input.len() == 0 {
                let left = self.deliver(bytes, actor, state, local);
                self.link.input.put(bytes[length - left..].to_vec());
            } else {
                self.link.input.extend(bytes, local);
                self.deliver_kept(actor, state, local);
            }
        }
        local.buffers.return_scratch(scratch);
    }

    fn deliver_kept<C: Connection<Codec = K>>(
        &mut self,
        actor: &mut C,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) {
        let kept = self.link.input.take();
        let left = self.deliver(&kept, actor, state, local);
        self.link.input.keep(kept, left, local);
    }

    /// Hands the frames in `bytes` to the actor, and returns how many bytes are left.
    fn deliver<C: Connection<Codec = K>>(
        &mut self,
        mut bytes: &[u8],
        actor: &mut C,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) -> usize {
        state.announce(Callback::Frame, local);
        thread_context::enter(state.identity().origin(), 0);
        (self.link.input.unscanned, self.link.input.delivering) = (true, true);
        let offered = bytes.len();
        // A frame weighs the bytes that the codec took for it, in earlier calls too.
        let all = offered + self.link.input.weight as usize;
        let (mut unweighed, mut has_delivered) = (all, false);
        let is_paused = state.identity().origin().pause_check();
        while self.link.is_open_for_frames(state) && !is_paused() {
            let before = bytes.len();
            let mut decoded = self.codec.decode(&mut bytes);
            if matches!(decoded, Ok(None))
                && self.link.input.end != End::Open
                && bytes.len() == before
            {
                decoded = self.codec.finish(&mut bytes);
            }
            self.link.output.begin_frame(C::MULTIPLEXED);
            match decoded {
                Ok(Some(frame)) => {
                    thread_context::weigh(pressure::weight(unweighed - bytes.len()));
                    (unweighed, has_delivered) = (bytes.len(), true);
                    self.link.input.unanswered_count =
                        self.link.input.unanswered_count.saturating_add(1);
                    actor.frame(frame, &mut Context { state, local, io: self });
                    self.run_codec_actions(state, local);
                    if !local.budget.tick(&mut state.watched) && !bytes.is_empty() {
                        break;
                    }
                }
                Ok(None) => {
                    self.link.input.unscanned = bytes.len() < before;
                    self.run_codec_actions(state, local);
                    if bytes.len() == before {
                        break;
                    }
                }
                Err(error) => state.stop(Exit::Codec(error)),
            }
        }
        self.link.input.weight = pressure::weight(unweighed - bytes.len());
        if has_delivered && state.lifecycle() != Lifecycle::Ended {
            self.link.has_had_frame = true;
            thread_context::weigh(pressure::weight(all - unweighed));
            self.link.output.begin_frame(C::MULTIPLEXED);
            actor.after_frames(&mut Context { state, local, io: self });
        }
        self.link.output.enter_slot(None);
        self.link.input.delivering = false;
        if bytes.len() < offered {
            self.link.reset_read_timeout();
        }
        bytes.len()
    }

    #[cold]
    fn report_end<C: Connection<Codec = K>>(
        &mut self,
        actor: &mut C,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) {
        self.link.input.end = End::Reported;
        if let Some(failure) = self.link.input.failure() {
            return state.end(Exit::Io(failure.clone()));
        }
        state.call(Callback::Eof, self, local, |cx| actor.eof(cx));
        if self.link.half != Half::Open {
            state.stop(Exit::PeerClosed);
        }
    }
}

impl Link {
    #[inline]
    pub fn next_reply(&mut self, multiplexed: bool) {
        if self.input.delivering {
            self.output.begin_frame(multiplexed);
        }
    }

    /// Whether a read would get somewhere, were it not paused.
    #[inline]
    pub(super) fn wants_read<C: Connection>(&self, state: &State<C>) -> bool {
        let can_read = self.intake.readable && self.input.end == End::Open;
        let should_read = match state.lifecycle() {
            Lifecycle::Running => self.input.has_pending_input() || can_read && !self.is_gated(),
            lifecycle => can_read && (lifecycle.is_closing() || lifecycle == Lifecycle::Flushing),
        };
        should_read && !self.is_suspended()
    }

    #[inline]
    fn may_deliver<C: Connection>(&self, state: &State<C>) -> bool {
        self.is_open_for_frames(state) && !state.identity().origin().is_paused()
    }

    #[inline]
    fn is_open_for_frames<C: Connection>(&self, state: &State<C>) -> bool {
        state.lifecycle() == Lifecycle::Running && !self.is_suspended()
    }

    /// Reads once. Zero is the end of the stream.
    #[inline]
    pub(super) fn fill<C: Connection>(
        &mut self,
        buffer: &mut [u8],
        state: &mut State<C>,
        local: &LoopLocal,
    ) -> Option<usize> {
        let staged = self.transport.has_stages();
        if staged {
            state.announce(Callback::Stage, local);
        }
        match (attempt(|| self.transport.read(buffer)), self.input.failure()) {
            (Ok(Some(length @ 1..)), _) => {
                self.received(state, local);
                // This saves the read that would only say `WouldBlock`.
                let drains = !staged
                    && !self.saw_hangup_or_urgent
                    && self.transport.socket().is_ok_and(|socket| socket.short_read_drains());
                self.intake.readable = length == buffer.len() || !drains;
                return Some(length);
            }
            (Ok(Some(0)), failure)
                if failure.is_none_or(|error| error.kind() == ErrorKind::BrokenPipe) =>
            {
                self.input.end = End::Read;
                return Some(0);
            }
            (_, Some(failure)) => state.end(Exit::Io(failure.clone())),
            (Ok(_), None) => self.intake.readable = false,
            (Err(error), None) => state.end(error),
        }
        None
    }

    #[inline]
    pub(super) fn received<C: Connection>(&mut self, state: &State<C>, local: &LoopLocal) {
        self.progress.read = local.budget.now();
        self.break_silence(state);
    }

    /// Closing a socket with unread input resets the peer, which may lose what it has not read.
    fn read_and_discard<C: Connection>(&mut self, state: &mut State<C>, local: &mut LoopLocal) {
        if self.transport.socket.is_none() {
            return;
        }
        let mut scratch = local.buffers.take_scratch();
        match attempt(|| self.transport.read_past_stages(&mut scratch)) {
            Ok(Some(0)) => self.input.end = End::Reported,
            Ok(Some(_)) => self.progress.read = local.budget.now(),
            Ok(None) => self.intake.readable = false,
            Err(error) => self.fail(error, state),
        }
        local.buffers.return_scratch(scratch);
    }
}
