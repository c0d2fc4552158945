//! Codecs that were written for `tokio_util`.

use std::error::Error;

use bytes::BytesMut;
use pinloop::codec::{Codec, CodecError, DEFAULT_LIMIT, Encode};
use tokio_util::codec::{Decoder, Encoder};

/// The fewest bytes that a decoder is offered at once, if there are as many.
const LEAST_STEP: usize = 256;

/// What the default `decode_eof` says of half a frame.
const CUT_SHORT: &str = "bytes remaining on stream";

type Cause = Box<dyn Error + Send + Sync>;

/// Runs a `tokio_util` [`Decoder`] and its [`Encoder`]s. It needs no tokio runtime.
///
/// The decoder is called as `FramedRead` calls it. It works on a buffer of its own, so each
/// direction costs a copy. Bytes after a frame stay with the connection, so a change of codec or
/// stage gets them, unless the decoder has altered them.
///
/// ```
/// use pinloop::codec::Codec;
/// use pinloop_actors::codec::Tokio;
/// use tokio_util::codec::LinesCodec;
///
/// let mut codec = Tokio::new(LinesCodec::new());
/// let mut input = &b"one\ntwo"[..];
/// assert_eq!(codec.decode(&mut input)?.as_deref(), Some("one"));
/// assert_eq!(input, b"two");
/// # Ok::<(), pinloop::codec::CodecError>(())
/// ```
#[derive(Debug)]
pub struct Tokio<C> {
    /// The codec that it runs.
    pub inner: C,
    limit: usize,
    /// The start of the next frame.
    input: BytesMut,
    output: BytesMut,
    /// How much to offer first. It follows the size of frames, so that little is copied twice.
    step: usize,
    reading: Reading,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reading {
    /// The decoder is not called until there are new bytes.
    Waiting,
    /// It has given a frame, and may have another.
    /// It `kept` bytes that it had altered.
    Framing {
        kept: bool,
    },
    /// The stream has ended, so only `decode_eof` is called.
    Ending,
    Ended,
}

impl<C> Tokio<C> {
    /// Runs `inner`.
    pub fn new(inner: C) -> Self {
        let (input, output) = (BytesMut::new(), BytesMut::new());
        Self {
            inner,
            limit: DEFAULT_LIMIT,
            input,
            output,
            step: LEAST_STEP,
            reading: Reading::Waiting,
        }
    }

    /// Keeps at most `limit` bytes for a decoder that has found no frame in them, since many have
    /// no limit of their own. The default is 1 MiB.
    #[must_use]
    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }
}

impl<C: Default> Default for Tokio<C> {
    fn default() -> Self {
        Self::new(C::default())
    }
}

impl<C: Decoder<Error: Into<Cause>> + 'static> Codec for Tokio<C> {
    type Frame<'a> = C::Item;

    fn decode(&mut self, input: &mut &[u8]) -> Result<Option<C::Item>, CodecError> {
        if !matches!(self.reading, Reading::Framing { .. }) && input.is_empty() {
            return Ok(None);
        }
        let (all, mut offered) = (*input, 0);
        let mut leftover = self.reading == Reading::Framing { kept: true };
        loop {
            let room = self.limit.saturating_sub(self.input.len());
            // What the decoder has left is offered alone first, or it would grow with each frame.
            let alone = std::mem::take(&mut leftover);
            let step = self.step.max(offered).min(room).min(all.len() - offered);
            let step = if alone { 0 } else { step };
            self.input.extend_from_slice(&all[offered..][..step]);
            offered += step;
            if let Some(frame) = self.inner.decode(&mut self.input).map_err(CodecError::invalid)? {
                let tail = &all[offered - self.input.len().min(offered)..offered];
                let unused = if self.input.ends_with(tail) { tail.len() } else { 0 };
                self.input.truncate(self.input.len() - unused);
                *input = &all[offered - unused..];
                // The decoder may remember how much it has seen, so all of that comes again.
                self.step = LEAST_STEP.max(2 * (offered - unused)).max(unused);
                self.reading = Reading::Framing { kept: unused == 0 && !self.input.is_empty() };
                return Ok(Some(frame));
            } else if offered == all.len() {
                break;
            } else if self.input.len() >= self.limit {
                return Err(CodecError::TooLong { limit: self.limit });
            }
        }
        // An idle connection keeps no buffer.
        if self.input.is_empty() {
            self.input = BytesMut::new();
        }
        (*input, self.reading) = (&[], Reading::Waiting);
        Ok(None)
    }

    fn finish(&mut self, _: &mut &[u8]) -> Result<Option<C::Item>, CodecError> {
        if self.reading == Reading::Ended {
            return Ok(None);
        }
        let last = self.inner.decode_eof(&mut self.input);
        self.reading = if let Ok(Some(_)) = last { Reading::Ending } else { Reading::Ended };
        last.map_err(|error| match error.into() {
            cause if cause.to_string().ends_with(CUT_SHORT) => {
                CodecError::Truncated(self.input[..].into())
            }
            cause => CodecError::invalid(cause),
        })
    }
}

impl<C: Encoder<T, Error: Into<Cause>>, T> Encode<T> for Tokio<C> {
    fn encode(&mut self, item: T, output: &mut Vec<u8>) -> Result<(), CodecError> {
        let mut frame = std::mem::take(&mut self.output);
        self.inner.encode(item, &mut frame).map_err(CodecError::invalid)?;
        output.extend_from_slice(&frame);
        if frame.capacity() <= 4 * LEAST_STEP {
            frame.clear();
            self.output = frame;
        }
        Ok(())
    }
}
