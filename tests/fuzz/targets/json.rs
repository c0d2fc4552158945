#![no_main]

use pinloop::codec::Lines;
use pinloop_actors::codec::Json;
use pinloop_fuzz::Case;
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let case = Case::new(bytes);
    case.check(
        || Json::<Value>::new(Lines::with_limit(case.limit).allow_unterminated()),
        |value, _| value.map_err(|error| error.to_string()),
    );
});
