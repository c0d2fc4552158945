//! Sends and asks that async code can await, on any executor.

use std::future::poll_fn;
use std::time::Duration;

use super::reply::Answer;
use super::{Addr, Reply};
use crate::arena::Id;
use crate::error::{Outcome, Refused};
use crate::pressure::{Entry, Kind, Origin, SendContext, thread_context};
use crate::task;

impl<M: Send + 'static> Addr<M> {
    /// Waits until there is room, and sends a message.
    ///
    /// All async senders to one actor are one origin, which any queue that their work fills can
    /// pause. In a job it never waits, like [`send`](Self::send), and in an actor's task it is
    /// [`Task::send`](crate::Task::send). The message is accepted in the
    /// poll that returns, so a future that is dropped unfinished has sent nothing.
    ///
    /// ```
    /// async fn count_to(last: u64, total: pinloop::Addr<u64>) -> Result<(), pinloop::Error> {
    ///     for number in 1..=last {
    ///         total.send_async(number).await?;
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub async fn send_async(&self, message: M) -> Result<(), Refused<M>> {
        task::coop::spend().await;
        if is_in_task() {
            return self.send_from_task(message).await;
        }
        self.deliver_async(message, None).await
    }

    /// With a `timeout`, the message is an ask.
    async fn deliver_async(&self, message: M, timeout: Option<Duration>) -> Result<(), Refused<M>> {
        // A job may be the very reason that an origin is paused.
        if !thread_context::is_plain_thread() {
            return self.deliver(message, None, timeout);
        }
        let identity = self.mailbox().identity();
        // A task has no identity that every executor offers, and often lives for one request. An
        // origin for each would end before the queues further on could pause it.
        let origin = identity.async_origin.get_or_init(|| Box::new(Origin::new(Kind::Thread)));
        let send = SendContext { timeout, ..SendContext::new(origin, 0, Entry::Source) };
        origin.wait_until_resumed(|| self.refuses(send)).await;
        self.enqueue(message, send).map(drop)
    }

    /// Sends the message that `make` builds, and waits for its answer. The timeout covers the
    /// wait for room too.
    ///
    /// If the future is dropped after the message was accepted, the message is still handled,
    /// and the answer is a dead letter.
    ///
    /// ```
    /// use std::time::Duration;
    /// use pinloop::{Addr, Outcome, Reply};
    ///
    /// async fn double(doubler: Addr<(u32, Reply<u32>)>) -> Outcome<u32> {
    ///     doubler.ask_async(Duration::from_secs(5), |reply| (21, reply)).await
    /// }
    /// ```
    pub async fn ask_async<T: Send + 'static>(
        &self,
        timeout: Duration,
        make: impl FnOnce(Reply<T>) -> M,
    ) -> Outcome<T> {
        if is_in_task() {
            return task::timeout(timeout, self.ask_from_task(timeout, make)?).await?;
        }
        let asking = async {
            let answer = Answer::new(self.to_mailbox());
            let message = make(Reply::new(answer.slot(), Id::default()));
            self.deliver_async(message, Some(timeout)).await.map_err(|refused| refused.reason)?;
            poll_fn(|cx| answer.poll(cx.waker())).await
        };
        task::timeout(timeout, asking).await?
    }
}

fn is_in_task() -> bool {
    task::current(|_| ()).is_some()
}
