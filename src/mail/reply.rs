//! How the outcome of a request gets back to whoever made it.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::{AnyMailbox, AnyOutcome, OutcomeSink};
use crate::arena::Id;
use crate::error::{Failure, Outcome};
use crate::task::Slot;

thread_local! {
    /// What a dropped reply answers, if not `Unanswered`.
    static DROPPED: RefCell<Option<Failure>> = const { RefCell::new(None) };
}

/// The means to answer one ask, from any thread.
///
/// Dropping it answers [`Failure::Unanswered`]. An answer that comes after the asker has timed
/// out or ended is a dead letter.
///
/// ```
/// use pinloop::Reply;
///
/// enum Store {
///     Get(String, Reply<Option<String>>),
///     Set(String, String),
/// }
///
/// fn answer(message: Store) {
///     if let Store::Get(_key, reply) = message {
///         reply.send(None);
///     }
/// }
/// ```
#[doc(alias("oneshot", "Promise"))]
pub struct Reply<T> {
    to: Option<Arc<dyn OutcomeSink>>,
    id: Id,
    value: PhantomData<fn(T)>,
}

impl<T: Send + 'static> Reply<T> {
    pub(crate) fn new(to: Arc<dyn OutcomeSink>, id: Id) -> Self {
        Self { to: Some(to), id, value: PhantomData }
    }

    /// For a request that already has its outcome.
    pub(crate) fn settled() -> Self {
        Self { to: None, id: Id::default(), value: PhantomData }
    }

    /// Answers. It never waits and is never refused: the asker reserved room when it asked.
    pub fn send(mut self, value: T) {
        self.settle(|| Box::new(Value(Some(value))));
    }

    /// Passes on a failure, such as that of a request made on the asker's behalf.
    pub fn fail(mut self, failure: Failure) {
        self.settle(|| Box::new(failure));
    }

    /// Answers with the value, or passes on the failure.
    pub fn pass_on(self, outcome: Outcome<T>) {
        match outcome {
            Ok(value) => self.send(value),
            Err(failure) => self.fail(failure),
        }
    }
}

impl<T> Reply<T> {
    /// Whether the asker has timed out or ended, so that an answer would be a dead letter.
    pub fn is_closed(&self) -> bool {
        self.to.as_ref().is_none_or(|to| to.has_given_up(self.id))
    }

    #[inline]
    fn settle(&mut self, outcome: impl FnOnce() -> Box<dyn AnyOutcome>) {
        if let Some(to) = self.to.take() {
            to.settle(self.id, outcome());
        }
    }
}

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        self.settle(|| Box::new(get_drop_reason()));
    }
}

impl<T> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").finish_non_exhaustive()
    }
}

/// The replies that `f` drops fail with `reason`, unless a caller has set one. It must not panic.
pub(crate) fn fail_dropped_with(reason: Failure, f: impl FnOnce()) {
    let set_reason = |dropped: &RefCell<Option<Failure>>| {
        let mut dropped = dropped.borrow_mut();
        dropped.is_none() && dropped.replace(reason).is_none()
    };
    let is_outermost = DROPPED.try_with(set_reason) == Ok(true);
    f();
    if is_outermost {
        DROPPED.set(None);
    }
}

/// What a reply that is dropped now fails with.
pub(super) fn get_drop_reason() -> Failure {
    DROPPED.try_with(|reason| reason.borrow().clone()).ok().flatten().unwrap_or(Failure::Unanswered)
}

pub(crate) struct Value<T>(pub Option<T>);

/// News from the runtime, which is no loss if it goes unread.
pub(crate) struct Notice<T>(Option<T>);

#[inline]
pub(crate) fn unpack<T: 'static>(mut outcome: Box<dyn AnyOutcome>) -> Outcome<T> {
    let contents = outcome.contents();
    match contents.downcast_mut().and_then(Option::take) {
        Some(value) => {
            outcome.recycle();
            Ok(value)
        }
        None => Err(contents.downcast_ref().cloned().expect("an outcome has its request's type")),
    }
}

impl AnyOutcome for Failure {
    fn contents(&mut self) -> &mut dyn Any {
        self
    }

    fn into_letter(self: Box<Self>) -> Option<Box<dyn Any + Send>> {
        None
    }
}

impl<T: Send + 'static> AnyOutcome for Value<T> {
    fn contents(&mut self) -> &mut dyn Any {
        &mut self.0
    }

    fn into_letter(self: Box<Self>) -> Option<Box<dyn Any + Send>> {
        Some(Box::new(self.0?))
    }
}

impl<T: Send + 'static> Notice<T> {
    pub fn boxed(value: T) -> Box<dyn AnyOutcome> {
        Box::new(Self(Some(value)))
    }
}

impl<T: Send + 'static> AnyOutcome for Notice<T> {
    fn contents(&mut self) -> &mut dyn Any {
        &mut self.0
    }

    fn into_letter(self: Box<Self>) -> Option<Box<dyn Any + Send>> {
        None
    }
}

/// The outcome of an ask or a watch, for one who waits outside the loops.
pub(crate) struct Answer {
    slot: Arc<Slot>,
    asked: Arc<dyn AnyMailbox>,
}

impl Answer {
    pub fn new(asked: Arc<dyn AnyMailbox>) -> Self {
        Self { slot: Slot::new(None), asked }
    }

    pub fn slot(&self) -> Arc<dyn OutcomeSink> {
        self.slot.clone()
    }

    pub fn poll<T: 'static>(&self, waker: &Waker) -> Poll<Outcome<T>> {
        self.slot.poll(waker).map(unpack)
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        self.slot.abandon(&self.asked);
    }
}
