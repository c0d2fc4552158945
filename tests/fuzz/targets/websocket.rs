#![no_main]

use pinloop::codec::Encode;
use pinloop_actors::websocket::{Event, WebSocket};
use pinloop_fuzz::Case;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let case = Case::new(bytes);
    for start in [WebSocket::default, WebSocket::upgraded] {
        case.check(
            || start().message_limit(case.limit),
            |event, codec| {
                let seen = format!("{event:?}");
                if let Event::Upgrade(upgrade) = event {
                    codec.encode(upgrade.accept(), &mut Vec::new()).unwrap();
                }
                seen
            },
        );
    }
});
