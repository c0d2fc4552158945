//! The way into a loop from other threads, and the wake-up handshake.
//!
//! The loop says that it will sleep, then looks at the queue. A sender adds to the queue, then
//! looks whether the loop sleeps. At least one of them sees what the other did.

use std::task::Waker;

use crate::sync::atomic::{AtomicBool, Ordering, fence};
use crate::sync::channel;

pub(crate) struct Inbox<T> {
    queue: channel::Sender<T>,
    /// Only ever swapped: loom cannot order a plain store against a concurrent swap.
    asleep: AtomicBool,
    waker: Waker,
}

impl<T> Inbox<T> {
    pub fn new(waker: Waker) -> (Self, channel::Receiver<T>) {
        let (queue, receiver) = channel::unbounded();
        (Self { queue, asleep: AtomicBool::new(false), waker }, receiver)
    }

    /// Returns whether this call woke the loop. Only the first to find it asleep does.
    pub fn send(&self, item: T) -> bool {
        if self.queue.send(item).is_err() {
            return false;
        }
        fence(Ordering::SeqCst);
        let first =
            self.asleep.load(Ordering::Relaxed) && self.asleep.swap(false, Ordering::Relaxed);
        if first {
            self.waker.wake_by_ref();
        }
        first
    }

    pub fn may_sleep(&self, receiver: &channel::Receiver<T>) -> bool {
        self.asleep.swap(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let empty = receiver.is_empty();
        if !empty {
            self.woke();
        }
        empty
    }

    pub fn woke(&self) {
        self.asleep.swap(false, Ordering::Relaxed);
    }
}
