//! Response data that waits for the client: its charge to the memory budget, and a timeout for
//! what an HTTP/2 client holds back by flow control.
//!
//! hyper drops a body once it has queued the last chunk, so only the chunks can tell that they
//! still wait: one is advanced as it is written, and then dropped. By then hyper cannot reset the
//! one stream, so the whole connection ends.

use std::cell::Cell;
use std::io::IoSlice;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Buf;
use pinloop::{MemoryCharge, task};

use crate::hyper::transport::Meter;

/// After a blocked loop, the timer fires before the client's window updates have been read.
const CATCH_UP: Duration = Duration::from_secs(1);
/// The charge is a multiple of this, so a small response does not touch the budget.
const CHARGE_STEP: usize = 16 * 1024;
/// Many clients send a window update only when their application has consumed half of the window,
/// and are silent until then. They are assumed to consume at least this much in each period.
const ASSUMED_BYTES_PER_PERIOD: usize = 256 * 1024;
/// The most that a client is assumed to have received and not consumed.
const MAX_UNCONSUMED_BYTES: usize = 8 * ASSUMED_BYTES_PER_PERIOD;

/// Counts a connection's unsent chunks. One timer serves them all, so none reads the clock.
pub(super) struct PendingData {
    meter: Arc<Meter>,
    bytes: Cell<usize>,
    charge: Cell<Option<MemoryCharge>>,
    period_index: Cell<u64>,
    /// Unsent chunks from this period.
    new_chunks: Cell<usize>,
    /// Unsent chunks from earlier periods.
    old_chunks: Cell<usize>,
    /// What the client has taken in this period.
    taken_bytes: Cell<usize>,
    /// How many periods some chunk has waited through.
    overdue_periods: Cell<u64>,
}

/// Ties a response to its connection's `PendingData`.
#[derive(Clone)]
pub(super) struct ResponseTracker {
    pending: Rc<PendingData>,
    counts_as_progress: bool,
}

pub(super) struct PendingChunk<D> {
    data: D,
    tracker: ResponseTracker,
    length: usize,
    period_index: u64,
}

impl PendingData {
    pub fn new(meter: Arc<Meter>) -> Rc<Self> {
        Rc::new(Self {
            meter,
            bytes: Cell::new(0),
            charge: Cell::new(None),
            period_index: Cell::new(0),
            new_chunks: Cell::new(0),
            old_chunks: Cell::new(0),
            taken_bytes: Cell::new(0),
            overdue_periods: Cell::new(0),
        })
    }

    pub fn track_response(self: &Rc<Self>) -> ResponseTracker {
        // A request may cross the GOAWAY. One that comes a period later ignores it, and must not
        // extend the timeout.
        let counts_as_progress = self.overdue_periods.get() < 2;
        ResponseTracker { pending: self.clone(), counts_as_progress }
    }

    /// Whether a handler, a body or a chunk of some response still exists.
    pub fn has_responses(self: &Rc<Self>) -> bool {
        Rc::strong_count(self) > 1
    }

    /// Whether a chunk has waited for a whole period, so that the client is due a GOAWAY.
    pub fn is_overdue(&self) -> bool {
        self.overdue_periods.get() > 0
    }

    /// Returns once a chunk has waited for a whole `period` in which the client made no progress.
    pub async fn wait_for_stall(&self, period: Duration) {
        let mut unconsumed_bytes = 0_usize;
        loop {
            let period_start = task::now();
            task::sleep(period).await;
            // The socket takes chunks in large steps, and drains in smaller ones.
            let is_reading = self.old_chunks.get() + self.new_chunks.get() > 0 && {
                let drain = self.meter.measure_drain().await;
                drain.observed_at > period_start
                    || (!drain.has_backlog && unconsumed_bytes >= ASSUMED_BYTES_PER_PERIOD)
            };
            let is_stalled =
                || self.old_chunks.get() > 0 && self.taken_bytes.get() == 0 && !is_reading;
            if is_stalled() {
                task::sleep(CATCH_UP).await;
                if is_stalled() {
                    return;
                }
            }
            if self.old_chunks.get() > 0 {
                self.overdue_periods.update(|count| count + 1);
            }
            unconsumed_bytes = unconsumed_bytes
                .saturating_sub(ASSUMED_BYTES_PER_PERIOD)
                .saturating_add(self.taken_bytes.take())
                .min(MAX_UNCONSUMED_BYTES);
            self.old_chunks.update(|count| count + self.new_chunks.take());
            self.period_index.update(|index| index + 1);
        }
    }

    #[inline]
    fn set_bytes(&self, bytes: usize) {
        let steps = bytes / CHARGE_STEP;
        if self.bytes.replace(bytes) / CHARGE_STEP != steps {
            self.set_charge(steps * CHARGE_STEP);
        }
    }

    fn set_charge(&self, bytes: usize) {
        self.charge.set(None);
        self.charge.set((bytes > 0).then(|| self.meter.handle.charge_memory(bytes)));
    }
}

impl<D: Buf> PendingChunk<D> {
    pub fn new(data: D, tracker: ResponseTracker) -> Self {
        let pending = &tracker.pending;
        let length = data.remaining();
        pending.new_chunks.update(|count| count + 1);
        pending.set_bytes(pending.bytes.get() + length);
        Self { data, length, period_index: pending.period_index.get(), tracker }
    }
}

impl<D> Drop for PendingChunk<D> {
    fn drop(&mut self) {
        let pending = &self.tracker.pending;
        let is_new = self.period_index == pending.period_index.get();
        let chunks = if is_new { &pending.new_chunks } else { &pending.old_chunks };
        chunks.update(|count| count - 1);
        pending.set_bytes(pending.bytes.get() - self.length);
    }
}

impl<D: Buf> Buf for PendingChunk<D> {
    fn remaining(&self) -> usize {
        self.data.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.data.chunk()
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        self.data.chunks_vectored(slices)
    }

    fn advance(&mut self, length: usize) {
        if self.tracker.counts_as_progress {
            self.tracker.pending.taken_bytes.update(|bytes| bytes.saturating_add(length));
        }
        self.data.advance(length);
    }
}
