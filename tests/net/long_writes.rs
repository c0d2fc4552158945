//! `write_from`: one write of any length, in bounded memory.

use std::assert_matches;
use std::io::{self, Cursor, ErrorKind, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use pinloop::Exit;
use pinloop::sim::{self, Sim};

use crate::common::body;
use crate::common::script::{On, echo, io_kind, noting_exits, script};

const AT: &str = "127.0.0.1:7";
const SECOND: Duration = Duration::from_secs(1);

/// Never ends, and counts what it has given.
struct Endless(Arc<AtomicUsize>);

impl Read for Endless {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.fetch_add(buffer.len(), Relaxed);
        Ok(buffer.len())
    }
}

struct Broken;

impl Read for Broken {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(ErrorKind::PermissionDenied.into())
    }
}

#[test]
fn it_keeps_its_place_among_replies_at_any_length() {
    for seed in sim::seeds(10) {
        let sim = Sim::new(seed);
        let server = script(|on, cx| match on {
            On::Line("job") => cx.offload_then(|| sim::spend(SECOND), |_, _, cx| cx.write("done")),
            On::Line(length) => {
                cx.write("[");
                cx.write_from(Cursor::new(body(length.parse().unwrap())));
                cx.write_from(&b"|"[..]);
                cx.write("]");
            }
            _ => {}
        });
        sim.listen(AT, server).unwrap();
        let (mut client, mut expected) = (sim.client(AT).unwrap(), Vec::new());
        for length in [300_000, 0, 1, 128 * 1024 - 1, 128 * 1024, 128 * 1024 + 1] {
            client.send(format!("{length}\njob\n"));
            expected.extend([b"[\n", &body(length)[..], b"|]\ndone\n"].concat());
        }
        client.close_write();
        assert!(client.rest().unwrap() == expected);
    }
}

#[test]
fn a_push_a_flush_notice_and_a_close_wait_behind_it() {
    for seed in sim::seeds(10) {
        let sim = Sim::new(seed);
        let server = sim.server(AT).unwrap();
        let sender = script(|on, cx| match on {
            On::Started => {
                cx.write_from(Cursor::new(body(4 << 20)));
                cx.when_flushed(|_, _, cx| cx.write("flushed"));
            }
            _ => echo(on, cx),
        });
        let sender = sim.connect(AT, sender).unwrap();
        let mut peer = server.accept();
        sim.advance(SECOND);
        sender.send("push".into()).unwrap();
        sender.stop();
        sim.advance(SECOND);
        assert!(peer.rest().unwrap() == [&body(4 << 20)[..], b"push\nflushed\n"].concat());
    }
}

#[test]
fn it_is_read_only_as_fast_as_the_peer_reads_and_a_slow_peer_outlasts_a_close() {
    let (sim, given) = (Sim::new(1), Arc::new(AtomicUsize::new(0)));
    let counter = given.clone();
    let (server, exits) = noting_exits(move |_, cx| {
        cx.write_from(Endless(counter.clone()));
        cx.close();
    });
    sim.listen(AT, server).unwrap();
    let (mut client, mut taken) = (sim.client(AT).unwrap(), 0);
    for _ in 0..20 {
        sim.advance(10 * SECOND);
        assert!(given.load(Relaxed) - taken < 1 << 20);
        taken += client.received().len();
    }
    assert_eq!(exits.count(), 0);

    sim.until(|| exits.count() == 1);
    assert!(matches!(exits.all()[..], [Exit::Stalled | Exit::TimedOut]), "{:?}", exits.all());
    assert_eq!(Arc::strong_count(&given), 2, "the reader is dropped");
}

#[test]
fn a_failed_read_or_a_panic_resets_the_peer_and_nothing_later_is_sent() {
    for seed in sim::seeds(10) {
        let sim = Sim::new(seed);
        let (server, exits) = noting_exits(|on, cx| {
            let On::Line(line) = on else { return };
            cx.write_from(Cursor::new(vec![b'x'; 200_000]).chain(Broken));
            cx.write("later");
            assert_ne!(line, "panic");
        });
        sim.listen(AT, server).unwrap();
        for line in ["fail\n", "panic\n"] {
            let (mut client, mut got) = (sim.client(AT).unwrap(), Vec::new());
            client.send(line);
            let error = client.read_to_end(&mut got).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
            assert!(got.iter().all(|&byte| byte == b'x'));
        }
        assert_eq!(io_kind(&exits.all()[0]), ErrorKind::PermissionDenied);
        assert_matches!(exits.all()[1], Exit::Panicked(_));
    }
}

#[test]
fn a_peer_that_leaves_midway_ends_it_at_once() {
    for seed in sim::seeds(40) {
        let sim = Sim::new(seed);
        let (server, exits) = noting_exits(|on, cx| {
            if let On::Line(_) = on {
                cx.write_from(io::repeat(7));
            }
        });
        sim.listen(AT, server).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("get\n");
        if seed % 2 == 0 {
            client.close_write();
        }
        client.read_exact(&mut vec![0; seed as usize * 10_000]).unwrap();
        drop(client);
        sim.advance(SECOND);
        assert!(matches!(exits.all()[..], [Exit::Io(_)]), "{:?}", exits.all());
    }
}

/// Each read takes a minute, and returns one line.
struct Slow;

impl Read for Slow {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        sim::spend(60 * SECOND);
        b"slow\n".as_slice().read(buffer)
    }
}

#[test]
fn slow_sources_delay_no_other_source_and_each_read_is_sent_at_once() {
    for seed in sim::seeds(4) {
        let sim = Sim::builder().loops(2).simulate(seed).unwrap();
        let server = script(|on, cx| match on {
            On::Line("slow") => cx.write_from(Slow),
            On::Line(_) => cx.write_from(&b"fast\n"[..]),
            _ => {}
        });
        sim.listen(AT, server).unwrap();
        let request = |line: &str| {
            let mut client = sim.client(AT).unwrap();
            client.send(line);
            client
        };
        let slow_clients = [(); 40].map(|()| request("slow\n"));
        sim.advance(SECOND);
        assert_eq!(request("fast\n").line(), "fast");
        assert!(sim.elapsed() < 2 * SECOND);
        assert!(slow_clients.into_iter().all(|mut client| client.line() == "slow"));
        assert!(sim.elapsed() < 62 * SECOND);
    }
}
