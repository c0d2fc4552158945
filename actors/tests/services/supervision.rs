//! Restarting actors and reconnecting clients, in virtual time.

use std::assert_matches;
use std::time::{Duration, Instant};

use pinloop::sim::{self, Faults, Sim};
use pinloop::{Actor, Addr, Context, Exit, Idle, Reply};
use pinloop_actors::supervise::Backoff;

use crate::common::script::{Notes, On, echo, script};

const AT: &str = "127.0.0.1:7";
const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

enum Order {
    Count(Reply<u32>),
    Panic,
    Stop,
}

struct Counter(u32, Notes<Instant>);

impl Actor for Counter {
    type Message = Order;

    fn started(&mut self, cx: &mut Context<Self>) {
        self.1.add(cx.now());
    }

    fn message(&mut self, order: Order, cx: &mut Context<Self>) {
        self.0 += 1;
        match order {
            Order::Count(reply) => reply.send(self.0),
            Order::Panic => panic!("as ordered"),
            Order::Stop => cx.stop(),
        }
    }
}

/// A counter, and when each of its lives began.
fn supervised(sim: &Sim, policy: Backoff) -> (Addr<Order>, Notes<Instant>) {
    let (starts, note) = Notes::pair();
    (sim.spawn_supervised(policy, move || Counter(0, note.clone())).unwrap(), starts)
}

fn gaps(starts: &Notes<Instant>) -> Vec<Duration> {
    starts.all().windows(2).map(|pair| pair[1] - pair[0]).collect()
}

fn panic_times(counter: &Addr<Order>, times: usize) {
    (0..times).for_each(|_| counter.send(Order::Panic).unwrap());
}

#[test]
fn the_address_and_queued_mail_survive_and_the_state_does_not() {
    for seed in sim::seeds(20) {
        let sim = Sim::new(seed);
        let (counter, starts) = supervised(&sim, Backoff::default());
        assert_eq!([(); 2].map(|()| sim.ask(&counter, HOUR, Order::Count)), [Ok(1), Ok(2)]);
        panic_times(&counter, 3);
        assert_eq!(sim.ask(&counter, HOUR, Order::Count), Ok(1));
        assert_eq!(starts.count(), 4);
    }
}

#[test]
fn delays_double_up_to_the_longest_and_begin_again_after_a_long_run() {
    for seed in sim::seeds(20) {
        let sim = Sim::new(seed);
        let policy = Backoff::on_failure().delays(SECOND, 8 * SECOND).forever();
        let (counter, starts) = supervised(&sim, policy);
        panic_times(&counter, 6);
        sim.until(|| starts.count() == 7);
        sim.advance(10 * SECOND);
        panic_times(&counter, 1);
        sim.until(|| starts.count() == 8);

        let mut delays = gaps(&starts);
        delays[6] -= 10 * SECOND;
        for (delay, nominal) in delays.into_iter().zip([1, 2, 4, 8, 8, 8, 1].map(|n| n * SECOND)) {
            assert!(
                (nominal / 2..nominal + SECOND / 50).contains(&delay),
                "{delay:?}, {nominal:?}"
            );
        }
    }
}

#[test]
fn jitter_spreads_actors_that_fail_together_and_a_seed_replays_it() {
    let delays = |seed| {
        let sim = Sim::new(seed);
        sim.set_faults(Faults::NONE);
        let all = [(); 20].map(|()| supervised(&sim, Backoff::default().delays(HOUR, HOUR)));
        all.iter().for_each(|(counter, _)| panic_times(counter, 1));
        sim.advance(2 * HOUR);
        all.map(|(_, starts)| gaps(&starts)[0])
    };
    let first = delays(1);
    assert!(*first.iter().max().unwrap() - *first.iter().min().unwrap() > HOUR / 4);
    assert_eq!(first, delays(1));
    assert_ne!(first, delays(2));
}

#[test]
fn the_budget_counts_recent_restarts_and_its_end_buries_the_mail() {
    let sim = Sim::new(1);
    let (counter, starts) = supervised(&sim, Backoff::on_failure().budget(2, 60 * SECOND));
    panic_times(&counter, 2);
    sim.advance(61 * SECOND);
    panic_times(&counter, 10);
    assert_matches!(sim.join(&counter, HOUR), Ok(Exit::Panicked(_)));
    assert_eq!(starts.count(), 5);
    assert_eq!(sim.snapshot().loops.iter().map(|one| one.dead_letters).sum::<u64>(), 7);
}

#[test]
fn the_default_budget_ends_an_actor_that_can_never_be_built() {
    let (sim, (builds, note)) = (Sim::new(1), Notes::pair());
    let make = move || -> Counter {
        note.add(());
        panic!("no config")
    };
    let counter = sim.spawn_supervised(Backoff::default(), make).unwrap();
    assert_matches!(sim.join(&counter, HOUR), Ok(Exit::Panicked(_)));
    assert_eq!(builds.count(), 11);
}

#[test]
fn the_policy_chooses_the_exits_but_a_stop_from_outside_is_final() {
    let sim = Sim::new(1);
    let (usual, _) = supervised(&sim, Backoff::on_failure());
    let (always, starts) = supervised(&sim, Backoff::on_failure().when(|_| true));
    [&usual, &always].iter().for_each(|counter| counter.send(Order::Stop).unwrap());
    assert_matches!(sim.join(&usual, HOUR), Ok(Exit::Stopped));
    assert_eq!(sim.ask(&always, HOUR, Order::Count), Ok(1));
    always.stop();
    assert_matches!(sim.join(&always, HOUR), Ok(Exit::Stopped));
    assert_eq!(starts.count(), 2);
}

#[test]
fn a_client_reconnects_after_a_day_of_refusals_a_close_a_reset_and_silence() {
    for seed in sim::seeds(3) {
        let sim = Sim::new(seed);
        let client = script(|on, cx| match on {
            On::Started => cx.set_idle(Idle::Read, Some(30 * SECOND)).unwrap(),
            On::Idle(_) => cx.abort(),
            On::Line("goodbye") => cx.close(),
            _ => echo(on, cx),
        });
        let client = sim.connect_supervised(AT, Backoff::reconnect(), client).unwrap();
        client.send("queued".into()).unwrap();
        sim.advance(24 * HOUR);

        let server = sim.server(AT).unwrap();
        assert_eq!(server.accept().line(), "queued");
        assert!(sim.elapsed() < 24 * HOUR + 11 * SECOND);
        server.accept().reset();
        let _silent = server.accept();
        let mut last = server.accept();
        client.send("again".into()).unwrap();
        assert_eq!(last.line(), "again");
        last.send("goodbye\n");
        assert_matches!(sim.join(&client, HOUR), Ok(Exit::Stopped));
    }
}

#[test]
fn a_stop_or_a_shutdown_does_not_wait_for_the_next_attempt() {
    let mut sim = Sim::new(1);
    let policy = Backoff::reconnect().delays(HOUR, HOUR);
    let [stopped, left] =
        [(); 2].map(|()| sim.connect_supervised(AT, policy.clone(), script(echo)).unwrap());
    sim.advance(SECOND);
    stopped.stop();
    assert!(sim.join(&stopped, SECOND).is_ok());
    assert!(sim.shutdown().is_clean());
    assert!(left.is_closed() && sim.elapsed() < 3 * SECOND);
}
