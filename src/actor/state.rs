//! What the runtime keeps for one actor.

use std::sync::Weak;

use super::ending::StopWork;
use super::request_table::Requests;
use super::review::Reviews;
use super::suspension::ResumeOnDrop;
use super::tasks::Tasks;
use super::timers::Timers;
use super::{Actor, Context, Io, Lifecycle, Step};
use crate::error::{Exit, Timeout};
use crate::event_loop::{Callback, Identity, LoopLocal, Wake};
use crate::mail::{Item, Receiver};
use crate::pressure::{Origin, Tag, thread_context};

/// How many of a new actor's callbacks are timed one by one.
const WATCHED_AT_FIRST: u8 = 3;

pub(crate) struct State<A: Actor> {
    pub mail: Receiver<A::Message>,

    lifecycle: Lifecycle,
    /// Counts its starts, so that a control item cannot act on a later one.
    incarnation: u8,
    pub(super) is_suspended: bool,
    /// See [`TimeBudget::tick`](crate::event_loop::TimeBudget::tick).
    pub watched: u8,
    pub(super) flush_due: bool,
    /// While it is on its loop's list for trimming: whether it has had mail since the last trim.
    pub(super) used: Option<bool>,

    pub(super) extra: Option<Box<Extra<A>>>,
    /// The index of its type's name, for the watchdog.
    name: u16,
}

/// What most idle actors never need.
pub(super) struct Extra<A: Actor> {
    pub requests: Requests<A>,
    pub timers: Timers<A::Message>,
    pub tasks: Option<Box<Tasks<A>>>,
    pub reviews: Reviews,
    pub suspension: Weak<ResumeOnDrop>,
    pub stop_work: Option<StopWork>,
    /// The origin of what its timers begin.
    timed: Option<Origin>,
}

impl<A: Actor> State<A> {
    pub(super) fn new(mail: Receiver<A::Message>) -> Self {
        let name = mail.mailbox.identity.get_name_index();
        Self {
            mail,
            lifecycle: Lifecycle::Created,
            incarnation: 0,
            is_suspended: false,
            watched: WATCHED_AT_FIRST,
            flush_due: false,
            used: None,

            extra: None,
            name,
        }
    }

    #[inline]
    pub fn identity(&self) -> &Identity {
        &self.mail.mailbox.identity
    }

    #[inline]
    pub fn lifecycle(&self) -> Lifecycle {
        self.lifecycle
    }

    pub fn step(&mut self, step: Step) {
        self.lifecycle = self.lifecycle.after(step);
    }

    /// Tells the watchdog what is about to run.
    #[inline]
    pub fn announce(&self, callback: Callback, local: &LoopLocal) {
        local.shared.stats.run(self.name, callback);
    }

    /// Runs a callback that nothing outside the actor caused, so that it is its own origin.
    pub fn call(
        &mut self,
        callback: Callback,
        io: &mut dyn Io,
        local: &mut LoopLocal,
        f: impl FnOnce(&mut Context<'_, A>),
    ) {
        self.announce(callback, local);
        let own = &self.mail.mailbox.identity.own;
        match (callback, &mut self.extra) {
            (Callback::Timer, Some(extra)) => thread_context::enter(
                extra.timed.get_or_insert_with(|| own.with_tag(Tag::Timer)),
                0,
            ),
            (Callback::Idle, _) => thread_context::enter(&own.with_tag(Tag::Timer), 0),
            _ => thread_context::enter(own, 0),
        }
        f(&mut Context { state: self, local, io });
        local.budget.tick(&mut self.watched);
        if self.identity().own.is_paused() {
            self.identity().wake_on_resume(&self.identity().own, Wake::Resumed);
        }
    }

    pub fn start(&mut self, actor: &mut A, io: &mut dyn Io, local: &mut LoopLocal) {
        self.step(Step::Start);
        self.incarnation = self.incarnation.wrapping_add(1);
        self.mail.set_down(false);
        self.mail.unpark();
        self.call(Callback::Started, io, local, |cx| actor.started(cx));
    }

    /// Begins a graceful end.
    pub fn stop(&mut self, exit: Exit) {
        self.step_for(Step::Stop, exit);
    }

    /// Goes on to handle the mail that is queued now, and then to finish its requests.
    pub fn close(&mut self) {
        self.step(Step::Close);
        self.mail.mailbox.control(Item::Drained(self.incarnation));
    }

    pub(super) fn drained(&mut self, incarnation: u8) {
        if incarnation == self.incarnation {
            self.step(Step::Drained);
        }
    }

    /// Ends at once.
    pub fn end(&mut self, exit: impl Into<Exit>) {
        self.step_for(Step::End, exit.into());
    }

    pub fn time_out(&mut self, limit: Timeout) {
        self.mail.set_timeout(Some(limit));
        self.end(Exit::TimedOut);
    }

    pub(super) fn abort_if_asked(&mut self) {
        if let Some(exit) = self.mail.take_abort() {
            self.end(exit);
        }
    }

    /// Ends with no more callbacks.
    pub fn fail(&mut self, exit: Exit) {
        self.step_for(Step::Fail, exit);
    }

    /// The first reason stands, except that a failure replaces a clean one.
    fn step_for(&mut self, step: Step, exit: Exit) {
        if self.lifecycle == Lifecycle::Finalizing {
            return;
        }
        self.step(step);
        self.mail.with_exit(|old| {
            if old.as_ref().is_none_or(|old| old.is_clean() && !exit.is_clean()) {
                *old = Some(exit);
            }
        });
    }

    pub fn exit(&self) -> Exit {
        self.mail.with_exit(|exit| exit.clone()).unwrap_or(Exit::Stopped)
    }

    /// Asks for `Event::Flush` at the end of the turn.
    #[inline]
    pub fn flush_later(&mut self, local: &mut LoopLocal) {
        if !std::mem::replace(&mut self.flush_due, true) {
            local.unflushed.push_back(self.identity().key);
        }
    }

    /// Jobs, asks and flush notices that have no outcome yet.
    pub fn requests_in_flight(&self) -> usize {
        self.extra.as_ref().map_or(0, |extra| extra.requests.in_flight())
    }

    pub fn hold_jobs(&mut self, should_hold: bool) {
        self.extra.iter_mut().for_each(|extra| extra.requests.hold_jobs(should_hold));
    }

    /// Whether shutdown should wait for any of them.
    pub fn has_blocking_requests(&self, is_blocked: bool) -> bool {
        self.extra.as_ref().is_some_and(|extra| {
            extra.requests.blocks_shutdown(self.identity().origin(), is_blocked)
        })
    }

    pub fn has_job_or_task(&self) -> bool {
        self.extra
            .as_ref()
            .is_some_and(|extra| extra.requests.has_job() || extra.requests.has_task())
    }

    pub(super) fn has_stop_work(&self) -> bool {
        self.extra.as_ref().is_some_and(|extra| extra.requests.has_stop_work())
    }

    pub(super) fn has_stop_task(&self) -> bool {
        self.extra.as_ref().is_some_and(|extra| extra.requests.has_task())
    }

    pub fn clear_timers(&mut self, local: &mut LoopLocal) {
        if let Some(extra) = &mut self.extra {
            extra.timers.clear(local);
        }
    }

    #[inline]
    pub(super) fn takes_mail(&self) -> bool {
        self.lifecycle.is_active() && !self.is_suspended
    }

    #[inline]
    pub(super) fn extra(&mut self) -> &mut Extra<A> {
        self.extra.get_or_insert_with(Extra::new)
    }
}

impl<A: Actor> Extra<A> {
    #[cold]
    pub fn new() -> Box<Self> {
        Box::new(Self {
            requests: Requests::default(),
            timers: Timers::default(),
            tasks: None,
            reviews: Reviews::new(),
            suspension: Weak::new(),
            stop_work: None,
            timed: None,
        })
    }
}
