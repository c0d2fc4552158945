//! A group's members, sorted by loop, and how a publish reaches them.
//!
//! The publisher gives one copy to each loop that has members, and the loop makes the rest. So no
//! user code runs under the group's lock, and delivery scales with the loops.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ahash::AHashMap;
use smallvec::SmallVec;

use super::{Addr, Admission, AnyMailbox, ClosedMembers, Delivery, SectionState, usage};
use crate::arena::Id;
use crate::error::{Exit, Failure, Refused};
use crate::event_loop::{ActorId, LoopHandle, Role};
use crate::limits::SlowMember;
use crate::panic;
use crate::pressure::{Entry, GroupPolicy, OnFull, Origin, SendContext, Tag};

/// The most publishes that a loop delivers together.
const MAX_BATCH_LENGTH: usize = 64;
/// A loop checks its time budget after about this many copies.
const COPIES_PER_TIME_CHECK: usize = 1024;
/// For so few members, an origin for each loop costs more than sharing one reference count.
const MAX_MEMBERS_PER_SHARED_ORIGIN: usize = 8;

pub(super) struct Members<M> {
    sections: Vec<Section<M>>,
    listings: AHashMap<ActorId, Listing>,
    closed: ClosedMembers,
    pub published_count: u64,
    pub copy_count: u64,
    /// The origin of the last publish, which the same publisher uses again.
    origin: Option<Origin>,
}

/// What must wait until the group is unlocked: users' destructors, logging and system calls.
pub(super) struct Deferred<M> {
    removed: Vec<Addr<M>>,
    idle_loops: SmallVec<Arc<LoopHandle>, 2>,
    /// Members whose loop is at the hard limit, and the origin of the publish that found it so.
    overflowed: Vec<(Arc<Vec<Addr<M>>>, Origin)>,
}

/// The members on one loop that treat a full queue in the same way.
struct Section<M> {
    loop_handle: Arc<LoopHandle>,
    on_full: OnFull,
    state: Arc<SectionState>,
    /// A publish that waits on the loop shares the list, so a change then copies it.
    members: Arc<Vec<Addr<M>>>,
}

/// Where a member is in its section. While it lasts, the mailbox tells the group when it closes.
struct Listing {
    on_full: OnFull,
    index: usize,
    mailbox: Arc<dyn AnyMailbox>,
    id: Id,
}

/// Consecutive publishes to the same members.
struct Batch<M> {
    members: Arc<Vec<Addr<M>>>,
    /// How many of the members have their copies.
    delivered_count: usize,
    on_full: OnFull,
    messages: SmallVec<M, 1>,
    /// The origin and weight of each message.
    charges: SmallVec<(Origin, u32), 1>,
}

impl<M: Clone + Send + 'static> Members<M> {
    pub fn join(&mut self, addr: &Addr<M>, policy: SlowMember) -> bool {
        if self.listings.contains_key(&addr.id()) {
            return false;
        }
        let mailbox = addr.to_mailbox();
        let Self { sections, closed, .. } = self;
        let (loop_handle, role) = (&mailbox.identity().loop_handle, mailbox.identity().role());
        let is_untrusted = policy.applies_to_all() && role != Role::Client;
        let on_full = if is_untrusted { OnFull::ApplyPolicy } else { OnFull::Accept };
        let index = find_section(sections, loop_handle, on_full);
        let state =
            index.map_or_else(|| SectionState::new(closed), |it| sections[it].state.clone());
        let Some(id) = mailbox.enlist(&state) else { return true };
        let section = match index {
            Some(index) => &mut sections[index],
            None => {
                let loop_handle = loop_handle.clone();
                sections.push_mut(Section { loop_handle, on_full, state, members: Arc::default() })
            }
        };
        let index = section.members.len();
        Arc::make_mut(&mut section.members).push(addr.clone());
        self.listings.insert(addr.id(), Listing { on_full, index, mailbox, id });
        true
    }

    pub fn leave(&mut self, id: ActorId, deferred: &mut Deferred<M>) -> bool {
        let Some(Listing { on_full, index, mailbox, .. }) = &self.listings.remove(&id) else {
            return false;
        };
        let section = find_section(&self.sections, &mailbox.identity().loop_handle, *on_full);
        let section = section.expect("a member has a section");
        let members = Arc::make_mut(&mut self.sections[section].members);
        deferred.removed.push(members.swap_remove(*index));
        if let Some(moved) = members.get(*index) {
            self.listings.entry(moved.id()).and_modify(|listing| listing.index = *index);
        } else if members.is_empty() {
            self.sections.swap_remove(section);
        }
        true
    }

    /// Removes the members that take no more mail. One that a shutdown has stopped stays until its
    /// loop ends, so that the copies which it refuses are counted.
    pub fn remove_closed(&mut self, deferred: &mut Deferred<M>) {
        let closed = std::mem::take(&mut *self.closed.lock());
        for id in closed {
            let is_awaiting_end = |Listing { mailbox, .. }: &Listing| {
                let identity = mailbox.identity();
                identity.role() != Role::Client
                    && mailbox.was_stopped_by_shutdown()
                    && !identity.loop_handle.publishes.is_closed()
            };
            if self.listings.get(&id).is_some_and(is_awaiting_end) {
                self.closed.lock().push(id);
            } else {
                self.leave(id, deferred);
            }
        }
    }

    pub fn len(&self) -> usize {
        self.listings.len()
    }

    pub fn get_section_count(&self) -> usize {
        self.sections.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Addr<M>> {
        self.sections.iter().flat_map(|section| &*section.members)
    }

    pub fn refuses_outside_send(&self) -> bool {
        !self.sections.is_empty()
            && self.sections.iter().all(|it| it.loop_handle.shutdown.refuses_outside_send())
    }

    /// Takes one of `copies` for each section. Returns how many members the message goes to.
    pub fn publish(
        &mut self,
        copies: &mut SmallVec<M, 2>,
        publisher: SendContext<'_>,
        group: &Arc<GroupPolicy>,
        deferred: &mut Deferred<M>,
    ) -> usize {
        let is_late = publisher.is_outside()
            && self.sections.iter().any(|it| it.loop_handle.shutdown.has_begun());
        let late_origin = is_late.then(|| publisher.origin.with_tag(Tag::Late));
        let publisher =
            SendContext { origin: late_origin.as_ref().unwrap_or(publisher.origin), ..publisher };
        self.origin.take_if(|last| !last.is_alias_of(publisher.origin, Tag::FanOut));
        let origin = self.origin.get_or_insert_with(|| publisher.origin.with_group(group));
        let mut member_count = 0;
        for Section { loop_handle, on_full, state, members } in &self.sections {
            if *on_full == OnFull::ApplyPolicy && loop_handle.publishes.is_at_hard_limit() {
                deferred.overflowed.push((members.clone(), origin.clone()));
                if group.config.policy == SlowMember::Drop {
                    member_count += members.len();
                }
                continue;
            }
            let send = SendContext { origin, on_full: *on_full, ..publisher };
            let is_open = |batch: &Batch<M>| {
                Arc::ptr_eq(&batch.members, members)
                    && batch.delivered_count == 0
                    && batch.messages.len() < MAX_BATCH_LENGTH
            };
            let create_batch = || Batch {
                members: members.clone(),
                delivered_count: 0,
                on_full: *on_full,
                messages: SmallVec::new(),
                charges: SmallVec::new(),
            };
            let append = |batch: &mut Batch<M>| {
                batch.messages.push(copies.pop().expect("there is a copy for each section"));
                batch.charges.push((origin.clone(), send.weight));
            };
            let Some(was_idle) = loop_handle.publish(send, state, is_open, create_batch, append)
            else {
                continue;
            };
            member_count += members.len();
            if was_idle {
                deferred.idle_loops.push(loop_handle.clone());
            }
        }
        self.published_count += 1;
        self.copy_count += member_count as u64;
        member_count
    }
}

fn find_section<M>(
    sections: &[Section<M>],
    loop_handle: &Arc<LoopHandle>,
    on_full: OnFull,
) -> Option<usize> {
    sections
        .iter()
        .position(|it| Arc::ptr_eq(&it.loop_handle, loop_handle) && it.on_full == on_full)
}

impl<M: Send + 'static> Deferred<M> {
    pub fn new() -> Self {
        Self { removed: Vec::new(), idle_loops: SmallVec::new(), overflowed: Vec::new() }
    }

    pub fn run(self) {
        for loop_handle in &self.idle_loops {
            loop_handle.wake_for_first_publish();
        }
        for (members, origin) in &self.overflowed {
            let group = origin.group().expect("a publish has a group");
            for member in members.iter().map(Addr::mailbox) {
                if group.config.policy == SlowMember::Drop {
                    group.dropped_count.fetch_add(1, Relaxed);
                    member.report_gap(1);
                } else {
                    usage::evict(member, origin);
                }
            }
        }
        self.removed.into_iter().for_each(panic::discard);
    }
}

impl<M: Clone + Send + 'static> Delivery for Batch<M> {
    fn get_member_count(&self) -> usize {
        self.members.len()
    }

    fn deliver(&mut self, first_number: u64, is_out_of_time: &mut dyn FnMut() -> bool) -> bool {
        let Self { members, delivered_count, on_full, messages, charges } = self;
        let step = COPIES_PER_TIME_CHECK / charges.len();
        if *delivered_count == 0 && members.len() > MAX_MEMBERS_PER_SHARED_ORIGIN {
            // Each mailbox clones the origin, so each loop makes its own and they share no count.
            for run in charges.chunk_by_mut(|a, b| a.0.id() == b.0.id()) {
                let alias = run[0].0.with_tag(Tag::FanOut);
                for (origin, _) in run {
                    *origin = alias.clone();
                }
            }
        }
        let sends =
            charges.iter().zip(first_number..).map(|((origin, weight), number)| SendContext {
                on_full: *on_full,
                publish: Some(number),
                ..SendContext::new(origin, *weight, Entry::Inside)
            });
        let sends: SmallVec<_, 4> = sends.collect();
        let mut copies = VecDeque::new();
        while let Some(member) = members.get(*delivered_count) {
            *delivered_count += 1;
            let is_last = *delivered_count == members.len();
            let delivered = panic::catch(|| {
                copies.clear();
                match is_last {
                    true => copies.extend(messages.drain(..)),
                    false => copies.extend(messages.iter().cloned()),
                }
                deliver_copies(member, &mut copies, &sends);
            });
            // It must not go on with a gap that it knows nothing of.
            if let Err(panic) = delivered {
                tracing::error!(?member, ?panic, "copying a publish panicked");
                member.mailbox().abort(Exit::Panicked(panic));
            }
            if *delivered_count % step == 0 && is_out_of_time() {
                break;
            }
        }
        panic::discard(copies);
        *delivered_count == members.len()
    }
}

#[inline]
fn deliver_copies<M: Send + 'static>(
    member: &Addr<M>,
    copies: &mut VecDeque<M>,
    sends: &[SendContext<'_>],
) {
    if let Some(mailbox) = member.direct() {
        mailbox.enqueue_copies(copies, sends);
    }
    for send in &sends[sends.len() - copies.len()..] {
        let Some(copy) = copies.pop_front() else { break };
        let group = send.origin.group().expect("a publish has a group");
        match member.enqueue(copy, *send) {
            Ok(Admission::Queued) => {}
            Ok(Admission::Dropped) => _ = group.dropped_count.fetch_add(1, Relaxed),
            Err(Refused { message, reason }) => {
                if reason == Failure::Full {
                    usage::evict(member.mailbox(), send.origin);
                }
                member.mailbox().identity().dead_letter(Box::new(message));
            }
        }
    }
}

impl<M> Default for Members<M> {
    fn default() -> Self {
        Self {
            sections: Vec::new(),
            listings: AHashMap::new(),
            closed: ClosedMembers::default(),
            published_count: 0,
            copy_count: 0,
            origin: None,
        }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.mailbox.delist(self.id);
    }
}
