//! A pool's bound on the jobs that it has accepted and not finished.
//!
//! While nobody is paused, the level is one atomic word. Otherwise that word is `LOCKED`, and the
//! level is in a [`QueueLevel`] behind a lock.

use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::PoolConfig;
use crate::error::{Failure, Outcome};
use crate::pressure::{Load, Meter, PauseGuard, QueueInfo, QueueLevel, Reason, SendContext};
use crate::sync::QuickLock;
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Release};

const LOCKED: u64 = u64::MAX;
/// The most jobs that a loop admits before it adds them to the level.
const MAX_UNCOUNTED_JOBS: usize = 64;

pub(super) struct Admission {
    /// Items in the upper half, and bytes in the lower.
    packed_level: CachePadded<AtomicU64>,
    locked_level: QuickLock<QueueLevel>,
    config: PoolConfig,
    meter: Arc<Meter>,
}

impl Admission {
    pub fn new(config: PoolConfig, meter: Arc<Meter>) -> Self {
        let packed_level = AtomicU64::new(0).into();
        Self { packed_level, locked_level: QuickLock::default(), config, meter }
    }

    /// Counts a job, and pauses its origin if the pool is full.
    pub fn admit(&self, send: SendContext<'_>) -> Outcome<Option<PauseGuard>> {
        if self.try_add(Load::item(send.weight as usize)) {
            return Ok(None);
        }
        let PoolConfig { name, queue, answer_busy, .. } = &self.config;
        let queue_info = || QueueInfo::new(Reason::Pool, format!("pool {name}"), None, &self.meter);
        self.with_lock(|level| {
            if *answer_busy && level.level().items > 0 && !level.fits(send.weight, queue) {
                return Err(Failure::Busy);
            }
            level.add(send, queue, queue_info)
        })
    }

    /// The load that a loop may admit now and [`add`](Self::add) later in its turn. That ends at
    /// half the high watermark, so near the watermark each job is checked against the level.
    pub fn get_headroom(&self) -> Load {
        let Some(level) = unpack(self.packed_level.load(Acquire)) else { return Load::default() };
        let room =
            self.config.queue.get_high_watermark().map(|high| high / 2).saturating_sub(level);
        Load { items: room.items.min(MAX_UNCOUNTED_JOBS), ..room }
    }

    /// Counts jobs that have been admitted already.
    pub fn add(&self, load: Load) {
        if load.items > 0 && !self.try_add(load) {
            self.with_lock(|level| level.add_unchecked(load));
        }
    }

    #[inline]
    pub fn release(&self, load: Load) {
        if !self.try_update(|level| Some(level.saturating_sub(load))) {
            // The origins resume after the lock is released.
            drop(self.with_lock(|level| level.remove(load, &self.config.queue)));
        }
    }

    pub fn get_level(&self) -> Load {
        unpack(self.packed_level.load(Acquire)).unwrap_or_else(|| self.with_lock(|it| it.level()))
    }

    fn try_add(&self, load: Load) -> bool {
        let high = self.config.queue.get_high_watermark();
        self.try_update(|level| Some(level + load).filter(|sum| high.covers(*sum)))
    }

    #[inline]
    fn try_update(&self, update: impl Fn(Load) -> Option<Load>) -> bool {
        self.packed_level.try_update(AcqRel, Acquire, |word| pack(update(unpack(word)?)?)).is_ok()
    }

    #[cold]
    fn with_lock<R>(&self, f: impl FnOnce(&mut QueueLevel) -> R) -> R {
        let mut level = self.locked_level.lock();
        level.add_unchecked(unpack(self.packed_level.swap(LOCKED, AcqRel)).unwrap_or_default());
        let result = f(&mut level);
        if let Some(word) = pack(level.level())
            && level.clear_unless_paused()
        {
            self.packed_level.swap(word, Release);
        }
        result
    }
}

#[inline]
fn pack(Load { items, bytes }: Load) -> Option<u64> {
    (items.max(bytes) < u32::MAX as usize).then_some((items as u64) << 32 | bytes as u64)
}

#[inline]
fn unpack(word: u64) -> Option<Load> {
    (word != LOCKED).then_some(Load { items: (word >> 32) as usize, bytes: word as u32 as usize })
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::time::Instant;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::driver::{Clock, Time};
    use crate::limits::{Capacity, Marks};
    use crate::pressure::{Entry, Kind, Origin};

    fn generate_weight() -> impl Strategy<Value = u32> {
        prop_oneof![90 => 0..20u32, 9 => 0..600u32, 1 => Just(u32::MAX)]
    }

    proptest! {
        #[test]
        fn admits_and_pauses_exactly_as_a_queue_level_does(
            answer_busy: bool,
            steps in vec((0..11, generate_weight(), any::<usize>()), 0..900),
        ) {
            let queue = Capacity { bytes: Marks::bytes(1000, 2000), ..Capacity::items(24, 48) };
            let config = PoolConfig::new("pool", 1).queue(queue).answer_busy(answer_busy);
            let meter = Meter::new(Clock::new(Instant::now(), Time::default));
            let info = || QueueInfo::new(Reason::Pool, "pool", None, &meter);
            let actual = Admission::new(config, meter.clone());
            let (mut expected, mut jobs) = (QueueLevel::default(), Vec::new());
            let origins = [(); 2].map(|()| Origin::new(Kind::Client));
            for (step, weight, index) in steps {
                let send = |index: usize| SendContext::new(&origins[index], weight, Entry::Inside);
                let load = Load::item(weight as usize);
                if step == 10 {
                    actual.add(load);
                    expected.add_unchecked(load);
                    jobs.push((load, None, None));
                } else if step < 5 {
                    let is_busy = answer_busy && !jobs.is_empty() && !expected.fits(weight, &queue);
                    match actual.admit(send(0)) {
                        Ok(guard) if !is_busy => jobs.push((load, guard, expected.add(send(1), &queue, info).unwrap())),
                        result => assert!(is_busy && result.is_err()),
                    }
                } else if !jobs.is_empty() {
                    let (load, ..) = jobs.swap_remove(index % jobs.len());
                    actual.release(load);
                    drop(expected.remove(load, &queue));
                }
                assert_eq!(actual.get_level(), expected.level());
                assert_eq!(origins[0].is_paused(), origins[1].is_paused());
            }
        }
    }
}
