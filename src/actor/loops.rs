//! The handle that chooses a loop, and puts actors and closures on it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::cell::{Cell, Supervision};
use super::closures::Closure;
use super::endpoint::Detached;
use super::system::{LoopSet, receiver};
use super::{Actor, Endpoint, LoopEntry, Restart, System};
use crate::driver::Time;
use crate::error::{Error, Failure, Outcome};
use crate::event_loop::{LoopHandle, LoopLocal};
use crate::limits::Limits;
use crate::mail::{Addr, Receiver};
use crate::pool::{self, Init, Pool, PoolConfig};
use crate::pressure::{Origin, thread_context};

const NO_SOCKET: &str = "a `Connection` is started by `listen` or `connect`";

/// Some loops of a runtime, and a rule for choosing among them. It works from any thread.
///
/// A [`Runtime`](crate::Runtime) derefs to its main loops, in round robin. Narrow them to place
/// an actor, a listener's connections or a closure.
///
/// ```
/// # use pinloop::{Actor, Context, Runtime};
/// # struct Shard;
/// # impl Actor for Shard {
/// #     type Message = ();
/// #     fn message(&mut self, _: (), _: &mut Context<Self>) {}
/// # }
/// let runtime = Runtime::builder().loops(4).build()?;
/// let first = runtime.least_loaded().spawn(|| Shard)?;
/// let second = runtime.beside(&first).unwrap().spawn(|| Shard)?;
/// for one in runtime.each() {
///     one.run(|| println!("on {:?}", std::thread::current().name()))?;
/// }
/// # Ok::<(), pinloop::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias("EventLoopGroup", "Arbiter", "Handle", "executor"))]
pub struct Loops {
    pub(crate) system: Arc<System>,
    /// An index into the system's groups.
    set: usize,
    rule: Rule,
    /// `None` is the system's.
    limits: Option<Arc<Limits>>,
}

#[derive(Clone, Copy, Debug)]
enum Rule {
    RoundRobin,
    LeastLoaded,
    Only(usize),
}

impl Loops {
    pub(super) fn new(system: Arc<System>) -> Self {
        Self { system, set: 0, rule: Rule::RoundRobin, limits: None }
    }

    /// Starts an actor. `make` runs on its loop, and the address takes mail at once.
    ///
    /// A [`Connection`](crate::Connection) needs a socket, so passing one does not build:
    ///
    /// ```compile_fail,E0080
    /// # use pinloop::{Connection, Context, codec::Lines};
    /// # struct Echo;
    /// # impl Connection for Echo {
    /// #     type Codec = Lines;
    /// #     type Message = ();
    /// #     fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) { cx.write(line) }
    /// #     fn message(&mut self, _: (), _: &mut Context<Self>) {}
    /// # }
    /// pinloop::Runtime::new().unwrap().spawn(|| Echo).unwrap();
    /// ```
    pub fn spawn<A: Actor>(
        &self,
        make: impl FnOnce() -> A + Send + 'static,
    ) -> Outcome<Addr<A::Message>> {
        const { assert!(!A::NEEDS_SOCKET, "{}", NO_SOCKET) };
        self.launch(None, || (make(), Detached))
    }

    /// Starts an actor that `policy` may restart, on the same loop.
    ///
    /// Its address, its queued mail and its groups survive. Its timers, its watches and the
    /// outcomes of its requests do not, and the message that made it panic is not handled again.
    #[doc(alias = "Supervisor")]
    pub fn spawn_supervised<A: Actor>(
        &self,
        policy: impl Restart,
        mut make: impl FnMut() -> A + Send + 'static,
    ) -> Outcome<Addr<A::Message>> {
        const { assert!(!A::NEEDS_SOCKET, "{}", NO_SOCKET) };
        self.launch_supervised(None, policy, move || (make(), Detached))
    }

    /// Runs a closure on a loop. Closures for one loop run in the order sent, and like messages
    /// they hold back their origin if it falls behind.
    #[doc(alias = "execute")]
    pub fn run(&self, task: impl FnOnce() + Send + 'static) -> Outcome<()> {
        self.choose().send(Closure::Now(Box::new(|_| task())))
    }

    /// Runs a closure on a loop after `delay`, unless the runtime has shut down by then.
    #[doc(alias = "schedule")]
    pub fn run_after(&self, delay: Duration, task: impl FnOnce() + Send + 'static) -> Outcome<()> {
        self.choose().send(Closure::After(delay, Box::new(task)))
    }

    /// Runs a closure at the end of a loop's turn: after its mail, and before its sockets flush.
    pub fn run_last(&self, task: impl FnOnce() + Send + 'static) -> Outcome<()> {
        self.choose().send(Closure::Last(Box::new(task)))
    }

    /// Whether the calling thread is one of these loops.
    #[doc(alias = "inEventLoop")]
    pub fn is_current(&self) -> bool {
        self.handles().iter().any(|handle| handle.loop_handle.is_current())
    }

    /// Each of these loops by itself.
    pub fn each(&self) -> impl ExactSizeIterator<Item = Loops> + use<> {
        let (loops, indexes) = (self.clone(), self.indexes());
        // A copy of the limits for each, since every actor counts as a reference to them.
        indexes.map(move |index| Self {
            rule: Rule::Only(index),
            limits: Some(Arc::new(loops.limits())),
            ..loops.clone()
        })
    }

    /// The same loops, choosing the one with the fewest actors.
    #[must_use]
    pub fn least_loaded(&self) -> Loops {
        let rule = if let Rule::Only(_) = self.rule { self.rule } else { Rule::LeastLoaded };
        Self { rule, ..self.clone() }
    }

    /// The loop of another actor, or `None` if that is in another runtime.
    #[must_use]
    #[doc(alias = "colocate")]
    pub fn beside<M: Send + 'static>(&self, other: &Addr<M>) -> Option<Loops> {
        self.clone().only(&other.mailbox().identity().loop_handle)
    }

    /// The loops that [`Builder::extra_loops`](crate::Builder::extra_loops) made under `name`.
    #[must_use]
    pub fn named(&self, name: &str) -> Option<Loops> {
        let set = self.system.groups.iter().position(|group| *group.name == *name)?;
        Some(Self { set, rule: Rule::RoundRobin, ..self.clone() })
    }

    /// The limits of actors started through this handle.
    pub fn limits(&self) -> Limits {
        **self.shared_limits()
    }

    /// The same loops, giving other limits to the actors started through them.
    pub fn with_limits(&self, limits: Limits) -> Result<Loops, Error> {
        limits.check()?;
        Ok(Self { limits: Some(Arc::new(limits)), ..self.clone() })
    }

    /// Starts a pool whose workers each own what `init` builds, such as a database connection.
    ///
    /// `init` runs on a worker before its first job, and again after a job panics. If it fails,
    /// that job's outcome is [`Failure::Unavailable`] and the next job tries again. The pool ends
    /// with the runtime.
    pub fn pool<S: 'static, E: fmt::Display>(
        &self,
        config: PoolConfig,
        init: impl Fn() -> Result<S, E> + Send + Sync + 'static,
    ) -> Result<Pool<S>, Error> {
        let init: Init = Arc::new(move || match init() {
            Ok(state) => Ok(Box::new(state)),
            Err(error) => Err(Failure::Unavailable(error.to_string().into())),
        });
        self.system.add_pool(|driver| pool::PoolShared::start(config, driver, init)).map(Pool::new)
    }

    /// Starts a pool that runs up to `config.workers` futures at once on a tokio runtime.
    ///
    /// If that runtime shuts down first, the outcome of every unfinished job is
    /// [`Failure::Closed`].
    #[cfg(feature = "tokio")]
    pub fn tokio_pool(
        &self,
        config: PoolConfig,
        tokio: &tokio::runtime::Handle,
    ) -> Result<pool::TokioPool, Error> {
        let pool = self.system.add_pool(|driver| pool::TokioPool::start(config, driver, tokio));
        pool.map(pool::TokioPool)
    }

    /// Starts an actor with an endpoint. `input` is the origin of what that reads.
    pub(crate) fn launch<A: Actor, E: Endpoint<A>>(
        &self,
        input: Option<Origin>,
        make: impl FnOnce() -> (A, E) + Send + 'static,
    ) -> Outcome<Addr<A::Message>> {
        self.send_start::<A>(input, false, |mail, local| Cell::start(mail, make, local))
    }

    pub(crate) fn launch_supervised<A: Actor, E: Endpoint<A>>(
        &self,
        input: Option<Origin>,
        policy: impl Restart,
        make: impl FnMut() -> (A, E) + Send + 'static,
    ) -> Outcome<Addr<A::Message>> {
        let supervision =
            Box::new(Supervision { make: Box::new(make), policy: Box::new(policy), started: None });
        self.send_start::<A>(input, true, |mail, local| {
            Cell::start_supervised(mail, supervision, local)
        })
    }

    /// Creates a mailbox, and has its loop call `start` with it.
    fn send_start<A: Actor>(
        &self,
        input: Option<Origin>,
        is_supervised: bool,
        start: impl FnOnce(Receiver<A::Message>, &mut LoopLocal) + Send + 'static,
    ) -> Outcome<Addr<A::Message>> {
        let handle = self.choose();
        let mail = receiver::<A>(&handle.loop_handle, self.shared_limits(), input, is_supervised);
        let addr = Addr::new(mail.mailbox.clone());
        let _scope = thread_context::begin_control_scope();
        handle.send(Closure::Now(Box::new(|local| start(mail, local))))?;
        Ok(addr)
    }

    /// The position in [`each`](Self::each) of the loop for a new client: one that is not blocked,
    /// if there is any. The caller keeps the `turn`, so that no other spawn moves it on.
    pub(crate) fn next_position(&self, turn: &mut usize, now: Time) -> usize {
        let all = self.handles();
        let in_turn = (*turn..all.len()).chain(0..*turn);
        let mut free = in_turn.filter(|&at| !all[at].loop_handle.stats.is_blocked(now));
        let chosen = match self.rule {
            Rule::LeastLoaded => free.min_by_key(|&at| (all[at].loop_handle.actors.len(), at)),
            _ => free.next(),
        };
        let chosen = chosen.unwrap_or(*turn);
        *turn = (chosen + 1) % all.len();
        chosen
    }

    pub(super) fn only(self, loop_handle: &Arc<LoopHandle>) -> Option<Self> {
        let has = |set: &LoopSet| {
            set.loops
                .get(loop_handle.index)
                .is_some_and(|it| Arc::ptr_eq(&it.loop_handle, loop_handle))
        };
        let set = self.system.groups.iter().position(has)?;
        Some(Self { set, rule: Rule::Only(loop_handle.index), ..self })
    }

    fn set(&self) -> &LoopSet {
        &self.system.groups[self.set]
    }

    fn shared_limits(&self) -> &Arc<Limits> {
        self.limits.as_ref().unwrap_or(&self.system.limits)
    }

    fn indexes(&self) -> std::ops::Range<usize> {
        if let Rule::Only(index) = self.rule { index..index + 1 } else { 0..self.set().loops.len() }
    }

    fn handles(&self) -> &[LoopEntry] {
        &self.set().loops[self.indexes()]
    }

    fn choose(&self) -> &LoopEntry {
        match (self.rule, self.handles()) {
            (_, [only]) => only,
            (Rule::LeastLoaded, all) => {
                all.iter().min_by_key(|handle| handle.loop_handle.actors.len()).unwrap_or(&all[0])
            }
            (_, all) => &all[self.set().next.fetch_add(1, Relaxed) % all.len()],
        }
    }
}

impl LoopEntry {
    fn send(&self, task: Closure) -> Outcome<()> {
        self.closures.send(task).map_err(|refused| refused.reason)
    }
}

impl fmt::Debug for Loops {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.handles().iter().map(|handle| &handle.loop_handle.name))
            .finish()
    }
}
