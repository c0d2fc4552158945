//! When a socket is read. Connections, listeners and UDP sockets all follow this rule.

use std::os::fd::RawFd;

use crate::actor::{Actor, Lifecycle, State};
use crate::event_loop::{Event, Identity, LoopLocal, Wake};

#[derive(Default)]
pub(super) struct Intake {
    /// The socket may have input. Events are edges, so this holds until a read finds none.
    pub readable: bool,
    /// It is in the loop's list of sockets to read.
    pub listed: bool,
    /// Its origin will send `Wake::Socket` when it resumes.
    pub waiting: bool,
}

impl Intake {
    /// Follows the events of a socket that is there from the start.
    pub fn advance<A: Actor>(
        &mut self,
        event: Option<Event>,
        socket: RawFd,
        state: &mut State<A>,
        local: &mut LoopLocal,
    ) {
        match event {
            Some(Event::Ready(ready)) => self.readable |= ready.readable,
            Some(Event::Read) => self.listed = false,
            Some(Event::Wake(Wake::Socket)) => self.waiting = false,
            _ => {}
        }
        if (state.lifecycle() == Lifecycle::Opening || matches!(event, Some(Event::Register)))
            && let Err(error) = local.register(socket, state.identity().key)
        {
            tracing::error!(actor = %state.identity(), %error, "cannot poll a socket");
            state.end(error);
        }
    }

    /// Whether the input is paused. If so, the socket is woken when that ends.
    #[inline]
    pub fn is_paused(&mut self, identity: &Identity) -> bool {
        let origin = identity.origin();
        if origin.is_paused() && !self.waiting {
            self.waiting = identity.wake_on_resume(origin, Wake::Socket);
        }
        self.waiting
    }

    /// Asks for an `Event::Read`.
    #[inline]
    pub fn list(&mut self, identity: &Identity, local: &mut LoopLocal) {
        if !std::mem::replace(&mut self.listed, true) {
            local.readable.push_back(identity.key);
        }
    }
}
