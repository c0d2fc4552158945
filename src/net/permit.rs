//! Each accepted connection holds a permit, through which its listener counts it and its bytes.

use std::any::Any;
use std::sync::Arc;

use crate::error::{Exit, Timeout};
use crate::metrics::{ListenerStats, Traffic};
use crate::sync::Lock;

/// What the user's admission hook returned.
pub(super) type Guard = Box<dyn Any + Send>;

/// Counts as one open connection until it is dropped. It is one word, for an idle connection's sake.
pub(super) struct Permit(Arc<Grant>);

/// The connections of one listener on one loop share one, unless they have guards.
pub(super) struct Grant {
    /// Not reached through `stats`, whose memory every accept writes.
    traffic: Arc<Traffic>,
    /// Keeps the listener in snapshots.
    stats: Arc<ListenerStats>,
    /// Never locked: this only spares a guard from being `Sync`.
    _guard: Lock<Option<Guard>>,
}

impl Grant {
    pub fn new(stats: Arc<ListenerStats>, position: usize) -> Arc<Self> {
        let traffic = stats.traffic[position].clone();
        Arc::new(Self { traffic, stats, _guard: Lock::new(None) })
    }
}

impl Permit {
    pub fn new(shared: &Arc<Grant>, guard: Option<Guard>) -> Self {
        Self(match guard {
            None => shared.clone(),
            guard => Arc::new(Grant {
                traffic: shared.traffic.clone(),
                stats: shared.stats.clone(),
                _guard: Lock::new(guard),
            }),
        })
    }

    #[inline]
    pub fn traffic(&self) -> &Traffic {
        &self.0.traffic
    }

    pub fn count_exit(&self, why: &Exit, timeout: Option<Timeout>, in_handshake: bool) {
        let traffic = self.traffic();
        traffic.failed_handshakes.add(i64::from(in_handshake && !why.is_clean()));
        *traffic.exits.lock().entry(why.name()).or_default() += 1;
        if let Some(limit) = timeout {
            *traffic.timeouts.lock().entry(limit.get_name()).or_default() += 1;
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        // The acceptor drops one that no loop took.
        self.traffic().closed.add_shared(1);
    }
}
