#![no_main]

use pinloop::codec::LengthPrefixed;
use pinloop_fuzz::Case;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let case = Case::new(bytes);
    case.check(|| LengthPrefixed::with_limit(case.limit), |frame, _| frame.to_vec());
});
