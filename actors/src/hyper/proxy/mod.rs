//! A reverse proxy, as RFC 9110 and RFC 9112 specify a gateway.

mod headers;
mod target;

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::task::{Context, Poll};

use http_body_util::Either;
use hyper::body::Body;
use hyper::header::{
    CONNECTION, CONTENT_TYPE, EXPECT, HOST, HeaderValue, MAX_FORWARDS, TE, UPGRADE,
};
use hyper::http::uri::{Authority, Scheme};
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;
use pinloop::{Error, task};
use tower_service::Service;

use super::{BoxFuture, Client, PeerInfo, TimedBody, grpc, is_timeout};

/// The upstream's response, or the proxy's own with a line of text.
type ProxyResponse = Response<Either<TimedBody, String>>;

/// A tower service that forwards each request to one upstream server. Serve it with
/// [`Server`](super::Server). It is cheap to clone.
///
/// Bodies and trailers stream both ways, and WebSockets pass through. The manual's page on async code
/// lists the headers that it changes, and the statuses that it answers with itself.
///
/// ```
/// use pinloop_actors::hyper::{Client, Proxy, Server};
///
/// let runtime = pinloop::Runtime::new()?;
/// let proxy = Proxy::new(Client::new(&runtime)?, "http://localhost:8080")?;
/// Server::new().listen(&runtime, "127.0.0.1:0", proxy)?;
/// # Ok::<(), pinloop::Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "ReverseProxy", alias = "Gateway")]
#[must_use]
pub struct Proxy {
    upstream: Arc<Upstream>,
    rewrites_host: bool,
}

#[derive(Debug)]
struct Upstream {
    client: Client<TimedBody>,
    scheme: Scheme,
    authority: Authority,
}

/// A response that the proxy gives itself.
struct LocalResponse {
    status: StatusCode,
    reason: &'static str,
}

impl Proxy {
    /// Forwards to `upstream`, which is a scheme and an authority such as `http://localhost:8080`.
    pub fn new(client: Client<TimedBody>, upstream: &str) -> Result<Self, Error> {
        let parts = upstream.parse::<Uri>().map(Uri::into_parts).unwrap_or_default();
        if let Some((scheme, authority)) = parts.scheme.zip(parts.authority)
            && target::is_valid_host(authority.as_str().as_bytes())
            && parts.path_and_query.is_none_or(|path| path == "/")
        {
            let upstream = Arc::new(Upstream { client, scheme, authority });
            return Ok(Self { upstream, rewrites_host: false });
        }
        Err(Error::Config(format!("upstream {upstream:?} is not SCHEME://HOST[:PORT]")))
    }

    /// Sends the upstream's own name as `Host`, and the client's in `X-Forwarded-Host`. An HTTP/2
    /// upstream needs this, since `:authority` always names the upstream and the two must agree.
    pub fn rewrite_host(self) -> Self {
        Self { rewrites_host: true, ..self }
    }

    /// Forwards one request, in a task. A failure becomes a response with an error status.
    pub async fn forward(&self, request: Request<TimedBody>) -> ProxyResponse {
        match self.try_forward(request).await {
            Ok(response) => response.map(Either::Left),
            Err(local) => local.into_response(),
        }
    }

    async fn try_forward(
        &self,
        mut request: Request<TimedBody>,
    ) -> Result<Response<TimedBody>, LocalResponse> {
        let client_upgrade = self.prepare_request(&mut request)?;
        let mut response = self.upstream.client.request(request).await.map_err(classify_error)?;
        if let Some(upgrades) = prepare_response(&mut response, client_upgrade)? {
            task::spawn(run_tunnel(upgrades));
        }
        Ok(response)
    }

    /// Makes it a request to the upstream. Returns the client's side of an upgrade to WebSocket.
    fn prepare_request(
        &self,
        request: &mut Request<TimedBody>,
    ) -> Result<Option<OnUpgrade>, LocalResponse> {
        let host = target::validate_target(request).map_err(LocalResponse::bad_request)?;
        if headers::has_unsupported_coding(request.headers()) {
            let reason = "the only supported transfer coding is chunked";
            return Err(LocalResponse { status: StatusCode::NOT_IMPLEMENTED, reason });
        }
        decrement_max_forwards(request)?;

        let version = std::mem::replace(request.version_mut(), Version::HTTP_11);
        let is_upgrade = version == Version::HTTP_11
            && request.method() == Method::GET
            && headers::has_token(request.headers(), CONNECTION, "upgrade")
            && headers::has_token(request.headers(), UPGRADE, "websocket");
        let accepts_trailers =
            version != Version::HTTP_10 && headers::has_token(request.headers(), TE, "trailers");
        let has_body = !request.body().is_end_stream();
        let removed_trailers = headers::remove_hop_by_hop(request.headers_mut(), has_body);
        request.body_mut().remove_trailers(removed_trailers);

        let peer = request.extensions_mut().remove::<PeerInfo>();
        let headers = request.headers_mut();
        headers::join_cookies(headers);
        headers::add_forwarding(headers, version, peer.as_ref());
        if self.rewrites_host {
            headers.remove(HOST);
        }
        if let Some(host) = host {
            headers.insert(if self.rewrites_host { headers::X_FORWARDED_HOST } else { HOST }, host);
        }
        if version == Version::HTTP_10 {
            headers.remove(EXPECT);
        }
        if is_upgrade {
            headers::add_websocket_upgrade(headers);
        }
        if accepts_trailers {
            headers.insert(TE, HeaderValue::from_static("trailers"));
            // In HTTP/2, hyper removes the headers that `Connection` names, and gRPC needs `TE`.
            if !grpc::has_content_type(headers) {
                headers.append(CONNECTION, HeaderValue::from_static("te"));
            }
        }

        let mut uri = std::mem::take(request.uri_mut()).into_parts();
        uri.scheme = Some(self.upstream.scheme.clone());
        uri.authority = Some(self.upstream.authority.clone());
        *request.uri_mut() = Uri::from_parts(uri)
            .map_err(|_| LocalResponse::bad_request("the request target has no path"))?;
        Ok(is_upgrade.then(|| upgrade::on(request)))
    }
}

/// Makes it a response to the client. Returns both sides of an upgrade.
fn prepare_response(
    response: &mut Response<TimedBody>,
    client_upgrade: Option<OnUpgrade>,
) -> Result<Option<[OnUpgrade; 2]>, LocalResponse> {
    let has_body = !response.body().is_end_stream();
    if has_body && headers::has_unsupported_coding(response.headers()) {
        return Err(LocalResponse::bad_gateway("the upstream used an unsupported transfer coding"));
    }
    let offers_websocket = headers::has_token(response.headers(), UPGRADE, "websocket");
    let removed_trailers = headers::remove_hop_by_hop(response.headers_mut(), has_body);
    response.body_mut().remove_trailers(removed_trailers);
    *response.version_mut() = Version::HTTP_11;

    let is_switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if offers_websocket && (is_switching || response.status() == StatusCode::UPGRADE_REQUIRED) {
        headers::add_websocket_upgrade(response.headers_mut());
    }
    match client_upgrade {
        _ if !is_switching => Ok(None),
        Some(client) if offers_websocket => Ok(Some([client, upgrade::on(response)])),
        _ => Err(LocalResponse::bad_gateway("the upstream switched to an unrequested protocol")),
    }
}

/// RFC 9110, 7.6.2: at zero, the proxy is the final recipient of an OPTIONS or a TRACE.
fn decrement_max_forwards(request: &mut Request<TimedBody>) -> Result<(), LocalResponse> {
    let final_status = match *request.method() {
        Method::OPTIONS => StatusCode::OK,
        Method::TRACE => StatusCode::NOT_IMPLEMENTED,
        _ => return Ok(()),
    };
    let Some(value) = request.headers_mut().get_mut(MAX_FORWARDS) else { return Ok(()) };
    let count = value.to_str().ok().and_then(|text| text.parse::<u64>().ok());
    let count = count.ok_or(LocalResponse::bad_request("Max-Forwards is not a number"))?;
    let exhausted = LocalResponse { status: final_status, reason: "Max-Forwards is 0" };
    *value = count.checked_sub(1).ok_or(exhausted)?.into();
    Ok(())
}

/// Tells a failure of the client's body from a failure of the upstream.
fn classify_error(error: io::Error) -> LocalResponse {
    if error.kind() == ErrorKind::InvalidData {
        tracing::debug!(?error, "the body of a proxied request failed");
        if error.get_ref().is_some_and(|cause| is_timeout(cause)) {
            let reason = "the request body timed out";
            return LocalResponse { status: StatusCode::REQUEST_TIMEOUT, reason };
        }
        return LocalResponse::bad_request("the request body is malformed or incomplete");
    }
    tracing::warn!(?error, "the upstream request failed");
    if error.kind() == ErrorKind::TimedOut {
        return LocalResponse {
            status: StatusCode::GATEWAY_TIMEOUT,
            reason: "the upstream timed out",
        };
    }
    LocalResponse::bad_gateway("the upstream gave no valid response")
}

async fn run_tunnel([client, upstream]: [OnUpgrade; 2]) {
    if let (Ok(client), Ok(upstream)) = (client.await, upstream.await) {
        let mut client = TokioIo::new(client);
        let mut upstream = TokioIo::new(upstream);
        if let Err(error) = tokio::io::copy_bidirectional(&mut client, &mut upstream).await {
            tracing::debug!(%error, "a proxied WebSocket failed");
        }
    }
}

impl LocalResponse {
    fn bad_request(reason: &'static str) -> Self {
        Self { status: StatusCode::BAD_REQUEST, reason }
    }

    fn bad_gateway(reason: &'static str) -> Self {
        Self { status: StatusCode::BAD_GATEWAY, reason }
    }

    fn into_response(self) -> ProxyResponse {
        let mut response =
            Response::new(Either::Right(format!("{}: {}\n", self.status, self.reason)));
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        // After these, the position of the client's next request may be unknown.
        if self.status.is_client_error() {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}

impl Service<Request<TimedBody>> for Proxy {
    type Response = ProxyResponse;
    type Error = !;
    type Future = BoxFuture<Result<ProxyResponse, !>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), !>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<TimedBody>) -> Self::Future {
        let proxy = self.clone();
        Box::pin(async move { Ok(proxy.forward(request).await) })
    }
}
