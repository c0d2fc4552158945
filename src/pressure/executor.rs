//! Notices a blocking call on a thread that is running tokio's tasks.

use std::cell::Cell;
use std::task::{Context, Poll, Waker};

use tokio::runtime::Handle;
use tokio::task::coop::poll_proceed;

/// Far more than the budget that tokio gives a task for one poll.
const BEYOND_BUDGET: usize = 1024;

thread_local! {
    static WARNED: Cell<bool> = const { Cell::new(false) };
}

/// Warns once for each thread. The call goes on, since refusing it would lose its message.
pub(super) fn warn_if_in_task() {
    if !WARNED.get() && Handle::try_current().is_ok() && has_budget() {
        WARNED.set(true);
        tracing::warn!(
            "a blocking call is parking a tokio executor: use `send_async`, `ask_async` or `spawn_blocking`"
        );
    }
}

/// That is all that tells async code from `spawn_blocking`, which has a handle and a task id too.
fn has_budget() -> bool {
    let mut cx = Context::from_waker(Waker::noop());
    // Dropping the first unit unspent puts the whole budget back.
    let Poll::Ready(_first) = poll_proceed(&mut cx) else { return true };
    (0..BEYOND_BUDGET).any(|_| poll_proceed(&mut cx).map(|unit| unit.made_progress()).is_pending())
}
