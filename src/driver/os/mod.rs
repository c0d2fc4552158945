//! The real driver: mio, the kernel's sockets, the monotonic clock and threads.

mod affinity;
mod cached;
mod listener;
mod pipe;
mod poller;
mod quota;
mod sockets;
mod udp;
mod unsent;

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;
use std::{io, thread};

pub(crate) use affinity::pin_to_cpu;
pub(crate) use cached::read_cached;
pub(crate) use pipe::{Pipe, Pipes};
pub(super) use sockets::KernelStream;

use super::{
    Address, Clock, Datagrams, Driver, ListenSocket, MakeWorker, OwnedStream, Poller, Setup, Time,
};
use crate::sync::Lock;

pub(crate) type Resolver = Arc<dyn Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync>;

pub(crate) struct Os {
    clock: Clock,
    resolver: Option<Resolver>,
    /// Kept for shutdown to join.
    pub threads: Lock<Vec<thread::JoinHandle<()>>>,
}

impl Os {
    pub fn new(resolver: Option<Resolver>) -> Self {
        Self { clock: start_clock(), resolver, threads: Lock::default() }
    }

    pub fn start_thread(
        &self,
        name: String,
        body: impl FnOnce() + Send + 'static,
    ) -> io::Result<()> {
        let thread = thread::Builder::new().name(name).spawn(affinity::unpinned(body))?;
        let mut threads = self.threads.lock();
        // An elastic pool starts and ends threads for as long as the runtime runs.
        threads.retain(|thread| !thread.is_finished());
        threads.push(thread);
        Ok(())
    }
}

fn start_clock() -> Clock {
    let start = Instant::now();
    cfg_select! {
        target_os = "linux" => {
            use nix::time::ClockId;

            fn read_nanoseconds(clock: ClockId) -> Option<i64> {
                clock.now().ok().map(|time| time.tv_sec() * 1_000_000_000 + time.tv_nsec())
            }

            // The clock of `Instant`, whose checked arithmetic costs as much as the read.
            let read = || read_nanoseconds(ClockId::CLOCK_MONOTONIC).expect("Linux has CLOCK_MONOTONIC");
            let base = read();
            // The time of the kernel's last timer interrupt needs no read of the hardware's clock.
            let read_tick = || read_nanoseconds(ClockId::CLOCK_MONOTONIC_COARSE);
            Clock::new(start, move || Time((read() - base) as u64)).with_ticks(read_tick)
        }
        _ => Clock::new(start, move || Time(0) + start.elapsed()),
    }
}

impl Driver for Os {
    fn clock(&self) -> Clock {
        self.clock.clone()
    }

    fn poller(&self) -> io::Result<(Box<dyn Poller>, Waker)> {
        poller::new()
    }

    fn resolve(&self, name: &str) -> io::Result<Vec<SocketAddr>> {
        match &self.resolver {
            Some(resolve) => resolve(name),
            None => Ok(name.to_socket_addrs()?.collect()),
        }
    }

    fn listen(&self, address: &Address, setup: &Setup) -> io::Result<Box<dyn ListenSocket>> {
        listener::listen(address, setup)
    }

    fn connect(&self, address: &Address, setup: &Setup) -> io::Result<OwnedStream> {
        sockets::connect(address, setup)
    }

    fn bind(&self, address: SocketAddr, setup: &Setup) -> io::Result<Box<dyn Datagrams>> {
        udp::bind(address, setup)
    }

    fn adopt_listener(&self, socket: OwnedFd, setup: &Setup) -> io::Result<Box<dyn ListenSocket>> {
        listener::adopt(socket.into(), setup)
    }

    fn adopt_stream(&self, socket: OwnedFd, setup: &Setup) -> io::Result<OwnedStream> {
        sockets::adopt(socket.into(), setup)
    }

    fn adopt_datagrams(&self, socket: OwnedFd, setup: &Setup) -> io::Result<Box<dyn Datagrams>> {
        udp::adopt(socket.into(), setup)
    }

    // The others give all of a port's clients to one of its sockets.
    fn balances_ports(&self) -> bool {
        cfg!(target_os = "linux")
    }

    fn memory(&self) -> usize {
        quota::memory().unwrap_or(super::ASSUMED_MEMORY)
    }

    fn descriptor_limit(&self) -> std::os::fd::RawFd {
        quota::descriptors()
    }

    fn reserve_descriptors(&self, connection_count: usize) {
        quota::reserve_descriptors(connection_count);
    }

    fn start_worker(&self, name: String, worker: MakeWorker) -> io::Result<()> {
        self.start_thread(name, || worker().run())
    }
}
