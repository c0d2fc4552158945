//! A suspended mailbox: mail waits in it, and outcomes bypass that mail.

use std::fmt;
use std::sync::Arc;

use super::cell::{Cell, handle_outcome};
use super::{Actor, Context, Endpoint, Lifecycle, State};
use crate::arena::Id;
use crate::event_loop::{LoopHandle, LoopLocal, Wake};
use crate::mail::Item;

/// Keeps an actor's mail waiting until it is dropped, on any thread.
/// From [`Context::suspend_mail`].
#[must_use = "mail resumes when this is dropped"]
#[doc(alias = "stash")]
pub struct MailSuspension(Arc<ResumeOnDrop>);

/// All the guards of one suspension share it.
pub(super) struct ResumeOnDrop(Arc<LoopHandle>, Id);

impl<A: Actor> Context<'_, A> {
    /// Handles no more mail until the guard is dropped. Move it into a task or a `then` closure, to
    /// load or save state with no message in between.
    ///
    /// Messages, watch notices and [`Addr::stop`](crate::Addr::stop) wait in the mailbox, under
    /// backpressure. Outcomes, tasks, timers and frames go on.
    ///
    /// ```
    /// use pinloop::{Actor, Context, Reply};
    ///
    /// struct Counter(u64);
    ///
    /// impl Actor for Counter {
    ///     type Message = Reply<u64>;
    ///
    ///     fn started(&mut self, cx: &mut Context<Self>) {
    ///         let suspension = cx.suspend_mail();
    ///         cx.offload_then(|| 41, |counter, loaded, _| {
    ///             counter.0 = loaded.unwrap_or(0);
    ///             drop(suspension);
    ///         });
    ///     }
    ///
    ///     fn message(&mut self, reply: Reply<u64>, _: &mut Context<Self>) {
    ///         reply.send(self.0 + 1);
    ///     }
    /// }
    ///
    /// let runtime = pinloop::Runtime::new()?;
    /// let counter = runtime.spawn(|| Counter(0))?;
    /// assert_eq!(counter.ask(std::time::Duration::from_secs(60), |reply| reply)?, 42);
    /// # Ok::<(), pinloop::Error>(())
    /// ```
    #[doc(alias("stash", "wait"))]
    pub fn suspend_mail(&mut self) -> MailSuspension {
        self.state.suspend_mail();
        let key = self.state.identity().key;
        let suspension = &mut self.state.extra().suspension;
        let guard = suspension
            .upgrade()
            .unwrap_or_else(|| Arc::new(ResumeOnDrop(self.local.shared.clone(), key)));
        *suspension = Arc::downgrade(&guard);
        MailSuspension(guard)
    }
}

impl<A: Actor> State<A> {
    pub(super) fn suspend_mail(&mut self) {
        if !std::mem::replace(&mut self.is_suspended, true) {
            self.mail.suspend();
        }
    }

    pub(super) fn resume_mail(&mut self) {
        if std::mem::take(&mut self.is_suspended) {
            self.extra().suspension = Default::default();
            self.mail.resume();
        }
    }
}

impl<A: Actor, E: Endpoint<A>> Cell<A, E> {
    /// Handles the outcomes that have bypassed the mail, and resumes that if no guard is left.
    pub(super) fn take_bypassed(&mut self, local: &mut LoopLocal) {
        let state = &mut self.state;
        while state.is_suspended
            && state.lifecycle().runs_tasks()
            && let Some(item) = state.mail.take_bypassed()
        {
            let requests = &mut state.extra().requests;
            match (item, &mut self.live) {
                // It must follow the last message of the actor that has ended.
                (Item::Outcome(id, notice), _) if requests.is_watch(id) => {
                    state.mail.requeue(Item::Outcome(id, notice))
                }
                (item, Some((actor, io))) => {
                    handle_outcome(item, actor, &mut Context { state, local, io })
                }
                (Item::Outcome(id, outcome), None) => {
                    state.conclude_without_actor(id, outcome, local)
                }
                (_, None) => {}
            }
            if !local.budget.tick(&mut state.watched) {
                return local.shared.wake(state.identity().key, Wake::Bypassed);
            }
        }
        if state.lifecycle() != Lifecycle::Finalizing
            && state.extra().suspension.strong_count() == 0
        {
            state.resume_mail();
        }
    }
}

impl Drop for ResumeOnDrop {
    fn drop(&mut self) {
        self.0.wake(self.1, Wake::Bypassed);
    }
}

impl fmt::Debug for MailSuspension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MailSuspension").field(&self.0.1).finish()
    }
}
