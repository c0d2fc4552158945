//! Groups: one publish, many actors, on any loops.

use std::fmt;
use std::num::NonZeroU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use smallvec::SmallVec;

use super::members::{Deferred, Members};
use super::{Addr, Weigher};
use crate::error::{Exit, Failure, Refused};
use crate::limits::{Limits, SlowMember};
use crate::panic;
use crate::pressure::{self, GroupPolicy, SendContext, SlowConsumerConfig, thread_context};
use crate::setters::setters;
use crate::sync::Lock;

/// A set of actors that all get each published message, in one order.
///
/// A publish is shared traffic: a client that stops reading pauses nobody for long, and the group's
/// [`SlowMember`] policy then applies to it. Members that end drop out by themselves. To share one
/// payload among connections, publish an [`Encoded`](crate::codec::Encoded).
///
/// ```
/// # use pinloop::{Actor, Context, Group, Runtime};
/// # struct Ticker;
/// # impl Actor for Ticker {
/// #     type Message = u64;
/// #     fn message(&mut self, _: u64, _: &mut Context<Self>) {}
/// # }
/// # let runtime = Runtime::new()?;
/// let prices = Group::new();
/// prices.join(runtime.spawn(|| Ticker)?);
/// prices.join(runtime.spawn(|| Ticker)?);
/// assert_eq!(prices.publish(100)?, 2);
/// # Ok::<(), pinloop::Error>(())
/// ```
#[doc(alias("broadcast", "topic", "ChannelGroup"))]
pub struct Group<M> {
    policy: Arc<GroupPolicy>,
    members: Arc<Lock<Members<M>>>,
    /// From the first member with a weighed address. It bounds the publishes that wait on a loop.
    weigher: Arc<OnceLock<Weigher<M>>>,
}

/// How a [`Group`] treats a slow member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupConfig {
    /// What happens to a member that is too far behind. Default: a client is evicted.
    pub policy: SlowMember,
    /// How long a publish may wait for a client that is [`Limits::lag`] behind and not reading,
    /// before the policy applies. Default: 1 s.
    pub grace: Duration,
    /// A client that drains this many bytes a second is reading, and publishers slow down for it.
    /// A live feed sets it above its own rate. Default: 1,000,000.
    pub normal_speed: NonZeroU64,
}

/// The counts of a [`Group`] since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupStats {
    /// Publishes accepted.
    pub published: u64,
    /// Copies that are in a member's mailbox, or on their way there.
    pub delivered: u64,
    /// Copies left out under [`SlowMember::Drop`].
    pub dropped: u64,
    /// Members evicted.
    pub evicted: u64,
}

impl<M: Clone + Send + 'static> Group<M> {
    /// An empty group with the default configuration.
    pub fn new() -> Self {
        Self::with_config(GroupConfig::default())
    }

    /// An empty group with this configuration.
    pub fn with_config(config: GroupConfig) -> Self {
        let GroupConfig { policy, grace, normal_speed } = config;
        let config = SlowConsumerConfig { policy, grace, normal_speed };
        Self { policy: GroupPolicy::new(config), members: Arc::default(), weigher: Arc::default() }
    }

    /// Adds a member, which gets every later publish. Returns false if it was one already.
    pub fn join(&self, addr: Addr<M>) -> bool {
        if let Some(weigher) = addr.get_weigher() {
            self.weigher.get_or_init(|| weigher);
        }
        self.with_members(|members, _| members.join(&addr, self.policy.config.policy))
    }

    /// Removes a member. Returns false if it was not one.
    pub fn leave(&self, member: &Addr<M>) -> bool {
        self.with_members(|members, deferred| members.leave(member.id(), deferred))
    }

    /// Sends a clone of `message` to every member, and returns how many members there are.
    /// Like [`Addr::send`], it waits only on a plain thread that is paused.
    pub fn publish(&self, message: M) -> Result<usize, Refused<M>> {
        thread_context::with(|send| {
            let refuses_outside_send = || self.members.lock().refuses_outside_send();
            if let Err(failure) = super::addr::wait_for_room(send, None, refuses_outside_send) {
                return failure.refuse(message);
            }
            // It is refused whole or not at all, so that no member has a gap that others lack.
            if send.origin.is_paused() && send.origin.is_at_publish_limit(&self.policy) {
                return Failure::Full.refuse(message);
            }
            // A panic in it ends the member, when its loop weighs the copy.
            let bytes = self.weigher.get().and_then(|it| panic::catch(|| it(message.clone())).ok());
            let send = SendContext { weight: bytes.map_or(send.weight, pressure::weight), ..send };
            let mut copies = SmallVec::<M, 2>::from([message]);
            loop {
                // `Err` is the number of copies to make, which happens while it is unlocked.
                let published = self.with_members(|members, deferred| {
                    if send.is_outside() && members.refuses_outside_send() {
                        return Ok(None);
                    } else if copies.len() < members.get_section_count() {
                        return Err(members.get_section_count());
                    }
                    Ok(Some(members.publish(&mut copies, send, &self.policy, deferred)))
                });
                match published {
                    Ok(Some(member_count)) => return Ok(member_count),
                    Ok(None) => return Failure::Closed.refuse(copies.swap_remove(0)),
                    Err(copy_count) => {
                        while copies.len() < copy_count {
                            copies.push(copies[0].clone());
                        }
                    }
                }
            }
        })
    }

    /// Tells every member, through [`Actor::lagged`](crate::Actor::lagged), that `missed`
    /// messages were lost before they reached the group. For a publisher that relays a stream.
    pub fn report_gap(&self, missed: u64) {
        for member in self.collect_members() {
            member.mailbox().report_gap(missed);
        }
    }

    /// Evicts every member, as [`SlowMember::Evict`] does one. Others may join afterwards.
    pub fn evict_all(&self) {
        for member in self.collect_members() {
            if self.leave(&member) {
                self.policy.evicted_count.fetch_add(1, Relaxed);
                member.mailbox().stop(Exit::Evicted);
            }
        }
    }

    /// The number of living members.
    pub fn len(&self) -> usize {
        self.with_members(|members, _| members.len())
    }

    /// Whether it has no living member.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its counts.
    pub fn stats(&self) -> GroupStats {
        let dropped = self.policy.dropped_count.load(Relaxed);
        let members = self.members.lock();
        GroupStats {
            published: members.published_count,
            delivered: members.copy_count.saturating_sub(dropped),
            dropped,
            evicted: self.policy.evicted_count.load(Relaxed),
        }
    }

    fn collect_members(&self) -> Vec<Addr<M>> {
        self.with_members(|members, _| members.iter().cloned().collect())
    }

    /// Calls `f` with the living members, locked.
    fn with_members<R>(&self, f: impl FnOnce(&mut Members<M>, &mut Deferred<M>) -> R) -> R {
        let (mut members, mut deferred) = (self.members.lock(), Deferred::new());
        members.remove_closed(&mut deferred);
        let result = f(&mut members, &mut deferred);
        drop(members);
        deferred.run();
        result
    }
}

impl GroupConfig {
    setters! { policy: SlowMember, grace: Duration, normal_speed: NonZeroU64 }
}

impl Default for GroupConfig {
    fn default() -> Self {
        let Limits { slow_client: policy, grace, normal_speed, .. } = Limits::default();
        Self { policy, grace, normal_speed }
    }
}

impl<M: Clone + Send + 'static> Default for Group<M> {
    fn default() -> Self {
        Self::new()
    }
}

impl<M> Clone for Group<M> {
    fn clone(&self) -> Self {
        Self {
            policy: self.policy.clone(),
            members: self.members.clone(),
            weigher: self.weigher.clone(),
        }
    }
}

impl<M> fmt::Debug for Group<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("config", &self.policy.config).finish_non_exhaustive()
    }
}
