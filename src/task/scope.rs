//! How a future reaches the loop that polls it.
//!
//! The loop is borrowed during a poll, so a future cannot call it. To set a timer or spawn a child,
//! it records that in its task's `Scope`, a thread-local, which the loop reads after the poll.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::waker::{TaskWaker, WakeFlags};
use super::{ReusableFuture, Slot, coop};
use crate::arena::Id;
use crate::driver::{Clock, Time};
use crate::event_loop::LoopHandle;
use crate::mail::AnyOutcome;
use crate::pressure::{Kind, Origin};
use crate::sync::Lock;

thread_local! {
    static CURRENT: RefCell<Option<Rc<Scope>>> = const { RefCell::new(None) };
}

/// Belongs to one slot of an actor's table of tasks, and serves each task there in turn.
/// A waker left over from an earlier one costs only a spurious poll.
pub(crate) struct Scope {
    pub(super) shared: Arc<TaskWaker>,
    pub waker: Waker,
    /// The loop's time when the poll began.
    pub(super) now: Cell<Time>,
    /// What is left of this poll's cooperative budget.
    pub(super) budget: Cell<u8>,
    /// The earliest deadline of the sleeps that this poll has seen.
    pub next_deadline: Cell<Time>,
    pub children: RefCell<Vec<Pin<Box<dyn Future<Output = ()>>>>>,
    /// From its last ask, for the next.
    pub spare_slot: Cell<Option<Arc<Slot>>>,
    origin: RefCell<Option<Origin>>,
}

/// Calls `f` with the task that this thread is polling, if any.
#[inline]
pub(crate) fn current<R>(f: impl FnOnce(&Scope) -> R) -> Option<R> {
    CURRENT.try_with(|current| current.borrow().as_deref().map(f)).ok().flatten()
}

impl Scope {
    pub fn new(loop_handle: Arc<LoopHandle>, actor: Id, slot: u32) -> Rc<Self> {
        let (flags, sleepers) = (WakeFlags::default(), Lock::default());
        let shared = Arc::new(TaskWaker { loop_handle, actor, slot, flags, sleepers });
        Rc::new(Self {
            waker: shared.clone().into(),
            shared,
            now: Cell::default(),
            budget: Cell::default(),
            next_deadline: Cell::new(Time::NEVER),
            children: RefCell::default(),
            spare_slot: Cell::default(),
            origin: RefCell::default(),
        })
    }

    pub(super) fn clock(&self) -> &Clock {
        self.shared.loop_handle.clock()
    }

    #[inline]
    pub fn is_current(&self) -> bool {
        current(|current| std::ptr::eq(current, self)) == Some(true)
    }

    /// Clones `waker` unless it is the task's own. That saves two atomic operations.
    #[inline]
    pub fn clone_foreign_waker(&self, waker: &Waker) -> Option<Waker> {
        (!waker.will_wake(&self.waker)).then(|| waker.clone())
    }

    #[inline]
    pub fn schedule(&self) {
        self.shared.schedule();
    }

    /// Lets the next wake queue the task again.
    #[inline]
    pub fn reset_wake(&self) {
        self.shared.flags.reset();
    }

    /// Whether the task has woken itself during its poll, as it does when its budget runs out.
    #[inline]
    pub fn has_yielded(&self) -> bool {
        self.shared.flags.is_set_locally()
    }

    /// Polls `future` as the current task. The error is the message of a panic.
    #[inline]
    pub fn poll(
        self: &Rc<Self>,
        future: &ReusableFuture,
        now: Time,
    ) -> Result<Poll<Box<dyn AnyOutcome>>, Arc<str>> {
        self.now.set(now);
        self.budget.set(coop::POLL_BUDGET);
        let cx = &mut Context::from_waker(&self.waker);
        CURRENT.with(|current| {
            let outer = current.replace(Some(self.clone()));
            let polled = crate::panic::catch(|| {
                cfg_select! {
                    feature = "tokio" => coop::tokio_budget::poll(cx, |cx| future.poll(cx)),
                    _ => future.poll(cx),
                }
            });
            current.replace(outer);
            polled.map_err(explain_missing_tokio)
        })
    }

    #[inline]
    pub(super) fn wake_by(&self, deadline: Time) {
        self.next_deadline.update(|earlier| earlier.min(deadline));
    }

    /// Wakes the sleeps with foreign wakers that have expired at `now`.
    pub fn wake_sleepers(&self, now: Time) {
        let (sleepers, split) = (self.shared.sleepers.lock(), (now, u64::MAX));
        let expired: Vec<_> = sleepers.range(..split).map(|(_, waker)| waker.clone()).collect();
        if let Some(((next, _), _)) = sleepers.range(split..).next() {
            self.wake_by(*next);
        }
        drop(sleepers);
        for waker in expired {
            waker.wake();
        }
    }

    /// An origin for this task alone.
    pub fn own_origin(&self) -> Origin {
        self.origin.borrow_mut().get_or_insert_with(|| Origin::new(Kind::Producer)).clone()
    }

    /// Prepares the scope for the slot's next task.
    #[inline]
    pub fn reset(&self) {
        self.next_deadline.set(Time::NEVER);
        if let Some(origin) = self.origin.take() {
            origin.end();
        }
    }
}

/// Adds the remedy to the message of tokio's panic about a missing runtime.
#[cold]
fn explain_missing_tokio(panic: Arc<str>) -> Arc<str> {
    let remedy = match cfg!(feature = "tokio") {
        true => "the simulator has no tokio runtime, because that would not be deterministic",
        false => "enable pinloop's feature `tokio`",
    };
    let needs_tokio = panic.contains("context of a Tokio 1.x runtime");
    if needs_tokio { format!("{panic} ({remedy})").into() } else { panic }
}
