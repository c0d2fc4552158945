//! The far ends of simulated sockets, with which a test acts as a client or a server.

use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::rc::Rc;

use super::driver::Handle;
use super::scheduler::Scheduler;
use super::world::World;
use crate::driver::{Address, Setup, SocketOptions, Stream, attempt};

/// The far end of a connection, from [`Sim::client`](super::Sim::client) or [`Server::accept`].
///
/// It reads only when told to, so a peer that is left alone is one that has stalled. Methods that
/// wait, [`Read::read`] among them, run the simulation as [`Sim::until`](super::Sim::until) does.
/// Dropping it closes it, which is a reset if it has not read everything.
pub struct Peer {
    stream: Handle,
    scheduler: Rc<Scheduler>,
}

/// A listener that the test plays, from [`Sim::server`](super::Sim::server).
pub struct Server {
    listener: Handle,
    scheduler: Rc<Scheduler>,
}

/// A UDP socket that the test plays, from [`Sim::udp`](super::Sim::udp).
pub struct UdpPeer {
    port: Handle,
    scheduler: Rc<Scheduler>,
}

impl Peer {
    /// Sends `bytes` as fast as the other end takes them, without waiting here. They are lost if
    /// the connection has ended; [`Write::write`] reports that.
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        let _ = self.write(bytes.as_ref());
    }

    /// How many of the bytes sent the other end has yet to read.
    pub fn unread(&self) -> usize {
        self.stream.with(|world, socket| {
            world.end(socket).peer.map_or(0, |peer| world.end(peer).inbound.len())
        })
    }

    /// Takes all that has been sent to it so far, without waiting.
    pub fn received(&mut self) -> Vec<u8> {
        self.received_up_to(usize::MAX)
    }

    /// Like [`received`](Self::received), but takes at most `limit` bytes, as a slow reader does.
    pub fn received_up_to(&mut self, limit: usize) -> Vec<u8> {
        let sent = self.stream.with(|world, socket| world.end(socket).inbound.len());
        let mut bytes = vec![0; sent.min(limit)];
        self.read_exact(&mut bytes).expect("the bytes are there");
        bytes
    }

    /// Waits for the next line, and returns it without its LF or CRLF.
    ///
    /// # Panics
    /// If the stream ends first, or the line is not UTF-8.
    #[track_caller]
    pub fn line(&mut self) -> String {
        let (mut line, mut byte) = (Vec::new(), [0]);
        while byte != *b"\n" {
            match self.take_next(&mut byte) {
                Ok(1) => line.extend(byte),
                end => panic!("the stream ended after \"{}\": {end:?}", line.escape_ascii()),
            }
        }
        str::from_utf8(&line).expect("a line of text").lines().collect()
    }

    /// Waits for the end of the stream, and returns what came before it. A reset is an error.
    pub fn rest(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read_to_end(&mut bytes).map(|_| bytes)
    }

    /// Whether the other end has ended its stream or the connection has failed. Bytes from before
    /// that may be left to read.
    pub fn is_closed(&self) -> bool {
        self.stream.with(|world, socket| world.end(socket).is_over())
    }

    /// Sets how much it takes in without being read, beyond the sender's own buffer.
    /// Default: 64 KiB.
    pub fn set_receive_buffer(&mut self, bytes: usize) {
        self.stream.with(|world, socket| world.end(socket).receive_buffer = bytes.max(1));
    }

    /// Ends its stream after what it has sent, and goes on reading.
    pub fn close_write(&mut self) {
        let _ = self.stream.close_write();
    }

    /// Resets the connection.
    pub fn reset(mut self) {
        self.stream.reset();
    }

    /// Goes away without a word, as when a cable is pulled. Only a keepalive can tell.
    pub fn vanish(self) {
        self.stream.with(World::vanish);
    }

    /// The address of this end.
    pub fn address(&self) -> Address {
        self.stream.address()
    }

    pub(super) fn connect(scheduler: &Rc<Scheduler>, to: &Address) -> io::Result<Self> {
        let stream = scheduler.world.dial(to, SocketOptions::default())?;
        stream.with(World::establish)?;
        Ok(Self::new(stream, scheduler))
    }

    fn new(stream: Handle, scheduler: &Rc<Scheduler>) -> Self {
        stream.with(|world, socket| world.end(socket).send_buffer = usize::MAX);
        Self { stream, scheduler: scheduler.clone() }
    }

    #[track_caller]
    fn take_next(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.scheduler.wait_for(|| {
            attempt(|| self.stream.with(|world, socket| world.read(socket, buffer))).transpose()
        })
    }
}

impl Read for Peer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.take_next(buffer)
    }
}

/// It never waits, as [`Peer::send`] does not.
impl Write for Peer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.with(|world, socket| world.write(socket, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Server {
    /// Where it listens, with the real port.
    pub fn address(&self) -> Address {
        self.listener.address()
    }

    /// Waits for the next connection.
    #[track_caller]
    pub fn accept(&self) -> Peer {
        Peer::new(self.scheduler.wait_for(|| self.listener.next_client()), &self.scheduler)
    }

    pub(super) fn listen(scheduler: &Rc<Scheduler>, on: &Address) -> io::Result<Self> {
        let listener = scheduler.world.listener(on, &Setup::default())?;
        Ok(Self { listener, scheduler: scheduler.clone() })
    }
}

impl UdpPeer {
    /// Its address, with the real port.
    pub fn address(&self) -> Address {
        self.port.address()
    }

    /// Sends a datagram to an IP address.
    pub fn send_to(&self, bytes: impl AsRef<[u8]>, to: impl Into<Address>) -> io::Result<()> {
        let (bytes, to) = (bytes.as_ref(), to.into().socket_addr().ok_or(ErrorKind::InvalidInput)?);
        self.port.with(|world, socket| world.send_to(socket, bytes, to))
    }

    /// Waits for the next datagram, and returns it with its sender.
    #[track_caller]
    pub fn receive(&self) -> (Vec<u8>, SocketAddr) {
        self.scheduler.wait_for(|| self.port.with(World::receive_from))
    }

    pub(super) fn bind(scheduler: &Rc<Scheduler>, on: SocketAddr) -> io::Result<Self> {
        let port = scheduler.world.port(on, &Setup::default())?;
        Ok(Self { port, scheduler: scheduler.clone() })
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({})", self.address())
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Server({})", self.address())
    }
}

impl fmt::Debug for UdpPeer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UdpPeer({})", self.address())
    }
}
