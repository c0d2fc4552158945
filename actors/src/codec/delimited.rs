//! Frames that end in a delimiter.

use std::sync::Arc;

use memchr::memmem::Finder;
use pinloop::Error;
use pinloop::codec::{Codec, CodecError, DEFAULT_LIMIT, Encode};

/// Frames that end in a given run of bytes, by default one NUL. A frame is without it.
///
/// A write adds the delimiter. It refuses a frame that the peer would see end early.
///
/// ```
/// use pinloop::codec::Codec;
/// use pinloop_actors::codec::Delimited;
///
/// let mut mails = Delimited::new("\r\n.\r\n")?.limit(10 << 20);
/// assert_eq!(mails.decode(&mut &b"Hello\r\n.\r\nQUIT"[..])?, Some(&b"Hello"[..]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Delimited {
    delimiter: Arc<Finder<'static>>,
    limit: usize,
    /// No delimiter begins in this much of the waiting input.
    searched: usize,
}

impl Delimited {
    /// Fails if `delimiter` is empty. Clones are cheap.
    pub fn new(delimiter: impl AsRef<[u8]>) -> Result<Self, Error> {
        match delimiter.as_ref() {
            [] => Err(Error::Config("a delimiter cannot be empty".into())),
            delimiter => Ok(Self::ending_in(delimiter)),
        }
    }

    /// Takes frames of up to `limit` bytes, not counting the delimiter. The default is 1 MiB.
    #[must_use]
    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    fn ending_in(delimiter: &[u8]) -> Self {
        let delimiter = Arc::new(Finder::new(delimiter).into_owned());
        Self { delimiter, limit: DEFAULT_LIMIT, searched: 0 }
    }
}

impl Default for Delimited {
    fn default() -> Self {
        Self::ending_in(b"\0")
    }
}

impl Codec for Delimited {
    type Frame<'a> = &'a [u8];

    fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, CodecError> {
        let delimiter = self.delimiter.needle();
        let from = std::mem::take(&mut self.searched).min(input.len());
        let found = self.delimiter.find(&input[from..]).map(|at| from + at);
        let end = found.unwrap_or_else(|| {
            // The last bytes may turn out to begin a delimiter.
            let mut tails = from.max(input.len().saturating_sub(delimiter.len()))..input.len();
            tails.find(|&at| delimiter.starts_with(&input[at..])).unwrap_or(input.len())
        });
        if end > self.limit {
            return Err(CodecError::TooLong { limit: self.limit });
        }
        let frame = found.map(|_| &input[..end]);
        match frame {
            Some(_) => *input = &input[end + delimiter.len()..],
            None => self.searched = end,
        }
        Ok(frame)
    }
}

impl<T: AsRef<[u8]>> Encode<T> for Delimited {
    fn encode(&mut self, frame: T, output: &mut Vec<u8>) -> Result<(), CodecError> {
        let (frame, start) = (frame.as_ref(), output.len());
        output.extend_from_slice(frame);
        output.extend_from_slice(self.delimiter.needle());
        // With the delimiter on, since one may begin in the frame and end in that.
        if self.delimiter.find(&output[start..]) != Some(frame.len()) {
            return Err(CodecError::invalid("cannot write a frame that contains its delimiter"));
        }
        Ok(())
    }
}
