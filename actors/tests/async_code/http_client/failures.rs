//! `Client` against servers that are slow, dead or restarting, and gRPC's timeouts on both sides.

use std::assert_matches;
use std::io::{self, ErrorKind, Read};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, Request, Version};
use futures_util::future::join_all;
use futures_util::stream;
use http_body_util::BodyExt;
use pinloop::sim::{self, Peer, Sim};
use pinloop::task;
use pinloop_actors::hyper::{Client, ClientBuilder, Server};

use crate::http_server::fixtures::*;
use crate::{AT, Runner, SECOND, connections, run};

const GRPC: (&str, &str) = ("content-type", "application/grpc");

/// The response's headers with its trailers, and its body.
type Outcome = Result<(HeaderMap, Bytes), ErrorKind>;

fn make_sim() -> Sim {
    Sim::builder().loops(1).simulate(1).unwrap()
}

fn make_http2_client(sim: &Sim) -> Client<Body> {
    ClientBuilder::new().configure(|http| _ = http.http2_only(true)).build(sim).unwrap()
}

fn make_request(method: &str, path: &str, headers: &[(&str, &str)], body: Body) -> Request<Body> {
    let mut request = Request::builder().method(method).uri(format!("http://{AT}{path}"));
    for &(name, value) in headers {
        request = request.header(name, value);
    }
    request.body(body).unwrap()
}

fn make_get(path: &str, headers: &[(&str, &str)]) -> Request<Body> {
    make_request("GET", path, headers, Body::empty())
}

/// A request in progress. It is dropped after `timeout`.
struct Call(mpsc::Receiver<Outcome>);

impl Call {
    fn start(sim: &Sim, client: &Client<Body>, request: Request<Body>, timeout: Duration) -> Self {
        let response = client.request(request);
        let fetch = async {
            let (mut head, body) = response.await.map_err(|error| error.kind())?.into_parts();
            let body = body.collect().await.map_err(|error| {
                error.downcast::<io::Error>().map_or(ErrorKind::Other, |error| error.kind())
            })?;
            head.headers.extend(body.trailers().cloned().unwrap_or_default());
            Ok((head.headers, body.to_bytes()))
        };
        let (sender, receiver) = mpsc::channel();
        let start: <Runner as pinloop::Actor>::Message = Box::new(move |cx| {
            cx.spawn_background(async move |_| {
                let outcome = task::timeout(timeout, fetch).await;
                let _ = sender.send(outcome.unwrap_or(Err(ErrorKind::Interrupted)));
                Ok(())
            });
        });
        assert!(sim.spawn(|| Runner).unwrap().send(start).is_ok());
        Self(receiver)
    }

    fn wait(self, sim: &Sim) -> Outcome {
        loop {
            sim.settle();
            if let Ok(outcome) = self.0.try_recv() {
                return outcome;
            }
            assert!(sim.elapsed() < 4000 * SECOND, "the request hangs");
            sim.advance(SECOND / 10);
        }
    }
}

/// Returns the outcome, and how many seconds it took.
fn fetch(sim: &Sim, client: &Client<Body>, request: Request<Body>) -> (Outcome, u64) {
    let start = sim.elapsed();
    let outcome = Call::start(sim, client, request, Duration::MAX).wait(sim);
    (outcome, (sim.elapsed() - start).as_secs())
}

/// Accepts an HTTP/2 connection, and reads up to the head of its first request.
fn accept_http2(server: &sim::Server) -> Peer {
    let mut peer = server.accept();
    peer.send(encode_frame(SETTINGS, 0, 0, &[]));
    peer.read_exact(&mut [0; 24]).unwrap();
    read_frame(&mut peer, HEADERS);
    peer
}

fn send_ok(peer: &mut Peer, stream_id: u32) {
    // 0x88 is `:status: 200` in HPACK's static table.
    peer.send(encode_frame(HEADERS, END_HEADERS | END_STREAM, stream_id, &[0x88]));
}

/// Returns a client whose pool has one connection, and the server's end of it.
fn open_http2_connection(sim: &Sim, server: &sim::Server) -> (Client<Body>, Peer) {
    let client = make_http2_client(sim);
    let call = Call::start(sim, &client, make_get("/", &[]), Duration::MAX);
    let mut peer = accept_http2(server);
    send_ok(&mut peer, 1);
    call.wait(sim).unwrap();
    (client, peer)
}

#[test]
fn dead_http2_connection_leaves_the_pool_when_a_request_gives_up() {
    for (headers, caller_timeout, expected_error) in [
        (&[][..], 6 * SECOND, ErrorKind::Interrupted),
        (&[], Duration::MAX, ErrorKind::TimedOut),
        (&[GRPC, ("grpc-timeout", "1S")], Duration::MAX, ErrorKind::TimedOut),
    ] {
        let sim = make_sim();
        let server = sim.server(AT).unwrap();
        let (client, _dead) = open_http2_connection(&sim, &server);
        let call = Call::start(&sim, &client, make_get("/", headers), caller_timeout);
        assert_eq!(call.wait(&sim), Err(expected_error));

        let call = Call::start(&sim, &client, make_get("/", &[]), Duration::MAX);
        let mut fresh = accept_http2(&server);
        send_ok(&mut fresh, 1);
        assert!(call.wait(&sim).is_ok() && sim.elapsed() < 65 * SECOND);
    }
}

#[test]
fn cancelled_request_keeps_a_live_http2_connection_in_the_pool() {
    let sim = make_sim();
    let _running = start_server(&sim, Server::new());
    let client = make_http2_client(&sim);
    let _stream = Call::start(&sim, &client, make_get("/trickle", &[]), Duration::MAX);
    let cancelled = Call::start(&sim, &client, make_get("/100", &[]), 20 * SECOND);
    assert_eq!(cancelled.wait(&sim), Err(ErrorKind::Interrupted));
    fetch(&sim, &client, make_get("/0", &[])).0.unwrap();
    assert_eq!(connections(&sim), 2);
}

#[test]
fn ping_finds_a_dead_connection_under_a_grpc_call_no_sooner_than_grpc_allows() {
    let sim = make_sim();
    let server = sim.server(AT).unwrap();
    let (client, mut dead) = open_http2_connection(&sim, &server);
    let call = Call::start(&sim, &client, make_get("/", &[GRPC]), Duration::MAX);
    sim.advance(299 * SECOND);
    read_frame(&mut dead, PING);
    assert_eq!(sim.elapsed().as_secs(), 300);
    assert_eq!(call.wait(&sim), Err(ErrorKind::TimedOut));
    assert_eq!(sim.elapsed().as_secs(), 420);
}

#[test]
fn request_that_an_http2_server_did_not_process_is_retried_even_if_it_is_a_post() {
    let refuse_stream = encode_frame(RESET, 0, 3, &[0, 0, 0, 7]);
    let go_away =
        |last_stream_id| encode_frame(GOAWAY, 0, 0, &[0, 0, 0, last_stream_id, 0, 0, 0, 0]);
    for (method, frame, is_retried) in [
        ("POST", refuse_stream, true),
        ("POST", go_away(1), true),
        ("POST", go_away(3), false),
        ("POST", Vec::new(), false),
        ("PUT", Vec::new(), true),
    ] {
        let sim = make_sim();
        let server = sim.server(AT).unwrap();
        let (client, mut first) = open_http2_connection(&sim, &server);
        let request = make_request(method, "/", &[], "text".into());
        let call = Call::start(&sim, &client, request, Duration::MAX);
        read_frame(&mut first, DATA);
        first.send(&frame);
        first.close_write();
        let _second = is_retried.then(|| {
            let mut second = accept_http2(&server);
            assert_eq!(read_frame(&mut second, DATA), b"text");
            send_ok(&mut second, 1);
            second
        });
        let expected = if is_retried { None } else { Some(ErrorKind::Other) };
        assert_eq!(call.wait(&sim).err(), expected, "{method} {frame:?}");
    }
}

#[test]
fn unread_responses_do_not_block_an_http2_connection() {
    let sim = make_sim();
    let _running = start_server(&sim, Server::new());
    let client = make_http2_client(&sim);
    let elapsed = run(&sim, async move |_| {
        let downloads = (0..8).map(|_| client.request(make_get("/bytes/2500000", &[])));
        let _unread = join_all(downloads).await;
        task::sleep(SECOND).await;
        let start = task::now();
        client.request(make_get("/whole", &[])).await.unwrap().collect().await.unwrap();
        task::now() - start
    });
    assert!(elapsed < SECOND, "{elapsed:?}");
}

#[test]
fn grpc_call_may_wait_for_its_headers_only_over_http2() {
    let sim = make_sim();
    let _running = start_server(&sim, Server::new());
    let http2 = make_http2_client(&sim);
    let (outcome, seconds) = fetch(&sim, &http2, make_get("/500", &[GRPC]));
    assert_eq!((outcome.unwrap().1, seconds), ("slept 500\n".into(), 500));

    let http1 = Client::new(&sim).unwrap();
    for (client, headers) in [(&http1, &[GRPC][..]), (&http2, &[])] {
        for path in ["/500", "/silent"] {
            let expected = (Err(ErrorKind::TimedOut), 60);
            assert_eq!(fetch(&sim, client, make_get(path, headers)), expected);
        }
    }
}

#[test]
fn server_enforces_grpc_timeout_before_and_during_the_response() {
    let sim = make_sim();
    let running = start_server(&sim, Server::new());
    let client = make_http2_client(&sim);
    for (path, timeout, expected_status, expected_seconds) in [
        ("/100", "3S", Some("4"), 3),
        ("/100", "1M", Some("4"), 60),
        ("/silent", "2000m", Some("4"), 2),
        ("/trickle", "5000000u", Some("4"), 5),
        ("/2", "1H", None, 2),
        ("/2", "123456789n", None, 2),
        ("/2", "+1S", None, 2),
        ("/2", "S", None, 2),
    ] {
        let (outcome, seconds) =
            fetch(&sim, &client, make_get(path, &[GRPC, ("grpc-timeout", timeout)]));
        let headers = outcome.unwrap().0;
        let status = headers.get("grpc-status").map(|status| status.to_str().unwrap());
        assert_eq!((status, seconds), (expected_status, expected_seconds), "{path} {timeout}");
        assert_eq!(Arc::strong_count(&running), 1);
    }
}

#[test]
fn moving_upload_restarts_the_timeout_before_and_during_the_response() {
    const LENGTH: usize = 400_000;
    let head = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n";
    for (early_output, late_output) in [("", format!("{head}ok")), (head, "ok".into())] {
        let sim = make_sim();
        let server = sim.server(AT).unwrap();
        let client = ClientBuilder::new().timeout(10 * SECOND).build(&sim).unwrap();
        let request = make_request("PUT", "/", &[], vec![0; LENGTH].into());
        let call = Call::start(&sim, &client, request, Duration::MAX);
        let mut peer = server.accept();
        peer.set_receive_buffer(8000);
        read_head(&mut peer);
        peer.send(early_output);
        for _ in 0..LENGTH / 4000 {
            peer.read_exact(&mut [0; 4000]).unwrap();
            sim.advance(SECOND);
        }
        peer.send(late_output);
        assert_eq!(call.wait(&sim).unwrap().1, "ok");
    }
}

#[test]
fn upload_that_the_server_stops_reading_times_out() {
    let sim = make_sim();
    let _server = sim.server(AT).unwrap();
    let client = ClientBuilder::new().timeout(8 * SECOND).build(&sim).unwrap();
    let request = make_request("PUT", "/", &[], vec![0; 4 << 20].into());
    assert_matches!(fetch(&sim, &client, request), (Err(ErrorKind::TimedOut), 8..=10));
}

#[test]
fn error_kind_names_the_cause() {
    let sim = make_sim();
    let client = Client::new(&sim).unwrap();
    assert_eq!(fetch(&sim, &client, make_get("/", &[])).0, Err(ErrorKind::Other));

    let server = sim.server(AT).unwrap();
    let failing = Body::from_stream(stream::iter([Err::<Bytes, _>(io::Error::other("disk"))]));
    let request = make_request("PUT", "/", &[], failing);
    assert_eq!(fetch(&sim, &client, request).0, Err(ErrorKind::InvalidData));

    let mut request = make_request("PUT", "/", &[], make_trickle(1, 0));
    *request.version_mut() = Version::HTTP_10;
    assert_eq!(fetch(&sim, &client, request).0, Err(ErrorKind::InvalidInput));

    drop(server);
    sim.black_hole(AT);
    assert_eq!(fetch(&sim, &client, make_get("/", &[])), (Err(ErrorKind::TimedOut), 10));
}
