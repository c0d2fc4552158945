//! State for each key, which loads on first use and is saved when it is idle.
//!
//! The manual's page `pinloop::manual::entities` has a program and the guarantees.

mod context;
mod shard;
mod storage;

use std::fmt;
use std::hash::Hash;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ahash::RandomState;
use pinloop::{Addr, Error, Loops, Outcome, Refused, Reply};

pub use self::context::{EntityContext, EntityTask};
use self::shard::{Command, Shard};

/// The seeds are fixed, so that a simulation replays. The tables of the shards have random ones.
const ROUTING_HASHER: RandomState = RandomState::with_seeds(1, 2, 3, 4);

/// The state of one key: a room, a device, an account. It stays on one loop, so it need not be `Send`.
#[doc(alias("grain", "virtual_actor"))]
#[allow(async_fn_in_trait, reason = "the futures run on the entity's loop, and need not be `Send`")]
pub trait Entity: Sized + 'static {
    /// What identifies it.
    type Key: Clone + Eq + Hash + Send + 'static;
    /// What it can be sent.
    type Message: Send + 'static;
    /// What `load` and `save` use, such as a pool or an address. Each loop has a clone.
    type Store: Clone + Send + 'static;
    /// The error of `load` and `save`. Askers get it as [`Failure::application`](pinloop::Failure::application).
    type Error: Into<Box<dyn std::error::Error + Send + Sync>>;

    /// Reads the state of `key`, or creates it. On an error, the messages that wait for it become
    /// dead letters, their asks fail with that error, and the next message loads again.
    async fn load(
        key: &Self::Key,
        store: &Self::Store,
        task: &EntityTask<Self>,
    ) -> Result<Self, Self::Error>;

    /// Handles a message. A panic discards this instance without a save.
    fn message(&mut self, message: Self::Message, cx: &mut EntityContext<Self>);

    /// Writes the state. No message is handled meanwhile. On an error or a panic the instance is
    /// kept, and the save is retried.
    async fn save(
        &self,
        key: &Self::Key,
        store: &Self::Store,
        task: &EntityTask<Self>,
    ) -> Result<(), Self::Error>;

    /// Return false to stay in memory until a shutdown, as a room with subscribers must. Such an
    /// instance does not count against [`EntityConfig::max_active`].
    fn can_passivate(&self) -> bool {
        true
    }
}

/// When [`Entities`] saves an instance and drops it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct EntityConfig {
    idle_timeout: Duration,
    max_active: usize,
}

/// All the entities of one type. It is cheap to clone, and works from any thread.
///
/// Each loop has a *shard*: one actor that holds the instances of the keys that hash to that loop.
pub struct Entities<E: Entity>(Arc<[ShardAddrs<E>]>);

struct ShardAddrs<E: Entity> {
    commands: Addr<Command<E>>,
    keyed_messages: Addr<(E::Key, E::Message)>,
}

impl EntityConfig {
    /// Passivates an instance that has had no message for this long, or at most a quarter longer.
    /// Default: 2 minutes.
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        Self { idle_timeout, ..self }
    }

    /// The most instances in memory, divided equally among the loops. At the limit, a load waits
    /// until its loop's least recently used instance has been saved. Default: no limit.
    pub fn max_active(self, max_active: usize) -> Self {
        Self { max_active, ..self }
    }
}

impl Default for EntityConfig {
    fn default() -> Self {
        Self { idle_timeout: Duration::from_secs(120), max_active: usize::MAX }
    }
}

impl<E: Entity> Entities<E> {
    /// Starts a shard on each of `loops`. Spawn any actor that `store` names before this, so that
    /// a shutdown stops it after the final saves.
    pub fn spawn(loops: &Loops, store: E::Store) -> Result<Self, Error> {
        Self::spawn_with_config(loops, store, EntityConfig::default())
    }

    /// Like [`spawn`](Self::spawn), with another configuration.
    pub fn spawn_with_config(
        loops: &Loops,
        store: E::Store,
        config: EntityConfig,
    ) -> Result<Self, Error> {
        if config.idle_timeout.is_zero() || config.max_active == 0 {
            let problem = format!("idle_timeout and max_active must be above zero: {config:?}");
            return Err(Error::Config(problem));
        }
        let loops = loops.with_limits(shard::adapt_limits(loops.limits()))?;
        let shard_count = loops.each().len().min(config.max_active);
        let (handle, mut shards) = (Arc::new(OnceLock::new()), Vec::new());
        for (index, shard_loop) in loops.each().take(shard_count).enumerate() {
            let config = config.max_active((config.max_active - index).div_ceil(shard_count));
            let (store, handle, limits) = (store.clone(), handle.clone(), loops.limits());
            let commands = shard_loop.spawn(move || Shard::new(store, handle, config, limits))?;
            let keyed_messages = commands.map(|(key, message)| Command::Route(key, message));
            shards.push(ShardAddrs { commands, keyed_messages });
        }
        Ok(handle.get_or_init(|| Self(shards.into())).clone())
    }

    /// Sends a message to the entity of `key`, as [`Addr::send`] does.
    #[inline]
    pub fn send(&self, key: E::Key, message: E::Message) -> Result<(), Refused<E::Message>> {
        let shard = &self.find_shard(&key).commands;
        shard.send(Command::Deliver(key, message)).map_err(unwrap_refusal)
    }

    /// Like [`send`](Self::send), as [`Addr::send_async`] does.
    pub async fn send_async(
        &self,
        key: E::Key,
        message: E::Message,
    ) -> Result<(), Refused<E::Message>> {
        let shard = &self.find_shard(&key).commands;
        shard.send_async(Command::Deliver(key, message)).await.map_err(unwrap_refusal)
    }

    /// Asks the entity of `key` and blocks, as [`Addr::ask`] does.
    pub fn ask<T: Send + 'static>(
        &self,
        key: E::Key,
        timeout: Duration,
        make: impl FnOnce(Reply<T>) -> E::Message,
    ) -> Outcome<T> {
        self.find_shard(&key).commands.ask(timeout, |reply| Command::Deliver(key, make(reply)))
    }

    /// Like [`ask`](Self::ask), as [`Addr::ask_async`] does.
    pub async fn ask_async<T: Send + 'static>(
        &self,
        key: E::Key,
        timeout: Duration,
        make: impl FnOnce(Reply<T>) -> E::Message,
    ) -> Outcome<T> {
        let shard = &self.find_shard(&key).commands;
        shard.ask_async(timeout, |reply| Command::Deliver(key, make(reply))).await
    }

    /// The address of the shard that holds `key`, for the calls that take an address, such as
    /// [`Context::ask`](pinloop::Context::ask). Many keys share it.
    pub fn get_shard(&self, key: &E::Key) -> &Addr<(E::Key, E::Message)> {
        &self.find_shard(key).keyed_messages
    }

    #[inline]
    fn find_shard(&self, key: &E::Key) -> &ShardAddrs<E> {
        let hash = u128::from(ROUTING_HASHER.hash_one(key));
        &self.0[((hash * self.0.len() as u128) >> u64::BITS) as usize]
    }
}

fn unwrap_refusal<E: Entity>(refused: Refused<Command<E>>) -> Refused<E::Message> {
    let Refused { message: Command::Deliver(_, message), reason } = refused else {
        unreachable!("a refusal returns the command that was sent");
    };
    Refused { message, reason }
}

impl<E: Entity> Clone for Entities<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<E: Entity> fmt::Debug for Entities<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Entities").field(&std::any::type_name::<E>()).finish()
    }
}
