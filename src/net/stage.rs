//! Stages: layers of bytes between the socket and the codec.

use std::any::Any;
use std::collections::VecDeque;
use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::driver::{Clock, Stream, Time};
use crate::metrics::Traffic;

/// A layer between the socket and the codec that sees the bytes of both directions in the
/// order of the wire, such as TLS, compression or logging. Each method defaults to passing on.
///
/// A stage is non-blocking I/O over [`Below`]. It reads only when it is read from, so
/// backpressure goes through it. It returns `WouldBlock` only after `below` has, or after
/// [`Below::wake_after`], and is then called again. Any other error ends the connection.
///
/// ```
/// use std::io::{self, Read};
/// use pinloop::{Below, Listen, Stage};
///
/// struct Lowercase;
///
/// impl Stage for Lowercase {
///     fn read(&mut self, below: &mut Below, buffer: &mut [u8]) -> io::Result<usize> {
///         let length = below.read(buffer)?;
///         buffer[..length].make_ascii_lowercase();
///         Ok(length)
///     }
/// }
///
/// let listen = Listen::new("127.0.0.1:0").stage(|| Lowercase);
/// ```
#[allow(unused_variables)]
#[doc(alias("ChannelDuplexHandler", "layer", "middleware"))]
pub trait Stage: Any {
    /// Called until it succeeds, before anything else and under
    /// [`Limits::handshake`](crate::Limits::handshake). After an error, what the stage has written
    /// is still delivered, so it can tell the peer why.
    fn handshake(&mut self, below: &mut Below) -> io::Result<()> {
        Ok(())
    }

    /// Gives inbound bytes. Zero is the end of the stream.
    fn read(&mut self, below: &mut Below, buffer: &mut [u8]) -> io::Result<usize> {
        below.read(buffer)
    }

    /// Takes some outbound bytes, and says how many.
    fn write(&mut self, below: &mut Below, bytes: &[u8]) -> io::Result<usize> {
        below.write(bytes)
    }

    /// Passes on all the output that it holds. Called after reads as well as writes.
    fn flush(&mut self, below: &mut Below) -> io::Result<()> {
        Ok(())
    }

    /// Ends its outbound stream, and passes that on. It may be called more than once.
    fn close(&mut self, below: &mut Below) -> io::Result<()> {
        Ok(())
    }

    /// The bytes of output that it holds, which count towards the connection's watermarks.
    fn buffered(&self) -> usize {
        0
    }

    /// When it is removed, gives back what it has read from below and not used.
    fn take_unread(&mut self) -> Vec<u8> {
        Vec::new()
    }
}

/// What is under a [`Stage`]: the earlier stages, then the socket.
#[doc(alias = "inner_stream")]
pub struct Below<'a> {
    pub(super) socket: &'a mut dyn Stream,
    pub(super) traffic: Option<&'a Traffic>,
    pub(super) layers: &'a mut [Layer],
    pub(super) unread: Option<&'a mut VecDeque<u8>>,
    /// `None` only if there is no stage.
    pub(super) wire: Option<&'a mut Wire>,
}

pub(super) type MakeStage = Arc<dyn Fn() -> Box<dyn Stage> + Send + Sync>;

pub(super) struct Layer {
    pub stage: Box<dyn Stage>,
    /// Bytes that had come up before the stage was there.
    pub unread: VecDeque<u8>,
}

/// What the stages of one connection share.
#[derive(Default)]
pub(super) struct Wire {
    /// A short read has emptied the socket since its last event. `None` if one proves nothing.
    pub drained: Option<bool>,
    /// Set by the first handshake, which comes before any other call.
    pub clock: Option<Clock>,
    /// The earliest wake-up that has been asked for and has no timer yet.
    pub wake_at: Option<Time>,
    /// The socket has taken bytes since this was last cleared.
    pub has_written: bool,
    /// The peer has sent bytes since the connection's last write.
    pub has_input_since_write: bool,
    /// A reset that counts only if a stage reads up to it.
    pub deferred_reset: Option<io::Error>,
}

impl Below<'_> {
    /// The time. Use this and not [`Instant::now`], so that the simulator can set it.
    pub fn now(&self) -> Instant {
        self.clock().instant()
    }

    /// Has the connection try its stages again after `delay`, as if its socket were ready both
    /// ways. A stage that has asked for this may return `WouldBlock` on its own account.
    ///
    /// The stages share one timer, so one that is called sooner and still waits must ask again.
    /// If the connection is paused by then, `flush` is called, and `read` when it resumes.
    pub fn wake_after(&mut self, delay: Duration) {
        let at = self.clock().now() + delay;
        if let Some(wire) = &mut self.wire {
            wire.wake_at = Some(wire.wake_at.map_or(at, |earlier| earlier.min(at)));
        }
    }

    fn clock(&self) -> &Clock {
        let clock = self.wire.as_ref().and_then(|wire| wire.clock.as_ref());
        clock.expect("a stage's first call is its handshake")
    }

    /// The topmost stage and what is under it, if there is one.
    #[inline]
    pub(super) fn split(&mut self) -> Option<(&mut dyn Stage, Below<'_>)> {
        let (Layer { stage, unread }, layers) = self.layers.split_last_mut()?;
        let (socket, traffic, wire) = (&mut *self.socket, self.traffic, self.wire.as_deref_mut());
        Some((&mut **stage, Below { socket, traffic, layers, unread: Some(unread), wire }))
    }

    pub(super) fn close(&mut self) -> io::Result<()> {
        let Some((stage, mut below)) = self.split() else { return self.socket.close_write() };
        stage.close(&mut below).and_then(|()| below.flush()).and_then(|()| below.close())
    }

    #[inline]
    pub(super) fn count_received(&self, length: &usize) {
        self.traffic.inspect(|traffic| traffic.received.add(*length as i64));
    }

    #[inline]
    pub(super) fn count_sent(&mut self, length: &usize) {
        if let Some(wire) = &mut self.wire {
            wire.has_written = true;
        }
        self.traffic.inspect(|traffic| traffic.sent.add(*length as i64));
    }
}

impl Read for Below<'_> {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(unread) = self.unread.as_mut().filter(|unread| !unread.is_empty()) {
            return unread.read(buffer);
        }
        if let Some((stage, mut below)) = self.split() {
            return stage.read(&mut below, buffer);
        }
        let drained = self.wire.as_mut().and_then(|wire| wire.drained.as_mut());
        if drained == Some(&mut true) {
            return Err(ErrorKind::WouldBlock.into());
        }
        let length = self.socket.read(buffer)?;
        if let Some(drained) = drained {
            *drained = (1..buffer.len()).contains(&length);
        }
        if let Some(wire) = &mut self.wire {
            wire.has_input_since_write |= length > 0;
            if let Some(reset) = wire.deferred_reset.take_if(|_| length == 0) {
                return Err(reset);
            }
        }
        self.count_received(&length);
        Ok(length)
    }
}

impl Write for Below<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.split() {
            Some((stage, mut below)) => stage.write(&mut below, bytes),
            None => self.socket.write(bytes).inspect(|length| self.count_sent(length)),
        }
    }

    fn write_vectored(&mut self, slices: &[io::IoSlice<'_>]) -> io::Result<usize> {
        if self.layers.is_empty() {
            return self.socket.write_vectored(slices).inspect(|length| self.count_sent(length));
        }
        self.write(slices.iter().find(|slice| !slice.is_empty()).map_or(&[], |slice| slice))
    }

    fn flush(&mut self) -> io::Result<()> {
        let Some((stage, mut below)) = self.split() else { return Ok(()) };
        stage.flush(&mut below).and_then(|()| below.flush())
    }
}

impl fmt::Debug for Below<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Below").field("stages", &self.layers.len()).finish()
    }
}
