//! Sends and asks made by a task on a loop.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::{Addr, Reply, unpack};
use crate::arena::Id;
use crate::error::{Outcome, Refused};
use crate::pressure::{Entry, SendContext, thread_context};
use crate::task::{self, Slot};

impl<M: Send + 'static> Addr<M> {
    /// A task must not wait for the origin that it inherited, which may be paused until this
    /// very task ends. While that is paused, it goes on as an origin of its own, and waits for that.
    pub(crate) async fn send_from_task(&self, message: M) -> Result<(), Refused<M>> {
        let (paused, weight) = thread_context::with(|send| (send.origin.is_paused(), send.weight));
        let Some(origin) = paused.then(|| task::current(task::Scope::own_origin)).flatten() else {
            return self.send(message);
        };
        origin.wait_until_resumed(|| false).await;
        self.enqueue_from_caller(message, SendContext::new(&origin, weight, Entry::Inside))
    }

    /// It needs no wait for room: the task waits for the answer. That must be polled at once.
    #[inline]
    pub(crate) fn ask_from_task<T: Send + 'static>(
        &self,
        timeout: Duration,
        make: impl FnOnce(Reply<T>) -> M,
    ) -> Outcome<Asking<'_, M, T>> {
        let slot = task::current(|task| {
            task.spare_slot.take().unwrap_or_else(|| Slot::new(Some(task.waker.clone())))
        });
        let slot = slot.unwrap_or_else(|| Slot::new(None));
        // The wait-for graph cannot see whom a task has asked, so it goes by what its origin reached.
        if let Some(input) = self.mailbox().identity().get_connection_input() {
            thread_context::with(|send| send.origin.record_reached(input));
        }
        let reply = Reply::new(slot.clone(), Id::default());
        let asking = Asking { to: self, slot: Some(slot), is_new: true, answer: PhantomData };
        self.send_ask(make(reply), timeout)?;
        Ok(asking)
    }
}

/// The future of an answer.
pub(crate) struct Asking<'a, M: Send + 'static, T> {
    to: &'a Addr<M>,
    /// `None` once it has given the outcome.
    slot: Option<Arc<Slot>>,
    is_new: bool,
    answer: PhantomData<fn() -> T>,
}

impl<M: Send + 'static, T: 'static> Future for Asking<'_, M, T> {
    type Output = Outcome<T>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome<T>> {
        let is_new = std::mem::take(&mut self.is_new);
        let slot = self.slot.as_ref().expect("a future is not polled after its end");
        // Even an answer that is already there has woken this task.
        if is_new && slot.wakes(cx.waker()) {
            return Poll::Pending;
        }
        let outcome = ready!(slot.poll(cx.waker()));
        let slot = self.slot.take();
        task::current(|task| task.spare_slot.set(slot.filter(|slot| slot.wakes(&task.waker))));
        Poll::Ready(unpack(outcome))
    }
}

impl<M: Send + 'static, T> Drop for Asking<'_, M, T> {
    #[inline]
    fn drop(&mut self) {
        self.slot.iter().for_each(|slot| slot.abandon(&self.to.to_mailbox()));
    }
}
