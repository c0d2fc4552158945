//! Answering a stream from the pool.

use super::{Actor, Context, Task, TaskId};
use crate::error::Outcome;
use crate::mail::StreamReply;

impl<A: Actor> Context<'_, A> {
    /// Answers with the items of an iterator that may block, such as a file's lines.
    ///
    /// Each job on the runtime's pool takes only as many as there is credit for, so no worker
    /// waits for a slow asker. A background task starts the jobs, so that asker holds no room
    /// among this actor's requests either. A panic fails the stream, and spares the actor.
    pub fn answer_from<T: Send + 'static>(
        &mut self,
        mut reply: StreamReply<T>,
        items: impl IntoIterator<Item = T, IntoIter: Send + 'static>,
    ) -> TaskId {
        let items = items.into_iter();
        self.spawn_background(async move |me| {
            match feed(&me, &mut reply, items).await {
                Ok(()) => reply.finish(),
                Err(failure) => reply.fail(failure),
            }
            Ok(())
        })
    }
}

async fn feed<A: Actor, T: Send + 'static>(
    me: &Task<A>,
    reply: &mut StreamReply<T>,
    items: impl Iterator<Item = T> + Send + 'static,
) -> Outcome<()> {
    let mut rest = Some(items);
    while let Some(mut items) = rest {
        let (credit, channel) = (reply.ready().await?, reply.channel());
        let batch = move || {
            (0..credit).try_for_each(|_| channel.push(items.next()?).ok())?;
            Some(items)
        };
        rest = me.offload(batch).await?;
    }
    Ok(())
}
