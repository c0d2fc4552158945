//! Loops: their threads, tasks, placement and settings.

use std::assert_matches;
use std::rc::Rc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use pinloop::{Actor, Capacity, Context, Error, Exit, Failure, Limits, Marks, Runtime};

use crate::common::fixtures::*;
use crate::common::{TEST_TIMEOUT, wait_until};

#[test]
fn there_is_one_loop_for_each_cpu() {
    let cpus = std::thread::available_parallelism().unwrap().get();
    assert_eq!(Runtime::new().unwrap().each().len(), cpus);
}

#[test]
fn a_closure_runs_on_the_chosen_loop_and_can_tell() {
    let runtime = runtime(3);
    assert!(!runtime.is_current());
    for (index, one) in runtime.each().enumerate() {
        let all: Vec<_> = runtime.each().collect();
        let current =
            on_loop(&one, move || all.iter().map(|one| one.is_current()).collect::<Vec<_>>());
        assert_eq!(current, [0, 1, 2].map(|other| other == index));
        assert_eq!(on_loop(&one, thread_name), format!("loop-{index}"));
    }
}

#[test]
fn closures_run_in_order_then_at_the_end_of_the_turn_then_after_their_delay() {
    // At this ratio no time budget can cut the turn short.
    let runtime = Runtime::builder().loops(1).io_ratio(100).build().unwrap();
    let (sender, ran) = mpsc::channel();
    let note = |name: &'static str| {
        let sender = sender.clone();
        move || sender.send((name, Instant::now())).unwrap()
    };
    let (delay, start) = (Duration::from_millis(20), Instant::now());
    let blocked = Latch::block(&runtime);
    runtime.run_after(delay, note("later")).unwrap();
    runtime.run_last(note("last")).unwrap();
    runtime.run(note("first")).unwrap();
    runtime.run(note("second")).unwrap();
    blocked.open();
    let (names, times): (Vec<_>, Vec<_>) = take(&ran, 4).into_iter().unzip();
    assert_eq!(names, ["first", "second", "last", "later"]);
    assert!(times[3] - start >= delay);
}

#[test]
fn actors_are_placed_in_turn_or_by_load_or_beside_another() {
    let runtime = runtime(3);
    let home = |actor: &_| inside::<Puppet, _>(actor, |_| thread_name());
    let actors = [(); 6].map(|()| puppet(&runtime));
    assert_eq!(actors.each_ref().map(home), [0, 1, 2, 0, 1, 2].map(|n| format!("loop-{n}")));

    for actor in [&actors[1], &actors[4]] {
        actor.stop();
        actor.join(TEST_TIMEOUT).unwrap();
    }
    assert_eq!([(); 2].map(|()| home(&puppet(&runtime.least_loaded()))), ["loop-1"; 2]);
    assert_eq!(home(&puppet(&runtime.beside(&actors[2]).unwrap())), "loop-2");
    assert_eq!(home(&inside(&actors[2], |cx| puppet(&cx.here()))), "loop-2");
    assert!(crate::common::fixtures::runtime(1).beside(&actors[2]).is_none());
}

#[test]
fn an_actor_is_built_run_and_dropped_on_its_loop() {
    struct Witness(Rc<Sender<String>>);
    impl Witness {
        fn note(&self, what: &str) {
            self.0.send(format!("{what} on {}", thread_name())).unwrap();
        }
    }
    impl Actor for Witness {
        type Message = ();
        fn started(&mut self, _: &mut Context<Self>) {
            self.note("started");
        }
        fn message(&mut self, (): (), _: &mut Context<Self>) {
            self.note("message");
        }
        fn stopped(&mut self, why: &Exit, _: &mut Context<Self>) {
            self.note(&why.to_string());
        }
    }
    impl Drop for Witness {
        fn drop(&mut self) {
            self.note("dropped");
        }
    }

    let runtime = runtime(2);
    let (sender, seen) = mpsc::channel();
    let actor = nth(&runtime, 1).spawn(|| Witness(Rc::new(sender))).unwrap();
    actor.send(()).unwrap();
    actor.stop();
    assert_matches!(actor.join(TEST_TIMEOUT), Ok(Exit::Stopped));
    let expected =
        ["started", "message", "stopped", "dropped"].map(|what| format!("{what} on loop-1"));
    assert_eq!(seen.try_iter().collect::<Vec<_>>(), expected);
}

#[test]
#[cfg(target_os = "linux")]
fn a_pinned_loop_may_use_one_cpu() {
    let runtime = Runtime::builder().loops(2).pin_to_cpus(true).build().unwrap();
    let cpus = core_affinity::get_core_ids().unwrap();
    for (one, cpu) in runtime.each().zip(cpus.into_iter().cycle()) {
        assert_eq!(on_loop(&one, core_affinity::get_core_ids), Some(vec![cpu]));
    }
}

#[test]
fn an_idle_loop_does_not_turn() {
    let runtime = runtime(1);
    let (mut client, peer) = Server::echo(&runtime).connect();
    client.ping();
    inside(&peer, |cx| cx.after(Duration::from_secs(3600), step(|_| ())));
    until_at_rest(&runtime);
    client.ping();
}

#[test]
fn no_wake_up_is_lost_in_many_rounds_against_an_idle_loop() {
    let runtime = runtime(1);
    let (actor, seen) = recorder(&runtime);
    for round in 0..20_000 {
        actor.send(round).unwrap();
        assert_eq!(next(&seen), round);
    }
}

#[test]
fn sends_to_a_loop_that_is_awake_make_no_wake_up() {
    let runtime = runtime(1);
    let blocked = Latch::block(&runtime);
    let before = runtime.snapshot().loops[0].wake_ups;
    let actors = [(); 100].map(|()| recorder(&runtime));
    actors.iter().for_each(|(actor, _)| actor.send(7).unwrap());
    assert_eq!(runtime.snapshot().loops[0].wake_ups, before);
    blocked.open();
    assert!(actors.iter().all(|(_, seen)| next(seen) == 7));
}

#[test]
fn endless_mail_starves_neither_sockets_nor_timers_at_any_ratio() {
    for ratio in [1, 50, 100] {
        let runtime = Runtime::builder().loops(1).io_ratio(ratio).build().unwrap();
        let spinner = handler(&runtime, |(), cx| cx.addr().send(()).unwrap());
        spinner.send(()).unwrap();
        Server::echo(&runtime).connect().0.ping();
        let fired = Latch::default();
        let fire = fired.clone();
        runtime.run_after(Duration::from_millis(1), move || fire.open()).unwrap();
        wait_until("the timer fires", || fired.is_open());
        spinner.stop();
    }
}

#[test]
fn a_call_that_would_block_a_loop_is_an_error() {
    let runtime = runtime(1);
    let listener = Server::echo(&runtime).listener;
    let failures = inside(&puppet(&runtime), move |cx| {
        let own = cx.addr();
        [
            own.send_timeout(step(|_| ()), TEST_TIMEOUT).unwrap_err().reason,
            own.ask(TEST_TIMEOUT, |reply| step(|_| reply.send(()))).unwrap_err(),
            own.join(TEST_TIMEOUT).unwrap_err(),
            listener.join(TEST_TIMEOUT).unwrap_err(),
        ]
    });
    assert_eq!(failures, [const { Failure::WouldBlock }; 4]);
}

#[test]
fn a_bad_setting_is_an_error_that_names_it() {
    let with = |change: fn(&mut Limits)| {
        let mut limits = Limits::default();
        change(&mut limits);
        Runtime::builder().limits(limits)
    };
    for (builder, cause) in [
        (Runtime::builder().loops(0), "number of loops"),
        (Runtime::builder().workers(0), "at least one worker"),
        (Runtime::builder().io_ratio(0), "io_ratio"),
        (Runtime::builder().io_ratio(101), "io_ratio"),
        (Runtime::builder().extra_loops("loop", 1), "two sets of loops"),
        (with(|limits| limits.mailbox = Capacity::items(9, 8)), "mailbox: the low mark (9 items)"),
        (with(|limits| limits.requests = Capacity::items(9, 8)), "requests: the low mark"),
        (with(|limits| limits.output = Marks::bytes(9, 8)), "output: the low mark (9 bytes)"),
        (with(|limits| limits.stall = Duration::ZERO), "stall deadline"),
    ] {
        let error = builder.build().unwrap_err();
        assert!(matches!(&error, Error::Config(text) if text.contains(cause)), "{error}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_pool_that_a_pinned_loop_starts_is_not_pinned() {
    let cpus = || std::thread::available_parallelism().unwrap().get();
    let runtime = Runtime::builder().loops(1).pin_to_cpus(true).build().unwrap();
    let (sender, seen) = std::sync::mpsc::channel();
    let on_loop = inside(&puppet(&runtime), move |cx| {
        let init = || Ok::<_, !>(());
        let pool = cx.loops().pool(pinloop::PoolConfig::new("late", 1), init).unwrap();
        cx.offload_then(pool.job(move |()| cpus()), move |_, cpus, _| sender.send(cpus).unwrap());
        cpus()
    });
    assert_eq!((on_loop, next(&seen)), (1, Ok(cpus())));
}

#[test]
fn a_count_of_workers_holds_beside_a_pool_config() {
    let config = || pinloop::PoolConfig::new("jobs", 5);
    let builder = || Runtime::builder().loops(1);
    let builders = [
        builder().workers(3).pool_config(config()),
        builder().pool_config(config()).workers(3),
        builder().pool_config(config()),
    ];
    assert_eq!(builders.map(|it| it.build().unwrap().snapshot().pools[0].workers), [3, 3, 5]);
}

#[test]
fn an_actor_knows_the_position_of_its_loop() {
    let runtime = Runtime::builder().loops(3).extra_loops("aside", 2).build().unwrap();
    let all = runtime.each().chain(runtime.named("aside").unwrap().each());
    let indexes: Vec<_> = all.map(|one| inside(&puppet(&one), |cx| cx.loop_index())).collect();
    assert_eq!(indexes, [0, 1, 2, 0, 1]);
}
