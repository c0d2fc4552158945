//! A listener's counts of connections and bytes. Each loop keeps its own, and a snapshot adds them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Counter;
use crate::driver::Address;
use crate::sync::Lock;

/// The figures of one listener. Counts run from its start.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ListenerSnapshot {
    /// Where it listens.
    pub address: Address,
    /// Connections that are open, or still shaking hands.
    pub open: u64,
    /// Connections that it has let in.
    pub accepted: u64,
    /// Connections that it closed at once, at its cap or because they were not admitted.
    pub refused: u64,
    /// Connections that failed or timed out in a stage's handshake.
    pub failed_handshakes: u64,
    /// Bytes that its connections have read from their sockets.
    pub received_bytes: u64,
    /// Bytes that they have written to their sockets.
    pub sent_bytes: u64,
    /// Connections that have ended, by [`Exit::name`](crate::Exit::name).
    pub exits: Vec<(&'static str, u64)>,
    /// Those that ended with [`Exit::TimedOut`](crate::Exit::TimedOut), by the limit that they reached:
    /// `handshake`, `codec_patience`, `silent_at_max_connections`, `stall_after_hangup`,
    /// `stall_on_cycle`, `drain_deadline` or `shutdown_deadline`.
    pub timeouts: Vec<(&'static str, u64)>,
}

pub(crate) struct ListenerStats {
    address: Address,
    /// Every acceptor adds to this one count, which keeps the cap exact.
    pub accepted: Counter,
    pub refused: Counter,
    /// One for each loop that serves it.
    pub traffic: Box<[Arc<Traffic>]>,
}

/// What a listener's connections on one loop have done.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Traffic {
    pub received: Counter,
    pub sent: Counter,
    pub closed: Counter,
    pub failed_handshakes: Counter,
    pub exits: CountsByName,
    pub timeouts: CountsByName,
}

type CountsByName = Lock<BTreeMap<&'static str, u64>>;

impl ListenerStats {
    pub fn new(address: Address, loops: usize) -> Arc<Self> {
        let traffic = (0..loops).map(|_| Arc::default()).collect();
        Arc::new(Self {
            address,
            accepted: Counter::default(),
            refused: Counter::default(),
            traffic,
        })
    }

    pub fn closed(&self) -> u64 {
        self.sum(|traffic| &traffic.closed)
    }

    pub fn snapshot(&self) -> ListenerSnapshot {
        let (closed, accepted) = (self.closed(), self.accepted.get());
        ListenerSnapshot {
            address: self.address.clone(),
            open: accepted.saturating_sub(closed),
            accepted,
            refused: self.refused.get(),
            failed_handshakes: self.sum(|traffic| &traffic.failed_handshakes),
            received_bytes: self.sum(|traffic| &traffic.received),
            sent_bytes: self.sum(|traffic| &traffic.sent),
            exits: self.sum_by_name(|traffic| &traffic.exits),
            timeouts: self.sum_by_name(|traffic| &traffic.timeouts),
        }
    }

    fn sum_by_name(&self, counts: fn(&Traffic) -> &CountsByName) -> Vec<(&'static str, u64)> {
        let mut sums = BTreeMap::new();
        for traffic in &self.traffic {
            for (&name, count) in counts(traffic).lock().iter() {
                *sums.entry(name).or_default() += count;
            }
        }
        sums.into_iter().collect()
    }

    fn sum(&self, counter: fn(&Traffic) -> &Counter) -> u64 {
        self.traffic.iter().map(|traffic| counter(traffic).get()).sum()
    }
}
