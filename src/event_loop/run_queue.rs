//! The queue of runnable actors, which the loop's own thread reaches without a lock.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;

use super::{LoopHandle, Wake};
use crate::arena::Id;

/// An id is stored as one word, since reading two fresh halves as one stalls the processor.
pub(super) type Queue = VecDeque<(u64, Wake)>;

thread_local! {
    /// Each turn takes its queue back, so it needs no destructor, and access needs no check.
    static RUN_QUEUE: ManuallyDrop<RunQueue> = const {
        ManuallyDrop::new(RunQueue {
            loop_address: Cell::new(0),
            len: Cell::new(0),
            head: Cell::new(None),
            rest: RefCell::new(VecDeque::new()),
        })
    };
}

struct RunQueue {
    /// The address of the loop whose turn it is.
    loop_address: Cell<usize>,
    len: Cell<usize>,
    /// The first entry, if it found the queue empty. A chain of messages needs no more than this.
    head: Cell<Option<(u64, Wake)>>,
    rest: RefCell<Queue>,
}

/// Lasts for one turn, because the simulator runs many loops on one thread.
#[must_use]
pub(super) struct TurnGuard {
    previous_address: usize,
}

pub(super) fn enter(loop_handle: &LoopHandle, ready: &mut Queue) -> TurnGuard {
    TurnGuard { previous_address: exchange(std::ptr::from_ref(loop_handle).addr(), ready) }
}

impl TurnGuard {
    pub fn leave(self, ready: &mut Queue) {
        exchange(self.previous_address, ready);
    }
}

/// Swaps the current loop and its queue, and returns the previous `loop_address`.
fn exchange(loop_address: usize, ready: &mut Queue) -> usize {
    RUN_QUEUE.with(|queue| {
        queue.len.set(ready.len());
        std::mem::swap(&mut *queue.rest.borrow_mut(), ready);
        queue.head.take().into_iter().for_each(|head| ready.push_front(head));
        queue.loop_address.replace(loop_address)
    })
}

#[inline]
pub(super) fn is_current(loop_handle: &LoopHandle) -> bool {
    RUN_QUEUE.with(|queue| queue.loop_address.get()) == std::ptr::from_ref(loop_handle).addr()
}

#[inline(always)]
pub(super) fn push(key: Id, wake: Wake) {
    match RUN_QUEUE.with(|queue| queue.len.replace(queue.len.get() + 1)) {
        0 => RUN_QUEUE.with(|queue| queue.head.set(Some((key.into(), wake)))),
        _ => push_behind(key.into(), wake),
    }
}

#[inline(never)]
fn push_behind(key: u64, wake: Wake) {
    RUN_QUEUE.with(|queue| queue.rest.borrow_mut().push_back((key, wake)));
}

#[inline]
pub(super) fn pop() -> Option<(Id, Wake)> {
    RUN_QUEUE.with(|queue| {
        queue.len.set(queue.len.get().checked_sub(1)?);
        let (key, wake) = queue.head.take().or_else(|| queue.rest.borrow_mut().pop_front())?;
        Some((key.into(), wake))
    })
}

/// Pops the next entry if it wakes a task of the actor `key`, and returns that task's slot.
#[inline]
pub(crate) fn pop_task_wake(key: Id) -> Option<u32> {
    let next =
        RUN_QUEUE.with(|queue| queue.head.get().or_else(|| queue.rest.borrow().front().copied()));
    match next? {
        (next_key, Wake::Task(slot)) if next_key == u64::from(key) => pop().map(|_| slot),
        _ => None,
    }
}

pub(super) fn len() -> usize {
    RUN_QUEUE.with(|queue| queue.len.get())
}
