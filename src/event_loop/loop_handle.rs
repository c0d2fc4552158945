//! A loop as every thread sees it.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::task::{self, Waker};

use crossbeam_utils::CachePadded;

use super::actor_table::ActorTable;
use super::inbox::Inbox;
use super::stats::LoopStats;
use super::{ActorId, LoopLocal, run_queue};
use crate::arena::Id;
use crate::driver::{Clock, Time};
use crate::limits::Capacity;
use crate::mail::Publishes;
use crate::pressure::Meter;
use crate::shutdown::Account;
use crate::sync::channel;

/// A message or an outcome that was accepted, but that its actor will never handle.
///
/// Observe them with [`Builder::on_dead_letter`](crate::Builder::on_dead_letter).
#[derive(Debug)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The actor that it was for. For a late answer to a thread, the actor that answered.
    pub actor: ActorId,
    /// That actor's type.
    pub name: &'static str,
    /// The message, or the value that a job or an ask produced.
    pub message: Box<dyn Any + Send>,
}

pub(crate) type Observer = Arc<dyn Fn(DeadLetter) + Send + Sync>;

/// Why an actor should run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wake {
    Mail,
    /// An origin that it was producing for has room again.
    Resumed,
    /// Its socket may be read again, or its name lookup has ended.
    Socket,
    /// It was asked to stop, which must reach it even while it takes no mail.
    Stop,
    /// It was aborted from outside.
    Abort,
    /// One of its full queues must be reviewed.
    Review,
    /// An outcome has bypassed its suspended mail, or the suspension may have ended.
    Bypassed,
    /// An ask in its mailbox may have expired.
    Expiry,
    /// The task in this slot of its table can go on.
    Task(u32),
    /// For the loop itself, which has publishes to deliver.
    Publishes,
    /// For the loop itself, which answers the shutdown coordinator.
    ShutdownPoll,
}

pub(crate) enum Signal {
    Wake(Id, Wake),
    At(Time, Waker),
    Call(Box<dyn FnOnce(&mut LoopLocal) + Send>),
}

pub(crate) struct LoopHandle {
    pub name: Arc<str>,
    /// Unique in the process.
    pub number: u32,
    /// Its position among the loops of its name.
    pub index: usize,
    pub meter: Arc<Meter>,
    pub stats: LoopStats,
    pub actors: CachePadded<ActorTable>,
    pub publishes: CachePadded<Publishes>,
    pub shutdown: Account,
    pub(super) observer: Option<Observer>,
    pub(super) inbox: Inbox<Signal>,
    /// This only tells the loop when to spin.
    pub(super) signalled: AtomicBool,
}

struct ActorWaker(Arc<LoopHandle>, Id, Wake);

impl LoopHandle {
    pub(super) fn new(
        (set, index): (&str, usize),
        clock: Clock,
        waker: Waker,
        publishes: Capacity,
        observer: Option<Observer>,
    ) -> (Arc<Self>, channel::Receiver<Signal>) {
        static NUMBER: AtomicU32 = AtomicU32::new(0);
        let (inbox, receiver) = Inbox::new(waker);
        let loop_handle = Self {
            name: format!("{set}-{index}").into(),
            index,
            number: NUMBER.fetch_add(1, Ordering::Relaxed),
            meter: Meter::new(clock),
            stats: LoopStats::default(),
            actors: CachePadded::default(),
            publishes: Publishes::new(publishes).into(),
            shutdown: Account::default(),
            observer,
            inbox,
            signalled: AtomicBool::new(false),
        };
        (Arc::new(loop_handle), receiver)
    }

    pub fn clock(&self) -> &Clock {
        &self.meter.clock
    }

    #[inline]
    pub fn is_current(&self) -> bool {
        run_queue::is_current(self)
    }

    #[inline(always)]
    pub fn wake(&self, key: Id, wake: Wake) {
        if run_queue::is_current(self) {
            run_queue::push(key, wake)
        } else {
            self.signal(Signal::Wake(key, wake))
        }
    }

    pub fn waker(self: &Arc<Self>, key: Id, wake: Wake) -> Waker {
        Arc::new(ActorWaker(self.clone(), key, wake)).into()
    }

    #[inline(never)]
    pub fn signal(&self, signal: Signal) {
        if self.inbox.send(signal) {
            self.stats.wake_ups.add_shared(1);
        }
        self.signalled.store(true, Ordering::Relaxed);
    }
}

impl task::Wake for ActorWaker {
    fn wake(self: Arc<Self>) {
        self.0.wake(self.1, self.2);
    }
}
