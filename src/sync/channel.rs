//! A stand-in for flume's channel in the loom models, since loom cannot see flume's own lock.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::Lock;

pub(crate) struct Sender<T>(Weak<Lock<VecDeque<T>>>);

pub(crate) struct Receiver<T>(Arc<Lock<VecDeque<T>>>);

pub(crate) fn unbounded<T>() -> (Sender<T>, Receiver<T>) {
    let queue = Arc::new(Lock::new(VecDeque::new()));
    (Sender(Arc::downgrade(&queue)), Receiver(queue))
}

impl<T> Sender<T> {
    pub fn send(&self, item: T) -> Result<(), T> {
        let Some(queue) = self.0.upgrade() else { return Err(item) };
        queue.lock().push_back(item);
        Ok(())
    }
}

impl<T> Receiver<T> {
    pub fn len(&self) -> usize {
        self.0.lock().len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn try_iter(&self) -> impl Iterator<Item = T> {
        std::iter::from_fn(|| self.0.lock().pop_front())
    }
}
