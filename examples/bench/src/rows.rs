//! What is measured. A row runs pinloop's program of some name, and each peer's of that name.

use std::time::Duration;

use crate::load::Protocol::{File, Http, Lines, Tls, WebSocket};
use crate::load::{LINES, Load, Protocol};
use crate::report::Metric::{self, *};

#[rustfmt::skip]
pub const TABLES: &[(&str, &[Row])] = &[
    ("Self-comparison", &[
        Row::server("self-sockets", "echo", requests(64, 64, LINES), "`echo-pipelined` against a second process of itself").against(Comparison::Itself),
        Row::workload("self-mail", "`mail-local` against a second process of itself").program("mail-local").against(Comparison::Itself),
    ]),
    ("Sockets and the pool", &[
        Row::server("offload", "offload", requests(64, 16, LINES), "echo through the pool, 64 x 16"),
        Row::server("offload-deep", "offload", requests(4, 256, LINES), "echo through the pool, 4 x 256"),
        Row::server("ask-shared", "ask", requests(64, 16, LINES), "every request asks one shared actor, 64 x 16"),
        Row::server("echo-pipelined", "echo", requests(64, 64, LINES), "echo, 64 x 64"),
        Row::server("echo-single", "echo", requests(256, 1, LINES), "echo, 256 x 1"),
        Row::server("echo-64k", "echo", requests(16, 2, Lines(64 << 10)), "echo of 64 KiB lines, 16 x 2"),
        Row::server("fan-out", "chat", Load::FanOut { subscribers: 1_000, length: 64 }, "a delivery to one of 1,000 subscribers"),
        Row::server("fan-out-16k", "chat", Load::FanOut { subscribers: 100, length: 16 << 10 }, "a delivery of 16 KiB to one of 100 subscribers"),
        Row::server("accept", "echo", Load::Accepts { connections: 32 }, "connect, echo a line and reset, 32 at a time"),
        Row::server("udp", "udp", Load::Datagrams { segmented: false }, "UDP echo, 16 x 4"),
        Row::server("udp-burst", "udp", Load::Datagrams { segmented: true }, "UDP echo, 16 x 4, sent with segmentation offload"),
        Row::server("relay-bulk", "relay", requests(16, 2, Lines(64 << 10)), "64 KiB through a TCP proxy and back, 16 x 2").upstream("mio", "echo"),
        Row::server("relay-single", "relay", requests(256, 1, LINES), "a line through a TCP proxy and back, 256 x 1").upstream("mio", "echo"),
        Row::server("file-small", "file", requests(64, 1, File(16 << 10)), "open and send a cached file of 16 KiB, 64 x 1"),
        Row::server("file-large", "file", requests(4, 1, File(4 << 20)), "open and send a cached file of 4 MiB, 4 x 1"),
    ]),
    ("Protocols and async code", &[
        Row::server("tls", "tls", requests(64, 64, Tls), "echo over TLS 1.3, 64 x 64"),
        Row::server("websocket", "websocket", requests(64, 64, WebSocket), "WebSocket echo, 64 x 64"),
        Row::server("http", "http", requests(64, 16, Http), "`GET /` with the `Http` codec, 64 x 16"),
        Row::server("stream-small", "stream", requests(64, 1, LINES), "a read-write loop on a `Stream`, 64 x 1"),
        Row::server("stream-large", "stream", requests(16, 1, Lines(200_000)), "the same loop with 200 KB messages, 16 x 1"),
        Row::server("axum-single", "axum", requests(64, 1, Http), "`GET /` with axum, 64 x 1"),
        Row::server("axum-pipelined", "axum", requests(64, 16, Http), "`GET /` with axum, 64 x 16"),
        Row::server("axum-http2", "axum", Load::Http2, "`GET /` with axum over HTTP/2, 8 x 16"),
        Row::server("gateway", "gateway", requests(64, 1, Http), "`GET /` through `Server` and `Client`, 64 x 1").upstream("hyper", "http"),
    ]),
    ("Actors and tasks", &[
        Row::workload("mail-local", "a message between two actors on one loop"),
        Row::workload("mail-cross", "a message of a stream to another loop").metrics(CPU_AND_WALL),
        Row::workload("mail-threads", "a message from one of four threads to one actor").metrics(CPU_AND_WALL),
        Row::workload("ask-local", "a round trip to an actor on the same loop"),
        Row::workload("ask-cross", "a round trip to an actor on another loop").metrics(CPU_AND_WALL),
        Row::workload("spawn-actor", "spawn an actor, ask it once and see it stop, 100 at a time"),
        Row::workload("timers", "set a timer and cancel it, 100 at a time"),
        Row::workload("task-spawn", "spawn a task and take its value, 100 at a time"),
        Row::workload("task-ask", "a task asks an actor on the same loop"),
        Row::workload("task-offload", "one of 100 tasks awaits a job").metrics(CPU_AND_WALL),
        Row::workload("entity-message", "a message to one of 100,000 active entities"),
        Row::workload("entity-cycle", "load an entity, handle a message, save it and drop it"),
    ]),
    ("Two loops", &[
        Row::scaling("scale-spawn", "`spawn-actor` on each loop"),
        Row::scaling("scale-publish", "a delivery to one of 500 members on each loop"),
        Row::scaling("scale-fan-in", "a message from each loop to one actor"),
        Row::scaling("scale-jobs", "an empty job, with a worker for each loop"),
    ]),
    ("Memory", &[
        Row::server("idle-memory", "echo", Load::Idle { connections: 10_000 }, "one of 10,000 connections that have echoed a line").memory(),
        Row::workload("actor-memory", "one of 40,000 actors that have handled a message").memory(),
        Row::workload("entity-memory", "one of 40,000 idle entities, with 8 bytes of state").memory(),
    ]),
    ("Latency and isolation", &[
        Row::server("latency-offload", "offload", Load::Paced, "a single client, through the pool").latency(250, 10),
        Row::server("flood-echo", "echo", Load::Flood, "a healthy client beside a flood").latency(250, 10),
        Row::server("flood-offload", "offload", Load::Flood, "a healthy client beside a flood, through the pool").latency(250, 10),
        // 4 s of the feed is twice the 8 MiB that each contender buffers for a subscriber.
        Row::server("stalled-subscribers", "chat", Load::Feed { stalled: 10 }, "a healthy subscriber beside 10 that never read").latency(4_000, 3).metrics(&[LatencyP50, LatencyP99, PeakMemory]),
    ]),
];

const CPU_AND_WALL: &[Metric] = &[CpuTime, WallTime];

#[derive(Clone, Copy)]
pub struct Row {
    pub name: &'static str,
    pub description: &'static str,
    pub program: &'static str,
    /// `None` for a program that runs its own workload.
    pub load: Option<Load>,
    /// The peer and the program that a proxy forwards to.
    pub upstream: Option<(&'static str, &'static str)>,
    pub comparison: Comparison,
    pub metrics: &'static [Metric],
    pub slice_duration: Duration,
    pub max_rounds: usize,
}

/// What pinloop is compared with, apart from a baseline.
#[derive(Clone, Copy, PartialEq)]
pub enum Comparison {
    Peers,
    Itself,
    /// pinloop runs on two loops, and is compared with itself on one.
    OneLoop,
}

impl Row {
    /// An in-process row, whose program has the row's name.
    const fn workload(name: &'static str, description: &'static str) -> Self {
        Self {
            name,
            description,
            program: name,
            load: None,
            upstream: None,
            comparison: Comparison::Peers,
            metrics: &[CpuTime],
            slice_duration: Duration::from_millis(60),
            max_rounds: usize::MAX,
        }
    }

    const fn scaling(name: &'static str, description: &'static str) -> Self {
        Self::workload(name, description).against(Comparison::OneLoop).metrics(&[WallTime])
    }

    const fn server(
        name: &'static str,
        program: &'static str,
        load: Load,
        description: &'static str,
    ) -> Self {
        Self {
            program,
            load: Some(load),
            metrics: &[Throughput],
            ..Self::workload(name, description)
        }
    }

    const fn program(self, program: &'static str) -> Self {
        Self { program, ..self }
    }

    const fn upstream(self, peer: &'static str, program: &'static str) -> Self {
        Self { upstream: Some((peer, program)), ..self }
    }

    const fn against(self, comparison: Comparison) -> Self {
        Self { comparison, ..self }
    }

    const fn metrics(self, metrics: &'static [Metric]) -> Self {
        Self { metrics, ..self }
    }

    const fn memory(self) -> Self {
        Self { metrics: &[Memory], max_rounds: 3, ..self }
    }

    /// A p99 needs a longer slice than a rate does, so it gets fewer rounds.
    const fn latency(self, slice_millis: u64, max_rounds: usize) -> Self {
        let slice_duration = Duration::from_millis(slice_millis);
        Self { metrics: &[LatencyP50, LatencyP99], slice_duration, max_rounds, ..self }
    }

    /// `pattern` is a name, or a prefix followed by `*`.
    pub fn matches(&self, pattern: &str) -> bool {
        pattern.strip_suffix('*').map_or(self.name == pattern, |start| self.name.starts_with(start))
    }
}

const fn requests(connections: usize, in_flight: u64, protocol: Protocol) -> Load {
    Load::Requests { connections, in_flight, protocol }
}
