//! Group subscriptions, `Answers` as a `Stream`, and application errors.

use std::error::Error;
use std::io;
use std::pin::Pin;
use std::task::{self, Poll, Waker};

use futures_core::Stream;
use pinloop::sim::Sim;
use pinloop::{Actor, Context, Failure, Group, GroupConfig, SlowMember, Source, StreamReply};
use pinloop::{Subscription, SubscriptionError};

use crate::{SECOND, sims};

const MESSAGE_BYTES: usize = 64 * 1024;

/// Returns the items that are ready, and whether the stream has ended.
fn take_ready<S: Stream + Unpin>(stream: &mut S) -> (Vec<S::Item>, bool) {
    let mut items = Vec::new();
    loop {
        match Pin::new(&mut *stream).poll_next(&mut task::Context::from_waker(Waker::noop())) {
            Poll::Ready(Some(item)) => items.push(item),
            end => return (items, end.is_ready()),
        }
    }
}

fn subscribe(sim: &Sim, policy: SlowMember) -> (Group<u32>, Subscription<u32>) {
    let group = Group::with_config(GroupConfig::default().policy(policy));
    let subscription = group.subscribe_weighing(sim, |_| MESSAGE_BYTES).unwrap();
    (group, subscription)
}

/// Publishes 0 to 199, which is more than `Limits::lag`, and waits beyond the grace.
fn exceed_lag(sim: &Sim, group: &Group<u32>) -> Source {
    let source = Source::new();
    for number in 0..200 {
        source.enter(|| group.publish(number)).unwrap();
    }
    sim.advance(3 * SECOND);
    source
}

#[test]
fn subscription_gets_later_publishes_in_order_and_ends_at_shutdown() {
    for mut sim in sims(2) {
        let group = Group::new();
        group.publish(0).unwrap();
        let mut subscription = group.subscribe(&sim).unwrap();
        group.publish(1).unwrap();
        sim.settle();
        assert_eq!(take_ready(&mut subscription), (vec![Ok(1)], false));
        group.publish(2).unwrap();
        assert!(sim.shutdown().is_clean());
        assert_eq!(take_ready(&mut subscription), (vec![Ok(2)], true));
    }
}

#[test]
fn stalled_subscription_is_evicted_and_pauses_nobody() {
    for sim in sims(2) {
        let (group, mut subscription) = subscribe(&sim, SlowMember::EvictClients);
        assert!(!exceed_lag(&sim, &group).is_paused());
        let expected = (0..200).map(Ok).chain([Err(SubscriptionError::Evicted)]).collect();
        assert_eq!(take_ready(&mut subscription), (expected, true));
        assert_eq!((group.len(), group.stats().evicted), (0, 1));
    }
}

#[test]
fn drop_policy_reports_the_gap_at_its_position() {
    for sim in sims(2) {
        let (group, mut subscription) = subscribe(&sim, SlowMember::Drop);
        let source = exceed_lag(&sim, &group);
        source.enter(|| group.publish(200)).unwrap();
        sim.settle();
        assert_eq!(take_ready(&mut subscription).0, Vec::from_iter((0..200).map(Ok)));
        source.enter(|| group.publish(201)).unwrap();
        sim.settle();
        assert_eq!(take_ready(&mut subscription).0, [Err(SubscriptionError::Lagged(1)), Ok(201)]);
    }
}

#[test]
fn pace_policy_pauses_the_publisher_until_the_subscription_is_dropped() {
    for sim in sims(2) {
        let (group, subscription) = subscribe(&sim, SlowMember::Pace);
        let source = exceed_lag(&sim, &group);
        assert!(source.is_paused());
        drop(subscription);
        sim.until(|| !source.is_paused() && group.is_empty());
    }
}

struct Forwarder(Option<Subscription<u32>>, Group<u32>);

impl Actor for Forwarder {
    type Message = !;

    fn started(&mut self, cx: &mut Context<Self>) {
        let (mut input, output) = (self.0.take().unwrap(), self.1.clone());
        cx.spawn_background(async move |_| {
            while let Some(number) = input.next().await.map_err(Failure::application)? {
                output.publish(number)?;
            }
            Ok(())
        });
    }

    fn message(&mut self, _: !, _: &mut Context<Self>) {}
}

#[test]
fn publish_wakes_a_waiting_task() {
    for sim in sims(2) {
        let (input, subscription) = subscribe(&sim, SlowMember::EvictClients);
        let (output, mut forwarded) = subscribe(&sim, SlowMember::EvictClients);
        sim.spawn(|| Forwarder(Some(subscription), output)).unwrap();
        for number in 0..3 {
            input.publish(number).unwrap();
            sim.settle();
            assert_eq!(take_ready(&mut forwarded).0, [Ok(number)]);
        }
    }
}

struct Answerer;

impl Actor for Answerer {
    type Message = StreamReply<u32>;

    fn message(&mut self, reply: StreamReply<u32>, _: &mut Context<Self>) {
        reply.try_send(7).unwrap();
    }
}

#[test]
fn answers_stream_ends_after_its_failure() {
    let sim = Sim::new(0);
    let mut answers = sim.spawn(|| Answerer).unwrap().ask_stream(4, |reply| reply).unwrap();
    sim.settle();
    assert_eq!(take_ready(&mut answers), (vec![Ok(7), Err(Failure::Unanswered)], true));
}

#[test]
fn application_error_is_the_source_and_does_not_enlarge_failure() {
    let failure = Failure::application(io::Error::other("disk full"));
    assert_eq!(failure.to_string(), "disk full");
    assert!(failure.source().unwrap().is::<io::Error>());
    assert!(matches!(&failure, Failure::Application(error) if error.is::<io::Error>()));
    assert_eq!(Failure::application(failure.clone()), failure);
    assert_ne!(Failure::application("disk full"), failure);
    assert_eq!(size_of::<Failure>(), 3 * size_of::<usize>());
}
