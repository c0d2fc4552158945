//! The runtime's figures at one moment.

use std::fmt;
use std::time::Duration;

use crate::actor::Loops;
use crate::event_loop::{ActorId, LoopHandle};
use crate::mail::AnyMailbox;
use crate::metrics::{Histogram, ListenerSnapshot};
use crate::pool;
use crate::pressure::{Pause, Reason};

/// The figures of every loop, pool and listener, from [`Loops::snapshot`]. Counts run from the start.
///
/// ```
/// let runtime = pinloop::Runtime::builder().loops(2).build()?;
/// let connections: u64 = runtime.snapshot().loops.iter().map(|one| one.connections).sum();
/// assert_eq!(connections, 0);
/// # Ok::<(), pinloop::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// The main loops, then the extra ones.
    pub loops: Vec<LoopSnapshot>,
    /// The runtime's own pool, then the others.
    pub pools: Vec<PoolSnapshot>,
    /// The listeners that are open or still have connections, oldest first.
    pub listeners: Vec<ListenerSnapshot>,
    /// What connections hold against the budget, to within 1 MiB for each loop.
    pub memory_used: usize,
    /// See [`Builder::memory_budget`](crate::Builder::memory_budget).
    pub memory_budget: usize,
}

/// The figures of one loop.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoopSnapshot {
    /// Its thread's name.
    pub name: String,
    /// Living actors, connections and listeners included.
    pub actors: usize,
    /// Open connections.
    pub connections: u64,
    /// Clients that are not reading, and have had shared traffic waiting for longer than its grace.
    pub lagging_clients: usize,
    /// Connections that its listeners closed at once, at their cap or for want of admission.
    pub refused_connections: u64,
    /// Messages and tasks that wait in its mailboxes.
    pub queued_mail: usize,
    /// Time spent reading, handling frames and flushing.
    pub io_time: Duration,
    /// Time spent on timers, mail and tasks.
    pub task_time: Duration,
    /// How late its most recent timer fired.
    pub timer_lag: Duration,
    /// How long each turn took, which is how long news from a socket may have waited.
    pub lag: Histogram,
    /// How long it has been at work without a break. More than a few milliseconds is a block.
    pub blocked_for: Duration,
    /// Times that another thread had to wake it.
    pub wake_ups: u64,
    /// Polls that returned early with nothing.
    pub empty_polls: u64,
    /// Times that its poller was rebuilt.
    pub poller_rebuilds: u64,
    /// Pauses that its actors' queues have caused.
    pub pauses: Vec<(Reason, u64)>,
    /// Messages and outcomes that its actors never handled.
    pub dead_letters: u64,
}

/// The figures of one pool.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PoolSnapshot {
    /// Its name.
    pub name: String,
    /// How many jobs it runs at once.
    pub workers: usize,
    /// Jobs that wait or run.
    pub queued_jobs: usize,
    /// Jobs that it has begun.
    pub started_jobs: u64,
    /// How long each job waited for a worker, or for its actor's earlier jobs.
    pub job_wait: Histogram,
    /// Pauses that its queue has caused.
    pub pauses: u64,
}

/// An actor that is paused or lagging, from [`Loops::paused`]. It prints as the chain of reasons.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PausedActor {
    /// Its id.
    pub id: ActorId,
    /// Its type, its loop and its slot there.
    pub name: String,
    /// Why it is paused.
    pub pauses: Vec<Pause>,
    /// If it is a lagging client: the bytes from shared sources that it has yet to take.
    pub lag: Option<usize>,
}

impl Loops {
    /// The figures of the whole runtime. No loop takes part, so it works while one is blocked.
    /// The caller visits each mailbox once.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            loops: self
                .system
                .loop_handles()
                .map(|loop_handle| LoopSnapshot::of(loop_handle))
                .collect(),
            pools: self.system.pools().iter().map(|pool| PoolSnapshot::of(pool)).collect(),
            listeners: self.system.listeners().iter().map(|stats| stats.snapshot()).collect(),
            memory_used: self.system.budget.used(),
            memory_budget: self.system.budget.limit,
        }
    }

    /// Every paused actor of the runtime and why it is, and every lagging client.
    pub fn paused(&self) -> Vec<PausedActor> {
        let mailboxes =
            self.system.loop_handles().flat_map(|loop_handle| loop_handle.actors.mailboxes());
        let paused = mailboxes.filter_map(|mailbox| {
            let identity = mailbox.identity();
            let (pauses, lag) = (identity.pauses(), lag_of(&*mailbox));
            (!pauses.is_empty() || lag.is_some()).then(|| PausedActor {
                id: identity.id(),
                name: identity.to_string(),
                pauses,
                lag,
            })
        });
        paused.collect()
    }
}

fn lag_of(mailbox: &dyn AnyMailbox) -> Option<usize> {
    let lag = mailbox.get_usages().iter().map(|usage| usage.lag).sum();
    (lag > 0).then_some(lag)
}

impl LoopSnapshot {
    fn of(loop_handle: &LoopHandle) -> Self {
        let (stats, mailboxes, now) =
            (&loop_handle.stats, loop_handle.actors.mailboxes(), loop_handle.clock().now());
        Self {
            name: loop_handle.name.to_string(),
            // One is the loop's own, for tasks.
            actors: mailboxes.len().saturating_sub(1),
            connections: stats.connections.get(),
            lagging_clients: mailboxes
                .iter()
                .filter(|mailbox| lag_of(&***mailbox).is_some())
                .count(),
            refused_connections: stats.refused_connections.get(),
            queued_mail: mailboxes.iter().map(|mailbox| mailbox.queued()).sum(),
            io_time: stats.io_time.time(),
            task_time: stats.task_time.time(),
            timer_lag: stats.timer_lag.time(),
            lag: Histogram::of([&stats.lag].into_iter()),
            blocked_for: stats.running().map_or(Duration::ZERO, |(since, ..)| now - since),
            wake_ups: stats.wake_ups.get(),
            empty_polls: stats.empty_polls.get(),
            poller_rebuilds: stats.rebuilds.get(),
            pauses: loop_handle.meter.pauses(),
            dead_letters: stats.dead_letters.get(),
        }
    }
}

impl PoolSnapshot {
    fn of(pool: &pool::PoolShared) -> Self {
        Self {
            name: pool.config.name.clone(),
            workers: pool.config.workers,
            queued_jobs: pool.queued(),
            started_jobs: pool.started(),
            job_wait: pool.waits(),
            pauses: pool.meter.pauses().iter().map(|(_, count)| count).sum(),
        }
    }
}

impl fmt::Display for PausedActor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lag = self.lag.map(|bytes| format!("lagging by {bytes} bytes"));
        let reasons: Vec<_> =
            lag.into_iter().chain(self.pauses.iter().map(Pause::to_string)).collect();
        write!(f, "{} is {}", self.name, reasons.join("; and "))
    }
}
