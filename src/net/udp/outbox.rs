//! The datagrams that an actor has sent and the kernel has yet to take.
//!
//! They wait here when the kernel has no room, and also to leave together in one system call.
//! `send_to` cannot return the error of a datagram that waits. So the first to each peer is sent
//! at once, and so is any that is longer than those before it. The rest are likely to succeed too.

use std::collections::VecDeque;
use std::{io, mem};

use super::recent::Recent;
use crate::driver::{Datagrams, Route, attempt};
use crate::event_loop::{Identity, LoopLocal};
use crate::limits::Capacity;
use crate::pressure::{self, Load, PauseGuard, QueueLevel, Reason, SendContext, thread_context};

/// The most datagrams that gather before they are sent.
const BATCH: usize = 64;
/// Copying a longer datagram costs about as much as the system call that it would save.
const LONGEST_GATHERED: usize = 2048;

pub(super) struct Outbox {
    /// The datagrams end to end, from `start` on. The memory is the loop's.
    bytes: Vec<u8>,
    start: usize,
    /// The length of each.
    queue: VecDeque<(usize, Route, Option<PauseGuard>)>,
    queue_level: QueueLevel,
    /// The longest datagram that the kernel has taken for each peer.
    proven: Recent<usize, 1792>,
    /// The kernel had no room, and has not signalled any since.
    pub is_blocked: bool,
}

impl Outbox {
    pub fn new() -> Self {
        let (bytes, start, queue, queue_level, is_blocked) = Default::default();
        Self { bytes, start, queue, queue_level, proven: Recent::new(), is_blocked }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn send(
        &mut self,
        socket: &mut dyn Datagrams,
        (bytes, route): (&[u8], Route),
        identity: &Identity,
        local: &mut LoopLocal,
    ) -> io::Result<()> {
        let (weight, capacity) = (pressure::weight(bytes.len()), capacity(identity));
        let longest = self.proven.get(&route.peer);
        // Gathering must not pause anyone, so it stops at the high watermark.
        let may_wait = Some(bytes.len()) <= longest
            && bytes.len() <= LONGEST_GATHERED
            && self.queue_level.fits(weight, &capacity);
        if !may_wait || self.queue.len() >= BATCH {
            self.flush(socket, identity, local);
        }
        if !may_wait && !self.is_blocked {
            if attempt(|| socket.send(bytes, route))?.is_some() {
                self.proven.insert(route.peer, bytes.len().max(longest.unwrap_or(0)));
                return Ok(());
            }
            self.is_blocked = true;
        }
        let pause_guard = thread_context::with(|send| {
            let send = SendContext { weight, ..send };
            self.queue_level.add(send, &capacity, || identity.queue_info(Reason::Output))
        });
        self.queue.push_back((bytes.len(), route, pause_guard.map_err(io::Error::other)?));
        local.buffers.lend(&mut self.bytes).extend_from_slice(bytes);
        Ok(())
    }

    /// Sends as many as the kernel will take.
    pub fn flush(
        &mut self,
        socket: &mut dyn Datagrams,
        identity: &Identity,
        local: &mut LoopLocal,
    ) {
        if !self.is_blocked && (3..=BATCH).contains(&self.queue.len()) {
            self.group_by_peer(local);
        }
        while !self.is_blocked && !self.is_empty() {
            let items = self.send_some(socket);
            let bytes = self.queue.drain(..items).map(|(length, ..)| length).sum();
            self.start += bytes;
            drop(self.queue_level.remove(Load { items, bytes }, &capacity(identity)));
        }
        if self.is_empty() {
            self.queue.shrink_to(BATCH);
            local.buffers.give(mem::take(&mut self.bytes));
            self.start = 0;
        } else if self.start > self.bytes.len() / 2 {
            self.bytes.drain(..mem::take(&mut self.start));
        }
    }

    /// A peer's datagrams can cross the kernel as one packet only if they lie side by side.
    fn group_by_peer(&mut self, local: &mut LoopLocal) {
        let runs = self.queue.make_contiguous().chunk_by(|one, next| one.1 == next.1).count();
        if 2 * runs <= self.queue.len() {
            return;
        }
        let (mixed, mut end) = (mem::take(&mut self.bytes), mem::take(&mut self.start));
        let with_bytes = |datagram: (usize, Route, _)| {
            end += datagram.0;
            (&mixed[end - datagram.0..end], datagram)
        };
        let mut all: Vec<_> = self.queue.drain(..).map(with_bytes).collect();
        // Stable, so each peer's stay in order.
        all.sort_by_key(|(_, (_, route, _))| route.peer);
        for (bytes, datagram) in all {
            local.buffers.lend(&mut self.bytes).extend_from_slice(bytes);
            self.queue.push_back(datagram);
        }
        local.buffers.give(mixed);
    }

    /// Returns how many datagrams have been sent or given up.
    fn send_some(&mut self, socket: &mut dyn Datagrams) -> usize {
        let bytes = &self.bytes[self.start..];
        let mut datagrams = self.queue.iter().map(|&(length, route, _)| (length, route));
        if self.queue.len() > 1
            && let sent @ 1.. = socket.send_batch(bytes, &mut datagrams)
        {
            return sent;
        }
        let (length, route, _) = self.queue[0];
        match attempt(|| socket.send(&bytes[..length], route)) {
            Ok(sent) => self.is_blocked = sent.is_none(),
            Err(error) => {
                tracing::warn!(%error, to = %route.peer, "cannot send a queued datagram");
                self.proven.remove(&route.peer);
            }
        }
        usize::from(!self.is_blocked)
    }
}

fn capacity(identity: &Identity) -> Capacity {
    Capacity { bytes: identity.limits.output, ..identity.limits.mailbox }
}
