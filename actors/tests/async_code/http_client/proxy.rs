//! `Proxy`, between a raw client and a raw upstream.

use std::assert_matches;
use std::io::Read;

use pinloop::Error;
use pinloop::sim::{self, Peer, Sim};
use pinloop_actors::hyper::{Client, ClientBuilder, Proxy, Server};

use crate::http_server::fixtures::*;
use crate::{AT, SECOND};

const UPSTREAM: &str = "127.0.0.1:8080";
const GET: &str = "GET / HTTP/1.1\r\nHost: front\r\n\r\n";
const CHUNKED: &str = "Transfer-Encoding: chunked\r\n";
const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

struct Fixture {
    upstream: sim::Server,
    sim: Sim,
}

impl Fixture {
    fn new() -> Self {
        Self::with(ClientBuilder::new(), |proxy| proxy)
    }

    fn with(builder: ClientBuilder, configure: fn(Proxy) -> Proxy) -> Self {
        let sim = Sim::builder().loops(1).simulate(1).unwrap();
        let proxy = Proxy::new(builder.build(&sim).unwrap(), &format!("http://{UPSTREAM}"));
        Server::new().listen(&sim, AT, configure(proxy.unwrap())).unwrap();
        Self { upstream: sim.server(UPSTREAM).unwrap(), sim }
    }

    /// Returns the client, the upstream's end and the head that arrived there.
    fn forward(&self, request: &str) -> (Peer, Peer, Vec<String>) {
        let client = connect(&self.sim, request);
        let mut upstream = self.upstream.accept();
        let head = read_head(&mut upstream);
        (client, upstream, head)
    }
}

fn get_status(head: &[String]) -> u16 {
    head[0][9..12].parse().unwrap()
}

fn get_values<'a>(head: &'a [String], name: &str) -> Vec<&'a str> {
    head.iter().filter_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).collect()
}

#[track_caller]
fn expect_bytes(peer: &mut Peer, expected: &str) {
    let mut bytes = vec![0; expected.len()];
    peer.read_exact(&mut bytes).unwrap();
    assert_eq!(String::from_utf8(bytes).unwrap(), expected);
}

#[test]
fn invalid_request_is_answered_without_the_upstream() {
    let fixture = Fixture::new();
    let invalid_hosts = [
        "", "a b/c", "a/b", "user@a", "a:b", "a:+1", "a:65536", ":80", "a,b", "a:1:2", "[a]",
        "[::1", "[::1]x", "a%2", "ä",
    ];
    let host_cases = invalid_hosts.map(|host| (format!("GET / HTTP/1.1\r\nHost: {host}"), 400));
    let other_cases = [
        ("GET / HTTP/1.1", 400),
        ("GET / HTTP/1.1\r\nHost: a\r\nHost: a", 400),
        ("GET / HTTP/1.0\r\nHost: a\r\nHost: b", 400),
        ("GET http://a/ HTTP/1.1", 400),
        ("GET http://user:secret@a/ HTTP/1.1\r\nHost: a", 400),
        ("GET ftp://a/ HTTP/1.1\r\nHost: a", 400),
        ("GET a:80 HTTP/1.1\r\nHost: a", 400),
        ("GET * HTTP/1.1\r\nHost: a", 400),
        ("CONNECT a:80 HTTP/1.1\r\nHost: a", 400),
        ("PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: gzip, chunked", 501),
        ("PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: gzip\r\nTransfer-Encoding: chunked", 501),
        ("PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked, chunked", 501),
        ("OPTIONS / HTTP/1.1\r\nHost: a\r\nMax-Forwards: 0", 200),
        ("OPTIONS / HTTP/1.1\r\nHost: a\r\nMax-Forwards: x", 400),
        ("TRACE / HTTP/1.1\r\nHost: a\r\nMax-Forwards: 0", 501),
    ];
    let other_cases = other_cases.map(|(head, status)| (head.to_owned(), status));
    for (head, expected) in host_cases.into_iter().chain(other_cases) {
        let mut client = connect(&fixture.sim, format!("{head}\r\n\r\n"));
        assert_eq!(get_status(&read_head(&mut client)), expected, "{head}");
    }
    assert!(fixture.sim.elapsed() < SECOND);
}

#[test]
fn target_and_host_are_normalized() {
    for (head, expected_target, expected_host) in [
        ("GET http://a:81/b?c HTTP/1.1\r\nHost: other", "GET /b?c", "a:81"),
        ("GET http://a?c HTTP/1.1\r\nHost: a", "GET /?c", "a"),
        ("GET / HTTP/1.1\r\nHost: [::1]:80", "GET /", "[::1]:80"),
        ("GET / HTTP/1.1\r\nHost: a\r\nConnection: host", "GET /", "a"),
        ("GET / HTTP/1.0", "GET /", UPSTREAM),
        ("OPTIONS * HTTP/1.1\r\nHost: a", "OPTIONS *", "a"),
    ] {
        let fixture = Fixture::new();
        let (.., forwarded) = fixture.forward(&format!("{head}\r\n\r\n"));
        assert_eq!(forwarded[0], format!("{expected_target} HTTP/1.1"));
        assert_eq!(get_values(&forwarded, "host"), [expected_host], "{head}");
    }
}

#[test]
fn http2_host_must_be_present_and_agree_with_the_authority() {
    let fixture = Fixture::new();
    for fields in [&[][..], &[(":authority", "a"), ("host", "b")], &[(":authority", "user@a")]] {
        let mut client = Http2Peer::new(&fixture.sim, 1000);
        client.send_head("GET", "/", fields, END_HEADERS | END_STREAM);
        assert!(read_frame(&mut client.peer, DATA).starts_with(b"400"), "{fields:?}");
    }
}

#[test]
fn forwarding_headers_describe_the_real_hop() {
    let fixture = Fixture::with(ClientBuilder::new(), Proxy::rewrite_host);
    let (.., mut forwarded) = fixture.forward(
        "OPTIONS / HTTP/1.1\r\nHost: front\r\nVia: 1.1 first\r\nMax-Forwards: 3\r\nTE: gzip\r\n\
         Forwarded: for=forged\r\nX-Forwarded-Host: forged\r\nX-Forwarded-Proto: https\r\n\
         Connection: ä, Secret\r\nConnection: x-forwarded-for\r\nSecret: 1\r\nUpgrade: websocket\r\n\r\n",
    );
    forwarded.sort_unstable();
    let expected = "OPTIONS / HTTP/1.1|host: 127.0.0.1:8080|max-forwards: 2|via: 1.1 first|\
        via: 1.1 pinloop|x-forwarded-for: 127.0.0.1|x-forwarded-host: front|x-forwarded-proto: http";
    assert_eq!(forwarded.join("|"), expected);
}

#[test]
fn body_of_unknown_length_is_forwarded_with_any_method() {
    for method in ["GET", "HEAD", "DELETE"] {
        let fixture = Fixture::new();
        let body = "1\r\na\r\n0\r\n\r\n";
        let (_client, mut upstream, _) =
            fixture.forward(&format!("{method} / HTTP/1.1\r\nHost: a\r\n{CHUNKED}\r\n{body}"));
        expect_bytes(&mut upstream, body);

        let mut client = Http2Peer::new(&fixture.sim, 1000);
        let stream_id = client.send_head(method, "/", &[(":authority", "a")], END_HEADERS);
        client.send_frame(DATA, END_STREAM, stream_id, b"a");
        let mut upstream = fixture.upstream.accept();
        assert_eq!(get_values(&read_head(&mut upstream), "via"), ["2 pinloop"]);
        expect_bytes(&mut upstream, body);
    }
}

#[test]
fn trailers_pass_both_ways_except_those_of_one_hop() {
    let fixture = Fixture::new();
    let message = format!(
        "Connection: Hop\r\nTrailer: Sum, Hop\r\n{CHUNKED}\r\n1\r\na\r\n0\r\nSum: 1\r\nHop: 2\r\n\r\n"
    );
    let expected_body = "1\r\na\r\n0\r\nsum: 1\r\n\r\n";
    let (mut client, mut upstream, forwarded) = fixture.forward(&format!(
        "POST / HTTP/1.1\r\nHost: a\r\nConnection: TE\r\nTE: gzip, trailers\r\n{message}"
    ));
    assert_eq!(get_values(&forwarded, "te"), ["trailers"]);
    assert_eq!(get_values(&forwarded, "connection"), ["te"]);
    expect_bytes(&mut upstream, expected_body);
    upstream.send(format!("HTTP/1.1 200 OK\r\n{message}"));
    read_head(&mut client);
    expect_bytes(&mut client, expected_body);
}

#[test]
fn http2_trailers_after_a_body_with_a_length_are_forwarded() {
    let fixture = Fixture::new();
    let mut client = Http2Peer::new(&fixture.sim, 1000);
    let fields = [(":authority", "a"), ("content-length", "1"), ("trailer", "sum")];
    let stream_id = client.send_head("POST", "/", &fields, END_HEADERS);
    client.send_frame(DATA, 0, stream_id, b"a");
    client.send_frame(HEADERS, END_HEADERS | END_STREAM, stream_id, b"\0\x03sum\x011");
    let mut upstream = fixture.upstream.accept();
    read_head(&mut upstream);
    expect_bytes(&mut upstream, "1\r\na\r\n0\r\nsum: 1\r\n\r\n");
}

#[test]
fn response_that_cannot_be_forwarded_is_502() {
    let upgrade = "GET / HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n";
    for (request, response) in [
        (GET, "200 OK\r\nTransfer-Encoding: gzip, chunked"),
        (GET, "200 OK\r\nTransfer-Encoding: gzip"),
        (GET, "200 OK\r\nContent-Length: 1\r\nContent-Length: 2"),
        (GET, "101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket"),
        (upgrade, "101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: other"),
    ] {
        let fixture = Fixture::new();
        let (mut client, mut upstream, _) = fixture.forward(request);
        upstream.send(format!("HTTP/1.1 {response}\r\n\r\n"));
        assert_eq!(get_status(&read_head(&mut client)), 502, "{response}");
    }
}

#[test]
fn response_framing_is_normalized() {
    for (method, headers, expected_length) in [
        ("GET", "Content-Length: 2, 2", &["2"][..]),
        ("GET", "Content-Length: 2\r\nContent-Length: 2", &["2"]),
        ("GET", "Content-Length: 2\r\nTransfer-Encoding: chunked", &[]),
        ("HEAD", "Content-Length: 2", &["2"]),
        ("HEAD", "Transfer-Encoding: gzip, chunked", &[]),
    ] {
        let fixture = Fixture::new();
        let (mut client, mut upstream, _) = fixture.forward(&GET.replace("GET", method));
        upstream.send(format!("HTTP/1.1 200 OK\r\n{headers}\r\n\r\n"));
        let head = read_head(&mut client);
        assert_eq!(get_status(&head), 200, "{headers}");
        assert_eq!(get_values(&head, "content-length"), expected_length, "{headers}");
    }
}

#[test]
fn truncated_response_resets_an_http10_client() {
    let fixture = Fixture::new();
    let (mut client, mut upstream, _) = fixture.forward("GET / HTTP/1.0\r\n\r\n");
    upstream.send(format!("HTTP/1.1 200 OK\r\n{CHUNKED}\r\n1\r\na\r\n"));
    read_head(&mut client);
    drop(upstream);
    assert!(client.rest().is_err());
}

#[test]
fn failure_of_the_request_body_is_a_client_error() {
    let start = format!("POST / HTTP/1.1\r\nHost: a\r\n{CHUNKED}\r\n1\r\na\r\n");
    for (rest, expected_status, expected_seconds) in [("zz\r\n", 400, 0), ("", 408, 30)] {
        let fixture = Fixture::with(ClientBuilder::new().timeout(5 * SECOND), |proxy| proxy);
        let (mut client, mut upstream, _) = fixture.forward(&start);
        client.send(rest);
        assert_eq!(get_status(&read_head(&mut client)), expected_status);
        assert_eq!(fixture.sim.elapsed().as_secs(), expected_seconds);
        assert!(!upstream.rest().unwrap_or_default().ends_with(b"0\r\n\r\n"));
    }
}

#[test]
fn connect_timeout_is_504() {
    let sim = Sim::new(1);
    sim.black_hole(UPSTREAM);
    let proxy = Proxy::new(Client::new(&sim).unwrap(), &format!("http://{UPSTREAM}")).unwrap();
    Server::new().listen(&sim, AT, proxy).unwrap();
    assert_eq!(get_status(&read_head(&mut connect(&sim, GET))), 504);
    assert_eq!(sim.elapsed().as_secs(), 10);
}

#[test]
fn stale_connection_is_retried_once_and_only_if_that_is_safe() {
    let long_body = "a".repeat(300_000);
    for (method, body, is_retried) in [
        ("GET", "", true),
        ("PUT", "text", true),
        ("POST", "", false),
        ("PATCH", "text", false),
        ("PUT", &long_body, false),
    ] {
        let fixture = Fixture::new();
        let (mut client, mut pooled, _) = fixture.forward(GET);
        pooled.send(OK);
        read_head(&mut client);
        let length = body.len();
        client.send(format!("{method} / HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n"));
        client.send(body);
        let first_head = read_head(&mut pooled);
        expect_bytes(&mut pooled, body);
        drop(pooled);
        if is_retried {
            let mut fresh = fixture.upstream.accept();
            assert_eq!(read_head(&mut fresh), first_head);
            expect_bytes(&mut fresh, body);
            fresh.send(OK);
        }
        let expected = if is_retried { 200 } else { 502 };
        assert_eq!(get_status(&read_head(&mut client)), expected, "{method}");
    }
}

#[test]
fn retry_skips_the_other_pooled_connections_and_a_new_connection_is_not_retried() {
    let fixture = Fixture::new();
    let exchanges = [(); 2].map(|()| fixture.forward(GET));
    let mut pooled = Vec::new();
    for (mut client, mut upstream, _) in exchanges {
        upstream.send(OK);
        read_head(&mut client);
        pooled.push(upstream);
    }
    fixture.sim.settle();
    let mut client = connect(&fixture.sim, GET);
    fixture.sim.advance(SECOND);
    pooled.retain_mut(|peer| peer.received().is_empty());
    assert_eq!(pooled.len(), 1);
    read_head(&mut fixture.upstream.accept());
    assert_eq!(get_status(&read_head(&mut client)), 502);
    assert_eq!(pooled[0].received(), b"");

    let fixture = Fixture::new();
    let (mut client, upstream, _) = fixture.forward(GET);
    drop(upstream);
    assert_eq!(get_status(&read_head(&mut client)), 502);
}

#[test]
fn upstream_must_be_a_scheme_and_an_authority() {
    let sim = Sim::new(1);
    for upstream in ["", "a:80", "http://a/path", "http://user@a", "http://a:b", "http://a?b"] {
        assert_matches!(Proxy::new(Client::new(&sim).unwrap(), upstream), Err(Error::Config(_)));
    }
}
