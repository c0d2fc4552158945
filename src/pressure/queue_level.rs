//! The level of one queue, against its watermarks.

use std::ops::{Add, AddAssign, SubAssign};

use super::{OnFull, Origin, PauseGuard, PausedOrigins, QueueInfo, Reason, SendContext};
use crate::error::Failure;
use crate::limits::Capacity;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load {
    pub items: usize,
    pub bytes: usize,
}

#[derive(Default)]
pub(crate) struct QueueLevel {
    level: Load,
    /// Present from the first item above the high watermark until the low watermark.
    paused: Option<Box<PausedOrigins>>,
}

impl QueueLevel {
    pub fn level(&self) -> Load {
        self.level
    }

    /// Whether one more item would stay within the high watermarks.
    #[inline]
    pub fn fits(&self, weight: u32, capacity: &Capacity) -> bool {
        self.level.items < capacity.items.high
            && self.level.bytes + weight as usize <= capacity.bytes.high
    }

    /// Counts an item if it fits.
    #[inline]
    pub fn add_within(&mut self, weight: u32, capacity: &Capacity) -> bool {
        let fits = self.fits(weight, capacity);
        if fits {
            self.level += Load::item(weight as usize);
        }
        fits
    }

    /// Counts an item. One above the high watermark gets a pause guard, to be dropped when it leaves.
    #[inline(always)]
    pub fn add(
        &mut self,
        send: SendContext<'_>,
        capacity: &Capacity,
        queue_info: impl FnOnce() -> QueueInfo,
    ) -> Result<Option<PauseGuard>, Failure> {
        match self.add_within(send.weight, capacity) {
            true => Ok(None),
            false => self.add_above_high_watermark(send, capacity, queue_info).map(Some),
        }
    }

    /// Counts an item that pauses nobody, and that no hard limit applies to.
    pub fn add_unchecked(&mut self, load: Load) {
        self.level += load;
    }

    /// Fails if `origin` has reached the hard limit.
    pub fn check(&self, origin: &Origin) -> Result<(), Failure> {
        match self.paused.as_ref().is_some_and(|paused| paused.is_at_hard_limit(origin)) {
            true => Err(Failure::Full),
            false => Ok(()),
        }
    }

    /// Counts items out. At the low watermark it returns the paused origins, for the caller to drop unlocked.
    #[inline]
    #[must_use]
    pub fn remove(&mut self, load: Load, capacity: &Capacity) -> Option<Box<PausedOrigins>> {
        if let Some(paused) = &self.paused {
            paused.queue().record_progress();
        }
        self.discard(load, capacity)
    }

    /// The same for items that were given up, which is no progress.
    #[inline]
    #[must_use]
    pub fn discard(&mut self, load: Load, capacity: &Capacity) -> Option<Box<PausedOrigins>> {
        self.level -= load;
        if self.is_low(capacity) { self.paused.take() } else { None }
    }

    #[inline]
    pub fn is_low(&self, capacity: &Capacity) -> bool {
        capacity.get_low_watermark().covers(self.level)
    }

    /// Counts every item out, unless that would leave origins to resume.
    #[inline]
    pub fn clear_unless_paused(&mut self) -> bool {
        if self.paused.is_none() {
            self.level = Load::default();
        }
        self.paused.is_none()
    }

    pub fn paused(&self) -> Option<&PausedOrigins> {
        self.paused.as_deref()
    }

    #[cold]
    fn add_above_high_watermark(
        &mut self,
        send: SendContext<'_>,
        capacity: &Capacity,
        queue_info: impl FnOnce() -> QueueInfo,
    ) -> Result<PauseGuard, Failure> {
        if send.on_full != OnFull::Accept {
            self.check(send.origin)?;
        }
        let load = Load::item(send.weight as usize);
        self.level += load;
        let paused = self.paused.get_or_insert_with(|| {
            let queue = queue_info().with_hard_limit(capacity.get_hard_limit());
            // A pool gives the jobs of all closed connections the share of one actor.
            let is_pool = queue.reason == Reason::Pool;
            let closed_load_limit = if is_pool { queue.hard_limit } else { Load::default() };
            PausedOrigins::new(queue, closed_load_limit)
        });
        Ok(paused.add(send.origin, load, true))
    }
}

impl Capacity {
    pub(crate) fn get_low_watermark(&self) -> Load {
        Load { items: self.items.low, bytes: self.bytes.low }
    }

    pub(crate) fn get_high_watermark(&self) -> Load {
        Load { items: self.items.high, bytes: self.bytes.high }
    }

    pub(crate) fn get_hard_limit(&self) -> Load {
        Load { items: self.items.hard, bytes: self.bytes.hard }
    }
}

impl Load {
    #[inline]
    pub fn item(bytes: usize) -> Self {
        Self { items: 1, bytes }
    }

    pub fn bytes(bytes: usize) -> Self {
        Self { items: 0, bytes }
    }

    pub fn reaches(self, limit: Load) -> bool {
        self.items >= limit.items || self.bytes >= limit.bytes
    }

    #[inline]
    pub fn covers(self, other: Load) -> bool {
        self.items >= other.items && self.bytes >= other.bytes
    }

    pub fn exceeds(self, limit: Load) -> bool {
        !limit.covers(self)
    }

    pub fn least(self, other: Load) -> Self {
        self.zip_with(other, usize::min)
    }

    pub fn max(self, other: Load) -> Self {
        self.zip_with(other, usize::max)
    }

    pub fn saturating_add(self, other: Load) -> Self {
        self.zip_with(other, usize::saturating_add)
    }

    pub fn saturating_sub(self, other: Load) -> Self {
        self.zip_with(other, usize::saturating_sub)
    }

    pub fn map(self, f: impl Fn(usize) -> usize) -> Self {
        Self { items: f(self.items), bytes: f(self.bytes) }
    }

    fn zip_with(self, other: Load, f: impl Fn(usize, usize) -> usize) -> Self {
        Self { items: f(self.items, other.items), bytes: f(self.bytes, other.bytes) }
    }
}

impl Add for Load {
    type Output = Load;

    #[inline]
    fn add(mut self, other: Load) -> Load {
        self += other;
        self
    }
}

impl AddAssign for Load {
    #[inline]
    fn add_assign(&mut self, other: Load) {
        self.items += other.items;
        self.bytes += other.bytes;
    }
}

impl SubAssign for Load {
    #[inline]
    fn sub_assign(&mut self, other: Load) {
        self.items -= other.items;
        self.bytes -= other.bytes;
    }
}
