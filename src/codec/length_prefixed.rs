//! Frames that begin with their length.

use super::{Codec, CodecError, DEFAULT_LIMIT, Encode, check_length};

/// Frames of a four-byte big-endian length, then that many bytes. A frame is those bytes.
///
/// ```
/// use pinloop::codec::{Codec, LengthPrefixed};
///
/// assert_eq!(LengthPrefixed::default().decode(&mut &b"\0\0\0\x02hi"[..])?, Some(&b"hi"[..]));
/// # Ok::<(), pinloop::codec::CodecError>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias("LengthDelimitedCodec", "LengthFieldBasedFrameDecoder"))]
pub struct LengthPrefixed {
    limit: usize,
}

impl LengthPrefixed {
    /// Takes frames of up to `limit` bytes, not counting the length. The default is 1 MiB.
    pub fn with_limit(limit: usize) -> Self {
        Self { limit }
    }
}

impl Default for LengthPrefixed {
    fn default() -> Self {
        Self::with_limit(DEFAULT_LIMIT)
    }
}

impl Codec for LengthPrefixed {
    type Frame<'a> = &'a [u8];

    #[inline]
    fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, CodecError> {
        let Some((prefix, body)) = input.split_first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes(*prefix) as usize;
        check_length(length, self.limit)?;
        let Some((frame, rest)) = body.split_at_checked(length) else { return Ok(None) };
        *input = rest;
        Ok(Some(frame))
    }
}

impl<T: AsRef<[u8]>> Encode<T> for LengthPrefixed {
    #[inline]
    fn encode(&mut self, frame: T, output: &mut Vec<u8>) -> Result<(), CodecError> {
        let frame = frame.as_ref();
        check_length(frame.len(), u32::MAX as usize)?;
        output.extend_from_slice(&(frame.len() as u32).to_be_bytes());
        output.extend_from_slice(frame);
        Ok(())
    }
}
