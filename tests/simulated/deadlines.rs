//! Stalls, closes and shutdowns end when they should, at the default deadlines.

use pinloop::sim::{self, Faults, Peer, Sim};
use pinloop::{Ended, Exit, Idle, Report};
use std::assert_matches;

use crate::common::fixtures::{handler, puppet, step};
use crate::common::script::{Notes, On, echo, noting_exits, script};
use crate::{AT, MILLISECOND, SECOND, assert_about, sims, time_until};

/// A client that has made one request.
fn request(sim: &Sim, line: &str) -> (Peer, Notes<Exit>) {
    let (server, exits) = noting_exits(|on, cx| match on {
        On::Line("download") => cx.write_bytes(&vec![0; 2_000_000]),
        On::Line("page") => cx.write_bytes(&[0; 120_000]),
        On::Line("close") => cx.close(),
        On::Line(seconds) => {
            let span = SECOND * seconds.parse().unwrap();
            cx.offload_then(move || sim::spend(span), |_, _, cx| cx.write("done"));
        }
        _ => {}
    });
    sim.listen(AT, server).unwrap();
    let mut client = sim.client(AT).unwrap();
    client.send(format!("{line}\n"));
    sim.settle();
    (client, exits)
}

#[test]
fn a_stall_counts_from_the_last_progress() {
    for sim in sims(2) {
        let (mut client, exits) = request(&sim, "download");
        for _ in 0..5 {
            sim.advance(29 * SECOND);
            assert!(!client.received().is_empty());
        }
        assert_about(time_until(&sim, || exits.count() == 1), 30 * SECOND);
        assert_matches!(exits.all()[0], Exit::Stalled);
        assert!(client.rest().is_err(), "a cut stream must not look whole");
    }
}

#[test]
fn a_reader_too_slow_to_raise_an_event_is_not_stalled() {
    for sim in sims(2) {
        let (mut client, exits) = request(&sim, "download");
        for _ in 0..20 {
            sim.advance(20 * SECOND);
            std::io::Read::read_exact(&mut client, &mut [0; 10]).unwrap();
        }
        assert_eq!(exits.count(), 0);
    }
}

#[test]
fn a_close_waits_for_a_silent_peer_only_as_long_as_it_lingers() {
    for sim in sims(2) {
        let (_client, exits) = request(&sim, "close");
        assert_about(time_until(&sim, || exits.count() == 1), 2 * SECOND);
        assert_matches!(exits.all()[0], Exit::Stopped);
    }
}

#[test]
fn a_peer_that_trickles_cannot_hold_a_close_beyond_the_stall_deadline() {
    for sim in sims(2) {
        let (mut client, exits) = request(&sim, "close");
        for _ in 0..29 {
            client.send("x");
            sim.advance(SECOND);
        }
        client.send("x");
        assert_about(time_until(&sim, || exits.count() == 1), SECOND);
    }
}

#[test]
fn the_time_of_a_job_is_not_held_against_a_peer_that_has_asked_to_close() {
    for sim in sims(2) {
        let (mut client, exits) = request(&sim, "1000\nclose");
        assert_eq!(client.rest().unwrap(), b"done\n");
        drop(client);
        sim.until(|| exits.count() == 1);
        assert!(exits.all()[0].is_clean());
    }
}

#[test]
fn a_close_counts_from_the_progress_of_what_is_still_in_the_kernel() {
    for sim in sims(2) {
        let ((mut client, exits), mut got) = (request(&sim, "page\nclose"), 0);
        while !client.is_closed() {
            sim.advance(20 * SECOND);
            client.send("ping\n");
            got += client.received_up_to(10_000).len();
        }
        assert_eq!(got + client.rest().unwrap().len(), 120_000);
        assert!(exits.all().iter().all(Exit::is_clean));
    }
}

#[test]
fn a_close_is_not_clean_if_the_kernel_could_not_send_it_all() {
    for sim in sims(2) {
        let (mut client, exits) = request(&sim, "page\nclose");
        assert_about(time_until(&sim, || exits.count() == 1), 30 * SECOND);
        assert!(matches!(exits.all()[0], Exit::Stalled) && client.rest().is_err());
    }
}

#[test]
fn input_that_waited_behind_a_blocked_loop_is_not_silence() {
    for sim in sims(1) {
        let server = script(|on, cx| match on {
            On::Started => cx.set_idle(Idle::Read, Some(SECOND)).unwrap(),
            On::Line("block") => sim::spend(2 * SECOND),
            On::Idle(_) => cx.abort(),
            _ => echo(on, cx),
        });
        sim.listen(AT, server).unwrap();
        let mut clients: Vec<_> = (0..20).map(|_| sim.client(AT).unwrap()).collect();
        sim.advance(SECOND / 2);
        clients[0].send("block\n");
        sim.advance(SECOND / 4);
        clients[1..].iter_mut().for_each(|client| client.send("in time\n"));
        clients[1..].iter_mut().for_each(|client| assert_eq!(client.line(), "in time"));
    }
}

#[test]
fn a_close_after_a_reconnect_still_writes_the_queued_mail() {
    for sim in sims(1) {
        sim.set_faults(Faults::NONE);
        let client = script(|on, cx| match on {
            On::Message("close") => cx.close(),
            On::Message("abort") => cx.abort(),
            _ => echo(on, cx),
        });
        let server = sim.server(AT).unwrap();
        let again = |ended: &Ended| (!ended.why.is_clean()).then_some(MILLISECOND);
        let client = sim.connect_supervised(AT, again, client).unwrap();
        let _first = server.accept();
        ["close", "abort"].into_iter().for_each(|order| client.send(order.into()).unwrap());
        let mut second = server.accept();
        sim.settle();
        ["close", "last"].into_iter().for_each(|order| client.send(order.into()).unwrap());
        assert_eq!(second.rest().unwrap(), b"last\n");
    }
}

#[test]
fn a_shutdown_takes_as_long_as_the_work_that_it_had_accepted() {
    for mut sim in sims(2) {
        sim.set_faults(Faults::NONE);
        let (mut client, _) = request(&sim, "3");
        assert_eq!(sim.shutdown(), Report::default());
        assert!((3 * SECOND..3300 * MILLISECOND).contains(&sim.elapsed()), "{sim:?}");
        assert_eq!(client.rest().unwrap(), b"done\n");
    }
}

#[test]
fn nothing_outlasts_the_shutdown_deadline() {
    type Obstacle = fn(&Sim) -> Option<Peer>;
    let obstacles: [(Obstacle, u64, usize); 4] = [
        (|sim| Some(request(sim, "download").0), 0, 0),
        (|sim| Some(request(sim, "1000\n1\n1").0), 2, 1),
        (endless_mail, 0, 0),
        (stuck_loop, 0, 1),
    ];
    for (obstacle, abandoned_jobs, stuck_threads) in obstacles {
        for mut sim in sims(2) {
            let (_client, start) = (obstacle(&sim), sim.elapsed());
            let report = sim.shutdown();
            let took = sim.elapsed() - start;
            assert!((5 * SECOND..10_020 * MILLISECOND).contains(&took), "{took:?}");
            assert!(report.timed_out && !report.held_up_by.is_empty(), "{report:?}");
            assert_eq!(report.abandoned_jobs, abandoned_jobs);
            assert_eq!(report.stuck_threads.len(), stuck_threads);
        }
    }
}

#[test]
#[should_panic = "as planned"]
fn a_test_that_fails_during_a_shutdown_does_not_hang() {
    Sim::new(1).shutdown_while(|| panic!("as planned"));
}

fn endless_mail(sim: &Sim) -> Option<Peer> {
    let endless = handler(sim, |(), cx| drop((sim::spend(MILLISECOND), cx.addr().send(()))));
    endless.send(()).unwrap();
    None
}

fn stuck_loop(sim: &Sim) -> Option<Peer> {
    sim.settle();
    sim.stall("loop-0", 1000 * SECOND);
    puppet(sim).send(step(|_| ())).unwrap();
    None
}

#[test]
fn a_shortened_idle_period_counts_from_when_it_is_set() {
    for sim in sims(2) {
        let (server, exits) = noting_exits(|on, cx| match on {
            On::Started => cx.set_idle(Idle::Read, Some(600 * SECOND)).unwrap(),
            On::Line(_) => cx.set_idle(Idle::Read, Some(5 * SECOND)).unwrap(),
            On::Idle(_) => cx.abort(),
            _ => {}
        });
        sim.listen(AT, server).unwrap();
        let mut client = sim.client(AT).unwrap();
        sim.advance(SECOND);
        client.send("sooner\n");
        assert_about(time_until(&sim, || exits.count() == 1), 5 * SECOND);
    }
}
