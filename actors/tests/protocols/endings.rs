//! How the HTTP and WebSocket codecs end: at a shutdown, and at their deadlines.

use std::time::Duration;

use pinloop::sim::{self, Peer, Sim};
use pinloop::{Connection, Context};
use pinloop_actors::websocket::{Event, Message, WebSocket};

const AT: &str = "127.0.0.1:80";
const SECOND: Duration = Duration::from_secs(1);

/// Answers `/N` after a job of N seconds, and sends a WebSocket 100 KB.
struct Site;

impl Connection for Site {
    type Codec = WebSocket;
    type Message = ();

    fn frame(&mut self, event: Event, cx: &mut Context<Self>) {
        match event {
            Event::Request(request) => {
                let (responder, span) =
                    (request.responder(), SECOND * request.path()[1..].parse().unwrap());
                let job =
                    pinloop::Job::new(move || sim::spend(span)).order(pinloop::Order::Unordered);
                cx.offload_then(job, move |_, _, cx| cx.write(responder.respond(204)));
            }
            Event::Upgrade(upgrade) => {
                cx.write(upgrade.accept());
                cx.write(Message::Binary(&[b'x'; 100_000]));
            }
            _ => {}
        }
    }
}

fn sites() -> impl Iterator<Item = Sim> {
    let sims = sim::seeds(20).map(|seed| Sim::builder().loops(1).simulate(seed).unwrap());
    sims.inspect(|sim| drop(sim.listen(AT, || Site).unwrap()))
}

fn get(paths: &[&str]) -> String {
    paths.iter().map(|path| format!("GET /{path} HTTP/1.1\r\nHost: x\r\n\r\n")).collect()
}

fn client(sim: &Sim, sends: &str) -> Peer {
    let mut client = sim.client(AT).unwrap();
    client.send(sends);
    sim.advance(SECOND / 10);
    client
}

/// For each response, whether it says that it is the last.
fn closes(bytes: &[u8]) -> Vec<bool> {
    let responses = str::from_utf8(bytes).unwrap().split_terminator("\r\n\r\n");
    responses.map(|response| response.contains("Connection: close")).collect()
}

#[test]
fn at_shutdown_the_last_response_on_the_wire_says_so_and_an_idle_client_is_closed_at_once() {
    for mut sim in sites() {
        let (mut idle, mut busy) = (client(&sim, &get(&["0"])), client(&sim, &get(&["3", "1"])));
        let request = get(&["0"]);
        let (mut begun, mut looks, mut idle_looks) = (client(&sim, &request[..10]), 0, 0);
        let report = sim.shutdown_while(|| {
            (looks, idle_looks) = (looks + 1, idle_looks + usize::from(!idle.is_closed()));
            if looks == 300 {
                begun.send(&request[10..]);
            }
        });
        assert!(report.is_clean() && idle_looks < 100, "{report:?} {idle_looks}");
        assert_eq!(closes(&idle.rest().unwrap()), [false]);
        assert_eq!(closes(&busy.rest().unwrap()), [false, true]);
        assert_eq!(closes(&begun.rest().unwrap()), [true]);
    }
}

#[test]
fn a_request_that_waited_behind_a_blocked_loop_is_answered() {
    for sim in sites() {
        let mut waiting = client(&sim, "");
        sim.stall("loop-0", 40 * SECOND);
        sim.advance(SECOND);
        waiting.send(get(&["0"]));
        assert_eq!(waiting.line().trim_end(), "HTTP/1.1 204 No Content");
    }
}

#[test]
fn a_websocket_peer_that_is_still_reading_what_the_kernel_holds_is_not_called_silent() {
    let upgrade = "GET / HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
        Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
    for sim in sites() {
        let mut reader = client(&sim, upgrade);
        reader.set_receive_buffer(1000);
        for _ in 0..95 {
            sim.advance(5 * SECOND);
            assert!(reader.received_up_to(1000).len() == 1000 && !reader.is_closed());
        }
        assert!(reader.received().ends_with(b"x"), "it was pinged behind its data");
        sim.advance(70 * SECOND);
        assert!(reader.is_closed(), "a peer that has it all and is silent must still go");
    }
}
