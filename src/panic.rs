//! Stops a panic in users' code from reaching the loop or the worker that called it.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// Runs `f`, and turns a panic into its text.
#[inline(always)]
pub(crate) fn catch<R>(f: impl FnOnce() -> R) -> Result<R, Arc<str>> {
    catch_unwind(AssertUnwindSafe(f)).map_err(describe)
}

/// Runs `f` where nobody waits for a result, so a panic can only be logged.
pub(crate) fn log(what: &'static str, f: impl FnOnce()) {
    if let Err(panic) = catch(f) {
        tracing::error!(?panic, "{what} panicked");
    }
}

/// Drops a value that may hold users' destructors.
pub(crate) fn discard<T>(value: T) {
    log("a destructor", || drop(value));
}

#[cold]
fn describe(payload: Box<dyn Any + Send>) -> Arc<str> {
    let text = payload.downcast_ref::<&str>().copied();
    let text = text.or(payload.downcast_ref::<String>().map(String::as_str));
    let text = text.unwrap_or("a value that is not text").into();
    // The payload's own destructor may panic, with another such payload.
    if let Err(again) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        std::mem::forget(again);
    }
    text
}
