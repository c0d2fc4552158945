//! The worker pool.
//!
//! A loop collects a turn's jobs in [`StagedJobs`], and then appends them to each actor's own
//! [`JobQueue`]. The [`Scheduler`] queues time slices for job queues, not jobs, so one actor's
//! backlog never stands in front of another's. [`Admission`] bounds the jobs of all actors together.

mod admission;
#[cfg(feature = "tokio")]
mod futures;
mod job;
mod job_queue;
mod scheduler;
mod worker;

use std::any::Any;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::{fmt, io};

#[cfg(feature = "tokio")]
pub use futures::TokioPool;
pub use job::{Job, Order};
pub(crate) use job_queue::{JobQueue, StagedJobs};
#[cfg(all(test, loom))]
pub(crate) use worker::WorkerCore;

use self::admission::Admission;
use self::scheduler::Scheduler;
use self::worker::{ThreadWorker, WorkerStats};
use crate::driver::{Clock, Driver};
use crate::error::{Error, Outcome, require};
use crate::limits::{Capacity, Marks};
use crate::metrics::Histogram;
use crate::pressure::Meter;
use crate::setters::setters;
use crate::sync::Lock;

/// A named pool whose workers each own an `S`, from [`Loops::pool`](crate::Loops::pool).
///
/// ```
/// use pinloop::{PoolConfig, Runtime};
///
/// let runtime = Runtime::new()?;
/// let logs = runtime.pool(PoolConfig::new("logs", 2), || std::fs::File::create("/dev/null"))?;
/// // In a callback: `cx.offload(job)`.
/// let job = logs.job(|file| std::io::Write::write_all(file, b"hello"));
/// # Ok::<(), pinloop::Error>(())
/// ```
pub struct Pool<S = ()> {
    shared: Arc<PoolShared>,
    state: PhantomData<fn() -> S>,
}

/// The size and bounds of a pool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolConfig {
    /// Names its threads and its figures.
    pub name: String,
    /// How many jobs run at once.
    pub workers: usize,
    /// Jobs accepted and not finished, from all actors.
    /// Default: 2,048 to 4,096 jobs, 4 MiB to 8 MiB.
    pub queue: Capacity,
    /// Above the high watermark, answer [`Failure::Busy`](crate::Failure::Busy) instead of pausing the
    /// job's origin.
    /// Off by default.
    pub answer_busy: bool,
}

/// Builds a worker's state, on its thread.
pub(crate) type Init = Arc<dyn Fn() -> Outcome<Box<dyn Any>> + Send + Sync>;

pub(crate) struct PoolShared {
    pub config: PoolConfig,
    pub meter: Arc<Meter>,
    admission: Admission,
    scheduler: Scheduler,
    /// Jobs that have reached a job queue, less those that were cancelled or timed out there.
    submitted_count: AtomicU64,
    /// Job queues that still have jobs after their actors have ended.
    detached_count: AtomicU64,
    worker_stats: Lock<Vec<Arc<WorkerStats>>>,
    elastic: Option<Elastic>,
}

/// An elastic pool has a thread for each unfinished job: at least one, and at most `config.workers`.
struct Elastic {
    driver: Arc<dyn Driver>,
    thread_count: Lock<usize>,
}

impl PoolConfig {
    /// A pool of `workers` threads with the default queue.
    pub fn new(name: impl Into<String>, workers: usize) -> Self {
        let queue =
            Capacity { bytes: Marks::bytes(4 << 20, 8 << 20), ..Capacity::items(2048, 4096) };
        Self { name: name.into(), workers, queue, answer_busy: false }
    }

    setters! { queue: Capacity, answer_busy: bool }
}

impl<S: 'static> Pool<S> {
    pub(crate) fn new(shared: Arc<PoolShared>) -> Self {
        Self { shared, state: PhantomData }
    }

    /// A job for this pool, to pass to [`Context::offload`](crate::Context::offload).
    pub fn job<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut S) -> T + Send + 'static,
    ) -> Job<T> {
        let work =
            |state: &mut dyn Any| work(state.downcast_mut().expect("a pool has one type of state"));
        Job::from_closure(Some(self.shared.clone()), work)
    }
}

impl PoolShared {
    /// A pool with no workers yet.
    pub fn new(config: PoolConfig, clock: Clock) -> Result<Self, Error> {
        let PoolConfig { name, workers, queue, .. } = &config;
        require(*workers > 0, format_args!("pool {name:?} needs at least one worker"))?;
        require(!name.contains('\0'), format_args!("pool {name:?} has a NUL in its name"))?;
        queue.check(&format!("the queue of pool {name:?}"))?;
        let meter = Meter::new(clock);
        Ok(Self {
            admission: Admission::new(config.clone(), meter.clone()),
            scheduler: Scheduler::default(),
            submitted_count: AtomicU64::new(0),
            detached_count: AtomicU64::new(0),
            worker_stats: Lock::default(),
            elastic: None,
            config,
            meter,
        })
    }

    pub fn start(config: PoolConfig, driver: &dyn Driver, init: Init) -> Result<Arc<Self>, Error> {
        let pool = Arc::new(Self::new(config, driver.clock())?);
        for index in 0..pool.config.workers {
            pool.start_thread(index, driver, init.clone()).inspect_err(|_| pool.close())?;
        }
        Ok(pool)
    }

    pub fn start_elastic(config: PoolConfig, driver: &Arc<dyn Driver>) -> Result<Arc<Self>, Error> {
        let elastic = Some(Elastic { driver: driver.clone(), thread_count: Lock::new(1) });
        let pool = Arc::new(Self { elastic, ..Self::new(config, driver.clock())? });
        pool.start_thread(0, &**driver, stateless())?;
        Ok(pool)
    }

    pub fn started(&self) -> u64 {
        self.worker_stats.lock().iter().map(|stats| stats.started_count.get()).sum()
    }

    /// Jobs that should have run and have not begun.
    pub fn unstarted(&self) -> u64 {
        self.submitted_count.load(Relaxed).saturating_sub(self.started())
    }

    /// Whether it has jobs of actors that have ended, such as final saves.
    pub fn has_detached_jobs(&self) -> bool {
        self.detached_count.load(SeqCst) > 0
    }

    pub fn waits(&self) -> Histogram {
        Histogram::of(self.worker_stats.lock().iter().map(|stats| &stats.waits))
    }

    /// Jobs accepted and not finished.
    pub fn queued(&self) -> usize {
        self.admission.get_level().items
    }

    /// Fails the jobs that have not begun, and lets each worker end after its current one.
    pub fn close(&self) {
        self.scheduler.close();
    }

    pub fn is_closed(&self) -> bool {
        self.scheduler.is_closed()
    }

    fn start_thread(
        self: &Arc<Self>,
        index: usize,
        driver: &dyn Driver,
        init: Init,
    ) -> io::Result<()> {
        let (pool, name) = (self.clone(), format!("{}-{index}", self.config.name));
        driver.start_worker(name, Box::new(|| Box::new(ThreadWorker::new(pool, init))))
    }

    /// Finds workers for `slice_count` slices that have been scheduled.
    fn wake_workers(self: &Arc<Self>, slice_count: usize) {
        self.scheduler.wake_workers(slice_count);
        let Some(Elastic { driver, thread_count }) = &self.elastic else { return };
        let mut thread_count = thread_count.lock();
        while *thread_count < self.queued().min(self.config.workers) && !self.is_closed() {
            if let Err(error) = self.start_thread(*thread_count, &**driver, stateless()) {
                return tracing::warn!(pool = self.config.name, %error, "cannot add a thread");
            }
            *thread_count += 1;
        }
    }

    /// Whether an idle thread should end, because an elastic pool has enough without it.
    fn try_remove_thread(&self) -> bool {
        let Some(elastic) = &self.elastic else { return false };
        let mut thread_count = elastic.thread_count.lock();
        let is_surplus = *thread_count > self.queued().max(1);
        *thread_count -= usize::from(is_surplus);
        is_surplus
    }
}

pub(crate) fn stateless() -> Init {
    Arc::new(|| Ok(Box::new(())))
}

impl<S> Clone for Pool<S> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), state: PhantomData }
    }
}

impl<S> fmt::Debug for Pool<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.shared.config.name).finish()
    }
}
