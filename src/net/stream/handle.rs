//! Access to a stream's connection after a library has taken ownership of the stream.

use std::fmt;
use std::time::Instant;

use super::pipe::{Call, SharedPipe};
use super::pump::Pump;
use crate::actor::Context;
use crate::driver::Address;
use crate::net::Stage;

/// Observes the connection of a [`Stream`](super::Stream), from any thread. It is cheap to clone,
/// and does not keep the connection open.
#[derive(Clone)]
pub struct StreamHandle(pub(super) SharedPipe);

/// When a socket last transferred data, on the clock of [`task::now`](crate::task::now).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SocketProgress {
    /// When the peer last sent input.
    pub last_read: Instant,
    /// When the kernel last accepted output, or its send queue was seen to have changed.
    pub last_write: Instant,
    /// The output that waits for the peer, in the connection and in the kernel's send queue. Linux's
    /// part is rounded up to 16 KiB, and other systems do not report theirs.
    pub unsent_bytes: usize,
}

/// Counts bytes against the memory budget until it is dropped. From [`StreamHandle::charge_memory`].
#[derive(Debug)]
#[must_use = "dropping it releases the charge"]
pub struct MemoryCharge {
    handle: StreamHandle,
    bytes: usize,
}

impl StreamHandle {
    /// The peer's address. `None` if it had reset the connection before that started.
    pub fn peer_address(&self) -> Option<Address> {
        self.0.lock().peer_address.clone()
    }

    /// Calls `f`, on the connection's loop, with its topmost stage of this type. `None` if there
    /// is none, or the connection has ended.
    pub async fn with_stage<S: Stage, R: Send + 'static>(
        &self,
        f: impl FnOnce(&mut S) -> R + Send + 'static,
    ) -> Option<R> {
        self.call_on_loop(|_, cx| cx.stage().map(f)).await?
    }

    /// Measures the socket's progress. `None` if the connection has ended.
    ///
    /// It makes system calls, so use it when a timer expires and not for each request. A change in
    /// the kernel's send queue is dated to the call that observes it.
    pub async fn measure_progress(&self) -> Option<SocketProgress> {
        self.call_on_loop(Pump::measure_progress).await
    }

    /// Charges `bytes` that are held above the stream and wait for its peer, such as a pending
    /// response, to the [memory budget](crate::Builder::memory_budget). If the budget is exceeded
    /// and the peer is not reading, the connection is reset.
    pub fn charge_memory(&self, bytes: usize) -> MemoryCharge {
        self.0.update(|pipe| pipe.charged_bytes += bytes);
        MemoryCharge { handle: self.clone(), bytes }
    }

    /// Resets the connection, as [`Context::abort`] does.
    pub fn abort(&self) {
        self.post_to_loop(Box::new(|_, cx| cx.abort()));
    }

    async fn call_on_loop<R: Send + 'static>(
        &self,
        f: impl FnOnce(&mut Pump, &mut Context<'_, Pump>) -> R + Send + 'static,
    ) -> Option<R> {
        let (sender, receiver) = flume::bounded(1);
        self.post_to_loop(Box::new(move |pump, cx| _ = sender.send(f(pump, cx))));
        receiver.recv_async().await.ok()
    }

    /// Drops `call` if the connection has ended.
    fn post_to_loop(&self, call: Call) {
        let mut call = Some(call);
        self.0.notify_pump(|pipe| pipe.calls.extend(call.take_if(|_| !pipe.has_ended)));
    }
}

impl Drop for MemoryCharge {
    fn drop(&mut self) {
        self.handle.0.update(|pipe| pipe.charged_bytes -= self.bytes);
    }
}

impl fmt::Debug for StreamHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamHandle").field("peer", &self.peer_address()).finish()
    }
}
