//! A task's waker, which puts the task in its loop's run queue once for any number of wakes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{self, Waker};

use crate::arena::Id;
use crate::driver::Time;
use crate::event_loop::{LoopHandle, Wake};
use crate::sync::Lock;
use crate::sync::atomic::AtomicBool;
use crate::sync::atomic::Ordering::{AcqRel, Relaxed};

/// The part of a task that other threads can reach.
pub(super) struct TaskWaker {
    pub loop_handle: Arc<LoopHandle>,
    pub actor: Id,
    pub slot: u32,
    pub flags: WakeFlags,
    /// Sleeps that were polled with some other waker, by deadline and sequence number.
    pub sleepers: Lock<BTreeMap<(Time, u64), Waker>>,
}

/// Whether the task is in the run queue. The loop's thread has its own flag, which needs no swap.
#[derive(Default)]
pub(super) struct WakeFlags {
    local: AtomicBool,
    remote: AtomicBool,
}

impl WakeFlags {
    /// Returns whether the caller must queue the task. `is_local` is true on the loop's thread.
    #[inline]
    fn set(&self, is_local: bool) -> bool {
        if !is_local {
            return !self.remote.swap(true, AcqRel);
        }
        let was_set = self.is_set_locally();
        self.local.store(true, Relaxed);
        !was_set
    }

    #[inline]
    pub fn is_set_locally(&self) -> bool {
        self.local.load(Relaxed)
    }

    /// Precedes a poll, which then sees what was done before each wake that did not queue the task.
    #[inline]
    pub fn reset(&self) {
        self.local.store(false, Relaxed);
        if self.remote.load(Relaxed) {
            self.remote.swap(false, AcqRel);
        }
    }
}

impl TaskWaker {
    #[inline]
    pub fn schedule(&self) {
        if self.flags.set(self.loop_handle.is_current()) {
            self.loop_handle.wake(self.actor, Wake::Task(self.slot));
        }
    }
}

impl task::Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.schedule();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.schedule();
    }
}

#[cfg(all(test, loom))]
mod models {
    use loom::sync::{Arc, mpsc};

    use super::*;
    use crate::sync::atomic::AtomicUsize;

    /// Two threads each finish some work and wake the task, which also wakes itself once.
    /// A lost wake shows as a deadlock.
    #[test]
    fn poll_after_the_last_wake_sees_all_work() {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound.get_or_insert(2);
        builder.check(|| {
            let shared = Arc::new((WakeFlags::default(), AtomicUsize::new(0)));
            let (sender, run_queue) = mpsc::channel();
            let threads = [(); 2].map(|()| {
                let (shared, sender) = (shared.clone(), sender.clone());
                loom::thread::spawn(move || {
                    shared.1.fetch_add(1, Relaxed);
                    if shared.0.set(false) {
                        sender.send(()).unwrap();
                    }
                })
            });
            let (flags, finished_count) = &*shared;
            assert!(flags.set(true) && !flags.set(true));
            flags.reset();
            while finished_count.load(Relaxed) < 2 {
                run_queue.recv().unwrap();
                flags.reset();
            }
            for thread in threads {
                thread.join().unwrap();
            }
            while run_queue.try_recv().is_ok() {}
        });
    }
}
