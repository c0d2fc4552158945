//! Serves one exported actor: answers the nodes that look for its name, and keeps each sender's
//! messages apart, so that one can be paused without the others.

use std::sync::Arc;

use ahash::AHashMap;
use async_nats::{Message, Subject};
use futures_util::{Stream, StreamExt};
use pinloop::{Addr, Refused};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::JoinHandle;

use super::EventKind;
use super::broker::Broker;
use super::stream::{self, Arrival};
use super::wire::{self, Frame};

/// Where the messages for a name go.
pub trait Target: Clone + Send + Sync + 'static {
    type Message: DeserializeOwned + Send;

    fn deliver(&self, message: Self::Message) -> Result<(), Refused<Self::Message>>;
    fn is_closed(&self) -> bool;
    fn gap(&self, _missed: u64) {}
    fn evict(&self) {}
}

struct Sender {
    inbox: Subject,
    /// Its stream takes these at once, even while the target is full.
    arrivals: UnboundedSender<Arrival>,
    task: JoinHandle<()>,
}

/// Runs until the target has ended. `own` is the subject that only this export has.
pub async fn serve(
    broker: Arc<Broker>,
    name: Arc<str>,
    own: Subject,
    mut frames: impl Stream<Item = Message> + Unpin,
    target: impl Target,
) {
    let (mut senders, mut beats) = (AHashMap::<u64, Sender>::new(), broker.heartbeat());
    loop {
        let message = tokio::select! {
            message = frames.next() => message,
            _ = beats.tick() => {
                senders.retain(|_, sender| !sender.task.is_finished());
                if target.is_closed() { return } else { continue }
            }
        };
        let Some(Message { reply, payload, .. }) = message else { return };
        let opened = wire::open(&payload).inspect_err(|cause| {
            broker.report(&name, EventKind::Undecodable(cause.as_str().into()))
        });
        let Some(inbox) = reply else { continue };
        let (id, start, arrival) = match opened {
            Ok((Frame::Data { sender, confirmed, first, count }, body)) => {
                (sender, Some(confirmed), Arrival { first, count, body, farewell: None })
            }
            Ok((Frame::Close { sender, next, why }, body)) => {
                (sender, None, Arrival { first: next, count: 0, body, farewell: Some(why) })
            }
            // From the answer, a sender of another version learns what is wrong.
            Ok((Frame::Open, _)) | Err(_) if !target.is_closed() => {
                broker.post(&inbox, None, &Frame::Hello { subject: own.to_string() }, &[]);
                continue;
            }
            _ => continue,
        };
        let is_current = |sender: &Sender| sender.inbox == inbox && !sender.arrivals.is_closed();
        if !senders.get(&id).is_some_and(is_current) {
            let Some(start) = start else { continue };
            let (arrivals, queue) = unbounded_channel();
            let stream = stream::run(
                broker.clone(),
                name.clone(),
                inbox.clone(),
                start,
                queue,
                target.clone(),
            );
            // Without its channel, the sender's earlier stream hands over what it has and ends.
            let earlier = senders.remove(&id).map(|sender| sender.task);
            let task = broker.spawn(async move {
                if let Some(earlier) = earlier {
                    let _ = earlier.await;
                }
                stream.await;
            });
            senders.insert(id, Sender { inbox, arrivals, task });
        }
        let _ = senders[&id].arrivals.send(arrival);
    }
}

impl<M: DeserializeOwned + Send + 'static> Target for Addr<M> {
    type Message = M;

    fn deliver(&self, message: M) -> Result<(), Refused<M>> {
        self.send(message)
    }

    fn is_closed(&self) -> bool {
        Addr::is_closed(self)
    }
}
