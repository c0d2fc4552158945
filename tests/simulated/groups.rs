//! What shared traffic does about a client that does not read.

use std::assert_matches;
use std::io::ErrorKind;
use std::time::Duration;

use pinloop::sim::{self, Peer, Sim};
use pinloop::{Exit, Group, GroupConfig, SlowMember, Source};

use crate::common::fixtures::{handler, nth};
use crate::common::script::{Notes, On, echo, noting_exits};
use crate::{AT, MILLISECOND, SECOND, assert_about, sims, time_until};

const LINE: usize = 100_000;
const LAG: usize = 8 << 20;

/// A group of one connection, and a source that publishes to it.
struct Channel<'a> {
    sim: &'a Sim,
    group: Group<String>,
    source: Source,
    client: Peer,
    exits: Notes<Exit>,
}

impl<'a> Channel<'a> {
    fn new(sim: &'a Sim, policy: SlowMember) -> Self {
        Self::with(sim, GroupConfig::default().policy(policy))
    }

    fn with(sim: &'a Sim, config: GroupConfig) -> Self {
        let group = Group::with_config(config);
        let joined = group.clone();
        let (server, exits) = noting_exits(move |on, cx| match on {
            On::Started => drop(joined.join(cx.addr())),
            _ => echo(on, cx),
        });
        nth(sim, 0).listen(AT, server).unwrap();
        let client = sim.client(AT).unwrap();
        sim.settle();
        Self { sim, group, source: Source::new(), client, exits }
    }

    fn publish(&self) {
        self.source.enter(|| self.group.publish("x".repeat(LINE - 1))).unwrap();
        self.sim.settle();
    }

    fn fill(&self) {
        for _ in 0..1000 {
            self.publish();
            if self.source.is_paused() {
                return;
            }
        }
        panic!("the publisher was never paused");
    }

    /// Publishes `bytes` without being paused.
    fn publish_bytes(&self, bytes: usize) {
        for _ in 0..bytes / LINE {
            self.publish();
            assert!(!self.source.is_paused());
        }
    }

    fn wait(&self) -> Duration {
        time_until(self.sim, || !self.source.is_paused())
    }

    /// Reads all that there is, and returns the number of lines.
    fn catch_up(&mut self) -> u64 {
        let reads = std::iter::repeat_with(|| (self.sim.settle(), self.client.received().len()).1);
        (reads.take_while(|length| *length > 0).sum::<usize>() / LINE) as u64
    }
}

#[test]
fn a_stalled_member_below_lag_pauses_nobody_and_is_evicted_when_it_reaches_lag() {
    for sim in sims(2).take(3) {
        let mut channel = Channel::new(&sim, SlowMember::default());
        channel.publish_bytes(LAG);
        sim.advance(10 * SECOND);
        assert!(sim.paused()[0].lag.is_some() && sim.snapshot().loops[0].lagging_clients == 1);
        assert_eq!(channel.group.stats().evicted, 0);
        channel.publish_bytes(10 * LINE);
        assert_eq!((channel.group.stats().evicted, channel.group.len()), (1, 0));
        assert_about(time_until(&sim, || channel.exits.count() == 1), 2 * SECOND);
        assert_matches!(channel.exits.all()[0], Exit::Evicted);
        assert_eq!(channel.client.rest().unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
}

#[test]
fn an_evicted_client_that_reads_all_of_its_output_still_sees_a_reset() {
    for sim in sims(2) {
        let mut channel = Channel::new(&sim, SlowMember::default());
        channel.publish();
        channel.group.evict_all();
        assert_eq!(channel.client.line().len(), LINE - 1);
        assert_eq!(channel.client.rest().unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
}

#[test]
fn a_flood_is_paused_at_half_the_hard_limit_until_the_grace_of_the_oldest_message_ends() {
    for sim in sims(2).take(2) {
        let channel = Channel::new(&sim, SlowMember::default());
        channel.fill();
        let queued_bytes = channel.group.stats().published as usize * LINE;
        assert!(queued_bytes.abs_diff(32 << 20) < 10 * LINE, "{queued_bytes}");
        channel.wait();
        assert_about(sim.elapsed(), SECOND);
        assert_eq!(channel.group.stats().evicted, 1);
    }
}

#[test]
fn a_member_that_pauses_for_less_than_the_grace_loses_nothing_beside_a_stalled_one() {
    for sim in sims(2).take(2) {
        let mut channel = Channel::new(&sim, SlowMember::default());
        let _stalled = sim.client(AT).unwrap();
        sim.settle();
        let mut line_count = 0;
        for _ in 0..12 {
            channel.publish_bytes(10 * LINE);
            line_count += channel.catch_up();
            sim.advance(100 * MILLISECOND);
        }
        channel.publish_bytes(2 * LAG);
        sim.advance(900 * MILLISECOND);
        line_count += channel.catch_up();
        let stats = channel.group.stats();
        assert_eq!((stats.evicted, line_count), (1, stats.published));
    }
}

#[test]
fn a_member_misses_messages_only_until_it_catches_up() {
    for sim in sims(2).take(3) {
        let mut channel = Channel::new(&sim, SlowMember::Drop);
        channel.publish_bytes(LAG + 10 * LINE);
        sim.advance(1100 * MILLISECOND);
        channel.publish_bytes(7 * LINE);
        assert_eq!(channel.catch_up(), channel.group.stats().delivered);
        channel.publish();
        assert_eq!((channel.catch_up(), channel.group.stats().dropped), (1, 7));
    }
}

#[test]
fn a_publisher_that_ignores_its_pause_evicts_a_slow_reader_within_the_hard_limit() {
    let sim = Sim::new(1);
    let mut channel = Channel::new(&sim, SlowMember::default());
    while channel.group.stats().evicted == 0 {
        (0..10).for_each(|_| channel.publish());
        (0..2).for_each(|_| (channel.client.received_up_to(LINE), sim.advance(10 * MILLISECOND)).1);
        assert!(sim.snapshot().memory_used < 64 << 20);
    }
    sim.until(|| channel.exits.count() == 1);
    assert_matches!(channel.exits.all()[0], Exit::Evicted);
}

#[test]
fn a_pacing_group_waits_until_the_member_reads_or_its_stall_deadline_ends_it() {
    for sim in sims(2) {
        let mut channel = Channel::new(&sim, SlowMember::Pace);
        channel.fill();
        sim.advance(20 * SECOND);
        assert!(channel.source.is_paused());
        assert_eq!(channel.catch_up(), channel.group.stats().published);
        assert!(!channel.source.is_paused());
        channel.fill();
        assert_eq!(channel.wait().as_secs_f64().round(), 30.0);
        assert_matches!(channel.exits.all()[..], [Exit::Stalled]);
    }
}

#[test]
fn a_long_burst_does_not_evict_a_member_that_reads_at_a_normal_speed() {
    for sim in sims(2).take(3) {
        let (mut channel, mut read) = (Channel::new(&sim, SlowMember::Evict), 0);
        while sim.elapsed() < 5 * SECOND {
            if !channel.source.is_paused() {
                channel.fill();
            }
            sim.advance(100 * MILLISECOND);
            read += channel.client.received().len();
        }
        assert!((5_000_000..8_000_000).contains(&read), "{read}");
        assert_eq!(channel.group.stats().evicted, 0);
    }
}

#[test]
fn a_fast_member_with_a_rare_slow_callback_outlasts_a_flood() {
    for sim in sims(2).take(1) {
        let (group, source, mut handled) = (Group::new(), Source::new(), 0);
        group.join(handler(&nth(&sim, 1), move |(), _| {
            handled += 1;
            sim::spend(Duration::from_micros(if handled % 200 == 0 { 300 } else { 20 }));
        }));
        while sim.elapsed() < 3 * SECOND {
            source.enter(|| (0..2000).try_for_each(|_| group.publish(()).map(drop))).unwrap();
            sim.until(|| !source.is_paused());
            assert_eq!(group.stats().evicted, 0);
        }
    }
}

#[test]
fn a_blocked_loop_paces_the_publisher_and_evicts_nobody() {
    for sim in sims(2) {
        let (group, source) = (Group::new(), Source::new());
        group.join(handler(&nth(&sim, 1), |(), _| {}));
        sim.settle();
        sim.stall("loop-1", 60 * SECOND);
        source.enter(|| (0..2000).try_for_each(|_| group.publish(()).map(drop))).unwrap();
        assert_about(time_until(&sim, || !source.is_paused()), 60 * SECOND);
        assert_eq!(group.stats().evicted, 0);
    }
}

#[test]
fn a_member_leaves_each_of_its_groups_as_it_ends() {
    for sim in sims(2) {
        let groups = [Group::new(), Group::new(), Group::new()];
        let [ends, stays] = [(); 2].map(|()| sim.spawn(|| Idle).unwrap());
        for group in &groups {
            assert!(group.join(ends.clone()) && group.join(stays.clone()));
        }
        assert!(groups[0].leave(&ends) && groups[1].leave(&ends) && groups[1].join(ends.clone()));
        ends.stop();
        sim.until(|| ends.is_closed());
        groups[0].join(ends.clone());
        assert_eq!(groups.each_ref().map(Group::len), [1; 3]);
        assert_eq!(groups.each_ref().map(|group| group.publish(()).unwrap()), [1; 3]);
    }
}

struct Idle;

impl pinloop::Actor for Idle {
    type Message = ();

    fn message(&mut self, (): (), _: &mut pinloop::Context<Self>) {}
}
