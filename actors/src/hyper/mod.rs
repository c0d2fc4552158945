//! HTTP/1.1 and HTTP/2 from [`hyper`], on the loops: a [`Server`] for any tower service, such as
//! an axum router or tonic's routes, a pooled [`Client`], and a reverse [`Proxy`]. None needs a
//! tokio runtime, and all run in the simulator.
//!
//! ```
//! use axum::{Router, routing::get};
//! use pinloop_actors::hyper::Server;
//!
//! let runtime = pinloop::Runtime::new()?;
//! let app = Router::new().route("/", get(async || "hello"));
//! Server::new().listen(&runtime, "127.0.0.1:0", app)?;
//! # Ok::<(), pinloop::Error>(())
//! ```

mod body;
mod client;
mod grpc;
mod proxy;
mod rt;
mod server;
mod transport;

use std::error::Error;
use std::io;
use std::pin::Pin;

pub use ::hyper;
pub use body::TimedBody;
pub use client::{Client, ClientBuilder};
pub use hyper_util;
pub use proxy::Proxy;
pub use rt::{Executor, Timer};
pub use server::{PeerInfo, Server};

type BoxError = Box<dyn Error + Send + Sync>;
type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;
/// For the types that hyper or axum require to be `Sync`.
type SyncFuture = Pin<Box<dyn Future<Output = ()> + Send + Sync>>;

/// Returns the first error of type `E` among `error` and its sources.
fn find_cause<'a, E: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a E> {
    std::iter::successors(Some(error), |&error| error.source()).find_map(<dyn Error>::downcast_ref)
}

fn is_timeout(error: &(dyn Error + 'static)) -> bool {
    find_cause::<io::Error>(error).is_some_and(|error| error.kind() == io::ErrorKind::TimedOut)
        || find_cause::<hyper::Error>(error).is_some_and(hyper::Error::is_timeout)
}
