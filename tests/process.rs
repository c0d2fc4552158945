//! What belongs to the whole process: the action of `SIGPIPE`, the limit on descriptors, and threads.
#![cfg(target_os = "linux")]

mod common;

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use pinloop::codec::{Encoded, Lines};
use pinloop::{Connect, Connection, Context, Listen, Passthrough, Runtime, Segment};

use crate::common::fixtures::Latch;
use crate::common::script::{Notes, On, echo, io_kind, script};
use crate::common::{Client, TEST_TIMEOUT, logs, wait_until};

/// A write that raises `SIGPIPE` now kills the test process.
fn restore_sigpipe_default() {
    // SAFETY: the default action runs no code of this process.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
}

#[test]
fn plain_and_vectored_writes_to_closed_peer_raise_no_sigpipe() {
    restore_sigpipe_default();
    let runtime = Runtime::builder().loops(1).build().unwrap();
    for is_vectored in [false, true] {
        let (socket, peer) = UnixStream::pair().unwrap();
        peer.shutdown(std::net::Shutdown::Read).unwrap();
        let writer = script(move |on, cx| {
            if let On::Started = on {
                cx.write("head");
                if is_vectored {
                    cx.write_encoded(&Encoded::new(&mut Lines::default(), [0; 100_000]).unwrap());
                }
                cx.close();
            }
        });
        let exit = runtime.connect(Connect::adopt(socket), writer).unwrap().join(TEST_TIMEOUT);
        assert_eq!(io_kind(&exit.unwrap()), std::io::ErrorKind::BrokenPipe);
    }
}

/// Echoes, and records whether each segment is in a pipe and whether `SIGPIPE` is blocked.
struct SpliceEcho(Notes<(bool, bool)>);

impl Connection for SpliceEcho {
    type Codec = Passthrough;
    type Message = !;

    fn frame(&mut self, segment: Segment, cx: &mut Context<Self>) {
        let is_blocked = SigSet::thread_get_mask().unwrap().contains(Signal::SIGPIPE);
        self.0.add((format!("{segment:?}").contains("in_kernel: true"), is_blocked));
        cx.write_segment(segment);
    }
}

#[test]
fn splice_raises_no_sigpipe_and_restores_signal_mask() {
    restore_sigpipe_default();
    let runtime = Runtime::builder().loops(1).build().unwrap();
    let ((socket, mut peer), (frames, notes)) = (UnixStream::pair().unwrap(), Notes::pair());
    let addr = runtime.connect(Connect::adopt(socket), || SpliceEcho(notes)).unwrap();
    let mut block = [0; 32 * 1024];
    for _ in 0..5 {
        peer.write_all(&block).unwrap();
        peer.read_exact(&mut block).unwrap();
    }
    peer.shutdown(std::net::Shutdown::Read).unwrap();
    peer.write_all(&block).unwrap();
    assert_eq!(io_kind(&addr.join(TEST_TIMEOUT).unwrap()), std::io::ErrorKind::BrokenPipe);
    assert!(frames.all().ends_with(&[(true, false); 2]), "{:?}", frames.all());
}

#[test]
fn listen_raises_soft_descriptor_limit_unless_disabled_and_refusals_name_the_limit() {
    logs::capture();
    let get_limits = || getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    let (_, hard) = get_limits();
    setrlimit(Resource::RLIMIT_NOFILE, 256, hard).unwrap();
    let runtime = Runtime::builder().loops(1).build().unwrap();
    let listen = |listen: Listen| runtime.listen(listen, script(echo)).unwrap();
    let count_warnings = |text| logs::with(text).iter().filter(|it| it.contains("WARN")).count();

    let listener = listen(Listen::new("127.0.0.1:0").raise_descriptor_limit(false));
    assert_eq!(get_limits().0, 256);
    let mut clients = Vec::new();
    while listener.snapshot().refused < 5 {
        clients.push(Client::connect(listener.address()));
        let is_handled = || {
            let snapshot = listener.snapshot();
            snapshot.accepted + snapshot.refused == clients.len() as u64
        };
        wait_until("the client is accepted or refused", is_handled);
    }
    assert_eq!(count_warnings("descriptor limit (RLIMIT_NOFILE, 256)"), 1);

    let listener = listen(Listen::new("127.0.0.1:0").max_connections(1));
    let _served = Client::connect(listener.address());
    for _ in 0..3 {
        assert_eq!(Client::connect(listener.address()).rest(), b"");
    }
    assert_eq!(count_warnings("max_connections (1) reached"), 1);
    assert!(get_limits().0 < 512, "one connection needs few descriptors");

    listen(Listen::new("127.0.0.1:0").max_connections(1500));
    assert!((hard.min(2000)..=hard.min(5000)).contains(&get_limits().0), "{:?}", get_limits());
}

#[test]
fn surplus_resolver_threads_end_when_idle() {
    let count_threads = || {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let names = tasks.filter_map(|task| std::fs::read(task.path().join("comm")).ok());
        names.filter(|name| name.starts_with(b"resolver-")).count()
    };
    let latch = Latch::default();
    let blocker = latch.clone();
    let resolve = move |_: &str| {
        blocker.wait();
        Ok(Vec::new())
    };
    let runtime = Runtime::builder().loops(1).resolver(resolve).build().unwrap();
    let connect = |port: u16| runtime.connect(format!("name:{port}"), script(echo)).unwrap();
    for port in 1..=5 {
        connect(port);
    }
    wait_until("each lookup has a thread", || count_threads() == 5);
    latch.open();
    wait_until("one thread is left", || count_threads() == 1);
    assert_eq!(io_kind(&connect(6).join(TEST_TIMEOUT).unwrap()), std::io::ErrorKind::NotFound);
}
