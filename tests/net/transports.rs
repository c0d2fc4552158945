//! Outbound connections, Unix and UDP sockets, and listeners.

use std::assert_matches;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::Duration;

use pinloop::sim::{self, Sim};
use pinloop::{
    Actor, Address, Context, Error, Exit, Limits, Listen, Runtime, SocketOptions, UdpActor,
};
use socket2::{Domain, Socket, Type};

use crate::common::script::{Notes, On, echo, io_kind, noting_exits, script};
use crate::common::{Client, Example, TEST_TIMEOUT, wait_until};

const ANY_PORT: &str = "127.0.0.1:0";

/// A port that stays ours, and refuses until it is told to listen.
fn reserved_port() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&ANY_PORT.parse::<SocketAddr>().unwrap().into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

fn socket_path(name: &str) -> PathBuf {
    std::env::temp_dir().join(format!("pinloop-{}-{name}.sock", std::process::id()))
}

#[track_caller]
fn assert_echoes(mut stream: impl Read + Write) {
    let mut reply = [0; 3];
    stream.write_all(b"hi\n").unwrap();
    stream.read_exact(&mut reply).unwrap();
    assert_eq!(&reply, b"hi\n");
}

#[test]
fn a_client_connects_by_name_on_the_chosen_loop_and_its_early_mail_waits() {
    let runtime = Runtime::builder().loops(1).extra_loops("out", 1).build().unwrap();
    let server = TcpListener::bind(ANY_PORT).unwrap();
    let name = format!("localhost:{}", server.local_addr().unwrap().port());
    let client = script(|on, cx| match on {
        On::Started => cx.write(std::thread::current().name().unwrap()),
        _ => echo(on, cx),
    });
    let client = runtime.named("out").unwrap().connect(name, client).unwrap();
    client.send("early".into()).unwrap();

    let mut peer = Client::over(server.accept().unwrap().0);
    assert_eq!([peer.line(), peer.line()], ["out-0", "early"]);
    drop(peer);
    assert_matches!(client.join(TEST_TIMEOUT), Ok(Exit::PeerClosed));
}

#[test]
fn a_closed_port_refuses_and_the_actor_is_never_started() {
    let (runtime, (_port, address)) = (Runtime::new().unwrap(), reserved_port());
    let (client, exits) = noting_exits(|on, _| panic!("called with {on:?}"));
    let exit = runtime.connect(address, client).unwrap().join(TEST_TIMEOUT).unwrap();
    assert_eq!(io_kind(&exit), ErrorKind::ConnectionRefused);
    assert!(exit.to_string().contains(&address.to_string()), "{exit}");
    assert_eq!(exits.count(), 1);
}

#[test]
fn a_listener_that_never_accepts_times_out() {
    let (port, address) = reserved_port();
    port.listen(0).unwrap();
    // The kernel shakes hands by itself until the backlog is full.
    let fill = || TcpStream::connect_timeout(&address, Duration::from_millis(200)).ok();
    let _backlog: Vec<_> = std::iter::from_fn(fill).collect();

    let mut limits = Limits::default();
    limits.handshake = Duration::from_millis(100);
    let runtime = Runtime::builder().limits(limits).build().unwrap();
    let exit = runtime.connect(address, script(echo)).unwrap().join(TEST_TIMEOUT).unwrap();
    assert_eq!(io_kind(&exit), ErrorKind::TimedOut);
}

#[test]
fn a_name_falls_back_past_addresses_that_refuse_or_stay_silent() {
    for seed in sim::seeds(20) {
        let sim = Sim::new(seed);
        let [refusing, silent, open] = [1, 2, 3].map(|n| SocketAddr::from(([127, 0, 0, n], 5432)));
        sim.black_hole(silent);
        sim.add_name("db:5432", [refusing, silent, open]);
        let server = sim.server(open).unwrap();
        sim.connect("db:5432", script(echo)).unwrap().send("hello".into()).unwrap();
        assert_eq!(server.accept().line(), "hello");
        assert!(sim.elapsed() < Limits::default().handshake);

        let unknown = sim.connect("nowhere:1", script(echo)).unwrap();
        let exit = sim.join(&unknown, TEST_TIMEOUT).unwrap();
        assert!(exit.to_string().starts_with("cannot connect to nowhere:1"), "{exit}");
    }
}

#[test]
fn stopping_a_client_that_is_still_connecting_delivers_its_mail_first() {
    for seed in sim::seeds(20) {
        let sim = Sim::new(seed);
        let server = sim.server(ANY_PORT).unwrap();
        let client = sim.connect(server.address(), script(echo)).unwrap();
        client.send("last words".into()).unwrap();
        client.stop();
        assert_eq!(server.accept().rest().unwrap(), b"last words\n");
    }
}

#[test]
fn a_unix_socket_replaces_a_stale_file_serves_both_ways_and_removes_its_file() {
    let (runtime, path) = (Runtime::new().unwrap(), socket_path("serve"));
    drop(UnixListener::bind(&path).unwrap());
    // A process that another test is starting may have the socket open for a moment.
    wait_until("the file is stale", || UnixStream::connect(&path).is_err());
    let listener = runtime.listen(format!("unix:{}", path.display()), script(echo)).unwrap();
    assert_eq!(listener.address(), &Address::Unix(path.clone()));
    assert_matches!(runtime.listen(&*path, script(echo)), Err(Error::Bind { .. }));
    assert_echoes(UnixStream::connect(&path).unwrap());

    let client = script(|on, cx| match on {
        On::Started => cx.write("ping"),
        On::Line("ping") => cx.close(),
        _ => {}
    });
    assert_matches!(runtime.connect(&*path, client).unwrap().join(TEST_TIMEOUT), Ok(Exit::Stopped));
    listener.close();
    listener.join(TEST_TIMEOUT).unwrap();
    assert!(!path.exists());
}

#[test]
fn a_file_that_is_not_a_socket_is_left_alone() {
    let (runtime, path) = (Runtime::new().unwrap(), socket_path("plain"));
    std::fs::write(&path, "precious").unwrap();
    assert_matches!(runtime.listen(&*path, script(echo)), Err(Error::Bind { .. }));
    assert_eq!(std::fs::read(&path).unwrap(), b"precious");
    std::fs::remove_file(path).unwrap();
}

#[test]
fn an_adopted_listener_serves_its_backlog() {
    let (runtime, tcp) = (Runtime::new().unwrap(), TcpListener::bind(ANY_PORT).unwrap());
    let waiting = Client::connect(tcp.local_addr().unwrap());
    runtime.listen(Listen::adopt(tcp), script(echo)).unwrap();
    assert_echoes(waiting.stream());

    let path = socket_path("adopt");
    runtime.listen(Listen::adopt(UnixListener::bind(&path).unwrap()), script(echo)).unwrap();
    assert_echoes(UnixStream::connect(&path).unwrap());
    std::fs::remove_file(path).unwrap();

    if cfg!(target_os = "linux") {
        let error = runtime.listen(Listen::adopt(reserved_port().0), script(echo)).unwrap_err();
        assert!(error.to_string().ends_with("not listening"), "{error}");
    }
}

#[test]
fn closing_one_listener_leaves_its_connections_and_other_listeners() {
    let sim = Sim::new(1);
    let [closed, open] = [(); 2].map(|()| sim.listen(ANY_PORT, script(echo)).unwrap());
    let mut served = sim.client(closed.address()).unwrap();
    assert_echoes(&mut served);
    closed.close();
    sim.settle();

    assert_eq!(sim.client(closed.address()).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    assert_echoes(served);
    assert_echoes(sim.client(open.address()).unwrap());
    sim.listen(closed.address(), script(echo)).unwrap();
    assert_echoes(sim.client(closed.address()).unwrap());
}

/// Answers each datagram from the pool, and sends each message.
struct Shouter(Notes<Result<(), ErrorKind>>);

impl Actor for Shouter {
    type Message = (Vec<u8>, SocketAddr);

    fn message(&mut self, (bytes, to): Self::Message, cx: &mut Context<Self>) {
        self.0.add(cx.send_to(&bytes, to).map_err(|error| error.kind()));
    }
}

impl UdpActor for Shouter {
    fn datagram(&mut self, bytes: &[u8], from: SocketAddr, cx: &mut Context<Self>) {
        let bytes = bytes.to_vec();
        let shout = move || {
            sim::spend(Duration::from_millis(1));
            bytes.to_ascii_uppercase()
        };
        cx.offload_then(shout, move |me, loud, cx| me.message((loud.unwrap(), from), cx));
    }
}

#[test]
fn a_udp_actor_outlives_a_datagram_that_is_too_long_or_that_nobody_receives() {
    let (runtime, (sends, note)) = (Runtime::new().unwrap(), Notes::pair());
    let (actor, _) =
        runtime.bind_udp(ANY_PORT, SocketOptions::default(), || Shouter(note)).unwrap();
    let [peer, deaf] = [(); 2].map(|()| UdpSocket::bind(ANY_PORT).unwrap());
    // Connected elsewhere, so that the kernel answers "port unreachable".
    deaf.connect(peer.local_addr().unwrap()).unwrap();
    actor.send((vec![0; 70_000], peer.local_addr().unwrap())).unwrap();
    actor.send((vec![1], deaf.local_addr().unwrap())).unwrap();
    actor.send((vec![2], peer.local_addr().unwrap())).unwrap();

    let mut buffer = [0; 8];
    peer.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    assert_eq!((peer.recv(&mut buffer).unwrap(), buffer[0]), (1, 2));
    actor.stop();
    assert_matches!(actor.join(TEST_TIMEOUT), Ok(Exit::Stopped));
    assert_matches!(sends.all()[..], [Err(_), Ok(()), Ok(())]);
}

#[test]
fn a_udp_actor_is_paused_by_its_jobs_and_then_reads_the_rest() {
    for seed in sim::seeds(5) {
        let (sim, (_, note)) = (Sim::new(seed), Notes::pair());
        let (actor, at) =
            sim.bind_udp(ANY_PORT, SocketOptions::default(), || Shouter(note)).unwrap();
        let peer = sim.udp(ANY_PORT).unwrap();
        (0..200).for_each(|n| peer.send_to(format!("n{n}"), &at).unwrap());
        sim.until(|| !actor.pauses().is_empty());
        (0..200).for_each(|n| assert_eq!(peer.receive().0, format!("N{n}").as_bytes()));
    }
}

#[test]
fn udp_echo_returns_datagrams_of_any_size() {
    let mut example = Example::start("udp_echo", &[]);
    let (socket, mut buffer) = (UdpSocket::bind(ANY_PORT).unwrap(), vec![0; 70_000]);
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    for length in [0, 1, 1500, 65_507] {
        let datagram: Vec<_> = (0..length).map(|n| n as u8).collect();
        socket.send_to(&datagram, &example.address).unwrap();
        let length = socket.recv(&mut buffer).unwrap();
        assert!(buffer[..length] == datagram);
    }
    example.signal("TERM");
    assert!(example.wait().success());
}
