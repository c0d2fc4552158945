//! A job and its options.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::PoolShared;
use crate::arena::Id;
use crate::driver::Time;
use crate::mail::{AnyOutcome, Value};
use crate::pressure::{Origin, PauseGuard};
use crate::span;

/// A loop keeps up to this many finished jobs for reuse, each of up to `MAX_SPARE_SIZE` bytes.
const MAX_SPARE_JOBS: usize = 1024;
const MAX_SPARE_SIZE: usize = 256;

thread_local! {
    /// A pipeline has far more jobs in flight than the allocator's own per-thread cache holds.
    static SPARE_JOBS: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
}

/// Work for a pool that gives a `T`.
///
/// [`Context::offload`](crate::Context::offload) takes a plain closure. Make a `Job` to set
/// options, or get one from [`Pool::job`](crate::Pool::job) to choose the pool.
///
/// ```
/// use std::time::Duration;
/// use pinloop::{Job, Order};
///
/// let job = Job::new(|| 6 * 7).order(Order::Parallel).deadline(Duration::from_secs(1));
/// ```
#[must_use = "a job runs only when it is passed to `Context::offload`"]
pub struct Job<T> {
    pub(crate) work: BoxedJob,
    /// `None` is the runtime's own pool.
    pub(crate) pool: Option<Arc<PoolShared>>,
    pub(crate) order: Option<Order>,
    pub(crate) deadline: Option<Duration>,
    pub(crate) weight: Option<usize>,
    output: PhantomData<fn() -> T>,
}

/// How a [`Job`] relates to the other jobs of its actor. Different actors' jobs always run
/// in parallel, and a connection's replies keep their order in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// It runs after the actor's earlier serial jobs on the same pool, and its outcome comes
    /// in order. This is the default because pipelined commands have side effects.
    #[default]
    Serial,
    /// It runs as soon as a worker is free, and its outcome comes in order.
    Parallel,
    /// It runs as soon as a worker is free, and its outcome comes when it is ready.
    Unordered,
}

/// What a pool knows of a job that it has admitted.
pub(crate) struct JobHeader {
    pub id: Id,
    /// `None` is the job queue's.
    pub origin: Option<Origin>,
    pub weight: u32,
    pub queued_at: Time,
    pub deadline: Time,
    pub cancel_on_stop: bool,
    pub pause_guard: Option<PauseGuard>,
}

/// One allocation carries the closure and its header out, and its value back.
pub(crate) type BoxedJob = Box<dyn Work>;

pub(crate) trait Work: AnyOutcome {
    fn header(&mut self) -> &mut JobHeader;
    /// `state` is the worker's. Only a job of a tokio pool can be pending.
    fn poll(&mut self, state: &mut dyn Any, cx: &mut Context<'_>) -> Poll<()>;
}

struct Call<F, T> {
    header: JobHeader,
    work: Option<F>,
    value: Value<T>,
}

impl<T: Send + 'static> Job<T> {
    /// A job for the runtime's own pool.
    pub fn new(work: impl FnOnce() -> T + Send + 'static) -> Self {
        Self::from_closure(None, |_| work())
    }

    #[inline]
    pub(super) fn from_closure(
        pool: Option<Arc<PoolShared>>,
        work: impl FnOnce(&mut dyn Any) -> T + Send + 'static,
    ) -> Self {
        let (mut work, span) = (Some(work), span::current());
        Self::from_poll_fn(pool, move |state, _| {
            let _entered = span.as_ref().map(|span| span.enter());
            work.take().map_or(Poll::Pending, |work| Poll::Ready(work(state)))
        })
    }

    #[inline]
    pub(super) fn from_poll_fn<F>(pool: Option<Arc<PoolShared>>, poll: F) -> Self
    where
        F: FnMut(&mut dyn Any, &mut Context<'_>) -> Poll<T> + Send + 'static,
    {
        let call = Call { header: JobHeader::default(), work: Some(poll), value: Value(None) };
        let spare = SPARE_JOBS.try_with(|spares| spares.borrow_mut().pop()).ok().flatten();
        let work = match spare.and_then(|spare| spare.downcast::<Call<F, T>>().ok()) {
            Some(mut spare) => {
                *spare = call;
                spare
            }
            None => Box::new(call),
        };
        Self { work, pool, order: None, deadline: None, weight: None, output: PhantomData }
    }

    /// Sets how it relates to the actor's other jobs.
    pub fn order(self, order: Order) -> Self {
        Self { order: Some(order), ..self }
    }

    /// Makes the outcome [`Failure::TimedOut`](crate::Failure::TimedOut) after this long.
    /// If the job has not begun by then it never runs. If it has, its value is a dead letter.
    pub fn deadline(self, after: Duration) -> Self {
        Self { deadline: Some(after), ..self }
    }

    /// Counts it as `bytes` against every limit, instead of the size of the frame that caused it.
    pub fn weight(self, bytes: usize) -> Self {
        Self { weight: Some(bytes), ..self }
    }

    /// Skips it if its actor ends before it begins. By default it runs, since it may be a save.
    pub fn cancel_on_stop(mut self) -> Self {
        self.work.header().cancel_on_stop = true;
        self
    }
}

impl<T: Send + 'static, F: FnOnce() -> T + Send + 'static> From<F> for Job<T> {
    fn from(work: F) -> Self {
        Self::new(work)
    }
}

impl Default for JobHeader {
    #[inline]
    fn default() -> Self {
        Self {
            id: Id::default(),
            origin: None,
            weight: 0,
            queued_at: Time::NEVER,
            deadline: Time::NEVER,
            cancel_on_stop: false,
            pause_guard: None,
        }
    }
}

impl<T> fmt::Debug for Job<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("order", &self.order).finish_non_exhaustive()
    }
}

impl<T: Send + 'static, F> Work for Call<F, T>
where
    F: FnMut(&mut dyn Any, &mut Context<'_>) -> Poll<T> + Send + 'static,
{
    fn header(&mut self) -> &mut JobHeader {
        &mut self.header
    }

    fn poll(&mut self, state: &mut dyn Any, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(work) = &mut self.work {
            self.value.0 = Some(ready!(work(state, cx)));
            // Here and not on the loop, because a future's destructor may need tokio.
            self.work = None;
        }
        Poll::Ready(())
    }
}

impl<T: Send + 'static, F: Send + 'static> AnyOutcome for Call<F, T> {
    fn contents(&mut self) -> &mut dyn Any {
        self.value.contents()
    }

    fn into_letter(self: Box<Self>) -> Option<Box<dyn Any + Send>> {
        Box::new(self.value).into_letter()
    }

    fn recycle(mut self: Box<Self>) {
        self.header.origin = None;
        let _ = SPARE_JOBS.try_with(|spares| {
            let mut spares = spares.borrow_mut();
            if size_of::<Self>() <= MAX_SPARE_SIZE && spares.len() < MAX_SPARE_JOBS {
                spares.push(self);
            }
        });
    }
}

pub(super) fn free_spare_jobs() {
    let _ = SPARE_JOBS.try_with(RefCell::take);
}
