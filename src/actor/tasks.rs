//! An actor's tasks: starting, polling and ending them.

use std::rc::Rc;
use std::task::Poll;

use tracing::Instrument;

use super::task_handle::{Role, Task, TaskCell};
use super::{Actor, Context, Lifecycle};
use crate::arena::Id;
use crate::driver::Time;
use crate::error::{Exit, Failure, Outcome};
use crate::event_loop::{ActorId, Callback, LoopLocal, pop_task_wake};
use crate::mail::{AnyOutcome, Item, OutcomeSink, Value, unpack};
use crate::pressure::thread_context;
use crate::span;

const MAX_CONSECUTIVE_POLLS: usize = 256;

/// A task of one actor, for [`Context::cancel_task`]. Dropping it leaves the task running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskId {
    actor: ActorId,
    /// `None` if the hard limit refused it.
    id: Option<Id>,
}

/// An actor's table of tasks. A slot keeps its allocations for the next task.
pub(super) struct Tasks<A: Actor> {
    slots: Vec<Rc<TaskCell<A>>>,
    vacant_slots: Vec<u32>,
    next_serial: u32,
}

impl<A: Actor> Context<'_, A> {
    /// Starts a task: a future that is polled on this actor's loop, and need not be `Send`.
    ///
    /// Like a job it is a request in flight. It keeps its reply's place, pauses its origin if
    /// there are too many, and is waited for by a close or a shutdown. An actor's tasks run
    /// concurrently, between its callbacks, and are dropped when it stops. One that starts in
    /// `stopped` is run, for up to `shutdown_deadline`.
    ///
    /// If the task fails or panics, the actor ends with [`Exit::Failed`] or [`Exit::Panicked`].
    /// To go on instead, use [`spawn_then`](Self::spawn_then).
    ///
    /// ```
    /// use pinloop::{Connection, Context, codec::Lines};
    ///
    /// struct Shout {
    ///     served: u64,
    /// }
    ///
    /// impl Connection for Shout {
    ///     type Codec = Lines;
    ///     type Message = ();
    ///
    ///     fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
    ///         let line = line.to_vec();
    ///         cx.spawn(async move |me| {
    ///             let loud = me.offload(move || line.to_ascii_uppercase()).await?;
    ///             me.write(loud).await?;
    ///             me.with(|shout, _| shout.served += 1).await
    ///         });
    ///     }
    ///
    ///     fn message(&mut self, _: (), _: &mut Context<Self>) {}
    /// }
    /// ```
    pub fn spawn(&mut self, task: impl AsyncFnOnce(Task<A>) -> Outcome<()> + 'static) -> TaskId {
        self.spawn_then(task, |_, outcome, cx| cx.end_if_failed(outcome))
    }

    /// Like [`spawn`](Self::spawn), but the outcome goes to `then`, which runs as a callback of
    /// this actor. A panic is [`Failure::Panicked`], and ends only the task.
    pub fn spawn_then<T: Send + 'static>(
        &mut self,
        task: impl AsyncFnOnce(Task<A>) -> Outcome<T> + 'static,
        then: impl FnOnce(&mut A, Outcome<T>, &mut Context<'_, A>) + 'static,
    ) -> TaskId {
        let id = self
            .begin_task(then)
            .map(|(request, slot)| self.start_task(Role::Request(request, slot), task));
        TaskId { actor: self.state.identity().id(), id }
    }

    /// Starts a task that mostly waits, such as one that drives a client's connection.
    ///
    /// It is no request: its writes are pushes, it counts against no limit, and neither a close
    /// nor a shutdown waits for it. If it fails or panics, the actor ends.
    pub fn spawn_background(
        &mut self,
        task: impl AsyncFnOnce(Task<A>) -> Outcome<()> + 'static,
    ) -> TaskId {
        TaskId {
            actor: self.state.identity().id(),
            id: Some(self.start_task(Role::Background, task)),
        }
    }

    /// Drops a task's future. Its outcome is [`Failure::Cancelled`], which ends no actor.
    /// Returns false if it had ended.
    pub fn cancel_task(&mut self, task: TaskId) -> bool {
        let id = task.id.filter(|_| task.actor == self.state.identity().id());
        let Some(cell) = id.and_then(|id| self.find_task(id)) else { return false };
        self.end_task(&cell, Box::new(Failure::Cancelled), None);
        true
    }

    /// While a task waits for its output to leave, it keeps no step of a shutdown open.
    #[inline]
    pub(crate) fn set_awaits_peer(&mut self, request: Option<Id>, awaits: bool) {
        if let Some(request) = request {
            self.state.extra().requests.set_awaits_peer(request, awaits);
        }
    }

    /// Whether `waker` is the waker of `task`.
    #[cfg(feature = "tokio")]
    #[inline]
    pub(crate) fn is_task_waker(&self, task: TaskId, waker: &std::task::Waker) -> bool {
        let cell = task.id.and_then(|id| self.find_task(id));
        cell.is_some_and(|cell| cell.scope.waker.will_wake(waker))
    }

    /// Polls `task` inside the current callback, which saves a pass through the run queue.
    #[cfg(feature = "tokio")]
    pub(crate) fn poll_task_now(&mut self, task: TaskId, actor: &mut A) {
        if let Some(id) = task.id {
            self.poll_slot(id.slot, actor);
        }
    }

    #[inline(always)]
    fn start_task<T: Send + 'static>(
        &mut self,
        role: Role,
        task: impl AsyncFnOnce(Task<A>) -> Outcome<T> + 'static,
    ) -> Id {
        let me = self.occupy_slot(role);
        let (cell, id) = (me.cell.clone(), me.id);
        let future = async move {
            match task(me).await {
                Ok(value) => Box::new(Value(Some(value))) as Box<dyn AnyOutcome>,
                Err(failure) => Box::new(failure),
            }
        };
        // Any other task may outlive the request, and would keep its span open.
        match (role, span::current()) {
            (Role::Request(..), Some(span)) => cell.future.set(future.instrument(*span)),
            _ => cell.future.set(future),
        }
        id
    }

    /// Schedules a task in a vacant slot, for the origin of the work in hand.
    #[inline]
    fn occupy_slot(&mut self, role: Role) -> Task<A> {
        let tasks = self.state.extra().tasks.get_or_insert_default();
        let slot = tasks.vacant_slots.pop().unwrap_or(tasks.slots.len() as u32);
        let id = Id { slot, serial: tasks.next_serial };
        tasks.next_serial = id.serial.wrapping_add(1);
        let cell = tasks.slots.get(slot as usize).cloned().unwrap_or_else(|| {
            let cell = TaskCell::new(self.state.mail.mailbox.clone(), slot);
            self.state.extra().tasks.get_or_insert_default().slots.push(cell.clone());
            cell
        });
        cell.id.set(Some(id));
        cell.role.set(role);
        thread_context::in_callback(|send| {
            cell.origin.replace(send.origin.unless(self.state.identity().origin()));
            cell.weight.set(send.weight);
        });
        cell.scope.schedule();
        Task { cell, id }
    }

    /// Polls the task in `slot`, and the actor's tasks that directly follow it in the run queue.
    /// Its endpoint then advances once for them all.
    pub(super) fn poll_tasks(&mut self, slot: u32, actor: &mut A) {
        self.poll_slot(slot, actor);
        for _ in 0..MAX_CONSECUTIVE_POLLS {
            let (budget, key) = (&self.local.budget, self.state.identity().key);
            let has_time = !budget.is_spent() && !budget.is_unlimited();
            if has_time
                && self.state.lifecycle() == Lifecycle::Running
                && let Some(slot) = pop_task_wake(key)
            {
                self.poll_slot(slot, actor);
            } else {
                break;
            }
        }
    }

    /// Polls the task in `slot` once, and does what it asked for.
    #[inline]
    fn poll_slot(&mut self, slot: u32, actor: &mut A) {
        let Some(cell) = self.get_slot(slot) else { return };
        let (scope, now) = (&cell.scope, self.local.budget.now());
        scope.reset_wake();
        let Some(id) = cell.id.get().filter(|_| !cell.is_behind_mail.get()) else { return };
        if !self.enter_task(&cell) {
            return;
        }
        if cell.timer.get().is_some_and(|(_, deadline)| deadline <= now) {
            cell.cancel_timer(self.local);
            scope.wake_sleepers(now);
        }
        let polled = scope.poll(&cell.future, now);
        if !scope.children.borrow().is_empty() {
            self.start_children(&cell);
        }
        match polled {
            Ok(Poll::Pending) => self.suspend_task(id, &cell, actor),
            Ok(Poll::Ready(outcome)) => self.end_task(&cell, outcome, Some(actor)),
            Err(panic) => {
                tracing::error!(actor = %self.state.identity(), ?panic, "a task panicked");
                self.end_task(&cell, Box::new(Failure::Panicked(panic)), Some(actor));
            }
        }
        self.local.budget.tick(&mut self.state.watched);
    }

    #[inline(never)]
    fn start_children(&mut self, parent: &TaskCell<A>) {
        for child in parent.scope.children.take() {
            self.start_task(Role::Child, async |_| {
                child.await;
                Ok(())
            });
        }
    }

    #[inline]
    fn suspend_task(&mut self, id: Id, cell: &TaskCell<A>, actor: &mut A) {
        if cell.scope.has_yielded() {
            // The poll may have used a whole cooperative budget, so the next tick reads the clock.
            self.state.watched = self.state.watched.max(1);
        }
        let deadline = cell.scope.next_deadline.replace(Time::NEVER);
        if deadline < cell.timer.get().map_or(Time::NEVER, |(_, deadline)| deadline) {
            cell.cancel_timer(self.local);
            cell.timer
                .set(Some((self.local.wake_at(deadline, cell.scope.waker.clone()), deadline)));
        }
        let calls = cell.calls.borrow();
        if calls.is_empty() {
            return;
        }
        // What the task has seen may have been sent after mail that is still queued.
        if calls.iter().any(|call| call.follows_mail) && !self.state.mail.is_empty() {
            cell.is_behind_mail.set(true);
            return self.state.mail.mailbox.control(Item::Task(id));
        }
        drop(calls);
        self.run_calls(id, cell, actor);
    }

    /// The mail that a task's calls waited for has been handled.
    pub(super) fn resume_task(&mut self, id: Id, actor: &mut A) {
        let Some(cell) = self.find_task(id) else { return };
        cell.is_behind_mail.set(false);
        // A wake may have been ignored meanwhile.
        cell.scope.schedule();
        self.run_calls(id, &cell, actor);
    }

    fn run_calls(&mut self, id: Id, cell: &TaskCell<A>, actor: &mut A) {
        while cell.id.get() == Some(id)
            && let Some(call) = cell.pop_call()
        {
            if !self.enter_task(cell) {
                return call.cancel();
            }
            let slot = if let Role::Request(_, slot) = cell.role.get() { slot } else { None };
            self.io.enter_slot(slot);
            let level = self.io.output_level();
            call.run(actor, self);
            let written = self.io.output_level().saturating_sub(level);
            if cell.id.get() == Some(id) {
                cell.largest_write.update(|largest| largest.max(written));
            }
            self.io.enter_slot(None);
        }
    }

    /// Sets the thread's origin and the watchdog up for a task. False if the actor runs no tasks.
    #[inline]
    fn enter_task(&mut self, cell: &TaskCell<A>) -> bool {
        if !self.state.lifecycle().runs_tasks() {
            return false;
        }
        self.state.announce(Callback::Task, self.local);
        let origin = cell.origin.borrow();
        match cell.role.get() {
            Role::Request(..) => {
                self.state.enter_request(origin.as_ref(), cell.weight.get(), self.local)
            }
            _ => thread_context::enter(
                origin.as_ref().unwrap_or(self.state.identity().origin()),
                cell.weight.get(),
            ),
        }
        true
    }

    /// The outcome can be handled at once only with the `actor`, which is not in a callback then.
    #[inline]
    fn end_task(
        &mut self,
        cell: &TaskCell<A>,
        outcome: Box<dyn AnyOutcome>,
        actor: Option<&mut A>,
    ) {
        let extra = self.state.extra();
        if let (Some(tasks), Some(id)) = (&mut extra.tasks, cell.id.get()) {
            tasks.vacant_slots.push(id.slot);
        }
        if let largest_write @ 1.. = cell.largest_write.take() {
            let capacity = self.limits().requests;
            self.state.extra().requests.window.fit(largest_write, &capacity);
        }
        cell.cancel_timer(self.local);
        cell.vacate();
        match cell.role.get() {
            Role::Request(request, _) => match actor.filter(|_| self.state.mail.is_empty()) {
                Some(actor) => self.conclude(request, outcome, actor),
                None => self.state.mail.mailbox.settle(request, outcome),
            },
            Role::Background => self.end_if_failed(unpack(outcome)),
            Role::Child => {}
        }
    }

    fn end_if_failed(&mut self, outcome: Outcome<()>) {
        let exit = match outcome {
            Ok(()) | Err(Failure::Cancelled) => return,
            Err(Failure::Panicked(text)) => Exit::Panicked(text),
            Err(failure) => Exit::Failed(failure.into()),
        };
        // Its reply slot stays open, or the peer would take the next reply for the missing one.
        self.io.enter_slot(None);
        self.state.fail(exit);
    }

    #[inline]
    fn get_slot(&self, slot: u32) -> Option<Rc<TaskCell<A>>> {
        self.state.extra.as_ref()?.tasks.as_ref()?.slots.get(slot as usize).cloned()
    }

    #[inline]
    fn find_task(&self, id: Id) -> Option<Rc<TaskCell<A>>> {
        self.get_slot(id.slot).filter(|cell| cell.id.get() == Some(id))
    }
}

impl<A: Actor> Tasks<A> {
    /// Drops every future.
    pub fn clear(&mut self, local: &mut LoopLocal) {
        self.vacant_slots.clear();
        for cell in self.slots.drain(..) {
            cell.cancel_timer(local);
            cell.vacate();
        }
    }

    /// Drops the futures of the tasks that are requests. Stop work may depend on the others.
    pub fn clear_requests(&mut self, local: &mut LoopLocal) {
        for cell in &self.slots {
            if let (Some(id), Role::Request(..)) = (cell.id.get(), cell.role.get()) {
                self.vacant_slots.push(id.slot);
                cell.cancel_timer(local);
                cell.vacate();
            }
        }
    }

    /// Frees the vacant slots after the last occupied one.
    pub fn trim(&mut self) {
        while self.slots.pop_if(|cell| cell.id.get().is_none()).is_some() {}
        self.vacant_slots.retain(|slot| (*slot as usize) < self.slots.len());
        self.slots.shrink_to_fit();
        self.vacant_slots.shrink_to_fit();
    }
}

impl<A: Actor> Default for Tasks<A> {
    fn default() -> Self {
        Self { slots: Vec::new(), vacant_slots: Vec::new(), next_serial: 0 }
    }
}

impl<A: Actor> Drop for Tasks<A> {
    /// A future and its cell refer to each other.
    fn drop(&mut self) {
        for cell in &self.slots {
            cell.vacate();
        }
    }
}
