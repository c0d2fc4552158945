//! The order in which plain actors stop: the reverse of their spawns, in *steps* of one type.
//!
//! A counter that every spawn wrote would not scale with loops. So spawns are numbered by *epoch*,
//! which changes only when the type does. Within an epoch, each loop knows its own order.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ahash::AHashSet;

use crate::actor::System;
use crate::arena::Id;
use crate::event_loop::{ActorId, Role};

/// After this many steps, only a type that has not been seen begins another.
const MAX_STEPS_BY_CHANGE: usize = 64;
const TYPE_BITS: u32 = 24;

/// The actors of one step, each loop's in the order in which they stop.
pub(super) type Step = Vec<(usize, Id)>;

/// Returns the epoch for a spawn of the plain actor type `name`.
pub(crate) fn get_spawn_epoch(name: &'static str) -> u64 {
    /// The epoch, above the low bits of the address of its type's name.
    static LATEST: AtomicU64 = AtomicU64::new(0);
    let mask = (1 << TYPE_BITS) - 1;
    let type_bits = name.as_ptr().addr() as u64 & mask;
    let advance =
        |latest: u64| (latest & mask != type_bits).then(|| (latest | mask) + 1 + type_bits);
    match LATEST.try_update(Relaxed, Relaxed, advance) {
        Ok(previous) => (previous >> TYPE_BITS) + 1,
        Err(latest) => latest >> TYPE_BITS,
    }
}

#[derive(Default)]
pub(super) struct StopOrder {
    /// The next step is the last.
    steps: Vec<Step>,
    planned: AHashSet<ActorId>,
    /// The sum of the loops' spawn counts when it last looked for actors.
    spawn_count: Option<u64>,
    step_count: usize,
}

impl StopOrder {
    /// Returns the next step, and how many follow it. Actors that have been spawned since the last
    /// call go first.
    pub fn take_step(&mut self, system: &System) -> Option<(Step, usize)> {
        let spawn_count =
            system.loop_handles().map(|it| u64::from(it.actors.get_spawn_count())).sum();
        if self.spawn_count.replace(spawn_count) != Some(spawn_count) {
            self.plan_steps(system);
        }
        Some((self.steps.pop()?, self.steps.len()))
    }

    fn plan_steps(&mut self, system: &System) {
        let mut actors = Vec::new();
        for (loop_index, loop_handle) in system.loop_handles().enumerate() {
            let mailboxes = loop_handle.actors.mailboxes();
            let spawn_count = loop_handle.actors.get_spawn_count();
            for identity in mailboxes.iter().map(|mailbox| mailbox.identity()) {
                if identity.role() == Role::Plain && self.planned.insert(identity.id()) {
                    let age = spawn_count.wrapping_sub(identity.key.serial);
                    let order = (std::cmp::Reverse(identity.get_spawn_epoch()), age, loop_index);
                    actors.push((order, identity.key, identity.get_name()));
                }
            }
        }
        actors.sort_unstable();
        let (mut steps, mut seen_types, mut last_type) = (Vec::<Step>::new(), AHashSet::new(), "");
        for ((.., loop_index), key, name) in actors {
            if name != std::mem::replace(&mut last_type, name)
                && (seen_types.insert(name) || self.step_count < MAX_STEPS_BY_CHANGE)
            {
                self.step_count += 1;
                steps.push(Step::new());
            }
            steps.last_mut().expect("the first type begins a step").push((loop_index, key));
        }
        self.steps.extend(steps.into_iter().rev());
    }
}
