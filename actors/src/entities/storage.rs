//! The tasks that call `Entity::load` and `Entity::save`, and the containment of their panics.

use std::any::type_name;
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use pinloop::{Context, Failure, Outcome, task};

use super::shard::Shard;
use super::{Entity, EntityTask};

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);
const FINAL_SAVE_RETRY_COUNT: u32 = 3;

/// An instance that its shard and a save task share.
pub(super) type SharedInstance<E> = Rc<(<E as Entity>::Key, E)>;

/// The delay before the next save, after `retry_count` retries have failed too.
pub(super) fn get_retry_delay(retry_count: u32) -> Duration {
    FIRST_RETRY_DELAY.saturating_mul(2u32.saturating_pow(retry_count)).min(MAX_RETRY_DELAY)
}

/// Runs code of the entity type `E`, and logs a panic.
#[inline]
pub(super) fn catch_panic<E, R>(f: impl FnOnce() -> R) -> Outcome<R> {
    catch_unwind(AssertUnwindSafe(f)).map_err(|payload| {
        let text = payload.downcast_ref::<&str>().copied();
        let text = text.or(payload.downcast_ref::<String>().map(String::as_str));
        tracing::error!(entity = type_name::<E>(), panic = text, "an entity panicked");
        Failure::Panicked(text.unwrap_or_default().into())
    })
}

/// Drops a value that holds an instance of `E`, whose destructor may panic.
pub(super) fn discard<E>(value: impl Sized) {
    let _ = catch_panic::<E, _>(|| drop(value));
}

pub(super) fn spawn_load<E: Entity>(key: E::Key, store: Rc<E::Store>, cx: &mut Context<Shard<E>>) {
    // The outcome of a task must be `Send`, which an entity need not be.
    let request = Rc::new((key, Cell::new(None)));
    let shared = request.clone();
    let load = async move |task| {
        let (key, instance) = &*shared;
        let entity = E::load(key, &store, &EntityTask(task)).await.map_err(Failure::application)?;
        instance.set(Some(entity));
        Ok(())
    };
    cx.spawn_then(load, move |shard, outcome, cx| {
        let (key, instance) = &*request;
        let loaded = outcome.map(|()| instance.take().expect("the task has stored the instance"));
        shard.finish_load(key, loaded, cx);
    });
}

pub(super) fn spawn_save<E: Entity>(
    instance: SharedInstance<E>,
    store: Rc<E::Store>,
    cx: &mut Context<Shard<E>>,
) {
    let key = instance.0.clone();
    cx.spawn_then(
        async move |task| save(&instance, &store, &EntityTask(task)).await,
        move |shard, outcome, cx| shard.finish_save(&key, outcome, cx),
    );
}

/// Saves `instances` from `stopped`. A task that fails makes a shutdown's report unclean.
pub(super) fn spawn_final_saves<E: Entity>(
    instances: Vec<SharedInstance<E>>,
    store: &Rc<E::Store>,
    cx: &mut Context<Shard<E>>,
) {
    let task_count = instances.len().min(cx.limits().requests.items.high.max(1));
    let unsaved = Rc::new(RefCell::new(instances));
    for _ in 0..task_count {
        let (unsaved, store) = (unsaved.clone(), store.clone());
        cx.spawn(async move |task| {
            let task = EntityTask(task);
            let mut failed = save_each(|| unsaved.borrow_mut().pop(), &*store, &task).await;
            for retry_count in 0..FINAL_SAVE_RETRY_COUNT {
                if failed.is_empty() {
                    break;
                }
                task::sleep(get_retry_delay(retry_count)).await;
                failed = save_each(|| Some(failed.pop()?.0), &*store, &task).await;
            }
            let Some((_, failure)) = failed.first() else { return Ok(()) };
            let (entity, instance_count) = (type_name::<E>(), failed.len());
            tracing::error!(entity, instance_count, %failure, "final saves failed");
            Err(failure.clone())
        });
    }
}

/// Returns the instances whose save failed.
async fn save_each<E: Entity>(
    mut take_next: impl FnMut() -> Option<SharedInstance<E>>,
    store: &E::Store,
    task: &EntityTask<E>,
) -> Vec<(SharedInstance<E>, Failure)> {
    let mut failed = Vec::new();
    while let Some(instance) = take_next() {
        match save(&instance, store, task).await {
            Ok(()) => discard::<E>(instance),
            Err(failure) => failed.push((instance, failure)),
        }
        task::yield_now().await;
    }
    failed
}

async fn save<E: Entity>(
    (key, entity): &(E::Key, E),
    store: &E::Store,
    task: &EntityTask<E>,
) -> Outcome<()> {
    let mut future =
        pin!(async { entity.save(key, store, task).await.map_err(Failure::application) });
    poll_fn(|cx| {
        let polled = catch_panic::<E, _>(|| future.as_mut().poll(cx));
        polled.unwrap_or_else(|failure| Poll::Ready(Err(failure)))
    })
    .await
}
