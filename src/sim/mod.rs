//! A seeded simulator, to test unchanged actors without threads, sockets or waiting.
//!
//! It runs the real loops, mailboxes, pools and connections on the calling thread, with a virtual
//! clock and sockets in memory. One seed decides which loop or worker runs next and where each
//! of the [`Faults`] strikes, so a seed replays exactly. A test that fails prints its seed.
//!
//! ```
//! # use pinloop::{Connection, Context, codec::Lines};
//! # struct Echo;
//! # impl Connection for Echo {
//! #     type Codec = Lines;
//! #     type Message = ();
//! #     fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) { cx.write(line) }
//! #     fn message(&mut self, _: (), _: &mut Context<Self>) {}
//! # }
//! use std::time::Duration;
//! use pinloop::sim::{self, Sim};
//!
//! for seed in sim::seeds(100) {
//!     let sim = Sim::new(seed);
//!     sim.listen("127.0.0.1:7", || Echo)?;
//!     let mut client = sim.client("127.0.0.1:7")?;
//!     client.send("one\ntw");
//!     sim.advance(Duration::from_secs(600));
//!     assert_eq!(client.received(), b"one\n");
//!     client.send("o\n");
//!     assert_eq!(client.line(), "two");
//! }
//! # Ok::<(), pinloop::Error>(())
//! ```

mod datagrams;
mod driver;
mod faults;
mod peers;
mod scheduler;
mod streams;
mod world;

use std::net::SocketAddr;
use std::ops::{Deref, Range};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;
use std::{env, fmt, io, thread};

pub use faults::{Faults, PollerFault};
pub use peers::{Peer, Server, UdpPeer};
pub use scheduler::spend;

use self::scheduler::Scheduler;
use self::world::Shared;
use crate::actor::Loops;
use crate::arena::Id;
use crate::driver::{Address, Time};
use crate::error::{Error, Exit, Failure, Outcome};
use crate::mail::{Addr, Answer, Reply};
use crate::runtime::{Builder, Runtime, pause_after};
use crate::shutdown::{Report, ShutdownCoordinator};

const SEED_VARIABLE: &str = "PINLOOP_SEED";

/// A simulated runtime. Like a [`Runtime`], it derefs to its main [`Loops`].
///
/// Nothing runs except inside its methods and those of its [`Peer`]s. While it lives, a call on
/// its thread that would block fails with [`Failure::WouldBlock`]: use [`ask`](Self::ask) and
/// [`join`](Self::join) from here, and send a flood from a [`Source`](crate::Source).
#[doc(alias("EmbeddedChannel", "start_paused"))]
pub struct Sim {
    loops: Loops,
    scheduler: Rc<Scheduler>,
    seed: u64,
    /// `None` once it has shut down.
    shutdown_deadline: Option<Duration>,
}

/// The seeds `0..count`, or only the one in the environment variable `PINLOOP_SEED`.
///
/// # Panics
/// If that variable is not a number.
pub fn seeds(count: u64) -> impl Iterator<Item = u64> {
    let chosen = env::var(SEED_VARIABLE).ok().map(|seed| {
        seed.trim().parse().unwrap_or_else(|_| panic!("{SEED_VARIABLE} is not a number: {seed:?}"))
    });
    chosen.into_iter().chain(if chosen.is_some() { Range::default() } else { 0..count })
}

impl Builder {
    /// Builds a simulated runtime with these settings. Set the numbers of loops and workers, or
    /// start from [`Sim::builder`], for a seed to mean the same on every machine.
    pub fn simulate(self, seed: u64) -> Result<Sim, Error> {
        let world = Shared::new(seed);
        let (system, loops) = self.assemble(Arc::new(world.clone()))?;
        Ok(Sim {
            scheduler: Rc::new(Scheduler::new(world, system.loop_handles().cloned().zip(loops))),
            loops: system.loops(),
            seed,
            shutdown_deadline: Some(self.shutdown_deadline),
        })
    }
}

impl Sim {
    /// Two loops, four workers and otherwise the default settings.
    pub fn new(seed: u64) -> Self {
        Self::builder().simulate(seed).expect("the default settings are valid")
    }

    /// The settings of [`new`](Self::new), to change and then [`simulate`](Builder::simulate).
    pub fn builder() -> Builder {
        Runtime::builder().loops(2).workers(4)
    }

    /// The virtual time since the start.
    pub fn elapsed(&self) -> Duration {
        self.scheduler.now() - Time(0)
    }

    /// Runs for this much virtual time. Time in which nothing happens is skipped.
    pub fn advance(&self, span: Duration) {
        let end = self.scheduler.now() + span;
        while self.scheduler.step(end) {}
    }

    /// Runs until all that is left waits for a timer, a [slow job](spend) or the test.
    ///
    /// # Panics
    /// If actors keep each other busy for ever.
    #[track_caller]
    pub fn settle(&self) {
        self.until(|| self.scheduler.is_settled());
    }

    /// Runs until `condition` holds.
    ///
    /// # Panics
    /// After a virtual hour, or five million steps.
    #[track_caller]
    pub fn until(&self, mut condition: impl FnMut() -> bool) {
        self.scheduler.wait_for(|| condition().then_some(()));
    }

    /// Like [`Addr::ask`], but runs the simulation while it waits.
    pub fn ask<M: Send + 'static, T: Send + 'static>(
        &self,
        to: &Addr<M>,
        timeout: Duration,
        make: impl FnOnce(Reply<T>) -> M,
    ) -> Outcome<T> {
        let answer = Answer::new(to.to_mailbox());
        to.send_ask(make(Reply::new(answer.slot(), Id::default())), timeout)
            .map_err(|no| no.reason)?;
        self.wait(&answer, timeout)
    }

    /// Like [`Addr::join`], but runs the simulation while it waits.
    pub fn join<M: Send + 'static>(&self, actor: &Addr<M>, timeout: Duration) -> Outcome<Exit> {
        let answer = Answer::new(actor.to_mailbox());
        let watch = actor.mailbox().watch(answer.slot(), Id::default());
        let exit = self.wait(&answer, timeout);
        watch.into_iter().for_each(|watch| actor.mailbox().unwatch(watch));
        exit
    }

    /// Connects to a listener, as a client that the test plays.
    pub fn client(&self, to: impl Into<Address>) -> io::Result<Peer> {
        Peer::connect(&self.scheduler, &self.first_address(to.into())?)
    }

    /// Listens, as a server that the test plays, for [`Loops::connect`] to reach.
    pub fn server(&self, on: impl Into<Address>) -> io::Result<Server> {
        Server::listen(&self.scheduler, &self.first_address(on.into())?)
    }

    /// Binds a UDP socket that the test plays.
    pub fn udp(&self, on: impl Into<Address>) -> io::Result<UdpPeer> {
        let address =
            self.first_address(on.into())?.socket_addr().ok_or(io::ErrorKind::InvalidInput)?;
        UdpPeer::bind(&self.scheduler, address)
    }

    /// Makes a name with a port, such as `db:5432`, resolve to these addresses.
    /// Otherwise only `localhost` resolves.
    pub fn add_name(&self, name: &str, addresses: impl IntoIterator<Item = SocketAddr>) {
        let addresses = addresses.into_iter().collect();
        self.scheduler.world.lock().names.insert(name.to_ascii_lowercase(), addresses);
    }

    /// Leaves every attempt to connect to `address` unanswered, as a firewall does.
    pub fn black_hole(&self, address: impl Into<Address>) {
        let address = address.into();
        self.scheduler.world.lock().black_holes.push(address);
    }

    /// Changes what goes wrong from now on.
    pub fn set_faults(&self, faults: Faults) {
        self.scheduler.world.lock().faults = faults;
    }

    /// Keeps a loop or a worker, named as its thread would be, from running for this long.
    /// To listeners and snapshots, such a loop looks blocked.
    ///
    /// # Panics
    /// If there is none of that name.
    #[track_caller]
    pub fn stall(&self, name: &str, span: Duration) {
        assert!(self.scheduler.stall(name, span), "no loop or worker is named {name:?}");
    }

    /// Breaks the poller of every loop. Each stays broken until its loop rebuilds it.
    pub fn break_pollers(&self, fault: PollerFault) {
        let mut world = self.scheduler.world.lock();
        world.pollers.iter_mut().for_each(|poller| poller.fault = Some(fault));
    }

    /// Like [`Runtime::shutdown`]. Peers can still read what they were sent.
    pub fn shutdown(&mut self) -> Report {
        self.shutdown_while(|| {})
    }

    /// Shuts down, and calls `meanwhile` between steps, for peers to go on sending and taking
    /// what they have [`received`](Peer::received).
    pub fn shutdown_while(&mut self, mut meanwhile: impl FnMut()) -> Report {
        let Some(deadline) = self.shutdown_deadline else { return Report::default() };
        let mut shutdown = ShutdownCoordinator::begin(self.loops.system.clone(), deadline);
        let (scheduler, start) = (&self.scheduler, self.scheduler.now());
        while !(shutdown.step() && (scheduler.unfinished().is_empty() || shutdown.is_overdue())) {
            meanwhile();
            scheduler.rouse();
            self.advance(pause_after(scheduler.now() - start));
        }
        // Only now, so that the drop still ends the loops if `meanwhile` panics.
        self.shutdown_deadline = None;
        shutdown.finish(scheduler.unfinished())
    }

    fn wait<T: 'static>(&self, answer: &Answer, timeout: Duration) -> Outcome<T> {
        let (end, mut in_time) = (self.scheduler.now() + timeout, true);
        while in_time {
            in_time = self.scheduler.step(end);
            if let Poll::Ready(outcome) = answer.poll(Waker::noop()) {
                return outcome;
            }
        }
        Err(Failure::TimedOut)
    }

    fn first_address(&self, address: Address) -> io::Result<Address> {
        let candidates = self.loops.system.driver.candidates(&address)?;
        candidates.into_iter().next().ok_or(io::ErrorKind::NotFound.into())
    }
}

impl Deref for Sim {
    type Target = Loops;

    fn deref(&self) -> &Loops {
        &self.loops
    }
}

/// Ends every actor at once. Call [`Sim::shutdown`] for a graceful end.
impl Drop for Sim {
    fn drop(&mut self) {
        if thread::panicking() {
            let (seed, at) = (self.seed, self.elapsed());
            eprintln!("simulation failed after {at:?}; replay it with {SEED_VARIABLE}={seed}");
        }
        if self.shutdown_deadline.is_some() {
            let mut shutdown =
                ShutdownCoordinator::begin(self.loops.system.clone(), Duration::ZERO);
            while !shutdown.step() {}
        }
        self.scheduler.wind_up();
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sim").field("seed", &self.seed).field("elapsed", &self.elapsed()).finish()
    }
}
