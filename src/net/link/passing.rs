//! Reading for a [`Passthrough`] codec: into a pipe if that pays, and otherwise into memory.

use std::any::Any;

use super::{ConnectionIo, Link};
use crate::actor::State;
use crate::codec::Codec;
use crate::driver::attempt;
use crate::event_loop::LoopLocal;
use crate::net::segment::LARGE;
use crate::net::{Connection, Passthrough, Segment};
use crate::pressure;

impl<K: Codec> ConnectionIo<K> {
    /// Reads once and leaves that with the codec. Returns `None` at once for any other codec, and
    /// otherwise whether there is something to deliver.
    #[inline]
    pub(super) fn read_segment<C: Connection>(
        &mut self,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) -> Option<bool> {
        let codec = (&mut self.codec as &mut dyn Any).downcast_mut::<Passthrough>()?;
        if codec.skips_read {
            codec.next = Some(Segment::memory(Vec::new()));
            return Some(true);
        }
        let spliced = if codec.is_bulk { self.link.splice(state, local) } else { None };
        codec.next =
            spliced.or_else(|| self.link.read_into_memory(codec.reads_blocks, state, local));
        if let Some(segment) = &codec.next {
            codec.is_bulk = segment.len() >= LARGE && !codec.reads_blocks;
            self.link.input.weight = pressure::weight(segment.len());
        }
        Some(codec.next.is_some())
    }
}

impl Link {
    fn splice<C: Connection>(
        &mut self,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) -> Option<Segment> {
        // Unlike a read, a splice never gets past urgent data.
        if self.saw_hangup_or_urgent || !self.transport.can_splice() {
            return None;
        }
        let mut pipe = local.buffers.pipes.take()?;
        // An output may pass its high watermark by one segment, so that should be no larger.
        let most = state.identity().limits.output.high.max(LARGE);
        match attempt(|| self.transport.read_into(&mut pipe, most)) {
            // A short splice may only have filled the pipe's slots, so the socket stays readable.
            Ok(Some(1..)) => {
                self.received(state, local);
                return Some(Segment::kernel(pipe));
            }
            Ok(Some(0)) => {}
            Ok(None) => self.intake.readable = false,
            Err(error) => {
                self.intake.readable = false;
                state.end(error);
            }
        }
        None
    }

    fn read_into_memory<C: Connection>(
        &mut self,
        reads_blocks: bool,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) -> Option<Segment> {
        if !self.intake.readable {
            return None;
        }
        let mut scratch = local.buffers.take_scratch();
        let length = self.fill(&mut scratch, state, local).filter(|length| *length > 0);
        let segment = length.map(|length| {
            if length >= LARGE && reads_blocks {
                scratch.truncate(length);
                let block = std::mem::replace(&mut scratch, local.buffers.blocks.take());
                return Segment::memory(block);
            }
            let mut bytes = Vec::new();
            if length >= LARGE {
                // Fresh memory of this size costs page faults. A far larger spare would be pinned.
                local.buffers.lend(&mut bytes).shrink_to(scratch.len());
            }
            bytes.extend_from_slice(&scratch[..length]);
            Segment::memory(bytes)
        });
        local.buffers.return_scratch(scratch);
        segment
    }
}
