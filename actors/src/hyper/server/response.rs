//! A handler's response on its way to hyper: tracked, cut at the gRPC deadline, and without a
//! body where HTTP forbids one.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Frame, SizeHint};
use hyper::header::CONTENT_LENGTH;
use hyper::{Method, Request, Response, StatusCode, Version};
use pin_project_lite::pin_project;
use pinloop::task::Sleep;

use super::pending::{PendingChunk, ResponseTracker};
use crate::hyper::grpc;
use crate::hyper::rt::start_sleep;

/// What a response needs to know about its request.
pub(super) struct RequestContext {
    tracker: ResponseTracker,
    /// hyper removes a forbidden body only in HTTP/1.1.
    is_http2: bool,
    is_head: bool,
    grpc_deadline: Option<Box<Sleep>>,
}

pin_project! {
    pub(super) struct ResponseFuture<F> {
        #[pin]
        pub handler: F,
        pub context: Option<RequestContext>,
    }
}

pin_project! {
    pub(super) struct ResponseBody<B> {
        #[pin]
        body: Option<B>,
        context: RequestContext,
    }
}

impl RequestContext {
    pub fn new<B>(request: &Request<B>, tracker: ResponseTracker) -> Self {
        let is_grpc = grpc::is_grpc(request.version(), request.headers());
        let grpc_timeout = is_grpc.then(|| grpc::parse_timeout(request.headers()));
        Self {
            tracker,
            is_http2: request.version() == Version::HTTP_2,
            is_head: request.method() == Method::HEAD,
            grpc_deadline: grpc_timeout.flatten().map(|timeout| Box::new(start_sleep(timeout))),
        }
    }

    #[inline]
    fn poll_expired(&mut self, cx: &mut Context<'_>) -> bool {
        self.grpc_deadline.as_mut().is_some_and(|sleep| Pin::new(sleep).poll(cx).is_ready())
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B: Body, E> Future for ResponseFuture<F> {
    type Output = Result<Response<ResponseBody<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let mut response = if this.context.as_mut().is_some_and(|it| it.poll_expired(cx)) {
            let mut response = Response::new(None);
            *response.headers_mut() = grpc::build_deadline_headers();
            response
        } else {
            ready!(this.handler.poll(cx))?.map(Some)
        };
        let context = this.context.take().expect("a response future was polled after it ended");
        if context.is_http2 {
            remove_forbidden_body(&mut response, context.is_head);
        }
        Poll::Ready(Ok(response.map(|body| ResponseBody { body, context })))
    }
}

/// RFC 9110, 6.4.1. A response to HEAD keeps the length that its body would have had.
fn remove_forbidden_body<B: Body>(response: &mut Response<Option<B>>, is_head: bool) {
    if response.status() == StatusCode::NO_CONTENT {
        *response.body_mut() = None;
        response.headers_mut().remove(CONTENT_LENGTH);
    } else if response.status() == StatusCode::NOT_MODIFIED {
        *response.body_mut() = None;
    } else if is_head
        && let Some(body) = response.body_mut().take()
        && let Some(length @ 1..) = body.size_hint().exact()
    {
        response.headers_mut().entry(CONTENT_LENGTH).or_insert(length.into());
    }
}

impl<B: Body> Body for ResponseBody<B> {
    type Data = PendingChunk<B::Data>;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Self::Data>, B::Error>>> {
        let mut this = self.project();
        let Some(body) = this.body.as_mut().as_pin_mut() else { return Poll::Ready(None) };
        if this.context.poll_expired(cx) {
            this.body.set(None);
            return Poll::Ready(Some(Ok(Frame::trailers(grpc::build_deadline_trailers()))));
        }
        let to_chunk = |data| PendingChunk::new(data, this.context.tracker.clone());
        body.poll_frame(cx).map_ok(|frame| frame.map_data(to_chunk))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or_else(|| SizeHint::with_exact(0), Body::size_hint)
    }
}
