//! The protocol rules and the timeouts of `Server`, against a client that sends raw bytes.

pub mod fixtures;
mod slow_readers;

use std::assert_matches;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::ConnectInfo;
use axum::http::{Request, Response};
use axum::{Extension, Router};
use pinloop::Error;
use pinloop::sim::Sim;
use pinloop_actors::hyper::{PeerInfo, Server, TimedBody};

use self::fixtures::*;
use crate::{AT, SECOND, connections, sims};

#[test]
fn by_default_a_silent_a_trickling_and_a_kept_alive_client_are_closed_after_30_seconds() {
    let sim = Sim::new(1);
    let _running = start_server(&sim, Server::new());
    let [_silent, _half_a_preface, mut trickling, mut kept] =
        ["", "PRI * HT", "GET / HTTP/1.1\r\nA: ", &format_request(0)]
            .map(|bytes| connect(&sim, bytes));
    assert_eq!(read_body_line(&mut kept), "slept 0");
    for _ in 0..29 {
        trickling.send("a");
        sim.advance(SECOND);
    }
    assert_eq!(connections(&sim), 4);
    sim.advance(5 * SECOND);
    assert_eq!(connections(&sim), 0);
}

#[test]
fn http1_body_times_out_after_30_silent_seconds_with_any_content_type() {
    let sim = Sim::new(1);
    Server::new().listen(&sim, AT, Router::new().fallback(async |body: String| body)).unwrap();
    let [mut slow, mut silent @ ..] =
        ["text/plain", "text/plain", "application/grpc", "application/grpc-web"].map(|kind| {
            let head = format!("PUT / HTTP/1.1\r\nContent-Type: {kind}\r\nContent-Length: 4\r\n");
            connect(&sim, head + "\r\na")
        });
    sim.advance(29 * SECOND);
    assert!(silent.iter_mut().all(|client| client.received().is_empty()));
    slow.send("b");
    for mut client in silent {
        assert!(client.rest().unwrap().ends_with(b"no more of the body came for 30s"));
    }
    assert_eq!(sim.elapsed().as_secs(), 30);

    sim.advance(28 * SECOND);
    slow.send("c\n");
    assert_eq!(read_body_line(&mut slow), "abc");
}

#[test]
fn http2_body_is_exempt_from_the_timeout_only_if_it_is_grpc() {
    for (content_type, is_exempt) in [
        ("application/grpc", true),
        ("application/grpc+proto", true),
        ("application/grpc-web", false),
        ("text/plain", false),
    ] {
        let sim = Sim::new(1);
        Server::new().listen(&sim, AT, Router::new().fallback(async |body: String| body)).unwrap();
        let mut client = Http2Peer::new(&sim, 1000);
        client.send_head("POST", "/", &[("content-type", content_type)], END_HEADERS);
        client.run_for(&sim, 300, |_| {});
        assert_eq!(client.data_bytes == 0, is_exempt, "{content_type}");
    }
}

#[test]
fn http2_response_to_head_and_statuses_204_and_304_have_no_data() {
    let sim = Sim::new(1);
    let service = tower::service_fn(async |request: Request<TimedBody>| {
        Response::builder().status(&request.uri().path()[1..]).body(String::from("text"))
    });
    Server::new().listen(&sim, AT, service).unwrap();
    for (method, path, expected_bytes) in
        [("HEAD", "/502", 0), ("GET", "/204", 0), ("GET", "/304", 0), ("GET", "/502", 4)]
    {
        let mut client = Http2Peer::new(&sim, 1000);
        client.send_head(method, path, &[], END_HEADERS | END_STREAM);
        client.run_for(&sim, 1, |_| {});
        assert_eq!((client.ended_streams, client.data_bytes), (1, expected_bytes), "{path}");
    }
}

#[test]
fn handler_gets_peer_info_and_connect_info() {
    let sim = Sim::new(1);
    let describe = async |Extension(peer): Extension<PeerInfo>,
                          ConnectInfo(address): ConnectInfo<SocketAddr>| {
        format!("{} {address} {}\n", peer.address().unwrap(), peer.is_tls())
    };
    let app = Router::new().fallback(describe);
    Server::new().connect_info(ConnectInfo).listen(&sim, AT, app).unwrap();
    let mut client = connect(&sim, format_request(0));
    assert_eq!(read_body_line(&mut client), format!("{0} {0} false", client.address()));
}

#[test]
fn max_connection_age_lets_requests_finish_within_the_grace() {
    let sim = Sim::new(1);
    let _running = start_server(&sim, Server::new().max_connection_age(10 * SECOND, 5 * SECOND));
    let [mut idle, mut finishing, mut overdue] =
        [0, 13, 100].map(|seconds| connect(&sim, format_request(seconds)));
    let mut http2 = Http2Peer::new(&sim, 1000);
    http2.send_get("/13");

    assert_eq!(http2.run_for(&sim, 9, |_| {}), None);
    assert!(!http2.has_goaway && !idle.is_closed());
    assert_matches!(http2.run_for(&sim, 9, |_| {}), Some(4..=5));
    assert!(http2.has_goaway && http2.data_bytes == "slept 13\n".len());
    assert!(idle.rest().unwrap().ends_with(b"slept 0\n"));
    assert!(finishing.rest().unwrap().ends_with(b"slept 13\n"));
    assert!(overdue.rest().is_err());
    assert_eq!(sim.elapsed().as_secs(), 15);
}

#[test]
fn settings_announce_the_documented_limits() {
    let sim = Sim::new(1);
    let _running = start_server(&sim, Server::new());
    let payload = read_frame(&mut connect(&sim, PREFACE), SETTINGS);
    // MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE and MAX_HEADER_LIST_SIZE.
    for (id, value) in [(3, 200_u32), (4, 1 << 20), (6, 16 << 10)] {
        let expected = [&[0, id][..], &value.to_be_bytes()].concat();
        assert!(payload.chunks(6).any(|setting| setting == expected), "setting {id}");
    }
}

#[test]
fn the_version_is_told_wherever_the_first_bytes_are_split() {
    let sim = Sim::new(1);
    let _running = start_server(&sim, Server::new());
    let split = |bytes: &[u8], at: usize| {
        let mut client = connect(&sim, &bytes[..at]);
        sim.settle();
        client.send(&bytes[at..]);
        client
    };
    for at in 1..PREFACE.len() {
        assert!(!read_frame(&mut split(PREFACE, at), SETTINGS).is_empty());
    }
    for at in 1..4 {
        let mut client = split(b"PROPFIND /0 HTTP/1.1\r\nHost: test\r\n\r\n", at);
        assert!(client.line().starts_with("HTTP/1.1 405"));
    }
}

#[test]
fn by_default_an_http2_client_that_answers_no_ping_is_closed() {
    let sim = Sim::new(1);
    let _running = start_server(&sim, Server::new());
    let mut silent = connect(&sim, PREFACE);
    read_frame(&mut silent, PING);
    assert_eq!(sim.elapsed().as_secs(), 30);
    sim.until(|| connections(&sim) == 0);
    assert!((50..55).contains(&sim.elapsed().as_secs()), "{:?}", sim.elapsed());
}

#[test]
fn by_default_an_http2_client_that_opens_no_window_is_closed_and_its_responses_are_freed() {
    // With no window hyper keeps a chunk. With a small one it leaves the chunk to h2.
    for (window, path) in [(0, "/whole"), (1, "/whole"), (0, "/endless"), (1, "/silent")] {
        for sim in sims() {
            let running = start_server(&sim, Server::new());
            let mut client = Http2Peer::new(&sim, window);
            client.send_get(path);
            client.send_get("/1000");
            let closed = client.run_for(&sim, 100, |client| client.send_frame(PING, 0, 0, &[0; 8]));
            assert!(matches!(closed, Some(30..=63)), "{path}: {closed:?}");
            assert_eq!(client.data_bytes, window as usize);
            sim.until(|| connections(&sim) == 0 && Arc::strong_count(&running) == 1);
            assert!(sim.elapsed() < 100 * SECOND);
        }
    }
}

#[test]
fn further_requests_do_not_save_a_client_that_holds_back_a_response() {
    for ignores_goaway in [false, true] {
        let sim = Sim::new(1);
        let _running = start_server(&sim, Server::new());
        let mut client = Http2Peer::new(&sim, 100);
        client.ignores_goaway = ignores_goaway;
        client.send_get("/whole");
        let closed = client.run_for(&sim, 200, |client| _ = client.send_get("/0"));
        assert!(client.has_goaway && client.data_bytes > 400);
        assert_matches!(closed, Some(90..=152));
    }
}

#[test]
fn a_slow_handler_a_silent_stream_and_a_cancelled_response_are_no_stall() {
    let sim = Sim::new(1);
    let _running = start_server(&sim, Server::new());
    let mut client = Http2Peer::new(&sim, 100);
    let [_slow, silent, cancelled] =
        ["/300", "/silent", "/whole"].map(|path| client.send_get(path));
    assert_eq!(client.run_for(&sim, 40, |_| {}), None);
    // Its window is now exactly used up.
    client.send_window_update(silent, CHUNK_LENGTH - 100);
    client.send_frame(RESET, 0, cancelled, &[0, 0, 0, 8]);
    assert_eq!(client.run_for(&sim, 400, |_| {}), None);
    assert_eq!(client.data_bytes, CHUNK_LENGTH + 100 + "slept 300\n".len());
}

#[test]
fn a_slow_download_lasts_while_it_moves_even_beside_a_response_that_is_held_back() {
    for path in ["/whole", "/endless"] {
        let sim = Sim::new(1);
        let _running = start_server(&sim, Server::new());
        let mut client = Http2Peer::new(&sim, 0);
        let [_held, slow] = ["/whole", path].map(|path| client.send_get(path));
        for _ in 0..20 {
            client.send_window_update(slow, 1);
            assert_eq!(client.run_for(&sim, 25, |_| {}), None);
        }
        assert_eq!(client.data_bytes, 20);
        assert!(client.run_for(&sim, 60, |_| {}).is_some());
    }
}

#[test]
fn a_blocked_loop_does_not_count_against_a_download() {
    for sim in sims() {
        let _running = start_server(&sim, Server::new().stall_timeout(5 * SECOND));
        let mut client = Http2Peer::new(&sim, 0);
        let download = client.send_get("/whole");
        assert_eq!(client.run_for(&sim, 7, |_| {}), None);
        (0..sim.each().count()).for_each(|at| sim.stall(&format!("loop-{at}"), 10 * SECOND));
        assert_eq!(client.run_for(&sim, 20, |client| client.send_window_update(download, 1)), None);
        assert_eq!(client.data_bytes, 20);
    }
}

#[test]
fn the_stall_timeout_can_be_turned_off_but_not_be_zero() {
    let sim = Sim::new(1);
    let zero = Server::new().stall_timeout(Duration::ZERO).listen(&sim, AT, Router::new());
    assert_matches!(zero, Err(Error::Config(_)));

    let _running = start_server(&sim, Server::new().stall_timeout(Duration::MAX));
    let mut client = Http2Peer::new(&sim, 0);
    client.send_get("/whole");
    assert_eq!(client.run_for(&sim, 300, |_| {}), None);
}

#[test]
fn the_idle_timeout_sends_goaway_and_cuts_no_slow_request() {
    let sim = Sim::new(1);
    let _running = start_server(&sim, Server::new().idle_timeout(5 * SECOND));
    let (mut idle, mut slow) = (connect(&sim, PREFACE), connect(&sim, format_request(100)));
    read_frame(&mut idle, GOAWAY);
    assert_eq!(sim.elapsed().as_secs(), 5);
    assert_eq!(read_body_line(&mut slow), "slept 100");

    let never = Server::new().idle_timeout(Duration::ZERO).listen(&sim, AT, Router::new());
    assert_matches!(never, Err(Error::Config(_)));
}

#[test]
fn a_handler_is_dropped_when_its_client_leaves() {
    for sim in sims() {
        let running = start_server(&sim, Server::new());
        let [mut closes, resets] = [(); 2].map(|()| connect(&sim, format_request(1000)));
        sim.until(|| Arc::strong_count(&running) == 3);
        closes.close_write();
        resets.reset();
        sim.until(|| Arc::strong_count(&running) == 1);
        assert!(sim.elapsed() < SECOND);
    }
}

#[test]
fn a_shutdown_finishes_requests_closes_idle_clients_and_says_goaway() {
    for mut sim in sims() {
        let _running = start_server(&sim, Server::new());
        let [mut busy, mut idle, mut new] =
            [format_request(3), format_request(0), String::new()].map(|bytes| connect(&sim, bytes));
        let mut http2 = connect(&sim, PREFACE);
        assert_eq!(read_body_line(&mut idle), "slept 0");
        sim.settle();

        let (mut heard, mut first) = (Vec::new(), Some(format_request(0)));
        let report = sim.shutdown_while(|| {
            first.take_if(|_| idle.is_closed()).inspect(|request| new.send(request));
            // hyper follows its GOAWAY with a ping, and closes when that is answered.
            heard.extend(http2.received());
            if let Some(at) = heard.windows(9).position(|head| head == b"\0\0\x08\x06\0\0\0\0\0")
                && heard.len() >= at + 17
            {
                heard[at + 4] = 1;
                http2.send(&heard[at..at + 17]);
            }
        });
        assert!(report.is_clean() && sim.elapsed() < 4 * SECOND, "{report:?}");
        assert_eq!([read_body_line(&mut busy), read_body_line(&mut new)], ["slept 3", "slept 0"]);
        assert!(heard.windows(4).any(|head| head == [0, 0, 8, GOAWAY]));
    }
}

#[test]
fn timeouts_and_shutdown_reach_a_connection_after_many_requests() {
    let open_used_connection = |sim: &Sim| {
        let mut client = connect(sim, "");
        for _ in 0..20 {
            client.send(format_request(1));
            assert_eq!(read_body_line(&mut client), "slept 1");
        }
        client
    };
    for (server, expected_seconds) in [
        (Server::new(), 50),
        (Server::new().idle_timeout(12 * SECOND), 36),
        (Server::new().max_connection_age(25 * SECOND, SECOND), 25),
    ] {
        let sim = Sim::new(1);
        let _running = start_server(&sim, server);
        assert_eq!(open_used_connection(&sim).rest().unwrap(), b"");
        assert_eq!(sim.elapsed().as_secs(), expected_seconds);
    }

    let mut sim = Sim::new(1);
    let _running = start_server(&sim, Server::new());
    let _client = open_used_connection(&sim);
    let report = sim.shutdown();
    assert!(report.is_clean() && sim.elapsed() < 23 * SECOND, "{report:?}");
}
