//! Actors on pinned event loops.
//!
//! Each [`Connection`] is an [`Actor`] bound for life to one loop of a [`Runtime`]. Slow work
//! goes to a bounded pool with [`Context::offload`] and comes back as a message. Replies leave in
//! the order of their requests. When any queue fills, the socket or thread that feeds it pauses.
//!
//! | To | Start at |
//! |---|---|
//! | Serve or make connections | [`Connection`], [`Loops::listen`], [`Loops::connect`], [`codec`] |
//! | Keep state behind messages | [`Actor`], [`Loops::spawn`], [`Addr`], [`Group`] |
//! | Write, ask, offload or set a timer in a callback | [`Context`] |
//! | Await in an actor | [`Context::spawn`], [`Task`], [`task`] |
//! | Change a setting | [`Builder`], [`Limits`], [`PoolConfig`] |
//! | See what is slow | [`Loops::snapshot`], [`Loops::paused`] |
//!
//! The [`manual`] has a [guide](manual::guide) and [recipes](manual::recipes). TLS, HTTP, WebSocket,
//! NATS and more are in `pinloop-actors`.
//!
//! | Feature | Adds |
//! |---|---|
//! | `sim` | The `sim` module: a seeded simulator to test actors with |
//! | `async` | `Addr::send_async`, `Addr::ask_async`, sleeps and timeouts, for any executor |
//! | `tokio` | That, connections as a `Stream` for async libraries, and ways to use a tokio runtime |

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod actor;
mod arena;
mod buffer_pool;
pub mod codec;
mod driver;
mod error;
mod event_loop;
mod limits;
mod mail;
#[cfg(all(doc, not(doctest)))]
pub mod manual;
mod metrics;
mod net;
mod panic;
mod pool;
mod pressure;
mod runtime;
mod setters;
mod shutdown;
#[cfg(feature = "sim")]
pub mod sim;
mod span;
mod spin;
mod subscription;
mod sync;
pub mod task;

pub use actor::{
    Actor, AskId, Backlog, Context, Ended, Loops, MailSuspension, Restart, Task, TaskId, Timer,
    Watch,
};
pub use driver::{Address, SocketOptions};
pub use error::{ApplicationError, Error, Exit, Failure, Outcome, Refused};
pub use event_loop::{ActorId, DeadLetter};
pub use limits::{Capacity, Limits, Marks, SlowMember};
pub use mail::{Addr, Answers, Group, GroupConfig, GroupStats, Reply, StreamReply};
pub use metrics::{Histogram, ListenerSnapshot};
pub use net::{Below, Bind, Connect, Connection, Frame, Idle, Listen, Listener, Stage, UdpActor};
pub use net::{Extent, Passthrough, Segment};
#[cfg(feature = "tokio")]
pub use net::{MemoryCharge, ShutdownNotice, SocketProgress, Stream, StreamHandle};
#[cfg(feature = "tokio")]
pub use pool::TokioPool;
pub use pool::{Job, Order, Pool, PoolConfig};
pub use pressure::{Pause, ReadPause, Reason, Source, defer_backpressure};
pub use runtime::ShutdownSignal;
pub use runtime::{Builder, LoopSnapshot, PausedActor, PoolSnapshot, Runtime, Snapshot};
pub use shutdown::Report;
pub use socket2;
pub use subscription::{Subscription, SubscriptionError};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
