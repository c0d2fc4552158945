//! The cooperative budget, which makes a task yield even if all that it awaits is ready.
//!
//! Each poll of a task gets `POLL_BUDGET` units for pinloop's futures, and tokio's own budget for
//! tokio's.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use super::current;

pub(super) const POLL_BUDGET: u8 = 128;

/// Calls `operation` unless the budget is exhausted, and spends one unit if that is ready.
/// On tokio's executor it spends tokio's budget, so a call that blocks must not use it.
#[inline]
pub(crate) fn poll<T>(cx: &mut Context<'_>, operation: impl FnOnce(&Waker) -> Poll<T>) -> Poll<T> {
    let Some(budget) = current(|scope| scope.budget.get()) else {
        return poll_outside_task(cx, operation);
    };
    if budget == 0 {
        cx.waker().wake_by_ref();
        return Poll::Pending;
    }
    let result = operation(cx.waker());
    if result.is_ready() {
        current(|scope| scope.budget.set(budget - 1));
    }
    result
}

/// Spends one unit, and first yields if there is none.
pub(crate) async fn spend() {
    poll_fn(|cx| poll(cx, |_| Poll::Ready(()))).await;
}

fn poll_outside_task<T>(
    cx: &mut Context<'_>,
    operation: impl FnOnce(&Waker) -> Poll<T>,
) -> Poll<T> {
    #[cfg(feature = "tokio")]
    let unit = std::task::ready!(tokio::task::coop::poll_proceed(cx));
    let result = operation(cx.waker());
    #[cfg(feature = "tokio")]
    if result.is_ready() {
        unit.made_progress();
    }
    result
}

/// tokio grants a budget only to its own tasks and to `block_on`, which costs too much for each
/// poll. But dropping a `RestoreOnPending` resets the thread's budget to what it was when that
/// guard was made. So a loop takes one guard from a full budget, and renews it at each poll.
#[cfg(feature = "tokio")]
pub(crate) mod tokio_budget {
    use std::cell::Cell;
    use std::future::poll_fn;
    use std::pin::pin;
    use std::task::{Context, Poll};

    use tokio::runtime::{EnterGuard, Handle};
    use tokio::task::coop::{RestoreOnPending, poll_proceed, unconstrained};

    thread_local! {
        static FULL_BUDGET: Cell<Option<RestoreOnPending>> = const { Cell::new(None) };
    }

    /// Enters `tokio`, and gives its budget to the tasks that this thread polls.
    pub fn enter(tokio: &Handle) -> EnterGuard<'_> {
        FULL_BUDGET.set(Some(tokio.block_on(poll_fn(poll_proceed))));
        tokio.enter()
    }

    /// Calls `poll_task` with a full budget.
    #[inline]
    pub fn poll<T>(
        cx: &mut Context<'_>,
        poll_task: impl Fn(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let with_budget = poll_fn(|cx| {
            FULL_BUDGET.with(|full_budget| {
                if full_budget.take().is_some()
                    && let Poll::Ready(guard) = poll_proceed(cx)
                {
                    full_budget.set(Some(guard));
                }
            });
            poll_task(cx)
        });
        // This removes the budget again after the poll, so that callbacks have none.
        pin!(unconstrained(with_budget)).poll(cx)
    }
}
