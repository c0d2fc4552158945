//! Every ask gets exactly one outcome.

use std::sync::mpsc;
use std::time::Duration;

use pinloop::{Capacity, Failure, Reply};

use crate::common::TEST_TIMEOUT;
use crate::common::fixtures::*;
use crate::mail::with_dead_letters;

const BRIEF: Duration = Duration::from_millis(10);

#[test]
fn a_thread_gets_the_answer_or_the_reason_for_none() {
    let (runtime, dead) = with_dead_letters(1);
    let asked = puppet(&runtime);
    let ask = |act: fn(Reply<usize>)| asked.ask(TEST_TIMEOUT, |reply| step(move |_| act(reply)));
    assert_eq!(ask(|reply| reply.send(1)), Ok(1));
    assert_eq!(ask(drop), Err(Failure::Unanswered));
    assert_eq!(ask(|reply| reply.fail(Failure::Busy)), Err(Failure::Busy));

    let (hoarder, hoard) = recorder::<Reply<usize>>(&runtime);
    assert_eq!(hoarder.ask(BRIEF, |reply| reply), Err(Failure::TimedOut));
    next(&hoard).send(2);
    assert_eq!(next(&dead), 2);

    assert_eq!(ask(|_reply| panic!("on purpose")), Err(Failure::Unanswered));
    asked.join(TEST_TIMEOUT).unwrap();
    assert_eq!(ask(|reply| reply.send(3)), Err(Failure::Closed));
}

#[test]
fn an_actor_with_a_full_mailbox_gets_one_outcome_for_each_ask() {
    let (runtime, dead) = with_dead_letters(2);
    let away = nth(&runtime, 1);
    let answers = handler(&away, |reply: Reply<usize>, _| reply.send(1));
    let drops = handler(&away, |_, _| ());
    let (late, hoard) = recorder(&away);
    let stopped = handler(&away, |_, _| ());
    stopped.stop();
    stopped.join(TEST_TIMEOUT).unwrap();

    let asker =
        puppet(&limited(&nth(&runtime, 0), |limits| limits.mailbox = Capacity::items(0, 1)));
    let (sender, outcomes) = mpsc::channel();
    inside(&asker, move |cx| {
        (0..100).for_each(|_| cx.addr().send(step(|_| ())).unwrap());
        let targets = [
            (answers, TEST_TIMEOUT),
            (drops, TEST_TIMEOUT),
            (stopped, TEST_TIMEOUT),
            (late, BRIEF),
        ];
        for (index, (to, timeout)) in targets.into_iter().enumerate() {
            let sender = sender.clone();
            cx.ask_then(
                &to,
                timeout,
                |reply| reply,
                move |_, outcome, _| sender.send((index, outcome)).unwrap(),
            );
        }
    });
    let mut seen = take(&outcomes, 4);
    seen.sort_by_key(|(index, _)| *index);
    let seen: Vec<_> = seen.into_iter().map(|(_, outcome)| outcome).collect();
    assert_eq!(
        seen,
        [Ok(1), Err(Failure::Unanswered), Err(Failure::Closed), Err(Failure::TimedOut)]
    );
    next(&hoard).send(2);
    assert_eq!(next(&dead), 2);
}

#[test]
fn an_answer_to_an_actor_that_has_ended_is_a_dead_letter() {
    let (runtime, dead) = with_dead_letters(1);
    let (asked, hoard) = recorder::<Reply<usize>>(&runtime);
    let asker = puppet(&runtime);
    inside(&asker, move |cx| {
        cx.ask_then(&asked, TEST_TIMEOUT, |reply| reply, |_, _, _| unreachable!());
        cx.stop();
    });
    asker.join(TEST_TIMEOUT).unwrap();
    next(&hoard).send(5);
    assert_eq!(next(&dead), 5);
}
