//! The WebSocket codec, from the upgrade to the close, as a client's bytes see it.

use std::assert_matches;
use std::io::Read;
use std::time::Duration;

use pinloop::{Connection, Context, Runtime};
use pinloop_actors::websocket::{Event, Message, WebSocket};
use proptest::prelude::*;

use crate::common;
use crate::common::Client;
use crate::common::web;
use crate::common::web::{decode_in_pieces, response};

const FIN: u8 = 0x80;
const TEXT: u8 = FIN | 1;
const BINARY: u8 = FIN | 2;
const CLOSE: u8 = FIN | 8;
const PING: u8 = FIN | 9;
const PONG: u8 = FIN | 10;

/// The key and its answer are the example in RFC 6455.
const UPGRADE: &str = "GET / HTTP/1.1\r\nHost: site.test\r\nConnection: keep-alive, Upgrade\r\n\
    Upgrade: WebSocket\r\nSec-WebSocket-Version: 13\r\n\
    Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n";
const ACCEPT: &str = "Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\n";

/// Vets upgrades and returns texts by way of the pool.
struct Server(fn() -> WebSocket);

impl Connection for Server {
    type Codec = WebSocket;
    type Message = !;

    fn codec(&self) -> WebSocket {
        self.0()
    }

    fn frame(&mut self, event: Event, cx: &mut Context<Self>) {
        match event {
            Event::Request(request) => cx.write(request.respond(200).text("page")),
            Event::Upgrade(upgrade) => {
                let accept = upgrade.accept_protocol("chat").unwrap_or_else(|| upgrade.accept());
                let (responder, known) = (upgrade.responder(), upgrade.path() == "/");
                let answer = move |_: &mut Self, _, cx: &mut Context<Self>| match known {
                    true => cx.write(accept),
                    false => cx.write(responder.respond(401)),
                };
                cx.offload_then(|| (), answer);
            }
            Event::Text(text) if text == "leave" => {
                cx.codec().close_with(4000, &"é".repeat(100));
                cx.close();
            }
            Event::Text(text) => {
                cx.offload_then(|| text, |_, text, cx| cx.write(Message::Text(&text.unwrap())));
            }
            Event::Binary(bytes) => cx.write(Message::Binary(&bytes)),
        }
    }

    fn message(&mut self, _: !, _: &mut Context<Self>) {}
}

fn serve(codec: fn() -> WebSocket) -> (Runtime, String) {
    let runtime = Runtime::builder().loops(1).build().unwrap();
    let listener = runtime.listen("127.0.0.1:0", move || Server(codec)).unwrap();
    (runtime, listener.address().to_string())
}

fn open(address: &str) -> Client {
    let mut client = Client::connect(address);
    client.send(UPGRADE);
    let answer = response(&mut client);
    assert!(answer.status == 101 && answer.head.contains(ACCEPT), "{answer:?}");
    client
}

fn with_header(header: &str) -> String {
    UPGRADE.replace("\r\n\r\n", &format!("\r\n{header}\r\n\r\n"))
}

fn frame(first: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let (payload, mask) = (payload.as_ref(), [7, 0x80, 0xff, 1]);
    let mut bytes = match payload.len() {
        length @ ..126 => vec![first, 0x80 | length as u8],
        length @ ..65_536 => [&[first, 0xfe][..], &(length as u16).to_be_bytes()].concat(),
        length => [&[first, 0xff][..], &(length as u64).to_be_bytes()].concat(),
    };
    bytes.extend(mask);
    bytes.extend(payload.iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask));
    bytes
}

fn read(client: &mut Client) -> (u8, Vec<u8>) {
    let mut take = |length: usize| {
        let mut bytes = vec![0; length];
        client.0.read_exact(&mut bytes).unwrap();
        bytes
    };
    let number = |bytes: Vec<u8>| bytes.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte));
    let head = take(2);
    let length = match head[1] {
        126 => number(take(2)),
        127 => number(take(8)),
        length => length.into(),
    };
    (head[0], take(length))
}

/// Reads a close frame, then the end of the stream.
fn closed(client: &mut Client) -> (u16, String) {
    let (first, mut payload) = read(client);
    assert_eq!((first, client.rest()), (CLOSE, vec![]));
    let reason = String::from_utf8(payload.split_off(2)).unwrap();
    (u16::from_be_bytes([payload[0], payload[1]]), reason)
}

#[test]
fn a_page_and_then_an_upgrade_share_a_connection() {
    let (_runtime, address) = serve(WebSocket::default);
    let mut client = Client::connect(address);
    let upgrade = with_header("Sec-WebSocket-Protocol: other, chat");
    client.send(format!("GET / HTTP/1.1\r\nHost: a\r\n\r\n{upgrade}"));
    assert_eq!(response(&mut client).body, "page");
    assert!(response(&mut client).head.contains("Sec-WebSocket-Protocol: chat\n"));
    for length in [0, 125, 126, 65_535, 65_536, 1 << 20] {
        client.send(frame(BINARY, vec![9; length]));
        assert!(read(&mut client) == (BINARY, vec![9; length]), "{length}");
    }
}

#[test]
fn only_a_valid_upgrade_from_an_allowed_origin_is_offered() {
    let (_runtime, address) =
        serve(|| WebSocket::default().allow_origins(|origin| origin == "https://friend.test"));
    for (request, status) in [
        (with_header("Origin: https://SITE.test"), 101),
        (with_header("Origin: http://site.test:80"), 101),
        (with_header("Origin: https://friend.test"), 101),
        (with_header("Origin: http://site.test:8080"), 403),
        (with_header("Origin: http://site.test.other.test"), 403),
        (with_header("Origin: null"), 403),
        (UPGRADE.replace("GET", "POST"), 400),
        (UPGRADE.replace("HTTP/1.1", "HTTP/1.0"), 400),
        (UPGRADE.replace(", Upgrade", ""), 400),
        (UPGRADE.replace("dGhl", ""), 400),
        (UPGRADE.replace("13", "8"), 426),
        (UPGRADE.replace("GET /", "GET /private"), 401),
    ] {
        let mut client = Client::connect(&address);
        client.send(&request);
        assert_eq!(response(&mut client).status, status, "{request}");
        assert!(status == 101 || client.rest().is_empty());
    }
}

#[test]
fn no_message_is_delivered_before_the_upgrade_is_accepted() {
    let stream = [UPGRADE.as_bytes(), &frame(TEXT, "early")].concat();
    let is_upgrade = |event: Event| matches!(event, Event::Upgrade(_));
    let events = decode_in_pieces(WebSocket::default(), &stream, &[stream.len()], is_upgrade);
    assert_matches!(&events[..], [Ok(true), Err(why)] if why.contains("before"));
}

#[test]
fn a_ping_may_come_between_fragments_and_the_close_follows_every_reply() {
    let (_runtime, address) = serve(WebSocket::default);
    let mut client = open(&address);
    let (start, ping, end) = (frame(1, b"caf\xc3"), frame(PING, "1"), frame(FIN, b"\xa9"));
    let (close, late) = (frame(CLOSE, b"\x0f\xa1bye"), frame(TEXT, "late"));
    client.send([start, ping, end, close, late].concat());
    assert_eq!(read(&mut client), (PONG, "1".into()));
    assert_eq!(read(&mut client), (TEXT, "café".into()));
    assert_eq!(closed(&mut client), (4001, "bye".into()));
}

#[test]
fn the_server_says_why_it_closes() {
    let (runtime, address) = serve(WebSocket::default);
    let mut client = open(&address);
    client.send(frame(TEXT, "leave"));
    assert_eq!(closed(&mut client), (4000, "é".repeat(61)));
    let mut client = open(&address);
    assert!(runtime.shutdown().is_ok());
    assert_eq!(closed(&mut client).0, 1001);
}

#[test]
fn each_breach_of_the_protocol_has_its_close_code() {
    let (_runtime, address) = serve(|| WebSocket::default().message_limit(200));
    for (bytes, code) in [
        (vec![TEXT, 1, b'a'], 1002),
        (frame(TEXT | 0x40, "a"), 1002),
        (frame(FIN | 3, "a"), 1002),
        (frame(FIN, "a"), 1002),
        ([frame(1, "a"), frame(TEXT, "b")].concat(), 1002),
        (frame(PING & !FIN, "a"), 1002),
        (frame(PING, [0; 126]), 1002),
        (frame(CLOSE, [3]), 1002),
        (frame(CLOSE, 1005_u16.to_be_bytes()), 1002),
        (frame(TEXT, b"\xff"), 1007),
        ([frame(1, "a"), frame(FIN, b"\xc3")].concat(), 1007),
        (frame(BINARY, [0; 201])[..8].into(), 1009),
        ([&[BINARY][..], &[0xff; 13]].concat(), 1009),
        ([frame(2, [0; 150]), frame(0, [0; 51])].concat(), 1009),
    ] {
        let mut client = open(&address);
        client.send(&bytes);
        assert_eq!(closed(&mut client).0, code, "{bytes:x?}");
    }
}

#[test]
fn a_silent_peer_is_pinged_and_stays_for_as_long_as_it_answers() {
    let (_runtime, address) =
        serve(|| WebSocket::default().heartbeat(Some(Duration::from_secs(1))));
    let mut client = open(&address);
    assert_eq!(read(&mut client).0, PING);
    client.send(frame(PONG, ""));
    assert_eq!(read(&mut client).0, PING);
    assert_eq!(closed(&mut client), (1008, "no answer to a ping".into()));
}

#[test]
fn a_flood_of_pings_that_is_never_read_pauses_its_sender() {
    let (runtime, address) = serve(WebSocket::default);
    let client = open(&address);
    client.stream().set_write_timeout(Some(Duration::from_millis(10))).unwrap();
    let pings = frame(PING, [0; 125]).repeat(1000);
    let mut unsent = &pings[..];
    common::wait_until("the connection is paused", || {
        let written = std::io::Write::write(&mut client.stream(), unsent).unwrap_or(0);
        unsent = if written == unsent.len() { &pings } else { &unsent[written..] };
        !runtime.paused().is_empty()
    });
}

/// Each text, and its frames: cut at any byte, with pings between the fragments.
fn messages() -> impl Strategy<Value = (Vec<String>, Vec<u8>)> {
    let message = (".{0,80}", 1..300_usize).prop_map(|(text, size): (String, _)| {
        let mut fragments: Vec<_> = text.as_bytes().chunks(size).collect();
        fragments.resize(fragments.len().max(1), &[]);
        let frames = fragments.iter().enumerate().flat_map(|(at, fragment)| {
            let first = u8::from(at == 0) | if at + 1 == fragments.len() { FIN } else { 0 };
            [frame(first, fragment), frame(PING, "?")].concat()
        });
        (text.clone(), frames.collect::<Vec<_>>())
    });
    prop::collection::vec(message, 1..5).prop_map(|all| {
        let (texts, frames): (_, Vec<_>) = all.into_iter().unzip();
        (texts, frames.concat())
    })
}

fn text(event: Event) -> String {
    match event {
        Event::Text(text) => text.to_string(),
        other => format!("{other:?}"),
    }
}

proptest! {
    #[test]
    fn any_split_gives_the_messages((texts, stream) in messages(), sizes in web::sizes()) {
        let sent: Vec<_> = texts.into_iter().map(Ok).collect();
        prop_assert_eq!(decode_in_pieces(WebSocket::upgraded(), &stream, &sizes, text), sent);
    }

    #[test]
    fn any_split_of_a_damaged_stream_gives_the_same_error(
        (_, mut stream) in messages(),
        (at, byte) in any::<(prop::sample::Index, u8)>(),
        sizes in web::sizes(),
    ) {
        *at.get_mut(&mut stream) = byte;
        let codec = || WebSocket::upgraded().message_limit(200);
        let whole = decode_in_pieces(codec(), &stream, &[stream.len()], text);
        prop_assert_eq!(decode_in_pieces(codec(), &stream, &sizes, text), whole);
    }
}

#[test]
fn the_codec_keeps_the_code_and_reason_of_the_peers_close() {
    let mut codec = WebSocket::upgraded();
    assert_eq!(codec.peer_close(), None);
    let close = frame(CLOSE, b"\x0f\xa1bye");
    assert!(pinloop::codec::Codec::decode(&mut codec, &mut &close[..]).unwrap().is_none());
    assert_eq!(codec.peer_close(), Some((4001, "bye")));
}

#[test]
fn the_close_code_for_a_bad_gateway_is_valid_both_ways() {
    let (_runtime, address) = serve(WebSocket::default);
    let mut client = open(&address);
    client.send(frame(CLOSE, [&1014_u16.to_be_bytes()[..], b"upstream"].concat()));
    assert_eq!(closed(&mut client), (1014, "upstream".into()));

    let (mut codec, mut output) = (WebSocket::upgraded(), Vec::new());
    codec.close_with(1014, "");
    pinloop::codec::Codec::goodbye(&mut codec, &pinloop::Exit::Stopped, &mut output);
    assert_eq!(output[2..], 1014_u16.to_be_bytes());
}
