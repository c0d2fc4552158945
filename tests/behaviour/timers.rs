//! Timers on the real clock. Their exact times are tested in the simulator.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use crate::common::TEST_TIMEOUT;
use crate::common::fixtures::*;

const TICK: Duration = Duration::from_millis(5);

#[test]
fn timers_fire_by_deadline_and_never_early() {
    let runtime = runtime(1);
    let (sender, fired) = mpsc::channel();
    inside(&puppet(&runtime), move |cx| {
        cx.after(Duration::MAX, step(|_| unreachable!()));
        for ticks in 0..5 {
            let (sender, due) = (sender.clone(), Instant::now() + TICK * ticks);
            cx.after(TICK * ticks, step(move |cx| sender.send((ticks, cx.now() >= due)).unwrap()));
        }
    });
    assert_eq!(take(&fired, 5), [0, 1, 2, 3, 4].map(|ticks| (ticks, true)));
}

#[test]
fn a_repeating_timer_goes_on_until_it_is_cancelled() {
    for fixed_rate in [true, false] {
        let runtime = runtime(1);
        let (actor, start) = (puppet(&runtime), Instant::now());
        let (sender, ticks) = mpsc::channel();
        let timer = inside(&actor, move |cx| {
            let tick = move || {
                let sender = sender.clone();
                step(move |cx| sender.send(cx.now()).unwrap())
            };
            if fixed_rate { cx.every(TICK, tick) } else { cx.repeat_after(TICK, tick) }.unwrap()
        });
        assert!((1..=5).all(|count| next(&ticks) - start >= TICK * count));
        assert_eq!(inside(&actor, move |cx| [cx.cancel(timer), cx.cancel(timer)]), [true, false]);
        ticks.try_iter().for_each(drop);
        assert_eq!(ticks.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    }
}

#[test]
fn a_timer_that_is_due_in_the_same_turn_can_still_be_cancelled() {
    let runtime = runtime(1);
    let (log, seen) = recorder(&runtime);
    inside(&puppet(&runtime), move |cx| {
        let (name, victim) = mpsc::channel();
        let [first, second, third] = [(); 3].map(|()| log.clone());
        let cancel = step(move |cx| first.send(cx.cancel(next(&victim)).to_string()).unwrap());
        cx.after(Duration::ZERO, cancel);
        let timer = cx.after(Duration::ZERO, step(move |_| second.send("fired".into()).unwrap()));
        name.send(timer).unwrap();
        cx.after(Duration::ZERO, step(move |_| third.send("end".into()).unwrap()));
    });
    assert_eq!(take(&seen, 2), ["true", "end"]);
}

#[test]
fn timers_end_with_their_actor_and_belong_to_no_other() {
    let runtime = runtime(1);
    let (owner, other) = (puppet(&runtime), puppet(&runtime));
    let token = Arc::new(());
    let held = token.clone();
    let timer = inside(&owner, |cx| cx.after(TEST_TIMEOUT, step(|_| drop(held))));
    inside(&other, |cx| cx.after(TEST_TIMEOUT, step(|_| ())));
    assert!(!inside(&other, move |cx| cx.cancel(timer)));
    assert_eq!(Arc::strong_count(&token), 2);
    owner.stop();
    owner.join(TEST_TIMEOUT).unwrap();
    assert_eq!(Arc::strong_count(&token), 1);
}
