//! Configuring and starting a runtime.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, thread};

use super::{Runtime, Threads, watchdog};
use crate::actor::System;
use crate::driver::Driver;
use crate::driver::os::{Os, Resolver, pin_to_cpu};
use crate::error::{Error, require};
use crate::event_loop::{DeadLetter, EventLoop, MakeLoop, Observer};
use crate::limits::Limits;
use crate::pool::PoolConfig;
use crate::spin;

/// The settings of a [`Runtime`].
///
/// ```
/// let runtime = pinloop::Runtime::builder().loops(2).workers(8).build()?;
/// # Ok::<(), pinloop::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder {
    /// The first is the main group.
    groups: Vec<(String, usize)>,
    pool: PoolConfig,
    workers: Option<usize>,
    resolver: Option<Resolver>,
    limits: Limits,
    memory_budget: Option<usize>,
    io_ratio: u8,
    pin_to_cpus: bool,
    watchdog: Option<Duration>,
    observer: Option<Observer>,
    #[cfg(feature = "tokio")]
    tokio: Option<tokio::runtime::Handle>,
    pub(crate) shutdown_deadline: Duration,
    sigterm_delay: Duration,
}

impl Builder {
    pub(super) fn new() -> Self {
        let cpus = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        Self {
            groups: vec![("loop".into(), cpus)],
            pool: PoolConfig::new("worker", 2 * cpus.max(2)),
            workers: None,
            resolver: None,
            limits: Limits::default(),
            memory_budget: None,
            io_ratio: 50,
            pin_to_cpus: false,
            watchdog: Some(Duration::from_millis(500)),
            observer: None,
            #[cfg(feature = "tokio")]
            tokio: None,
            shutdown_deadline: Duration::from_secs(10),
            sigterm_delay: Duration::ZERO,
        }
    }

    /// The number of main loops, named `loop-0` and so on. Default: one for each CPU.
    pub fn loops(mut self, count: usize) -> Self {
        self.groups[0].1 = count;
        self
    }

    /// Adds loops that get only what is placed on them through
    /// [`Loops::named`](crate::Loops::named): acceptors, say, or handlers that are slow.
    pub fn extra_loops(mut self, name: impl Into<String>, count: usize) -> Self {
        self.groups.push((name.into(), count));
        self
    }

    /// The number of threads in the runtime's own pool. Jobs often block, so the default is two
    /// for each CPU, and at least four.
    pub fn workers(self, count: usize) -> Self {
        Self { workers: Some(count), ..self }
    }

    /// All the settings of the runtime's own pool. A count given to [`workers`](Self::workers)
    /// holds, whichever is called first.
    pub fn pool_config(self, pool: PoolConfig) -> Self {
        Self { pool, ..self }
    }

    /// Looks names such as `db:5432` up with `resolve`, in place of the system's resolver. It may
    /// block: for a connection it runs on a thread of its own. The simulator has its own names.
    pub fn resolver(
        self,
        resolve: impl Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static,
    ) -> Self {
        Self { resolver: Some(Arc::new(resolve)), ..self }
    }

    /// The limits of its actors.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// The most that all connections together hold in unfinished frames, output and held replies.
    /// Above it, the clients that hold most and move least are reset with
    /// [`Exit::OverBudget`](crate::Exit::OverBudget). Default: a quarter of the memory that the
    /// process may use, by the machine and its cgroups.
    pub fn memory_budget(self, bytes: usize) -> Self {
        Self { memory_budget: Some(bytes), ..self }
    }

    /// The percentage of a busy turn that goes to sockets rather than mail, from 1 to 100.
    /// Mail gets between 0.1 and 1 ms a turn, and more while it writes to many connections.
    /// At 100, all the mail that is waiting runs. Default: 50.
    pub fn io_ratio(self, io_ratio: u8) -> Self {
        Self { io_ratio, ..self }
    }

    /// Pins the loops to the process's CPUs, in turn. Off by default.
    ///
    /// On Linux, pools are not pinned even if a loop starts them. A thread that your own code
    /// starts in a callback inherits the pin.
    pub fn pin_to_cpus(self, pin_to_cpus: bool) -> Self {
        Self { pin_to_cpus, ..self }
    }

    /// Logs a warning when a loop has been blocked for this long, and again each time that
    /// doubles. Default: 500 ms.
    pub fn watchdog(self, watchdog: Option<Duration>) -> Self {
        Self { watchdog, ..self }
    }

    /// The most time that shutdown takes. Default: 10 s.
    pub fn shutdown_deadline(self, shutdown_deadline: Duration) -> Self {
        Self { shutdown_deadline, ..self }
    }

    /// How long the runtime keeps accepting and serving after SIGTERM, so that a load balancer can
    /// remove it first. The shutdown and its deadline begin afterwards. Default: zero.
    #[doc(alias("pre_stop", "lame_duck"))]
    pub fn sigterm_delay(self, sigterm_delay: Duration) -> Self {
        Self { sigterm_delay, ..self }
    }

    /// Calls `observer` with each dead letter, on the thread that found it. It must not block.
    pub fn on_dead_letter(self, observer: impl Fn(DeadLetter) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    /// The tokio runtime whose timers, sockets and `tokio::spawn` the loops' tasks use. It must be
    /// a multi-thread runtime, and outlive this one. Default: this runtime starts its own, with one
    /// worker for every two main loops, and stops it last.
    #[cfg(feature = "tokio")]
    pub fn enter_tokio(self, tokio: tokio::runtime::Handle) -> Self {
        Self { tokio: Some(tokio), ..self }
    }

    /// Starts the threads.
    pub fn build(self) -> Result<Runtime, Error> {
        spin::count_cpus();
        let os = Arc::new(Os::new(self.resolver.clone()));
        let (system, loops) = self.assemble(os.clone())?;
        let (alive, ended) = flume::bounded(0);
        // From here on, an error shuts down what has started.
        let runtime = Runtime {
            loops: system.loops(),
            signals: None,
            #[cfg(feature = "tokio")]
            tokio: super::tokio_runtime::get_or_start(
                self.tokio.as_ref(),
                self.groups[0].1,
                &os,
                ended.clone(),
            )?,
            threads: Some(Threads {
                os: os.clone(),
                deadline: self.shutdown_deadline,
                sigterm_delay: self.sigterm_delay,
                sigterm_at: None,
                alive,
            }),
        };

        let cpus =
            if self.pin_to_cpus { core_affinity::get_core_ids() } else { None }.unwrap_or_default();
        let mut cpus = cpus.into_iter().cycle();
        for (loop_handle, make) in system.loop_handles().zip(loops) {
            let (cpu, should_pin) = (cpus.next(), self.pin_to_cpus);
            #[cfg(feature = "tokio")]
            let tokio = runtime.tokio.clone();
            #[cfg(feature = "tokio")]
            loop_handle.shutdown.tokio_id.get_or_init(|| tokio.id());
            os.start_thread(loop_handle.name.to_string(), move || {
                #[cfg(feature = "tokio")]
                let _entered = crate::task::coop::tokio_budget::enter(&tokio);
                if should_pin && !cpu.is_some_and(pin_to_cpu) {
                    tracing::warn!("cannot pin this loop to a CPU");
                }
                make().run();
            })?;
        }
        if let Some(limit) = self.watchdog {
            let loop_handles = system.loop_handles().cloned().collect();
            os.start_thread("watchdog".into(), move || {
                watchdog::watch(loop_handles, limit, &ended)
            })?;
        }
        Ok(runtime)
    }

    /// Everything but the loops' threads. The loops are in the order of `System::homes`.
    pub(crate) fn assemble(
        &self,
        driver: Arc<dyn Driver>,
    ) -> Result<(Arc<System>, Vec<MakeLoop>), Error> {
        self.check()?;
        let (mut groups, mut loops) = (Vec::new(), Vec::new());
        for (name, count) in &self.groups {
            let prepare = |index| {
                let (publishes, observer) = (self.limits.mailbox, self.observer.clone());
                EventLoop::prepare((name, index), &*driver, self.io_ratio, publishes, observer)
            };
            let (loop_handles, makes): (Vec<_>, Vec<_>) =
                (0..*count).map(prepare).collect::<Result<_, _>>()?;
            groups.push((name.clone(), loop_handles));
            loops.extend(makes);
        }
        let mut pool = self.pool.clone();
        pool.workers = self.workers.unwrap_or(pool.workers);
        let budget = self.memory_budget.unwrap_or_else(|| driver.memory() / 4);
        let system =
            System::new(driver, self.limits, groups, pool, budget, self.shutdown_deadline)?;
        Ok((system, loops))
    }

    fn check(&self) -> Result<(), Error> {
        for (at, (name, count)) in self.groups.iter().enumerate() {
            require(
                *count > 0,
                format_args!("the number of loops named {name:?} must be above zero"),
            )?;
            require(!name.contains('\0'), format_args!("loops {name:?} have a NUL in their name"))?;
            let unique = self.groups[..at].iter().all(|(earlier, _)| earlier != name);
            require(unique, format_args!("two sets of loops are named {name:?}"))?;
        }
        require(
            self.memory_budget != Some(0),
            format_args!("the memory budget must be above zero"),
        )?;
        let ratio = self.io_ratio;
        require(
            (1..=100).contains(&ratio),
            format_args!("io_ratio must be from 1 to 100, not {ratio}"),
        )?;
        require(
            self.watchdog != Some(Duration::ZERO),
            format_args!("the watchdog's limit must be above zero"),
        )?;
        self.limits.check()
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("loops", &self.groups)
            .field("pool", &self.pool)
            .finish_non_exhaustive()
    }
}
