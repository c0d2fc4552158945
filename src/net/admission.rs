//! Which clients a listener lets in: its cap on connections, and the user's hook.
//!
//! A listener may have several *acceptors*, on different loops.

use std::fmt;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use super::permit::Guard;
use crate::actor::System;
use crate::driver::{Address, OwnedStream, Time, count_reserved_descriptors};
use crate::error::Timeout;
use crate::event_loop::LoopLocal;
use crate::limits::Limits;
use crate::mail::AnyMailbox;
use crate::metrics::ListenerStats;
use crate::panic;
use crate::pressure::Origin;
use crate::sync::Lock;

/// A listener logs at most one warning about refusals in this period.
const WARNING_PERIOD: Duration = Duration::from_secs(10);
/// The limit on descriptors can change, but asking costs a system call.
const LIMIT_LASTS: Duration = Duration::from_millis(10);

pub(super) type Admit = Box<dyn Fn(&Address) -> Option<Guard> + Send + Sync>;

/// What all the acceptors of one listener share.
pub(super) struct Rules {
    pub max_connections: u64,
    pub admit: Option<Admit>,
    pub stats: Arc<ListenerStats>,
    /// One for each acceptor. A client's origin points to that of its acceptor.
    pub origins: Vec<Origin>,
    /// Locked only at the cap.
    pub silent: Lock<Silent>,
    pub address: Address,
    pub next_warning: Lock<Time>,
}

/// Why a client is closed at once.
enum Refusal {
    DescriptorLimit(RawFd),
    MaxConnections(u64),
    Disconnected,
    Hook,
}

/// The clients that had exchanged no byte at the last search.
#[derive(Default)]
pub(super) struct Silent {
    /// Each with the time at which it connected, the oldest last.
    clients: Vec<(Time, Arc<dyn AnyMailbox>)>,
    next_search: Time,
}

/// The rules, as one acceptor applies them.
pub(super) struct Admission {
    rules: Arc<Rules>,
    /// How many connections had closed when they were last counted.
    closed: u64,
    descriptor_limit: RawFd,
    limit_expires: Time,
}

impl Admission {
    pub fn new(rules: Arc<Rules>) -> Self {
        Self { rules, closed: 0, descriptor_limit: 0, limit_expires: Time(0) }
    }

    /// Counts a client as accepted and returns its guard, if it may come in.
    pub fn admit_connection(
        &mut self,
        client: &OwnedStream,
        limits: &Limits,
        local: &LoopLocal,
    ) -> Option<Option<Guard>> {
        match self.check_limits(client, limits.handshake, local) {
            Ok(guard) => Some(guard),
            Err(refusal) => {
                self.rules.record_refusal(&refusal, local);
                None
            }
        }
    }

    pub fn has_open(&mut self, at_least: u64) -> bool {
        self.exceeds_closed(self.rules.stats.accepted.get(), at_least)
    }

    /// Every loop has its own count of closes, so they are added up only when it matters.
    fn exceeds_closed(&mut self, accepted: u64, by: u64) -> bool {
        if accepted.saturating_sub(self.closed) >= by {
            self.closed = self.rules.stats.closed();
        }
        accepted.saturating_sub(self.closed) >= by
    }

    fn check_limits(
        &mut self,
        client: &OwnedStream,
        handshake_timeout: Duration,
        local: &LoopLocal,
    ) -> Result<Option<Guard>, Refusal> {
        // A new descriptor is the lowest that is free, so it shows how many are taken.
        let limit = self.descriptor_limit(local);
        let (free, reserved) = (limit - client.descriptor(), count_reserved_descriptors(limit));
        // If it is not the clients that have taken them, turning clients away would not help.
        let is_short = free <= reserved && self.has_open(reserved as u64 / 8);
        if is_short && free <= reserved / 2 {
            return Err(Refusal::DescriptorLimit(limit));
        }
        let is_full = is_short || self.has_open(self.rules.max_connections);
        let find_evictable = |rules: &Rules| {
            rules.find_silent(handshake_timeout, local).ok_or(match is_short {
                true => Refusal::DescriptorLimit(limit),
                false => Refusal::MaxConnections(rules.max_connections),
            })
        };
        let mut evicted = is_full.then(|| find_evictable(&self.rules)).transpose()?;
        let guard = self.rules.ask_hook(client)?;
        // Another acceptor may have reached the cap meanwhile.
        if !is_full && !self.try_count_connection() {
            evicted = Some(find_evictable(&self.rules)?);
        }
        if let Some(client) = evicted {
            self.rules.stats.accepted.add_shared(1);
            client.time_out(Timeout::Silent);
        }
        Ok(guard)
    }

    /// Counts one more connection, unless that would pass the cap.
    fn try_count_connection(&mut self) -> bool {
        loop {
            let accepted = self.rules.stats.accepted.get();
            if self.exceeds_closed(accepted, self.rules.max_connections) {
                return false;
            }
            if self.rules.stats.accepted.step_from(accepted) {
                return true;
            }
        }
    }

    fn descriptor_limit(&mut self, local: &LoopLocal) -> RawFd {
        if local.budget.now() >= self.limit_expires {
            self.descriptor_limit = System::of(local).driver.descriptor_limit();
            self.limit_expires = local.budget.now() + LIMIT_LASTS;
        }
        self.descriptor_limit
    }
}

impl Rules {
    /// Only a limit is worth a warning: the other reasons are not the operator's to fix.
    fn record_refusal(&self, refusal: &Refusal, local: &LoopLocal) {
        local.shared.stats.refused_connections.add(1);
        self.stats.refused.add_shared(1);
        let is_limit = matches!(refusal, Refusal::DescriptorLimit(_) | Refusal::MaxConnections(_));
        let mut next_warning = self.next_warning.lock();
        if is_limit && local.budget.now() >= *next_warning {
            *next_warning = local.budget.now() + WARNING_PERIOD;
            let total_refused = self.stats.refused.get();
            tracing::warn!(listener = %self.address, total_refused, "connection refused: {refusal}");
        } else {
            tracing::debug!(listener = %self.address, "connection refused: {refusal}");
        }
    }

    /// A client that has exchanged no byte for longer than `timeout`.
    fn find_silent(&self, timeout: Duration, local: &LoopLocal) -> Option<Arc<dyn AnyMailbox>> {
        let (now, silent) = (local.budget.now(), &mut *self.silent.lock());
        // Whoever has connected since the last search is too young.
        if now >= silent.next_search {
            let all = clients(&self.origins, local);
            silent.clients = all.filter_map(|it| Some((it.silent_since()?, it))).collect();
            silent.clients.sort_by_key(|(since, _)| std::cmp::Reverse(*since));
            silent.next_search = now + timeout / 2;
        }
        let oldest = std::iter::from_fn(|| silent.clients.pop_if(|it| now > it.0 + timeout));
        oldest.map(|(_, client)| client).find(|client| client.silent_since().is_some())
    }

    fn ask_hook(&self, client: &OwnedStream) -> Result<Option<Guard>, Refusal> {
        let Some(admit) = &self.admit else { return Ok(None) };
        let peer = match client.peer_address().or(Err(Refusal::Disconnected))? {
            Address::Ip(peer) => Address::Ip((peer.ip().to_canonical(), peer.port()).into()),
            peer => peer,
        };
        let mut guard = None;
        panic::log("an admission hook", || guard = admit(&peer));
        guard.map(Some).ok_or(Refusal::Hook)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DescriptorLimit(limit) => {
                write!(f, "the descriptor limit (RLIMIT_NOFILE, {limit}) is nearly reached")
            }
            Self::MaxConnections(limit) => write!(f, "max_connections ({limit}) reached"),
            Self::Disconnected => f.write_str("the client has disconnected"),
            Self::Hook => f.write_str("the `admit` hook returned `None`"),
        }
    }
}

/// The connections, on any loop, that the acceptors with these origins have let in.
pub(super) fn clients(
    acceptors: &[Origin],
    local: &LoopLocal,
) -> impl Iterator<Item = Arc<dyn AnyMailbox>> {
    let is_ours = |origin: &Origin| acceptors.iter().any(|ours| ours.id() == origin.id());
    let all =
        System::of(local).loop_handles().flat_map(|loop_handle| loop_handle.actors.mailboxes());
    all.filter(move |it| it.identity().origin().listener().is_some_and(is_ours))
}
