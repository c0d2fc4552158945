//! A WebSocket as a stream of bytes.

use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::time::Duration;

use pinloop::codec::{Codec, CodecError, Duty, Encode};
use pinloop::{Below, Exit, Stage};

use super::{Accept, Bytes, Event, Message, Phase, Upgrade, WebSocket};
use crate::http::Refusal;

/// The longest message that is written. When as much again of pongs waits, reading does too.
const PIECE: usize = 64 * 1024;
const FRAMES_PER_READ: usize = 256;

/// A stage that carries a stream of bytes in WebSocket messages, so that one actor with one codec
/// serves TCP, TLS and WebSocket clients.
///
/// The upgrade is its handshake. After that the messages that arrive, text or binary, are joined
/// with no boundaries, and writes leave as binary ones. A close frame is the end of the stream.
/// It answers pings and sends none: as over TCP, a heartbeat is up to the protocol above.
///
/// ```
/// use pinloop_actors::websocket::Tunnel;
///
/// let listen = pinloop::Listen::new("127.0.0.1:0")
///     .stage(|| Tunnel::default().accept(|upgrade| upgrade.accept_protocol("mqtt")));
/// ```
pub struct Tunnel {
    codec: WebSocket,
    accept: Box<Judge>,
    /// Bytes from below, of which the codec has taken `decoded`.
    input: Vec<u8>,
    decoded: usize,
    /// What has not been read of the latest message.
    message: Bytes,
    output: Vec<u8>,
    input_ended: bool,
    output_ended: bool,
}

type Judge = dyn Fn(&Upgrade) -> Option<Accept>;

impl Tunnel {
    /// A tunnel with the size limits and the allowed origins of `codec`.
    pub fn new(codec: WebSocket) -> Self {
        Self {
            codec,
            accept: Box::new(|upgrade| Some(upgrade.accept())),
            input: Vec::new(),
            decoded: 0,
            message: Bytes::new(),
            output: Vec::new(),
            input_ended: false,
            output_ended: false,
        }
    }

    /// Has `accept` look at the upgrade's path and headers, and choose a subprotocol. `None`
    /// refuses it with a 403. By default any valid upgrade is accepted, with no subprotocol.
    #[must_use]
    pub fn accept(self, accept: impl Fn(&Upgrade) -> Option<Accept> + 'static) -> Self {
        Self { accept: Box::new(accept), ..self }
    }

    /// Decodes one frame, or else reads once from below.
    fn advance(&mut self, below: &mut Below, scratch: &mut [u8]) -> io::Result<()> {
        if self.decode().map_err(|error| self.fail(error, below))? {
            return Ok(());
        }
        // An idle connection keeps no buffer.
        if self.decoded > 0 {
            self.input = self.input[std::mem::take(&mut self.decoded)..].to_vec();
        }
        let length = below.read(scratch)?;
        self.input.extend_from_slice(&scratch[..length]);
        if length == 0 {
            self.input_ended = true;
            let rest = self.codec.finish(&mut &self.input[..]).map(drop);
            rest.map_err(|error| self.fail(error, below))?;
        }
        Ok(())
    }

    /// Returns whether the codec took any bytes.
    fn decode(&mut self) -> Result<bool, CodecError> {
        let mut rest = &self.input[self.decoded..];
        let refuse = |codec: &mut WebSocket, refusal| Err(codec.http.refuse(refusal));
        match self.codec.decode(&mut rest)? {
            Some(Event::Binary(bytes)) => self.message = bytes,
            Some(Event::Text(text)) => self.message = text.into(),
            Some(Event::Upgrade(upgrade)) => match (self.accept)(&upgrade) {
                Some(accept) => self.codec.encode(accept, &mut self.output)?,
                None => {
                    return refuse(&mut self.codec, Refusal::new(403, "the upgrade is refused"));
                }
            },
            Some(Event::Request(_)) => {
                return refuse(&mut self.codec, Upgrade::required("only WebSocket is served here"));
            }
            None => {}
        }
        while let Some(duty) = self.codec.duty() {
            match duty {
                Duty::Reply(bytes) | Duty::Push(bytes) if !self.output_ended => {
                    self.output.extend(bytes);
                }
                Duty::Close(_) => self.input_ended = true,
                _ => {}
            }
        }
        let decoded = self.input.len() - rest.len();
        Ok(std::mem::replace(&mut self.decoded, decoded) < decoded)
    }

    /// Tells the peer why, if there is room for it.
    fn fail(&mut self, error: CodecError, below: &mut Below) -> io::Error {
        self.end_output(&Exit::Codec(error.clone()));
        let _ = self.flush(below).and_then(|()| below.flush());
        io::Error::new(ErrorKind::InvalidData, error)
    }

    fn end_output(&mut self, why: &Exit) {
        if !std::mem::replace(&mut self.output_ended, true) {
            self.codec.goodbye(why, &mut self.output);
        }
    }
}

impl Default for Tunnel {
    fn default() -> Self {
        Self::new(WebSocket::default())
    }
}

impl Stage for Tunnel {
    fn handshake(&mut self, below: &mut Below) -> io::Result<()> {
        while self.codec.phase != Phase::Open {
            if self.input_ended {
                let text = "the peer closed the connection before its WebSocket upgrade";
                return Err(io::Error::new(ErrorKind::UnexpectedEof, text));
            }
            self.advance(below, &mut [0; 4096])?;
        }
        self.flush(below)
    }

    fn read(&mut self, below: &mut Below, buffer: &mut [u8]) -> io::Result<usize> {
        // A flood of pings or empty messages must not keep the loop.
        for _ in 0..FRAMES_PER_READ {
            if !self.message.is_empty() || self.input_ended {
                let length = self.message.as_ref().read(buffer)?;
                self.message = self.message.slice(length..);
                return Ok(length);
            } else if self.output.len() > 2 * PIECE {
                self.flush(below)?;
            }
            self.advance(below, buffer)?;
        }
        below.wake_after(Duration::ZERO);
        Err(ErrorKind::WouldBlock.into())
    }

    fn write(&mut self, below: &mut Below, bytes: &[u8]) -> io::Result<usize> {
        self.flush(below)?;
        let piece = &bytes[..bytes.len().min(PIECE)];
        self.codec.encode(Message::Binary(piece), &mut self.output).map_err(io::Error::other)?;
        Ok(piece.len())
    }

    fn flush(&mut self, below: &mut Below) -> io::Result<()> {
        while !self.output.is_empty() {
            match below.write(&self.output)? {
                0 => return Err(ErrorKind::WriteZero.into()),
                length => drop(self.output.drain(..length)),
            }
        }
        self.output = Vec::new();
        Ok(())
    }

    fn close(&mut self, below: &mut Below) -> io::Result<()> {
        self.end_output(&Exit::Stopped);
        self.flush(below)
    }

    fn buffered(&self) -> usize {
        self.output.len()
    }
}

impl fmt::Debug for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tunnel").field("codec", &self.codec).finish_non_exhaustive()
    }
}
