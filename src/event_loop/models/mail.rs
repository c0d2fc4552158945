//! An idle actor becomes runnable once, and a send that races its end is accounted for once.

use std::sync::{Arc, Mutex};

use loom::thread;

use super::{Loop, model, sender};
use crate::arena::Id;
use crate::error::Exit;
use crate::limits::Limits;
use crate::mail::{Addr, AnyMailbox, AnyOutcome, Group, Mailbox, OutcomeSink};
use crate::pressure::{Entry, Kind, Origin, SendContext, Source};

fn roomy() -> Loop {
    Loop::new(Limits::default().mailbox)
}

fn push(mailbox: &Arc<Mailbox<u8>>, number: u8) {
    let origin = &Origin::new(Kind::Producer);
    Addr::new(mailbox.clone()).enqueue(number, SendContext::new(origin, 0, Entry::Thread)).unwrap();
}

#[test]
fn mail_that_arrives_during_a_run_gets_a_run_of_its_own() {
    // A cap of 1 also ends runs with mail in hand.
    for cap in [1, usize::MAX] {
        model(move || {
            let mut actor = roomy();
            let sender = sender(&actor, &[1, 2, 3]);
            actor.turn_until(cap, |actor| actor.handled.len() == 3);
            assert_eq!(sender.join().unwrap(), []);
            assert_eq!(actor.handled, [1, 2, 3]);
            assert_eq!(actor.mailbox().queued(), 0);
        });
    }
}

#[test]
fn two_senders_make_an_actor_runnable_once() {
    model(|| {
        let mut actor = roomy();
        let (first, mailbox) = (sender(&actor, &[1]), actor.mailbox());
        let second = thread::spawn(move || push(&mailbox, 2));
        actor.turn_until(usize::MAX, |actor| actor.handled.len() == 2);
        first.join().unwrap();
        second.join().unwrap();
        actor.handled.sort_unstable();
        assert_eq!(actor.handled, [1, 2]);
    });
}

#[test]
fn a_send_against_a_stop_is_handled_dead_or_refused() {
    model(|| {
        let mut actor = roomy();
        let sender = sender(&actor, &[1, 2]);
        actor.mailbox().stop(Exit::Stopped);
        actor.turn_until(usize::MAX, |actor| actor.stopped);
        let refused = sender.join().unwrap();
        assert_eq!([actor.handled.clone(), actor.dead(), refused].concat(), [1, 2]);
    });
}

#[test]
fn a_stop_from_another_thread_comes_after_what_that_thread_sent() {
    model(|| {
        let mut actor = roomy();
        let mailbox = actor.mailbox();
        let stopper = thread::spawn(move || {
            push(&mailbox, 1);
            mailbox.stop(Exit::Stopped);
        });
        actor.turn_until(1, |actor| actor.stopped);
        stopper.join().unwrap();
        assert_eq!(actor.handled, [1]);
    });
}

#[test]
fn sends_and_publishes_that_the_loop_delivers_keep_one_order() {
    for publishes in [[true, false, true], [false, true, false], [true, false, false]] {
        model(move || {
            let (mut actor, group) = (roomy(), Group::new());
            let addr = Addr::new(actor.mailbox());
            group.join(addr.clone());
            let sender = thread::spawn(move || {
                Source::new().enter(|| {
                    for (number, is_published) in (0..).zip(publishes) {
                        match is_published {
                            true => assert_eq!(group.publish(number), Ok(1)),
                            false => addr.send(number).unwrap(),
                        }
                    }
                })
            });
            actor.turn_until(usize::MAX, |actor| actor.handled.len() == 3);
            sender.join().unwrap();
            assert_eq!(actor.handled, [0, 1, 2]);
        });
    }
}

/// Shutdown closes the mailboxes of a loop that has missed the deadline, from its own thread.
#[test]
fn a_send_against_two_closes_is_dead_or_refused() {
    model(|| {
        let mut actor = roomy();
        let (sender, mailbox) = (sender(&actor, &[1]), actor.mailbox());
        let shutdown = thread::spawn(move || mailbox.close());
        actor.run(0);
        actor.mail.close(&Exit::Shutdown);
        actor.mail.retire(Exit::Shutdown);
        shutdown.join().unwrap();
        let refused = sender.join().unwrap();
        assert_eq!([actor.dead(), refused].concat(), [1]);
    });
}

#[derive(Default)]
struct Notices(Mutex<usize>);

impl OutcomeSink for Notices {
    fn settle(&self, _: Id, _: Box<dyn AnyOutcome>) {
        *self.0.lock().unwrap() += 1;
    }
}

#[test]
fn a_watch_against_an_end_is_told_once() {
    model(|| {
        let (mut actor, notices) = (roomy(), Arc::new(Notices::default()));
        let (mailbox, watcher) = (actor.mailbox(), notices.clone());
        let watch = thread::spawn(move || mailbox.watch(watcher, Id::default()));
        actor.mail.close(&Exit::Stopped);
        actor.mail.retire(Exit::Stopped);
        watch.join().unwrap();
        assert_eq!(*notices.0.lock().unwrap(), 1);
    });
}
