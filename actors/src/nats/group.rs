//! Groups that span processes.
//!
//! Each node keeps two ordinary groups: one of its own members, and one of stand-ins for the other
//! nodes. So a slow node is just a slow member of the second, and needs no code of its own.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ahash::AHashMap;
use async_nats::{Subject, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use pinloop::{Addr, Error, Failure, Group, GroupConfig, Refused};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::JoinHandle;

use super::broker::Broker;
use super::export::{self, Target};
use super::link::Route;
use super::wire::{self, Frame};
use super::{EventKind, proxy};

/// A node waits out its own slow members' grace, and must not be judged slow for that.
const NODE_GRACE_FACTOR: u32 = 3;
/// How long a new node listens for the others, so that its first publish reaches them.
const INTRODUCTIONS: Duration = Duration::from_millis(100);

/// A group with members in several processes, from [`Node::group`](super::Node::group).
///
/// Every member gets each publisher's messages in order. Publishes from different nodes may be
/// seen in different orders. A node that falls behind has three times the group's grace, and then
/// its members get the group's policy. This node takes part until the last clone is dropped.
///
/// ```no_run
/// # use pinloop::{Addr, GroupConfig};
/// # fn example(node: pinloop_actors::nats::Node, ticker: Addr<u64>) -> Result<(), pinloop::Error> {
/// let prices = node.group("prices", GroupConfig::default())?;
/// prices.local().join(ticker);
/// prices.publish(100)?;
/// # Ok(())
/// # }
/// ```
pub struct ClusterGroup<M>(Arc<Parts<M>>);

struct Parts<M> {
    broker: Arc<Broker>,
    members: Group<M>,
    nodes: Group<Bytes>,
}

/// The members here, for as long as a handle lives.
struct Members<M>(Weak<Parts<M>>);

impl<M: Clone + Serialize + DeserializeOwned + Send + 'static> ClusterGroup<M> {
    /// The members in this process, to join and leave. What is published to it stays here.
    pub fn local(&self) -> &Group<M> {
        &self.0.members
    }

    /// Sends `message` to the other nodes, and then to the members here.
    ///
    /// One that is too large or cannot be encoded goes to nobody, and is refused with
    /// [`Failure::Unavailable`] and the cause.
    pub fn publish(&self, message: M) -> Result<(), Refused<M>> {
        let Parts { broker, members, nodes } = &*self.0;
        let mut bytes = Vec::new();
        let sent = wire::encode(&message, &mut bytes)
            .and_then(|()| broker.check_size(bytes.len()))
            .map_err(|cause| Failure::Unavailable(cause.into()))
            .and_then(|()| nodes.publish(bytes.into()).map_err(|refused| refused.reason));
        match sent {
            Ok(_) => members.publish(message).map(drop),
            Err(reason) => Err(Refused { message, reason }),
        }
    }

    /// The number of other nodes that a publish goes to.
    pub fn peers(&self) -> usize {
        self.0.nodes.len()
    }

    pub(super) fn start(
        broker: &Arc<Broker>,
        name: &str,
        config: GroupConfig,
    ) -> Result<Self, Error> {
        let (common, own) = (wire::subject("group", name)?, broker.inbox());
        let [hellos, frames] = broker.subscribe([common.clone(), own.clone()])?;
        let mut for_nodes = config;
        for_nodes.grace = config.grace.saturating_mul(NODE_GRACE_FACTOR);
        let (members, nodes) = (Group::with_config(config), Group::with_config(for_nodes));
        let parts = Arc::new(Parts { broker: broker.clone(), members, nodes });

        let (name, weak) = (Arc::<str>::from(name), Arc::downgrade(&parts));
        let target = Members(weak.clone());
        broker.spawn(export::serve(broker.clone(), name.clone(), own.clone(), frames, target));
        broker.spawn(meet_nodes(broker.clone(), name, common, own, hellos, weak));
        std::thread::sleep(INTRODUCTIONS);
        Ok(Self(parts))
    }
}

/// Announces this node at every heartbeat, and keeps a proxy for each other that does so.
async fn meet_nodes<M>(
    broker: Arc<Broker>,
    name: Arc<str>,
    common: Subject,
    own: Subject,
    mut hellos: Subscriber,
    parts: Weak<Parts<M>>,
) {
    let announce = || broker.post(&common, None, &Frame::Hello { subject: own.to_string() }, &[]);
    let mut known = AHashMap::<String, (Addr<Bytes>, JoinHandle<()>)>::new();
    let (sender, mut beats) = (fastrand::u64(..), broker.heartbeat());
    announce();
    loop {
        let hello = tokio::select! {
            Some(hello) = hellos.next() => Some(wire::open(&hello.payload)),
            _ = beats.tick() => None,
        };
        let Some(parts) = parts.upgrade() else { break };
        match hello {
            None => {
                known.retain(|_, (_, link)| !link.is_finished());
                announce();
            }
            Some(Ok((Frame::Hello { subject }, _)))
                if *subject != *own && !known.contains_key(&subject) =>
            {
                let route = Route {
                    name: name.clone(),
                    subject: subject.clone().into(),
                    sender,
                    rejoins: false,
                };
                let copy = |bytes: &Bytes, output: &mut Vec<u8>| {
                    output.extend_from_slice(bytes);
                    (Ok(()), Vec::new())
                };
                if let Ok((proxy, link)) =
                    broker.source.enter(|| proxy::spawn(&broker, route, copy))
                {
                    parts.nodes.join(proxy.weigh(Bytes::len));
                    known.insert(subject, (proxy, link));
                    announce();
                }
            }
            Some(Ok(_)) => {}
            Some(Err(cause)) => broker.report(&name, EventKind::Undecodable(cause.into())),
        }
    }
    known.values().for_each(|(proxy, _)| proxy.stop());
}

impl<M: Clone + DeserializeOwned + Send + 'static> Target for Members<M> {
    type Message = M;

    fn deliver(&self, message: M) -> Result<(), Refused<M>> {
        match self.0.upgrade() {
            Some(parts) => parts.members.publish(message).map(drop),
            None => Err(Refused { message, reason: Failure::Closed }),
        }
    }

    fn is_closed(&self) -> bool {
        self.0.strong_count() == 0
    }

    fn gap(&self, missed: u64) {
        self.0.upgrade().inspect(|parts| parts.members.report_gap(missed));
    }

    fn evict(&self) {
        self.0.upgrade().inspect(|parts| parts.members.evict_all());
    }
}

impl<M> Clone for Members<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M> Clone for ClusterGroup<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M> fmt::Debug for ClusterGroup<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ClusterGroup").field(&self.0.members).finish()
    }
}
