#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod codec;
pub mod entities;
pub mod file;
#[cfg(feature = "http")]
pub mod http;
#[cfg(feature = "hyper")]
pub mod hyper;
pub mod log;
#[cfg(doctest)]
#[path = "../../src/manual/mod.rs"]
mod manual;
#[cfg(feature = "nats")]
pub mod nats;
pub mod prometheus;
#[cfg(feature = "proxy-protocol")]
pub mod proxy_protocol;
pub mod registry;
pub mod relay;
pub mod supervise;
pub mod throttle;
#[cfg(feature = "tls")]
pub mod tls;
#[cfg(feature = "websocket")]
pub mod websocket;
