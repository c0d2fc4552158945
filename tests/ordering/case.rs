//! Generated programs: their actors, their input, and the plan that each input runs.

use std::sync::Arc;
use std::time::Duration;

use pinloop::sim::{Faults, PollerFault, Sim};
use pinloop::{Builder, Capacity, Limits, Marks, Order, PoolConfig, SlowMember};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::common::TEST_TIMEOUT;

const MAX_NODES: usize = 5;
const MAX_LOOPS: usize = 3;
/// What a message on the weighed route counts as, in bytes.
pub const WEIGHT: usize = 400_000;
pub const SOURCES: usize = 2;

/// Numbers of nodes and loops count modulo how many there are.
#[derive(Clone, Debug)]
pub struct Case {
    pub seed: u64,
    pub settings: Settings,
    pub faults: Faults,
    pub nodes: Vec<Node>,
    pub steps: Vec<Step>,
    /// Whether shutdown begins with work still under way.
    pub shuts_down_early: bool,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub loops: usize,
    pub workers: usize,
    pub io_ratio: u8,
    pub mailbox: Marks,
    pub requests: Marks,
    pub pool: Marks,
    pub output: Marks,
    /// The size of each socket buffer.
    pub buffer: usize,
    pub policy: SlowMember,
    pub grace: Duration,
    /// Idle members of the group on each loop. A large group is delivered to in another way.
    pub idle_member_count: usize,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub kind: Kind,
    pub loop_index: usize,
    pub in_group: bool,
    pub panics_when_dropped: bool,
    /// Its stream passes a stage that holds bytes back.
    pub staged: bool,
    /// During the shutdown its peer reads a little at a time, and keeps sending blank lines.
    pub slow_peer: bool,
    /// The period of a timer that never ends.
    pub ticks: Option<Duration>,
    /// What it does in `stopped`.
    pub stop_plan: Plan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Supervised,
    Client,
    Outbound,
    /// Outbound, and connected again after a panic or an abort.
    Reconnecting,
}

impl Kind {
    pub fn has_socket(self) -> bool {
        !matches!(self, Self::Plain | Self::Supervised)
    }

    pub fn is_supervised(self) -> bool {
        matches!(self, Self::Supervised | Self::Reconnecting)
    }

    pub fn is_outbound(self) -> bool {
        matches!(self, Self::Outbound | Self::Reconnecting)
    }
}

/// What the world outside does.
#[derive(Clone, Debug)]
pub enum Step {
    /// A source carries out a plan this many times, waiting whenever it is paused.
    Feed(usize, usize, Plan),
    /// A node's client sends this many frames, each with the plan.
    Frames(usize, usize, Plan),
    /// A node's client reads what has been sent to it.
    Read(usize),
    HalfClose(usize),
    Reset(usize),
    Advance(Duration),
    Settle,
    BreakPollers(PollerFault),
}

/// A plan is a tree, so it ends, but any node may name any other, so its paths have cycles.
pub type Plan = Arc<[Op]>;

/// What a callback, a job or a source does. Each skips what it has no means for.
#[derive(Clone, Debug)]
pub enum Op {
    Send(usize, Route, Plan),
    Publish(Plan),
    Run(usize, Plan),
    Ask { to: usize, answer: Answer, has_short_timeout: bool, remote_plan: Plan, then: Plan },
    Job { order: Order, panics: bool, remote_plan: Plan, then: Plan },
    Spawn(Arc<TaskPlan>),
    Timer(Duration, Plan),
    Watch(usize),
    Write,
    Spend(Duration),
    Pause(Duration),
    StopOther(usize),
    Stop,
    Abort,
    Panic,
    PanicInCodec,
}

/// What a task does, in order.
#[derive(Debug)]
pub struct TaskPlan {
    pub first: Plan,
    pub sleep: Duration,
    /// As in `Op::Ask`.
    pub ask: Option<(usize, Answer, bool, Plan)>,
    /// In a call to its actor.
    pub inside: Plan,
    pub ending: Ending,
    /// On its outcome.
    pub then: Plan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Returns,
    Panics,
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Send,
    TrySend,
    Mapped,
    Weighed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Now,
    Later,
    Never,
}

impl Settings {
    pub fn builder(&self) -> Builder {
        let capacity = |items| Capacity { items, ..Capacity::items(0, 0) };
        let mut limits = Limits::default();
        (limits.mailbox, limits.requests) = (capacity(self.mailbox), capacity(self.requests));
        (limits.output, limits.stall, limits.linger) = (self.output, TEST_TIMEOUT, TEST_TIMEOUT);
        if self.policy == SlowMember::Pace {
            limits.slow_client = SlowMember::Pace;
        }
        let mut pool = PoolConfig::new("worker", self.workers);
        pool.queue = capacity(self.pool);
        let builder = Sim::builder().loops(self.loops).io_ratio(self.io_ratio);
        builder.pool_config(pool).limits(limits).shutdown_deadline(4 * TEST_TIMEOUT)
    }
}

pub fn generate_case() -> impl Strategy<Value = Case> {
    let nodes = vec(node(), 1..=MAX_NODES);
    (any::<u64>(), settings(), faults(), nodes, vec(step(), 1..12), any::<bool>()).prop_map(
        |(seed, settings, faults, nodes, steps, shuts_down_early)| Case {
            seed,
            settings,
            faults,
            nodes,
            steps,
            shuts_down_early,
        },
    )
}

fn settings() -> impl Strategy<Value = Settings> {
    let items = || {
        let hard = prop_oneof![15 => Just(1 << 20), 1 => 1..4usize];
        (0..3usize, 0..3usize, hard).prop_map(|(low, gap, hard)| Marks {
            low,
            high: low + gap,
            hard,
        })
    };
    let output = (0..60usize, 0..60usize).prop_map(|(low, gap)| Marks::bytes(low, low + gap));
    let threads = (1..=MAX_LOOPS, 1..4usize, select(&[50, 1, 100][..]));
    let policy =
        select(&[SlowMember::Pace, SlowMember::Pace, SlowMember::Drop, SlowMember::Evict][..]);
    let group = (policy, micros(20_000), select(&[0, 6, 7, 8][..]));
    (threads, [items(), items(), items()], output, 4..100usize, group).prop_map(
        |((loops, workers, io_ratio), [mailbox, requests, pool], output, buffer, group)| {
            let (policy, grace, idle_member_count) = group;
            Settings {
                loops,
                workers,
                io_ratio,
                mailbox,
                requests,
                pool,
                output,
                buffer,
                policy,
                grace,
                idle_member_count,
            }
        },
    )
}

fn faults() -> impl Strategy<Value = Faults> {
    let rare = || prop_oneof![7 => Just(0.0), 1 => Just(0.03)];
    (select(&[0.0, 0.03, 0.3][..]), select(&[4, 40, 300][..]), rare(), rare()).prop_map(
        |(often, creep, resets, half_closes)| {
            let mut faults = Faults::default();
            (faults.short_io, faults.spurious, faults.stalls) = (2.0 * often, often, often);
            (faults.resets, faults.half_closes) = (resets, half_closes);
            faults.creep = Duration::from_micros(creep);
            faults
        },
    )
}

fn node() -> impl Strategy<Value = Node> {
    let kind = prop_oneof![
        2 => Just(Kind::Plain),
        2 => Just(Kind::Supervised),
        4 => Just(Kind::Client),
        1 => Just(Kind::Outbound),
        2 => Just(Kind::Reconnecting),
    ];
    let ticks = prop::option::weighted(0.1, (300..3000u64).prop_map(Duration::from_micros));
    let remote_plan = || vec(Just(Op::Write), 0..2).prop_map(Plan::from);
    let stop_operation = prop_oneof![
        (0..MAX_NODES, remote_plan()).prop_map(|(to, plan)| Op::Send(to, Route::Send, plan)),
        Just(Op::Job {
            order: Order::Serial,
            panics: false,
            remote_plan: [].into(),
            then: [].into()
        }),
    ];
    let stop_plan =
        prop_oneof![2 => Just(Plan::from([])), 1 => vec(stop_operation, 1..3).prop_map(Plan::from)];
    let traits = [0.5, 0.1, 0.2, 0.2].map(prop::bool::weighted);
    (kind, 0..MAX_LOOPS, traits, ticks, stop_plan).prop_map(
        |(kind, loop_index, traits, ticks, stop_plan)| {
            let [in_group, panics_when_dropped, staged, slow_peer] = traits;
            Node {
                kind,
                loop_index,
                in_group,
                panics_when_dropped,
                staged,
                slow_peer,
                ticks,
                stop_plan,
            }
        },
    )
}

fn step() -> impl Strategy<Value = Step> {
    let count = || prop_oneof![3 => 1..3usize, 1 => 3..16usize];
    let plan = plan(3);
    prop_oneof![
        6 => (0..SOURCES, count(), plan.clone()).prop_map(|(by, n, plan)| Step::Feed(by, n, plan)),
        14 => (0..MAX_NODES, count(), plan).prop_map(|(to, n, plan)| Step::Frames(to, n, plan)),
        2 => (0..MAX_NODES).prop_map(Step::Read),
        2 => (0..MAX_NODES).prop_map(Step::HalfClose),
        1 => (0..MAX_NODES).prop_map(Step::Reset),
        4 => micros(3000).prop_map(Step::Advance),
        4 => Just(Step::Settle),
        1 => select(&[PollerFault::Fails, PollerFault::Spins][..]).prop_map(Step::BreakPollers),
    ]
}

fn plan(depth: u32) -> BoxedStrategy<Plan> {
    let node = || 0..MAX_NODES;
    let leaf = prop_oneof![
        80 => Just(Op::Write),
        10 => micros(400).prop_map(Op::Spend),
        4 => micros(3000).prop_map(Op::Pause),
        12 => node().prop_map(Op::Watch),
        2 => node().prop_map(Op::StopOther),
        3 => Just(Op::Stop),
        2 => Just(Op::Abort),
        2 => Just(Op::Panic),
        1 => Just(Op::PanicInCodec),
    ];
    if depth == 0 {
        return vec(leaf, 0..2).prop_map(Plan::from).boxed();
    }
    let inner = plan(depth - 1);
    let next = || inner.clone();
    let route =
        select(&[Route::Send, Route::Send, Route::TrySend, Route::Mapped, Route::Weighed][..]);
    let answer = select(&[Answer::Now, Answer::Now, Answer::Later, Answer::Never][..]);
    let order = select(&[Order::Serial, Order::Serial, Order::Parallel, Order::Unordered][..]);
    let rare_bool = || prop::bool::weighted(0.15);
    let ending = select(&[Ending::Returns, Ending::Returns, Ending::Panics, Ending::Cancelled][..]);
    let ask = prop::option::of((node(), answer.clone(), rare_bool(), next()));
    let task = (next(), micros(500), ask, next(), ending, next()).prop_map(
        |(first, sleep, ask, inside, ending, then)| TaskPlan {
            first,
            sleep,
            ask,
            inside,
            ending,
            then,
        },
    );
    let op = prop_oneof![
        2 => task.prop_map(|task| Op::Spawn(task.into())),
        8 => leaf,
        8 => (node(), route, next()).prop_map(|(to, route, plan)| Op::Send(to, route, plan)),
        2 => next().prop_map(Op::Publish),
        1 => (0..MAX_LOOPS, next()).prop_map(|(on, plan)| Op::Run(on, plan)),
        1 => (micros(3000), next()).prop_map(|(delay, plan)| Op::Timer(delay, plan)),
        3 => (node(), answer, rare_bool(), next(), next())
            .prop_map(|(to, answer, has_short_timeout, remote_plan, then)| Op::Ask { to, answer, has_short_timeout, remote_plan, then }),
        4 => (order, rare_bool(), next(), next())
            .prop_map(|(order, panics, remote_plan, then)| Op::Job { order, panics, remote_plan, then }),
    ];
    vec(op, 0..4).prop_map(Plan::from).boxed()
}

fn micros(most: u64) -> impl Strategy<Value = Duration> {
    (0..most).prop_map(Duration::from_micros)
}
