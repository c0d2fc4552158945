//! A mailbox's operations for those who do not know its message type: outcomes, stops, watches and
//! group memberships.

use std::any::Any;
use std::sync::{Arc, Weak};

use super::{
    Admission, AnyMailbox, AnyOutcome, BufferUsage, Item, Mailbox, Notice, OutcomeSink,
    SectionState,
};
use crate::arena::Id;
use crate::driver::Time;
use crate::error::{Exit, Outcome, Timeout};
use crate::event_loop::{Identity, Wake};
use crate::pressure::{OnFull, Origin, SendContext};

impl<M: Send + 'static> OutcomeSink for Mailbox<M> {
    fn settle(&self, id: Id, outcome: Box<dyn AnyOutcome>) {
        self.control(Item::Outcome(id, outcome));
    }

    fn has_given_up(&self, id: Id) -> bool {
        let queue = self.queue.lock();
        queue.closed && !queue.is_suspended
            || queue.cold.as_ref().is_some_and(|cold| cold.abandoned.contains(&id))
    }
}

impl<M: Send + 'static> AnyMailbox for Mailbox<M> {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn queued(&self) -> usize {
        self.queue.lock().queue_level.level().items
    }

    fn count_in_flight(&self) -> usize {
        let (queue, publishes) = (self.queue.lock(), &self.identity.loop_handle.publishes);
        let waiting_publishes = publishes.added().saturating_sub(publishes.delivered()) as usize;
        queue.queue_level.level().items + if queue.was_member { waiting_publishes } else { 0 }
    }

    fn close(&self) {
        self.dead_letters(self.shut(false).unwrap_or_default());
    }

    fn is_closed(&self) -> bool {
        self.queue.lock().closed
    }

    fn has_ended(&self) -> bool {
        self.queue.lock().exit_state.as_ref().is_some_and(|state| state.sealed)
    }

    fn accounts_for_losses(&self) -> bool {
        self.queue.lock().accounts_for_losses()
    }

    fn was_stopped_by_shutdown(&self) -> bool {
        let queue = self.queue.lock();
        queue.exit_state.as_ref().is_some_and(|state| matches!(state.exit, Some(Exit::Shutdown)))
    }

    fn admit(&self, send: SendContext<'_>) -> Outcome<Admission> {
        let mut queue = self.queue.lock();
        if let Some(number) = send.publish {
            queue.release(number - 1);
        }
        let mut admission = queue.admit(send, &self.identity);
        if admission == Ok(Admission::Queued)
            && matches!(send.on_full, OnFull::Pause | OnFull::Refuse)
        {
            admission = queue.queue_level.check(send.origin).and(admission);
        }
        drop(queue);
        if admission.is_err() {
            self.record_refusal(send);
        }
        admission
    }

    fn is_at_weighed_limit(&self, origin: &Origin) -> bool {
        Mailbox::is_at_weighed_limit(self, origin)
    }

    fn get_try_send_origin(&self, blocks_shutdown: bool) -> Origin {
        Mailbox::get_try_send_origin(self, blocks_shutdown)
    }

    fn add_backlog(&self, backlog: Weak<dyn Any + Send + Sync>) {
        let mut queue = self.queue.lock();
        let backlogs = &mut queue.cold.get_or_insert_default().backlogs;
        if backlogs.len() == backlogs.capacity() {
            backlogs.retain(|backlog| backlog.strong_count() > 0);
        }
        backlogs.push(backlog);
    }

    fn get_usages(&self) -> Vec<BufferUsage> {
        self.queue.lock().cold.iter().flat_map(|cold| cold.usages.values().copied()).collect()
    }

    fn replace_usage(&self, id: Option<Id>, usage: BufferUsage) -> Option<Id> {
        Mailbox::replace_usage(self, id, usage)
    }

    fn silent_since(&self) -> Option<Time> {
        let queue = self.queue.lock();
        Some(queue.silent_since)
            .filter(|since| *since != Time::NEVER && !queue.is_stopping() && !queue.closed)
    }

    fn abort(&self, exit: Exit) {
        let mut queue = self.queue.lock();
        let exit_state = queue.exit_state.get_or_insert_default();
        if !exit_state.sealed {
            exit_state.aborted.get_or_insert(exit);
        }
        exit_state.is_stopping = true;
        drop(queue);
        self.identity.wake(Wake::Abort);
    }

    fn time_out(&self, limit: Timeout) {
        self.queue.lock().exit_state.get_or_insert_default().timeout.get_or_insert(limit);
        self.abort(Exit::TimedOut);
    }

    fn evict(&self) -> bool {
        let mut queue = self.queue.lock();

        queue.leave_groups(&self.identity);
        let first = !queue.update_cold(|cold| std::mem::replace(&mut cold.is_evicted, true));
        drop(queue);
        self.stop(Exit::Evicted);
        first
    }

    fn drain(&self) {
        self.control(Item::ListenerDraining);
    }

    fn stop(&self, exit: Exit) {
        let first = !std::mem::replace(
            &mut self.queue.lock().exit_state.get_or_insert_default().is_stopping,
            true,
        );
        if first {
            self.control(Item::Stop(exit));
            self.identity.wake(Wake::Stop);
        }
    }

    fn report_gap(&self, missed_count: u64) {
        let mut queue = self.queue.lock();
        if !queue.closed {
            let publish = queue.get_awaited_publish(&self.identity);
            queue.append_gap(missed_count, publish);
            self.schedule(queue);
        }
    }

    fn watch(&self, watcher: Arc<dyn OutcomeSink>, id: Id) -> Option<Id> {
        let mut queue = self.queue.lock();
        let exit_state = queue.exit_state.get_or_insert_default();
        let Some(exit) = exit_state.exit.clone().filter(|_| exit_state.sealed) else {
            return Some(exit_state.watchers.insert((watcher, id)));
        };
        drop(queue);
        watcher.settle(id, Notice::boxed(exit));
        None
    }

    fn enlist(&self, section: &Arc<SectionState>) -> Option<Id> {
        let mut queue = self.queue.lock();
        queue.was_member = true;
        (!queue.closed)
            .then(|| queue.exit_state.get_or_insert_default().sections.insert(section.clone()))
    }

    fn delist(&self, listing: Id) {
        if let Some(state) = &mut self.queue.lock().exit_state
            && let Some(section) = state.sections.remove(listing)
        {
            state.record_leave(&section);
        }
    }

    fn unwatch(&self, watch: Id) {
        let watcher = self
            .queue
            .lock()
            .exit_state
            .as_mut()
            .and_then(|exit_state| exit_state.watchers.remove(watch));
        drop(watcher);
    }
}
