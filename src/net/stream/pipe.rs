//! The state that a stream shares with its connection.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::mem;
use std::sync::Arc;
use std::task::{Poll, Waker};

use tokio::io::ReadBuf;

use super::lease;
use super::pump::Pump;
use crate::actor::Context;
use crate::buffer_pool::{BLOCK_SIZE, BlockPool};
use crate::driver::Address;
use crate::error::Exit;
use crate::net::segment::LARGE;
use crate::sync::{QuickGuard, QuickLock};

/// With this many unread bytes, the socket pauses.
const MAX_UNREAD_BYTES: usize = 2 * BLOCK_SIZE;
/// From this length on, a system call of its own costs a write less than being copied.
pub(super) const MIN_DIRECT_WRITE: usize = 32 * 1024;
/// Small reads or writes are collected in an allocation of up to this size, and more in a block.
const SMALL_BUFFER_SIZE: usize = 4096;
/// An empty output keeps no more memory than this.
const MAX_IDLE_CAPACITY: usize = 1024;
/// Buffered bytes are reported to the memory budget in multiples of this.
const BUDGET_GRANULARITY: usize = 16 * 1024;

pub(super) type Call = Box<dyn FnOnce(&mut Pump, &mut Context<'_, Pump>) + Send>;

#[derive(Clone, Default)]
pub(super) struct SharedPipe(Arc<QuickLock<Pipe>>);

#[derive(Default)]
pub(super) struct Pipe {
    input: VecDeque<Vec<u8>>,
    /// How much of the first buffer in `input` has been read.
    read_offset: usize,
    unread_bytes: usize,
    /// At most `BLOCK_SIZE` bytes that the connection has not taken.
    pub output: Vec<u8>,
    /// The connection may hold output that the kernel does not have.
    pub is_unflushed: bool,
    /// `None` until the connection has started.
    pub blocks: Option<BlockPool>,

    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
    pub pump: Option<Waker>,
    pub is_pump_due: bool,

    // Set by the connection.
    /// `None` if the peer had reset the connection before that started.
    pub peer_address: Option<Address>,
    pub is_input_paused: bool,
    /// Why no more input will come. `PeerClosed` is the end of the stream.
    pub input_end: Option<Exit>,
    /// Why no more writes are accepted.
    pub output_end: Option<Exit>,
    pub is_shutting_down: bool,
    pub has_ended: bool,
    /// The value of `buffered_bytes` that the memory budget has.
    pub reported_bytes: usize,

    // Set by the stream and its handles.
    pub is_flush_requested: bool,
    pub is_write_shut: bool,
    pub is_dropped: bool,
    /// Present while there is a `ShutdownNotice`.
    pub notice: Option<Waker>,
    pub calls: Vec<Call>,
    /// The sum of the live `MemoryCharge`s.
    pub charged_bytes: usize,
}

impl SharedPipe {
    #[inline]
    pub fn lock(&self) -> QuickGuard<'_, Pipe> {
        self.0.lock()
    }

    /// Calls `update`, and then wakes the pump if that has left it work.
    #[inline]
    pub fn update<R>(&self, update: impl FnOnce(&mut Pipe) -> R) -> R {
        let mut pipe = self.lock();
        let result = update(&mut pipe);
        let pump = if !pipe.is_pump_due && pipe.needs_pump() { pipe.schedule_pump() } else { None };
        drop(pipe);
        wake(pump);
        result
    }

    /// Calls `update`, and then wakes the pump.
    pub fn notify_pump(&self, update: impl FnOnce(&mut Pipe)) {
        wake(self.update(|pipe| {
            update(pipe);
            pipe.schedule_pump()
        }));
    }

    pub fn end_input(&self, exit: &Exit) {
        let mut pipe = self.lock();
        pipe.input_end.get_or_insert_with(|| exit.clone());
        let reader = pipe.reader.take();
        drop(pipe);
        wake(reader);
    }

    /// Refuses further writes. A failure replaces a clean `exit`, so that a flush reports it.
    pub fn end_output(&self, exit: &Exit) {
        let mut pipe = self.lock();
        pipe.output_end.take_if(|earlier| earlier.is_clean() && !exit.is_clean());
        pipe.output_end.get_or_insert_with(|| exit.clone());
        let writer = pipe.writer.take();
        drop(pipe);
        wake(writer);
    }

    /// Records that the connection has ended, and fails whatever waits for it.
    pub fn end(&self, exit: &Exit) {
        let mut pipe = self.lock();
        pipe.has_ended = true;
        let unused = (mem::take(&mut pipe.calls), pipe.pump.take());
        drop(pipe);
        drop(unused);
        self.end_input(exit);
        self.end_output(exit);
    }
}

impl Pipe {
    /// Adds `bytes` to the input. They are copied only if the last buffer has room for them.
    #[inline]
    pub fn push_input(&mut self, bytes: Vec<u8>) {
        self.unread_bytes += bytes.len();
        match self.input.back_mut() {
            Some(last) if last.len() + bytes.len() <= last.capacity().max(SMALL_BUFFER_SIZE) => {
                last.extend_from_slice(&bytes);
                self.recycle(bytes);
            }
            _ => self.input.push_back(bytes),
        }
    }

    #[inline]
    pub fn poll_read(&mut self, buffer: &mut ReadBuf<'_>, waker: &Waker) -> Poll<io::Result<()>> {
        if self.unread_bytes == 0 {
            if buffer.remaining() >= LARGE && lease::read(self, buffer) {
                return Poll::Ready(Ok(()));
            }
            return match &self.input_end {
                Some(Exit::PeerClosed) => Poll::Ready(Ok(())),
                Some(exit) => Poll::Ready(Err(to_io_error(exit))),
                None => register(&mut self.reader, waker),
            };
        }
        while buffer.remaining() > 0
            && let Some(first) = self.input.front()
        {
            let length = (first.len() - self.read_offset).min(buffer.remaining());
            buffer.put_slice(&first[self.read_offset..][..length]);
            self.read_offset += length;
            self.unread_bytes -= length;
            if let Some(first) = self.input.pop_front_if(|first| first.len() == self.read_offset) {
                self.read_offset = 0;
                self.recycle(first);
            }
        }
        Poll::Ready(Ok(()))
    }

    #[inline]
    pub fn poll_write(&mut self, slices: &[IoSlice<'_>], waker: &Waker) -> Poll<io::Result<usize>> {
        if let Some(exit) = &self.output_end {
            return Poll::Ready(Err(to_io_error(exit)));
        } else if self.is_write_shut {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        }
        let length = slices.iter().fold(0, |sum: usize, slice| sum.saturating_add(slice.len()));
        if length >= MIN_DIRECT_WRITE || self.output.len() == BLOCK_SIZE {
            self.send_output();
        }
        if length >= MIN_DIRECT_WRITE
            && self.output.is_empty()
            && let Some(written) = lease::write(self, slices)
        {
            self.is_unflushed = true;
            return Poll::Ready(Ok(written));
        }
        if self.output.len() == BLOCK_SIZE {
            return register(&mut self.writer, waker);
        }
        let accepted = length.min(BLOCK_SIZE - self.output.len());
        self.reserve_output(accepted);
        for slice in slices {
            self.output
                .extend_from_slice(&slice[..slice.len().min(BLOCK_SIZE - self.output.len())]);
        }
        Poll::Ready(Ok(accepted))
    }

    #[inline]
    pub fn poll_flush(&mut self, waker: &Waker) -> Poll<io::Result<()>> {
        self.send_output();
        // Only the pump can end the stream.
        if self.is_unflushed && !self.is_write_shut {
            self.is_unflushed = !lease::flush(self);
        }
        match &self.output_end {
            Some(exit) if !exit.is_clean() => Poll::Ready(Err(to_io_error(exit))),
            _ if self.output.is_empty() && !self.is_unflushed => Poll::Ready(Ok(())),
            Some(exit) if self.has_ended => Poll::Ready(Err(to_io_error(exit))),
            _ => {
                self.is_flush_requested = true;
                register(&mut self.writer, waker)
            }
        }
    }

    /// Writes as much of `output` as the lease, if there is one, accepts.
    #[inline]
    pub fn send_output(&mut self) {
        while !self.output.is_empty()
            && let Some(written) = lease::write(self, &[IoSlice::new(&self.output)])
        {
            self.output.drain(..written);
            self.is_unflushed = true;
        }
    }

    /// The memory that counts against the budget.
    #[inline]
    pub fn buffered_bytes(&self) -> usize {
        let bytes = self.unread_bytes + self.output.len() + self.charged_bytes;
        bytes - bytes % BUDGET_GRANULARITY
    }

    #[inline]
    pub fn recycle(&self, buffer: Vec<u8>) {
        if let Some(blocks) = &self.blocks {
            blocks.give(buffer);
        }
    }

    #[inline]
    pub fn should_pause_input(&self) -> bool {
        let limit = if self.is_input_paused { 1 } else { MAX_UNREAD_BYTES };
        self.unread_bytes >= limit && !self.is_dropped
    }

    #[inline]
    pub fn needs_pump(&self) -> bool {
        !self.output.is_empty()
            || self.output.capacity() > MAX_IDLE_CAPACITY
            || self.is_flush_requested
            || self.is_input_paused != self.should_pause_input()
            || self.buffered_bytes() != self.reported_bytes
    }

    /// Empties `output`, and gives its memory back unless that is small.
    #[inline]
    pub fn clear_output(&mut self) {
        if self.output.capacity() > MAX_IDLE_CAPACITY {
            let output = mem::take(&mut self.output);
            self.recycle(output);
        }
        self.output.clear();
    }

    #[inline]
    fn reserve_output(&mut self, additional: usize) {
        if self.output.len() + additional > self.output.capacity().max(SMALL_BUFFER_SIZE)
            && let Some(blocks) = &self.blocks
        {
            let mut block = blocks.take();
            block.clone_from(&self.output);
            self.output = block;
        }
    }

    /// Returns the waker to call, unless the pump is already due to run.
    fn schedule_pump(&mut self) -> Option<Waker> {
        if mem::replace(&mut self.is_pump_due, true) { None } else { self.pump.clone() }
    }
}

#[inline]
pub(super) fn wake(waker: Option<Waker>) {
    if let Some(waker) = waker {
        waker.wake();
    }
}

/// Stores `waker` in `slot`, and returns `Pending`.
#[inline]
pub(super) fn register<T>(slot: &mut Option<Waker>, waker: &Waker) -> Poll<T> {
    match slot {
        Some(registered) => registered.clone_from(waker),
        None => *slot = Some(waker.clone()),
    }
    Poll::Pending
}

/// The error of a read or a write on a connection that has ended with `exit`.
pub(super) fn to_io_error(exit: &Exit) -> io::Error {
    let kind = match exit {
        Exit::Io(error) => error.kind(),
        Exit::Stalled | Exit::TimedOut => ErrorKind::TimedOut,
        Exit::PeerClosed => ErrorKind::BrokenPipe,
        _ => ErrorKind::ConnectionAborted,
    };
    io::Error::new(kind, exit.clone())
}
