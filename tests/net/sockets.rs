//! Hooks on sockets, adopted sockets, and what real kernels do that the simulator does not.

use std::io::{self, BufRead, BufReader, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use pinloop::socket2::{Domain, SockAddr, SockRef, Socket, Type};
use pinloop::{
    Actor, Address, Bind, Connect, Context, Listen, Listener, Runtime, SocketOptions, UdpActor,
};

use crate::common::fixtures::Latch;
use crate::common::script::{Notes, On, Script, echo, io_kind, script};
use crate::common::{Client, TEST_TIMEOUT, wait_until};

const ANY_PORT: &str = "127.0.0.1:0";

fn runtime() -> Runtime {
    Runtime::builder().loops(1).build().unwrap()
}

fn socket_path(name: &str) -> PathBuf {
    std::env::temp_dir().join(format!("pinloop-{}-{name}.sock", std::process::id()))
}

/// A connection that begins by writing what `look` says of its socket.
fn reporting(look: fn(&Socket) -> String) -> impl Fn() -> Script + Clone + Send + Sync {
    script(move |on, cx| {
        if let On::Started = on {
            cx.write(look(&SockRef::from(&cx.socket().unwrap())));
        }
    })
}

fn saying(text: &'static str) -> impl Fn() -> Script + Send + Sync {
    script(move |on, cx| matches!(on, On::Started).then(|| cx.write(text)).unwrap_or_default())
}

fn first_line(stream: UnixStream) -> String {
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    BufReader::new(stream).lines().next().unwrap().unwrap()
}

fn greeting(path: &Path) -> String {
    first_line(UnixStream::connect(path).unwrap())
}

fn close(listener: &Listener) {
    listener.close();
    listener.join(TEST_TIMEOUT).unwrap();
}

/// A TCP listener that leaves new clients unanswered, until those returned are accepted.
fn congested() -> (TcpListener, Vec<TcpStream>) {
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    SockRef::from(&listener).listen(0).unwrap();
    let address = listener.local_addr().unwrap();
    let fill = || TcpStream::connect_timeout(&address, Duration::from_millis(200)).ok();
    (listener, std::iter::from_fn(fill).collect())
}

#[test]
fn a_listener_leaves_a_unix_path_that_a_successor_has_taken() {
    let (runtime, path, spare) = (runtime(), socket_path("taken"), socket_path("spare"));
    let old = runtime.listen(&*path, saying("old")).unwrap();
    runtime.listen(&*spare, saying("new")).unwrap();
    std::fs::rename(&spare, &path).unwrap();
    close(&old);
    assert_eq!(greeting(&path), "new");
    std::fs::remove_file(path).unwrap();
}

#[test]
fn a_descriptor_keeps_the_backlog_and_the_unix_path_for_a_successor() {
    let (runtime, path) = (runtime(), socket_path("handover"));
    let old = runtime.listen(&*path, saying("old")).unwrap();
    let descriptor = old.descriptor().unwrap();
    close(&old);
    assert_eq!(old.descriptor().unwrap_err().to_string(), "the listener has closed");
    let waiting = UnixStream::connect(&path).unwrap();
    runtime.listen(Listen::adopt(descriptor), saying("new")).unwrap();
    assert_eq!([first_line(waiting), greeting(&path)], ["new", "new"]);
    std::fs::remove_file(path).unwrap();
}

#[test]
fn duplicates_of_a_closed_listener_can_be_adopted_again_and_again() {
    let (runtime, original) = (runtime(), TcpListener::bind(ANY_PORT).unwrap());
    // Most of them get the number of an earlier one.
    for _ in 0..20 {
        let adopted = Listen::adopt(original.try_clone().unwrap());
        let listener = runtime.listen(adopted, saying("hi")).unwrap();
        assert_eq!(Client::connect(listener.address()).line(), "hi");
        close(&listener);
    }
}

#[test]
fn every_client_gets_the_listeners_options() {
    let options = SocketOptions::default().receive_buffer(8192);
    let expected = {
        let model = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        model.set_recv_buffer_size(8192).and_then(|()| model.recv_buffer_size()).unwrap()
    };
    let tcp = reporting(|it| {
        let all =
            (it.tcp_nodelay(), it.keepalive(), it.tcp_keepalive_time(), it.recv_buffer_size());
        format!("{all:?}")
    });
    let (runtime, socket) = (runtime(), TcpListener::bind(ANY_PORT).unwrap());
    let mut queued = Client::connect(socket.local_addr().unwrap());
    let adopted = runtime.listen(Listen::adopt(socket).options(options), tcp.clone()).unwrap();
    let bound = runtime.listen(Listen::new(ANY_PORT).options(options), tcp).unwrap();
    let all = format!("(Ok(true), Ok(true), Ok(60s), Ok({expected}))");
    assert_eq!(queued.line(), all);
    assert_eq!([adopted, bound].map(|it| Client::connect(it.address()).line()), [&*all; 2]);

    let (path, unix) =
        (socket_path("options"), reporting(|it| it.recv_buffer_size().unwrap().to_string()));
    runtime.listen(Listen::new(&*path).options(options), unix).unwrap();
    assert_eq!(greeting(&path), expected.to_string());
}

#[test]
#[cfg(target_os = "linux")]
fn a_hook_sets_a_source_address_or_any_option() {
    let (runtime, server) = (runtime(), TcpListener::bind(ANY_PORT).unwrap());
    let source = SocketAddr::from(([127, 0, 0, 2], 0));
    let to = Connect::new(server.local_addr().unwrap()).prepare(move |it| it.bind(&source.into()));
    runtime.connect(to, script(echo)).unwrap();
    assert_eq!(server.accept().unwrap().1.ip(), source.ip());

    let timeout = Some(Duration::from_secs(7));
    let on = Listen::new(ANY_PORT).prepare(move |it| it.set_tcp_user_timeout(timeout));
    let report = reporting(|it| format!("{:?}", it.tcp_user_timeout().unwrap()));
    assert_eq!(Client::connect(runtime.listen(on, report).unwrap().address()).line(), "Some(7s)");
}

#[test]
fn a_hook_that_fails_is_the_error() {
    let (runtime, fail) = (runtime(), |_: &Socket| Err(io::Error::other("no such device")));
    let error = runtime.listen(Listen::new(ANY_PORT).prepare(fail), script(echo)).unwrap_err();
    assert_eq!(error.to_string(), "cannot bind 127.0.0.1:0: no such device");
    let client = runtime.connect(Connect::new("127.0.0.1:1").prepare(fail), script(echo)).unwrap();
    let exit = client.join(TEST_TIMEOUT).unwrap();
    assert_eq!(exit.to_string(), "cannot connect to 127.0.0.1:1: no such device");
}

#[test]
#[cfg(target_os = "linux")]
fn an_adopted_stream_is_served_and_shows_its_peers_credentials() {
    use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

    let (runtime, (ours, theirs)) = (runtime(), UnixStream::pair().unwrap());
    let report = reporting(|it| getsockopt(it, PeerCredentials).unwrap().pid().to_string());
    let adopted = Connect::adopt(ours);
    runtime.connect(adopted.clone(), report).unwrap();
    assert_eq!(first_line(theirs), std::process::id().to_string());

    let failure =
        |to| runtime.connect(to, script(echo)).unwrap().join(TEST_TIMEOUT).unwrap().to_string();
    assert!(failure(adopted).ends_with("used before"));
    assert!(failure(Connect::adopt(UdpSocket::bind(ANY_PORT).unwrap())).ends_with("not a stream"));
    assert!(
        failure(Connect::adopt(TcpListener::bind(ANY_PORT).unwrap())).contains("not connected")
    );
}

#[test]
fn the_peers_address_is_known_after_a_reset() {
    let (runtime, (peers, note)) = (runtime(), Notes::pair());
    let server = script(move |on, cx| match on {
        On::Started => cx.write("hi"),
        On::Stopped(why) => note.add((io_kind(why), cx.peer_address().ok())),
        _ => {}
    });
    let mut client = Client::connect(runtime.listen(ANY_PORT, server).unwrap().address());
    let address = Address::from(client.stream().local_addr().unwrap());
    client.line();
    SockRef::from(client.stream()).set_linger(Some(Duration::ZERO)).unwrap();
    drop(client);
    wait_until("it has stopped", || peers.count() == 1);
    assert_eq!(peers.all(), [(ErrorKind::ConnectionReset, Some(address))]);
}

#[test]
fn a_socket_that_connects_to_itself_is_refused_and_frees_the_port() {
    let (runtime, reserved) = (runtime(), Socket::new(Domain::IPV4, Type::STREAM, None).unwrap());
    reserved.set_reuse_address(true).unwrap();
    reserved.bind(&ANY_PORT.parse::<SocketAddr>().unwrap().into()).unwrap();
    let address = reserved.local_addr().unwrap().as_socket().unwrap();
    let to_itself = Connect::new(address)
        .prepare(move |it| it.set_reuse_address(true).and_then(|()| it.bind(&address.into())));
    let exit = runtime.connect(to_itself, script(echo)).unwrap().join(TEST_TIMEOUT).unwrap();
    assert_eq!(io_kind(&exit), ErrorKind::ConnectionRefused);
    reserved.listen(1).unwrap();
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_unix_backlog_is_tried_again_until_the_deadline() {
    let (runtime, path) = (runtime(), socket_path("backlog"));
    let server = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
    server.bind(&SockAddr::unix(&path).unwrap()).and_then(|()| server.listen(0)).unwrap();
    (0..5).for_each(|_| drop(runtime.connect(&*path, saying("hi")).unwrap()));

    let limits = runtime.limits().handshake(Duration::from_millis(20));
    let hasty = runtime.with_limits(limits).unwrap().connect(&*path, script(echo)).unwrap();
    assert_eq!(io_kind(&hasty.join(TEST_TIMEOUT).unwrap()), ErrorKind::TimedOut);

    let server = UnixListener::from(server);
    (0..5).for_each(|_| assert_eq!(first_line(server.accept().unwrap().0), "hi"));
    std::fs::remove_file(path).unwrap();
}

#[test]
fn a_slow_address_is_not_given_up_for_the_many_that_follow_it() {
    let [(slow, queued), (silent, _queued)] = [(); 2].map(|()| congested());
    let mut addresses = vec![silent.local_addr().unwrap(); 40];
    addresses[0] = slow.local_addr().unwrap();
    let resolve =
        move |name: &str| Ok(addresses.iter().copied().filter(|_| name == "db:1").collect());
    let runtime = Runtime::builder().loops(1).resolver(resolve).build().unwrap();
    let (attempts, note) = Notes::pair();
    let to = Connect::new("db:1").prepare(move |_| {
        note.add(());
        Ok(())
    });
    runtime.connect(to, saying("hi")).unwrap();
    wait_until("the next address is tried", || attempts.count() > 1);
    queued.iter().for_each(|_| drop(slow.accept().unwrap()));
    SockRef::from(&slow).set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    assert_eq!(Client::over(slow.accept().unwrap().0).line(), "hi");

    let exit = runtime.connect("other:1", script(echo)).unwrap().join(TEST_TIMEOUT).unwrap();
    assert_eq!(exit.to_string(), "cannot connect to other:1: the name has no address");
}

#[test]
fn an_ipv6_socket_takes_ipv4_too_unless_a_hook_says_otherwise() {
    // Some containers have no IPv6.
    if TcpListener::bind("[::1]:0").is_err() {
        return;
    }
    let (runtime, mapped) = (runtime(), || Listen::new("[::ffff:127.0.0.1]:0"));
    let port =
        runtime.listen(mapped(), saying("hi")).unwrap().address().socket_addr().unwrap().port();
    assert_eq!(Client::connect(("127.0.0.1", port)).line(), "hi");
    assert!(runtime.listen(mapped().prepare(|it| it.set_only_v6(true)), saying("hi")).is_err());
}

/// Answers each datagram from a job, with its socket's time to live.
struct Answerer;

impl Actor for Answerer {
    type Message = !;

    fn message(&mut self, _: !, _: &mut Context<Self>) {}
}

impl UdpActor for Answerer {
    fn datagram(&mut self, _: &[u8], from: SocketAddr, cx: &mut Context<Self>) {
        let ttl = SockRef::from(&cx.udp_socket().unwrap()).ttl_v4().unwrap() as u8;
        cx.offload_then(|| (), move |_, _, cx| cx.send_to(&[ttl], from).unwrap());
    }
}

fn answerer(runtime: &Runtime, on: Bind) -> SocketAddr {
    let bound = runtime.bind_udp(on, SocketOptions::default(), || Answerer);
    bound.unwrap().1.socket_addr().unwrap()
}

fn ask(to: SocketAddr) -> UdpSocket {
    let client = UdpSocket::bind(ANY_PORT).unwrap();
    client.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    client.set_broadcast(true).and_then(|()| client.send_to(b"?", to)).unwrap();
    client
}

#[test]
fn a_udp_socket_can_be_prepared_or_adopted() {
    let (runtime, socket) = (runtime(), UdpSocket::bind(ANY_PORT).unwrap());
    socket.set_ttl(7).unwrap();
    for on in [Bind::adopt(socket), Bind::new(ANY_PORT).prepare(|it| it.set_ttl_v4(7))] {
        let mut answer = [0];
        ask(answerer(&runtime, on)).recv(&mut answer).unwrap();
        assert_eq!(answer, [7]);
    }
    let stream = Bind::adopt(TcpListener::bind(ANY_PORT).unwrap());
    let error = runtime.bind_udp(stream, SocketOptions::default(), || Answerer).unwrap_err();
    assert_eq!(error.to_string(), "cannot bind the adopted socket: it is not a UDP socket");
}

#[test]
#[cfg(target_os = "linux")]
fn a_wildcard_udp_socket_answers_from_the_address_that_was_asked() {
    let runtime = runtime();
    let v6 = UdpSocket::bind("[::1]:0").is_ok().then_some("[::]:0");
    for wildcard in ["0.0.0.0:0"].into_iter().chain(v6) {
        let on = Bind::new(wildcard).prepare(|it| it.bind_device(Some(b"lo")));
        let port = answerer(&runtime, on).port();
        let at = |ip: [u8; 4]| SocketAddr::from((ip, port));
        let asked = [[127, 0, 0, 2], [127, 0, 0, 3], [127, 255, 255, 255]].map(at).map(ask);
        let sources = asked.map(|client| client.recv_from(&mut [0]).unwrap().1);
        assert_eq!(sources, [[127, 0, 0, 2], [127, 0, 0, 3], [127, 0, 0, 1]].map(at));
    }
}

#[test]
fn slow_names_delay_no_other_name_and_lookups_of_one_name_are_shared() {
    let server = TcpListener::bind(ANY_PORT).unwrap();
    let (address, latch) = (server.local_addr().unwrap(), Latch::default());
    let ((lookups, notes), blocker) = (Notes::pair(), latch.clone());
    let resolve = move |name: &str| {
        notes.add(name.to_owned());
        if name.starts_with("slow") {
            blocker.wait();
            return Err(io::Error::other("no name server"));
        }
        Ok(vec![address])
    };
    let limits = pinloop::Limits::default().handshake(TEST_TIMEOUT);
    let runtime = Runtime::builder().loops(1).limits(limits).resolver(resolve).build().unwrap();
    let connect = |name: String| runtime.connect(name, saying("hi")).unwrap();
    let slow: Vec<_> = (0..60).map(|index| connect(format!("slow-{}:1", index % 20))).collect();
    for _ in 0..2 {
        connect("healthy:1".into());
        assert_eq!(Client::over(server.accept().unwrap().0).line(), "hi");
    }
    latch.open();
    for connection in slow {
        assert!(connection.join(TEST_TIMEOUT).unwrap().to_string().ends_with("no name server"));
    }
    assert_eq!(lookups.count(), 20 + 2, "a completed lookup is not cached");
}

#[test]
#[cfg(target_os = "linux")]
fn options_above_the_kernels_maximum_are_clamped() {
    let options = SocketOptions::default().keepalive(Some(Duration::MAX)).send_buffer(1 << 32);
    let report = reporting(|socket| {
        let is_large = socket.send_buffer_size().unwrap() > 100_000;
        format!("{:?} {is_large}", socket.tcp_keepalive_time().unwrap())
    });
    let runtime = runtime();
    let listener = runtime.listen(Listen::new(ANY_PORT).options(options), report).unwrap();
    assert_eq!(Client::connect(listener.address()).line(), "32767s true");
}
