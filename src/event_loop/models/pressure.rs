//! Every pause ends when its last reason clears, and no sooner.

use std::sync::Arc;
use std::task::Context;

use loom::thread::{self, JoinHandle};

use super::{Bed, Loop, clock, model};
use crate::driver::Time;
use crate::error::Exit;
use crate::limits::Capacity;
use crate::mail::Addr;
use crate::pressure::{
    Kind, Load, Meter, Origin, PausedOrigins, QueueInfo, Reason, ResumeWaiter, Source, WaitSet,
};

/// Sends as an obedient outside source does, and ends only when it is no longer paused.
fn producer(to: &Loop, count: u8) -> JoinHandle<()> {
    let addr = Addr::new(to.mailbox());
    thread::spawn(move || {
        let (bed, mut source) = (Bed::default(), Source::new());
        for number in 0..count {
            let _ = source.enter(|| addr.send(number));
            while source.poll_ready(&mut Context::from_waker(&bed.waker())).is_pending() {
                bed.sleep();
            }
        }
    })
}

/// A full queue.
fn create_full_queue() -> Box<PausedOrigins> {
    let queue = QueueInfo::new(Reason::Mailbox, "queue", None, &Meter::new(clock()));
    PausedOrigins::new(queue.with_hard_limit(Load { items: 10, bytes: 10 }), Load::default())
}

/// Waits as a paused socket does: it looks without the lock, then asks to be woken.
fn await_resume(origin: &Origin) {
    let (bed, waiter) = (Bed::default(), ResumeWaiter::new(origin));
    while origin.is_paused() && waiter.poll(&bed.waker()).is_pending() {
        bed.sleep();
    }
}

#[test]
fn a_producer_resumes_as_the_mailbox_drains() {
    for (low, high) in [(0, 0), (0, 1), (1, 1)] {
        model(move || {
            let mut actor = Loop::new(Capacity::items(low, high));
            let count = high as u8 + 2;
            let producer = producer(&actor, count);
            actor.turn_until(1, |actor| actor.handled.len() == count.into());
            producer.join().unwrap();
            assert!(actor.handled.iter().copied().eq(0..count));
        });
    }
}

#[test]
fn a_producer_resumes_when_the_actor_ends() {
    model(|| {
        let mut actor = Loop::new(Capacity::items(0, 0));
        let producer = producer(&actor, 2);
        actor.mail.close(&Exit::Aborted);
        actor.mail.retire(Exit::Aborted);
        producer.join().unwrap();
        // The second was sent only after the end had resumed it.
        std::assert_matches!(actor.dead()[..], [] | [0]);
    });
}

#[test]
fn two_reasons_must_both_clear() {
    model(|| {
        let (origin, mut queues) =
            (Origin::new(Kind::Client), [create_full_queue(), create_full_queue()]);
        // Each thread gives up its share just before its pause guard.
        let reasons = Arc::new(());
        let threads = queues.each_mut().map(|queue| {
            let reason = (reasons.clone(), queue.add(&origin, Load::item(0), true));
            move || drop(reason)
        });
        let threads = threads.map(thread::spawn);
        await_resume(&origin);
        assert_eq!(Arc::strong_count(&reasons), 1, "it resumed with a reason left");
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_new_item_against_the_last_one_leaving_keeps_the_pause() {
    model(|| {
        let (origin, mut queue) = (Origin::new(Kind::Client), create_full_queue());
        let old = queue.add(&origin, Load::item(0), true);
        let leaving = thread::spawn(|| drop(old));
        let new = queue.add(&origin, Load::item(0), true);
        assert!(origin.is_paused());
        leaving.join().unwrap();
        assert!(origin.is_paused());
        drop(new);
        assert!(!origin.is_paused());
    });
}

#[test]
fn the_low_mark_against_the_last_item_leaving_resumes_once() {
    model(|| {
        let (origin, mut queue) = (Origin::new(Kind::Client), create_full_queue());
        let pause_guard = queue.add(&origin, Load::item(0), true);
        let threads = [thread::spawn(|| drop(pause_guard)), thread::spawn(|| drop(queue))];
        await_resume(&origin);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert!(!origin.is_paused());
    });
}

#[test]
fn lifting_a_pause_wakes_the_socket_and_later_items_do_not_pause_it_again() {
    model(|| {
        let (origin, mut queue) = (Origin::new(Kind::Client), create_full_queue());
        let (first, input) = (queue.add(&origin, Load::item(0), true), origin.clone());
        let socket = thread::spawn(move || await_resume(&input));
        let wait_set = WaitSet { inputs: vec![origin.clone()], includes_reached: false };
        queue.break_cycles(|| wait_set, false, std::time::Duration::MAX, Time(1 << 40));
        let second = queue.add(&origin, Load::item(0), true);
        socket.join().unwrap();
        assert!(!origin.is_paused());
        drop((first, second));
    });
}
