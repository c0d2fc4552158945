//! Idle notices, flush notices and death notices.

use std::io::Read;
use std::time::Duration;

use pinloop::sim::{self, Peer, Sim};
use pinloop::{Actor, Addr, Context, Idle};

use crate::common::fixtures::handler;
use crate::common::script::{Notes, On, echo, script};

const AT: &str = "127.0.0.1:7";
const SECOND: Duration = Duration::from_secs(1);

/// A client of a server that notes each kind of idleness of 10 s, and at which second.
fn idle_client(sim: &Sim) -> (Peer, Notes<(Idle, u64)>) {
    let ((notices, note), mut start) = (Notes::pair(), None);
    let server = script(move |on, cx| match on {
        On::Started => {
            start = Some(cx.now());
            for kind in [Idle::Read, Idle::Write, Idle::All] {
                cx.set_idle(kind, Some(10 * SECOND)).unwrap();
            }
        }
        On::Idle(kind) => note.add((kind, (cx.now() - start.unwrap()).as_secs())),
        On::Line("pause") => {
            cx.pause_reading();
            cx.after(35 * SECOND, "resume".into());
        }
        On::Message("resume") => cx.resume_reading(),
        On::Line("download") => cx.write_bytes(&vec![0; 8 << 20]),
        On::Line("off") => cx.set_idle(Idle::Read, None).unwrap(),
        On::Line("echo") => echo(on, cx),
        _ => {}
    });
    sim.listen(AT, server).unwrap();
    let client = sim.client(AT).unwrap();
    sim.advance(SECOND / 10);
    (client, notices)
}

fn seconds(notices: &Notes<(Idle, u64)>, kind: Idle) -> Vec<u64> {
    notices.all().into_iter().filter(|notice| notice.0 == kind).map(|notice| notice.1).collect()
}

#[test]
fn each_kind_of_idleness_counts_from_its_own_last_traffic_and_repeats() {
    for seed in sim::seeds(10) {
        let sim = Sim::new(seed);
        let (mut client, notices) = idle_client(&sim);
        for (wait, line) in [(3, "echo\n"), (4, "quiet\n"), (22, "off\n")] {
            sim.advance(wait * SECOND);
            client.send(line);
        }
        sim.advance(15 * SECOND);
        assert_eq!(seconds(&notices, Idle::Read), [17, 27]);
        assert_eq!(seconds(&notices, Idle::Write), [13, 23, 33, 43]);
        assert_eq!(seconds(&notices, Idle::All), [17, 27, 39]);
    }
}

#[test]
fn our_own_pause_is_not_read_idleness() {
    for seed in sim::seeds(10) {
        let sim = Sim::new(seed);
        let (mut client, notices) = idle_client(&sim);
        client.send("pause\n");
        sim.advance(50 * SECOND);
        assert_eq!(seconds(&notices, Idle::Read), [45]);
        assert_eq!(seconds(&notices, Idle::All), [45]);
    }
}

#[test]
fn a_slow_download_is_not_write_idleness_but_a_stuck_one_is() {
    for seed in sim::seeds(5) {
        let sim = Sim::new(seed);
        let (mut client, notices) = idle_client(&sim);
        client.send("download\n");
        for _ in 0..60 {
            client.read_exact(&mut [0; 4096]).unwrap();
            sim.advance(SECOND);
        }
        assert_eq!(notices.all(), []);
        sim.advance(20 * SECOND);
        assert!(!seconds(&notices, Idle::Write).is_empty());
    }
}

#[test]
fn a_flush_notice_comes_when_the_kernel_has_the_write_and_keeps_the_replys_place() {
    for seed in sim::seeds(5) {
        let (sim, (flushed, note)) = (Sim::new(seed), Notes::pair());
        let server = script(move |on, cx| {
            let On::Line(length) = on else { return };
            let (length, note): (usize, _) = (length.parse().unwrap(), note.clone());
            cx.write_bytes(&vec![b'x'; length]);
            cx.when_flushed(move |_, outcome, cx| {
                note.add((length, outcome));
                cx.write(length.to_string());
            });
        });
        sim.listen(AT, server).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("2\n4000000\n0\n");
        client.close_write();
        sim.advance(SECOND);
        assert_eq!(flushed.all(), [(2, Ok(()))]);
        let expected = format!("xx2\n{}4000000\n0\n", "x".repeat(4_000_000));
        assert!(client.rest().unwrap() == expected.as_bytes());
    }
}

/// Sends 2,000 numbers to whoever asks, then panics. It has last words too.
struct Doomed(Option<Addr<String>>);

impl Actor for Doomed {
    type Message = Addr<String>;

    fn message(&mut self, to: Addr<String>, _: &mut Context<Self>) {
        let to = self.0.insert(to);
        (0..2000).for_each(|n| to.send(n.to_string()).unwrap());
        panic!("doomed");
    }

    fn stopped(&mut self, _: &pinloop::Exit, _: &mut Context<Self>) {
        self.0.iter().for_each(|to| to.send("last".into()).unwrap());
    }
}

#[test]
fn a_death_notice_follows_the_last_message_and_comes_even_for_a_late_watch() {
    for seed in sim::seeds(20) {
        let sim = Sim::new(seed);
        let doomed = sim.spawn(|| Doomed(None)).unwrap();
        let watcher = script(move |on, cx| match on {
            On::Line("watch") => {
                let cancelled = cx.watch(&doomed, |_| "cancelled".into());
                assert!(cx.unwatch(cancelled) && !cx.unwatch(cancelled));
                cx.watch(&doomed, |why| why.to_string());
                let _ = doomed.send(cx.addr());
            }
            _ => echo(on, cx),
        });
        sim.listen(AT, watcher).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("watch\n");
        (0..2000).for_each(|n| assert_eq!(client.line(), n.to_string()));
        assert_eq!([client.line(), client.line()], ["last", r#"panicked: "doomed""#]);
        client.send("watch\n");
        assert_eq!(client.line(), r#"panicked: "doomed""#);
        sim.settle();
        assert_eq!(client.received(), b"");
    }
}

#[test]
fn a_stop_from_inside_leaves_dead_letters_and_one_from_outside_does_not() {
    for (stops_itself, dead) in [(true, 2), (false, 0)] {
        let sim = Sim::new(1);
        let actor = handler(&sim, move |(), cx| {
            if stops_itself {
                cx.stop();
            }
        });
        (0..3).for_each(|_| actor.send(()).unwrap());
        actor.stop();
        assert!(sim.join(&actor, SECOND).unwrap().is_clean());
        assert_eq!(sim.snapshot().loops.iter().map(|one| one.dead_letters).sum::<u64>(), dead);
    }
}
