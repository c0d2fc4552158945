//! Mail: one queue for each actor, which every sender reaches by the same path.

mod addr;
mod admission;
mod any_mailbox;
#[cfg(feature = "async")]
mod awaited;
mod broadcast;
mod bypass;
mod erased;
mod expiry;
mod from_task;
mod group;
mod held;
mod mailbox;
mod members;
mod publishes;
mod receiver;
mod reply;
mod streamed;
mod usage;

use std::any::Any;
use std::sync::Arc;

pub use addr::Addr;
pub(crate) use any_mailbox::{AnyMailbox, AnyOutcome, BufferUsage, OutcomeSink};
pub use group::{Group, GroupConfig, GroupStats};
pub(crate) use mailbox::Mailbox;
use publishes::{ClosedMembers, Delivery};
pub(crate) use publishes::{Publishes, SectionState};
pub(crate) use receiver::{Receiver, Recheck, Run};
#[cfg(feature = "sim")]
pub(crate) use reply::Answer;
pub use reply::Reply;
pub(crate) use reply::{Notice, Value, fail_dropped_with, unpack};
pub use streamed::{Answers, StreamReply};
pub(crate) use usage::{UsageReport, evict};

use crate::arena::Id;
use crate::driver::Time;
use crate::error::{Exit, Refused};

use crate::pressure::{Origin, PauseGuard, SendContext};

/// What became of a message that was not refused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admission {
    Queued,
    /// Under [`SlowMember::Drop`](crate::SlowMember::Drop). The actor is told.
    Dropped,
}

/// One entry of a mailbox. All but `Message` are control, which is never refused or counted.
pub(crate) enum Item<M> {
    Message(M, u32),
    /// The origin of the messages that follow. A run from one origin needs only one.
    From(Origin),
    /// Comes before an ask to a supervised actor, and says when the asker gives up.
    Expires(Time),
    /// Comes right before an ask that was made in a span.
    Span(Box<tracing::Span>),
    /// Follows a message that was above the high watermark.
    PauseGuard(PauseGuard),
    Outcome(Id, Box<dyn AnyOutcome>),
    Stop(Exit),
    /// Everything that was accepted before this incarnation's close began has been handled.
    Drained(u8),
    ShuttingDown,
    ListenerDraining,
    /// This many messages were left out.
    Lagged(u64),
    /// A task waits to reach the actor after the mail before this.
    Task(Id),
}

/// Returns the bytes that a message will count as, when it has passed its adapters.
type Weigher<M> = Arc<dyn Fn(M) -> usize + Send + Sync>;

/// An adapter in front of a mailbox.
trait Sink<M>: Send + Sync {
    fn enqueue(&self, message: M, send: SendContext<'_>) -> Result<Admission, Refused<M>>;
    fn get_weigher(&self) -> Option<Weigher<M>>;
    fn mailbox(&self) -> &dyn AnyMailbox;
    fn to_mailbox(&self) -> Arc<dyn AnyMailbox>;
}

impl<M: Send + 'static> Item<M> {
    /// What to report if it is never handled.
    fn into_letter(self) -> Option<Box<dyn Any + Send>> {
        match self {
            Self::Message(message, _) => Some(Box::new(message)),
            Self::Outcome(_, outcome) => outcome.into_letter(),
            _ => None,
        }
    }
}
