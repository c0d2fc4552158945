//! Generated cases. All limits are the defaults, except for the size of a client's output.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

/// Peers act once a step. During the shutdown a step is one poll of it, which is no longer.
pub const STEP: Duration = Duration::from_millis(5);
pub const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(10);
/// Longer than the shutdown.
pub const NEVER_FINISHES: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Case {
    pub seed: u64,
    pub loop_count: usize,
    /// Items pass through these in order. They are spawned in reverse order, after the sink.
    pub stages: Vec<Stage>,
    pub sink: Sink,
    /// The sink is spawned last instead, which the manual advises against.
    pub is_sink_spawned_last: bool,
    /// Items that a `Source` sends in the first step.
    pub source_item_count: usize,
    pub clients: Vec<Client>,
    /// The shutdown begins after this many steps.
    pub step_count: u32,
    /// Each client gets a heartbeat from a timer.
    pub has_heartbeats: bool,
    /// An upstream's feed, which never ends, is published to the clients.
    pub has_feed: bool,
    /// An actor that is spawned first sends ticks to the first stage.
    pub has_ticker: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Stage {
    pub behavior: Behavior,
    /// Selects one of three actor types.
    pub type_index: usize,
    pub loop_index: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Behavior {
    Forwards,
    /// Forwards through a group.
    Publishes,
    /// Forwards each item from a task that first sleeps this long.
    Sleeps(Duration),
    /// Gathers items until a timer fires, and forwards the outcome of a job on them.
    Batches {
        delay: Duration,
        job_duration: Duration,
        flush: Flush,
    },
    /// Keeps items in a `Backlog`, and forwards one in each period.
    Throttles {
        period: Duration,
        flush: Option<Flush>,
    },
}

/// How `stopped` forwards the items that remain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    Send,
    Job,
    Task,
    Panic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sink {
    /// A plain actor that stores each item as it arrives.
    Store,
    /// A plain actor that stores all items in a job from `stopped`.
    FinalSave,
    /// An outbound connection, whose peer stores the items.
    Remote(Reader),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reader {
    Fast,
    /// One line in each step.
    Slow,
    /// Reads only after the shutdown.
    Stalled,
}

#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub request: Request,
    /// How many requests it pipelines, or how many lines the response has.
    pub count: usize,
    /// It sends this many steps before the shutdown, or in the first step.
    pub lead_steps: u32,
    pub reader: Reader,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Sends an item into the pipeline, and acknowledges it.
    Put,
    /// A job of this duration computes the answer.
    Job(Duration),
    /// An upstream answers each after this many steps, and the session uses an ask.
    Ask(u32),
    /// The same, but with plain sends in both directions.
    Send(u32),
    /// A task writes the rows that a plain actor streams to it.
    Export,
    /// A `Relay` to a server that sends one line in this many steps.
    Relay(u32),
}

pub fn generate_case() -> impl Strategy<Value = Case> {
    let sink = prop_oneof![
        Just(Sink::Store),
        Just(Sink::FinalSave),
        generate_reader().prop_map(Sink::Remote)
    ];
    let pipeline = (vec(generate_stage(), 0..4), sink, 0..8usize);
    let options = [0.05, 0.4, 0.2, 0.2].map(prop::bool::weighted);
    (any::<u64>(), 1..3usize, pipeline, vec(generate_client(), 0..3), 1..8u32, options).prop_map(
        |(seed, loop_count, (stages, sink, source_item_count), clients, step_count, options)| {
            let [is_sink_spawned_last, has_heartbeats, has_feed, has_ticker] = options;
            Case {
                seed,
                loop_count,
                stages,
                sink,
                is_sink_spawned_last,
                source_item_count,
                clients,
                step_count,
                has_heartbeats,
                has_feed,
                has_ticker,
            }
        },
    )
}

fn generate_stage() -> impl Strategy<Value = Stage> {
    let flush = || {
        prop_oneof![
            15 => select(&[Flush::Send, Flush::Job, Flush::Task][..]),
            1 => Just(Flush::Panic),
        ]
    };
    let period = prop_oneof![
        20 => (2..20u64).prop_map(Duration::from_millis),
        1 => Just(Duration::from_millis(1500)),
    ];
    let behavior = prop_oneof![
        select(&[Behavior::Forwards, Behavior::Publishes][..]),
        generate_duration().prop_map(Behavior::Sleeps),
        (generate_duration(), generate_duration(), flush()).prop_map(
            |(delay, job_duration, flush)| Behavior::Batches { delay, job_duration, flush }
        ),
        (period, prop::option::of(flush()))
            .prop_map(|(period, flush)| Behavior::Throttles { period, flush }),
    ];
    (behavior, 0..3usize, 0..2usize).prop_map(|(behavior, type_index, loop_index)| Stage {
        behavior,
        type_index,
        loop_index,
    })
}

fn generate_client() -> impl Strategy<Value = Client> {
    let request = prop_oneof![
        (Just(Request::Put), 1..6usize),
        (generate_duration().prop_map(Request::Job), 1..4usize),
        ((0..40u32).prop_map(Request::Ask), 1..4usize),
        ((0..40u32).prop_map(Request::Send), 1..3usize),
        (Just(Request::Export), 1..40usize),
        ((1..8u32).prop_map(Request::Relay), 1..20usize),
    ];
    (request, 0..6u32, generate_reader()).prop_map(|((request, count), lead_steps, reader)| {
        Client { request, count, lead_steps, reader }
    })
}

fn generate_reader() -> impl Strategy<Value = Reader> {
    prop_oneof![20 => Just(Reader::Fast), 10 => Just(Reader::Slow), 1 => Just(Reader::Stalled)]
}

fn generate_duration() -> impl Strategy<Value = Duration> {
    prop_oneof![60 => (0..40u64).prop_map(Duration::from_millis), 1 => Just(NEVER_FINISHES)]
}
