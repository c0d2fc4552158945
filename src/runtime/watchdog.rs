//! Names the callback that blocks a loop, while it still does.

use std::sync::Arc;
use std::time::Duration;

use flume::RecvTimeoutError;

use crate::driver::Time;
use crate::event_loop::LoopHandle;

/// Runs until the sender of `ended` is dropped.
pub(super) fn watch(
    loop_handles: Vec<Arc<LoopHandle>>,
    limit: Duration,
    ended: &flume::Receiver<()>,
) {
    // For each loop: the block that was last reported, and how long it must last to be again.
    let mut reported = vec![(Time::NEVER, limit); loop_handles.len()];
    while ended.recv_timeout((limit / 2).min(Duration::from_secs(60)))
        == Err(RecvTimeoutError::Timeout)
    {
        for (loop_handle, (block, threshold)) in loop_handles.iter().zip(&mut reported) {
            let now = loop_handle.clock().now();
            let Some((since, actor, callback)) = loop_handle.stats.running() else { continue };
            let blocked_for = now - since;
            if blocked_for >= if since == *block { *threshold } else { limit } {
                (*block, *threshold) = (since, 2 * blocked_for);
                tracing::warn!(name = %loop_handle.name, actor, callback, ?blocked_for, "a loop is blocked; offload slow work");
            }
        }
    }
}
