//! The ready-made codecs and stages, and what carries bytes: files and the relay.

#[path = "../../../tests/common/mod.rs"]
mod common;

mod codecs;
mod endings;
mod files;
mod http_requests;
mod proxy;
mod proxy_protocol;
mod tls;
mod tokio_codecs;
mod websocket_sessions;
mod websocket_tunnel;
