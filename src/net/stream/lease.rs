//! Lends a connection's socket to its stream, whose direct reads and writes save copies and polls.
//!
//! The lease is thread-local, because stages are not `Send`. It lasts for one callback at most.

use std::cell::RefCell;
use std::io::{self, ErrorKind, IoSlice};

use tokio::io::ReadBuf;

use super::pipe::Pipe;
use super::pump::Pump;
use crate::actor::Context;
use crate::buffer_pool::BLOCK_SIZE;
use crate::net::transport::Transport;

/// A lease reads or writes no more after this much, so that the loop's other work gets a turn.
const MAX_TRANSFER_BYTES: usize = 512 * 1024;

thread_local! {
    static LEASE: RefCell<Option<Lease>> = const { RefCell::new(None) };
}

struct Lease {
    /// Only compared.
    pipe: *const Pipe,
    transport: Transport,
    /// `None` if the connection must do the reading.
    input: Option<Transfer>,
    output: Transfer,
}

#[derive(Default)]
struct Transfer {
    bytes: usize,
    /// The first error, `WouldBlock` included. It ends the transfer.
    error: Option<io::Error>,
}

/// Lends the socket to `pipe`, if a write would be the next thing that it sends.
#[inline]
pub(super) fn begin(pipe: &Pipe, cx: &mut Context<Pump>) {
    let input = cx.link().can_read_directly().then(Transfer::default);
    if let Some(transport) = cx.take_idle_transport() {
        LEASE.set(Some(Lease { pipe, transport, input, output: Transfer::default() }));
    }
}

/// Returns the socket to its connection, if `pipe` has it.
#[inline]
pub(super) fn end(pipe: &Pipe, cx: &mut Context<Pump>) {
    let lease = LEASE.with_borrow_mut(|lease| lease.take_if(|it| std::ptr::eq(it.pipe, pipe)));
    let Some(Lease { transport, input, output, .. }) = lease else { return };
    if let Some(input) = input {
        // After a long transfer, the next is likely to be long too.
        cx.codec().skips_read = input.bytes >= BLOCK_SIZE;
        cx.record_direct_read(input.bytes, input.error);
    }
    cx.restore_transport(transport, output.bytes, output.error);
}

/// Returns whether it has read anything. The end of the stream is left to the connection.
pub(super) fn read(pipe: &Pipe, buffer: &mut ReadBuf<'_>) -> bool {
    let length = with_lease(pipe, |Lease { transport, input, .. }| {
        let input = input.as_mut().filter(|input| input.is_open())?;
        let space = buffer.initialize_unfilled_to(buffer.remaining().min(2 * BLOCK_SIZE));
        let length = input.run(|| transport.read(space)).filter(|length| *length > 0)?;
        if length < space.len() {
            input.error = Some(ErrorKind::WouldBlock.into());
        }
        Some(length)
    });
    buffer.advance(length.unwrap_or(0));
    length.is_some()
}

/// Returns the length written, or `None` if `slices` must go through the connection's output.
pub(super) fn write(pipe: &Pipe, slices: &[IoSlice<'_>]) -> Option<usize> {
    with_lease(pipe, |Lease { transport, output, .. }| {
        output.run(|| {
            let length = match slices {
                [slice] => transport.write(slice)?,
                _ => transport.write_vectored(slices)?,
            };
            if length > 0 { Ok(length) } else { Err(ErrorKind::WriteZero.into()) }
        })
    })
}

/// Returns whether `pipe` has the socket, and its stages have passed all output to the kernel.
pub(super) fn flush(pipe: &Pipe) -> bool {
    with_lease(pipe, |lease| lease.output.run(|| lease.transport.flush().map(|()| 0))).is_some()
}

#[inline]
fn with_lease<T>(pipe: &Pipe, f: impl FnOnce(&mut Lease) -> Option<T>) -> Option<T> {
    let call = |lease: &RefCell<Option<Lease>>| {
        f(lease.try_borrow_mut().ok()?.as_mut().filter(|lease| std::ptr::eq(lease.pipe, pipe))?)
    };
    LEASE.try_with(call).ok()?
}

impl Transfer {
    fn is_open(&self) -> bool {
        self.error.is_none() && self.bytes < MAX_TRANSFER_BYTES
    }

    /// Returns the length that `call` has transferred.
    #[inline]
    fn run(&mut self, mut call: impl FnMut() -> io::Result<usize>) -> Option<usize> {
        while self.is_open() {
            match call() {
                Ok(length) => {
                    self.bytes += length;
                    return Some(length);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => self.error = Some(error),
            }
        }
        None
    }
}
