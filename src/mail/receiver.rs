//! The actor's side of a mailbox. It swaps a batch out whole, and works through it unlocked.

use std::any::Any;
use std::sync::{Arc, Weak};

use super::{Item, Mailbox, Notice};
use crate::error::{Exit, Timeout};
use crate::event_loop::{Identity, Role, Wake};
use crate::pressure::{Load, Origin, Tag};

/// Dropping it accounts for the mail and tells the watchers, even if the actor never started.
pub(crate) struct Receiver<M: Send + 'static> {
    pub mailbox: Arc<Mailbox<M>>,
    /// The origin of the next message in the batch.
    pub origin: Origin,
    /// In reverse, so that the next item is the last.
    pub(super) batch: Vec<Item<M>>,
}

/// How a run begins.
#[must_use]
pub(crate) enum Run<M> {
    /// All the mail is this message, of this weight. The run needs no `finish`.
    Lone(M, u32),
    Batch(Recheck),
}

/// Whether the mailbox counts on its receiver to look again.
pub(crate) struct Recheck(bool);

impl<M: Send + 'static> Receiver<M> {
    /// Creates a mailbox, and adds it to its loop's table.
    pub fn new(mut identity: Identity, is_supervised: bool) -> Self {
        let loop_handle = identity.loop_handle.clone();
        let mailbox = loop_handle.actors.insert(|key| {
            identity.key = key;
            Mailbox::new(identity, is_supervised)
        });
        let origin = mailbox.identity.own.clone();
        Self { mailbox, origin, batch: Vec::new() }
    }

    /// Stands in for a run that the actor cannot make now.
    #[cold]
    pub fn park(&mut self) {
        let mut queue = self.mailbox.queue.lock();
        queue.parked = true;
        if let Some(paused) = queue.queue_level.paused() {
            paused.queue().set_waits_for_peer(true);
        }
        if queue.is_supervised {
            drop(queue);
            self.expire();
        }
    }

    /// Makes up for that run, if there is mail.
    pub fn unpark(&self) {
        let mut queue = self.mailbox.queue.lock();
        if !std::mem::take(&mut queue.parked) {
            return;
        }
        if let Some(paused) = queue.queue_level.paused() {
            paused.queue().set_waits_for_peer(false);
        }
        queue.scheduled = false;
        if !(self.batch.is_empty() && queue.is_empty()) {
            self.mailbox.schedule(queue);
        }
    }

    /// Begins a run. One follows each `Wake::Mail`, and only one such wake is ever under way.
    #[inline(always)]
    pub fn begin(&mut self) -> Run<M> {
        if !self.batch.is_empty() {
            return Run::Batch(Recheck(true));
        }
        let mut queue = self.mailbox.queue.lock();
        if queue.has_held() {
            queue.release(self.mailbox.identity.loop_handle.publishes.delivered());
        }
        // A single item is counted out now, which saves taking the lock again afterwards.
        let lone =
            queue.items.len() <= 1 && !queue.has_held() && queue.queue_level.clear_unless_paused();
        if lone {
            queue.scheduled = false;
            if let Some((message, weight)) = pop_message(&mut queue.items) {
                return Run::Lone(message, weight);
            }
        }
        if !queue.closed {
            std::mem::swap(&mut queue.items, &mut self.batch);
        }
        drop(queue);
        self.batch.reverse();
        Run::Batch(Recheck(!lone))
    }

    /// Sets the origin of the messages that follow.
    #[inline]
    pub fn set_origin(&mut self, origin: Origin) {
        let is_shared = self.mailbox.identity.own.has_tag(Tag::Shared);
        self.origin = if is_shared { origin.to_shared() } else { origin };
    }

    /// The next item and its weight, if it is a message.
    #[inline]
    pub fn next_message(&mut self) -> Option<(M, u32)> {
        pop_message(&mut self.batch)
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.batch.is_empty()
    }

    #[inline]
    pub fn next(&mut self) -> Option<Item<M>> {
        self.batch.pop()
    }

    pub fn put_back(&mut self, item: Item<M>) {
        self.batch.push(item);
    }

    /// Ends a run that took `handled` out, and asks for another if anything is left.
    #[inline]
    pub fn finish(&mut self, recheck: Recheck, handled: Load) {
        if recheck.0 {
            self.count_out(handled);
        } else if !self.batch.is_empty() {
            self.mailbox.schedule(self.mailbox.queue.lock());
        }
    }

    fn count_out(&mut self, handled: Load) {
        // A pause guard must not wait for the next run, when its message has been handled.
        while self.batch.pop_if(|item| matches!(item, Item::PauseGuard(_))).is_some() {}

        let identity = &self.mailbox.identity;
        let mut queue = self.mailbox.queue.lock();
        if queue.closed {
            return;
        }
        let resumed = queue.queue_level.remove(handled, &identity.limits.mailbox);
        let more = !(self.batch.is_empty() && queue.is_empty());
        let has_held = queue.has_held();
        queue.scheduled = more;
        // Mail that comes in bursts then needs only one buffer.
        if !more {
            std::mem::swap(&mut queue.items, &mut self.batch);
        }
        drop(queue);
        drop(resumed);
        // The publisher's own wake may reach the loop only in its next turn.
        if has_held {
            identity.loop_handle.wake_for_publishes();
        }
        if more {
            identity.loop_handle.wake(identity.key, Wake::Mail);
        }
    }

    /// Why the actor is ending. It is kept where watchers will read it.
    pub fn with_exit<R>(&self, f: impl FnOnce(&mut Option<Exit>) -> R) -> R {
        f(&mut self.mailbox.queue.lock().exit_state.get_or_insert_default().exit)
    }

    /// Whether all that has been sent or published so far has been taken.
    pub fn is_empty(&self) -> bool {
        let queue = self.mailbox.queue.lock();
        self.batch.is_empty()
            && queue.items.is_empty()
            && queue.get_awaited_publish(&self.mailbox.identity).is_none()
    }

    /// Whether a shutdown should wait for any of its mail.
    pub fn blocks_shutdown(&self) -> bool {
        let is_notice = |item: &Item<M>| matches!(item, Item::ShuttingDown);
        self.count_messages(Origin::blocks_shutdown) > 0
            || self.batch.iter().chain(self.mailbox.queue.lock().iter()).any(is_notice)
    }

    /// How many messages wait whose origins satisfy `predicate`.
    pub fn count_messages(&self, predicate: impl Fn(&Origin) -> bool) -> usize {
        let queue = self.mailbox.queue.lock();
        count_messages(&self.origin, self.batch.iter().rev().chain(queue.iter()), predicate)
    }

    pub fn get_backlogs(&self) -> Vec<Arc<dyn Any + Send + Sync>> {
        let queue = self.mailbox.queue.lock();
        queue.cold.iter().flat_map(|cold| &cold.backlogs).filter_map(Weak::upgrade).collect()
    }

    pub fn get_timeout(&self) -> Option<Timeout> {
        let queue = self.mailbox.queue.lock();
        let state = queue.exit_state.as_ref()?;
        matches!(state.exit, Some(Exit::TimedOut)).then(|| state.timeout.unwrap_or_default())
    }

    /// `None` forgets the last one, for a restart.
    pub fn set_timeout(&self, limit: Option<Timeout>) {
        let mut queue = self.mailbox.queue.lock();
        let timeout = &mut queue.exit_state.get_or_insert_default().timeout;
        *timeout = limit.map(|limit| timeout.unwrap_or(limit));
    }

    pub fn refuse_background_mail(&self) {
        self.mailbox.queue.lock().update_cold(|cold| cold.is_finishing = true);
    }

    pub fn take_abort(&self) -> Option<Exit> {
        self.mailbox.queue.lock().exit_state.as_mut()?.aborted.take()
    }

    pub fn is_stopping(&self) -> bool {
        self.mailbox.queue.lock().is_stopping()
    }

    pub fn trim(&mut self) {
        self.batch.shrink_to_fit();
        let mut queue = self.mailbox.queue.lock();
        queue.items.shrink_to_fit();
        queue.cold.take_if(|cold| cold.is_idle());
    }

    /// Refuses further mail, and reports the rest as dead letters.
    pub fn close(&mut self, exit: &Exit) {
        let identity = &self.mailbox.identity;
        let is_client = identity.role() == Role::Client;
        // A shutdown is not the cause if the peer has left, or has been too slow.
        let is_loss = identity.loop_handle.shutdown.has_begun()
            && !matches!(
                (exit, is_client),
                (Exit::Evicted, _) | (Exit::PeerClosed | Exit::Io(_) | Exit::Codec(_), true)
            );
        let Some(queued) =
            self.mailbox.shut(is_loss).or_else(|| (!self.batch.is_empty()).then(Vec::new))
        else {
            return;
        };
        let batch = std::mem::take(&mut self.batch);
        if is_loss {
            let is_counted = |origin: &Origin| match is_client {
                true => origin.is_accounted() && !origin.has_tag(Tag::FanOut),
                // Once its turn has come, ticks and feed messages count as refused.
                false => origin.is_accounted() || !matches!(exit, Exit::Shutdown),
            };
            identity.record_lost(count_messages(
                &self.origin,
                batch.iter().rev().chain(&queued),
                is_counted,
            ));
        }
        self.mailbox.dead_letters(batch.into_iter().rev().chain(queued));
    }

    /// The last step of an actor's life, after [`close`](Self::close) and its last send.
    pub fn retire(&mut self, exit: Exit) {
        let identity = &self.mailbox.identity;
        identity.origins().for_each(Origin::end);
        super::broadcast::remove_actor(identity);
        identity.loop_handle.actors.remove(identity.key);

        let mut queue = self.mailbox.queue.lock();
        let exit_state = queue.exit_state.get_or_insert_default();
        (exit_state.exit, exit_state.sealed) = (Some(exit.clone()), true);
        let watchers = exit_state.watchers.drain();
        drop(queue);
        watchers.for_each(|(watcher, id)| watcher.settle(id, Notice::boxed(exit.clone())));
    }
}

fn count_messages<'a, M: 'a>(
    first: &Origin,
    items: impl Iterator<Item = &'a Item<M>>,
    predicate: impl Fn(&Origin) -> bool,
) -> usize {
    let mut counts = predicate(first);
    let counted = items.filter(|item| {
        if let Item::From(origin) = item {
            counts = predicate(origin);
        }
        counts && matches!(item, Item::Message(..))
    });
    counted.count()
}

#[inline(always)]
fn pop_message<M>(items: &mut Vec<Item<M>>) -> Option<(M, u32)> {
    let Item::Message(..) = items.last()? else { return None };
    match items.pop() {
        Some(Item::Message(message, weight)) => Some((message, weight)),
        never => {
            // A destructor here, though it never ran, would keep every item out of registers.
            std::mem::forget(never);
            None
        }
    }
}

impl<M: Send + 'static> Drop for Receiver<M> {
    fn drop(&mut self) {
        if !self.mailbox.identity.own.has_ended() {
            self.close(&Exit::Shutdown);
            self.retire(Exit::Shutdown);
        }
    }
}
