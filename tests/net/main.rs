//! Connections, codecs, stages, listeners and sockets.

#[path = "../common/mod.rs"]
mod common;

mod codec_duties;
mod codecs;
mod datagrams;
mod drivers;
mod gathered_frames;
mod listener_figures;
mod long_writes;
mod many_loops;
mod segments;
mod sockets;
mod stages;
mod transports;
