//! RESP, the protocol of Redis, as a server speaks it.

use std::borrow::Cow;
use std::fmt::NumBuffer;
use std::sync::Arc;

use pinloop::codec::{Codec, CodecError, Encode, Lines};

/// The longest command in array form, in bytes.
pub const ARRAY_LIMIT: usize = 16 << 20;
/// The longest inline command, in bytes.
pub const INLINE_LIMIT: usize = 64 << 10;
/// The most words in a command.
pub const WORD_LIMIT: usize = 64 << 10;

/// Decodes commands, inline or as arrays of bulk strings, and skips empty ones.
#[derive(Clone, Debug)]
pub struct Resp {
    lines: Lines,
    /// How far an incomplete array has been checked, in words and in bytes, so that each word is
    /// checked once however it arrives.
    checked: (usize, usize),
}

/// One command, of at least one word. An array stays in the read buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command<'a> {
    count: usize,
    /// That many well-formed bulk strings.
    body: Cow<'a, [u8]>,
}

/// The words of a [`Command`].
#[derive(Clone, Debug)]
pub struct Words<'a> {
    count: usize,
    body: &'a [u8],
}

/// What a server writes. A `&[u8]` can be written too, as a bulk string.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Status(&'static str),
    /// The text that follows `-ERR `.
    Error(Box<str>),
    Integer(i64),
    Bulk(Arc<[u8]>),
    Nil,
    /// The next this many answers are the items of an array.
    Array(usize),
    /// The refusal of a version of the protocol.
    NoProtocol,
    /// RESP3's nil.
    Null,
    /// In RESP3, like an array, but of news and not a reply.
    Push(usize),
    /// In RESP3, this many pairs of a key and a value follow.
    Map(usize),
}

impl Default for Resp {
    fn default() -> Self {
        Self { lines: Lines::with_limit(INLINE_LIMIT), checked: (0, 0) }
    }
}

impl Codec for Resp {
    type Frame<'a> = Command<'a>;

    #[inline]
    fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Command<'a>>, CodecError> {
        loop {
            let command = match input.first() {
                None => None,
                Some(b'*') => self.array(input)?,
                Some(_) => self.lines.decode(input)?.map(inline).transpose()?,
            };
            if command.as_ref().is_none_or(|command| command.count > 0) {
                return Ok(command);
            }
        }
    }
}

impl Resp {
    #[inline]
    fn array<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Command<'a>>, CodecError> {
        let Some((count, start)) = header(input, "invalid multibulk length")? else {
            return Ok(None);
        };
        let count = count.max(0) as usize;
        if count > WORD_LIMIT {
            return Err(CodecError::invalid(format!("more than {WORD_LIMIT} words")));
        }
        let (checked, end) = std::mem::take(&mut self.checked);
        let mut end = end.max(start);
        for words in checked..count {
            let Some(next) = end_of_bulk(input, end)? else {
                self.checked = (words, end);
                return Ok(None);
            };
            end = next;
        }
        let body = Cow::Borrowed(&input[start..end]);
        *input = &input[end..];
        Ok(Some(Command { count, body }))
    }
}

/// Where the bulk string that begins at `at` ends, if all of it has arrived.
#[inline]
fn end_of_bulk(array: &[u8], at: usize) -> Result<Option<usize>, CodecError> {
    const INVALID: &str = "invalid bulk length";
    if let Some(other) = array.get(at).filter(|&&kind| kind != b'$') {
        return Err(CodecError::invalid(format!("expected '$', got '{}'", other.escape_ascii())));
    }
    let Some((length, start)) = header(&array[at..], INVALID)? else { return Ok(None) };
    let length = usize::try_from(length).map_err(|_| CodecError::invalid(INVALID))?;
    let end = length.saturating_add(at + start + 2);
    if end > ARRAY_LIMIT {
        return Err(CodecError::TooLong { limit: ARRAY_LIMIT });
    }
    match array.get(end - 2..end) {
        None => Ok(None),
        Some(b"\r\n") => Ok(Some(end)),
        Some(_) => Err(CodecError::invalid("expected CRLF after a bulk string")),
    }
}

/// The number in a line such as `$5`, and the length of the line, if all of it has arrived.
#[inline]
fn header(line: &[u8], problem: &str) -> Result<Option<(i64, usize)>, CodecError> {
    const MOST_DIGITS: usize = 18;
    let (sign, first) = if line.get(1) == Some(&b'-') { (-1, 2) } else { (1, 1) };
    let (mut number, mut at) = (0, first);
    loop {
        match line.get(at..).unwrap_or_default() {
            [digit @ b'0'..=b'9', ..] if at < first + MOST_DIGITS => {
                number = 10 * number + i64::from(digit - b'0');
            }
            [b'\r', b'\n', ..] if at > first => return Ok(Some((sign * number, at + 2))),
            [] | [b'\r'] => return Ok(None),
            _ => return Err(CodecError::invalid(problem)),
        }
        at += 1;
    }
}

/// Splits a line at spaces, except within quotes.
fn inline(line: &[u8]) -> Result<Command<'static>, CodecError> {
    let (mut count, mut body, mut word) = (0, Vec::new(), Vec::new());
    let mut rest = line.trim_ascii_start();
    while !rest.is_empty() {
        while let Some(&byte) = rest.split_off_first().filter(|byte| !byte.is_ascii_whitespace()) {
            match byte {
                b'"' | b'\'' => {
                    rest = unquote(rest, byte, &mut word)
                        .ok_or_else(|| CodecError::invalid("unbalanced quotes in request"))?;
                }
                _ => word.push(byte),
            }
        }
        put_bulk(&word, &mut body);
        word.clear();
        (count, rest) = (count + 1, rest.trim_ascii_start());
    }
    Ok(Command { count, body: body.into() })
}

/// Adds the text up to the closing quote to `word`. Returns the rest, if the word ends there.
fn unquote<'a>(mut text: &'a [u8], quote: u8, word: &mut Vec<u8>) -> Option<&'a [u8]> {
    let hex = |digit: &u8| char::from(*digit).to_digit(16).map(|value| value as u8);
    loop {
        let (byte, rest) = match (quote, text) {
            (b'"', [b'\\', b'x', high, low, rest @ ..]) if hex(high).and(hex(low)).is_some() => {
                (16 * hex(high)? + hex(low)?, rest)
            }
            (b'"', [b'\\', b'n', rest @ ..]) => (b'\n', rest),
            (b'"', [b'\\', b'r', rest @ ..]) => (b'\r', rest),
            (b'"', [b'\\', b't', rest @ ..]) => (b'\t', rest),
            (b'"', [b'\\', b'b', rest @ ..]) => (8, rest),
            (b'"', [b'\\', b'a', rest @ ..]) => (7, rest),
            (b'"', [b'\\', byte, rest @ ..]) | (b'\'', [b'\\', byte @ b'\'', rest @ ..]) => {
                (*byte, rest)
            }
            (_, [byte, rest @ ..]) if *byte == quote => {
                return rest.first().is_none_or(u8::is_ascii_whitespace).then_some(rest);
            }
            (_, [byte, rest @ ..]) => (*byte, rest),
            (_, []) => return None,
        };
        word.push(byte);
        text = rest;
    }
}

impl Command<'_> {
    /// Its name, then its arguments.
    pub fn words(&self) -> Words<'_> {
        Words { count: self.count, body: &self.body }
    }
}

impl<'a> Iterator for Words<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        self.count = self.count.checked_sub(1)?;
        let (length, start) = header(self.body, "").ok()??;
        let (word, rest) = self.body[start..].split_at(length as usize);
        self.body = &rest[2..];
        Some(word)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.count, Some(self.count))
    }
}

impl ExactSizeIterator for Words<'_> {}

impl Answer {
    pub const OK: Self = Self::Status("OK");

    pub fn error(text: impl ToString) -> Self {
        Self::Error(text.to_string().into())
    }
}

impl Encode<Answer> for Resp {
    #[inline]
    fn encode(&mut self, answer: Answer, output: &mut Vec<u8>) -> Result<(), CodecError> {
        match answer {
            Answer::Status(text) => put_line(b"+", text, output),
            // The text may quote a client, who must not be able to end the line.
            Answer::Error(text) => put_line(b"-ERR ", &text.replace(['\r', '\n'], " "), output),
            Answer::Integer(number) => {
                put_line(b":", number.format_into(&mut NumBuffer::new()), output)
            }
            Answer::Bulk(bytes) => put_bulk(&bytes, output),
            Answer::Nil => output.extend_from_slice(b"$-1\r\n"),
            Answer::Array(length) => put_header(b'*', length, output),
            Answer::NoProtocol => put_line(b"-NOPROTO ", "unsupported protocol version", output),
            Answer::Null => output.extend_from_slice(b"_\r\n"),
            Answer::Push(length) => put_header(b'>', length, output),
            Answer::Map(length) => put_header(b'%', length, output),
        }
        Ok(())
    }
}

impl Encode<&[u8]> for Resp {
    fn encode(&mut self, bytes: &[u8], output: &mut Vec<u8>) -> Result<(), CodecError> {
        put_bulk(bytes, output);
        Ok(())
    }
}

/// An array of bulk strings.
impl<const N: usize> Encode<[&[u8]; N]> for Resp {
    fn encode(&mut self, items: [&[u8]; N], output: &mut Vec<u8>) -> Result<(), CodecError> {
        put_header(b'*', N, output);
        items.iter().for_each(|item| put_bulk(item, output));
        Ok(())
    }
}

#[inline]
fn put_line(prefix: &[u8], text: &str, output: &mut Vec<u8>) {
    output.extend_from_slice(prefix);
    output.extend_from_slice(text.as_bytes());
    output.extend_from_slice(b"\r\n");
}

#[inline]
fn put_bulk(bytes: &[u8], output: &mut Vec<u8>) {
    put_header(b'$', bytes.len(), output);
    output.reserve(bytes.len() + 2);
    output.extend_from_slice(bytes);
    output.extend_from_slice(b"\r\n");
}

#[inline]
fn put_header(kind: u8, length: usize, output: &mut Vec<u8>) {
    put_line(&[kind], length.format_into(&mut NumBuffer::new()), output);
}
