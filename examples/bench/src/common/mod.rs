//! What both binaries share: the child process's command line, and the work that contenders do.

pub mod entities;
pub mod server;
pub mod workload;

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

/// The number of pool threads of every contender.
pub const WORKER_COUNT: usize = 2;

/// The command line of a child process.
#[derive(clap::Parser)]
pub struct Options {
    /// The name of the program to run
    pub program: String,
    /// The number of loops, for the programs of the scaling rows
    #[arg(long, default_value_t = 1)]
    pub loops: usize,
    /// The directory with the certificate and the files to serve
    #[arg(long, default_value = ".")]
    pub directory: PathBuf,
    /// The address that a proxy forwards to
    #[arg(long)]
    upstream: Option<SocketAddr>,
}

impl Options {
    pub fn get_upstream(&self) -> Result<SocketAddr> {
        self.upstream.with_context(|| format!("`{}` requires --upstream", self.program))
    }
}

#[derive(Clone, Copy)]
pub enum Program {
    /// Prints `listening on ADDR`, and serves until it is killed.
    Server(fn(&Options) -> Result<()>),
    /// Does the given number of operations, a multiple of 400, on each call.
    Workload(fn(&Options, u64) -> Result<workload::Measurement>),
}

impl Program {
    pub fn run(self, options: &Options) -> Result<()> {
        // No child outlives a harness that is killed.
        set_pdeathsig(Signal::SIGKILL)?;
        match self {
            Self::Server(serve) => serve(options),
            Self::Workload(run_slice) => {
                println!("ready");
                for line in std::io::stdin().lines() {
                    println!("{}", run_slice(options, line?.parse()?)?);
                }
                Ok(())
            }
        }
    }
}

/// Returns a field of a `/proc` file that is given in kB, in bytes.
pub fn read_memory_field(path: &str, field: &str) -> Result<f64> {
    let text = fs::read_to_string(path)?;
    let kib = text.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
    Ok(kib.with_context(|| format!("{path} has no `{field}`"))?.trim().parse::<f64>()? * 1024.0)
}

/// `smaps_rollup` is exact, unlike the counters behind `status` and `statm`.
pub fn read_resident_bytes(pid: u32) -> Result<f64> {
    read_memory_field(&format!("/proc/{pid}/smaps_rollup"), "Rss:")
}
