//! Mailboxes and outcomes with their types erased, so that a loop can hold any of them.

use std::any::Any;
use std::sync::{Arc, Weak};

use super::{Admission, SectionState};
use crate::arena::Id;
use crate::driver::Time;
use crate::error::{Exit, Outcome, Timeout};
use crate::event_loop::Identity;
use crate::pressure::{Origin, SendContext};

/// A mailbox, for those who do not know its message type.
pub(crate) trait AnyMailbox: OutcomeSink {
    fn identity(&self) -> &Identity;
    fn queued(&self) -> usize;
    /// Its queued messages, and the publishes that may be on their way to it.
    fn count_in_flight(&self) -> usize;
    /// Refuses further mail, and reports what is queued as dead letters.
    fn close(&self);
    fn is_closed(&self) -> bool;
    fn has_ended(&self) -> bool;
    /// Whether it closed during a shutdown, in such a way that what it leaves behind is a loss.
    fn accounts_for_losses(&self) -> bool;
    fn was_stopped_by_shutdown(&self) -> bool;
    /// What would become of a message now. It counts one that would be dropped.
    fn admit(&self, send: SendContext<'_>) -> Outcome<Admission>;
    /// Whether `origin` has reached the hard limit, for a message with a weight of its own.
    fn is_at_weighed_limit(&self, origin: &Origin) -> bool;
    /// The origin of what a callback sends only if there is room.
    fn get_try_send_origin(&self, blocks_shutdown: bool) -> Origin;
    /// Adds a backlog, for the actor's reviews and a shutdown to find.
    fn add_backlog(&self, backlog: Weak<dyn Any + Send + Sync>);
    /// What its output and its backlogs have reported.
    fn get_usages(&self) -> Vec<BufferUsage>;
    /// Replaces the usage that was reported under `id`, and returns the new id.
    fn replace_usage(&self, id: Option<Id>, usage: BufferUsage) -> Option<Id>;
    /// If it is a client that has exchanged no byte: since when.
    fn silent_since(&self) -> Option<Time>;
    /// Ends the actor after the mail so far.
    fn stop(&self, exit: Exit);
    /// Ends the actor at once.
    fn abort(&self, exit: Exit);
    /// The same, with [`Exit::TimedOut`].
    fn time_out(&self, limit: Timeout);
    /// Tells a client that its listener is draining.
    fn drain(&self);
    /// Stops the actor, and takes no more mail from others. Returns false if it had been done.
    fn evict(&self) -> bool;
    fn report_gap(&self, missed_count: u64);
    /// Settles `id` with the actor's [`Exit`]. Returns an id for `unwatch` if it is still alive.
    fn watch(&self, watcher: Arc<dyn OutcomeSink>, id: Id) -> Option<Id>;
    fn unwatch(&self, watch: Id);
    /// Makes it a member of `section`. Returns an id for `delist` if it is still open.
    fn enlist(&self, section: &Arc<SectionState>) -> Option<Id>;
    fn delist(&self, listing: Id);
}

/// What an output or a backlog holds, for senders and for other threads.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct BufferUsage {
    /// The bytes that ending the actor would free.
    pub held_bytes: usize,
    /// If they wait for the peer: when that last made substantial progress.
    pub progress_at: Option<Time>,
    /// The bytes of its output above the high watermark, unless the peer is draining it.
    pub stalled_bytes: usize,
    /// Its shared bytes, if it is lagging.
    pub lag: usize,
    /// It misses the messages that may be dropped.
    pub is_dropping: bool,
}

/// Takes outcomes. The first for an id counts.
pub(crate) trait OutcomeSink: Send + Sync {
    fn settle(&self, id: Id, outcome: Box<dyn AnyOutcome>);

    /// Whether an outcome for `id` would come too late.
    fn has_given_up(&self, _id: Id) -> bool {
        false
    }
}

/// An outcome whose type only the request knows. A failure is boxed too, so that every outcome
/// travels in two registers.
pub(crate) trait AnyOutcome: Send {
    /// An `Option` of the value, or the [`Failure`].
    fn contents(&mut self) -> &mut dyn Any;
    fn into_letter(self: Box<Self>) -> Option<Box<dyn Any + Send>>;
    /// Drops it after its value has been taken, or keeps its allocation for reuse.
    fn recycle(self: Box<Self>) {}
}
