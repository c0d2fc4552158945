//! What an entity's callbacks and futures can do. Neither type can stop or block the shard.

use std::fmt;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use pinloop::{Addr, Context, Job, Loops, Outcome, Refused, Reply, Task, Timer};

use super::shard::{Command, Shard};
use super::{Entities, Entity};

/// An entity's view of its runtime during a callback.
pub struct EntityContext<'a, 'cx, E: Entity> {
    pub(super) key: &'a E::Key,
    pub(super) environment: &'a Environment<E>,
    pub(super) activity: &'a mut Activity,
    pub(super) cx: &'a mut Context<'cx, Shard<E>>,
}

/// What the entities of one shard share.
pub(super) struct Environment<E: Entity> {
    pub store: Rc<E::Store>,
    /// Set before any message can be sent.
    pub entities: Arc<OnceLock<Entities<E>>>,
}

/// What an instance has requested from its shard.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Activity {
    pub task_count: usize,
    pub should_passivate: bool,
}

/// The handle of a load, a save or a task of an entity.
pub struct EntityTask<E: Entity>(pub(super) Task<Shard<E>>);

impl<E: Entity> EntityContext<'_, '_, E> {
    /// This entity's key.
    pub fn key(&self) -> &E::Key {
        self.key
    }

    /// This loop's clone of the store.
    pub fn store(&self) -> &E::Store {
        &self.environment.store
    }

    /// All the entities of this type, to send to another key.
    pub fn entities(&self) -> &Entities<E> {
        self.environment.entities.wait()
    }

    /// See [`Context::now`].
    pub fn now(&self) -> Instant {
        self.cx.now()
    }

    /// See [`Context::here`].
    pub fn here(&self) -> Loops {
        self.cx.here()
    }

    /// Saves and drops this instance once its waiting messages and its tasks are done, unless
    /// [`Entity::can_passivate`] is false then.
    pub fn passivate(&mut self) {
        self.activity.should_passivate = true;
    }

    /// Delivers `message` to this key after `delay`, loading it again if need be. A timer is not
    /// saved, so it ends at a shutdown.
    pub fn after(&mut self, delay: Duration, message: E::Message) -> Timer {
        self.cx.after(delay, Command::Deliver(self.key.clone(), message))
    }

    /// See [`Context::cancel`].
    pub fn cancel(&mut self, timer: Timer) -> bool {
        self.cx.cancel(timer)
    }

    /// Starts a task, whose outcome goes to `then` as a callback of this instance. Until then the
    /// instance handles messages, and is not passivated. See [`Context::spawn_then`].
    pub fn spawn_then<T: Send + 'static>(
        &mut self,
        task: impl AsyncFnOnce(EntityTask<E>) -> Outcome<T> + 'static,
        then: impl FnOnce(&mut E, Outcome<T>, &mut EntityContext<E>) + 'static,
    ) {
        let key = self.key.clone();
        self.activity.task_count += 1;
        self.cx.spawn_then(
            async |handle| task(EntityTask(handle)).await,
            move |shard, outcome, cx| {
                shard.finish_task(&key, cx, |entity, cx| then(entity, outcome, cx));
            },
        );
    }
}

impl<E: Entity> EntityTask<E> {
    /// See [`Task::offload`].
    pub async fn offload<T: Send + 'static>(&self, job: impl Into<Job<T>>) -> Outcome<T> {
        self.0.offload(job).await
    }

    /// See [`Task::ask`].
    pub async fn ask<M: Send + 'static, T: Send + 'static>(
        &self,
        to: &Addr<M>,
        timeout: Duration,
        make: impl FnOnce(Reply<T>) -> M,
    ) -> Outcome<T> {
        self.0.ask(to, timeout, make).await
    }

    /// See [`Task::send`].
    pub async fn send<M: Send + 'static>(
        &self,
        to: &Addr<M>,
        message: M,
    ) -> Result<(), Refused<M>> {
        self.0.send(to, message).await
    }
}

impl<E: Entity> fmt::Debug for EntityContext<'_, '_, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EntityContext").field(&self.cx).finish()
    }
}

impl<E: Entity> fmt::Debug for EntityTask<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EntityTask").field(&self.0).finish()
    }
}
