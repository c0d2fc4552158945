//! Measures pinloop beside its peers. Requires Linux and two CPUs.

#![forbid(unsafe_code)]

mod build;
mod common;
mod load;
mod peers;
mod process;
mod report;
mod rows;
mod run;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use peers::PEERS;
use report::Outcome;
use rows::{Row, TABLES};

/// Measures pinloop beside its peers, and prints Markdown tables.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Args {
    /// The rows to run. A trailing `*` matches any suffix [default: all]
    rows: Vec<String>,
    /// List the rows instead of running them
    #[arg(long)]
    list: bool,
    /// The number of rounds. Memory and latency rows have a lower maximum. 0 only builds
    #[arg(long, value_name = "N", default_value_t = 40)]
    rounds: usize,
    /// Run only these peers, or `none` [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    peers: Option<Vec<String>>,
    /// Also run another checkout of pinloop, or a `subject` binary that was built from one
    #[arg(long, value_name = "PATH")]
    baseline: Option<PathBuf>,
    /// Measure this `subject` binary instead of building one from this checkout
    #[arg(long, value_name = "BINARY")]
    subject: Option<PathBuf>,
    /// The Cargo profile for pinloop's programs: `release`, or `quick` without LTO
    #[arg(long, value_name = "NAME", default_value = "release")]
    profile: String,
    /// Unmeasured load for a new JVM, whose compiler shares the server's CPU
    #[arg(long, value_name = "SECONDS", default_value_t = 8)]
    jvm_warm_up: u64,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Run one peer's program, as the harness does in a child process
    Peer {
        name: String,
        #[command(flatten)]
        options: common::Options,
    },
}

fn main() -> Result<()> {
    let args = Args::parse();
    let Some(Command::Peer { name, options }) = &args.command else { return run_rows(args) };
    let entry = PEERS.iter().find(|(peer, program, _)| peer == name && *program == options.program);
    let (.., program) = entry.with_context(|| format!("{name} has no `{}`", options.program))?;
    program.run(options)
}

fn run_rows(args: Args) -> Result<()> {
    let all_rows = || TABLES.iter().flat_map(|(_, rows)| *rows);
    for pattern in &args.rows {
        ensure!(all_rows().any(|row| row.matches(pattern)), "no row is `{pattern}`; see --list");
    }
    for name in args.peers.iter().flatten().filter(|name| *name != "none") {
        ensure!(
            PEERS.iter().any(|(peer, ..)| peer.eq_ignore_ascii_case(name)),
            "no peer is `{name}`"
        );
    }
    let is_selected =
        |row: &&Row| args.rows.is_empty() || args.rows.iter().any(|pattern| row.matches(pattern));
    if args.list {
        for row in all_rows().filter(is_selected) {
            println!("{:20} {}", row.name, row.description);
        }
        return Ok(());
    }

    let directory = tempfile::tempdir()?;
    let config = build_config(&args, directory.path().into())?;
    let mut failed_rows = Vec::new();
    for (title, rows) in TABLES {
        let rows: Vec<&Row> = rows.iter().filter(is_selected).collect();
        if rows.is_empty() || config.rounds == 0 {
            continue;
        }
        println!("### {title}\n\n{}", report::TABLE_HEADER);
        for row in rows {
            let outcomes = run::run_row(row, &config).unwrap_or_else(|error| {
                eprintln!("{}: {error:#}", row.name);
                vec![(run::SUBJECT, Outcome::Failed)]
            });
            report::print_row(row, &outcomes);
            if outcomes.iter().any(|(_, outcome)| matches!(outcome, Outcome::Failed)) {
                failed_rows.push(row.name);
            }
        }
        println!();
    }
    ensure!(failed_rows.is_empty(), "a contender failed in: {}", failed_rows.join(", "));
    Ok(())
}

fn build_config(args: &Args, directory: PathBuf) -> Result<run::Config> {
    let cpus = process::list_cpus()?;
    ensure!(cpus.len() >= 2, "the server and the load generator each need a CPU");
    // Children inherit the limit, and the usual 1,024 is too low for either side.
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;
    let subject = match &args.subject {
        Some(binary) => binary.clone(),
        None => build::build_subject(&args.profile)?,
    };
    let baseline = match &args.baseline {
        Some(checkout) if checkout.is_dir() => {
            Some(build::build_baseline(checkout, &args.profile)?)
        }
        binary => binary.clone(),
    };
    for binary in baseline.iter().chain([&subject]) {
        ensure!(binary.is_file(), "{} is not a file", binary.display());
    }
    Ok(run::Config {
        subject,
        baseline,
        peers: args.peers.clone(),
        rounds: args.rounds,
        jvm_warm_up: Duration::from_secs(args.jvm_warm_up),
        directory,
        cpus,
    })
}
