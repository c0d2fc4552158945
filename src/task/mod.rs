//! Sleeps, timeouts and spawning, for a future that runs as a task of an actor.
//!
//! A task starts with [`Context::spawn`](crate::Context::spawn). The functions here need no
//! handle, and their futures are `Send`, so they also serve code that a library calls, such as
//! an axum handler. They use the loop's clock, and so replay in the simulator.
//!
//! ```
//! use std::time::Duration;
//! use pinloop::{Outcome, task};
//!
//! async fn run_with_timeout<T>(work: impl Future<Output = T>) -> Outcome<T> {
//!     task::sleep(Duration::from_millis(10)).await;
//!     task::timeout(Duration::from_secs(1), work).await
//! }
//! ```

pub(crate) mod coop;
mod future;
mod scope;
mod sleep;
mod slot;
mod waker;

use std::future::poll_fn;
use std::task::Poll;
use std::time::Instant;

pub(crate) use future::ReusableFuture;
pub(crate) use scope::{Scope, current};
pub use sleep::{Sleep, sleep, sleep_until, timeout};
pub(crate) use slot::Slot;

const NO_TASK: &str = "this works only in a pinloop task: start one with `Context::spawn`";

/// Runs `future` in the background, as another task of the current task's actor.
///
/// It is dropped when that actor ends, and a panic in it is only logged.
///
/// # Panics
/// Outside a task.
#[track_caller]
pub fn spawn(future: impl Future<Output = ()> + 'static) {
    current(|scope| scope.children.borrow_mut().push(Box::pin(future))).expect(NO_TASK);
}

/// Lets the rest of the loop's work run first.
pub async fn yield_now() {
    let mut yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// The time: in a task by its runtime's clock, and elsewhere by the system's.
pub fn now() -> Instant {
    current(|scope| scope.clock().instant()).unwrap_or_else(Instant::now)
}
