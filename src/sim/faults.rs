//! What the simulator makes go wrong.

use std::time::Duration;

/// How often things go wrong, as chances from 0 to 1, for [`Sim::set_faults`](super::Sim::set_faults).
///
/// By default only those are on that a healthy machine has too.
///
/// ```
/// use pinloop::sim::{Faults, Sim};
///
/// let mut faults = Faults::default();
/// faults.resets = 0.01;
/// Sim::new(1).set_faults(faults);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Faults {
    /// A read or a write moves fewer bytes than it could. Default: 0.25.
    pub short_io: f64,
    /// A call is interrupted, a socket is full for a moment, or a poll brings an event without
    /// a cause, even for a socket that has closed. Default: 0.05.
    pub spurious: f64,
    /// A loop or a worker loses its CPU before a step. Default: 0.02.
    pub stalls: f64,
    /// The longest such stall, and the longest that connecting takes. Default: 500 µs.
    pub longest_stall: Duration,
    /// A read or a write finds that the connection was reset. Default: 0.
    pub resets: f64,
    /// A read finds that the peer ended its stream early, at any byte. Default: 0.
    pub half_closes: f64,
    /// The most that the clock moves on each time the runtime reads it. That is how work takes
    /// time, so at zero an actor that is always busy keeps its loop for ever. Default: 4 µs.
    pub creep: Duration,
}

/// How a poller breaks, for [`Sim::break_pollers`](super::Sim::break_pollers).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollerFault {
    /// Every poll is an error.
    Fails,
    /// Every poll returns at once with nothing.
    Spins,
}

impl Faults {
    /// No faults. The seed still decides the order of loops and workers, and the clock creeps.
    pub const NONE: Self = Self {
        short_io: 0.0,
        spurious: 0.0,
        stalls: 0.0,
        longest_stall: Duration::ZERO,
        resets: 0.0,
        half_closes: 0.0,
        creep: Duration::from_micros(4),
    };
}

impl Default for Faults {
    fn default() -> Self {
        let longest_stall = Duration::from_micros(500);
        Self { short_io: 0.25, spurious: 0.05, stalls: 0.02, longest_stall, ..Self::NONE }
    }
}
