//! The periodic review of an actor's full queues: its requests in flight, and its backlogs.

use std::sync::Arc;

use super::backlog::BacklogLevel;
use super::state::Extra;
use super::{Actor, State, System, reclaim_memory};
use crate::driver::Time;
use crate::event_loop::{Identity, LoopLocal, Wake};
use crate::pressure::STILL_PERIOD;

pub(super) struct Reviews {
    next_at: Time,
}

impl Reviews {
    pub fn new() -> Self {
        Self { next_at: Time::NEVER }
    }

    /// Makes sure that a review comes no later than `at`.
    pub fn schedule(&mut self, at: Time, identity: &Identity, local: &mut LoopLocal) {
        if at < self.next_at {
            self.next_at = at;
            local.wake_at(at, identity.loop_handle.waker(identity.key, Wake::Review));
        }
    }
}

impl<A: Actor> State<A> {
    /// Has a shutdown wait for the items that its backlogs hold now.
    pub(crate) fn await_backlogs(&self, now: Time) {
        for backlog in self.get_backlogs() {
            backlog.await_items(now);
        }
    }

    pub(crate) fn awaits_backlog(&self, now: Time) -> bool {
        self.get_backlogs().any(|backlog| backlog.is_awaited(now))
    }

    fn get_backlogs(&self) -> impl Iterator<Item = Arc<BacklogLevel>> + use<A> {
        self.mail.get_backlogs().into_iter().filter_map(|backlog| backlog.downcast().ok())
    }

    pub(super) fn review_queues(&mut self, local: &mut LoopLocal) {
        let backlogs: Vec<_> = self.get_backlogs().collect();
        let (extra, identity) =
            (self.extra.get_or_insert_with(Extra::new), &self.mail.mailbox.identity);
        let (now, requests) = (local.budget.look(), &extra.requests);
        let is_over_budget = System::of(local).budget.is_exceeded();
        let mut next = requests.get_paused_origins().map_or(Time::NEVER, |paused| {
            paused.break_cycles(
                || requests.get_wait_set(),
                is_over_budget,
                identity.limits.stall,
                now,
            )
        });
        let has_job = !backlogs.is_empty() && requests.has_job();
        for backlog in backlogs {
            next = next.min(backlog.review(has_job, is_over_budget, now));
        }
        if is_over_budget && reclaim_memory(local) && next != Time::NEVER {
            next = next.min(now + STILL_PERIOD);
        }
        if extra.reviews.next_at <= now {
            extra.reviews.next_at = Time::NEVER;
        }
        extra.reviews.schedule(next, identity, local);
    }
}
