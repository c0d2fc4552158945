//! An actor's table of requests in flight.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ahash::AHashSet;
use smallvec::SmallVec;

use super::window::Window;
use super::{Actor, Context, ReplySlot};
use crate::arena::{Arena, Id};
use crate::event_loop::{LoopLocal, TimerKind};
use crate::mail::{AnyMailbox, AnyOutcome, Item};
use crate::panic;
use crate::pool::JobQueue;
use crate::pressure::{Origin, PauseGuard, PausedOrigins, QueueLevel, WaitSet};

pub(super) type Raw = Box<dyn AnyOutcome>;
pub(super) type Then<A> = Box<dyn FnOnce(&mut A, Raw, &mut Context<'_, A>)>;

pub(super) struct Requests<A: Actor> {
    pub pending: Arena<Pending<A>>,
    pub watches: usize,
    pub stop_work_count: usize,

    pub window: Window,
    /// Serial jobs wait for room in the output.
    pub holds_jobs: bool,
    /// Counts requests in flight, and so reserves room for their outcomes.
    pub queue_level: QueueLevel,
    /// The jobs whose outcomes come in order.
    pub order: VecDeque<Id>,
    /// Timeouts start at the end of the turn. One clock read serves all, and most need none.
    pub unarmed: Vec<(Id, Duration)>,
    pub job_queues: SmallVec<Arc<JobQueue>, 1>,
}

pub(super) struct Pending<A: Actor> {
    pub then: Then<A>,
    /// `None` is the actor's usual one.
    pub origin: Option<Origin>,
    pub weight: u32,
    pub slot: Option<ReplySlot>,
    pub timer_id: Option<Id>,
    /// Whether the queue level counts it. It does not count a watch, or what it refused.
    pub counted: bool,
    /// `stopped` began it.
    pub is_stop_work: bool,
    pub kind: Kind,
    /// For an ask to a connection, that connection's input.
    pub asked_input: Option<Origin>,
    pub attached: Option<Box<Attached>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// A job that is in `order`.
    Ordered,
    /// Any other job.
    Unordered,
    Task,
    Ask,
    /// The runtime settles it: a wait for output to leave, or a task that is in one.
    Expected,
    Watch,
}

/// What a request keeps alive until its outcome. Boxed, so that the table stays in the cache.
#[derive(Default)]
pub(super) struct Attached {
    pub _pause_guard: Option<PauseGuard>,
    /// An outcome that came before its turn.
    pub early: Option<Raw>,
    pub watched: Option<(Arc<dyn AnyMailbox>, Id)>,
}

impl<A: Actor> Requests<A> {
    pub fn in_flight(&self) -> usize {
        self.pending.len() - self.watches
    }

    /// If the output is blocked, what may be waiting for it does not count.
    pub fn blocks_shutdown(&self, usual: &Origin, is_blocked: bool) -> bool {
        self.pending.values().any(|Pending { kind, origin, .. }| {
            let counts = match kind {
                Kind::Watch => false,
                Kind::Expected => !is_blocked,
                Kind::Ordered => !(is_blocked && self.holds_jobs),
                Kind::Unordered | Kind::Task | Kind::Ask => true,
            };
            counts && origin.as_ref().unwrap_or(usual).blocks_shutdown()
        })
    }

    /// Keeps serial jobs from beginning, unless another origin's request would wait with them.
    pub fn hold_jobs(&mut self, should_hold: bool) {
        let is_own = |pending: &Pending<A>| pending.origin.is_none() || pending.kind == Kind::Watch;
        let holds = should_hold && self.pending.values().all(is_own);
        if holds || self.holds_jobs {
            self.holds_jobs = holds;
            self.job_queues.iter().for_each(|job_queue| job_queue.set_suspended(holds));
        }
    }

    pub fn has_job(&self) -> bool {
        self.pending.values().any(|pending| matches!(pending.kind, Kind::Ordered | Kind::Unordered))
    }

    pub fn has_task(&self) -> bool {
        self.pending.values().any(|pending| pending.kind == Kind::Task)
    }

    pub fn has_stop_work(&self) -> bool {
        self.stop_work_count > 0
    }

    pub fn is_watch(&mut self, id: Id) -> bool {
        self.pending.get_mut(id).is_some_and(|pending| pending.kind == Kind::Watch)
    }

    pub fn get_paused_origins(&self) -> Option<&PausedOrigins> {
        self.queue_level.paused()
    }

    /// The inputs that its asks and tasks wait for. Jobs wait only for our own workers.
    pub fn get_wait_set(&self) -> WaitSet {
        let (mut wait_set, mut input_ids) = (WaitSet::default(), AHashSet::new());
        for pending in self.pending.values() {
            match &pending.asked_input {
                Some(input) if input_ids.insert(input.id()) => wait_set.inputs.push(input.clone()),
                Some(_) => {}
                None => wait_set.includes_reached |= matches!(pending.kind, Kind::Ask | Kind::Task),
            }
        }
        wait_set
    }

    pub fn is_ask(&mut self, id: Id) -> bool {
        self.pending.get_mut(id).is_some_and(|pending| pending.kind == Kind::Ask)
    }

    pub fn asks(&self) -> Vec<Id> {
        self.pending
            .iter()
            .filter(|(_, pending)| pending.kind == Kind::Ask)
            .map(|(id, _)| id)
            .collect()
    }

    /// The actor has ended for good. Its jobs go on without it.
    pub fn orphan_jobs(&mut self) {
        self.job_queues.drain(..).for_each(|job_queue| job_queue.detach());
    }

    #[inline]
    pub fn set_awaits_peer(&mut self, task: Id, awaits: bool) {
        if let Some(pending) = self.pending.get_mut(task) {
            pending.kind = if awaits { Kind::Expected } else { Kind::Task };
        }
    }

    pub fn start_timeouts(&mut self, key: Id, local: &mut LoopLocal) {
        let mut now = None;
        for (id, timeout) in self.unarmed.drain(..) {
            if let Some(pending) = self.pending.get_mut(id) {
                let at = *now.get_or_insert_with(|| local.shared.clock().now()) + timeout;
                pending.timer_id = Some(local.set_timer(at, key, TimerKind::Request(id)));
            }
        }
    }

    /// Forgets every request, and returns the outcomes that had come early. Jobs still run.
    pub fn clear(&mut self, local: &mut LoopLocal) -> Vec<Item<A::Message>> {
        for job_queue in &self.job_queues {
            local.staged_jobs.submit();
            job_queue.cancel();
        }
        let mut early = Vec::new();
        for mut pending in self.pending.drain() {
            pending.detach(local);
            if let Some(attached) = &mut pending.attached {
                early.extend(
                    attached.early.take().map(|outcome| Item::Outcome(Id::default(), outcome)),
                );
            }
            panic::discard(pending);
        }
        self.order.clear();
        self.unarmed.clear();
        self.watches = 0;
        self.stop_work_count = 0;
        self.holds_jobs = false;
        self.queue_level = QueueLevel::default();
        early
    }

    pub fn trim(&mut self) {
        self.pending.trim();
        self.order.shrink_to_fit();
        self.unarmed.shrink_to_fit();
        self.job_queues.retain(|job_queue| job_queue.trim());
    }

    #[inline]
    pub fn next_in_order(&mut self) -> Option<(Id, Raw)> {
        let id = *self.order.front()?;
        Some((id, self.pending.get_mut(id)?.attached.as_mut()?.early.take()?))
    }

    #[inline(always)]
    pub fn remove(&mut self, id: Id, local: &mut LoopLocal) -> Option<Pending<A>> {
        let pending = self.pending.get_mut(id)?;
        self.watches -= usize::from(pending.kind == Kind::Watch);
        self.stop_work_count -= usize::from(pending.is_stop_work);

        pending.detach(local);

        self.pending.take(id)
    }
}

impl<A: Actor> Pending<A> {
    #[inline]
    pub fn is_early(&self) -> bool {
        self.attached.as_ref().is_some_and(|attached| attached.early.is_some())
    }

    #[inline]
    fn detach(&self, local: &mut LoopLocal) {
        if let Some(timer_id) = self.timer_id {
            local.cancel_timer(timer_id);
        }
        if let Some((target, watch)) =
            self.attached.as_ref().and_then(|attached| attached.watched.as_ref())
        {
            target.unwatch(*watch);
        }
    }
}

impl<A: Actor> Default for Requests<A> {
    fn default() -> Self {
        Self {
            pending: Arena::default(),
            watches: 0,
            stop_work_count: 0,

            window: Window::default(),
            holds_jobs: false,
            queue_level: QueueLevel::default(),
            order: VecDeque::new(),
            unarmed: Vec::new(),
            job_queues: SmallVec::new(),
        }
    }
}
