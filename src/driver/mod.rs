//! The seam: everything that a loop needs from the world, as traits.
//!
//! [`os`] implements them on mio, and is the only code that touches it. The simulator
//! implements them in memory.

mod address;
mod clock;
mod lookup;
pub(crate) mod os;
mod owned;

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

pub use address::Address;
pub(crate) use clock::{Clock, Time};
pub(crate) use lookup::{Lookup, Lookups};
pub(crate) use owned::OwnedStream;

use crate::error::Error;
use crate::setters::setters;

/// Where the system does not say.
const ASSUMED_MEMORY: usize = 4 << 30;

/// How many of `descriptor_limit` descriptors listeners leave free for files and upstreams.
pub(crate) fn count_reserved_descriptors(descriptor_limit: RawFd) -> RawFd {
    (descriptor_limit / 4).min(1024)
}

/// Options for the kernel's side of a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SocketOptions {
    /// Sends small writes at once (`TCP_NODELAY`). On by default, since pinloop coalesces writes.
    pub no_delay: bool,
    /// The silence after which the kernel probes the peer. Default: 60 s, so that a peer that
    /// has vanished does not hold its connection for ever. It is clamped to the range that Linux
    /// accepts, 1 s to 32,767 s.
    pub keepalive: Option<Duration>,
    /// `SO_SNDBUF`. By default the kernel tunes it.
    pub send_buffer: Option<usize>,
    /// `SO_RCVBUF`. By default the kernel tunes it.
    pub receive_buffer: Option<usize>,
}

impl Default for SocketOptions {
    fn default() -> Self {
        Self {
            no_delay: true,
            keepalive: Some(Duration::from_secs(60)),
            send_buffer: None,
            receive_buffer: None,
        }
    }
}

impl SocketOptions {
    setters! {
        no_delay: bool,
        keepalive: Option<Duration>,
        send_buffer: usize,
        receive_buffer: usize,
    }
}

/// What is done to a socket before it is used: the options, then the user's hook.
#[derive(Clone, Default)]
pub(crate) struct Setup {
    pub options: SocketOptions,
    pub hook: Option<SocketHook>,
    pub port: PortUse,
}

/// Whether other sockets bind the same port, with `SO_REUSEPORT`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum PortUse {
    #[default]
    Alone,
    /// It allows that only once it is bound, so that a port which is in use is still an error.
    First,
    Joining,
}

type SocketHook = Arc<dyn Fn(&socket2::Socket) -> io::Result<()> + Send + Sync>;

/// Where a listener or a UDP socket is.
#[derive(Debug)]
pub(crate) enum Place {
    Address(Address),
    Adopted(OwnedFd),
}

/// Duplicates a listener's descriptor, from any thread, for as long as it is open.
pub(crate) type Duplicator = Arc<dyn Fn() -> io::Result<OwnedFd> + Send + Sync>;

/// What the loops of one runtime share.
pub(crate) trait Driver: Send + Sync {
    fn clock(&self) -> Clock;
    /// A poller, and the waker that ends its wait.
    fn poller(&self) -> io::Result<(Box<dyn Poller>, Waker)>;
    /// Blocks, so it runs on a worker.
    fn resolve(&self, name: &str) -> io::Result<Vec<SocketAddr>>;
    fn listen(&self, address: &Address, setup: &Setup) -> io::Result<Box<dyn ListenSocket>>;
    /// Begins to connect. The stream raises an event when that has ended. `WouldBlock` means
    /// that a Unix listener's backlog is full, and no event tells when it has room.
    fn connect(&self, address: &Address, setup: &Setup) -> io::Result<OwnedStream>;
    fn bind(&self, address: SocketAddr, setup: &Setup) -> io::Result<Box<dyn Datagrams>>;

    fn adopt_listener(&self, _: OwnedFd, _: &Setup) -> io::Result<Box<dyn ListenSocket>> {
        Err(simulated())
    }

    fn adopt_stream(&self, _: OwnedFd, _: &Setup) -> io::Result<OwnedStream> {
        Err(simulated())
    }

    fn adopt_datagrams(&self, _: OwnedFd, _: &Setup) -> io::Result<Box<dyn Datagrams>> {
        Err(simulated())
    }

    /// Whether the kernel spreads clients over the sockets that share a port.
    fn balances_ports(&self) -> bool {
        true
    }

    /// The bytes of memory that the process may use.
    fn memory(&self) -> usize {
        ASSUMED_MEMORY
    }

    /// One more than the highest descriptor that the process may have.
    fn descriptor_limit(&self) -> RawFd {
        RawFd::MAX
    }

    /// Raises the soft limit on descriptors, if it is too low for `connection_count` more connections.
    fn reserve_descriptors(&self, _connection_count: usize) {}

    /// Starts a worker of a pool.
    fn start_worker(&self, name: String, worker: MakeWorker) -> io::Result<()>;
}

/// Builds a worker on the thread that will run it.
pub(crate) type MakeWorker = Box<dyn FnOnce() -> Box<dyn Worker> + Send>;

pub(crate) trait Worker {
    /// Works until its pool ends.
    fn run(&mut self);
    /// Runs one job, or delivers its outcome, and never waits.
    #[cfg(feature = "sim")]
    fn step(&mut self) -> Step;
}

#[cfg(feature = "sim")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Worked,
    Idle,
    Finished,
}

/// Edge-triggered: a socket raises an event when its state changes, not while it lasts.
pub(crate) trait Poller: Send {
    /// Appends events with their tokens. A wake-up is an event with an unused token.
    fn poll(&mut self, wait: Option<Duration>, events: &mut Vec<(u64, Ready)>) -> io::Result<()>;
    /// Raises an event at once if the socket is ready. Dropping a socket ends its registration.
    fn register(&mut self, socket: RawFd, token: u64) -> io::Result<()>;
    fn deregister(&mut self, socket: RawFd) -> io::Result<()>;
    /// Whether a registered socket raises events for room to write, as it does at first.
    fn watch_room(&mut self, socket: RawFd, token: u64, watch: bool) -> io::Result<()>;
    /// Starts afresh, with the same waker and no sockets.
    fn rebuild(&mut self) -> io::Result<()>;
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ready {
    pub readable: bool,
    pub writable: bool,
    /// An end of stream or urgent data waits, so a short read proves nothing.
    pub saw_hangup_or_urgent: bool,
    /// The peer has ended its stream, though what came before may be unread.
    pub hung_up: bool,
    pub failed: bool,
}

pub(crate) trait Socket: Send {
    fn descriptor(&self) -> RawFd;
    fn local_address(&self) -> io::Result<Address>;

    /// The kernel's socket, which only the real driver has.
    fn kernel(&self) -> io::Result<BorrowedFd<'_>> {
        Err(simulated())
    }
}

pub(crate) trait Stream: Socket + Read + Write {
    /// Whether connecting has succeeded yet.
    fn is_connected(&mut self) -> io::Result<bool>;
    /// It stays known after the connection has failed.
    fn peer_address(&self) -> io::Result<Address>;
    fn take_error(&mut self) -> Option<io::Error>;
    /// Whether received bytes wait to be read.
    fn has_unread_input(&mut self) -> bool;
    fn close_write(&mut self) -> io::Result<()>;
    /// About how many written bytes the kernel has yet to send. Zero is exact.
    fn unsent(&mut self) -> usize;
    /// From now on it signals room only when the kernel has sent everything, if it can.
    fn signal_when_sent(&mut self);
    /// Makes the drop that follows reset the peer.
    fn reset(&mut self);
    /// Whether a read that does not fill its buffer has emptied the socket, unless it has
    /// signalled a hang-up or urgent data.
    fn short_read_drains(&self) -> bool;
}

pub(crate) trait ListenSocket: Socket {
    fn accept(&mut self) -> io::Result<OwnedStream>;

    fn duplicator(&self) -> Duplicator {
        Arc::new(|| Err(simulated()))
    }
}

/// Room for any datagram, and for any burst that the kernel delivers in one piece.
pub(crate) const DATAGRAM_SLOT: usize = 64 * 1024;

/// The two ends of a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub peer: SocketAddr,
    /// Only a socket on a wildcard address has a choice of these.
    pub local: Option<IpAddr>,
}

/// Datagrams in order, and where each lies in the buffer.
pub(crate) type Received = Vec<(Range<usize>, Route)>;

pub(crate) trait Datagrams: Socket {
    /// Reads into one or more slots of `buffer`. Returns false if that has emptied the socket.
    fn receive(&mut self, buffer: &mut [u8], received: &mut Received) -> io::Result<bool>;
    fn send(&mut self, datagram: &[u8], route: Route) -> io::Result<()>;

    /// Sends the first few of the datagrams that lie end to end in `bytes`, given by their lengths.
    /// Returns how many. If none, `send` is left to send the first or to tell why it cannot.
    fn send_batch(&mut self, _bytes: &[u8], _: &mut dyn Iterator<Item = (usize, Route)>) -> usize {
        0
    }
}

impl dyn Driver {
    /// The addresses to try for `address`, in order. Blocks if it is a name.
    pub fn candidates(&self, address: &Address) -> io::Result<Vec<Address>> {
        match address {
            Address::Name(name) => Ok(self.resolve(name)?.into_iter().map(Address::Ip).collect()),
            other => Ok(vec![other.clone()]),
        }
    }

    /// Adopts the socket, or binds the first of the address's candidates that works.
    ///
    /// Returns `socket_count` sockets on one port where they can share its clients, and otherwise one.
    pub fn open<S: Socket + ?Sized>(
        &self,
        (place, setup): (Place, Setup),
        socket_count: usize,
        bind: impl Fn(&Address, &Setup) -> io::Result<Box<S>>,
        adopt: impl FnOnce(OwnedFd, &Setup) -> io::Result<Box<S>>,
    ) -> Result<Vec<Box<S>>, Error> {
        let address = match place {
            Place::Address(address) => address,
            Place::Adopted(socket) => {
                let failed = |source| Error::Bind { address: "the adopted socket".into(), source };
                return Ok(vec![adopt(socket, &setup).map_err(failed)?]);
            }
        };
        let bind_all = |address: &Address| {
            if socket_count == 1 || address.socket_addr().is_none() || !self.balances_ports() {
                return Ok(vec![bind(address, &setup)?]);
            }
            let first = bind(address, &Setup { port: PortUse::First, ..setup.clone() })?;
            let (at, setup) =
                (first.local_address()?, Setup { port: PortUse::Joining, ..setup.clone() });
            [Ok(first)].into_iter().chain((1..socket_count).map(|_| bind(&at, &setup))).collect()
        };
        let bound = self.candidates(&address).and_then(|candidates| {
            let none = Err(io::ErrorKind::AddrNotAvailable.into());
            candidates.iter().fold(none, |bound, address| bound.or_else(|_| bind_all(address)))
        });
        bound.map_err(|source| Error::Bind { address: address.to_string(), source })
    }
}

pub(crate) fn simulated() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "the simulator has no real sockets")
}

/// `None` if the socket is not ready.
pub(crate) fn attempt<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<Option<T>> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            result => return result.map(Some),
        }
    }
}
