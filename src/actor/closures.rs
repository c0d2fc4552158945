//! Each loop's own actor, whose messages are closures. So closures and spawns have the same
//! order, bounds and accounting as any other mail.

use std::time::Duration;

use super::{Actor, Context};
use crate::event_loop::{Callback, LoopLocal};
use crate::panic;
use crate::pressure::thread_context;

pub(crate) struct Closures;

pub(crate) enum Closure {
    Now(Box<dyn FnOnce(&mut LoopLocal) + Send>),
    After(Duration, Box<dyn FnOnce() + Send>),
    Last(Box<dyn FnOnce() + Send>),
}

impl Actor for Closures {
    type Message = Closure;

    fn message(&mut self, closure: Closure, cx: &mut Context<Self>) {
        match closure {
            Closure::Now(closure) => {
                panic::log("a closure", || closure(cx.local));
                // A spawn has run the callbacks of another actor.
                cx.state.announce(Callback::Message, cx.local);
            }
            Closure::After(delay, closure) => {
                cx.after(delay, Closure::Now(Box::new(|_| closure())));
            }
            Closure::Last(closure) => {
                let (origin, weight) =
                    thread_context::with(|send| (send.origin.clone(), send.weight));
                cx.local.last_closures.push(Box::new(move || {
                    thread_context::enter(&origin, weight);
                    closure();
                }));
            }
        }
    }
}
