//! Admission, and the figures of listeners, loops and pools.

use std::io::{self, ErrorKind, Read};
use std::sync::Arc;
use std::time::Duration;

use pinloop::sim::{self, Sim};
use pinloop::{Address, Below, Exit, Histogram, Listen, Stage};

use crate::common::script::{Notes, On, echo, noting_exits, script};

const AT: &str = "127.0.0.1:7000";

/// Shakes hands on one `+`.
struct Password;

impl Stage for Password {
    fn handshake(&mut self, below: &mut Below) -> io::Result<()> {
        let mut byte = [0];
        below.read_exact(&mut byte)?;
        if byte == *b"+" { Ok(()) } else { Err(ErrorKind::PermissionDenied.into()) }
    }
}

#[test]
fn a_guard_lasts_as_long_as_its_connection_and_a_refused_client_gets_no_stage() {
    for seed in sim::seeds(10) {
        let (sim, guard) = (Sim::new(seed), Arc::new(()));
        let ((peers, note), (stages, staged)) = (Notes::pair(), Notes::pair());
        let seats = Arc::downgrade(&guard);
        let admit = move |peer: &Address| {
            note.add(peer.clone());
            seats.upgrade().filter(|guard| Arc::strong_count(guard) <= 2)
        };
        let stage = move || {
            staged.add(());
            Password
        };
        let listener = sim.listen(Listen::new(AT).admit(admit).stage(stage), script(echo)).unwrap();
        let [mut first, mut second] = [(); 2].map(|()| sim.client(AT).unwrap());
        assert_eq!(second.rest().unwrap(), b"");
        first.send("+hi\n");
        assert_eq!(first.line(), "hi");
        assert_eq!((peers.all(), stages.count()), (vec![first.address(), second.address()], 1));

        first.reset();
        sim.until(|| Arc::strong_count(&guard) == 1);
        let mut third = sim.client(AT).unwrap();
        third.send("?");
        sim.until(|| listener.snapshot().failed_handshakes == 1);
        assert_eq!((Arc::strong_count(&guard), listener.snapshot().refused), (1, 1));
    }
}

#[test]
fn a_hook_that_panics_refuses_one_client() {
    let (sim, (seen, note)) = (Sim::new(1), Notes::pair());
    let admit = move |_: &Address| {
        note.add(());
        assert!(seen.count() > 1, "the first client");
        Some(())
    };
    sim.listen(Listen::new(AT).admit(admit), script(echo)).unwrap();
    assert_eq!(sim.client(AT).unwrap().rest().unwrap(), b"");
    let mut next = sim.client(AT).unwrap();
    next.send("hi\n");
    assert_eq!(next.line(), "hi");
}

#[test]
fn each_listener_counts_its_own_connections_bytes_and_exits() {
    let sim = Sim::builder().loops(3).simulate(1).unwrap();
    let (server, exits) = noting_exits(|on, cx| match on {
        On::Line("quit") => cx.close_for("quit"),
        On::Line("spam") => cx.abort_for("spam"),
        _ => echo(on, cx),
    });
    let listener = sim.listen(Listen::new(AT).stage(|| Password), server).unwrap();
    sim.listen("127.0.0.1:7001", script(echo)).unwrap();
    let inputs = ["+stay\n", "+quit\n", "+quit\n", "+spam\n", "?", ""];
    let _clients = inputs.map(|input| {
        let mut client = sim.client(AT).unwrap();
        client.send(input);
        client
    });
    sim.until(|| exits.count() == 5);
    assert!(exits.all().iter().any(|it| matches!(it, Exit::ClosedFor("quit")) && it.is_clean()));
    assert!(exits.all().iter().any(|it| it.to_string() == "aborted: spam" && !it.is_clean()));

    let [busy, idle] = sim.snapshot().listeners.try_into().unwrap();
    assert_eq!((&busy.address, busy.open, busy.accepted), (listener.address(), 1, 6));
    assert_eq!((busy.received_bytes, busy.sent_bytes, busy.failed_handshakes), (25, 5, 2));
    assert_eq!(busy.exits, [("io", 1), ("quit", 2), ("spam", 1), ("timed_out", 1)]);
    assert_eq!((idle.accepted, idle.received_bytes), (0, 0));
}

#[test]
fn a_closed_listener_leaves_the_snapshot_with_its_last_connection() {
    let sim = Sim::new(1);
    let listener = sim.listen(AT, script(echo)).unwrap();
    let client = sim.client(AT).unwrap();
    sim.until(|| listener.snapshot().open == 1);
    listener.close();
    drop(listener);
    sim.settle();
    assert_eq!(sim.snapshot().listeners.len(), 1);
    drop(client);
    sim.until(|| sim.snapshot().listeners.is_empty());
}

#[test]
fn a_slow_turn_and_a_long_wait_show_in_the_histograms() {
    let slow = || sim::spend(Duration::from_secs(2));
    let sim = Sim::builder().loops(1).workers(1).simulate(1).unwrap();
    let server = script(move |on, cx| match on {
        On::Line("block") => slow(),
        On::Line(_) => cx.offload_then(slow, |_, _, cx| cx.write("done")),
        _ => {}
    });
    sim.listen(AT, server).unwrap();
    let mut client = sim.client(AT).unwrap();
    client.send("block\njob\njob\n");
    assert_eq!([client.line(), client.line()], ["done", "done"]);

    let above = |histogram: &Histogram, seconds| {
        let bucket = histogram.buckets.iter().find(|it| it.0 == Duration::from_secs(seconds));
        histogram.count - bucket.unwrap().1
    };
    let snapshot = sim.snapshot();
    let (lag, wait) = (&snapshot.loops[0].lag, &snapshot.pools[0].job_wait);
    assert_eq!([above(lag, 1), above(lag, 5), above(wait, 1), wait.count], [1, 0, 1, 2]);
    assert_eq!((lag.sum.as_secs(), wait.sum.as_secs()), (2, 2));
}
