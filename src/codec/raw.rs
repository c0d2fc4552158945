//! No framing.

use super::{Codec, CodecError, DEFAULT_LIMIT, Encode};

/// Bytes as they arrive, in pieces of any size but zero.
#[derive(Clone, Debug)]
#[doc(alias = "BytesCodec")]
pub struct Raw {
    limit: usize,
}

impl Raw {
    /// Delivers at most `limit` bytes at a time, and at least one. The default is 1 MiB.
    pub fn with_limit(limit: usize) -> Self {
        Self { limit: limit.max(1) }
    }
}

impl Default for Raw {
    fn default() -> Self {
        Self::with_limit(DEFAULT_LIMIT)
    }
}

impl Codec for Raw {
    type Frame<'a> = &'a [u8];

    #[inline]
    fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, CodecError> {
        Ok(input.split_off(..input.len().min(self.limit)).filter(|piece| !piece.is_empty()))
    }
}

impl<T: AsRef<[u8]>> Encode<T> for Raw {
    #[inline]
    fn encode(&mut self, bytes: T, output: &mut Vec<u8>) -> Result<(), CodecError> {
        output.extend_from_slice(bytes.as_ref());
        Ok(())
    }
}
