//! A socket and the stack of its stages.

use std::any::{Any, TypeId};
use std::io::{self, ErrorKind, Read, Write};
use std::mem;
use std::time::Duration;

use super::Segment;
use super::permit::Permit;
use super::stage::{Below, Layer, MakeStage, Stage, Wire};
use crate::arena::Id;
use crate::driver::os::Pipe;
use crate::driver::{Clock, OwnedStream, Ready, Stream, Time, attempt};
use crate::error::{Exit, Timeout};
use crate::event_loop::{LoopLocal, TimerKind};

pub(super) enum Change {
    Add(Box<dyn Stage>),
    Remove(TypeId),
}

/// A socket and its stages.
pub(super) struct Transport {
    /// Only an accepted connection has one. It is dropped first, so that a client that sees its
    /// socket close can come straight back.
    permit: Option<Permit>,
    /// `None` until an outbound connection is made.
    pub socket: Option<OwnedStream>,
    stack: Option<Box<Stack>>,
}

#[derive(Default)]
struct Stack {
    layers: Vec<Layer>,
    /// How many layers, from the bottom, have shaken hands.
    ready: usize,
    unflushed: bool,
    wire: Wire,
    timer_id: Option<(Id, Time)>,
    /// The connection has written nothing, so all output was the stages' own.
    has_no_payload: bool,
    has_begun_close: bool,
    /// Why a handshake has failed, and the deadline of the lingering close that follows.
    failure: Option<(Exit, Time)>,
}

impl Transport {
    pub fn new(accepted: Option<(OwnedStream, Permit)>, stages: &[MakeStage]) -> Self {
        let (socket, permit) = accepted.unzip();
        let mut transport = Self { socket, permit, stack: None };
        stages.iter().for_each(|make| transport.change(Change::Add(make()), &mut Vec::new()));
        if let Some(stack) = &mut transport.stack {
            stack.has_no_payload = true;
        }
        transport
    }

    pub fn socket(&self) -> io::Result<&dyn Stream> {
        self.socket.as_deref().ok_or(ErrorKind::NotConnected.into())
    }

    #[inline]
    pub fn has_stages(&self) -> bool {
        self.stack.is_some()
    }

    /// Whether bytes can move between its socket and a pipe: it is a real one, with no stages.
    pub fn can_splice(&self) -> bool {
        !self.has_stages() && self.socket().and_then(|socket| socket.kernel()).is_ok()
    }

    #[inline]
    pub fn is_handshaking(&self) -> bool {
        self.stack.as_ref().is_some_and(|stack| stack.ready < stack.layers.len())
    }

    #[inline]
    pub fn is_unflushed(&self) -> bool {
        self.stack.as_ref().is_some_and(|stack| stack.unflushed)
    }

    /// The socket has news. Stages read until it would block, and this spares them that call.
    #[inline]
    pub fn note(&mut self, saw_hangup_or_urgent: bool) {
        if let (Some(socket), Some(stack)) = (&self.socket, &mut self.stack) {
            stack.wire.drained =
                (!saw_hangup_or_urgent && socket.short_read_drains()).then_some(false);
        }
    }

    /// Sets an `TimerKind::Stage` if a stage has asked for one that is sooner than the last.
    #[inline]
    pub fn plan_wake(&mut self, key: Id, local: &mut LoopLocal) {
        if let Some(stack) = &mut self.stack
            && let Some(at) = stack.wire.wake_at.take()
            && stack.timer_id.is_none_or(|(_, planned)| at < planned)
        {
            let later = stack.timer_id.replace((local.set_timer(at, key, TimerKind::Stage), at));
            later.into_iter().for_each(|(timer_id, _)| local.cancel_timer(timer_id));
        }
    }

    /// That timer has rung. Returns the event to act as if the socket had raised.
    pub fn wake(&mut self) -> Ready {
        self.stack.iter_mut().for_each(|stack| (stack.timer_id, stack.unflushed) = (None, true));
        Ready { readable: true, writable: true, ..Ready::default() }
    }

    /// The connection has ended.
    pub fn release(&mut self, why: &Exit, timeout: Option<Timeout>, local: &mut LoopLocal) {
        self.permit
            .iter()
            .for_each(|permit| permit.count_exit(why, timeout, self.is_handshaking()));
        let timer_id = self.stack.as_mut().and_then(|stack| stack.timer_id.take());
        timer_id.into_iter().for_each(|(timer_id, _)| local.cancel_timer(timer_id));
    }

    pub fn buffered(&self) -> usize {
        self.stack.iter().flat_map(|stack| &stack.layers).map(|layer| layer.stage.buffered()).sum()
    }

    pub fn stage<S: Stage>(&mut self) -> Option<&mut S> {
        let mut layers = self.stack.as_mut()?.layers.iter_mut().rev();
        layers.find_map(|layer| (&mut *layer.stage as &mut dyn Any).downcast_mut())
    }

    /// `undecoded` is the input that waits above the topmost stage.
    pub fn change(&mut self, change: Change, undecoded: &mut Vec<u8>) {
        let Stack { layers, ready, .. } = &mut **self.stack.get_or_insert_default();
        match change {
            Change::Add(stage) => layers.push(Layer { stage, unread: mem::take(undecoded).into() }),
            Change::Remove(kind) => {
                let is_it = |layer: &Layer| (&*layer.stage as &dyn Any).type_id() == kind;
                let Some(at) = layers.iter().rposition(is_it) else { return };
                let Layer { mut stage, unread } = layers.remove(at);
                *ready -= usize::from(at < *ready);
                let rest = stage.take_unread().into_iter().chain(unread);
                match layers.get_mut(at) {
                    Some(above) => above.unread.extend(rest),
                    None => undecoded.extend(rest),
                }
            }
        }
    }

    pub fn handshake(&mut self, clock: &Clock) -> io::Result<()> {
        let (Some(socket), Some(stack)) = (&mut self.socket, &mut self.stack) else {
            return Ok(());
        };
        stack.wire.clock.get_or_insert_with(|| clock.clone());
        let traffic = self.permit.as_ref().map(Permit::traffic);
        while let Some(layers) = stack.layers.get_mut(..=stack.ready) {
            let wire = Some(&mut stack.wire);
            let mut all = Below { socket: &mut **socket, traffic, layers, unread: None, wire };
            let shaken =
                all.split().map_or(Ok(()), |(stage, mut below)| stage.handshake(&mut below));
            stack.unflushed = true;
            shaken.and(all.flush())?;
            stack.ready += 1;
        }
        Ok(())
    }

    pub fn has_failed_handshake(&self) -> bool {
        self.stack.as_ref().is_some_and(|stack| stack.failure.is_some())
    }

    pub fn fail_handshake(&mut self, exit: Exit, linger_deadline: Time) {
        self.stack.get_or_insert_default().failure = Some((exit, linger_deadline));
    }

    /// Continues the close after a failed handshake, and returns its exit once that is complete.
    ///
    /// It sends what the stages have written, such as a TLS alert, and discards input until the
    /// peer closes. A reset would make the peer's next write fail before it had read the alert.
    /// If they have written nothing, it resets the peer at once.
    pub fn linger(&mut self, now: Time, scratch: &mut [u8]) -> Option<Exit> {
        let Stack { layers, ready, wire, failure, .. } = self.stack.as_deref_mut()?;
        let (exit, deadline) = failure.clone()?;
        let mut all = bare(&mut self.socket, &self.permit).ok()?;
        all.layers = &mut layers[..=*ready];
        all.wire = Some(wire);
        all.wake_after(deadline - now);
        let result = attempt(|| {
            all.flush()?;
            if !all.wire.as_ref().is_some_and(|wire| wire.has_written) {
                all.socket.reset();
                return Ok(0);
            }
            all.socket.close_write()?;
            all.socket.read(scratch)
        });
        match result {
            Ok(Some(0)) | Err(_) => return Some(exit),
            Ok(Some(_)) => all.wake_after(Duration::ZERO),
            Ok(None) => {}
        }
        (now >= deadline).then_some(exit)
    }

    pub fn close_write(&mut self) -> io::Result<()> {
        if let Some(stack) = &mut self.stack
            && !mem::replace(&mut stack.has_begun_close, true)
        {
            stack.wire.has_written &= stack.has_no_payload;
        }
        self.all()?.close().or_else(|error| self.filter_error(error))
    }

    /// The socket's pending error, unless it is no failure of the connection.
    pub fn take_error(&mut self) -> Option<io::Error> {
        let error = self.socket.as_mut()?.take_error()?;
        self.filter_error(error).err()
    }

    /// A peer that closes in good order answers a stage's own output, such as a TLS session ticket
    /// or `close_notify`, with a reset. Returns `error` unless that explains it.
    #[cold]
    fn filter_error(&mut self, error: io::Error) -> io::Result<()> {
        let (Some(socket), Some(stack)) = (&mut self.socket, &mut self.stack) else {
            return Err(error);
        };
        let is_stage_output_last = stack.has_no_payload || stack.has_begun_close;
        match error.kind() {
            _ if !(is_stage_output_last && stack.wire.has_written) => Err(error),
            // The peer had ended its stream before the reset.
            ErrorKind::BrokenPipe | ErrorKind::NotConnected => Ok(()),
            // It closed with input unread, which is payload unless it has sent something since.
            ErrorKind::ConnectionReset
                if stack.has_no_payload
                    || stack.wire.has_input_since_write
                    || socket.has_unread_input() =>
            {
                stack.wire.deferred_reset = Some(error);
                Ok(())
            }
            _ => Err(error),
        }
    }

    #[inline]
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.all()?.read(buffer)
    }

    /// Only if it [can splice](Self::can_splice). Zero means that a plain read has to decide.
    pub fn read_into(&mut self, pipe: &mut Pipe, most: usize) -> io::Result<usize> {
        let below = self.all()?;
        pipe.fill(below.socket.kernel()?, None, most).inspect(|n| below.count_received(n))
    }

    /// For input that is thrown away.
    pub fn read_past_stages(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let result = bare(&mut self.socket, &self.permit)?.read(buffer);
        if let (Ok(1..), Some(stack)) = (&result, &mut self.stack) {
            stack.wire.has_input_since_write = true;
        }
        result.or_else(|error| self.filter_error(error).map(|()| 0))
    }

    #[inline]
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.record_payload();
        self.all()?.write(bytes)
    }

    pub fn write_vectored(&mut self, slices: &[io::IoSlice<'_>]) -> io::Result<usize> {
        self.record_payload();
        self.all()?.write_vectored(slices)
    }

    #[inline]
    fn record_payload(&mut self) {
        if let Some(stack) = &mut self.stack {
            stack.has_no_payload = false;
            stack.wire.has_input_since_write = false;
        }
    }

    /// Writes some of a segment, of which `sent` bytes have gone.
    pub fn write_segment(&mut self, segment: &mut Segment, sent: usize) -> io::Result<usize> {
        if let Some(pipe) = segment.pipe().filter(|_| self.can_splice()) {
            let mut below = self.all()?;
            if let length @ 1.. = pipe.send(below.socket.kernel()?)? {
                below.count_sent(&length);
                return Ok(length);
            }
        }
        self.write(&segment.load()?[sent..])
    }

    #[inline]
    pub fn flush(&mut self) -> io::Result<()> {
        if self.is_unflushed() {
            self.all()?.flush().or_else(|error| self.filter_error(error))?;
            self.stack.iter_mut().for_each(|stack| stack.unflushed = false);
        }
        Ok(())
    }

    /// Any use of a stage may leave output in it.
    #[inline]
    fn all(&mut self) -> io::Result<Below<'_>> {
        let mut all = bare(&mut self.socket, &self.permit)?;
        if let Some(stack) = self.stack.as_deref_mut() {
            stack.unflushed = true;
            (all.layers, all.wire) = (&mut stack.layers, Some(&mut stack.wire));
        }
        Ok(all)
    }
}

#[inline]
fn bare<'a>(
    socket: &'a mut Option<OwnedStream>,
    permit: &'a Option<Permit>,
) -> io::Result<Below<'a>> {
    let socket = socket.as_deref_mut().ok_or(ErrorKind::NotConnected)?;
    let traffic = permit.as_ref().map(Permit::traffic);
    Ok(Below { socket, traffic, layers: &mut [], unread: None, wire: None })
}
