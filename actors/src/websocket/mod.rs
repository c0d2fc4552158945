//! The server's side of WebSocket (RFC 6455), on tungstenite's protocol code.

mod session;
mod tunnel;
mod upgrade;

use std::fmt;
use std::time::Duration;

use pinloop::Exit;
use pinloop::codec::{Codec, CodecError, DEFAULT_LIMIT, Duty, Encode};
pub use tungstenite::{Bytes, Utf8Bytes};

use self::session::Session;
pub use self::tunnel::Tunnel;
pub use self::upgrade::{Accept, Upgrade};
use crate::http::{Http, Request, Response};

/// Speaks [`Http`] until a client upgrades, and WebSocket from then on.
///
/// It decodes [`Event`]s, and encodes an [`Accept`], a [`Message`] or an HTTP [`Response`]. It
/// joins fragments, answers pings, pings a silent peer, and does the close handshake. It refuses
/// an upgrade from a page of another origin. Between messages it holds no buffer.
///
/// ```
/// use pinloop::{Connection, Context, Runtime};
/// use pinloop_actors::websocket::{Event, Message, WebSocket};
///
/// struct Shout;
///
/// impl Connection for Shout {
///     type Codec = WebSocket;
///     type Message = !;
///
///     fn frame(&mut self, event: Event, cx: &mut Context<Self>) {
///         match event {
///             Event::Request(request) => cx.write(request.respond(404)),
///             Event::Upgrade(upgrade) => cx.write(upgrade.accept()),
///             Event::Text(text) => cx.write(Message::Text(&text.to_uppercase())),
///             Event::Binary(_) => {
///                 cx.codec().close_with(1003, "text only");
///                 cx.close();
///             }
///         }
///     }
/// }
///
/// let runtime = Runtime::new()?;
/// runtime.listen("127.0.0.1:0", || Shout)?;
/// # Ok::<(), pinloop::Error>(())
/// ```
pub struct WebSocket {
    phase: Phase,
    http: Http,
    session: Session,
    origins: Box<dyn Fn(&str) -> bool>,
}

/// What a [`WebSocket`] decodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// A plain HTTP request, such as for the page. Answer it as with [`Http`].
    Request(Request<'a>),
    /// A valid request for a WebSocket. Write its [`accept`](Upgrade::accept), or refuse it with
    /// a response. No message is delivered before it is accepted.
    Upgrade(Upgrade<'a>),
    /// A whole text message.
    Text(Utf8Bytes),
    /// A whole binary message.
    Binary(Bytes),
}

/// A message to write, once the upgrade is accepted. Any `WebSocket` encodes it to the same
/// bytes, so a group can share it as an [`Encoded`](pinloop::codec::Encoded).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// A text message.
    Text(&'a str),
    /// A binary message.
    Binary(&'a [u8]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Http,
    /// The actor has an upgrade to answer.
    Offered,
    Refused,
    Open,
}

impl WebSocket {
    /// A codec for a stream whose handshake was done elsewhere.
    pub fn upgraded() -> Self {
        Self { phase: Phase::Open, ..Self::default() }
    }

    /// Takes messages of up to `bytes`, however they are fragmented. Default: 1 MiB.
    #[must_use]
    pub fn message_limit(mut self, bytes: usize) -> Self {
        self.session.limit = bytes;
        self
    }

    /// Pings a peer that has been silent for `period`, and closes with [`Exit::TimedOut`] after
    /// as long again. `None` turns that off. Default: 30 s.
    #[must_use]
    pub fn heartbeat(mut self, period: Option<Duration>) -> Self {
        self.session.heartbeat = period;
        self
    }

    /// Also takes upgrades from pages whose origin, such as `https://example.com`, passes `allow`.
    ///
    /// By default the `Origin` header must name the request's `Host`, since a browser lets any
    /// page connect, with the user's cookies. A request without one is no page's, and is taken.
    #[must_use]
    pub fn allow_origins(self, allow: impl Fn(&str) -> bool + 'static) -> Self {
        Self { origins: Box::new(allow), ..self }
    }

    /// Sets the limits and the deadline that hold before the upgrade.
    #[must_use]
    pub fn http(self, http: Http) -> Self {
        Self { http, ..self }
    }

    /// Sets the code and reason that the peer gets when the connection closes, in place of those
    /// for its [`Exit`]. It does not close the connection.
    ///
    /// The reason is cut to 123 bytes. A code that RFC 6455 keeps off the wire becomes 1011.
    pub fn close_with(&mut self, code: u16, reason: &str) {
        self.session.close_with(code, reason);
    }

    /// The code and reason of the peer's close frame, if it began the close and gave any.
    pub fn peer_close(&self) -> Option<(u16, &str)> {
        self.session.peer_close()
    }

    fn route<'a>(&mut self, request: Request<'a>) -> Result<Event<'a>, CodecError> {
        let event = Upgrade::check(request, &self.origins).map_err(|it| self.http.refuse(it))?;
        if let Event::Upgrade(_) = event {
            self.phase = Phase::Offered;
        }
        Ok(event)
    }
}

impl Default for WebSocket {
    fn default() -> Self {
        Self {
            phase: Phase::Http,
            http: Http::default(),
            session: Session::new(DEFAULT_LIMIT, Some(Duration::from_secs(30))),
            origins: Box::new(|_| false),
        }
    }
}

impl Codec for WebSocket {
    type Frame<'a> = Event<'a>;

    #[inline]
    fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Event<'a>>, CodecError> {
        match self.phase {
            Phase::Open => self.session.decode(input),
            Phase::Http => self.http.decode(input)?.map(|request| self.route(request)).transpose(),
            _ if input.is_empty() => Ok(None),
            _ => Err(CodecError::invalid("the client sent data before its upgrade was accepted")),
        }
    }

    fn finish<'a>(&mut self, rest: &mut &'a [u8]) -> Result<Option<Event<'a>>, CodecError> {
        match self.phase {
            Phase::Http => self.http.finish(rest)?.map(|request| self.route(request)).transpose(),
            _ => self.session.finish(rest).map(|()| None),
        }
    }

    #[inline]
    fn duty(&mut self) -> Option<Duty> {
        match self.phase {
            Phase::Open => self.session.duty(),
            Phase::Http => self.http.duty(),
            Phase::Offered => None,
            Phase::Refused => {
                self.phase = Phase::Offered;
                Some(Duty::Close(Exit::Stopped))
            }
        }
    }

    #[inline]
    fn patience(&self) -> Option<Duration> {
        if self.phase == Phase::Open { self.session.patience() } else { self.http.patience() }
    }

    fn overdue(&mut self) -> Duty {
        if self.phase == Phase::Open { self.session.overdue() } else { self.http.overdue() }
    }

    fn shutting_down(&mut self) -> bool {
        self.phase == Phase::Http && self.http.shutting_down()
    }

    fn goodbye(&mut self, why: &Exit, output: &mut Vec<u8>) {
        match self.phase {
            Phase::Open => self.session.goodbye(why, output),
            _ => self.http.goodbye(why, output),
        }
    }
}

impl Encode<Message<'_>> for WebSocket {
    #[inline]
    fn encode(&mut self, message: Message<'_>, output: &mut Vec<u8>) -> Result<(), CodecError> {
        session::write_message(message, output);
        Ok(())
    }
}

impl Encode<Accept> for WebSocket {
    fn encode(&mut self, accept: Accept, output: &mut Vec<u8>) -> Result<(), CodecError> {
        if self.phase != Phase::Offered {
            return Err(CodecError::invalid("there is no upgrade to accept"));
        }
        self.phase = Phase::Open;
        accept.write(output);
        Ok(())
    }
}

impl Encode<Response<'_>> for WebSocket {
    fn encode(&mut self, response: Response<'_>, output: &mut Vec<u8>) -> Result<(), CodecError> {
        // It may also answer a request that came before the upgrade, and that is never the last.
        match (self.phase, response.to.is_last() || response.closes()) {
            (Phase::Offered, true) => self.phase = Phase::Refused,
            (Phase::Open, true) => return Err(CodecError::invalid("the upgrade was accepted")),
            _ => {}
        }
        self.http.encode(response, output)
    }
}

impl fmt::Debug for WebSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WebSocket").field("phase", &self.phase).finish_non_exhaustive()
    }
}
