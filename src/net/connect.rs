//! Outbound connections.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::{fmt, io};

use super::link::{ConnectionIo, Dial, Link, Side, Target};
use super::stage::MakeStage;
use super::transport::Transport;
use super::{Connection, Stage};
use crate::actor::{Loops, Restart};
use crate::driver::{Address, Setup, SocketOptions};
use crate::error::Outcome;
use crate::mail::Addr;
use crate::pressure::{Kind, Origin};
use crate::sync::Lock;

/// Where and how to connect. An [`Address`], or text for one, converts to this.
///
/// ```
/// use pinloop::{Connect, SocketOptions};
///
/// let options = SocketOptions::default().send_buffer(1 << 20);
/// let upstream = Connect::new("localhost:5432").options(options);
/// ```
#[derive(Clone)]
#[must_use]
#[doc(alias = "Bootstrap")]
pub struct Connect {
    target: Target,
    setup: Setup,
    stages: Vec<MakeStage>,
}

impl Connect {
    /// A connection to `address`, with default options.
    pub fn new(address: impl Into<Address>) -> Self {
        Self::to(Target::Address(address.into()))
    }

    /// Takes over a TCP or Unix stream that is already connected, such as one end of
    /// [`UnixStream::pair`](std::os::unix::net::UnixStream::pair). It can be used only once, so a
    /// restart fails.
    pub fn adopt(stream: impl Into<OwnedFd>) -> Self {
        Self::to(Target::Adopted(Arc::new(Lock::new(Some(stream.into())))))
    }

    /// Sets the socket's options.
    pub fn options(mut self, options: SocketOptions) -> Self {
        self.setup.options = options;
        self
    }

    /// Calls `hook` with each socket, on the loop, after the options are set and before it
    /// connects. An error fails that attempt. The simulator does not call it.
    ///
    /// ```
    /// let source = std::net::SocketAddr::from(([127, 0, 0, 2], 0));
    /// let upstream =
    ///     pinloop::Connect::new("127.0.0.1:5432").prepare(move |it| it.bind(&source.into()));
    /// ```
    pub fn prepare(
        mut self,
        hook: impl Fn(&socket2::Socket) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.setup.hook = Some(Arc::new(hook));
        self
    }

    /// Adds a stage above those so far. The first is next to the socket.
    pub fn stage<S: Stage>(mut self, make: impl Fn() -> S + Send + Sync + 'static) -> Self {
        self.stages.push(Arc::new(move || Box::new(make())));
        self
    }

    fn to(target: Target) -> Self {
        Self { target, setup: Setup::default(), stages: Vec::new() }
    }

    fn link(&self) -> Link {
        let dial = Dial::new(self.target.clone(), self.setup.clone());
        Link::new(Transport::new(None, &self.stages), Side::Dialing(dial))
    }
}

impl Loops {
    /// Starts a connection to a server. The address takes mail at once, which waits until then.
    ///
    /// A name is looked up off the loop, and its addresses are tried in order. After 250 ms
    /// without an answer the next is tried as well, and the first to connect is used. If none does
    /// within [`Limits::handshake`](crate::Limits::handshake), the actor ends with
    /// [`Exit::Io`](crate::Exit::Io).
    pub fn connect<C: Connection>(
        &self,
        to: impl Into<Connect>,
        make: impl FnOnce() -> C + Send + 'static,
    ) -> Outcome<Addr<C::Message>> {
        let to = to.into();
        self.launch(Some(Origin::new(Kind::Outbound)), move || {
            ConnectionIo::attach(make(), to.link())
        })
    }

    /// Like [`connect`](Self::connect), but connects again with a new actor whenever `policy`
    /// says so. Mail waits in the meantime, as for [`spawn_supervised`](Self::spawn_supervised).
    pub fn connect_supervised<C: Connection>(
        &self,
        to: impl Into<Connect>,
        policy: impl Restart,
        mut make: impl FnMut() -> C + Send + 'static,
    ) -> Outcome<Addr<C::Message>> {
        let to = to.into();
        let build = move || ConnectionIo::attach(make(), to.link());
        self.launch_supervised(Some(Origin::new(Kind::Outbound)), policy, build)
    }
}

impl<T: Into<Address>> From<T> for Connect {
    fn from(address: T) -> Self {
        Self::new(address)
    }
}

impl fmt::Debug for Connect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connect")
            .field("to", &format_args!("{}", self.target))
            .finish_non_exhaustive()
    }
}
