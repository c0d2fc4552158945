//! Keeps mail in order among publishes.
//!
//! A publish may still wait on a member's loop after it has returned. Mail that is sent to the
//! member meanwhile must not overtake it. So that mail is *held*, with the sequence number of the
//! latest publish to the member's groups, and joins the queue once that publish has.

use super::Item;
use super::mailbox::Queue;
use crate::event_loop::Identity;

/// For a member of more groups, every publish on its loop is assumed to be for it.
const MAX_CHECKED_GROUPS: usize = 64;

impl<M> Queue<M> {
    /// If an item that is sent now must be held: the publish that it follows.
    #[inline]
    pub fn get_awaited_publish(&self, identity: &Identity) -> Option<u64> {
        let may_wait =
            self.was_member && (identity.loop_handle.publishes.any_waiting() || self.has_held());
        if may_wait { self.find_awaited_publish(identity) } else { None }
    }

    #[cold]
    fn find_awaited_publish(&self, identity: &Identity) -> Option<u64> {
        let (publishes, state) = (&identity.loop_handle.publishes, self.exit_state.as_ref()?);
        let latest = match state.sections.len() <= MAX_CHECKED_GROUPS {
            true => state.sections.values().map(|section| section.get_last_publish()).max(),
            false => Some(publishes.added()),
        };
        let latest = latest.unwrap_or(0).max(state.last_publish_of_left_groups);
        (latest > publishes.delivered() || self.has_held()).then_some(latest)
    }

    #[inline]
    pub fn has_held(&self) -> bool {
        self.cold.as_ref().is_some_and(|cold| !cold.held.is_empty())
    }

    /// Adds an item after all that has been sent or published.
    #[inline]
    pub fn append(&mut self, item: Item<M>, identity: &Identity) {
        match self.get_awaited_publish(identity) {
            Some(publish) => self.hold(publish, [item]),
            None => self.items.push(item),
        }
    }

    /// Adds a notice of `count` missed messages. With a `publish` to wait for, it is held.
    pub fn append_gap(&mut self, count: u64, publish: Option<u64>) {
        let held = self.cold.as_mut().and_then(|cold| cold.held.back_mut());
        let last = match publish {
            Some(publish) => held.filter(|(after, _)| *after == publish).map(|(_, item)| item),
            None => self.items.last_mut(),
        };
        match (last, publish) {
            (Some(Item::Lagged(missed)), _) => *missed += count,
            (_, Some(publish)) => self.hold(publish, [Item::Lagged(count)]),
            (_, None) => self.items.push(Item::Lagged(count)),
        }
    }

    /// A message must bring its own `From`, since publishes may come between it and the last.
    #[cold]
    pub fn hold(&mut self, publish: u64, items: impl IntoIterator<Item = Item<M>>) {
        let held = &mut self.cold.get_or_insert_default().held;
        held.extend(items.into_iter().map(|item| (publish, item)));
    }

    /// Queues the items that wait for no later publish than this one.
    #[inline]
    pub fn release(&mut self, publish: u64) {
        while let Some(cold) = &mut self.cold
            && let Some((_, item)) = cold.held.pop_front_if(|(after, _)| *after <= publish)
        {
            if let Item::From(origin) = &item {
                self.last_origin = origin.id();
            }
            self.items.push(item);
        }
    }

    /// All its items, in order.
    pub fn iter(&self) -> impl Iterator<Item = &Item<M>> {
        let held = self.cold.iter().flat_map(|cold| &cold.held);
        self.items.iter().chain(held.map(|(_, item)| item))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.items.is_empty() && !self.has_held()
    }
}
