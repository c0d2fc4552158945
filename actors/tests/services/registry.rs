//! Names for actors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use pinloop::sim::{self, Sim};
use pinloop::{Actor, Capacity, Context, Exit, Failure, Limits, Runtime};
use pinloop_actors::registry::Registry;
use pinloop_actors::supervise::Backoff;

use crate::common::TEST_TIMEOUT;

struct Fragile;

impl Actor for Fragile {
    type Message = ();

    fn message(&mut self, (): (), _: &mut Context<Self>) {
        panic!("fragile");
    }
}

#[test]
fn of_racing_claims_one_wins_and_the_rest_learn_which() {
    let (runtime, registry, start) = (Runtime::new().unwrap(), Registry::new(), Barrier::new(4));
    let race = || {
        let me = runtime.spawn(|| Fragile).unwrap();
        start.wait();
        let holder = |n: u32| match registry.claim(&n.to_string(), &me) {
            Ok(()) => me.clone(),
            Err(taken) => taken.holder,
        };
        (0..2000).map(holder).collect::<Vec<_>>()
    };
    let views = thread::scope(|s| [(); 4].map(|()| s.spawn(race)).map(|t| t.join().unwrap()));
    let holders: Vec<_> = (0..2000).map(|n| registry.get(&n.to_string()).unwrap()).collect();
    assert!(views.iter().all(|view| *view == holders));
}

#[test]
fn a_name_is_free_once_its_actor_ends_or_gives_it_up_but_survives_a_restart() {
    let (sim, registry) = (Sim::new(1), Registry::new());
    let first = sim.spawn(|| Fragile).unwrap();
    let second = sim.spawn_supervised(Backoff::on_failure(), || Fragile).unwrap();
    for name in ["b", "a", "a"] {
        registry.claim(name, &first).unwrap();
    }
    assert_eq!(registry.claim("a", &second).unwrap_err().holder, first);
    assert!(!registry.release("a", &second));
    assert_eq!(registry.names(), ["a", "b"]);

    first.send(()).unwrap();
    sim.join(&first, TEST_TIMEOUT).unwrap();
    assert_eq!(registry.get("b"), None);
    registry.claim("a", &second).unwrap();
    second.send(()).unwrap();
    sim.settle();
    assert_eq!((registry.get("a"), registry.names()), (Some(second.clone()), vec!["a".into()]));
    assert!(registry.release("a", &second));
    assert_eq!(registry.get("a"), None);
}

#[test]
fn the_names_of_ended_actors_do_not_pile_up() {
    let (sim, registry, kept) = (Sim::new(1), Registry::new(), Arc::new(()));
    for n in 0..500 {
        let (actor, token) = (sim.spawn(|| Fragile).unwrap(), kept.clone());
        registry.claim(&n.to_string(), &actor.weigh(move |()| Arc::strong_count(&token))).unwrap();
        actor.stop();
        sim.join(&actor, TEST_TIMEOUT).unwrap();
    }
    assert!(Arc::strong_count(&kept) < 5);
}

#[test]
fn racing_get_or_spawn_calls_spawn_once() {
    let (runtime, registry, start) = (Runtime::new().unwrap(), Registry::new(), Barrier::new(4));
    let spawn_count = AtomicUsize::new(0);
    let spawn = || {
        spawn_count.fetch_add(1, SeqCst);
        thread::yield_now();
        runtime.spawn(|| Fragile)
    };
    let race = || {
        start.wait();
        Vec::from_iter((0..200).map(|n| registry.get_or_spawn(&n.to_string(), spawn).unwrap()))
    };
    let views = thread::scope(|s| [(); 4].map(|()| s.spawn(race)).map(|t| t.join().unwrap()));
    assert!(views.iter().all(|view| *view == views[0]));
    assert_eq!(spawn_count.into_inner(), 200);
}

#[test]
fn failed_panicking_and_reentrant_spawns_leave_the_name_free() {
    let (sim, registry) = (Sim::new(1), Registry::new());
    let spawn = || sim.spawn(|| Fragile);
    let spawn_reentrantly = || registry.get_or_spawn("room", spawn);
    assert_eq!(registry.get_or_spawn("room", spawn_reentrantly), Err(Failure::WouldBlock));
    assert!(catch_unwind(AssertUnwindSafe(|| registry.get_or_spawn("room", || panic!()))).is_err());
    let holder = registry.get_or_spawn("room", spawn).unwrap();
    assert_eq!(registry.get("room"), Some(holder));
}

#[test]
fn loop_gets_a_name_whose_spawner_waits_for_that_loop() {
    let limits = Limits::default().mailbox(Capacity::items(0, 1));
    let runtime = Runtime::builder().loops(1).limits(limits).build().unwrap();
    let (registry, barrier) = (Registry::new(), Arc::new(Barrier::new(2)));
    let (loop_registry, loop_barrier) = (registry.clone(), barrier.clone());
    let (sender, receiver) = mpsc::channel();
    let find_on_loop = move || {
        loop_barrier.wait();
        sender.send(loop_registry.get_or_spawn("room", || Err(Failure::Busy))).unwrap();
    };
    runtime.run(find_on_loop).unwrap();
    let holder = registry.get_or_spawn("room", || {
        barrier.wait();
        for _ in 0..4 {
            runtime.spawn(|| Fragile)?;
        }
        runtime.spawn(|| Fragile)
    });
    assert_eq!(receiver.recv().unwrap(), Ok(holder.unwrap()));
}

struct SlowSaver;

impl Actor for SlowSaver {
    type Message = ();

    fn message(&mut self, (): (), _: &mut Context<Self>) {}

    fn stopped(&mut self, _: &Exit, cx: &mut Context<Self>) {
        cx.offload_then(|| sim::spend(Duration::from_secs(1)), |_, _, _| {});
    }
}

#[test]
fn name_is_held_until_stop_work_has_finished() {
    let (sim, registry) = (Sim::new(1), Registry::new());
    let get_or_spawn = || registry.get_or_spawn("room", || sim.spawn(|| SlowSaver)).unwrap();
    let first = get_or_spawn();
    first.stop();
    sim.until(|| first.is_closed());
    assert_eq!(get_or_spawn(), first);
    sim.join(&first, TEST_TIMEOUT).unwrap();
    assert!(sim.elapsed() >= Duration::from_secs(1));
    assert_ne!(get_or_spawn(), first);
}
