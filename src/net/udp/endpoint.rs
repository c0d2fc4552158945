//! A UDP actor's socket. It reads datagrams in batches, and gives them to the actor one by one.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::UdpActor;
use super::outbox::Outbox;
use super::recent::Recent;
use crate::actor::{Actor, Context, Endpoint, Io, Lifecycle, State, Step};
use crate::driver::{DATAGRAM_SLOT, Datagrams, Received, Route, attempt};
use crate::event_loop::{Callback, Event, Identity, LoopLocal, TimerKind};
use crate::net::intake::Intake;
use crate::pressure::{self, thread_context};

/// A slot is room for one datagram. A read offers twice as many as the last one needed.
const FEWEST_SLOTS: usize = 4;
const MOST_SLOTS: usize = 64;
/// After this many receive errors in a row, the socket is read only once per `ERROR_BACKOFF`.
const MAX_IMMEDIATE_READS: u8 = 8;
const ERROR_BACKOFF: Duration = Duration::from_millis(50);

thread_local! {
    /// What all of a loop's UDP sockets read into. Only pages that datagrams reach take memory.
    static BUFFERS: Cell<(Vec<u8>, Received)> = Cell::default();
}

pub(super) struct UdpEndpoint {
    pub socket: Box<dyn Datagrams>,
    intake: Intake,
    slots: usize,
    consecutive_errors: u8,
    is_backing_off: bool,
    /// What a pause, or the end of a turn, left of the last read.
    held: VecDeque<(Box<[u8]>, Route)>,
    /// The address that each peer wrote to last. On a wildcard address the kernel would pick an
    /// answer's source by the route, and a client drops an answer from one that it did not ask.
    asked: Recent<IpAddr, 7168>,
    outbox: Outbox,
    /// Only while the outbox is blocked. Otherwise each send would raise an event, and cost a turn.
    watches_room: bool,
}

impl Io for UdpEndpoint {}

impl<A: UdpActor> Endpoint<A> for UdpEndpoint {
    const READS: bool = true;

    fn advance(
        &mut self,
        event: Option<Event>,
        actor: &mut A,
        state: &mut State<A>,
        local: &mut LoopLocal,
    ) {
        match event {
            Some(Event::Read) if self.held.is_empty() => self.receive(actor, state, local),
            Some(Event::Read) => self.deliver_held(actor, state, local),
            Some(Event::Ready(ready)) if ready.writable => self.outbox.is_blocked = false,
            Some(Event::Timer(TimerKind::Socket)) => self.is_backing_off = false,
            Some(Event::Register) => self.watches_room = true,
            _ => {}
        }
        self.intake.advance(event, self.socket.descriptor(), state, local);
        if state.lifecycle() == Lifecycle::Opening {
            state.start(actor, self, local);
        }
        self.flush(state.identity(), local);
        if self.watches_room != self.outbox.is_blocked {
            self.watches_room = self.outbox.is_blocked;
            let (socket, key) = (self.socket.descriptor(), state.identity().key);
            local.watch_room(socket, key, self.watches_room).unwrap_or_else(|why| state.end(why));
        }
        if state.lifecycle() == Lifecycle::Stopping {
            state.step(Step::Settled);
        }
        if state.lifecycle() == Lifecycle::Flushing && self.outbox.is_empty() {
            state.step(Step::End);
        }
        let has_input = self.intake.readable && !self.is_backing_off || !self.held.is_empty();
        if has_input && is_open(state, local) && !self.intake.is_paused(state.identity()) {
            self.intake.list(state.identity(), local);
        }
    }

    fn has_output(&self) -> bool {
        !self.outbox.is_empty()
    }

    fn release(&mut self, state: &State<A>, local: &mut LoopLocal) {
        self.flush(state.identity(), local);
    }
}

impl UdpEndpoint {
    pub fn new(socket: Box<dyn Datagrams>) -> Self {
        Self {
            socket,
            intake: Intake::default(),
            slots: FEWEST_SLOTS,
            consecutive_errors: 0,
            is_backing_off: false,
            held: VecDeque::new(),
            asked: Recent::new(),
            outbox: Outbox::new(),
            watches_room: true,
        }
    }

    pub fn send(
        &mut self,
        bytes: &[u8],
        peer: SocketAddr,
        identity: &Identity,
        local: &mut LoopLocal,
    ) -> io::Result<()> {
        let route = Route { peer, local: self.asked.get(&peer) };
        self.outbox.send(&mut *self.socket, (bytes, route), identity, local)
    }

    pub fn flush(&mut self, identity: &Identity, local: &mut LoopLocal) {
        self.outbox.flush(&mut *self.socket, identity, local);
    }

    fn receive<A: UdpActor>(&mut self, actor: &mut A, state: &mut State<A>, local: &mut LoopLocal) {
        if !takes_input(state, local) {
            return;
        }
        let (mut buffer, mut received) = BUFFERS.take();
        if buffer.is_empty() {
            buffer = vec![0; MOST_SLOTS * DATAGRAM_SLOT];
        }
        let slots = &mut buffer[..self.slots * DATAGRAM_SLOT];
        match attempt(|| self.socket.receive(slots, &mut received)) {
            Ok(may_have_more) => {
                self.intake.readable = may_have_more == Some(true);
                self.consecutive_errors = 0;
            }
            Err(error) => self.handle_receive_error(&error, state.identity(), local),
        }
        self.slots = (2 * received.len()).clamp(FEWEST_SLOTS, MOST_SLOTS);

        let mut datagrams = received.drain(..).map(|(range, route)| (&buffer[range], route));
        datagrams.all(|(bytes, route)| self.deliver(bytes, route, actor, state, local));
        self.held.extend(datagrams.map(|(bytes, route)| (bytes.into(), route)));
        BUFFERS.set((buffer, received));
    }

    /// A single error is routine: it reports an ICMP message about an earlier send.
    #[cold]
    fn handle_receive_error(&mut self, error: &io::Error, actor: &Identity, local: &mut LoopLocal) {
        self.consecutive_errors = self.consecutive_errors.saturating_add(1);
        if self.consecutive_errors == MAX_IMMEDIATE_READS {
            tracing::warn!(%actor, %error, retry_period = ?ERROR_BACKOFF, "cannot receive datagrams");
        } else {
            tracing::debug!(%actor, %error, "cannot receive a datagram");
        }
        if self.consecutive_errors >= MAX_IMMEDIATE_READS {
            self.is_backing_off = true;
            local.set_timer(local.budget.now() + ERROR_BACKOFF, actor.key, TimerKind::Socket);
        }
    }

    fn deliver_held<A: UdpActor>(
        &mut self,
        actor: &mut A,
        state: &mut State<A>,
        local: &mut LoopLocal,
    ) {
        let mut goes_on = takes_input(state, local);
        while goes_on && let Some((bytes, route)) = self.held.pop_front() {
            goes_on = self.deliver(&bytes, route, actor, state, local);
        }
        if self.held.is_empty() {
            self.held.shrink_to_fit();
        }
    }

    /// Returns whether the next datagram may follow in this turn.
    #[inline]
    fn deliver<A: UdpActor>(
        &mut self,
        bytes: &[u8],
        route: Route,
        actor: &mut A,
        state: &mut State<A>,
        local: &mut LoopLocal,
    ) -> bool {
        if let Some(asked) = route.local {
            self.asked.insert(route.peer, asked);
        }
        state.announce(Callback::Datagram, local);
        thread_context::enter(state.identity().origin(), pressure::weight(bytes.len()));
        actor.datagram(bytes, route.peer, &mut Context { state, local, io: self });
        local.budget.tick(&mut state.watched) && takes_input(state, local)
    }
}

fn is_open<A: Actor>(state: &State<A>, local: &LoopLocal) -> bool {
    state.lifecycle() == Lifecycle::Running && !local.shutdown.has_begun()
}

fn takes_input<A: Actor>(state: &State<A>, local: &LoopLocal) -> bool {
    is_open(state, local) && !state.identity().origin().is_paused()
}
