//! The cell: runs one actor on its loop, contains its panics, and follows its life.

use super::{Actor, Context, Endpoint, Lifecycle, Restart, State, Step};
use crate::driver::Time;
use crate::error::{Exit, Failure};
use crate::event_loop::{AnyActor, Callback, Event, Identity, LoopLocal, TimerKind, Wake};
use crate::mail::{Item, OutcomeSink, Receiver, Recheck, Run};
use crate::panic;
use crate::pressure::{Entry, Load, thread_context};

/// The most mail that one actor handles before the others on its loop get a turn.
const MAIL_CAP: usize = 256;

pub(crate) struct Cell<A: Actor, E> {
    pub live: Option<(A, E)>,
    pub supervision: Option<Box<Supervision<A, E>>>,
    pub state: State<A>,
}

/// What an actor that may be restarted keeps across its restarts.
pub(crate) struct Supervision<A, E> {
    pub make: Box<dyn FnMut() -> (A, E) + Send>,
    pub policy: Box<dyn Restart>,
    pub started: Option<Time>,
}

impl<A: Actor, E: Endpoint<A>> Cell<A, E> {
    /// Builds and starts an actor with `make`, and adds it to this loop.
    pub(super) fn start(
        mail: Receiver<A::Message>,
        make: impl FnOnce() -> (A, E),
        local: &mut LoopLocal,
    ) {
        let mut make = Some(make);
        let mut make = || make.take().expect("an actor with no supervision is built once")();
        Self::start_with(mail, None, Some(&mut make), local);
    }

    pub(super) fn start_supervised(
        mail: Receiver<A::Message>,
        supervision: Box<Supervision<A, E>>,
        local: &mut LoopLocal,
    ) {
        Self::start_with(mail, Some(supervision), None, local);
    }

    fn start_with(
        mail: Receiver<A::Message>,
        supervision: Option<Box<Supervision<A, E>>>,
        make: Option<&mut dyn FnMut() -> (A, E)>,
        local: &mut LoopLocal,
    ) {
        let mut cell = Box::new(Self { live: None, supervision, state: State::new(mail) });
        let _scope = thread_context::scope(Entry::Inside);
        thread_context::set_actor(cell.state.identity().get_address());
        cell.guard(|cell| cell.build(make, local));
        cell.advance(None, local);
        match cell.follow_up(local) {
            true => local.adopt(cell.state.identity().key, cell),
            false => panic::discard(cell),
        }
    }

    /// Returns whether `f` got to its end.
    #[inline]
    fn guard(&mut self, f: impl FnOnce(&mut Self)) -> bool {
        panic::catch(|| f(self)).map_err(|panic| self.panicked(panic)).is_ok()
    }

    #[cold]
    fn panicked(&mut self, panic: std::sync::Arc<str>) {
        tracing::error!(actor = %self.state.identity(), ?panic, "an actor panicked");
        self.state.fail(Exit::Panicked(panic));
    }

    #[inline]
    fn take_mail(&mut self, local: &mut LoopLocal) {
        if !self.state.takes_mail() {
            return self.state.mail.park();
        }
        match self.state.mail.begin() {
            Run::Lone(message, weight) => self.with_actor(local, |actor, cx| {
                enter_mail(cx, weight);
                actor.message(message, cx);
                cx.local.budget.tick(&mut cx.state.watched);
            }),
            Run::Batch(recheck) => self.take_batch(recheck, local),
        }
    }

    #[inline(never)]
    fn take_batch(&mut self, recheck: Recheck, local: &mut LoopLocal) {
        let mut handled = Load::default();
        self.with_actor(local, |actor, cx| handle_batch(actor, cx, &mut handled));
        self.state.mail.finish(recheck, handled);
    }

    #[inline(always)]
    fn with_actor(&mut self, local: &mut LoopLocal, f: impl FnOnce(&mut A, &mut Context<'_, A>)) {
        self.guard(|cell| {
            if let Some((actor, io)) = &mut cell.live {
                f(actor, &mut Context { state: &mut cell.state, local, io });
            }
        });
    }

    /// Handles what every kind of actor handles alike.
    fn handle(&mut self, event: Event, local: &mut LoopLocal) {
        let state = &mut self.state;
        match (event, &mut self.live) {
            (Event::Timer(TimerKind::Restart), None) => {
                state.mail.with_exit(Option::take);
                state.mail.set_timeout(None);
                self.build(None, local);
            }
            (Event::Wake(Wake::Resumed), Some((actor, io))) if state.lifecycle().is_active() => {
                state.call(Callback::Resumed, io, local, |cx| actor.resumed(cx));
            }
            (Event::Timer(TimerKind::User(id)), Some((actor, io)))
                if state.lifecycle().is_active() =>
            {
                state.call(Callback::Timer, io, local, |cx| cx.fire_timer(id, actor));
            }
            (Event::Wake(Wake::Task(slot)), Some((actor, io))) => {
                Context { state, local, io }.poll_tasks(slot, actor);
                self.mark_used(local);
            }
            // By the mailbox, so that an answer that is already there wins.
            (Event::Timer(TimerKind::Request(id)), _) => {
                let is_ask = state.extra().requests.is_ask(id);
                state.mail.mailbox.give_up(is_ask.then_some(id));
                state.mail.mailbox.settle(id, Box::new(Failure::TimedOut))
            }
            (Event::Flush, _) => {
                state.flush_due = false;
                if let Some(extra) = &mut state.extra {
                    extra.requests.start_timeouts(state.mail.mailbox.identity.key, local);
                }
            }
            (Event::Wake(Wake::Stop), None) if state.lifecycle() == Lifecycle::RestartPending => {
                state.step(Step::End)
            }
            (Event::Wake(Wake::Review), _) => state.review_queues(local),
            (Event::Wake(Wake::Expiry), _) => state.mail.expire(),
            (Event::Wake(Wake::Abort), _) => state.abort_if_asked(),
            (Event::ShutdownBegins, Some(_)) => self.begin_shutdown(local),
            (Event::Wake(Wake::Bypassed), _) => self.take_bypassed(local),
            (Event::Timer(TimerKind::StopWork), _) => self.cancel_stop_work(local),
            _ => {}
        }
    }

    /// Without `make`, it uses the constructor of its supervision.
    fn build(&mut self, make: Option<&mut dyn FnMut() -> (A, E)>, local: &mut LoopLocal) {
        let make: &mut dyn FnMut() -> (A, E) = match (make, &mut self.supervision) {
            (Some(make), _) => make,
            (None, Some(supervision)) => &mut supervision.make,
            (None, None) => return,
        };
        self.state.step(Step::Build);
        self.state.announce(Callback::Constructor, local);
        thread_context::enter(&self.state.identity().own, 0);
        let built = super::backlog::construct(&self.state, local, make);
        let (_, endpoint) = self.live.insert(built);

        endpoint.attach(&mut self.state, local);
        self.state.abort_if_asked();
        if local.shutdown.has_begun() {
            self.state.mail.mailbox.control(Item::ShuttingDown);
        }
    }

    #[inline]
    fn advance(&mut self, mut event: Option<Event>, local: &mut LoopLocal) {
        // A panic moves the life on, so this ends.
        while self.state.lifecycle() < Lifecycle::Ended
            && !self.guard(|cell| match &mut cell.live {
                Some((actor, endpoint)) => {
                    endpoint.advance(event.take(), actor, &mut cell.state, local)
                }
                None if cell.state.lifecycle() <= Lifecycle::RestartPending => {}
                None => cell.state.step(Step::End),
            })
        {}
    }

    /// What follows any event. Returns false if the actor is gone.
    #[inline(always)]
    pub(super) fn follow_up(&mut self, local: &mut LoopLocal) -> bool {
        let is_steady = self.state.lifecycle() == Lifecycle::Running && self.supervision.is_none();
        is_steady && !local.shutdown.has_begun() || self.follow_change(local)
    }

    #[inline(never)]
    fn follow_change(&mut self, local: &mut LoopLocal) -> bool {
        let lifecycle = self.state.lifecycle();
        if local.shutdown.has_begun() && lifecycle != Lifecycle::Ended {
            self.follow_shutdown(local);
            if self.state.lifecycle() != lifecycle {
                self.advance(None, local);
            }
        }
        match (self.state.lifecycle(), &mut self.supervision) {
            (Lifecycle::Ended, _) => return self.end(local),
            (Lifecycle::Finalizing, _) => return self.follow_stop_work(local),
            (Lifecycle::Running, Some(supervision)) => {
                supervision.started.get_or_insert(local.budget.now());
            }
            (Lifecycle::Flushing, supervision) => {
                if supervision.is_none() || self.state.mail.is_stopping() {
                    self.state.mail.close(&self.state.exit());
                }
                self.forget_requests(local);
                self.drop_tasks(local);
            }
            _ => {}
        }
        true
    }

    #[inline]
    fn mark_used(&mut self, local: &mut LoopLocal) {
        if self.state.used.replace(true).is_none() {
            local.untrimmed.push(self.state.identity().key);
        }
    }

    /// Frees the buffers of an actor that has not run for a whole period.
    fn trim(&mut self, local: &mut LoopLocal) {
        self.state.used = (self.state.used == Some(true)).then_some(false);
        if self.state.used.is_some() {
            return local.untrimmed.push(self.state.identity().key);
        }
        self.state.mail.trim();
        if let Some(extra) = &mut self.state.extra {
            extra.requests.trim();
            extra.timers.trim();
            extra.tasks.iter_mut().for_each(|tasks| tasks.trim());
        }
        self.advance(Some(Event::Trim), local);
    }
}

impl<A: Actor, E: Endpoint<A>> AnyActor for Cell<A, E> {
    fn run(&mut self, event: Event, local: &mut LoopLocal) -> bool {
        thread_context::set_actor(self.state.identity().get_address());
        match event {
            Event::Trim => self.trim(local),
            Event::Ready(_) | Event::Read => self.advance(Some(event), local),
            _ => {
                self.guard(|cell| cell.handle(event, local));
                self.advance(Some(event), local);
            }
        }
        self.follow_up(local)
    }

    fn run_mail(&mut self, local: &mut LoopLocal) -> bool {
        thread_context::set_actor(self.state.identity().get_address());
        self.take_mail(local);
        self.mark_used(local);
        if E::READS || self.state.lifecycle() != Lifecycle::Running {
            self.advance(None, local);
        }
        self.follow_up(local)
    }

    fn blocks_shutdown(&self, local: &LoopLocal) -> bool {
        self.blocks_phase(local)
    }

    fn has_stopped(&self) -> bool {
        self.state.lifecycle() == Lifecycle::Finalizing
    }

    fn identity(&self) -> &Identity {
        self.state.identity()
    }
}

/// Sets the thread's origin and the watchdog up for a message.
#[inline(always)]
fn enter_mail<A: Actor>(cx: &Context<'_, A>, weight: u32) {
    cx.state.announce(Callback::Message, cx.local);
    let (origin, identity) = (&cx.state.mail.origin, cx.state.identity());
    thread_context::enter(origin, weight);
    if A::NEEDS_SOCKET
        && let Some(input) = identity.get_connection_input()
        && !origin.is_from(input)
    {
        origin.record_reached(input);
    }
}

#[inline]
fn handle_batch<A: Actor>(actor: &mut A, cx: &mut Context<'_, A>, handled: &mut Load) {
    let mut left = if cx.local.budget.is_unlimited() { usize::MAX } else { MAIL_CAP };
    let mut entered = false;
    while !cx.state.mail.is_done() {
        if let Some((message, weight)) = cx.state.mail.next_message() {
            if !std::mem::replace(&mut entered, true) {
                enter_mail(cx, weight);
            }
            thread_context::weigh(weight);
            *handled += Load::item(weight as usize);
            actor.message(message, cx);
        } else {
            entered = false;
            if !handle_control(actor, cx, handled) {
                continue;
            }
        }
        left -= 1;
        if !cx.local.budget.tick(&mut cx.state.watched) || left == 0 || !cx.state.takes_mail() {
            break;
        }
    }
}

/// Returns false for an item that only annotates a message.
#[inline(never)]
fn handle_control<A: Actor>(actor: &mut A, cx: &mut Context<'_, A>, handled: &mut Load) -> bool {
    let Some(item) = cx.state.mail.next() else { return false };
    match item {
        Item::From(origin) => {
            cx.state.mail.set_origin(origin);
            return false;
        }
        Item::PauseGuard(pause_guard) => {
            drop(pause_guard);
            return false;
        }
        Item::Expires(_) => return false,
        Item::Span(span) => {
            let Some((message, weight)) = cx.state.mail.next_message() else { return false };
            enter_mail(cx, weight);
            *handled += Load::item(weight as usize);
            span.in_scope(|| actor.message(message, cx));
        }
        item @ (Item::Outcome(..) | Item::Task(_)) => handle_outcome(item, actor, cx),
        Item::Stop(exit) if cx.state.begin_finishing(&exit, cx.local) => {}
        Item::Stop(exit) => cx.state.stop(exit),
        Item::Drained(incarnation) => cx.state.drained(incarnation),
        item @ (Item::ShuttingDown | Item::ListenerDraining) => {
            if cx.io.shutting_down(matches!(item, Item::ListenerDraining)) {
                cx.state.call(Callback::ShuttingDown, cx.io, cx.local, |cx| actor.shutting_down(cx))
            }
        }
        Item::Lagged(missed) => {
            cx.state.call(Callback::Lagged, cx.io, cx.local, |cx| actor.lagged(missed, cx))
        }
        Item::Message(..) => unreachable!("the caller handles messages"),
    }
    true
}

#[inline]
pub(super) fn handle_outcome<A: Actor>(
    item: Item<A::Message>,
    actor: &mut A,
    cx: &mut Context<'_, A>,
) {
    match item {
        Item::Outcome(id, outcome) => {
            cx.state.announce(Callback::Outcome, cx.local);
            cx.conclude(id, outcome, actor);
        }
        Item::Task(id) => cx.resume_task(id, actor),
        _ => unreachable!("the caller passes only outcomes"),
    }
}
