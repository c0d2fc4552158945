//! An origin that users own.

use std::fmt;
use std::task::{Context, Poll};
use std::time::Duration;

use super::{Entry, Kind, Origin, Pause, ResumeWaiter, thread_context};

/// An outside source of load that is not a thread, such as an async task or a remote sender.
///
/// What is sent inside [`enter`](Self::enter) is charged to the source. Any queue that this
/// work fills, however many hops away, pauses the source, and its owner holds back.
///
/// ```
/// # use pinloop::{Group, Source};
/// # let readers = Group::<u32>::new();
/// let source = Source::new();
/// if !source.is_paused() {
///     source.enter(|| readers.publish(7))?;
/// }
/// # Ok::<(), pinloop::Error>(())
/// ```
#[doc(alias("producer", "origin"))]
pub struct Source {
    origin: Origin,
    waiter: Option<ResumeWaiter>,
}

impl Source {
    /// A source that is not paused.
    pub fn new() -> Self {
        Self { origin: Origin::new(Kind::Producer), waiter: None }
    }

    /// Runs `f`, charging its sends to this source. A `send` inside it never waits.
    pub fn enter<R>(&self, f: impl FnOnce() -> R) -> R {
        self.enter_weighing(0, f)
    }

    /// Like [`enter`](Self::enter), but each send counts as `bytes` against every limit.
    pub fn enter_weighing<R>(&self, bytes: usize, f: impl FnOnce() -> R) -> R {
        let _scope = thread_context::scope(Entry::Source);
        thread_context::enter(&self.origin, super::weight(bytes));
        f()
    }

    /// Makes what it sends shared traffic. See [`Context::declare_shared`](crate::Context::declare_shared).
    pub fn declare_shared(&self) {
        self.origin.declare_shared();
    }

    /// Whether a full queue has asked this source to hold back.
    pub fn is_paused(&self) -> bool {
        self.origin.is_paused()
    }

    /// Ready when the source is not paused. Otherwise the task is woken when it resumes.
    pub fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.is_paused() {
            return Poll::Ready(());
        }
        self.waiter.get_or_insert_with(|| ResumeWaiter::new(&self.origin)).poll(cx.waker())
    }

    /// Why it is paused.
    pub fn pauses(&self) -> Vec<Pause> {
        self.origin.pauses()
    }
}

/// Runs `f`, in which no send or spawn waits for room. A plain thread waits afterwards instead.
///
/// Use it around a spawn that is made while holding something that a loop may wait for.
pub fn defer_backpressure<R>(f: impl FnOnce() -> R) -> R {
    let Some(scope) = thread_context::begin_control_scope() else { return f() };
    let origin = thread_context::with(|send| send.origin.clone());
    drop(scope);
    let scope = thread_context::scope(Entry::Source);
    thread_context::enter(&origin, 0);
    let result = f();
    drop(scope);
    if origin.is_paused() {
        // It fails only in the simulator, where nothing waits.
        let _ = thread_context::block_on(Duration::MAX, origin.wait_until_resumed(|| false));
    }
    result
}

impl Default for Source {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.origin.end();
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source").field("paused", &self.is_paused()).finish()
    }
}
