//! `Server` tells a slow reader from a dead one by the socket's progress.

use std::assert_matches;
use std::time::Duration;

use pinloop::sim::Sim;
use pinloop_actors::hyper::Server;

use crate::http_server::fixtures::*;
use crate::{SECOND, connections};

const MIB: usize = 1 << 20;

fn with_short_keep_alive(server: Server) -> Server {
    server.configure(|http| {
        http.http2().keep_alive_interval(6 * SECOND).keep_alive_timeout(4 * SECOND);
    })
}

#[test]
fn steady_slow_reader_completes_a_download() {
    for (server, path, bytes_per_second) in [
        (Server::new(), "/bytes/1500000", 1_000),
        (Server::new(), "/endless", 1_000),
        (Server::new(), "/bytes/1500000", 20_000),
        (with_short_keep_alive(Server::new()), "/bytes/1500000", 5_000),
    ] {
        let sim = Sim::new(1);
        let _running = start_server(&sim, server);
        let mut client = Http2Peer::new(&sim, 6 << 20);
        client.peer.set_receive_buffer(16 << 10);
        client.bytes_per_second = bytes_per_second;
        client.send_get(path);
        client.run_for(&sim, (1_600_000 / bytes_per_second) as u32, |_| {});
        assert!(client.data_bytes >= 1_500_000, "{path} at {bytes_per_second} B/s");
    }
}

#[test]
fn slow_consumer_that_updates_at_half_its_window_completes_a_download() {
    let sim = Sim::new(1);
    let _running = start_server(&sim, Server::new());
    let mut client = Http2Peer::new(&sim, 2 << 20);
    let stream_id = client.send_get(&format!("/bytes/{}", 5 * MIB));
    for _ in 0..3 {
        assert_eq!(client.run_for(&sim, 100, |_| {}), None);
        client.send_window_update(stream_id, MIB);
    }
    client.run_for(&sim, 1, |_| {});
    assert_eq!(client.data_bytes, 5 * MIB);
}

#[test]
fn consumer_that_stops_after_a_large_window_is_closed_within_eleven_periods() {
    let sim = Sim::new(1);
    let _running = start_server(&sim, Server::new());
    let mut client = Http2Peer::new(&sim, 6 << 20);
    client.send_get(&format!("/bytes/{}", 7 * MIB));
    assert_matches!(client.run_for(&sim, 400, |_| {}), Some(240..=330));
}

#[test]
fn keep_alive_closes_a_client_that_stops_reading_a_backlog() {
    let sim = Sim::new(1);
    let server = with_short_keep_alive(Server::new().stall_timeout(Duration::MAX));
    let _running = start_server(&sim, server);
    let mut client = Http2Peer::new(&sim, 6 << 20);
    client.peer.set_receive_buffer(1000);
    client.send_get("/bytes/20000");
    sim.advance(25 * SECOND);
    client.ignores_pings = true;
    assert_matches!(client.run_for(&sim, 2, |_| {}), Some(_));
}

#[test]
fn writes_that_the_kernel_accepts_do_not_defer_the_keep_alive() {
    for bytes_per_second in [0, usize::MAX] {
        let sim = Sim::new(1);
        let _running = start_server(&sim, Server::new());
        let mut client = Http2Peer::new(&sim, 6 << 20);
        client.peer.set_receive_buffer(300);
        client.bytes_per_second = bytes_per_second;
        client.ignores_pings = true;
        client.send_get("/trickle");
        client.run_for(&sim, 50, |_| {});
        sim.until(|| connections(&sim) == 0);
        assert!(sim.elapsed() < 100 * SECOND, "{:?} at {bytes_per_second} B/s", sim.elapsed());
    }
}

#[test]
fn client_that_trickles_input_and_answers_no_ping_is_closed_when_it_is_idle() {
    let sim = Sim::new(1);
    let _running = start_server(&sim, Server::new());
    let mut client = Http2Peer::new(&sim, 1000);
    client.ignores_pings = true;
    let closed_after = client.run_for(&sim, 300, |client| client.send_window_update(0, 1));
    assert_matches!(closed_after, Some(120..=122));
}

#[test]
fn pending_responses_count_against_the_memory_budget() {
    for is_http2 in [true, false] {
        let sim = Sim::builder().memory_budget(8 * MIB).simulate(1).unwrap();
        let _running = start_server(&sim, Server::new());
        let path = format!("/bytes/{}", 3 * MIB);
        let request = |_| match is_http2 {
            true => {
                let mut client = Http2Peer::new(&sim, 0);
                client.send_get(&path);
                client.peer
            }
            false => connect(&sim, format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n")),
        };
        let _stalled: Vec<_> = (0..6).map(request).collect();
        sim.advance(5 * SECOND);
        assert_matches!(connections(&sim), 1..=2, "HTTP/2: {is_http2}");
    }
}
