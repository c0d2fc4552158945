//! Every bound on an actor's queues, with its default and the reason for it.

use std::num::NonZeroU64;
use std::time::Duration;

use crate::error::{Error, require};
use crate::setters::setters;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// Room for one origin's work that is already queued in 256 full mailboxes upstream.
const HARD_ITEMS: usize = 256 * 1024;
/// Room for 64 of the largest default frames.
const HARD_BYTES: usize = 64 * MIB;

/// The watermarks of one measure of a queue.
#[doc(alias("watermark", "WriteBufferWaterMark"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marks {
    /// At or below this level, every origin that the queue paused resumes.
    pub low: usize,
    /// Anything added above this level is accepted, and pauses its origin.
    pub high: usize,
    /// How much one origin may have above the high watermark before it is refused.
    pub hard: usize,
}

/// The watermarks of a queue, which is full when either measure is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// Counts items.
    pub items: Marks,
    /// Adds up weights. An item weighs as much as the frame that caused it, unless it is
    /// given a weight with [`Addr::weigh`](crate::Addr::weigh) or
    /// [`Job::weight`](crate::Job::weight).
    pub bytes: Marks,
}

/// What happens to a receiver that falls too far behind [shared traffic](crate::manual::backpressure).
///
/// It applies to a client that is [`Limits::lag`] bytes behind, is not reading, and has had a
/// message waiting for [`Limits::grace`]. In a [`Group`](crate::Group) that is set to `Evict` or
/// `Drop`, it also applies to an outbound connection or a backlog that is as far behind, and to any
/// member whose mailbox reaches its hard limit.
#[doc(alias = "slow_consumer")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SlowMember {
    /// `Evict` for accepted connections, and `Pace` for the application's own actors and
    /// outbound connections.
    #[default]
    EvictClients,
    /// It handles what it was sent, and ends with [`Exit::Evicted`](crate::Exit::Evicted). A
    /// connection gets [`Limits::linger`] for its output, and is then reset.
    Evict,
    /// It misses messages until it catches up. [`Actor::lagged`](crate::Actor::lagged) then
    /// gives the exact count, in the place of the gap.
    Drop,
    /// The sender waits for it, however long that takes.
    Pace,
}

impl SlowMember {
    /// Whether it applies to the application's own actors too.
    pub(crate) fn applies_to_all(self) -> bool {
        matches!(self, Self::Evict | Self::Drop)
    }
}

/// The bounds of one actor. Set them for a runtime with
/// [`Builder::limits`](crate::Builder::limits), or for some actors with
/// [`Loops::with_limits`](crate::Loops::with_limits).
///
/// ```
/// use pinloop::{Capacity, Limits};
///
/// let limits = Limits::default().mailbox(Capacity::items(16, 64));
/// let runtime = pinloop::Runtime::builder().limits(limits).build()?;
/// # Ok::<(), pinloop::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Messages not yet handled. Default: 256 to 1,024 items, 256 KiB to 1 MiB.
    #[doc(alias = "mailbox_capacity")]
    pub mailbox: Capacity,
    /// Jobs and asks in flight. Each may come back as a large reply, so the default is
    /// smaller: 32 to 128 items, 256 KiB to 1 MiB.
    ///
    /// A connection with ordered replies is allowed fewer at first: an eighth of the high watermark, but
    /// at least 16. Each
    /// small reply adds one. A large reply lowers it to as many such as fit in the byte watermark, but
    /// not below 4: by default, to 10 after a reply of 100 KiB.
    #[doc(alias = "max_in_flight")]
    pub requests: Capacity,
    /// Bytes written or held that the kernel has not taken. The default high watermark is four
    /// full reads, so that a peer that keeps up never meets it: 64 KiB to 256 KiB.
    pub output: Marks,
    /// What happens to a client that lags behind shared traffic other than a publish, whose group
    /// has its own policy. `Evict` and `Drop` make all traffic from other origins shared.
    pub slow_client: SlowMember,
    /// How long shared traffic may wait for a client that is [`lag`](Self::lag) behind and not
    /// reading, before the policy applies. Default: 1 s.
    #[doc(alias = "slow_consumer_timeout")]
    pub grace: Duration,
    /// A client that drains this many bytes of shared traffic a second is reading, and is waited
    /// for. Default: 1,000,000.
    #[doc(alias = "min_read_rate")]
    pub normal_speed: NonZeroU64,
    /// How many bytes of shared traffic a client's queue holds before it pauses or evicts.
    /// Default: 8 MiB.
    #[doc(alias = "max_pending")]
    pub lag: usize,
    /// While a supervised actor waits to restart or reconnect, fail asks at once with
    /// [`Failure::Unavailable`](crate::Failure::Unavailable). By default they wait, until their timeout.
    pub fail_asks_while_down: bool,
    /// How long a peer may take no output while some waits, or leave a frame of more than 64 KiB
    /// unfinished. Default: 30 s.
    #[doc(alias("write_timeout", "send_timeout"))]
    pub stall: Duration,
    /// After its last byte, a closing connection waits for the peer's end of stream, or for
    /// this much silence. Closing sooner could reset the peer before it has read. Default: 2 s.
    #[doc(alias("close_timeout", "lingering_close"))]
    pub linger: Duration,
    /// How long connecting and handshakes may take. Default: 10 s.
    #[doc(alias("connect_timeout", "handshake_timeout"))]
    pub handshake: Duration,
}

impl Marks {
    setters! { hard: usize }

    /// Marks for bytes, with the default hard limit of 64 MiB.
    pub const fn bytes(low: usize, high: usize) -> Self {
        Self { low, high, hard: HARD_BYTES }
    }

    fn check(&self, queue: &str, unit: &str) -> Result<(), Error> {
        let Self { low, high, hard } = self;
        require(
            low <= high,
            format_args!("{queue}: the low mark ({low} {unit}) is above the high mark ({high})"),
        )?;
        require(*hard > 0, format_args!("{queue}: the hard limit must be above 0 {unit}"))
    }
}

impl Capacity {
    /// Marks for items, with the default hard limit of 262,144 and the default watermarks for bytes.
    pub const fn items(low: usize, high: usize) -> Self {
        Self { items: Marks { low, high, hard: HARD_ITEMS }, bytes: Marks::bytes(256 * KIB, MIB) }
    }

    setters! { bytes: Marks }

    pub(crate) fn check(&self, queue: &str) -> Result<(), Error> {
        self.items.check(queue, "items")?;
        self.bytes.check(queue, "bytes")
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            mailbox: Capacity::items(256, 1024),
            requests: Capacity::items(32, 128),
            output: Marks::bytes(64 * KIB, 256 * KIB),
            slow_client: SlowMember::default(),
            grace: Duration::from_secs(1),
            normal_speed: const { NonZeroU64::new(1_000_000).unwrap() },
            lag: 8 * MIB,
            fail_asks_while_down: false,
            stall: Duration::from_secs(30),
            linger: Duration::from_secs(2),
            handshake: Duration::from_secs(10),
        }
    }
}

impl Limits {
    setters! {
        mailbox: Capacity,
        requests: Capacity,
        output: Marks,
        slow_client: SlowMember,
        grace: Duration,
        normal_speed: NonZeroU64,
        lag: usize,
        fail_asks_while_down: bool,
        stall: Duration,
        linger: Duration,
        handshake: Duration,
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.mailbox.check("mailbox")?;
        self.requests.check("requests")?;
        self.output.check("output", "bytes")?;
        require(!self.stall.is_zero(), format_args!("the stall deadline must be above zero"))?;
        require(
            !self.handshake.is_zero(),
            format_args!("the handshake deadline must be above zero"),
        )
    }
}
