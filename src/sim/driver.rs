//! The runtime's `Driver` on the simulated kernel. This is where faults are injected.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use super::datagrams::{DatagramQueue, LONGEST};
use super::streams::State;
use super::world::{self, Descriptor, Kind, Shared, World};
use crate::driver::{
    Address, Clock, Datagrams, Driver, ListenSocket, MakeWorker, OwnedStream, Poller, Ready,
    Received, Route, Setup, Socket, SocketOptions, Stream,
};

/// An open socket of any kind.
pub(super) struct Handle {
    pub world: Shared,
    pub socket: Descriptor,
}

#[derive(Clone)]
struct Selector {
    world: Shared,
    index: usize,
}

impl Shared {
    pub fn handle(&self, socket: Descriptor) -> Handle {
        Handle { world: self.clone(), socket }
    }

    pub fn listener(&self, address: &Address, setup: &Setup) -> io::Result<Handle> {
        let socket = self.lock().bind(address, setup, Kind::Listener(VecDeque::new()))?;
        Ok(self.handle(socket))
    }

    pub fn port(&self, address: SocketAddr, setup: &Setup) -> io::Result<Handle> {
        let queue = Kind::Datagrams(DatagramQueue::default());
        let socket = self.lock().bind(&address.into(), setup, queue)?;
        Ok(self.handle(socket))
    }

    pub fn dial(&self, to: &Address, options: SocketOptions) -> io::Result<Handle> {
        let socket = self.lock().dial(to, options)?;
        Ok(self.handle(socket))
    }
}

impl Driver for Shared {
    fn clock(&self) -> Clock {
        // One start for all, or `Instant`s from a loop and a pool would not compare.
        static START: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
        let world = self.clone();
        Clock::new(*START, move || world.lock().read_clock())
    }

    fn poller(&self) -> io::Result<(Box<dyn Poller>, Waker)> {
        let mut world = self.lock();
        let selector = Selector { world: self.clone(), index: world.pollers.len() };
        world.pollers.push(world::Poller::default());
        Ok((Box::new(selector.clone()), Arc::new(selector).into()))
    }

    fn resolve(&self, name: &str) -> io::Result<Vec<SocketAddr>> {
        let name = name.to_ascii_lowercase();
        let local = || {
            let port: u16 = name.strip_prefix("localhost:")?.parse().ok()?;
            Some(vec![(Ipv4Addr::LOCALHOST, port).into()])
        };
        let found = self.lock().names.get(&name).cloned().or_else(local);
        found.ok_or_else(|| io::Error::new(ErrorKind::NotFound, "the simulator knows no such name"))
    }

    fn listen(&self, address: &Address, setup: &Setup) -> io::Result<Box<dyn ListenSocket>> {
        Ok(Box::new(self.listener(address, setup)?))
    }

    fn connect(&self, address: &Address, setup: &Setup) -> io::Result<OwnedStream> {
        let stream = self.dial(address, setup.options)?;
        stream.with(|world, socket| {
            if world.black_holes.contains(address) {
                return Ok(());
            } else if address.socket_addr().is_none() {
                return world.establish(socket);
            }
            let latency = world.up_to(world.faults.longest_stall);
            world.set_timer(socket, Some(world.now + latency));
            Ok(())
        })?;
        Ok(OwnedStream::boxed(stream))
    }

    fn bind(&self, address: SocketAddr, setup: &Setup) -> io::Result<Box<dyn Datagrams>> {
        Ok(Box::new(self.port(address, setup)?))
    }

    fn start_worker(&self, name: String, worker: MakeWorker) -> io::Result<()> {
        self.lock().hired.push((name, worker));
        Ok(())
    }
}

/// The scheduler does the waiting.
impl Poller for Selector {
    fn poll(&mut self, _: Option<Duration>, events: &mut Vec<(u64, Ready)>) -> io::Result<()> {
        self.world.lock().poll(self.index, events)
    }

    fn register(&mut self, socket: RawFd, token: u64) -> io::Result<()> {
        self.world.lock().register(self.index, socket as Descriptor, token)
    }

    fn deregister(&mut self, socket: RawFd) -> io::Result<()> {
        self.world.lock().deregister(self.index, socket as Descriptor);
        Ok(())
    }

    fn watch_room(&mut self, socket: RawFd, _: u64, watch: bool) -> io::Result<()> {
        self.world.lock().watch_room(socket as Descriptor, watch);
        Ok(())
    }

    fn rebuild(&mut self) -> io::Result<()> {
        self.world.lock().rebuild(self.index);
        Ok(())
    }
}

impl Wake for Selector {
    fn wake(self: Arc<Self>) {
        self.world.lock().pollers[self.index].woken = true;
    }
}

impl Handle {
    pub fn with<R>(&self, call: impl FnOnce(&mut World, Descriptor) -> R) -> R {
        call(&mut self.world.lock(), self.socket)
    }

    pub fn address(&self) -> Address {
        self.with(|world, socket| world.sockets[socket].address.clone())
    }

    pub fn next_client(&self) -> Option<Handle> {
        let accepted = self.with(|world, socket| world.backlog(socket).pop_front());
        Some(self.world.handle(accepted?))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.with(World::close);
    }
}

impl Socket for Handle {
    fn descriptor(&self) -> RawFd {
        self.socket as RawFd
    }

    fn local_address(&self) -> io::Result<Address> {
        Ok(self.address())
    }
}

impl World {
    /// What may go wrong with a read or a write of `length` bytes. Returns how many may move.
    fn disturb(&mut self, socket: Descriptor, length: usize) -> io::Result<usize> {
        if self.chance(self.faults.resets) {
            self.sever(socket);
        }
        // A socket that has failed does not go back to `WouldBlock`.
        if self.end(socket).state == State::Open {
            self.hiccup(socket)?;
        }
        let short = length > 1 && self.chance(self.faults.short_io);
        Ok(if short { self.rng.usize(1..length) } else { length })
    }
}

impl Read for Handle {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.with(|world, socket| {
            if world.chance(world.faults.half_closes) {
                world.cut_short(socket);
            }
            let possible = world.end(socket).arrived().min(buffer.len());
            let length = world.disturb(socket, possible)?;
            // Over TCP, a read is short because the rest arrives later.
            if length < possible && world.end(socket).is_tcp() {
                world.raise(socket);
            }
            world.read(socket, &mut buffer[..length])
        })
    }
}

impl Write for Handle {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.with(|world, socket| {
            let length = world.disturb(socket, bytes.len());
            world.end(socket).blocked |=
                length.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
            world.write(socket, &bytes[..length?])
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for Handle {
    fn is_connected(&mut self) -> io::Result<bool> {
        self.take_error().map_or(Ok(()), Err)?;
        Ok(self.with(|world, socket| world.end(socket).state == State::Open))
    }

    fn peer_address(&self) -> io::Result<Address> {
        Ok(self.with(|world, socket| world.end(socket).remote.clone()))
    }

    fn take_error(&mut self) -> Option<io::Error> {
        self.with(|world, socket| world.end(socket).error.take().map(io::Error::from))
    }

    fn has_unread_input(&mut self) -> bool {
        self.with(|world, socket| world.end(socket).arrived() > 0)
    }

    fn close_write(&mut self) -> io::Result<()> {
        self.with(World::close_write)
    }

    fn unsent(&mut self) -> usize {
        self.with(World::unsent)
    }

    fn signal_when_sent(&mut self) {
        self.with(|world, socket| {
            let end = world.end(socket);
            (end.blocked, end.awaits_sent) = (true, true);
        });
    }

    fn reset(&mut self) {
        self.with(|world, socket| world.end(socket).resets_on_close = true);
    }

    fn short_read_drains(&self) -> bool {
        self.with(|world, socket| world.end(socket).is_tcp())
    }
}

impl ListenSocket for Handle {
    fn accept(&mut self) -> io::Result<OwnedStream> {
        self.with(World::hiccup)?;
        Ok(OwnedStream::boxed(self.next_client().ok_or(ErrorKind::WouldBlock)?))
    }
}

impl Datagrams for Handle {
    fn receive(&mut self, buffer: &mut [u8], received: &mut Received) -> io::Result<bool> {
        self.with(World::hiccup)?;
        self.with(|world, socket| world.receive_batch(socket, buffer, received))
    }

    fn send(&mut self, datagram: &[u8], route: Route) -> io::Result<()> {
        if datagram.len() <= LONGEST {
            self.with(World::hiccup)?;
        }
        self.with(|world, socket| world.send_to(socket, datagram, route.peer))
    }

    fn send_batch(&mut self, bytes: &[u8], all: &mut dyn Iterator<Item = (usize, Route)>) -> usize {
        let mut rest = bytes;
        let sent =
            all.map_while(|(length, route)| self.send(rest.split_off(..length)?, route).ok());
        sent.count()
    }
}
