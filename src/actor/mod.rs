//! Actors: the trait, the context that its callbacks get, and the cell that runs one on a loop.

mod backlog;
mod cell;
mod closures;
mod context;
mod ending;
mod endpoint;
mod lifecycle;
mod loops;
mod reclaim;
mod request_table;
mod requests;
mod review;
mod state;
mod streamed_jobs;
mod suspension;
mod system;
mod task_handle;
mod tasks;
mod timers;
mod window;

use std::time::Duration;

pub use backlog::Backlog;
pub(crate) use cell::Cell;
pub use context::Context;
pub(crate) use endpoint::{Endpoint, Io, ReplySlot};
pub(crate) use lifecycle::{Lifecycle, Step};
pub use loops::Loops;
pub(crate) use reclaim::reclaim_memory;
pub use requests::{AskId, Watch};
pub(crate) use state::State;
pub use suspension::MailSuspension;
pub(crate) use system::{InternalPool, LoopEntry, System};
pub use task_handle::Task;
pub use tasks::TaskId;
pub use timers::Timer;

use crate::error::Exit;

/// State that lives on one loop and is driven by messages.
///
/// An actor is built, run and dropped on its loop's thread, one callback at a time, so it need
/// not be `Send`. Callbacks must not block: give slow work to [`Context::offload`]. A panic ends
/// this actor alone.
///
/// ```
/// use pinloop::{Actor, Context, Runtime};
///
/// struct Total(u64);
///
/// impl Actor for Total {
///     type Message = u64;
///
///     fn message(&mut self, amount: u64, _: &mut Context<Self>) {
///         self.0 += amount;
///     }
/// }
///
/// let runtime = Runtime::new()?;
/// runtime.spawn(|| Total(0))?.send(5)?;
/// # Ok::<(), pinloop::Error>(())
/// ```
#[allow(unused_variables)]
pub trait Actor: Sized + 'static {
    /// What it can be sent.
    type Message: Send + 'static;

    #[doc(hidden)]
    const NEEDS_SOCKET: bool = false;
    #[doc(hidden)]
    const ORDERS_REPLIES: bool = false;

    /// Called first.
    fn started(&mut self, cx: &mut Context<Self>) {}

    /// Called for each message.
    fn message(&mut self, message: Self::Message, cx: &mut Context<Self>);

    /// There is room again. Called when a pause ends that [`Context::is_paused`] reported, or
    /// that the actor's own production caused.
    fn resumed(&mut self, cx: &mut Context<Self>) {}

    /// Under [`SlowMember::Drop`](crate::SlowMember::Drop), `missed` messages were left out here.
    fn lagged(&mut self, missed: u64, cx: &mut Context<Self>) {}

    /// The runtime has begun to shut down. Called once, after the mail that was queued by then.
    /// What it sends and offloads here is finished before any client is closed.
    fn shutting_down(&mut self, cx: &mut Context<Self>) {}

    /// Called last, even after a panic. It can still send, and begin jobs, asks and tasks for a final
    /// save. That *stop work* runs for up to [`Builder::shutdown_deadline`](crate::Builder::shutdown_deadline),
    /// and watchers and a restart wait for it. Its outcomes reach no callback, and a failure is logged.
    fn stopped(&mut self, why: &Exit, cx: &mut Context<Self>) {}
}

/// Decides whether an actor that has ended is built anew, with the same address and its queued
/// mail. See [`Loops::spawn_supervised`].
///
/// It is not asked after [`Addr::stop`](crate::Addr::stop), an eviction, or once shutdown has begun.
///
/// ```
/// use std::time::Duration;
/// use pinloop::{Actor, Context, Ended, Runtime};
///
/// struct Divider;
///
/// impl Actor for Divider {
///     type Message = u32;
///
///     fn message(&mut self, divisor: u32, _: &mut Context<Self>) {
///         println!("{}", 100 / divisor);
///     }
/// }
///
/// let policy = |ended: &Ended| (!ended.why.is_clean()).then_some(Duration::from_millis(10));
/// Runtime::new()?.spawn_supervised(policy, || Divider)?.send(5)?;
/// # Ok::<(), pinloop::Error>(())
/// ```
pub trait Restart: Send + 'static {
    /// The delay before the restart, or `None` to let the actor end.
    fn restart(&mut self, ended: &Ended<'_>) -> Option<Duration>;
}

/// What a [`Restart`] policy is told.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Ended<'a> {
    /// Why the actor ended.
    pub why: &'a Exit,
    /// When, on its runtime's clock.
    pub at: std::time::Instant,
    /// How long it had run since `started`. Zero if it never got that far.
    pub ran: Duration,
    /// A number for jitter. It differs between actors, ends and processes, but a simulation
    /// replays it. It is no secret.
    pub noise: u64,
}

impl<F: FnMut(&Ended<'_>) -> Option<Duration> + Send + 'static> Restart for F {
    fn restart(&mut self, ended: &Ended<'_>) -> Option<Duration> {
        self(ended)
    }
}
