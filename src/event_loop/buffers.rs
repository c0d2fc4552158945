//! The buffers that a loop lends to its sockets, so that an idle one holds none.

use crate::buffer_pool::{BLOCK_SIZE, BlockPool, BufferPool};
use crate::driver::os::Pipes;

#[derive(Default)]
pub(crate) struct Buffers {
    scratch: Vec<u8>,
    output: BufferPool,
    /// For frames that span reads. Fresh memory of that size costs a page fault per page.
    large: BufferPool,
    pub blocks: BlockPool,
    pub pipes: Pipes,
}

impl Buffers {
    /// The buffer to read into. A panic may lose it, and then a new one is made.
    #[inline]
    pub fn take_scratch(&mut self) -> Vec<u8> {
        let mut scratch = std::mem::take(&mut self.scratch);
        if scratch.len() < BLOCK_SIZE {
            scratch.resize(BLOCK_SIZE, 0);
        }
        scratch
    }

    #[inline]
    pub fn return_scratch(&mut self, scratch: Vec<u8>) {
        self.scratch = scratch;
    }

    /// Fills `output` with a spare if it has no memory.
    #[inline]
    pub fn lend<'a>(&mut self, output: &'a mut Vec<u8>) -> &'a mut Vec<u8> {
        if output.capacity() == 0 {
            *output = self.output.take();
        }
        output
    }

    #[inline]
    pub fn give(&mut self, output: Vec<u8>) {
        self.output.give(output);
    }

    /// Makes room for `more` bytes of input, in a spare if the input is growing large.
    pub fn grow(&mut self, input: &mut Vec<u8>, more: usize) {
        if input.len() + more > BLOCK_SIZE && input.capacity() <= BLOCK_SIZE {
            let mut large = self.large.take();
            large.reserve(input.len() + more);
            large.extend_from_slice(input);
            *input = large;
        }
    }

    pub fn give_large(&mut self, input: Vec<u8>) {
        if input.capacity() > BLOCK_SIZE {
            self.large.give(input);
        }
    }

    /// A little is not worth the timeout that a trim puts on every poll until then.
    pub(super) fn is_worth_trimming(&self) -> bool {
        self.output.capacity() + self.large.capacity() + self.blocks.capacity() > BLOCK_SIZE
            || self.pipes.is_used()
    }

    /// Frees the spares that the traffic since the last call did not need.
    pub(super) fn trim(&mut self) {
        self.output.trim();
        self.large.trim();
        self.blocks.trim();
        self.pipes = Pipes::default();
    }
}
