//! How many requests a connection with ordered replies may have in flight. Each may come back as a
//! large reply that has to wait, so the number starts at 16.
//! It grows by one with each reply, and shrinks if that many would pass 1 MiB.

use super::Actor;
use crate::event_loop::Identity;
use crate::limits::{Capacity, Marks};

const FIRST: usize = 16;
/// Enough to keep a pipeline moving.
const LEAST: usize = 4;

/// Zero until the first outcome.
#[derive(Clone, Copy, Default)]
pub(super) struct Window(usize);

impl Window {
    #[inline]
    pub fn capacity<A: Actor>(self, identity: &Identity) -> Capacity {
        let capacity = identity.limits.requests;
        let Marks { low, high, hard } = capacity.items;
        match self.size(high) {
            size if size >= high || !A::ORDERS_REPLIES => capacity,
            size => {
                Capacity { items: Marks { low: low.min(size / 4), high: size, hard }, ..capacity }
            }
        }
    }

    /// An outcome has written `reply` bytes.
    #[inline]
    pub fn adjust(&mut self, reply: usize, capacity: &Capacity) {
        self.0 = capacity.items.high.min(self.size(capacity.items.high).saturating_add(1));
        self.fit(reply, capacity);
    }

    /// Narrows it, if need be, for replies of this size.
    #[inline]
    pub fn fit(&mut self, reply: usize, capacity: &Capacity) {
        if reply.saturating_mul(self.size(capacity.items.high)) > capacity.bytes.high {
            self.0 = LEAST.max(capacity.bytes.high / reply);
        }
    }

    #[inline]
    fn size(self, high: usize) -> usize {
        if self.0 == 0 { FIRST.max(high / 8) } else { self.0 }
    }
}
