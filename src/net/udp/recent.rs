//! A bounded table of what is known about a UDP socket's peers.

use std::mem;
use std::net::SocketAddr;

use ahash::AHashMap;

/// Remembers a peer until at least `PEERS` others have been inserted.
pub(super) struct Recent<V, const PEERS: usize> {
    /// When this is full, it replaces `older`.
    newer: AHashMap<SocketAddr, V>,
    older: AHashMap<SocketAddr, V>,
}

impl<V: Copy, const PEERS: usize> Recent<V, PEERS> {
    pub fn new() -> Self {
        Self { newer: AHashMap::new(), older: AHashMap::new() }
    }

    #[inline]
    pub fn get(&self, peer: &SocketAddr) -> Option<V> {
        self.newer.get(peer).or_else(|| self.older.get(peer)).copied()
    }

    pub fn insert(&mut self, peer: SocketAddr, value: V) {
        if self.newer.len() >= PEERS {
            mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(peer, value);
    }

    pub fn remove(&mut self, peer: &SocketAddr) {
        self.newer.remove(peer);
        self.older.remove(peer);
    }
}
