//! One loop's connections: hyper's pool, with a connector and an executor for that loop.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::body::Body;
use hyper::http::Extensions;
use hyper::{Uri, rt};
use hyper_util::client::legacy;
use hyper_util::client::legacy::connect::{CaptureConnection, Connected, Connection};
use hyper_util::rt::TokioIo;
use pinloop::{Actor, Addr, Loops, Outcome, task};
use tower_service::Service;

use super::upload::UploadBody;
use super::{ClientBuilder, Route};
use crate::hyper::transport::{Meter, Transport};
use crate::hyper::{BoxError, BoxFuture, Timer};

/// The maximum that HTTP/2 allows, so that responses that nobody reads do not block the others.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
/// Bounds the memory of a response that nobody reads.
const STREAM_WINDOW: u32 = 1 << 20;
/// By default, gRPC servers close a connection that is pinged more often.
const PING_INTERVAL: Duration = Duration::from_mins(5);
/// Long, because a PING waits behind the uploads in the socket's buffers.
const PING_TIMEOUT: Duration = Duration::from_mins(2);

pub(super) type HyperClient<B> = legacy::Client<Connector, UploadBody<B>>;

pub(super) struct Pool<B> {
    pub event_loop: Loops,
    pub pooled: HyperClient<B>,
    /// Opens a connection for each request. When one pooled connection is stale, the others
    /// often are too.
    pub unpooled: HyperClient<B>,
}

impl<B: Body<Error: Into<BoxError>> + Send + Unpin + 'static> Pool<B> {
    pub fn new(event_loop: Loops, settings: &ClientBuilder) -> Outcome<Self> {
        let driver = Arc::new(DriverGuard(event_loop.spawn(|| Driver)?));
        let mut builder = legacy::Builder::new(DriverExecutor(driver));
        builder
            .timer(Timer)
            .pool_timer(Timer)
            .http2_initial_connection_window_size(CONNECTION_WINDOW)
            .http2_initial_stream_window_size(STREAM_WINDOW)
            .http2_keep_alive_interval(PING_INTERVAL)
            .http2_keep_alive_timeout(PING_TIMEOUT);
        (settings.configure)(&mut builder);
        let connector = Connector { event_loop: event_loop.clone(), route: settings.route.clone() };
        let pooled = builder.build(connector.clone());
        let unpooled = builder.pool_max_idle_per_host(0).build(connector);
        Ok(Self { event_loop, pooled, unpooled })
    }
}

/// hyper attaches this to the responses and the errors of a connection.
#[derive(Clone)]
pub(super) struct ConnectionInfo {
    pub meter: Arc<Meter>,
    pub has_responded: Arc<AtomicBool>,
}

impl ConnectionInfo {
    pub fn from_connected(connected: &Connected) -> Option<Self> {
        let mut extras = Extensions::new();
        connected.get_extras(&mut extras);
        extras.remove()
    }

    /// `None` until the request has been assigned a connection.
    pub fn from_capture(capture: &CaptureConnection) -> Option<Self> {
        capture.connection_metadata().as_ref().and_then(Self::from_connected)
    }

    /// Whether a request that began at `start` took the connection from the pool.
    pub fn is_reused(&self, start: Instant) -> bool {
        self.has_responded.load(Relaxed) || self.meter.opened_at < start
    }
}

/// Owns a pool's tasks, since a pooled connection outlives the actor that first needed it.
struct Driver;

impl Actor for Driver {
    type Message = (BoxFuture<()>, Arc<DriverGuard>);

    fn message(&mut self, (future, guard): Self::Message, cx: &mut pinloop::Context<Self>) {
        // As a child, so that a panic in a request's body does not end the other connections.
        cx.spawn_background(async |_| {
            task::spawn(async {
                future.await;
                drop(guard);
            });
            Ok(())
        });
    }
}

/// Stops the driver when it is dropped.
struct DriverGuard(Addr<<Driver as Actor>::Message>);

impl Drop for DriverGuard {
    fn drop(&mut self) {
        self.0.stop();
    }
}

#[derive(Clone)]
struct DriverExecutor(Arc<DriverGuard>);

impl rt::Executor<BoxFuture<()>> for DriverExecutor {
    fn execute(&self, future: BoxFuture<()>) {
        // A future that is refused is dropped, and hyper then fails its request.
        let _ = self.0.0.send((future, self.0.clone()));
    }
}

#[derive(Clone)]
pub(super) struct Connector {
    event_loop: Loops,
    route: Route,
}

impl Service<Uri> for Connector {
    type Response = TokioIo<Transport>;
    type Error = io::Error;
    type Future = BoxFuture<io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let event_loop = self.event_loop.clone();
        let target = (self.route)(&uri);
        Box::pin(async move {
            let transport = Transport::for_client(event_loop.connect_stream(target?).await?);
            #[cfg(feature = "tls")]
            {
                let is_h2 = |tls: &mut crate::tls::Tls| tls.protocol() == Some(b"h2");
                if transport.meter.handle.with_stage(is_h2).await == Some(true) {
                    transport.meter.set_http2();
                }
            }
            Ok(TokioIo::new(transport))
        })
    }
}

impl Connection for Transport {
    fn connected(&self) -> Connected {
        let info = ConnectionInfo { meter: self.meter.clone(), has_responded: Arc::default() };
        let connected = Connected::new().extra(info);
        if self.meter.is_http2() { connected.negotiated_h2() } else { connected }
    }
}
