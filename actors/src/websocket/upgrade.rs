//! The opening handshake.

use std::ops::Deref;

use tungstenite::handshake::derive_accept_key;

use super::Event;
use crate::http::{Refusal, Request};

/// A valid request for a WebSocket, from an allowed origin. It derefs to its [`Request`].
///
/// Any response to it is a refusal, and closes the connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upgrade<'a> {
    request: Request<'a>,
    key: &'a [u8],
}

/// The answer that opens a WebSocket. It can be kept until a job or an ask has vouched for
/// the client.
#[derive(Clone, Debug)]
#[must_use = "the upgrade is not accepted until this is written"]
pub struct Accept {
    key: String,
    protocol: Option<String>,
}

impl<'a> Upgrade<'a> {
    /// The answer that accepts it, with no subprotocol.
    pub fn accept(&self) -> Accept {
        Accept { key: derive_accept_key(self.key), protocol: None }
    }

    /// The answer that accepts it with a subprotocol, or `None` if the client did not offer that.
    pub fn accept_protocol(&self, protocol: &str) -> Option<Accept> {
        // What the parser took as part of a header cannot break out of one.
        let offered = self.list("sec-websocket-protocol").any(|it| it == protocol.as_bytes());
        offered.then(|| Accept { protocol: Some(protocol.into()), ..self.accept() })
    }

    pub(super) fn required(reason: &str) -> Refusal {
        let mut refusal = Refusal::new(426, reason);
        refusal.headers = &[("Upgrade", "websocket"), ("Sec-WebSocket-Version", "13")];
        refusal
    }

    /// A request that does not ask for a WebSocket stays what it is.
    pub(super) fn check(
        mut request: Request<'a>,
        allow: &dyn Fn(&str) -> bool,
    ) -> Result<Event<'a>, Refusal> {
        let has = |name, item: &[u8]| request.list(name).any(|it| it.eq_ignore_ascii_case(item));
        if !has("upgrade", b"websocket") {
            return Ok(Event::Request(request));
        }
        if request.method() != "GET" || request.responder.old || !has("connection", b"upgrade") {
            let reason = "an upgrade must be an HTTP/1.1 GET with `Connection: Upgrade`";
            return Err(Refusal::new(400, reason));
        }
        if request.header("sec-websocket-version") != Some(b"13") {
            return Err(Self::required("only WebSocket version 13 is supported"));
        }
        let Some(key) = request.header("sec-websocket-key").filter(|key| is_key(key)) else {
            return Err(Refusal::new(400, "the Sec-WebSocket-Key must be 16 bytes in base64"));
        };
        let host = request.header("host").unwrap_or_default();
        let is_allowed = |origin: &str| is_same_origin(origin, host) || allow(origin);
        if !request.header("origin").is_none_or(|it| str::from_utf8(it).is_ok_and(is_allowed)) {
            return Err(Refusal::new(403, "pages of this origin may not connect"));
        }
        request.responder.last = true;
        Ok(Event::Upgrade(Self { request, key }))
    }
}

impl<'a> Deref for Upgrade<'a> {
    type Target = Request<'a>;

    fn deref(&self) -> &Request<'a> {
        &self.request
    }
}

impl Accept {
    pub(super) fn write(&self, output: &mut Vec<u8>) {
        output.extend_from_slice(
            b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
              Sec-WebSocket-Accept: ",
        );
        output.extend_from_slice(self.key.as_bytes());
        if let Some(protocol) = &self.protocol {
            output.extend_from_slice(b"\r\nSec-WebSocket-Protocol: ");
            output.extend_from_slice(protocol.as_bytes());
        }
        output.extend_from_slice(b"\r\n\r\n");
    }
}

fn is_key(key: &[u8]) -> bool {
    let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/".contains(byte);
    key.strip_suffix(b"==").is_some_and(|key| key.len() == 22 && key.iter().all(is_base64))
}

/// Either scheme passes, since TLS may have ended at a proxy.
fn is_same_origin(origin: &str, host: &[u8]) -> bool {
    [("http://", ":80"), ("https://", ":443")].iter().any(|(scheme, port)| {
        let host = host.strip_suffix(port.as_bytes()).unwrap_or(host);
        let origin = origin.strip_suffix(port).unwrap_or(origin).strip_prefix(scheme);
        origin.is_some_and(|origin| origin.as_bytes().eq_ignore_ascii_case(host))
    })
}
