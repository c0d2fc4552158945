//! Actors across processes, against a real broker that each test starts on loopback.

#[path = "../../../tests/common/mod.rs"]
mod common;

mod connecting;
mod examples;
mod groups;
mod losses;
mod messages;
mod processes;
mod rig;
