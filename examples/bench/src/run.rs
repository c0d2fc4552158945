//! Runs one row. All contenders stay running, and take one slice of load each in every round.

use std::env;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};

use crate::common::workload::{BATCH_SIZE, SENDER_COUNT};
use crate::load::{Generator, Load, Protocol, Slice, Target};
use crate::peers::{NETTY, PEERS};
use crate::process::{Process, run_tool, set_affinity};
use crate::report::{Metric, Outcome, Sample, compute_quantile};
use crate::rows::{Comparison, Row};

pub const SUBJECT: &str = "pinloop";
/// Enough for a compiled program to fault in its pages and grow its buffers.
const NATIVE_WARM_UP: Duration = Duration::from_millis(180);
const WARM_UP_SLICE: Duration = Duration::from_millis(60);
/// Every in-process operation count is a multiple of this, so that it divides evenly.
const COUNT_STEP: u64 = BATCH_SIZE * SENDER_COUNT as u64;
/// The number of operations in an in-process memory row.
const MEMORY_OPERATION_COUNT: u64 = 40_000;

pub struct Config {
    pub subject: PathBuf,
    pub baseline: Option<PathBuf>,
    /// The names of the peers to run, or `None` for all.
    pub peers: Option<Vec<String>>,
    pub rounds: usize,
    pub jvm_warm_up: Duration,
    /// A temporary directory, shared with the children.
    pub directory: PathBuf,
    /// At least two. A server gets the first, and the load generator the last.
    pub cpus: Vec<usize>,
}

struct Contender {
    name: &'static str,
    command: Command,
    instance: Option<Instance>,
    outcome: Outcome,
}

/// A running program. Fields drop in order, so the process is killed before its clients reset.
struct Instance {
    process: Process,
    /// `None` for an in-process row.
    generator: Option<Generator>,
    /// The size of the next in-process slice.
    operation_count: u64,
}

/// Returns each contender's name and outcome, with pinloop's first.
pub fn run_row(row: &Row, config: &Config) -> Result<Vec<(&'static str, Outcome)>> {
    let mut contenders = list_contenders(row, config)?;
    let _upstream = prepare_fixtures(row, config, &mut contenders)?;
    let count = contenders.len();
    for round in 0..config.rounds.min(row.max_rounds) {
        for turn in 0..count {
            // Rotated, so that no contender always goes first.
            let contender = &mut contenders[(round + turn) % count];
            let result = catch_unwind(AssertUnwindSafe(|| contender.run_round(row, config)));
            if let Err(error) = result.unwrap_or_else(|_| Err(anyhow!("the harness panicked"))) {
                eprintln!("{}: {}: {error:#}", row.name, contender.name);
                let has_started = contender.instance.take().is_some();
                let is_failure = has_started || contender.name == SUBJECT;
                contender.outcome = if is_failure { Outcome::Failed } else { Outcome::Skipped };
            }
        }
    }
    Ok(contenders.into_iter().map(|contender| (contender.name, contender.outcome)).collect())
}

fn list_contenders(row: &Row, config: &Config) -> Result<Vec<Contender>> {
    let build_subject_command = |binary: &Path, loop_count: usize| {
        let mut command = Command::new(binary);
        command.args([row.program, "--loops", &loop_count.to_string()]);
        command
    };
    let loop_count = if row.comparison == Comparison::OneLoop { 2 } else { 1 };
    let mut commands = vec![(SUBJECT, build_subject_command(&config.subject, loop_count))];
    if let Some(baseline) = &config.baseline {
        commands.push(("baseline", build_subject_command(baseline, loop_count)));
    }
    match row.comparison {
        Comparison::Itself => commands.push(("itself", build_subject_command(&config.subject, 1))),
        Comparison::OneLoop => commands.push(("1 loop", build_subject_command(&config.subject, 1))),
        Comparison::Peers => {
            for &(peer, program, _) in PEERS {
                let is_named = |name: &String| name.eq_ignore_ascii_case(peer);
                let is_selected = config.peers.as_ref().is_none_or(|all| all.iter().any(is_named));
                if program == row.program && is_selected {
                    commands.push((peer, build_peer_command(peer, program)?));
                }
            }
        }
    }
    let build_contender = |(name, mut command): (&'static str, Command)| {
        command.arg("--directory").arg(&config.directory);
        Contender { name, command, instance: None, outcome: Outcome::Measured(Vec::new()) }
    };
    Ok(commands.into_iter().map(build_contender).collect())
}

fn build_peer_command(peer: &str, program: &str) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["peer", peer, program]);
    Ok(command)
}

/// Creates the certificate or starts the upstream server, if `row` needs one.
fn prepare_fixtures(
    row: &Row,
    config: &Config,
    contenders: &mut [Contender],
) -> Result<Option<Process>> {
    if let Some(Load::Requests { protocol: Protocol::Tls, .. }) = row.load {
        let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
            -subj /CN=localhost -addext subjectAltName=DNS:localhost \
            -addext basicConstraints=critical,CA:FALSE -out cert.pem -keyout key.pem";
        run_tool(
            Command::new("openssl").current_dir(&config.directory).args(arguments.split(' ')),
        )?;
    }
    let Some((peer, program)) = row.upstream else { return Ok(None) };
    set_affinity(&config.cpus[..1])?;
    let upstream = Process::start(&mut build_peer_command(peer, program)?)?;
    for contender in contenders {
        contender.command.args(["--upstream", &upstream.parse_address()?.to_string()]);
    }
    Ok(Some(upstream))
}

impl Contender {
    fn run_round(&mut self, row: &Row, config: &Config) -> Result<()> {
        let Outcome::Measured(samples) = &mut self.outcome else { return Ok(()) };
        let instance = match &mut self.instance {
            Some(instance) => instance,
            None => {
                set_affinity(if row.load.is_some() { &config.cpus[..1] } else { &config.cpus })?;
                let process = Process::start(&mut self.command)?;
                let instance = Instance { process, generator: None, operation_count: COUNT_STEP };
                let instance = self.instance.insert(instance);
                set_affinity(&config.cpus[config.cpus.len() - 1..])?;
                let duration = if self.name == NETTY { config.jvm_warm_up } else { NATIVE_WARM_UP };
                instance.warm_up(row, &config.directory, duration)?;
                instance
            }
        };
        samples.push(instance.run_slice(row.metrics, row.slice_duration)?);
        // Memory that one round has freed would hide the next round's growth.
        if row.metrics.contains(&Metric::Memory) {
            self.instance = None;
        }
        Ok(())
    }
}

impl Instance {
    /// Applies unmeasured load for `duration`, and leaves `generator` ready for the row.
    fn warm_up(&mut self, row: &Row, directory: &Path, duration: Duration) -> Result<()> {
        let is_memory_row = row.metrics.contains(&Metric::Memory);
        let Some(load) = row.load else {
            if is_memory_row {
                self.run_slice(&[], Duration::ZERO)?;
                self.operation_count = MEMORY_OPERATION_COUNT;
                return Ok(());
            }
            return self.repeat_slices(duration);
        };
        let target = Target { address: self.process.parse_address()?, directory: directory.into() };
        let warm_up_load = load.get_warm_up_load();
        self.generator = Some(warm_up_load.unwrap_or(load).start_generator(&target)?);
        self.repeat_slices(if is_memory_row { Duration::ZERO } else { duration })?;
        if warm_up_load.is_some() {
            self.generator = Some(load.start_generator(&target)?);
        }
        Ok(())
    }

    /// Runs at least one slice. Short slices make a JVM compile the idle transitions too.
    fn repeat_slices(&mut self, duration: Duration) -> Result<()> {
        let start = Instant::now();
        loop {
            self.run_slice(&[], WARM_UP_SLICE)?;
            if start.elapsed() >= duration {
                return Ok(());
            }
        }
    }

    fn run_slice(&mut self, metrics: &[Metric], duration: Duration) -> Result<Sample> {
        let Some(generator) = &mut self.generator else { return self.run_workload(duration) };
        let cpu_before = self.process.read_cpu_times_when_idle()?;
        let is_memory_row = metrics.contains(&Metric::Memory);
        let resident_before = if is_memory_row { self.process.read_resident_bytes()? } else { 0.0 };
        let slice = generator(duration)?;
        let cpu_time = self.process.read_cpu_times_when_idle()?.subtract(&cpu_before);
        Ok(match slice {
            Slice::Count(count) if is_memory_row => {
                let growth = self.process.read_resident_bytes()? - resident_before;
                vec![(Metric::Memory, growth / count as f64)]
            }
            Slice::Count(count) => {
                ensure!(!cpu_time.is_zero(), "the server used no CPU time for {count} operations");
                vec![(Metric::Throughput, count as f64 / cpu_time.as_secs_f64())]
            }
            Slice::Latencies(latencies) => vec![
                (Metric::LatencyP50, compute_quantile(&latencies, 0.5)),
                (Metric::LatencyP99, compute_quantile(&latencies, 0.99)),
                (Metric::PeakMemory, self.process.read_peak_resident_bytes()?),
            ],
        })
    }

    /// Runs an in-process slice, and sizes the next one to take `duration`.
    fn run_workload(&mut self, duration: Duration) -> Result<Sample> {
        let line = self.process.exchange_line(&self.operation_count.to_string())?;
        let values = line.split(' ').map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        let [cpu, wall, memory] = values[..] else { bail!("expected three numbers, got `{line}`") };
        let count = (duration.as_secs_f64() / wall) as u64;
        self.operation_count = count.max(1).next_multiple_of(COUNT_STEP);
        // The program drops its runtime before it prints, but may leave threads that are exiting.
        self.process.read_cpu_times_when_idle()?;
        Ok(vec![(Metric::CpuTime, cpu), (Metric::WallTime, wall), (Metric::Memory, memory)])
    }
}
