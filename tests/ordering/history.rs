//! A journal sorted by message, request and node. Times are positions in the journal.

use std::collections::BTreeMap;
use std::time::Duration;

use pinloop::{Failure, SlowMember};

use super::case::{Case, Kind, Route};
use super::journal::{End, Event, Fault, Id, Origin, Request};

pub const NEVER: usize = usize::MAX;

pub type Interval = std::ops::RangeInclusive<usize>;

pub struct History<'a> {
    pub case: &'a Case,
    pub events: &'a [Event],
    pub sends: BTreeMap<Id, Send>,
    pub calls: BTreeMap<Id, Call>,
    pub nodes: Vec<NodeHistory>,
    pub quiet: usize,
    pub shutting_down: usize,
}

#[derive(Debug)]
pub struct Send {
    pub to: Option<usize>,
    pub origin: Origin,
    pub is_awaited: bool,
    pub may_be_shared: bool,
    pub is_ask: bool,
    pub began: usize,
    pub returned: usize,
    pub copies: usize,
    pub refused: Option<(Failure, Route)>,
    /// By which nodes, and when.
    pub handled: Vec<(usize, usize)>,
    pub dead: Vec<usize>,
    /// When members that are not nodes handled a copy.
    pub idle_member_copies: Vec<usize>,
}

/// A job, an ask or a task.
#[derive(Debug)]
pub struct Call {
    pub node: usize,
    pub request: Request,
    pub origin: Origin,
    pub is_awaited: bool,
    pub is_task_ask: bool,
    /// The message of an ask.
    pub send: Option<Id>,
    pub made: usize,
    /// When a job began, each time that it did, and when it ended.
    pub runs: Vec<usize>,
    pub ended: usize,
    pub answers: usize,
    pub dead_answers: usize,
    pub outcomes: Vec<(usize, Result<Id, Failure>)>,
}

#[derive(Default)]
pub struct NodeHistory {
    pub faults: Vec<(usize, Fault)>,
    pub ends: Vec<(usize, End)>,
    pub handled: Vec<Id>,
    pub lagged: u64,
    /// One for each start.
    pub streams: Vec<Stream>,
}

#[derive(Default)]
pub struct Stream {
    pub began: usize,
    pub frames_sent: usize,
    pub frames: Vec<(usize, usize)>,
    /// With the frame that each is a reply to.
    pub writes: Vec<(Id, Option<usize>)>,
    pub received: Vec<u8>,
    pub clean_end: Option<bool>,
}

impl<'a> History<'a> {
    pub fn new(case: &'a Case, events: &'a [Event]) -> Self {
        let mut history = Self {
            case,
            events,
            sends: BTreeMap::new(),
            calls: BTreeMap::new(),
            nodes: case.nodes.iter().map(|_| NodeHistory::default()).collect(),
            quiet: NEVER,
            shutting_down: NEVER,
        };
        events.iter().enumerate().for_each(|(at, event)| history.add(at, event.clone()));
        history.infer_ask_results();
        history
    }

    fn add(&mut self, at: usize, event: Event) {
        match event {
            Event::Started { node } => {
                self.nodes[node].streams.push(Stream { began: at, ..Stream::default() })
            }
            Event::Stopped { node, why } => self.nodes[node].ends.push((at, why)),
            Event::FaultInjected { node, by } => self.nodes[node].faults.push((at, by)),
            Event::Sending { id, to, origin, is_awaited, may_be_shared } => {
                let (began, returned, handled, dead) = (at, NEVER, Vec::new(), Vec::new());
                let (copies, refused, is_ask) = (0, None, false);
                let send = Send {
                    to,
                    origin,
                    is_awaited,
                    may_be_shared,
                    is_ask,
                    began,
                    returned,
                    copies,
                    refused,
                    handled,
                    dead,
                    idle_member_copies: Vec::new(),
                };
                self.sends.insert(id, send);
            }
            Event::Accepted { id, copies } => {
                let send = self.send(id);
                (send.returned, send.copies) = (at, copies);
            }
            Event::Refused { id, reason, route } => {
                let send = self.send(id);
                (send.returned, send.refused) = (at, Some((reason, route)));
            }
            Event::Handled { node, id } => {
                self.send(id).handled.push((node, at));
                self.nodes[node].handled.push(id);
            }
            Event::HandledByIdleMember { id } => self.send(id).idle_member_copies.push(at),
            Event::DeadLetter { id } => self.send(id).dead.push(at),
            Event::Lagged { node, missed } => self.nodes[node].lagged += missed,
            Event::Requested { node, id, request, origin, is_awaited } => {
                let call = Call {
                    node,
                    request,
                    origin,
                    is_awaited,
                    is_task_ask: false,
                    send: None,
                    made: at,
                    runs: Vec::new(),
                    ended: NEVER,
                    answers: 0,
                    dead_answers: 0,
                    outcomes: Vec::new(),
                };
                self.calls.insert(id, call);
            }
            Event::Awaited { id } => self.call(id).is_task_ask = true,
            Event::JobBegan { id } => self.call(id).runs.push(at),
            Event::JobEnded { id } => self.call(id).ended = at,
            Event::Answered { id } => self.call(id).answers += 1,
            Event::DeadAnswer { id } => self.call(id).dead_answers += 1,
            Event::Concluded { id, outcome } => self.call(id).outcomes.push((at, outcome)),
            Event::ClientSent { node, stream } => self.nodes[node].streams[stream].frames_sent += 1,
            Event::Frame { node, number } => self.stream(node).frames.push((at, number)),
            Event::Wrote { node, id, reply_to, .. } => {
                self.stream(node).writes.push((id, reply_to))
            }
            Event::ClientRead { node, stream, bytes } => {
                self.nodes[node].streams[stream].received.extend(bytes)
            }
            Event::ClientSawEnd { node, stream, clean } => {
                self.nodes[node].streams[stream].clean_end = Some(clean)
            }
            Event::Quiet { .. } => self.quiet = at,
            Event::ShuttingDown => self.shutting_down = at,
            _ => {}
        }
    }

    /// An ask's message was accepted, unless its outcome says otherwise or its asker ended first.
    fn infer_ask_results(&mut self) {
        for (at, event) in self.events.iter().enumerate() {
            let Event::Asked { id, request } = *event else { continue };
            self.call(request).send = Some(id);
            let outcome = self.call(request).outcomes.first().cloned();
            let send = self.send(id);
            (send.returned, send.is_ask) = (at, true);
            match outcome {
                // `Closed` is also the outcome of an ask that became a dead letter.
                Some((_, Err(reason @ (Failure::Closed | Failure::Full))))
                    if send.dead.is_empty() =>
                {
                    send.refused = Some((reason, Route::Send));
                }
                Some(_) => send.copies = 1,
                None => send.copies = (send.handled.len() + send.dead.len()).min(1),
            }
        }
    }

    fn stream(&mut self, node: usize) -> &mut Stream {
        self.nodes[node].streams.last_mut().unwrap()
    }

    fn send(&mut self, id: Id) -> &mut Send {
        self.sends.get_mut(&id).unwrap()
    }

    fn call(&mut self, id: Id) -> &mut Call {
        self.calls.get_mut(&id).unwrap()
    }
}

impl Send {
    /// When its last copy was handled or became a dead letter.
    pub fn get_completion_time(&self) -> usize {
        let times =
            self.handled.iter().map(|(_, at)| at).chain(&self.dead).chain(&self.idle_member_copies);
        times.max().copied().unwrap_or(self.began)
    }
}

impl Call {
    pub fn get_outcome_time(&self) -> usize {
        self.outcomes.first().map_or(NEVER, |(at, _)| *at)
    }
}

impl NodeHistory {
    pub fn had(&self, fault: Fault) -> bool {
        self.faults.iter().any(|(_, by)| *by == fault)
    }

    pub fn ended_with(&self, end: &End) -> bool {
        self.ends.iter().any(|(_, why)| why == end)
    }

    /// Returns the time of the first start after `time`.
    fn find_next_start(&self, time: usize) -> usize {
        self.streams.iter().map(|stream| stream.began).find(|began| *began > time).unwrap_or(NEVER)
    }
}

impl History<'_> {
    pub fn is_simulated(&self) -> bool {
        self.events.first() == Some(&Event::Simulated)
    }

    /// Whether a fault that `filter` accepts was in effect on `node` at some time in `interval`.
    /// A panic or an abort lasts until the restart, and any other fault until the end of the run.
    pub fn has_fault(
        &self,
        node: usize,
        interval: Interval,
        filter: impl Fn(Fault) -> bool,
    ) -> bool {
        let node_history = &self.nodes[node];
        node_history.faults.iter().any(|&(start, fault)| {
            let is_restartable = matches!(fault, Fault::Panic | Fault::Abort);
            let end = if is_restartable { node_history.find_next_start(start) } else { NEVER };
            filter(fault) && start <= *interval.end() && *interval.start() <= end
        })
    }

    /// Whether `node` was evicted, or another fault may have ended it before an eviction did.
    pub fn may_be_evicted(&self, node: usize) -> bool {
        let settings = &self.case.settings;
        self.nodes[node].ended_with(&End::Evicted)
            || settings.policy == SlowMember::Evict
                && self.case.nodes[node].in_group
                && self.sends.len() > settings.mailbox.hard
                && !self.nodes[node].faults.is_empty()
    }

    /// Whether `node` may have been closing, ended or restarting at some time in `interval`, for a
    /// reason other than shutdown.
    pub fn may_be_down(&self, node: usize, interval: Interval) -> bool {
        // The time of an eviction is not recorded, but a publish precedes it.
        let is_published = |send: &Send| send.to.is_none() && send.began <= *interval.end();
        self.may_be_evicted(node) && self.sends.values().any(is_published)
            || self.has_fault(node, interval, |_| true)
    }

    /// Whether `node` may have been ending without a graceful close at some time in `interval`.
    pub fn may_have_failed(&self, node: usize, interval: Interval) -> bool {
        let is_abrupt = |fault| matches!(fault, Fault::Panic | Fault::Abort | Fault::Network);
        self.has_fault(node, interval, is_abrupt)
    }

    /// Whether mail for `node` may have waited for a reconnection at some time in `interval`.
    pub fn may_be_reconnecting(&self, node: usize, interval: Interval) -> bool {
        self.case.nodes[node].kind == Kind::Reconnecting && self.may_be_down(node, interval)
    }

    /// Whether the requests of `node` included an ask or a task, and had no outcome for 100 ms, since it
    /// last had none. A wait-for cycle lifts a pause only then.
    pub fn may_have_lifted_pause(&self, node: usize, now: usize) -> bool {
        let calls = || self.calls.values().filter(|call| call.node == node && call.made < now);
        let mut start = now;
        for call in calls().rev() {
            if call.get_outcome_time() > start {
                start = start.min(call.made);
            }
        }
        let outcomes = calls()
            .filter(|call| !call.is_task_ask)
            .map(Call::get_outcome_time)
            .filter(|time| (start..now).contains(time));
        let mut times: Vec<_> = outcomes.chain([start, now]).collect();
        times.sort_unstable();
        let get_clock =
            |event: &Event| if let Event::Clock(clock) = event { Some(*clock) } else { None };
        times.array_windows().any(|&[from, to]| {
            let earlier = self.events[..from].iter().rev().find_map(get_clock).unwrap_or_default();
            let later = self.events[to..].iter().find_map(get_clock).unwrap_or(Duration::MAX);
            later - earlier >= Duration::from_millis(100)
                && calls().any(|call| {
                    !matches!(call.request, Request::Job { .. })
                        && call.made < to
                        && call.get_outcome_time() > from
                })
        })
    }

    /// Returns when the callback of `node` that runs at `time` returns. Until then its message or
    /// outcome still counts towards a hard limit.
    pub fn get_return_time(&self, node: usize, time: usize) -> usize {
        let mut later = self.events.iter().skip(time);
        later
            .position(|event| *event == Event::Leave { node })
            .map_or(NEVER, |offset| time + offset)
    }

    fn get_release_time(&self, send: &Send) -> usize {
        if send.to.is_none() {
            // The journal does not show when a loop has finished with a batch of publishes.
            let start = send.get_completion_time();
            let offset = self.events[start..].iter().position(|event| *event == Event::Settled);
            return offset.map_or(NEVER, |offset| start + offset);
        }
        let return_times = send.handled.iter().map(|&(by, time)| self.get_return_time(by, time));
        return_times.fold(send.get_completion_time(), usize::max)
    }

    /// Counts the sends that may have been in the mailbox of `to` during `interval`. With no
    /// `to`, those that may have been in any mailbox.
    pub fn count_queued_sends(&self, to: Option<usize>, interval: Interval) -> usize {
        let is_queued = |send: &&Send| {
            (to.is_none() || send.to.is_none() || send.to == to)
                && send.copies > 0
                && send.began < *interval.end()
                && self.get_release_time(send) > *interval.start()
        };
        self.sends.values().filter(is_queued).count()
    }
}

impl End {
    pub fn is_clean(&self) -> bool {
        matches!(self, Self::Shutdown | Self::Stopped | Self::PeerClosed)
    }
}
