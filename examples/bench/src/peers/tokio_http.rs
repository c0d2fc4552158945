//! hyper and axum on tokio.

use std::error::Error;
use std::future::ready;
use std::io;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::Full;
use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::http::uri::Authority;
use hyper::server::conn::http1;
use hyper::{Request, Response};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tower::Service;

use super::{configure_tokio, serve_on_runtime, serve_tokio};
use crate::common::Options;
use crate::common::server::{HTTP_BODY, build_router, set_upstream};

/// The default of pinloop's `Server` and `Client`, which also time bodies and stalled responses.
const TIMEOUT: Duration = Duration::from_secs(30);

type BoxError = Box<dyn Error + Send + Sync>;

/// Bare hyper, without timeouts.
pub fn serve_http(_: &Options) -> Result<()> {
    let service = hyper::service::service_fn(|_| {
        let mut response = Response::new(Full::new(Bytes::from_static(HTTP_BODY.as_bytes())));
        let content_type = HeaderValue::from_static("text/plain; charset=utf-8");
        response.headers_mut().insert(CONTENT_TYPE, content_type);
        ready(Ok::<_, !>(response))
    });
    serve_tokio(|stream| async move {
        let mut http = http1::Builder::new();
        let served = http.pipeline_flush(true).serve_connection(TokioIo::new(stream), service);
        served.await.map_err(io::Error::other)
    })
}

pub fn serve_axum(_: &Options) -> Result<()> {
    serve_with_timeouts(true, build_router())
}

pub fn serve_gateway(options: &Options) -> Result<()> {
    let upstream: Authority = options.get_upstream()?.to_string().parse()?;
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let client =
        Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector);
    let service = tower::service_fn(move |request: Request<Incoming>| {
        let response = client.request(set_upstream(request, &upstream));
        async { tokio::time::timeout(TIMEOUT, response).await?.map_err(io::Error::other) }
    });
    serve_with_timeouts(false, service)
}

fn serve_with_timeouts<S, B>(pipeline_flush: bool, service: S) -> Result<()>
where
    S: Service<Request<Incoming>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new()).header_read_timeout(TIMEOUT);
    http.http1().pipeline_flush(pipeline_flush);
    http.http2().timer(TokioTimer::new()).keep_alive_interval(TIMEOUT);
    serve_on_runtime(configure_tokio().enable_time().build()?, |stream| {
        let service = TowerToHyperService::new(service.clone());
        let served =
            http.serve_connection_with_upgrades(TokioIo::new(stream), service).into_owned();
        async { served.await.map_err(io::Error::other) }
    })
}
