//! When timers fire.

use std::time::Duration;

use pinloop::sim::{self, Faults, Sim};
use pinloop::{Capacity, Error, Exit, Reason};

use crate::common::fixtures::{limited, nth, puppet, reasons, step};
use crate::common::script::{Notes, On, noting_exits};
use crate::{AT, MILLISECOND, SECOND, sims};

/// One loop, on which work takes no time.
fn exact() -> Sim {
    let (sim, mut faults) = (Sim::builder().loops(1).simulate(1).unwrap(), Faults::NONE);
    faults.creep = Duration::ZERO;
    sim.set_faults(faults);
    sim
}

#[test]
fn none_fires_early_and_none_is_lost() {
    for sim in sims(1) {
        let (early, note) = Notes::pair();
        let set = step(move |cx| {
            for number in 0..300 {
                let (note, delay) = (note.clone(), Duration::from_micros(number * 7919 % 20_000));
                let due = cx.now() + delay;
                cx.after(delay, step(move |cx| note.add(cx.now() < due)));
            }
        });
        puppet(&sim).send(set).unwrap();
        sim.advance(30 * MILLISECOND);
        assert_eq!(early.all(), [false; 300]);
    }
}

#[test]
fn equal_deadlines_fire_in_the_order_set_even_in_reused_slots() {
    let (sim, (fired, note)) = (exact(), Notes::pair());
    let set = step(move |cx| {
        let old: Vec<_> = (0..100).map(|_| cx.after(SECOND, step(|_| ()))).collect();
        assert!(old.into_iter().all(|timer| cx.cancel(timer)));
        for number in 0..200 {
            let note = note.clone();
            cx.after(SECOND * (number % 2), step(move |_| note.add(number)));
        }
    });
    puppet(&sim).send(set).unwrap();
    sim.advance(2 * SECOND);
    assert!(fired.all().into_iter().eq((0..200).step_by(2).chain((1..200).step_by(2))));
}

#[test]
fn the_longest_delay_never_ends_and_a_zero_period_is_an_error() {
    let (sim, (seen, note)) = (exact(), Notes::pair());
    let actor = puppet(&sim);
    let set = step(move |cx| {
        let fired = note.clone();
        let fire = move || {
            let fired = fired.clone();
            step(move |_| fired.add("fired"))
        };
        cx.after(Duration::MAX, fire());
        cx.every(Duration::MAX, fire.clone()).unwrap();
        cx.repeat_after(Duration::MAX, fire.clone()).unwrap();
        for zero in [cx.every(Duration::ZERO, fire.clone()), cx.repeat_after(Duration::ZERO, fire)]
        {
            note.add(if let Err(Error::Config(_)) = zero { "refused" } else { "accepted" });
        }
    });
    actor.send(set).unwrap();
    sim.advance(100 * 365 * 24 * 3600 * SECOND);
    assert_eq!(seen.all(), ["refused"; 2]);
    assert!(!actor.is_closed());
}

/// The milliseconds at which a timer of 10 ms runs, if its second run takes 25 ms and the rest 3.
fn ticks(fixed_rate: bool) -> Vec<u128> {
    let (sim, (times, note)) = (exact(), Notes::pair());
    let set = step(move |cx| {
        let (start, period) = (cx.now(), 10 * MILLISECOND);
        let tick = move || {
            let note = note.clone();
            step(move |cx| {
                note.add((cx.now() - start).as_millis());
                sim::spend(MILLISECOND * if note.count() == 2 { 25 } else { 3 });
            })
        };
        if fixed_rate { cx.every(period, tick) } else { cx.repeat_after(period, tick) }.unwrap();
    });
    puppet(&sim).send(set).unwrap();
    sim.until(|| times.count() == 5);
    times.all()
}

#[test]
fn a_fixed_rate_keeps_to_its_grid_and_skips_what_it_missed() {
    assert_eq!(ticks(true), [10, 20, 50, 60, 70]);
}

#[test]
fn a_fixed_delay_counts_from_the_end_of_the_last_run() {
    assert_eq!(ticks(false), [10, 23, 58, 71, 84]);
}

#[test]
fn timers_fire_and_a_close_works_while_the_output_and_a_mailbox_are_full() {
    for sim in sims(2) {
        let tiny = limited(&sim, |limits| limits.mailbox = Capacity::items(0, 0));
        let stuck = puppet(&nth(&tiny, 1));
        sim.settle();
        sim.stall("loop-1", 20 * SECOND);
        let (ticks, note) = Notes::pair();
        let (server, exits) = noting_exits(move |on, cx| match on {
            On::Line(_) => {
                cx.write_bytes(&vec![b'x'; 1_000_000]);
                stuck.send(step(|_| ())).unwrap();
                cx.addr().send("mail".into()).unwrap();
                cx.every(SECOND, || "tick".into()).unwrap();
            }
            On::Message("tick") => {
                note.add(reasons(&cx.addr()));
                if note.count() == 3 {
                    cx.close();
                }
            }
            _ => {}
        });
        nth(&tiny, 0).listen(AT, server).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("go\nnever delivered\n");
        sim.advance(10 * SECOND);
        assert_eq!(ticks.all(), [[Reason::Output, Reason::Mailbox]; 3]);
        assert_eq!(client.rest().unwrap().len(), 1_000_000);
        drop(client);
        sim.settle();
        assert!(matches!(exits.all()[..], [Exit::Stopped]), "{:?}", exits.all());
    }
}
