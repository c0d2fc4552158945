//! Waiting for an origin to resume, from a future or a thread.

use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Poll, Waker};

use super::Origin;

/// Identifies a waiter in an origin's list. Waiters are woken in the order of their keys.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WaiterKey {
    /// The actor that reads the origin's socket.
    Socket,
    /// An actor that produces for the origin, by the number of its loop and its key there.
    Actor(u32, u64),
    /// A [`ResumeWaiter`], by order of creation.
    Future(u64),
}

/// Dropping it removes its waker from the origin, so an abandoned wait leaves nothing behind.
pub(crate) struct ResumeWaiter {
    origin: Origin,
    key: WaiterKey,
}

impl ResumeWaiter {
    pub fn new(origin: &Origin) -> Self {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        let key = WaiterKey::Future(NEXT_NUMBER.fetch_add(1, Ordering::Relaxed));
        Self { origin: origin.clone(), key }
    }

    /// Ready once the origin is not paused.
    pub fn poll(&self, waker: &Waker) -> Poll<()> {
        self.origin.remove_waiter(self.key);
        let waker = waker.clone();
        if self.origin.add_waiter(self.key, || waker) { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl Drop for ResumeWaiter {
    fn drop(&mut self) {
        self.origin.remove_waiter(self.key);
    }
}

impl Origin {
    /// Waits until it is not paused, or until `is_closed` returns true after a wake.
    pub async fn wait_until_resumed(&self, is_closed: impl Fn() -> bool) {
        if self.is_paused() {
            let waiter = ResumeWaiter::new(self);
            std::future::poll_fn(|cx| match waiter.poll(cx.waker()) {
                Poll::Pending if !is_closed() => Poll::Pending,
                _ => Poll::Ready(()),
            })
            .await;
        }
    }
}
