//! A connection's timeouts: handshake, stalled output, lingering close, idleness and the codec's own.
//!
//! They count from when the peer last sent or took bytes ([`Progress`]), and share one
//! timer. So a read or a write only stores the time. When the timer fires, the connection first
//! tries to write and read, so that our own delay is not the peer's, and then checks them.

use std::time::Duration;

use super::paused::Abandoned;
use super::{ConnectionIo, Half, Link, Side};
use crate::actor::{Lifecycle, State, Step};
use crate::arena::Id;
use crate::codec::Codec;
use crate::driver::Time;
use crate::error::{Exit, Timeout};
use crate::event_loop::{Callback, LoopLocal, TimerKind};
use crate::net::{Connection, Idle};

/// The kernel signals room only when much of its buffer is free, and never that it has sent all.
/// So output that waits is looked at after this long, and then less and less often.
const FIRST_LOOK: Duration = Duration::from_millis(100);
/// The same when only the end of the stream waits, since the peer may be waiting for that.
const FIRST_LOOK_AT_END: Duration = Duration::from_millis(1);
/// At shutdown, a quiet peer that has been sent everything is waited for only this long.
const BRIEF_LINGER: Duration = Duration::from_millis(50);
/// A timer that is this late was held up by a blocked loop or a frozen process.
const LATE: Duration = Duration::from_millis(100);
/// An unfinished frame that is larger than this has to keep growing.
const LARGE_FRAME: usize = 64 * 1024;
const IDLES: [Idle; 3] = [Idle::Read, Idle::Write, Idle::All];

/// When the peer last got somewhere.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    /// It sent bytes, or we could not have read them.
    pub read: Time,
    /// The kernel took output, or was seen to have sent some.
    pub written: Time,
}

#[derive(Default)]
pub(super) struct Deadlines {
    timer_id: Option<(Id, Time)>,
    /// What the connection waits for, and since when.
    wait: Option<(Wait, Time)>,
    /// Since when output has waited for the peer.
    behind_since: Option<Time>,
    /// What the kernel had yet to send at the last look.
    in_kernel: usize,
    /// The codec's patience, and since when only the peer has kept it waiting.
    patience: Option<Duration>,
    awaited_since: Option<Time>,
    abandoned: Option<Abandoned>,
    /// By kind: the period, and when it was set or last reported.
    idle: [Option<(Duration, Time)>; 3],
    /// A period has been set since the timer was last planned.
    has_new_idle: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    Handshake,
    Linger,
    Eviction,
}

impl Progress {
    pub fn new(now: Time) -> Self {
        Self { read: now, written: now }
    }
}

impl Deadlines {
    pub fn cancel(&mut self, local: &mut LoopLocal) {
        self.timer_id.take().into_iter().for_each(|(timer_id, _)| local.cancel_timer(timer_id));
    }

    /// Whether its timer is set, and only for idle periods, which traffic can only put off.
    #[inline]
    pub fn awaits_only_idles(&self) -> bool {
        self.timer_id.is_some()
            && !self.has_new_idle
            && self.patience.is_none()
            && self.awaited_since.is_none()
            && self.wait.is_none()
            && self.behind_since.is_none()
            && self.abandoned.is_none()
    }

    fn is_unset(&self) -> bool {
        let is_timed = self.patience.is_some() || self.idle.iter().any(Option::is_some);
        !is_timed && self.wait.is_none() && self.behind_since.is_none()
    }
}

impl<K: Codec> ConnectionIo<K> {
    #[cold]
    pub(super) fn on_timer<C: Connection<Codec = K>>(
        &mut self,
        actor: &mut C,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) {
        let now = local.budget.now();
        let is_queued = self.link.awaits_handshake_turn;
        let deadlines = self.link.deadlines();
        let is_late =
            deadlines.timer_id.take().is_some_and(|(_, at)| now >= at + LATE) || is_queued;
        // A handshake needs our answers too, so one read would not make up for the delay.
        if let Some((Wait::Handshake, since)) = deadlines.wait.as_mut().filter(|_| is_late) {
            *since = now;
        }
        self.catch_up(actor, state, local);
        // What waited in the socket may be only as much of a request as the kernel had room for.
        if is_late && self.link.progress.read >= now {
            self.link.reset_read_timeout();
        }

        let still_for = self.link.still_since().map(|since| now - since);
        if still_for >= Some(state.identity().limits.stall) {
            state.end(Exit::Stalled);
        } else if still_for >= Some(FIRST_LOOK)
            && let Err(error) = self.link.output.free_pipes()
        {
            state.end(error);
        }
        match self.link.wait_ends(state, local) {
            Some((Wait::Linger | Wait::Eviction, at)) if now >= at => state.step(Step::End),
            Some((Wait::Handshake, at)) if now >= at => state.time_out(Timeout::Handshake),
            _ => {}
        }
        let has_read_all = !self.link.wants_read(state);
        if has_read_all && now >= self.link.frame_stalls_at(state) {
            state.end(Exit::Stalled);
        }
        if has_read_all && self.link.awaits_peer(state) && now >= self.link.overdue_at() {
            self.link.reset_read_timeout();
            self.overdue(state, local);
        }
        for kind in IDLES {
            if state.lifecycle() == Lifecycle::Running && now >= self.link.idles_at(kind) {
                let idle = &mut self.link.deadlines().idle[kind as usize];
                idle.iter_mut().for_each(|(_, reported)| *reported = now);
                state.call(Callback::Idle, self, local, |cx| actor.idle(kind, cx));
            }
        }
    }

    /// Finds out what the peer has done that no event has told of yet.
    fn catch_up<C: Connection<Codec = K>>(
        &mut self,
        actor: &mut C,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) {
        let now = local.budget.now();
        self.link.writable = true;
        self.flush(actor, state, local);

        let link = &mut self.link;
        let is_judged = now >= link.silence_ends(state, local);
        if link.writable && (is_judged || link.deadlines().in_kernel > 0) {
            link.look_at_kernel(now);
        }
        if is_judged && state.lifecycle() >= Lifecycle::Running {
            let listed = link.intake.listed;
            link.intake.readable = true;
            link.transport.note(link.saw_hangup_or_urgent);
            self.read(actor, state, local);
            self.link.intake.listed = listed;
            self.link.set_read_timeout(self.codec.patience());
        }
        let link = &mut self.link;
        if !link.is_gated() && (link.intake.is_paused(state.identity()) || link.input.unscanned) {
            link.progress.read = now;
        }
        link.track(state, now);
    }
}

impl Link {
    pub fn set_idle(&mut self, kind: Idle, period: Option<Duration>, now: Time) {
        self.deadlines().idle[kind as usize] = period.map(|period| (period, now));
        self.deadlines().has_new_idle = true;
    }

    #[inline]
    pub(super) fn set_read_timeout(&mut self, patience: Option<Duration>) {
        if patience.is_some() || self.deadlines.is_some() {
            self.deadlines().patience = patience;
        }
    }

    #[inline]
    pub(super) fn reset_read_timeout(&mut self) {
        self.deadlines.iter_mut().for_each(|deadlines| deadlines.awaited_since = None);
    }

    /// Returns whether the kernel has sent everything. What it has sent counts as progress.
    pub(super) fn look_at_kernel(&mut self, now: Time) -> bool {
        let unsent = self.transport.socket.as_mut().map_or(0, |socket| socket.unsent());
        if (unsent > 0 || self.deadlines.is_some())
            && unsent < std::mem::replace(&mut self.deadlines().in_kernel, unsent)
        {
            self.progress.written = now;
        }
        unsent == 0
    }

    /// Whether the peer has yet to be sent something that was written.
    pub(super) fn has_output(&self) -> bool {
        self.output.has_work()
            || self.output.is_streaming()
            || self.transport.buffered() > 0
            || !self.writable
    }

    /// If output waits for the peer: since when it has taken none.
    pub(super) fn still_since(&self) -> Option<Time> {
        Some(self.deadlines.as_ref()?.behind_since?.max(self.progress.written))
    }

    /// Makes sure that the timer fires no later than the next deadline.
    pub(super) fn schedule_timer<C: Connection>(
        &mut self,
        review: Time,
        state: &State<C>,
        local: &mut LoopLocal,
    ) {
        if state.lifecycle() == Lifecycle::Ended {
            return;
        }
        let now = local.budget.now();
        self.track(state, now);
        let is_paused = self.is_paused(state);
        self.abandoned().take_if(|_| !is_paused);
        let abandoned = self.abandoned().map_or(Time::NEVER, |abandoned| abandoned.check_at);
        let mut next = self.silence_ends(state, local).min(review).min(abandoned);
        if let Some(since) = self.still_since() {
            let stall = state.identity().limits.stall;
            let ends = self.half == Half::Closing && !self.output.has_work();
            let first = if ends { FIRST_LOOK_AT_END } else { FIRST_LOOK };
            next = next.min(since + stall).min(now + ((now - since) / 2).max(first).min(stall / 4));
        }
        if state.lifecycle() == Lifecycle::Running && self.leaves_at() > now {
            next = next.min(self.leaves_at());
        }
        if let Side::Dialing(dial) = &self.side {
            next = dial.wakes_at;
        }
        let deadlines = self.deadlines();
        deadlines.has_new_idle = false;
        if next < deadlines.timer_id.map_or(Time::NEVER, |(_, at)| at) {
            deadlines.cancel(local);
            let timer_id = local.set_timer(next, state.identity().key, TimerKind::Socket);
            deadlines.timer_id = Some((timer_id, next));
        } else if deadlines.timer_id.is_none() && deadlines.is_unset() {
            self.deadlines = None;
        }
    }

    pub(super) fn abandoned(&mut self) -> &mut Option<Abandoned> {
        &mut self.deadlines().abandoned
    }

    fn deadlines(&mut self) -> &mut Deadlines {
        self.deadlines.get_or_insert_default()
    }

    /// Notes when each kind of wait began.
    fn track<C: Connection>(&mut self, state: &State<C>, now: Time) {
        let wait = match state.lifecycle() {
            // Until it has connected, the dial keeps the time.
            _ if matches!(self.side, Side::Dialing(_)) => None,
            _ if self.transport.is_handshaking() => Some(Wait::Handshake),
            _ if self.is_evicted => Some(Wait::Eviction),
            Lifecycle::Flushing if self.half == Half::Closed => Some(Wait::Linger),
            _ => None,
        };
        let deadlines = self.deadlines();
        if deadlines.wait.map(|(wait, _)| wait) != wait {
            deadlines.wait = wait.map(|wait| (wait, now));
        }
        self.track_output(state, now);
        let awaited = self.deadlines().patience.is_some() && self.awaits_peer(state);
        let deadlines = self.deadlines();
        deadlines.awaited_since = awaited.then(|| deadlines.awaited_since.unwrap_or(now));
    }

    fn track_output<C: Connection>(&mut self, state: &State<C>, now: Time) {
        let wants_flush = self.wants_flush(state);
        if wants_flush && !self.writable {
            self.deadlines().behind_since.get_or_insert(now);
        } else if !wants_flush {
            // A peer that has been slow is likely to leave some of it in the kernel.
            let is_awaited =
                self.deadlines().patience.is_some() && state.lifecycle() == Lifecycle::Running;
            let Deadlines { behind_since, in_kernel, patience, idle, .. } = *self.deadlines();
            let is_timed = patience.is_some() || idle.iter().any(Option::is_some);
            if behind_since.is_some() && in_kernel == 0 && is_timed {
                self.look_at_kernel(now);
            }
            let deadlines = self.deadlines();
            let is_behind = is_awaited && deadlines.in_kernel > 0;
            deadlines.behind_since = is_behind.then(|| behind_since.unwrap_or(now));
        }
    }

    /// The first deadline that input from the peer would put off.
    #[inline]
    fn silence_ends<C: Connection>(&self, state: &State<C>, local: &LoopLocal) -> Time {
        let wait = self.wait_ends(state, local).map_or(Time::NEVER, |(_, at)| at);
        if state.lifecycle() != Lifecycle::Running {
            return wait;
        }
        IDLES
            .map(|kind| self.idles_at(kind))
            .into_iter()
            .fold(wait.min(self.overdue_at()).min(self.frame_stalls_at(state)), Time::min)
    }

    fn wait_ends<C: Connection>(
        &self,
        state: &State<C>,
        local: &LoopLocal,
    ) -> Option<(Wait, Time)> {
        let limits = &state.identity().limits;
        let (wait, since) = self.deadlines.as_ref()?.wait?;
        let (silence, longest) = match local.shutdown.has_begun() {
            true => (limits.linger.min(BRIEF_LINGER), limits.linger),
            false => (limits.linger, limits.stall),
        };
        let at = match wait {
            Wait::Handshake => since + limits.handshake,
            Wait::Eviction => since + limits.linger,
            Wait::Linger => (since.max(self.progress.read) + silence).min(since + longest),
        };
        Some((wait, at))
    }

    /// Whether a lack of input is the peer's doing alone.
    fn awaits_peer<C: Connection>(&self, state: &State<C>) -> bool {
        state.lifecycle() == Lifecycle::Running
            && self.still_since().is_none()
            && !self.input.unscanned
            && !self.is_gated()
            && state.requests_in_flight() == 0
            && !state.identity().origin().is_paused()
    }

    fn frame_stalls_at<C: Connection>(&self, state: &State<C>) -> Time {
        let is_read = !self.intake.waiting && !self.input.unscanned && !self.is_gated();
        match self.input.len() > LARGE_FRAME && is_read && state.lifecycle() == Lifecycle::Running {
            true => self.progress.read + state.identity().limits.stall,
            false => Time::NEVER,
        }
    }

    fn overdue_at(&self) -> Time {
        let deadlines = self.deadlines.as_ref();
        deadlines.and_then(|it| Some(it.awaited_since? + it.patience?)).unwrap_or(Time::NEVER)
    }

    fn idles_at(&self, kind: Idle) -> Time {
        let idle = self.deadlines.as_ref().and_then(|deadlines| deadlines.idle[kind as usize]);
        let Some((period, reported)) = idle else { return Time::NEVER };
        let Progress { read, written } = self.progress;
        let active = match kind {
            Idle::Write => written,
            // It is not silent if it is not read.
            _ if self.is_gated() => return Time::NEVER,
            Idle::Read => read,
            Idle::All => read.max(written),
        };
        active.max(reported) + period
    }
}
