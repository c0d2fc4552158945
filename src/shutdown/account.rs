//! A loop's gate for outside senders, and its account of what a shutdown has lost.
//!
//! Each loss is counted where it happens, and any count makes the [`Report`] unclean.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use super::loop_state::Status;
use crate::event_loop::Identity;
use crate::sync::Lock;

const OPEN: u8 = 0;
/// Only code on the entered tokio runtime may send from outside.
const DRAINING: u8 = 1;
const CLOSED: u8 = 2;

/// What a shutdown had to leave undone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Whether something was left undone for lack of time.
    pub timed_out: bool,
    /// The actors that panicked, failed or were ended with requests or output unfinished. A
    /// connection among them was reset.
    pub cut: Vec<String>,
    /// The actors that missed messages, left items in a [`Backlog`](crate::Backlog) or had stop
    /// work fail, and how many of those each had.
    pub lost: Vec<(String, u64)>,
    /// Jobs that were accepted and never ran.
    pub abandoned_jobs: u64,
    /// The names of the threads that were stuck in users' code, and were left running.
    pub stuck_threads: Vec<String>,
    /// If anything was left undone: some of the actors, loops and pools that used up a phase's time.
    pub held_up_by: Vec<String>,
}

impl Report {
    /// Whether nothing was lost from the start of the shutdown.
    pub fn is_clean(&self) -> bool {
        *self == Self::default()
    }
}

/// The part of a loop's shutdown that every thread can reach.
#[derive(Default)]
pub(crate) struct Account {
    gate: AtomicU8,
    #[cfg(feature = "tokio")]
    pub tokio_id: std::sync::OnceLock<tokio::runtime::Id>,
    pub(super) status: Lock<Status>,
    losses: Lock<Losses>,
}

#[derive(Default)]
struct Losses {
    cut: Vec<String>,
    lost: BTreeMap<String, u64>,
}

impl Account {
    #[inline]
    pub fn has_begun(&self) -> bool {
        self.gate.load(SeqCst) != OPEN
    }

    /// Whether it refuses what the calling thread sends from outside a callback or a job.
    #[inline]
    pub fn refuses_outside_send(&self) -> bool {
        match self.gate.load(SeqCst) {
            OPEN => false,
            #[cfg(feature = "tokio")]
            DRAINING => {
                let current = tokio::runtime::Handle::try_current().map(|handle| handle.id());
                current.ok().is_none_or(|id| self.tokio_id.get() != Some(&id))
            }
            _ => true,
        }
    }

    pub(super) fn begin(&self) {
        self.gate.fetch_max(DRAINING, SeqCst);
    }

    pub(super) fn close_gate(&self) {
        self.gate.store(CLOSED, SeqCst);
    }

    pub(super) fn add_to(&self, report: &mut Report) {
        let Losses { cut, lost } = std::mem::take(&mut *self.losses.lock());
        report.cut.extend(cut);
        report.lost.extend(lost);
    }
}

impl Identity {
    /// During a shutdown, records that the actor has ended with work unfinished.
    pub fn record_cut(&self) {
        let account = &self.loop_handle.shutdown;
        if account.has_begun() {
            let name = self.to_string();
            account.losses.lock().cut.push(name);
        }
    }

    /// During a shutdown, records that `count` of its messages, backlog items or saves are lost.
    pub fn record_lost(&self, count: usize) {
        let account = &self.loop_handle.shutdown;
        if count > 0 && account.has_begun() {
            let name = self.to_string();
            *account.losses.lock().lost.entry(name).or_default() += count as u64;
        }
    }
}
