//! The keys. Each belongs to one shard actor, so nothing here takes a lock.

use std::fmt::NumBuffer;
use std::sync::Arc;
use std::time::Instant;

use ahash::{AHashMap, RandomState};
use pinloop::{Actor, Addr, Context, Loops, Outcome, Reply, Timer};
use smallvec::SmallVec;

use crate::request::integer;
use crate::resp::Answer;

/// A short key needs no allocation.
pub type Key = SmallVec<u8, 23>;

pub enum Operation {
    Get(Key),
    Set { key: Key, value: Arc<[u8]>, expires: Option<Instant> },
    Add(Key, i64),
    Delete(Key),
    Size,
}

pub enum Message {
    /// Gets one answer for each operation.
    Run(Vec<Operation>, Reply<Vec<Answer>>),
    Expire(Key),
}

/// The address of every shard.
#[derive(Clone)]
pub struct Shards {
    pub all: Arc<[Addr<Message>]>,
    hasher: RandomState,
}

#[derive(Default)]
struct Shard {
    entries: AHashMap<Key, Entry>,
}

struct Entry {
    /// Shared with the answers that are on their way to clients.
    value: Arc<[u8]>,
    expiry: Option<Box<(Instant, Timer)>>,
}

impl Shards {
    /// Starts one on each loop.
    pub fn spawn(loops: &Loops) -> Outcome<Self> {
        let all = loops.each().map(|one| Ok(one.spawn(Shard::default)?.weigh(Message::weight)));
        Ok(Self { all: all.collect::<Outcome<_>>()?, hasher: RandomState::new() })
    }

    /// The index of the shard that has `key`.
    #[inline]
    pub fn find(&self, key: &[u8]) -> usize {
        match self.all.len() {
            1 => 0,
            count => self.hasher.hash_one(key) as usize % count,
        }
    }
}

impl Message {
    /// A run comes from many frames, so it cannot go by the weight of one.
    fn weight(&self) -> usize {
        let Self::Run(run, _) = self else { return 0 };
        let bytes = run.iter().map(|operation| match operation {
            Operation::Set { key, value, .. } => key.len() + value.len(),
            Operation::Get(key) | Operation::Add(key, _) | Operation::Delete(key) => key.len(),
            Operation::Size => 0,
        });
        size_of_val(&run[..]) + bytes.sum::<usize>()
    }
}

impl Actor for Shard {
    type Message = Message;

    fn message(&mut self, message: Message, cx: &mut Context<Self>) {
        match message {
            Message::Run(run, reply) => {
                reply.send(run.into_iter().map(|operation| self.apply(operation, cx)).collect());
            }
            Message::Expire(key) => drop(self.remove(&key, cx)),
        }
    }
}

impl Shard {
    #[inline]
    fn apply(&mut self, operation: Operation, cx: &mut Context<Self>) -> Answer {
        match operation {
            Operation::Get(key) => match self.entries.get(&key) {
                Some(entry) if entry.is_alive(cx) => Answer::Bulk(entry.value.clone()),
                _ => Answer::Nil,
            },
            Operation::Set { key, value, expires } => {
                self.set(key, value, expires, cx);
                Answer::OK
            }
            Operation::Add(key, step) => {
                self.add(key, step, cx).map_or_else(|error| error, Answer::Integer)
            }
            Operation::Delete(key) => Answer::Integer(self.remove(&key, cx).into()),
            Operation::Size => Answer::Integer(self.entries.len() as i64),
        }
    }

    #[inline]
    fn set(&mut self, key: Key, value: Arc<[u8]>, until: Option<Instant>, cx: &mut Context<Self>) {
        let expiry = until.map(|at| {
            let left = at.saturating_duration_since(cx.now());
            Box::new((at, cx.after(left, Message::Expire(key.clone()))))
        });
        if let Some(old) = self.entries.insert(key, Entry { value, expiry }) {
            old.cancel_expiry(cx);
        }
    }

    fn add(&mut self, key: Key, step: i64, cx: &mut Context<Self>) -> Result<i64, Answer> {
        let text = |number: i64| Arc::from(number.format_into(&mut NumBuffer::new()).as_bytes());
        let Some(entry) = self.entries.get_mut(&key).filter(|entry| entry.is_alive(cx)) else {
            self.set(key, text(step), None, cx);
            return Ok(step);
        };
        let sum = integer(&entry.value)?.checked_add(step);
        let sum = sum.ok_or_else(|| Answer::error("increment or decrement would overflow"))?;
        entry.value = text(sum);
        Ok(sum)
    }

    /// Returns whether the key was alive.
    fn remove(&mut self, key: &Key, cx: &mut Context<Self>) -> bool {
        let Some(entry) = self.entries.remove(key) else { return false };
        entry.cancel_expiry(cx);
        let left = self.entries.len();
        if left < self.entries.capacity() / 8 {
            self.entries.shrink_to(2 * left);
        }
        entry.is_alive(cx)
    }
}

impl Entry {
    /// A timer frees the entry, but may fire a little late.
    #[inline]
    fn is_alive(&self, cx: &Context<Shard>) -> bool {
        self.expiry.as_deref().is_none_or(|(at, _)| cx.now() < *at)
    }

    #[inline]
    fn cancel_expiry(&self, cx: &mut Context<Shard>) {
        if let Some((_, timer)) = self.expiry.as_deref() {
            cx.cancel(*timer);
        }
    }
}
