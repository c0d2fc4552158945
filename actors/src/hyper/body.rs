//! A timeout for bodies, which hyper does not have.

use std::fmt;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::header::HeaderName;
use pinloop::task::{self, Sleep};

use super::client::UploadProgress;
use super::{BoxError, SyncFuture};

/// The body of a request to a [`Server`](super::Server), or of a response to a
/// [`Client`](super::Client).
///
/// If its reader has waited for their timeout and nothing has come, it fails with an
/// [`io::Error`] of the kind `TimedOut`. Any other error is a [`hyper::Error`].
/// A gRPC body over HTTP/2 has no timeout, since such a stream may be silent indefinitely.
pub struct TimedBody {
    body: Incoming,
    timeout: Duration,
    /// Present while the reader waits.
    deadline: Option<Deadline>,
    /// The request's body, if this is a response. Its progress restarts the timeout.
    upload: Option<Arc<UploadProgress>>,
    removed_trailers: Box<[HeaderName]>,
}

enum Deadline {
    Fixed(Sleep),
    AfterUpload(SyncFuture),
}

impl TimedBody {
    pub(super) fn new(
        body: Incoming,
        timeout: Duration,
        upload: Option<Arc<UploadProgress>>,
    ) -> Self {
        Self { body, timeout, deadline: None, upload, removed_trailers: Box::default() }
    }

    pub(super) fn remove_trailers(&mut self, names: Box<[HeaderName]>) {
        self.removed_trailers = names;
    }

    fn poll_deadline(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let deadline = self.deadline.get_or_insert_with(|| match self.upload.clone() {
            Some(upload) => Deadline::AfterUpload(Box::pin(upload.wait_until_idle(self.timeout))),
            None => Deadline::Fixed(task::sleep(self.timeout)),
        });
        match deadline {
            Deadline::Fixed(sleep) => Pin::new(sleep).poll(cx),
            Deadline::AfterUpload(future) => future.as_mut().poll(cx),
        }
    }
}

impl Body for TimedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) else {
            ready!(self.poll_deadline(cx));
            self.deadline = None;
            let message = format!("no more of the body came for {:?}", self.timeout);
            return Poll::Ready(Some(Err(io::Error::new(ErrorKind::TimedOut, message).into())));
        };
        self.deadline = None;
        let mut frame = frame.transpose()?;
        if let Some(trailers) = frame.as_mut().and_then(Frame::trailers_mut) {
            for name in &self.removed_trailers {
                trailers.remove(name);
            }
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl fmt::Debug for TimedBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TimedBody")
            .field("body", &self.body)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
