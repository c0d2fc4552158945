//! Two ways to split lines. Both keep the newline and never scan a byte twice.

use std::io;

use bytes::BytesMut;
use memchr::{memchr, memchr_iter};
use tokio_util::codec::Decoder;

const MAX_LINE: usize = 1 << 20;

/// Lends lines out of the caller's buffer, and copies only one that spans reads.
#[derive(Default)]
pub struct Splitter {
    partial: Vec<u8>,
}

impl Splitter {
    pub fn split_lines(&mut self, bytes: &[u8], mut on_line: impl FnMut(&[u8])) -> io::Result<()> {
        let mut start = 0;
        for end in memchr_iter(b'\n', bytes) {
            let line = &bytes[start..=end];
            check_length(self.partial.len() + end - start)?;
            if self.partial.is_empty() {
                on_line(line);
            } else {
                self.partial.extend_from_slice(line);
                on_line(&self.partial);
                self.partial.clear();
            }
            start = end + 1;
        }
        self.partial.extend_from_slice(&bytes[start..]);
        check_length(self.partial.len())
    }
}

/// Yields owned lines that share the read buffer. `LinesCodec` would allocate and check UTF-8.
#[derive(Default)]
pub struct Codec {
    scanned: usize,
}

impl Decoder for Codec {
    type Item = BytesMut;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<BytesMut>> {
        let end = memchr(b'\n', &input[self.scanned..]).map(|at| self.scanned + at);
        check_length(end.unwrap_or(input.len()))?;
        self.scanned = if end.is_some() { 0 } else { input.len() };
        Ok(end.map(|end| input.split_to(end + 1)))
    }
}

fn check_length(len: usize) -> io::Result<()> {
    if len > MAX_LINE {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            format!("a line exceeds {MAX_LINE} bytes"),
        ));
    }
    Ok(())
}
