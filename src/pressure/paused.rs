//! The origins that one full queue has paused, and the load that each has in it above the high
//! watermark.

use std::fmt;
use std::sync::Arc;

use ahash::AHashMap;

use super::{Load, Origin, Pause, QueueInfo};
use crate::driver::Time;
use crate::sync::Lock;

/// A queue looks for ended origins when it has this many entries.
const FIRST_SWEEP_LENGTH: usize = 16;

/// Dropping it resumes them all, so it must be dropped with no lock held.
pub(crate) struct PausedOrigins {
    queue: Arc<QueueInfo>,
    /// In order of arrival, which is the order of release.
    entries: Vec<Arc<PauseEntry>>,
    indexes: AHashMap<Key, usize>,
    /// The load that closed connections may leave here before their listener is paused.
    closed_load_limit: Load,
    next_sweep_length: usize,
    load_since_sweep: Load,
}

/// A source, the group that it published to, and whether the traffic is shared.
type Key = (usize, usize, bool);

/// One queue's reason to pause one origin.
pub(super) struct PauseEntry {
    origin: Origin,
    queue: Arc<QueueInfo>,
    state: Lock<EntryState>,
}

#[derive(Default)]
struct EntryState {
    load: Load,
    guard_count: usize,
    /// Since when it has paused the origin, if it does.
    paused_since: Option<Time>,
    /// The origin has it in its list of entries.
    is_listed: bool,
    /// The origin's client has ended, and its listener is paused too.
    pauses_listener: bool,
    /// The pause was on a wait-for cycle, so it applies only at the hard limit.
    is_lifted: bool,
}

/// Stands for load above the high watermark. When an origin's last one is dropped, it resumes.
pub(crate) struct PauseGuard {
    entry: Arc<PauseEntry>,
    load: Load,
}

/// Keeps a connection from being read until it is dropped, on any thread.
/// From [`Context::pause`](crate::Context::pause).
#[must_use = "the pause ends when this is dropped"]
#[doc(alias = "auto_read")]
pub struct ReadPause(PauseGuard);

impl ReadPause {
    pub(crate) fn new(origin: &Origin, queue: QueueInfo) -> Self {
        Self(PauseEntry::new(origin, Arc::new(queue)).create_guard(Load::default(), true))
    }
}

impl PausedOrigins {
    pub fn new(queue: QueueInfo, closed_load_limit: Load) -> Box<Self> {
        Box::new(Self {
            queue: Arc::new(queue),
            entries: Vec::new(),
            indexes: AHashMap::new(),
            closed_load_limit,
            next_sweep_length: FIRST_SWEEP_LENGTH,
            load_since_sweep: Load::default(),
        })
    }

    pub fn queue(&self) -> &QueueInfo {
        &self.queue
    }

    /// Returns the load that `origin` has here, and whether its pause has been lifted.
    pub fn get_load(&self, origin: &Origin) -> (Load, bool) {
        self.find_entry(origin).map(|entry| entry.get_load()).unwrap_or_default()
    }

    /// Whether `origin` has reached the hard limit.
    pub fn is_at_hard_limit(&self, origin: &Origin) -> bool {
        self.find_entry(origin).is_some_and(|entry| entry.is_at_hard_limit(Load::default()))
    }

    /// Counts `load` for `origin`, and pauses it if `should_pause`.
    pub fn add(&mut self, origin: &Origin, load: Load, should_pause: bool) -> PauseGuard {
        self.load_since_sweep += load;
        if let Some(entry) = self.find_entry(origin) {
            return entry.create_guard(load, should_pause);
        }
        let limit = self.closed_load_limit;
        if self.entries.len() >= self.next_sweep_length
            || limit != Load::default() && self.load_since_sweep.reaches(limit.map(|it| it / 8))
        {
            self.sweep();
        }
        self.indexes.insert(get_key(origin), self.entries.len());
        let entry = self.entries.push_mut(PauseEntry::new(origin, self.queue.clone()));
        entry.create_guard(load, should_pause)
    }

    pub(super) fn entries(&self) -> &[Arc<PauseEntry>] {
        &self.entries
    }

    pub(super) fn find_entry(&self, origin: &Origin) -> Option<&Arc<PauseEntry>> {
        self.indexes.get(&get_key(origin)).map(|&index| &self.entries[index])
    }

    /// Removes the entries that have no load. Clients that connect and close could fill a queue
    /// without bound, so the oldest load that they left above the limit pauses their listener.
    fn sweep(&mut self) {
        self.entries.retain(|entry| {
            let state = entry.state.lock();
            state.guard_count > 0 || state.is_lifted && !entry.origin.has_ended()
        });
        let mut closed_load = Load::default();
        for entry in self.entries.iter().rev().filter(|entry| entry.origin.has_ended()) {
            closed_load += entry.get_load().0;
            if closed_load.reaches(self.closed_load_limit) {
                entry.pause_listener();
            }
        }
        let keys = self.entries.iter().map(|entry| get_key(&entry.origin));
        self.indexes = keys.zip(0..).collect();
        self.next_sweep_length = 2 * self.entries.len() + FIRST_SWEEP_LENGTH;
        self.load_since_sweep = Load::default();
    }
}

fn get_key(origin: &Origin) -> Key {
    let group = origin.group().map_or(0, |group| Arc::as_ptr(group).addr());
    (origin.source().id(), group, origin.is_shared())
}

impl Drop for PausedOrigins {
    fn drop(&mut self) {
        for entry in &self.entries {
            entry.release();
        }
    }
}

impl PauseEntry {
    fn new(origin: &Origin, queue: Arc<QueueInfo>) -> Arc<Self> {
        Arc::new(Self { origin: origin.clone(), queue, state: Lock::default() })
    }

    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    pub fn queue(&self) -> &QueueInfo {
        &self.queue
    }

    pub fn is_active(&self) -> bool {
        self.state.lock().paused_since.is_some()
    }

    /// Returns the load, and whether the pause has been lifted.
    pub fn get_load(&self) -> (Load, bool) {
        let state = self.state.lock();
        (state.load, state.is_lifted)
    }

    /// Whether the load, less `exempt`, has reached the hard limit.
    pub fn is_at_hard_limit(&self, exempt: Load) -> bool {
        let (load, is_lifted) = self.get_load();
        let mut limit = self.queue.hard_limit;
        if is_lifted {
            // A lifted pause applies again at the hard limit, and what is in flight is accepted.
            limit = limit.map(|it| it.saturating_mul(2));
        }
        if self.origin.is_input() && !self.queue.has_exact_weights() {
            // A large frame split into many items weighs its whole size in each, yet is read once.
            limit.bytes = usize::MAX;
        }
        load.saturating_sub(exempt).reaches(limit)
    }

    pub fn describe(&self) -> Option<Pause> {
        let since = self.state.lock().paused_since?;
        Some(self.queue.describe(since, self.origin.group().is_some()))
    }

    /// Resumes the origin, until it adds more.
    pub fn release(&self) {
        self.release_if(|_| true);
    }

    /// Resumes the origin until its load reaches the hard limit. Returns false if it has already.
    pub fn lift(&self) -> bool {
        let mut is_below_limit = false;
        self.release_if(|state| {
            is_below_limit = !state.load.reaches(self.queue.hard_limit);
            state.is_lifted |= is_below_limit;
            is_below_limit
        });
        is_below_limit
    }

    fn get_targets(&self, pauses_listener: bool) -> impl Iterator<Item = &Origin> {
        self.origin.listener().filter(|_| pauses_listener).into_iter().chain([&self.origin])
    }

    fn create_guard(self: &Arc<Self>, load: Load, should_pause: bool) -> PauseGuard {
        self.add_load(load, 1, should_pause);
        PauseGuard { entry: self.clone(), load }
    }

    fn add_load(self: &Arc<Self>, load: Load, guard_count: usize, should_pause: bool) {
        let mut state = self.state.lock();
        state.load += load;
        state.guard_count += guard_count;
        let is_lifted = state.is_lifted && !state.load.reaches(self.queue.hard_limit);
        if should_pause && state.paused_since.is_none() && !is_lifted {
            state.paused_since = Some(self.queue.count_pause(self.origin.group().is_some()));
            // Under the lock, so that the matching resume cannot come first.
            let is_new = !std::mem::replace(&mut state.is_listed, true);
            for target in self.get_targets(state.pauses_listener) {
                target.pause(self, is_new);
            }
        }
    }

    /// The queue may be locked, so this wakes nobody.
    fn pause_listener(self: &Arc<Self>) {
        let Some(listener) = self.origin.listener() else { return };
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.pauses_listener, true) {
            state.is_listed = state.paused_since.is_some();
            if state.is_listed {
                listener.pause(self, true);
            }
        }
    }

    fn release_if(&self, predicate: impl FnOnce(&mut EntryState) -> bool) {
        let mut state = self.state.lock();
        let is_released = predicate(&mut state) && state.paused_since.take().is_some();
        let pauses_listener = state.pauses_listener;
        drop(state);
        if is_released {
            self.get_targets(pauses_listener).for_each(Origin::resume);
        }
    }
}

impl PauseGuard {
    pub(super) fn is_for(&self, origin: &Origin) -> bool {
        get_key(&self.entry.origin) == get_key(origin)
    }

    /// Like [`PausedOrigins::add`], with no further guard.
    pub(super) fn add_load(&mut self, load: Load, should_pause: bool) {
        self.load += load;
        self.entry.add_load(load, 0, should_pause);
    }

    /// Counts out a part of its load. The pause lasts until the guard is dropped.
    pub(super) fn remove_load(&mut self, load: Load) {
        self.load -= load;
        self.entry.state.lock().load -= load;
    }
}

impl Drop for PauseGuard {
    fn drop(&mut self) {
        self.entry.release_if(|state| {
            state.load -= self.load;
            state.guard_count -= 1;
            state.guard_count == 0
        });
    }
}

impl fmt::Debug for ReadPause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReadPause").field(&self.0.entry.queue.describe_owner()).finish()
    }
}
