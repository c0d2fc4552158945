//! Writing from a connection's task.

use super::Connection;
use crate::actor::Task;
use crate::codec::Encode;
use crate::error::Outcome;

impl<C: Connection> Task<C> {
    /// Writes one frame as part of the task's reply. If that leaves the output full, it waits
    /// until the frame has reached the kernel, so a long answer needs little memory.
    ///
    /// If the peer has gone, it fails with [`Failure::Closed`](crate::Failure::Closed).
    pub async fn write<T: 'static>(&self, item: T) -> Outcome<()>
    where
        C::Codec: Encode<T>,
    {
        let request = self.get_request();
        let written = self.call(true, move |_, cx, result| {
            cx.write(item);
            if cx.is_writable() {
                return result.send(Ok(()));
            }
            cx.set_awaits_peer(request, true);
            // Not until `writable`: later replies may fill the output, and wait for this one.
            cx.when_flushed(move |_, flushed, cx| {
                cx.set_awaits_peer(request, false);
                result.send(flushed);
            });
        });
        written.await?
    }
}
