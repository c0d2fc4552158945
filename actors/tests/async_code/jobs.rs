//! Actors run futures as jobs.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use pinloop::{
    Actor, Addr, Context, Failure, Job, Order, Outcome, PoolConfig, Reason, Runtime, Source,
    TokioPool,
};
use tokio::sync::{Semaphore, oneshot};

use crate::common::{TEST_TIMEOUT, wait_until};

/// Offloads what it is sent, and passes the outcomes on.
struct Runner(mpsc::Sender<Outcome<u32>>);

impl Actor for Runner {
    type Message = Job<u32>;

    fn message(&mut self, job: Job<u32>, cx: &mut Context<Self>) {
        cx.offload_then(job, |runner, outcome, _| _ = runner.0.send(outcome));
    }
}

struct Rig {
    pool: TokioPool,
    runner: Addr<Job<u32>>,
    outcomes: mpsc::Receiver<Outcome<u32>>,
    tokio: Option<tokio::runtime::Runtime>,
    runtime: Option<Runtime>,
}

impl Rig {
    fn new(workers: usize) -> Self {
        let mut tokio = tokio::runtime::Builder::new_multi_thread();
        let tokio = tokio.worker_threads(1).enable_time().build().unwrap();
        let runtime = Runtime::builder().loops(1).build().unwrap();
        let pool = runtime.tokio_pool(PoolConfig::new("futures", workers), tokio.handle()).unwrap();
        let (tell, outcomes) = mpsc::channel();
        let runner = runtime.spawn(|| Runner(tell)).unwrap();
        Self { pool, runner, outcomes, tokio: Some(tokio), runtime: Some(runtime) }
    }

    fn run(&self, order: Order, work: impl Future<Output = u32> + Send + 'static) {
        self.runner.send(self.pool.job(work).order(order)).unwrap();
    }

    fn next(&self) -> Outcome<u32> {
        self.outcomes.recv_timeout(TEST_TIMEOUT).unwrap()
    }
}

#[test]
fn serial_futures_never_overlap() {
    let (rig, only) = (Rig::new(8), Arc::new(Semaphore::new(1)));
    for number in 0..500 {
        let only = only.clone();
        rig.run(Order::Serial, async move {
            let _alone = only.try_acquire().unwrap();
            tokio::task::yield_now().await;
            number
        });
    }
    (0..500).for_each(|number| assert_eq!(rig.next(), Ok(number)));
}

#[test]
fn parallel_futures_overlap_and_report_in_order() {
    let (rig, (tell, told)) = (Rig::new(2), oneshot::channel());
    rig.run(Order::Parallel, async { told.await.unwrap() });
    rig.run(Order::Parallel, async { tell.send(1).map_or(0, |()| 2) });
    assert_eq!([rig.next(), rig.next()], [Ok(1), Ok(2)]);
}

#[test]
fn unordered_futures_report_when_ready() {
    let (rig, (tell, told)) = (Rig::new(2), oneshot::channel());
    rig.run(Order::Unordered, async { told.await.unwrap() });
    rig.run(Order::Unordered, async { 2 });
    assert_eq!(rig.next(), Ok(2));
    tell.send(1).unwrap();
    assert_eq!(rig.next(), Ok(1));
}

#[test]
fn a_panic_ends_its_job_alone() {
    let rig = Rig::new(1);
    rig.run(Order::Serial, async { panic!("no such table") });
    rig.run(Order::Serial, async { 1 });
    assert_eq!([rig.next(), rig.next()], [Err(Failure::Panicked("no such table".into())), Ok(1)]);
}

#[test]
fn a_future_past_its_deadline_never_starts() {
    let (rig, (tell, told)) = (Rig::new(1), oneshot::channel());
    let (ran, has_run) = mpsc::channel();
    rig.run(Order::Serial, async { told.await.unwrap() });
    let late = rig.pool.job(async move { ran.send(()).map_or(0, |()| 2) });
    rig.runner.send(late.order(Order::Unordered).deadline(Duration::from_millis(5))).unwrap();
    assert_eq!(rig.next(), Err(Failure::TimedOut));
    tell.send(1).unwrap();
    assert_eq!(rig.next(), Ok(1));
    assert_eq!(has_run.recv_timeout(TEST_TIMEOUT), Err(mpsc::RecvTimeoutError::Disconnected));
}

#[test]
fn a_deadline_drops_a_future_that_has_begun_and_frees_its_worker() {
    let (rig, (held, dropped)) = (Rig::new(1), mpsc::channel::<()>());
    let endless = rig.pool.job(async move {
        let _held = held;
        std::future::pending().await
    });
    rig.runner.send(endless.deadline(Duration::from_millis(200))).unwrap();
    rig.run(Order::Serial, async { 1 });
    assert_eq!([rig.next(), rig.next()], [Err(Failure::TimedOut), Ok(1)]);
    assert_eq!(dropped.recv_timeout(TEST_TIMEOUT), Err(mpsc::RecvTimeoutError::Disconnected));
}

#[test]
fn slow_futures_pause_their_origin_and_run_no_wider_than_the_pool() {
    let (rig, source) = (Rig::new(4), Source::new());
    let (gate, slots) = (Arc::new(Semaphore::new(0)), Arc::new(Semaphore::new(4)));
    for number in 0..200 {
        let (gate, slots) = (gate.clone(), slots.clone());
        let job = rig.pool.job(async move {
            let _slot = slots.try_acquire().unwrap();
            gate.acquire().await.map_or(number, |_| 0)
        });
        source.enter(|| rig.runner.send(job.order(Order::Parallel))).unwrap();
    }
    wait_until("the source is paused", || source.is_paused() && slots.available_permits() == 0);
    assert_eq!(source.pauses()[0].reason, Reason::Requests);
    gate.close();
    (0..200).for_each(|number| assert_eq!(rig.next(), Ok(number)));
    wait_until("the source resumes", || !source.is_paused());
}

#[test]
fn every_job_gets_an_outcome_when_tokio_ends_first() {
    let (mut rig, (begun, has_begun)) = (Rig::new(2), mpsc::channel());
    rig.run(Order::Serial, async move {
        begun.send(()).unwrap();
        std::future::pending().await
    });
    rig.run(Order::Serial, async { 1 });
    has_begun.recv_timeout(TEST_TIMEOUT).unwrap();
    drop(rig.tokio.take());
    rig.run(Order::Serial, async { 2 });
    (0..3).for_each(|_| assert_eq!(rig.next(), Err(Failure::Closed)));
    assert!(!rig.runtime.take().unwrap().shutdown().unwrap().timed_out);
}

#[test]
fn shutdown_waits_for_futures_and_lets_them_send() {
    let mut rig = Rig::new(1);
    let (runner, next) = (rig.runner.clone(), rig.pool.job(async { 2 }));
    rig.run(Order::Serial, async move {
        tokio::time::sleep(Duration::from_millis(50)).await;
        runner.send_async(next).await.map_or(0, |()| 1)
    });
    assert!(!rig.runtime.take().unwrap().shutdown().unwrap().timed_out);
    assert_eq!([rig.next(), rig.next()], [Ok(1), Ok(2)]);
}
