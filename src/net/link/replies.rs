//! Keeps replies in the order of their frames.
//!
//! A frame that begins a job, ask or task gets a *slot*, which stays open until all of those have
//! finished. Only the first slot's writes go to the output. If frame 2's job ends before frame 1's,
//! its reply is held here until slot 1 closes.

use std::collections::VecDeque;

use super::chunks::Chunks;
use super::output::Markers;
use crate::actor::ReplySlot;

/// Whose writes are being made.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::net) enum Target {
    #[default]
    Push,
    /// A frame that has begun no request yet.
    Frame,
    ReplySlot(ReplySlot),
}

#[derive(Default)]
pub(super) struct Replies {
    /// For each slot, its requests that have no outcome yet. The first always has some.
    slots: VecDeque<u32>,
    first: ReplySlot,
    /// For each slot from the second, as far as the last that has a held write.
    held: VecDeque<Held>,
}

#[derive(Default)]
pub(super) struct Held {
    pub chunks: Option<Box<Chunks>>,
    pub bytes: Vec<u8>,
    pub markers: Markers,
}

impl Held {
    pub fn len(&self) -> usize {
        self.chunks.as_ref().map_or(0, |chunks| chunks.len()) + self.bytes.len()
    }
}

impl Replies {
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Where a write must wait, or `None` if it can go to the wire.
    #[inline]
    pub fn hold_write(&mut self, target: Target) -> Option<&mut Held> {
        let index = match target {
            Target::Push => self.held.len(),
            Target::Frame if self.slots.is_empty() => 0,
            Target::Frame => self.last_closed(),
            Target::ReplySlot(slot) => slot.wrapping_sub(self.first) as usize,
        };
        if index == 0 {
            return None;
        }
        if self.held.len() < index {
            self.held.resize_with(index, Held::default);
        }
        self.held.get_mut(index - 1)
    }

    /// Keeps the slot of `target` open for one more request.
    #[inline]
    pub fn open(&mut self, target: Target) -> ReplySlot {
        let index = match target {
            Target::ReplySlot(slot) => slot.wrapping_sub(self.first) as usize,
            _ => self.last_closed(),
        };
        self.slots[index] += 1;
        self.first.wrapping_add(index as u32)
    }

    /// One request of `slot` is done. Passes on whatever that lets out, in order.
    #[inline]
    pub fn close(&mut self, slot: ReplySlot, mut release: impl FnMut(Held)) {
        self.slots[slot.wrapping_sub(self.first) as usize] -= 1;
        while self.slots.pop_front_if(|open| *open == 0).is_some() {
            self.first = self.first.wrapping_add(1);
            if let Some(next) = self.held.pop_front() {
                release(next);
            }
        }
    }

    /// Frames that are answered at once share a slot, so that slots follow requests in flight.
    #[inline]
    fn last_closed(&mut self) -> usize {
        if self.slots.back().is_none_or(|open| *open > 0) {
            self.slots.push_back(0);
        }
        self.slots.len() - 1
    }
}
