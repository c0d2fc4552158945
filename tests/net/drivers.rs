//! One suite for the real driver and the simulated one, so that they cannot drift apart.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pinloop::codec::Lines;
use pinloop::sim::{self, Peer, Sim};
use pinloop::{
    Actor, Addr, Address, Connection, Context, Error, Exit, Failure, Loops, Reason, Runtime,
    SocketOptions, UdpActor,
};

use crate::common;

const ANY_PORT: &str = "127.0.0.1:0";

trait Driver {
    fn loops(&self) -> &Loops;
    fn dial(&self, to: &Address) -> io::Result<Box<dyn Socket>>;
    fn wait(&self, condition: &mut dyn FnMut() -> bool);
}

trait Socket: Read + Write {
    fn end(&mut self);
    fn abort(self: Box<Self>) {}
}

impl Driver for Runtime {
    fn loops(&self) -> &Loops {
        self
    }

    fn dial(&self, to: &Address) -> io::Result<Box<dyn Socket>> {
        if let Address::Unix(path) = to {
            let stream = UnixStream::connect(path)?;
            stream.set_read_timeout(Some(common::TEST_TIMEOUT))?;
            return Ok(Box::new(stream));
        }
        Ok(Box::new(common::Client::over(TcpStream::connect(to)?).0.into_inner()))
    }

    fn wait(&self, condition: &mut dyn FnMut() -> bool) {
        common::wait_until("the condition holds", condition);
    }
}

impl Driver for Sim {
    fn loops(&self) -> &Loops {
        self
    }

    fn dial(&self, to: &Address) -> io::Result<Box<dyn Socket>> {
        Ok(Box::new(self.client(to)?))
    }

    fn wait(&self, condition: &mut dyn FnMut() -> bool) {
        self.until(condition);
    }
}

impl Socket for TcpStream {
    fn end(&mut self) {
        self.shutdown(Shutdown::Write).unwrap();
    }

    fn abort(self: Box<Self>) {
        socket2::SockRef::from(&*self).set_linger(Some(Duration::ZERO)).unwrap();
    }
}

impl Socket for UnixStream {
    fn end(&mut self) {
        self.shutdown(Shutdown::Write).unwrap();
    }
}

impl Socket for Peer {
    fn end(&mut self) {
        self.close_write();
    }

    fn abort(self: Box<Self>) {
        self.reset();
    }
}

/// What the actors saw, in words.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    fn note(&self, entry: impl Into<String>) {
        self.0.lock().unwrap().push(entry.into());
    }

    #[track_caller]
    fn expect(&self, driver: &dyn Driver, entries: &[&str]) {
        driver.wait(&mut || self.0.lock().unwrap().len() >= entries.len());
        assert_eq!(std::mem::take(&mut *self.0.lock().unwrap()), entries);
    }
}

/// Obeys the lines that it reads and the messages that it gets, and echoes any other line.
struct Puppet {
    log: Log,
    addr: Arc<Mutex<Option<Addr<&'static str>>>>,
}

impl Connection for Puppet {
    type Codec = Lines;
    type Message = &'static str;

    fn started(&mut self, cx: &mut Context<Self>) {
        *self.addr.lock().unwrap() = Some(cx.addr());
    }

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        let line = str::from_utf8(line).unwrap();
        self.log.note(line);
        match line {
            "pause" => cx.pause_reading(),
            "close" => cx.close(),
            "abort" => cx.abort(),
            "flood" => (0..16 * 1024).for_each(|_| cx.write([b'x'; 1023])),
            "job" => cx.offload_then(|| "done", |_, done, cx| cx.write(done.unwrap())),
            "quiet" => {}
            _ => cx.write(line),
        }
    }

    fn message(&mut self, order: &str, cx: &mut Context<Self>) {
        match order {
            "resume" => cx.resume_reading(),
            line => cx.write(line),
        }
    }

    fn stopped(&mut self, why: &Exit, _: &mut Context<Self>) {
        self.log.note(match why {
            Exit::Io(error) => format!("{:?}", error.kind()),
            why => why.to_string(),
        });
    }
}

/// A listener with one client.
struct Scene<'a> {
    driver: &'a dyn Driver,
    address: Address,
    client: Box<dyn Socket>,
    server: Addr<&'static str>,
    log: Log,
}

impl<'a> Scene<'a> {
    fn new(driver: &'a dyn Driver, on: &str) -> Self {
        let (log, addr) = (Log::default(), Arc::new(Mutex::new(None)));
        let shared = (log.clone(), addr.clone());
        let make = move || Puppet { log: shared.0.clone(), addr: shared.1.clone() };
        let address = driver.loops().listen(on, make).unwrap().address().clone();
        let client = driver.dial(&address).unwrap();
        driver.wait(&mut || addr.lock().unwrap().is_some());
        let server = addr.lock().unwrap().take().unwrap();
        Self { driver, address, client, server, log }
    }

    #[track_caller]
    fn say(&mut self, lines: &str, seen: &[&str]) {
        self.client.write_all(lines.as_bytes()).unwrap();
        self.log.expect(self.driver, seen);
    }

    fn rest(&mut self) -> Result<String, ErrorKind> {
        io::read_to_string(&mut self.client).map_err(|error| error.kind())
    }

    fn dial_out(&self, to: impl Into<Address>) -> (Addr<&'static str>, Log) {
        let log = Log::default();
        let puppet = Puppet { log: log.clone(), addr: Arc::default() };
        (self.driver.loops().connect(to.into(), || puppet).unwrap(), log)
    }
}

fn on_both(test: impl Fn(&dyn Driver)) {
    test(&Sim::builder().build().unwrap());
    sim::seeds(20).for_each(|seed| test(&Sim::new(seed)));
}

fn unix_path() -> String {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let name = format!("pinloop-{}-{}.sock", std::process::id(), COUNT.fetch_add(1, Relaxed));
    format!("unix:{}", std::env::temp_dir().join(name).display())
}

#[test]
fn data_and_its_end_in_one_event_are_both_seen() {
    on_both(|driver| {
        for on in [ANY_PORT, &unix_path()] {
            let mut scene = Scene::new(driver, on);
            scene.say("pause\n", &["pause"]);
            scene.say("job\nlast\n", &[]);
            scene.client.end();
            scene.server.send("resume").unwrap();
            assert_eq!(scene.rest().unwrap(), "done\nlast\n");
            scene.log.expect(driver, &["job", "last", "closed by the peer"]);
        }
    });
}

#[test]
fn a_full_socket_pauses_the_input_until_the_peer_reads() {
    on_both(|driver| {
        for on in [ANY_PORT, &unix_path()] {
            let mut scene = Scene::new(driver, on);
            scene.say("flood\nclose\n", &["flood"]);
            driver.wait(&mut || !scene.server.pauses().is_empty());
            assert_eq!(scene.server.pauses()[0].reason, Reason::Output);
            assert_eq!(scene.rest().unwrap().len(), 16 << 20);
            scene.client.end();
            scene.log.expect(driver, &["close", "stopped"]);
        }
    });
}

#[test]
fn a_reset_is_reported_paused_or_not() {
    on_both(|driver| {
        for line in ["quiet", "pause"] {
            let mut scene = Scene::new(driver, ANY_PORT);
            scene.say(&format!("{line}\n"), &[line]);
            scene.client.abort();
            scene.log.expect(driver, &["ConnectionReset"]);
        }
    });
}

#[test]
fn closing_with_unread_input_is_a_reset() {
    on_both(|driver| {
        let mut scene = Scene::new(driver, ANY_PORT);
        scene.say("unread\n", &["unread"]);
        scene.client.read_exact(&mut [0]).unwrap();
        drop(scene.client);
        scene.log.expect(driver, &["ConnectionReset"]);
    });
}

#[test]
fn writing_to_a_peer_that_has_closed_costs_none_of_its_data() {
    on_both(|driver| {
        let mut scene = Scene::new(driver, ANY_PORT);
        scene.say("pause\n", &["pause"]);
        scene.say("quiet\n", &[]);
        drop(scene.client);
        ["into the void", "resume"].into_iter().for_each(|line| scene.server.send(line).unwrap());
        driver.wait(&mut || scene.log.0.lock().unwrap().len() == 2);
        assert_eq!(scene.log.0.lock().unwrap()[0], "quiet");
    });
}

#[test]
fn an_abort_resets_the_peer() {
    on_both(|driver| {
        let mut scene = Scene::new(driver, ANY_PORT);
        scene.say("abort\n", &["abort", "aborted"]);
        assert_eq!(scene.rest(), Err(ErrorKind::ConnectionReset));
    });
}

#[test]
fn outbound_connections_reach_addresses_names_and_paths() {
    on_both(|driver| {
        let (tcp, unix) = (Scene::new(driver, ANY_PORT), Scene::new(driver, &unix_path()));
        let name = format!("localhost:{}", tcp.address.socket_addr().unwrap().port()).into();
        for (scene, to) in [(&tcp, &tcp.address), (&tcp, &name), (&unix, &unix.address)] {
            let (outbound, log) = scene.dial_out(to);
            outbound.send("close").unwrap();
            log.expect(driver, &["closed by the peer"]);
            scene.log.expect(driver, &["close", "stopped"]);
        }
    });
}

#[test]
fn a_taken_address_and_a_closed_port_are_refused() {
    on_both(|driver| {
        let scene = Scene::new(driver, ANY_PORT);
        let puppet = || Puppet { log: Log::default(), addr: Arc::default() };
        let taken = driver.loops().listen(&scene.address, puppet).unwrap_err();
        assert!(
            matches!(taken, Error::Bind { source, .. } if source.kind() == ErrorKind::AddrInUse)
        );

        // A port that is ours, so that no other program can be listening there.
        let socket =
            socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        socket.bind(&ANY_PORT.parse::<SocketAddr>().unwrap().into()).unwrap();
        let closed = socket.local_addr().unwrap().as_socket().unwrap();
        if Address::Ip(closed) != scene.address {
            scene.dial_out(closed).1.expect(driver, &["ConnectionRefused"]);
        }
        let (outbound, log) = scene.dial_out(unix_path());
        log.expect(driver, &["NotFound"]);
        assert_eq!(outbound.send("late").unwrap_err().reason, Failure::Closed);
    });
}

/// Sends what it is told to, and answers a ping.
struct Radio(Log);

impl Actor for Radio {
    type Message = (Vec<u8>, SocketAddr);

    fn message(&mut self, (bytes, to): Self::Message, cx: &mut Context<Self>) {
        if let Err(error) = cx.send_to(&bytes, to) {
            assert_eq!(error.raw_os_error(), Some(libc::EMSGSIZE));
            self.0.note("too long");
        }
    }
}

impl UdpActor for Radio {
    fn datagram(&mut self, bytes: &[u8], from: SocketAddr, cx: &mut Context<Self>) {
        self.0.note(str::from_utf8(bytes).unwrap());
        if bytes == b"ping" {
            cx.send_to(b"", from).unwrap();
        }
    }
}

#[test]
fn datagrams_keep_their_bounds_and_their_sender() {
    on_both(|driver| {
        let log = Log::default();
        let [(one, _), (_, other)] = [log.clone(), log.clone()].map(|log| {
            driver.loops().bind_udp(ANY_PORT, SocketOptions::default(), || Radio(log)).unwrap()
        });
        one.send((vec![0; 70_000], other.socket_addr().unwrap())).unwrap();
        one.send((b"ping".into(), other.socket_addr().unwrap())).unwrap();
        log.expect(driver, &["too long", "ping", ""]);
    });
}
