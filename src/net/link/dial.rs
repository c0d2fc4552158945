//! Making an outbound connection: look the name up, then race its addresses (RFC 8305).

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use crate::actor::{InternalPool, System};
use crate::arena::Id;
use crate::driver::{Address, Lookup, OwnedStream, Setup, Time};
use crate::error::Error;
use crate::event_loop::{Identity, LoopLocal, Wake};
use crate::mail::{AnyOutcome, OutcomeSink, unpack};
use crate::pool::{Job, JobQueue};
use crate::pressure::{Entry, SendContext};
use crate::sync::Lock;

/// How long an address is tried alone, before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(250);
/// A Unix listener whose backlog is full is tried again after this long, then less often.
const FIRST_RETRY: Duration = Duration::from_millis(1);
const LONGEST_RETRY: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(in crate::net) enum Target {
    Address(Address),
    Adopted(Arc<Lock<Option<OwnedFd>>>),
}

pub(in crate::net) struct Dial {
    target: Target,
    setup: Setup,
    /// `None` until the first step.
    deadline: Option<Time>,
    lookup: Option<Arc<Lookup>>,
    untried: VecDeque<Address>,
    /// The sockets that are connecting. Each has until the deadline.
    pub(super) attempts: Vec<OwnedStream>,
    /// Why the last attempt failed.
    failure: Option<io::Error>,
    retry: Duration,
    /// When the next address is tried, or else the deadline.
    pub(super) wakes_at: Time,
}

impl Dial {
    pub fn new(target: Target, setup: Setup) -> Box<Self> {
        Box::new(Self {
            target,
            setup,
            deadline: None,
            lookup: None,
            untried: VecDeque::new(),
            attempts: Vec::new(),
            failure: None,
            retry: FIRST_RETRY,
            wakes_at: Time::NEVER,
        })
    }

    /// Returns whether `socket` is connected.
    pub(super) fn step(
        &mut self,
        socket: &mut Option<OwnedStream>,
        identity: &Identity,
        local: &mut LoopLocal,
    ) -> io::Result<bool> {
        *socket = self.try_step(identity, local).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot connect to {}: {error}", self.target))
        })?;
        Ok(socket.is_some())
    }

    fn try_step(
        &mut self,
        identity: &Identity,
        local: &mut LoopLocal,
    ) -> io::Result<Option<OwnedStream>> {
        let now = local.shared.clock().now();
        let deadline = match (self.deadline, &self.target) {
            (Some(deadline), _) => deadline,
            (None, Target::Address(address)) => {
                self.begin(address.clone(), now, identity, local)?
            }
            (None, Target::Adopted(socket)) => {
                let socket = socket.lock().take();
                let socket = socket.ok_or_else(|| io::Error::other("it has been used before"))?;
                let stream = System::of(local).driver.adopt_stream(socket, &self.setup)?;
                return local.register(stream.descriptor(), identity.key).map(|()| Some(stream));
            }
        };
        if let Some(lookup) = &self.lookup {
            let Some(found) = lookup.get_result() else {
                return if now < deadline { Ok(None) } else { Err(ErrorKind::TimedOut.into()) };
            };
            (self.untried, self.lookup, self.wakes_at) = (found?.into(), None, now);
        }
        for mut attempt in std::mem::take(&mut self.attempts) {
            match attempt.is_connected() {
                Ok(true) => return Ok(Some(attempt)),
                Ok(false) => self.attempts.push(attempt),
                Err(error) => (self.failure, self.wakes_at) = (Some(error), now),
            }
        }
        if now >= deadline {
            return Err(ErrorKind::TimedOut.into());
        } else if now >= self.wakes_at {
            self.wakes_at = deadline.min(now + self.try_next(deadline - now, identity, local)?);
        }
        if self.attempts.is_empty() && self.untried.is_empty() {
            let no_address = || io::Error::new(ErrorKind::NotFound, "the name has no address");
            return Err(self.failure.take().unwrap_or_else(no_address));
        }
        Ok(None)
    }

    /// Begins one more attempt, if it can. Returns how long to wait before the next.
    fn try_next(
        &mut self,
        time_left: Duration,
        identity: &Identity,
        local: &mut LoopLocal,
    ) -> io::Result<Duration> {
        while let Some(address) = self.untried.pop_front() {
            match System::of(local).driver.connect(&address, &self.setup) {
                Ok(stream) => {
                    local.register(self.attempts.push_mut(stream).descriptor(), identity.key)?;
                    let share = time_left / (self.untried.len() as u32 + 1);
                    return Ok(if self.untried.is_empty() { share } else { share.min(HEAD_START) });
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.untried.push_back(address);
                    let longer = LONGEST_RETRY.min(2 * self.retry);
                    return Ok(std::mem::replace(&mut self.retry, longer));
                }
                Err(error) => self.failure = Some(error),
            }
        }
        Ok(time_left)
    }

    /// Returns the deadline.
    fn begin(
        &mut self,
        target: Address,
        now: Time,
        identity: &Identity,
        local: &mut LoopLocal,
    ) -> io::Result<Time> {
        let deadline = *self.deadline.insert(now + identity.limits.handshake);
        if !matches!(target, Address::Name(_)) {
            (self.untried, self.wakes_at) = ([target].into(), now);
            return Ok(deadline);
        }
        self.wakes_at = deadline;
        let waker = identity.loop_handle.waker(identity.key, Wake::Socket);
        let (lookup, is_new) = System::of(local).lookups.join(&target, now, deadline, waker);
        if is_new && let Err(error) = submit_lookup(&lookup, target, deadline, identity, local) {
            lookup.complete(Err(io::Error::other(error)));
        }
        self.lookup = Some(lookup);
        Ok(deadline)
    }
}

fn submit_lookup(
    lookup: &Arc<Lookup>,
    name: Address,
    deadline: Time,
    identity: &Identity,
    local: &mut LoopLocal,
) -> Result<(), Error> {
    let system = System::of(local);
    let pool = system.pool_for(InternalPool::Lookup)?;
    let job_queue = JobQueue::new(pool, lookup.clone(), true, identity.own.clone());
    let driver = system.driver.clone();
    let mut job = Job::new(move || driver.candidates(&name)).work;
    job.header().deadline = deadline;
    let send = SendContext::new(&identity.own, 0, Entry::Inside);
    Ok(local.staged_jobs.push(&job_queue, job, send, local.budget.now())?)
}

impl OutcomeSink for Lookup {
    fn settle(&self, _: Id, outcome: Box<dyn AnyOutcome>) {
        self.complete(unpack(outcome).map_err(io::Error::other).flatten());
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Adopted(_) => f.write_str("the adopted socket"),
        }
    }
}
