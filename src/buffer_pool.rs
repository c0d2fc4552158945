//! Spare byte buffers. Fresh memory costs a page fault for each page.

use std::sync::Arc;

use crate::sync::QuickLock;

/// One read, and the cap on a socket's share of a turn. Any datagram fits.
pub(crate) const BLOCK_SIZE: usize = 64 * 1024;
/// The most that one pool keeps.
const MAX_CAPACITY: usize = 8 * 1024 * 1024;

#[derive(Default)]
pub(crate) struct BufferPool {
    buffers: Vec<Vec<u8>>,
    capacity: usize,
    /// Since the last trim: how many buffers, from the bottom, were never taken.
    unused_count: usize,
    /// Since the last trim: the greatest length of a buffer that came back.
    max_length: usize,
}

/// Buffers with a capacity of `BLOCK_SIZE`, which a loop's streams can borrow on any thread.
#[derive(Clone, Default)]
pub(crate) struct BlockPool(Arc<QuickLock<BufferPool>>);

impl BufferPool {
    /// An empty buffer.
    pub fn take(&mut self) -> Vec<u8> {
        let mut buffer = self.take_with_contents();
        buffer.clear();
        buffer
    }

    pub fn give(&mut self, buffer: Vec<u8>) {
        if buffer.capacity() > 0 && self.capacity + buffer.capacity() <= MAX_CAPACITY {
            self.max_length = self.max_length.max(buffer.len());
            self.capacity += buffer.capacity();
            self.buffers.push(buffer);
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Frees the buffers that have been unused, or far too large, since the last call.
    pub fn trim(&mut self) {
        let largest = BLOCK_SIZE.max(4 * std::mem::take(&mut self.max_length));
        self.buffers.drain(..self.unused_count);
        self.buffers.retain(|buffer| buffer.capacity() <= largest);
        self.capacity = self.buffers.iter().map(Vec::capacity).sum();
        self.unused_count = self.buffers.len();
    }

    fn take_with_contents(&mut self) -> Vec<u8> {
        let buffer = self.buffers.pop().unwrap_or_default();
        self.capacity -= buffer.capacity();
        self.unused_count = self.unused_count.min(self.buffers.len());
        buffer
    }
}

impl BlockPool {
    /// The block keeps its old contents, so that a read into it need not zero them first.
    pub fn take(&self) -> Vec<u8> {
        let block = self.0.lock().take_with_contents();
        if block.capacity() > 0 { block } else { Vec::with_capacity(BLOCK_SIZE) }
    }

    /// Keeps `buffer` if it is a block.
    #[cfg(feature = "tokio")]
    #[inline]
    pub fn give(&self, buffer: Vec<u8>) {
        if buffer.capacity() == BLOCK_SIZE {
            self.0.lock().give(buffer);
        }
    }

    pub fn capacity(&self) -> usize {
        if cfg!(feature = "tokio") { self.0.lock().capacity } else { 0 }
    }

    pub fn trim(&self) {
        self.0.lock().trim();
    }
}
