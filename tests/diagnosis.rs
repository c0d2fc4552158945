//! What a runtime says about itself: figures, blocked loops, pauses and broken pollers.

mod common;

use std::sync::{Arc, Barrier};
use std::time::Duration;

use common::logs;
use common::script::{On, echo, script};
use common::{Client, wait_until};
use pinloop::sim::{self, PollerFault, Sim};
use pinloop::{Actor, Context, Group, GroupConfig, Listen, Reason, Runtime, SlowMember};

const AT: &str = "127.0.0.1:7";
const SECOND: Duration = Duration::from_secs(1);

struct Sink;

impl Actor for Sink {
    type Message = ();

    fn message(&mut self, (): (), _: &mut Context<Self>) {}
}

#[test]
fn the_watchdog_and_the_snapshot_name_a_loop_while_it_is_still_blocked() {
    logs::capture();
    let builder = Runtime::builder().extra_loops("stuck", 1).extra_loops("resting", 1);
    let runtime = builder.watchdog(Some(Duration::from_millis(50))).build().unwrap();
    let gate = Arc::new(Barrier::new(2));
    let held = gate.clone();
    let server = script(move |on, cx| {
        if let On::Line(_) = on {
            held.wait();
        }
        echo(on, cx);
    });
    let listener = runtime.named("stuck").unwrap().listen("127.0.0.1:0", server).unwrap();
    let mut client = Client::connect(listener.address());
    client.send("block\n");

    let warning = r#"stuck-0 actor="diagnosis::common::script::Script" callback="frame" blocked"#;
    wait_until("it has warned twice", || logs::with(warning).len() >= 2);
    let snapshot = runtime.snapshot();
    let blocked = |name| snapshot.loops.iter().find(|one| one.name == name).unwrap().blocked_for;
    assert!(blocked("stuck-0") >= Duration::from_millis(100));
    wait_until("a loop at rest is not blocked", || {
        runtime.snapshot().loops.last().unwrap().blocked_for.is_zero()
    });
    gate.wait();
    assert_eq!(client.line(), "block");
}

#[test]
fn the_watchdog_names_a_task_that_blocks() {
    logs::capture();
    let builder = Runtime::builder().extra_loops("tasks", 1);
    let runtime = builder.watchdog(Some(Duration::from_millis(50))).build().unwrap();
    let server = script(|on, cx| {
        if let On::Line(_) = on {
            cx.spawn(async |me| {
                let warning =
                    r#"name=tasks-0 actor="diagnosis::common::script::Script" callback="task""#;
                wait_until("it has warned", || !logs::with(warning).is_empty());
                me.write("warned").await
            });
        }
    });
    let listener = runtime.named("tasks").unwrap().listen("127.0.0.1:0", server).unwrap();
    let mut client = Client::connect(listener.address());
    client.send("block\n");
    assert_eq!(client.line(), "warned");
}

#[test]
fn the_figures_follow_connections_mail_timers_and_jobs() {
    let sim = Sim::builder().loops(1).simulate(1).unwrap();
    let figures = || sim.snapshot().loops.remove(0);
    let server = script(|on, cx| match on {
        On::Line("timer") => drop(cx.after(SECOND, "late".into())),
        On::Line("job") => cx.offload_then(|| sim::spend(SECOND), |_, _, cx| cx.write("done")),
        _ => echo(on, cx),
    });
    sim.listen(Listen::new(AT).max_connections(2), server).unwrap();
    let [mut client, other, _refused] = [(); 3].map(|()| sim.client(AT).unwrap());
    let sink = sim.spawn(|| Sink).unwrap();
    client.send("timer\njob\n");
    sim.advance(SECOND / 2);
    let (one, pool) = (figures(), sim.snapshot().pools.remove(0));
    assert_eq!((one.actors, one.connections, one.refused_connections), (4, 2, 1));
    assert_eq!((pool.workers, pool.queued_jobs, pool.started_jobs), (4, 1, 1));
    assert!(!one.io_time.is_zero() && !one.task_time.is_zero());

    sim.stall("loop-0", 3 * SECOND);
    (0..5).for_each(|_| sink.send(()).unwrap());
    assert_eq!((figures().queued_mail, figures().wake_ups), (5, one.wake_ups + 1));
    assert_eq!([client.line(), client.line()], ["late", "done"]);
    assert_eq!(figures().timer_lag.as_secs(), 2);

    sink.stop();
    sink.send(()).unwrap_or_default();
    drop((client, other));
    sim.advance(SECOND);
    let one = figures();
    assert_eq!((one.actors, one.connections, one.queued_mail), (1, 0, 0));
    assert_eq!(sim.snapshot().pools[0].queued_jobs, 0);
}

#[test]
fn a_paused_connection_names_the_full_mailbox_and_for_how_long() {
    let sim = Sim::builder().loops(1).extra_loops("back", 1).simulate(1).unwrap();
    let sink = sim.named("back").unwrap().spawn(|| Sink).unwrap();
    sim.listen(AT, script(move |_, _| sink.send(()).unwrap())).unwrap();
    sim.settle();
    sim.stall("back-0", 20 * SECOND);
    let mut client = sim.client(AT).unwrap();
    client.send("line\n".repeat(2000));
    sim.advance(7 * SECOND + SECOND / 2);

    let [paused] = &sim.paused()[..] else { panic!("{:?}", sim.paused()) };
    assert_eq!(
        paused.to_string(),
        "diagnosis::common::script::Script (loop-0/2) is paused for 7.5s by the full \
         mailbox of diagnosis::Sink (back-0/1), last drained 7.5s ago"
    );
    assert!(sim.snapshot().loops[1].pauses.contains(&(Reason::Mailbox, 1)));
    sim.advance(20 * SECOND);
    assert!(sim.paused().is_empty());
}

#[test]
fn the_chain_leads_through_a_group_to_the_peer_that_stopped_reading() {
    let (sim, mut config) = (Sim::new(1), GroupConfig::default());
    config.policy = SlowMember::Pace;
    let group = Group::with_config(config);
    let server = script(move |on, cx| match on {
        On::Line("join") => drop(group.join(cx.addr())),
        On::Line(line) => drop(group.publish(line.to_owned())),
        _ => echo(on, cx),
    });
    sim.listen(AT, server).unwrap();
    let [mut member, mut publisher] = [(); 2].map(|()| sim.client(AT).unwrap());
    member.send("join\n");
    sim.settle();
    publisher.send(format!("{}\n", "x".repeat(10_000)).repeat(1000));
    sim.advance(5 * SECOND + SECOND / 2);

    let [paused] = &sim.paused()[..] else { panic!("{:?}", sim.paused()) };
    let (first, second) = (&paused.pauses[0], &paused.pauses[0].behind[0]);
    assert_eq!((first.reason, second.reason), (Reason::Group, Reason::Output));
    assert_eq!((first.lasted.as_secs(), second.still.as_secs()), (5, 5));
    assert!(paused.to_string().contains("whose peer last read 5."), "{paused}");
}

#[test]
fn a_failed_or_spinning_poller_is_rebuilt_and_loses_nothing() {
    for seed in sim::seeds(10) {
        let sim = Sim::new(seed);
        sim.listen(AT, script(echo)).unwrap();
        let mut old = sim.client(AT).unwrap();
        for (rebuilds, fault) in [(1, PollerFault::Fails), (2, PollerFault::Spins)] {
            sim.settle();
            sim.break_pollers(fault);
            for client in [&mut sim.client(AT).unwrap(), &mut old] {
                client.send("hi\n");
                assert_eq!(client.line(), "hi");
            }
            sim.until(|| sim.snapshot().loops.iter().all(|one| one.poller_rebuilds == rebuilds));
        }
        assert!(sim.snapshot().loops.iter().all(|one| one.empty_polls >= 512));
    }
}
