//! The one check that every decoder must pass.

#[path = "../../common/split.rs"]
pub mod split;

use std::fmt::Debug;

use pinloop::codec::Codec;

/// It depends on whether the body has arrived with its head.
const CONTINUE: &str = r"HTTP/1.1 100 Continue\r\n\r\n";

/// The fuzzer's bytes: one for a limit, four for the sizes of reads, and the rest for the stream.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub limit: usize,
    pub sizes: &'a [u8],
    pub stream: &'a [u8],
}

impl<'a> Case<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        let ([limit, sizes @ ..], stream) = bytes.split_first_chunk().unwrap_or((&[0; 5], &[]));
        Self { limit: usize::from(*limit), sizes, stream }
    }

    /// The stream gives the same frames, writes and end whole, in pieces, and byte by byte.
    pub fn check<K: Codec, T: PartialEq + Debug>(
        self,
        codec: impl Fn() -> K,
        handle: impl Fn(K::Frame<'_>, &mut K) -> T,
    ) {
        let run = |sizes: &[u8]| {
            let decoded = split::decode(codec(), split::reads(self.stream, sizes), &handle);
            let written = decoded.written.escape_ascii().to_string().replace(CONTINUE, "");
            (decoded.frames, without_dates(&written), decoded.exit.to_string())
        };
        let whole = run(&[]);
        assert_eq!(whole, run(self.sizes));
        assert_eq!(whole, run(&[1]));
    }
}

fn without_dates(written: &str) -> String {
    written.split(r"\r\n").filter(|line| !line.starts_with("Date: ")).collect()
}
