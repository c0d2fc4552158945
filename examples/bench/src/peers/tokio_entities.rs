//! Entities on tokio: a sharded map, with a task and a channel for each key. It has no idle timer,
//! which would only slow it down.

use std::sync::{Arc, Mutex, MutexGuard};

use ahash::AHashMap;
use anyhow::Result;
use tokio::runtime::Builder;
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::task::yield_now;

use crate::common::Options;
use crate::common::entities::{ACTIVATE, CYCLE, ENTITY_COUNT, Plan, Progress, SEND_TO_ACTIVE};
use crate::common::workload::{BATCH_SIZE, Measurement, measure};

const SHARD_COUNT: usize = 16;
const CAPACITY: usize = 1024;

type Shard = AHashMap<u64, Sender<bool>>;

struct Directory {
    shards: [Mutex<Shard>; SHARD_COUNT],
    progress: Progress,
}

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
    let runtime = Builder::new_current_thread().build()?;
    let directory = Arc::new(Directory { shards: Default::default(), progress: Progress::new() });
    let run_plan = |plan: Plan, count: u64| {
        directory.progress.expect_operations(count);
        runtime.block_on(runtime.spawn(send_messages(directory.clone(), plan, count)))??;
        anyhow::Ok(runtime.block_on(directory.progress.get_receiver().recv_async())?)
    };
    run_plan(ACTIVATE, active_count)?;
    measure(count, || run_plan(plan, count))
}

async fn send_messages(directory: Arc<Directory>, plan: Plan, count: u64) -> Result<()> {
    for index in 0..count {
        let (key, should_passivate) = plan(index);
        let activate = || {
            let (sender, mailbox) = channel(CAPACITY);
            tokio::spawn(run_entity(directory.clone(), key, mailbox));
            sender
        };
        // Under the lock, so that it cannot race with a passivation, and needs no clone.
        directory.lock_shard(key).entry(key).or_insert_with(activate).try_send(should_passivate)?;
        if index.is_multiple_of(BATCH_SIZE) {
            yield_now().await;
        }
    }
    Ok(())
}

async fn run_entity(directory: Arc<Directory>, key: u64, mut mailbox: Receiver<bool>) {
    let mut value = async { key }.await;
    while let Some(should_passivate) = mailbox.recv().await {
        value += 1;
        assert!(value > key, "entity {key} has lost its message");
        async { directory.progress.finish_operation() }.await;
        if should_passivate {
            let mut shard = directory.lock_shard(key);
            if mailbox.is_empty() {
                shard.remove(&key);
                return;
            }
        }
    }
}

impl Directory {
    fn lock_shard(&self, key: u64) -> MutexGuard<'_, Shard> {
        self.shards[key as usize % SHARD_COUNT].lock().expect("no task panics")
    }
}
