#![no_main]

use pinloop::codec::Lines;
use pinloop_fuzz::Case;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let case = Case::new(bytes);
    let strict = Lines::with_limit(case.limit);
    for lines in [strict.clone().allow_unterminated(), strict] {
        case.check(|| lines.clone(), |line, _| line.to_vec());
    }
});
