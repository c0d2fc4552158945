//! What a `Stream` needs of its link, to use the socket without the input and output buffers.

use std::any::Any;
use std::{io, mem};

use super::{ConnectionIo, Half, Link};
use crate::actor::{Context, Lifecycle};
use crate::driver::Time;
use crate::error::Exit;
use crate::net::Connection;
use crate::net::transport::Transport;

impl<C: Connection> Context<'_, C> {
    /// Takes the transport out of the link, if that is open and has no output to send first.
    #[inline]
    pub(in crate::net) fn take_idle_transport(&mut self) -> Option<Transport> {
        let is_running = self.state.lifecycle() == Lifecycle::Running;
        let link = self.link();
        let is_idle = link.writable && !link.output.has_work() && !link.is_suspended();
        let is_open = link.half == Half::Open && link.input.failure().is_none();
        (is_running && is_idle && is_open && link.transport.socket.is_some())
            .then(|| mem::replace(&mut link.transport, Transport::new(None, &[])))
    }

    /// Puts the transport back, after it has accepted `written_bytes` and then returned `error`.
    #[inline]
    pub(in crate::net) fn restore_transport(
        &mut self,
        transport: Transport,
        written_bytes: usize,
        error: Option<io::Error>,
    ) {
        let link = &mut downcast::<C>(self.io).link;
        link.transport = transport;
        if written_bytes > 0 {
            link.record_answer();
            link.took(written_bytes, self.state, self.local);
        }
        match error {
            Some(error) if error.kind() == io::ErrorKind::WouldBlock => link.writable = false,
            Some(error) => link.fail(error, self.state),
            None => {}
        }
    }

    /// Accounts for `read_bytes` that were read from the transport, and for the error after them.
    pub(in crate::net) fn record_direct_read(
        &mut self,
        read_bytes: usize,
        error: Option<io::Error>,
    ) {
        let link = &mut downcast::<C>(self.io).link;
        if read_bytes > 0 {
            link.received(self.state, self.local);
        }
        match error {
            Some(error) if error.kind() == io::ErrorKind::WouldBlock => {
                link.intake.readable = false
            }
            Some(error) => self.state.end(error),
            None => {}
        }
    }

    /// Sends the output now, not at the end of the turn. Returns whether the kernel has all of it.
    pub(in crate::net) fn flush_now(&mut self, actor: &mut C) -> bool {
        let connection = downcast::<C>(self.io);
        connection.flush(actor, self.state, self.local);
        let link = &connection.link;
        let has_failed =
            link.input.failure().is_some() || self.state.lifecycle() == Lifecycle::Ended;
        !has_failed && !link.output.has_work() && !link.transport.is_unflushed()
    }
}

impl Link {
    /// Whether the socket has input, and a short read would show that it has no more.
    #[inline]
    pub fn can_read_directly(&self) -> bool {
        let is_plain = !self.saw_hangup_or_urgent && !self.transport.has_stages();
        self.intake.readable
            && is_plain
            && self.transport.socket().is_ok_and(|it| it.short_read_drains())
    }

    /// A stream's reads are not requests, so for a shutdown any write answers all input so far.
    #[inline]
    pub fn record_answer(&mut self) {
        self.input.unanswered_count = 0;
    }

    /// When the socket last received input, and when it last accepted output.
    pub fn last_transfer_times(&self) -> (Time, Time) {
        (self.progress.read, self.progress.written)
    }

    /// The error that has ended the socket's writes, while its remaining input is delivered.
    #[inline]
    pub fn socket_failure(&self) -> Option<Exit> {
        self.input.failure().cloned().map(Exit::Io)
    }

    /// Whether the kernel has sent all output, and the end of the stream.
    pub fn is_write_closed(&self) -> bool {
        self.half == Half::Closed
    }
}

#[inline]
fn downcast<C: Connection>(io: &mut dyn Any) -> &mut ConnectionIo<C::Codec> {
    io.downcast_mut().expect("a connection has a socket")
}
