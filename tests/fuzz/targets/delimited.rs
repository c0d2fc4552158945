#![no_main]

use pinloop_actors::codec::Delimited;
use pinloop_fuzz::Case;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let case = Case::new(bytes);
    // Delimiters that overlap themselves are the hard ones.
    for delimiter in ["\0", "aab", "\r\n\r\n"] {
        let codec = Delimited::new(delimiter).unwrap().limit(case.limit);
        case.check(|| codec.clone(), |frame, _| frame.to_vec());
    }
});
