//! Asks that expire while a supervised actor is down. They are taken out, so that they neither keep
//! their origins paused nor are carried out long after their askers have given up.

use std::time::Duration;

use super::mailbox::Mailbox;
use super::{Item, Receiver, admission, reply};
use crate::driver::Time;
use crate::error::Failure;
use crate::event_loop::{Signal, Wake};
use crate::pressure::Load;

/// A sweep looks at all the mail, so the next is no sooner than this, and a microsecond an item.
const LEAST_PERIOD: Duration = Duration::from_millis(5);

impl<M: Send + 'static> Mailbox<M> {
    /// Makes sure that the actor looks for expired asks no later than `at`.
    pub(super) fn plan_sweep(&self, at: Time) {
        let mut queue = self.queue.lock();
        let planned = &mut queue.cold.get_or_insert_default().sweep_at;
        if planned.is_none_or(|planned| at + LEAST_PERIOD < planned) {
            *planned = Some(at);
            drop(queue);
            let loop_handle = &self.identity.loop_handle;
            loop_handle.signal(Signal::At(at, loop_handle.waker(self.identity.key, Wake::Expiry)));
        }
    }
}

impl<M: Send + 'static> Receiver<M> {
    /// A supervised actor goes down, or comes up again.
    pub fn set_down(&mut self, is_down: bool) {
        let mut queue = self.mailbox.queue.lock();
        if is_down || queue.cold.is_some() {
            queue.update_cold(|cold| cold.is_down = is_down);
            drop(queue);
            self.expire();
        }
    }

    /// Takes the expired asks out, if the actor is leaving its mail to wait.
    pub fn expire(&mut self) {
        let mailbox = self.mailbox.clone();
        let (now, limits) = (mailbox.identity.loop_handle.clock().now(), &mailbox.identity.limits);
        let mut queue = mailbox.queue.lock();
        let waits = queue.parked && queue.is_supervised;
        let cold = queue.cold.get_or_insert_default();
        let fails_all = cold.is_down && limits.fail_asks_while_down;
        cold.sweep_at = None;
        if !waits {
            return;
        }
        // The mail is sorted in the batch, so that no sender waits for the lock meanwhile.
        queue.release(mailbox.identity.loop_handle.publishes.delivered());
        let queued = std::mem::take(&mut queue.items);
        let mut next = if queue.has_held() { now } else { Time::NEVER };
        drop(queue);

        let mut all = std::mem::take(&mut self.batch).into_iter().rev().chain(queued).peekable();
        let (mut expired, mut load) = (Vec::new(), Load::default());
        while let Some(item) = all.next() {
            match item {
                Item::Expires(at) if fails_all || at <= now => {
                    expired.extend(all.next_if(|item| matches!(item, Item::Span(_))));
                    if let Some(Item::Message(_, weight)) = all.peek() {
                        load += Load::item(*weight as usize);
                        expired.extend(all.next());
                        expired.extend(all.next_if(|item| matches!(item, Item::PauseGuard(_))));
                    }
                }
                // The origin before it has no mail left.
                Item::From(_) if matches!(self.batch.last(), Some(Item::From(_))) => {
                    *self.batch.last_mut().expect("there is a last item") = item;
                }
                item => {
                    if let Item::Expires(at) = item {
                        next = next.min(at);
                    }
                    self.batch.push(item);
                }
            }
        }
        self.batch.reverse();

        if load.items > 0 {
            let resumed = mailbox.queue.lock().queue_level.discard(load, &limits.mailbox);
            drop(resumed);
            let reason =
                if fails_all { admission::create_down_failure() } else { Failure::TimedOut };
            reply::fail_dropped_with(reason, || mailbox.dead_letters(expired));
        }
        if next != Time::NEVER {
            mailbox.plan_sweep(
                next.max(now + LEAST_PERIOD + Duration::from_micros(self.batch.len() as u64)),
            );
        }
    }
}
