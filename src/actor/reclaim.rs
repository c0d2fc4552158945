//! When the memory budget is exceeded, resets the connections whose peers are not reading, or not
//! finishing a frame. Those that hold the most bytes and have been still for longest go first.

use std::cmp::Reverse;

use super::System;
use crate::error::Exit;
use crate::event_loop::LoopLocal;
use crate::pressure::STILL_PERIOD;

/// Any loop may do it, and chooses among the connections of all. Returns whether the budget is
/// exceeded, in which case the caller tries again after [`STILL_PERIOD`].
pub(crate) fn reclaim_memory(local: &LoopLocal) -> bool {
    let (system, now) = (System::of(local), local.budget.now());
    let Some(mut excess) = system.budget.begin_reclaim(now) else {
        return system.budget.is_exceeded();
    };
    let mut candidates = Vec::new();
    for mailbox in system.loop_handles().flat_map(|loop_handle| loop_handle.actors.mailboxes()) {
        let (mut held_bytes, mut score) = (0, 0);
        for usage in mailbox.get_usages() {
            held_bytes += usage.held_bytes;
            if let Some(since) = usage.progress_at.filter(|since| now >= *since + STILL_PERIOD) {
                score += usage.held_bytes as u128 * (now - since).as_nanos();
            }
        }
        if score > 0 {
            candidates.push((score, held_bytes, mailbox));
        }
    }
    candidates.sort_by_key(|(score, ..)| Reverse(*score));
    for (_, held_bytes, mailbox) in candidates {
        if excess == 0 {
            break;
        }
        tracing::warn!(connection = %mailbox.identity(), held_bytes, "reset to keep within `memory_budget`");
        mailbox.abort(Exit::OverBudget);
        excess = excess.saturating_sub(held_bytes);
    }
    true
}
