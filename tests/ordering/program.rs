//! The nodes of one run, and the sends that reach them from any thread.

use std::iter::repeat_n;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use pinloop::{
    Addr, Address, Builder, Connect, DeadLetter, Ended, Exit, Failure, Group, GroupConfig, Listen,
    Loops, Reply, SocketOptions, sim,
};

use super::actors::{BufferingStage, NodeState, PlainActor, SocketActor};
use super::case::{Answer, Case, Kind, Op, Plan, Route, WEIGHT};
use super::journal::{Event, Fault, Id, Journal, Origin};
use crate::common::fixtures::handler;

/// What all the actors of a run share.
pub struct Program {
    pub case: Case,
    pub journal: Journal,
    loops: Vec<Loops>,
    pub addrs: Vec<OnceLock<Addr<Message>>>,
    pub group: Group<Envelope>,
    /// By node, whether one of its callbacks has sent to several clients.
    has_broadcast: Vec<AtomicBool>,
    epoch: OnceLock<Instant>,
}

/// What caused the current callback or job.
#[derive(Clone, Copy)]
pub struct Cause {
    pub origin: Origin,
    pub is_awaited: bool,
    pub frame: Option<usize>,
    /// It follows from a callback that sent to several clients, or from an actor that has had one.
    pub may_be_shared: bool,
}

#[derive(Clone)]
pub struct Envelope {
    pub id: Id,
    pub cause: Cause,
    pub plan: Plan,
}

pub struct Value(pub Id);

pub enum Message {
    Envelope(Envelope),
    Ask(Envelope, Id, Answer, Reply<Value>),
    Answer(Id, Reply<Value>),
    Timer(Plan),
    Tick,
    Resume,
    Ended(usize),
}

/// The settings of `case`, with dead letters going to `journal`.
pub fn builder(case: &Case, journal: &Journal) -> Builder {
    let journal = journal.clone();
    case.settings.builder().on_dead_letter(move |DeadLetter { message, .. }| {
        if let Some(Message::Envelope(envelope) | Message::Ask(envelope, ..)) =
            message.downcast_ref()
        {
            journal.record(Event::DeadLetter { id: envelope.id });
        } else if let Some(&Envelope { id, .. }) = message.downcast_ref() {
            journal.record(Event::DeadLetter { id });
        } else if let Some(&Value(id)) = message.downcast_ref() {
            journal.record(Event::DeadAnswer { id });
        }
    })
}

/// Panics without running the panic hook.
pub fn panic() -> ! {
    resume_unwind(Box::new("as planned"))
}

impl Cause {
    pub fn new(origin: Origin) -> Self {
        Self {
            origin,
            is_awaited: !matches!(origin, Origin::Timer | Origin::StopHook(_)),
            frame: None,
            may_be_shared: false,
        }
    }
}

impl Program {
    /// Starts the nodes, and returns where each client must connect. `serve` gives the address of a
    /// server for an outbound node.
    pub fn start(
        case: &Case,
        journal: &Journal,
        loops: &Loops,
        options: SocketOptions,
        mut serve: impl FnMut(usize) -> Address,
    ) -> (Arc<Self>, Vec<Option<Address>>) {
        let mut config = GroupConfig::default();
        (config.policy, config.grace) = (case.settings.policy, case.settings.grace);
        let program = Arc::new(Self {
            case: case.clone(),
            journal: journal.clone(),
            loops: loops.each().collect(),
            addrs: case.nodes.iter().map(|_| OnceLock::new()).collect(),
            group: Group::with_config(config),
            epoch: OnceLock::new(),
            has_broadcast: case.nodes.iter().map(|_| AtomicBool::new(false)).collect(),
        });
        program.add_idle_members();
        let addresses = (0..case.nodes.len())
            .map(|node| program.start_node(node, options, &mut serve))
            .collect();
        (program, addresses)
    }

    pub fn record_clock(&self, now: Instant) {
        self.journal.record(Event::Clock(now - *self.epoch.get_or_init(|| now)));
    }

    pub fn is_ready(&self) -> bool {
        self.addrs.iter().all(|addr| addr.get().is_some())
    }

    /// The next connection from `node` on, if there is any.
    pub fn connection(&self, node: usize) -> Option<usize> {
        let count = self.addrs.len();
        let mut nodes = (node..node + count).map(|node| node % count);
        nodes.find(|&node| self.case.nodes[node].kind.has_socket())
    }

    /// Returns `cause` for a callback of `node` that runs `plan`, which may be a broadcast by hand.
    pub fn mark_broadcast(&self, node: usize, plan: &[Op], cause: Cause) -> Cause {
        let mut clients = plan.iter().filter_map(|op| match op {
            Op::Send(to, ..) | Op::Ask { to, .. } => Some(to % self.addrs.len())
                .filter(|to| *to != node && self.case.nodes[*to].kind == Kind::Client),
            _ => None,
        });
        let is_broadcast = clients.next().is_some_and(|first| clients.any(|other| other != first));
        let has_broadcast = self.has_broadcast[node].fetch_or(is_broadcast, Relaxed);
        Cause { may_be_shared: cause.may_be_shared || is_broadcast || has_broadcast, ..cause }
    }

    /// Runs the operations that need no `Context`.
    pub fn run_operations(self: &Arc<Self>, plan: &[Op], cause: Cause) {
        for op in plan {
            match op {
                Op::Send(to, route, plan) => {
                    // In a callback it goes under an origin of the receiver's.
                    let origin =
                        if *route == Route::TrySend { Origin::TrySend } else { cause.origin };
                    self.send(to % self.addrs.len(), *route, plan, Cause { origin, ..cause })
                }
                Op::Publish(plan) => {
                    let envelope =
                        self.create_envelope(None, plan, Cause { origin: Origin::Group, ..cause });
                    let (id, copies) = (envelope.id, self.group.publish(envelope));
                    self.sent(id, Route::Send, copies.map_err(|no| (no.message.id, no.reason)));
                }
                Op::Run(on, plan) => {
                    let (program, plan) = (self.clone(), plan.clone());
                    let _ = self.loops[on % self.loops.len()]
                        .run(move || program.run_operations(&plan, cause));
                }
                Op::StopOther(node) => {
                    let node = node % self.addrs.len();
                    self.journal.record(Event::FaultInjected { node, by: Fault::StopRequested });
                    self.addr(node).stop();
                }
                Op::Spend(span) if !matches!(cause.origin, Origin::Source(_)) => sim::spend(*span),
                _ => {}
            }
        }
    }

    fn add_idle_members(&self) {
        for one in
            self.loops.iter().flat_map(|one| repeat_n(one, self.case.settings.idle_member_count))
        {
            let journal = self.journal.clone();
            let record =
                move |Envelope { id, .. }| journal.record(Event::HandledByIdleMember { id });
            self.group.join(pinloop::Source::new().enter(|| handler(one, |(), _| {})).map(record));
        }
    }

    fn start_node(
        self: &Arc<Self>,
        node: usize,
        options: SocketOptions,
        serve: impl FnOnce(usize) -> Address,
    ) -> Option<Address> {
        let (program, loops) = (self.clone(), self.get_loop(node));
        let make = move || NodeState::new(&program, node);
        let restart = |ended: &Ended| {
            matches!(ended.why, Exit::Panicked(_) | Exit::Aborted).then_some(Duration::ZERO)
        };
        let staged = self.case.nodes[node].staged;
        let server = || {
            let to = Connect::new(serve(node)).options(options);
            if staged { to.stage(BufferingStage::default) } else { to }
        };
        // A source is not held back, however small the loops' queues are.
        pinloop::Source::new().enter(|| match self.case.nodes[node].kind {
            Kind::Plain => loops.spawn(move || PlainActor(make())).map(|_| None).unwrap(),
            Kind::Supervised => {
                loops.spawn_supervised(restart, move || PlainActor(make())).map(|_| None).unwrap()
            }
            Kind::Outbound => {
                loops.connect(server(), move || SocketActor(make())).map(|_| None).unwrap()
            }
            Kind::Reconnecting => loops
                .connect_supervised(server(), restart, move || SocketActor(make()))
                .map(|_| None)
                .unwrap(),
            Kind::Client => {
                let on = Listen::new("127.0.0.1:0").options(options);
                let on = if staged { on.stage(BufferingStage::default) } else { on };
                Some(loops.listen(on, move || SocketActor(make())).unwrap().address().clone())
            }
        })
    }

    pub fn get_loop(&self, node: usize) -> &Loops {
        &self.loops[self.case.nodes[node].loop_index % self.loops.len()]
    }

    pub fn addr(&self, node: usize) -> &Addr<Message> {
        self.addrs[node].get().unwrap()
    }

    pub fn create_envelope(&self, to: Option<usize>, plan: &Plan, cause: Cause) -> Envelope {
        let (id, Cause { origin, is_awaited, may_be_shared, .. }) = (self.journal.new_id(), cause);
        self.journal.record(Event::Sending { id, to, origin, is_awaited, may_be_shared });
        Envelope { id, cause: Cause { frame: None, ..cause }, plan: plan.clone() }
    }

    fn send(&self, to: usize, route: Route, plan: &Plan, cause: Cause) {
        let (addr, envelope) = (self.addr(to), self.create_envelope(Some(to), plan, cause));
        let id = envelope.id;
        let back = |no: pinloop::Refused<Message>| match no.message {
            Message::Envelope(envelope) => (envelope.id, no.reason),
            _ => unreachable!("another message came back"),
        };
        let sent = match route {
            Route::Send => addr.send(Message::Envelope(envelope)).map_err(back),
            Route::TrySend => addr.try_send(Message::Envelope(envelope)).map_err(back),
            Route::Weighed => {
                addr.weigh(|_| WEIGHT).send(Message::Envelope(envelope)).map_err(back)
            }
            Route::Mapped => {
                addr.map(Message::Envelope).send(envelope).map_err(|no| (no.message.id, no.reason))
            }
        };
        self.sent(id, route, sent.map(|()| 1));
    }

    fn sent(&self, id: Id, route: Route, result: Result<usize, (Id, Failure)>) {
        self.journal.record(match result {
            Ok(copies) => Event::Accepted { id, copies },
            Err((id, reason)) => Event::Refused { id, reason, route },
        });
    }

    pub fn answer(&self, id: Id) -> Value {
        self.journal.record(Event::Answered { id });
        Value(id)
    }
}
