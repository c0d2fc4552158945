//! A `tracing` subscriber that passes each event to actors. It is global, so it has a process.

mod common;

use std::assert_matches;
use std::io;
use std::sync::OnceLock;

use common::TEST_TIMEOUT;
use common::fixtures::*;
use pinloop::{Addr, Exit, Group, GroupConfig, Limits, Runtime, SlowMember};

static LOG: OnceLock<(Addr<()>, Group<()>)> = OnceLock::new();

fn forward() -> io::Sink {
    if let Some((actor, group)) = LOG.get() {
        let _ = (actor.send(()), group.publish(()));
    }
    io::sink()
}

#[test]
fn a_subscriber_may_send_to_a_full_mailbox_and_publish_to_a_group_that_evicts() {
    tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_writer(forward).init();
    // The runtime's limits bound the publishes that wait on a blocked loop.
    let mut limits = Limits::default();
    limits.mailbox.items.hard = 100;
    let runtime = Runtime::builder().loops(2).limits(limits).build().unwrap();
    let (logger, logged) = recorder(&nth(&runtime, 0).with_limits(Limits::default()).unwrap());
    let mut config = GroupConfig::default();
    config.policy = SlowMember::Evict;

    let (group, slow) = (Group::with_config(config), handler(&nth(&runtime, 1), |(), _| {}));
    group.join(slow.clone());
    let blocked = Latch::block(&nth(&runtime, 1));
    LOG.set((logger, group)).unwrap();

    on_loop(&nth(&runtime, 0), || (0..5000).for_each(|_| tracing::info!("event")));
    take(&logged, 5000);
    blocked.open();
    assert_matches!(slow.join(TEST_TIMEOUT), Ok(Exit::Evicted));
}
