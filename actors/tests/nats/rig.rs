//! A broker, and a node that keeps its events.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pinloop::{Limits, Runtime};
use pinloop_actors::nats::{EventKind, Node, NodeBuilder};
use tempfile::TempDir;

use crate::common::{Example, TEST_TIMEOUT, wait_until};

/// For tests that wait for a timeout. The others use one that only a hang reaches.
pub const SHORT: Duration = Duration::from_secs(2);

/// A `nats-server`, which is killed when this is dropped.
pub struct Broker(pub Example, TempDir);

pub struct Peer {
    pub runtime: Runtime,
    pub node: Node,
    events: Arc<Mutex<Vec<EventKind>>>,
}

impl Broker {
    pub fn start() -> Self {
        Self::with(&["--port", "-1"])
    }

    pub fn with(arguments: &[&str]) -> Self {
        // Debian's is not on a user's path.
        let debian = "/usr/sbin/nats-server";
        let mut command =
            Command::new(if Path::new(debian).exists() { debian } else { "nats-server" });
        let directory = TempDir::new().unwrap();
        let log = directory.path().join("log");
        command.args(["--addr", "127.0.0.1", "--log"]).arg(&log).args(arguments);
        let mut server = Example { child: command.spawn().unwrap(), address: String::new() };
        let read = || std::fs::read_to_string(&log).unwrap_or_default();
        wait_until("the broker is ready", || read().contains("Server is ready"));
        let log = read();
        let address = log.lines().find_map(|line| line.split_once("client connections on "));
        server.address = address.unwrap().1.into();
        Self(server, directory)
    }

    /// Two brokers with a route between them.
    pub fn cluster() -> [Self; 2] {
        let member = ["--port", "-1", "--cluster_name", "test", "--cluster", "nats://127.0.0.1:-1"];
        let first = Self::with(&member);
        wait_until("it listens for routes", || first.log().contains("route connections on "));
        let log = first.log();
        let route = log.lines().find_map(|line| line.split_once("route connections on ")).unwrap();
        let second =
            Self::with(&[&member[..], &["--routes", &format!("nats://{}", route.1)]].concat());
        wait_until("the route is up", || first.log().contains("Route connection created"));
        [first, second]
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.1.path().join("log")).unwrap()
    }

    pub fn url(&self) -> String {
        format!("nats://{}", self.0.address)
    }

    /// Kills it, and starts another on its port after `meanwhile`.
    pub fn restart(self, meanwhile: impl FnOnce()) -> Self {
        let port = self.0.address.rsplit_once(':').unwrap().1.to_owned();
        drop(self);
        meanwhile();
        Self::with(&["--port", &port])
    }

    pub fn peer(&self) -> Peer {
        Peer::new(Node::builder(self.url()).timeout(TEST_TIMEOUT))
    }

    pub fn hasty_peer(&self) -> Peer {
        Peer::new(Node::builder(self.url()).timeout(SHORT))
    }
}

impl Peer {
    pub fn new(builder: NodeBuilder) -> Self {
        Self::with_limits(builder, Limits::default())
    }

    pub fn with_limits(builder: NodeBuilder, limits: Limits) -> Self {
        let runtime =
            Runtime::builder().loops(1).extra_loops("aside", 1).limits(limits).build().unwrap();
        let events = Arc::<Mutex<Vec<_>>>::default();
        let kept = events.clone();
        let builder = builder.on_event(move |event| kept.lock().unwrap().push(event.kind));
        Self { node: builder.connect(&runtime).unwrap(), runtime, events }
    }

    pub fn events(&self) -> Vec<EventKind> {
        self.events.lock().unwrap().clone()
    }

    /// Waits for an event whose debug form has `text`.
    #[track_caller]
    pub fn expect(&self, text: &str) {
        wait_until(text, || format!("{:?}", self.events()).contains(text));
    }

    /// The messages that it has reported lost.
    pub fn lost(&self) -> u64 {
        let count = |event| if let EventKind::Lost { count, .. } = event { count } else { 0 };
        self.events().into_iter().map(count).sum()
    }
}

/// Stops a process where it is, and waits until every thread has.
pub fn suspend(process: &Example) {
    process.signal("STOP");
    wait_until("it is suspended", || {
        let mut threads = std::fs::read_dir(format!("/proc/{}/task", process.child.id())).unwrap();
        let status =
            |path: PathBuf| std::fs::read_to_string(path.join("status")).unwrap_or_default();
        threads.all(|thread| status(thread.unwrap().path()).contains("(stopped)"))
    });
}
