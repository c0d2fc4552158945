//! The server's side of HTTP/1.1, for metrics, health checks and the way into a WebSocket.
//!
//! It is not a web framework: a request arrives whole, and gets one whole response.

mod chunked;
mod request;
mod response;

use std::time::Duration;

use pinloop::Exit;
use pinloop::codec::{Codec, CodecError, DEFAULT_LIMIT, Duty, Encode};

use self::chunked::Chunks;
use self::request::Head;
pub use self::request::Request;
pub use self::response::{Responder, Response};

/// A large body earns this much time for each byte that arrives, so 4 kB a second is enough.
const TIME_PER_BYTE: Duration = Duration::from_micros(250);

/// Decodes [`Request`]s and encodes [`Response`]s.
///
/// Answer each request once: in [`frame`](pinloop::Connection::frame), or from the outcome of a
/// job or ask begun there. The codec sees to keep-alive, `HEAD`, chunked bodies,
/// `Expect: 100-continue` and the deadline. It answers a request that it refuses with a status and
/// the reason, then closes.
///
/// ```
/// use pinloop::{Connection, Context, Runtime};
/// use pinloop_actors::http::{Http, Request};
///
/// struct Health;
///
/// impl Connection for Health {
///     type Codec = Http;
///     type Message = !;
///
///     fn frame(&mut self, request: Request, cx: &mut Context<Self>) {
///         cx.write(match request.path() {
///             "/health" => request.respond(200).text("ok\n"),
///             _ => request.respond(404),
///         });
///     }
/// }
///
/// let runtime = Runtime::new()?;
/// runtime.listen("127.0.0.1:0", || Health)?;
/// # Ok::<(), pinloop::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Http {
    head_limit: usize,
    body_limit: usize,
    timeout: Duration,
    partial: Partial,
    /// The client waits for leave to send its body.
    owes_continue: bool,
    /// The client has said that it will send no more requests.
    done: bool,
    /// A response has said that it is the last.
    dismissed: bool,
    /// The latest request is a `HEAD`, so its refusal has no body either.
    is_head: bool,
    /// The number of the latest request, and whether it has had its response.
    latest: Option<(u16, bool)>,
    /// The server is going away, so the latest request is the last.
    leaving: bool,
    refusal: Option<Box<Refusal>>,
}

/// What is known of an incomplete request, so that a trickle costs linear time.
#[derive(Clone, Debug, Default)]
struct Partial {
    /// How much of it has been seen.
    seen: usize,
    /// The line endings that came before it.
    blank: usize,
    /// How long it was when last parsed.
    parsed: usize,
    /// The length of its head once that is whole, and what is awaited after it.
    awaited: Option<(usize, Body)>,
}

#[derive(Clone, Debug)]
enum Body {
    Length(usize),
    Chunked(Box<Chunks>),
}

/// Why a request is not passed on.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    status: u16,
    reason: String,
    pub headers: &'static [(&'static str, &'static str)],
}

impl Http {
    /// Takes a request line and headers of up to `bytes` together. Default: 32 KiB.
    #[must_use]
    pub fn head_limit(self, bytes: usize) -> Self {
        Self { head_limit: bytes, ..self }
    }

    /// Takes a body of up to `bytes`. Default: 1 MiB.
    #[must_use]
    pub fn body_limit(self, bytes: usize) -> Self {
        Self { body_limit: bytes, ..self }
    }

    /// How long a client has for a request, from the previous response or from connecting.
    /// Each 4 kB of body that arrives adds a second, and nothing else does. Default: 30 s.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Keeps the response for [`Codec::goodbye`], so that it follows every earlier one.
    pub(crate) fn refuse(&mut self, refusal: Refusal) -> CodecError {
        CodecError::invalid(self.refusal.insert(Box::new(refusal)).reason.clone())
    }

    #[inline]
    fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Request<'a>>, Refusal> {
        // The head is not parsed again for each piece of its body.
        let mut joined = None;
        if let Some((head, Body::Chunked(chunks))) = &mut self.partial.awaited {
            let wire = input.get(*head..).unwrap_or_default();
            joined = chunks.decode(wire, self.head_limit, self.body_limit)?;
            if joined.is_none() {
                return Ok(None);
            }
        }
        let window = &input[..input.len().min(self.head_limit)];
        let Some(Head { request, length, body, expects_continue }) =
            Head::parse(window, &mut self.is_head)?
        else {
            self.partial.parsed = window.len();
            return match window.len() < self.head_limit {
                true => Ok(None),
                false if window.trim_ascii_start().contains(&b'\n') => {
                    Err(Refusal::too_long(431, "head", self.head_limit))
                }
                false => Err(Refusal::too_long(414, "first line", self.head_limit)),
            };
        };
        let wire = &input[length..];
        let whole = match (body, joined) {
            (Some(body), _) if body > self.body_limit => {
                return Err(Refusal::too_long(413, "body", self.body_limit));
            }
            (Some(body), _) => {
                wire.get(..body).map(|it| (it.into(), body)).ok_or(Body::Length(body))
            }
            (None, Some((body, used))) => Ok((body.into(), used)),
            (None, None) => {
                let mut chunks = Chunks::default();
                let joined = chunks.decode(wire, self.head_limit, self.body_limit)?;
                joined
                    .map(|(it, used)| (it.into(), used))
                    .ok_or_else(|| Body::Chunked(chunks.into()))
            }
        };
        match whole {
            Ok((body, used)) => {
                (*input, self.partial) = (&wire[used..], Partial::default());
                self.done = request.responder.is_last();
                let number = self.latest.map_or(0, |(number, _)| number.wrapping_add(1));
                self.latest = Some((number, false));
                let responder = Responder { number, ..request.responder };
                Ok(Some(Request { body, responder, ..request }))
            }
            Err(body) => {
                let is_new = self.partial.awaited.replace((length, body)).is_none();
                self.owes_continue = expects_continue && is_new;
                Ok(None)
            }
        }
    }
}

impl Default for Http {
    fn default() -> Self {
        Self {
            head_limit: 32 * 1024,
            body_limit: DEFAULT_LIMIT,
            timeout: Duration::from_secs(30),
            partial: Partial::default(),
            owes_continue: false,
            done: false,
            dismissed: false,
            is_head: false,
            latest: None,
            leaving: false,
            refusal: None,
        }
    }
}

impl Codec for Http {
    type Frame<'a> = Request<'a>;

    #[inline]
    fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Request<'a>>, CodecError> {
        if input.is_empty() || !self.partial.is_worth_parsing(input, self.head_limit) {
            return Ok(None);
        }
        self.next(input).map_err(|refusal| self.refuse(refusal))
    }

    fn finish<'a>(&mut self, rest: &mut &'a [u8]) -> Result<Option<Request<'a>>, CodecError> {
        match self.next(rest) {
            Ok(None) if !self.partial.has_begun() => Ok(None),
            Ok(None) => {
                self.refuse(Refusal::new(400, "the stream ended inside a request"));
                Err(CodecError::Truncated((*rest).into()))
            }
            next => next.map_err(|refusal| self.refuse(refusal)),
        }
    }

    #[inline]
    fn duty(&mut self) -> Option<Duty> {
        if std::mem::take(&mut self.owes_continue) {
            return Some(Duty::Reply(b"HTTP/1.1 100 Continue\r\n\r\n".into()));
        }
        if std::mem::take(&mut self.dismissed) {
            return Some(Duty::Close(if self.leaving { Exit::Shutdown } else { Exit::Stopped }));
        }
        std::mem::take(&mut self.done).then_some(Duty::Close(Exit::PeerClosed))
    }

    #[inline]
    fn patience(&self) -> Option<Duration> {
        let Some((head, body)) = &self.partial.awaited else { return Some(self.timeout) };
        let wire = self.partial.seen.saturating_sub(*head);
        let arrived = if let Body::Chunked(chunks) = body { chunks.arrived(wire) } else { wire };
        Some(extend(self.timeout, arrived))
    }

    fn overdue(&mut self) -> Duty {
        // An idle client could take a 408 for the answer to a request that it is just sending.
        if !self.partial.has_begun() {
            return Duty::Close(Exit::Stopped);
        }
        let reason = format!("the request did not arrive within {:?}", self.timeout);
        self.refuse(Refusal::new(408, reason));
        Duty::Close(Exit::TimedOut)
    }

    /// A request that has begun is read and answered. An idle client is closed at once, before it
    /// sends a request that nobody would read.
    fn shutting_down(&mut self) -> bool {
        let has_begun = self.partial.has_begun();
        self.leaving = true;
        self.dismissed |= !has_begun && matches!(self.latest, Some((_, true)));
        has_begun
    }

    fn goodbye(&mut self, _: &Exit, output: &mut Vec<u8>) {
        if let Some(refusal) = self.refusal.take() {
            let Refusal { status, reason, headers } = *refusal;
            let responder =
                Responder { head_only: self.is_head, old: false, last: true, number: 0 };
            responder.respond(status).headers(headers).text(&(reason + "\n")).write(output);
        }
    }
}

impl Encode<Response<'_>> for Http {
    #[inline]
    fn encode(
        &mut self,
        mut response: Response<'_>,
        output: &mut Vec<u8>,
    ) -> Result<(), CodecError> {
        if self.latest == Some((response.to.number, false)) {
            self.latest = Some((response.to.number, true));
            let is_last = self.leaving && !self.partial.has_begun();
            response.to.last |= is_last;
            self.dismissed |= is_last;
        }
        self.dismissed |= response.closes();
        response.write(output);
        Ok(())
    }
}

impl Partial {
    /// A head is parsed again when it may be whole, and when it has doubled, to refuse junk early.
    #[inline]
    fn is_worth_parsing(&mut self, input: &[u8], head_limit: usize) -> bool {
        let seen = std::mem::replace(&mut self.seen, input.len());
        match self.awaited {
            Some((head, Body::Length(body))) => return input.len().saturating_sub(head) >= body,
            Some((_, Body::Chunked(_))) => return true,
            None => {}
        }
        let from = |at: usize| input.get(at..).unwrap_or_default();
        self.blank += from(self.blank).iter().take_while(|byte| b"\r\n".contains(byte)).count();
        let new = from(self.blank.max(seen.saturating_sub(2)));
        input.len() >= head_limit.min(2 * self.parsed)
            || memchr::memchr_iter(b'\n', new)
                .any(|at| matches!(new[at + 1..], [b'\n', ..] | [b'\r', b'\n', ..]))
    }

    fn has_begun(&self) -> bool {
        self.seen > self.blank
    }
}

impl Refusal {
    #[cold]
    pub(crate) fn new(status: u16, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into(), headers: &[] }
    }

    fn too_long(status: u16, part: &str, limit: usize) -> Self {
        Self::new(status, format!("the request's {part} is longer than the limit of {limit} bytes"))
    }
}

/// `timeout`, and the time that `bytes` of a large body have earned.
pub(crate) fn extend(timeout: Duration, bytes: usize) -> Duration {
    timeout.saturating_add(TIME_PER_BYTE * u32::try_from(bytes).unwrap_or(u32::MAX))
}
