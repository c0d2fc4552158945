//! What the server and the peers record. Simulated callbacks do not overlap, so the order is exact.

use std::time::Duration;

use pinloop::{Exit, Failure};

/// A source of load. The numbers are indices of `Case::clients`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// The upstream that all clients share.
    Upstream,
    /// The upstream that serves this client alone.
    Download(usize),
    Client(usize),
    Timer(usize),
}

/// A message for a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub origin: Origin,
    /// Increases with each message of `origin`.
    pub sequence: usize,
    /// Whether it was sent in a way that makes it shared traffic.
    pub is_shared: bool,
}

/// An event, and the virtual time since the start.
pub type TimedEvent = (Duration, Event);

#[derive(Clone, Debug)]
pub enum Event {
    /// The peer of `origin` sent frames.
    InputSent {
        origin: Origin,
        frame_count: usize,
    },
    FrameHandled {
        origin: Origin,
    },
    /// A send or a publish to `client` was accepted.
    Sent {
        client: usize,
        message: Message,
    },
    /// A send, a publish or `Backlog::push` failed with anything but `Failure::Closed`.
    Refused {
        failure: Failure,
    },
    Delivered {
        client: usize,
        message: Message,
    },
    Lagged {
        client: usize,
        missed_count: u64,
    },
    BacklogPushed {
        client: usize,
        message: Message,
    },
    BacklogPopped {
        client: usize,
    },
    /// One line was written, in a callback that had this origin.
    Written {
        client: usize,
        origin: Origin,
        is_shared: bool,
    },
    PeerRead {
        client: usize,
        line_count: usize,
    },
    /// The peer vanished, or reset the connection.
    PeerLeft {
        client: usize,
    },
    PeerSawEnd {
        client: usize,
        is_clean: bool,
    },
    Stopped {
        client: usize,
        exit: Exit,
    },
    /// `id` is the index of this event.
    Asked {
        id: usize,
        origin: Origin,
        is_for_store: bool,
    },
    /// The upstream's actor handled the ask.
    Forwarded {
        id: usize,
    },
    Concluded {
        id: usize,
        failure: Option<Failure>,
    },
    UpstreamDown,
    UpstreamUp,
    UpstreamStopped {
        exit: Exit,
    },
    /// Loops and peers stop for `FREEZE`.
    Frozen,
    /// Every loop is idle, and the peers are about to act.
    TickEnded,
}
