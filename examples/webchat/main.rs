//! A chat with rooms, names and presence. Open its address in a browser.
//!
//! A client connects to `/rooms/ROOM`, sends [`Call`]s and gets [`ServerEvent`]s, each as JSON
//! in a text message. The codec's heartbeat detects dead connections.

#[path = "../common/mod.rs"]
mod common;
mod names;
mod rooms;

use std::process::ExitCode;
use std::time::Duration;

use pinloop::{Addr, Connection, Context};
use pinloop_actors::http::{Request, Response};
use pinloop_actors::websocket::{Event, Message, WebSocket};
use serde::Deserialize;

use self::rooms::{Command, Notice, Rooms, ServerEvent};

const MAX_TEXT: usize = 1000;
const MAX_ID_BYTES: usize = 64;
/// Fits the longest text, at up to six bytes of JSON a character.
const MAX_MESSAGE: usize = 8192;
/// A dead connection holds its name for up to two intervals, unless a join has its key.
const HEARTBEAT: Duration = Duration::from_secs(10);

const TRY_LATER: u16 = 1013;
/// The page shows the reason and the join form. After any other code it reconnects.
const REFUSED: u16 = 4000;
const REPLACED: u16 = 4001;

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Call {
    /// Comes first. A later join with the same secret `key` takes the name over.
    Join { name: String, key: String },
    /// `id` is published with `text`, so that clients can drop duplicates.
    Say { id: String, text: String },
    /// Asks for a pong.
    Ping,
}

struct Client {
    rooms: Addr<Command>,
    /// The room in the upgrade's path, until the join arrives.
    pending_room: Option<String>,
}

impl Connection for Client {
    type Codec = WebSocket;
    type Message = Notice;

    fn codec(&self) -> WebSocket {
        WebSocket::default().message_limit(MAX_MESSAGE).heartbeat(Some(HEARTBEAT))
    }

    fn frame(&mut self, event: Event, cx: &mut Context<Self>) {
        match event {
            Event::Request(request) => cx.write(serve_file(&request)),
            Event::Upgrade(upgrade) => match upgrade.path().strip_prefix("/rooms/") {
                Some(room) if names::is_room(room) => {
                    self.pending_room = Some(room.to_ascii_lowercase());
                    cx.write(upgrade.accept());
                }
                _ => cx.write(upgrade.respond(404).text("try /rooms/lobby\n")),
            },
            Event::Text(text) => self.handle_call(&text, cx),
            Event::Binary(_) => close_client(1003, "Only text is taken.", cx),
        }
    }

    fn message(&mut self, notice: Notice, cx: &mut Context<Self>) {
        match notice {
            Notice::Event(frame) => cx.write_encoded(&frame),
            Notice::NameTaken => close_client(REFUSED, "Someone in this room has that name.", cx),
            Notice::Replaced => close_client(REPLACED, "Another connection took over.", cx),
        }
    }
}

impl Client {
    fn handle_call(&mut self, text: &str, cx: &mut Context<Self>) {
        let command = match (serde_json::from_str(text), self.pending_room.take()) {
            (Ok(Call::Join { name, key }), Some(room)) => match names::check_name(name.trim()) {
                Ok(()) => Command::Join { room, name: name.trim().into(), key, client: cx.addr() },
                Err(reason) => return close_client(REFUSED, &reason, cx),
            },
            (Ok(Call::Say { text, .. }), None) if text.chars().count() > MAX_TEXT => {
                return close_client(
                    REFUSED,
                    &format!("A message is up to {MAX_TEXT} characters."),
                    cx,
                );
            }
            (Ok(Call::Say { id, .. }), None) if id.len() > MAX_ID_BYTES => {
                return close_client(REFUSED, &format!("An id is up to {MAX_ID_BYTES} bytes."), cx);
            }
            (Ok(Call::Say { id, text }), None) => Command::Say { from: cx.addr().id(), id, text },
            (Ok(Call::Ping), None) => return cx.write(Message::Text(&ServerEvent::Pong.to_json())),
            _ => {
                return close_client(REFUSED, "Expected a join, then says and pings, as JSON.", cx);
            }
        };
        if let Err(refused) = self.rooms.send(command) {
            close_client(TRY_LATER, &refused.to_string(), cx);
        }
    }
}

fn close_client(code: u16, reason: &str, cx: &mut Context<Client>) {
    cx.codec().close_with(code, reason);
    cx.close();
}

fn serve_file(request: &Request) -> Response<'static> {
    const SCRIPT: &str = "text/javascript; charset=utf-8";
    let (kind, text) = match request.path() {
        "/" => ("text/html; charset=utf-8", include_str!("index.html")),
        "/chat.css" => ("text/css; charset=utf-8", include_str!("chat.css")),
        "/chat.js" => (SCRIPT, include_str!("chat.js")),
        "/link.js" => (SCRIPT, include_str!("link.js")),
        "/store.js" => (SCRIPT, include_str!("store.js")),
        "/view.js" => (SCRIPT, include_str!("view.js")),
        _ => return request.respond(404).text("not found\n"),
    };
    if !matches!(request.method(), "GET" | "HEAD") {
        return request.respond(405).headers(&[("Allow", "GET, HEAD")]);
    }
    let headers = &[("Content-Security-Policy", "default-src 'self'; frame-ancestors 'none'")];
    request.respond(200).headers(headers).body(kind, text)
}

fn main() -> ExitCode {
    common::serve(|runtime, options: common::Options| {
        let rooms = runtime.spawn(Rooms::default)?;
        let client = move || Client { rooms: rooms.clone(), pending_room: None };
        Ok(runtime.listen(options.listen, client)?.address().clone())
    })
}
