//! The load generator: one thread that checks every byte of every reply.
//!
//! It spins on its own CPU. So requests leave when they are due, and the server is not charged for
//! waking it.

mod client;
mod http2;
mod latency;
mod protocol;
mod script;
mod tcp;
mod udp;

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;

use client::Clients;
pub use protocol::Protocol;

const LINE_LENGTH: usize = 64;
pub const LINES: Protocol = Protocol::Lines(LINE_LENGTH);

#[derive(Clone, Copy)]
pub enum Load {
    /// Each connection sends a request for each reply.
    Requests { connections: usize, in_flight: u64, protocol: Protocol },
    /// 8 HTTP/2 connections with 16 streams each.
    Http2,
    /// 16 UDP sockets with 4 datagrams in flight each. `segmented` sends the 4 in one call.
    Datagrams { segmented: bool },
    /// One client publishes lines of `length` bytes to the others.
    FanOut { subscribers: usize, length: usize },
    /// Connections that exchange one line and reset.
    Accepts { connections: usize },
    /// Connections that exchange one line and stay open.
    Idle { connections: usize },
    /// One client at a fixed rate.
    Paced,
    /// One client at a fixed rate, one that floods, and one that floods and never reads.
    Flood,
    /// A publisher at a fixed rate, a healthy subscriber, and `stalled` that never read.
    Feed { stalled: usize },
}

/// The server under load.
#[derive(Clone)]
pub struct Target {
    pub address: SocketAddr,
    /// Has the certificate and the files that the server uses.
    pub directory: PathBuf,
}

/// Applies load for about the given duration, and waits for every reply.
pub type Generator = Box<dyn FnMut(Duration) -> Result<Slice>>;

pub enum Slice {
    /// The number of completed operations.
    Count(u64),
    /// The latency of each operation, in seconds.
    Latencies(Vec<f64>),
}

impl Load {
    /// Opens the connections that stay open between slices.
    pub fn start_generator(self, target: &Target) -> Result<Generator> {
        match self {
            Self::Requests { connections, in_flight, protocol } => {
                tcp::start_requests(target, connections, in_flight, protocol)
            }
            Self::Http2 => Ok(http2::start_requests(target)),
            Self::Datagrams { segmented } => udp::start_datagrams(target, segmented),
            Self::FanOut { subscribers, length } => tcp::start_fan_out(target, subscribers, length),
            Self::Accepts { connections } => tcp::start_accepts(target, connections),
            Self::Idle { connections } => {
                let target = target.clone();
                let mut open_clients = Vec::new();
                Ok(Box::new(move |_| {
                    open_clients.push(Clients::connect(&target, connections, LINES)?);
                    Ok(Slice::Count(connections as u64))
                }))
            }
            Self::Paced => latency::start_paced(target),
            Self::Flood => latency::start_flood(target),
            Self::Feed { stalled } => Ok(latency::start_feed(target, stalled)),
        }
    }

    /// Returns the load for the warm-up, if it is not this one.
    pub fn get_warm_up_load(self) -> Option<Self> {
        match self {
            // Only enough to load the code: a heap that has already grown would hide the growth.
            Self::Idle { .. } => Some(Self::Idle { connections: 64 }),
            // A low rate would leave a JVM interpreting.
            Self::Paced => Some(Self::Requests { connections: 8, in_flight: 1, protocol: LINES }),
            Self::Feed { stalled } => {
                Some(Self::FanOut { subscribers: stalled, length: latency::FEED_LINE_LENGTH })
            }
            _ => None,
        }
    }
}

/// Calls `step` until `duration` has passed, and returns the sum of its results.
fn repeat_for(duration: Duration, mut step: impl FnMut() -> Result<u64>) -> Result<u64> {
    let start = Instant::now();
    let mut total = step()?;
    while start.elapsed() < duration {
        total += step()?;
    }
    Ok(total)
}

pub fn ignore_would_block<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
