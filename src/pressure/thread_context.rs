//! The origin of whatever this thread is doing, so that a send needs no context.

use std::cell::{Cell, Ref, RefCell};
use std::mem::ManuallyDrop;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::{Entry, Kind, Origin, SendContext};
use crate::error::{Failure, Outcome};
use crate::spin::Spinner;

/// A blocked loop wakes nobody, so a waiting thread polls this often for a shutdown.
const POLL_PERIOD: Duration = Duration::from_millis(100);

thread_local! {
    /// Every scope restores `origin`, and `PlainThread` clears `thread_origin`. So it needs no
/// destructor, and access needs no check.
    static CONTEXT: ManuallyDrop<ThreadContext> = const { ManuallyDrop::new(ThreadContext::new()) };
    static PLAIN_THREAD: PlainThread = PlainThread::new();
}

struct ThreadContext {
    origin: RefCell<Option<Origin>>,
    /// Used while `origin` is absent. No scope changes it.
    thread_origin: RefCell<Option<Origin>>,
    /// The id of `origin` in a callback or a job, and otherwise zero.
    origin_id: Cell<usize>,
    callback: Cell<CallbackState>,
    /// The address of the actor whose callback runs, or zero.
    actor: Cell<usize>,
    entry: Cell<Entry>,
    may_block: Cell<bool>,
    /// Work that a shutdown waits for has been entered.
    has_blocking_work: Cell<bool>,
}

/// Reset with one store for each callback.
#[derive(Clone, Copy)]
#[repr(align(8))]
struct CallbackState {
    weight: u32,
    recipients: Recipients,
}

/// How many other clients the running callback has sent to.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Recipients {
    None,
    One,
    /// One, and the actor's last callback that sent to a client was a broadcast.
    OneAfterBroadcast,
    Many,
}

/// A plain thread as a sender.
struct PlainThread {
    origin: Origin,
    control_origin: Origin,
    unparker: Arc<Unparker>,
    spinner: Cell<Spinner>,
}

struct Unparker {
    thread: Thread,
    /// Only a hint, to end a spin.
    is_woken: AtomicBool,
}

/// Restores the previous context when it is dropped.
pub(crate) struct Scope(ThreadContext);

impl ThreadContext {
    const fn new() -> Self {
        Self {
            origin: RefCell::new(None),
            thread_origin: RefCell::new(None),
            origin_id: Cell::new(0),
            callback: Cell::new(CallbackState { weight: 0, recipients: Recipients::None }),
            actor: Cell::new(0),
            entry: Cell::new(Entry::Thread),
            may_block: Cell::new(true),
            has_blocking_work: Cell::new(false),
        }
    }

    fn swap_with_current(&self) {
        CONTEXT.with(|current| {
            current.origin.swap(&self.origin);
            current.origin_id.swap(&self.origin_id);
            current.callback.swap(&self.callback);
            current.actor.swap(&self.actor);
            current.entry.swap(&self.entry);
        });
    }
}

/// Begins a scope in which sends are charged to whatever was last passed to [`enter`].
pub(crate) fn scope(entry: Entry) -> Scope {
    let context = ThreadContext { entry: Cell::new(entry), ..ThreadContext::new() };
    context.swap_with_current();
    Scope(context)
}

/// On a plain thread, begins a scope for a call to the runtime itself, such as a spawn. That has an
/// origin of its own, so it does not wait for the queues that the thread's messages have filled.
pub(crate) fn begin_control_scope() -> Option<Scope> {
    is_plain_thread().then(|| {
        let scope = scope(Entry::Thread);
        set_origin(with_plain_thread(|thread| thread.control_origin.clone()));
        scope
    })
}

/// Begins a callback or a job.
#[inline]
pub(crate) fn enter(origin: &Origin, weight: u32) {
    weigh(weight);
    // Runs of one origin are the common case, and a clone is an atomic operation.
    if CONTEXT.with(|context| context.origin_id.get()) != origin.id() {
        set_origin(origin.clone());
    }
}

/// Changes the origin of the running callback.
pub(crate) fn set_origin(origin: Origin) {
    CONTEXT.with(|context| {
        context.origin_id.set(if context.entry.get() == Entry::Inside { origin.id() } else { 0 });
        context.has_blocking_work.update(|has_work| has_work | origin.blocks_shutdown());
        context.origin.replace(Some(origin));
    });
}

/// Begins a callback that has the origin of the last one.
#[inline]
pub(crate) fn weigh(weight: u32) {
    let callback = CallbackState { weight, recipients: Recipients::None };
    CONTEXT.with(|context| context.callback.set(callback));
}

#[inline]
pub(crate) fn set_actor(address: usize) {
    CONTEXT.with(|context| context.actor.set(address));
}

/// Returns the address of the running actor or zero, and whom its callback has sent to.
#[inline]
pub(crate) fn get_recipients() -> (usize, Recipients) {
    CONTEXT.with(|context| (context.actor.get(), context.callback.get().recipients))
}

pub(crate) fn set_recipients(recipients: Recipients) {
    CONTEXT.with(|context| context.callback.update(|state| CallbackState { recipients, ..state }));
}

/// Whether work that a shutdown waits for has been entered since the last call.
pub(crate) fn take_blocking_work() -> bool {
    CONTEXT.with(|context| {
        // So that the next callback counts, even if it has the origin of the last.
        context.origin_id.set(0);
        context.has_blocking_work.take()
    })
}

/// Returns the id of the current origin, or zero outside a callback or a job, and the weight.
#[inline]
pub(crate) fn get_origin_id_and_weight() -> (usize, u32) {
    CONTEXT.with(|context| (context.origin_id.get(), context.callback.get().weight))
}

/// Returns the id of this thread's own origin, if that is current and not paused.
#[inline(never)]
pub(crate) fn get_unpaused_thread_origin_id() -> Option<usize> {
    CONTEXT.with(|context| {
        let is_current = context.entry.get() == Entry::Thread && context.origin.borrow().is_none();
        let origin = context.thread_origin.borrow();
        origin.as_ref().filter(|origin| is_current && !origin.is_paused()).map(Origin::id)
    })
}

/// Calls `f` with what anything that this thread adds to a queue now is charged to.
#[inline]
pub(crate) fn with<R>(f: impl FnOnce(SendContext<'_>) -> R) -> R {
    CONTEXT.with(|context| {
        let installed =
            borrow_origin(&context.origin).or_else(|| borrow_origin(&context.thread_origin));
        let temporary;
        let origin = match &installed {
            Some(origin) => origin,
            None => {
                temporary = install_thread_origin(context);
                &temporary
            }
        };
        f(SendContext::new(origin, context.callback.get().weight, context.entry.get()))
    })
}

#[inline(always)]
fn borrow_origin(slot: &RefCell<Option<Origin>>) -> Option<Ref<'_, Origin>> {
    Ref::filter_map(slot.borrow(), Option::as_ref).ok()
}

/// Returns the origin of a plain thread, and caches it unless the thread is exiting.
#[cold]
fn install_thread_origin(context: &ThreadContext) -> Origin {
    let origin = with_plain_thread(|thread| thread.origin.clone());
    if !origin.has_ended() {
        context.thread_origin.replace(Some(origin.clone()));
    }
    origin
}

/// The same for a callback, which always has an origin.
#[inline(always)]
pub(crate) fn in_callback<R>(f: impl FnOnce(SendContext<'_>) -> R) -> R {
    CONTEXT.with(|context| {
        let origin = context.origin.borrow();
        let origin = origin.as_ref().expect("a callback is entered with an origin");
        f(SendContext::new(origin, context.callback.get().weight, context.entry.get()))
    })
}

/// Sets whether this thread may block, and returns the old setting.
pub(crate) fn allow_blocking(may_block: bool) -> bool {
    CONTEXT.with(|context| context.may_block.replace(may_block))
}

pub(crate) fn check_may_block() -> Outcome<()> {
    if CONTEXT.with(|context| context.may_block.get()) { Ok(()) } else { Err(Failure::WouldBlock) }
}

pub(crate) fn is_plain_thread() -> bool {
    CONTEXT.with(|context| context.entry.get()) == Entry::Thread
}

/// Parks this thread until `future` completes, for at most `timeout`.
pub(crate) fn block_on<T>(timeout: Duration, future: impl Future<Output = T>) -> Outcome<T> {
    check_may_block()?;
    #[cfg(feature = "tokio")]
    super::executor::warn_if_in_task();
    let (start, mut future) = (Instant::now(), pin!(future));
    with_plain_thread(|PlainThread { unparker, spinner, .. }| {
        let waker = Waker::from(unparker.clone());
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Ok(output);
            }
            let remaining = timeout.checked_sub(start.elapsed()).ok_or(Failure::TimedOut)?;
            let mut backoff = spinner.get();
            if !backoff.spin(|| unparker.is_woken.load(Ordering::Relaxed)) {
                thread::park_timeout(remaining.min(POLL_PERIOD));
            }
            spinner.set(backoff);
            unparker.is_woken.store(false, Ordering::Relaxed);
        }
    })
}

/// Works even in the destructor of another thread-local.
#[inline(never)]
fn with_plain_thread<R>(f: impl FnOnce(&PlainThread) -> R) -> R {
    match PLAIN_THREAD.try_with(|_| ()) {
        Ok(()) => PLAIN_THREAD.with(f),
        Err(_) => f(&PlainThread::new()),
    }
}

impl PlainThread {
    fn new() -> Self {
        Self {
            origin: Origin::new(Kind::Thread),
            control_origin: Origin::new(Kind::Thread),
            unparker: Arc::new(Unparker { thread: thread::current(), is_woken: false.into() }),
            spinner: Cell::default(),
        }
    }
}

impl Drop for PlainThread {
    fn drop(&mut self) {
        self.origin.end();
        self.control_origin.end();
        CONTEXT.with(|context| context.thread_origin.take());
    }
}

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Relaxed);
        self.thread.unpark();
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.0.swap_with_current();
    }
}
