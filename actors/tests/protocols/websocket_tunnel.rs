//! Other protocols inside a WebSocket, against tungstenite's client.

use std::io::{Read, Write};

use pinloop::sim::{self, Peer, Sim};
use pinloop::{Exit, Listen};
use pinloop_actors::websocket::{Tunnel, WebSocket};
use tungstenite::client::ClientRequestBuilder;
use tungstenite::{Error, HandshakeError, Message};

use crate::common::Example;
use crate::common::script::{Notes, echo, noting_exits};

const AT: &str = "127.0.0.1:80";

type Socket<S> = tungstenite::WebSocket<S>;

fn serve(sim: &Sim, tunnel: fn() -> Tunnel) -> Notes<Exit> {
    let (server, exits) = noting_exits(echo);
    sim.listen(Listen::new(AT).stage(tunnel), server).unwrap();
    exits
}

fn open(sim: &Sim) -> Socket<Peer> {
    tungstenite::client("ws://site.test/", sim.client(AT).unwrap()).unwrap().0
}

/// The bytes of every message up to the close frame, and that frame's code.
fn rest(socket: &mut Socket<impl Read + Write>) -> (Vec<u8>, Option<u16>) {
    let mut bytes = Vec::new();
    loop {
        match socket.read().unwrap() {
            Message::Binary(piece) => bytes.extend(piece),
            Message::Close(frame) => return (bytes, frame.map(|frame| frame.code.into())),
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn kv_gives_the_same_bytes_as_over_tcp_for_commands_that_straddle_messages() {
    let value = "v".repeat(200_000);
    let commands = format!(
        "*3\r\n$3\r\nSET\r\n$1\r\na\r\n$200000\r\n{value}\r\nGET a\r\nINCR n\r\nMGET n x\r\n\
         DEL n\r\nDEBUG SLEEP 0\r\nQUIT\r\n"
    );
    let (plain, tunnelled) = (Example::start("kv", &[]), Example::start("kv", &["--websocket"]));
    let mut client = plain.client();
    client.send(&commands);
    let expected = client.rest();
    assert!(expected.len() > value.len());

    for size in [7, 1000, 70_000] {
        let stream = tunnelled.client().0.into_inner();
        let mut socket = tungstenite::client("ws://kv.test/", stream).unwrap().0;
        for piece in commands.as_bytes().chunks(size) {
            socket.write(Message::binary(piece.to_vec())).unwrap();
        }
        socket.flush().unwrap();
        assert!(rest(&mut socket) == (expected.clone(), Some(1000)), "pieces of {size}");
    }
}

#[test]
fn pings_are_answered_and_a_close_frame_is_the_end_of_the_stream() {
    for seed in sim::seeds(20) {
        let sim = Sim::new(seed);
        let (exits, mut socket) = (serve(&sim, Tunnel::default), open(&sim));
        socket.send(Message::text("on")).unwrap();
        (0..1000).for_each(|_| socket.write(Message::binary("")).unwrap());
        socket.send(Message::Ping("there?".into())).unwrap();
        assert_eq!(socket.read().unwrap(), Message::Pong("there?".into()));
        socket.send(Message::binary("e\ntwo\n")).unwrap();
        socket.close(None).unwrap();
        assert_eq!(rest(&mut socket), (b"one\ntwo\n".to_vec(), None));
        drop(socket);
        sim.until(|| exits.count() == 1);
        assert!(matches!(exits.all()[..], [Exit::PeerClosed]), "{:?}", exits.all());
    }
}

#[test]
fn a_client_that_pings_and_never_reads_is_no_longer_read() {
    let sim = Sim::new(1);
    let (exits, mut socket) = (serve(&sim, Tunnel::default), open(&sim));
    (0..100_000).for_each(|_| socket.send(Message::Ping(vec![0; 125].into())).unwrap());
    sim.until(|| exits.count() == 1);
    assert!(sim.snapshot().listeners[0].received_bytes < 1 << 20);
    assert!(matches!(exits.all()[..], [Exit::Stalled]), "{:?}", exits.all());
}

#[test]
fn a_client_that_vanishes_when_idle_inside_a_message_or_before_its_upgrade_is_let_go_of() {
    for seed in sim::seeds(4) {
        let sim = Sim::new(seed);
        let exits = serve(&sim, Tunnel::default);
        let peers = [&b""[..], b"\x82\x85half"].map(|bytes| {
            let mut peer = open(&sim).into_inner();
            peer.send(bytes);
            peer
        });
        let unupgraded = sim.client(AT).unwrap();
        sim.settle();
        peers.into_iter().chain([unupgraded]).for_each(Peer::vanish);
        sim.until(|| exits.count() == 3);
        assert!(!exits.all().iter().any(Exit::is_clean) && sim.elapsed().as_secs() <= 600);
        assert_eq!(sim.snapshot().listeners[0].open, 0);
    }
}

#[test]
fn the_upgrade_is_checked_and_the_limits_hold() {
    let sim = Sim::new(1);
    let exits = serve(&sim, || {
        let codec = WebSocket::default().message_limit(10);
        Tunnel::new(codec).accept(|upgrade| upgrade.accept_protocol("lines"))
    });
    let request = || ClientRequestBuilder::new("ws://site.test/".parse().unwrap());
    let valid = || request().with_sub_protocol("lines");
    for refused in [request(), valid().with_header("Origin", "https://evil.test")] {
        match tungstenite::client(refused, sim.client(AT).unwrap()) {
            Err(HandshakeError::Failure(Error::Http(answer))) => assert_eq!(answer.status(), 403),
            other => panic!("{other:?}"),
        }
    }
    let mut page = sim.client(AT).unwrap();
    page.send("GET / HTTP/1.1\r\nHost: a\r\n\r\n");
    assert!(page.line().starts_with("HTTP/1.1 426"));

    let mut socket = tungstenite::client(valid(), sim.client(AT).unwrap()).unwrap().0;
    socket.send(Message::binary(vec![0; 11])).unwrap();
    assert_eq!(rest(&mut socket), (vec![], Some(1009)));
    sim.until(|| exits.count() == 4);
    assert!(!exits.all().iter().any(Exit::is_clean));
}
