//! The example `gateway`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

use crate::common::web::head;
use crate::common::{Client, Example, wait_until};
use crate::{adopt, run};

const GET: &str = "GET /a?b HTTP/1.1\r\nHost: front\r\n\r\n";

/// A gateway, and an upstream that the test plays.
fn start(arguments: &[&str]) -> (Example, TcpListener) {
    let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = upstream.local_addr().unwrap().to_string();
    let arguments = [&["--loops", "1", "--upstream", &address], arguments].concat();
    (Example::start("gateway", &arguments), upstream)
}

/// Sends a request, and returns the client, the upstream's end and the head that got there.
fn forward(gateway: &Example, upstream: &TcpListener, request: &str) -> (Client, Client, String) {
    let client = gateway.client();
    client.send(request);
    let mut behind = Client::over(upstream.accept().unwrap().0);
    let head = head(&mut behind);
    (client, behind, head)
}

#[track_caller]
fn expect(client: &mut Client, text: &str) {
    let mut bytes = vec![0; text.len()];
    client.0.read_exact(&mut bytes).unwrap();
    assert_eq!(String::from_utf8(bytes).unwrap(), text);
}

#[test]
fn bodies_stream_both_ways_on_a_pooled_connection_without_the_headers_of_one_hop() {
    let (gateway, upstream) = start(&[]);
    let request = "PUT /a?b HTTP/1.1\r\nHost: front\r\nConnection: secret\r\nSecret: 1\r\nKept: 2\r\n\
                   X-Forwarded-For: forged\r\nUpgrade: h2c\r\nContent-Length: 4\r\n\r\nab";
    let (mut client, mut behind, seen) = forward(&gateway, &upstream, request);
    let mut lines: Vec<_> = seen.lines().collect();
    lines.sort_unstable();
    let expected = "PUT /a?b HTTP/1.1|content-length: 4|host: front|kept: 2|via: 1.1 pinloop|\
                    x-forwarded-for: 127.0.0.1|x-forwarded-proto: http";
    assert_eq!(lines.join("|"), expected);

    expect(&mut behind, "ab");
    behind.send("HTTP/1.1 200 OK\r\nKeep-Alive: timeout=5\r\nContent-Length: 4\r\n\r\nwx");
    assert!(!head(&mut client).contains("keep-alive"));
    expect(&mut client, "wx");
    client.send("cd");
    expect(&mut behind, "cd");
    behind.send("yz");
    expect(&mut client, "yz");

    let other = gateway.client();
    other.send(GET);
    assert!(head(&mut behind).starts_with("GET /a?b "));
}

#[test]
fn a_bad_upstream_is_502_a_silent_one_504_and_a_stalled_or_cut_body_stays_cut() {
    let (gateway, upstream) = start(&["--timeout", "1"]);
    let (mut client, mut silent, _) = forward(&gateway, &upstream, GET);
    assert!(head(&mut client).starts_with("HTTP/1.1 504"));
    assert_eq!(silent.rest(), b"");

    let (mut client, mut stalled, _) = forward(&gateway, &upstream, GET);
    stalled.send("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nab");
    assert!(client.rest().ends_with(b"\r\n\r\nab"));
    assert_eq!(stalled.rest(), b"");

    let (gateway, upstream) = start(&[]);
    let (mut client, rude, _) = forward(&gateway, &upstream, GET);
    rude.send("nonsense\r\n\r\n");
    assert!(head(&mut client).starts_with("HTTP/1.1 502"));

    let (mut client, dying, _) = forward(&gateway, &upstream, GET);
    dying.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n");
    head(&mut client);
    expect(&mut client, "2\r\nab\r\n");
    drop((dying, upstream));
    assert_eq!(client.rest(), b"");

    let mut client = gateway.client();
    client.send(GET);
    assert!(head(&mut client).starts_with("HTTP/1.1 502"));
    let mut client = gateway.client();
    client.send("CONNECT 127.0.0.1:1 HTTP/1.1\r\nHost: front\r\n\r\n");
    assert!(head(&mut client).starts_with("HTTP/1.1 400"));
}

#[test]
fn the_upstream_request_ends_when_its_client_leaves() {
    let (gateway, upstream) = start(&["--timeout", "1000"]);
    let (client, mut behind, _) = forward(&gateway, &upstream, GET);
    drop(client);
    assert_eq!(behind.rest(), b"");

    let (mut client, behind, _) = forward(&gateway, &upstream, GET);
    behind.send("HTTP/1.1 200 OK\r\nContent-Length: 1000000000000\r\n\r\n");
    head(&mut client);
    drop(client);
    wait_until("the download is refused", || behind.stream().write_all(&[0; 1000]).is_err());
}

#[test]
fn a_signal_lets_an_upload_finish_and_closes_a_tunnel() {
    let (mut gateway, upstream) = start(&[]);
    let switch = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
    let request = format!("GET / HTTP/1.1\r\nHost: front\r\n{switch}");
    let (mut socket, mut far_end, _) = forward(&gateway, &upstream, &request);
    far_end.send(format!("HTTP/1.1 101 Switching Protocols\r\n{switch}down"));
    assert!(head(&mut socket).contains("upgrade: websocket"));
    expect(&mut socket, "down");
    socket.send("up");
    expect(&mut far_end, "up");

    let request = "PUT / HTTP/1.1\r\nHost: front\r\nContent-Length: 2\r\n\r\na";
    let (mut client, mut behind, _) = forward(&gateway, &upstream, request);
    gateway.signal("TERM");
    wait_until("it has stopped listening", || TcpStream::connect(&gateway.address).is_err());
    client.send("b");
    expect(&mut behind, "ab");
    behind.send("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok");
    assert!(client.rest().ends_with(b"\r\n\r\nok"));
    assert_eq!([socket.rest(), far_end.rest()], [b""; 2]);
    drop((client, behind, socket, far_end));
    assert!(gateway.wait().success());
}

#[test]
fn bad_options_are_explained() {
    for (options, problem) in [
        (&["--upstream", "http://localhost:1"][..], "expected HOST:PORT"),
        (&["--upstream", "localhost:1", "--cert", "absent"], "--key"),
        (&["--upstream", "localhost:1", "--cert", "absent", "--key", "absent"], "cannot read"),
    ] {
        let output = Example::command("gateway").args(options).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(problem), "{said}");
    }
}

/// Serves the files in `folder`, takes PUTs, and at `/headers` shows what it was sent.
fn nginx(folder: &Path) -> Example {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary = temporary.map(|kind| format!("{kind}_temp_path temp;")).concat();
    let config = format!(
        r#"daemon off; master_process off; pid pid; events {{}}
        http {{ access_log off; client_max_body_size 0; {temporary}
            server {{ listen {address}; root .; dav_methods PUT;
                location /headers {{ return 200 "$http_host|$http_cookie|$http_x_forwarded_proto"; }}
            }}
        }}"#
    );
    fs::write(folder.join("config"), config).unwrap();
    let mut command = Command::new("/usr/sbin/nginx");
    command.args(["-e", "stderr", "-c", "config", "-p"]).arg(folder);
    let server = adopt(command.spawn().unwrap(), address);
    wait_until("nginx listens", || TcpStream::connect(&server.address).is_ok());
    server
}

fn curl(arguments: &[&str]) -> String {
    run("curl", &[&["-qsSf", "--noproxy", "*", "-m120"], arguments].concat())
}

#[test]
#[ignore = "needs curl, nghttp2-client and nginx"]
fn both_versions_work_with_curl_nghttp_and_h2load_in_the_clear_and_over_tls() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name).display().to_string()
    };
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let (cert, key) =
        (file("cert", &made.cert.pem()), file("key", &made.signing_key.serialize_pem()));
    let text: String = (0..500_000).map(|number| format!("{number}\n")).collect();
    let (long, upstream) = (file("long", &text), nginx(folder.path()));

    for (scheme, options, http2) in [
        ("http", &[][..], "--http2-prior-knowledge"),
        ("https", &["--cert", &cert, "--key", &key], "--http2"),
    ] {
        let gateway =
            Example::start("gateway", &[&["--upstream", &upstream.address], options].concat());
        let url = |path: &str| format!("{scheme}://{}/{path}", gateway.address);
        for (flag, version) in [("--http1.1", "1.1"), (http2, "2")] {
            let copy = url(&format!("{scheme}{version}"));
            let put = curl(&[flag, "--cacert", &cert, "-T", &long, "-w%{http_version}", &copy]);
            assert_eq!(put, version);
            assert!(curl(&[flag, "--cacert", &cert, &copy]) == text);
        }
        let seen = run("nghttp", &["-y", "-Hcookie: a=1", "-Hcookie: b=2", &url("headers")]);
        assert_eq!(seen, format!("{}|a=1; b=2|{scheme}", gateway.address));
        for version in [&["--h1"][..], &[]] {
            let report =
                run("h2load", &[version, &["-n1000", "-c8", "-m8", &url("headers")]].concat());
            assert!(report.contains("1000 succeeded") && report.contains("1000 2xx"), "{report}");
        }
    }
}

#[test]
#[ignore = "needs curl and nginx"]
fn a_gigabyte_reaches_a_slow_reader_through_a_few_megabytes() {
    let folder = tempfile::tempdir().unwrap();
    File::create(folder.path().join("huge")).unwrap().set_len(1 << 30).unwrap();
    let upstream = nginx(folder.path());
    let gateway = Example::start("gateway", &["--loops", "1", "--upstream", &upstream.address]);
    let url = |path| format!("http://{}/{path}", gateway.address);
    let versions = ["--http1.1", "--http2-prior-knowledge"];
    versions.iter().for_each(|version| drop(curl(&[version, &url("headers")])));
    let before = gateway.peak_memory();
    for version in versions {
        let slowly = ["--limit-rate", "200M", "-o/dev/null", "-w%{size_download}"];
        assert_eq!(curl(&[&slowly[..], &[version, &url("huge")]].concat()), "1073741824");
    }
    let grown = gateway.peak_memory() - before;
    assert!(grown < 8 << 20, "it grew by {grown} bytes");
}

#[test]
#[ignore = "needs python3-websockets"]
fn websockets_pass_through() {
    let upstream = Example::start("ws_echo", &[]);
    let gateway = Example::start("gateway", &["--upstream", &upstream.address]);
    run("/usr/bin/python3", &["tests/examples/web/clients.py", "echo", &gateway.address]);
}
