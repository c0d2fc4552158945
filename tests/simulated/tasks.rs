//! What an actor's tasks can await, and how they end.

use std::assert_matches;
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{self as std_task, Poll, Wake, Waker};
use std::time::Duration;

use pinloop::sim::{self, Sim};
use pinloop::{
    Actor, Addr, Capacity, Context, Exit, Failure, Outcome, Reason, Reply, Source, Task, task,
};

use crate::common::fixtures::{Bomb, Count, Puppet, Step, handler, limited, nth, puppet, step};
use crate::common::script::Notes;
use crate::{MILLISECOND, SECOND, assert_about, sims, time_until};

const HOUR: Duration = Duration::from_secs(3600);

/// Runs a task of `actor` to its outcome.
#[track_caller]
pub fn run<T: Send + 'static>(
    sim: &Sim,
    actor: &Addr<Step<Puppet>>,
    task: impl AsyncFnOnce(Task<Puppet>) -> Outcome<T> + Send + 'static,
) -> Outcome<T> {
    sim.ask(actor, HOUR, |reply| {
        step(|cx| _ = cx.spawn_then(task, |_, outcome, _| reply.pass_on(outcome)))
    })
}

/// Counts its own drop.
struct Dropped(Count);

impl Drop for Dropped {
    fn drop(&mut self) {
        self.0.add(1);
    }
}

#[test]
fn a_task_awaits_an_ask_a_job_and_a_sleep_and_need_not_be_send() {
    for sim in sims(2) {
        let doubler = handler(&sim, |(number, reply): (u32, Reply<u32>), _| reply.send(2 * number));
        let outcome = run(&sim, &puppet(&sim), async move |me| {
            let (local, start) = (Rc::new(1), task::now());
            let asked = me.ask(&doubler, SECOND, |reply| (20, reply)).await?;
            let worked = me.offload(move || asked + 1).await?;
            task::sleep(SECOND).await;
            task::sleep_until(start + 3 * SECOND).await;
            Ok((worked + *local, task::now() - start))
        });
        let (value, took) = outcome.unwrap();
        assert!(value == 42 && took >= 3 * SECOND);
        assert_about(took, 3 * SECOND);
    }
}

#[test]
fn tasks_and_their_jobs_overlap() {
    for sim in sims(1) {
        let (actor, done) = (puppet(&sim), Count::default());
        for _ in 0..4 {
            let done = done.clone();
            let work = async move |me: Task<Puppet>| {
                task::sleep(SECOND).await;
                me.offload(|| sim::spend(SECOND)).await?;
                done.add(1);
                Ok(())
            };
            actor.send(step(|cx| _ = cx.spawn(work))).unwrap();
        }
        assert_about(time_until(&sim, || done.get() == 4), 2 * SECOND);
    }
}

#[test]
fn a_timeout_drops_its_future_and_a_late_value_is_a_dead_letter() {
    let (letters, note) = Notes::<u32>::pair();
    let builder = Sim::builder();
    let builder = builder.on_dead_letter(move |dead| note.add(*dead.message.downcast().unwrap()));
    let sim = builder.simulate(1).unwrap();
    let slow = handler(&sim, |reply: Reply<u32>, cx| {
        cx.offload_then(|| sim::spend(3 * SECOND), |_, _, _| reply.send(1));
    });
    let outcomes = run(&sim, &puppet(&sim), async move |me| {
        let job = me.offload(|| {
            sim::spend(5 * SECOND);
            2_u32
        });
        let asked = me.ask(&slow, SECOND, |reply| reply).await;
        Ok([
            asked,
            task::timeout(SECOND, job).await.flatten(),
            task::timeout(SECOND, async { 3 }).await,
        ])
    });
    assert_eq!(outcomes, Ok([Err(Failure::TimedOut), Err(Failure::TimedOut), Ok(3)]));
    sim.advance(10 * SECOND);
    assert_eq!(letters.all(), [1_u32, 2]);
}

#[test]
fn an_early_timeout_that_was_not_needed_leaves_a_later_sleep_on_time() {
    for sim in sims(1) {
        let took = run(&sim, &puppet(&sim), async |_| {
            let start = task::now();
            task::timeout(SECOND, task::yield_now()).await?;
            let inner = task::timeout(HOUR, task::sleep(5 * SECOND));
            task::timeout(9 * SECOND, inner).await??;
            Ok(task::now() - start)
        });
        assert_about(took.unwrap(), 5 * SECOND);
    }
}

/// Polls `future` only when its own waker was used, as `FuturesUnordered` does.
async fn with_own_waker<T>(future: impl Future<Output = T>) -> T {
    struct Relay(Count, Waker);

    impl Wake for Relay {
        fn wake(self: Arc<Self>) {
            self.0.add(1);
            self.1.wake_by_ref();
        }
    }

    let (mut future, wakes, mut seen) = (pin!(future), Count::default(), None);
    poll_fn(|cx| {
        if seen.replace(wakes.get()) == Some(wakes.get()) {
            return Poll::Pending;
        }
        let waker = Arc::new(Relay(wakes.clone(), cx.waker().clone())).into();
        future.as_mut().poll(&mut std_task::Context::from_waker(&waker))
    })
    .await
}

#[test]
fn sleeps_and_calls_work_under_a_combinator_with_wakers_of_its_own() {
    for sim in sims(1) {
        let took = run(&sim, &puppet(&sim), async |me| {
            let start = task::now();
            task::timeout(SECOND, task::yield_now()).await?;
            with_own_waker(async {
                task::sleep(2 * SECOND).await;
                me.with(|_, _| ()).await
            })
            .await?;
            Ok(task::now() - start)
        });
        assert_about(took.unwrap(), 2 * SECOND);
    }
}

#[test]
fn a_cancelled_task_is_dropped_and_has_one_outcome() {
    let (sim, (outcomes, note), drops) = (Sim::new(1), Notes::pair(), Count::default());
    let (actor, guard) = (puppet(&sim), Dropped(drops.clone()));
    let start = step(move |cx| {
        let wait = async move |_| {
            let _guard = guard;
            pending::<Outcome<()>>().await
        };
        let waiting = cx.spawn_then(wait, move |_, outcome, _| note.add(outcome));
        let unstarted = cx.spawn(async |_| panic!("it was cancelled before its first poll"));
        assert!(cx.cancel_task(unstarted));
        cx.after(
            SECOND,
            step(move |cx| assert!(cx.cancel_task(waiting) && !cx.cancel_task(waiting))),
        );
    });
    actor.send(start).unwrap();
    sim.advance(2 * SECOND);
    assert_eq!((outcomes.all(), drops.get()), (vec![Err(Failure::Cancelled)], 1));
    assert!(!actor.is_closed());
}

#[test]
fn every_kind_of_task_is_dropped_with_its_actor_even_if_a_destructor_panics() {
    let (sim, drops) = (Sim::new(1), Count::default());
    let (actor, count) = (puppet(&sim), drops.clone());
    let start = step(move |cx| {
        let hold = || {
            let guard = Dropped(count.clone());
            async move {
                let _held = (guard, Bomb);
                task::sleep(HOUR).await;
            }
        };
        let (request, background, child) = (hold(), hold(), hold());
        cx.spawn(async |_| {
            request.await;
            Ok(())
        });
        cx.spawn_background(async |_| {
            task::spawn(child);
            background.await;
            Ok(())
        });
        cx.after(SECOND, step(|cx| cx.stop()));
    });
    actor.send(start).unwrap();
    assert_matches!(sim.join(&actor, HOUR), Ok(Exit::Stopped));
    assert_eq!(drops.get(), 3);
}

#[test]
fn a_panic_ends_the_task_alone_if_someone_takes_its_outcome_or_it_is_a_child() {
    let sim = Sim::new(1);
    let actor = puppet(&sim);
    let outcome = run::<()>(&sim, &actor, async |_| {
        task::spawn(async { panic!("child") });
        task::sleep(SECOND).await;
        panic!("parent")
    });
    assert_eq!(outcome, Err(Failure::Panicked("parent".into())));
    assert_eq!(run(&sim, &actor, async |_| Ok(1)), Ok(1));
}

#[test]
fn a_failure_that_nobody_takes_ends_the_actor() {
    let sim = Sim::new(1);
    let exit_after = |start: Step<Puppet>| {
        let actor = puppet(&sim);
        actor.send(start).unwrap();
        sim.join(&actor, HOUR).unwrap().to_string()
    };
    let late = async |_| task::timeout(SECOND, pending()).await;
    assert_eq!(exit_after(step(move |cx| _ = cx.spawn(late))), "a task failed: timed out");
    let panics = async |_| panic!("no");
    assert_eq!(exit_after(step(move |cx| _ = cx.spawn_background(panics))), "panicked: \"no\"");
    let in_a_call = async |me: Task<Puppet>| me.with::<()>(|_, _| panic!("call")).await;
    let start = step(move |cx| _ = cx.spawn_then(in_a_call, |_, _, _| ()));
    assert_eq!(exit_after(start), "panicked: \"call\"");
}

#[test]
fn a_handle_that_outlives_its_task_acts_for_no_other() {
    let sim = Sim::new(1);
    let outcome = run(&sim, &puppet(&sim), async |me| {
        let kept = Rc::new(std::cell::Cell::new(None));
        let keep = kept.clone();
        let leak = async move |inner| {
            keep.set(Some(inner));
            Ok(())
        };
        me.with(|_, cx| cx.spawn(leak)).await?;
        task::sleep(SECOND).await;
        me.with(|_, cx| cx.spawn_background(async |_| pending().await)).await?;
        Ok(kept.take().unwrap().with(|_, _| ()).await)
    });
    assert_eq!(outcome, Ok(Err(Failure::Closed)));
}

#[test]
fn a_task_sees_the_mail_that_was_sent_before_its_answer() {
    struct Tally(usize);

    impl Actor for Tally {
        type Message = Option<(Addr<(Addr<()>, Reply<()>)>, Reply<usize>)>;

        fn message(&mut self, message: Self::Message, cx: &mut Context<Self>) {
            let Some((flooder, reply)) = message else { return self.0 += 1 };
            let tally = cx.addr().map(|()| None);
            let look = async move |me: Task<Self>| {
                me.ask(&flooder, SECOND, |reply| (tally, reply)).await?;
                me.with(|tally, _| tally.0).await
            };
            cx.spawn_then(look, |_, seen, _| reply.pass_on(seen));
        }
    }

    for sim in sims(1).chain(sims(2)) {
        let flooder = handler(&sim, |(tally, reply): (Addr<()>, Reply<()>), _| {
            (0..900).for_each(|_| tally.send(()).unwrap());
            reply.send(());
        });
        let tally = sim.spawn(|| Tally(0)).unwrap();
        assert_eq!(sim.ask(&tally, HOUR, |reply| Some((flooder, reply))), Ok(900));
    }
}

#[test]
fn a_future_that_wakes_itself_for_ever_starves_nobody() {
    for sim in sims(1) {
        let (actor, polls) = (puppet(&sim), Count::default());
        let count = polls.clone();
        let spin = async move |_| loop {
            count.add(1);
            task::yield_now().await;
        };
        actor.send(step(|cx| _ = cx.spawn_background(spin))).unwrap();
        sim.listen(crate::AT, crate::common::script::script(crate::common::script::echo)).unwrap();
        let mut client = sim.client(crate::AT).unwrap();
        client.send("ping\n");
        assert_eq!(client.line(), "ping");
        let slept =
            run(&sim, &actor, async |_| task::timeout(SECOND, task::sleep(MILLISECOND)).await);
        assert!(slept.is_ok() && polls.get() > 10 && sim.elapsed() < 50 * MILLISECOND);
    }
}

#[test]
fn tasks_pause_their_origin_and_background_tasks_do_not() {
    let (sim, source) = (Sim::new(1), Source::new());
    let actor = puppet(&limited(&sim, |limits| limits.requests = Capacity::items(2, 4)));
    let nap = async |_| task::timeout(HOUR, task::sleep(SECOND)).await;
    let five = |start: fn(&mut Context<Puppet>, _)| {
        source.enter(|| (0..5).for_each(|_| actor.send(step(move |cx| start(cx, nap))).unwrap()));
        sim.settle();
    };
    five(|cx, nap| _ = cx.spawn_background(nap));
    assert!(!source.is_paused());
    five(|cx, nap| _ = cx.spawn(nap));
    assert_eq!(source.pauses()[0].reason, Reason::Requests);
    sim.until(|| !source.is_paused());
}

#[test]
fn a_task_that_sends_without_end_keeps_pace_with_a_queue_two_hops_on() {
    for sim in sims(2) {
        let (sent, done) = (Count::default(), Count::default());
        let small = |index| {
            limited(&nth(&sim, index), |limits| {
                (limits.mailbox, limits.requests) = (Capacity::items(4, 8), Capacity::items(4, 8));
            })
        };
        let (ahead, finish) = (sent.clone(), done.clone());
        let slow = handler(&small(1), move |(), cx| {
            let finish = finish.clone();
            cx.offload_then(|| sim::spend(MILLISECOND), move |_, _, _| _ = finish.add(1));
        });
        let behind = done.clone();
        let lead = run(&sim, &puppet(&small(0)), async move |me| {
            let mut lead = 0;
            for _ in 0..500 {
                me.send(&slow, ()).await?;
                lead = lead.max(ahead.add(1) - behind.get());
            }
            Ok(lead)
        });
        assert!(lead.clone().unwrap() < 50, "{lead:?}");
        sim.until(|| done.get() == 500);
    }
}

#[test]
fn shutdown_waits_for_a_task_but_not_for_a_background_one() {
    for mut sim in sims(2) {
        let ((saved, note), actor) = (Notes::pair(), puppet(&sim));
        let store = handler(&sim, move |number: u32, _| note.add(number));
        let start = step(|cx| {
            cx.spawn_background(async |_| pending().await);
            cx.spawn(async move |me| {
                task::sleep(SECOND).await;
                Ok(me.send(&store, me.offload(|| 7).await?).await?)
            });
        });
        actor.send(start).unwrap();
        assert!(sim.shutdown().is_clean() && sim.elapsed() < 2 * SECOND);
        assert_eq!(saved.all(), [7]);
    }
}

#[test]
#[should_panic = "works only in a pinloop task"]
fn a_spawn_outside_a_task_says_so() {
    task::spawn(async {});
}
