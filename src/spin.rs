//! Waiting a few microseconds awake. Between two threads that are trading messages, that is
//! much cheaper than a sleep and a wake-up.

use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{hint, thread};

/// About the cost of being woken.
const LONGEST_SPIN: Duration = Duration::from_micros(20);
/// When spinning keeps failing, it is tried once in this many chances.
const LONGEST_BACKOFF: u32 = 1024;

/// With one CPU, the other thread cannot run until this one sleeps.
static HAS_COMPANY: LazyLock<bool> =
    LazyLock::new(|| thread::available_parallelism().is_ok_and(|cpus| cpus.get() > 1));

/// To be called before any thread is pinned, since such a thread sees one CPU.
pub(crate) fn count_cpus() {
    LazyLock::force(&HAS_COMPANY);
}

/// Spins only for as long as that has been paying, so it costs nothing at low load.
#[derive(Clone, Copy, Default)]
pub(crate) struct Spinner {
    skip: u32,
    backoff: u32,
}

impl Spinner {
    /// Returns whether `ready` came true.
    pub fn spin(&mut self, ready: impl Fn() -> bool) -> bool {
        if self.skip > 0 || !*HAS_COMPANY {
            self.skip = self.skip.saturating_sub(1);
            return false;
        }
        let start = Instant::now();
        loop {
            if ready() {
                self.backoff -= self.backoff.div_ceil(8);
                return true;
            } else if start.elapsed() >= LONGEST_SPIN {
                self.skip = self.backoff;
                self.backoff = LONGEST_BACKOFF.min(2 * self.backoff + 1);
                return false;
            }
            hint::spin_loop();
        }
    }
}
