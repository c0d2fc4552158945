//! Why an origin is paused, in words and in counts.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use super::{Load, WaitSet};
use crate::driver::{Clock, Time};
use crate::sync::Lock;

/// One reason that a connection or a producing actor is paused, from
/// [`Addr::pauses`](crate::Addr::pauses). It prints as the whole chain.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pause {
    /// The kind of queue that is full.
    pub reason: Reason,
    /// The actor or pool that owns the queue.
    pub owner: String,
    /// How long this pause has lasted.
    pub lasted: Duration,
    /// How long it is since anything left the queue.
    pub still: Duration,
    /// For [`Reason::Group`], why the member is behind.
    pub behind: Vec<Pause>,
}

/// The kinds of [`Pause`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// A mailbox is full, or a loop's queue of tasks and spawns.
    Mailbox,
    /// An actor has too many jobs and asks in flight.
    Requests,
    /// A pool's queue is full.
    Pool,
    /// A connection's output is full, because its peer is slow or earlier replies are.
    Output,
    /// What it published has filled a queue of a member, or one further on.
    Group,
    /// [`Context::pause_reading`](crate::Context::pause_reading) or
    /// [`Context::pause`](crate::Context::pause) was called.
    Manual,
    /// An actor's [`Backlog`](crate::Backlog) is full, as when a remote receiver gives no credit.
    Backlog,
}

impl Reason {
    const ALL: [Reason; 7] = [
        Self::Mailbox,
        Self::Requests,
        Self::Pool,
        Self::Output,
        Self::Group,
        Self::Manual,
        Self::Backlog,
    ];

    /// One lower-case word, for labels.
    pub fn name(self) -> &'static str {
        ["mailbox", "requests", "pool", "output", "group", "manual", "backlog"][self as usize]
    }
}

impl fmt::Display for Pause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { owner, lasted, still, .. } = self;
        write!(f, "paused for {lasted:.1?} ")?;
        match self.reason {
            Reason::Mailbox => {
                write!(f, "by the full mailbox of {owner}, last drained {still:.1?} ago")
            }
            Reason::Requests => {
                write!(f, "by the requests of {owner}, last answered {still:.1?} ago")
            }
            Reason::Pool => write!(f, "by the full queue of {owner}, last drained {still:.1?} ago"),
            Reason::Output => {
                write!(f, "by the full output of {owner}, whose peer last read {still:.1?} ago")
            }
            Reason::Backlog => {
                write!(f, "by the full backlog of {owner}, last drained {still:.1?} ago")
            }
            Reason::Group => write!(f, "by group member {owner}"),
            Reason::Manual => write!(f, "by a call to `pause_reading` in {owner}"),
        }?;
        self.behind.iter().try_for_each(|pause| write!(f, ", which is {pause}"))
    }
}

/// Counts the pauses that the queues of one loop or pool have caused.
pub(crate) struct Meter {
    pub clock: Clock,
    /// When its loop last read the clock. Zero while the loop polls, and for a pool.
    pub loop_time: AtomicU64,
    pauses: [AtomicU64; Reason::ALL.len()],
}

impl Meter {
    pub fn new(clock: Clock) -> Arc<Self> {
        Arc::new(Self { clock, loop_time: 0.into(), pauses: Default::default() })
    }

    /// Returns the time, without a clock read while its loop is in a turn.
    #[inline]
    pub fn get_coarse_time(&self) -> Time {
        match self.loop_time.load(Ordering::Relaxed) {
            0 => self.clock.now(),
            nanos => Time(nanos),
        }
    }

    pub fn pauses(&self) -> Vec<(Reason, u64)> {
        Reason::ALL
            .map(|reason| (reason, self.pauses[reason as usize].load(Ordering::Relaxed)))
            .into()
    }
}

/// A full queue, as the origins that it pauses see it.
pub(crate) struct QueueInfo {
    pub reason: Reason,
    /// The load that one origin may have above the high watermark.
    pub(super) hard_limit: Load,
    /// What it waited for when it was last found still.
    pub(super) wait_set: Lock<WaitSet>,
    name: Cow<'static, str>,
    /// For an actor, the name of its loop and its slot there.
    location: Option<(Arc<str>, u32)>,
    meter: Arc<Meter>,
    last_progress: AtomicU64,
    /// It drains only when a peer acts, and not by our own CPU.
    waits_for_peer: AtomicBool,
}

impl QueueInfo {
    pub fn new(
        reason: Reason,
        name: impl Into<Cow<'static, str>>,
        location: Option<(Arc<str>, u32)>,
        meter: &Arc<Meter>,
    ) -> Self {
        Self {
            reason,
            hard_limit: Load::default(),
            wait_set: Lock::default(),
            name: name.into(),
            location,
            meter: meter.clone(),
            last_progress: meter.get_coarse_time().0.into(),
            waits_for_peer: matches!(reason, Reason::Output | Reason::Backlog).into(),
        }
    }

    pub fn with_hard_limit(self, hard_limit: Load) -> Self {
        Self { hard_limit, ..self }
    }

    /// Records that something has left the queue.
    pub fn record_progress(&self) {
        self.last_progress.store(self.meter.get_coarse_time().0, Ordering::Relaxed);
    }

    pub fn set_waits_for_peer(&self, waits_for_peer: bool) {
        self.waits_for_peer.store(waits_for_peer, Ordering::Relaxed);
    }

    pub(super) fn waits_for_peer(&self) -> bool {
        self.waits_for_peer.load(Ordering::Relaxed)
    }

    /// Whether a weight is the item's own size, and not that of the frame which caused it.
    pub(super) fn has_exact_weights(&self) -> bool {
        self.reason == Reason::Output
    }

    pub(super) fn get_last_progress(&self) -> Time {
        Time(self.last_progress.load(Ordering::Relaxed))
    }

    /// Returns the time. The queue may be locked, so it must not log: a subscriber may send.
    pub(super) fn count_pause(&self, is_published: bool) -> Time {
        let reason = if is_published { Reason::Group } else { self.reason };
        self.meter.pauses[reason as usize].fetch_add(1, Ordering::Relaxed);
        self.meter.clock.now()
    }

    pub(super) fn describe_owner(&self) -> String {
        match &self.location {
            Some((loop_name, slot)) => format!("{} ({loop_name}/{slot})", self.name),
            None => self.name.to_string(),
        }
    }

    pub(super) fn describe(&self, since: Time, is_published: bool) -> Pause {
        let now = self.meter.clock.now();
        let pause = Pause {
            reason: self.reason,
            owner: self.describe_owner(),
            lasted: now - since,
            still: now - self.get_last_progress(),
            behind: Vec::new(),
        };
        match is_published {
            true => Pause { reason: Reason::Group, behind: vec![pause.clone()], ..pause },
            false => pause,
        }
    }
}
