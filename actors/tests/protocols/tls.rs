//! TLS in the simulator, against rustls's own blocking client and against itself.
#![allow(deprecated, reason = "the tests take ring, the only provider that they enable")]

use std::assert_matches;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use pinloop::codec::Lines;
use pinloop::sim::{self, Peer, Sim};
use pinloop::{Connect, Connection, Context, Exit, Frame, Listen, Reason, Runtime};
use pinloop_actors::codec::Json;
use pinloop_actors::log::{Log, Logged};
use pinloop_actors::relay::Relay;
use pinloop_actors::supervise::Backoff;
use pinloop_actors::tls::Tls;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned};

use crate::common::fixtures::Latch;
use crate::common::script::{Notes, On, Script, echo, io_kind, noting_exits, script};
use crate::common::{Client, logs, wait_until};

const AT: &str = "127.0.0.1:443";
const ALERT_RECORD: u8 = 21;
const SECOND: Duration = Duration::from_secs(1);

type Secure = StreamOwned<ClientConnection, Peer>;

struct Identity(CertificateDer<'static>, PrivateKeyDer<'static>);

static SERVER: LazyLock<Identity> = LazyLock::new(|| Identity::new("localhost"));
static CLIENT: LazyLock<Identity> = LazyLock::new(|| Identity::new("client"));

impl Identity {
    /// Ed25519 signatures have one length, so a seed replays.
    fn new(name: &str) -> Self {
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
        let cert = rcgen::CertificateParams::new([name.into()]).unwrap().self_signed(&key).unwrap();
        Self(cert.into(), key.serialize_der().try_into().unwrap())
    }

    fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.clone()).unwrap();
        roots.into()
    }
}

fn server_config() -> Arc<ServerConfig> {
    let clients = WebPkiClientVerifier::builder(CLIENT.roots()).build().unwrap();
    let builder = ServerConfig::builder().with_client_cert_verifier(clients);
    let mut config =
        builder.with_single_cert(vec![SERVER.0.clone()], SERVER.1.clone_key()).unwrap();
    config.alpn_protocols = vec![b"lines/2".into(), b"lines/1".into()];
    config.into()
}

/// Odd seeds use TLS 1.3, and even ones 1.2.
fn client_config(seed: u64) -> Arc<ClientConfig> {
    let builder =
        ClientConfig::builder_with_protocol_versions(&[[&TLS12, &TLS13][seed as usize % 2]]);
    let builder = builder.with_root_certificates(SERVER.roots());
    let mut config =
        builder.with_client_auth_cert(vec![CLIENT.0.clone()], CLIENT.1.clone_key()).unwrap();
    config.alpn_protocols = vec![b"lines/1".into()];
    config.into()
}

fn listen() -> Listen {
    let config = server_config();
    Listen::new(AT).stage(move || Tls::server(config.clone()))
}

fn client_stage(seed: u64, name: &'static str) -> Tls {
    Tls::client(client_config(seed), name.try_into().unwrap())
}

fn connect(seed: u64) -> Connect {
    Connect::new(AT).stage(move || client_stage(seed, "localhost"))
}

fn secure(sim: &Sim, seed: u64) -> Secure {
    let session = ClientConnection::new(client_config(seed), "localhost".try_into().unwrap());
    StreamOwned::new(session.unwrap(), sim.client(AT).unwrap())
}

/// Sends `request` and `close_notify`, and reads up to the server's `close_notify`.
fn exchange(mut client: Secure, request: &str) -> String {
    let mut reply = String::new();
    client.write_all(request.as_bytes()).unwrap();
    client.conn.send_close_notify();
    client.read_to_string(&mut reply).unwrap();
    reply
}

fn starttls_server(on: On<'_>, cx: &mut Context<Script>) {
    echo(on, cx);
    if let On::Line("STARTTLS") = on {
        cx.add_stage(Tls::server(server_config()));
    }
}

#[test]
fn a_half_close_gets_every_reply_and_then_close_notify() {
    for seed in sim::seeds(20) {
        let sim = Sim::new(seed);
        let (server, exits) = noting_exits(|on, cx| match on {
            On::Line("job") => cx.offload_then(|| sim::spend(SECOND), |_, _, cx| cx.write("job")),
            On::Line("file") => cx.write_from("file\n".as_bytes()),
            _ => echo(on, cx),
        });
        sim.listen(listen(), server).unwrap();
        let request = format!("a\njob\nfile\n{}\nb\n", "x".repeat(200_000));
        assert!(exchange(secure(&sim, seed), &request) == request);
        sim.until(|| exits.count() == 1);
        assert!(matches!(exits.all()[..], [Exit::PeerClosed]), "{:?}", exits.all());
    }
}

#[test]
fn both_ends_know_the_protocol_and_the_peers_certificate_when_they_start() {
    for seed in sim::seeds(4) {
        let (sim, (seen, note)) = (Sim::new(seed), Notes::pair());
        let both = script(move |on, cx| {
            if let (On::Started, Some(tls)) = (on, cx.stage::<Tls>()) {
                note.add((tls.protocol().map(<[u8]>::to_vec), tls.peer_certificates().to_vec()));
            }
        });
        sim.listen(listen(), both.clone()).unwrap();
        sim.connect(connect(seed), both).unwrap();
        sim.until(|| seen.count() == 2);
        for peer in [&SERVER, &CLIENT] {
            assert!(seen.all().contains(&(Some(b"lines/1".into()), vec![peer.0.clone()])));
        }
    }
}

#[test]
fn a_wrong_name_fails_both_ends_with_the_reason_and_sends_nothing() {
    let sim = Sim::new(1);
    let (server, exits) = noting_exits(|on, _| panic!("called with {on:?}"));
    sim.listen(listen(), server).unwrap();
    let to = Connect::new(AT).stage(|| client_stage(1, "other.test"));
    let client = sim.connect(to, script(echo)).unwrap();
    client.send("secret".into()).unwrap();
    let exit = sim.join(&client, SECOND).unwrap();
    assert!(exit.to_string().contains("not valid for name \"other.test\""), "{exit}");
    sim.until(|| exits.count() == 1);
    assert!(exits.all()[0].to_string().contains("BadCertificate"), "{:?}", exits.all());
}

#[test]
fn plaintext_an_early_end_and_a_trickle_each_end_the_handshake() {
    let sim = Sim::new(1);
    let (server, exits) = noting_exits(echo);
    sim.listen(listen(), server).unwrap();
    let [mut plain, mut gone, mut slow] = [(); 3].map(|()| sim.client(AT).unwrap());
    plain.send("GET / HTTP/1.1\r\n\r\n");
    plain.close_write();
    sim.advance(SECOND);
    gone.close_write();
    for byte in [22, 3, 1, 2, 0, 1, 0, 1, 252, 3] {
        assert!(!slow.is_closed() || sim.elapsed() >= 10 * SECOND);
        slow.send([byte]);
        sim.advance(SECOND);
    }
    let [plain, gone, Exit::TimedOut] = &exits.all()[..] else { panic!("{:?}", exits.all()) };
    assert_eq!([plain, gone].map(io_kind), [ErrorKind::InvalidData, ErrorKind::UnexpectedEof]);
}

#[test]
fn an_end_without_close_notify_is_an_error_unless_allowed() {
    for allowed in [false, true] {
        let (sim, (server, exits)) = (Sim::new(1), noting_exits(echo));
        let stage = move || match Tls::server(server_config()) {
            tls if allowed => tls.allow_bare_eof(),
            tls => tls,
        };
        sim.listen(Listen::new(AT).stage(stage), server).unwrap();
        let mut client = secure(&sim, 1);
        client.write_all(b"hi\n").unwrap();
        client.sock.close_write();
        sim.until(|| exits.count() == 1);
        match &exits.all()[0] {
            exit if allowed => assert!(matches!(exit, Exit::PeerClosed), "{exit}"),
            exit => assert_eq!(io_kind(exit), ErrorKind::UnexpectedEof),
        }
    }
}

#[test]
fn records_of_any_size_are_delivered_up_to_a_corrupt_one() {
    for seed in sim::seeds(10) {
        let (sim, (lines, note)) = (Sim::new(seed), Notes::pair());
        let (server, exits) = noting_exits(move |on, _| {
            if let On::Line(line) = on {
                note.add(line.len());
            }
        });
        sim.listen(listen(), server).unwrap();
        let (mut client, mut records) = (secure(&sim, seed), Vec::new());
        client.conn.complete_io(&mut client.sock).unwrap();
        let lengths = [0, 16_383, 16_383, 16_383, 1, 50_000, 4_000, 7, 7];
        for length in lengths {
            client.conn.writer().write_all(("x".repeat(length) + "\n").as_bytes()).unwrap();
            while client.conn.write_tls(&mut records).unwrap() > 0 {}
        }
        *records.last_mut().unwrap() ^= 1;
        client.sock.send(records);
        sim.until(|| exits.count() == 1);
        assert_eq!(io_kind(&exits.all()[0]), ErrorKind::InvalidData);
        assert_eq!(lines.all(), lengths[..lengths.len() - 1]);
    }
}

#[test]
fn a_client_that_floods_and_never_reads_is_paused_and_loses_nothing() {
    for seed in sim::seeds(2) {
        let sim = Sim::new(seed);
        sim.listen(listen(), script(echo)).unwrap();
        let (mut client, flood) =
            (secure(&sim, seed), format!("{}\n", "x".repeat(999)).repeat(4000));
        client.write_all(flood.as_bytes()).unwrap();
        sim.advance(5 * SECOND);
        assert!(client.sock.unread() > flood.len() / 2);
        assert_eq!(sim.paused()[0].pauses[0].reason, Reason::Output);
        assert_eq!(exchange(secure(&sim, seed), "served\n"), "served\n");
        assert!(exchange(client, "") == flood);
    }
}

#[test]
fn plaintext_held_during_a_pause_arrives_with_no_more_traffic() {
    for seed in sim::seeds(10) {
        let sim = Sim::new(seed);
        let server = script(|on, cx| match on {
            On::Started | On::Line("pause") => {
                cx.pause_reading();
                cx.after(SECOND, String::new());
            }
            On::Message(_) => cx.resume_reading(),
            _ => echo(on, cx),
        });
        sim.listen(listen(), server).unwrap();
        let (mut client, mut reply) = (secure(&sim, seed), [0; 4]);
        client.write_all(b"a\npause\nb\n").unwrap();
        client.read_exact(&mut reply).unwrap();
        assert_eq!((&reply, sim.elapsed().as_secs()), (b"a\nb\n", 2));
    }
}

#[test]
fn two_of_our_ends_stream_at_each_other() {
    for seed in sim::seeds(4) {
        let (sim, mut lines) = (Sim::new(seed), 0);
        let (both, exits) = noting_exits(move |on, cx| match on {
            On::Started => (0..2000).for_each(|n| cx.write(format!("{n:999}"))),
            On::Line(line) => {
                assert_eq!(line.trim().parse(), Ok(lines));
                lines += 1;
                if lines == 2000 {
                    cx.close();
                }
            }
            _ => {}
        });
        sim.listen(listen(), both.clone()).unwrap();
        sim.connect(connect(seed), both).unwrap();
        sim.until(|| exits.count() == 2);
        assert!(matches!(exits.all()[..], [Exit::Stopped, Exit::Stopped]), "{:?}", exits.all());
    }
}

#[test]
fn starttls_takes_a_hello_that_was_pipelined_behind_the_command() {
    for seed in sim::seeds(20) {
        let sim = Sim::new(seed);
        sim.listen(AT, script(starttls_server)).unwrap();
        let mut client = secure(&sim, seed);
        client.sock.send("plain\nSTARTTLS\n");
        client.conn.write_tls(&mut client.sock).unwrap();
        assert_eq!([client.sock.line(), client.sock.line()], ["plain", "STARTTLS"]);
        assert_eq!(exchange(client, "secret\n"), "secret\n");
    }
}

#[test]
fn starttls_never_delivers_plaintext_that_was_pipelined_behind_the_command() {
    for seed in sim::seeds(20) {
        let (sim, (server, exits)) = (Sim::new(seed), noting_exits(starttls_server));
        sim.listen(AT, server).unwrap();
        let (mut client, mut reply) = (sim.client(AT).unwrap(), Vec::new());
        client.send("STARTTLS\nsmuggled\n");
        client.read_to_end(&mut reply).unwrap();
        assert_matches!(reply.strip_prefix(b"STARTTLS\n"), Some([ALERT_RECORD, _, _, 0, 2, _, _]));
        sim.until(|| exits.count() == 1);
        assert_eq!(io_kind(&exits.all()[0]), ErrorKind::InvalidData);
    }
}

#[test]
fn our_client_can_starttls_write_and_close_in_one_callback() {
    for seed in sim::seeds(20) {
        let (sim, (lines, note)) = (Sim::new(seed), Notes::pair());
        let server = script(move |on, cx| {
            if let On::Line(line) = on {
                note.add((line.to_owned(), cx.stage::<Tls>().is_some()));
            }
            starttls_server(on, cx);
        });
        sim.listen(AT, server).unwrap();
        let client = script(move |on, cx| match on {
            On::Started => cx.write("STARTTLS"),
            On::Line(_) => {
                cx.add_stage(client_stage(seed, "localhost"));
                cx.write("secret");
                cx.close();
            }
            _ => {}
        });
        let exit = sim.join(&sim.connect(AT, client).unwrap(), 60 * SECOND);
        assert_matches!(exit, Ok(Exit::Stopped));
        assert_eq!(lines.all(), [("STARTTLS".into(), false), ("secret".into(), true)]);
    }
}

#[test]
fn a_reconnecting_client_shakes_hands_afresh() {
    for seed in sim::seeds(4) {
        let (sim, (lines, note)) = (Sim::new(seed), Notes::pair());
        let server = script(move |on, cx| {
            if let On::Line(line) = on {
                note.add(line.to_owned());
                cx.abort();
            }
        });
        sim.listen(listen(), server).unwrap();
        let client =
            sim.connect_supervised(connect(seed), Backoff::reconnect(), script(echo)).unwrap();
        for line in ["one", "two", "three"] {
            client.send(line.into()).unwrap();
            sim.advance(SECOND);
        }
        assert_eq!(lines.all(), ["one", "two", "three"]);
    }
}

#[test]
fn shutdown_sends_close_notify_and_does_not_wait_for_a_silent_handshake() {
    let mut sim = Sim::new(1);
    sim.listen(listen(), script(echo)).unwrap();
    let (mut client, _silent, mut reply) = (secure(&sim, 1), sim.client(AT), String::new());
    client.write_all(b"hi\n").unwrap();
    sim.settle();
    assert!(sim.shutdown().is_clean() && sim.elapsed() < SECOND);
    client.read_to_string(&mut reply).unwrap();
    assert_eq!(reply, "hi\n");
}

struct Adder;

impl Connection for Adder {
    type Codec = Json<Vec<u32>, Logged<Lines>>;
    type Message = !;

    fn codec(&self) -> Self::Codec {
        Json::new(Logged::new("frames", Lines::with_limit(20)))
    }

    fn frame(&mut self, terms: Frame<Self>, cx: &mut Context<Self>) {
        cx.write(terms.ok().map(|terms| terms.iter().sum::<u32>()));
    }

    fn message(&mut self, _: !, _: &mut Context<Self>) {}
}

#[test]
fn tls_framing_and_json_stack_with_logging_at_each_depth() {
    logs::capture();
    let sim = Sim::new(1);
    sim.set_faults(sim::Faults::NONE);
    let pipeline = Listen::new(AT).stage(|| Log::new("wire"));
    let pipeline = pipeline.stage(|| Tls::server(server_config())).stage(|| Log::new("plain"));
    sim.listen(pipeline, || Adder).unwrap();
    let request = format!("[1000,337]\n\x1b[2J\n{}", "x".repeat(1000));
    assert_eq!(exchange(secure(&sim, 1), &request), "1337\nnull\n");

    let logged = |event, label, text| {
        logs::with(&format!("{event} label=\"{label}\"")).iter().any(|line| line.contains(text))
    };
    assert!(logged("read", "wire", r"bytes=\x16\x03") && !logged("read", "wire", "[1000,337]"));
    assert!(logged("read", "plain", r"length=1016 bytes=[1000,337]\n\x1b[2J\nxx"));
    assert!(logged("wrote", "plain", r"bytes=1337\n"));
    assert!(logged("decoded", "frames", r"length=11 bytes=[1000,337]\n"));
    assert!(logged("encoded", "frames", r"bytes=null\n"));
    assert!(logged("refused", "frames", "limit of 20 bytes"));
    assert!(logs::with(&"x".repeat(257)).is_empty());
}

#[test]
fn a_relay_ends_tls_on_one_side_and_begins_it_on_the_other() {
    for seed in sim::seeds(10) {
        let (sim, config) = (Sim::new(seed), server_config());
        let upstream = Listen::new("127.0.0.1:8443").stage(move || Tls::server(config.clone()));
        sim.listen(upstream, script(echo)).unwrap();
        let to = Connect::new("127.0.0.1:8443").stage(move || client_stage(seed, "localhost"));
        sim.listen(listen(), move || Relay::to(to.clone())).unwrap();
        let request = format!("a\n{}\nb\n", "x".repeat(200_000));
        assert!(exchange(secure(&sim, seed), &request) == request);
    }
}

#[test]
fn accepted_early_data_is_the_start_of_the_stream() {
    let sim = Sim::new(1);
    let (mut server, mut client) = ((*server_config()).clone(), (*client_config(1)).clone());
    (server.max_early_data_size, client.enable_early_data) = (1024, true);
    let (server, client) = (Arc::new(server), Arc::new(client));
    sim.listen(Listen::new(AT).stage(move || Tls::server(server.clone())), script(echo)).unwrap();
    let session =
        || ClientConnection::new(client.clone(), "localhost".try_into().unwrap()).unwrap();
    assert_eq!(exchange(StreamOwned::new(session(), sim.client(AT).unwrap()), "a\n"), "a\n");

    let mut resumed = session();
    resumed.early_data().unwrap().write_all(b"early\nha").unwrap();
    let mut resumed = StreamOwned::new(resumed, sim.client(AT).unwrap());
    resumed.write_all(b"lf\n").unwrap();
    assert!(resumed.conn.is_early_data_accepted());
    assert_eq!(exchange(resumed, "late\n"), "early\nhalf\nlate\n");
}

#[test]
fn client_that_writes_after_a_failed_handshake_reads_the_alert() {
    for seed in sim::seeds(10) {
        let (sim, (server, exits)) = (Sim::new(seed), noting_exits(echo));
        let listener = sim.listen(listen(), server).unwrap();
        let config = ClientConfig::builder().with_root_certificates(SERVER.roots());
        let config = config.with_no_client_auth().into();
        let session = ClientConnection::new(config, "localhost".try_into().unwrap()).unwrap();
        let mut client = StreamOwned::new(session, sim.client(AT).unwrap());
        client.conn.complete_io(&mut client.sock).unwrap();
        sim.advance(SECOND);
        client.sock.send(vec![0; 500_000]);
        sim.advance(SECOND / 2);
        assert_eq!(client.sock.unread(), 0, "the server discards input");
        let error = client.read(&mut [0]).unwrap_err();
        assert!(error.to_string().contains("CertificateRequired"), "{error}");

        sim.until(|| exits.count() == 1);
        assert!(sim.elapsed() < sim.limits().linger + SECOND);
        assert_eq!(io_kind(&exits.all()[0]), ErrorKind::InvalidData);
        assert_eq!(listener.snapshot().failed_handshakes, 1);
    }
}

/// Runs `disconnect` with a client on a real socket, and returns the server's exit. The server's
/// loop is blocked until the latch is opened.
fn get_exit_after(
    has_exchange: bool,
    disconnect: impl FnOnce(StreamOwned<ClientConnection, TcpStream>, &Latch),
) -> Exit {
    let (server, exits) = noting_exits(|on, cx| match on {
        On::Line("quit") => cx.close(),
        On::Line("log") => {}
        _ => echo(on, cx),
    });
    let runtime = Runtime::builder().loops(1).build().unwrap();
    let listen = Listen::new("127.0.0.1:0").stage(|| Tls::server(server_config()));
    let listener = runtime.listen(listen, server).unwrap();
    let session = ClientConnection::new(client_config(1), "localhost".try_into().unwrap()).unwrap();
    let mut client = StreamOwned::new(session, Client::connect(listener.address()).0.into_inner());
    client.conn.complete_io(&mut client.sock).unwrap();
    if has_exchange {
        client.write_all(b"ping\n").unwrap();
        client.read_exact(&mut [0; 5]).unwrap();
    } else {
        // The session tickets stay unread.
        client.sock.peek(&mut [0]).unwrap();
    }
    let latch = Latch::block(&runtime);
    disconnect(client, &latch);
    latch.open();
    wait_until("the connection ends", || exits.count() == 1);
    exits.all().remove(0)
}

fn send_and_close(mut client: StreamOwned<ClientConnection, TcpStream>, request: &str) {
    client.conn.writer().write_all(request.as_bytes()).unwrap();
    client.conn.send_close_notify();
    while client.conn.write_tls(&mut client.sock).unwrap() > 0 {}
}

#[test]
fn reset_caused_by_close_notify_or_session_tickets_is_a_clean_exit() {
    for has_exchange in [true, false] {
        let exit = get_exit_after(has_exchange, |client, _| send_and_close(client, "quit\n"));
        assert_matches!(exit, Exit::Stopped);
        let exit = get_exit_after(has_exchange, |client, _| send_and_close(client, "log\n"));
        assert_matches!(exit, Exit::PeerClosed);
    }
}

#[test]
fn client_that_closes_with_close_notify_unread_is_a_clean_exit() {
    let exit = get_exit_after(true, |mut client, latch| {
        client.write_all(b"quit\n").unwrap();
        latch.open();
        client.sock.peek(&mut [0]).unwrap();
        send_and_close(client, "");
    });
    assert_matches!(exit, Exit::Stopped);
}

#[test]
#[cfg(target_os = "linux")]
fn reset_that_loses_a_reply_or_truncates_input_is_an_error() {
    assert_matches!(
        get_exit_after(true, |client, _| send_and_close(client, "lost\n")),
        Exit::Io(_)
    );
    let exit = get_exit_after(false, |client, _| drop(client));
    assert_eq!(io_kind(&exit), ErrorKind::ConnectionReset);
}
