//! Everything that happened in a run, in one order.

use std::sync::{Arc, Mutex};
use std::thread::ThreadId;
use std::time::Duration;

use pinloop::{Failure, Order, Report};

use super::case::{Answer, Ending, Route};

/// Names one message, request or write.
pub type Id = usize;

/// Where a chain of work began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    Source(usize),
    Client(usize),
    Group,
    /// A `try_send`.
    TrySend,
    /// Shutdown does not wait for this one.
    Timer,
    /// A node's `stopped`.
    StopHook(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Job { order: Order, panics: bool },
    Ask { to: usize, answer: Answer, has_short_timeout: bool },
    Task(Ending),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A node's constructor, callback or destructor begins. Simulated loops share a thread, so
    /// there only the runtime can say whether it is `is_on_its_loop`.
    Enter {
        node: usize,
        thread: ThreadId,
        is_on_its_loop: bool,
    },
    Leave {
        node: usize,
    },
    Started {
        node: usize,
    },
    Stopped {
        node: usize,
        why: End,
    },
    /// It, or its client, has done something that may end it.
    FaultInjected {
        node: usize,
        by: Fault,
    },

    /// With no `to`, a publish. A shutdown must deliver it if it `is_awaited`.
    Sending {
        id: Id,
        to: Option<usize>,
        origin: Origin,
        is_awaited: bool,
        may_be_shared: bool,
    },
    Accepted {
        id: Id,
        copies: usize,
    },
    Refused {
        id: Id,
        reason: Failure,
        route: Route,
    },
    /// The send of an ask's message has returned. Only the outcome of `request` tells how it went.
    Asked {
        id: Id,
        request: Id,
    },
    Handled {
        node: usize,
        id: Id,
    },
    /// A copy of a publish went to a member that is not a node.
    HandledByIdleMember {
        id: Id,
    },
    DeadLetter {
        id: Id,
    },
    Lagged {
        node: usize,
        missed: u64,
    },

    Requested {
        node: usize,
        id: Id,
        request: Request,
        origin: Origin,
        is_awaited: bool,
    },
    /// That request is a task's ask, which does not count as a request beside its task.
    Awaited {
        id: Id,
    },
    /// A task's call runs, which it made when the journal was this long.
    TaskCallRan {
        node: usize,
        since: usize,
    },
    JobBegan {
        id: Id,
    },
    JobEnded {
        id: Id,
    },
    /// The job or the actor that was asked gave a value.
    Answered {
        id: Id,
    },
    Concluded {
        id: Id,
        outcome: Result<Id, Failure>,
    },
    DeadAnswer {
        id: Id,
    },
    Watching {
        node: usize,
        target: usize,
    },
    Notified {
        node: usize,
        target: usize,
    },

    /// The runtime takes more input from this origin.
    Admitted {
        origin: Origin,
    },
    /// A reconnecting node has a `stream` for each start.
    ClientSent {
        node: usize,
        stream: usize,
    },
    Frame {
        node: usize,
        number: usize,
    },
    Wrote {
        node: usize,
        id: Id,
        reply_to: Option<usize>,
        origin: Origin,
        may_be_shared: bool,
    },
    /// Until now the peer's receive buffer had the default size.
    PeerAccepted {
        node: usize,
        stream: usize,
    },
    ClientRead {
        node: usize,
        stream: usize,
        bytes: Vec<u8>,
    },
    ClientSawEnd {
        node: usize,
        stream: usize,
        clean: bool,
    },

    /// Callbacks do not overlap in this run.
    Simulated,
    /// The time since the first such event, recorded before each plan that an actor runs.
    Clock(Duration),
    /// Every loop is asleep.
    Settled,
    /// Clients have read everything and every timer has fired. With who is still paused.
    Quiet {
        paused: Vec<String>,
    },
    ShuttingDown,
    /// The group's own count of the copies that `SlowMember::Drop` left out.
    CopiesDropped(u64),
    ShutDown(Report),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fault {
    Stop,
    /// It was stopped through its address.
    StopRequested,
    Abort,
    Panic,
    HalfClose,
    /// Its socket was reset, or is open to faults.
    Network,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    Shutdown,
    Stopped,
    PeerClosed,
    Aborted,
    Panicked,
    Evicted,
    Network,
    Other(String),
}

#[derive(Clone, Default)]
pub struct Journal(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    events: Vec<Event>,
    id_count: usize,
    /// The node of each `Event::Started`.
    started_nodes: Vec<usize>,
}

impl Journal {
    pub fn record(&self, event: Event) {
        let mut contents = self.0.lock().unwrap();
        if let Event::Started { node } = event {
            contents.started_nodes.push(node);
        }
        contents.events.push(event);
    }

    pub fn new_id(&self) -> Id {
        let mut contents = self.0.lock().unwrap();
        contents.id_count += 1;
        contents.id_count - 1
    }

    pub fn len(&self) -> usize {
        self.0.lock().unwrap().events.len()
    }

    pub fn count_starts(&self, node: usize) -> usize {
        self.0.lock().unwrap().started_nodes.iter().filter(|started| **started == node).count()
    }

    pub fn take(&self) -> Vec<Event> {
        std::mem::take(&mut self.0.lock().unwrap().events)
    }
}

pub const LONGEST_LINE: usize = 48;

/// The line that a write puts on the wire.
pub fn line(id: Id) -> String {
    format!("{id}{}\n", "-".repeat(id * 7 % 40))
}
