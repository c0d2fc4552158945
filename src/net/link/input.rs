//! Input that has been read but not delivered, such as half a line, and the end or error behind it.

use std::io;
use std::sync::Arc;

use crate::event_loop::{Identity, LoopLocal};
use crate::pressure::{Origin, ReadPause, Reason, Tag, thread_context};

#[derive(Default)]
pub(in crate::net) struct Input {
    /// Absent while nothing waits, so that an idle connection pays one word.
    waiting: Option<Box<Waiting>>,
    /// Bytes that the codec has taken towards its next frame.
    pub(super) weight: u32,
    /// The codec has not yet said that it needs more.
    pub(super) unscanned: bool,
    pub(super) end: End,
    /// Frames are being delivered.
    pub(super) delivering: bool,
    /// How many of the frames delivered have had no answer, as far as writes show. It saturates.
    pub(super) unanswered_count: u8,
}

#[derive(Default)]
struct Waiting {
    /// A frame is incomplete, or delivery was cut short.
    bytes: Vec<u8>,
    /// The socket's failure, which is delivered after what had arrived.
    failure: Option<Arc<io::Error>>,
    /// From `pause_reading`.
    pause: Option<ReadPause>,
}

/// How far the end of the stream has got.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum End {
    #[default]
    Open,
    Read,
    Reported,
}

impl Input {
    pub fn pause(&mut self, identity: &Identity) {
        let pause = &mut self.waiting.get_or_insert_default().pause;
        pause.get_or_insert_with(|| {
            ReadPause::new(identity.origin(), identity.queue_info(Reason::Manual))
        });
    }

    pub fn resume(&mut self) {
        self.waiting.iter_mut().for_each(|waiting| waiting.pause = None);
        self.tidy();
    }

    pub(super) fn fail(&mut self, error: io::Error) {
        self.waiting.get_or_insert_default().failure.get_or_insert(Arc::new(error));
    }

    #[inline]
    pub(super) fn failure(&self) -> Option<&Arc<io::Error>> {
        self.waiting.as_ref()?.failure.as_ref()
    }

    /// Counts a write. One that a frame's own callback makes answers all frames so far. Any other
    /// answers one, unless a timer, a publish or the actor by itself has caused it.
    #[inline]
    pub fn record_write(&mut self, identity: &Identity) {
        if self.delivering {
            self.unanswered_count = 0;
        } else if self.unanswered_count > 0 {
            let is_push = |origin: &Origin| {
                origin.has_tag(Tag::Timer)
                    || origin.has_tag(Tag::FanOut)
                    || origin.id() == identity.own.id()
            };
            self.unanswered_count -= u8::from(!thread_context::with(|send| is_push(send.origin)));
        }
    }

    /// Whether there is something to deliver without reading.
    #[inline]
    pub(super) fn has_pending_input(&self) -> bool {
        self.unscanned || self.end == End::Read
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.waiting.as_ref().map_or(0, |waiting| waiting.bytes.len())
    }

    pub(super) fn take(&mut self) -> Vec<u8> {
        self.waiting.as_mut().map(|waiting| std::mem::take(&mut waiting.bytes)).unwrap_or_default()
    }

    #[inline]
    pub(super) fn put(&mut self, bytes: Vec<u8>) {
        if !bytes.is_empty() {
            self.waiting.get_or_insert_default().bytes = bytes;
        }
        self.tidy();
    }

    /// Takes `buffer` back, of which the last `left` bytes are still needed.
    pub(super) fn keep(&mut self, mut buffer: Vec<u8>, left: usize, local: &mut LoopLocal) {
        let used = buffer.len() - left;
        // A few bytes must not pin the buffer of a large frame.
        if left <= buffer.capacity() / 4 && used > 0 {
            self.put(buffer[used..].to_vec());
            local.buffers.give_large(buffer);
        } else {
            buffer.drain(..used);
            self.put(buffer);
        }
    }

    /// Adds newly read bytes to those that are kept.
    pub(super) fn extend(&mut self, bytes: &[u8], local: &mut LoopLocal) {
        let kept = &mut self.waiting.get_or_insert_default().bytes;
        local.buffers.grow(kept, bytes.len());
        kept.extend_from_slice(bytes);
    }

    /// No more frames are delivered.
    pub(super) fn discard(&mut self, local: &mut LoopLocal) {
        local.buffers.give_large(self.take());
        *self = Self { end: self.end, ..Self::default() };
    }

    #[inline]
    fn tidy(&mut self) {
        self.waiting
            .take_if(|it| it.bytes.is_empty() && it.failure.is_none() && it.pause.is_none());
    }
}
