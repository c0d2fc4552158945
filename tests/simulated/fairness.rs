//! Mail, sockets and timers share a loop, and senders share a mailbox.

use std::time::{Duration, Instant};

use pinloop::sim::{self, Faults, Peer, Sim};
use pinloop::{Capacity, Group, Source};

use crate::common::fixtures::{Count, handler, limited, puppet, step};
use crate::common::script::{Notes, On, echo, script};
use crate::{AT, MILLISECOND, sims, time_until};

/// Starts a repeating timer, and notes each time that it fires.
fn ticker(sim: &Sim, period: Duration) -> Notes<Instant> {
    let (ticks, note) = Notes::pair();
    let tick = move || {
        let note = note.clone();
        step(move |cx| note.add(cx.now()))
    };
    puppet(sim).send(step(move |cx| drop(cx.every(period, tick)))).unwrap();
    ticks
}

fn longest_gap(ticks: &Notes<Instant>) -> Duration {
    ticks.all().windows(2).map(|pair| pair[1] - pair[0]).max().unwrap()
}

/// With endless mail and a flood that each `cost` this much an item, nothing waits `longest`.
fn share_a_loop(cost: Duration, longest: Duration) {
    for (seed, io_ratio) in sim::seeds(6).zip([50, 1, 99].into_iter().cycle()) {
        let sim = Sim::builder().loops(1).io_ratio(io_ratio).simulate(seed).unwrap();
        sim.set_faults(Faults::NONE);
        let [mail, frames] = [(); 2].map(|()| Count::default());
        let (counted_mail, counted_frames) = (mail.clone(), frames.clone());
        let server = script(move |on, cx| match on {
            On::Line("ping") => cx.write("pong"),
            On::Line(_) => drop((sim::spend(cost), counted_frames.add(1))),
            _ => {}
        });
        sim.listen(AT, server).unwrap();
        let [mut flooder, mut pinger] = [(); 2].map(|()| sim.client(AT).unwrap());
        let ticks = ticker(&sim, 10 * MILLISECOND);
        sim.settle();

        flooder.send("flood\n".repeat(200_000));
        let endless = handler(&sim, move |(), cx| {
            sim::spend(cost);
            // It gives up at last, so that a loop that never leaves it fails and does not hang.
            if counted_mail.add(1) < 1_000_000 {
                cx.addr().send(()).unwrap();
            }
        });
        endless.send(()).unwrap();
        while ticks.count() < 20 {
            let (before, mut answered) = ((mail.get(), frames.get()), false);
            pinger.send("ping\n");
            let took = time_until(&sim, || {
                answered |= pinger.received() == b"pong\n";
                answered && mail.get() > before.0 && frames.get() > before.1
            });
            assert!(took < longest, "a round took {took:?} at a ratio of {io_ratio}");
        }
        let gap = longest_gap(&ticks);
        assert!(gap < 10 * MILLISECOND + longest, "the timer waited {gap:?}");
        assert!(flooder.unread() > 0, "the flood ran dry");
    }
}

#[test]
fn endless_mail_a_flood_a_timer_and_a_ping_are_each_served_within_a_few_budgets() {
    share_a_loop(Duration::from_micros(10), 8 * MILLISECOND);
}

#[test]
fn with_slow_handlers_each_is_served_within_a_few_of_them() {
    share_a_loop(5 * MILLISECOND, 30 * MILLISECOND);
}

/// A room in which each publish takes 0.3 ms, whether its talker or a host actor makes it.
fn crowded_room(seed: u64, by_host: bool) -> (Sim, Vec<Peer>) {
    let sim = Sim::builder().loops(1).simulate(seed).unwrap();
    sim.set_faults(Faults::NONE);
    let room = Group::new();
    let members = room.clone();
    let publish = move |line: String| {
        sim::spend(Duration::from_micros(300));
        room.publish(line).unwrap();
    };
    let hosted = publish.clone();
    let host = handler(&sim, move |line, _| hosted(line));
    let server = script(move |on, cx| match on {
        On::Started => drop(members.join(cx.addr())),
        On::Line(line) if by_host => host.send(line.into()).unwrap(),
        On::Line(line) => publish(line.into()),
        _ => echo(on, cx),
    });
    sim.listen(AT, server).unwrap();
    let clients = (0..2000).map(|_| sim.client(AT).unwrap()).collect();
    sim.settle();
    (sim, clients)
}

#[test]
fn lines_that_outlast_a_budget_still_reach_most_of_a_crowd_in_one_write() {
    for (seed, by_host) in sim::seeds(2).zip([false, true]) {
        let (sim, mut clients) = crowded_room(seed, by_host);
        let lines = "news\n".repeat(10);
        clients[0].send(&lines);
        let first_writes = clients.iter_mut().map(|client| {
            let mut first = Vec::new();
            sim.until(|| {
                first = client.received();
                !first.is_empty()
            });
            first
        });
        // The mail's own budget ends within one member's lines in each turn.
        let split = first_writes.filter(|first| first != lines.as_bytes()).count();
        assert!(split < 100, "{split} members got their lines in pieces");
    }
}

#[test]
fn a_flood_to_a_crowd_holds_up_a_timer_for_only_microseconds_a_member() {
    for (seed, by_host) in sim::seeds(2).zip([false, true]) {
        let (sim, mut clients) = crowded_room(seed, by_host);
        let ticks = ticker(&sim, MILLISECOND);
        sim.until(|| ticks.count() > 0);
        clients[0].send("flood\n".repeat(1000));
        sim.until(|| ticks.count() > 8);
        let gap = longest_gap(&ticks);
        assert!((4 * MILLISECOND..8 * MILLISECOND).contains(&gap), "the timer waited {gap:?}");
    }
}

#[test]
fn a_quiet_sender_waits_for_its_own_mail_and_not_for_a_flood_behind_it() {
    for sim in sims(1) {
        let small = limited(&sim, |limits| limits.mailbox = Capacity::items(0, 4));
        let slow = handler(&small, |(), _| sim::spend(MILLISECOND));
        let [quiet, flooder] = [(); 2].map(|()| Source::new());
        for (source, count) in [(&flooder, 10), (&quiet, 1), (&flooder, 1000)] {
            source.enter(|| (0..count).for_each(|_| slow.send(()).unwrap()));
        }
        assert!(quiet.is_paused());
        let took = time_until(&sim, || !quiet.is_paused());
        assert!((11 * MILLISECOND..20 * MILLISECOND).contains(&took), "{took:?}");
        assert!(flooder.is_paused());
    }
}
