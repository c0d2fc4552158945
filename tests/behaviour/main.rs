//! What the core does, on real threads and loopback sockets.

#[path = "../common/mod.rs"]
mod common;

mod asks;
mod backlogs;
mod backpressure;
mod closing;
mod elsewhere;
mod examples;
mod frames;
mod groups;
mod listeners;
mod loops;
mod mail;
mod manual;
mod panics;
mod pausing;
mod pool;
mod replies;
mod shutdown;
mod signals;
mod timers;
