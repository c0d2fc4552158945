//! Generated cases, and their limits. Sizes count lines, and are scaled down so that a run is short.

use std::ops::Range;
use std::time::Duration;

use pinloop::{Capacity, Limits, Marks, SlowMember};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::queue::Thresholds;

/// Peers act once a tick.
pub const TICK: Duration = Duration::from_millis(50);
/// The feed has one line in each of these ticks.
pub const FEED_TICKS: Range<u32> = 1..24;
/// The length of each line that the server writes to a client.
pub const LINE_BYTES: usize = 55;
/// The capacity of the socket buffers between the server and a client.
pub const KERNEL_LINES: usize = 4;
/// How many lines a client with a window may leave unacknowledged.
pub const WINDOW_LINES: usize = 4;
/// Not a multiple of [`TICK`], so that it does not expire just as peers act.
pub const GRACE: Duration = Duration::from_millis(275);
pub const STALL: Duration = Duration::from_millis(1525);
pub const LINGER: Duration = Duration::from_millis(425);
pub const FREEZE: Duration = Duration::from_millis(800);
pub const KEEPALIVE: Duration = Duration::from_millis(80);
pub const MAILBOX: Capacity = Capacity::items(1, 3);

pub const OUTPUT: Thresholds =
    Thresholds { low: 1, high: 2, own_allowance: 2, lag: 16, step: 6, hard: 80 };
pub const BYTE_BACKLOG: Thresholds = Thresholds { low: 2, high: 4, own_allowance: 0, ..OUTPUT };
/// For items, `lag` is half the hard limit, and the step is an eighth of that.
pub const ITEM_BACKLOG: Thresholds = Thresholds { lag: 24, step: 3, hard: 48, ..BYTE_BACKLOG };
pub const REQUESTS: Thresholds = Thresholds { low: 1, hard: 16, ..BYTE_BACKLOG };

#[derive(Clone, Debug)]
pub struct Case {
    pub seed: u64,
    pub loop_count: usize,
    pub route: Route,
    /// The group's policy, or `Limits::slow_client` if the route has no group.
    pub policy: SlowMember,
    /// Idle members of the clients' group on each loop, which make it a large group.
    pub idle_member_count: usize,
    /// The first [`HEALTHY_CLIENT_COUNT`] are fast subscribers that get no direct messages.
    pub clients: Vec<Client>,
    /// Additional lines of the feed.
    pub feed_burst: Burst,
    /// Notifications from the upstream. The server asks the upstream about each.
    pub notifications: Burst,
    /// The ticks in which the upstream is down.
    pub outage: Option<Range<u32>>,
    /// At this tick, loops and peers stop for [`FREEZE`].
    pub freeze_tick: Option<u32>,
    /// The store answers no ask before this tick.
    pub store_ready_tick: u32,
    pub ask_timeout: Duration,
    /// A timer writes a few lines to each client.
    pub has_heartbeats: bool,
}

pub const HEALTHY_CLIENT_COUNT: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct Burst {
    pub tick: u32,
    pub count: usize,
}

/// How the feed gets from the upstream to the subscribers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Group,
    /// Through a group whose one member publishes to the clients' group.
    Relayed,
    /// One callback sends to every subscriber.
    ManualBroadcast,
    /// The upstream calls `declare_shared`, and each line goes to the last subscriber only.
    Declared,
}

#[derive(Clone, Debug)]
pub struct Client {
    pub connect_tick: u32,
    pub reader: Reader,
    pub is_subscriber: bool,
    /// Messages beyond the acknowledgement window wait in a `Backlog`.
    pub backlog: Option<BacklogUnit>,
    pub activity: Activity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BacklogUnit {
    Bytes,
    Items,
}

/// Ticks count from the client's `connect_tick`. Outside them it reads as `Fast` does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reader {
    /// Empties the socket buffers in each tick.
    Fast,
    /// Reads at half that speed, which is above `normal_speed`.
    Slow,
    /// Reads far below `normal_speed`.
    Trickles(Range<u32>),
    Stalls(Range<u32>),
    NeverReads,
    WithholdsAcks(Range<u32>),
    Vanishes(u32),
    Resets(u32),
}

/// What a client sends, besides acknowledgements. A burst's tick counts from `connect_tick`.
#[derive(Clone, Debug)]
pub enum Activity {
    Idle,
    /// Asks the upstream once in eight ticks.
    Polls,
    PipelinesToUpstream(Burst),
    PipelinesToStore(Burst),
    /// Receives lines from an upstream that serves it alone.
    Downloads(Burst),
    /// Sends direct messages to these two clients in turn.
    Sends(Burst, [usize; 2]),
    SendsToItself(Burst),
    /// Unsubscribes and subscribes once in four ticks.
    Rejoins,
    /// Pipelines [`HANG_UP_ASK_COUNT`] asks to the upstream, and ends its stream.
    HangsUp,
    /// Sends every upstream and the store a message that they ignore, and this client a line.
    SendsUnrelated(usize),
}

pub const HANG_UP_ASK_COUNT: usize = 8;

impl Case {
    pub fn get_limits(&self) -> Limits {
        let normal_speed = (OUTPUT.step * LINE_BYTES * 1000) as u64 / GRACE.as_millis() as u64;
        Limits::default()
            .mailbox(MAILBOX)
            .requests(REQUESTS.to_item_capacity())
            .output(OUTPUT.to_byte_marks())
            .lag(OUTPUT.lag * LINE_BYTES)
            .slow_client(self.get_slow_client_policy())
            .grace(GRACE)
            .normal_speed(normal_speed.try_into().unwrap())
            .stall(STALL)
            .linger(LINGER)
    }

    pub fn get_slow_client_policy(&self) -> SlowMember {
        match self.route {
            Route::Group | Route::Relayed => SlowMember::default(),
            Route::ManualBroadcast | Route::Declared => self.policy,
        }
    }

    /// Adds two clients that exchange messages, and that send no-op messages to the shared actors.
    pub fn with_unrelated_clients(&self) -> Self {
        let mut case = self.clone();
        let first = case.clients.len();
        for other in [first + 1, first] {
            case.clients.push(Client {
                is_subscriber: false,
                activity: Activity::SendsUnrelated(other),
                ..create_healthy_client(None)
            });
        }
        case
    }
}

impl Thresholds {
    fn to_byte_marks(self) -> Marks {
        Marks::bytes(self.low * LINE_BYTES, self.high * LINE_BYTES).hard(self.hard * LINE_BYTES)
    }

    fn to_item_capacity(self) -> Capacity {
        let mut capacity = Capacity::items(self.low, self.high);
        capacity.items.hard = self.hard;
        capacity
    }
}

impl BacklogUnit {
    pub fn get_thresholds(self) -> Thresholds {
        match self {
            Self::Bytes => BYTE_BACKLOG,
            Self::Items => ITEM_BACKLOG,
        }
    }

    /// Returns the capacity of the `Backlog`, and the weight of each item.
    pub fn get_capacity_and_weight(self) -> (Capacity, usize) {
        match self {
            Self::Bytes => {
                (Capacity::items(500, 1000).bytes(BYTE_BACKLOG.to_byte_marks()), LINE_BYTES)
            }
            Self::Items => (ITEM_BACKLOG.to_item_capacity(), 0),
        }
    }
}

pub fn generate_case() -> impl Strategy<Value = Case> {
    let outage = (3..FEED_TICKS.end, 1..40u32).prop_map(|(start, length)| start..start + length);
    let faults = (prop::option::weighted(0.2, outage), prop::option::weighted(0.15, FEED_TICKS));
    let clients = vec(generate_client(), 1..5);
    let additions = [0.3, 0.1].map(prop::bool::weighted);
    (generate_base_case(), clients, faults, additions).prop_map(
        |(mut case, clients, (outage, freeze_tick), [has_heartbeats, has_unrelated_clients])| {
            case.clients.extend(clients);
            case.outage = outage;
            case.freeze_tick = freeze_tick;
            case.ask_timeout = Duration::from_millis(625);
            // The rules do not say whether a client's own timer is "another origin" under `Drop`.
            case.has_heartbeats =
                has_heartbeats && case.get_slow_client_policy() == SlowMember::default();
            if has_unrelated_clients { case.with_unrelated_clients() } else { case }
        },
    )
}

/// Cases in which no client is near a threshold of time or size, so that scheduling cannot change
/// what it receives or how it ends.
pub fn generate_determinate_case() -> impl Strategy<Value = Case> {
    let subscriber = select(&[Reader::Fast, Reader::Slow, Reader::NeverReads][..])
        .prop_map(|reader| (reader, true, Activity::Idle));
    let reader = prop_oneof![
        1 => select(&[Reader::Fast, Reader::Slow][..]),
        1 => generate_interval(28).prop_map(Reader::Trickles),
        2 => generate_interval(28).prop_map(Reader::Stalls),
    ];
    let activity = prop_oneof![
        generate_burst(1..60).prop_map(Activity::Downloads),
        generate_burst(1..40).prop_map(Activity::PipelinesToStore),
        generate_burst(1..30).prop_map(Activity::PipelinesToUpstream),
        generate_burst(1..14).prop_map(Activity::SendsToItself),
    ];
    let other = (reader, activity).prop_map(|(reader, activity)| (reader, false, activity));
    let client = (prop_oneof![1 => subscriber, 3 => other], generate_backlog_unit()).prop_map(
        |((reader, is_subscriber, activity), backlog)| {
            // Only `Bytes`: the feed alone does not exceed the `lag` of `ITEM_BACKLOG`.
            let backlog = backlog.map(|_| BacklogUnit::Bytes);
            Client { connect_tick: 0, reader, is_subscriber, backlog, activity }
        },
    );
    (generate_base_case(), vec(client, 1..3)).prop_map(|(mut case, clients)| {
        case.clients.extend(clients);
        case.policy = SlowMember::default();
        // A subscriber that never reads is then far beyond `lag` while the feed continues.
        case.feed_burst.tick = case.feed_burst.tick.min(8);
        case.feed_burst.count = case.feed_burst.count.max(10);
        case
    })
}

/// Cases in which several origins fill one client's queue, while another sends it short messages.
pub fn generate_fan_in_case() -> impl Strategy<Value = Case> {
    let target = HEALTHY_CLIENT_COUNT;
    (generate_base_case(), generate_backlog_unit(), vec(generate_burst(4..9), 3..8)).prop_map(
        move |(mut case, backlog, bursts)| {
            let create_client =
                |activity| Client { is_subscriber: false, activity, ..create_healthy_client(None) };
            case.clients.push(Client {
                reader: Reader::Stalls(0..28),
                backlog,
                ..create_client(Activity::Idle)
            });
            case.clients.push(create_client(Activity::SendsUnrelated(target)));
            for burst in bursts {
                let burst = Burst { tick: 1 + burst.tick / 3, ..burst };
                case.clients.push(create_client(Activity::Sends(burst, [target; 2])));
            }
            case
        },
    )
}

/// A case with only the healthy clients, and no faults.
fn generate_base_case() -> impl Strategy<Value = Case> {
    let route =
        select(&[Route::Group, Route::Relayed, Route::ManualBroadcast, Route::Declared][..]);
    let policy =
        select(&[SlowMember::EvictClients, SlowMember::EvictClients, SlowMember::Drop][..]);
    let optional_burst = |limit| {
        prop_oneof![Just(Burst { tick: FEED_TICKS.start, count: 0 }), generate_burst(1..limit)]
    };
    let sizes = (1..3usize, select(&[0, 0, 0, 7][..]));
    (any::<u64>(), sizes, route, policy, optional_burst(64), optional_burst(12), 0..20u32).prop_map(
        |(seed, sizes, route, policy, feed_burst, notifications, store_ready_tick)| Case {
            seed,
            loop_count: sizes.0,
            route,
            policy,
            idle_member_count: sizes.1,
            clients: [None, Some(BacklogUnit::Bytes)].map(create_healthy_client).into(),
            feed_burst,
            notifications,
            outage: None,
            freeze_tick: None,
            store_ready_tick,
            ask_timeout: Duration::from_secs(60),
            has_heartbeats: false,
        },
    )
}

fn create_healthy_client(backlog: Option<BacklogUnit>) -> Client {
    let activity = Activity::Polls;
    Client { connect_tick: 0, reader: Reader::Fast, is_subscriber: true, backlog, activity }
}

fn generate_client() -> impl Strategy<Value = Client> {
    let reader = prop_oneof![
        4 => select(&[Reader::Fast, Reader::Slow, Reader::Slow, Reader::NeverReads][..]),
        1 => generate_interval(30).prop_map(Reader::Trickles),
        2 => generate_interval(35).prop_map(Reader::Stalls),
        1 => generate_interval(30).prop_map(Reader::WithholdsAcks),
        1 => prop_oneof![(1..20u32).prop_map(Reader::Vanishes), (1..20u32).prop_map(Reader::Resets)],
    ];
    // Most direct messages have one target, so that several origins fill one queue.
    let target = || select(&[0, 0, 0, 1, 2][..]).prop_map(|index| HEALTHY_CLIENT_COUNT + index);
    let activity = prop_oneof![
        3 => Just(Activity::Idle),
        2 => select(&[Activity::Polls, Activity::Rejoins, Activity::HangsUp][..]),
        1 => generate_burst(1..30).prop_map(Activity::PipelinesToUpstream),
        1 => generate_burst(1..30).prop_map(Activity::PipelinesToStore),
        2 => generate_burst(1..40).prop_map(Activity::Downloads),
        4 => (generate_burst(1..20), [target(), target()])
            .prop_map(|(burst, targets)| Activity::Sends(burst, targets)),
        1 => generate_burst(1..14).prop_map(Activity::SendsToItself),
    ];
    let connect_tick = prop_oneof![2 => Just(0), 1 => 0..12u32];
    (connect_tick, reader, prop::bool::weighted(0.6), generate_backlog_unit(), activity).prop_map(
        |(connect_tick, reader, is_subscriber, backlog, activity)| {
            // After the end of its stream it could not acknowledge.
            let backlog = backlog.filter(|_| !matches!(activity, Activity::HangsUp));
            Client { connect_tick, reader, is_subscriber, backlog, activity }
        },
    )
}

fn generate_backlog_unit() -> impl Strategy<Value = Option<BacklogUnit>> {
    select(&[None, None, None, Some(BacklogUnit::Bytes), Some(BacklogUnit::Items)][..])
}

fn generate_burst(count: Range<usize>) -> impl Strategy<Value = Burst> {
    (FEED_TICKS.start..16, count).prop_map(|(tick, count)| Burst { tick, count })
}

fn generate_interval(max_length: u32) -> impl Strategy<Value = Range<u32>> {
    (0..12u32, 1..max_length).prop_map(|(start, length)| start..start + length)
}
