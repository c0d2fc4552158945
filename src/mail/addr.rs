//! Addresses.

use std::fmt;
use std::future::poll_fn;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::mailbox::drop_unhandled;
use super::reply::{Answer, fail_dropped_with};
use super::{Admission, AnyMailbox, Mailbox, Reply, Sink, Weigher, broadcast};
use crate::arena::Id;
use crate::error::{Exit, Failure, Outcome, Refused};
use crate::event_loop::ActorId;
use crate::pressure::{self, Entry, OnFull, Pause, SendContext, thread_context};
use crate::span;

/// The address of an actor that takes `M`. It is cheap to clone and works from any thread.
///
/// If one send finishes before another begins, they are handled in that order. An actor lives
/// until it is stopped, whether or not any address is left.
///
/// ```
/// use std::time::Duration;
/// use pinloop::{Actor, Context, Reply, Runtime};
///
/// struct Doubler;
///
/// impl Actor for Doubler {
///     type Message = (u32, Reply<u32>);
///
///     fn message(&mut self, (number, reply): Self::Message, _: &mut Context<Self>) {
///         reply.send(number * 2);
///     }
/// }
///
/// let runtime = Runtime::new()?;
/// let doubler = runtime.spawn(|| Doubler)?;
/// assert_eq!(doubler.ask(Duration::from_secs(5), |reply| (21, reply))?, 42);
/// # Ok::<(), pinloop::Error>(())
/// ```
#[doc(alias("ActorRef", "Recipient", "Sender"))]
pub struct Addr<M>(Route<M>);

enum Route<M> {
    Direct(Arc<Mailbox<M>>),
    Adapted(Arc<dyn Sink<M>>),
}

impl<M: Send + 'static> Addr<M> {
    /// Sends a message.
    ///
    /// In a callback or a job it never waits: a full queue pauses the origin of the work in
    /// hand. On a plain thread, that thread is the origin, and waits while it is paused.
    #[inline(always)]
    #[doc(alias("do_send", "tell"))]
    pub fn send(&self, message: M) -> Result<(), Refused<M>> {
        self.try_enqueue::<false>(message).or_else(|message| self.deliver(message, None, None))
    }

    /// Sends a message whose answer is waited for until `timeout`.
    #[inline(always)]
    pub(crate) fn send_ask(&self, message: M, timeout: Duration) -> Result<(), Refused<M>> {
        let sent = match span::current() {
            None => self.try_enqueue::<true>(message),
            Some(_) => Err(message),
        };
        sent.or_else(|message| self.deliver(message, None, Some(timeout)))
    }

    /// Sends a message if there is room, and otherwise fails with [`Failure::Full`].
    ///
    /// In a callback or a job it never pauses the work in hand. It is refused while the mailbox is
    /// full, or a queue that earlier such messages have filled. Elsewhere it is refused while the
    /// sender is paused.
    pub fn try_send(&self, message: M) -> Result<(), Refused<M>> {
        thread_context::with(|send| {
            let origin = (!send.is_outside())
                .then(|| self.mailbox().get_try_send_origin(send.origin.blocks_shutdown()));
            let send = match &origin {
                Some(origin) => SendContext { origin, on_full: OnFull::Refuse, ..send },
                None => send,
            };
            match send.origin.is_paused() && !self.refuses(send) {
                true => Failure::Full.refuse(message),
                false => self.enqueue(message, send).map(drop),
            }
        })
    }

    /// Sends a message, waiting at most `timeout` while the sender is paused. Not for loops.
    pub fn send_timeout(&self, message: M, timeout: Duration) -> Result<(), Refused<M>> {
        self.deliver(message, Some(timeout), None)
    }

    /// Sends the message that `make` builds, and blocks until it is answered.
    /// An actor uses [`Context::ask`](crate::Context::ask) instead.
    pub fn ask<T: Send + 'static>(
        &self,
        timeout: Duration,
        make: impl FnOnce(Reply<T>) -> M,
    ) -> Outcome<T> {
        thread_context::check_may_block()?;
        let start = Instant::now();
        let answer = Answer::new(self.to_mailbox());
        // A job may be the very reason that its origin is paused.
        let wait = thread_context::is_plain_thread().then_some(timeout);
        self.deliver(make(Reply::new(answer.slot(), Id::default())), wait, Some(timeout))
            .map_err(|refused| refused.reason)?;
        let answered = poll_fn(|cx| answer.poll(cx.waker()));
        thread_context::block_on(timeout.saturating_sub(start.elapsed()), answered)?
    }

    /// Stops the actor once it has handled what was sent before. A connection closes gracefully.
    pub fn stop(&self) {
        self.mailbox().stop(Exit::Stopped);
    }

    /// Ends the actor as [`Context::abort`](crate::Context::abort) does, ahead of its mail, even
    /// while it connects or closes. It is not restarted.
    pub fn abort(&self) {
        self.mailbox().abort(Exit::Aborted);
    }

    /// Blocks until the actor has ended and its stop work is done, and says why it ended.
    /// An actor uses [`Context::watch`](crate::Context::watch) instead.
    pub fn join(&self, timeout: Duration) -> Outcome<Exit> {
        let answer = Answer::new(self.to_mailbox());
        let watch = self.mailbox().watch(answer.slot(), Id::default());
        let exit = thread_context::block_on(timeout, poll_fn(|cx| answer.poll(cx.waker())));
        if let Some(watch) = watch {
            self.mailbox().unwatch(watch);
        }
        exit?
    }

    /// Whether the actor has ended, or takes no more mail because it is about to.
    pub fn is_closed(&self) -> bool {
        self.mailbox().is_closed()
    }

    /// Whether the actor has ended, and the work that its `stopped` began is done.
    pub fn has_ended(&self) -> bool {
        self.mailbox().has_ended()
    }

    /// Why the actor's socket is not being read, or why it should not produce. Empty if neither
    /// is paused. It answers at once, even if the actor's loop is blocked.
    pub fn pauses(&self) -> Vec<Pause> {
        self.mailbox().identity().pauses()
    }

    /// An address of the same actor that takes another type. `convert` runs only for a message that
    /// is accepted: on the sender's thread, or for a publish on the actor's. If this address is
    /// [weighed](Self::weigh), a publisher runs it too, on a clone.
    #[must_use]
    pub fn map<N: Send + 'static>(
        &self,
        convert: impl Fn(N) -> M + Send + Sync + 'static,
    ) -> Addr<N> {
        let convert = Arc::new(convert);
        let weigher = self.get_weigher().map(|weigher| {
            let convert = convert.clone();
            Arc::new(move |message| weigher(convert(message))) as Weigher<N>
        });
        self.adapt(weigher, move |to, message, send| {
            match to.mailbox().admit(send) {
                Ok(Admission::Queued) => {}
                Ok(Admission::Dropped) => return Ok(drop_unhandled(message)),
                Err(failure) => return failure.refuse(message),
            }
            let on_full =
                if send.on_full == OnFull::ApplyPolicy { send.on_full } else { OnFull::Accept };
            to.enqueue(convert(message), SendContext { on_full, ..send }).or_else(|late| {
                fail_dropped_with(late.reason, || {
                    to.mailbox().identity().dead_letter(Box::new(late.message))
                });
                Ok(Admission::Queued)
            })
        })
    }

    /// An address of the same actor whose messages count as `bytes` against every limit.
    ///
    /// Otherwise a message weighs as much as the frame that caused it, or nothing.
    #[must_use]
    #[doc(alias = "MessageSizeEstimator")]
    pub fn weigh(&self, bytes: impl Fn(&M) -> usize + Send + Sync + 'static) -> Self {
        let bytes = Arc::new(bytes);
        let weigher = bytes.clone();
        self.adapt(Some(Arc::new(move |message| weigher(&message))), move |to, message, send| {
            let is_limited =
                !send.is_outside() && send.on_full == OnFull::Pause && send.origin.is_paused();
            if is_limited && to.mailbox().is_at_weighed_limit(send.origin) {
                return Failure::Full.refuse(message);
            }
            let weight = pressure::weight(bytes(&message));
            to.enqueue(message, SendContext { weight, ..send })
        })
    }

    pub(crate) fn new(mailbox: Arc<Mailbox<M>>) -> Self {
        Self(Route::Direct(mailbox))
    }

    #[inline(always)]
    fn try_enqueue<const IS_ASK: bool>(&self, message: M) -> Result<(), M> {
        // A send to a connection may be part of a broadcast, which `deliver` looks for.
        match self.direct().filter(|mailbox| mailbox.identity.input.is_none()) {
            Some(mailbox) => mailbox.try_enqueue::<IS_ASK>(message),
            None => Err(message),
        }
    }

    /// The mailbox, unless an adapter is in front of it.
    #[inline]
    pub(super) fn direct(&self) -> Option<&Mailbox<M>> {
        if let Route::Direct(mailbox) = &self.0 { Some(mailbox) } else { None }
    }

    #[inline(always)]
    pub(crate) fn enqueue(
        &self,
        message: M,
        send: SendContext<'_>,
    ) -> Result<Admission, Refused<M>> {
        match &self.0 {
            Route::Direct(mailbox) => mailbox.enqueue(message, send),
            Route::Adapted(adapter) => adapter.enqueue(message, send),
        }
    }

    /// Sends for the current thread. See [`wait_for_room`] for `max_wait`. An ask has a `timeout`.
    #[inline(never)]
    pub(crate) fn deliver(
        &self,
        message: M,
        max_wait: Option<Duration>,
        timeout: Option<Duration>,
    ) -> Result<(), Refused<M>> {
        thread_context::with(|send| match wait_for_room(send, max_wait, || self.refuses(send)) {
            Ok(()) => self.enqueue_from_caller(message, SendContext { timeout, ..send }),
            Err(failure) => failure.refuse(message),
        })
    }

    #[inline(always)]
    pub(super) fn enqueue_from_caller(
        &self,
        message: M,
        send: SendContext<'_>,
    ) -> Result<(), Refused<M>> {
        let identity = self.direct().map_or_else(|| self.mailbox().identity(), |it| &it.identity);
        let alias = broadcast::record_send(identity, send.origin);
        let origin = alias.as_ref().unwrap_or(send.origin);
        self.enqueue(message, SendContext { origin, ..send }).map(drop)
    }

    /// Whether `send` would fail with [`Failure::Closed`], however long it waited.
    pub(super) fn refuses(&self, send: SendContext<'_>) -> bool {
        self.is_closed()
            || send.is_outside()
                && self.mailbox().identity().loop_handle.shutdown.refuses_outside_send()
    }

    fn adapt<N: 'static>(
        &self,
        weigher: Option<Weigher<N>>,
        enqueue: impl Fn(&Self, N, SendContext<'_>) -> Result<Admission, Refused<N>>
        + Send
        + Sync
        + 'static,
    ) -> Addr<N> {
        Addr(Route::Adapted(Arc::new(Adapter { to: self.clone(), weigher, enqueue })))
    }

    /// The actor's id, which all its addresses share.
    pub fn id(&self) -> ActorId {
        self.mailbox().identity().id()
    }

    pub(super) fn get_weigher(&self) -> Option<Weigher<M>> {
        if let Route::Adapted(adapter) = &self.0 { adapter.get_weigher() } else { None }
    }

    #[inline]
    pub(crate) fn mailbox(&self) -> &dyn AnyMailbox {
        match &self.0 {
            Route::Direct(mailbox) => &**mailbox,
            Route::Adapted(adapter) => adapter.mailbox(),
        }
    }

    pub(crate) fn to_mailbox(&self) -> Arc<dyn AnyMailbox> {
        match &self.0 {
            Route::Direct(mailbox) => mailbox.clone(),
            Route::Adapted(adapter) => adapter.to_mailbox(),
        }
    }
}

/// Blocks while the origin of `send` is paused, for at most `max_wait`. With `None`, a plain thread
/// waits for as long as it takes, and any other sender not at all.
#[inline]
pub(super) fn wait_for_room(
    send: SendContext<'_>,
    max_wait: Option<Duration>,
    is_closed: impl Fn() -> bool,
) -> Outcome<()> {
    match max_wait {
        None if send.entry != Entry::Thread => return Ok(()),
        None => {}
        Some(_) => thread_context::check_may_block()?,
    }
    if !send.origin.is_paused() || is_closed() {
        return Ok(());
    }
    let resumed = send.origin.wait_until_resumed(is_closed);
    thread_context::block_on(max_wait.unwrap_or(Duration::MAX), resumed)
}

struct Adapter<M, N, F> {
    to: Addr<M>,
    weigher: Option<Weigher<N>>,
    enqueue: F,
}

impl<M: Send + 'static, N, F> Sink<N> for Adapter<M, N, F>
where
    F: Fn(&Addr<M>, N, SendContext<'_>) -> Result<Admission, Refused<N>> + Send + Sync,
{
    fn enqueue(&self, message: N, send: SendContext<'_>) -> Result<Admission, Refused<N>> {
        (self.enqueue)(&self.to, message, send)
    }

    fn get_weigher(&self) -> Option<Weigher<N>> {
        self.weigher.clone()
    }

    fn mailbox(&self) -> &dyn AnyMailbox {
        self.to.mailbox()
    }

    fn to_mailbox(&self) -> Arc<dyn AnyMailbox> {
        self.to.to_mailbox()
    }
}

impl<M> Clone for Addr<M> {
    fn clone(&self) -> Self {
        Self(match &self.0 {
            Route::Direct(mailbox) => Route::Direct(mailbox.clone()),
            Route::Adapted(adapter) => Route::Adapted(adapter.clone()),
        })
    }
}

impl<M: Send + 'static> PartialEq for Addr<M> {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl<M: Send + 'static> Eq for Addr<M> {}

impl<M: Send + 'static> Hash for Addr<M> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl<M: Send + 'static> fmt::Debug for Addr<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Addr({})", self.mailbox().identity())
    }
}
