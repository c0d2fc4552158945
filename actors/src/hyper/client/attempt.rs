//! One attempt at a request: its timeout, and whether its failure allows a retry.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hyper::body::{Body, Incoming};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response};
use hyper_util::client::legacy;
use hyper_util::client::legacy::connect::{CaptureConnection, capture_connection};
use pinloop::task;

use super::pool::{ConnectionInfo, HyperClient};
use super::upload::{UploadBody, UploadProgress};
use crate::hyper::rt::get_remaining;
use crate::hyper::{BoxError, find_cause, grpc, is_timeout};

/// An HTTP/2 connection must have been silent for this long to be taken out of the pool. That
/// limits the reconnects that cancelled requests can cause.
const MIN_SILENCE: Duration = Duration::from_secs(5);

pub(super) struct Attempt<'a> {
    pub timeout: Duration,
    pub upload: Option<&'a Arc<UploadProgress>>,
    pub started_at: Instant,
}

/// Where a failed request can be sent again.
pub(super) enum Retry {
    OnPool,
    OnNewConnection,
}

impl Attempt<'_> {
    /// Sends `request`, and waits for the response's head. The outer error is the timeout.
    pub async fn send<B: Body<Error: Into<BoxError>> + Send + Unpin + 'static>(
        &self,
        client: &HyperClient<B>,
        mut request: Request<UploadBody<B>>,
    ) -> io::Result<Result<Response<Incoming>, legacy::Error>> {
        let capture = capture_connection(&mut request);
        if let Some(upload) = self.upload {
            upload.set_connection(capture.clone());
        }
        let mut guard = UnansweredGuard(Some(&capture));
        let grpc_timeout = grpc::has_content_type(request.headers())
            .then(|| grpc::parse_timeout(request.headers()).unwrap_or(Duration::MAX));
        let mut result = tokio::select! {
            biased;
            result = client.request(request) => result,
            () = self.wait_for_timeout(&capture, grpc_timeout) => {
                let message = format!("no response came for {:?}", self.timeout);
                return Err(io::Error::new(ErrorKind::TimedOut, message));
            }
        };
        guard.0 = None;
        if let Ok(response) = &mut result
            && let Some(connection) = response.extensions_mut().remove::<ConnectionInfo>()
        {
            connection.has_responded.store(true, Relaxed);
            if response.extensions().get::<OnUpgrade>().is_some() && !connection.meter.is_http2() {
                connection.meter.set_upgraded();
            }
        }
        Ok(result)
    }

    /// A gRPC server may send its headers with its first message, so such a call has until its
    /// own `grpc_timeout`. The server reports that expiry, and gets one more `timeout` to do so.
    async fn wait_for_timeout(&self, capture: &CaptureConnection, grpc_timeout: Option<Duration>) {
        match self.upload {
            Some(upload) => upload.clone().wait_until_idle(self.timeout).await,
            None => task::sleep(self.timeout).await,
        }
        if let Some(grpc_timeout) = grpc_timeout
            && ConnectionInfo::from_capture(capture).is_some_and(|info| info.meter.is_http2())
        {
            evict_if_silent(capture);
            let limit = grpc_timeout.saturating_add(self.timeout);
            task::sleep(get_remaining(self.started_at, limit).unwrap_or_default()).await;
        }
    }

    /// Allows a retry if the server says that it did not process the request (RFC 9113, 8.7), or
    /// if a pooled connection closed under an idempotent one (RFC 9112, 9.3.1).
    pub fn plan_retry(&self, method: &Method, error: &legacy::Error) -> Option<Retry> {
        let connected = error.connect_info()?;
        let connection = ConnectionInfo::from_connected(connected)?;
        let cause = find_cause::<hyper::Error>(error)?;
        let is_unprocessed = find_cause::<h2::Error>(cause).is_some_and(|error| {
            let reason =
                if error.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM };
            error.is_remote() && error.reason() == Some(reason)
        });
        let is_closed = cause.is_incomplete_message()
            || cause.is_canceled()
            || (find_cause::<io::Error>(cause).is_some() && !is_timeout(cause));
        let is_stale = is_closed && connection.is_reused(self.started_at);
        if !(is_unprocessed || (is_stale && method.is_idempotent())) {
            return None;
        }
        connected.poison();
        Some(if connection.meter.is_http2() { Retry::OnPool } else { Retry::OnNewConnection })
    }
}

/// Checks the connection of a request that timed out or was dropped. hyper closes an HTTP/1.1
/// connection in that case, but keeps one of HTTP/2 in the pool even if it is dead.
struct UnansweredGuard<'a>(Option<&'a CaptureConnection>);

impl Drop for UnansweredGuard<'_> {
    fn drop(&mut self) {
        if let Some(capture) = self.0 {
            evict_if_silent(capture);
        }
    }
}

/// Takes an HTTP/2 connection out of the pool if it has been silent. Its other requests continue.
fn evict_if_silent(capture: &CaptureConnection) {
    if let Some(connected) = &*capture.connection_metadata()
        && let Some(ConnectionInfo { meter, .. }) = ConnectionInfo::from_connected(connected)
        && meter.is_http2()
        && get_remaining(meter.get_last_read(), MIN_SILENCE).is_none()
    {
        connected.poison();
    }
}
