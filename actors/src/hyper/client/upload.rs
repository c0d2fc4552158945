//! A request's body: its progress, for the timeouts, and a copy of its start, for a retry.

use std::any::TypeId;
use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::body::{Body, Buf, Bytes, Frame, SizeHint};
use hyper_util::client::legacy::connect::CaptureConnection;
use pinloop::task;

use super::pool::ConnectionInfo;
use crate::hyper::rt::get_remaining;
use crate::hyper::{BoxError, TimedBody};

/// A body can be sent again until a frame follows this many bytes. So one that is a single
/// frame always can.
const REPLAY_LIMIT: usize = 64 * 1024;
/// How often the socket's backlog is measured within one timeout.
const SAMPLES_PER_TIMEOUT: u32 = 4;

/// The body that hyper sends in one attempt. It has no `source` if it is empty.
pub(super) struct UploadBody<B> {
    source: Option<Arc<UploadSource<B>>>,
    /// For a retry, the frames that the first attempt consumed and this one has yet to send.
    replay: Option<VecDeque<Frame<Bytes>>>,
}

/// The caller's body, which both attempts share: hyper does not return it after a failure.
pub(super) struct UploadSource<B> {
    state: Mutex<SourceState<B>>,
    pub progress: Arc<UploadProgress>,
}

struct SourceState<B> {
    body: B,
    is_finished: bool,
    is_retried: bool,
    /// `None` once the body cannot be sent again.
    recorded: Option<VecDeque<Frame<Bytes>>>,
    recorded_bytes: usize,
    error: Option<BoxError>,
}

pub(in crate::hyper) struct UploadProgress(Mutex<ProgressState>);

struct ProgressState {
    /// `None` while the upload waits for a `TimedBody`, which has a timeout of its own.
    last_write: Option<Instant>,
    connection: Option<CaptureConnection>,
}

/// Reports progress as hyper writes it, since one chunk may take longer than the timeout.
pub(super) struct UploadChunk {
    bytes: Bytes,
    progress: Arc<UploadProgress>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<B: Body> UploadSource<B> {
    /// Returns `None` for an empty body.
    pub fn new(body: B) -> Option<Arc<Self>> {
        if body.is_end_stream() {
            return None;
        }
        let state = SourceState {
            body,
            is_finished: false,
            is_retried: false,
            recorded: Some(VecDeque::new()),
            recorded_bytes: 0,
            error: None,
        };
        let progress = ProgressState { last_write: Some(task::now()), connection: None };
        let progress = Arc::new(UploadProgress(Mutex::new(progress)));
        Some(Arc::new(Self { state: Mutex::new(state), progress }))
    }

    /// Returns the error with which the caller's body failed.
    pub fn take_error(&self) -> Option<BoxError> {
        lock(&self.state).error.take()
    }
}

impl<B> SourceState<B> {
    fn record_frame(&mut self, frame: &Frame<Bytes>) {
        if self.recorded_bytes > REPLAY_LIMIT {
            self.recorded = None;
        }
        let Some(recorded) = &mut self.recorded else { return };
        recorded.extend(frame.data_ref().cloned().map(Frame::data));
        recorded.extend(frame.trailers_ref().cloned().map(Frame::trailers));
        self.recorded_bytes += size_of_val(frame) + frame.data_ref().map_or(0, Bytes::len);
    }
}

impl<B> UploadBody<B> {
    pub fn new(source: Option<Arc<UploadSource<B>>>) -> Self {
        Self { source, replay: None }
    }

    /// Takes the source over from the first attempt. `None` if that consumed too much of it.
    pub fn for_retry(source: Option<Arc<UploadSource<B>>>) -> Option<Self> {
        let mut replay = None;
        if let Some(source) = &source {
            let mut state = lock(&source.state);
            replay = Some(state.recorded.take()?);
            state.is_retried = true;
        }
        Some(Self { source, replay })
    }
}

impl<B: Body<Error: Into<BoxError>> + Unpin + 'static> UploadSource<B> {
    fn poll_frame(
        &self,
        is_retry: bool,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut state = lock(&self.state);
        if state.is_retried != is_retry {
            return Poll::Ready(Some(Err("the request was retried".into())));
        } else if state.is_finished {
            return Poll::Ready(None);
        }
        let polled = Pin::new(&mut state.body).poll_frame(cx);
        if TypeId::of::<B>() == TypeId::of::<TimedBody>() {
            lock(&self.progress.0).last_write = polled.is_ready().then(task::now);
        }
        polled.map(|frame| match frame {
            Some(Ok(frame)) => {
                let frame = frame.map_data(|mut data| data.copy_to_bytes(data.remaining()));
                state.record_frame(&frame);
                Some(Ok(frame))
            }
            Some(Err(error)) => {
                state.recorded = None;
                state.error = Some(error.into());
                Some(Err("the request body failed".into()))
            }
            None => {
                state.is_finished = true;
                None
            }
        })
    }
}

impl<B: Body<Error: Into<BoxError>> + Unpin + 'static> Body for UploadBody<B> {
    type Data = UploadChunk;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<UploadChunk>, BoxError>>> {
        let Self { source: Some(source), replay } = &mut *self else { return Poll::Ready(None) };
        let polled = match replay.as_mut().and_then(VecDeque::pop_front) {
            Some(frame) => Poll::Ready(Some(Ok(frame))),
            None => source.poll_frame(replay.is_some(), cx),
        };
        let to_chunk = |bytes| UploadChunk { bytes, progress: source.progress.clone() };
        polled.map_ok(|frame| frame.map_data(to_chunk))
    }

    fn is_end_stream(&self) -> bool {
        self.replay.as_ref().is_none_or(VecDeque::is_empty)
            && self.source.as_ref().is_none_or(|source| {
                let state = lock(&source.state);
                state.is_finished || state.body.is_end_stream()
            })
    }

    fn size_hint(&self) -> SizeHint {
        let Some(source) = &self.source else { return SizeHint::with_exact(0) };
        let replayed = self.replay.iter().flatten().filter_map(Frame::data_ref);
        let replayed_bytes = replayed.map(|data| data.len() as u64).sum();
        lock(&source.state).body.size_hint() + SizeHint::with_exact(replayed_bytes)
    }
}

impl<B> Drop for UploadBody<B> {
    fn drop(&mut self) {
        // Nothing waits for the source any longer.
        if let Some(source) = &self.source {
            lock(&source.progress.0).last_write.get_or_insert_with(task::now);
        }
    }
}

impl UploadProgress {
    pub(super) fn set_connection(&self, connection: CaptureConnection) {
        lock(&self.0).connection = Some(connection);
    }

    /// Returns once the server has taken none of the body for `timeout`.
    pub async fn wait_until_idle(self: Arc<Self>, timeout: Duration) {
        let mut last_progress = task::now();
        let mut last_write = None;
        // An HTTP/2 connection is shared, so only its output up to here can belong to this body.
        let mut end_offset = None;
        while let Some(remaining) = get_remaining(last_progress, timeout) {
            task::sleep(remaining.min(timeout / SAMPLES_PER_TIMEOUT)).await;
            let (write, connection) = {
                let state = lock(&self.0);
                (state.last_write, state.connection.as_ref().and_then(ConnectionInfo::from_capture))
            };
            last_progress = last_progress.max(write.unwrap_or_else(task::now));
            let Some(ConnectionInfo { meter, .. }) = connection else { continue };
            if write != last_write {
                last_write = write;
                end_offset = Some(meter.get_written_bytes());
            }
            if let Some(offset) = end_offset {
                let drain = meter.measure_drain().await;
                last_progress = last_progress.max(drain.observed_at);
                end_offset = (drain.has_backlog && drain.sent_bytes < offset).then_some(offset);
            }
        }
    }
}

impl Buf for UploadChunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, length: usize) {
        self.bytes.advance(length);
        if let Some(last_write) = &mut lock(&self.progress.0).last_write {
            *last_write = task::now();
        }
    }
}
