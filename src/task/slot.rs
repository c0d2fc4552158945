//! A one-shot channel, which takes the outcome of an ask or a job to a waiting future or thread.

use std::sync::Arc;
use std::task::{Poll, Waker};

use crate::arena::Id;
use crate::mail::{AnyMailbox, AnyOutcome, OutcomeSink};
use crate::sync::QuickLock;

/// Once its outcome has been taken, it can be used again.
pub(crate) struct Slot {
    /// The task that it belongs to, which is woken unless a poll has left another waker.
    task: Option<Waker>,
    state: QuickLock<State>,
}

enum State {
    Waiting(Option<Waker>),
    Arrived(Box<dyn AnyOutcome>),
    /// A late answer is this actor's dead letter.
    Abandoned(Arc<dyn AnyMailbox>),
}

impl Slot {
    pub fn new(task: Option<Waker>) -> Arc<Self> {
        Arc::new(Self { task, state: QuickLock::new(State::Waiting(None)) })
    }

    #[inline]
    pub fn wakes(&self, waker: &Waker) -> bool {
        self.task.as_ref().is_some_and(|task| task.will_wake(waker))
    }

    #[inline]
    pub fn poll(&self, waker: &Waker) -> Poll<Box<dyn AnyOutcome>> {
        let waiting = State::Waiting((!self.wakes(waker)).then(|| waker.clone()));
        match self.replace(waiting) {
            State::Arrived(outcome) => Poll::Ready(outcome),
            _ => Poll::Pending,
        }
    }

    /// Nobody waits any more for the answer of `asked`.
    pub fn abandon(&self, asked: &Arc<dyn AnyMailbox>) {
        if let State::Arrived(outcome) = self.replace(State::Abandoned(asked.clone())) {
            dead_letter(&**asked, outcome);
        }
    }

    #[inline]
    fn replace(&self, state: State) -> State {
        std::mem::replace(&mut *self.state.lock(), state)
    }
}

impl OutcomeSink for Slot {
    fn has_given_up(&self, _: Id) -> bool {
        matches!(*self.state.lock(), State::Abandoned(_))
    }

    fn settle(&self, _: Id, outcome: Box<dyn AnyOutcome>) {
        match self.replace(State::Arrived(outcome)) {
            State::Waiting(Some(waker)) => waker.wake(),
            State::Abandoned(asked) => self.abandon(&asked),
            _ => self.task.iter().for_each(Waker::wake_by_ref),
        }
    }
}

fn dead_letter(asked: &dyn AnyMailbox, outcome: Box<dyn AnyOutcome>) {
    if let Some(letter) = outcome.into_letter() {
        asked.identity().dead_letter(letter);
    }
}
