//! A request, and the checks on its head.

use std::borrow::Cow;
use std::mem::MaybeUninit;

use httparse::Status;

use super::{Refusal, Responder, Response};

const MAX_HEADERS: usize = 100;

/// A whole request, lent from the read buffer. Only a body that came in chunks is a copy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request<'a> {
    pub(super) method: &'a str,
    pub(super) target: &'a str,
    /// It has passed the parser, so each line after the first is a header or blank.
    pub(super) head: &'a [u8],
    pub(super) body: Cow<'a, [u8]>,
    pub(crate) responder: Responder,
}

/// A request without its body.
pub(super) struct Head<'a> {
    pub request: Request<'a>,
    pub length: usize,
    /// The length of the body, or `None` if it comes in chunks.
    pub body: Option<usize>,
    pub expects_continue: bool,
}

impl<'a> Request<'a> {
    /// The method. Answer `HEAD` as you would `GET`: the body is left out for you.
    #[inline]
    pub fn method(&self) -> &'a str {
        self.method
    }

    /// The path, without the query. Percent escapes and `..` are left as they came.
    #[inline]
    pub fn path(&self) -> &'a str {
        let path = self.target.split_once('?').map_or(self.target, |(path, _)| path);
        if path.starts_with('/') {
            return path;
        }
        // A client may send a whole URL, as it would to a proxy.
        path.split_once("://")
            .map_or(path, |(_, rest)| rest.find('/').map_or("/", |at| &rest[at..]))
    }

    /// What follows the `?`, as it came.
    pub fn query(&self) -> Option<&'a str> {
        self.target.split_once('?').map(|(_, query)| query)
    }

    /// The value of the first header with this name, in any letter case.
    pub fn header(&self, name: &str) -> Option<&'a [u8]> {
        self.values(name).next()
    }

    /// Every header's name and value, in order.
    pub fn headers(&self) -> impl Iterator<Item = (&'a str, &'a [u8])> + use<'a> {
        self.head.trim_ascii_start().split(|&byte| byte == b'\n').skip(1).filter_map(|line| {
            let (name, value) = line.split_at(memchr::memchr(b':', line)?);
            Some((str::from_utf8(name).ok()?, value[1..].trim_ascii()))
        })
    }

    /// The items of every header with this name, for one that holds a list with commas.
    pub fn list(&self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.values(name).flat_map(items)
    }

    /// The body, which may be empty.
    #[inline]
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// Begins the response, with a status from 200 to 599.
    #[inline]
    pub fn respond<'r>(&self, status: u16) -> Response<'r> {
        self.responder.respond(status)
    }

    /// What it takes to respond later, from the outcome of a job or an ask.
    #[inline]
    pub fn responder(&self) -> Responder {
        self.responder
    }

    fn values(&self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.headers().filter(move |(it, _)| it.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }
}

impl<'a> Head<'a> {
    /// Returns `None` if `input` is only the start of a head. Even if it fails, `is_head` says
    /// whether the method is `HEAD`.
    pub fn parse(input: &'a [u8], is_head: &mut bool) -> Result<Option<Self>, Refusal> {
        let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
        let mut parsed = httparse::Request::new(&mut []);
        let status = parsed.parse_with_uninit_headers(input, &mut headers);
        *is_head = parsed.method == Some("HEAD");
        let (Status::Complete(length), Some(method), Some(target)) =
            (status.map_err(malformed)?, parsed.method, parsed.path)
        else {
            return Ok(None);
        };
        let old = parsed.version == Some(0);
        let (mut body, mut hosts, mut encoded) = (None, 0, false);
        let (mut close, mut keep_alive, mut expects_continue) = (false, false, false);
        for &httparse::Header { name, value } in &*parsed.headers {
            if name.eq_ignore_ascii_case("host") {
                hosts += 1;
            } else if name.eq_ignore_ascii_case("connection") {
                close |= items(value).any(|item| item.eq_ignore_ascii_case(b"close"));
                keep_alive |= items(value).any(|item| item.eq_ignore_ascii_case(b"keep-alive"));
            } else if name.eq_ignore_ascii_case("content-length") {
                let length = content_length(value)?;
                if body.replace(length).is_some_and(|other| other != length) {
                    return Err(Refusal::new(400, "the Content-Length headers differ"));
                }
            } else if name.eq_ignore_ascii_case("transfer-encoding") {
                encoded = true;
            } else if name.eq_ignore_ascii_case("expect") && !old {
                expects_continue = value.eq_ignore_ascii_case(b"100-continue");
                if !expects_continue {
                    return Err(Refusal::new(417, "only `Expect: 100-continue` is supported"));
                }
            }
        }
        if hosts > 1 || hosts == 0 && !old {
            return Err(Refusal::new(400, "a request needs exactly one Host header"));
        } else if method == "CONNECT" {
            return Err(Refusal::new(501, "CONNECT is not supported"));
        }
        let responder =
            Responder { head_only: *is_head, old, last: close || old && !keep_alive, number: 0 };
        let head = &input[..length];
        let request = Request { method, target, head, body: Cow::default(), responder };
        if encoded {
            check_encoding(&request, body.is_some())?;
        }
        let body = (!encoded).then_some(body.unwrap_or(0));
        Ok(Some(Self { request, length, body, expects_continue }))
    }
}

/// Passes only a request whose end no other server could see elsewhere (RFC 9112, section 6.1).
fn check_encoding(request: &Request, has_length: bool) -> Result<(), Refusal> {
    let is_chunked = |coding: &[u8]| coding.eq_ignore_ascii_case(b"chunked");
    let codings = || request.list("transfer-encoding");
    if has_length {
        Err(Refusal::new(400, "a request cannot have both Transfer-Encoding and Content-Length"))
    } else if request.responder.old {
        Err(Refusal::new(400, "HTTP/1.0 has no Transfer-Encoding"))
    } else if !codings().last().is_some_and(is_chunked) {
        Err(Refusal::new(400, "the Transfer-Encoding must end in `chunked`"))
    } else if !request.values("transfer-encoding").map(is_chunked).eq([true]) {
        Err(Refusal::new(501, "only `Transfer-Encoding: chunked` is supported"))
    } else {
        Ok(())
    }
}

fn items(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

/// Digits only: a sign that one server takes and another does not lets a request be smuggled.
fn content_length(value: &[u8]) -> Result<usize, Refusal> {
    if value.is_empty() || !value.iter().all(u8::is_ascii_digit) {
        return Err(Refusal::new(400, "the Content-Length is not a number"));
    }
    let add = |sum: usize, digit: &u8| sum.saturating_mul(10).saturating_add((digit - b'0').into());
    Ok(value.iter().fold(0, add))
}

fn malformed(error: httparse::Error) -> Refusal {
    match error {
        httparse::Error::TooManyHeaders => {
            Refusal::new(431, format!("the request has more than {MAX_HEADERS} headers"))
        }
        httparse::Error::Version => {
            Refusal::new(505, "the request line must end in HTTP/1.1 or HTTP/1.0")
        }
        httparse::Error::Token => Refusal::new(400, "the request's method or target is malformed"),
        error => Refusal::new(400, format!("the request has an {error}")),
    }
}
