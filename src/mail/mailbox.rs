//! The senders' side of a mailbox: a queue behind a small lock.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::admission::MailboxColdState;
use super::{Admission, Item, OutcomeSink, SectionState, reply};
use crate::arena::{Arena, Id};
use crate::driver::Time;
use crate::error::{Exit, Failure, Refused, Timeout};
use crate::event_loop::{Identity, Wake};
use crate::pressure::{
    Entry, Load, OnFull, Origin, QueueLevel, Reason, SendContext, Tag, thread_context,
};
use crate::sync::{QuickGuard, QuickLock};
use crate::{panic, span};

pub(crate) struct Mailbox<M> {
    pub identity: Identity,
    pub(super) queue: QuickLock<Queue<M>>,
}

pub(super) struct Queue<M> {
    pub items: Vec<Item<M>>,
    pub queue_level: QueueLevel,
    /// The origin in the last `From`. That item or the receiver keeps the id from being reused.
    pub last_origin: usize,
    /// The receiver will look again without being woken.
    pub scheduled: bool,
    /// A wake came while the actor could take no mail, and will not come again.
    pub parked: bool,
    /// It has joined a group, so publishes for it may wait on its loop.
    pub was_member: bool,
    pub closed: bool,
    /// It is closed, down, evicted or dropping messages, so a send must call [`Queue::admit`].
    pub is_restricted: bool,
    pub is_suspended: bool,
    /// An outcome has been queued since it was last suspended.
    pub may_have_outcomes: bool,
    /// It may be restarted, so asks may have to wait.
    pub is_supervised: bool,
    /// When a client connected, until it has exchanged a byte. Otherwise `NEVER`.
    pub silent_since: Time,
    pub cold: Option<Box<MailboxColdState<M>>>,
    pub exit_state: Option<Box<ExitState>>,
}

impl<M> Queue<M> {
    pub fn is_stopping(&self) -> bool {
        self.exit_state.as_ref().is_some_and(|state| state.is_stopping)
    }

    pub fn accounts_for_losses(&self) -> bool {
        self.exit_state.as_ref().is_some_and(|state| state.accounts_for_losses)
    }
    /// Returns whether a message from `origin` must be preceded by an [`Item::From`].
    #[inline]
    fn replace_last_origin(&mut self, origin: &Origin) -> bool {
        std::mem::replace(&mut self.last_origin, origin.id()) != origin.id()
    }

    /// Counts a message if nothing restricts the mailbox, no publish must precede it, and it fits.
    #[inline(always)]
    fn try_reserve(&mut self, weight: u32, identity: &Identity) -> bool {
        !self.is_restricted
            && self.get_awaited_publish(identity).is_none()
            && self.queue_level.add_within(weight, &identity.limits.mailbox)
    }

    /// Makes room for a message from this thread, and writes its origin if that is new.
    #[inline(never)]
    fn begin_run(&mut self) {
        thread_context::with(|send| {
            if self.replace_last_origin(send.origin) {
                self.items.push(Item::From(send.origin.clone()));
            }
        });
        self.items.reserve(1);
    }

    /// Under the lock, so that whoever is refused by it does not count it as a member.
    pub fn leave_groups(&mut self, identity: &Identity) {
        let Some(state) = &mut self.exit_state else { return };
        for section in state.sections.drain() {
            state.record_leave(&section);
            section.closed.lock().push(identity.id());
        }
    }
}

#[derive(Default)]
pub(super) struct ExitState {
    pub exit: Option<Exit>,
    /// It closed during a shutdown, in such a way that the mail which it does not handle is a loss.
    pub accounts_for_losses: bool,
    /// Someone has asked the actor to stop, so it must not restart.
    pub is_stopping: bool,
    /// The exit that someone else has imposed on it.
    pub aborted: Option<Exit>,
    /// The limit behind an [`Exit::TimedOut`].
    pub timeout: Option<Timeout>,
    /// The actor is gone, and its watchers have been told.
    pub sealed: bool,
    pub watchers: Arena<(Arc<dyn OutcomeSink>, Id)>,
    pub sections: Arena<Arc<SectionState>>,
    /// Publishes up to this one may still be on their way, from groups that it has left.
    pub last_publish_of_left_groups: u64,
}

impl ExitState {
    pub fn record_leave(&mut self, section: &SectionState) {
        let last_publish = &mut self.last_publish_of_left_groups;
        *last_publish = section.get_last_publish().max(*last_publish);
    }
}

impl<M: Send + 'static> Mailbox<M> {
    pub(super) fn new(identity: Identity, is_supervised: bool) -> Self {
        let queue = Queue {
            items: Vec::new(),
            queue_level: QueueLevel::default(),
            last_origin: identity.own.id(),
            // The actor looks when it starts.
            scheduled: true,
            parked: true,
            was_member: false,
            closed: false,
            is_restricted: false,

            is_suspended: false,
            may_have_outcomes: false,

            is_supervised,
            silent_since: Time::NEVER,
            cold: None,
            exit_state: None,
        };
        Self { identity, queue: QuickLock::new(queue) }
    }

    /// The common send, small enough to inline: from a callback, a job or a thread that is not
    /// paused, with room for it.
    /// Otherwise the message comes back, for [`enqueue`](Self::enqueue).
    #[inline(always)]
    pub(super) fn try_enqueue<const IS_ASK: bool>(&self, message: M) -> Result<(), M> {
        let (origin_id, weight) = thread_context::get_origin_id_and_weight();
        let is_outside = origin_id == 0;
        let origin_id = if is_outside {
            thread_context::get_unpaused_thread_origin_id()
        } else {
            Some(origin_id)
        };
        let Some(origin_id) = origin_id else { return Err(message) };
        // Nothing here panics, but a path that could drop it would keep it out of registers.
        let message = ManuallyDrop::new(message);
        let mut queue = self.queue.lock();
        if IS_ASK && queue.is_supervised
            || is_outside && self.identity.loop_handle.shutdown.has_begun()
            || !queue.try_reserve(weight, &self.identity)
        {
            // Otherwise the compiler takes the push for the rare case, and does not inline it.
            std::hint::cold_path();
            return Err(ManuallyDrop::into_inner(message));
        }
        // A loop, so that the compiler knows that the push does not allocate.
        while queue.last_origin != origin_id || queue.items.len() == queue.items.capacity() {
            queue.begin_run();
        }
        queue.items.push(Item::Message(ManuallyDrop::into_inner(message), weight));
        self.schedule(queue);
        Ok(())
    }

    /// Takes copies of publishes from the front, for as long as they are within the high
    /// watermarks. `sends` has the origin and weight of each.
    pub(super) fn enqueue_copies(&self, copies: &mut VecDeque<M>, sends: &[SendContext<'_>]) {
        let mut queue = self.queue.lock();
        if queue.is_restricted || queue.has_held() {
            return;
        }
        for SendContext { origin, weight, .. } in sends {
            let has_room =
                |_: &mut M| queue.queue_level.add_within(*weight, &self.identity.limits.mailbox);
            let Some(copy) = copies.pop_front_if(has_room) else { break };
            if queue.replace_last_origin(origin) {
                queue.items.push(Item::From(Origin::clone(origin)));
            }
            queue.items.push(Item::Message(copy, *weight));
        }
        self.schedule(queue);
    }

    /// Adds an item that nothing but the actor's end can turn away.
    #[inline]
    pub fn control(&self, item: Item<M>) {
        let mut queue = self.queue.lock();
        if queue.is_suspended && item.is_outcome() {
            let should_wake = queue.add_bypassing(item);
            drop(queue);
            if should_wake {
                self.identity.wake(Wake::Bypassed);
            }
            return;
        } else if queue.closed {
            drop(queue);
            return self.dead_letters([item]);
        }
        queue.may_have_outcomes |= item.is_outcome();
        queue.append(item, &self.identity);
        self.schedule(queue);
    }

    /// Wakes the actor if it was idle. Only this change reaches its loop.
    #[inline(always)]
    pub(super) fn schedule(&self, mut queue: QuickGuard<'_, Queue<M>>) {
        let was_idle = !std::mem::replace(&mut queue.scheduled, true);
        drop(queue);
        if was_idle {
            self.identity.wake(Wake::Mail);
        }
    }

    /// Reports items as dead letters.
    pub fn dead_letters(&self, items: impl IntoIterator<Item = Item<M>>) {
        for item in items {
            let is_message = matches!(item, Item::Message(..));
            let report = || {
                panic::log("a destructor", || {
                    if let Some(letter) = item.into_letter() {
                        self.identity.dead_letter(letter);
                    }
                })
            };
            if is_message { reply::fail_dropped_with(Failure::Closed, report) } else { report() }
        }
    }

    /// Refuses further mail, and returns what is queued. `None` if it was closed already.
    pub(super) fn shut(&self, accounts_for_losses: bool) -> Option<Vec<Item<M>>> {
        let mut queue = self.queue.lock();
        if std::mem::replace(&mut queue.closed, true) {
            return None;
        }
        if accounts_for_losses {
            queue.exit_state.get_or_insert_default().accounts_for_losses = true;
        }
        queue.is_restricted = true;
        queue.leave_groups(&self.identity);
        queue.release(u64::MAX);
        let (items, queue_level) =
            (std::mem::take(&mut queue.items), std::mem::take(&mut queue.queue_level));
        drop(queue);
        drop(queue_level);
        // A queue further on may be what holds them.
        #[cfg(feature = "async")]
        if let Some(async_origin) = self.identity.async_origin.get() {
            async_origin.wake_waiters();
        }
        Some(items)
    }

    /// Takes a message from any sender, under one lock.
    #[inline]
    pub(super) fn enqueue(
        &self,
        message: M,
        send: SendContext<'_>,
    ) -> Result<Admission, Refused<M>> {
        // Before the lock, since it calls the subscriber.
        let span = send.timeout.and_then(|_| span::current());
        let mut queue = self.queue.lock();
        let is_late = send.is_outside() && self.identity.loop_handle.shutdown.has_begun();
        if is_late
            || send.timeout.is_some()
            || send.publish.is_some()
            || !queue.try_reserve(send.weight, &self.identity)
        {
            return self.enqueue_checked(queue, message, send, span);
        }
        if queue.replace_last_origin(send.origin) {
            queue.items.push(Item::From(send.origin.clone()));
        }
        queue.items.push(Item::Message(message, send.weight));
        self.schedule(queue);
        Ok(Admission::Queued)
    }

    /// The general case of [`enqueue`](Self::enqueue).
    #[inline(never)]
    fn enqueue_checked(
        &self,
        mut queue: QuickGuard<'_, Queue<M>>,
        message: M,
        send: SendContext<'_>,
        span: Option<Box<tracing::Span>>,
    ) -> Result<Admission, Refused<M>> {
        let identity = &self.identity;
        let is_late = send.is_outside() && identity.loop_handle.shutdown.has_begun();
        let late_origin = is_late.then(|| send.origin.with_tag(Tag::Late));
        let send = SendContext { origin: late_origin.as_ref().unwrap_or(send.origin), ..send };
        let parked = queue.parked || queue.cold.as_ref().is_some_and(|cold| cold.is_down);
        let queue_info = || {
            let info = identity.queue_info(Reason::Mailbox);
            info.set_waits_for_peer(parked);
            info
        };
        if let Some(number) = send.publish {
            queue.release(number - 1);
        }
        // The asker's own limit on requests bounds these, and that pause lets its answers in.
        let is_waiting_ask =
            parked && queue.is_supervised && send.timeout.is_some() && send.entry == Entry::Inside;
        let added = match queue.admit(send, identity) {
            Ok(Admission::Queued) if is_waiting_ask || send.on_full == OnFull::ApplyPolicy => {
                queue.queue_level.add_unchecked(Load::item(send.weight as usize));
                Ok(None)
            }
            Ok(Admission::Queued) => {
                queue.queue_level.add(send, &identity.limits.mailbox, queue_info)
            }
            Ok(Admission::Dropped) => {
                drop(queue);
                return Ok(drop_unhandled(message));
            }
            Err(failure) => Err(failure),
        };
        let pause_guard = match added {
            Ok(pause_guard) => pause_guard,
            Err(failure) => {
                drop(queue);
                self.record_refusal(send);
                return failure.refuse(message);
            }
        };
        let timeout = send.timeout.filter(|_| queue.is_supervised);
        let expires = timeout.map(|timeout| identity.loop_handle.clock().now() + timeout);
        let write = |items: &mut Vec<Item<M>>, is_new_origin: bool| {
            items.extend(is_new_origin.then(|| Item::From(send.origin.clone())));
            items.extend(expires.map(Item::Expires));
            items.extend(span.map(Item::Span));
            items.push(Item::Message(message, send.weight));
            items.extend(pause_guard.map(Item::PauseGuard));
        };
        if send.publish.is_none()
            && let Some(publish) = queue.get_awaited_publish(identity)
        {
            let mut items = Vec::new();
            write(&mut items, true);
            queue.hold(publish, items);
        } else {
            let is_new_origin = queue.replace_last_origin(send.origin);
            write(&mut queue.items, is_new_origin);
        }
        self.schedule(queue);
        if let Some(at) = expires.filter(|_| parked) {
            self.plan_sweep(at);
        }
        Ok(Admission::Queued)
    }

    /// `None` once it has exchanged a byte.
    pub fn set_silent_since(&self, since: Option<Time>) {
        self.queue.lock().silent_since = since.unwrap_or(Time::NEVER);
    }

    /// Notes that the actor no longer waits for these asks.
    pub fn give_up(&self, asks: impl IntoIterator<Item = Id>) {
        for id in asks {
            self.queue.lock().cold.get_or_insert_default().abandoned.insert(id);
        }
    }

    /// An ask has had a second outcome, so its reply is gone.
    pub fn forget(&self, ask: Id) {
        self.queue.lock().cold.iter_mut().for_each(|cold| _ = cold.abandoned.remove(&ask));
    }
}

/// Drops a message under [`SlowMember::Drop`](crate::SlowMember::Drop).
pub(super) fn drop_unhandled<M>(message: M) -> Admission {
    reply::fail_dropped_with(Failure::Closed, || panic::discard(message));
    Admission::Dropped
}
