//! Who lives on a loop. Other threads can read it even while the loop is blocked.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{DeadLetter, LoopHandle, Wake};
use crate::arena::{Arena, Id};
use crate::limits::Limits;
use crate::mail::AnyMailbox;
use crate::panic;
use crate::pressure::{Consumer, Kind, Load, Origin, Pause, QueueInfo, Reason, WaiterKey};
use crate::shutdown::get_spawn_epoch;
use crate::sync::Lock;

/// Identifies an actor within its process, for life and across restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ActorId {
    loop_handle: u32,
    key: Id,
}

/// What never changes about an actor.
pub(crate) struct Identity {
    pub loop_handle: Arc<LoopHandle>,
    pub key: Id,
    /// From the low bits up: the index of its type's name, its role, and its spawn epoch.
    descriptor: u64,
    pub limits: Arc<Limits>,
    /// The origin of what it produces by itself.
    pub own: Origin,
    /// The origin of what its socket reads.
    pub input: Option<Origin>,
    /// The origin of what async code sends it, from the first such send.
    #[cfg(feature = "async")]
    pub async_origin: once_cell::race::OnceBox<Origin>,
}

/// An actor's place between the outside and the inside of a runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Listener,
    /// An accepted connection.
    Client,
    /// An actor with no stream.
    Plain,
    Outbound,
    /// A loop's own actor, which serves the others until the loop ends.
    Internal,
}

#[derive(Default)]
pub(crate) struct ActorTable {
    mailboxes: Lock<Arena<Arc<dyn AnyMailbox>>>,
    len: AtomicUsize,
}

impl ActorTable {
    pub fn insert<M: AnyMailbox + 'static>(&self, create: impl FnOnce(Id) -> M) -> Arc<M> {
        let mut mailboxes = self.mailboxes.lock();
        let mailbox = Arc::new(create(mailboxes.next_id()));
        mailboxes.insert(mailbox.clone());
        self.len.store(mailboxes.len(), Ordering::Relaxed);
        mailbox
    }

    pub fn remove(&self, key: Id) {
        let mut mailboxes = self.mailboxes.lock();
        mailboxes.remove(key);
        self.len.store(mailboxes.len(), Ordering::Relaxed);
    }

    pub fn len(&self) -> usize {
        self.len.load(Ordering::Relaxed)
    }

    pub fn mailboxes(&self) -> Vec<Arc<dyn AnyMailbox>> {
        self.mailboxes.lock().values().cloned().collect()
    }

    /// The serial of the next key. It wraps.
    pub fn get_spawn_count(&self) -> u32 {
        self.mailboxes.lock().next_id().serial
    }
}

impl Identity {
    /// The key is filled in when its mailbox enters the table.
    pub fn new(
        loop_handle: &Arc<LoopHandle>,
        name: &'static str,
        is_internal: bool,
        limits: &Arc<Limits>,
        input: Option<Origin>,
    ) -> Self {
        let role = match input.as_ref().map(Origin::kind) {
            Some(Kind::Listener) => Role::Listener,
            Some(Kind::Client) => Role::Client,
            Some(Kind::Outbound) => Role::Outbound,
            _ if is_internal => Role::Internal,
            _ => Role::Plain,
        };
        let epoch = if role == Role::Plain { get_spawn_epoch(name) } else { 0 };
        Self {
            loop_handle: loop_handle.clone(),
            key: Id::default(),
            descriptor: epoch << 24
                | (role as u64) << 16
                | u64::from(loop_handle.stats.intern(name)),
            limits: limits.clone(),
            own: Origin::beside(input.as_ref()),
            input,
            #[cfg(feature = "async")]
            async_origin: Default::default(),
        }
    }

    #[inline]
    pub fn get_name_index(&self) -> u16 {
        self.descriptor as u16
    }

    pub fn get_name(&self) -> &'static str {
        self.loop_handle.stats.get_name(self.get_name_index())
    }

    pub fn get_spawn_epoch(&self) -> u64 {
        self.descriptor >> 24
    }

    #[inline]
    pub fn wake(&self, wake: Wake) {
        self.loop_handle.wake(self.key, wake);
    }
    pub fn id(&self) -> ActorId {
        ActorId { loop_handle: self.loop_handle.number, key: self.key }
    }

    #[inline]
    pub fn role(&self) -> Role {
        match (self.descriptor >> 16) as u8 {
            0 => Role::Listener,
            1 => Role::Client,
            2 => Role::Plain,
            3 => Role::Outbound,
            _ => Role::Internal,
        }
    }

    pub fn queue_info(&self, reason: Reason) -> QueueInfo {
        QueueInfo::new(
            reason,
            self.get_name(),
            Some((self.loop_handle.name.clone(), self.key.slot)),
            &self.loop_handle.meter,
        )
    }

    /// The origin of what its socket reads, or its own if it has none.
    #[inline]
    pub fn origin(&self) -> &Origin {
        self.input.as_ref().unwrap_or(&self.own)
    }

    #[inline]
    pub fn get_connection_input(&self) -> Option<&Origin> {
        self.input.as_ref().filter(|input| input.is_connection())
    }

    pub fn origins(&self) -> impl Iterator<Item = &Origin> {
        self.input.iter().chain([&self.own])
    }

    /// Unique while the actor has not ended.
    #[inline]
    pub fn get_address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Describes one of its queues to a slow-consumer policy.
    pub fn create_consumer(
        &self,
        is_client: bool,
        high_watermark: Load,
        own_allowance: Load,
    ) -> Consumer {
        let (input, own, limits) = (self.origin().clone(), self.own.clone(), self.limits.clone());
        Consumer { input, own, limits, is_client, high_watermark, own_allowance }
    }

    /// Has `origin` send it `wake` when it resumes. Returns false if that is not paused.
    pub fn wake_on_resume(&self, origin: &Origin, wake: Wake) -> bool {
        let key = match wake {
            Wake::Socket => WaiterKey::Socket,
            _ => WaiterKey::Actor(self.loop_handle.number, self.key.into()),
        };
        origin.add_waiter(key, || self.loop_handle.waker(self.key, wake))
    }

    pub fn pauses(&self) -> Vec<Pause> {
        self.origins().flat_map(Origin::pauses).collect()
    }

    #[cold]
    pub fn dead_letter(&self, message: Box<dyn Any + Send>) {
        tracing::debug!(actor = self.get_name(), "dead letter");
        self.loop_handle.stats.dead_letters.add_shared(1);
        let letter = DeadLetter { actor: self.id(), name: self.get_name(), message };
        match &self.loop_handle.observer {
            Some(observer) => panic::log("the dead letter observer", || observer(letter)),
            None => panic::discard(letter),
        }
    }
}

impl std::fmt::Display for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({}/{})", self.get_name(), self.loop_handle.name, self.key.slot)
    }
}
