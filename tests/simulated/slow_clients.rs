//! Whom a client that does not read may hold up, at the default limits.

use std::assert_matches;
use std::time::Duration;

use pinloop::sim::{self, Peer, Sim};
use pinloop::{Addr, Context, Exit, Failure, Group, Job, Limits, Listen, SlowMember, Source};

use crate::common::fixtures::{Count, handler, limited};
use crate::common::script::{Notes, On, Script, echo, noting_exits, script};
use crate::{AT, MILLISECOND, SECOND, sims, time_until};

const LINE: usize = 100_000;

/// Clients whose messages go to `body`.
struct Clients {
    peers: Vec<Peer>,
    addrs: Vec<Addr<String>>,
    exits: Notes<Exit>,
}

fn clients(
    sim: &Sim,
    count: usize,
    change: impl FnOnce(&mut Limits),
    mut body: impl FnMut(On<'_>, &mut Context<Script>) + Clone + Send + Sync + 'static,
) -> Clients {
    let (addrs, note) = Notes::pair();
    let (server, exits) = noting_exits(move |on, cx| match on {
        On::Started => note.add(cx.addr()),
        _ => body(on, cx),
    });
    limited(sim, change).listen(AT, server).unwrap();
    let peers = (0..count).map(|_| (sim.client(AT).unwrap(), sim.settle()).0).collect();
    Clients { peers, addrs: addrs.all(), exits }
}

/// Sends a line, and lets it arrive.
fn send(sim: &Sim, source: &Source, to: &Addr<String>) -> bool {
    let sent = source.enter(|| to.send("x".repeat(LINE - 1)));
    sim.settle();
    sent.is_ok()
}

fn fill(sim: &Sim, source: &Source, to: &Addr<String>) {
    assert!((0..20).any(|_| send(sim, source, to) && source.is_paused()), "it was never paused");
}

fn wait(sim: &Sim, source: &Source) -> Duration {
    time_until(sim, || !source.is_paused())
}

#[test]
fn a_source_that_feeds_one_client_is_paced_until_the_stall_deadline() {
    for sim in sims(2) {
        let (all, source) = (clients(&sim, 2, |_| (), echo), Source::new());
        // What it did before the client blocked does not count.
        send(&sim, &source, &all.addrs[1]);
        fill(&sim, &source, &all.addrs[0]);
        assert_eq!(wait(&sim, &source).as_secs_f64().round(), 30.0);
        assert_matches!(all.exits.all()[..], [Exit::Stalled]);
    }
}

#[test]
fn a_direct_sender_stays_paced_whatever_else_it_sends() {
    for sim in sims(2) {
        let (mut all, source) = (clients(&sim, 2, |_| (), echo), Source::new());
        fill(&sim, &source, &all.addrs[0]);
        source.enter(|| all.addrs[1].send("hello".into())).unwrap();
        sim.advance(20 * SECOND);
        assert!(source.is_paused() && all.exits.count() == 0);
        sim.until(|| (all.peers[0].received(), !source.is_paused()).1);
    }
}

#[test]
fn a_short_direct_message_to_a_stalled_client_pauses_its_sender_only_above_lag() {
    for sim in sims(2).take(3) {
        let all = clients(&sim, 1, |_| (), echo);
        let is_short_message_paused = || {
            let source = Source::new();
            source.enter(|| all.addrs[0].send("hi".into())).unwrap();
            sim.settle();
            source.is_paused()
        };
        fill(&sim, &Source::new(), &all.addrs[0]);
        assert!(!is_short_message_paused());
        (0..90).for_each(|_| assert!(send(&sim, &Source::new(), &all.addrs[0])));
        assert!(is_short_message_paused() && all.exits.count() == 0);
    }
}

#[test]
fn a_leased_upstream_delivers_a_whole_download_although_another_client_writes_to_it() {
    for sim in sims(2).take(2) {
        let (upstreams, known) = Notes::<Addr<String>>::pair();
        let forward = move |on: On<'_>, cx: &mut Context<Script>| match on {
            On::Line(line) => known.all()[0].send(line.into()).unwrap(),
            _ => echo(on, cx),
        };
        let mut all = clients(&sim, 2, |_| (), forward);
        let (slow, server) = (all.addrs[0].clone(), sim.server("127.0.0.1:9").unwrap());
        let relay = script(move |on, _| {
            if let On::Line(line) = on {
                slow.send(line.into()).unwrap();
            }
        });
        upstreams.add(sim.connect(server.address(), relay).unwrap());
        let mut backend = server.accept();
        backend.send(("x".repeat(LINE) + "\n").repeat(120));
        sim.advance(SECOND);
        all.peers[1].send("cancel\n");
        sim.advance(20 * SECOND);
        assert!(backend.unread() > 0);
        (0..120).for_each(|_| assert_eq!(all.peers[0].line().len(), LINE));
    }
}

/// Sends 12 MB through an actor that passes each line to `route`, and returns how the first of two
/// clients, which does not read, has ended.
fn route_to_stalled_client(
    sim: &Sim,
    is_declared: bool,
    route: fn(&[Addr<String>], String),
) -> Option<Exit> {
    let (mut all, source) = (clients(sim, 2, |_| (), echo), Source::new());
    let addrs = all.addrs.clone();
    let router = handler(sim, move |line, cx| {
        if is_declared {
            cx.declare_shared();
        }
        route(&addrs, line);
    });
    for _ in 0..120 {
        if !source.is_paused() {
            send(sim, &source, &router);
        }
        while !(sim.settle(), all.peers[1].received()).1.is_empty() {}
    }
    sim.advance(5 * SECOND);
    assert_eq!(source.is_paused(), all.exits.count() == 0);
    all.exits.all().pop()
}

#[test]
fn traffic_is_shared_if_its_actor_says_so_or_broadcasts_it_and_otherwise_direct() {
    let to_first: fn(&[Addr<String>], String) = |addrs, line| _ = addrs[0].send(line);
    let to_all: fn(&[Addr<String>], String) =
        |addrs, line| addrs.iter().for_each(|addr| _ = addr.send(line.clone()));
    let to_first_twice: fn(&[Addr<String>], String) =
        |addrs, line| (0..2).for_each(|_| _ = addrs[0].send(line.clone()));
    assert_matches!(route_to_stalled_client(&Sim::new(1), false, to_first), None);
    assert_matches!(route_to_stalled_client(&Sim::new(1), false, to_first_twice), None);
    assert_matches!(route_to_stalled_client(&Sim::new(1), true, to_first), Some(Exit::Evicted));
    assert_matches!(route_to_stalled_client(&Sim::new(1), false, to_all), Some(Exit::Evicted));
}

#[test]
fn a_member_that_reads_its_own_snapshot_does_not_pause_the_room() {
    let (sim, group, source) = (Sim::new(1), Group::new(), Source::new());
    let send_snapshot = |on: On<'_>, cx: &mut Context<Script>| match on {
        On::Line(_) => (0..200).for_each(|_| cx.write("s".repeat(LINE))),
        _ => echo(on, cx),
    };
    let mut all = clients(&sim, 1, |_| (), send_snapshot);
    group.join(all.addrs[0].clone());
    all.peers[0].send("snapshot\n");
    for _ in 0..100 {
        source.enter(|| group.publish("x".repeat(5000))).unwrap();
        sim.advance(50 * MILLISECOND);
        assert!(!all.peers[0].received_up_to(LINE).is_empty() && !source.is_paused());
    }
}

#[test]
fn a_send_from_a_task_to_a_client_that_misses_messages_succeeds() {
    let sim = Sim::new(1);
    let all = clients(&sim, 1, |limits| limits.slow_client = SlowMember::Drop, echo);
    (0..100).for_each(|_| assert!(send(&sim, &Source::new(), &all.addrs[0])));
    sim.advance(2 * SECOND);
    let ((results, recorded), client) = (Notes::pair(), all.addrs[0].clone());
    let stalled = sim
        .connect_supervised("127.0.0.1:9", |_: &pinloop::Ended| Some(SECOND), script(echo))
        .unwrap();
    let sender = handler(&sim, move |(), cx| {
        // While its origin is paused, a task sends by a path of its own.
        (0..2000).for_each(|_| stalled.send(String::new()).unwrap());
        let (client, recorded) = (client.clone(), recorded.clone());
        cx.spawn(async move |task| {
            recorded.add(task.send(&client, "dropped".into()).await);
            Ok(())
        });
    });
    Source::new().enter(|| sender.send(())).unwrap();
    sim.until(|| results.count() == 1);
    assert_eq!(results.all(), [Ok(())]);
}

#[test]
fn a_client_without_a_group_can_miss_messages_and_is_told_how_many() {
    for sim in sims(2).take(3) {
        let drops = |limits: &mut Limits| limits.slow_client = SlowMember::Drop;
        let mut all = clients(&sim, 1, drops, |on, cx| match on {
            On::Lagged(missed) => cx.write(format!("missed {missed}")),
            _ => echo(on, cx),
        });
        let source = Source::new();
        source.declare_shared();
        for _ in 0..150 {
            assert!(send(&sim, &source, &all.addrs[0]));
            sim.advance(10 * MILLISECOND);
        }
        let mut lines = std::iter::repeat_with(|| all.peers[0].line()).enumerate();
        let (got, notice) = lines.find(|(_, line)| line.starts_with("missed")).unwrap();
        assert_eq!(notice, format!("missed {}", 150 - got));
    }
}

#[test]
fn what_waits_behind_a_clients_own_job_holds_nobody_and_evicts_nobody() {
    for sim in sims(2).take(3) {
        let mut all = clients(
            &sim,
            1,
            |_| (),
            |on, cx| match on {
                On::Line("slow") => {
                    cx.offload_then(|| sim::spend(5 * SECOND), |_, _, cx| cx.write("done"))
                }
                _ => echo(on, cx),
            },
        );
        let (source, group) = (Source::new(), Group::new());
        group.join(all.addrs[0].clone());
        all.peers[0].send("slow\nping\n");
        for _ in 0..120 {
            sim.advance(20 * MILLISECOND);
            assert!(!source.is_paused());
            assert_eq!(source.enter(|| group.publish("x".repeat(LINE))), Ok(1));
        }
        assert_eq!([(); 2].map(|()| all.peers[0].line()), ["done", "ping"]);
    }
}

#[test]
fn a_write_that_may_be_refused_pauses_nobody() {
    for sim in sims(2) {
        let (levels, note) = Notes::pair();
        let all = clients(
            &sim,
            1,
            |_| (),
            move |on, cx| {
                if let On::Message(line) = on
                    && let Err(refused) = cx.try_write(line)
                {
                    assert_eq!((refused.message, refused.reason), (line, Failure::Full));
                    note.add(cx.unsent());
                }
            },
        );
        let source = Source::new();
        (0..20).for_each(|_| assert!(send(&sim, &source, &all.addrs[0]) && !source.is_paused()));
        assert!(levels.count() > 10 && levels.all().iter().all(|level| *level < 256 * 1024 + LINE));
    }
}

#[test]
fn a_push_does_not_wait_for_an_earlier_reply() {
    for sim in sims(2) {
        let mut all = clients(
            &sim,
            1,
            |_| (),
            |on, cx| match on {
                On::Line("slow") => {
                    cx.offload_then(|| sim::spend(SECOND), |_, _, cx| cx.write("done"))
                }
                On::Line(line) => (cx.push("pushed"), cx.write(line)).0,
                _ => {}
            },
        );
        all.peers[0].send("slow\nreply\n");
        assert_eq!([(); 3].map(|()| all.peers[0].line()), ["pushed", "done", "reply"]);
    }
}

#[test]
fn try_send_in_a_callback_is_refused_and_never_pauses_its_caller() {
    for sim in sims(2) {
        let (all, refused) = (clients(&sim, 1, |_| (), echo), Count::default());
        let (to, count, source) = (all.addrs[0].clone(), refused.clone(), Source::new());
        let caller = handler(&sim, move |line, _| _ = count.add(to.try_send(line).is_err().into()));
        (0..20).for_each(|_| assert!(send(&sim, &source, &caller) && !source.is_paused()));
        assert!((10..18).contains(&refused.get()), "{}", refused.get());
    }
}

#[test]
fn what_ended_clients_have_left_in_a_shared_queue_pauses_their_listener() {
    for sim in sims(2).take(3) {
        let server = sim.server("127.0.0.1:9").unwrap();
        let upstream = sim.connect(server.address(), script(echo)).unwrap();
        let mut backend = server.accept();
        let post = script(move |on, cx| {
            if let On::Line(line) = on {
                upstream.send(line.into()).unwrap();
                cx.close();
            }
        });
        sim.listen(AT, post).unwrap();
        for _ in 0..100 {
            let mut client = sim.client(AT).unwrap();
            client.send("x".repeat(9999) + "\n");
            client.close_write();
            sim.settle();
        }
        assert!((40..80).contains(&sim.snapshot().listeners[0].accepted));
        (0..100).for_each(|_| assert_eq!(backend.line().len(), 9999));
    }
}

#[test]
fn one_client_that_leaves_a_stuck_upstream_of_its_own_does_not_pause_the_listener() {
    for sim in sims(2) {
        let (server, mut upstream) = (sim.server("127.0.0.1:9").unwrap(), None::<Addr<String>>);
        let proxy = script(move |on, cx| match on {
            On::Line("ping") => cx.write("pong"),
            On::Line(line) => {
                let connect = || cx.here().connect("127.0.0.1:9", script(echo)).unwrap();
                upstream.get_or_insert_with(connect).send(line.into()).unwrap();
            }
            _ => {}
        });
        sim.listen(AT, proxy).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send(("x".repeat(LINE) + "\n").repeat(20));
        let _stuck = server.accept();
        sim.advance(SECOND);
        client.reset();
        sim.settle();
        let mut next = sim.client(AT).unwrap();
        next.send("ping\n");
        assert!(time_until(&sim, || !next.received().is_empty()) < SECOND);
    }
}

#[test]
fn jobs_that_closed_clients_have_left_pause_their_listener_only_at_the_hard_limit() {
    for (hard, is_paused) in [(10_000, false), (100, true)] {
        let items = pinloop::Marks { low: 4, high: 8, hard };
        let queue = pinloop::Capacity { items, ..Limits::default().mailbox };
        let sim = Sim::new(1);
        let config = pinloop::PoolConfig::new("slow", 1).queue(queue);
        let pool = sim.pool(config, || Ok::<_, !>(())).unwrap();
        let server = script(move |on, cx| {
            if let On::Line(_) = on {
                (0..4)
                    .for_each(|_| cx.offload_then(pool.job(|()| sim::spend(SECOND)), |_, _, _| ()));
                cx.abort();
            }
        });
        sim.listen(AT, server).unwrap();
        for _ in 0..100 {
            let mut client = sim.client(AT).unwrap();
            client.send("work\n");
            sim.advance(MILLISECOND);
        }
        assert_eq!(sim.snapshot().listeners[0].accepted < 100, is_paused);
    }
}

#[test]
fn the_jobs_of_ended_actors_share_one_turn() {
    for sim in sims(2).take(3) {
        let ran = Count::default();
        for _ in 0..400 {
            let ran = ran.clone();
            let leaver = handler(&sim, move |(), cx| {
                let ran = ran.clone();
                cx.offload_then(
                    Job::new(move || (sim::spend(10 * MILLISECOND), ran.add(1))),
                    |_, _, _| (),
                );
                cx.stop();
            });
            leaver.send(()).unwrap();
        }
        sim.settle();
        let living = handler(&sim, |reply: pinloop::Reply<()>, cx| {
            cx.offload_then(|| (), |_, _, _| reply.send(()))
        });
        assert_eq!(sim.ask(&living, 50 * MILLISECOND, |reply| reply), Ok(()));
        assert!(
            time_until(&sim, || ran.get() == 400) < 1100 * MILLISECOND,
            "they use every worker"
        );
    }
}

#[test]
fn a_streamed_write_does_not_wait_for_the_applications_jobs() {
    for sim in sims(2) {
        let mut all = clients(
            &sim,
            5,
            |_| (),
            |on, cx| match on {
                On::Line("file") => cx.write_from(&b"contents\n"[..]),
                On::Line(_) => cx.offload_then(|| sim::spend(20 * SECOND), |_, _, _| ()),
                _ => {}
            },
        );
        all.peers[1..].iter_mut().for_each(|peer| peer.send("slow\n"));
        sim.settle();
        all.peers[0].send("file\n");
        assert_eq!(all.peers[0].line(), "contents");
        assert!(sim.elapsed() < SECOND);
    }
}

#[test]
fn at_the_cap_a_client_that_has_never_spoken_makes_way() {
    for sim in sims(2) {
        sim.listen(Listen::new(AT).max_connections(2), script(echo)).unwrap();
        let [mut speaker, silent] = [(); 2].map(|()| sim.client(AT).unwrap());
        speaker.send("hello\n");
        let is_served = || {
            let mut newcomer = sim.client(AT).unwrap();
            newcomer.send("hello\n");
            sim.advance(SECOND);
            (!newcomer.is_closed()).then_some(newcomer)
        };
        sim.advance(8 * SECOND);
        assert!(is_served().is_none() && !silent.is_closed());
        sim.advance(2 * SECOND);
        let newcomer = is_served();
        assert!(newcomer.is_some() && silent.is_closed());
        assert_eq!(sim.snapshot().listeners[0].timeouts, [("silent_at_max_connections", 1)]);
        sim.advance(60 * SECOND);
        assert!(is_served().is_none() && !speaker.is_closed());
    }
}

#[test]
fn a_storm_of_handshakes_does_not_hold_up_an_open_connection() {
    struct Costly;

    impl pinloop::Stage for Costly {
        fn handshake(&mut self, below: &mut pinloop::Below) -> std::io::Result<()> {
            std::io::Read::read_exact(below, &mut [0]).map(|()| sim::spend(2 * MILLISECOND))
        }
    }

    for sim in sims(1).take(3) {
        sim.listen(Listen::new(AT).stage(|| Costly), script(echo)).unwrap();
        let mut crowd: Vec<_> = (0..300).map(|_| sim.client(AT).unwrap()).collect();
        let mut open = crowd.remove(0);
        open.send("!");
        sim.settle();
        crowd.iter_mut().for_each(|client| client.send("!"));
        sim.advance(5 * MILLISECOND);
        open.send("ping\n");
        assert!(time_until(&sim, || !open.received().is_empty()) < 20 * MILLISECOND);
    }
}
