//! A request body in chunks (RFC 9112, section 7.1).
//!
//! Only the exact syntax passes. Where two servers forgive different mistakes, a request can be
//! smuggled past the first.

use super::Refusal;
use super::response::is_token;

/// How far a body has been checked, so that each byte is checked once however it arrives.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Chunks {
    expected: Part,
    /// Where the expected part begins.
    at: usize,
    /// Up to here, the line that begins there has no end.
    searched: usize,
    /// The length of the chunks that have been announced.
    length: usize,
}

#[derive(Clone, Copy, Debug, Default)]
enum Part {
    #[default]
    Size,
    Data(usize),
    Trailer,
}

impl Chunks {
    /// Returns the body once it is whole, and its length on the wire. Trailers are dropped.
    ///
    /// Sizes, extensions and trailers are held in memory too. Together they may take as much
    /// as a head and a body.
    pub fn decode(
        &mut self,
        wire: &[u8],
        head_limit: usize,
        body_limit: usize,
    ) -> Result<Option<(Vec<u8>, usize)>, Refusal> {
        let framing_limit = head_limit.saturating_add(body_limit);
        loop {
            if let Part::Data(size) = self.expected {
                let after = wire.get(self.at.saturating_add(size)..).unwrap_or_default();
                match after.first_chunk() {
                    Some(b"\r\n") => (self.at, self.expected) = (self.at + size + 2, Part::Size),
                    Some(_) => return Err(malformed("a chunk is longer than its size")),
                    None => return Ok(None),
                }
            }
            let Some(line) = self.line(wire, framing_limit)? else { return Ok(None) };
            match self.expected {
                Part::Trailer if line.is_empty() => return Ok(Some((self.join(wire), self.at))),
                Part::Trailer => check_trailer(line)?,
                _ => {
                    let size = size(line)?;
                    self.length = self.length.saturating_add(size);
                    if self.length > body_limit {
                        return Err(Refusal::too_long(413, "body", body_limit));
                    }
                    self.expected = if size == 0 { Part::Trailer } else { Part::Data(size) };
                }
            }
        }
    }

    /// How much of the body itself is among the first `wire` bytes.
    pub fn arrived(&self, wire: usize) -> usize {
        match self.expected {
            Part::Data(size) => self.length - size.saturating_sub(wire.saturating_sub(self.at)),
            _ => self.length,
        }
    }

    fn line<'a>(&mut self, wire: &'a [u8], limit: usize) -> Result<Option<&'a [u8]>, Refusal> {
        let last = self.length.saturating_add(limit);
        let (from, window) = (self.searched.max(self.at), &wire[..wire.len().min(last)]);
        let Some(end) = memchr::memchr(b'\n', window.get(from..).unwrap_or_default()) else {
            self.searched = window.len();
            return match window.len() < last {
                true => Ok(None),
                false => Err(Refusal::too_long(413, "chunk framing", limit)),
            };
        };
        let line = wire[self.at..from + end].strip_suffix(b"\r");
        let line = line.filter(|line| line.iter().all(|&it| !it.is_ascii_control() || it == b'\t'));
        self.at = from + end + 1;
        line.map(Some).ok_or_else(|| malformed("a line has a control character, or no CRLF"))
    }

    /// The data of chunks that have passed the checks.
    fn join(&self, mut wire: &[u8]) -> Vec<u8> {
        let mut body = Vec::with_capacity(self.length);
        while let Some(end) = memchr::memchr(b'\n', wire)
            && let Ok(size @ 1..) = size(&wire[..end - 1])
        {
            body.extend_from_slice(&wire[end + 1..][..size]);
            wire = &wire[end + 1 + size + 2..];
        }
        body
    }
}

/// Hex digits, then any extensions, which mean nothing here.
fn size(line: &[u8]) -> Result<usize, Refusal> {
    let digits = line.iter().map_while(|&byte| char::from(byte).to_digit(16));
    let rest = &line[digits.clone().count()..];
    if rest.len() == line.len() || !(rest.is_empty() || rest.trim_ascii_start().starts_with(b";")) {
        return Err(malformed("a chunk's size is not a hex number"));
    }
    Ok(digits.fold(0, |sum, digit| sum.saturating_mul(16).saturating_add(digit as usize)))
}

fn check_trailer(line: &[u8]) -> Result<(), Refusal> {
    match memchr::memchr(b':', line) {
        Some(colon) if is_token(&line[..colon]) => Ok(()),
        _ => Err(malformed("a trailer is not a header")),
    }
}

fn malformed(fault: &str) -> Refusal {
    Refusal::new(400, format!("in the chunked body, {fault}"))
}
