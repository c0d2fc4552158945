//! An origin: the source whose input began a chain of work, and whether it is paused.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::task::Waker;

use once_cell::race::OnceBox;

use super::paused::PauseEntry;
use super::{GroupPolicy, Load, Pause, QueueInfo, Reason, WaiterKey};
use crate::driver::Time;
use crate::sync::Lock;
use crate::sync::atomic::{AtomicU8, AtomicU32, AtomicUsize, Ordering};

/// How many of the connections that an origin's mail has reached are recorded.
const MAX_REACHED_CONNECTIONS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// What an accepted connection reads.
    Client,
    /// What an outbound connection reads.
    Outbound,
    /// What a listener accepts.
    Listener,
    /// What a UDP socket reads.
    Datagrams,
    /// A plain thread or async code, whose sends wait while it is paused.
    Thread,
    /// An actor or a `Source`, which may go on while it is paused.
    Producer,
}

/// How work came about. A tag is inherited by all the work that follows from it.
#[derive(Clone, Copy)]
pub(crate) enum Tag {
    /// It passed through an actor that called `declare_shared`.
    Shared = 1,
    /// It is one copy of a publish, or of a broadcast by hand.
    FanOut = 2,
    /// A timer began it.
    Timer = 4,
    /// A shutdown counts its loss, whatever began it.
    Accounted = 8,
    /// A shutdown waits for it, whatever began it.
    Awaited = 16,
    /// It came from outside during a shutdown, which counts its loss but does not wait for it.
    Late = Self::Timer as isize | Self::Accounted as isize,
}

const TAG_MASK: u8 = 31;
const IS_ALIAS: u8 = 32;
const HAS_ENDED: u8 = 64;
const IS_DEADLOCKED: u8 = 128;

/// An *alias* is another origin's work with [`Tag`]s added. Pausing it pauses that origin, its
/// *source*. So a queued item needs one word for its origin, its tags and its group.
#[derive(Clone)]
pub(crate) struct Origin(Arc<OriginState>);

struct OriginState {
    /// The kind of the source.
    kind: Kind,
    flags: AtomicU8,
    /// The number of active pause entries. Written under `pauses`, so that no waiter misses zero.
    pause_count: AtomicU32,
    /// An alias's source, or a client's listener.
    parent: Option<Origin>,
    details: OnceBox<Details>,
}

/// Allocated on first use.
#[derive(Default)]
struct Details {
    pauses: Lock<Pauses>,
    /// The inputs of the connections that its mail has reached, most recent last.
    reached: Lock<VecDeque<Weak<OriginState>>>,
    /// The id of the last of those.
    last_reached: AtomicUsize,
    group: Option<Arc<GroupPolicy>>,
}

#[derive(Default)]
struct Pauses {
    entries: Vec<Weak<PauseEntry>>,
    waiters: BTreeMap<WaiterKey, Waker>,
}

impl Origin {
    pub fn new(kind: Kind) -> Self {
        Self::from_parts(kind, 0, None)
    }

    /// The input of a connection that this listener has accepted.
    pub fn client(&self) -> Self {
        Self::from_parts(Kind::Client, 0, Some(self.clone()))
    }

    /// The origin of what an actor with this `input` produces by itself.
    pub fn beside(input: Option<&Origin>) -> Self {
        Self::from_parts(Kind::Producer, 0, input.and_then(Self::listener).cloned())
    }

    /// Returns a new alias, with `tag` added.
    pub fn with_tag(&self, tag: Tag) -> Self {
        self.create_alias(tag as u8, self.group())
    }

    /// Returns itself if its work is shared traffic, and otherwise an alias whose work is.
    pub fn to_shared(&self) -> Self {
        if self.is_shared() { self.clone() } else { self.with_tag(Tag::Shared) }
    }

    /// Returns a new alias, for a publish to `group`.
    pub fn with_group(&self, group: &Arc<GroupPolicy>) -> Self {
        self.create_alias(Tag::FanOut as u8, Some(group))
    }

    /// Whether this alias has the source and the tags of `origin.with_tag(tag)`.
    pub fn is_alias_of(&self, origin: &Origin, tag: Tag) -> bool {
        self.is_from(origin)
            && self.get_flags() & TAG_MASK == origin.get_flags() & TAG_MASK | tag as u8
    }

    fn create_alias(&self, tags: u8, group: Option<&Arc<GroupPolicy>>) -> Self {
        let flags = IS_ALIAS | self.get_flags() & TAG_MASK | tags;
        let alias = Self::from_parts(self.kind(), flags, Some(self.source().clone()));
        if group.is_some() {
            let details = Details { group: group.cloned(), ..Details::default() };
            alias.0.details.get_or_init(|| Box::new(details));
        }
        alias
    }

    fn from_parts(kind: Kind, flags: u8, parent: Option<Origin>) -> Self {
        Self(Arc::new(OriginState {
            kind,
            flags: AtomicU8::new(flags),
            pause_count: AtomicU32::new(0),
            parent,
            details: OnceBox::new(),
        }))
    }

    /// Unique while a clone lives.
    #[inline]
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// A clone, unless it is the `usual` one. That saves two atomic operations.
    #[inline]
    pub fn unless(&self, usual: &Origin) -> Option<Origin> {
        (self.id() != usual.id()).then(|| self.clone())
    }

    #[inline]
    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    /// Itself, unless it is an alias.
    #[inline]
    pub fn source(&self) -> &Origin {
        match &self.0.parent {
            Some(source) if self.get_flags() & IS_ALIAS != 0 => source,
            _ => self,
        }
    }

    /// Whether both have the same source.
    #[inline]
    pub fn is_from(&self, other: &Origin) -> bool {
        self.source().id() == other.source().id()
    }

    /// The listener of the client that it belongs to.
    pub fn listener(&self) -> Option<&Origin> {
        self.source().0.parent.as_ref()
    }

    /// The group that its work was last published to.
    pub fn group(&self) -> Option<&Arc<GroupPolicy>> {
        self.0.details.get()?.group.as_ref()
    }

    #[inline]
    pub fn has_tag(&self, tag: Tag) -> bool {
        self.get_flags() & tag as u8 != 0
    }

    /// Makes all its work shared traffic.
    pub fn declare_shared(&self) {
        self.0.flags.fetch_or(Tag::Shared as u8, Ordering::Relaxed);
    }

    /// Whether its work is shared traffic, as opposed to direct.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.has_tag(Tag::FanOut)
            || self.has_tag(Tag::Shared)
            || self.source().has_tag(Tag::Shared)
            || matches!(self.kind(), Kind::Datagrams | Kind::Listener)
    }

    /// Whether a shutdown waits for its work. Timers and outbound connections never run out.
    #[inline]
    pub fn blocks_shutdown(&self) -> bool {
        self.has_tag(Tag::Awaited) || !self.has_tag(Tag::Timer) && self.kind() != Kind::Outbound
    }

    /// Whether a shutdown counts the loss of its work. It does not for ticks and feed messages.
    pub fn is_accounted(&self) -> bool {
        self.blocks_shutdown() || self.has_tag(Tag::Accounted)
    }

    /// Whether it is a socket, which always obeys its pause.
    pub fn is_input(&self) -> bool {
        !matches!(self.kind(), Kind::Thread | Kind::Producer)
    }

    #[inline]
    pub fn is_connection(&self) -> bool {
        matches!(self.kind(), Kind::Client | Kind::Outbound)
    }

    /// From here on, pausing it stops nothing.
    pub fn end(&self) {
        self.0.flags.fetch_or(HAS_ENDED, Ordering::Relaxed);
    }

    pub fn has_ended(&self) -> bool {
        self.source().get_flags() & HAS_ENDED != 0
    }

    /// Tells its connection that it is on a wait-for cycle which cannot be broken.
    pub(super) fn report_deadlock(&self) {
        self.source().0.flags.fetch_or(IS_DEADLOCKED, Ordering::Relaxed);
        self.wake_waiters();
    }

    /// Returns and clears what [`report_deadlock`](Self::report_deadlock) set.
    pub fn take_deadlock(&self) -> bool {
        self.get_flags() & IS_DEADLOCKED != 0
            && self.0.flags.fetch_and(!IS_DEADLOCKED, Ordering::Relaxed) & IS_DEADLOCKED != 0
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        self.source().0.pause_count.load(Ordering::Acquire) > 0
    }

    /// [`is_paused`](Self::is_paused) for a tight loop: it looks the source up only once.
    #[inline]
    pub fn pause_check(&self) -> impl Fn() -> bool + use<> {
        let source = self.source().clone();
        move || source.0.pause_count.load(Ordering::Acquire) > 0
    }

    /// Registers a waker under `key`, to be woken once when the last pause ends.
    /// Returns false, and registers nothing, if it is not paused.
    pub fn add_waiter(&self, key: WaiterKey, create_waker: impl FnOnce() -> Waker) -> bool {
        let mut pauses = self.get_details().pauses.lock();
        let is_paused = self.is_paused();
        if is_paused {
            pauses.waiters.entry(key).or_insert_with(create_waker);
        }
        is_paused
    }

    pub(super) fn remove_waiter(&self, key: WaiterKey) -> Option<Waker> {
        self.get_details().pauses.lock().waiters.remove(&key)
    }

    /// Wakes the waiters although it may still be paused.
    pub fn wake_waiters(&self) {
        let waiters = std::mem::take(&mut self.get_details().pauses.lock().waiters);
        waiters.into_values().for_each(Waker::wake);
    }

    pub fn pauses(&self) -> Vec<Pause> {
        self.get_active_entries().filter_map(|entry| entry.describe()).collect()
    }

    pub fn is_paused_by(&self, predicate: impl Fn(&QueueInfo) -> bool) -> bool {
        self.get_active_entries().any(|entry| predicate(entry.queue()))
    }

    /// If queues that wait for a peer pause it: the earliest of their last progress times.
    pub fn get_stuck_time(&self) -> Option<Time> {
        let entries = self.get_active_entries().filter(|entry| entry.queue().waits_for_peer());
        entries.map(|entry| entry.queue().get_last_progress()).min()
    }

    /// Whether its publishes have reached the hard limit of a mailbox, or of a loop's queue.
    pub fn is_at_publish_limit(&self, group: &Arc<GroupPolicy>) -> bool {
        self.get_active_entries().any(|entry| {
            entry.queue().reason == Reason::Mailbox
                && entry.origin().group().is_some_and(|it| Arc::ptr_eq(it, group))
                && entry.is_at_hard_limit(Load::default())
        })
    }

    pub(super) fn get_active_entries(&self) -> impl Iterator<Item = Arc<PauseEntry>> + use<> {
        let entries = match self.is_paused() {
            true => self.get_details().pauses.lock().entries.clone(),
            false => Vec::new(),
        };
        entries.into_iter().filter_map(|entry| entry.upgrade()).filter(|entry| entry.is_active())
    }

    /// `is_new` says that `entry` has not paused it before.
    pub(super) fn pause(&self, entry: &Arc<PauseEntry>, is_new: bool) {
        let entries = &mut self.get_details().pauses.lock().entries;
        let active_count = self.source().0.pause_count.fetch_add(1, Ordering::Release) as usize;
        if is_new {
            // Only before the list grows, so that the cost is amortized.
            if entries.len() == entries.capacity() && entries.len() > 2 * active_count + 8 {
                entries.retain(|entry| entry.strong_count() > 0);
            }
            entries.push(Arc::downgrade(entry));
        }
    }

    /// Wakes waiters, so it must be called with no other lock held.
    pub(super) fn resume(&self) {
        let mut pauses = self.get_details().pauses.lock();
        if self.source().0.pause_count.fetch_sub(1, Ordering::Release) == 1 {
            let waiters = std::mem::take(&mut pauses.waiters);
            drop(pauses);
            waiters.into_values().for_each(Waker::wake);
        }
    }

    /// Records that its mail has reached the connection with this `input`.
    #[inline]
    pub fn record_reached(&self, input: &Origin) {
        if !self.is_connection() || self.has_tag(Tag::FanOut) {
            return;
        }
        let details = self.get_details();
        if details.last_reached.load(Ordering::Relaxed) == input.id() {
            return;
        }
        let mut reached = details.reached.lock();
        details.last_reached.store(input.id(), Ordering::Relaxed);
        reached.retain(|known| known.as_ptr() != Arc::as_ptr(&input.0));
        if reached.len() == MAX_REACHED_CONNECTIONS {
            reached.pop_front();
        }
        reached.push_back(Arc::downgrade(&input.0));
    }

    pub(super) fn get_reached_inputs(&self) -> Vec<Origin> {
        self.get_details().reached.lock().iter().filter_map(Weak::upgrade).map(Self).collect()
    }

    #[inline]
    fn get_flags(&self) -> u8 {
        self.0.flags.load(Ordering::Relaxed)
    }

    fn get_details(&self) -> &Details {
        self.source().0.details.get_or_init(Box::default)
    }
}
