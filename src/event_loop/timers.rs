//! Deadlines in order. Cancelling leaves a stale entry in the heap, to be swept in bulk.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::arena::{Arena, Id};
use crate::driver::Time;

pub(super) struct Timers<T> {
    live: Arena<T>,
    /// The count in the middle keeps equal deadlines in the order set.
    heap: BinaryHeap<Reverse<(Time, u64, Id)>>,
    count: u64,
}

impl<T> Default for Timers<T> {
    fn default() -> Self {
        Self { live: Arena::default(), heap: BinaryHeap::new(), count: 0 }
    }
}

impl<T> Timers<T> {
    pub fn len(&self) -> usize {
        self.live.len()
    }

    pub fn insert(&mut self, deadline: Time, value: T) -> Id {
        let id = self.live.insert(value);
        self.count += 1;
        self.heap.push(Reverse((deadline, self.count, id)));
        id
    }

    pub fn cancel(&mut self, id: Id) {
        self.live.remove(id);
        if self.heap.len() > 2 * self.live.len() + 64 {
            self.heap.retain(|Reverse((.., id))| self.live.contains(*id));
            self.shrink();
        }
    }

    pub fn next(&mut self) -> Time {
        while let Some(&Reverse((deadline, _, id))) = self.heap.peek() {
            if self.live.contains(id) {
                return deadline;
            }
            self.heap.pop();
        }
        Time::NEVER
    }

    pub fn pop(&mut self, now: Time) -> Option<(Time, T)> {
        if self.next() > now {
            return None;
        }
        let Reverse((deadline, _, id)) = self.heap.pop()?;
        self.shrink();
        Some((deadline, self.live.remove(id)?))
    }

    fn shrink(&mut self) {
        if self.heap.capacity() > 8 * self.heap.len() + 1024 {
            self.heap.shrink_to(2 * self.heap.len() + 256);
        }
    }
}
