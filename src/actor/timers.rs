//! An actor's timers.

use std::time::Duration;

use super::{Actor, Context};
use crate::arena::{Arena, Id};
use crate::driver::Time;
use crate::error::{Error, require};
use crate::event_loop::{LoopLocal, TimerKind};
use crate::panic;

/// A timer of one actor, for [`Context::cancel`]. Dropping it leaves the timer running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Timer {
    actor: crate::event_loop::ActorId,
    id: Id,
}

pub(super) struct Timers<M>(Arena<Entry<M>>);

struct Entry<M> {
    timer_id: Id,
    kind: Kind<M>,
}

enum Kind<M> {
    Once(M),
    Repeating(Box<Repeating<M>>),
}

struct Repeating<M> {
    make: Box<dyn FnMut() -> M>,
    period: Duration,
    /// For a fixed rate, a point on its grid.
    grid: Option<Time>,
}

impl<A: Actor> Context<'_, A> {
    /// Delivers `message` to this actor after `delay`.
    ///
    /// Timers never fire early, fire in the order set if their deadlines are equal, and end with
    /// their actor. They fire even while it is paused.
    #[doc(alias("run_later", "notify_later", "schedule"))]
    pub fn after(&mut self, delay: Duration, message: A::Message) -> Timer {
        let at = self.local.shared.clock().now() + delay;
        self.set_timer(at, Kind::Once(message))
    }

    /// Delivers a message every `period`, at a fixed rate. Ticks that are missed are skipped.
    #[doc(alias("interval", "run_interval", "scheduleAtFixedRate"))]
    pub fn every(
        &mut self,
        period: Duration,
        make: impl FnMut() -> A::Message + 'static,
    ) -> Result<Timer, Error> {
        self.repeat(period, true, Box::new(make))
    }

    /// Delivers a message again and again, each `delay` after the last was handled.
    #[doc(alias = "scheduleWithFixedDelay")]
    pub fn repeat_after(
        &mut self,
        delay: Duration,
        make: impl FnMut() -> A::Message + 'static,
    ) -> Result<Timer, Error> {
        self.repeat(delay, false, Box::new(make))
    }

    /// Stops a timer, even one that is already due. Returns false if it had ended.
    pub fn cancel(&mut self, timer: Timer) -> bool {
        if timer.actor != self.state.identity().id() {
            return false;
        }
        let entry = self.state.extra().timers.0.remove(timer.id);
        entry.map(|entry| self.local.cancel_timer(entry.timer_id)).is_some()
    }

    fn repeat(
        &mut self,
        period: Duration,
        fixed_rate: bool,
        make: Box<dyn FnMut() -> A::Message>,
    ) -> Result<Timer, Error> {
        require(!period.is_zero(), format_args!("a timer's period must be above zero"))?;
        let at = self.local.shared.clock().now() + period;
        Ok(self.set_timer(
            at,
            Kind::Repeating(Box::new(Repeating { make, period, grid: fixed_rate.then_some(at) })),
        ))
    }

    fn set_timer(&mut self, at: Time, kind: Kind<A::Message>) -> Timer {
        let (actor, key) = (self.state.identity().id(), self.state.identity().key);
        let timers = &mut self.state.extra().timers.0;
        let timer_id = self.local.set_timer(at, key, TimerKind::User(timers.next_id()));
        Timer { actor, id: timers.insert(Entry { timer_id, kind }) }
    }

    pub(super) fn fire_timer(&mut self, id: Id, actor: &mut A) {
        let timers = &mut self.state.extra().timers.0;
        let message = match timers.get_mut(id) {
            Some(Entry { kind: Kind::Repeating(repeating), .. }) => (repeating.make)(),
            _ => match timers.remove(id) {
                Some(Entry { kind: Kind::Once(message), .. }) => message,
                _ => return,
            },
        };
        actor.message(message, self);

        let key = self.state.identity().key;
        if let Some(Entry { timer_id, kind: Kind::Repeating(repeating) }) =
            self.state.extra().timers.0.get_mut(id)
        {
            let next = repeating.next(self.local.shared.clock().now());
            *timer_id = self.local.set_timer(next, key, TimerKind::User(id));
        }
    }
}

impl<M> Repeating<M> {
    fn next(&self, now: Time) -> Time {
        let past_grid =
            self.grid.map_or(0, |grid| (now - grid).as_nanos() % self.period.as_nanos());
        now + (self.period - Duration::from_nanos(past_grid as u64))
    }
}

impl<M> Timers<M> {
    pub fn clear(&mut self, local: &mut LoopLocal) {
        for entry in self.0.drain() {
            local.cancel_timer(entry.timer_id);
            panic::discard(entry);
        }
    }

    pub fn trim(&mut self) {
        self.0.trim();
    }
}

impl<M> Default for Timers<M> {
    fn default() -> Self {
        Self(Arena::default())
    }
}
