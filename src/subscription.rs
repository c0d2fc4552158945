//! Membership of a [`Group`] for async code. A hidden actor is the member, and keeps the unread
//! messages in a client's [`Backlog`], so the slow-consumer rules apply unchanged.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};

use futures_core::Stream;

use crate::actor::{Actor, Backlog, Context, Loops};
use crate::error::{Exit, Outcome};
use crate::mail::{Addr, Group};
use crate::pressure::thread_context;
use crate::sync::Lock;
use crate::task::coop;

/// The messages of a [`Group`], from [`Group::subscribe`]. It works on any executor.
///
/// It is a client under the [slow-consumer rules](crate::manual::backpressure). Dropping it leaves
/// the group.
#[doc(alias = "Receiver")]
pub struct Subscription<M: Send + 'static> {
    member: Addr<M>,
    queue: Arc<Lock<Queue<M>>>,
}

/// Why a [`Subscription`] has missed messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SubscriptionError {
    /// This many messages were dropped at this position. The subscription continues.
    #[error("the subscription missed {0} messages")]
    Lagged(u64),
    /// It fell too far behind, and gets no more messages.
    #[error("the subscription was evicted as a slow consumer")]
    Evicted,
}

type Item<M> = Result<M, SubscriptionError>;

struct Queue<M> {
    /// Present while the member runs.
    backlog: Option<Backlog<Item<M>>>,
    /// Present once the member has stopped: the items that were unread then.
    remainder: Option<VecDeque<Item<M>>>,
    waker: Option<Waker>,
}

struct Subscriber<M>(Arc<Lock<Queue<M>>>);

impl<M: Clone + Send + 'static> Group<M> {
    /// Joins the group from code that has no address. The subscription gets every later publish,
    /// and ends when the runtime of `loops` shuts down.
    ///
    /// ```
    /// async fn print_all(prices: &pinloop::Group<u64>, loops: &pinloop::Loops) {
    ///     let Ok(mut subscription) = prices.subscribe(loops) else { return };
    ///     while let Ok(Some(price)) = subscription.next().await {
    ///         println!("{price}");
    ///     }
    /// }
    /// ```
    pub fn subscribe(&self, loops: &Loops) -> Outcome<Subscription<M>> {
        let subscription = Subscription::spawn(loops)?;
        self.join(subscription.member.clone());
        Ok(subscription)
    }

    /// Like [`subscribe`](Self::subscribe), but each message counts as `bytes`. See [`Addr::weigh`].
    pub fn subscribe_weighing(
        &self,
        loops: &Loops,
        bytes: impl Fn(&M) -> usize + Send + Sync + 'static,
    ) -> Outcome<Subscription<M>> {
        let subscription = Subscription::spawn(loops)?;
        self.join(subscription.member.weigh(bytes));
        Ok(subscription)
    }
}

impl<M: Send + 'static> Subscription<M> {
    fn spawn(loops: &Loops) -> Outcome<Self> {
        let queue = Arc::new(Lock::new(Queue { backlog: None, remainder: None, waker: None }));
        let subscriber = Subscriber(queue.clone());
        Ok(Self { member: loops.spawn(|| subscriber)?, queue })
    }

    /// The next message, or `None` once the subscription has ended. Dropping the future loses nothing.
    #[doc(alias = "recv")]
    pub async fn next(&mut self) -> Result<Option<M>, SubscriptionError> {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await.transpose()
    }
}

impl<M: Send + 'static> Stream for Subscription<M> {
    type Item = Item<M>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Option<Item<M>>> {
        coop::poll(cx, |waker| {
            let mut queue = self.queue.lock();
            if let Some(remainder) = &mut queue.remainder {
                return Poll::Ready(remainder.pop_front());
            } else if let Some(item) = queue.backlog.as_mut().and_then(Backlog::pop) {
                return Poll::Ready(Some(item));
            }
            queue.waker = Some(waker.clone());
            Poll::Pending
        })
    }
}

impl<M: Send + 'static> Subscriber<M> {
    fn push(&self, item: Item<M>, cx: &mut Context<Self>) {
        let weight = thread_context::with(|send| send.weight) as usize;
        let pushed = self.update(|queue| queue.backlog.as_mut().map(|it| it.push(weight, item)));
        if let Some(Err(_)) = pushed {
            cx.state.end(Exit::Evicted);
        }
    }
}

impl<M> Subscriber<M> {
    /// Changes the queue, and wakes the subscription.
    fn update<R>(&self, change: impl FnOnce(&mut Queue<M>) -> R) -> R {
        let mut queue = self.0.lock();
        let (result, waker) = (change(&mut queue), queue.waker.take());
        drop(queue);
        if let Some(waker) = waker {
            waker.wake();
        }
        result
    }
}

impl<M: Send + 'static> Actor for Subscriber<M> {
    type Message = M;

    fn started(&mut self, cx: &mut Context<Self>) {
        let backlog = cx.backlog(cx.limits().mailbox).expect("an actor's limits are valid");
        self.0.lock().backlog = Some(backlog.of_client());
    }

    fn message(&mut self, message: M, cx: &mut Context<Self>) {
        self.push(Ok(message), cx);
    }

    fn lagged(&mut self, missed: u64, cx: &mut Context<Self>) {
        self.push(Err(SubscriptionError::Lagged(missed)), cx);
    }

    fn stopped(&mut self, why: &Exit, _: &mut Context<Self>) {
        self.update(|queue| {
            let mut backlog = queue.backlog.take();
            let unread = std::iter::from_fn(|| backlog.as_mut()?.pop());
            let eviction = (!why.is_clean()).then_some(Err(SubscriptionError::Evicted));
            queue.remainder = Some(unread.chain(eviction).collect());
        });
    }
}

/// Ends the subscription even if the actor never ran.
impl<M> Drop for Subscriber<M> {
    fn drop(&mut self) {
        self.update(|queue| _ = queue.remainder.get_or_insert_default());
    }
}

impl<M: Send + 'static> Drop for Subscription<M> {
    fn drop(&mut self) {
        self.member.stop();
    }
}

impl<M: Send + 'static> fmt::Debug for Subscription<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Subscription").field(&self.member).finish()
    }
}
