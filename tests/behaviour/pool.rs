//! Jobs: their order, their outcomes, and fairness between actors.

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use pinloop::{Addr, Capacity, Failure, Job, Order, Outcome, PoolConfig, Reason, Runtime};

use crate::common::fixtures::*;
use crate::common::{TEST_TIMEOUT, wait_until};
use crate::mail::with_dead_letters;

/// Offloads the jobs in one callback, and returns their outcomes as they are handled.
fn offload<T: Send + 'static>(
    actor: &Addr<Step<Puppet>>,
    jobs: impl IntoIterator<Item = Job<T>>,
) -> Receiver<Outcome<T>> {
    let (jobs, (sender, outcomes)) = (Vec::from_iter(jobs), mpsc::channel());
    inside(actor, move |cx| {
        for job in jobs {
            let sender = sender.clone();
            cx.offload_then(job, move |_, outcome, _| drop(sender.send(outcome)));
        }
    });
    outcomes
}

fn after(latch: &Latch, value: usize) -> Job<usize> {
    let latch = latch.clone();
    Job::new(move || {
        latch.wait();
        value
    })
}

fn with_tiny_pool(answer_busy: bool) -> Runtime {
    let mut pool = PoolConfig::new("tiny", 1);
    (pool.queue, pool.answer_busy) = (Capacity::items(0, 1), answer_busy);
    Runtime::builder().loops(1).pool_config(pool).build().unwrap()
}

#[test]
fn serial_jobs_run_one_after_another_off_the_loop() {
    let (runtime, clock) = (runtime(1), Count::default());
    let jobs = (0..500).map(|_| clock.clone()).map(|clock| {
        Job::new(move || {
            let began = clock.add(1);
            thread::yield_now();
            (began, clock.add(1), thread_name().starts_with("worker-"))
        })
    });
    let outcomes = offload(&puppet(&runtime), jobs);
    assert_eq!(
        take(&outcomes, 500),
        Vec::from_iter((0..500).map(|n| Ok((2 * n, 2 * n + 1, true))))
    );
}

#[test]
fn parallel_jobs_overlap_and_their_outcomes_keep_their_order() {
    let (runtime, latch) = (runtime(1), Latch::default());
    let jobs = [after(&latch, 1), Job::new(|| 2)].map(|job| job.order(Order::Parallel));
    let outcomes = offload(&puppet(&runtime), jobs);
    wait_until("the second job has finished", || {
        let pool = &runtime.snapshot().pools[0];
        (pool.started_jobs, pool.queued_jobs) == (2, 1)
    });
    latch.open();
    assert_eq!(take(&outcomes, 2), [Ok(1), Ok(2)]);
}

#[test]
fn an_unordered_outcome_comes_when_it_is_ready() {
    let (runtime, latch) = (runtime(1), Latch::default());
    let jobs = [after(&latch, 1), Job::new(|| 2)].map(|job| job.order(Order::Unordered));
    let outcomes = offload(&puppet(&runtime), jobs);
    assert_eq!(next(&outcomes), Ok(2));
    latch.open();
    assert_eq!(next(&outcomes), Ok(1));
}

#[test]
fn a_slow_job_delays_neither_an_earlier_reply_nor_another_connection() {
    let (runtime, latch) = (runtime(1), Latch::default());
    let slow = latch.clone();
    let server = Server::new(&runtime, move |line, cx| match line {
        b"slow" => echo_after(slow.job(), line, cx),
        _ => echo_after(|| (), line, cx),
    });
    let mut client = server.connect().0;
    client.send("quick\nslow\nslow\n");
    assert_eq!(client.line(), "quick");
    (0..8).for_each(|_| server.connect().0.ping());
    latch.open();
    assert_eq!([client.line(), client.line()], ["slow"; 2]);
}

#[test]
fn a_single_job_waits_for_one_job_of_each_flooder_and_not_for_their_backlogs() {
    const FLOODERS: usize = 8;
    let runtime = Runtime::builder().loops(1).workers(1).build().unwrap();
    let (begun, over) = (Count::default(), Latch::default());
    let (count, hurry) = (begun.clone(), over.clone());
    let floods = Server::new(&runtime, move |line, cx| {
        let (count, hurry) = (count.clone(), hurry.clone());
        let work = move || {
            count.add(1);
            thread::sleep(Duration::from_millis(if hurry.is_open() { 0 } else { 5 }));
        };
        echo_after(work, line, cx);
    });
    let flooders = [(); FLOODERS].map(|()| floods.connect());
    for (client, peer) in &flooders {
        client.send("\n".repeat(2000));
        until_paused(peer, Reason::Requests);
    }
    let loops = runtime.clone();
    let singles = Server::new(&runtime, move |_, cx| {
        // Counted from the hand-over to the start, in jobs, so that the machine's load is no part of it.
        let (at_start, at_hand_over) = (begun.clone(), begun.clone());
        let (sender, handed_over) = mpsc::channel();
        loops.run_after(Duration::ZERO, move || sender.send(at_hand_over.get()).unwrap()).unwrap();
        let work = move || at_start.get().saturating_sub(next(&handed_over));
        cx.offload_then(work, |_, ahead, cx| cx.write(ahead.unwrap().to_string()));
    });
    let mut ninth = singles.connect().0;
    for _ in 0..5 {
        ninth.send("\n");
        let ahead: usize = ninth.line().parse().unwrap();
        assert!(ahead <= 4 * FLOODERS, "{ahead} jobs went first");
    }
    over.open();
}

#[test]
fn every_actor_gets_one_turn_in_a_round_however_many_share_its_loop() {
    let runtime = Runtime::builder().loops(2).workers(1).build().unwrap();
    let (latch, (ran, order)) = (Latch::default(), mpsc::channel());
    let begin = |index: usize, jobs: usize| {
        let (latch, ran) = (latch.clone(), ran.clone());
        inside(&puppet(&nth(&runtime, index)), move |cx| {
            for (latch, ran) in std::iter::repeat_n((latch, ran), jobs) {
                let work = move || {
                    latch.wait();
                    // Longer than a slice, so that each turn is one job.
                    let start = std::time::Instant::now();
                    while start.elapsed() < Duration::from_micros(300) {}
                    ran.send(index).unwrap();
                };
                cx.offload_then(work, |_, _, _| {});
            }
        });
    };
    begin(1, 100);
    (0..30).for_each(|_| begin(0, 1));
    // The loops hand their jobs over as a turn ends.
    until_at_rest(&runtime);
    latch.open();
    let first = take(&order, 32);
    assert_eq!(first.iter().filter(|index| **index == 0).count(), 30, "{first:?}");
    assert_eq!(take(&order, 98), [1; 98]);
}

#[test]
fn an_outcome_lands_with_one_worker_a_queue_of_one_and_a_full_mailbox() {
    let runtime = with_tiny_pool(false);
    let tight = limited(&runtime, |limits| limits.mailbox = Capacity::items(0, 1));
    let server = Server::new(&tight, |line, cx| {
        (0..5).for_each(|_| cx.addr().send(step(|_| ())).unwrap());
        echo_after(|| (), line, cx);
    });
    let mut clients = [(); 3].map(|()| server.connect().0);
    clients.iter().for_each(|client| client.send(numbered_lines(100, 0)));
    clients.iter_mut().for_each(|client| client.expect_numbered(100, 0));
}

#[test]
fn ten_jobs_that_panic_give_ten_reasons_and_the_worker_lives() {
    let runtime = with_tiny_pool(false);
    let jobs = (0..=10)
        .map(|number| Job::new(move || if number < 10 { panic!("job {number}") } else { number }));
    let outcomes = offload(&puppet(&runtime), jobs);
    for number in 0..10 {
        assert_eq!(next(&outcomes), Err(Failure::Panicked(format!("job {number}").into())));
    }
    assert_eq!(next(&outcomes), Ok(10));
}

#[test]
fn a_refused_job_gets_its_error_in_its_place_in_the_order() {
    let (busy, plain) = (with_tiny_pool(true), runtime(1));
    let hard = limited(&plain, |limits| {
        limits.requests = Capacity::items(0, 0);
        limits.requests.items.hard = 1;
    });
    for (loops, failure) in [(&*busy, Failure::Busy), (&hard, Failure::Full)] {
        let latch = Latch::default();
        let outcomes = offload(&puppet(loops), [after(&latch, 1), Job::new(|| 2)]);
        latch.open();
        assert_eq!(take(&outcomes, 2), [Ok(1), Err(failure)]);
    }
}

#[test]
fn a_job_outlives_its_actor_unless_it_asked_not_to() {
    let ((runtime, dead), latch) = (with_dead_letters(1), Latch::default());
    let actor = puppet(&runtime);
    offload(&actor, [after(&latch, 1), Job::new(|| 2).cancel_on_stop(), Job::new(|| 3)]);
    actor.stop();
    actor.join(TEST_TIMEOUT).unwrap();
    latch.open();
    assert_eq!(take(&dead, 2), [1, 3]);
}

#[test]
fn a_job_that_is_past_its_deadline_never_begins() {
    let ((runtime, dead), latch) = (with_dead_letters(1), Latch::default());
    let actor = puppet(&runtime);
    let first = offload(&actor, [after(&latch, 1).order(Order::Unordered)]);
    let late = offload(&actor, [Job::new(|| 2_usize).deadline(Duration::from_millis(5))]);
    assert_eq!(next(&late), Err(Failure::TimedOut));
    latch.open();
    assert_eq!(next(&first), Ok(1));
    runtime.shutdown().unwrap();
    assert_eq!(dead.try_iter().count(), 0);
}

#[test]
fn a_worker_keeps_its_state_until_a_job_panics() {
    let (runtime, builds) = (runtime(1), Count::default());
    let init = move || if builds.add(1) == 0 { Err("not yet") } else { Ok(0) };
    let pool = runtime.pool(PoolConfig::new("counters", 1), init).unwrap();
    let count = || {
        pool.job(|count| {
            *count += 1;
            *count
        })
    };
    let jobs = [count(), count(), count(), pool.job(|_| panic!("broken")), count()];
    let (unavailable, panicked) =
        (Failure::Unavailable("not yet".into()), Failure::Panicked("broken".into()));
    assert_eq!(
        take(&offload(&puppet(&runtime), jobs), 5),
        [Err(unavailable), Ok(1), Ok(2), Err(panicked), Ok(1)]
    );
}

#[test]
fn slow_jobs_that_follow_fast_ones_end_the_slice() {
    let runtime = Runtime::builder().loops(1).workers(1).build().unwrap();
    let (latch, slow_count) = (Latch::default(), Count::default());
    let blocker = offload(&puppet(&runtime), [after(&latch, 0)]);
    let slow_jobs = (0..10).map(|_| slow_count.clone()).map(|count| {
        Job::new(move || {
            // Longer than a tick of the kernel's coarse clock.
            thread::sleep(Duration::from_millis(25));
            count.add(1)
        })
    });
    offload(&puppet(&runtime), (0..6).map(|_| Job::new(|| 0)).chain(slow_jobs));
    let observed = offload(&puppet(&runtime), [Job::new(move || slow_count.get())]);
    until_at_rest(&runtime);
    latch.open();
    next(&blocker).unwrap();
    assert!(next(&observed).unwrap() <= 1);
}
