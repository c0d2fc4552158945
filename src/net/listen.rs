//! Listening: the settings, the handle, and the choice of a loop for each client.

use std::fmt;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::acceptor::{Accepting, Acceptor, Serve, SharedSocket};
use super::admission::{Admission, Admit, Rules};
use super::link::{ConnectionIo, Link, Side};
use super::permit::{Grant, Permit};
use super::stage::MakeStage;
use super::transport::Transport;
use super::{Connection, Stage};
use crate::actor::Loops;
use crate::driver::{Address, Duplicator, Place, Setup, SocketOptions};
use crate::error::{Error, Outcome, require};
use crate::mail::Addr;
use crate::metrics::{ListenerSnapshot, ListenerStats};
use crate::pressure::{Kind, Origin, thread_context};
use crate::sync::Lock;

/// Where and how to listen. An [`Address`], or text for one, converts to this.
///
/// ```
/// use pinloop::Listen;
///
/// let listen = Listen::new("[::1]:7000").max_connections(1000);
/// ```
#[must_use]
#[doc(alias = "ServerBootstrap")]
pub struct Listen {
    place: Place,
    setup: Setup,
    max_connections: usize,
    stages: Vec<MakeStage>,
    accept_on: Option<Loops>,
    socket_per_loop: bool,
    admit: Option<Admit>,
    raises_descriptor_limit: bool,
}

/// A listener that is open until it is closed or the runtime shuts down, even if this is dropped.
#[derive(Clone)]
pub struct Listener {
    address: Address,
    acceptors: Arc<[Addr<Duration>]>,
    /// `None` if it has several sockets.
    duplicator: Option<Duplicator>,
    stats: Arc<ListenerStats>,
}

impl Listen {
    /// Binds `address`. Port 0 picks a free port. A name binds its first address that works.
    ///
    /// `[::]` takes IPv4 clients too, on every system. A Unix socket's file is replaced if nothing
    /// listens there, and removed on close unless another has taken its place.
    pub fn new(address: impl Into<Address>) -> Self {
        Self::at(Place::Address(address.into()))
    }

    /// Takes over a TCP or Unix socket that is already listening, such as a
    /// [`std::net::TcpListener`] or one passed in by a service manager.
    pub fn adopt(listener: impl Into<OwnedFd>) -> Self {
        Self::at(Place::Adopted(listener.into()))
    }

    /// Sets the options of accepted sockets.
    pub fn options(mut self, options: SocketOptions) -> Self {
        self.setup.options = options;
        self
    }

    /// Calls `hook` with the listening socket, after the options are set and before it is bound.
    /// Accepted TCP sockets inherit most of what it sets. The simulator does not call it.
    ///
    /// ```
    /// let listen = pinloop::Listen::new("[::]:7000").prepare(|socket| socket.set_only_v6(true));
    /// ```
    pub fn prepare(
        mut self,
        hook: impl Fn(&socket2::Socket) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.setup.hook = Some(Arc::new(hook));
        self
    }

    /// With this many connections open, a new one is closed at once. Default: 65,536.
    ///
    /// So it is when the process is down to its last quarter of descriptors, or its last 1,024. In
    /// both cases a client makes way if it has exchanged no byte since it connected, more than
    /// [`Limits::handshake`](crate::Limits::handshake) ago.
    pub fn max_connections(self, max_connections: usize) -> Self {
        Self { max_connections, ..self }
    }

    /// Whether to raise the process's soft limit on descriptors (`RLIMIT_NOFILE`) as far as
    /// [`max_connections`](Self::max_connections) needs, up to the hard limit. On by default.
    ///
    /// Turn it off if the process, or a child that inherits the limit, calls `select`, which cannot
    /// take a descriptor above 1,023.
    pub fn raise_descriptor_limit(self, raises_descriptor_limit: bool) -> Self {
        Self { raises_descriptor_limit, ..self }
    }

    /// Asks `admit` about each client's address, before any handshake or actor. `None` closes the
    /// connection at once. Otherwise the value is a guard, which is dropped when the connection has
    /// ended. It runs on a loop that accepts, so it must not block.
    ///
    /// An IPv4 client of an IPv6 socket is given here by its IPv4 address.
    ///
    /// ```
    /// let local_only = pinloop::Listen::new("0.0.0.0:7000")
    ///     .admit(|peer| peer.socket_addr()?.ip().is_loopback().then_some(()));
    /// ```
    pub fn admit<G: Send + 'static>(
        self,
        admit: impl Fn(&Address) -> Option<G> + Send + Sync + 'static,
    ) -> Self {
        Self { admit: Some(Box::new(move |peer| Some(Box::new(admit(peer)?)))), ..self }
    }

    /// Adds a stage to each connection, above those so far. The first is next to the socket.
    pub fn stage<S: Stage>(mut self, make: impl Fn() -> S + Send + Sync + 'static) -> Self {
        self.stages.push(Arc::new(move || Box::new(make())));
        self
    }

    /// Accepts on one of `loops`. By default, on the first of those that serve the connections.
    /// While that loop is blocked, the others accept.
    pub fn accept_on(self, loops: Loops) -> Self {
        Self { accept_on: Some(loops), ..self }
    }

    /// Gives each loop a socket of its own on the port (`SO_REUSEPORT`), from which it accepts the
    /// clients that it will serve. With [`accept_on`](Self::accept_on), each of those loops gets one.
    ///
    /// Use it when one loop cannot accept fast enough. The kernel then picks a client's loop by its
    /// address, even a loop that is blocked. The cap and the figures still cover the whole listener.
    ///
    /// A Unix or adopted socket stays one socket, and so does any on a system other than Linux.
    pub fn socket_per_loop(self) -> Self {
        Self { socket_per_loop: true, ..self }
    }

    fn at(place: Place) -> Self {
        Self {
            place,
            setup: Setup::default(),
            max_connections: 65_536,
            stages: Vec::new(),
            accept_on: None,
            socket_per_loop: false,
            admit: None,
            raises_descriptor_limit: true,
        }
    }
}

impl Listener {
    /// Where it listens, with the real port.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Its figures, which go on counting after it has closed.
    pub fn snapshot(&self) -> ListenerSnapshot {
        self.stats.snapshot()
    }

    /// A duplicate of its socket, for a successor to [adopt](Listen::adopt). While that is open,
    /// clients wait in the backlog even if this listener closes, and a Unix socket keeps its file.
    ///
    /// It fails if there is a [socket for each loop](Listen::socket_per_loop).
    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        let several = || io::Error::new(io::ErrorKind::Unsupported, "it has several sockets");
        self.duplicator.as_ref().ok_or_else(several)?()
    }

    /// Stops accepting, and leaves its connections alone.
    pub fn close(&self) {
        self.acceptors.iter().for_each(Addr::stop);
    }

    /// Stops accepting, and closes its clients as a shutdown would, while the rest of the runtime
    /// goes on. Those that are still open after `deadline` are reset. It returns at once.
    ///
    /// A client that has only just connected may still send its first request.
    pub fn drain(&self, deadline: Duration) -> Outcome<()> {
        let _scope = thread_context::begin_control_scope();
        let ask = |one: &Addr<_>| one.send(deadline).map_err(|refused| refused.reason);
        // Every one is asked, even after a refusal.
        self.acceptors.iter().map(ask).fold(Ok(()), Result::and)
    }

    /// Blocks until it has closed and its address is free. After a [drain](Self::drain), until its
    /// clients have ended too.
    pub fn join(&self, timeout: Duration) -> Outcome<()> {
        let start = Instant::now();
        let left = || timeout.saturating_sub(start.elapsed());
        self.acceptors.iter().try_for_each(|one| one.join(left()).map(drop))
    }
}

impl Loops {
    /// Listens, and serves each client with an actor that `make` builds on one of these loops.
    ///
    /// Clients go to the loops in turn, passing over one that has been blocked for 50 ms.
    /// It binds before it returns, and looks up a name on the calling thread.
    pub fn listen<C: Connection>(
        &self,
        on: impl Into<Listen>,
        make: impl Fn() -> C + Send + Sync + 'static,
    ) -> Result<Listener, Error> {
        let listen: Listen = on.into();
        let Listen { place, setup, max_connections, stages, accept_on, admit, .. } = listen;
        require(
            max_connections > 0,
            format_args!("a listener's connection cap must be above zero"),
        )?;
        let (driver, accepting) = (&self.system.driver, accept_on.as_ref().unwrap_or(self));
        let sockets = driver.open(
            (place, setup),
            if listen.socket_per_loop { accepting.each().len() } else { 1 },
            |address, setup| driver.listen(address, setup),
            |socket, setup| driver.adopt_listener(socket, setup),
        )?;
        if listen.raises_descriptor_limit {
            driver.reserve_descriptors(max_connections);
        }
        let (address, is_shared) = (sockets[0].local_address()?, sockets.len() > 1);
        let duplicator = (!is_shared).then(|| sockets[0].duplicator());

        let stats = ListenerStats::new(address.clone(), self.each().len());
        self.system.add_listener(&stats);
        let acceptor_count = accepting.each().len();
        let rules = Arc::new(Rules {
            max_connections: max_connections as u64,
            admit,
            stats: stats.clone(),
            origins: (0..acceptor_count).map(|_| Origin::new(Kind::Listener)).collect(),
            silent: Lock::default(),
            address: address.clone(),
            next_warning: Lock::default(),
        });
        let recipe = Arc::new((make, stages));
        let serve_on_all = self.dealer(&recipe, &stats, 0)?;
        let sockets: Vec<SharedSocket> =
            sockets.into_iter().map(Some).map(Lock::new).map(Arc::new).collect();
        let mut acceptors: Vec<Addr<Duration>> = Vec::new();
        let mut start_acceptor = |loops: &Loops, socket: &SharedSocket, serve, primary_loop| {
            let admission = Admission::new(rules.clone());
            let acceptor = Acceptor::new(socket.clone(), serve, admission, primary_loop);
            let input = rules.origins[acceptors.len()].clone();
            let addr = loops.launch(Some(input), || (Accepting::default(), acceptor))?;
            Outcome::Ok(acceptors.push_mut(addr).mailbox().identity().loop_handle.clone())
        };
        if is_shared {
            for (index, (socket, one)) in sockets.iter().zip(accepting.each()).enumerate() {
                let serve: Box<dyn Serve> = match accept_on {
                    None => Box::new(one.dealer(&recipe, &stats, index)?),
                    Some(_) => Box::new(serve_on_all.clone()),
                };
                start_acceptor(&one, socket, serve, None)?;
            }
        } else {
            let first = accept_on.clone().or_else(|| self.each().next()).expect("a set has a loop");
            let primary =
                start_acceptor(&first, &sockets[0], Box::new(serve_on_all.clone()), None)?;
            for (index, one) in accepting.each().enumerate() {
                if acceptor_count > 1 && index != primary.index {
                    let serve = Box::new(serve_on_all.clone());
                    start_acceptor(&one, &sockets[0], serve, Some(primary.clone()))?;
                }
            }
        }
        Ok(Listener { address, acceptors: acceptors.into(), duplicator, stats })
    }

    /// Deals one acceptor's clients to these loops, whose figures begin at `first` in `stats`.
    fn dealer<C: Connection, F: Fn() -> C + Send + Sync + 'static>(
        &self,
        recipe: &Arc<(F, Vec<MakeStage>)>,
        stats: &Arc<ListenerStats>,
        first: usize,
    ) -> Result<impl Serve + Clone + use<C, F>, Error> {
        // Each client clones these, so each loop has its own, with counts that no other loop writes.
        let own = |(one, position): (Loops, _)| {
            let grant = Grant::new(stats.clone(), position);
            Ok((one.with_limits(one.limits())?, grant, Arc::new(recipe.clone())))
        };
        let loop_handles: Arc<[_]> =
            self.each().zip(first..).map(own).collect::<Result<_, Error>>()?;
        let (loops, mut turn) = (self.clone(), 0);
        Ok(move |stream, guard, input, now| {
            let (loop_handle, grant, recipe) = &loop_handles[loops.next_position(&mut turn, now)];
            let (permit, recipe) = (Permit::new(grant, guard), recipe.clone());
            let build = move || {
                let (make, stages) = &**recipe;
                let actor = make();
                let transport = Transport::new(Some((stream, permit)), stages);
                ConnectionIo::attach(actor, Link::new(transport, Side::Client))
            };
            loop_handle.launch(Some(input), build).map(drop)
        })
    }
}

impl<T: Into<Address>> From<T> for Listen {
    fn from(address: T) -> Self {
        Self::new(address)
    }
}

impl fmt::Debug for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listen").field("on", &self.place).finish_non_exhaustive()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("address", &self.address).finish_non_exhaustive()
    }
}
