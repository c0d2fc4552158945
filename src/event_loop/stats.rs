//! What a loop publishes about itself, for snapshots and the watchdog.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use crate::driver::Time;
use crate::metrics::{Counter, Recorder};
use crate::sync::QuickLock;

/// Well above a turn, and above the time slice that another thread may take from a loop.
const BLOCKED_AFTER: Duration = Duration::from_millis(50);

/// The users' code that a loop can be in.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Callback {
    Constructor,
    Started,
    Message,
    Outcome,
    Timer,
    Task,
    Resumed,
    Lagged,
    Frame,
    Datagram,
    Writable,
    Idle,
    Eof,
    ShuttingDown,
    Closing,
    Stopped,
    Stage,
}

const CALLBACKS: &[&str] = &[
    "constructor",
    "started",
    "message",
    "outcome",
    "timer",
    "task",
    "resumed",
    "lagged",
    "frame",
    "datagram",
    "writable",
    "idle",
    "eof",
    "shutting_down",
    "closing",
    "stopped",
    "stage",
];

/// On a cache line of its own, since the loop writes it all the time.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct LoopStats {
    /// When the loop last looked at the clock, or `NEVER` while it polls.
    pulse: Counter,
    /// The index of an actor type in `names`, and a callback.
    running: AtomicU32,
    pub io_time: Counter,
    pub task_time: Counter,
    pub timer_lag: Counter,
    pub empty_polls: Counter,
    pub rebuilds: Counter,
    pub connections: Counter,
    pub refused_connections: Counter,
    pub wake_ups: Counter,
    pub dead_letters: Counter,
    pub lag: Recorder,
    names: QuickLock<Vec<&'static str>>,
}

impl LoopStats {
    /// A number for an actor type, since a name does not fit in an atomic.
    pub fn intern(&self, name: &'static str) -> u16 {
        let mut names = self.names.lock();
        let known = names.iter().position(|known| std::ptr::eq(*known, name));
        known.unwrap_or_else(|| {
            names.push(name);
            names.len() - 1
        }) as u16
    }

    #[inline]
    pub fn run(&self, name: u16, callback: Callback) {
        self.running.store(u32::from(name) << 8 | callback as u32, Relaxed);
    }

    #[inline]
    pub fn is_in(&self, callback: Callback) -> bool {
        self.running.load(Relaxed) & 0xff == callback as u32
    }

    pub fn get_name(&self, index: u16) -> &'static str {
        self.names.lock()[usize::from(index)]
    }

    pub fn beat(&self, now: Time) {
        self.pulse.set(now.0);
    }

    pub fn rest(&self) {
        self.beat(Time::NEVER);
    }

    pub fn is_blocked(&self, now: Time) -> bool {
        self.busy_since().is_some_and(|since| now >= since + BLOCKED_AFTER)
    }

    /// Since when the loop has been at work without a break, in which actor type and callback.
    pub fn running(&self) -> Option<(Time, &'static str, &'static str)> {
        let since = self.busy_since()?;
        let running = self.running.load(Relaxed) as usize;
        Some((since, self.names.lock().get(running >> 8)?, CALLBACKS[running & 0xff]))
    }

    fn busy_since(&self) -> Option<Time> {
        Some(Time(self.pulse.get())).filter(|since| (1..u64::MAX).contains(&since.0))
    }
}
