//! No worker sleeps while a slice waits, none sleeps through a close, and the pool's level is exact.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use loom::sync::Notify;
use loom::thread::{self, JoinHandle};

use super::{Bed, clock, model};
use crate::arena::Id;
use crate::driver::Time;
use crate::limits::Capacity;
use crate::mail::{AnyOutcome, OutcomeSink};
use crate::pool::{Job, JobQueue, PoolConfig, PoolShared, StagedJobs, WorkerCore};
use crate::pressure::{Entry, Kind, Origin, SendContext};
use crate::sync::Lock;

#[derive(Default)]
struct OutcomeCounter {
    count: Lock<usize>,
    changed: Notify,
}

impl OutcomeSink for OutcomeCounter {
    fn settle(&self, _: Id, _: Box<dyn AnyOutcome>) {
        *self.count.lock() += 1;
        self.changed.notify();
    }
}

fn spawn_worker(pool: &Arc<PoolShared>) -> JoinHandle<()> {
    let mut core = WorkerCore::new(pool.clone());
    thread::spawn(move || {
        let parker = Bed::default();
        loop {
            match core.poll_job(&parker.waker()) {
                Poll::Ready(Some(mut job)) => {
                    assert!(job.poll(&mut (), &mut Context::from_waker(Waker::noop())).is_ready());
                    core.finish(job, Ok(()));
                }
                Poll::Ready(None) => return,
                Poll::Pending => parker.sleep(),
            }
        }
    })
}

/// Submits each job in a turn of its own, to a pool whose high watermark is one job.
fn run_jobs(worker_count: usize, jobs: [Job<()>; 2], waits_before_close: bool) {
    let config = PoolConfig::new("pool", worker_count).queue(Capacity::items(0, 1));
    let pool = Arc::new(PoolShared::new(config, clock()).unwrap());
    let workers: Vec<_> = (0..worker_count).map(|_| spawn_worker(&pool)).collect();
    let (outcomes, origin) = (Arc::new(OutcomeCounter::default()), Origin::new(Kind::Producer));
    let job_queue =
        JobQueue::new(pool.clone(), outcomes.clone(), worker_count == 1, origin.clone());
    let mut staged_jobs = StagedJobs::default();
    for job in jobs {
        let send = SendContext::new(&origin, 0, Entry::Inside);
        staged_jobs.push(&job_queue, job.work, send, Time(0)).unwrap();
        staged_jobs.submit();
    }
    while waits_before_close && *outcomes.count.lock() < 2 {
        outcomes.changed.wait();
    }
    pool.close();
    for worker in workers {
        worker.join().unwrap();
    }
    assert_eq!((*outcomes.count.lock(), pool.queued(), origin.is_paused()), (2, 0, false));
}

#[test]
fn submit_races_with_worker_going_idle() {
    model(|| run_jobs(1, [Job::new(|| ()), Job::new(|| ())], true));
}

#[test]
fn close_races_with_worker_and_every_job_gets_an_outcome() {
    model(|| run_jobs(1, [Job::new(|| ()), Job::new(|| ())], false));
}

#[test]
fn blocked_job_does_not_keep_second_worker_asleep() {
    // Three threads have too many interleavings for the usual bound.
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(1);
    builder.check(|| {
        let (sender, receiver) = loom::sync::mpsc::channel();
        let blocked = Job::new(move || receiver.recv().unwrap());
        run_jobs(2, [blocked, Job::new(move || sender.send(()).unwrap())], true);
    });
}
