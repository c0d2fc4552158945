//! The queue of time slices, and the workers that wait for one.
//!
//! Both are under one lock, so a worker either finds a slice or is seen to be idle.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};

use crossbeam_utils::CachePadded;

use super::JobQueue;
use crate::sync::QuickLock;
use crate::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[derive(Default)]
pub(super) struct Scheduler {
    state: CachePadded<QuickLock<State>>,
    /// Written under the lock.
    is_closed: AtomicBool,
}

#[derive(Default)]
struct State {
    slices: VecDeque<Arc<JobQueue>>,
    /// The slices of actors that have ended. Their number has no bound, so they get one per round.
    detached_slices: VecDeque<Arc<JobQueue>>,
    /// How many of `slices` are left in this round.
    round_remaining: usize,
    /// With their ids. The last to become idle is woken first, so that surplus threads stay idle.
    idle_workers: Vec<(usize, Waker)>,
}

impl Scheduler {
    /// Adds slices for `job_queue`. Call [`wake_workers`](Self::wake_workers) afterwards.
    pub fn push(&self, job_queue: &Arc<JobQueue>, slice_count: usize) {
        let mut state = self.state.lock();
        if self.is_closed() {
            drop(state);
            return job_queue.fail_waiting_jobs();
        }
        state.slices.extend((0..slice_count).map(|_| job_queue.clone()));
    }

    /// Wakes a worker for each slice, until those that are awake have taken them all.
    pub fn wake_workers(&self, slice_count: usize) {
        for _ in 0..slice_count {
            let mut state = self.state.lock();
            let has_slices = !(state.slices.is_empty() && state.detached_slices.is_empty());
            let Some((_, waker)) = state.idle_workers.pop_if(|_| has_slices) else { return };
            drop(state);
            waker.wake();
        }
    }

    /// The next slice, or `None` once the pool has closed. After `Pending`, the worker must call
    /// [`remove_idle_worker`](Self::remove_idle_worker) before it polls again.
    pub fn poll_slice(&self, worker_id: usize, waker: &Waker) -> Poll<Option<Arc<JobQueue>>> {
        let mut state = self.state.lock();
        let slice = state.pop_slice();
        if slice.is_none() && !self.is_closed() {
            state.idle_workers.push((worker_id, waker.clone()));
            return Poll::Pending;
        }
        Poll::Ready(slice)
    }

    /// Returns false if the worker has been woken for a slice.
    pub fn remove_idle_worker(&self, worker_id: usize) -> bool {
        self.state.lock().idle_workers.extract_if(.., |(id, _)| *id == worker_id).next().is_some()
    }

    pub fn close(&self) {
        let mut state = self.state.lock();
        self.is_closed.store(true, Relaxed);
        let State { slices, detached_slices, idle_workers, .. } = std::mem::take(&mut *state);
        drop(state);
        for job_queue in slices.into_iter().chain(detached_slices) {
            job_queue.fail_waiting_jobs();
        }
        for (_, waker) in idle_workers {
            waker.wake();
        }
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }
}

impl State {
    fn pop_slice(&mut self) -> Option<Arc<JobQueue>> {
        loop {
            if self.round_remaining == 0 {
                self.round_remaining = self.slices.len();
                if let Some(job_queue) = self.detached_slices.pop_front() {
                    return Some(job_queue);
                }
            }
            let job_queue = self.slices.pop_front()?;
            self.round_remaining -= 1;
            if !job_queue.is_detached() {
                return Some(job_queue);
            }
            self.detached_slices.push_back(job_queue);
        }
    }
}
