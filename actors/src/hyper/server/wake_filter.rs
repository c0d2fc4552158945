//! Skips the polls of a connection's timeouts that only its I/O has caused.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

#[derive(Default)]
pub(super) struct WakeFilter(Option<Arc<FlagWaker>>);

struct FlagWaker {
    is_woken: AtomicBool,
    task: Waker,
}

impl WakeFilter {
    /// Returns the waker to poll with, or `None` if that has not been woken since the last call.
    #[inline]
    pub fn take_waker(&mut self, task: &Waker) -> Option<Waker> {
        let flag = match &self.0 {
            Some(flag) if flag.task.will_wake(task) => flag,
            _ => self.0.insert(Arc::new(FlagWaker { is_woken: true.into(), task: task.clone() })),
        };
        // The load avoids an atomic write when nothing has happened.
        let is_woken =
            flag.is_woken.load(Ordering::Relaxed) && flag.is_woken.swap(false, Ordering::Acquire);
        is_woken.then(|| flag.clone().into())
    }
}

impl Wake for FlagWaker {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}
