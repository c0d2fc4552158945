//! `RemoteReply`, which lets a message that is sent to another process be answered.
//!
//! serde gives a field no context, so a thread-local says which message is being encoded or
//! decoded. Encoding leaves the real `Reply` in this process, to wait for the answer.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use pinloop::{Failure, Outcome, Reply};
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

use super::stream::Upstream;
use super::wire::{self, AskId};

/// A [`Reply`] that can be part of a message to another process. Make one with `reply.into()`.
///
/// It works as well when the message stays in its process, or is passed on to a third.
/// Dropping it answers [`Failure::Unanswered`].
///
/// ```
/// use pinloop_actors::nats::RemoteReply;
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// enum Counter {
///     Add(u64),
///     Get(RemoteReply<u64>),
/// }
/// ```
pub struct RemoteReply<T>(Cell<Option<Asker<T>>>);

/// Takes the encoded answer to an ask that has left, or the reason that there is none.
pub(super) type Waiter = Box<dyn FnOnce(Outcome<&[u8]>) + Send>;

enum Asker<T> {
    Near(Reply<T>),
    Far(Arc<Upstream>, AskId),
}

thread_local! {
    static ENCODING: RefCell<Option<Vec<Waiter>>> = const { RefCell::new(None) };
    static DECODING: RefCell<Option<(Arc<Upstream>, u64)>> = const { RefCell::new(None) };
}

impl<T: Serialize + Send + 'static> RemoteReply<T> {
    /// Answers. It never waits. If the value is too large for the broker, the asker is told so.
    pub fn send(self, value: T) {
        match self.0.take() {
            Some(Asker::Near(reply)) => reply.send(value),
            Some(Asker::Far(upstream, ask)) => {
                let mut body = Vec::new();
                let encoded = contain::<T, _>("encode", || wire::encode(&value, &mut body))
                    .and_then(|()| upstream.broker.check_size(body.len()))
                    .map_err(|cause| Failure::Unavailable(format!("the answer: {cause}").into()));
                upstream.answer(ask, encoded.map(|()| &*body));
            }
            None => {}
        }
    }

    /// Passes on a failure, such as that of a request made on the asker's behalf.
    pub fn fail(self, failure: Failure) {
        match self.0.take() {
            Some(Asker::Near(reply)) => reply.fail(failure),
            Some(Asker::Far(upstream, ask)) => upstream.answer(ask, Err(failure)),
            None => {}
        }
    }
}

impl<T> From<Reply<T>> for RemoteReply<T> {
    fn from(reply: Reply<T>) -> Self {
        Self(Cell::new(Some(Asker::Near(reply))))
    }
}

impl<T> Drop for RemoteReply<T> {
    fn drop(&mut self) {
        // If the rest of its message cannot be decoded, the asker is told that instead.
        if let Some(Asker::Far(upstream, ask)) = self.0.take()
            && DECODING.try_with(|decoding| decoding.borrow().is_none()).unwrap_or(true)
        {
            upstream.answer(ask, Err(Failure::Unanswered));
        }
    }
}

impl<T> fmt::Debug for RemoteReply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteReply").finish_non_exhaustive()
    }
}

impl<T: Serialize + DeserializeOwned + Send + 'static> Serialize for RemoteReply<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let index = ENCODING.with_borrow_mut(|waiters| {
            let (waiters, reply) = (waiters.as_mut()?, Self(Cell::new(self.0.take())));
            waiters.push(Box::new(move |answer| {
                let decode = |bytes| {
                    contain::<T, _>("decode", || wire::decode(bytes))
                        .map_err(|cause| Failure::Unavailable(cause.into()))
                };
                match answer.and_then(decode) {
                    Ok(value) => reply.send(value),
                    Err(failure) => reply.fail(failure),
                }
            }));
            Some(waiters.len() as u32 - 1)
        });
        serializer.serialize_u32(index.ok_or_else(|| ser::Error::custom(MISPLACED))?)
    }
}

impl<'de, T> Deserialize<'de> for RemoteReply<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let index = u32::deserialize(deserializer)?;
        let (upstream, message) =
            DECODING.with_borrow(Clone::clone).ok_or_else(|| de::Error::custom(MISPLACED))?;
        Ok(Self(Cell::new(Some(Asker::Far(upstream, (message, index))))))
    }
}

const MISPLACED: &str = "a RemoteReply can only be part of a message to an imported actor";

/// Appends a message to `output`. Returns its reply handles even if that fails.
pub(super) fn encode<M: Serialize>(
    message: &M,
    output: &mut Vec<u8>,
) -> (Result<(), String>, Vec<Waiter>) {
    ENCODING.replace(Some(Vec::new()));
    let encoded = contain::<M, _>("encode", || wire::encode(message, output));
    (encoded, ENCODING.take().unwrap_or_default())
}

/// Decodes the message that has this number. Its reply handles answer through `upstream`.
pub(super) fn decode<M: DeserializeOwned>(
    bytes: &[u8],
    number: u64,
    upstream: &Arc<Upstream>,
) -> Result<M, String> {
    DECODING.replace(Some((upstream.clone(), number)));
    let decoded = contain::<M, _>("decode", || wire::decode(bytes));
    DECODING.take();
    decoded
}

/// A panic in a type's serde code costs that value alone.
fn contain<T, R>(verb: &str, work: impl FnOnce() -> Result<R, String>) -> Result<R, String> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(wire::cannot::<T>(verb, "it panicked")))
}
