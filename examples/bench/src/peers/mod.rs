//! The programs that pinloop is compared with.

mod actix_actors;
mod external;
mod lines;
mod mio_echo;
mod stakker_actors;
mod tokio_actors;
mod tokio_chat;
mod tokio_echo;
mod tokio_entities;
mod tokio_http;
mod tokio_offload;
mod tokio_protocols;
mod tokio_udp;

use std::io;
use std::net::TcpListener;

use anyhow::Result;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};

use crate::common::Program::{self, Server, Workload};
use crate::common::WORKER_COUNT;
use crate::common::server::{LISTEN_ADDRESS, print_address};

pub const NETTY: &str = "Netty";

/// The peer's name, the name of pinloop's equivalent program, and the peer's implementation.
pub const PEERS: &[(&str, &str, Program)] = &[
    ("mio", "echo", Server(mio_echo::serve_echo)),
    ("tokio", "echo", Server(tokio_echo::serve_echo)),
    ("tokio", "offload", Server(tokio_offload::serve_offload)),
    ("tokio", "ask", Server(tokio_offload::serve_ask)),
    ("tokio", "chat", Server(tokio_chat::serve_chat)),
    ("tokio", "udp", Server(tokio_udp::serve_single)),
    ("quinn-udp", "udp", Server(tokio_udp::serve_batched)),
    ("tokio", "relay", Server(tokio_protocols::serve_relay)),
    ("tokio", "file", Server(tokio_protocols::serve_files)),
    ("tokio-rustls", "tls", Server(tokio_protocols::serve_tls)),
    ("tokio-tungstenite", "websocket", Server(tokio_protocols::serve_websocket)),
    ("hyper", "http", Server(tokio_http::serve_http)),
    ("tokio", "stream", Server(tokio_echo::serve_stream)),
    ("tokio", "axum", Server(tokio_http::serve_axum)),
    ("tokio", "gateway", Server(tokio_http::serve_gateway)),
    (NETTY, "echo", Server(external::exec_netty)),
    (NETTY, "offload", Server(external::exec_netty)),
    (NETTY, "chat", Server(external::exec_netty)),
    ("haproxy", "relay", Server(external::exec_haproxy)),
    ("nginx", "file", Server(external::exec_nginx_files)),
    ("nginx", "gateway", Server(external::exec_nginx_gateway)),
    ("tokio", "mail-local", Workload(tokio_actors::send_local)),
    ("tokio", "mail-cross", Workload(tokio_actors::send_across_loops)),
    ("tokio", "mail-threads", Workload(tokio_actors::send_from_plain_threads)),
    ("tokio", "ask-local", Workload(tokio_actors::ask_local)),
    ("tokio", "ask-cross", Workload(tokio_actors::ask_across_loops)),
    ("tokio", "spawn-actor", Workload(tokio_actors::spawn_actors)),
    ("tokio", "actor-memory", Workload(tokio_actors::retain_actors)),
    ("tokio", "timers", Workload(tokio_actors::cancel_timers)),
    ("tokio", "task-spawn", Workload(tokio_actors::spawn_tasks)),
    ("tokio", "task-ask", Workload(tokio_actors::ask_local)),
    ("tokio", "task-offload", Workload(tokio_actors::offload_from_tasks)),
    ("tokio", "entity-message", Workload(tokio_entities::send_to_active)),
    ("tokio", "entity-cycle", Workload(tokio_entities::cycle_entities)),
    ("tokio", "entity-memory", Workload(tokio_entities::retain_entities)),
    ("actix", "mail-local", Workload(actix_actors::send_local)),
    ("actix", "mail-cross", Workload(actix_actors::send_across_loops)),
    ("actix", "mail-threads", Workload(actix_actors::send_from_plain_threads)),
    ("actix", "ask-local", Workload(actix_actors::ask_local)),
    ("actix", "ask-cross", Workload(actix_actors::ask_across_loops)),
    ("actix", "spawn-actor", Workload(actix_actors::spawn_actors)),
    ("actix", "actor-memory", Workload(actix_actors::retain_actors)),
    ("stakker", "mail-local", Workload(stakker_actors::send_local)),
];

fn bind_listener() -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
    // Accepted sockets inherit this, which saves a system call each.
    socket.set_tcp_nodelay(true)?;
    socket.bind(&LISTEN_ADDRESS.into())?;
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

/// Returns a builder without timers, which cost a little even when none is set.
fn configure_tokio() -> Builder {
    let mut builder = Builder::new_current_thread();
    builder.enable_io().max_blocking_threads(WORKER_COUNT);
    builder
}

/// Runs `session` as a task for each connection.
fn serve_tokio<F>(session: impl Fn(TcpStream) -> F) -> Result<()>
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    serve_on_runtime(configure_tokio().build()?, session)
}

fn serve_on_runtime<F>(runtime: Runtime, session: impl Fn(TcpStream) -> F) -> Result<()>
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    runtime.block_on(async {
        let listener = tokio::net::TcpListener::from_std(bind_listener()?)?;
        print_address(listener.local_addr()?);
        loop {
            tokio::spawn(session(listener.accept().await?.0));
        }
    })
}
