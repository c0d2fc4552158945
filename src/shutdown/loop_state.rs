//! What one loop knows of a shutdown, and how it answers the coordinator's polls.
//!
//! A change of phase reaches every actor. After that, only an actor that has run can have become a
//! blocker, so a poll visits just those and the blockers that remain.

use std::collections::VecDeque;
use std::time::Duration;

use super::Phase;
use crate::arena::Id;
use crate::event_loop::{Event, LoopLocal, Wake};
use crate::pressure::thread_context;

/// How many of its blockers a loop names.
const MAX_NAMED_BLOCKERS: usize = 8;

#[derive(Default)]
pub(crate) struct LoopShutdown {
    pub phase: Phase,
    /// A client that has taken no output for this long is not reading.
    pub stall_timeout: Duration,
    /// The actors of the current step that have not stopped, in order.
    stop_queue: VecDeque<Id>,
    /// The actors that may block the phase.
    candidates: Vec<Id>,
    /// By slot, each with the key of the actor that it is about.
    progress: Vec<(Id, ActorProgress)>,
    activity: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct ActorProgress {
    pub turn: Turn,
    is_candidate: bool,
}

/// How far a plain actor or an outbound connection is from stopping.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Turn {
    #[default]
    Waiting,
    /// Its turn has come, and it handles its queued mail.
    Begun,
    /// It refuses ticks and feeds, and finishes its backlogs and requests.
    Finishing,
    /// Its step has run out of time.
    Overdue,
}

/// A loop's answer to a poll.
#[derive(Clone, Default)]
pub(super) struct Status {
    pub poll_count: u64,
    /// The names of the first few blockers.
    pub blockers: Vec<String>,
    /// Changes whenever the loop has done work that a shutdown waits for.
    pub activity: u64,
}

impl LoopShutdown {
    #[inline]
    pub fn has_begun(&self) -> bool {
        self.phase != Phase::Running
    }

    /// Whether the actor is finishing its work in flight, because its turn to stop has come.
    pub fn is_finishing(&mut self, key: Id) -> bool {
        self.get_progress(key).turn >= Turn::Finishing
    }

    pub(super) fn get_progress(&mut self, key: Id) -> &mut ActorProgress {
        let slot = key.slot as usize;
        if self.progress.len() <= slot {
            self.progress.resize(slot + 1, Default::default());
        }
        let (owner, progress) = &mut self.progress[slot];
        if std::mem::replace(owner, key) != key {
            *progress = ActorProgress::default();
        }
        progress
    }

    pub(super) fn add_candidate(&mut self, key: Id) {
        if !std::mem::replace(&mut self.get_progress(key).is_candidate, true) {
            self.candidates.push(key);
        }
    }

    /// Whether every actor that stops before it in its step has stopped.
    pub(super) fn is_next_to_stop(&self, key: Id) -> bool {
        self.stop_queue.front().is_none_or(|next| *next == key)
    }
}

/// Begins a phase or a step, in which the actors in `stop_queue` stop.
pub(super) fn begin_step(
    local: &mut LoopLocal,
    phase: Phase,
    stall_timeout: Duration,
    stop_queue: Vec<Id>,
) {
    for key in std::mem::take(&mut local.shutdown.stop_queue) {
        if local.get_actor(key).is_some() {
            local.shutdown.get_progress(key).turn = Turn::Overdue;
            local.dispatch(key, Event::Shutdown);
        }
    }
    local.shutdown.stall_timeout = stall_timeout;
    let previous_phase = std::mem::replace(&mut local.shutdown.phase, phase);
    if previous_phase == Phase::Running {
        local.broadcast(Event::ShutdownBegins);
    } else if previous_phase != phase {
        local.broadcast(Event::Shutdown);
    }
    local.shutdown.stop_queue = stop_queue.clone().into();
    for key in stop_queue {
        if local.get_actor(key).is_some() {
            local.shutdown.get_progress(key).turn = Turn::Begun;
            local.dispatch(key, Event::Shutdown);
            local.budget.tick(&mut 0);
        }
    }
}

/// Removes the actors that have run `stopped` from the front of the queue, and wakes the next.
/// `stopped_key` is the running actor, which has just done so.
pub(super) fn advance_stop_queue(local: &mut LoopLocal, stopped_key: Option<Id>) {
    let length = local.shutdown.stop_queue.len();
    while let Some(&key) = local.shutdown.stop_queue.front()
        && (Some(key) == stopped_key
            || local.get_actor(key).is_none_or(|actor| actor.has_stopped()))
    {
        local.shutdown.stop_queue.pop_front();
    }
    if let Some(&next) =
        local.shutdown.stop_queue.front().filter(|_| local.shutdown.stop_queue.len() < length)
    {
        local.shared.wake(next, Wake::Stop);
    }
}

/// Answers one poll. It comes through the run queue, behind the actors that were runnable.
pub(crate) fn poll_loop(local: &mut LoopLocal) {
    advance_stop_queue(local, None);
    for index in 0..local.shutdown.candidates.len() {
        local.dispatch(local.shutdown.candidates[index], Event::Shutdown);
        local.budget.tick(&mut 0);
    }
    let mut blockers = Vec::new();
    for key in std::mem::take(&mut local.shutdown.candidates) {
        if local.get_actor(key).is_none() {
            continue;
        }
        let progress = local.shutdown.get_progress(key);
        progress.is_candidate = false;
        let has_turn = progress.turn > Turn::Waiting;
        let actor = local.get_actor(key).filter(|actor| has_turn || actor.blocks_shutdown(local));
        let Some(identity) = actor.map(|actor| actor.identity()) else { continue };
        if blockers.len() < MAX_NAMED_BLOCKERS {
            blockers.push(identity.to_string());
        }
        local.shutdown.add_candidate(key);
    }
    if local.shared.publishes.blocks_shutdown() {
        blockers.push(local.shared.describe_publishes());
    }
    local.shutdown.activity += u64::from(thread_context::take_blocking_work());
    let mut status = local.shared.shutdown.status.lock();
    *status =
        Status { poll_count: status.poll_count + 1, blockers, activity: local.shutdown.activity };
}
