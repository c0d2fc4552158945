//! hyper's `Executor` and `Timer`, on pinloop's tasks and clock.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::rt;
use pinloop::task;

/// Runs hyper's futures with [`task::spawn`], so they end with the current task's actor.
#[derive(Clone, Copy, Debug, Default)]
pub struct Executor;

/// Gives hyper the loop's clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timer;

struct Sleep(task::Sleep);

impl<F: Future + 'static> rt::Executor<F> for Executor {
    fn execute(&self, future: F) {
        task::spawn(async { drop(future.await) });
    }
}

impl rt::Timer for Timer {
    fn sleep(&self, span: Duration) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(Sleep(start_sleep(span)))
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(Sleep(task::sleep_until(deadline)))
    }

    fn now(&self) -> Instant {
        task::now()
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.0).poll(cx)
    }
}

impl rt::Sleep for Sleep {}

/// Like [`task::sleep`], but counts from this call and not from the first poll.
pub(super) fn start_sleep(duration: Duration) -> task::Sleep {
    task::now().checked_add(duration).map_or_else(|| task::sleep(duration), task::sleep_until)
}

/// Returns how much of `timeout` remains since `start`, or `None` if it has expired.
pub(super) fn get_remaining(start: Instant, timeout: Duration) -> Option<Duration> {
    let remaining = timeout.saturating_sub(task::now().saturating_duration_since(start));
    (!remaining.is_zero()).then_some(remaining)
}
