//! Actors with a UDP socket.

mod endpoint;
mod outbox;
mod recent;

use std::any::Any;
use std::fmt;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use self::endpoint::UdpEndpoint;
use crate::actor::{Actor, Context, Io, Loops};
use crate::driver::{Address, Datagrams, Place, Setup, SocketOptions};
use crate::error::Error;
use crate::mail::Addr;
use crate::pressure::{Kind, Origin};

/// An actor that also gets the datagrams of a UDP socket, from [`Loops::bind_udp`].
///
/// While it is paused the socket is not read, and the kernel drops what does not fit its buffer.
///
/// ```
/// use std::net::SocketAddr;
/// use pinloop::{Actor, Context, Runtime, SocketOptions, UdpActor};
///
/// struct Mirror;
///
/// impl Actor for Mirror {
///     type Message = !;
///     fn message(&mut self, _: !, _: &mut Context<Self>) {}
/// }
///
/// impl UdpActor for Mirror {
///     fn datagram(&mut self, bytes: &[u8], from: SocketAddr, cx: &mut Context<Self>) {
///         let _ = cx.send_to(bytes, from);
///     }
/// }
///
/// let runtime = Runtime::new()?;
/// let (_addr, bound) = runtime.bind_udp("127.0.0.1:0", SocketOptions::default(), || Mirror)?;
/// # Ok::<(), pinloop::Error>(())
/// ```
pub trait UdpActor: Actor {
    /// Called for each datagram.
    fn datagram(&mut self, bytes: &[u8], from: SocketAddr, cx: &mut Context<Self>);
}

/// Where and how to bind a UDP socket. An [`Address`], or text for one, converts to this.
///
/// ```
/// use std::net::Ipv4Addr;
///
/// let group = Ipv4Addr::new(239, 1, 2, 3);
/// let bind = pinloop::Bind::new("0.0.0.0:7000")
///     .prepare(move |socket| socket.join_multicast_v4(&group, &Ipv4Addr::UNSPECIFIED));
/// ```
#[must_use]
pub struct Bind {
    place: Place,
    setup: Setup,
}

impl Bind {
    /// Binds `address`. Port 0 picks a free port.
    ///
    /// On a wildcard address, a datagram leaves from the address that its receiver last wrote to.
    /// That is remembered for at least the 7,000 most recent peers.
    pub fn new(address: impl Into<Address>) -> Self {
        Self { place: Place::Address(address.into()), setup: Setup::default() }
    }

    /// Takes over a socket that is already bound, such as a [`std::net::UdpSocket`].
    pub fn adopt(socket: impl Into<OwnedFd>) -> Self {
        Self { place: Place::Adopted(socket.into()), setup: Setup::default() }
    }

    /// Calls `hook` with the socket, after the options are set and before it is bound.
    /// The simulator does not call it.
    pub fn prepare(
        mut self,
        hook: impl Fn(&socket2::Socket) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.setup.hook = Some(Arc::new(hook));
        self
    }
}

impl Loops {
    /// Binds a UDP socket and starts its actor. Returns the actor's address and the socket's.
    pub fn bind_udp<A: UdpActor>(
        &self,
        on: impl Into<Bind>,
        options: SocketOptions,
        make: impl FnOnce() -> A + Send + 'static,
    ) -> Result<(Addr<A::Message>, Address), Error> {
        let (mut sockets, bound) = self.open_udp(on.into(), options, 1)?;
        Ok((self.launch_udp(sockets.remove(0), make)?, bound))
    }

    /// Binds a UDP socket for each of these loops, all on one port, and starts an actor for each.
    /// Returns the actors' addresses and the port's.
    ///
    /// The kernel picks a socket by the sender's address (`SO_REUSEPORT`), so a peer stays with one
    /// actor until any of them stops. Each gets its own copy of a broadcast or multicast datagram.
    /// An adopted socket, or a system other than Linux, gets one actor, on the first loop.
    #[expect(clippy::type_complexity, reason = "an alias would hide it from the docs")]
    pub fn bind_udp_per_loop<A: UdpActor>(
        &self,
        on: impl Into<Bind>,
        options: SocketOptions,
        make: impl FnOnce() -> A + Clone + Send + 'static,
    ) -> Result<(Vec<Addr<A::Message>>, Address), Error> {
        let (sockets, bound) = self.open_udp(on.into(), options, self.each().len())?;
        let launch = |(one, socket): (Loops, _)| one.launch_udp(socket, make.clone());
        Ok((self.each().zip(sockets).map(launch).collect::<Result<_, _>>()?, bound))
    }

    fn open_udp(
        &self,
        Bind { place, setup }: Bind,
        options: SocketOptions,
        socket_count: usize,
    ) -> Result<(Vec<Box<dyn Datagrams>>, Address), Error> {
        let driver = &self.system.driver;
        let not_ip = || io::Error::other("UDP needs an IP address");
        let sockets = driver.open(
            (place, Setup { options, ..setup }),
            socket_count,
            |address, setup| driver.bind(address.socket_addr().ok_or_else(not_ip)?, setup),
            |socket, setup| driver.adopt_datagrams(socket, setup),
        )?;
        let bound = sockets[0].local_address()?;
        Ok((sockets, bound))
    }

    fn launch_udp<A: UdpActor>(
        &self,
        socket: Box<dyn Datagrams>,
        make: impl FnOnce() -> A + Send + 'static,
    ) -> Result<Addr<A::Message>, Error> {
        const { assert!(!A::NEEDS_SOCKET, "a `Connection` is started by `listen` or `connect`") };
        let build = || (make(), UdpEndpoint::new(socket));
        Ok(self.launch(Some(Origin::new(Kind::Datagrams)), build)?)
    }
}

impl<A: UdpActor> Context<'_, A> {
    /// Sends a datagram. If the kernel has no room it is queued, under
    /// [`Limits::output`](crate::Limits::output).
    ///
    /// An error is about this datagram alone: it is too long, there is no route, or the queue
    /// is at its hard limit.
    ///
    /// After a send to a peer has succeeded, later ones up to that length may be held until the
    /// actor has handled the input at hand, to share a system call. If one of those fails, as when
    /// a route has just gone, that is logged, and the next send to that peer returns its own result.
    pub fn send_to(&mut self, bytes: &[u8], to: SocketAddr) -> io::Result<()> {
        endpoint(self.io)?.send(bytes, to, self.state.identity(), self.local)
    }

    /// The socket, to get or set its options through [`socket2::SockRef`]. It fails in the
    /// simulator.
    pub fn udp_socket(&mut self) -> io::Result<BorrowedFd<'_>> {
        let udp = endpoint(self.io)?;
        // A new option must not apply to what was sent before it.
        udp.flush(self.state.identity(), self.local);
        udp.socket.kernel()
    }
}

fn endpoint(io: &mut dyn Io) -> io::Result<&mut UdpEndpoint> {
    Ok((io as &mut dyn Any).downcast_mut().ok_or(ErrorKind::NotConnected)?)
}

impl<T: Into<Address>> From<T> for Bind {
    fn from(address: T) -> Self {
        Self::new(address)
    }
}

impl fmt::Debug for Bind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bind").field("on", &self.place).finish_non_exhaustive()
    }
}
