//! Output that is kept in separate pieces to avoid copying it into one buffer.
//!
//! A piece is a payload that many connections share, a segment from another socket, or an earlier
//! buffer of this connection's own.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::codec::Payload;
use crate::event_loop::Buffers;
use crate::net::Segment;
use crate::net::segment::LARGE;

/// The pieces that come before a buffer which is still being written, its *tail*.
#[derive(Default)]
pub(super) struct Chunks {
    list: VecDeque<Chunk>,
    own: VecDeque<Segment>,
    len: usize,
    /// How many of those bytes are shared.
    shared: usize,
}

/// One word, since a slow client lists thousands.
enum Chunk {
    Shared(Arc<Payload>),
    /// Stands for the next segment in `own`.
    Own,
}

impl Chunks {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn shared(&self) -> usize {
        self.shared
    }

    /// The memory that it has to itself, in pipes too.
    pub fn owned(&self) -> usize {
        let overhead = self.list.len() * size_of::<Chunk>() + self.own.len() * size_of::<Segment>();
        self.len - self.shared + overhead
    }

    /// The bytes of each piece, or `None` for one that is in a pipe.
    pub fn iter(&self) -> impl Iterator<Item = Option<&[u8]>> {
        let mut own = self.own.iter();
        self.list.iter().map(move |chunk| match chunk {
            Chunk::Shared(payload) => Some(&payload.bytes[..]),
            Chunk::Own => own.next()?.bytes(),
        })
    }

    pub fn first_in_kernel(&mut self) -> Option<&mut Segment> {
        let is_first = matches!(self.list.front(), Some(Chunk::Own));
        self.own.front_mut().filter(|segment| is_first && segment.bytes().is_none())
    }

    pub fn segments(&mut self) -> impl Iterator<Item = &mut Segment> {
        self.own.iter_mut()
    }

    /// Makes what is in `tail` the last piece. A small or roomy buffer is copied, and stays in use.
    pub fn seal(&mut self, tail: &mut Vec<u8>) {
        let is_tight = tail.len() >= LARGE.max(tail.capacity() / 2);
        let bytes =
            if is_tight { std::mem::take(tail) } else { tail.drain(..).as_slice().to_vec() };
        if !bytes.is_empty() {
            self.push(Segment::memory(bytes));
        }
    }

    pub fn push(&mut self, segment: Segment) {
        self.len += segment.len();
        self.list.push_back(Chunk::Own);
        self.own.push_back(segment);
    }

    pub fn share(&mut self, payload: Arc<Payload>) {
        self.len += payload.bytes.len();
        self.shared += payload.bytes.len();
        self.list.push_back(Chunk::Shared(payload));
    }

    pub fn append(&mut self, tail: &mut Vec<u8>, later: Chunks) {
        self.seal(tail);
        self.list.extend(later.list);
        self.own.extend(later.own);
        (self.len, self.shared) = (self.len + later.len, self.shared + later.shared);
    }

    /// Drops the pieces that lie wholly before `start`, and moves that back by their length.
    pub fn drop_sent(&mut self, start: &mut usize, buffers: &mut Buffers) {
        while let Some(length) = self.first_len().filter(|length| length <= start) {
            (*start, self.len) = (*start - length, self.len - length);
            if let Some(Chunk::Shared(_)) = self.list.pop_front() {
                self.shared -= length;
            } else if let Some(segment) = self.own.pop_front().filter(|_| length >= LARGE) {
                buffers.give(segment.into_buffer());
            }
        }
        if self.list.capacity() > 4 * self.list.len() + 64 {
            self.list.shrink_to(2 * self.list.len());
            self.own.shrink_to(2 * self.own.len());
        }
    }

    fn first_len(&self) -> Option<usize> {
        match self.list.front()? {
            Chunk::Shared(payload) => Some(payload.bytes.len()),
            Chunk::Own => self.own.front().map(Segment::len),
        }
    }
}
