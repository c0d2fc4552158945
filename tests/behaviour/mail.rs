//! Mail is handled in causal order, and every message is accounted for.

use std::assert_matches;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use pinloop::{Capacity, Exit, Failure, Group, Refused, Runtime, Source};

use crate::common::fixtures::*;
use crate::common::{TEST_TIMEOUT, wait_until};

/// A runtime, and the numbers that become its dead letters.
pub fn with_dead_letters(loops: usize) -> (Runtime, Receiver<usize>) {
    let (sender, dead) = mpsc::channel();
    let builder = Runtime::builder().loops(loops).workers(1).on_dead_letter(move |letter| {
        if let Ok(number) = letter.message.downcast() {
            let _ = sender.send(*number);
        }
    });
    (builder.build().unwrap(), dead)
}

#[test]
fn a_message_is_never_overtaken_by_one_that_it_preceded_through_a_third_actor() {
    const ROUNDS: usize = 300;
    let runtime = runtime(3);
    // `None` is a plain thread. With C on loop 0, these are all the placements.
    for a in [None, Some(0), Some(1), Some(2)] {
        for b in [0, 1] {
            let (c, seen) = recorder(&nth(&runtime, 0));
            let to = c.clone();
            let b = handler(&nth(&runtime, b), move |round, _| to.send((round, 2)).unwrap());
            let play = move |round| {
                c.send((round, 1)).unwrap();
                b.send(round).unwrap();
            };
            if let Some(a) = a {
                let a = handler(&nth(&runtime, a), move |round, _| play(round));
                (0..ROUNDS).for_each(|round| a.send(round).unwrap());
            } else {
                (0..ROUNDS).for_each(play);
            }
            let mut last = [0; ROUNDS];
            for (round, message) in take(&seen, 2 * ROUNDS) {
                last[round] += 1;
                assert_eq!(message, last[round]);
            }
        }
    }
}

#[test]
fn a_send_from_another_thread_keeps_its_place_between_two_from_the_loop() {
    let runtime = runtime(1);
    let (to, seen) = recorder(&runtime);
    inside(&puppet(&runtime), move |_| {
        to.send(1).unwrap();
        thread::scope(|scope| drop(scope.spawn(|| to.send(2).unwrap())));
        to.send(3).unwrap();
    });
    assert_eq!(take(&seen, 3), [1, 2, 3]);
}

#[test]
fn every_way_to_send_keeps_one_sequence_across_the_full_mark() {
    let runtime = runtime(1);
    let (to, seen) = recorder(&limited(&runtime, |limits| limits.mailbox = Capacity::items(1, 4)));
    let (mapped, weighed) = (to.map(|text: String| text.parse().unwrap()), to.weigh(|_| 400_000));
    let mut config = pinloop::GroupConfig::default();
    config.policy = pinloop::SlowMember::Pace;
    let (group, source) = (Group::with_config(config), Source::new());
    group.join(to.clone());
    let accepted: Vec<usize> = (0..3500)
        .filter(|&number| match number % 7 {
            0 => to.send(number).is_ok(),
            1 => to.try_send(number).is_ok(),
            2 => to.send_timeout(number, Duration::from_micros(1)).is_ok(),
            3 => mapped.send(number.to_string()).is_ok(),
            4 => weighed.send(number).is_ok(),
            5 => group.publish(number).is_ok(),
            _ => source.enter(|| to.send(number)).is_ok(),
        })
        .collect();
    assert!(accepted.len() >= 2500);
    assert_eq!(take(&seen, accepted.len()), accepted);
}

#[test]
fn a_paused_thread_waits_or_times_out_or_is_refused_as_it_chooses() {
    let runtime = runtime(1);
    let (to, seen) = recorder(&limited(&runtime, |limits| limits.mailbox = Capacity::items(1, 2)));
    let blocked = Latch::block(&runtime);
    (0..3).for_each(|number| to.try_send(number).unwrap());
    assert_eq!(to.try_send(3), Err(Refused { message: 3, reason: Failure::Full }));
    let late = to.send_timeout(3, Duration::from_millis(5));
    assert_eq!(late, Err(Refused { message: 3, reason: Failure::TimedOut }));
    // Another thread has filled nothing, so it is not held.
    thread::scope(|scope| drop(scope.spawn(|| to.try_send(3).unwrap())));
    blocked.open();
    to.send(4).unwrap();
    assert_eq!(take(&seen, 5), [0, 1, 2, 3, 4]);
}

#[test]
fn a_sender_that_ignores_its_pause_gets_its_message_back_at_the_hard_limit() {
    let runtime = runtime(1);
    let (to, seen) = recorder(&limited(&runtime, |limits| {
        limits.mailbox = Capacity::items(1, 2);
        limits.mailbox.items.hard = 10;
    }));
    let refused = inside(&puppet(&runtime), move |_| (0..100).find_map(|n| to.send(n).err()));
    assert_eq!(refused, Some(Refused { message: 12, reason: Failure::Full }));
    assert_eq!(take(&seen, 12), Vec::from_iter(0..12));
}

#[test]
fn an_ended_actor_hands_messages_back() {
    let runtime = runtime(1);
    let (to, _) = recorder::<usize>(&runtime);
    to.stop();
    to.join(TEST_TIMEOUT).unwrap();
    let _successor = recorder::<usize>(&runtime);
    assert!(to.is_closed());
    assert_eq!(to.send(1), Err(Refused { message: 1, reason: Failure::Closed }));
    assert_eq!(
        to.map(str::len).send("one"),
        Err(Refused { message: "one", reason: Failure::Closed })
    );
}

#[test]
fn a_panic_on_the_tenth_message_makes_dead_letters_of_the_rest() {
    let (runtime, dead) = with_dead_letters(1);
    let (sender, handled) = mpsc::channel();
    let blocked = Latch::block(&runtime);
    let actor = handler(&runtime, move |number: usize, _| {
        sender.send(number).unwrap();
        assert!(number != 10, "the tenth");
    });
    (1..=100).for_each(|number| actor.send(number).unwrap());
    blocked.open();
    assert_matches!(actor.join(TEST_TIMEOUT), Ok(Exit::Panicked(text)) if &*text == "the tenth");
    assert_eq!(Vec::from_iter(handled.try_iter()), Vec::from_iter(1..=10));
    assert_eq!(Vec::from_iter(dead.try_iter()), Vec::from_iter(11..=100));
    assert_eq!(runtime.snapshot().loops[0].dead_letters, 90);
}

#[test]
fn sends_that_race_a_stop_or_a_shutdown_are_each_accounted_for_once() {
    for round in 0..20 {
        let (runtime, dead) = with_dead_letters(1);
        let (to, handled) =
            recorder(&limited(&runtime, |limits| limits.mailbox = Capacity::items(8, 64)));
        let numbers = Count::default();
        let mut seen: Vec<usize> = thread::scope(|scope| {
            let send_until_refused = || loop {
                if let Err(refused) = to.send(numbers.add(1)) {
                    assert_eq!(refused.reason, Failure::Closed);
                    break refused.message;
                }
            };
            let senders = [(); 3].map(|()| scope.spawn(send_until_refused));
            wait_until("sends are under way", || numbers.get() > 200);
            if round % 2 == 0 {
                to.stop();
                to.join(TEST_TIMEOUT).unwrap();
            }
            runtime.shutdown().unwrap();
            senders.map(|sender| sender.join().unwrap()).into()
        });
        seen.extend(handled.try_iter().chain(dead.try_iter()));
        seen.sort_unstable();
        assert_eq!(seen, Vec::from_iter(0..numbers.get()));
    }
}
