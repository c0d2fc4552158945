//! A WebSocket after its upgrade: messages, pings and the close.
//!
//! tungstenite keeps buffers as large as the largest message that it has seen, which would make
//! idle connections big. So its state is made when a whole frame has arrived, and dropped when the
//! message is complete. A valid message in one frame is decoded without it. Writes go straight to
//! the connection's output, under its limits.

use std::io::{self, Cursor, ErrorKind, Read, Write};
use std::time::Duration;

use pinloop::Exit;
use pinloop::codec::{CodecError, Duty};
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};
use tungstenite::protocol::{CloseFrame, Role, WebSocketConfig, WebSocketContext};
use tungstenite::{Error, Message as Received};

use super::{Event, Message};
use crate::http;

/// tungstenite clears its buffer for each read, which many tiny fragments must not make costly.
const FRAGMENT_BUFFER: usize = 4096;
/// What is left of a control frame after the code.
const MAX_REASON: usize = 123;
/// IANA has registered this code since RFC 6455, and tungstenite takes it for a broken one.
const BAD_GATEWAY: u16 = 1014;

pub(super) struct Session {
    pub limit: usize,
    pub heartbeat: Option<Duration>,
    /// A message that has begun in fragments, and their length so far.
    fragments: Option<Box<(WebSocketContext, usize)>>,
    /// How much of an incomplete frame has arrived.
    arrived: usize,
    pinged: bool,
    duty: Option<Duty>,
    close: Option<Box<Close>>,
}

enum Close {
    ByPeer(Option<CloseFrame>),
    ByUs(CloseFrame),
}

/// One frame, as a stream with nothing more to give.
struct Feed<'a>(&'a [u8]);

impl Session {
    pub fn new(limit: usize, heartbeat: Option<Duration>) -> Self {
        Self {
            limit,
            heartbeat,
            fragments: None,
            arrived: 0,
            pinged: false,
            duty: None,
            close: None,
        }
    }

    #[inline]
    pub fn decode<'a>(&mut self, input: &mut &[u8]) -> Result<Option<Event<'a>>, CodecError> {
        self.arrived = input.len();
        if input.is_empty() {
            return Ok(None);
        }
        let mut cursor = Cursor::new(*input);
        let header = FrameHeader::parse(&mut cursor).map_err(|error| self.fail(error))?;
        let Some((header, length)) = header else { return Ok(None) };
        let length = usize::try_from(length).unwrap_or(usize::MAX);
        let is_data = matches!(header.opcode, OpCode::Data(_));
        let total = length.saturating_add(self.fragments.as_ref().map_or(0, |begun| begun.1));
        if is_data && total > self.limit {
            return Err(CodecError::TooLong { limit: self.limit });
        } else if !is_data && length > MAX_REASON + 2 {
            return Err(self.fail(tungstenite::error::ProtocolError::ControlFrameTooBig.into()));
        }
        let end = length.saturating_add(cursor.position() as usize);
        let Some(frame) = input.split_off(..end) else { return Ok(None) };
        (self.arrived, self.pinged) = (0, false);

        if self.fragments.is_none()
            && let Some(message) = whole_message(&header, &frame[end - length..])
        {
            return Ok(Some(message));
        }
        let received = if !is_data || header.is_final && self.fragments.is_none() {
            context(frame.len()).read(&mut Feed(frame))
        } else {
            let begun = self.fragments.get_or_insert_with(|| (context(FRAGMENT_BUFFER), 0).into());
            begun.1 = total;
            let received = begun.0.read(&mut Feed(frame));
            self.fragments.take_if(|_| header.is_final);
            received
        };
        match received {
            Ok(Received::Text(text)) => return Ok(Some(Event::Text(text))),
            Ok(Received::Binary(bytes)) => return Ok(Some(Event::Binary(bytes))),
            Ok(Received::Ping(payload)) => self.duty = Some(control(Control::Pong, &payload)),
            Ok(Received::Close(close)) => {
                let payload = unmask(&frame[end - length..], header.mask.unwrap_or_default());
                let close = match payload.strip_prefix(&BAD_GATEWAY.to_be_bytes()) {
                    Some(reason) => {
                        let reason = String::from_utf8_lossy(reason).into_owned().into();
                        Some(CloseFrame { code: BAD_GATEWAY.into(), reason })
                    }
                    None => close,
                };
                self.close = Some(Box::new(Close::ByPeer(close)));
                self.duty = Some(Duty::Close(Exit::PeerClosed));
            }
            // The feed's only error says that the message has more fragments to come.
            Ok(Received::Pong(_) | Received::Frame(_)) | Err(Error::Io(_)) => {}
            Err(error) => return Err(self.fail(error)),
        }
        Ok(None)
    }

    pub fn finish(&self, rest: &[u8]) -> Result<(), CodecError> {
        let whole = rest.is_empty() && self.fragments.is_none();
        if whole { Ok(()) } else { Err(CodecError::Truncated(rest.into())) }
    }

    #[inline]
    pub fn duty(&mut self) -> Option<Duty> {
        self.duty.take()
    }

    /// A peer in the middle of a large frame cannot answer a ping.
    #[inline]
    pub fn patience(&self) -> Option<Duration> {
        self.heartbeat.map(|period| http::extend(period, self.arrived))
    }

    pub fn overdue(&mut self) -> Duty {
        match std::mem::replace(&mut self.pinged, true) {
            false => control(Control::Ping, &[]),
            true => Duty::Close(Exit::TimedOut),
        }
    }

    pub fn close_with(&mut self, code: u16, reason: &str) {
        if !matches!(self.close.as_deref(), Some(Close::ByPeer(_))) {
            let code =
                Some(CloseCode::from(code)).filter(|it| it.is_allowed() || code == BAD_GATEWAY);
            let reason = reason[..reason.floor_char_boundary(MAX_REASON)].into();
            let frame = CloseFrame { code: code.unwrap_or(CloseCode::Error), reason };
            self.close = Some(Box::new(Close::ByUs(frame)));
        }
    }

    pub fn peer_close(&self) -> Option<(u16, &str)> {
        let Close::ByPeer(Some(frame)) = self.close.as_deref()? else { return None };
        Some((frame.code.into(), &frame.reason))
    }

    pub fn goodbye(&mut self, why: &Exit, output: &mut Vec<u8>) {
        if self.close.is_none() {
            match why {
                // It left without a close frame, so it awaits none.
                Exit::PeerClosed | Exit::Codec(CodecError::Truncated(_)) => return,
                Exit::Stopped | Exit::ClosedFor(_) => self.close_with(1000, ""),
                Exit::Shutdown => self.close_with(1001, "the server is shutting down"),
                Exit::TimedOut => self.close_with(1008, "no answer to a ping"),
                Exit::Evicted => self.close_with(1008, &why.to_string()),
                Exit::Codec(CodecError::TooLong { .. }) => self.close_with(1009, &why.to_string()),
                _ => self.close_with(1011, ""),
            }
        }
        let payload = match self.close.as_deref() {
            Some(Close::ByUs(frame) | Close::ByPeer(Some(frame))) => {
                [&u16::from(frame.code).to_be_bytes(), frame.reason.as_bytes()].concat()
            }
            _ => Vec::new(),
        };
        write_frame(OpCode::Control(Control::Close), &payload, output);
    }

    #[cold]
    fn fail(&mut self, error: Error) -> CodecError {
        // tungstenite's text for bad UTF-8 may quote the peer's bytes.
        let (code, reason) = match error {
            Error::Utf8(_) => (1007, "the text is not UTF-8".into()),
            error => (1002, error.to_string()),
        };
        self.close_with(code, &reason);
        CodecError::invalid(reason)
    }
}

/// `None` leaves the frame to a context, which also names what is wrong with it.
#[inline]
fn whole_message<'a>(header: &FrameHeader, payload: &[u8]) -> Option<Event<'a>> {
    let is_plain = header.is_final && !(header.rsv1 || header.rsv2 || header.rsv3);
    let mask = header.mask.filter(|_| is_plain)?;
    match header.opcode {
        OpCode::Data(Data::Text) => unmask(payload, mask).try_into().ok().map(Event::Text),
        OpCode::Data(Data::Binary) => Some(Event::Binary(unmask(payload, mask).into())),
        _ => None,
    }
}

#[inline]
fn unmask(payload: &[u8], mask: [u8; 4]) -> Vec<u8> {
    let mut bytes = payload.to_vec();
    let (words, rest) = bytes.as_chunks_mut();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    rest.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
    bytes
}

#[inline]
pub(super) fn write_message(message: Message<'_>, output: &mut Vec<u8>) {
    match message {
        Message::Text(text) => write_frame(OpCode::Data(Data::Text), text.as_bytes(), output),
        Message::Binary(bytes) => write_frame(OpCode::Data(Data::Binary), bytes, output),
    }
}

fn write_frame(opcode: OpCode, payload: &[u8], output: &mut Vec<u8>) {
    let (header, length) = (FrameHeader { opcode, ..FrameHeader::default() }, payload.len());
    output.reserve(header.len(length as u64) + length);
    header.format(length as u64, output).expect("a vector takes every write");
    output.extend_from_slice(payload);
}

fn control(kind: Control, payload: &[u8]) -> Duty {
    let mut bytes = Vec::new();
    write_frame(OpCode::Control(kind), payload, &mut bytes);
    Duty::Push(bytes)
}

/// Sizes are checked before a frame is stored, so the context needs no limits.
fn context(buffer: usize) -> WebSocketContext {
    let config = WebSocketConfig::default().max_frame_size(None).max_message_size(None);
    WebSocketContext::new(Role::Server, Some(config.read_buffer_size(buffer)))
}

impl Read for Feed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.0.is_empty() { Err(ErrorKind::WouldBlock.into()) } else { self.0.read(buffer) }
    }
}

/// A context writes only on the call after a control frame, and is dropped before that.
impl Write for Feed<'_> {
    fn write(&mut self, _: &[u8]) -> io::Result<usize> {
        Err(ErrorKind::Unsupported.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
