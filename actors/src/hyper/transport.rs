//! The stream under a hyper connection, with the measurements that its timeouts need.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use pinloop::{Stream, StreamHandle, task};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// The resolution of `SocketProgress::unsent_bytes`. A smaller change may be a rounding error.
const MIN_DRAIN_BYTES: u64 = 16 * 1024;

pub(super) struct Transport {
    stream: Stream,
    pub meter: Arc<Meter>,
    detection: VersionDetection,
}

/// Where to look for the HTTP/2 preface.
#[derive(Clone, Copy)]
enum VersionDetection {
    /// In a server's input. This many bytes of it have arrived and are withheld, because hyper
    /// answers 400 if it reads only a part of the preface.
    Input(usize),
    /// In a client's first write.
    Output,
    Done,
}

/// What a connection has transferred. Only its `Transport` writes the counters.
#[derive(Debug)]
pub(super) struct Meter {
    pub handle: StreamHandle,
    pub opened_at: Instant,
    is_http2: AtomicBool,
    is_upgraded: AtomicBool,
    /// Nanoseconds from `opened_at` to the last HTTP/2 input.
    last_read_nanos: AtomicU64,
    written_bytes: AtomicU64,
    drain: Mutex<Drain>,
}

/// The peer's progress through output that had to wait for it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Drain {
    /// When a backlog was last seen to have moved. Output that never waited does not count, since
    /// the kernel sends that to a dead or frozen peer too.
    pub observed_at: Instant,
    /// The output that had left the kernel by then, or by the last measurement with no backlog.
    pub sent_bytes: u64,
    pub has_backlog: bool,
}

impl Transport {
    pub fn for_server(stream: Stream) -> Self {
        Self::new(stream, VersionDetection::Input(0))
    }

    pub fn for_client(stream: Stream) -> Self {
        Self::new(stream, VersionDetection::Output)
    }

    fn new(stream: Stream, detection: VersionDetection) -> Self {
        let opened_at = task::now();
        let meter = Meter {
            handle: stream.handle(),
            opened_at,
            is_http2: AtomicBool::new(false),
            is_upgraded: AtomicBool::new(false),
            last_read_nanos: AtomicU64::new(0),
            written_bytes: AtomicU64::new(0),
            drain: Mutex::new(Drain { observed_at: opened_at, sent_bytes: 0, has_backlog: false }),
        };
        Self { stream, meter: Arc::new(meter), detection }
    }

    fn detect_version(&mut self, first_bytes: &[u8]) {
        if first_bytes.starts_with(HTTP2_PREFACE) {
            self.meter.set_http2();
        }
        self.detection = VersionDetection::Done;
    }
}

impl Meter {
    pub fn is_http2(&self) -> bool {
        self.is_http2.load(Relaxed)
    }

    pub fn set_http2(&self) {
        self.is_http2.store(true, Relaxed);
    }

    /// Notes that hyper has handed the stream to the application.
    pub fn set_upgraded(&self) {
        self.is_upgraded.store(true, Relaxed);
    }

    /// When an HTTP/2 connection last had input.
    pub fn get_last_read(&self) -> Instant {
        self.opened_at + Duration::from_nanos(self.last_read_nanos.load(Relaxed))
    }

    pub fn get_written_bytes(&self) -> u64 {
        self.written_bytes.load(Relaxed)
    }

    /// Compares the socket's backlog with the previous measurement. It makes system calls.
    pub async fn measure_drain(&self) -> Drain {
        let progress = self.handle.measure_progress().await;
        let mut drain = self.drain.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(progress) = progress {
            let sent_bytes = self.get_written_bytes().saturating_sub(progress.unsent_bytes as u64);
            let has_backlog = progress.unsent_bytes > 0;
            let is_waiting = has_backlog || drain.has_backlog;
            let has_moved = is_waiting && sent_bytes >= drain.sent_bytes + MIN_DRAIN_BYTES;
            if has_moved {
                drain.observed_at = task::now();
            }
            if has_moved || !has_backlog {
                drain.sent_bytes = sent_bytes;
            }
            drain.has_backlog = has_backlog;
        }
        *drain
    }
}

impl AsyncRead for Transport {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        // hyper's first buffer has room for thousands of bytes.
        while let VersionDetection::Input(withheld) = self.detection {
            buffer.put_slice(&HTTP2_PREFACE[..withheld]);
            let polled = Pin::new(&mut self.stream).poll_read(cx, buffer);
            if !matches!(polled, Poll::Ready(Ok(()))) {
                buffer.set_filled(start);
                return polled;
            }
            let input = &buffer.filled()[start..];
            let is_partial_preface = (withheld + 1..HTTP2_PREFACE.len()).contains(&input.len())
                && HTTP2_PREFACE.starts_with(input);
            if !is_partial_preface {
                self.detect_version(input);
                return polled;
            }
            self.detection = VersionDetection::Input(input.len());
            buffer.set_filled(start);
        }
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        if self.meter.is_http2() {
            let age = task::now().saturating_duration_since(self.meter.opened_at);
            self.meter.last_read_nanos.store(age.as_nanos() as u64, Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Transport {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let (VersionDetection::Output, [first, ..]) = (self.detection, slices) {
            self.detect_version(first);
        }
        let length = ready!(Pin::new(&mut self.stream).poll_write_vectored(cx, slices))?;
        self.meter.written_bytes.store(self.meter.get_written_bytes() + length as u64, Relaxed);
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // Writes leave at the end of the loop's turn anyway. hyper begins no request while a flush
        // is pending, so waiting would give each pipelined response its own system call.
        if !self.meter.is_upgraded.load(Relaxed) {
            return Poll::Ready(Ok(()));
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
