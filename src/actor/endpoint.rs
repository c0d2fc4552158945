//! What an actor is attached to: nothing, or a socket of some kind.

use std::any::Any;

use super::{Actor, Lifecycle, State, Step};
use crate::event_loop::{Event, Identity, LoopLocal};

/// A request's place in a connection's order of replies.
pub(crate) type ReplySlot = u32;

/// The part of an endpoint that a context can reach. Socket methods downcast it.
pub(crate) trait Io: Any {
    /// A request begins. Keeps the place of the work in hand open, if it has one.
    fn hold_slot(&mut self) -> Option<ReplySlot> {
        None
    }

    /// An outcome is about to be handled.
    fn enter_slot(&mut self, _slot: Option<ReplySlot>) {}

    /// The bytes that have been written and not sent.
    fn output_level(&self) -> usize {
        0
    }

    /// That outcome has been handled.
    fn leave_slot(&mut self, _local: &mut LoopLocal) {}

    /// A shutdown or a drain has begun. Returns false if it knew already.
    fn shutting_down(&mut self, _closes_itself: bool) -> bool {
        true
    }
}

pub(crate) trait Endpoint<A: Actor>: Io {
    /// Whether it has a socket, which has to be looked after even when only mail has come.
    const READS: bool;
    /// Called once, when the actor has been built.
    fn attach(&mut self, _state: &mut State<A>, _local: &mut LoopLocal) {}

    /// Moves the life on. Called after every event, with `event` if it concerns the socket.
    fn advance(
        &mut self,
        event: Option<Event>,
        actor: &mut A,
        state: &mut State<A>,
        local: &mut LoopLocal,
    );

    /// Whether it has read input that it will deliver.
    fn has_input(&self, _identity: &Identity) -> bool {
        false
    }

    /// Whether it has output that the peer has yet to get.
    fn has_output(&self) -> bool {
        false
    }

    /// Whether that output waits for the peer.
    fn is_blocked(&self) -> bool {
        false
    }

    /// Called after `stopped`, to give back what it has from the loop.
    fn release(&mut self, _state: &State<A>, _local: &mut LoopLocal) {}

    /// Called after `release`, if the actor lives on for a task that `stopped` began.
    fn close_socket(&mut self) {}
}

/// The endpoint of a plain actor.
pub(super) struct Detached;

impl Io for Detached {}

impl<A: Actor> Endpoint<A> for Detached {
    const READS: bool = false;

    #[inline]
    fn advance(
        &mut self,
        _: Option<Event>,
        actor: &mut A,
        state: &mut State<A>,
        local: &mut LoopLocal,
    ) {
        if state.lifecycle() == Lifecycle::Opening {
            state.start(actor, self, local);
        }
        if state.lifecycle() > Lifecycle::Running {
            state.step(Step::End);
        }
    }
}
