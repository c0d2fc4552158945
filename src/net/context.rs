//! What a connection's callbacks can do with its socket.

use std::any::{Any, TypeId};
use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::link::{ConnectionIo, Link, Marker, WriteTarget};
use super::segment::LARGE;
use super::transport::Change;
use super::{Connection, Idle, Segment, Stage};
use crate::actor::{Context, State};
use crate::codec::{CodecError, Encode, Encoded};
use crate::driver::Address;
use crate::error::{Error, Exit, Failure, Outcome, Refused, require};
use crate::event_loop::LoopLocal;
use crate::pressure::{ReadPause, Reason};

impl<C: Connection> Context<'_, C> {
    /// Encodes and writes one frame. Writes are sent together at the end of the loop's turn.
    ///
    /// It never blocks and never drops a write. Above the high watermark it pauses the origin of the
    /// work in hand. If the codec refuses the item, the connection closes with [`Exit::Codec`].
    #[inline]
    pub fn write<T>(&mut self, item: T)
    where
        C::Codec: Encode<T>,
    {
        self.append(|codec, output| codec.encode(item, output));
    }

    /// Like [`write`](Self::write), but hands the item back if the output is not
    /// [writable](Self::is_writable). So it pauses no origin but the connection's own.
    pub fn try_write<T>(&mut self, item: T) -> Result<(), Refused<T>>
    where
        C::Codec: Encode<T>,
    {
        if !self.is_writable() {
            return Failure::Full.refuse(item);
        }
        self.write(item);
        Ok(())
    }

    /// Like [`write`](Self::write), but always a push: even in [`Connection::frame`] it is no reply,
    /// and does not wait for the jobs and asks of earlier frames.
    pub fn push<T>(&mut self, item: T)
    where
        C::Codec: Encode<T>,
    {
        let target = self.link().output.swap_target(WriteTarget::Push);
        self.write(item);
        self.link().output.swap_target(target);
    }

    /// Writes a frame that was encoded beforehand. If it is large or has to wait, it is not copied.
    #[inline]
    pub fn write_encoded(&mut self, frame: &Encoded<C::Codec>) {
        let (ConnectionIo { link, .. }, state, local) = self.parts();
        if link.should_share(frame.as_bytes().len()) {
            link.share(&frame.0, local);
            wrote(frame.as_bytes().len(), link, state, local);
        } else {
            self.write_bytes(frame.as_bytes());
        }
    }

    /// Writes bytes as they are, past the codec.
    #[inline]
    pub fn write_bytes(&mut self, bytes: &[u8]) {
        self.append(|_, output| {
            output.extend_from_slice(bytes);
            Ok(())
        });
    }

    /// Writes a frame of a [`Passthrough`](crate::Passthrough) connection, past the codec. A large
    /// one is not copied. It is ordered and counted like any other write.
    #[inline]
    pub fn write_segment(&mut self, segment: Segment) {
        if let Some(bytes) = segment.bytes().filter(|bytes| bytes.len() < LARGE) {
            return self.write_bytes(bytes);
        }
        let ((ConnectionIo { link, .. }, state, local), length) = (self.parts(), segment.len());
        link.output.add(segment);
        wrote(length, link, state, local);
    }

    /// Goes on as if a new frame had begun: what is written or requested from here on is
    /// answered after the jobs and asks begun so far. Without it, a frame's requests share one
    /// reply, in which they write as they finish.
    ///
    /// It has an effect only in [`Connection::frame`] and [`Connection::after_frames`].
    #[inline]
    pub fn next_reply(&mut self) {
        self.parts().0.link.next_reply(C::MULTIPLEXED);
    }

    /// False from when the output passes its high watermark until [`Connection::writable`] is called.
    /// A write that is made while it is true pauses no origin but the connection's own.
    pub fn is_writable(&self) -> bool {
        !self.connection_io().link.is_full()
    }

    /// The bytes that have been written and that the kernel has not taken, held replies included.
    #[doc(alias = "pending_bytes")]
    pub fn unsent(&self) -> usize {
        self.connection_io().link.output.level()
    }

    /// Runs `then`, as a callback of this actor, when everything written so far has reached the
    /// kernel. Like a job, it keeps the current reply's place, and a close waits for it.
    /// If the peer has gone, the outcome is [`Failure::Closed`](crate::Failure::Closed).
    #[doc(alias = "flush")]
    pub fn when_flushed(
        &mut self,
        then: impl FnOnce(&mut C, Outcome<()>, &mut Context<'_, C>) + 'static,
    ) {
        if let Some(id) = self.expect(then) {
            self.parts().0.link.output.mark(Marker::Notice(id));
        }
    }

    /// The codec. Replace it to change the framing: it gets every byte after the current frame.
    pub fn codec(&mut self) -> &mut C::Codec {
        &mut self.parts().0.codec
    }

    /// Stops reading, and delivers no more frames until [`resume_reading`](Self::resume_reading).
    /// The peer's end of stream waits behind them.
    #[doc(alias = "setAutoRead")]
    pub fn pause_reading(&mut self) {
        let (connection_io, state, _) = self.parts();
        connection_io.link.input.pause(state.identity());
    }

    /// Like [`pause_reading`](Self::pause_reading), until the guard is dropped. Each guard is a
    /// reason of its own, so two parts of a program do not undo each other's pause.
    pub fn pause(&self) -> ReadPause {
        let identity = self.state.identity();
        ReadPause::new(identity.origin(), identity.queue_info(Reason::Manual))
    }

    /// Undoes [`pause_reading`](Self::pause_reading). Frames follow once no other reason is left.
    pub fn resume_reading(&mut self) {
        self.parts().0.link.input.resume();
    }

    /// Closes gracefully. No more frames are delivered. Queued mail and outstanding requests
    /// finish, [`Connection::closing`] is called, and the peer gets all that was written.
    pub fn close(&mut self) {
        let by_peer = self.connection_io().link.peer_has_closed();
        self.state.stop(if by_peer { Exit::PeerClosed } else { Exit::Stopped });
    }

    /// Like [`close`](Self::close), with [`Exit::ClosedFor`] and a reason that logs, watchers and
    /// a listener's figures show. The peer is not told it.
    pub fn close_for(&mut self, reason: &'static str) {
        self.state.stop(Exit::ClosedFor(reason));
    }

    /// From [`Connection::shutting_down`] on: keeps this client open and read, so that it can finish
    /// the exchange that it is in. Call [`close`](Self::close) at the end of that. If the deadline
    /// comes first, the connection is reset.
    #[doc(alias = "defer_close")]
    pub fn finish_exchange(&mut self) {
        self.parts().0.link.finish_exchange();
    }

    /// Ends the stream to the peer after every reply, and goes on reading.
    /// A write after that end closes the connection with an error.
    #[doc(alias("shutdownOutput", "half_close"))]
    pub fn close_write(&mut self) {
        self.parts().0.link.close_write();
    }

    /// Calls [`Connection::idle`] after each `period` of this kind of silence. `None` turns it off.
    #[doc(alias("IdleStateHandler", "idle_timeout"))]
    pub fn set_idle(&mut self, kind: Idle, period: Option<Duration>) -> Result<(), Error> {
        require(period != Some(Duration::ZERO), format_args!("an idle period must be above zero"))?;
        let (connection_io, _, local) = self.parts();
        connection_io.link.set_idle(kind, period, local.shared.clock().now());
        Ok(())
    }

    /// Puts a stage between the codec and the stages so far, as STARTTLS needs.
    ///
    /// It gets every byte after the current frame, and every write after this call. What was
    /// written before leaves without it.
    pub fn add_stage(&mut self, stage: impl Stage) {
        self.parts().0.link.output.mark(Marker::Change(Change::Add(Box::new(stage))));
    }

    /// Removes the topmost stage of this type, if any, once earlier writes have passed it.
    pub fn remove_stage<S: Stage>(&mut self) {
        self.parts().0.link.output.mark(Marker::Change(Change::Remove(TypeId::of::<S>())));
    }

    /// The topmost stage of this type.
    pub fn stage<S: Stage>(&mut self) -> Option<&mut S> {
        self.parts().0.link.transport.stage()
    }

    /// The peer's address. It stays known after a reset, and in [`Connection::stopped`], unless
    /// connecting failed.
    #[doc(alias("peer_addr", "remoteAddress"))]
    pub fn peer_address(&self) -> io::Result<Address> {
        self.connection_io().link.transport.socket()?.peer_address()
    }

    /// The address of this end.
    pub fn local_address(&self) -> io::Result<Address> {
        self.connection_io().link.transport.socket()?.local_address()
    }

    /// The socket, to get or set its options through [`socket2::SockRef`] or any crate that takes
    /// a descriptor. Do not read from it, write to it or make it block. It fails in the simulator.
    pub fn socket(&self) -> io::Result<BorrowedFd<'_>> {
        self.connection_io().link.transport.socket()?.kernel()
    }

    #[inline]
    pub(super) fn append(
        &mut self,
        encode: impl FnOnce(&mut C::Codec, &mut Vec<u8>) -> Result<(), CodecError>,
    ) {
        let (ConnectionIo { codec, link }, state, local) = self.parts();
        let written = link.output.append(&mut local.buffers, |output| encode(codec, output));
        match written {
            Ok(length) => wrote(length, link, state, local),
            Err(error) => state.stop(Exit::Codec(error)),
        }
    }

    /// See [`Link::set_buffered_bytes`].
    #[cfg(feature = "tokio")]
    pub(crate) fn set_buffered_bytes(&mut self, bytes: usize) {
        self.link().set_buffered_bytes(bytes);
    }

    pub(super) fn link(&mut self) -> &mut Link {
        &mut self.parts().0.link
    }

    fn connection_io(&self) -> &ConnectionIo<C::Codec> {
        (&*self.io as &dyn Any).downcast_ref().expect(HAS_SOCKET)
    }

    #[inline]
    fn parts(&mut self) -> (&mut ConnectionIo<C::Codec>, &mut State<C>, &mut LoopLocal) {
        ((&mut *self.io as &mut dyn Any).downcast_mut().expect(HAS_SOCKET), self.state, self.local)
    }
}

#[inline]
fn wrote<C: Connection>(length: usize, link: &mut Link, state: &mut State<C>, local: &LoopLocal) {
    link.input.record_write(state.identity());
    if link.output.level() > state.identity().limits.output.high {
        link.charge(length, state, local);
    }
}

const HAS_SOCKET: &str = "a connection can only be started with a socket";
