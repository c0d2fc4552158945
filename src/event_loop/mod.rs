//! One event loop: a poller, an inbox, timers, and the actors that they wake.

mod actor_table;
mod buffers;
mod inbox;
mod loop_handle;
mod loop_local;
#[cfg(all(test, loom))]
mod models;
mod run_queue;
mod stats;
mod time_budget;
mod timers;

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub(crate) use self::buffers::Buffers;
use self::loop_local::Due;
pub(crate) use self::loop_local::{AnyActor, Event, LoopLocal, TimerKind};
pub use actor_table::ActorId;
pub(crate) use actor_table::{Identity, Role};

pub use loop_handle::DeadLetter;
pub(crate) use loop_handle::{LoopHandle, Observer, Signal, Wake};

pub(crate) use run_queue::pop_task_wake;
pub(crate) use stats::Callback;

use crate::driver::{Driver, Ready, Time};
use crate::error::Error;
use crate::limits::Capacity;
use crate::panic;
use crate::pressure::{Entry, thread_context};
use crate::shutdown::{self, Phase};
use crate::spin::Spinner;
use crate::sync::channel;

/// The longest budget of one phase of a turn, so that no other waits for longer.
const PHASE_CEILING: Duration = Duration::from_millis(1);
/// The least time that mail gets, so that it moves when no socket is ready.
const MAIL_FLOOR: Duration = Duration::from_micros(100);
/// A poller that returns early and empty this often in a row is spinning.
const SPIN_LIMIT: u32 = 512;
/// Buffers left unused for this long are freed.
const TRIM_PERIOD: Duration = Duration::from_secs(1);
/// Pollers overflow on very long waits.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

pub(crate) struct EventLoop {
    local: LoopLocal,
    inbox: channel::Receiver<Signal>,
    /// Rests here between turns, and in a thread-local during one.
    ready: run_queue::Queue,
    events: Vec<(u64, Ready)>,
    io_ratio: u32,
    empty_polls: u32,
    trim_at: Time,
    /// When the poller last answered. A later timer waits for the next turn, so that input which
    /// came before its deadline is seen first, however long a callback has blocked the loop.
    polled_at: Time,
    had_signal: bool,
}

/// A loop that has not met its thread yet.
pub(crate) type MakeLoop = Box<dyn FnOnce() -> EventLoop + Send>;

impl EventLoop {
    pub fn prepare(
        place: (&str, usize),
        driver: &dyn Driver,
        io_ratio: u8,
        publishes: Capacity,
        observer: Option<Observer>,
    ) -> Result<(Arc<LoopHandle>, MakeLoop), Error> {
        let (poller, waker) = driver.poller()?;
        let (loop_handle, inbox) =
            LoopHandle::new(place, driver.clock(), waker, publishes, observer);
        let make = {
            let loop_handle = loop_handle.clone();
            move || Self {
                local: LoopLocal::new(loop_handle, poller),
                inbox,
                ready: run_queue::Queue::new(),
                events: Vec::new(),
                io_ratio: io_ratio.into(),
                empty_polls: 0,
                trim_at: Time::NEVER,
                polled_at: Time::default(),
                had_signal: false,
            }
        };
        Ok((loop_handle, Box::new(make)))
    }

    /// Turns until the runtime ends.
    pub fn run(mut self) {
        thread_context::allow_blocking(false);
        let mut spinner = Spinner::default();
        while !self.is_finished() {
            let wait = if self.await_mail(&mut spinner) {
                Some(Duration::ZERO)
            } else {
                self.choose_wait()
            };
            self.turn(wait);
        }
    }

    pub fn is_finished(&self) -> bool {
        self.local.shutdown.phase == Phase::Exit
    }

    /// No wait if work is ready, else until the next timer. `None` is until woken.
    pub fn choose_wait(&mut self) -> Option<Duration> {
        if self.has_work() || !self.local.shared.inbox.may_sleep(&self.inbox) {
            return Some(Duration::ZERO);
        }
        let next = self.local.timers.next().min(self.trim_at);
        (next != Time::NEVER).then(|| (next - self.local.budget.look()).min(LONGEST_WAIT))
    }

    pub fn turn(&mut self, wait: Option<Duration>) {
        let _sends = thread_context::scope(Entry::Inside);
        let turn = run_queue::enter(&self.local.shared, &mut self.ready);
        self.poll(wait);
        let start = self.local.budget.now();
        let io_time = self.serve_sockets() + self.run_handshakes();
        self.run_timers_and_mail(io_time);
        self.finish_turn();
        self.local.shared.stats.lag.record(self.local.budget.now() - start);
        turn.leave(&mut self.ready);
    }

    /// After mail from another thread, more is likely within microseconds. True if it came.
    fn await_mail(&self, spinner: &mut Spinner) -> bool {
        let signalled = &self.local.shared.signalled;
        self.had_signal && !self.has_work() && spinner.spin(|| signalled.load(Relaxed))
    }

    fn has_work(&self) -> bool {
        !(self.ready.is_empty()
            && self.local.readable.is_empty()
            && self.local.handshakes.is_empty()
            && self.local.unflushed.is_empty())
    }

    fn poll(&mut self, wait: Option<Duration>) {
        let before = self.local.budget.now();
        self.local.shared.stats.rest();
        self.local.shared.meter.loop_time.store(0, Relaxed);
        let result = self.local.poller.poll(wait, &mut self.events);
        self.local.shared.inbox.woke();
        let waited = self.local.budget.restart() - before;

        if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Interrupted) {
            self.polled_at = before + waited;
        }
        let early = self.events.is_empty() && wait.is_none_or(|wait| waited < wait);
        match result {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => self.rebuild_poller(&error),
            Ok(()) if early => {
                self.local.shared.stats.empty_polls.add(1);
                self.empty_polls += 1;
                if self.empty_polls >= SPIN_LIMIT {
                    self.rebuild_poller(&"it keeps returning early and empty");
                }
            }
            Ok(()) => self.empty_polls = 0,
        }
        for (token, ready) in self.events.drain(..) {
            self.local.dispatch(token.into(), Event::Ready(ready));
        }
    }

    #[cold]
    fn rebuild_poller(&mut self, why: &dyn std::fmt::Display) {
        let name = self.local.shared.name.clone();
        self.empty_polls = 0;
        match self.local.poller.rebuild() {
            Ok(()) => {
                tracing::warn!(%name, %why, "rebuilt the poller");
                self.local.shared.stats.rebuilds.add(1);
                self.local.broadcast(Event::Register);
            }
            Err(error) => {
                tracing::error!(%name, %why, %error, "cannot rebuild the poller");
                // With no poller to wait in, this is all that keeps the retries from spinning.
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    }

    /// Serves each ready socket once. Those that time leaves out go first in the next turn.
    fn serve_sockets(&mut self) -> Duration {
        let local = &mut self.local;
        let start = local.budget.allow(PHASE_CEILING);
        if local.readable.is_empty() {
            return Duration::ZERO;
        }
        for _ in 0..local.readable.len() {
            let Some(key) = local.readable.pop_front() else { break };
            local.dispatch(key, Event::Read);
            if !local.budget.tick(&mut 0) {
                break;
            }
        }
        let spent = local.budget.look() - start;
        local.shared.stats.io_time.add_time(spent);
        spent
    }

    /// Goes on with handshakes, oldest first, for one budget.
    #[inline]
    fn run_handshakes(&mut self) -> Duration {
        let local = &mut self.local;
        if local.handshakes.is_empty() {
            return Duration::ZERO;
        }
        let start = local.budget.allow(PHASE_CEILING);
        for _ in 0..local.handshakes.len() {
            let Some(key) = local.handshakes.pop_front() else { break };
            local.dispatch(key, Event::Handshake);
            if local.budget.look() >= start + PHASE_CEILING {
                break;
            }
        }
        let spent = local.budget.now() - start;
        local.shared.stats.io_time.add_time(spent);
        spent
    }

    fn run_timers_and_mail(&mut self, io_time: Duration) {
        self.take_inbox();
        if run_queue::len() == 0 && self.local.timers.next() > self.polled_at {
            return;
        }
        let budget = match self.io_ratio {
            100 => Duration::MAX,
            ratio => (io_time * (100 - ratio) / ratio).clamp(MAIL_FLOOR, PHASE_CEILING),
        };
        // Each gets the whole budget, so that neither can starve the other.
        let start = self.local.budget.allow(budget);
        self.run_timers(self.polled_at);
        self.local.budget.allow(budget);
        self.run_mail();
        self.local.shared.stats.task_time.add_time(self.local.budget.look() - start);
    }

    fn run_timers(&mut self, now: Time) {
        let local = &mut self.local;
        for _ in 0..local.timers.len() {
            let Some((deadline, due)) = local.timers.pop(now) else { break };
            local.shared.stats.timer_lag.set_time(local.budget.now() - deadline);
            match due {
                Due::Timer(key, timer_id) => local.dispatch(key, Event::Timer(timer_id)),
                Due::Waker(waker) => waker.wake(),
            }
            if !local.budget.tick(&mut 0) {
                break;
            }
        }
    }

    fn run_mail(&mut self) {
        // With no budget to end the phase, it ends with what was waiting when it began.
        let mut left = if self.io_ratio == 100 { run_queue::len() } else { usize::MAX };
        while left > 0
            && let Some((key, wake)) = run_queue::pop()
        {
            if wake == Wake::Publishes {
                let LoopLocal { shared, budget, .. } = &mut self.local;
                shared.deliver_publishes(&mut || !budget.tick(&mut 1));
                budget.tick(&mut 0);
            } else if wake == Wake::ShutdownPoll {
                shutdown::poll_loop(&mut self.local);
            } else {
                self.local.dispatch(key, Event::Wake(wake));
            }
            left = if self.local.budget.is_spent() { 0 } else { left - 1 };
        }
    }

    fn take_inbox(&mut self) {
        self.local.shared.signalled.store(false, Relaxed);
        let waiting = self.inbox.len();
        self.had_signal = waiting > 0;
        for signal in self.inbox.try_iter().take(waiting) {
            match signal {
                Signal::Wake(key, wake) => run_queue::push(key, wake),
                Signal::At(time, waker) => drop(self.local.timers.insert(time, Due::Waker(waker))),
                Signal::Call(call) => call(&mut self.local),
            }
        }
    }

    /// Runs end-of-turn tasks, then submits new jobs to their pools and flushes each socket once.
    fn finish_turn(&mut self) {
        let local = &mut self.local;
        let start = local.budget.now();
        for task in std::mem::take(&mut local.last_closures) {
            panic::log("a task", task);
        }
        local.staged_jobs.submit();
        if !local.unflushed.is_empty() {
            for _ in 0..local.unflushed.len() {
                let Some(key) = local.unflushed.pop_front() else { break };
                local.dispatch(key, Event::Flush);
                local.budget.tick(&mut 0);
            }
            local.shared.stats.io_time.add_time(local.budget.look() - start);
            // A flush can run callbacks.
            local.staged_jobs.submit();
        }
        self.trim();
    }

    fn trim(&mut self) {
        let local = &mut self.local;
        let now = local.budget.now();
        if now >= self.trim_at {
            self.trim_at = Time::NEVER;
            local.buffers.trim();
            for key in std::mem::take(&mut local.untrimmed) {
                local.dispatch(key, Event::Trim);
            }
        }
        let needs_trim = !local.untrimmed.is_empty() || local.buffers.is_worth_trimming();
        if self.trim_at == Time::NEVER && needs_trim {
            self.trim_at = now + TRIM_PERIOD;
        }
    }
}

impl Drop for EventLoop {
    fn drop(&mut self) {
        // Queued signals and publishes would outlive the loop, and they hold its handle.
        self.local.shared.close();
        self.inbox.try_iter().for_each(panic::discard);
    }
}
