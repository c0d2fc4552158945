//! The relay, by itself and as the `proxy` example.

use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use pinloop::{Address, Connect, Limits, Listen, Runtime};
use pinloop_actors::relay::Relay;

use crate::common::{Client, Copying, Example, wait_until};

/// Its size is prime, so that a piece that is lost or repeated shows.
const BLOCK: usize = 65_521;

/// A relay in this process, and the listener that it leads to.
struct Relayed {
    runtime: Runtime,
    address: Address,
    upstream: TcpListener,
}

impl Relayed {
    fn start(silence: Duration) -> Self {
        Self::with_stages(silence, false, false)
    }

    /// One that splices, one that copies, and one that does each on one side only.
    fn each_kind() -> impl Iterator<Item = Self> {
        let kinds = [(false, false), (true, true), (true, false)].into_iter();
        kinds.map(|(client, upstream)| Self::with_stages(Duration::MAX, client, upstream))
    }

    fn with_stages(silence: Duration, on_client: bool, on_upstream: bool) -> Self {
        let (upstream, to) = listen();
        let (from, to) = (Listen::new("127.0.0.1:0"), Connect::new(to));
        let from = if on_client { from.stage(|| Copying) } else { from };
        let to = if on_upstream { to.stage(|| Copying) } else { to };
        let runtime = Runtime::builder().loops(2).build().unwrap();
        let relay = move || Relay::to(to.clone()).silence(silence);
        let address = runtime.listen(from, relay).unwrap().address().clone();
        Self { runtime, address, upstream }
    }

    fn pair(&self) -> (Client, Client) {
        (Client::connect(&self.address), accept(&self.upstream))
    }

    fn connections(&self) -> Vec<usize> {
        self.runtime.snapshot().loops.iter().map(|one| one.connections as usize).collect()
    }

    fn wait_until_empty(&self) {
        wait_until("both sides have ended", || self.connections() == [0, 0]);
    }
}

fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

fn accept(listener: &TcpListener) -> Client {
    Client::over(listener.accept().unwrap().0)
}

/// Calls `f` with each of `count` numbered blocks.
fn blocks(count: u32, mut f: impl FnMut(u32, &[u8])) {
    let mut block: Vec<u8> = (0..BLOCK).map(|at| (at % 251) as u8).collect();
    for number in 0..count {
        block[..4].copy_from_slice(&number.to_be_bytes());
        f(number, &block);
    }
}

fn send_blocks(to: &Client, count: u32) -> thread::JoinHandle<()> {
    let to = Client::over(to.stream().try_clone().unwrap());
    thread::spawn(move || blocks(count, |_, block| to.send(block)))
}

fn read_blocks(from: &mut Client, count: u32, mut after_each: impl FnMut()) {
    let mut read = vec![0; BLOCK];
    blocks(count, |number, block| {
        from.0.read_exact(&mut read).unwrap();
        assert!(read == block, "block {number} differs");
        after_each();
    });
}

/// Reads at no more than about 100 MB a second.
fn read_slowly(from: &mut Client, count: u32) {
    read_blocks(from, count, || thread::sleep(Duration::from_micros(600)));
}

/// How many ends of pipes it has open.
fn pipe_ends(proxy: &Example) -> usize {
    let all = std::fs::read_dir(format!("/proc/{}/fd", proxy.child.id())).unwrap();
    let targets = all.filter_map(|descriptor| descriptor.ok()?.path().read_link().ok());
    targets.filter(|target| target.to_string_lossy().starts_with("pipe:")).count()
}

#[track_caller]
fn assert_reset(client: &mut Client) {
    assert_eq!(client.0.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

fn pass_to_slow_reader(count: u32, upload: bool) {
    let (upstream, to) = listen();
    let mut proxy = Example::start("proxy", &["--upstream", &to, "--loops", "2"]);
    let pair = (proxy.client(), accept(&upstream));
    let (writer, mut reader) = if upload { pair } else { (pair.1, pair.0) };
    writer.send("first\n");
    assert_eq!(reader.line(), "first");
    let before = proxy.peak_memory();

    let writer = thread::spawn(move || blocks(count, |_, block| writer.send(block)));
    read_slowly(&mut reader, count);
    assert_eq!(reader.rest(), b"");
    writer.join().unwrap();
    let growth = proxy.peak_memory().saturating_sub(before);
    assert!(growth < 4 << 20, "the proxy grew by {growth} bytes");
    drop(reader);
    proxy.signal("TERM");
    assert!(proxy.wait().success());
}

#[test]
fn a_slow_reader_gets_64_mib_intact_in_little_memory() {
    pass_to_slow_reader(1025, false);
    pass_to_slow_reader(1025, true);
}

#[test]
fn a_slow_reader_gets_1_gib_intact_in_little_memory() {
    pass_to_slow_reader(16_388, false);
}

#[test]
fn a_full_direction_does_not_stop_the_other() {
    for relayed in Relayed::each_kind() {
        let (mut client, mut server) = relayed.pair();
        let flood = send_blocks(&client, 400);
        wait_until("the client is paused", || !relayed.runtime.paused().is_empty());

        server.send("still moving\n");
        assert_eq!(client.line(), "still moving");
        read_slowly(&mut server, 400);
        flood.join().unwrap();
    }
}

#[test]
fn a_half_close_or_a_reset_is_passed_on_after_bulk_traffic() {
    for relayed in Relayed::each_kind() {
        let (mut client, mut server) = relayed.pair();
        thread::scope(|threads| {
            let upload = Client::over(client.stream().try_clone().unwrap());
            threads.spawn(move || {
                blocks(100, |_, block| upload.send(block));
                upload.close_write();
            });
            read_blocks(&mut server, 100, || ());
            assert_eq!(server.rest(), b"");
        });
        let download = send_blocks(&server, 100);
        read_blocks(&mut client, 100, || ());
        download.join().unwrap();
        drop(server);
        assert_eq!(client.rest(), b"");

        let (mut client, server) = relayed.pair();
        // Closing with unread input is a reset.
        client.send("unread");
        server.stream().peek(&mut [0]).unwrap();
        let download = send_blocks(&server, 100);
        read_blocks(&mut client, 100, || ());
        download.join().unwrap();
        drop(server);
        assert_reset(&mut client);
        relayed.wait_until_empty();
    }
}

#[test]
fn pipes_are_closed_while_a_reader_is_stuck_and_when_a_pair_is_idle() {
    let (upstream, to) = listen();
    let proxy = Example::start("proxy", &["--upstream", &to]);
    let (mut client, server) = (proxy.client(), accept(&upstream));
    let before = pipe_ends(&proxy);

    let download = send_blocks(&server, 400);
    wait_until("it splices", || pipe_ends(&proxy) > before);
    wait_until("the stuck pair has no pipe", || pipe_ends(&proxy) == before);
    let mut most = 0;
    read_blocks(&mut client, 400, || most = pipe_ends(&proxy).max(most));
    assert!(most > before, "it splices again");
    download.join().unwrap();
    wait_until("the idle pair has no pipe", || pipe_ends(&proxy) == before);
}

#[test]
fn with_few_descriptors_it_copies_and_leaves_them_to_clients() {
    let (upstream, to) = listen();
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -n 64 && exec "$0" "$@""#]);
    command.arg(Example::command("proxy").get_program());
    command.args(["--listen", "127.0.0.1:0", "--upstream", &to, "--loops", "1"]);
    let proxy = Example::spawn(command);
    let before = pipe_ends(&proxy);

    let downloads = [(); 12].map(|()| (proxy.client(), send_blocks(&accept(&upstream), 100)));
    for (mut client, download) in downloads {
        read_blocks(&mut client, 100, || assert!(pipe_ends(&proxy) - before <= 64 / 8));
        download.join().unwrap();
    }
}

#[test]
fn a_slow_reply_arrives_whole_after_either_side_half_closes() {
    let relayed = Relayed::start(Relay::DEFAULT_SILENCE);
    let one = relayed.pair();
    wait_until("the pair shares a loop", || relayed.connections().contains(&2));
    let other = relayed.pair();
    for (mut first, mut second) in [one, (other.1, other.0)] {
        first.send("request");
        first.close_write();
        assert_eq!(second.rest(), b"request");
        for part in 0..5 {
            thread::sleep(Duration::from_millis(20));
            second.send(format!("{part}\n"));
            assert_eq!(first.line(), part.to_string());
        }
        second.send("last");
        drop(second);
        assert_eq!(first.rest(), b"last");
    }
    relayed.wait_until_empty();
}

#[test]
fn a_silent_pair_is_reset_at_its_deadline_even_if_half_closed() {
    let relayed = Relayed::start(Duration::from_secs(1));
    let (mut open, mut half_closed) = (relayed.pair(), relayed.pair());
    half_closed.0.close_write();
    assert_eq!(half_closed.1.rest(), b"");
    assert_reset(&mut half_closed.0);
    assert_reset(&mut open.0);
    assert_reset(&mut open.1);
    relayed.wait_until_empty();
}

#[test]
fn a_reply_that_keeps_moving_outlasts_the_deadline() {
    let relayed = Relayed::start(Duration::from_secs(2));
    let (mut client, server) = relayed.pair();
    client.close_write();
    for _ in 0..50 {
        thread::sleep(Duration::from_millis(50));
        server.send("more\n");
        assert_eq!(client.line(), "more");
    }
}

#[test]
fn a_reset_is_passed_on_after_the_bytes_before_it() {
    let relayed = Relayed::start(Duration::MAX);
    let (one, other) = (relayed.pair(), relayed.pair());
    for (failing, mut left) in [one, (other.1, other.0)] {
        // Closing with unread input is a reset.
        left.send("unread");
        failing.stream().peek(&mut [0]).unwrap();
        failing.send("last words\n");
        drop(failing);
        assert_eq!(left.line(), "last words");
        assert_reset(&mut left);
    }
    relayed.wait_until_empty();
}

#[test]
fn a_shutdown_resets_each_side_that_has_not_had_the_others_whole_stream() {
    let relayed = Relayed::start(Relay::DEFAULT_SILENCE);
    let (mut client, mut upstream) = relayed.pair();
    client.send("part of an upload\n");
    assert_eq!(upstream.line(), "part of an upload");
    upstream.send("part of a reply\n");
    assert_eq!(client.line(), "part of a reply");
    let (mut finished, mut served) = relayed.pair();
    finished.close_write();
    assert_eq!(served.rest(), b"");

    assert!(!relayed.runtime.shutdown().unwrap().is_clean());
    [&mut client, &mut upstream, &mut finished].into_iter().for_each(assert_reset);
}

#[test]
fn a_transfer_that_is_under_way_finishes_during_a_shutdown() {
    let relayed = Relayed::start(Relay::DEFAULT_SILENCE);
    let (mut client, mut upstream) = relayed.pair();
    client.send("first\n");
    assert_eq!(upstream.line(), "first");
    let Relayed { runtime, address, .. } = relayed;
    let shutdown = thread::spawn(move || runtime.shutdown().unwrap());
    wait_until("the listener has closed", || TcpStream::connect(address.to_string()).is_err());

    client.send("second\n");
    client.close_write();
    assert_eq!(upstream.rest(), b"second\n");
    upstream.send("reply\n");
    upstream.close_write();
    assert_eq!(client.rest(), b"reply\n");
    // A probe that was accepted before the listener closed may have been reset.
    assert_eq!(shutdown.join().unwrap().lost, []);
}

#[test]
fn the_upstream_side_has_the_limits_of_the_listener() {
    let (upstream, to) = listen();
    let mut limits = Limits::default();
    limits.stall = Duration::MAX;
    let runtime = Runtime::builder().limits(limits).build().unwrap();
    limits.stall = Duration::from_millis(100);
    let strict = runtime.with_limits(limits).unwrap();
    let listener = strict.listen("127.0.0.1:0", move || Relay::to(to.as_str())).unwrap();

    let (client, _never_reads) = (Client::connect(listener.address()), accept(&upstream));
    let error = std::io::copy(&mut std::io::repeat(0), &mut client.stream()).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe), "{error}");
}

#[test]
fn a_dead_upstream_is_logged_and_its_client_is_reset() {
    let directory = tempfile::tempdir().unwrap();
    let to = format!("unix:{}", directory.path().join("absent").display());
    let mut command = Example::command("proxy");
    command.args(["--listen", "127.0.0.1:0", "--upstream", &to]).stderr(Stdio::piped());
    let mut proxy = Example::spawn(command);
    let mut log = BufReader::new(proxy.child.stderr.take().unwrap()).lines();
    for _ in 0..2 {
        // The reset may come before `connect` returns.
        let read =
            std::net::TcpStream::connect(&proxy.address).and_then(|mut it| it.read(&mut [0]));
        assert_eq!(read.unwrap_err().kind(), ErrorKind::ConnectionReset);
        let report = format!("cannot connect to {to}");
        assert!(log.any(|line| line.unwrap().contains(&report)));
    }
}
