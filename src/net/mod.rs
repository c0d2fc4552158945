//! Actors with sockets: connections, listeners and UDP.

mod acceptor;
mod admission;
mod connect;
mod connection;
mod context;
mod extent;
mod intake;
mod link;
mod listen;
mod permit;
mod segment;
mod stage;
#[cfg(feature = "tokio")]
mod stream;
mod task_writes;
mod transport;
mod udp;

pub use connect::Connect;
pub use connection::{Connection, Frame, Idle};
pub use extent::Extent;
pub use listen::{Listen, Listener};
pub use segment::{Passthrough, Segment};
pub use stage::{Below, Stage};
#[cfg(feature = "tokio")]
pub use stream::{MemoryCharge, ShutdownNotice, SocketProgress, Stream, StreamHandle};
pub use udp::{Bind, UdpActor};
