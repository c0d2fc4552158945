//! A precomputed, endless sequence of requests and replies. Sending takes a slice of it, and
//! checking is a `memcmp`.

/// In an expected reply, matches any byte.
pub const WILDCARD: u8 = 0xFF;

pub struct Script {
    pub requests: Sequence,
    pub replies: Sequence,
}

/// A repeating sequence of items of equal length.
pub struct Sequence {
    /// Two periods, so that a slice of up to one period never wraps.
    bytes: Vec<u8>,
    pub item_len: u64,
}

impl Script {
    /// `build_exchange` returns the request and the reply for an index.
    pub fn new(build_exchange: impl Fn(usize) -> (Vec<u8>, Vec<u8>)) -> Self {
        let (request, reply) = build_exchange(0);
        // Small enough to stay in cache, and odd, so that no window is a whole number of periods.
        let count = (64 * 1024 / request.len().max(reply.len())).max(3) | 1;
        let (requests, replies): (Vec<_>, Vec<_>) = (0..count).map(build_exchange).unzip();
        Self { requests: Sequence::new(&requests), replies: Sequence::new(&replies) }
    }

    /// Numbered lines of `length` bytes, including the newline, that are echoed.
    pub fn from_line_length(length: usize) -> Self {
        Self::new(|index| {
            let line = [build_text(index, length - 1), b"\n".into()].concat();
            (line.clone(), line)
        })
    }
}

/// Returns `length` bytes of text that is unique to `index`.
pub fn build_text(index: usize, length: usize) -> Vec<u8> {
    format!("{index:04}-").bytes().cycle().take(length).collect()
}

impl Sequence {
    fn new(items: &[Vec<u8>]) -> Self {
        assert!(items.iter().all(|item| item.len() == items[0].len()));
        Self { bytes: items.concat().repeat(2), item_len: items[0].len() as u64 }
    }

    /// Returns `length` bytes from `position` on, or one period if that is less.
    pub fn get_slice(&self, position: u64, length: u64) -> &[u8] {
        let period = self.bytes.len() as u64 / 2;
        &self.bytes[(position % period) as usize..][..length.min(period) as usize]
    }

    pub fn matches(&self, mut position: u64, mut bytes: &[u8]) -> bool {
        while !bytes.is_empty() {
            // Short, so that a wildcard slows the comparison of only its own part of a large reply.
            let expected = self.get_slice(position, bytes.len().min(4096) as u64);
            let (actual, rest) = bytes.split_at(expected.len());
            let byte_matches = |(&a, &e): (&u8, &u8)| (a == e) | (e == WILDCARD);
            // A fold, unlike `all`, is vectorized.
            if actual != expected
                && !actual.iter().zip(expected).fold(true, |all, pair| all & byte_matches(pair))
            {
                return false;
            }
            position += expected.len() as u64;
            bytes = rest;
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn detects_wrong_byte_after_wraparound() {
        let sequence = Script::from_line_length(64).replies;
        let mut bytes = sequence.get_slice(100, u64::MAX).repeat(3);
        assert!(sequence.matches(100, &bytes));
        *bytes.last_mut().unwrap() ^= 1;
        assert!(!sequence.matches(100, &bytes));
    }

    #[test]
    fn detects_reordered_line() {
        let sequence = Script::from_line_length(16).replies;
        assert!(!sequence.matches(0, sequence.get_slice(16, 16)));
    }

    #[test]
    fn only_wildcard_matches_any_byte() {
        let sequence = Sequence::new(&[vec![b'a', WILDCARD]]);
        assert!(sequence.matches(0, b"a1a2"));
        assert!(!sequence.matches(0, b"a1b2"));
    }
}
