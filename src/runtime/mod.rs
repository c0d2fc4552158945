//! The runtime: starts the threads, watches them, and shuts them down.

mod builder;
mod signals;
mod snapshot;
#[cfg(feature = "tokio")]
mod tokio_runtime;
mod watchdog;

use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, thread};

pub use builder::Builder;

pub use signals::ShutdownSignal;
pub use snapshot::{LoopSnapshot, PausedActor, PoolSnapshot, Snapshot};

use self::signals::Catcher;
use crate::actor::Loops;
use crate::driver::os::Os;
use crate::error::{Error, Failure};
use crate::pressure::thread_context;
use crate::shutdown::{Report, ShutdownCoordinator};

/// The longest pause between two looks at how shutdown is going.
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

/// A set of loops and a worker pool. It derefs to its main [`Loops`].
///
/// Dropping it shuts it down.
///
/// ```no_run
/// let runtime = pinloop::Runtime::new()?;
/// // Spawn actors and listen here.
/// runtime.run_until_signal()?;
/// # Ok::<(), pinloop::Error>(())
/// ```
pub struct Runtime {
    loops: Loops,
    /// `None` once it has shut down.
    threads: Option<Threads>,
    signals: Option<Catcher>,
    #[cfg(feature = "tokio")]
    tokio: tokio::runtime::Handle,
}

struct Threads {
    os: Arc<Os>,
    deadline: Duration,
    sigterm_delay: Duration,
    sigterm_at: Option<Instant>,
    /// The watchdog and our own tokio runtime end when this is dropped.
    alive: flume::Sender<()>,
}

impl Runtime {
    /// Starts a runtime with the default settings.
    pub fn new() -> Result<Self, Error> {
        Self::builder().build()
    }

    /// The default settings, to change.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// Catches SIGINT and SIGTERM from now on, for [`run_until_signal`](Self::run_until_signal)
    /// to act on. Call it before announcing that the server is ready.
    pub fn catch_signals(&mut self) -> Result<(), Error> {
        if self.signals.is_none() {
            self.signals = Some(Catcher::new()?);
        }
        Ok(())
    }

    /// Blocks until SIGINT or SIGTERM, and leaves the runtime running. After SIGTERM, a shutdown
    /// first waits for what remains of [`Builder::sigterm_delay`].
    pub fn wait_for_signal(&mut self) -> Result<ShutdownSignal, Error> {
        check_may_join()?;
        self.catch_signals()?;
        let signal = self.signals.as_mut().expect("signals are caught").wait();
        tracing::info!(?signal, "received a shutdown signal");
        if let (ShutdownSignal::Terminate, Some(threads)) = (signal, &mut self.threads) {
            threads.sigterm_at.get_or_insert_with(Instant::now);
        }
        Ok(signal)
    }

    /// Blocks until SIGINT or SIGTERM, then shuts down. A SIGINT during the shutdown ends the
    /// process at once. Afterwards both signals have their usual effect again.
    pub fn run_until_signal(mut self) -> Result<Report, Error> {
        self.wait_for_signal()?;
        self.shutdown()
    }

    /// Shuts down, within [`Builder::shutdown_deadline`].
    ///
    /// It goes from the outside in. Listeners close, every actor is told, and what was accepted
    /// is finished. Then clients close, plain actors stop, outbound connections close
    /// and threads are joined. Each step has a share of the deadline, and the report says what
    /// had to be left undone.
    ///
    /// In a callback or a job it fails with [`Failure::WouldBlock`], and the shutdown goes on in
    /// the background.
    pub fn shutdown(mut self) -> Result<Report, Error> {
        check_may_join()?;
        Ok(self.threads.take().map(|threads| threads.stop(&self.loops)).unwrap_or_default())
    }

    /// Begins a [`shutdown`](Self::shutdown) on a thread of its own, and returns a future of its
    /// report. Await it on an executor that outlives this runtime. Dropping it cancels nothing.
    #[cfg(feature = "async")]
    pub fn shutdown_async(self) -> impl Future<Output = Result<Report, Error>> + Send {
        let (sender, receiver) = flume::bounded(1);
        let shut_down = move || drop(sender.send(self.shutdown()));
        let spawned = thread::Builder::new().name("shutdown".into()).spawn(shut_down);
        async move {
            spawned?;
            receiver.into_recv_async().await.map_err(|_| Failure::Unanswered)?
        }
    }

    /// The tokio runtime that the loops have [entered](Builder::enter_tokio). Use its `block_on`
    /// for async set-up, such as connecting a database pool.
    #[cfg(feature = "tokio")]
    pub fn tokio_handle(&self) -> &tokio::runtime::Handle {
        &self.tokio
    }
}

fn check_may_join() -> Result<(), Failure> {
    if thread_context::is_plain_thread() { Ok(()) } else { Err(Failure::WouldBlock) }
}

impl Threads {
    fn stop(self, loops: &Loops) -> Report {
        if let Some(sigterm_at) = self.sigterm_at {
            thread::sleep(self.sigterm_delay.saturating_sub(sigterm_at.elapsed()));
        }
        let mut shutdown = ShutdownCoordinator::begin(loops.system.clone(), self.deadline);
        wait_until(|| shutdown.step());
        drop(self.alive);

        let threads = std::mem::take(&mut *self.os.threads.lock());
        wait_until(|| threads.iter().all(|thread| thread.is_finished()) || shutdown.is_overdue());
        let (finished, stuck): (Vec<_>, Vec<_>) =
            threads.into_iter().partition(|thread| thread.is_finished());
        finished.into_iter().for_each(|thread| drop(thread.join()));
        shutdown.finish(
            stuck.iter().filter_map(|stuck| stuck.thread().name().map(String::from)).collect(),
        )
    }
}

/// Shutdown asks and looks, since a stuck thread would never signal.
fn wait_until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        thread::sleep(pause_after(start.elapsed()));
    }
}

pub(crate) fn pause_after(waited: Duration) -> Duration {
    (waited / 16).min(LONGEST_PAUSE) + Duration::from_micros(20)
}

impl Deref for Runtime {
    type Target = Loops;

    fn deref(&self) -> &Loops {
        &self.loops
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let Some(threads) = self.threads.take() else { return };
        let loops = self.loops.clone();
        let stop = move || drop(threads.stop(&loops));
        if check_may_join().is_ok() {
            stop();
        } else if let Err(error) = thread::Builder::new().name("shutdown".into()).spawn(stop) {
            tracing::error!(%error, "cannot shut the runtime down");
        }
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Runtime").field(&self.loops).finish()
    }
}
