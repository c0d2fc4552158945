//! One actor's jobs for one pool, and the batches in which a loop adds to them.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::PoolShared;
use super::job::{BoxedJob, free_spare_jobs};
use crate::driver::Time;
use crate::error::{Failure, Outcome};
use crate::mail::{AnyOutcome, OutcomeSink};
use crate::panic;
use crate::pressure::{Load, Origin, SendContext};
use crate::sync::{QuickGuard, QuickLock};

pub(crate) struct JobQueue {
    pub(super) pool: Arc<PoolShared>,
    owner: Arc<dyn OutcomeSink>,
    is_serial: bool,
    /// The origin of most of its jobs, which then need no clone of their own.
    pub(super) origin: Origin,
    /// Its actor has ended.
    is_detached: AtomicBool,
    state: QuickLock<State>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<BoxedJob>,
    scheduled_slices: usize,
    running_slices: usize,
    /// While no job may begin, the load of those that wait. The pool does not count it, because a
    /// client that does not read must not fill the pool.
    suspended_load: Option<Load>,
}

/// The jobs that a loop has admitted in this turn.
#[derive(Default)]
pub(crate) struct StagedJobs {
    jobs: VecDeque<BoxedJob>,
    batches: Vec<Batch>,
}

/// Consecutive staged jobs for one queue.
struct Batch {
    job_queue: Arc<JobQueue>,
    load: Load,
    /// The part of `load` that the pool's level does not include yet, and the limit on it.
    uncounted_load: Load,
    headroom: Load,
    slice_count: usize,
}

impl StagedJobs {
    /// Admits a job, and pauses its origin if the pool is full.
    #[inline]
    pub fn push(
        &mut self,
        job_queue: &Arc<JobQueue>,
        mut job: BoxedJob,
        send: SendContext<'_>,
        now: Time,
    ) -> Outcome<()> {
        let (header, load) = (job.header(), Load::item(send.weight as usize));
        header.origin = send.origin.unless(&job_queue.origin);
        header.weight = send.weight;
        header.queued_at = now;
        if let Some(batch) = self.batches.last_mut()
            && Arc::ptr_eq(&batch.job_queue, job_queue)
            && batch.headroom.covers(batch.uncounted_load + load)
        {
            batch.uncounted_load += load;
            batch.load += load;
        } else {
            if let Some(last) = self.batches.last_mut() {
                last.job_queue.pool.admission.add(mem::take(&mut last.uncounted_load));
                last.headroom = Load::default();
            }
            header.pause_guard = job_queue.pool.admission.admit(send)?;
            self.extend_batch(job_queue, load);
        }
        self.jobs.push_back(job);
        Ok(())
    }

    /// Appends every batch to its queue, and only then wakes workers, which may preempt this thread.
    #[inline]
    pub fn submit(&mut self) {
        for batch in &mut self.batches {
            batch.job_queue.pool.admission.add(batch.uncounted_load);
            batch.slice_count =
                batch.job_queue.append(self.jobs.drain(..batch.load.items), batch.load);
        }
        for batches in
            self.batches.chunk_by(|a, b| Arc::ptr_eq(&a.job_queue.pool, &b.job_queue.pool))
        {
            let slice_count = batches.iter().map(|batch| batch.slice_count).sum();
            batches[0].job_queue.pool.wake_workers(slice_count);
        }
        self.batches.clear();
    }

    fn extend_batch(&mut self, job_queue: &Arc<JobQueue>, load: Load) {
        let headroom = job_queue.pool.admission.get_headroom();
        match self.batches.last_mut() {
            Some(batch) if Arc::ptr_eq(&batch.job_queue, job_queue) => {
                batch.load += load;
                batch.headroom = headroom;
            }
            _ => {
                let (job_queue, uncounted_load) = (job_queue.clone(), Load::default());
                self.batches.push(Batch {
                    job_queue,
                    load,
                    uncounted_load,
                    headroom,
                    slice_count: 0,
                });
            }
        }
    }
}

impl JobQueue {
    pub fn new(
        pool: Arc<PoolShared>,
        owner: Arc<dyn OutcomeSink>,
        is_serial: bool,
        origin: Origin,
    ) -> Arc<Self> {
        let (is_detached, state) = (AtomicBool::new(false), QuickLock::default());
        Arc::new(Self { pool, owner, is_serial, origin, is_detached, state })
    }

    pub fn is_for(&self, pool: &Arc<PoolShared>, is_serial: bool) -> bool {
        Arc::ptr_eq(&self.pool, pool) && self.is_serial == is_serial
    }

    /// Keeps serial jobs from beginning, or lets them continue.
    pub fn set_suspended(self: &Arc<Self>, is_suspended: bool) {
        let mut state = self.state.lock();
        if !self.is_serial || is_suspended == state.suspended_load.is_some() {
            return;
        }
        if let Some(load) = state.suspended_load.take() {
            self.pool.admission.add(load);
            return self.pool.wake_workers(self.schedule(state));
        }
        let loads = state.jobs.iter_mut().map(|job| Load::item(job.header().weight as usize));
        let load = loads.fold(Load::default(), |sum, load| sum + load);
        state.suspended_load = Some(load);
        drop(state);
        self.pool.admission.release(load);
    }

    /// Drops the waiting jobs that must not outlive their actor. None may be staged.
    pub fn cancel(self: &Arc<Self>) {
        self.set_suspended(false);
        let mut state = self.state.lock();
        let mut jobs = Vec::from(mem::take(&mut state.jobs));
        let cancelled: Vec<_> = jobs.extract_if(.., |job| job.header().cancel_on_stop).collect();
        state.jobs = jobs.into();
        drop(state);
        for job in cancelled {
            self.skip(job, Failure::Closed);
        }
    }

    /// Frees the loop's spare jobs, and returns whether this queue still has jobs.
    pub fn trim(&self) -> bool {
        free_spare_jobs();
        let state = self.state.lock();
        !state.jobs.is_empty() || state.running_slices > 0
    }

    /// Its actor has ended. Its jobs still run.
    pub fn detach(&self) {
        if self.trim() {
            self.pool.detached_count.fetch_add(1, SeqCst);
            self.is_detached.store(true, Relaxed);
        }
    }

    pub(super) fn is_detached(&self) -> bool {
        self.is_detached.load(Relaxed)
    }

    /// The next job of a slice, or `None` to end the slice. One that `is_expired` goes to the back of
    /// the scheduler's queue.
    #[inline]
    pub(super) fn pop_job(
        self: &Arc<Self>,
        is_new_slice: bool,
        is_expired: impl FnOnce() -> bool,
    ) -> Option<BoxedJob> {
        let mut state = self.state.lock();
        // Closing the pool resets the count.
        state.scheduled_slices = state.scheduled_slices.saturating_sub(usize::from(is_new_slice));
        state.running_slices += usize::from(is_new_slice);
        if state.suspended_load.is_none() && !state.jobs.is_empty() && !is_expired() {
            return state.jobs.pop_front();
        }
        state.running_slices -= 1;
        // This worker takes one slice next, so it needs to wake others only for the rest.
        self.pool.scheduler.wake_workers(self.schedule(state).saturating_sub(1));
        None
    }

    /// Ends a job. It stays counted until its outcome is in the mailbox, so that a shutdown finds
    /// it in one or the other.
    #[inline]
    pub(super) fn finish(&self, mut job: BoxedJob, result: Outcome<()>) {
        let header = job.header();
        let (id, weight, _pause_guard) = (header.id, header.weight, header.pause_guard.take());
        let outcome: Box<dyn AnyOutcome> = match result {
            Ok(()) => job,
            Err(failure) => {
                panic::discard(job);
                Box::new(failure)
            }
        };
        self.owner.settle(id, outcome);
        self.pool.admission.release(Load::item(weight as usize));
    }

    /// Ends a job that its owner no longer wants run.
    pub(super) fn skip(&self, job: BoxedJob, failure: Failure) {
        self.pool.submitted_count.fetch_sub(1, Relaxed);
        self.finish(job, Err(failure));
    }

    /// The pool has closed.
    pub(super) fn fail_waiting_jobs(&self) {
        let mut state = self.state.lock();
        self.pool.admission.add(state.suspended_load.take().unwrap_or_default());
        state.scheduled_slices = 0;
        let jobs = mem::take(&mut state.jobs);
        drop(state);
        for job in jobs {
            self.finish(job, Err(Failure::Closed));
        }
    }

    /// Returns how many slices it has scheduled.
    fn append(self: &Arc<Self>, jobs: impl Iterator<Item = BoxedJob>, load: Load) -> usize {
        self.pool.submitted_count.fetch_add(load.items as u64, Relaxed);
        let mut state = self.state.lock();
        state.jobs.extend(jobs);
        let Some(suspended_load) = &mut state.suspended_load else { return self.schedule(state) };
        *suspended_load += load;
        drop(state);
        self.pool.admission.release(load);
        0
    }

    /// Schedules as many slices as the waiting jobs can use, and returns how many.
    fn schedule(self: &Arc<Self>, mut state: QuickGuard<'_, State>) -> usize {
        let max_slices = if self.is_serial { 1 } else { self.pool.config.workers };
        let ready_jobs = if state.suspended_load.is_some() { 0 } else { state.jobs.len() };
        let needed = ready_jobs.min(max_slices.saturating_sub(state.running_slices));
        let slice_count = needed.saturating_sub(state.scheduled_slices);
        state.scheduled_slices += slice_count;
        drop(state);
        if slice_count > 0 {
            self.pool.scheduler.push(self, slice_count);
        }
        slice_count
    }
}

impl Drop for JobQueue {
    fn drop(&mut self) {
        if self.is_detached() {
            self.pool.detached_count.fetch_sub(1, SeqCst);
        }
    }
}
