//! Lines.

use memchr::memchr;

use super::{Codec, CodecError, DEFAULT_LIMIT, Encode, check_length, expect_end};

/// Lines that end in LF or CRLF. A frame is the line without its ending: it may be empty, and
/// need not be UTF-8.
///
/// A write adds LF. It refuses a line that contains one, which the peer would read as two.
///
/// ```
/// use pinloop::codec::{Codec, Lines};
///
/// let mut input = &b"one\r\ntw"[..];
/// assert_eq!(Lines::with_limit(80).decode(&mut input)?, Some(&b"one"[..]));
/// assert_eq!(input, b"tw");
/// # Ok::<(), pinloop::codec::CodecError>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias("LinesCodec", "LineBasedFrameDecoder"))]
pub struct Lines {
    limit: usize,
    /// How much of the waiting input holds no LF, so that each byte is searched once.
    searched: u32,
    unterminated: bool,
}

impl Lines {
    /// Takes lines of up to `limit` bytes, not counting the ending. The default is 1 MiB.
    pub fn with_limit(limit: usize) -> Self {
        Self { limit, searched: 0, unterminated: false }
    }

    /// Delivers a last line that has no ending. By default that is an error.
    #[must_use]
    pub fn allow_unterminated(self) -> Self {
        Self { unterminated: true, ..self }
    }
}

impl Default for Lines {
    fn default() -> Self {
        Self::with_limit(DEFAULT_LIMIT)
    }
}

impl Codec for Lines {
    type Frame<'a> = &'a [u8];

    #[inline(always)]
    fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, CodecError> {
        let from = input.len().min(std::mem::take(&mut self.searched) as usize);
        let Some(end) = find_line_feed(&input[from..]).map(|at| from + at) else {
            // A last CR may turn out to be part of the ending.
            check_length(without_cr(input).len(), self.limit)?;
            self.searched = input.len().try_into().unwrap_or(u32::MAX);
            return Ok(None);
        };
        let line = without_cr(&input[..end]);
        check_length(line.len(), self.limit)?;
        *input = &input[end + 1..];
        Ok(Some(line))
    }

    fn finish<'a>(&mut self, rest: &mut &'a [u8]) -> Result<Option<&'a [u8]>, CodecError> {
        if !self.unterminated || rest.is_empty() {
            return expect_end(rest);
        }
        check_length(rest.len(), self.limit)?;
        Ok(Some(std::mem::take(rest)))
    }
}

impl<T: AsRef<[u8]>> Encode<T> for Lines {
    #[inline(always)]
    fn encode(&mut self, line: T, output: &mut Vec<u8>) -> Result<(), CodecError> {
        let line = line.as_ref();
        if find_line_feed(line).is_some() {
            return Err(has_line_feed());
        }
        output.reserve(line.len() + 1);
        output.extend_from_slice(line);
        output.push(b'\n');
        Ok(())
    }
}

#[cold]
fn has_line_feed() -> CodecError {
    CodecError::invalid("cannot write a line that contains a line feed")
}

#[inline]
fn without_cr(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r").unwrap_or(line)
}

/// On x86, `memchr` is an indirect call to the widest vectors that the CPU has. For a short line,
/// that call costs more than a search with narrow vectors, which can be inlined.
#[inline(always)]
fn find_line_feed(bytes: &[u8]) -> Option<usize> {
    #[cfg(target_arch = "x86_64")]
    if let Some(narrow) = memchr::arch::x86_64::sse2::memchr::One::new(b'\n') {
        return match bytes.split_at_checked(256) {
            None => narrow.find(bytes),
            Some((head, rest)) => {
                narrow.find(head).or_else(|| Some(head.len() + memchr(b'\n', rest)?))
            }
        };
    }
    memchr(b'\n', bytes)
}
