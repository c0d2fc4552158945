//! The PROXY protocol, from the examples of its specification and from HAProxy.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::process::Command;

use pinloop::sim::{self, Sim};
use pinloop::{Context, Listen, Runtime};
use pinloop_actors::proxy_protocol::ProxyProtocol;

use crate::common::script::{On, Script, echo, noting_exits, script};
use crate::common::{Client, Example};

const AT: &str = "127.0.0.1:7000";
const UNIQUE_ID: u8 = 5;

fn report(on: On<'_>, cx: &mut Context<Script>) {
    if let On::Started = on {
        let header = cx.stage::<ProxyProtocol>().unwrap();
        let id = String::from_utf8_lossy(header.extension(UNIQUE_ID).unwrap_or_default());
        let line = format!("{:?} {id}", header.source().zip(header.destination()));
        cx.write(line.trim());
    }
    echo(on, cx);
}

fn binary(command: u8, family: u8, rest: &[u8]) -> Vec<u8> {
    let length = (rest.len() as u16).to_be_bytes();
    [b"\r\n\r\n\0\r\nQUIT\n", &[command, family][..], &length, rest].concat()
}

#[test]
fn either_version_is_taken_off_the_stream_however_it_is_split() {
    let v4 = [10, 0, 0, 1, 10, 0, 0, 2, 0, 5, 1, 187];
    let v6 = [&1_u128.to_be_bytes()[..], &2_u128.to_be_bytes(), &[0, 5, 1, 187]].concat();
    let extended = [&v4[..], &[4, 4, 0], &[0; 1024], &[UNIQUE_ID, 0, 2], b"id"].concat();
    let (from_v4, from_v6) = ("Some((10.0.0.1:5, 10.0.0.2:443))", "Some(([::1]:5, [::2]:443))");
    for seed in sim::seeds(10) {
        let sim = Sim::new(seed);
        sim.listen(Listen::new(AT).stage(ProxyProtocol::default), script(report)).unwrap();
        for (header, expected) in [
            (b"PROXY TCP4 10.0.0.1 10.0.0.2 5 443\r\n".to_vec(), from_v4),
            (b"PROXY TCP6 ::1 ::2 5 443\r\n".to_vec(), from_v6),
            (b"PROXY UNKNOWN\r\n".to_vec(), "None"),
            (binary(0x21, 0x11, &v4), from_v4),
            (binary(0x21, 0x21, &v6), from_v6),
            (binary(0x21, 0x11, &extended), &format!("{from_v4} id")),
            (binary(0x20, 0x11, &v4), "None"),
            (binary(0x20, 0, &[]), "None"),
            (binary(0x20, 0x11, &[]), "None"),
            (binary(0x20, 0x11, &[7; 16]), "None"),
            (binary(0x20, 0xff, &[7; 300]), "None"),
            (binary(0x20, 0x11, &extended), "None id"),
            (b"PROXY UNKNOWN a b c d e f \xff\r\n".to_vec(), "None"),
        ] {
            let mut client = sim.client(AT).unwrap();
            for piece in [&header[..], b"data\n"].concat().chunks(1 + (seed % 10).pow(4) as usize) {
                client.send(piece);
                sim.settle();
            }
            assert_eq!([client.line(), client.line()], [expected, "data"]);
        }
    }
}

#[test]
fn a_stream_without_a_valid_header_never_reaches_the_actor() {
    let (sim, (server, exits)) = (Sim::new(1), noting_exits(|on, _| panic!("called with {on:?}")));
    let listener = sim.listen(Listen::new(AT).stage(ProxyProtocol::default), server).unwrap();
    let streams = [
        b"GET / HTTP/1.1\r\n".to_vec(),
        b"POST / HTTP/1.1\r\n".to_vec(),
        b"PROXY TCP4 10.0.0.1 ::2 5 443\r\n".to_vec(),
        b"PROXY TCP4 10.0.0.1 10.0.0.2 5 443\n".to_vec(),
        b"PROXY TCP4 10.0".to_vec(),
        "PROXY UNKNOWN \r\u{e9}\n".into(),
        [&b"PROXY UNKNOWN "[..], &[b'x'; 200]].concat(),
        binary(0x31, 0, &[]),
        binary(0x21, 0x11, &[0; 11]),
        binary(0x21, 0x11, &[9; 16]),
    ];
    for (count, stream) in (1..).zip(&streams) {
        let mut client = sim.client(AT).unwrap();
        client.send(stream);
        client.close_write();
        sim.until(|| exits.count() == count);
        let exit = exits.all()[count - 1].to_string();
        assert!(exit.starts_with("no valid PROXY header"), "{}: {exit}", stream.escape_ascii());
    }
    assert_eq!(listener.snapshot().failed_handshakes, streams.len() as u64);
}

#[test]
#[ignore = "needs haproxy"]
fn haproxy_passes_on_its_clients_address_in_both_versions() {
    let (runtime, directory) = (Runtime::new().unwrap(), tempfile::tempdir().unwrap());
    let listen = Listen::new("127.0.0.1:0").stage(ProxyProtocol::default);
    let backend = runtime.listen(listen, script(report)).unwrap().address().clone();
    for (send, id) in
        [("send-proxy", ""), ("send-proxy-v2 proxy-v2-options unique-id,crc32c", " id")]
    {
        let (front, config) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), directory.path().join("config"));
        let text = format!(
            "listen front\n bind fd@0\n timeout connect 60s\n timeout client 60s\n \
             timeout server 60s\n unique-id-format id\n server backend {backend} {send}\n"
        );
        std::fs::write(&config, text).unwrap();
        let address = front.local_addr().unwrap();
        // Debian's is not on a user's path.
        let mut command = Command::new("/usr/sbin/haproxy");
        let child = command.args(["-db", "-f"]).arg(config).stdin(OwnedFd::from(front)).spawn();
        let _haproxy = Example { child: child.unwrap(), address: String::new() };

        let mut client = Client::connect(address);
        client.send("data\n");
        let expected = format!("Some(({}, {address})){id}", client.stream().local_addr().unwrap());
        assert_eq!([client.line(), client.line()], [&*expected, "data"]);
    }
}
