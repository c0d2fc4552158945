//! How an output or a backlog tells its actor's mailbox what its slow-consumer policy has decided,
//! and what it holds.

use std::sync::atomic::Ordering::Relaxed;

use super::{AnyMailbox, BufferUsage};
use crate::arena::Id;
use crate::pressure::{Origin, SlowConsumerPolicy};

/// What one queue has last reported.
#[derive(Default)]
pub(crate) struct UsageReport {
    id: Option<Id>,
    usage: BufferUsage,
}

impl UsageReport {
    pub fn is_empty(&self) -> bool {
        self.id.is_none()
    }

    /// Reports `usage`, completed from `policy`. Returns the origin to pass to [`evict`], if any.
    #[must_use]
    pub fn update(
        &mut self,
        owner: &dyn AnyMailbox,
        mut usage: BufferUsage,
        policy: Option<&mut SlowConsumerPolicy>,
    ) -> Option<Origin> {
        if let Some(policy) = &policy {
            usage.lag = policy.get_lag();
            usage.is_dropping = policy.is_dropping();
        }
        if usage != self.usage {
            self.usage = usage;
            self.id = owner.replace_usage(self.id, usage);
        }
        policy?.take_eviction()
    }
}

/// Evicts `actor` for falling behind `origin`. It logs, so no lock may be held.
pub(crate) fn evict(actor: &dyn AnyMailbox, origin: &Origin) {
    if actor.evict() {
        tracing::warn!(actor = %actor.identity(), "evicted as a slow consumer of shared traffic");
        if let Some(group) = origin.group() {
            group.evicted_count.fetch_add(1, Relaxed);
        }
    }
}
