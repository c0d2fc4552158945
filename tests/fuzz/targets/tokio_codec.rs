#![no_main]

use pinloop_actors::codec::Tokio;
use pinloop_fuzz::Case;
use tokio_util::codec::{LengthDelimitedCodec, LinesCodec};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let case = Case::new(bytes);
    let limit = 4 * case.limit;
    case.check(|| Tokio::new(LinesCodec::new()).limit(limit), |line, _| line);
    let prefixed = || LengthDelimitedCodec::builder().length_field_length(1).new_codec();
    case.check(|| Tokio::new(prefixed()).limit(limit), |frame, _| frame);
});
