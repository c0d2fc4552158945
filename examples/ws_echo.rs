//! Returns each WebSocket message, on any path. The codec sees to pings, fragments and closing.

mod common;

use std::process::ExitCode;

use pinloop::{Connection, Context};
use pinloop_actors::websocket::{Event, Message, WebSocket};

struct Echo;

impl Connection for Echo {
    type Codec = WebSocket;
    type Message = !;

    fn frame(&mut self, event: Event, cx: &mut Context<Self>) {
        match event {
            Event::Upgrade(upgrade) => cx.write(upgrade.accept()),
            Event::Text(text) => cx.write(Message::Text(&text)),
            Event::Binary(bytes) => cx.write(Message::Binary(&bytes)),
            Event::Request(request) => {
                let response = request.respond(426).headers(&[("Upgrade", "websocket")]);
                cx.write(response.text("connect with a WebSocket client\n"));
            }
        }
    }
}

fn main() -> ExitCode {
    common::serve(|runtime, options: common::Options| {
        Ok(runtime.listen(options.listen, || Echo)?.address().clone())
    })
}
