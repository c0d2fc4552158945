//! Child processes: their CPU affinity, their output, and the resources that they use.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::common::{read_memory_field, read_resident_bytes};

const CURRENT_THREAD: Pid = Pid::from_raw(0);
const PROCESS_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns the CPUs that this thread may use.
pub fn list_cpus() -> Result<Vec<usize>> {
    let set = sched_getaffinity(CURRENT_THREAD)?;
    Ok((0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect())
}

/// Restricts this thread, and the children that it starts afterwards, to `cpus`.
pub fn set_affinity(cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    for &cpu in cpus {
        set.set(cpu)?;
    }
    Ok(sched_setaffinity(CURRENT_THREAD, &set)?)
}

/// Runs `command` to completion, and returns its standard output.
pub fn run_tool(command: &mut Command) -> Result<String> {
    let tool = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {tool}"))?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{tool} ended with {}\n{log}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// The nanoseconds for which each thread of a process has run.
pub struct CpuTimes(HashMap<PathBuf, u64>);

impl CpuTimes {
    /// Subtracts thread by thread, so that one that has exited does not reduce the result.
    pub fn subtract(&self, earlier: &Self) -> Duration {
        let differences =
            self.0.iter().map(|(task, nanos)| nanos - earlier.0.get(task).unwrap_or(&0));
        Duration::from_nanos(differences.sum())
    }
}

/// A child that is killed when dropped.
pub struct Process {
    child: Child,
    lines: flume::Receiver<String>,
    first_line: String,
}

impl Process {
    /// Starts `command`, and waits for its first line of output, which says that it is ready.
    pub fn start(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child =
            child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let stdout = BufReader::new(child.stdout.take().expect("stdout is piped"));
        // A channel has a read timeout, and a pipe has none.
        let (sender, lines) = flume::unbounded();
        thread::spawn(move || {
            stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let mut process = Self { child, lines, first_line: String::new() };
        process.first_line = process.read_line()?;
        Ok(process)
    }

    pub fn parse_address(&self) -> Result<SocketAddr> {
        let line = &self.first_line;
        let address = line.strip_prefix("listening on ").and_then(|text| text.parse().ok());
        address.with_context(|| format!("expected `listening on ADDR`, got `{line}`"))
    }

    /// Sends a line to the child, and returns the line that it prints.
    pub fn exchange_line(&mut self, line: &str) -> Result<String> {
        writeln!(self.child.stdin.as_mut().expect("stdin is piped"), "{line}")?;
        self.read_line()
    }

    fn read_line(&self) -> Result<String> {
        self.lines.recv_timeout(PROCESS_TIMEOUT).context("the process exited or printed nothing")
    }

    /// Waits until no thread is runnable, and reads their CPU times. So deferred work is charged
    /// to the slice that caused it, and `schedstat`, which lags for a running thread, is exact.
    pub fn read_cpu_times_when_idle(&self) -> Result<CpuTimes> {
        let start = Instant::now();
        while self.read_task_files("stat")?.iter().any(|(_, stat)| stat.contains(") R ")) {
            ensure!(start.elapsed() < PROCESS_TIMEOUT, "busy without load for {PROCESS_TIMEOUT:?}");
            thread::sleep(Duration::from_micros(200));
        }
        let mut times = HashMap::new();
        for (task, schedstat) in self.read_task_files("schedstat")? {
            times.insert(task, schedstat.split(' ').next().unwrap_or_default().parse()?);
        }
        ensure!(!times.is_empty(), "the kernel provides no /proc/PID/task/TID/schedstat");
        Ok(CpuTimes(times))
    }

    /// Reads the file `name` of each thread. A thread that exits meanwhile is skipped.
    fn read_task_files(&self, name: &str) -> Result<Vec<(PathBuf, String)>> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.child.id()))?;
        let read_file =
            |task: PathBuf| Some((task.clone(), fs::read_to_string(task.join(name)).ok()?));
        Ok(tasks.flatten().filter_map(|task| read_file(task.path())).collect())
    }

    pub fn read_resident_bytes(&self) -> Result<f64> {
        read_resident_bytes(self.child.id())
    }

    pub fn read_peak_resident_bytes(&self) -> Result<f64> {
        read_memory_field(&format!("/proc/{}/status", self.child.id()), "VmHWM:")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
