//! What a node reports.

use std::fmt;
use std::sync::Arc;

/// Something that went wrong between processes, for
/// [`NodeBuilder::on_event`](super::NodeBuilder::on_event).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The name of the export, import or group.
    pub name: Arc<str>,
    /// What happened.
    pub kind: EventKind,
}

/// The kinds of [`Event`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// Messages sent from here were not delivered, or may not have been. They are not sent again.
    Lost {
        /// How many.
        count: u64,
        /// Why, such as that a message is too large.
        cause: Arc<str>,
    },
    /// Messages of one sender did not arrive here.
    Gap {
        /// How many. If this node is new to the sender, all whose arrival was never confirmed.
        missed: u64,
    },
    /// A message or an envelope arrived that cannot be read, for this reason.
    Undecodable(Arc<str>),
    /// Contact with a peer is lost, for this reason.
    Unreachable(Arc<str>),
    /// An imported name now belongs to another actor than before.
    Restarted,
    /// This node evicted another from the group, for falling behind.
    EvictedPeer,
    /// Another node evicted this one from the group, and with it the members here.
    Evicted,
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: ", self.name)?;
        match &self.kind {
            EventKind::Lost { count, cause } => write!(f, "{count} sent may be lost: {cause}"),
            EventKind::Gap { missed } => write!(f, "{missed} did not arrive"),
            EventKind::Undecodable(cause) => cause.fmt(f),
            EventKind::Unreachable(cause) => write!(f, "a peer is unreachable: {cause}"),
            EventKind::Restarted => f.write_str("the peer has restarted"),
            EventKind::EvictedPeer => f.write_str("evicted a node for falling behind"),
            EventKind::Evicted => f.write_str("this node was evicted for falling behind"),
        }
    }
}
