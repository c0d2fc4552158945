//! The simulated kernel: the clock, the seeded random numbers, the sockets and the pollers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use fastrand::Rng;
use slab::Slab;

use super::datagrams::DatagramQueue;
use super::streams::End;
use super::{Faults, PollerFault};
use crate::driver::{Address, MakeWorker, PortUse, Ready, Setup, SocketOptions, Time};
use crate::sync::{Lock, MutexGuard};

/// The size of a socket's buffers, unless its options say otherwise.
pub(super) const BUFFER: usize = 64 * 1024;
const FIRST_FREE_PORT: u16 = 32768;
/// How many registrations a poller remembers, to raise spurious events for.
const REMEMBERED_TOKENS: usize = 16;

/// No code of users runs under this lock.
#[derive(Clone)]
pub(super) struct Shared(Arc<Lock<World>>);

/// An index into the table. Like the kernel's, it is reused at once.
pub(super) type Descriptor = usize;

pub(super) struct World {
    pub now: Time,
    pub rng: Rng,
    pub faults: Faults,
    pub sockets: Slab<Entry>,
    pub pollers: Vec<Poller>,
    pub names: AHashMap<String, Vec<SocketAddr>>,
    pub black_holes: Vec<Address>,
    /// Workers that the scheduler has not met yet.
    pub hired: Vec<(String, MakeWorker)>,
    /// When a stream will connect, or fail its keepalive.
    pub alarms: BTreeSet<(Time, Descriptor)>,
    bound: AHashMap<(Protocol, Address), Vec<Descriptor>>,
    next_port: u16,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Protocol {
    Stream,
    Datagram,
}

pub(super) struct Entry {
    pub address: Address,
    pub options: SocketOptions,
    pub kind: Kind,
    /// Its token with each poller that it is registered with.
    tokens: BTreeMap<usize, u64>,
}

pub(super) enum Kind {
    /// With its backlog.
    Listener(VecDeque<Descriptor>),
    Stream(End),
    Datagrams(DatagramQueue),
}

#[derive(Default)]
pub(super) struct Poller {
    pub woken: bool,
    pub fault: Option<PollerFault>,
    /// Sockets that have changed since the last poll.
    edges: BTreeSet<Descriptor>,
    tokens: VecDeque<u64>,
}

impl Shared {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Lock::new(World {
            now: Time(0),
            rng: Rng::with_seed(seed),
            faults: Faults::default(),
            sockets: Slab::new(),
            pollers: Vec::new(),
            names: AHashMap::new(),
            black_holes: Vec::new(),
            hired: Vec::new(),
            alarms: BTreeSet::new(),
            bound: AHashMap::new(),
            next_port: FIRST_FREE_PORT,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock()
    }
}

impl World {
    pub fn chance(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.rng.f64() < chance
    }

    pub fn up_to(&mut self, longest: Duration) -> Duration {
        Duration::from_nanos(self.rng.u64(..=(Time(0) + longest).0))
    }

    pub fn read_clock(&mut self) -> Time {
        let creep = self.up_to(self.faults.creep);
        self.now = self.now + creep;
        self.now
    }

    /// A spurious failure of a call. After `WouldBlock` the socket soon raises an event.
    pub fn hiccup(&mut self, socket: Descriptor) -> io::Result<()> {
        // Interrupted calls are retried at once, so they must not all be.
        if !self.chance(self.faults.spurious.min(0.9)) {
            return Ok(());
        }
        if self.rng.bool() {
            return Err(ErrorKind::Interrupted.into());
        }
        self.raise(socket);
        Err(ErrorKind::WouldBlock.into())
    }

    pub fn open(&mut self, address: Address, options: SocketOptions, kind: Kind) -> Descriptor {
        self.sockets.insert(Entry { address, options, kind, tokens: BTreeMap::new() })
    }

    pub fn bind(&mut self, address: &Address, setup: &Setup, kind: Kind) -> io::Result<Descriptor> {
        let protocol = kind.protocol();
        let address = match address {
            Address::Ip(address) if address.port() == 0 => self.free_address(protocol, *address)?,
            address if setup.port == PortUse::Joining => address.clone(),
            address if self.find(protocol, address).is_some() => Err(ErrorKind::AddrInUse)?,
            address => address.clone(),
        };
        let socket = self.open(address.clone(), setup.options, kind);
        self.bound.entry((protocol, address)).or_default().push(socket);
        Ok(socket)
    }

    /// The same host, with a port that nothing is bound to.
    pub fn free_address(&mut self, protocol: Protocol, host: SocketAddr) -> io::Result<Address> {
        for _ in FIRST_FREE_PORT..=u16::MAX {
            let address = Address::Ip(SocketAddr::new(host.ip(), self.next_port));
            self.next_port = self.next_port.checked_add(1).unwrap_or(FIRST_FREE_PORT);
            if self.find(protocol, &address).is_none() {
                return Ok(address);
            }
        }
        Err(ErrorKind::AddrNotAvailable.into())
    }

    /// The socket that gets what `from` sends to `to`. Those that share a port share its peers.
    pub fn route(&self, protocol: Protocol, from: &Address, to: &Address) -> Option<Descriptor> {
        let sockets = self.find(protocol, to)?;
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(from);
        Some(sockets[hash as usize % sockets.len()])
    }

    /// The sockets that are bound to `address`, or to its port on every host.
    fn find(&self, protocol: Protocol, address: &Address) -> Option<&Vec<Descriptor>> {
        let any = address.socket_addr().map(|address| match address {
            SocketAddr::V4(_) => Address::Ip((Ipv4Addr::UNSPECIFIED, address.port()).into()),
            SocketAddr::V6(_) => Address::Ip((Ipv6Addr::UNSPECIFIED, address.port()).into()),
        });
        let mut candidates = [address.clone()].into_iter().chain(any);
        candidates.find_map(|address| self.bound.get(&(protocol, address)))
    }

    pub fn close(&mut self, socket: Descriptor) {
        match &self.sockets[socket].kind {
            Kind::Stream(end) if end.vanished => return,
            Kind::Stream(_) => self.hang_up(socket),
            _ => {}
        }
        let Entry { address, kind, tokens, .. } = self.sockets.remove(socket);
        for poller in tokens.into_keys() {
            self.pollers[poller].edges.remove(&socket);
        }
        if !matches!(kind, Kind::Stream(_)) {
            let key = (kind.protocol(), address);
            let mut others = self.bound.remove(&key).unwrap_or_default();
            others.retain(|&other| other != socket);
            self.bound.extend((!others.is_empty()).then_some((key, others)));
        }
        if let Kind::Listener(backlog) = kind {
            for unaccepted in backlog {
                self.end(unaccepted).resets_on_close = true;
                self.close(unaccepted);
            }
        }
    }

    /// Notes an edge: something about `socket` has changed.
    pub fn raise(&mut self, socket: Descriptor) {
        for &poller in self.sockets[socket].tokens.keys() {
            self.pollers[poller].edges.insert(socket);
        }
    }

    pub fn register(&mut self, poller: usize, socket: Descriptor, token: u64) -> io::Result<()> {
        if self.sockets[socket].tokens.insert(poller, token).is_some() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        let tokens = &mut self.pollers[poller].tokens;
        tokens.truncate(REMEMBERED_TOKENS);
        tokens.push_front(token);
        self.raise(socket);
        Ok(())
    }

    pub fn deregister(&mut self, poller: usize, socket: Descriptor) {
        self.sockets[socket].tokens.remove(&poller);
        self.pollers[poller].edges.remove(&socket);
    }

    /// Forgets its sockets, and any wake-up that was under way.
    pub fn rebuild(&mut self, poller: usize) {
        self.pollers[poller] = Poller::default();
        for (_, entry) in &mut self.sockets {
            entry.tokens.remove(&poller);
        }
    }

    /// Whether a poll would return without waiting.
    pub fn has_pending_input(&self, poller: usize) -> bool {
        let Poller { woken, fault, edges, .. } = &self.pollers[poller];
        *woken
            || fault.is_some()
            || edges.iter().any(|&socket| self.event(poller, socket).is_some())
    }

    pub fn poll(&mut self, poller: usize, events: &mut Vec<(u64, Ready)>) -> io::Result<()> {
        match self.pollers[poller].fault {
            Some(PollerFault::Fails) => return Err(io::Error::other("the poller was broken")),
            Some(PollerFault::Spins) => return Ok(()),
            None => {}
        }
        if self.chance(self.faults.spurious.min(0.9)) {
            let Some(&token) = self.rng.choice(&self.pollers[poller].tokens) else {
                return Err(ErrorKind::Interrupted.into());
            };
            if self.rng.bool() {
                return Err(ErrorKind::Interrupted.into());
            }
            events.push((token, Ready { readable: true, writable: true, ..Ready::default() }));
        }
        if std::mem::take(&mut self.pollers[poller].woken) {
            events.push((u64::MAX, Ready::default()));
        }
        let edges = std::mem::take(&mut self.pollers[poller].edges);
        events.extend(edges.into_iter().filter_map(|socket| self.event(poller, socket)));
        self.rng.shuffle(events);
        Ok(())
    }

    /// As with epoll, an event tells the state at the time of the poll.
    fn event(&self, poller: usize, socket: Descriptor) -> Option<(u64, Ready)> {
        let entry = &self.sockets[socket];
        let ready = match &entry.kind {
            Kind::Listener(backlog) => Ready { readable: !backlog.is_empty(), ..Ready::default() },
            Kind::Stream(end) => self.readiness(end),
            Kind::Datagrams(port) => {
                Ready { readable: port.has_any(), writable: !port.hides_room, ..Ready::default() }
            }
        };
        (ready.readable || ready.writable).then_some((*entry.tokens.get(&poller)?, ready))
    }
}

impl Kind {
    fn protocol(&self) -> Protocol {
        if let Self::Datagrams(_) = self { Protocol::Datagram } else { Protocol::Stream }
    }
}
