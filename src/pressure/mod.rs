//! Backpressure: queues always drain, and a full one pauses the source of its load.
//!
//! Every item carries an [`Origin`]: the socket, thread or actor whose input began its chain of
//! work. A [`QueueLevel`] measures a queue. It accepts an item above the high watermark, but gives
//! it a [`PauseGuard`], which travels with the item and keeps its origin paused. A guard ends by
//! being dropped, so no panic can lose a resume.
//!
//! That is enough for a queue that our own CPU drains, such as a mailbox. One that waits for a peer
//! has a [`SlowConsumerPolicy`], and [`wait_graph`] breaks the deadlocks that it can be part of.

mod budget;
mod diagnosis;
#[cfg(feature = "tokio")]
mod executor;
mod origin;
mod paused;
mod queue_level;
mod slow_consumer;
mod source;
pub(crate) mod thread_context;
mod wait_graph;
mod waiter;

use std::time::Duration;

pub(crate) use budget::{Budget, Charge};
pub(crate) use diagnosis::{Meter, QueueInfo};
pub use diagnosis::{Pause, Reason};
pub(crate) use origin::{Kind, Origin, Tag};
pub use paused::ReadPause;
pub(crate) use paused::{PauseGuard, PausedOrigins};
pub(crate) use queue_level::{Load, QueueLevel};
pub(crate) use slow_consumer::{Consumer, GroupPolicy, SlowConsumerConfig, SlowConsumerPolicy};
pub use source::{Source, defer_backpressure};
pub(crate) use wait_graph::{STILL_PERIOD, WaitSet};
pub(crate) use waiter::{ResumeWaiter, WaiterKey};

/// What an item is charged to, and how it is sent.
#[derive(Clone, Copy)]
pub(crate) struct SendContext<'a> {
    pub origin: &'a Origin,
    pub weight: u32,
    pub entry: Entry,
    pub on_full: OnFull,
    /// For an ask, how long its answer is waited for.
    pub timeout: Option<Duration>,
    /// For a copy of a publish, its sequence number on the member's loop.
    pub publish: Option<u64>,
}

/// Where a send is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    /// In a callback or a job, which cannot wait.
    Inside,
    /// On a plain thread, which can.
    Thread,
    /// In a [`Source`], whose owner does the waiting.
    Source,
}

/// What a full queue does with an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OnFull {
    /// Pauses its origin, and refuses it at the hard limit.
    Pause,
    /// Pauses its origin. The hard limit has been checked already.
    Accept,
    Refuse,
    /// Pauses nobody. At the hard limit, the group's `SlowMember` policy applies.
    ApplyPolicy,
}

impl<'a> SendContext<'a> {
    #[inline]
    pub fn new(origin: &'a Origin, weight: u32, entry: Entry) -> Self {
        Self { origin, weight, entry, on_full: OnFull::Pause, timeout: None, publish: None }
    }

    /// Shutdown refuses these first.
    pub fn is_outside(&self) -> bool {
        self.entry != Entry::Inside
    }

    /// Whether it is a tick or a feed message, as opposed to accepted work or the send of a job.
    pub fn is_background(&self) -> bool {
        let is_from_job = self.publish.is_none() && thread_context::get_recipients().0 == 0;
        !self.origin.is_accounted() && !is_from_job
    }
}

/// Weights are 32 bits, to keep mail small.
#[inline]
pub(crate) fn weight(bytes: usize) -> u32 {
    bytes.try_into().unwrap_or(u32::MAX)
}
