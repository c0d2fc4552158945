//! A runtime's figures in the Prometheus text format.

use std::collections::HashSet;
use std::fmt::{self, Formatter};

use pinloop::{Histogram, ListenerSnapshot, LoopSnapshot, PoolSnapshot, Snapshot};

/// The `Content-Type` to serve [`render`]'s text with.
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Writes a snapshot as metrics named `pinloop_loop_*`, `pinloop_pool_*` and `pinloop_listener_*`,
/// labelled with the name of their loop or pool, or the address of their listener.
///
/// ```
/// let runtime = pinloop::Runtime::builder().loops(1).build()?;
/// let text = pinloop_actors::prometheus::render(&runtime.snapshot());
/// assert!(text.contains("pinloop_loop_connections{loop=\"loop-0\"} 0\n"));
/// # Ok::<(), pinloop::Error>(())
/// ```
pub fn render(snapshot: &Snapshot) -> String {
    let loops = Owners::new("loop", &snapshot.loops, |one| one.name.clone());
    let pools = Owners::new("pool", &snapshot.pools, |pool| pool.name.clone());
    let listeners = Owners::new("listener", &snapshot.listeners, |it| it.address.to_string());
    let text = fmt::from_fn(|f| {
        loops.write(f, LOOP_METRICS)?;
        loops.write_reasons(
            f,
            "pauses_total",
            "Pauses that its actors' queues have caused.",
            |one| one.pauses.iter().map(|(reason, count)| (reason.name(), *count)).collect(),
        )?;
        loops.write_histogram(f, "lag_seconds", "The length of its turns.", |one| &one.lag)?;
        pools.write(f, POOL_METRICS)?;
        pools.write_histogram(f, "job_wait_seconds", "How long jobs waited.", |it| &it.job_wait)?;
        listeners.write(f, LISTENER_METRICS)?;
        listeners.write_reasons(f, "exits_total", "Connections ended.", |it| it.exits.clone())?;
        listeners.write_reasons(
            f,
            "timeouts_total",
            "Connections that timed out, by limit.",
            |it| it.timeouts.clone(),
        )?;
        for (name, help, bytes) in [
            ("used", "What connections hold against the budget.", snapshot.memory_used),
            ("budget", "The most that connections may hold.", snapshot.memory_budget),
        ] {
            let name = format!("pinloop_memory_{name}_bytes");
            writeln!(f, "# HELP {name} {help}\n# TYPE {name} gauge\n{name} {bytes}")?;
        }
        Ok(())
    });
    text.to_string()
}

/// A name, its help and its value. The names of counters end in `_total`.
type Metric<T> = (&'static str, &'static str, fn(&T) -> f64);

const LOOP_METRICS: &[Metric<LoopSnapshot>] = &[
    ("actors", "Living actors, with connections and listeners.", |l| l.actors as f64),
    ("connections", "Open connections.", |l| l.connections as f64),
    ("lagging_clients", "Clients that are no longer waited for.", |l| l.lagging_clients as f64),
    ("refused_connections_total", "Connections closed at once.", |l| l.refused_connections as f64),
    ("queued_mail", "Messages and tasks that wait.", |l| l.queued_mail as f64),
    ("io_seconds_total", "Time spent on sockets and frames.", |l| l.io_time.as_secs_f64()),
    ("task_seconds_total", "Time spent on timers, mail and tasks.", |l| l.task_time.as_secs_f64()),
    ("timer_lag_seconds", "How late the last timer fired.", |l| l.timer_lag.as_secs_f64()),
    ("blocked_seconds", "Time at work without a break.", |l| l.blocked_for.as_secs_f64()),
    ("wake_ups_total", "Times that another thread had to wake it.", |l| l.wake_ups as f64),
    ("empty_polls_total", "Polls that returned early with nothing.", |l| l.empty_polls as f64),
    ("poller_rebuilds_total", "Times that its poller was rebuilt.", |l| l.poller_rebuilds as f64),
    ("dead_letters_total", "Messages and outcomes never handled.", |l| l.dead_letters as f64),
];

const POOL_METRICS: &[Metric<PoolSnapshot>] = &[
    ("workers", "How many jobs it runs at once.", |pool| pool.workers as f64),
    ("queued_jobs", "Jobs that wait or run.", |pool| pool.queued_jobs as f64),
    ("started_jobs_total", "Jobs that it has begun.", |pool| pool.started_jobs as f64),
    ("pauses_total", "Pauses that its queue has caused.", |pool| pool.pauses as f64),
];

const LISTENER_METRICS: &[Metric<ListenerSnapshot>] = &[
    ("connections", "Open connections.", |l| l.open as f64),
    ("accepted_connections_total", "Connections let in.", |l| l.accepted as f64),
    ("refused_connections_total", "Connections closed at once.", |l| l.refused as f64),
    ("failed_handshakes_total", "Handshakes that failed or timed out.", |l| {
        l.failed_handshakes as f64
    }),
    ("received_bytes_total", "Bytes read from sockets.", |l| l.received_bytes as f64),
    ("sent_bytes_total", "Bytes written to sockets.", |l| l.sent_bytes as f64),
];

/// The loops, pools or listeners, each with its label.
struct Owners<'a, T> {
    kind: &'static str,
    all: Vec<(String, &'a T)>,
}

impl<'a, T> Owners<'a, T> {
    /// Pools may share a name but series may not, so a repeated name gets its position added.
    fn new(kind: &'static str, all: &'a [T], name: fn(&T) -> String) -> Self {
        let mut taken = HashSet::new();
        let label = |(position, one)| {
            let mut name = escape(&name(one));
            while !taken.insert(name.clone()) {
                name = format!("{name}#{position}");
            }
            (format!(r#"{kind}="{name}""#), one)
        };
        Self { kind, all: all.iter().enumerate().map(label).collect() }
    }

    fn write(&self, f: &mut Formatter<'_>, metrics: &[Metric<T>]) -> fmt::Result {
        for (name, help, value) in metrics {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let name = self.write_header(f, name, help, kind)?;
            for (label, one) in &self.all {
                writeln!(f, "{name}{{{label}}} {}", value(one))?;
            }
        }
        Ok(())
    }

    fn write_reasons(
        &self,
        f: &mut Formatter<'_>,
        name: &str,
        help: &str,
        counts: fn(&T) -> Vec<(&'static str, u64)>,
    ) -> fmt::Result {
        let name = self.write_header(f, name, help, "counter")?;
        for (label, one) in &self.all {
            for (reason, count) in counts(one) {
                writeln!(f, r#"{name}{{{label},reason="{}"}} {count}"#, escape(reason))?;
            }
        }
        Ok(())
    }

    fn write_histogram(
        &self,
        f: &mut Formatter<'_>,
        name: &str,
        help: &str,
        histogram: fn(&T) -> &Histogram,
    ) -> fmt::Result {
        let name = self.write_header(f, name, help, "histogram")?;
        for (label, one) in &self.all {
            let Histogram { buckets, count, sum, .. } = histogram(one);
            for (bound, count) in buckets {
                writeln!(f, r#"{name}_bucket{{{label},le="{}"}} {count}"#, bound.as_secs_f64())?;
            }
            writeln!(f, r#"{name}_bucket{{{label},le="+Inf"}} {count}"#)?;
            writeln!(f, "{name}_sum{{{label}}} {}", sum.as_secs_f64())?;
            writeln!(f, "{name}_count{{{label}}} {count}")?;
        }
        Ok(())
    }

    /// Returns the metric's full name.
    fn write_header(
        &self,
        f: &mut Formatter<'_>,
        name: &str,
        help: &str,
        kind: &str,
    ) -> Result<String, fmt::Error> {
        let name = format!("pinloop_{}_{name}", self.kind);
        writeln!(f, "# HELP {name} {help}\n# TYPE {name} {kind}").map(|()| name)
    }
}

fn escape(label: &str) -> String {
    label.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
