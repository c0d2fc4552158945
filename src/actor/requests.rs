//! What an actor waits for: jobs, asks, tasks, watches and flushes. Each gets one outcome.

use std::time::Duration;

use super::request_table::{Attached, Kind, Pending, Raw, Then};
use super::state::Extra;
use super::{Actor, Context, Lifecycle, ReplySlot, State, System};
use crate::arena::Id;
use crate::error::{Exit, Failure, Outcome};
use crate::event_loop::{ActorId, Callback, LoopLocal};
use crate::mail::{Addr, Item, OutcomeSink, Reply, unpack};
use crate::pool::{Job, JobQueue, Order};
use crate::pressure::{self, Load, Reason, STILL_PERIOD, SendContext, thread_context};
use crate::{panic, span};

/// One actor's interest in another's end, for [`Context::unwatch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Watch {
    watcher: ActorId,
    id: Id,
}

/// An ask in flight, for [`Context::cancel_ask`]. Dropping it leaves the ask in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AskId {
    asker: ActorId,
    /// `None` if the hard limit refused it.
    id: Option<Id>,
}

impl<A: Actor> Context<'_, A> {
    /// Runs a closure or a [`Job`] on a pool. Its outcome comes back as a message.
    ///
    /// One actor's jobs run one after another, unless a job's [`Order`] says otherwise. A panic
    /// comes back as [`Failure::Panicked`]. If the pool falls behind, the origin of the work in
    /// hand is paused.
    #[inline(always)]
    #[doc(alias("spawn_blocking", "SyncArbiter", "EventExecutorGroup"))]
    pub fn offload<T: Send + 'static>(&mut self, job: impl Into<Job<T>>)
    where
        A::Message: From<Outcome<T>>,
    {
        self.offload_then(job, as_message);
    }

    /// Like [`offload`](Self::offload), but the outcome goes to `then`, which runs as a callback
    /// of this actor. It may be a method: `cx.offload_then(job, Self::saved)`.
    #[inline(always)]
    pub fn offload_then<T: Send + 'static>(
        &mut self,
        job: impl Into<Job<T>>,
        then: impl FnOnce(&mut A, Outcome<T>, &mut Context<'_, A>) + 'static,
    ) {
        let Job { mut work, pool, order, deadline, weight, .. } = job.into();
        let order = order.unwrap_or_default();
        let kind = if order == Order::Unordered { Kind::Unordered } else { Kind::Ordered };
        thread_context::in_callback(|send| {
            let send = SendContext { weight: weight.map_or(send.weight, pressure::weight), ..send };
            let Some(id) = self.begin(send, kind, deadline, erase(then)) else { return };
            let state = &mut *self.state;
            let pool = pool.as_ref().unwrap_or_else(|| &System::of(self.local).pool);
            let is_serial = order == Order::Serial;
            let job_queues = &mut state.extra.get_or_insert_with(Extra::new).requests.job_queues;
            let index = job_queues.iter().position(|job_queue| job_queue.is_for(pool, is_serial));
            let index = index.unwrap_or_else(|| {
                let (owner, origin) = (state.mail.mailbox.clone(), send.origin.clone());
                job_queues.push(JobQueue::new(pool.clone(), owner, is_serial, origin));
                job_queues.len() - 1
            });
            let header = work.header();
            header.id = id;
            if let Some(after) = deadline {
                header.deadline = pool.meter.clock.now() + after;
            }
            let now = self.local.budget.now();
            if let Err(failure) = self.local.staged_jobs.push(&job_queues[index], work, send, now) {
                state.mail.mailbox.settle(id, Box::new(failure));
            }
        });
    }

    /// Sends `to` the message that `make` builds. The answer, or the failure to get one within
    /// `timeout`, comes back as a message.
    pub fn ask<M: Send + 'static, T: Send + 'static>(
        &mut self,
        to: &Addr<M>,
        timeout: Duration,
        make: impl FnOnce(Reply<T>) -> M,
    ) where
        A::Message: From<Outcome<T>>,
    {
        self.ask_then(to, timeout, make, as_message);
    }

    /// Like [`ask`](Self::ask), but the outcome goes to `then`, which runs as a callback of
    /// this actor.
    pub fn ask_then<M: Send + 'static, T: Send + 'static>(
        &mut self,
        to: &Addr<M>,
        timeout: Duration,
        make: impl FnOnce(Reply<T>) -> M,
        then: impl FnOnce(&mut A, Outcome<T>, &mut Context<'_, A>) + 'static,
    ) {
        self.ask_cancellable(to, timeout, make, then);
    }

    /// Like [`ask_then`](Self::ask_then), and returns an id for [`cancel_ask`](Self::cancel_ask).
    #[inline]
    pub fn ask_cancellable<M: Send + 'static, T: Send + 'static>(
        &mut self,
        to: &Addr<M>,
        timeout: Duration,
        make: impl FnOnce(Reply<T>) -> M,
        then: impl FnOnce(&mut A, Outcome<T>, &mut Context<'_, A>) + 'static,
    ) -> AskId {
        let begun = thread_context::in_callback(|send| {
            self.begin(send, Kind::Ask, Some(timeout), erase(then))
        });
        let ask = AskId { asker: self.state.identity().id(), id: begun };
        let Some(id) = begun else { return ask };
        if let Some(input) = to.mailbox().identity().get_connection_input()
            && let Some(pending) = self.state.extra().requests.pending.get_mut(id)
        {
            pending.asked_input = Some(input.clone());
        }
        let mailbox = &self.state.mail.mailbox;
        if let Err(refused) = to.send_ask(make(Reply::new(mailbox.clone(), id)), timeout) {
            // Before the message is dropped, when its reply would say "unanswered".
            mailbox.settle(id, Box::new(refused.reason.clone()));
        }
        ask
    }

    /// Stops waiting for an answer, so that a close need not. The outcome is [`Failure::Cancelled`],
    /// unless the answer has arrived already, and [`Reply::is_closed`] becomes true. The message may
    /// still be handled. Returns false if the ask has had its outcome.
    pub fn cancel_ask(&mut self, ask: AskId) -> bool {
        let id = ask.id.filter(|_| ask.asker == self.state.identity().id());
        let Some(id) = id.filter(|id| self.state.extra().requests.is_ask(*id)) else {
            return false;
        };
        self.state.mail.mailbox.give_up([id]);
        self.state.mail.mailbox.settle(id, Box::new(Failure::Cancelled));
        true
    }

    /// A [`Reply`] to give to code that is not an actor, such as a library that takes a callback.
    ///
    /// Its outcome goes to `then`, which runs as a callback of this actor. Until then it counts
    /// as an ask in flight, with no timeout.
    pub fn reply_to<T: Send + 'static>(
        &mut self,
        then: impl FnOnce(&mut A, Outcome<T>, &mut Context<'_, A>) + 'static,
    ) -> Reply<T> {
        match thread_context::in_callback(|send| self.begin(send, Kind::Ask, None, erase(then))) {
            Some(id) => Reply::new(self.state.mail.mailbox.clone(), id),
            None => Reply::settled(),
        }
    }

    /// When `target` has ended, or at once if it already has, delivers the message that `make`
    /// builds. That comes after the last message that `target` sent to this actor.
    #[doc(alias("monitor", "closeFuture"))]
    pub fn watch<M: Send + 'static>(
        &mut self,
        target: &Addr<M>,
        make: impl FnOnce(Exit) -> A::Message + 'static,
    ) -> Watch {
        let then = erase(|actor: &mut A, exit: Outcome<Exit>, cx| {
            if let Ok(exit) = exit {
                actor.message(make(exit), cx);
            }
        });
        let identity = self.state.identity();
        let (watcher, origin) = (identity.id(), identity.own.unless(identity.origin()));
        let mailbox = self.state.mail.mailbox.clone();
        let requests = &mut self.state.extra().requests;
        let watch = target.mailbox().watch(mailbox, requests.pending.next_id());
        let watched = watch.map(|watch| (target.to_mailbox(), watch));
        let pending = Pending {
            then,
            origin,
            weight: 0,
            slot: None,
            timer_id: None,
            counted: false,
            is_stop_work: false,
            kind: Kind::Watch,
            asked_input: None,
            attached: Some(Box::new(Attached { watched, ..Attached::default() })),
        };
        requests.watches += 1;
        Watch { watcher, id: requests.pending.insert(pending) }
    }

    /// Ends a watch, even if its notice is already queued. Returns false if it had ended.
    pub fn unwatch(&mut self, watch: Watch) -> bool {
        if watch.watcher != self.state.identity().id() {
            return false;
        }
        let requests = &mut self.state.extra().requests;
        let ended = requests.remove(watch.id, self.local).is_some();
        requests.pending.trim_if_large();
        ended
    }

    /// Begins a request that the runtime itself settles.
    pub(crate) fn expect<T: 'static>(
        &mut self,
        then: impl FnOnce(&mut A, Outcome<T>, &mut Context<'_, A>) + 'static,
    ) -> Option<Id> {
        thread_context::in_callback(|send| self.begin(send, Kind::Expected, None, erase(then)))
    }

    /// Begins the request that a task is, and says which place it keeps.
    #[inline(always)]
    pub(super) fn begin_task<T: 'static>(
        &mut self,
        then: impl FnOnce(&mut A, Outcome<T>, &mut Context<'_, A>) + 'static,
    ) -> Option<(Id, Option<ReplySlot>)> {
        let id =
            thread_context::in_callback(|send| self.begin(send, Kind::Task, None, erase(then)))?;
        Some((id, self.state.extra().requests.pending.get_mut(id)?.slot))
    }

    /// Returns `None` if the hard limit has already settled the request.
    #[inline(always)]
    fn begin(
        &mut self,
        send: SendContext<'_>,
        kind: Kind,
        timeout: Option<Duration>,
        then: Then<A>,
    ) -> Option<Id> {
        let (then, is_stop_work) = match self.state.lifecycle() {
            Lifecycle::Finalizing => self.begin_after_stop(kind, then),
            _ => (then, false),
        };
        let then: Then<A> = match span::current() {
            Some(span) => {
                Box::new(move |actor, outcome, cx| span.in_scope(|| then(actor, outcome, cx)))
            }
            None => then,
        };
        let state = &mut *self.state;
        let identity = &state.mail.mailbox.identity;
        let Extra { requests, reviews, .. } = &mut **state.extra.get_or_insert_with(Extra::new);
        let added =
            requests.queue_level.add(send, &requests.window.capacity::<A>(identity), || {
                identity.queue_info(Reason::Requests)
            });
        let (counted, pause_guard) = (added.is_ok(), added.unwrap_or_default());
        let attached = pause_guard
            .is_some()
            .then(|| Box::new(Attached { _pause_guard: pause_guard, ..Attached::default() }));
        if attached.is_some() {
            reviews.schedule(self.local.budget.now() + STILL_PERIOD, identity, self.local);
        }
        let slot = self.io.hold_slot();
        let id = requests.pending.insert(Pending {
            then,
            origin: send.origin.unless(identity.origin()),
            weight: send.weight,
            slot,
            timer_id: None,
            counted,
            is_stop_work,
            kind,
            asked_input: None,
            attached,
        });
        if kind == Kind::Ordered {
            requests.order.push_back(id);
        }
        if !counted {
            state.mail.mailbox.settle(id, Box::new(Failure::Full));
            return None;
        }
        if let Some(timeout) = timeout {
            requests.unarmed.push((id, timeout));
            state.flush_later(self.local);
        }
        Some(id)
    }

    /// Returns the callback for a request that begins in or after `stopped`, and whether it is stop work.
    #[cold]
    fn begin_after_stop(&mut self, kind: Kind, then: Then<A>) -> (Then<A>, bool) {
        self.state.suspend_mail();
        if !self.local.shared.stats.is_in(Callback::Stopped) || kind == Kind::Expected {
            return (then, false);
        }
        self.state.extra().requests.stop_work_count += 1;
        let record_outcome: Then<A> = Box::new(move |_, outcome, cx| {
            drop(then);
            cx.state.record_stop_outcome(outcome);
        });
        (record_outcome, true)
    }

    /// Handles an outcome from the mailbox, unless it is early or not the first.
    pub(super) fn conclude(&mut self, id: Id, outcome: Raw, actor: &mut A) {
        let state = &mut *self.state;
        let requests = &mut state.extra.get_or_insert_with(Extra::new).requests;
        let Some(pending) = requests.pending.get_mut(id).filter(|pending| !pending.is_early())
        else {
            state.mail.mailbox.forget(id);
            return state.mail.mailbox.dead_letters([Item::Outcome(id, outcome)]);
        };
        if pending.kind == Kind::Ordered {
            if requests.order.pop_front_if(|first| *first == id).is_none() {
                return pending.attached.get_or_insert_default().early = Some(outcome);
            }
            if let Some((next, outcome)) = requests.next_in_order() {
                state.mail.put_back(Item::Outcome(next, outcome));
            }
        }
        let Some(Pending { then, origin, weight, slot, counted, attached, .. }) =
            requests.remove(id, self.local)
        else {
            return;
        };
        let load = if counted { Load::item(weight as usize) } else { Load::default() };
        // Both end after the callback, so that what it causes can keep the origin paused.
        let capacity = requests.window.capacity::<A>(&state.mail.mailbox.identity);
        let _resume = (requests.queue_level.remove(load, &capacity), attached);

        state.enter_request(origin.as_ref(), weight, self.local);
        self.io.enter_slot(slot);
        let before = self.io.output_level();
        then(actor, outcome, self);
        let reply = self.io.output_level().saturating_sub(before);
        self.io.leave_slot(self.local);
        let requests = &mut self.state.extra.get_or_insert_with(Extra::new).requests;
        requests.window.adjust(reply, &self.state.mail.mailbox.identity.limits.requests);
        requests.pending.trim_if_large();
    }
}

impl<A: Actor> State<A> {
    /// Handles an outcome that comes during stop work, when the actor has been dropped.
    pub(super) fn conclude_without_actor(&mut self, id: Id, outcome: Raw, local: &mut LoopLocal) {
        match self.extra().requests.remove(id, local) {
            Some(pending) => {
                self.record_stop_outcome(outcome);
                panic::discard(pending);
            }
            None => self.mail.mailbox.dead_letters([Item::Outcome(id, outcome)]),
        }
    }

    fn record_stop_outcome(&self, mut outcome: Raw) {
        if let Some(failure) = outcome.contents().downcast_ref::<Failure>() {
            tracing::error!(actor = %self.identity(), %failure, "work that `stopped` began has failed");
            self.identity().record_lost(1);
        }
        self.mail.mailbox.dead_letters([Item::Outcome(Id::default(), outcome)]);
    }
}

/// Allocates only if `then` captures something.
fn erase<A: Actor, T: 'static>(
    then: impl FnOnce(&mut A, Outcome<T>, &mut Context<'_, A>) + 'static,
) -> Then<A> {
    Box::new(|actor, outcome, cx| then(actor, unpack(outcome), cx))
}

fn as_message<A: Actor<Message: From<Outcome<T>>>, T>(
    actor: &mut A,
    outcome: Outcome<T>,
    cx: &mut Context<'_, A>,
) {
    actor.message(outcome.into(), cx);
}
