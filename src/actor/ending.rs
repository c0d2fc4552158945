//! How a cell ends: `stopped`, the work that begins there, and the restart.
//!
//! Jobs, asks and tasks that `stopped` begins are *stop work*. The actor has ended, for its watchers
//! and for a restart, when that is done or `shutdown_deadline` has passed.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use super::cell::{Cell, Supervision};
use super::{Actor, Ended, Endpoint, Step, System};
use crate::arena::Id;
use crate::error::Exit;
use crate::event_loop::{Callback, LoopLocal, TimerKind};
use crate::panic;

pub(super) struct StopWork {
    deadline_timer: Id,
    restart_delay: Option<Duration>,
}

impl<A: Actor, E: Endpoint<A>> Cell<A, E> {
    /// Runs `stopped`. Returns whether the cell lives on, for stop work or a restart.
    #[cold]
    pub(super) fn end(&mut self, local: &mut LoopLocal) -> bool {
        let exit = self.state.exit();
        let restart_delay = self.get_restart_delay(&exit, local);
        let actor = self.state.identity();
        match matches!(exit, Exit::TimedOut).then(|| self.state.mail.get_timeout()).flatten() {
            Some(limit) => {
                tracing::info!(%actor, limit = limit.get_name(), ?restart_delay, "timed out: {limit}")
            }
            None => tracing::debug!(%actor, %exit, ?restart_delay, "ended"),
        }
        if local.shared.shutdown.has_begun() {
            self.record_end(&exit);
        }
        if restart_delay.is_none() {
            self.state.mail.close(&exit);
        }
        self.forget_requests(local);
        self.state.step(Step::Finalize);
        self.call_stopped(&exit, local);
        self.end_turn(local);
        if !self.state.has_stop_work() {
            return self.finish(exit, restart_delay, local);
        }
        let deadline = local.shared.clock().now() + System::of(local).shutdown_deadline;
        let deadline_timer =
            local.set_timer(deadline, self.state.identity().key, TimerKind::StopWork);
        self.state.extra().stop_work = Some(StopWork { deadline_timer, restart_delay });
        self.follow_up(local)
    }

    fn call_stopped(&mut self, exit: &Exit, local: &mut LoopLocal) {
        let (Some((actor, endpoint)), state) = (&mut self.live, &mut self.state) else { return };
        let call = || state.call(Callback::Stopped, endpoint, local, |cx| actor.stopped(exit, cx));
        if let Err(panic) = panic::catch(call) {
            tracing::error!(actor = %state.identity(), ?panic, "`stopped` panicked");
            state.identity().record_lost(1);
        }
        state.clear_timers(local);
        endpoint.release(state, local);
        // Only a task can still reach the actor.
        match state.has_stop_task() {
            true => panic::log("a destructor", || endpoint.close_socket()),
            false => {
                self.drop_tasks(local);
                self.drop_actor();
            }
        }
    }

    fn drop_actor(&mut self) {
        if let Some((actor, endpoint)) = self.live.take() {
            panic::discard(actor);
            panic::discard(endpoint);
        }
    }

    pub(crate) fn cancel_stop_work(&mut self, local: &mut LoopLocal) {
        if self.state.has_stop_work() {
            tracing::error!(actor = %self.state.identity(), "stop work cancelled: shutdown_deadline passed");
            self.state.identity().record_cut();
            self.forget_requests(local);
        }
    }

    /// Follows every event during stop work. Returns false if the actor is gone.
    pub(super) fn follow_stop_work(&mut self, local: &mut LoopLocal) -> bool {
        if self.state.has_stop_work() {
            return true;
        }
        let Some(work) = self.state.extra().stop_work.take() else { return true };
        local.cancel_timer(work.deadline_timer);
        let restart_delay = work.restart_delay.filter(|_| self.may_restart(local));
        self.finish(self.state.exit(), restart_delay, local)
    }

    fn finish(
        &mut self,
        exit: Exit,
        restart_delay: Option<Duration>,
        local: &mut LoopLocal,
    ) -> bool {
        self.forget_requests(local);
        self.drop_tasks(local);
        self.drop_actor();
        self.state.resume_mail();
        let Some(delay) = restart_delay else {
            if let Some(supervision) = self.supervision.take() {
                // A restart may have been planned when it stopped.
                self.state.mail.close(&exit);
                panic::discard(supervision);
            }
            if let Some(extra) = &mut self.state.extra {
                extra.requests.orphan_jobs();
            }
            self.state.mail.retire(exit);
            return false;
        };
        self.state.step(Step::Rest);
        self.state.mail.set_down(true);
        let at = local.shared.clock().now() + delay;
        local.set_timer(at, self.state.identity().key, TimerKind::Restart);
        true
    }

    fn may_restart(&self, local: &LoopLocal) -> bool {
        !local.shared.shutdown.has_begun() && !self.state.mail.is_stopping()
    }

    fn get_restart_delay(&mut self, why: &Exit, local: &LoopLocal) -> Option<Duration> {
        if self.supervision.is_none() || !self.may_restart(local) {
            return None;
        }
        let Supervision { policy, started, .. } = &mut **self.supervision.as_mut()?;
        let (clock, slot) = (local.shared.clock(), self.state.identity().key.slot);
        let ran = started.take().map_or(Duration::ZERO, |started| clock.now() - started);
        let mut delay = None;
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let noise = hasher.hash_one((clock.now().0, &local.shared.name, slot));
        panic::log("a restart policy", || {
            delay = policy.restart(&Ended { why, at: clock.instant(), ran, noise })
        });
        delay
    }

    /// Drops its timers, its requests and the tasks among those. Jobs still run.
    pub(super) fn forget_requests(&mut self, local: &mut LoopLocal) {
        self.state.clear_timers(local);
        let (Some(extra), mailbox) = (&mut self.state.extra, &self.state.mail.mailbox) else {
            return;
        };
        if self.supervision.is_some() {
            mailbox.give_up(extra.requests.asks());
        }
        if let Some(tasks) = &mut extra.tasks {
            tasks.clear_requests(local);
        }
        mailbox.dead_letters(extra.requests.clear(local));
    }

    pub(super) fn drop_tasks(&mut self, local: &mut LoopLocal) {
        if let Some(tasks) = self.state.extra.as_mut().and_then(|extra| extra.tasks.as_mut()) {
            tasks.clear(local);
        }
    }
}
