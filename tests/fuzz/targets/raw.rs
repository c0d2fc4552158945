#![no_main]

use pinloop::codec::Raw;
use pinloop_fuzz::{Case, split};

// Its frames follow the reads, so only their sum is the same for any split.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Case { limit, sizes, stream } = Case::new(bytes);
    let reads = split::reads(stream, sizes);
    let decoded = split::decode(Raw::with_limit(limit), reads, |piece, _| piece.to_vec());
    assert_eq!(decoded.frames.concat(), stream);
});
