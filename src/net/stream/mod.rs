//! Connections as tokio's `AsyncRead` and `AsyncWrite`, for async libraries.
//!
//! An ordinary connection, the `Pump`, owns the socket, and exchanges buffers with the `Stream`
//! through a shared `Pipe`. When input arrives for the connection's own task, the pump polls that
//! task at once and lends it the socket, so that a flush or a large write is one system call.

mod handle;
mod lease;
mod pipe;
mod pump;

use std::fmt;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub use self::handle::{MemoryCharge, SocketProgress, StreamHandle};
use self::pipe::{SharedPipe, register, to_io_error};
use self::pump::{Pump, Side};
use super::{Connect, Listen, Listener, Stage};
use crate::actor::Loops;
use crate::driver::Address;
use crate::error::Error;
use crate::task::coop;

/// A connection as tokio's [`AsyncRead`] and [`AsyncWrite`], above its stages. It needs no tokio
/// runtime, and works from any thread, though fastest on its own loop.
///
/// Unread bytes pause the socket, a full output makes a write wait, and the deadlines of
/// [`Limits`](crate::Limits) apply. Written bytes are sent without a flush, at the end of the
/// loop's turn. `flush` and `shutdown` complete when the kernel has them. Dropping the stream
/// closes the connection after them.
///
/// ```
/// use tokio::io::{copy, split};
///
/// let runtime = pinloop::Runtime::new()?;
/// runtime.listen_streams("127.0.0.1:0", async |stream| {
///     let (mut from, mut to) = split(stream);
///     let _ = copy(&mut from, &mut to).await;
/// })?;
/// # Ok::<(), pinloop::Error>(())
/// ```
pub struct Stream(SharedPipe);

/// A future that is ready once the runtime shuts down, or the stream's listener drains.
/// From [`Stream::shutdown_notice`].
#[must_use = "dropping it gives up the right to finish"]
pub struct ShutdownNotice(SharedPipe);

impl Loops {
    /// Listens, and serves each client with the future that `serve` returns.
    ///
    /// That is a background task of the client's connection, so it is dropped if the connection
    /// fails. A graceful close makes its reads fail, and waits until it has ended and the stream
    /// has been dropped.
    pub fn listen_streams<F: Future<Output = ()> + 'static>(
        &self,
        on: impl Into<Listen>,
        serve: impl Fn(Stream) -> F + Send + Sync + 'static,
    ) -> Result<Listener, Error> {
        let serve = Arc::new(serve);
        self.listen(on, move || {
            let (pipe, serve) = (SharedPipe::default(), serve.clone());
            let stream = Stream(pipe.clone());
            Pump::new(pipe, Side::Accepted(Box::new(move || Box::pin(serve(stream)))))
        })
    }

    /// Connects as [`connect`](Self::connect) does, and waits until the handshakes are done.
    pub async fn connect_stream(&self, to: impl Into<Connect>) -> io::Result<Stream> {
        let stream = Stream(SharedPipe::default());
        let pump = Pump::new(stream.0.clone(), Side::Outbound);
        self.connect(to, || pump).map_err(io::Error::other)?;
        poll_fn(|cx| {
            let mut pipe = stream.0.lock();
            match &pipe.input_end {
                _ if pipe.blocks.is_some() => Poll::Ready(Ok(())),
                Some(exit) => Poll::Ready(Err(to_io_error(exit))),
                None => register(&mut pipe.reader, cx.waker()),
            }
        })
        .await?;
        Ok(stream)
    }
}

impl Stream {
    /// The peer's address. `None` if it had reset the connection before that started.
    pub fn peer_address(&self) -> Option<Address> {
        self.handle().peer_address()
    }

    /// A handle that still reaches the connection after a library has taken the stream.
    pub fn handle(&self) -> StreamHandle {
        StreamHandle(self.0.clone())
    }

    /// Takes over the end of a client's connection at shutdown, for a protocol that must say
    /// goodbye. `None` if the notice has been taken and not dropped.
    ///
    /// Otherwise a shutdown stops reading the client and closes it. While the notice lives, the
    /// client is read as usual until the shutdown's deadline.
    pub fn shutdown_notice(&self) -> Option<ShutdownNotice> {
        let mut pipe = self.0.lock();
        pipe.notice.is_none().then(|| {
            pipe.notice = Some(Waker::noop().clone());
            ShutdownNotice(self.0.clone())
        })
    }

    /// Calls `f`, on the connection's loop, with its topmost stage of this type. `None` if there
    /// is none, or the connection has ended.
    pub async fn with_stage<S: Stage, R: Send + 'static>(
        &self,
        f: impl FnOnce(&mut S) -> R + Send + 'static,
    ) -> Option<R> {
        self.handle().with_stage(f).await
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        coop::poll(cx, |waker| self.0.update(|pipe| pipe.poll_read(buffer, waker)))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        coop::poll(cx, |waker| self.0.update(|pipe| pipe.poll_write(slices, waker)))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.update(|pipe| pipe.poll_flush(cx.waker()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.update(|pipe| {
            let was_shut = mem::replace(&mut pipe.is_write_shut, true);
            pipe.is_unflushed |= !was_shut && pipe.output_end.is_none();
            pipe.poll_flush(cx.waker())
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.0.notify_pump(|pipe| pipe.is_dropped = true);
    }
}

impl Future for ShutdownNotice {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut pipe = self.0.lock();
        if pipe.is_shutting_down { Poll::Ready(()) } else { register(&mut pipe.notice, cx.waker()) }
    }
}

impl Drop for ShutdownNotice {
    fn drop(&mut self) {
        self.0.notify_pump(|pipe| pipe.notice = None);
    }
}

impl fmt::Debug for ShutdownNotice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShutdownNotice").finish_non_exhaustive()
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("peer", &self.peer_address()).finish()
    }
}
