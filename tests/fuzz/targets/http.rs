#![no_main]

use pinloop_actors::http::Http;
use pinloop_fuzz::Case;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let case = Case::new(bytes);
    case.check(
        || Http::default().head_limit(4 * case.limit).body_limit(case.limit),
        |request, _| {
            let headers: Vec<_> = request.headers().collect();
            format!("{:?}", (&request, request.path(), request.query(), headers))
        },
    );
});
