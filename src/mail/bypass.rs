//! While a mailbox is suspended, outcomes go to a queue of their own and bypass its mail.

use super::mailbox::Queue;
use super::{Item, Receiver};

impl<M> Item<M> {
    /// Whether it goes on with a request or a task of the actor's own.
    #[inline]
    pub(super) fn is_outcome(&self) -> bool {
        matches!(self, Self::Outcome(..) | Self::Task(_))
    }
}

impl<M> Queue<M> {
    /// Returns whether the actor must be woken for it.
    #[cold]
    pub fn add_bypassing(&mut self, item: Item<M>) -> bool {
        let bypassed = &mut self.cold.get_or_insert_default().bypassed;
        bypassed.push_back(item);
        bypassed.len() == 1
    }
}

impl<M: Send + 'static> Receiver<M> {
    /// Has outcomes bypass the mail from now on, those that are queued too.
    pub fn suspend(&mut self) {
        let mut queue = self.mailbox.queue.lock();
        queue.is_suspended = true;
        if !std::mem::take(&mut queue.may_have_outcomes) {
            return;
        }
        let mut outcomes: Vec<_> = self.batch.extract_if(.., |item| item.is_outcome()).collect();
        outcomes.reverse();
        outcomes.extend(queue.items.extract_if(.., |item| item.is_outcome()));
        let cold = queue.cold.get_or_insert_default();
        for (publish, item) in std::mem::take(&mut cold.held) {
            match item.is_outcome() {
                true => outcomes.push(item),
                false => cold.held.push_back((publish, item)),
            }
        }
        cold.bypassed.extend(outcomes);
        drop(queue);
        self.mailbox.identity.wake(crate::event_loop::Wake::Bypassed);
    }

    pub fn take_bypassed(&mut self) -> Option<Item<M>> {
        // An outcome that was waiting for an earlier one is put back in the batch.
        let early = self.batch.pop_if(|item| item.is_outcome());
        early.or_else(|| self.mailbox.queue.lock().cold.as_mut()?.bypassed.pop_front())
    }

    /// Puts a bypassed item behind the mail after all.
    pub fn requeue(&mut self, item: Item<M>) {
        let mut queue = self.mailbox.queue.lock();
        if !queue.closed {
            queue.append(item, &self.mailbox.identity);
            self.mailbox.schedule(queue);
        }
    }

    pub fn resume(&mut self) {
        let mut queue = self.mailbox.queue.lock();
        queue.is_suspended = false;
        let bypassed =
            queue.cold.as_mut().map(|cold| cold.bypassed.split_off(0)).unwrap_or_default();
        if queue.closed {
            drop(queue);
            return self.mailbox.dead_letters(bypassed);
        }
        queue.may_have_outcomes |= !bypassed.is_empty();
        // They stay ahead of the outcomes that follow.
        self.batch.extend(bypassed.into_iter().rev());
        match queue.parked {
            true => drop(queue),
            false => return self.mailbox.schedule(queue),
        }
        self.unpark();
    }
}
