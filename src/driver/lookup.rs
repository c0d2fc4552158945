//! Name lookups in progress. Connections to one name share one lookup.

use std::io;
use std::sync::Arc;
use std::task::Waker;

use ahash::AHashMap;

use super::{Address, Time};
use crate::sync::Lock;

/// By name. Nothing is cached: a lookup leaves the table when it completes.
#[derive(Default)]
pub(crate) struct Lookups(Lock<AHashMap<Address, Arc<Lookup>>>);

pub(crate) struct Lookup {
    table: Arc<Lookups>,
    name: Address,
    /// A later connection starts a new lookup, so that one that hangs does not fail every retry.
    deadline: Time,
    state: Lock<State>,
}

#[derive(Default)]
struct State {
    result: Option<io::Result<Vec<Address>>>,
    wakers: Vec<Waker>,
}

impl Lookups {
    /// Returns the lookup of `name`, which wakes `waker` when it completes, and whether it is new.
    /// The caller must [complete](Lookup::complete) a new one.
    pub fn join(
        self: &Arc<Self>,
        name: &Address,
        now: Time,
        deadline: Time,
        waker: Waker,
    ) -> (Arc<Lookup>, bool) {
        let mut table = self.0.lock();
        let is_new = table.get(name).is_none_or(|lookup| now >= lookup.deadline);
        if is_new {
            let state = Lock::default();
            let lookup = Lookup { table: self.clone(), name: name.clone(), deadline, state };
            table.insert(name.clone(), Arc::new(lookup));
        }
        table[name].state.lock().wakers.push(waker);
        (table[name].clone(), is_new)
    }
}

impl Lookup {
    pub fn complete(&self, result: io::Result<Vec<Address>>) {
        let mut table = self.table.0.lock();
        if table.get(&self.name).is_some_and(|current| std::ptr::eq(&**current, self)) {
            table.remove(&self.name);
        }
        drop(table);
        let mut state = self.state.lock();
        state.result = Some(result);
        let wakers = std::mem::take(&mut state.wakers);
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }

    /// `None` until it has completed.
    pub fn get_result(&self) -> Option<io::Result<Vec<Address>>> {
        Some(match self.state.lock().result.as_ref()? {
            Ok(addresses) => Ok(addresses.clone()),
            Err(error) => Err(io::Error::new(error.kind(), error.to_string())),
        })
    }
}
