//! A task that runs plans.

use std::sync::Arc;

use pinloop::{Context, Outcome, Task, task};

use super::actors::{PlanRunner, get_ask_timeout};
use super::case::{Ending, TaskPlan};
use super::journal::{Event, Request};
use super::program::{Cause, Message, Value, panic};

pub fn start<R: PlanRunner>(actor: &R, plan: Arc<TaskPlan>, cause: Cause, cx: &mut Context<R>) {
    let (handle, ending) = (actor.get_handle().clone(), plan.ending);
    let id = handle.request(Request::Task(ending), cause);
    let make_outcome_handler = R::make_outcome_handler(id, plan.then.clone(), cause);
    let body = async move |me: Task<R>| -> Outcome<Value> {
        let program = &handle.program;
        program
            .run_operations(&plan.first, program.mark_broadcast(handle.node, &plan.first, cause));
        task::sleep(plan.sleep).await;
        if let Some((to, answer, has_short_timeout, remote_plan)) = &plan.ask {
            let (to, answer, has_short_timeout) =
                (to % program.addrs.len(), *answer, *has_short_timeout);
            let request = handle.request(Request::Ask { to, answer, has_short_timeout }, cause);
            handle.record(Event::Awaited { id: request });
            let envelope = program.create_envelope(Some(to), remote_plan, cause);
            let sent = envelope.id;
            let make_message = |reply| Message::Ask(envelope, request, answer, reply);
            let asked = me.ask(program.addr(to), get_ask_timeout(has_short_timeout), make_message);
            let outcome =
                after_first_poll(asked, || handle.record(Event::Asked { id: sent, request }));
            let outcome = outcome.await.map(|value: Value| value.0);
            handle.record(Event::Concluded { id: request, outcome });
        }
        let (inside, since) = (plan.inside.clone(), program.journal.len());
        let reach = me.with(move |actor, cx| {
            let _guard = actor.get_handle().enter_callback();
            actor.get_handle().record(Event::TaskCallRan { node: actor.get_handle().node, since });
            actor.run_plan(&inside, cause, cx);
        });
        reach.await?;
        if ending == Ending::Panics { panic() } else { Ok(program.answer(id)) }
    };
    let started = cx.spawn_then(body, make_outcome_handler);
    if ending == Ending::Cancelled {
        cx.cancel_task(started);
    }
}

/// An ask sends its message in its first poll.
async fn after_first_poll<T>(future: impl Future<Output = T>, then: impl FnOnce()) -> T {
    let (mut future, mut then) = (std::pin::pin!(future), Some(then));
    std::future::poll_fn(|cx| {
        let polled = future.as_mut().poll(cx);
        if let Some(then) = then.take() {
            then();
        }
        polled
    })
    .await
}
