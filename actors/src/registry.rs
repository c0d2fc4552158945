//! Finding actors by name.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use pinloop::{Addr, Failure, Outcome};

/// How long a caller waits for another thread's `spawn` closure, which normally takes microseconds.
const RESERVATION_TIMEOUT: Duration = Duration::from_secs(5);

/// Names for actors that take `M`. Clones share the names, and work from any thread.
///
/// An actor holds its names until it [has ended](Addr::has_ended), which includes the work that
/// `stopped` began. They are free before any watcher is notified. A supervised actor keeps them
/// across restarts. For state that loads and saves, use [`Entities`](crate::entities::Entities).
///
/// ```
/// # use pinloop::{Actor, Context, Runtime};
/// # struct Room;
/// # impl Actor for Room {
/// #     type Message = String;
/// #     fn message(&mut self, _: String, _: &mut Context<Self>) {}
/// # }
/// use pinloop_actors::registry::Registry;
///
/// let (runtime, rooms) = (Runtime::new()?, Registry::new());
/// rooms.claim("lobby", &runtime.spawn(|| Room)?)?;
/// assert!(rooms.claim("lobby", &runtime.spawn(|| Room)?).is_err());
/// rooms.get("lobby").unwrap().send("hello".into())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Registry<M>(Arc<Shared<M>>);

struct Shared<M> {
    names: Mutex<Names<M>>,
    reservation_ended: Condvar,
}

/// Keeps a name for one `get_or_spawn` call, until it is dropped.
struct Reservation<'a, M> {
    shared: &'a Shared<M>,
    name: &'a str,
}

/// A name belongs to another actor.
#[derive(thiserror::Error)]
#[error("the name is taken")]
pub struct Taken<M> {
    /// That actor.
    pub holder: Addr<M>,
}

struct Names<M> {
    /// An entry whose actor has ended counts as absent.
    holders: HashMap<Box<str>, Addr<M>>,
    /// Such entries are swept out after this many more claims, so memory follows living names.
    until_sweep: usize,
    /// The names whose actor is being spawned, and by which thread.
    reservations: HashMap<Box<str>, ThreadId>,
}

impl<M: Send + 'static> Registry<M> {
    /// A registry with no names.
    pub fn new() -> Self {
        let names = Names { holders: HashMap::new(), until_sweep: 0, reservations: HashMap::new() };
        Self(Arc::new(Shared { names: Mutex::new(names), reservation_ended: Condvar::new() }))
    }

    /// Gives `name` to `actor`, unless another has it. Of claims that race, exactly one wins.
    pub fn claim(&self, name: &str, actor: &Addr<M>) -> Result<(), Taken<M>> {
        let mut names = self.lock_unreserved(name);
        if let Some(holder) = names.holder(name).filter(|holder| *holder != actor) {
            return Err(Taken { holder: holder.clone() });
        }
        names.until_sweep = names.until_sweep.checked_sub(1).unwrap_or_else(|| names.sweep());
        names.holders.insert(name.into(), actor.clone());
        Ok(())
    }

    /// The actor that has `name`.
    pub fn get(&self, name: &str) -> Option<Addr<M>> {
        self.lock().holder(name).cloned()
    }

    /// The actor that has `name`. If there is none, the one that `spawn` starts gets the name.
    ///
    /// Of callers that race, only one calls `spawn`, and the others wait for it to return. So `spawn`
    /// must not block: they fail with [`Failure::TimedOut`] after 5 s.
    ///
    /// The holder may be stopping. If it refuses a message with [`Failure::Closed`], watch or join
    /// it, and then call this again.
    pub fn get_or_spawn(
        &self,
        name: &str,
        spawn: impl FnOnce() -> Outcome<Addr<M>>,
    ) -> Outcome<Addr<M>> {
        if let Some(holder) = self.get(name) {
            return Ok(holder);
        }
        // A loop may wait for the reservation, so the spawn must not wait for that loop.
        pinloop::defer_backpressure(|| {
            let mut names = self.lock_unreserved(name);
            if let Some(holder) = names.holder(name) {
                return Ok(holder.clone());
            }
            let caller = thread::current().id();
            match names.reservations.get(name) {
                Some(owner) if *owner == caller => return Err(Failure::WouldBlock),
                Some(_) => return Err(Failure::TimedOut),
                None => names.reservations.insert(name.into(), caller),
            };
            drop(names);
            let _reservation = Reservation { shared: &self.0, name };
            let actor = spawn()?;
            // Only a `claim` inside `spawn`, or one that timed out, can have taken the name.
            let Err(taken) = self.claim(name, &actor) else { return Ok(actor) };
            actor.stop();
            Ok(taken.holder)
        })
    }

    /// Frees `name` if `actor` has it, and says whether it did.
    pub fn release(&self, name: &str, actor: &Addr<M>) -> bool {
        let mut names = self.lock();
        names.holder(name) == Some(actor) && names.holders.remove(name).is_some()
    }

    /// The names in use, sorted.
    pub fn names(&self) -> Vec<String> {
        let mut names = self.lock();
        names.until_sweep = names.sweep();
        let mut sorted: Vec<_> = names.holders.keys().map(|name| name.to_string()).collect();
        drop(names);
        sorted.sort_unstable();
        sorted
    }

    fn lock(&self) -> MutexGuard<'_, Names<M>> {
        self.0.lock()
    }

    /// Locks the names once no other thread has reserved `name`, or after the timeout.
    fn lock_unreserved(&self, name: &str) -> MutexGuard<'_, Names<M>> {
        let is_reserved = |names: &mut Names<M>| {
            names.reservations.get(name).is_some_and(|owner| *owner != thread::current().id())
        };
        let condvar = &self.0.reservation_ended;
        let waited = condvar.wait_timeout_while(self.lock(), RESERVATION_TIMEOUT, is_reserved);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

impl<M> Shared<M> {
    fn lock(&self) -> MutexGuard<'_, Names<M>> {
        self.names.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<M> Drop for Reservation<'_, M> {
    fn drop(&mut self) {
        self.shared.lock().reservations.remove(self.name);
        self.shared.reservation_ended.notify_all();
    }
}

impl<M: Send + 'static> Names<M> {
    fn holder(&self, name: &str) -> Option<&Addr<M>> {
        self.holders.get(name).filter(|holder| !holder.has_ended())
    }

    /// Returns how many names are left.
    fn sweep(&mut self) -> usize {
        self.holders.retain(|_, holder| !holder.has_ended());
        self.holders.shrink_to(2 * self.holders.len());
        self.holders.len()
    }
}

impl<M: Send + 'static> Default for Registry<M> {
    fn default() -> Self {
        Self::new()
    }
}

impl<M> Clone for Registry<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M> fmt::Debug for Registry<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").finish_non_exhaustive()
    }
}

impl<M: Send + 'static> fmt::Debug for Taken<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Taken").field("holder", &self.holder).finish()
    }
}
