//! What the actor has written and the kernel has not yet taken.
//!
//! Usually that is one buffer. [`Queued`] adds the rest when it is needed: replies that wait for an
//! earlier one, pieces that are not copied, and [`Marker`]s, which are things to do when sending
//! gets to a certain byte.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::Arc;

use super::chunks::Chunks;
use super::replies::{Held, Replies, Target};
use super::streamed::StreamedWrite;
use crate::actor::ReplySlot;
use crate::arena::Id;
use crate::codec::{CodecError, Payload};
use crate::event_loop::Buffers;
use crate::net::Segment;
use crate::net::transport::Change;

/// A buffer with this much unsent is not added to, so that it is never copied to grow.
const LONGEST_TAIL: usize = 1 << 20;
/// The most pieces in one write. The system allows 1,024.
const MOST_SLICES: usize = 256;

#[derive(Default)]
pub(in crate::net) struct Output {
    /// What follows the chunks, if there are any. Borrowed from the loop while it is in use.
    bytes: Vec<u8>,
    /// How much of the first chunk, or else of `bytes`, has been sent.
    start: usize,
    /// The unsent bytes, the held ones, and those inside stages.
    level: usize,
    queued: Option<Box<Queued>>,
    target: Target,
}

/// Something that happens when the stream has been sent up to its position.
pub(in crate::net) enum Marker {
    Notice(Id),
    Change(Change),
    /// A write whose bytes come later.
    Streamed(Id),
}

pub(super) type Markers = VecDeque<(usize, Marker)>;

/// What a connection that answers inline and keeps up never needs.
#[derive(Default)]
struct Queued {
    replies: Replies,
    chunks: Chunks,
    /// Their positions count from where `sent` does.
    markers: Markers,
    sent: usize,
    /// How many of the markers are barriers.
    barriers: usize,
    /// How many of those are changes of stage.
    changes: usize,
    streamed: Option<StreamedWrite>,
    held: usize,
    staged: usize,
    /// How many of the held bytes are shared.
    held_shared: usize,
}

impl Output {
    /// Adds what `encode` appends, all or nothing, and returns its length.
    #[inline]
    pub fn append(
        &mut self,
        buffers: &mut Buffers,
        encode: impl FnOnce(&mut Vec<u8>) -> Result<(), CodecError>,
    ) -> Result<usize, CodecError> {
        let (target, held) = match self.queued.as_deref_mut() {
            Some(Queued { replies, held, .. }) => match replies.hold_write(self.target) {
                Some(slot) => (&mut slot.bytes, Some(held)),
                None => (buffers.lend(&mut self.bytes), None),
            },
            None => (buffers.lend(&mut self.bytes), None),
        };
        let before = target.len();
        encode(target).inspect_err(|_| target.truncate(before))?;
        let length = target.len() - before;
        held.into_iter().for_each(|held| *held += length);
        self.level += length;
        Ok(length)
    }

    /// Adds a payload without copying it.
    pub(super) fn share(&mut self, payload: Arc<Payload>) {
        let length = payload.bytes.len();
        self.chunks_for(length, length).share(payload);
    }

    /// Adds a segment without copying it.
    pub fn add(&mut self, segment: Segment) {
        self.chunks_for(segment.len(), 0).push(segment);
    }

    /// Counts a write of `length` bytes, and returns the chunks that it must be added to.
    fn chunks_for(&mut self, length: usize, shared: usize) -> &mut Chunks {
        let queued = self.queued.get_or_insert_default();
        self.level += length;
        let (chunks, tail) = match queued.replies.hold_write(self.target) {
            Some(Held { chunks, bytes, .. }) => {
                queued.held += length;
                queued.held_shared += shared;
                (&mut **chunks.get_or_insert_default(), bytes)
            }
            None => (&mut queued.chunks, &mut self.bytes),
        };
        chunks.seal(tail);
        chunks
    }

    #[inline]
    pub fn level(&self) -> usize {
        self.level
    }

    /// The bytes that wait for an earlier reply.
    #[inline]
    pub(super) fn held(&self) -> usize {
        self.queued.as_ref().map_or(0, |queued| queued.held)
    }

    /// The memory that it has to itself.
    pub(super) fn owned(&self) -> usize {
        self.queued.as_ref().map_or(self.level, |it| {
            it.chunks.owned() + self.bytes.len() + it.held - it.held_shared + it.staged
        })
    }

    /// Puts a marker after what has been written.
    pub fn mark(&mut self, marker: Marker) {
        let queued = self.queued.get_or_insert_default();
        queued.barriers += usize::from(marker.is_barrier());
        queued.changes += usize::from(matches!(marker, Marker::Change(_)));
        let (markers, position) = self.markers_here();
        markers.push_back((position, marker));
    }

    #[inline]
    pub(super) fn has_changes(&self) -> bool {
        self.queued.as_ref().is_some_and(|queued| queued.changes > 0)
    }

    pub(super) fn streamed(&mut self) -> &mut Option<StreamedWrite> {
        &mut self.queued.get_or_insert_default().streamed
    }

    #[inline]
    pub(super) fn current_stream(&self) -> Option<&StreamedWrite> {
        self.queued.as_ref()?.streamed.as_ref()
    }

    /// The markers that the next write's would join, and its position among them.
    fn markers_here(&mut self) -> (&mut Markers, usize) {
        let queued = self.queued.get_or_insert_default();
        match queued.replies.hold_write(self.target) {
            Some(slot) => {
                let position = slot.len();
                (&mut slot.markers, position)
            }
            None => (
                &mut queued.markers,
                queued.sent + queued.chunks.len() + self.bytes.len() - self.start,
            ),
        }
    }

    #[inline]
    pub(super) fn begin_frame(&mut self, multiplexed: bool) {
        self.target = if multiplexed { Target::Push } else { Target::Frame };
    }

    pub fn swap_target(&mut self, target: Target) -> Target {
        std::mem::replace(&mut self.target, target)
    }

    #[inline]
    pub(super) fn hold_slot(&mut self) -> Option<ReplySlot> {
        if self.target == Target::Push {
            return None;
        }
        let slot = self.queued.get_or_insert_default().replies.open(self.target);
        self.target = Target::ReplySlot(slot);
        Some(slot)
    }

    #[inline]
    pub(super) fn enter_slot(&mut self, slot: Option<ReplySlot>) {
        self.target = slot.map_or(Target::Push, Target::ReplySlot);
    }

    #[inline]
    pub(super) fn leave_slot(&mut self, buffers: &mut Buffers) {
        let (Target::ReplySlot(slot), Some(queued)) =
            (std::mem::take(&mut self.target), &mut self.queued)
        else {
            return;
        };
        let Queued { replies, chunks, markers, sent, held, held_shared, .. } = &mut **queued;
        replies.close(slot, |mut released| {
            let base = *sent + chunks.len() + self.bytes.len() - self.start;
            *held -= released.len();
            markers.extend(
                released.markers.into_iter().map(|(position, marker)| (base + position, marker)),
            );
            if let Some(earlier) = released.chunks {
                *held_shared -= earlier.shared();
                chunks.append(&mut self.bytes, *earlier);
            }
            if released.bytes.len() >= LONGEST_TAIL / 16 {
                chunks.seal(&mut self.bytes);
                chunks.seal(&mut released.bytes);
            }
            buffers.lend(&mut self.bytes).extend_from_slice(&released.bytes);
        });
    }

    /// Whether there are bytes or markers for the wire.
    #[inline]
    pub(super) fn has_work(&self) -> bool {
        self.bytes.len() > self.start
            || self
                .queued
                .as_ref()
                .is_some_and(|queued| !queued.markers.is_empty() || !queued.chunks.is_empty())
    }

    /// How much can be sent now. That stops short of a barrier.
    #[inline]
    pub(super) fn sendable(&self) -> usize {
        let Some(queued) = &self.queued else { return self.bytes.len() - self.start };
        let mut markers = queued.markers.iter().take_while(|_| queued.barriers > 0);
        match markers.find(|(_, marker)| marker.is_barrier()) {
            Some((position, _)) => position - queued.sent,
            None => queued.chunks.len() + self.bytes.len() - self.start,
        }
    }

    /// The next `length` bytes, if they are in one piece.
    #[inline]
    pub(super) fn contiguous(&self, length: usize) -> Option<&[u8]> {
        let is_whole = self.queued.as_ref().is_none_or(|queued| queued.chunks.is_empty());
        is_whole.then(|| &self.bytes[self.start..][..length])
    }

    /// The next piece, if it is in a pipe, and how much of it has been sent.
    pub(super) fn first_in_kernel(&mut self) -> Option<(&mut Segment, usize)> {
        Some((self.queued.as_mut()?.chunks.first_in_kernel()?, self.start))
    }

    /// Moves what waits for the peer into memory, so that others can have its pipes.
    pub(super) fn free_pipes(&mut self) -> io::Result<()> {
        let Some(Queued { chunks, streamed, .. }) = self.queued.as_deref_mut() else {
            return Ok(());
        };
        let piece = streamed.as_mut().map(|streamed| &mut streamed.piece);
        chunks.segments().chain(piece).try_for_each(|segment| segment.load().map(drop))
    }

    /// The first pieces of the next `length` bytes, as far as they are in memory.
    pub(super) fn slices(&self, mut length: usize) -> Vec<IoSlice<'_>> {
        let chunks = self.queued.iter().flat_map(|queued| queued.chunks.iter());
        let pieces = chunks.chain([Some(&self.bytes[..])]);
        let mut start = self.start;
        let slices = pieces.take(MOST_SLICES).map_while(|piece| {
            let piece = &piece?[std::mem::take(&mut start)..];
            let piece = &piece[..piece.len().min(length)];
            length -= piece.len();
            (!piece.is_empty()).then(|| IoSlice::new(piece))
        });
        slices.collect()
    }

    #[inline]
    pub(super) fn advance(&mut self, length: usize, buffers: &mut Buffers) {
        self.start += length;
        self.level -= length;
        if let Some(queued) = &mut self.queued {
            queued.sent += length;
            queued.chunks.drop_sent(&mut self.start, buffers);
        }
    }

    /// The next marker that the stream has been sent up to.
    #[inline]
    pub(super) fn pass_marker(&mut self) -> Option<Marker> {
        let queued = self.queued.as_deref_mut()?;
        let (_, marker) = queued.markers.pop_front_if(|(position, _)| *position <= queued.sent)?;
        queued.barriers -= usize::from(marker.is_barrier());
        queued.changes -= usize::from(matches!(marker, Marker::Change(_)));
        Some(marker)
    }

    /// Ends a flush that left `staged` bytes in the stages.
    #[inline]
    pub(super) fn settle(&mut self, staged: usize, buffers: &mut Buffers) {
        let in_tail = self.queued.as_ref().is_none_or(|queued| queued.chunks.is_empty());
        let sent = if in_tail { self.start } else { 0 };
        if sent == self.bytes.len() {
            self.start -= sent;
            buffers.give(std::mem::take(&mut self.bytes));
        } else if self.bytes.len() - sent > LONGEST_TAIL {
            self.queued.get_or_insert_default().chunks.seal(&mut self.bytes);
        } else if sent > self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.start));
            // A trickle must not pin the buffer of a past flood.
            self.bytes.shrink_to(LONGEST_TAIL.max(4 * self.bytes.len()));
        }
        if staged > 0 || self.queued.is_some() {
            let queued = self.queued.get_or_insert_default();
            self.level = self.level + staged - std::mem::replace(&mut queued.staged, staged);
        }
    }

    /// No more is written. After a panic, this drops held replies and any half-encoded frame.
    pub(super) fn seal(&mut self) {
        self.enter_slot(None);
        let elsewhere = self.queued.as_mut().map_or(0, |queued| {
            self.level -= std::mem::take(&mut queued.held);
            (queued.replies, queued.held_shared) = (Replies::default(), 0);
            let is_change = |(_, marker): &&(usize, Marker)| matches!(marker, Marker::Change(_));
            if queued.changes > 0 {
                queued.changes = queued.markers.iter().filter(is_change).count();
            }
            queued.staged + queued.chunks.len()
        });
        self.bytes.truncate(self.start + self.level - elsewhere);
    }

    pub(super) fn trim(&mut self) {
        let idle = self.level == 0 && !self.has_work() && !self.is_streaming();
        self.queued.take_if(|queued| idle && queued.replies.is_empty());
    }
}

impl Marker {
    /// Whether it must be passed before later bytes are sent.
    fn is_barrier(&self) -> bool {
        matches!(self, Self::Change(_) | Self::Streamed(_))
    }
}
