//! A pool whose workers are tokio tasks, and whose jobs are futures.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::runtime::Handle;
use tracing::Instrument;

use super::job::BoxedJob;
use super::worker::WorkerCore;
use super::{Job, PoolConfig, PoolShared};
use crate::driver::{Driver, Time};
use crate::error::{Error, Failure, Outcome};
use crate::panic;
use crate::pressure::{Entry, thread_context};
use crate::task::timeout;

/// A pool that runs futures on a tokio runtime, from
/// [`Loops::tokio_pool`](crate::Loops::tokio_pool).
///
/// Its jobs have the order, bounds, backpressure and panic handling of any other [`Job`].
/// A [deadline](Job::deadline) also drops a future that has begun.
///
/// ```
/// use pinloop::{PoolConfig, Runtime};
///
/// let tokio = tokio::runtime::Builder::new_current_thread().build()?;
/// let runtime = Runtime::new()?;
/// let queries = runtime.tokio_pool(PoolConfig::new("queries", 64), tokio.handle())?;
/// // In a callback: `cx.offload(job)`.
/// let job = queries.job(async { 6 * 7 });
/// # Ok::<(), pinloop::Error>(())
/// ```
#[derive(Clone)]
pub struct TokioPool(pub(crate) Arc<PoolShared>);

impl TokioPool {
    pub(crate) fn start(
        config: PoolConfig,
        driver: &dyn Driver,
        tokio: &Handle,
    ) -> Result<Arc<PoolShared>, Error> {
        let pool = Arc::new(PoolShared::new(config, driver.clock())?);
        for _ in 0..pool.config.workers {
            tokio.spawn(TaskWorker { core: WorkerCore::new(pool.clone()), job: None }.run());
        }
        Ok(pool)
    }

    /// A job for this pool, to pass to [`Context::offload`](crate::Context::offload).
    pub fn job<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> Job<T> {
        let mut future = Box::pin(work.in_current_span());
        Job::from_poll_fn(Some(self.0.clone()), move |_, cx| future.as_mut().poll(cx))
    }
}

impl fmt::Debug for TokioPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TokioPool").field(&self.0.config.name).finish()
    }
}

/// tokio may drop a task at any await, so its job is kept where `drop` finds it.
struct TaskWorker {
    core: WorkerCore,
    job: Option<BoxedJob>,
}

impl TaskWorker {
    async fn run(mut self) {
        while let Some(job) = poll_fn(|cx| self.core.poll_job(cx.waker())).await {
            let time_left = match self.job.insert(job).header().deadline {
                Time::NEVER => Duration::MAX,
                deadline => deadline - self.core.pool.meter.clock.now(),
            };
            let result = timeout(time_left, poll_fn(|cx| self.poll_future(cx))).await.flatten();
            self.finish(result);
            // Futures that are always ready must not keep the thread from other tasks.
            tokio::task::coop::consume_budget().await;
        }
    }

    fn poll_future(&mut self, cx: &mut Context<'_>) -> Poll<Outcome<()>> {
        let Some(job) = &mut self.job else { return Poll::Ready(Ok(())) };
        let _scope = thread_context::scope(Entry::Inside);
        self.core.enter_origin(job);
        let could_block = thread_context::allow_blocking(false);
        let polled = panic::catch(|| job.poll(&mut (), cx));
        thread_context::allow_blocking(could_block);
        polled.map_or_else(|panic| Poll::Ready(Err(Failure::Panicked(panic))), |poll| poll.map(Ok))
    }

    fn finish(&mut self, result: Outcome<()>) {
        if let Some(job) = self.job.take() {
            self.core.finish(job, result);
        }
    }
}

impl Drop for TaskWorker {
    fn drop(&mut self) {
        self.core.pool.close();
        self.finish(Err(Failure::Closed));
        // Ends its slice, which fails the jobs that are left in it.
        let _ = self.core.poll_job(Waker::noop());
    }
}
