//! The publishes that a loop has yet to copy to the mailboxes of its own actors.
//!
//! A publisher adds one entry here, however many members the loop has. Publishes are numbered from
//! 1 as they arrive, so that other mail can keep its place among them: see `mail/held.rs`.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;

use crate::arena::Id;
use crate::event_loop::{ActorId, LoopHandle, Wake};
use crate::limits::Capacity;
use crate::panic;
use crate::pressure::{Load, OnFull, PauseGuard, QueueInfo, QueueLevel, Reason, SendContext};
use crate::sync::QuickLock;
use crate::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

/// Consecutive publishes to the same members.
pub(crate) trait Delivery: Any + Send {
    fn get_member_count(&self) -> usize;

    /// Gives members their copies until `is_out_of_time`, and returns whether all have them.
    /// `first_number` is the sequence number of the first publish. It never panics.
    fn deliver(&mut self, first_number: u64, is_out_of_time: &mut dyn FnMut() -> bool) -> bool;
}

/// The members of a group whose mailboxes have closed, or been evicted, since it last looked.
pub(crate) type ClosedMembers = Arc<QuickLock<Vec<ActorId>>>;

/// What the mailboxes of a group's members on one loop know of that group.
pub(crate) struct SectionState {
    pub closed: ClosedMembers,
    last_publish: AtomicU64,
}

impl SectionState {
    pub fn new(closed: &ClosedMembers) -> Arc<Self> {
        Arc::new(Self { closed: closed.clone(), last_publish: AtomicU64::new(0) })
    }

    /// The sequence number of the group's latest publish on this loop.
    pub fn get_last_publish(&self) -> u64 {
        self.last_publish.load(Ordering::Acquire)
    }
}

pub(crate) struct Publishes {
    queue: QuickLock<Queue>,
    /// These three are written under the lock, and read without it.
    added: AtomicU64,
    delivered: AtomicU64,
    audience: AtomicUsize,
    /// The loop has put a delivery in its own run queue. Only it uses this.
    is_queued: AtomicBool,
    capacity: Capacity,
}

#[derive(Default)]
struct Queue {
    batches: VecDeque<Batch>,
    queue_level: QueueLevel,
    closed: bool,
}

struct Batch {
    delivery: Box<dyn Delivery>,
    load: Load,
    pause_guards: Vec<PauseGuard>,
    /// A shutdown waits for it.
    blocks_shutdown: bool,
}

impl Publishes {
    pub fn new(capacity: Capacity) -> Self {
        let (added, delivered) = (AtomicU64::new(0), AtomicU64::new(0));
        Self {
            queue: QuickLock::default(),
            added,
            delivered,
            audience: AtomicUsize::new(0),
            is_queued: AtomicBool::new(false),
            capacity,
        }
    }

    /// The number of the latest publish.
    #[inline]
    pub fn added(&self) -> u64 {
        self.added.load(Ordering::Acquire)
    }

    /// Every publish up to this one is in its members' mailboxes.
    #[inline]
    pub fn delivered(&self) -> u64 {
        self.delivered.load(Ordering::Acquire)
    }

    #[inline]
    pub fn any_waiting(&self) -> bool {
        self.added() > self.delivered()
    }

    /// The most actors that one waiting publish will wake.
    pub fn audience(&self) -> usize {
        self.audience.load(Ordering::Relaxed)
    }

    /// Whether the publishes of all origins together have reached the hard limit.
    pub fn is_at_hard_limit(&self) -> bool {
        let limit =
            self.capacity.get_high_watermark().saturating_add(self.capacity.get_hard_limit());
        self.queue.lock().queue_level.level().reaches(limit)
    }

    pub fn is_closed(&self) -> bool {
        self.queue.lock().closed
    }

    pub fn blocks_shutdown(&self) -> bool {
        self.queue.lock().batches.iter().any(|batch| batch.blocks_shutdown)
    }
}

impl LoopHandle {
    /// Adds a publish: `append` puts it in the last batch if that `is_open`, or else in a new one.
    /// Returns whether the caller must [wake](Self::wake_for_first_publish) the loop, or `None` if
    /// that has ended.
    pub fn publish<D: Delivery>(
        &self,
        send: SendContext<'_>,
        section: &SectionState,
        is_open: impl FnOnce(&D) -> bool,
        create_batch: impl FnOnce() -> D,
        append: impl FnOnce(&mut D),
    ) -> Option<bool> {
        let publishes = &self.publishes;
        let Queue { batches, queue_level, closed: false } = &mut *publishes.queue.lock() else {
            return None;
        };
        let last = batches.back().and_then(|last| (&*last.delivery as &dyn Any).downcast_ref());
        if !last.is_some_and(is_open) {
            batches.push_back(Batch {
                delivery: Box::new(create_batch()),
                load: Load::default(),
                pause_guards: Vec::new(),
                blocks_shutdown: false,
            });
        }
        let batch = batches.back_mut()?;
        append((&mut *batch.delivery as &mut dyn Any).downcast_mut()?);
        let load = Load::item(send.weight as usize);
        let info = || QueueInfo::new(Reason::Mailbox, self.describe_publishes(), None, &self.meter);
        match send.on_full {
            OnFull::ApplyPolicy => queue_level.add_unchecked(load),
            _ => batch
                .pause_guards
                .extend(queue_level.add(send, &publishes.capacity, info).ok().flatten()),
        }
        batch.load += load;
        batch.blocks_shutdown |= send.origin.blocks_shutdown();

        let audience = publishes.audience().max(batch.delivery.get_member_count());
        publishes.audience.store(audience, Ordering::Relaxed);
        let (was_idle, number) = (!publishes.any_waiting(), publishes.added() + 1);
        section.last_publish.store(number, Ordering::Release);
        publishes.added.store(number, Ordering::Release);
        Some(was_idle)
    }

    pub fn wake_for_first_publish(&self) {
        self.wake(Id::default(), Wake::Publishes);
    }

    /// On the loop's own thread: has it deliver a batch after the actors that are runnable now.
    pub fn wake_for_publishes(&self) {
        if !self.publishes.is_queued.swap(true, Ordering::Relaxed) {
            self.wake(Id::default(), Wake::Publishes);
        }
    }

    /// Delivers the oldest batch, or as much of it as there is time for. Its members then run
    /// before the next.
    pub fn deliver_publishes(&self, is_out_of_time: &mut dyn FnMut() -> bool) {
        let publishes = &self.publishes;
        publishes.is_queued.store(false, Ordering::Relaxed);
        let Some(mut batch) = publishes.queue.lock().batches.pop_front() else { return };
        let is_complete = batch.delivery.deliver(publishes.delivered() + 1, is_out_of_time);

        let mut queue = publishes.queue.lock();
        if !is_complete {
            queue.batches.push_front(batch);
            drop(queue);
            return self.wake_for_publishes();
        }
        let delivered = publishes.delivered() + batch.load.items as u64;
        publishes.delivered.store(delivered, Ordering::Release);
        let resumed = queue.queue_level.remove(batch.load, &publishes.capacity);
        let more = !queue.batches.is_empty();
        if !more {
            publishes.audience.store(0, Ordering::Relaxed);
        }
        drop(queue);
        panic::discard((resumed, batch));
        if more {
            self.wake_for_publishes();
        }
    }

    /// Refuses all mail and publishes for good. What is waiting becomes dead letters.
    pub fn close(&self) {
        self.actors.mailboxes().iter().for_each(|mailbox| mailbox.close());
        let mut queue = self.publishes.queue.lock();
        queue.closed = true;
        let batches = std::mem::take(&mut queue.batches);
        drop(queue);
        for mut batch in batches {
            batch.delivery.deliver(1, &mut || false);
            panic::discard(batch);
        }
    }

    pub fn describe_publishes(&self) -> String {
        ["publishes (", &self.name, ")"].concat()
    }
}
