//! The actor behind a listening socket. It accepts clients, and closes them in a drain.
//!
//! If a listener has one socket, one *primary* acceptor serves it, and each other loop has a
//! *standby* that accepts only while the primary's loop is blocked. A standby that sees a client
//! arrive while that loop runs deregisters the socket for one `RETRY`. So it costs a busy listener
//! two wake-ups in each such period, and an idle one nothing.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use super::admission::{Admission, clients};
use super::intake::Intake;
use super::permit::Guard;
use crate::actor::{Actor, Context, Endpoint, Io, Lifecycle, State, Step};
use crate::driver::{ListenSocket, OwnedStream, Time, attempt};
use crate::error::{Exit, Outcome, Timeout};
use crate::event_loop::{Event, LoopHandle, LoopLocal, TimerKind};
use crate::pressure::{Origin, thread_context};
use crate::sync::Lock;

/// The most connections that a listener accepts in one turn.
const ACCEPT_CAP: usize = 64;
/// Nothing signals that descriptors are free again, or that a loop is blocked, so an acceptor that
/// waits for either checks this often.
const RETRY: Duration = Duration::from_millis(50);
/// How often a drain looks whether its clients have gone.
const DRAIN_PERIOD: Duration = Duration::from_millis(5);

/// Its one message asks for a drain, with the deadline.
#[derive(Default)]
pub(super) struct Accepting {
    drain_by: Option<Time>,
}

impl Actor for Accepting {
    type Message = Duration;

    fn message(&mut self, deadline: Duration, cx: &mut Context<Self>) {
        self.drain_by = Some(cx.local.shared.clock().now() + deadline);
    }
}

/// Starts a client's actor, given its guard, the origin of its input, and the time.
pub(super) trait Serve:
    FnMut(OwnedStream, Option<Guard>, Origin, Time) -> Outcome<()> + Send
{
}

impl<F: FnMut(OwnedStream, Option<Guard>, Origin, Time) -> Outcome<()> + Send> Serve for F {}

/// The first acceptor that drains or stops closes it for all. Its descriptor is used only under the lock.
pub(super) type SharedSocket = Arc<Lock<Option<Box<dyn ListenSocket>>>>;

/// Accepts from one socket of a listener.
pub(super) struct Acceptor {
    socket: SharedSocket,
    is_draining: bool,
    /// For a standby, the loop of the primary.
    primary_loop: Option<Arc<LoopHandle>>,
    is_deregistered: bool,
    serve: Box<dyn Serve>,
    intake: Intake,
    admission: Admission,
    /// An error has been logged, and the backlog has not been emptied since.
    failing: bool,
    /// It waits for its timer.
    resting: bool,
}

impl Io for Acceptor {}

impl Endpoint<Accepting> for Acceptor {
    const READS: bool = true;

    fn advance(
        &mut self,
        mut event: Option<Event>,
        actor: &mut Accepting,
        state: &mut State<Accepting>,
        local: &mut LoopLocal,
    ) {
        match event {
            Some(Event::Read) if self.may_accept(local) => self.accept(state, local),
            Some(Event::Read) => self.stand_by(state, local),
            Some(Event::Timer(TimerKind::Socket)) => {
                self.resting = false;
                if std::mem::take(&mut self.is_deregistered) {
                    event = Some(Event::Register);
                }
            }
            Some(Event::Register) => self.is_deregistered = false,
            _ => {}
        }
        match &*self.socket.lock() {
            Some(socket) => self.intake.advance(event, socket.descriptor(), state, local),
            None => self.intake.readable = false,
        }
        if state.lifecycle() == Lifecycle::Opening {
            state.start(actor, self, local);
        }
        if state.lifecycle() != Lifecycle::Running {
            self.socket.lock().take();
            state.step(Step::End);
        } else if let Some(deadline) = actor.drain_by {
            self.drain(deadline, state, local);
        } else if self.intake.readable && !self.resting && !self.intake.is_paused(state.identity())
        {
            self.intake.list(state.identity(), local);
        }
    }
}

impl Acceptor {
    pub fn new(
        socket: SharedSocket,
        serve: Box<dyn Serve>,
        admission: Admission,
        primary_loop: Option<Arc<LoopHandle>>,
    ) -> Self {
        Self {
            socket,
            is_draining: false,
            primary_loop,
            is_deregistered: false,
            serve,
            intake: Intake::default(),
            admission,
            failing: false,
            resting: false,
        }
    }

    fn may_accept(&self, local: &LoopLocal) -> bool {
        let now = local.budget.now();
        self.primary_loop.as_ref().is_none_or(|primary| primary.stats.is_blocked(now))
    }

    fn stand_by(&mut self, state: &State<Accepting>, local: &mut LoopLocal) {
        // Registering again raises an event if clients are waiting.
        self.is_deregistered = match &*self.socket.lock() {
            Some(socket) => local.deregister(socket.descriptor()).is_ok(),
            None => return,
        };
        self.intake.readable = !self.is_deregistered;
        self.rest(RETRY, state, local);
    }

    fn accept(&mut self, state: &State<Accepting>, local: &mut LoopLocal) {
        let origin = state.identity().origin();
        thread_context::enter(origin, 0);
        for _ in (0..ACCEPT_CAP).take_while(|_| !origin.is_paused()) {
            let accepted = self.socket.lock().as_mut().map(|socket| attempt(|| socket.accept()));
            let Some(accepted) = accepted else { return };
            match accepted {
                Ok(Some(stream)) => {
                    let (limits, now) = (&state.identity().limits, local.budget.now());
                    if let Some(guard) = self.admission.admit_connection(&stream, limits, local)
                        && let Err(failure) = (self.serve)(stream, guard, origin.client(), now)
                    {
                        tracing::debug!(%failure, "no loop took a connection");
                    }
                }
                Ok(None) => {
                    self.intake.readable = false;
                    self.failing = false;
                    return;
                }
                Err(error) if is_about_one_client(&error) => {}
                Err(error) => {
                    if !std::mem::replace(&mut self.failing, true) {
                        tracing::error!(%error, "cannot accept; clients wait in the backlog");
                    }
                    return self.rest(RETRY, state, local);
                }
            }
        }
    }

    fn drain(&mut self, deadline: Time, state: &mut State<Accepting>, local: &mut LoopLocal) {
        let own = std::slice::from_ref(state.identity().origin());
        if !std::mem::replace(&mut self.is_draining, true) {
            self.socket.lock().take();
            clients(own, local).for_each(|client| client.drain());
        }
        if !self.admission.has_open(1) {
            return state.end(Exit::Stopped);
        }
        if !self.resting {
            if local.budget.now() >= deadline {
                clients(own, local).for_each(|client| client.time_out(Timeout::Drain));
            }
            self.rest(DRAIN_PERIOD, state, local);
        }
    }

    fn rest(&mut self, span: Duration, state: &State<Accepting>, local: &mut LoopLocal) {
        self.resting = true;
        local.set_timer(local.budget.now() + span, state.identity().key, TimerKind::Socket);
    }
}

fn is_about_one_client(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset)
}
