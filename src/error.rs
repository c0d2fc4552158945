//! What can go wrong: setting up ([`Error`]), a send or request ([`Failure`]), a frame
//! ([`CodecError`]), and an actor's whole life ([`Exit`]).

use std::ops::Deref;
use std::sync::Arc;
use std::{error, fmt, io};

/// The one result of an ask or a job.
#[doc(alias("Result", "AskResult", "JobResult"))]
pub type Outcome<T> = Result<T, Failure>;

/// A runtime, pool, listener or timer could not be set up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is invalid. The text names it.
    #[error("bad configuration: {0}")]
    Config(String),
    /// A socket could not be bound.
    #[error("cannot bind {address}: {source}")]
    Bind {
        /// The address as it was given.
        address: String,
        /// What the system said.
        source: io::Error,
    },
    /// The system refused a thread, a poller or a signal handler.
    #[error("the system refused a resource: {0}")]
    Io(#[from] io::Error),
    /// The runtime did not take the work.
    #[error(transparent)]
    Failed(#[from] Failure),
}

/// Why a send was refused, or why an ask or a job gave no value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[doc(alias("MailboxError", "JoinError", "RecvError"))]
pub enum Failure {
    /// The receiver has ended, or its runtime is shutting down. An ask that fails so was not handled.
    #[error("the receiver has ended or is shutting down")]
    Closed,
    /// The sender is paused and chose not to wait, or went on until it met a hard limit.
    #[error("the receiver is full")]
    Full,
    /// The pool's queue is full, and the pool answers busy instead of pausing.
    #[error("the pool is busy")]
    Busy,
    /// The timeout or deadline passed.
    #[error("timed out")]
    TimedOut,
    /// The ask was handled, and its [`Reply`](crate::Reply) was dropped without an answer.
    #[error("the request was dropped without an answer")]
    Unanswered,
    /// The job or the task panicked, with this text.
    #[error("the job panicked: {0:?}")]
    Panicked(Arc<str>),
    /// Something that the request depends on could not be had, such as a worker's state.
    #[error("unavailable: {0}")]
    Unavailable(Arc<str>),
    /// The call would block a loop. In a callback, use the [`Context`](crate::Context) form.
    #[error(
        "this call would block a loop: use `Addr::send` or `Context::ask`, or call it from a plain thread"
    )]
    WouldBlock,
    /// The [task](crate::Context::cancel_task) or the [ask](crate::Context::cancel_ask) was cancelled.
    #[error("cancelled")]
    Cancelled,
    /// The application's own error, from [`Failure::application`]. It is the `source()`.
    #[error("{0}")]
    Application(#[source] ApplicationError),
}

/// A shared error of any type. It derefs to that error, for `downcast_ref`, and equals only its
/// own clones.
#[derive(Clone, Debug)]
pub struct ApplicationError(Arc<dyn error::Error + Send + Sync>);

/// A send that was not accepted, with its message.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("send refused: {reason}")]
#[doc(alias("SendError", "TrySendError"))]
pub struct Refused<M> {
    /// The message, untouched.
    pub message: M,
    /// Why it was refused.
    pub reason: Failure,
}

/// Bytes that are not a frame, or a value that cannot become one.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CodecError {
    /// A frame is longer than the limit.
    #[error("frame longer than the limit of {limit} bytes")]
    TooLong {
        /// The longest frame allowed, in bytes.
        limit: usize,
    },
    /// The stream ended inside a frame. These are the bytes that had arrived.
    #[error("the stream ended {} bytes into a frame", .0.len())]
    Truncated(Arc<[u8]>),
    /// The protocol was broken in some other way.
    #[error(transparent)]
    Invalid(Arc<dyn error::Error + Send + Sync>),
}

/// Why an actor ended.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[doc(alias("StopReason", "CloseReason"))]
pub enum Exit {
    /// It was stopped or closed, by itself or through its address.
    #[error("stopped")]
    Stopped,
    /// It called [`Context::close_for`](crate::Context::close_for), with this reason.
    #[error("closed: {0}")]
    ClosedFor(&'static str),
    /// The peer ended the stream, and the connection then closed.
    #[error("closed by the peer")]
    PeerClosed,
    /// The runtime shut down.
    #[error("shut down")]
    Shutdown,
    /// It called [`Context::abort`](crate::Context::abort).
    #[error("aborted")]
    Aborted,
    /// It called [`Context::abort_for`](crate::Context::abort_for), with this reason.
    #[error("aborted: {0}")]
    AbortedFor(&'static str),
    /// Its constructor, a callback, a task, its codec or a stage panicked, with this text.
    #[error("panicked: {0:?}")]
    Panicked(Arc<str>),
    /// One of its [tasks](crate::Context::spawn) failed.
    #[error("a task failed: {0}")]
    Failed(Arc<Failure>),
    /// Its socket or a stage failed.
    #[error(transparent)]
    Io(Arc<io::Error>),
    /// Its codec refused the input or a write.
    #[error(transparent)]
    Codec(CodecError),
    /// For [`Limits::stall`](crate::Limits::stall), the peer read nothing or left a large frame
    /// unfinished.
    #[error("the peer stopped reading")]
    Stalled,
    /// Writes went on past the hard limit of [`Limits::output`](crate::Limits::output).
    #[error("writes went past the hard limit")]
    Overflow,
    /// It fell behind in a [`Group`](crate::Group), or behind a source that it shared with others.
    #[error("evicted for falling behind")]
    Evicted,
    /// The runtime was above its [memory budget](crate::Builder::memory_budget), and this client
    /// was among those that held most and had been inactive for longest.
    #[error("reset to keep the runtime within its memory budget")]
    OverBudget,
    /// A handshake, a codec's timeout, a drain or the shutdown ran past its deadline. Or a client that
    /// had never sent a byte was closed to make room for another. Or a connection was paused by a
    /// queue that could not move. The log and [`ListenerSnapshot::timeouts`](crate::ListenerSnapshot::timeouts)
    /// name the limit.
    #[error("timed out")]
    TimedOut,
}

/// The limit behind an [`Exit::TimedOut`].
#[derive(Clone, Copy, Debug, Default, thiserror::Error)]
pub(crate) enum Timeout {
    #[default]
    #[error("the peer sent no complete frame within `Codec::patience`")]
    Codec,
    #[error("the handshake took longer than `Limits::handshake`")]
    Handshake,
    #[error("`max_connections` was reached, and it had been silent for `Limits::handshake`")]
    Silent,
    #[error("its peer had hung up, and the queue that paused it was still for `Limits::stall`")]
    Hangup,
    #[error("it was on a wait-for cycle that was still for `Limits::stall`")]
    Deadlock,
    #[error("the deadline of `Listener::drain` passed")]
    Drain,
    #[error("its share of `Builder::shutdown_deadline` passed")]
    Shutdown,
}

impl Timeout {
    /// A short name to count it under.
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Codec => "codec_patience",
            Self::Handshake => "handshake",
            Self::Silent => "silent_at_max_connections",
            Self::Hangup => "stall_after_hangup",
            Self::Deadlock => "stall_on_cycle",
            Self::Drain => "drain_deadline",
            Self::Shutdown => "shutdown_deadline",
        }
    }
}

impl Exit {
    /// Whether the actor ended because it, its peer or the runtime chose to, with nothing lost.
    pub fn is_clean(&self) -> bool {
        matches!(self, Self::Stopped | Self::ClosedFor(_) | Self::PeerClosed | Self::Shutdown)
    }

    /// A short name to count it under: the application's reason, or else the variant's.
    pub fn name(&self) -> &'static str {
        match self {
            Self::ClosedFor(reason) | Self::AbortedFor(reason) => reason,
            Self::Stopped => "stopped",
            Self::PeerClosed => "peer_closed",
            Self::Shutdown => "shutdown",
            Self::Aborted => "aborted",
            Self::Panicked(_) => "panicked",
            Self::Failed(_) => "failed",
            Self::Io(_) => "io",
            Self::Codec(_) => "codec",
            Self::Stalled => "stalled",
            Self::Overflow => "overflow",
            Self::Evicted => "evicted",
            Self::OverBudget => "over_budget",
            Self::TimedOut => "timed_out",
        }
    }
}

impl CodecError {
    /// An [`Invalid`](Self::Invalid) error, from a text or another error.
    pub fn invalid(cause: impl Into<Box<dyn error::Error + Send + Sync>>) -> Self {
        Self::Invalid(cause.into().into())
    }
}

impl Failure {
    /// Wraps a text or an error in [`Application`](Self::Application). A `Failure` stays as it is.
    ///
    /// ```
    /// use std::{error::Error, num::ParseIntError};
    /// use pinloop::Failure;
    ///
    /// let failure = "x".parse::<u8>().map_err(Failure::application).unwrap_err();
    /// assert!(failure.source().unwrap().is::<ParseIntError>());
    /// ```
    pub fn application(error: impl Into<Box<dyn error::Error + Send + Sync>>) -> Self {
        match error.into().downcast() {
            Ok(failure) => *failure,
            Err(error) => Self::Application(ApplicationError(error.into())),
        }
    }

    pub(crate) fn refuse<M, T>(self, message: M) -> Result<T, Refused<M>> {
        Err(Refused { message, reason: self })
    }
}

impl Deref for ApplicationError {
    type Target = dyn error::Error + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl PartialEq for ApplicationError {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ApplicationError {}

impl fmt::Display for ApplicationError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Fails with the text unless a setting is `valid`.
pub(crate) fn require(valid: bool, problem: fmt::Arguments<'_>) -> Result<(), Error> {
    if valid { Ok(()) } else { Err(Error::Config(problem.to_string())) }
}

impl<M> fmt::Debug for Refused<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refused").field("reason", &self.reason).finish_non_exhaustive()
    }
}

impl<M> From<Refused<M>> for Error {
    fn from(refused: Refused<M>) -> Self {
        Self::Failed(refused.reason)
    }
}

impl<M> From<Refused<M>> for Failure {
    fn from(refused: Refused<M>) -> Self {
        refused.reason
    }
}

impl From<io::Error> for Exit {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}
