//! Shutdown: it goes from the outside in, and keeps an account of what it loses.
//!
//! | File | Job |
//! |---|---|
//! | `coordinator.rs` | Owns the phases and their deadlines, and polls the loops |
//! | `order.rs` | The order in which plain actors stop |
//! | `loop_state.rs` | What one loop knows: the phase, whose turn it is, and who may block it |
//! | `actors.rs` | What each phase asks of an actor, and whether that blocks it |
//! | `account.rs` | The gate for outside senders, the losses, and the [`Report`] |
//!
//! When a client has had its answers is decided by its link, since `Listener::drain` needs that too.

mod account;
mod actors;
mod coordinator;
mod loop_state;
mod order;

pub(crate) use account::Account;
pub use account::Report;
pub(crate) use coordinator::ShutdownCoordinator;
pub(crate) use loop_state::{LoopShutdown, poll_loop};
pub(crate) use order::get_spawn_epoch;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    #[default]
    Running,
    /// Listeners close, every actor is told, and accepted work finishes.
    Drain,
    /// Each client closes when it has had its answers.
    CloseClients,
    /// Clients that do not read are reset.
    ResetStalledClients,
    /// All other clients are reset, and what their `stopped` begins finishes.
    ResetClients,
    /// Plain actors stop, in steps.
    StopActors,
    /// Outbound connections close, and the pools finish.
    CloseOutbound,
    /// Whatever is left ends at once.
    Exit,
}
