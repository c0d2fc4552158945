//! How a task reaches its actor. A future cannot borrow the actor across an await, so it queues
//! calls, which are made between its polls.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::{Actor, Context, ReplySlot};
use crate::arena::Id;
use crate::driver::Time;
use crate::error::{Failure, Outcome, Refused};
use crate::event_loop::LoopLocal;
use crate::mail::{Addr, AnyMailbox, Reply};
use crate::pool::{Job, Order};
use crate::pressure::Origin;
use crate::task::{self, ReusableFuture, Scope};
use crate::{panic, span};

/// A task's way to its actor, from [`Context::spawn`].
///
/// Its methods act for the task that it was given to. Once that has ended, those that need the
/// actor fail with [`Failure::Closed`]. For sleeps and timeouts, see [`task`].
pub struct Task<A: Actor> {
    pub(super) cell: Rc<TaskCell<A>>,
    pub(super) id: Id,
}

/// One slot of an actor's table of tasks.
pub(super) struct TaskCell<A: Actor> {
    /// `None` while the slot is vacant.
    pub id: Cell<Option<Id>>,
    pub role: Cell<Role>,
    pub future: ReusableFuture,
    pub scope: Rc<Scope>,
    /// `None` is the actor's usual one.
    pub origin: RefCell<Option<Origin>>,
    pub weight: Cell<u32>,
    pub timer: Cell<Option<(Id, Time)>>,
    /// What its reply may hold at once, since a task waits for room.
    pub largest_write: Cell<usize>,
    pub calls: RefCell<VecDeque<QueuedCall<A>>>,
    /// Its calls wait for the mail that came before them, and it is not polled meanwhile.
    pub is_behind_mail: Cell<bool>,
    mailbox: Arc<dyn AnyMailbox>,
}

#[derive(Clone, Copy)]
pub(super) enum Role {
    Request(Id, Option<ReplySlot>),
    Background,
    /// From [`task::spawn`]. Its outcome is discarded.
    Child,
}

pub(super) struct QueuedCall<A: Actor> {
    call: Rc<dyn AnyCall<A>>,
    /// Whether it must follow the actor's queued mail.
    pub follows_mail: bool,
}

trait AnyCall<A: Actor> {
    /// Runs the call, or with `None` only wakes its caller.
    fn complete(self: Rc<Self>, target: Option<(&mut A, &mut Context<'_, A>)>);
}

/// A call and its result, in one allocation. It is complete when only its caller refers to it.
struct Call<R, F: ?Sized> {
    result: Cell<Option<R>>,
    scope: Rc<Scope>,
    /// The caller's waker, if it is not the task's.
    waker: Cell<Option<Waker>>,
    function: F,
}

/// Takes a call's result. Dropping it wakes the caller, with or without one.
pub(crate) struct ResultSender<R>(Rc<Call<R, dyn Any>>);

/// A job's outcome, whose value is a dead letter unless the task takes it.
struct JobOutcome<A: Actor, T: Send + 'static>(Outcome<T>, Rc<TaskCell<A>>);

impl<A: Actor> Task<A> {
    /// Runs `f` as a callback of the actor, after the mail that the actor has been sent so far.
    ///
    /// What `f` writes or requests belongs to the task's reply. A panic in it ends the actor.
    pub async fn with<R: 'static>(
        &self,
        f: impl FnOnce(&mut A, &mut Context<'_, A>) -> R + 'static,
    ) -> Outcome<R> {
        self.call(true, |actor, cx, result| result.send(f(actor, cx))).await
    }

    /// Runs a closure or a [`Job`] on a pool, and waits for its value.
    ///
    /// Awaiting is what orders a task's jobs, so here the default is [`Order::Unordered`].
    /// If the future is dropped, a job that was accepted still runs, and its value is a dead letter.
    pub async fn offload<T: Send + 'static>(&self, job: impl Into<Job<T>>) -> Outcome<T> {
        let mut job = job.into();
        job.order.get_or_insert(Order::Unordered);
        let cell = self.cell.clone();
        let finished = self.call(false, |_, cx, result| {
            // A job that the task has given up on must not hold up later replies.
            cx.io.enter_slot(None);
            cx.offload_then(job, |_, outcome, _| result.send(JobOutcome(outcome, cell)));
        });
        finished.await?.take()
    }

    /// Sends `to` the message that `make` builds, and waits up to `timeout` for the answer.
    ///
    /// If the future is dropped, the message is still handled, and the answer is a dead letter.
    pub async fn ask<M: Send + 'static, T: Send + 'static>(
        &self,
        to: &Addr<M>,
        timeout: Duration,
        make: impl FnOnce(Reply<T>) -> M,
    ) -> Outcome<T> {
        task::timeout(timeout, to.ask_from_task(timeout, make)?).await?
    }

    /// Sends a message, first waiting while this task's earlier sends overfill some queue.
    pub async fn send<M: Send + 'static>(
        &self,
        to: &Addr<M>,
        message: M,
    ) -> Result<(), Refused<M>> {
        task::coop::spend().await;
        to.send_from_task(message).await
    }

    /// The request that the task is, if any.
    pub(crate) fn get_request(&self) -> Option<Id> {
        if let Role::Request(request, _) = self.cell.role.get() { Some(request) } else { None }
    }

    /// Queues `f` to run as a callback. The future is ready when that has sent its result.
    #[inline]
    pub(crate) fn call<R: 'static>(
        &self,
        follows_mail: bool,
        f: impl FnOnce(&mut A, &mut Context<'_, A>, ResultSender<R>) + 'static,
    ) -> impl Future<Output = Outcome<R>> {
        let (scope, span) = (self.cell.scope.clone(), span::current());
        let function = Cell::new(Some(move |actor: &mut A, cx: &mut Context<'_, A>, result| {
            let _entered = span.as_ref().map(|span| span.enter());
            f(actor, cx, result);
        }));
        let call =
            Rc::new(Call { result: Cell::new(None), scope, waker: Cell::new(None), function });
        if self.cell.id.get() == Some(self.id) {
            self.cell.calls.borrow_mut().push_back(QueuedCall { call: call.clone(), follows_mail });
            if !call.scope.is_current() {
                call.scope.schedule();
            }
        }
        poll_fn(move |cx| {
            if Rc::strong_count(&call) == 1 {
                return Poll::Ready(call.result.take().ok_or(Failure::Closed));
            }
            call.waker.set(call.scope.clone_foreign_waker(cx.waker()));
            Poll::Pending
        })
    }
}

impl<A: Actor> TaskCell<A> {
    #[cold]
    pub fn new(mailbox: Arc<dyn AnyMailbox>, slot: u32) -> Rc<Self> {
        let identity = mailbox.identity();
        Rc::new(Self {
            id: Cell::new(None),
            role: Cell::new(Role::Child),
            future: ReusableFuture::default(),
            scope: Scope::new(identity.loop_handle.clone(), identity.key, slot),
            origin: RefCell::default(),
            weight: Cell::new(0),
            timer: Cell::new(None),
            largest_write: Cell::new(0),
            calls: RefCell::default(),
            is_behind_mail: Cell::new(false),
            mailbox,
        })
    }

    #[inline]
    pub fn pop_call(&self) -> Option<QueuedCall<A>> {
        self.calls.borrow_mut().pop_front()
    }

    #[inline]
    pub fn cancel_timer(&self, local: &mut LoopLocal) {
        if let Some((timer_id, _)) = self.timer.take() {
            local.cancel_timer(timer_id);
        }
    }

    /// Drops the task's future and its queued calls.
    #[inline]
    pub fn vacate(&self) {
        self.id.set(None);
        self.is_behind_mail.set(false);
        self.origin.take();
        self.scope.reset();
        while let Some(call) = self.pop_call() {
            call.cancel();
        }
        self.future.clear();
    }
}

impl<A: Actor> QueuedCall<A> {
    #[inline]
    pub fn run(self, actor: &mut A, cx: &mut Context<'_, A>) {
        self.call.complete(Some((actor, cx)));
    }

    #[cold]
    pub fn cancel(self) {
        panic::log("a destructor", || self.call.complete(None));
    }
}

impl<A: Actor, R: 'static, F> AnyCall<A> for Call<R, Cell<Option<F>>>
where
    F: FnOnce(&mut A, &mut Context<'_, A>, ResultSender<R>) + 'static,
{
    fn complete(self: Rc<Self>, target: Option<(&mut A, &mut Context<'_, A>)>) {
        let (function, is_awaited) = (self.function.take(), Rc::strong_count(&self) > 1);
        let result = ResultSender(self);
        if let (Some(function), Some((actor, cx)), true) = (function, target, is_awaited) {
            function(actor, cx, result);
        }
    }
}

impl<R> ResultSender<R> {
    pub fn send(self, result: R) {
        self.0.result.set(Some(result));
    }
}

impl<R> Drop for ResultSender<R> {
    fn drop(&mut self) {
        match self.0.waker.take() {
            Some(waker) => waker.wake(),
            None => self.0.scope.schedule(),
        }
    }
}

impl<A: Actor, T: Send + 'static> JobOutcome<A, T> {
    fn take(&mut self) -> Outcome<T> {
        std::mem::replace(&mut self.0, Err(Failure::Closed))
    }
}

impl<A: Actor, T: Send + 'static> Drop for JobOutcome<A, T> {
    fn drop(&mut self) {
        if let Ok(value) = self.take() {
            self.1.mailbox.identity().dead_letter(Box::new(value));
        }
    }
}

impl<A: Actor> Clone for Task<A> {
    fn clone(&self) -> Self {
        Self { cell: self.cell.clone(), id: self.id }
    }
}

impl<A: Actor> fmt::Debug for Task<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Task").field(&std::any::type_name::<A>()).finish()
    }
}
