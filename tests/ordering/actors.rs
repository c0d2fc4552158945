//! Actors that run plans, and record each event in the journal.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use pinloop::codec::{Codec, CodecError, Encode, Lines};
use pinloop::{Actor, Below, Connection, Context, Exit, Job, Outcome, Stage};

use super::case::{Answer, Op, Plan, Route, Step};
use super::journal::{self, End, Event, Fault, Id, Origin, Request};
use super::program::{Cause, Envelope, Message, Program, Value, panic};
use crate::common::TEST_TIMEOUT;

const SHORT_DELAY: Duration = Duration::from_millis(1);

pub fn get_ask_timeout(has_short_timeout: bool) -> Duration {
    if has_short_timeout { SHORT_DELAY } else { TEST_TIMEOUT }
}

/// One node of a program.
#[derive(Clone)]
pub struct NodeHandle {
    pub program: Arc<Program>,
    pub node: usize,
}

pub struct NodeState {
    handle: NodeHandle,
    /// Shutdown does not wait for the frames of a connection that pauses itself.
    has_paused: bool,
    has_started: bool,
}

/// Lasts for one callback.
pub struct CallbackGuard(NodeHandle);

impl NodeHandle {
    pub fn record(&self, event: Event) {
        self.program.journal.record(event);
    }

    pub fn enter_callback(&self) -> CallbackGuard {
        let (node, is_on_its_loop) = (self.node, self.program.get_loop(self.node).is_current());
        self.record(Event::Enter { node, thread: std::thread::current().id(), is_on_its_loop });
        CallbackGuard(self.clone())
    }

    fn record_fault(&self, by: Fault) {
        self.record(Event::FaultInjected { node: self.node, by });
    }

    pub fn request(&self, request: Request, Cause { origin, is_awaited, .. }: Cause) -> Id {
        let id = self.program.journal.new_id();
        self.record(Event::Requested { node: self.node, id, request, origin, is_awaited });
        id
    }
}

impl Drop for CallbackGuard {
    fn drop(&mut self) {
        self.0.record(Event::Leave { node: self.0.node });
    }
}

impl NodeState {
    pub fn new(program: &Arc<Program>, node: usize) -> Self {
        let handle = NodeHandle { program: program.clone(), node };
        drop(handle.enter_callback());
        Self { handle, has_paused: false, has_started: false }
    }
}

impl Drop for NodeState {
    fn drop(&mut self) {
        let _guard = self.handle.enter_callback();
        if self.handle.program.case.nodes[self.handle.node].panics_when_dropped {
            panic();
        }
    }
}

/// What plain actors and connections do alike.
pub trait PlanRunner: Actor<Message = Message> {
    fn get_handle(&self) -> &NodeHandle;

    fn has_started(&self) -> bool {
        true
    }

    fn use_socket(&mut self, _: &Op, _: Cause, _: &mut Context<Self>) {}

    fn begin(&mut self, cx: &mut Context<Self>) {
        let CallbackGuard(NodeHandle { program, node }) = &self.get_handle().enter_callback();
        program.journal.record(Event::Started { node: *node });
        if program.case.nodes[*node].in_group && program.addrs[*node].get().is_none() {
            program.group.join(cx.addr().map(Message::Envelope));
        }
        program.addrs[*node].get_or_init(|| cx.addr());
        if let Some(period) = program.case.nodes[*node].ticks {
            cx.every(period, || Message::Tick).unwrap();
        }
    }

    fn take(&mut self, message: Message, cx: &mut Context<Self>) {
        // Or the journal would never fall quiet.
        if matches!(message, Message::Tick) && !cx.is_shutting_down() {
            return;
        }
        let CallbackGuard(handle @ NodeHandle { program, node }) =
            &self.get_handle().enter_callback();
        let mut open = |envelope: Envelope, cx: &mut Context<Self>| {
            handle.record(Event::Handled { node: *node, id: envelope.id });
            self.run_plan(&envelope.plan, envelope.cause, cx);
        };
        match message {
            Message::Envelope(envelope) => open(envelope, cx),
            Message::Ask(envelope, id, answer, reply) => {
                open(envelope, cx);
                match answer {
                    Answer::Now => reply.send(program.answer(id)),
                    Answer::Later => drop(cx.after(SHORT_DELAY, Message::Answer(id, reply))),
                    Answer::Never => {}
                }
            }
            Message::Answer(id, reply) => reply.send(program.answer(id)),
            Message::Timer(plan) => self.run_plan(&plan, Cause::new(Origin::Timer), cx),
            Message::Ended(target) => handle.record(Event::Notified { node: *node, target }),
            Message::Tick if program.journal.len() < 2000 => program.run_operations(
                &[Op::Send(node + 1, Route::Send, [].into())],
                Cause::new(Origin::Timer),
            ),
            Message::Resume | Message::Tick => {}
        }
    }

    fn run_plan(&mut self, plan: &[Op], cause: Cause, cx: &mut Context<Self>) {
        let handle @ NodeHandle { program, node } = &self.get_handle().clone();
        let cause = program.mark_broadcast(*node, plan, cause);
        program.record_clock(cx.now());
        for op in plan {
            match op.clone() {
                Op::Ask { to, answer, has_short_timeout, remote_plan, then } => {
                    let to = to % program.addrs.len();
                    let id = handle.request(Request::Ask { to, answer, has_short_timeout }, cause);
                    let mut sent = None;
                    let make_message = |reply| {
                        let envelope = program.create_envelope(Some(to), &remote_plan, cause);
                        sent = Some(envelope.id);
                        Message::Ask(envelope, id, answer, reply)
                    };
                    cx.ask_then(
                        program.addr(to),
                        get_ask_timeout(has_short_timeout),
                        make_message,
                        Self::make_outcome_handler(id, then, cause),
                    );
                    if let Some(sent) = sent {
                        handle.record(Event::Asked { id: sent, request: id });
                    }
                }
                Op::Job { order, panics, remote_plan, then } => {
                    let (id, program) =
                        (handle.request(Request::Job { order, panics }, cause), program.clone());
                    let job = Job::new(move || {
                        program.journal.record(Event::JobBegan { id });
                        program.run_operations(&remote_plan, cause);
                        program.journal.record(Event::JobEnded { id });
                        if panics { panic() } else { program.answer(id) }
                    });
                    cx.offload_then(job.order(order), Self::make_outcome_handler(id, then, cause));
                }
                Op::Spawn(plan) => super::tasks::start(self, plan, cause, cx),
                Op::Timer(delay, plan) => drop(cx.after(delay, Message::Timer(plan))),
                Op::Watch(target) => {
                    let target = target % program.addrs.len();
                    handle.record(Event::Watching { node: *node, target });
                    cx.watch(program.addr(target), move |_| Message::Ended(target));
                }
                Op::Stop => {
                    handle.record_fault(Fault::Stop);
                    cx.stop();
                }
                Op::Abort => {
                    handle.record_fault(Fault::Abort);
                    cx.abort();
                }
                Op::Panic => {
                    handle.record_fault(Fault::Panic);
                    panic();
                }
                Op::Write | Op::Pause(_) | Op::PanicInCodec => self.use_socket(op, cause, cx),
                op => program.run_operations(&[op], cause),
            }
        }
    }

    fn make_outcome_handler(
        id: Id,
        then: Plan,
        cause: Cause,
    ) -> impl FnOnce(&mut Self, Outcome<Value>, &mut Context<Self>) + 'static {
        move |actor, outcome, cx| {
            let CallbackGuard(handle) = &actor.get_handle().enter_callback();
            handle.record(Event::Concluded { id, outcome: outcome.map(|value| value.0) });
            actor.run_plan(&then, cause, cx);
        }
    }

    fn record_lag(&mut self, missed: u64) {
        let CallbackGuard(handle) = &self.get_handle().enter_callback();
        handle.record(Event::Lagged { node: handle.node, missed });
    }

    fn finish(&mut self, why: &Exit, cx: &mut Context<Self>) {
        let CallbackGuard(handle) = &self.get_handle().enter_callback();
        let why = match why {
            Exit::Shutdown => End::Shutdown,
            Exit::Stopped => End::Stopped,
            Exit::PeerClosed => End::PeerClosed,
            Exit::Panicked(_) => End::Panicked,
            Exit::Aborted => End::Aborted,
            Exit::Evicted => End::Evicted,
            Exit::Io(_) | Exit::Codec(CodecError::Truncated(_)) => End::Network,
            other => End::Other(other.to_string()),
        };
        if self.has_started() {
            let stop_plan = &handle.program.case.nodes[handle.node].stop_plan;
            self.run_plan(stop_plan, Cause::new(Origin::StopHook(handle.node)), cx);
            handle.record(Event::Stopped { node: handle.node, why });
        }
    }
}

pub struct PlainActor(pub NodeState);

impl PlanRunner for PlainActor {
    fn get_handle(&self) -> &NodeHandle {
        &self.0.handle
    }
}

impl Actor for PlainActor {
    type Message = Message;

    fn started(&mut self, cx: &mut Context<Self>) {
        self.begin(cx);
    }

    fn message(&mut self, message: Message, cx: &mut Context<Self>) {
        self.take(message, cx);
    }

    fn lagged(&mut self, missed: u64, _: &mut Context<Self>) {
        self.record_lag(missed);
    }

    fn stopped(&mut self, why: &Exit, cx: &mut Context<Self>) {
        self.finish(why, cx);
    }
}

pub struct SocketActor(pub NodeState);

impl PlanRunner for SocketActor {
    fn get_handle(&self) -> &NodeHandle {
        &self.0.handle
    }

    fn has_started(&self) -> bool {
        self.0.has_started
    }

    fn use_socket(
        &mut self,
        op: &Op,
        Cause { origin, frame, may_be_shared, .. }: Cause,
        cx: &mut Context<Self>,
    ) {
        let handle = &self.0.handle;
        match op {
            Op::Pause(span) => {
                self.0.has_paused = true;
                cx.pause_reading();
                cx.after(*span, Message::Resume);
            }
            Op::Write => {
                let id = handle.program.journal.new_id();
                handle.record(Event::Wrote {
                    node: handle.node,
                    id,
                    reply_to: frame,
                    origin,
                    may_be_shared,
                });
                cx.write(Some(id));
            }
            _ => {
                handle.record_fault(Fault::Panic);
                cx.write(None);
            }
        }
    }
}

impl Connection for SocketActor {
    type Codec = NumberCodec;
    type Message = Message;

    fn started(&mut self, cx: &mut Context<Self>) {
        self.0.has_started = true;
        self.begin(cx);
    }

    fn frame(&mut self, (number, step): (usize, usize), cx: &mut Context<Self>) {
        let CallbackGuard(handle @ NodeHandle { program, node }) =
            &self.get_handle().enter_callback();
        // Nor does shutdown wait for frames that are behind unsent output.
        let is_late = self.0.has_paused || cx.is_shutting_down();
        let is_awaited = !is_late && !program.case.nodes[*node].kind.is_outbound();
        let origin = Origin::Client(*node);
        handle.record(Event::Admitted { origin });
        handle.record(Event::Frame { node: *node, number });
        let Step::Frames(.., plan) = &program.case.steps[step] else {
            unreachable!("a garbled frame")
        };
        self.run_plan(plan, Cause { is_awaited, frame: Some(number), ..Cause::new(origin) }, cx);
    }

    fn message(&mut self, message: Message, cx: &mut Context<Self>) {
        if let Message::Resume = message {
            cx.resume_reading();
        }
        self.take(message, cx);
    }

    fn lagged(&mut self, missed: u64, _: &mut Context<Self>) {
        self.record_lag(missed);
    }

    fn stopped(&mut self, why: &Exit, cx: &mut Context<Self>) {
        self.finish(why, cx);
    }
}

/// Reads lines of a frame's number and its step's, and skips blank ones.
/// Panics halfway through writing `None`.
#[derive(Default)]
pub struct NumberCodec(Lines);

impl Codec for NumberCodec {
    type Frame<'a> = (usize, usize);

    fn decode(&mut self, input: &mut &[u8]) -> Result<Option<(usize, usize)>, CodecError> {
        Ok(self.0.decode(input)?.filter(|line| !line.is_empty()).map(|line| {
            let (number, step) = str::from_utf8(line).unwrap().split_once(' ').unwrap();
            (number.parse().unwrap(), step.parse().unwrap())
        }))
    }
}

impl Encode<Option<Id>> for NumberCodec {
    fn encode(&mut self, id: Option<Id>, output: &mut Vec<u8>) -> Result<(), CodecError> {
        output.extend(id.map_or("half a li".into(), journal::line).bytes());
        id.map_or_else(|| panic(), |_| Ok(()))
    }
}

/// Takes output a few bytes at a time, and passes it on only when it is flushed.
#[derive(Default)]
pub struct BufferingStage(Vec<u8>);

impl BufferingStage {
    pub const MAX_BYTES: usize = 16;
}

impl Stage for BufferingStage {
    fn write(&mut self, below: &mut Below, bytes: &[u8]) -> io::Result<usize> {
        self.flush(below)?;
        self.0.write(&bytes[..bytes.len().min(Self::MAX_BYTES)])
    }

    fn flush(&mut self, below: &mut Below) -> io::Result<()> {
        while !self.0.is_empty() {
            let length = below.write(&self.0)?;
            self.0.drain(..length);
        }
        Ok(())
    }

    fn buffered(&self) -> usize {
        self.0.len()
    }
}
