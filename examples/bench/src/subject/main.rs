//! pinloop's programs, with default settings. The harness runs each as a child process.

#![forbid(unsafe_code)]

mod actors;
#[path = "../common/mod.rs"]
mod common;
#[cfg(not(feature = "baseline"))]
mod entities;
mod scaling;
mod servers;
mod tasks;

use anyhow::{Context, Result};
use clap::Parser;

use common::Options;
use common::Program::{self, Server, Workload};

const PROGRAMS: &[(&str, Program)] = &[
    ("echo", Server(servers::serve_echo)),
    ("offload", Server(servers::serve_offload)),
    ("ask", Server(servers::serve_ask)),
    ("chat", Server(servers::serve_chat)),
    ("udp", Server(servers::serve_udp)),
    ("relay", Server(servers::serve_relay)),
    ("file", Server(servers::serve_files)),
    ("tls", Server(servers::serve_tls)),
    ("websocket", Server(servers::serve_websocket)),
    ("http", Server(servers::serve_http)),
    ("stream", Server(servers::serve_stream)),
    ("axum", Server(servers::serve_axum)),
    ("gateway", Server(servers::serve_gateway)),
    ("mail-local", Workload(actors::send_local)),
    ("mail-cross", Workload(actors::send_across_loops)),
    ("mail-threads", Workload(actors::send_from_plain_threads)),
    ("ask-local", Workload(actors::ask_local)),
    ("ask-cross", Workload(actors::ask_across_loops)),
    ("spawn-actor", Workload(actors::spawn_actors)),
    ("actor-memory", Workload(actors::retain_actors)),
    ("timers", Workload(actors::cancel_timers)),
    ("task-spawn", Workload(tasks::spawn_tasks)),
    ("task-ask", Workload(tasks::ask_from_task)),
    ("task-offload", Workload(tasks::offload_from_tasks)),
    #[cfg(not(feature = "baseline"))]
    ("entity-message", Workload(entities::send_to_active)),
    #[cfg(not(feature = "baseline"))]
    ("entity-cycle", Workload(entities::cycle_entities)),
    #[cfg(not(feature = "baseline"))]
    ("entity-memory", Workload(entities::retain_entities)),
    ("scale-spawn", Workload(scaling::spawn_actors)),
    ("scale-publish", Workload(scaling::publish_lines)),
    ("scale-fan-in", Workload(scaling::send_to_one_actor)),
    ("scale-jobs", Workload(scaling::offload_jobs)),
];

fn main() -> Result<()> {
    let options = Options::parse();
    let entry = PROGRAMS.iter().find(|(name, _)| *name == options.program);
    let (_, program) = entry.with_context(|| format!("no program `{}`", options.program))?;
    program.run(&options)
}
