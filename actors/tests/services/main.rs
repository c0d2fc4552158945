//! The ready-made actors: names, supervision, rate shaping and figures.

#[path = "../../../tests/common/mod.rs"]
mod common;

mod prometheus;
mod registry;
mod supervision;
mod throttle;
