//! A loop never sleeps through a send, and one sleep costs its senders one system call at most.

use std::sync::Arc;

use loom::thread;

use super::{Bed, model};
use crate::event_loop::inbox::Inbox;

fn check(senders: usize, sends: usize) {
    model(move || {
        let bed = Bed::default();
        let (inbox, queue) = Inbox::new(bed.waker());
        let inbox = Arc::new(inbox);
        let sender = |_| {
            let inbox = inbox.clone();
            thread::spawn(move || (0..sends).filter(|_| inbox.send(())).count())
        };
        let threads: Vec<_> = (0..senders).map(sender).collect();

        let (mut received, mut turns) = (0, 0);
        while received < senders * sends {
            turns += 1;
            if inbox.may_sleep(&queue) {
                bed.sleep();
                inbox.woke();
            }
            received += queue.try_iter().take(queue.len()).count();
        }
        let calls: usize = threads.into_iter().map(|thread| thread.join().unwrap()).sum();
        assert!(calls <= turns, "{calls} wake-ups for {turns} turns");
    });
}

#[test]
fn one_sender_sends_again_and_again() {
    check(1, 3);
}

#[test]
fn two_senders_race() {
    check(2, 1);
}
