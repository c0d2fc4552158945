//! A socket or a poller fails while its connection is not reading.

use std::io::ErrorKind;

use pinloop::sim::{Peer, PollerFault, Sim};
use pinloop::{Capacity, Context, Exit, Failure};

use crate::common::fixtures::limited;
use crate::common::script::{Notes, On, Script, echo, io_kind, noting_exits, script};
use crate::{AT, SECOND, sims};

/// A client whose connection is paused from the start, with a line waiting.
fn paused(sim: &Sim) -> (Peer, Notes<Exit>) {
    let (server, exits) = noting_exits(|on, cx| {
        assert!(!matches!(on, On::Line(_)));
        cx.pause_reading();
    });
    sim.listen(AT, server).unwrap();
    let mut client = sim.client(AT).unwrap();
    client.send("unread\n");
    sim.advance(SECOND);
    assert_eq!(exits.count(), 0);
    (client, exits)
}

#[test]
fn a_reset_during_a_pause_is_reported_at_once() {
    for sim in sims(2) {
        let (client, exits) = paused(&sim);
        client.reset();
        sim.settle();
        assert_eq!(io_kind(&exits.all()[0]), ErrorKind::ConnectionReset);
    }
}

#[test]
fn a_keepalive_that_fails_during_a_pause_is_reported() {
    for sim in sims(2) {
        let (client, exits) = paused(&sim);
        client.vanish();
        sim.until(|| exits.count() == 1);
        assert_eq!(io_kind(&exits.all()[0]), ErrorKind::TimedOut);
    }
}

/// Serves a client that has sent three lines and gone. The first write to it breaks the pipe.
fn serve_the_departed(
    sim: &Sim,
    body: impl FnMut(On<'_>, &mut Context<Script>) + Clone + Send + Sync + 'static,
) {
    let (server, exits) = noting_exits(body);
    limited(sim, |limits| limits.requests = Capacity::items(0, 0)).listen(AT, server).unwrap();
    sim.client(AT).unwrap().send("1\n2\n3\n");
    sim.advance(5 * SECOND);
    assert_eq!(exits.all().iter().map(io_kind).collect::<Vec<_>>(), [ErrorKind::BrokenPipe]);
}

#[test]
fn a_close_after_the_pipe_has_broken_ends_the_connection() {
    for sim in sims(1) {
        serve_the_departed(&sim, |on, cx| match on {
            On::Line(line) => {
                cx.write(line);
                cx.pause_reading();
                cx.after(SECOND, "close".into());
            }
            On::Message(_) => cx.close(),
            _ => {}
        });
    }
}

#[test]
fn a_flush_notice_on_a_broken_pipe_fails_and_holds_back_no_input() {
    for sim in sims(1) {
        let (outcomes, note) = Notes::pair();
        serve_the_departed(&sim, move |on, cx| {
            let (On::Line(line), note) = (on, note.clone()) else { return };
            cx.write(line);
            cx.when_flushed(move |_, outcome, _| note.add(outcome));
        });
        assert_eq!(outcomes.all()[1..], [Err(Failure::Closed), Err(Failure::Closed)]);
    }
}

#[test]
fn a_rebuilt_poller_loses_neither_a_wake_up_nor_paused_input_nor_blocked_output() {
    for fault in [PollerFault::Fails, PollerFault::Spins] {
        for sim in sims(1) {
            let (addrs, note) = Notes::pair();
            let server = script(move |on, cx| match on {
                On::Line("pause") => {
                    cx.write("x".repeat(200_000));
                    cx.pause_reading();
                    note.add(cx.addr());
                }
                On::Message(_) => cx.resume_reading(),
                _ => echo(on, cx),
            });
            sim.listen(AT, server).unwrap();
            let mut client = sim.client(AT).unwrap();
            client.send("pause\n");
            sim.settle();
            sim.break_pollers(fault);
            client.send("after\n");
            addrs.all()[0].send("resume".into()).unwrap();
            let mut received = Vec::new();
            while received.len() < 200_007 {
                sim.settle();
                let more = client.received();
                assert!(!more.is_empty(), "it stopped after {} bytes", received.len());
                received.extend(more);
            }
            assert!(received.ends_with(b"x\nafter\n"));
            assert_eq!(sim.snapshot().loops[0].poller_rebuilds, 1);
        }
    }
}
