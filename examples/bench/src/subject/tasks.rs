//! Tasks on one loop.

use anyhow::Result;
use pinloop::{Actor, Context, Outcome, Runtime, Task};

use crate::actors::{Adder, measure_actor, start_runtime};
use crate::common::Options;
use crate::common::workload::{BATCH_SIZE, Measurement, TIMEOUT};

pub fn spawn_tasks(_: &Options, count: u64) -> Result<Measurement> {
    let (runtime, _) = start_runtime(1)?;
    measure_actor(&runtime, count, move || Spawner { finished: 0, count })
}

pub fn ask_from_task(_: &Options, count: u64) -> Result<Measurement> {
    let (runtime, _) = start_runtime(1)?;
    let adder = runtime.spawn(|| Adder)?;
    measure_tasks(&runtime, count, 1, move |cx| {
        let adder = adder.clone();
        let work = async move |task: Task<TaskOwner>| {
            for n in 0..count {
                assert_eq!(task.ask(&adder, TIMEOUT, |reply| (n, reply)).await?, n + 1);
            }
            Ok(())
        };
        cx.spawn_then(work, TaskOwner::finish_task);
    })
}

pub fn offload_from_tasks(_: &Options, count: u64) -> Result<Measurement> {
    let (runtime, _) = start_runtime(1)?;
    measure_tasks(&runtime, count, BATCH_SIZE, move |cx| {
        let work = async move |task: Task<TaskOwner>| {
            for n in 0..count / BATCH_SIZE {
                assert_eq!(task.offload(move || n + 1).await?, n + 1);
            }
            Ok(())
        };
        cx.spawn_then(work, TaskOwner::finish_task);
    })
}

/// Times `task_count` calls of `spawn_task`, whose tasks do `count` operations in all.
fn measure_tasks(
    runtime: &Runtime,
    count: u64,
    task_count: u64,
    spawn_task: impl Fn(&mut Context<TaskOwner>) + Send + 'static,
) -> Result<Measurement> {
    measure_actor(runtime, count, move || TaskOwner {
        task_count,
        spawn_task: Box::new(spawn_task),
    })
}

type SpawnTask = Box<dyn Fn(&mut Context<TaskOwner>)>;

/// Stops when its tasks have finished.
struct TaskOwner {
    task_count: u64,
    spawn_task: SpawnTask,
}

impl TaskOwner {
    fn finish_task(&mut self, outcome: Outcome<()>, cx: &mut Context<Self>) {
        assert_eq!(outcome, Ok(()));
        self.task_count -= 1;
        if self.task_count == 0 {
            cx.stop();
        }
    }
}

impl Actor for TaskOwner {
    type Message = !;

    fn started(&mut self, cx: &mut Context<Self>) {
        for _ in 0..self.task_count {
            (self.spawn_task)(cx);
        }
    }

    fn message(&mut self, _: !, _: &mut Context<Self>) {}
}

struct Spawner {
    finished: u64,
    count: u64,
}

impl Spawner {
    fn check_value(&mut self, outcome: Outcome<u64>, cx: &mut Context<Self>) {
        assert_eq!(outcome, Ok(self.finished % BATCH_SIZE));
        self.finished += 1;
        if self.finished == self.count {
            cx.stop();
        } else if self.finished.is_multiple_of(BATCH_SIZE) {
            self.started(cx);
        }
    }
}

impl Actor for Spawner {
    type Message = !;

    fn started(&mut self, cx: &mut Context<Self>) {
        for n in 0..BATCH_SIZE {
            cx.spawn_then(async move |_| Ok(n), Self::check_value);
        }
    }

    fn message(&mut self, _: !, _: &mut Context<Self>) {}
}
