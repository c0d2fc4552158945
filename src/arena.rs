//! A table whose ids go stale: an old id never finds the value that reuses its slot.
//!
//! One serial counts all inserts. slotmap keeps one in each slot, so it could never free its slots.

use slab::Slab;

/// An emptied table keeps at most this many slots.
const KEPT_SLOTS: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Id {
    pub slot: u32,
    pub serial: u32,
}

impl From<Id> for u64 {
    fn from(id: Id) -> u64 {
        u64::from(id.serial) << 32 | u64::from(id.slot)
    }
}

impl From<u64> for Id {
    fn from(bits: u64) -> Id {
        Id { slot: bits as u32, serial: (bits >> 32) as u32 }
    }
}

pub(crate) struct Arena<T> {
    slots: Slab<(u32, T)>,
    serial: u32,
}

impl<T> Default for Arena<T> {
    fn default() -> Self {
        Self { slots: Slab::new(), serial: 0 }
    }
}

impl<T> Arena<T> {
    /// The id that the next `insert` returns.
    pub fn next_id(&self) -> Id {
        Id { slot: self.slots.vacant_key() as u32, serial: self.serial }
    }

    #[inline]
    pub fn insert(&mut self, value: T) -> Id {
        let id = self.next_id();
        self.slots.insert((id.serial, value));
        self.serial = self.serial.wrapping_add(1);
        id
    }

    #[inline]
    pub fn contains(&self, id: Id) -> bool {
        self.slots.get(id.slot as usize).is_some_and(|(serial, _)| *serial == id.serial)
    }

    #[inline]
    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        let (serial, value) = self.slots.get_mut(id.slot as usize)?;
        (*serial == id.serial).then_some(value)
    }

    #[inline]
    pub fn remove(&mut self, id: Id) -> Option<T> {
        let value = self.take(id);
        self.trim_if_large();
        value
    }

    /// Removes a value, and leaves trimming to the caller.
    #[inline]
    pub fn take(&mut self, id: Id) -> Option<T> {
        self.contains(id).then(|| self.slots.remove(id.slot as usize).1)
    }

    #[inline]
    pub fn trim_if_large(&mut self) {
        if self.slots.capacity() > KEPT_SLOTS {
            self.trim();
        }
    }

    /// Frees the slots, if none is in use.
    pub fn trim(&mut self) {
        if self.slots.is_empty() {
            self.slots = Slab::new();
        }
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.iter().map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.slots
            .iter()
            .map(|(slot, (serial, value))| (Id { slot: slot as u32, serial: *serial }, value))
    }

    /// Takes every value. Their ids stay stale.
    pub fn drain(&mut self) -> impl Iterator<Item = T> + use<T> {
        std::mem::take(&mut self.slots).into_iter().map(|(_, (_, value))| value)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn an_id_finds_its_own_value_or_none(steps in vec((0..8, any::<usize>()), 0..200)) {
            let (mut arena, mut model) = (Arena::default(), BTreeMap::new());
            let mut ids = vec![Id { slot: 0, serial: u32::MAX }];
            for (step, number) in steps {
                let old = ids[number % ids.len()];
                match step {
                    0..3 => {
                        let (next, id) = (arena.next_id(), arena.insert(number));
                        assert!(id == next && !ids.contains(&id));
                        ids.push(id);
                        model.insert(id, number);
                    }
                    3..6 => assert_eq!(arena.remove(old), model.remove(&old)),
                    6 => arena.trim(),
                    _ if number % 8 > 0 => {}
                    _ => assert!(arena.drain().eq(std::mem::take(&mut model).into_values())),
                }
                assert_eq!(arena.len(), model.len());
                assert!(arena.values().eq(model.values()));
                for id in &ids {
                    assert_eq!(arena.contains(*id), model.contains_key(id));
                    assert_eq!(arena.get_mut(*id), model.get_mut(id));
                }
            }
        }
    }
}
