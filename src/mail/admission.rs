//! Why a mailbox may refuse or drop a message although it has room: its actor has ended, is
//! restarting, or is a slow consumer.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Weak;

use ahash::AHashSet;

use super::mailbox::{Mailbox, Queue};
use super::{Admission, BufferUsage, Item};
use crate::arena::{Arena, Id};
use crate::driver::Time;
use crate::error::{Failure, Outcome};
use crate::event_loop::{Identity, Role};
use crate::limits::SlowMember;
use crate::pressure::{Kind, OnFull, Origin, SendContext, SlowConsumerConfig, Tag};

/// What a mailbox needs only while its actor, or one that it has asked, is down or behind.
pub(super) struct MailboxColdState<M> {
    pub backlogs: Vec<Weak<dyn Any + Send + Sync>>,
    /// One for the output and each backlog that has something to report.
    pub usages: Arena<BufferUsage>,
    pub is_evicted: bool,
    /// Its turn to stop has come, so it refuses others' ticks and feed messages.
    pub is_finishing: bool,
    /// Messages dropped under [`SlowMember::Drop`], which the actor has not been told of.
    missed_count: u64,
    /// The origin of what callbacks `try_send`: one that shutdown does not wait for, and one that
    /// it does.
    try_send_origins: Option<[Origin; 2]>,
    /// The actor waits for a restart, or is connecting again.
    pub is_down: bool,
    /// When the actor will next look for expired asks.
    pub sweep_at: Option<Time>,
    /// The actor's own asks that it no longer waits for, until their replies are used or dropped.
    pub abandoned: AHashSet<Id>,
    /// Mail that waits for publishes, each item with the sequence number of the last one before it.
    pub held: VecDeque<(u64, Item<M>)>,
    /// The outcomes that have come while its mail is suspended.
    pub bypassed: VecDeque<Item<M>>,
}

impl<M> Queue<M> {
    /// Decides on a message, apart from the watermarks. It counts one that is dropped.
    #[inline]
    pub fn admit(&mut self, send: SendContext<'_>, identity: &Identity) -> Outcome<Admission> {
        if self.closed || send.is_outside() && identity.loop_handle.shutdown.refuses_outside_send()
        {
            return Err(Failure::Closed);
        }
        match send.on_full {
            OnFull::Pause | OnFull::Accept if !self.is_restricted => Ok(Admission::Queued),
            _ => self.admit_restricted(send, identity),
        }
    }

    #[cold]
    fn admit_restricted(
        &mut self,
        send: SendContext<'_>,
        identity: &Identity,
    ) -> Outcome<Admission> {
        let (limits, level) = (&identity.limits, self.queue_level.level());
        let drops = SlowConsumerConfig::of(send.origin, limits).policy == SlowMember::Drop;
        if let Some(cold) = &mut self.cold {
            let is_foreign = !identity.origins().any(|own| send.origin.is_from(own));
            if cold.is_down && limits.fail_asks_while_down && send.timeout.is_some() {
                return Err(create_down_failure());
            } else if is_foreign && (cold.is_evicted || cold.is_finishing && send.is_background()) {
                return Err(Failure::Closed);
            } else if cold.is_dropping() && send.on_full == OnFull::Refuse {
                return Err(Failure::Full);
            } else if cold.is_dropping() && is_foreign && drops {
                cold.missed_count += 1;
                return Ok(Admission::Dropped);
            }
        }
        let capacity = &limits.mailbox;
        let limit = capacity.get_high_watermark().saturating_add(capacity.get_hard_limit());
        match send.on_full {
            OnFull::Refuse if level.items > 0 && !self.queue_level.fits(send.weight, capacity) => {
                Err(Failure::Full)
            }
            OnFull::ApplyPolicy if level.reaches(limit) && drops => {
                // The actor has that much mail, so it is scheduled, or will be when it starts.
                self.append_gap(1, None);
                Ok(Admission::Dropped)
            }
            OnFull::ApplyPolicy if level.reaches(limit) => Err(Failure::Full),
            _ => Ok(Admission::Queued),
        }
    }

    /// Changes the cold state, and recomputes `is_restricted`.
    pub fn update_cold<R>(&mut self, update: impl FnOnce(&mut MailboxColdState<M>) -> R) -> R {
        let cold = self.cold.get_or_insert_default();
        let result = update(cold);
        self.is_restricted = self.closed
            || cold.is_evicted
            || cold.is_finishing
            || cold.is_down
            || cold.is_dropping();
        result
    }
}

impl<M: Send + 'static> Mailbox<M> {
    /// Replaces the usage that one of the actor's queues has reported under `id`.
    pub(super) fn replace_usage(&self, id: Option<Id>, usage: BufferUsage) -> Option<Id> {
        let mut queue = self.queue.lock();
        let (id, missed_count) = queue.update_cold(|cold| {
            if let Some(id) = id {
                cold.usages.take(id);
            }
            let id = (usage != BufferUsage::default()).then(|| cold.usages.insert(usage));
            (id, if cold.is_dropping() { 0 } else { std::mem::take(&mut cold.missed_count) })
        });
        if missed_count > 0 && !queue.closed {
            // Ahead of the publishes that wait on the loop, which will not be dropped.
            queue.append_gap(missed_count, None);
            self.schedule(queue);
        }
        id
    }

    pub(super) fn get_try_send_origin(&self, blocks_shutdown: bool) -> Origin {
        let create_origins = || {
            let origin = Origin::new(Kind::Producer);
            [origin.with_tag(Tag::Timer), origin]
        };
        let mut queue = self.queue.lock();
        let origins = &mut queue.cold.get_or_insert_default().try_send_origins;
        origins.get_or_insert_with(create_origins)[usize::from(blocks_shutdown)].clone()
    }

    /// A socket is held to no limit in bytes, since each piece of a frame weighs as much as the
    /// whole. With exact weights it is, here and in the output together, unless the output drains.
    pub(super) fn is_at_weighed_limit(&self, origin: &Origin) -> bool {
        let queue = self.queue.lock();
        let (Some(cold), Some(paused)) = (&queue.cold, queue.queue_level.paused()) else {
            return false;
        };
        let stalled_bytes: usize = cold.usages.values().map(|usage| usage.stalled_bytes).sum();
        stalled_bytes > 0
            && paused.get_load(origin).0.bytes + stalled_bytes >= self.identity.limits.output.hard
    }

    /// Accounts for a send that has been refused during a shutdown. An outside sender is told so
    /// itself, and so is one that sends only if there is room.
    #[cold]
    pub(super) fn record_refusal(&self, send: SendContext<'_>) {
        let identity = &self.identity;
        if !identity.loop_handle.shutdown.has_begun()
            || send.is_outside()
            || send.on_full == OnFull::Refuse
            || send.is_background()
        {
            return;
        }
        let queue = self.queue.lock();
        let is_loss = match identity.role() {
            Role::Client if queue.closed => {
                queue.accounts_for_losses() && !send.origin.has_tag(Tag::FanOut)
            }
            _ => !queue.cold.as_ref().is_some_and(|cold| cold.is_evicted),
        };
        drop(queue);
        identity.record_lost(usize::from(is_loss));
    }
}

impl<M> Default for MailboxColdState<M> {
    fn default() -> Self {
        Self {
            usages: Arena::default(),
            backlogs: Vec::new(),
            is_evicted: false,
            is_finishing: false,
            missed_count: 0,
            try_send_origins: None,
            is_down: false,
            sweep_at: None,
            abandoned: AHashSet::new(),
            held: VecDeque::new(),
            bypassed: VecDeque::new(),
        }
    }
}

impl<M> MailboxColdState<M> {
    pub fn is_idle(&self) -> bool {
        self.usages.len() == 0
            && !self.is_evicted
            && self.try_send_origins.is_none()
            && !self.is_down
            && self.abandoned.is_empty()
            && self.backlogs.iter().all(|backlog| backlog.strong_count() == 0)
            && self.held.is_empty()
            && self.bypassed.is_empty()
            && !self.is_finishing
    }

    fn is_dropping(&self) -> bool {
        self.usages.values().any(|usage| usage.is_dropping)
    }
}

pub(super) fn create_down_failure() -> Failure {
    Failure::Unavailable("the receiver is restarting or reconnecting".into())
}
