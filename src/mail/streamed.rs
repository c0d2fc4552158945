//! An ask that is answered with many items.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use futures_core::Stream;

use super::{Addr, AnyMailbox};
use crate::error::{Failure, Outcome, Refused};
use crate::sync::Lock;
use crate::task::coop;

/// The means to answer an [`ask_stream`](Addr::ask_stream), item by item, from any thread.
///
/// Each stream has its own credit, so a slow asker holds up nothing else. End it with
/// [`finish`](Self::finish): dropping it ends it with [`Failure::Unanswered`].
pub struct StreamReply<T>(Arc<Channel<T>>);

/// The items that answer an [`ask_stream`](Addr::ask_stream). They can be awaited on any executor.
///
/// Dropping it closes the stream, and the items that it had not taken are dead letters.
#[doc(alias = "ResponseStream")]
pub struct Answers<T: Send + 'static> {
    channel: Arc<Channel<T>>,
    asked: Arc<dyn AnyMailbox>,
    /// As a `Stream`, it has yielded its failure.
    has_failed: bool,
}

pub(crate) struct Channel<T> {
    credit: usize,
    state: Lock<State<T>>,
}

struct State<T> {
    items: VecDeque<T>,
    end: Option<Outcome<()>>,
    asker: Option<Waker>,
    answerer: Option<Waker>,
}

impl<M: Send + 'static> Addr<M> {
    /// [Sends](Self::send) the message that `make` builds, to be answered with many items.
    /// The answerer may get `credit` items ahead of the asker, and at least one.
    ///
    /// ```
    /// use pinloop::{Addr, Outcome, StreamReply};
    ///
    /// async fn sum(numbers: Addr<StreamReply<u64>>) -> Outcome<u64> {
    ///     let (mut answers, mut sum) = (numbers.ask_stream(64, |reply| reply)?, 0);
    ///     while let Some(number) = answers.next().await? {
    ///         sum += number;
    ///     }
    ///     Ok(sum)
    /// }
    /// ```
    pub fn ask_stream<T: Send + 'static>(
        &self,
        credit: usize,
        make: impl FnOnce(StreamReply<T>) -> M,
    ) -> Outcome<Answers<T>> {
        let state = State { items: VecDeque::new(), end: None, asker: None, answerer: None };
        let channel = Arc::new(Channel { credit: credit.max(1), state: Lock::new(state) });
        self.send(make(StreamReply(channel.clone())))?;
        Ok(Answers { channel, asked: self.to_mailbox(), has_failed: false })
    }
}

impl<T: Send + 'static> Answers<T> {
    /// The next item, or `None` once the stream has finished. A failure comes after the items
    /// that were sent before it. There is no timeout, but one can drop this future and lose nothing.
    pub async fn next(&mut self) -> Outcome<Option<T>> {
        poll_fn(|cx| {
            coop::poll(cx, |waker| {
                let mut state = self.channel.state.lock();
                if let Some(item) = state.items.pop_front() {
                    // Not for each item, so that the answerer works in batches.
                    let half_empty = state.items.len() <= self.channel.credit / 2;
                    let answerer = state.answerer.take_if(|_| half_empty);
                    drop(state);
                    answerer.into_iter().for_each(Waker::wake);
                    return Poll::Ready(Ok(Some(item)));
                }
                if let Some(end) = state.end.clone() {
                    return Poll::Ready(end.map(|()| None));
                }
                state.asker = Some(waker.clone());
                Poll::Pending
            })
        })
        .await
    }
}

/// A failure is the last item.
impl<T: Send + 'static> Stream for Answers<T> {
    type Item = Outcome<T>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Outcome<T>>> {
        if self.has_failed {
            return Poll::Ready(None);
        }
        let outcome = ready!(pin!(self.next()).poll(cx));
        self.has_failed = outcome.is_err();
        Poll::Ready(outcome.transpose())
    }
}

impl<T> StreamReply<T> {
    /// Waits for credit, and says how many items can be sent now.
    /// If the asker has gone, it fails with [`Failure::Closed`].
    pub async fn ready(&mut self) -> Outcome<usize> {
        poll_fn(|cx| {
            coop::poll(cx, |waker| {
                let mut state = self.0.state.lock();
                match self.0.credit - state.items.len() {
                    _ if state.end.is_some() => return Poll::Ready(Err(Failure::Closed)),
                    0 => state.answerer = Some(waker.clone()),
                    credit => return Poll::Ready(Ok(credit)),
                }
                Poll::Pending
            })
        })
        .await
    }

    /// Waits for credit, and sends an item.
    pub async fn send(&mut self, item: T) -> Result<(), Refused<T>> {
        match self.ready().await {
            Ok(_) => self.try_send(item),
            Err(failure) => failure.refuse(item),
        }
    }

    /// Sends an item, or fails with [`Failure::Full`] if there is no credit, or with
    /// [`Failure::Closed`] if the asker has gone.
    pub fn try_send(&self, item: T) -> Result<(), Refused<T>> {
        self.0.push(item)
    }

    /// Whether the asker has gone.
    pub fn is_closed(&self) -> bool {
        self.0.state.lock().end.is_some()
    }

    /// Ends the stream as complete.
    pub fn finish(self) {
        self.0.end(Ok(()));
    }

    /// Ends the stream with a failure.
    pub fn fail(self, failure: Failure) {
        self.0.end(Err(failure));
    }

    /// For a job to send through, while its task keeps the reply.
    pub(crate) fn channel(&self) -> Arc<Channel<T>> {
        self.0.clone()
    }
}

impl<T> Channel<T> {
    pub fn push(&self, item: T) -> Result<(), Refused<T>> {
        let mut state = self.state.lock();
        if state.end.is_some() {
            return Failure::Closed.refuse(item);
        } else if state.items.len() >= self.credit {
            return Failure::Full.refuse(item);
        }
        state.items.push_back(item);
        let asker = state.asker.take();
        drop(state);
        asker.into_iter().for_each(Waker::wake);
        Ok(())
    }

    /// The first end stands.
    fn end(&self, end: Outcome<()>) {
        let mut state = self.state.lock();
        state.end.get_or_insert(end);
        let waiting = [state.asker.take(), state.answerer.take()];
        drop(state);
        waiting.into_iter().flatten().for_each(Waker::wake);
    }
}

impl<T> Drop for StreamReply<T> {
    fn drop(&mut self) {
        self.0.end(Err(super::reply::get_drop_reason()));
    }
}

impl<T: Send + 'static> Drop for Answers<T> {
    fn drop(&mut self) {
        self.channel.end(Err(Failure::Closed));
        let left = std::mem::take(&mut self.channel.state.lock().items);
        left.into_iter().for_each(|item| self.asked.identity().dead_letter(Box::new(item)));
    }
}

impl<T> fmt::Debug for StreamReply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamReply").field("credit", &self.0.credit).finish_non_exhaustive()
    }
}

impl<T: Send + 'static> fmt::Debug for Answers<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Answers").field("credit", &self.channel.credit).finish_non_exhaustive()
    }
}
