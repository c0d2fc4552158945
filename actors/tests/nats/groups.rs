//! Groups across nodes, and their policies for a node that is slow.

use std::assert_matches;
use std::sync::mpsc::{self, Receiver, Sender};

use pinloop::{
    Actor, Addr, Context, Exit, Failure, GroupConfig, Limits, Loops, Reason, SlowMember, Source,
};
use pinloop_actors::nats::{ClusterGroup, EventKind, Node};

use crate::common::each::each;
use crate::common::{TEST_TIMEOUT, wait_until};
use crate::rig::{Broker, Peer, SHORT};

type Item = (u64, String);

/// Enough items to put a node that takes none past 32 MiB, where a flood pauses for the grace.
const MANY: u64 = 50_000;

/// Passes on each number, or `Err` with the size of a gap.
struct Member(Sender<Result<u64, u64>>);

/// A publisher, a node that keeps up, and a node that takes nothing until it is released.
struct Trio {
    peers: [Peer; 3],
    groups: [ClusterGroup<Item>; 3],
    quick: Receiver<Result<u64, u64>>,
    slow: Receiver<Result<u64, u64>>,
    slow_member: Addr<Item>,
    _broker: Broker,
}

impl Actor for Member {
    type Message = Item;

    fn message(&mut self, (number, _): Item, _: &mut Context<Self>) {
        let _ = self.0.send(Ok(number));
    }

    fn lagged(&mut self, missed: u64, _: &mut Context<Self>) {
        let _ = self.0.send(Err(missed));
    }
}

fn join(loops: &Loops, group: &ClusterGroup<Item>) -> (Addr<Item>, Receiver<Result<u64, u64>>) {
    let (sender, seen) = mpsc::channel();
    let member = loops.spawn(|| Member(sender)).unwrap();
    group.local().join(member.clone());
    (member, seen)
}

fn terms(policy: SlowMember) -> GroupConfig {
    let mut config = GroupConfig::default();
    config.policy = policy;
    config
}

/// Blocks the loop that is set aside, until the result is dropped.
fn block_aside(peer: &Peer) -> (Loops, Sender<()>) {
    let (aside, (release, released)) = (peer.runtime.named("aside").unwrap(), mpsc::channel());
    each(&aside, move |(): ()| _ = released.recv()).send(()).unwrap();
    (aside, release)
}

fn item(number: u64) -> Item {
    (number, "x".repeat(1000))
}

#[track_caller]
fn assert_gets(seen: &Receiver<Result<u64, u64>>, numbers: std::ops::Range<u64>) {
    numbers.for_each(|number| assert_eq!(seen.recv_timeout(TEST_TIMEOUT), Ok(Ok(number))));
}

impl Trio {
    /// `policies` are the publisher's and the slow node's. One that paces gives no credit while
    /// its member is stuck, which makes the whole node slow.
    fn new([publisher, slow]: [SlowMember; 2]) -> (Self, Sender<()>) {
        let broker = Broker::start();
        let mut slow_limits = Limits::default();
        // A policy applies to the members on a blocked loop at the runtime's hard limit.
        slow_limits.mailbox.items.hard = 5000;
        let peers = [Limits::default(), Limits::default(), slow_limits].map(|limits| {
            Peer::with_limits(Node::builder(broker.url()).timeout(5 * SHORT), limits)
        });
        let policies = [publisher, SlowMember::Pace, slow];
        let groups = [0, 1, 2].map(|at| peers[at].node.group("g", terms(policies[at])).unwrap());
        wait_until("all have met", || groups.iter().all(|group| group.peers() == 2));
        let (aside, release) = block_aside(&peers[2]);
        let ((_, quick), (slow_member, slow)) =
            (join(&peers[1].runtime, &groups[1]), join(&aside, &groups[2]));
        (Self { peers, groups, quick, slow, slow_member, _broker: broker }, release)
    }

    fn publish(&self, numbers: std::ops::Range<u64>) {
        numbers.clone().for_each(|number| self.groups[0].publish(item(number)).unwrap());
        assert_gets(&self.quick, numbers);
    }
}

#[test]
#[ignore = "needs nats-server"]
fn every_member_gets_each_publish_once_until_its_node_leaves() {
    let broker = Broker::start();
    let peers = [(); 3].map(|()| broker.hasty_peer());
    let group = |peer: &Peer| peer.node.group("a.b *", terms(SlowMember::Pace)).unwrap();
    let mut groups: Vec<_> = peers.iter().map(group).collect();
    wait_until("all have met", || groups.iter().all(|group| group.peers() == 2));
    let seen = [0, 1, 2].map(|at| join(&peers[at].runtime, &groups[at]).1);

    let refused = groups[0].publish((0, "x".repeat(1 << 20))).unwrap_err();
    assert_matches!(refused.reason, Failure::Unavailable(cause) if cause.contains("too large"));
    for group in &groups {
        (0..2000).for_each(|number| group.publish(item(number)).unwrap());
        seen.iter().for_each(|seen| assert_gets(seen, 0..2000));
    }
    assert!(peers.iter().all(|peer| peer.events().is_empty()));
    groups.pop();
    wait_until("the others notice", || groups.iter().all(|group| group.peers() == 1));
}

#[test]
#[ignore = "needs nats-server"]
fn a_slow_node_is_evicted_with_its_members_and_then_starts_afresh() {
    let (trio, release) = Trio::new([SlowMember::Evict, SlowMember::Pace]);
    trio.publish(0..MANY);
    trio.peers[0].expect("EvictedPeer");
    drop(release);
    assert_matches!(trio.slow_member.join(TEST_TIMEOUT), Ok(Exit::Evicted));
    trio.peers[2].expect("Evicted");
    let seen: Vec<_> = trio.slow.try_iter().collect();
    assert!(seen.len() < MANY as usize && seen.iter().copied().eq((0..seen.len() as u64).map(Ok)));

    wait_until("the node is back", || trio.groups[0].peers() == 2);
    let (_, newcomer) = join(&trio.peers[2].runtime, &trio.groups[2]);
    trio.publish(MANY..MANY + 10);
    assert_gets(&newcomer, MANY..MANY + 10);
}

#[test]
#[ignore = "needs nats-server"]
fn a_slow_node_misses_messages_and_its_members_learn_how_many() {
    let (trio, release) = Trio::new([SlowMember::Drop, SlowMember::Pace]);
    trio.publish(0..MANY);
    drop(release);
    let (mut next, mut dropped) = (0, 0);
    while next < MANY {
        match trio.slow.recv_timeout(TEST_TIMEOUT).unwrap() {
            Ok(number) => assert_eq!(number, std::mem::replace(&mut next, number + 1)),
            Err(missed) => (next, dropped) = (next + missed, dropped + missed),
        }
    }
    assert!(next == MANY && dropped > 0);
    trio.publish(MANY..MANY + 10);
    assert_gets(&trio.slow, MANY..MANY + 10);
    assert_eq!(trio.peers[2].events(), [EventKind::Gap { missed: dropped }]);
}

#[test]
#[ignore = "needs nats-server"]
fn a_slow_node_sets_the_pace() {
    let (trio, release) = Trio::new([SlowMember::Pace; 2]);
    let (source, mut next) = (Source::new(), 0);
    wait_until("the publisher is held well past the grace", || {
        while !source.is_paused() {
            source.enter(|| trio.groups[0].publish(item(next))).unwrap();
            next += 1;
            assert!(next < 10_000);
        }
        source
            .pauses()
            .iter()
            .any(|pause| pause.reason == Reason::Group && pause.lasted > 2 * SHORT)
    });
    drop(release);
    assert_gets(&trio.quick, 0..next);
    trio.publish(next..10_000);
    assert_gets(&trio.slow, 0..10_000);
}

#[test]
#[ignore = "needs nats-server"]
fn a_slow_member_is_evicted_alone() {
    let (trio, release) = Trio::new([SlowMember::Evict; 2]);
    let (_, neighbour) = join(&trio.peers[2].runtime, &trio.groups[2]);
    trio.publish(0..10_000);
    assert_gets(&neighbour, 0..10_000);
    drop(release);
    assert_matches!(trio.slow_member.join(TEST_TIMEOUT), Ok(Exit::Evicted));
    assert!(trio.peers.iter().all(|peer| peer.events().is_empty()));
}
