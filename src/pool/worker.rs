//! A worker: takes time slices from the scheduler, and runs their jobs.

use std::any::Any;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};
use std::thread::{self, Thread};
use std::time::Duration;

use super::job::{BoxedJob, JobHeader};
use super::{Init, JobQueue, PoolShared};
use crate::driver::{Clock, Time, Worker};
use crate::error::{Failure, Outcome};
use crate::metrics::{Counter, Recorder};
use crate::panic;
use crate::pressure::{Entry, thread_context};

/// After this long at one job queue, a worker lets the others have their slices.
const SLICE_DURATION: Duration = Duration::from_micros(200);
/// While jobs are this fast together, the clock is read only after every `MAX_STRIDE` of them.
const FAST_STRIDE: Duration = Duration::from_micros(20);
const MAX_STRIDE: u32 = 32;
/// A surplus thread of an elastic pool ends after it has been idle for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct WorkerStats {
    pub waits: Recorder,
    pub started_count: Counter,
}

/// The part of a worker that is the same for a thread and for a tokio task.
pub(crate) struct WorkerCore {
    pub(super) pool: Arc<PoolShared>,
    /// Its address is the worker's id.
    stats: Arc<WorkerStats>,
    /// The queue whose slice it is running.
    job_queue: Option<Arc<JobQueue>>,
    timer: SliceTimer,
    is_idle: bool,
}

/// Times a slice without reading the clock for each job. The clock is read after a number of jobs
/// that grows while they are fast, and at each tick of the kernel, in case one was not.
#[derive(Default)]
struct SliceTimer {
    now: Time,
    deadline: Time,
    tick: Option<i64>,
    stride: u32,
    jobs_until_read: u32,
}

pub(super) struct ThreadWorker {
    core: WorkerCore,
    init: Init,
    /// Built for the first job, and again after a panic, which may have left it half changed.
    state: Option<Box<dyn Any>>,
    /// Its outcome is a step of its own, so that a simulated job can take time.
    #[cfg(feature = "sim")]
    finished: Option<(BoxedJob, Outcome<()>)>,
}

struct Unparker(Thread);

impl WorkerCore {
    pub fn new(pool: Arc<PoolShared>) -> Self {
        let mut all_stats = pool.worker_stats.lock();
        // It continues the figures of a worker that has ended, if there is one.
        let unused = all_stats.iter().find(|stats| Arc::strong_count(stats) == 1).cloned();
        let stats = unused.unwrap_or_else(|| all_stats.push_mut(Arc::default()).clone());
        drop(all_stats);
        Self { pool, stats, job_queue: None, timer: SliceTimer::default(), is_idle: false }
    }

    /// The next job to run and then [`finish`](Self::finish), or `None` once the pool has closed.
    #[inline]
    pub fn poll_job(&mut self, waker: &Waker) -> Poll<Option<BoxedJob>> {
        loop {
            let is_new_slice = self.job_queue.is_none();
            if is_new_slice {
                self.job_queue = ready!(self.poll_slice(waker));
            }
            let Some(job_queue) = &self.job_queue else { return Poll::Ready(None) };
            let clock = &self.pool.meter.clock;
            let is_expired = || self.pool.is_closed() || self.timer.is_expired(clock, is_new_slice);
            let Some(mut job) = job_queue.pop_job(is_new_slice, is_expired) else {
                self.job_queue = None;
                continue;
            };
            let JobHeader { queued_at, deadline, .. } = *job.header();
            self.stats.waits.record(self.timer.now - queued_at);
            if deadline != Time::NEVER && clock.now() >= deadline {
                job_queue.skip(job, Failure::TimedOut);
                continue;
            }
            self.stats.started_count.add(1);
            return Poll::Ready(Some(job));
        }
    }

    /// Charges what this thread sends to the origin of `job`.
    #[inline]
    pub(super) fn enter_origin(&self, job: &mut BoxedJob) {
        let JobHeader { origin, weight, .. } = job.header();
        if let Some(job_queue) = &self.job_queue {
            thread_context::enter(origin.as_ref().unwrap_or(&job_queue.origin), *weight);
        }
    }

    #[inline]
    pub fn finish(&self, job: BoxedJob, result: Outcome<()>) {
        if let Some(job_queue) = &self.job_queue {
            job_queue.finish(job, result);
        }
    }

    fn poll_slice(&mut self, waker: &Waker) -> Poll<Option<Arc<JobQueue>>> {
        self.leave_idle_list();
        let slice = self.pool.scheduler.poll_slice(Arc::as_ptr(&self.stats).addr(), waker);
        self.is_idle = slice.is_pending();
        slice
    }

    /// Returns whether it was still waiting to be woken.
    fn leave_idle_list(&mut self) -> bool {
        std::mem::take(&mut self.is_idle)
            && self.pool.scheduler.remove_idle_worker(Arc::as_ptr(&self.stats).addr())
    }
}

impl SliceTimer {
    /// Called before each job of a slice.
    #[inline]
    fn is_expired(&mut self, clock: &Clock, is_new_slice: bool) -> bool {
        let tick = clock.get_tick();
        if is_new_slice || self.jobs_until_read == 0 || tick.is_none() || tick != self.tick {
            let previous = std::mem::replace(&mut self.now, clock.now());
            let is_fast = !is_new_slice && self.now - previous < FAST_STRIDE;
            self.stride = if is_fast { MAX_STRIDE.min(4 * self.stride) } else { 1 };
            self.jobs_until_read = self.stride;
            self.tick = tick;
        }
        if is_new_slice {
            self.deadline = self.now + SLICE_DURATION;
        }
        self.jobs_until_read -= 1;
        self.now >= self.deadline
    }
}

impl ThreadWorker {
    pub fn new(pool: Arc<PoolShared>, init: Init) -> Self {
        Self {
            core: WorkerCore::new(pool),
            init,
            state: None,
            #[cfg(feature = "sim")]
            finished: None,
        }
    }

    #[inline]
    fn run_job(&mut self, job: &mut BoxedJob) -> Outcome<()> {
        self.core.enter_origin(job);
        let result = panic::catch(|| {
            let state = match &mut self.state {
                Some(state) => state,
                None => self.state.insert((self.init)()?),
            };
            // A closure is ready at its first poll.
            let _ = job.poll(&mut **state, &mut Context::from_waker(Waker::noop()));
            Ok(())
        });
        result.unwrap_or_else(|panic| {
            panic::discard(self.state.take());
            Err(Failure::Panicked(panic))
        })
    }

    /// Waits to be woken. Returns false if this thread should end.
    fn park(&mut self) -> bool {
        if self.core.pool.elastic.as_ref().is_none_or(|it| *it.thread_count.lock() == 1) {
            thread::park();
            return true;
        }
        thread::park_timeout(IDLE_TIMEOUT);
        !(self.core.leave_idle_list() && self.core.pool.try_remove_thread())
    }
}

impl Worker for ThreadWorker {
    fn run(&mut self) {
        let _scope = thread_context::scope(Entry::Inside);
        let waker = Waker::from(Arc::new(Unparker(thread::current())));
        loop {
            match self.core.poll_job(&waker) {
                Poll::Ready(Some(mut job)) => {
                    let result = self.run_job(&mut job);
                    self.core.finish(job, result);
                }
                Poll::Pending if self.park() => {}
                _ => return,
            }
        }
    }

    #[cfg(feature = "sim")]
    fn step(&mut self) -> crate::driver::Step {
        use crate::driver::Step;

        let _scope = thread_context::scope(Entry::Inside);
        if let Some((job, result)) = self.finished.take() {
            self.core.finish(job, result);
            return Step::Worked;
        }
        let Poll::Ready(job) = self.core.poll_job(Waker::noop()) else { return Step::Idle };
        let Some(mut job) = job else { return Step::Finished };
        let result = self.run_job(&mut job);
        self.finished = Some((job, result));
        Step::Worked
    }
}

impl Drop for ThreadWorker {
    fn drop(&mut self) {
        panic::discard(self.state.take());
    }
}

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
