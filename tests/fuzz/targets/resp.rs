#![no_main]

#[allow(dead_code, reason = "only the decoder is used")]
#[path = "../../../examples/kv/resp.rs"]
mod resp;

use pinloop_fuzz::Case;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    Case::new(bytes).check(resp::Resp::default, |command, _| {
        let words: Vec<_> = command.words().map(<[u8]>::to_vec).collect();
        assert_eq!(words.len(), command.words().len().max(1));
        words
    });
});
