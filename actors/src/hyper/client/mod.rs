//! hyper's pooled client, over pinloop's streams.

mod attempt;
mod pool;
mod upload;

use std::fmt;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::Body;
use hyper::header::{CONTENT_LENGTH, HeaderValue, TRANSFER_ENCODING};
use hyper::{Method, Request, Response, Uri, Version};
use hyper_util::client::legacy;
use pinloop::{Connect, Loops, Outcome, task};
use tower_service::Service;

use self::attempt::{Attempt, Retry};
use self::pool::Pool;
pub(super) use self::upload::UploadProgress;
use self::upload::{UploadBody, UploadSource};
use super::{BoxError, BoxFuture, TimedBody, grpc, is_timeout};

type Route = Arc<dyn Fn(&Uri) -> io::Result<Connect> + Send + Sync>;
type Configure = Box<dyn Fn(&mut legacy::Builder)>;

/// hyper's client, with a pool of connections on each loop. It is cheap to clone.
///
/// A request from a task uses the pool of its own loop, and one from elsewhere the first.
/// Dropping its future or its response ends the request, and so does a server that is silent for
/// [`ClientBuilder::timeout`].
///
/// ```
/// use pinloop_actors::hyper::{Client, hyper::{Request, StatusCode}};
///
/// async fn get_status(client: &Client<String>) -> Option<StatusCode> {
///     let request = Request::get("http://localhost:8080/").body(String::new()).ok()?;
///     Some(client.request(request).await.ok()?.status())
/// }
///
/// let client = Client::<String>::new(&*pinloop::Runtime::new()?)?;
/// # Ok::<(), pinloop::Error>(())
/// ```
pub struct Client<B> {
    pools: Arc<[Pool<B>]>,
    timeout: Duration,
}

/// The settings of a [`Client`].
#[must_use]
pub struct ClientBuilder {
    route: Route,
    configure: Configure,
    timeout: Duration,
}

impl<B: Body<Error: Into<BoxError>> + Send + Unpin + 'static> Client<B> {
    /// A client for `http` URIs, with the default settings.
    pub fn new(loops: &Loops) -> Outcome<Self> {
        ClientBuilder::new().build(loops)
    }

    /// Sends a request, whose URI must be absolute.
    ///
    /// It is sent once more if it is idempotent and its pooled connection closes before the
    /// response, or if an HTTP/2 server refuses it unprocessed. A streamed body allows that only
    /// within its first 64 KiB.
    ///
    /// | Kind of error | Cause |
    /// |---|---|
    /// | `TimedOut` | Any timeout, that of connecting included |
    /// | `InvalidData` | The request's body failed. It holds that error |
    /// | `InvalidInput` | An HTTP/1.0 request has a body of unknown length |
    /// | `Other` | It holds a [`legacy::Error`] |
    pub fn request(
        &self,
        request: Request<B>,
    ) -> impl Future<Output = io::Result<Response<TimedBody>>> + Send + use<B> {
        let client = self.clone();
        let pool_index = self.pools.iter().position(|pool| pool.event_loop.is_current());
        async move { send(&client.pools[pool_index.unwrap_or(0)], request, client.timeout).await }
    }
}

async fn send<B: Body<Error: Into<BoxError>> + Send + Unpin + 'static>(
    pool: &Pool<B>,
    mut request: Request<B>,
    timeout: Duration,
) -> io::Result<Response<TimedBody>> {
    declare_framing(&mut request)?;
    let (head, body) = request.into_parts();
    let source = UploadSource::new(body);
    let upload = source.as_ref().map(|source| source.progress.clone());
    let attempt = Attempt { timeout, upload: upload.as_ref(), started_at: task::now() };

    let request = Request::from_parts(head.clone(), UploadBody::new(source.clone()));
    let mut result = attempt.send(&pool.pooled, request).await?;
    if let Err(error) = &result
        && let Some(retry) = attempt.plan_retry(&head.method, error)
        && let Some(body) = UploadBody::for_retry(source.clone())
    {
        let client = match retry {
            Retry::OnPool => &pool.pooled,
            Retry::OnNewConnection => &pool.unpooled,
        };
        // Boxed, so that this rare path does not enlarge every request's future.
        result = Box::pin(attempt.send(client, Request::from_parts(head, body))).await?;
    }

    match result {
        Ok(response) if grpc::is_grpc(response.version(), response.headers()) => {
            Ok(response.map(|body| TimedBody::new(body, Duration::MAX, None)))
        }
        Ok(response) => Ok(response.map(|body| TimedBody::new(body, timeout, upload))),
        Err(error) => Err(match source.and_then(|source| source.take_error()) {
            Some(body_error) => io::Error::new(ErrorKind::InvalidData, body_error),
            None if is_timeout(&error) => io::Error::new(ErrorKind::TimedOut, error),
            None => io::Error::other(error),
        }),
    }
}

/// Marks a body of unknown length as chunked. hyper would discard that of a GET or a HEAD, and
/// any in HTTP/1.0. It removes the header for HTTP/2.
fn declare_framing<B: Body>(request: &mut Request<B>) -> io::Result<()> {
    if request.body().is_end_stream()
        || request.body().size_hint().exact().is_some()
        || request.headers().contains_key(CONTENT_LENGTH)
        || request.method() == Method::CONNECT
    {
        return Ok(());
    } else if request.version() == Version::HTTP_10 {
        return Err(invalid_input("an HTTP/1.0 request with a body needs a Content-Length"));
    }
    request.headers_mut().entry(TRANSFER_ENCODING).or_insert(HeaderValue::from_static("chunked"));
    Ok(())
}

impl ClientBuilder {
    /// The settings of [`Client::new`].
    pub fn new() -> Self {
        let route = |uri: &Uri| match uri.scheme_str() {
            Some("http") => resolve_target(uri, 80),
            _ => Err(invalid_input(format!(
                "{uri} is not `http`; for `https`, use `ClientBuilder::tls`"
            ))),
        };
        Self {
            route: Arc::new(route),
            configure: Box::new(|_| ()),
            timeout: Duration::from_secs(60),
        }
    }

    /// How long to wait for a response to begin, and then for each piece of [its body](TimedBody).
    /// Default: 60 s.
    ///
    /// It restarts whenever the server takes some of the request's body, and does not run while
    /// that body is a [`TimedBody`] that waits for its own sender. A gRPC call over HTTP/2 is
    /// exempt; with a `grpc-timeout`, its response must begin within the sum of the two.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Adds `https` URIs. It uses HTTP/2 if `config` offers that by ALPN and the server agrees.
    #[cfg(feature = "tls")]
    pub fn tls(self, config: Arc<rustls::ClientConfig>) -> Self {
        let other = self.route.clone();
        self.route(move |uri| {
            if uri.scheme_str() != Some("https") {
                return other(uri);
            }
            let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
            let name = rustls::pki_types::ServerName::try_from(host).map_err(invalid_input)?;
            let config = config.clone();
            let stage = move || crate::tls::Tls::client(config.clone(), name.clone());
            Ok(resolve_target(uri, 443)?.stage(stage))
        })
    }

    /// Chooses where and how to connect for a URI: a Unix socket, say, or other stages.
    pub fn route(
        self,
        route: impl Fn(&Uri) -> io::Result<Connect> + Send + Sync + 'static,
    ) -> Self {
        Self { route: Arc::new(route), ..self }
    }

    /// Changes hyper's own settings, such as `http2_only` or the size of each loop's pool.
    pub fn configure(self, change: impl Fn(&mut legacy::Builder) + 'static) -> Self {
        let earlier = self.configure;
        let configure = move |builder: &mut legacy::Builder| {
            earlier(builder);
            change(builder);
        };
        Self { configure: Box::new(configure), ..self }
    }

    /// Starts an actor on each of `loops` to drive the connections there. They end when the
    /// client and its responses have been dropped.
    pub fn build<B: Body<Error: Into<BoxError>> + Send + Unpin + 'static>(
        self,
        loops: &Loops,
    ) -> Outcome<Client<B>> {
        let pools = loops.each().map(|event_loop| Pool::new(event_loop, &self));
        Ok(Client { pools: pools.collect::<Outcome<_>>()?, timeout: self.timeout })
    }
}

fn resolve_target(uri: &Uri, default_port: u16) -> io::Result<Connect> {
    let host = uri.host().ok_or_else(|| invalid_input(format!("{uri} has no host")))?;
    Ok(Connect::new(format!("{host}:{}", uri.port_u16().unwrap_or(default_port))))
}

fn invalid_input(error: impl Into<BoxError>) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, error)
}

impl<B: Body<Error: Into<BoxError>> + Send + Unpin + 'static> Service<Request<B>> for Client<B> {
    type Response = Response<TimedBody>;
    type Error = io::Error;
    type Future = BoxFuture<io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        Box::pin(self.request(request))
    }
}

impl<B> Clone for Client<B> {
    fn clone(&self) -> Self {
        Self { pools: self.pools.clone(), timeout: self.timeout }
    }
}

impl Default for ClientBuilder {
    fn default() -> Self {
        Self::new()
    }
}

impl<B> fmt::Debug for Client<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("pools", &self.pools.len()).finish()
    }
}

impl fmt::Debug for ClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientBuilder").finish_non_exhaustive()
    }
}
