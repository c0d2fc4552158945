//! A ready policy for restarting actors and reconnecting clients.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use pinloop::{Ended, Exit, Restart};

/// Restarts after a delay that doubles with each restart, until a budget is spent.
///
/// Each delay is drawn from between half of its nominal length and all of it, so that clients
/// that lost a server together do not return together. A simulation replays the draws.
///
/// ```
/// use std::time::Duration;
/// use pinloop::{Actor, Context, Runtime};
/// use pinloop_actors::supervise::Backoff;
///
/// struct Fragile;
///
/// impl Actor for Fragile {
///     type Message = u32;
///
///     fn message(&mut self, divisor: u32, _: &mut Context<Self>) {
///         println!("{}", 100 / divisor);
///     }
/// }
///
/// let runtime = Runtime::new()?;
/// let policy = Backoff::on_failure().budget(3, Duration::from_secs(10));
/// let fragile = runtime.spawn_supervised(policy, || Fragile)?;
/// fragile.send(0)?;
/// fragile.send(5)?; // A new `Fragile` handles this.
/// # Ok::<(), pinloop::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Backoff {
    restarts: fn(&Exit) -> bool,
    first: Duration,
    longest: Duration,
    budget: Option<(usize, Duration)>,
    /// The nominal length of the last delay.
    last: Option<Duration>,
    /// The restarts that still count against the budget.
    recent: VecDeque<Instant>,
}

impl Backoff {
    /// Restarts after any exit that is not [clean](Exit::is_clean), with delays from 10 ms to
    /// 10 s, at most 10 times in a minute. This is the default.
    pub fn on_failure() -> Self {
        Self {
            restarts: |why| !why.is_clean(),
            first: Duration::from_millis(10),
            longest: Duration::from_secs(10),
            budget: Some((10, Duration::from_secs(60))),
            last: None,
            recent: VecDeque::new(),
        }
    }

    /// For [`connect_supervised`](pinloop::Loops::connect_supervised): connects again for ever,
    /// with delays from 100 ms to 10 s, unless the client itself closed the connection.
    /// To drop a connection and get a new one, call [`abort`](pinloop::Context::abort).
    pub fn reconnect() -> Self {
        let first = Duration::from_millis(100);
        Self { first, ..Self::on_failure() }
            .when(|why| !matches!(why, Exit::Stopped | Exit::ClosedFor(_)))
            .forever()
    }

    /// Chooses the exits that lead to a restart.
    pub fn when(self, restarts: fn(&Exit) -> bool) -> Self {
        Self { restarts, ..self }
    }

    /// Delays begin at `first` and double up to `longest`. They begin again once the actor has
    /// run for `longest`.
    pub fn delays(self, first: Duration, longest: Duration) -> Self {
        Self { first, longest, ..self }
    }

    /// Lets the actor end if it would need more than `restarts` within `period`.
    pub fn budget(self, restarts: usize, period: Duration) -> Self {
        Self { budget: Some((restarts, period)), ..self }
    }

    /// Removes the budget.
    pub fn forever(self) -> Self {
        Self { budget: None, ..self }
    }

    fn spend(&mut self, now: Instant) -> bool {
        let Some((restarts, period)) = self.budget else { return true };
        while self.recent.pop_front_if(|at| now - *at >= period).is_some() {}
        self.recent.push_back(now);
        self.recent.len() <= restarts
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self::on_failure()
    }
}

impl Restart for Backoff {
    fn restart(&mut self, ended: &Ended<'_>) -> Option<Duration> {
        if !(self.restarts)(ended.why) {
            return None;
        }
        if !self.spend(ended.at) {
            tracing::error!(why = %ended.why, "an actor has spent its restart budget");
            return None;
        }
        let last = self.last.filter(|_| ended.ran < self.longest);
        let nominal = last.map_or(self.first, |last| last.saturating_mul(2)).min(self.longest);
        self.last = Some(nominal);
        Some(nominal - (nominal / 2048) * (ended.noise % 1024) as u32)
    }
}
