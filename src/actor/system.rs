//! What the actors of one runtime share. Each loop has a copy, so that spawning on one loop writes
//! no reference count or round robin of another.

use std::any::TypeId;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ahash::AHashMap;

use super::cell::Cell;
use super::closures::{Closure, Closures};
use super::endpoint::Detached;
use super::{Actor, Loops};
use crate::driver::{Driver, Lookups};
use crate::error::{Error, Failure};
use crate::event_loop::{Identity, LoopHandle, LoopLocal, Signal};
use crate::limits::Limits;
use crate::mail::{Addr, Receiver};
use crate::metrics::ListenerStats;
use crate::pool::{PoolConfig, PoolShared, stateless};
use crate::pressure::{Budget, Origin};
use crate::sync::Lock;

/// The most lookups, or reads of `write_from` sources, that can block without delaying another.
const MAX_BLOCKING_THREADS: usize = 1024;
const THREADS_PER_FILE_SYSTEM: usize = 4;

/// Work of the runtime that blocks. Each kind has an elastic pool, so that neither the application's
/// jobs nor a slow name, source or file system delays the others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum InternalPool {
    Lookup,
    Reader,
    File { device: u64 },
}

#[derive(Clone)]
pub(crate) struct System {
    pub driver: Arc<dyn Driver>,
    pub limits: Arc<Limits>,
    pub budget: Arc<Budget>,
    pub shutdown_deadline: Duration,
    /// The first is the main group.
    pub groups: Arc<[LoopSet]>,
    pub pool: Arc<PoolShared>,
    pools: Arc<Lock<Vec<Arc<PoolShared>>>>,
    /// Each is started when it is first needed.
    internal_pools: Arc<Lock<AHashMap<InternalPool, Arc<PoolShared>>>>,
    pub lookups: Arc<Lookups>,
    listeners: Arc<Lock<Vec<Weak<ListenerStats>>>>,
}

pub(crate) struct LoopSet {
    pub name: Arc<str>,
    pub loops: Vec<LoopEntry>,
    pub next: AtomicUsize,
}

#[derive(Clone)]
pub(crate) struct LoopEntry {
    pub loop_handle: Arc<LoopHandle>,
    pub(super) closures: Addr<Closure>,
}

impl System {
    pub fn new(
        driver: Arc<dyn Driver>,
        limits: Limits,
        groups: Vec<(String, Vec<Arc<LoopHandle>>)>,
        pool: PoolConfig,
        budget: usize,
        shutdown_deadline: Duration,
    ) -> Result<Arc<Self>, Error> {
        let pool = PoolShared::start(pool, &*driver, stateless())?;
        let limits = Arc::new(limits);
        let mut receivers = Vec::new();
        let mut handle = |loop_handle: Arc<LoopHandle>| {
            let mail = receiver::<Closures>(&loop_handle, &limits, None, false);
            let closures = Addr::new(mail.mailbox.clone());
            receivers.push((loop_handle.clone(), mail));
            LoopEntry { loop_handle, closures }
        };
        let groups = groups.into_iter().map(|(name, loop_handles)| LoopSet {
            name: name.into(),
            loops: loop_handles.into_iter().map(&mut handle).collect(),
            next: 0.into(),
        });
        let (groups, pools) = (groups.collect(), Arc::new(Lock::new(vec![pool.clone()])));
        let system = Arc::new(Self {
            driver,
            limits,
            groups,
            pool,
            pools,
            internal_pools: Arc::default(),
            lookups: Arc::default(),
            budget: Budget::new(budget),
            shutdown_deadline,
            listeners: Arc::default(),
        });
        for (loop_handle, mail) in receivers {
            let system = system.clone();
            loop_handle.signal(Signal::Call(Box::new(move |local| {
                local.system = Box::new(system.copy_for(local.shared.index));
                Cell::start(mail, || (Closures, Detached), local);
            })));
        }
        Ok(system)
    }

    /// Each loop's round robin starts at itself, so that their first spawns spread too.
    fn copy_for(&self, index: usize) -> Arc<Self> {
        let copy = |set: &LoopSet| {
            let (name, loops) = (set.name.clone(), set.loops.clone());
            LoopSet { name, loops, next: index.into() }
        };
        let (limits, groups) = (Arc::new(*self.limits), self.groups.iter().map(copy).collect());
        Arc::new(Self { limits, groups, ..self.clone() })
    }

    /// The system of a running loop.
    #[inline]
    pub fn of(local: &LoopLocal) -> &Arc<Self> {
        local.system.downcast_ref().expect("a loop is given its system before any actor")
    }

    pub fn loops(self: &Arc<Self>) -> Loops {
        Loops::new(self.clone())
    }

    pub fn handles(&self) -> impl Iterator<Item = &LoopEntry> {
        self.groups.iter().flat_map(|group| &group.loops)
    }

    pub fn loop_handles(&self) -> impl Iterator<Item = &Arc<LoopHandle>> {
        self.handles().map(|handle| &handle.loop_handle)
    }

    pub fn pools(&self) -> Vec<Arc<PoolShared>> {
        self.pools.lock().clone()
    }

    /// A listener's figures last as long as it or one of its connections does.
    pub fn add_listener(&self, stats: &Arc<ListenerStats>) {
        let mut listeners = self.listeners.lock();
        listeners.retain(|stats| stats.strong_count() > 0);
        listeners.push(Arc::downgrade(stats));
    }

    pub fn listeners(&self) -> Vec<Arc<ListenerStats>> {
        self.listeners.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Adds a pool that shutdown will wait for and close.
    pub fn add_pool(
        &self,
        start: impl FnOnce(&dyn Driver) -> Result<Arc<PoolShared>, Error>,
    ) -> Result<Arc<PoolShared>, Error> {
        // Under the lock, so that shutdown either refuses the pool or finds it.
        let mut pools = self.pools.lock();
        if self.loop_handles().any(|loop_handle| loop_handle.shutdown.has_begun()) {
            return Err(Failure::Closed.into());
        }
        Ok(pools.push_mut(start(&*self.driver)?).clone())
    }

    /// Unlike the application's pools, it may start during a shutdown, for work that was accepted.
    pub fn pool_for(&self, kind: InternalPool) -> Result<Arc<PoolShared>, Error> {
        let mut internal_pools = self.internal_pools.lock();
        if let Some(pool) = internal_pools.get(&kind) {
            return Ok(pool.clone());
        }
        let mut pools = self.pools.lock();
        if self.pool.is_closed() {
            return Err(Failure::Closed.into());
        }
        let config = match kind {
            InternalPool::Lookup => PoolConfig::new("resolver", MAX_BLOCKING_THREADS),
            InternalPool::Reader => PoolConfig::new("reader", MAX_BLOCKING_THREADS),
            InternalPool::File { device } => {
                PoolConfig::new(format!("disk-{device}"), THREADS_PER_FILE_SYSTEM)
            }
        };
        let pool = pools.push_mut(PoolShared::start_elastic(config, &self.driver)?);
        internal_pools.insert(kind, pool.clone());
        Ok(pool.clone())
    }

    /// Shutdown's last step.
    pub fn close_pools(&self) {
        // First, so that no internal pool starts a pool which the rest would miss.
        self.pool.close();
        self.pools().iter().for_each(|pool| pool.close());
    }
}

/// A mailbox for an actor that is not built yet.
pub(super) fn receiver<A: Actor>(
    loop_handle: &Arc<LoopHandle>,
    limits: &Arc<Limits>,
    input: Option<Origin>,
    is_supervised: bool,
) -> Receiver<A::Message> {
    let (name, is_internal) =
        (std::any::type_name::<A>(), TypeId::of::<A>() == TypeId::of::<Closures>());
    Receiver::new(Identity::new(loop_handle, name, is_internal, limits, input), is_supervised)
}
