//! Entities on one loop.

use anyhow::Result;
use pinloop_actors::entities::{Entities, Entity, EntityContext, EntityTask};

use crate::actors::{Producer, start_runtime};
use crate::common::Options;
use crate::common::entities::{ACTIVATE, CYCLE, ENTITY_COUNT, Plan, Progress, SEND_TO_ACTIVE};
use crate::common::workload::{Measurement, TIMEOUT, measure};

pub fn send_to_active(_: &Options, count: u64) -> Result<Measurement> {
    measure_plan(ENTITY_COUNT, SEND_TO_ACTIVE, count)
}

pub fn cycle_entities(_: &Options, count: u64) -> Result<Measurement> {
    measure_plan(1, CYCLE, count)
}

pub fn retain_entities(_: &Options, count: u64) -> Result<Measurement> {
    measure_plan(1, ACTIVATE, count)
}

fn measure_plan(active_count: u64, plan: Plan, count: u64) -> Result<Measurement> {
    let ((runtime, _), progress) = (start_runtime(1)?, Progress::new());
    let counters = Entities::<Counter>::spawn(&runtime, progress.clone())?;
    let run_plan = |plan: Plan, count: u64| {
        let counters = counters.clone();
        let send = move |index| {
            let (key, should_passivate) = plan(index);
            counters.send(key, should_passivate).is_ok()
        };
        progress.expect_operations(count);
        runtime.spawn(move || Producer::new(count, send))?;
        anyhow::Ok(progress.get_receiver().recv_timeout(TIMEOUT)?)
    };
    run_plan(ACTIVATE, active_count)?;
    measure(count, || run_plan(plan, count))
}

struct Counter(u64);

impl Entity for Counter {
    type Key = u64;
    type Message = bool;
    type Store = Progress;
    type Error = !;

    async fn load(key: &u64, _: &Progress, _: &EntityTask<Self>) -> Result<Self, !> {
        Ok(Self(*key))
    }

    fn message(&mut self, should_passivate: bool, cx: &mut EntityContext<Self>) {
        self.0 += 1;
        if should_passivate { cx.passivate() } else { cx.store().finish_operation() }
    }

    async fn save(&self, key: &u64, store: &Progress, _: &EntityTask<Self>) -> Result<(), !> {
        assert!(self.0 > *key, "entity {key} is saved before its message");
        store.finish_operation();
        Ok(())
    }
}
