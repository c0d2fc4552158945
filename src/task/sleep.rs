//! Sleeps and timeouts.
//!
//! All the sleeps of a task share one timer, which is set for the earliest. When it fires, the task
//! is polled, and each sleep that is not over asks for it again. So a timeout that does not expire
//! allocates nothing and needs no cancelling.

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::waker::TaskWaker;
use super::{Scope, current};
use crate::driver::Time;
use crate::error::{Failure, Outcome};

/// The future of [`sleep`] and [`sleep_until`]. It never ends early.
///
/// In a task it uses the loop's clock. With the feature `async` it works on any other executor
/// too, by the system's clock.
///
/// # Panics
/// If it is polled outside a task without that feature.
#[must_use = "a sleep does nothing unless it is awaited"]
pub struct Sleep {
    end: End,
    /// The end on the loop's clock, from the first poll in a task.
    deadline: Option<Time>,
    /// Its entry among a task's sleepers. A combinator that has wakers of its own polls only
    /// the futures that used them, so the timer alone would not reach this one.
    registration: Option<(Arc<TaskWaker>, (Time, u64))>,
    /// It runs on a thread of its own, so it fires even if every loop is blocked.
    #[cfg(feature = "async")]
    fallback: Option<futures_timer::Delay>,
}

#[derive(Clone, Copy, Debug)]
enum End {
    After(Duration),
    At(Instant),
}

/// Waits for `span`, counted from the first poll.
pub fn sleep(span: Duration) -> Sleep {
    Sleep::new(End::After(span))
}

/// Waits until [`now`](super::now) has reached `deadline`.
pub fn sleep_until(deadline: Instant) -> Sleep {
    Sleep::new(End::At(deadline))
}

/// Awaits `future`, or drops it after `limit` and fails with [`Failure::TimedOut`].
///
/// # Panics
/// If it has to wait where a [`Sleep`] would panic.
pub async fn timeout<F: IntoFuture>(limit: Duration, future: F) -> Outcome<F::Output> {
    let (mut future, mut sleep) = (pin!(future.into_future()), sleep(limit));
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Ready(value) => Poll::Ready(Ok(value)),
        Poll::Pending => Pin::new(&mut sleep).poll(cx).map(|()| Err(Failure::TimedOut)),
    })
    .await
}

impl Sleep {
    #[inline]
    fn new(end: End) -> Self {
        Self {
            end,
            deadline: None,
            registration: None,
            #[cfg(feature = "async")]
            fallback: None,
        }
    }

    #[inline]
    fn poll_in_task(&mut self, scope: &Scope, waker: &Waker) -> Poll<()> {
        self.deregister();
        let clock = scope.clock();
        let deadline = match (self.deadline, self.end) {
            // Not at the first poll, so that a loop of short sleeps lets others run.
            (Some(due), _) if due <= scope.now.get() => return Poll::Ready(()),
            (Some(due), _) => due,
            (None, End::After(span)) => clock.now() + span,
            (None, End::At(instant)) => clock.time_of(instant),
        };
        self.deadline = Some(deadline);
        scope.wake_by(deadline);
        if let Some(waker) = scope.clone_foreign_waker(waker) {
            self.register(&scope.shared, deadline, waker);
        }
        Poll::Pending
    }

    #[cfg(feature = "async")]
    fn poll_outside(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let span = match self.end {
            End::After(span) => span,
            End::At(instant) => instant.saturating_duration_since(Instant::now()),
        };
        // `Delay` would overflow.
        if Instant::now().checked_add(span.saturating_mul(2)).is_none() {
            return Poll::Pending;
        }
        Pin::new(self.fallback.get_or_insert_with(|| futures_timer::Delay::new(span))).poll(cx)
    }

    #[cfg(not(feature = "async"))]
    fn poll_outside(&mut self, _: &mut Context<'_>) -> Poll<()> {
        panic!("{}", super::NO_TASK)
    }

    #[cold]
    fn register(&mut self, task: &Arc<TaskWaker>, deadline: Time, waker: Waker) {
        let mut sleepers = task.sleepers.lock();
        let last = sleepers.range((deadline, 0)..(deadline, u64::MAX)).next_back();
        let key = (deadline, last.map_or(0, |((_, number), _)| number + 1));
        sleepers.insert(key, waker);
        self.registration = Some((task.clone(), key));
    }

    #[inline]
    fn deregister(&mut self) {
        #[cold]
        fn remove((task, key): (Arc<TaskWaker>, (Time, u64))) {
            let waker = task.sleepers.lock().remove(&key);
            drop(waker);
        }
        if let Some(registration) = self.registration.take() {
            remove(registration);
        }
    }
}

impl Future for Sleep {
    type Output = ();

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        current(|scope| self.poll_in_task(scope, cx.waker()))
            .unwrap_or_else(|| self.poll_outside(cx))
    }
}

impl Drop for Sleep {
    #[inline]
    fn drop(&mut self) {
        self.deregister();
    }
}

impl fmt::Debug for Sleep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sleep").field(&self.end).finish()
    }
}
