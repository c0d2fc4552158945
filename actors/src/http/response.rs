//! A response, and its bytes.

use std::cell::RefCell;
use std::fmt::NumBuffer;
use std::time::{SystemTime, UNIX_EPOCH};

/// What a response must know of its request, such as whether that was `HEAD`.
///
/// ```
/// # use pinloop::{Connection, Context};
/// # use pinloop_actors::http::{Http, Request};
/// # struct Report;
/// # impl Connection for Report {
/// #     type Codec = Http;
/// #     type Message = ();
/// fn frame(&mut self, request: Request, cx: &mut Context<Self>) {
///     let responder = request.responder();
///     cx.offload_then(|| std::fs::read("report.csv"), move |_, file, cx| match file {
///         Ok(Ok(bytes)) => cx.write(responder.respond(200).body("text/csv", &bytes)),
///         _ => cx.write(responder.respond(500)),
///     });
/// }
/// # }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Responder {
    pub(super) head_only: bool,
    /// The request was HTTP/1.0.
    pub(crate) old: bool,
    pub(crate) last: bool,
    /// Counts the connection's requests, so that the latest can be told from the others.
    pub(super) number: u16,
}

/// A whole response, from [`Request::respond`](super::Request::respond). It borrows its parts.
///
/// One that would be malformed, as with a line break in a header, is logged and sent as a 500.
/// So the responses after it still match their requests.
#[derive(Clone, Copy, Debug)]
#[must_use = "a response does nothing until it is written"]
pub struct Response<'a> {
    pub(crate) to: Responder,
    status: u16,
    headers: &'a [(&'a str, &'a str)],
    content_type: Option<&'a str>,
    body: &'a [u8],
}

impl Responder {
    /// Begins the response, with a status from 200 to 599.
    #[inline]
    pub fn respond<'a>(self, status: u16) -> Response<'a> {
        Response { to: self, status, headers: &[], content_type: None, body: &[] }
    }

    /// Whether the connection closes after this response.
    #[inline]
    pub(crate) fn is_last(self) -> bool {
        self.last
    }
}

impl<'a> Response<'a> {
    /// Sets the body to plain text.
    #[inline]
    pub fn text(self, text: &'a str) -> Self {
        self.body("text/plain; charset=utf-8", text)
    }

    /// Sets the body and its `Content-Type`.
    #[inline]
    pub fn body(self, content_type: &'a str, body: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { content_type: Some(content_type), body: body.as_ref(), ..self }
    }

    /// Sets further headers. `Content-Length`, `Date` and `Transfer-Encoding` are the codec's own.
    ///
    /// `Connection` may only be `close`, which closes the connection after this response.
    #[inline]
    pub fn headers(self, headers: &'a [(&'a str, &'a str)]) -> Self {
        Self { headers, ..self }
    }

    /// Whether the handler has asked for the connection to close.
    #[inline]
    pub(crate) fn closes(&self) -> bool {
        self.headers.iter().any(is_close)
    }

    pub(super) fn write(&self, output: &mut Vec<u8>) {
        let to = Responder { last: self.to.last || self.closes(), ..self.to };
        if let Some(fault) = self.fault() {
            tracing::error!(status = self.status, fault, "sent a 500 for a malformed response");
            return to.respond(500).text(&format!("bad response: {fault}\n")).write(output);
        }
        output.reserve(self.body.len() + 192);
        output.extend_from_slice(b"HTTP/1.1 ");
        write_number(self.status.into(), output);
        output.push(b' ');
        output.extend_from_slice(phrase(self.status).as_bytes());
        write_date(output);
        if let Some(content_type) = self.content_type {
            write_header("Content-Type", content_type, output);
        }
        if self.may_have_body() {
            write_header("Content-Length", "", output);
            write_number(self.body.len(), output);
        }
        if to.last || to.old {
            write_header("Connection", if to.last { "close" } else { "keep-alive" }, output);
        }
        self.further_headers().for_each(|(name, value)| write_header(name, value, output));
        output.extend_from_slice(b"\r\n\r\n");
        if !self.to.head_only {
            output.extend_from_slice(self.body);
        }
    }

    fn further_headers(&self) -> impl Iterator<Item = &(&'a str, &'a str)> {
        self.headers.iter().filter(|header| !is_close(header))
    }

    fn may_have_body(&self) -> bool {
        !matches!(self.status, 204 | 304)
    }

    fn fault(&self) -> Option<&'static str> {
        let names = || self.further_headers().map(|&(name, _)| name);
        let mut values = self.headers.iter().map(|&(_, value)| value).chain(self.content_type);
        let own = ["connection", "content-length", "date", "transfer-encoding"];
        if !(200..600).contains(&self.status) {
            Some("the status is not from 200 to 599")
        } else if !self.may_have_body() && !self.body.is_empty() {
            Some("a 204 or 304 has no body")
        } else if !names().map(str::as_bytes).all(is_token) {
            Some("a header's name is not a token")
        } else if names().any(|name| own.iter().any(|own| name.eq_ignore_ascii_case(own))) {
            Some("a header is one that the codec sets")
        } else if values.any(|value| value.bytes().any(|it| it.is_ascii_control() && it != b'\t')) {
            Some("a header's value has a control character")
        } else {
            None
        }
    }
}

fn is_close((name, value): &(&str, &str)) -> bool {
    name.eq_ignore_ascii_case("connection") && value.eq_ignore_ascii_case("close")
}

pub(super) fn is_token(name: &[u8]) -> bool {
    !name.is_empty()
        && name.iter().all(|it| it.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(it))
}

/// Ends the line before, and leaves its own open.
#[inline]
fn write_header(name: &str, value: &str, output: &mut Vec<u8>) {
    for part in ["\r\n", name, ": ", value] {
        output.extend_from_slice(part.as_bytes());
    }
}

fn write_number(number: usize, output: &mut Vec<u8>) {
    output.extend_from_slice(number.format_into(&mut NumBuffer::new()).as_bytes());
}

fn write_date(output: &mut Vec<u8>) {
    thread_local! {
        /// Formatted once a second.
        static DATE: RefCell<(u64, String)> = const { RefCell::new((u64::MAX, String::new())) };
    }
    let now = SystemTime::now();
    let Ok(since_epoch) = now.duration_since(UNIX_EPOCH) else { return };
    DATE.with_borrow_mut(|(second, text)| {
        if std::mem::replace(second, since_epoch.as_secs()) != *second {
            *text = httpdate::fmt_http_date(now);
        }
        write_header("Date", text, output);
    });
}

/// Clients ignore the phrase, and it may be empty.
fn phrase(status: u16) -> &'static str {
    match status {
        200 => "OK",
        201 => "Created",
        202 => "Accepted",
        204 => "No Content",
        301 => "Moved Permanently",
        302 => "Found",
        303 => "See Other",
        304 => "Not Modified",
        400 => "Bad Request",
        401 => "Unauthorized",
        403 => "Forbidden",
        404 => "Not Found",
        405 => "Method Not Allowed",
        408 => "Request Timeout",
        411 => "Length Required",
        413 => "Content Too Large",
        414 => "URI Too Long",
        417 => "Expectation Failed",
        426 => "Upgrade Required",
        429 => "Too Many Requests",
        431 => "Request Header Fields Too Large",
        500 => "Internal Server Error",
        501 => "Not Implemented",
        503 => "Service Unavailable",
        505 => "HTTP Version Not Supported",
        _ => "",
    }
}
