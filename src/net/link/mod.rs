//! A *link* is all that a connection has and a plain actor lacks: socket, buffers and deadlines.
//!
//! Its loop passes each event to `advance`, which hands it to one of the files here and then asks
//! for the next event. What a link does depends on its actor's [`Lifecycle`]:
//!
//! | Lifecycle | Input | Output |
//! |---|---|---|
//! | `Opening` | handshakes only | handshakes only |
//! | `Running` | decoded and delivered, unless paused | sent |
//! | `Draining` to `Closing` | discarded, or a peer that is stuck in a write would never read | the last replies are sent |
//! | `Flushing` | discarded until the peer closes or falls silent | the rest is sent, then the end of the stream |

mod backpressure;
mod chunks;
mod closing;
mod codec_actions;
mod deadlines;
mod dial;
#[cfg(feature = "tokio")]
mod direct;
mod input;
mod opening;
mod output;
mod passing;
mod paused;
mod reading;
mod replies;
mod streamed;
mod writing;

use std::io;

use self::backpressure::Backpressure;
use self::closing::{Departure, Half};
use self::deadlines::{Deadlines, Progress};
pub(super) use self::dial::{Dial, Target};
use self::input::{End, Input};
pub(super) use self::output::Marker;
use self::output::Output;
use self::paused::Hangup;
pub(super) use self::replies::Target as WriteTarget;
use super::Connection;
use super::intake::Intake;
use super::transport::Transport;
use crate::actor::{Endpoint, Io, Lifecycle, ReplySlot, State};
use crate::codec::Codec;
use crate::driver::{Ready, Time};
use crate::error::Exit;
use crate::event_loop::{Event, Identity, LoopLocal, TimerKind, Wake};
use crate::pressure::Reason;

/// The endpoint of a connection.
pub(super) struct ConnectionIo<K> {
    pub codec: K,
    pub link: Link,
}

/// All of it that does not depend on the codec.
pub(super) struct Link {
    pub transport: Transport,
    side: Side,
    /// It is in its loop's list of handshakes.
    awaits_handshake_turn: bool,
    /// It is a client that has exchanged no byte.
    is_silent: bool,
    has_had_frame: bool,

    pub input: Input,
    intake: Intake,
    /// An end of stream, an error or urgent data has been signalled.
    saw_hangup_or_urgent: bool,
    hangup: Hangup,
    is_evicted: bool,

    pub output: Output,
    /// The socket may take output. Events are edges, so this holds until a write finds no room.
    writable: bool,
    half: Half,
    backpressure: Option<Box<Backpressure>>,

    progress: Progress,
    /// Absent while it has no deadline.
    deadlines: Option<Box<Deadlines>>,
    departure: Departure,
}

/// How the connection came about.
pub(super) enum Side {
    /// It was accepted.
    Client,
    Dialing(Box<Dial>),
    Outbound,
}

impl<K: Codec> ConnectionIo<K> {
    pub fn attach<C: Connection<Codec = K>>(actor: C, link: Link) -> (C, Self) {
        let codec = actor.codec();
        (actor, Self { codec, link })
    }
}

impl<K: Codec> Io for ConnectionIo<K> {
    #[inline]
    fn hold_slot(&mut self) -> Option<ReplySlot> {
        self.link.output.hold_slot()
    }

    #[inline]
    fn enter_slot(&mut self, slot: Option<ReplySlot>) {
        self.link.output.enter_slot(slot);
    }

    #[inline]
    fn leave_slot(&mut self, local: &mut LoopLocal) {
        self.link.output.leave_slot(&mut local.buffers);
    }

    #[inline]
    fn output_level(&self) -> usize {
        self.link.output.level()
    }

    fn shutting_down(&mut self, closes_itself: bool) -> bool {
        self.depart(closes_itself)
    }
}

impl<C: Connection> Endpoint<C> for ConnectionIo<C::Codec> {
    const READS: bool = true;

    fn attach(&mut self, state: &mut State<C>, local: &mut LoopLocal) {
        local.shared.stats.connections.add(1);
        self.link.progress = Progress::new(local.budget.now());
        if self.link.is_silent {
            state.mail.mailbox.set_silent_since(Some(local.budget.now()));
        }
        self.link.register(state, local);
    }

    #[inline]
    fn advance(
        &mut self,
        event: Option<Event>,
        actor: &mut C,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) {
        match event {
            Some(Event::Ready(ready)) => self.link.note(ready, state),
            Some(Event::Read) => self.read(actor, state, local),
            Some(Event::Handshake) => self.link.awaits_handshake_turn = false,
            Some(Event::Flush) => self.flush(actor, state, local),
            Some(Event::Wake(Wake::Socket)) => {
                self.link.intake.waiting = false;
                self.link.progress.read = local.budget.now();
            }
            Some(Event::Timer(TimerKind::Socket)) => self.on_timer(actor, state, local),
            Some(Event::Timer(TimerKind::Stage)) => {
                let ready = self.link.transport.wake();
                self.link.note(ready, state);
            }
            Some(Event::Register) => self.link.register(state, local),
            Some(Event::Trim) => self.link.output.trim(),
            _ => {}
        }
        self.run_codec_actions(state, local);
        if state.lifecycle() == Lifecycle::Opening || self.link.transport.is_handshaking() {
            self.open(event, actor, state, local);
        }
        if self.link.is_paused(state) {
            self.handle_pause(actor, state, local);
        }
        let review =
            if self.link.needs_review() { self.link.review(state, local) } else { Time::NEVER };
        if state.lifecycle() != Lifecycle::Running || self.link.departure != Departure::Staying {
            self.close(actor, state, local);
        }
        if state.lifecycle() == Lifecycle::Running {
            self.link.set_read_timeout(self.codec.patience());
        }
        self.link.plan(review, state, local);
    }

    fn has_input(&self, identity: &Identity) -> bool {
        self.link.has_frames(identity)
    }

    fn has_output(&self) -> bool {
        self.link.has_output()
    }

    fn is_blocked(&self) -> bool {
        !self.link.writable
    }

    fn release(&mut self, state: &State<C>, local: &mut LoopLocal) {
        let link = &mut self.link;
        local.shared.stats.connections.add(-1);
        link.deadlines.iter_mut().for_each(|deadlines| deadlines.cancel(local));
        link.release_backpressure(state, local);
        link.transport.release(&state.exit(), state.mail.get_timeout(), local);
        // A reset tells the peer that what it got is not the whole stream.
        if link.half != Half::Closed && !state.exit().is_clean() && !link.was_reset() {
            link.transport.socket.iter_mut().for_each(|socket| socket.reset());
        }
    }

    fn close_socket(&mut self) {
        self.link.transport = Transport::new(None, &[]);
    }
}

impl Link {
    pub fn new(transport: Transport, side: Side) -> Self {
        Self {
            transport,
            awaits_handshake_turn: false,
            is_silent: matches!(side, Side::Client),
            has_had_frame: false,
            is_evicted: false,
            side,
            hangup: Hangup::None,
            backpressure: None,
            input: Input::default(),
            intake: Intake::default(),
            saw_hangup_or_urgent: false,
            output: Output::default(),
            writable: true,
            half: Half::Open,
            progress: Progress::default(),
            deadlines: None,
            departure: Departure::Staying,
        }
    }

    pub fn peer_has_closed(&self) -> bool {
        self.input.end != End::Open
    }

    fn was_reset(&self) -> bool {
        self.input.failure().is_some_and(|error| error.kind() == io::ErrorKind::ConnectionReset)
    }

    fn is_client(&self) -> bool {
        matches!(self.side, Side::Client)
    }

    /// Whether the input waits for a change of stages.
    #[inline]
    fn is_suspended(&self) -> bool {
        self.output.has_changes() || self.transport.is_handshaking()
    }

    /// Whether it has read frames that it will deliver without being asked to.
    fn has_frames(&self, identity: &Identity) -> bool {
        self.input.unscanned
            && !identity.origin().is_paused_by(|queue| queue.reason == Reason::Manual)
    }

    #[inline]
    fn break_silence<C: Connection>(&mut self, state: &State<C>) {
        if std::mem::take(&mut self.is_silent) {
            state.mail.mailbox.set_silent_since(None);
        }
    }

    #[inline]
    fn note<C: Connection>(&mut self, ready: Ready, state: &mut State<C>) {
        // A stage may need either direction to get on with the other.
        let staged = self.transport.has_stages();
        self.intake.readable |= ready.readable || staged;
        self.writable |= ready.writable || staged;
        self.saw_hangup_or_urgent |= ready.saw_hangup_or_urgent;
        self.transport.note(self.saw_hangup_or_urgent);
        if ready.hung_up && self.hangup == Hangup::None {
            self.hangup = Hangup::Seen;
        }
        if ready.failed
            && state.lifecycle() != Lifecycle::Opening
            && let Some(error) = self.transport.take_error()
        {
            self.fail(error, state);
        }
    }

    /// The socket takes no more writes. A running connection first gets what had arrived.
    #[cold]
    fn fail<C: Connection>(&mut self, error: io::Error, state: &mut State<C>) {
        if state.lifecycle() == Lifecycle::Running
            && self.input.end != End::Reported
            && !self.is_suspended()
        {
            self.input.fail(error);
            (self.intake.readable, self.saw_hangup_or_urgent, self.writable) = (true, true, true);
            self.transport.note(true);
        } else {
            state.end(self.input.failure().cloned().map_or_else(|| error.into(), Exit::Io));
        }
    }

    #[inline]
    fn is_paused<C: Connection>(&mut self, state: &State<C>) -> bool {
        state.lifecycle() == Lifecycle::Running && self.intake.is_paused(state.identity())
    }

    /// Asks for the events that it needs next.
    #[inline]
    fn plan<C: Connection>(&mut self, review: Time, state: &mut State<C>, local: &mut LoopLocal) {
        if !self.is_paused(state) && self.wants_read(state) {
            self.intake.list(state.identity(), local);
        }
        if self.writable && self.wants_flush(state) {
            state.flush_later(local);
        }
        self.transport.plan_wake(state.identity().key, local);
        let is_settled =
            state.lifecycle() == Lifecycle::Running && self.departure == Departure::Staying;
        if self.deadlines.as_ref().is_some_and(|deadlines| !deadlines.awaits_only_idles())
            || self.backpressure.is_some()
            || !self.writable
            || !is_settled
            || self.is_suspended()
        {
            self.schedule_timer(review, state, local);
        }
    }
}
