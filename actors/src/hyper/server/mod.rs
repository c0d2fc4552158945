//! Serves a tower service on each accepted stream, with timeouts and a graceful shutdown.

mod header_timer;
mod keep_alive;
mod peer;
mod pending;
mod response;
mod wake_filter;

use std::cell::Cell;
use std::fmt;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::body::{Body, Incoming};
use hyper::http::Extensions;
use hyper::service::{Service as _, service_fn};
use hyper::{Method, Request, Response, Version};
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use pinloop::{Error, Listen, Listener, Loops, Stream, task};
use tower_service::Service;

use self::header_timer::HeaderTimer;
use self::keep_alive::KeepAliveTimer;
pub use self::peer::PeerInfo;
use self::pending::PendingData;
use self::response::{RequestContext, ResponseFuture};
use self::wake_filter::WakeFilter;
use super::rt::start_sleep;
use super::transport::Transport;
use super::{BoxError, Executor, TimedBody, find_cause, grpc};

/// Clients do not retry a connection's first request. So at shutdown, one that has sent none
/// is kept until it is this old.
const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(1);
/// A `WakeFilter` allocates, which does not pay off for a connection with fewer requests.
const WAKE_FILTER_MIN_REQUESTS: u64 = 4;

type InsertConnectInfo = Arc<dyn Fn(SocketAddr, &mut Extensions) + Send + Sync>;

/// Serves HTTP/1.1 and HTTP/2 on one port, and tells them apart by a client's first bytes.
///
/// For HTTPS, give the listener a TLS stage whose ALPN protocols are `h2` and `http/1.1`.
/// Handlers run as tasks of their connection, and are dropped when its client leaves or their
/// `grpc-timeout` expires. Each request has a [`PeerInfo`] among its extensions.
/// At shutdown, HTTP/2 clients get a GOAWAY, and requests in progress finish.
#[derive(Clone)]
#[must_use]
pub struct Server {
    http: auto::Builder<Executor>,
    body_timeout: Duration,
    idle_timeout: Duration,
    stall_timeout: Duration,
    /// The age, and the grace period after it.
    max_age: Option<(Duration, Duration)>,
    insert_connect_info: Option<InsertConnectInfo>,
}

impl Server {
    /// A server with the default timeouts.
    pub fn new() -> Self {
        let mut http = auto::Builder::new(Executor);
        let timer = HeaderTimer { epoch: Instant::now() };
        http.http1().timer(timer).header_read_timeout(Duration::from_secs(30));
        http.http2().keep_alive_interval(Duration::from_secs(30));
        Self {
            http,
            body_timeout: Duration::from_secs(30),
            idle_timeout: Duration::from_secs(60),
            stall_timeout: Duration::from_secs(30),
            max_age: None,
            insert_connect_info: None,
        }
    }

    /// How long a new or kept-alive connection may take to send the whole head of an HTTP/1.1
    /// request, or the preface of HTTP/2. Default: 30 s.
    pub fn header_timeout(mut self, timeout: Duration) -> Self {
        self.http.http1().header_read_timeout(timeout);
        self
    }

    /// How long a handler waits for more of a request's body before [that](TimedBody) fails.
    /// Default: 30 s.
    pub fn body_timeout(self, timeout: Duration) -> Self {
        Self { body_timeout: timeout, ..self }
    }

    /// A connection on which no request begins for a whole such period closes, once its
    /// requests have finished. Default: 60 s.
    pub fn idle_timeout(self, timeout: Duration) -> Self {
        Self { idle_timeout: timeout, ..self }
    }

    /// An HTTP/2 connection closes, with all its requests, when response data has waited for a
    /// whole such period and its client has taken none. A client that took some gets a GOAWAY,
    /// and stays for as long as it keeps taking the responses it has asked for. Default: 30 s.
    ///
    /// A client may be silent while it consumes what it has received, so each 256 KiB that it has
    /// just taken allows one more period, up to eight.
    ///
    /// Raise it for clients that pause a stream on purpose. `Duration::MAX` turns it off.
    pub fn stall_timeout(self, timeout: Duration) -> Self {
        Self { stall_timeout: timeout, ..self }
    }

    /// Closes a connection gracefully at `age`, so that its client reconnects and a load balancer
    /// can move it. Requests that are unfinished after a further `grace` fail; with
    /// `Duration::MAX` none does. Upgraded connections are exempt. Default: no maximum.
    pub fn max_connection_age(self, age: Duration, grace: Duration) -> Self {
        Self { max_age: Some((age, grace)), ..self }
    }

    /// Adds `wrap` of the client's IP address and port to each request's extensions. With axum's
    /// `ConnectInfo` as `wrap`, its extractor works. A client on a Unix socket gets none.
    ///
    /// ```
    /// use std::net::SocketAddr;
    /// use axum::{Router, extract::ConnectInfo, routing::get};
    /// use pinloop_actors::hyper::Server;
    ///
    /// let runtime = pinloop::Runtime::new()?;
    /// let get_ip = async |ConnectInfo(peer): ConnectInfo<SocketAddr>| peer.ip().to_string();
    /// let app = Router::new().route("/", get(get_ip));
    /// Server::new().connect_info(ConnectInfo).listen(&runtime, "127.0.0.1:0", app)?;
    /// # Ok::<(), pinloop::Error>(())
    /// ```
    #[doc(alias = "into_make_service_with_connect_info")]
    pub fn connect_info<T: Clone + Send + Sync + 'static>(
        self,
        wrap: impl Fn(SocketAddr) -> T + Send + Sync + 'static,
    ) -> Self {
        let insert = move |address, extensions: &mut Extensions| {
            extensions.insert(wrap(address));
        };
        Self { insert_connect_info: Some(Arc::new(insert)), ..self }
    }

    /// Changes hyper's own settings. By default, an HTTP/2 client that has been silent for 30 s
    /// is pinged, and has 20 s to answer. Whatever those periods are, they do not expire while
    /// the client sends bytes or drains a backlog from the socket.
    pub fn configure(mut self, change: impl FnOnce(&mut auto::Builder<Executor>)) -> Self {
        change(&mut self.http);
        self
    }

    /// Listens, and serves each client with a clone of `service`, on one of `loops`.
    pub fn listen<S, B>(
        self,
        loops: &Loops,
        on: impl Into<Listen>,
        service: S,
    ) -> Result<Listener, Error>
    where
        S: Service<Request<TimedBody>, Response = Response<B>> + Clone + Send + Sync + 'static,
        S::Error: Into<BoxError>,
        B: Body<Error: Into<BoxError>> + 'static,
    {
        self.listen_with(loops, on, move |_| service.clone())
    }

    /// Like [`listen`](Self::listen), but `make` builds each client's service on its loop. So the
    /// service can have state for its connection, and need not be `Send`.
    pub fn listen_with<S, B>(
        self,
        loops: &Loops,
        on: impl Into<Listen>,
        make: impl Fn(&Stream) -> S + Send + Sync + 'static,
    ) -> Result<Listener, Error>
    where
        S: Service<Request<TimedBody>, Response = Response<B>> + Clone + 'static,
        S::Error: Into<BoxError>,
        B: Body<Error: Into<BoxError>> + 'static,
    {
        if self.idle_timeout.is_zero() || self.stall_timeout.is_zero() {
            return Err(Error::Config("idle_timeout and stall_timeout must be above zero".into()));
        }
        let server = Arc::new(self);
        loops.listen_streams(on, move |stream| {
            let (server, service) = (server.clone(), make(&stream));
            async move {
                if let Err(error) = server.serve(stream, service).await {
                    tracing::debug!(%error, "an HTTP connection failed");
                }
            }
        })
    }

    /// Serves one connection, in a task, until it ends or is upgraded.
    pub async fn serve<S, B>(&self, stream: Stream, service: S) -> Result<(), BoxError>
    where
        S: Service<Request<TimedBody>, Response = Response<B>> + Clone + 'static,
        S::Error: Into<BoxError>,
        B: Body<Error: Into<BoxError>> + 'static,
    {
        let mut shutdown_notice = stream.shutdown_notice();
        let mut first_request_grace = start_sleep(FIRST_REQUEST_GRACE);
        let transport = Transport::for_server(stream);
        let meter = transport.meter.clone();
        let extensions = self.build_extensions(PeerInfo::from_stream(&meter.handle).await);
        let pending = PendingData::new(meter.clone());
        let request_count = Cell::new(0_u64);
        let is_http10 = Cell::new(false);
        let may_have_tunnel = Cell::new(false);

        let service = TowerToHyperService::new(service);
        let service = service_fn(|request: Request<Incoming>| {
            request_count.update(|count| count + 1);
            is_http10.set(request.version() == Version::HTTP_10);
            may_have_tunnel.update(|seen| seen || request.method() == Method::CONNECT);
            let context = RequestContext::new(&request, pending.track_response());
            let handler = service.call(self.prepare_request(request, &extensions));
            ResponseFuture { handler, context: Some(context) }
        });
        let mut http = self.http.clone();
        http.http2().timer(KeepAliveTimer(meter.clone()));
        let mut connection =
            pin!(http.serve_connection_with_upgrades(TokioIo::new(transport), service));

        let mut idle = pin!(self.wait_until_idle(&request_count));
        // hyper completes a GOAWAY only when the client answers the PING that follows it.
        let mut ignored_goaway = pin!(async {
            loop {
                self.wait_until_idle(&request_count).await;
                let has_backlog = meter.measure_drain().await.has_backlog;
                if !(has_backlog || pending.has_responses() || may_have_tunnel.get()) {
                    return;
                }
            }
        });
        let mut stall = pin!(pending.wait_for_stall(self.stall_timeout));
        let mut max_age = self.max_age.map(|(age, _)| start_sleep(age));
        let mut grace = self.max_age.map(|(age, grace)| start_sleep(age.saturating_add(grace)));
        let mut is_closing = false;
        let mut wake_filter = WakeFilter::default();
        let result = poll_fn(|cx| {
            if let Poll::Ready(result) = connection.as_mut().poll(cx) {
                return Poll::Ready(result);
            }
            let waker = match request_count.get() {
                ..WAKE_FILTER_MIN_REQUESTS => Some(cx.waker().clone()),
                _ => wake_filter.take_waker(cx.waker()),
            };
            let Some(waker) = waker else { return Poll::Pending };
            let cx = &mut Context::from_waker(&waker);
            // In HTTP/1.1, `Limits::stall` sees all the output that waits.
            if meter.is_http2() && stall.as_mut().poll(cx).is_ready() {
                let timeout = self.stall_timeout;
                return time_out(format!("the client took none of a response for {timeout:?}"));
            }
            if !is_closing {
                let has_request = request_count.get() > 0;
                is_closing = (is_ready(shutdown_notice.as_mut(), cx)
                    && (has_request || is_ready(Some(&mut first_request_grace), cx)))
                    || (has_request && is_ready(max_age.as_mut(), cx))
                    || pending.is_overdue()
                    || idle.as_mut().poll(cx).is_ready();
                if is_closing {
                    connection.as_mut().graceful_shutdown();
                    cx.waker().wake_by_ref();
                }
            } else if is_ready(grace.as_mut(), cx) {
                meter.handle.abort();
                return time_out("requests outlasted the grace of max_connection_age".into());
            } else if meter.is_http2() && ignored_goaway.as_mut().poll(cx).is_ready() {
                return time_out(format!(
                    "the client ignored a GOAWAY for {:?}",
                    self.idle_timeout
                ));
            }
            Poll::Pending
        })
        .await;
        // If the stream still exists, an upgrade has taken it.
        meter.set_upgraded();
        // HTTP/1.0 ends a body with the stream, so a clean end would hide that the body failed.
        if let Err(error) = &result
            && is_http10.get()
            && find_cause::<hyper::Error>(&**error).is_some_and(hyper::Error::is_user)
        {
            meter.handle.abort();
        }
        result
    }

    #[inline]
    fn prepare_request(
        &self,
        request: Request<Incoming>,
        extensions: &Extensions,
    ) -> Request<TimedBody> {
        let is_grpc = grpc::is_grpc(request.version(), request.headers());
        let timeout = if is_grpc { Duration::MAX } else { self.body_timeout };
        let mut request = request.map(|body| TimedBody::new(body, timeout, None));
        let from_hyper = std::mem::replace(request.extensions_mut(), extensions.clone());
        request.extensions_mut().extend(from_hyper);
        request
    }

    /// Returns the extensions that each request of a connection starts with.
    fn build_extensions(&self, peer: PeerInfo) -> Extensions {
        // A clone keeps the capacity, so these placeholders make room for axum's three entries.
        let mut extensions = Extensions::new();
        extensions.insert([(); 0]);
        extensions.insert([(); 1]);
        extensions.insert([(); 2]);
        extensions.insert([(); 3]);
        extensions.clear();
        if let Some(insert_connect_info) = &self.insert_connect_info
            && let Some(address) = peer.socket_addr()
        {
            insert_connect_info(address, &mut extensions);
        }
        extensions.insert(peer);
        extensions
    }

    /// Returns after a whole `idle_timeout` in which no request began.
    async fn wait_until_idle(&self, request_count: &Cell<u64>) {
        loop {
            let previous_count = request_count.get();
            task::sleep(self.idle_timeout).await;
            if request_count.get() == previous_count {
                return;
            }
        }
    }
}

#[inline]
fn is_ready(future: Option<&mut (impl Future + Unpin)>, cx: &mut Context<'_>) -> bool {
    future.is_some_and(|future| Pin::new(future).poll(cx).is_ready())
}

fn time_out(message: String) -> Poll<Result<(), BoxError>> {
    Poll::Ready(Err(io::Error::new(ErrorKind::TimedOut, message).into()))
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("body_timeout", &self.body_timeout)
            .field("idle_timeout", &self.idle_timeout)
            .field("stall_timeout", &self.stall_timeout)
            .field("max_age", &self.max_age)
            .finish_non_exhaustive()
    }
}

impl Default for Server {
    fn default() -> Self {
        Self::new()
    }
}
