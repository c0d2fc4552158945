//! Connects a connection's output to its [`SlowConsumerPolicy`], and its buffers to the memory
//! budget.

use std::sync::Arc;

use super::Link;
use crate::actor::{State, System, reclaim_memory};
use crate::codec::Payload;
use crate::driver::Time;
use crate::error::Exit;
use crate::event_loop::{Callback, LoopLocal};
use crate::mail::BufferUsage;
use crate::mail::{self, AnyMailbox, UsageReport};
use crate::net::Connection;
use crate::pressure::{Load, Reason, STILL_PERIOD, SlowConsumerPolicy, thread_context};

/// An unfinished frame, or held replies, of up to this size are not accounted for.
const MAX_UNCOUNTED_BYTES: usize = 4096;
/// For the memory budget, a peer has made progress each time that it has moved this much.
const PROGRESS_STEP_BYTES: usize = 64 * 1024;
/// A payload is shared from this size on, and copied below it, which is faster.
const MIN_SHARED_BYTES: usize = 8 * 1024;
/// If the output waits, anything larger than the reference to it is shared.
const MIN_SHARED_BYTES_WHILE_WAITING: usize = 64;

/// Present while the connection holds bytes that wait.
#[derive(Default)]
pub(super) struct Backpressure {
    /// Present from the first write above the high watermark until the low watermark.
    policy: Option<Box<SlowConsumerPolicy>>,
    report: UsageReport,
    /// What it counts for in the memory budget.
    charged_bytes: usize,
    /// What the actor holds for the peer, outside the output.
    buffered_bytes: usize,
    input_length: usize,
    /// While it waits for the peer: when that last moved a step, and the bytes since.
    progress_at: Option<Time>,
    moved_bytes: usize,
}

impl Link {
    pub fn is_full(&self) -> bool {
        self.get_policy().is_some()
    }

    #[inline]
    pub fn should_share(&self, length: usize) -> bool {
        let is_waiting = self.backpressure.is_some();
        length >= if is_waiting { MIN_SHARED_BYTES_WHILE_WAITING } else { MIN_SHARED_BYTES }
    }

    pub fn share(&mut self, payload: &Arc<Payload>, local: &LoopLocal) {
        payload.charge.get_or_init(|| System::of(local).budget.charge(payload.bytes.len()));
        self.output.share(payload.clone());
    }

    /// Sets the bytes that the actor holds for its peer outside the output. They count in the memory
    /// budget, and above that the connection is reset if its peer takes nothing.
    #[cfg(feature = "tokio")]
    #[inline]
    pub fn set_buffered_bytes(&mut self, bytes: usize) {
        if bytes > MAX_UNCOUNTED_BYTES || self.backpressure.is_some() {
            self.backpressure.get_or_insert_default().buffered_bytes = bytes;
        }
    }

    /// Charges the write just made, of `length` bytes above the high watermark, to its origin.
    #[cold]
    pub fn charge<C: Connection>(
        &mut self,
        length: usize,
        state: &mut State<C>,
        local: &LoopLocal,
    ) {
        let (identity, now, is_client) = (state.identity(), local.budget.now(), self.is_client());
        let (marks, load) = (identity.limits.output, Load::bytes(length));
        let level_before = Load::bytes(self.output.level() - length);
        let mut origin = thread_context::with(|send| send.origin.clone());
        if !C::PAUSE_ON_OWN_WRITES && origin.is_from(identity.origin()) {
            origin = identity.own.clone();
        }
        let was_writable = !self.is_full();
        let policy = self.backpressure.get_or_insert_default().policy.get_or_insert_with(|| {
            // If pushes could pause the input, two peers that stream at each other would deadlock.
            // A cycle through the network cannot be seen, so the outbound end gives way.
            let own_allowance = if is_client { marks.high } else { marks.hard };
            let [high, own_allowance, hard] = [marks.high, own_allowance, marks.hard]
                .map(|bytes| Load { items: usize::MAX, bytes });
            let consumer = identity.create_consumer(is_client, high, own_allowance);
            let queue = identity.queue_info(Reason::Output).with_hard_limit(hard);
            Box::new(SlowConsumerPolicy::new(consumer, queue, now))
        });
        policy.set_level(level_before, now);
        if was_writable && policy.add_first_write(&origin, load) {
            return;
        }
        let is_outcome = local.shared.stats.is_in(Callback::Outcome);
        let is_exempt = policy.is_exempt(&origin, is_outcome);
        let overflows = !is_exempt && policy.is_at_hard_limit(&origin);
        let count_queued_mail =
            || state.mail.mailbox.count_in_flight() + state.requests_in_flight();
        policy.add(&origin, load, is_exempt, count_queued_mail, now);
        if overflows {
            state.end(Exit::Overflow);
        }
    }

    /// Returns whether the output was full, and has room now.
    pub(super) fn release_at_low_watermark<C: Connection>(
        &mut self,
        state: &State<C>,
        now: Time,
    ) -> bool {
        let level = self.output.level();
        let Some(backpressure) = &mut self.backpressure else { return false };
        if let Some(policy) = &mut backpressure.policy {
            policy.set_level(Load::bytes(level), now);
        }
        backpressure.policy.take_if(|_| level <= state.identity().limits.output.low).is_some()
    }

    #[inline]
    pub(super) fn needs_review(&self) -> bool {
        self.backpressure.is_some()
            || !self.writable
            || self.output.held().max(self.input.len()) > MAX_UNCOUNTED_BYTES
    }

    /// Applies the slow-consumer policy and the memory budget. Returns when to do so again.
    pub(super) fn review<C: Connection>(
        &mut self,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) -> Time {
        let (now, high_watermark) = (local.budget.now(), state.identity().limits.output.high);
        let (level, held) = (self.output.level(), self.output.held());
        let is_blocked = (!self.writable || self.still_since().is_some()) && level > held;
        let is_stuck = is_blocked && level - held > high_watermark;
        state.hold_jobs(is_stuck && self.is_client() && C::PAUSE_ON_OWN_WRITES);

        let input_length =
            if self.input.len() > MAX_UNCOUNTED_BYTES { self.input.len() } else { 0 };
        let awaits_input = input_length > 0 && !self.intake.waiting;
        let backpressure = self.backpressure.get_or_insert_default();
        let mut next = Time::NEVER;
        let mut usage = BufferUsage::default();
        if let Some(policy) = &mut backpressure.policy {
            policy.set_level(Load::bytes(level), now);
            next = policy.review(is_blocked, now);
            if is_blocked && !policy.is_draining() {
                usage.stalled_bytes = level.saturating_sub(high_watermark);
            }
        }
        let awaits_output = is_blocked || backpressure.buffered_bytes > MAX_UNCOUNTED_BYTES;
        let mut charged_bytes = 0;
        if awaits_output || held + input_length > 0 {
            let other_bytes = input_length + backpressure.buffered_bytes;
            usage.held_bytes = level + other_bytes;
            charged_bytes = self.output.owned() + other_bytes;
        }
        let old_input_length = std::mem::replace(&mut backpressure.input_length, input_length);
        if !awaits_output {
            backpressure.moved_bytes += old_input_length.abs_diff(input_length);
        }
        usage.progress_at = backpressure.update_progress(awaits_output || awaits_input, now);
        backpressure.report(usage, charged_bytes, &*state.mail.mailbox, local);
        if charged_bytes > 0 && reclaim_memory(local) {
            next = next.min(now + STILL_PERIOD);
        }
        self.backpressure.take_if(|it| it.policy.is_none() && it.report.is_empty());
        next
    }

    /// Gives back what an ending connection holds.
    pub(super) fn release_backpressure<C: Connection>(
        &mut self,
        state: &State<C>,
        local: &mut LoopLocal,
    ) {
        if self.get_policy().is_some_and(SlowConsumerPolicy::pauses_direct_sender)
            && matches!(state.exit(), Exit::Stalled)
        {
            tracing::warn!(
                client = %state.identity(),
                "reset after reading nothing for `Limits::stall`, while it kept a sender paused; \
                 if that sender serves other clients too, call `declare_shared` in it"
            );
        }
        if let Some(mut backpressure) = self.backpressure.take() {
            backpressure.policy = None;
            backpressure.report(BufferUsage::default(), 0, &*state.mail.mailbox, local);
        }
    }

    fn get_policy(&self) -> Option<&SlowConsumerPolicy> {
        self.backpressure.as_ref()?.policy.as_deref()
    }
}

impl Backpressure {
    /// The kernel has taken `length` bytes.
    pub fn record_sent(&mut self, length: usize) {
        self.moved_bytes += length;
        if let Some(policy) = &self.policy {
            policy.paused().queue().record_progress();
        }
    }

    fn update_progress(&mut self, waits_for_peer: bool, now: Time) -> Option<Time> {
        if !waits_for_peer {
            self.progress_at = None;
        } else if self.progress_at.is_none() || self.moved_bytes >= PROGRESS_STEP_BYTES {
            self.progress_at = Some(now);
            self.moved_bytes = 0;
        }
        self.progress_at
    }

    fn report(
        &mut self,
        usage: BufferUsage,
        charged_bytes: usize,
        owner: &dyn AnyMailbox,
        local: &mut LoopLocal,
    ) {
        let old_bytes = std::mem::replace(&mut self.charged_bytes, charged_bytes);
        let mut change = local.memory_change + charged_bytes as isize - old_bytes as isize;
        System::of(local).budget.settle(&mut change);
        local.memory_change = change;
        if let Some(origin) = self.report.update(owner, usage, self.policy.as_deref_mut()) {
            mail::evict(owner, &origin);
        }
    }
}
