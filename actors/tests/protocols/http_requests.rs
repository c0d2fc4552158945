//! The HTTP codec: what it decodes, what it refuses, and what a client reads back.

use std::io::Write;
use std::time::Duration;

use pinloop::codec::Codec;
use pinloop::{Connection, Context, Runtime};
use pinloop_actors::http::{Http, Request};
use proptest::prelude::*;

use crate::common::Client;
use crate::common::web;
use crate::common::web::{decode_in_pieces, response};

struct Site(Http);

impl Connection for Site {
    type Codec = Http;
    type Message = !;

    fn codec(&self) -> Http {
        self.0.clone()
    }

    fn frame(&mut self, request: Request, cx: &mut Context<Self>) {
        let (ok, later) = (request.respond(200), request.responder());
        let body = String::from_utf8_lossy(request.body());
        match request.path() {
            "/job" => {
                cx.offload_then(|| (), move |_, _, cx| cx.write(later.respond(200).text("job")))
            }
            "/echo" => cx.write(ok.text(&body)),
            "/name" => cx.write(ok.headers(&[(&body, "1")])),
            "/value" => cx.write(ok.headers(&[("X-Value", &body)])),
            "/type" => cx.write(ok.body(&body, "")),
            "/last" => cx.write(ok.headers(&[("connection", "Close")])),
            "/last-job" => cx.offload_then(
                || (),
                move |_, _, cx| cx.write(later.respond(200).headers(&[("Connection", "close")])),
            ),
            "/none" => cx.write(request.respond(204).text(&body)),
            path => cx.write(ok.text(path)),
        }
    }

    fn message(&mut self, _: !, _: &mut Context<Self>) {}
}

fn serve(http: Http) -> (Runtime, String) {
    let runtime = Runtime::builder().loops(1).build().unwrap();
    let listener = runtime.listen("127.0.0.1:0", move || Site(http.clone())).unwrap();
    (runtime, listener.address().to_string())
}

fn post(path: &str, body: &str) -> String {
    format!("POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

fn chunked(chunks: &str) -> String {
    format!("POST /echo HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: Chunked\r\n\r\n{chunks}")
}

#[test]
fn a_chunked_body_up_to_the_limit_is_joined() {
    let (_runtime, address) = serve(Http::default().body_limit(12));
    let mut client = Client::connect(address);
    client.send(chunked("").replace("Host", "Expect: 100-continue\r\nHost"));
    assert_eq!(response(&mut client).status, 100);
    let chunks = "02 ;a=\"b\"\r\n\r\n\r\nA\r\n0123456789\r\n0\r\nSum: 1\r\n\r\n";
    client.send(chunks.to_owned() + &chunked("0\r\n\r\n") + &post("/next", ""));
    for body in ["\r\n0123456789", "", "/next"] {
        assert_eq!(response(&mut client).body, body);
    }
}

#[test]
fn only_the_data_of_chunks_earns_time() {
    let request = chunked(&format!("c350;{}\r\n{}", "x".repeat(20_000), "a".repeat(40_000)));
    let mut http = Http::default();
    assert_eq!(http.decode(&mut request.as_bytes()).unwrap(), None);
    assert_eq!(http.patience(), Some(Duration::from_secs(40)));
}

#[test]
fn a_handler_may_close_the_connection_with_a_header() {
    let (_runtime, address) = serve(Http::default());
    for requests in [post("/last", "") + &post("/ignored", ""), post("/last-job", "")] {
        let mut client = Client::connect(&address);
        client.send(requests);
        let answer = response(&mut client);
        assert_eq!((answer.status, answer.head.matches("onnection: ").count()), (200, 1));
        assert!(answer.head.contains("Connection: close") && client.rest().is_empty());
    }
}

#[test]
fn a_refused_head_request_gets_no_body() {
    let (_runtime, address) = serve(Http::default().timeout(Duration::from_secs(1)));
    for request in ["\r\nHEAD / HTTP/1.1\r\n\r\n", "HEAD / HTTP/3.0\r\n\r\n", "HEAD / HT"] {
        let mut client = Client::connect(&address);
        client.send(request);
        assert!(web::head(&mut client).contains("Connection: close"));
        assert_eq!(client.rest(), b"");
    }
}

#[test]
fn pipelined_responses_keep_their_order_and_a_refusal_comes_last() {
    let (_runtime, address) = serve(Http::default());
    let mut client = Client::connect(address);
    client.send(post("/job", "") + &post("/echo", "hi") + &post("/job", "") + "junk\0\r\n\r\n");
    for body in ["job", "hi", "job"] {
        assert_eq!(response(&mut client).body, body);
    }
    assert_eq!(response(&mut client).status, 400);
    assert_eq!(client.rest(), b"");
}

#[test]
fn head_gets_the_length_and_no_body_even_from_a_job() {
    let (_runtime, address) = serve(Http::default());
    let mut client = Client::connect(address);
    client.send("HEAD /job HTTP/1.1\r\nHost: a\r\n\r\n".to_owned() + &post("/next", ""));
    let head = web::head(&mut client);
    assert!(head.contains("Content-Length: 3\n") && head.contains(" GMT\n"), "{head}");
    assert_eq!(response(&mut client).body, "/next");
}

#[test]
fn the_client_chooses_whether_the_connection_stays() {
    let (_runtime, address) = serve(Http::default());
    for last in ["HTTP/1.0", "HTTP/1.1\r\nhost: a\r\nCONNECTION: TE, Close"] {
        let mut client = Client::connect(&address);
        client.send("GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n");
        assert!(response(&mut client).head.contains("Connection: keep-alive"));
        client.send(format!("GET /job {last}\r\n\r\n") + &post("/ignored", ""));
        assert!(response(&mut client).head.contains("Connection: close"));
        assert_eq!(client.rest(), b"");
    }
}

#[test]
fn a_client_that_expects_100_gets_it_in_its_turn() {
    let (_runtime, address) = serve(Http::default());
    let mut client = Client::connect(address);
    let head = "PUT /echo HTTP/1.1\r\nHost: a\r\nExpect: 100-Continue\r\nContent-Length: 2\r\n\r\n";
    client.send(post("/job", "") + head);
    assert_eq!(response(&mut client).body, "job");
    assert_eq!(response(&mut client).status, 100);
    client.send("hi");
    assert_eq!(response(&mut client).body, "hi");
}

#[test]
fn each_refusal_names_its_cause_and_closes() {
    let (_runtime, address) = serve(Http::default().head_limit(1000).body_limit(10));
    let with = |headers: &str| format!("POST / HTTP/1.1\r\nHost: a\r\n{headers}\r\n\r\n");
    for (request, status, cause) in [
        ("GET / HTTP/1.1\r\n\r\n".into(), 400, "Host"),
        (with("Host: b"), 400, "Host"),
        (with("Content-Length: +1"), 400, "not a number"),
        (with("Content-Length: 1\r\nContent-Length: 2"), 400, "differ"),
        (with("Content-Length : 1"), 400, "header name"),
        (with("A: b\r\n folded"), 400, "header name"),
        (with("Content-Length: 11"), 413, "limit of 10 bytes"),
        (with("Content-Length: 99999999999999999999999"), 413, "limit of 10 bytes"),
        (with("Content-Length: 1\r\nTransfer-Encoding: chunked"), 400, "both"),
        (with("Transfer-Encoding: chunked, gzip"), 400, "end in"),
        (with("Transfer-Encoding:"), 400, "end in"),
        (with("Transfer-Encoding: gzip, chunked"), 501, "only"),
        (with("Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked"), 501, "only"),
        (chunked("0\r\n\r\n").replace("1.1", "1.0"), 400, "HTTP/1.0"),
        (chunked("\r\n"), 400, "hex"),
        (chunked("+1\r\n"), 400, "hex"),
        (chunked("0x1\r\n"), 400, "hex"),
        (chunked("1 \r\n"), 400, "hex"),
        (chunked("1\n"), 400, "CRLF"),
        (chunked("1;a\rb\r\n"), 400, "control"),
        (chunked("1\r\nab\r\n"), 400, "longer than its size"),
        (chunked("0\r\nGET / HTTP/1.1\r\n"), 400, "trailer"),
        (chunked("6\r\nabcdef\r\n5\r\n"), 413, "limit of 10 bytes"),
        (chunked("10000000000000001\r\n"), 413, "limit of 10 bytes"),
        (chunked(&format!("1;{}", "a".repeat(1010))), 413, "framing"),
        (chunked(&format!("0\r\n{}", "a:b\r\n".repeat(210))), 413, "framing"),
        (with("Expect: more"), 417, "100-continue"),
        (with(&["a:b"; 100].join("\r\n")), 431, "100 headers"),
        (with(&format!("A: {}", "b".repeat(1000))), 431, "limit of 1000 bytes"),
        (format!("GET /{}", "a".repeat(1000)), 414, "limit of 1000 bytes"),
        ("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(), 505, "HTTP/1.1"),
        ("CONNECT a:1 HTTP/1.1\r\nHost: a\r\n\r\n".into(), 501, "CONNECT"),
        ("\x16\x03\x01".into(), 400, "malformed"),
    ] {
        let mut client = Client::connect(&address);
        client.send(&request);
        let answer = response(&mut client);
        assert!(answer.status == status && answer.body.contains(cause), "{request}: {answer:?}");
        assert_eq!(client.rest(), b"");
    }
}

#[test]
fn a_request_cut_short_is_not_served() {
    let (_runtime, address) = serve(Http::default());
    let mut client = Client::connect(address);
    client.send(post("/echo", "abc").trim_end_matches('c'));
    client.close_write();
    assert_eq!(response(&mut client).status, 400);
}

#[test]
fn a_response_that_would_inject_becomes_a_500_in_its_place() {
    let (_runtime, address) = serve(Http::default());
    let mut client = Client::connect(address);
    let evil = "a\r\nSet-Cookie: b";
    for (path, text) in [
        ("/value", evil),
        ("/value", "a\nb"),
        ("/type", evil),
        ("/name", evil),
        ("/name", "content-LENGTH"),
        ("/none", "a body"),
    ] {
        client.send(post(path, text));
        let answer = response(&mut client);
        assert!(answer.status == 500 && !answer.head.contains("Cookie"), "{answer:?}");
    }
    client.send(post("/value", "é\tb") + &post("/none", ""));
    assert!(response(&mut client).head.contains("X-Value: é\tb\n"));
    assert!(!response(&mut client).head.contains("Content-Length"));
}

#[test]
fn a_trickling_client_cannot_stretch_the_deadline() {
    let (_runtime, address) = serve(Http::default().timeout(Duration::from_millis(300)));
    for (start, drip) in [("GET / HTTP/1.1\r\nA: ", "a"), ("", "\r\n")] {
        let mut client = Client::connect(&address);
        client.send(start);
        let mut stream = client.stream().try_clone().unwrap();
        std::thread::spawn(move || {
            while stream.write_all(drip.as_bytes()).is_ok() {
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        let rest = String::from_utf8(client.rest()).unwrap();
        assert!(rest.is_empty() || !start.is_empty() && rest.starts_with("HTTP/1.1 408"), "{rest}");
        client.close_write();
    }
}

#[test]
fn only_a_body_earns_time_and_only_a_begun_request_gets_a_408() {
    let mut http = Http::default();
    let overdue = |mut http: Http| {
        let mut output = Vec::new();
        http.overdue();
        http.goodbye(&pinloop::Exit::TimedOut, &mut output);
        output
    };
    assert_eq!(overdue(http.clone()), b"");
    let request = post("/", &"a".repeat(50_000));
    let head = request.len() - 50_000;
    for (arrived, seconds) in [(head - 1, 30), (head, 30), (head + 40_000, 40)] {
        assert_eq!(http.decode(&mut &request.as_bytes()[..arrived]).unwrap(), None);
        assert_eq!(http.patience(), Some(Duration::from_secs(seconds)));
        assert!(overdue(http.clone()).starts_with(b"HTTP/1.1 408"));
    }
}

#[test]
fn a_request_lends_its_parts() {
    let bytes = b"\r\nGET http://a:1/b/c?d=/?e HTTP/1.1\nHost: a\nX: 1, 2\nEmpty:\nx:\t3 \n\n";
    let request = Http::default().decode(&mut &bytes[..]).unwrap().unwrap();
    assert_eq!((request.method(), request.path(), request.query()), ("GET", "/b/c", Some("d=/?e")));
    assert_eq!(request.headers().map(|it| it.0).collect::<Vec<_>>(), ["Host", "X", "Empty", "x"]);
    assert_eq!(request.list("x").collect::<Vec<_>>(), [b"1", b"2", b"3"]);
    assert_eq!((request.header("EMPTY"), request.header("other")), (Some(&b""[..]), None));
}

/// Parsing from the start for each byte would, in effect, never end.
#[test]
fn a_huge_request_may_come_byte_by_byte() {
    let size = 200_000;
    let request = "\r\n".repeat(size) + &post(&format!("/{}", "a".repeat(size)), &"b".repeat(size));
    let http = Http::default().head_limit(4 * size);
    let lengths = decode_in_pieces(http, request.as_bytes(), &[1], |it| it.body().len());
    assert_eq!(lengths, [Ok(size)]);

    let request = chunked(&format!("1;{}\r\na\r\n", "x".repeat(size)))
        .replace("/echo", &"/".repeat(size))
        + &"1\r\nb\r\n".repeat(size / 2)
        + "0\r\n\r\n";
    let http = Http::default().head_limit(4 * size);
    let lengths = decode_in_pieces(http, request.as_bytes(), &[1], |it| it.body().len());
    assert_eq!(lengths, [Ok(1 + size / 2)]);
}

fn requests() -> impl Strategy<Value = Vec<(String, String, String)>> {
    let request = ("/[a-z]{0,20}", "[a-c\r\n]{0,40}", "\r?\n", 0..3_usize, 0..20_usize);
    let text = |(path, body, end, blank, chunk): (String, String, String, usize, usize)| {
        let frame = |it: &[u8]| format!("{:x}\r\n{}\r\n", it.len(), str::from_utf8(it).unwrap());
        let (header, wire) = match chunk {
            ..10 => (format!("Content-Length: {}", body.len()), body.clone()),
            _ => {
                let chunks: String = body.as_bytes().chunks(chunk - 9).map(frame).collect();
                ("Transfer-Encoding: chunked".into(), chunks + "0\r\n\r\n")
            }
        };
        let head =
            format!("{}PUT {path} HTTP/1.1{end}Host: a{end}{header}{end}", end.repeat(blank));
        (format!("{head}{end}{wire}"), path, body)
    };
    prop::collection::vec(request.prop_map(text), 1..5)
}

fn parts(request: Request) -> (String, Vec<u8>) {
    (request.path().into(), request.body().into())
}

proptest! {
    #[test]
    fn any_split_gives_the_requests(requests in requests(), sizes in web::sizes()) {
        let stream: String = requests.iter().map(|request| &*request.0).collect();
        let sent: Vec<_> = requests.into_iter().map(|it| Ok((it.1, it.2.into_bytes()))).collect();
        prop_assert_eq!(decode_in_pieces(Http::default(), stream.as_bytes(), &sizes, parts), sent);
    }

    #[test]
    fn any_split_of_a_damaged_stream_gives_the_same_refusal(
        requests in requests(),
        (at, byte) in any::<(prop::sample::Index, u8)>(),
        limit in 40..100_usize,
        sizes in web::sizes(),
    ) {
        let mut stream: Vec<u8> = requests.iter().flat_map(|request| request.0.bytes()).collect();
        *at.get_mut(&mut stream) = byte;
        let http = Http::default().head_limit(limit).body_limit(35);
        let whole = decode_in_pieces(http.clone(), &stream, &[stream.len()], parts);
        prop_assert_eq!(decode_in_pieces(http, &stream, &sizes, parts), whole);
    }
}
