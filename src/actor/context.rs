//! What a callback can do.

use std::any::Any;
use std::fmt;
use std::time::Instant;

use super::{Actor, Io, Loops, State, System};
use crate::error::{Exit, Failure};
use crate::event_loop::{LoopLocal, Wake};
use crate::limits::Limits;
use crate::mail::{Addr, fail_dropped_with};
use crate::pressure::{Origin, thread_context};

/// An actor's view of its runtime during a callback: its address, timers, jobs and asks, and for
/// a [`Connection`](crate::Connection) its socket.
///
/// ```
/// use std::time::Duration;
/// use pinloop::{Actor, Addr, Context, Exit, Outcome, Reply};
///
/// /// Saves a sensor's reading each second, until the sensor ends.
/// struct Recorder(Addr<Reply<f64>>);
///
/// enum Event {
///     Tick,
///     SensorEnded(Exit),
/// }
///
/// impl Actor for Recorder {
///     type Message = Event;
///
///     fn started(&mut self, cx: &mut Context<Self>) {
///         cx.every(Duration::from_secs(1), || Event::Tick).expect("the period is not zero");
///         cx.watch(&self.0, Event::SensorEnded);
///     }
///
///     fn message(&mut self, event: Event, cx: &mut Context<Self>) {
///         match event {
///             Event::Tick => cx.ask_then(&self.0, Duration::from_secs(1), |reply| reply, Self::save),
///             Event::SensorEnded(_) => cx.stop(),
///         }
///     }
/// }
///
/// impl Recorder {
///     fn save(&mut self, reading: Outcome<f64>, cx: &mut Context<Self>) {
///         let write = move || std::fs::write("reading", format!("{reading:?}"));
///         cx.offload_then(write, |_, saved, _| println!("{saved:?}"));
///     }
/// }
/// ```
pub struct Context<'a, A: Actor> {
    pub(crate) state: &'a mut State<A>,
    pub(crate) local: &'a mut LoopLocal,
    pub(crate) io: &'a mut dyn Io,
}

impl<A: Actor> Context<'_, A> {
    /// This actor's address.
    pub fn addr(&self) -> Addr<A::Message> {
        Addr::new(self.state.mail.mailbox.clone())
    }

    /// The time. Use this and not [`Instant::now`], so that the simulator can set it.
    pub fn now(&self) -> Instant {
        self.local.shared.clock().instant()
    }

    /// The runtime's loops, to spawn on.
    pub fn loops(&self) -> Loops {
        System::of(self.local).loops()
    }

    /// This actor's own loop, to spawn beside it.
    #[doc(alias = "current_loop")]
    pub fn here(&self) -> Loops {
        self.loops().only(&self.local.shared).expect("an actor's loop is in its runtime")
    }

    /// The position of this actor's loop in [`Loops::each`], among the main loops or the extra
    /// ones that it belongs to. With a shard for each loop, it is the index of the local one.
    pub fn loop_index(&self) -> usize {
        self.local.shared.index
    }

    /// This actor's limits. Those that it spawns get the runtime's, unless it passes these to
    /// [`Loops::with_limits`].
    pub fn limits(&self) -> Limits {
        *self.state.identity().limits
    }

    /// Ends the actor after this callback, and makes its queued mail dead letters.
    /// A connection [closes](Self::close) gracefully instead.
    pub fn stop(&mut self) {
        self.state.stop(Exit::Stopped);
    }

    /// Ends the actor after this callback, with [`Exit::Aborted`]. A connection discards what it
    /// has not sent, and resets a TCP peer. The peer of a Unix socket sees a clean end.
    pub fn abort(&mut self) {
        self.state.end(Exit::Aborted);
    }

    /// Like [`abort`](Self::abort), with [`Exit::AbortedFor`] and a reason that logs, watchers
    /// and a listener's figures show. The peer is not told it.
    pub fn abort_for(&mut self, reason: &'static str) {
        self.state.end(Exit::AbortedFor(reason));
    }

    /// Makes `message` a dead letter of this actor, and fails every [`Reply`](crate::Reply) in it with
    /// `reason`. During a shutdown it counts as lost. For mail that the actor has kept for later.
    pub fn reject(&mut self, message: impl Any + Send, reason: Failure) {
        let identity = self.state.identity();
        identity.record_lost(1);
        fail_dropped_with(reason, || identity.dead_letter(Box::new(message)));
    }

    /// Whether the work in hand has filled a queue, so that producing more should wait.
    /// After a yes, [`Actor::resumed`] is called when there is room.
    ///
    /// Only an actor that produces by itself need ask. Input from sockets and threads is held
    /// back for it.
    #[inline]
    pub fn is_paused(&mut self) -> bool {
        // Two calls, so that the first is small enough to inline.
        thread_context::in_callback(|send| send.origin.is_paused())
            && thread_context::in_callback(|send| {
                self.state.identity().wake_on_resume(send.origin, Wake::Resumed)
            })
    }

    /// Makes all that this actor sends from now on [shared traffic](crate::manual::backpressure). A
    /// client that stops reading then falls behind and is evicted, instead of pausing the origin.
    ///
    /// Call it in an actor that routes each message to one of many clients, such as a multiplexed
    /// upstream. A publish, and a callback that sends to several clients, are shared anyway.
    #[doc(alias("slow_consumer", "multiplex"))]
    pub fn declare_shared(&mut self) {
        self.state.identity().origins().for_each(Origin::declare_shared);
        self.state.mail.set_origin(self.state.mail.origin.clone());
        thread_context::set_origin(thread_context::with(|send| send.origin.to_shared()));
    }

    /// Whether the runtime has begun to shut down. An actor that keeps sending itself mail should
    /// stop doing so, or it holds each step of the shutdown until its deadline.
    pub fn is_shutting_down(&self) -> bool {
        self.local.shared.shutdown.has_begun()
    }
}

impl<A: Actor> fmt::Debug for Context<'_, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({})", self.state.identity())
    }
}
