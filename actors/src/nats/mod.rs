//! Actors and groups across processes, through a NATS broker.
//!
//! The promise is weaker than within a process: each sender's messages stay in order, each is
//! handled at most once, and every gap, restart or unreachable peer is an [`Event`].
//! Backpressure crosses the network.
//!
//! ```no_run
//! use std::time::Duration;
//! use pinloop::Runtime;
//! use pinloop_actors::nats::{Node, RemoteReply};
//!
//! let runtime = Runtime::new()?;
//! let node = Node::builder("nats://127.0.0.1:4222").connect(&runtime)?;
//! let doubler = node.import::<(u32, RemoteReply<u32>)>("doubler")?;
//! assert_eq!(doubler.ask(Duration::from_secs(5), |reply| (21, reply.into()))?, 42);
//! # Ok::<(), pinloop::Error>(())
//! ```

mod broker;
mod event;
mod export;
mod group;
mod link;
mod proxy;
mod reply;
mod stream;
mod wire;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use async_nats::ConnectOptions;
use pinloop::{Addr, Error, GroupConfig, Loops};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::broker::Broker;
pub use self::event::{Event, EventKind};
pub use self::group::ClusterGroup;
use self::link::Route;
pub use self::reply::RemoteReply;

/// One runtime's connection to the broker. It is cheap to clone.
///
/// The connection has a thread of its own, and lasts until the runtime shuts down.
#[derive(Clone)]
pub struct Node(Arc<Broker>);

/// The settings of a [`Node`].
#[must_use]
pub struct NodeBuilder {
    urls: String,
    options: ConnectOptions,
    window: u16,
    timeout: Duration,
    observer: Box<dyn Fn(Event) + Send + Sync>,
}

impl Node {
    /// The default settings for the broker at `urls`: one URL, or several with commas between.
    /// The first `user:password@` or `token@` among them is used for all.
    pub fn builder(urls: impl Into<String>) -> NodeBuilder {
        NodeBuilder {
            urls: urls.into(),
            options: ConnectOptions::new(),
            window: 8,
            timeout: Duration::from_secs(5),
            observer: Box::new(|event| tracing::warn!("{event}")),
        }
    }

    /// Lets other processes reach `actor` under `name`, until the actor ends.
    ///
    /// It blocks until the broker knows the name, so it fails on a loop. If several actors have
    /// one name, each importer keeps to the first that answers.
    pub fn export<M>(&self, name: &str, actor: Addr<M>) -> Result<(), Error>
    where
        M: DeserializeOwned + Send + 'static,
    {
        let subjects = [wire::subject("actor", name)?, self.0.inbox()];
        let own = subjects[1].clone();
        let frames = futures_util::stream::select_all(self.0.subscribe(subjects)?);
        self.0.spawn(export::serve(self.0.clone(), name.into(), own, frames, actor));
        Ok(())
    }

    /// An address for the actor that is exported under `name`, now or later.
    ///
    /// It is the address of a local stand-in, so [`Addr::stop`] and watches concern only that.
    /// The stand-in lives until it is stopped: import a name once, and clone the address.
    pub fn import<M: Serialize + Send + 'static>(&self, name: &str) -> Result<Addr<M>, Error> {
        let route = Route {
            name: name.into(),
            subject: wire::subject("actor", name)?,
            sender: fastrand::u64(..),
            rejoins: true,
        };
        Ok(proxy::spawn(&self.0, route, reply::encode)?.0)
    }

    /// This process's part of the group called `name`.
    ///
    /// It blocks for a round trip and 100 ms more, in which the other nodes answer, so it fails
    /// on a loop.
    pub fn group<M>(&self, name: &str, config: GroupConfig) -> Result<ClusterGroup<M>, Error>
    where
        M: Clone + Serialize + DeserializeOwned + Send + 'static,
    {
        ClusterGroup::start(&self.0, name, config)
    }

    /// Whether the connection to the broker is up.
    pub fn is_connected(&self) -> bool {
        self.0.is_connected()
    }
}

impl NodeBuilder {
    /// The client's own options, such as TLS and credentials. All pass through but three: the
    /// windows bound a subscription's capacity, and [`timeout`](Self::timeout) sets the connection
    /// timeout and the ping interval. With `no_echo`, connecting fails.
    pub fn options(self, options: ConnectOptions) -> Self {
        Self { options, ..self }
    }

    /// How many batches one sender may have on their way to an actor or group of this node.
    /// A batch is up to 4,096 messages and 64 KiB, or one larger message. Default: 8.
    pub fn window(self, window: u16) -> Self {
        Self { window, ..self }
    }

    /// How long a peer or the broker may be silent before it is unreachable. Another broker
    /// is then tried, and each has as long to answer. Heartbeats go ten
    /// times as often, so give every node the same. Default: 5 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Takes every [`Event`], which is otherwise logged as a warning. The observer may send to
    /// an actor. It must not block.
    pub fn on_event(self, observer: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self { observer: Box::new(observer), ..self }
    }

    /// Connects, and blocks until that is done, so it fails on a loop. If the connection breaks
    /// later, the client makes it again.
    pub fn connect(self, loops: &Loops) -> Result<Node, Error> {
        if self.window == 0 {
            return Err(Error::Config("the window must be at least one batch".into()));
        }
        if !(Duration::from_millis(10)..=Duration::from_secs(86_400)).contains(&self.timeout) {
            return Err(Error::Config("the timeout must be between 10 ms and a day".into()));
        }
        Broker::connect(self, loops).map(Node)
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").field("connected", &self.is_connected()).finish()
    }
}

/// Leaves out the URLs and options, which may hold credentials.
impl fmt::Debug for NodeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { window, timeout, .. } = self;
        let mut builder = f.debug_struct("NodeBuilder");
        builder.field("window", window).field("timeout", timeout).finish_non_exhaustive()
    }
}
