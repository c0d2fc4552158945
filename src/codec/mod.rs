//! Codecs turn a stream of bytes into frames, and values into bytes.

mod configured;
mod encoded;
mod length_prefixed;
mod lines;
mod raw;

use std::time::Duration;

pub use configured::Configured;
pub use encoded::Encoded;
pub(crate) use encoded::Payload;
pub use length_prefixed::LengthPrefixed;
pub use lines::Lines;
pub use raw::Raw;

pub use crate::error::CodecError;
use crate::error::Exit;

/// The longest frame that the codecs here take unless told otherwise: 1 MiB.
pub const DEFAULT_LIMIT: usize = 1 << 20;

/// Finds frames in a stream.
///
/// Most codecs need only [`decode`](Self::decode). The methods from [`duty`](Self::duty) on let
/// one keep its protocol's own rules, such as pings and deadlines, with no code in the actor.
///
/// ```
/// use pinloop::codec::{Codec, CodecError};
///
/// /// Frames of four bytes, each a number.
/// #[derive(Default)]
/// struct Numbers;
///
/// impl Codec for Numbers {
///     type Frame<'a> = u32;
///
///     fn decode(&mut self, input: &mut &[u8]) -> Result<Option<u32>, CodecError> {
///         let Some((number, rest)) = input.split_first_chunk() else { return Ok(None) };
///         *input = rest;
///         Ok(Some(u32::from_be_bytes(*number)))
///     }
/// }
///
/// assert_eq!(Numbers.decode(&mut &[0, 0, 1, 0, 9][..])?, Some(256));
/// # Ok::<(), CodecError>(())
/// ```
#[allow(unused_variables)]
#[doc(alias("Decoder", "ByteToMessageDecoder"))]
pub trait Codec: 'static {
    /// A frame. It may borrow from the read buffer, so only a handler that keeps it pays for a copy.
    type Frame<'a>;

    /// Takes one frame off the front of `input`, or returns `None` to wait for more.
    ///
    /// Bytes left in `input` come again at the front of the next call. They are kept for as long
    /// as the codec waits, so it must refuse a frame that grows too long. `input` may be empty.
    fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Self::Frame<'a>>, CodecError>;

    /// Called at the end of the stream with what `decode` left, until it returns `None`.
    ///
    /// By default any such bytes are an error, since half a command may be another command.
    #[doc(alias("decode_eof", "decodeLast"))]
    fn finish<'a>(&mut self, rest: &mut &'a [u8]) -> Result<Option<Self::Frame<'a>>, CodecError> {
        expect_end(rest)
    }

    /// The next thing that the protocol needs done. Asked until it returns `None`, after each
    /// `decode` and the handling of its frame, and after the actor's other callbacks have run.
    #[inline]
    #[doc(alias = "next_action")]
    fn duty(&mut self) -> Option<Duty> {
        None
    }

    /// How long to wait for `decode` to take more bytes before [`overdue`](Self::overdue).
    ///
    /// Bytes that it leaves in the input do not restart the wait, so a trickle cannot stretch
    /// it. The wait begins anew after a pause, output that the peer has yet to take, or jobs and asks in flight.
    #[inline]
    #[doc(alias("read_timeout", "timeout"))]
    fn patience(&self) -> Option<Duration> {
        None
    }

    /// The patience has run out. Unless the answer is to close, the wait begins anew.
    #[doc(alias = "on_timeout")]
    fn overdue(&mut self) -> Duty {
        Duty::Close(Exit::TimedOut)
    }

    /// A client's connection is about to be closed by a shutdown or a drain. Return true in the
    /// middle of an exchange: it is then read until the codec or the actor closes it.
    fn shutting_down(&mut self) -> bool {
        false
    }

    /// Appends the last bytes of a graceful close, after those of
    /// [`Connection::closing`](crate::Connection::closing).
    #[doc(alias("encode_close", "close_frame"))]
    fn goodbye(&mut self, why: &Exit, output: &mut Vec<u8>) {}
}

/// What a [`Codec`] can have its connection do.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[doc(alias = "CodecAction")]
pub enum Duty {
    /// Write these bytes as a reply to what was just decoded, so after the replies to all before.
    Reply(Vec<u8>),
    /// Write these bytes as a push, so that a heartbeat does not wait for a slow job.
    Push(Vec<u8>),
    /// Close gracefully, for this reason.
    Close(Exit),
}

/// Writes a `T` as a frame. A codec may implement it for several types.
///
/// A reply is encoded when it is written, which may be before an earlier reply is. What depends
/// on the order of the wire, such as a cipher, belongs in a [`Stage`](crate::Stage).
#[doc(alias("Encoder", "MessageToByteEncoder"))]
pub trait Encode<T> {
    /// Appends the frame to `output`. After an error, what it appended is discarded.
    fn encode(&mut self, item: T, output: &mut Vec<u8>) -> Result<(), CodecError>;
}

fn expect_end<T>(rest: &[u8]) -> Result<Option<T>, CodecError> {
    if rest.is_empty() { Ok(None) } else { Err(CodecError::Truncated(rest.into())) }
}

#[inline]
fn check_length(length: usize, limit: usize) -> Result<(), CodecError> {
    if length > limit { Err(CodecError::TooLong { limit }) } else { Ok(()) }
}
