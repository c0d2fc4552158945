//! Exact losses, from a peer that is played by hand with the documented envelopes.

use std::sync::mpsc;
use std::thread;

use async_nats::{Client, Message, Subject, Subscriber};
use futures_util::StreamExt;
use pinloop::Failure;
use pinloop_actors::nats::{EventKind, RemoteReply};
use tokio::runtime::Runtime;

use crate::common::TEST_TIMEOUT;
use crate::common::each::each;
use crate::rig::Broker;

/// A bare client that listens on one subject.
struct Puppet {
    own: &'static str,
    frames: Subscriber,
    client: Client,
    tokio: Runtime,
}

impl Puppet {
    fn new(broker: &Broker, own: &'static str) -> Self {
        let tokio = Runtime::new().unwrap();
        let client = tokio.block_on(async_nats::connect(broker.url())).unwrap();
        let frames = tokio.block_on(client.subscribe(own)).unwrap();
        // A round trip, after which the broker has the subscription.
        tokio.block_on(client.request("nobody", "".into())).unwrap_err();
        Self { own, frames, client, tokio }
    }

    fn send(&self, to: &Subject, parts: &[&[u8]]) {
        let sending = self.client.publish_with_reply(to.clone(), self.own, parts.concat().into());
        self.tokio.block_on(sending).unwrap();
    }

    fn next(&mut self) -> Message {
        let next = async { tokio::time::timeout(TEST_TIMEOUT, self.frames.next()).await };
        self.tokio.block_on(next).unwrap().unwrap()
    }

    /// The next `Data` that is not a heartbeat. The others have no message, so they end in zero.
    fn next_batch(&mut self) -> Message {
        std::iter::repeat_with(|| self.next()).find(|frame| !frame.payload.ends_with(&[0])).unwrap()
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_receiver_reports_a_gap_and_a_short_batch_and_ignores_a_repeat() {
    let broker = Broker::start();
    let (peer, (sender, received)) = (broker.peer(), mpsc::channel());
    peer.node.export("it", each(&peer.runtime, move |n: u8| sender.send(n).unwrap())).unwrap();
    let mut puppet = Puppet::new(&broker, "puppet");
    puppet.send(&"pinloop.actor.it".into(), &[&[1, 0]]);
    let own = Subject::from(str::from_utf8(&puppet.next().payload[3..]).unwrap());

    for (first, count) in [(0, 1), (0, 1), (4, 1), (2, 1), (5, 3), (8, 1)] {
        puppet.send(&own, &[&[1, 2, 77, 0, first, count], &[1, 0, 0, 0, first]]);
    }
    assert_eq!([(); 4].map(|()| received.recv_timeout(TEST_TIMEOUT).unwrap()), [0, 4, 5, 8]);
    let short = EventKind::Undecodable("a batch is cut short".into());
    assert_eq!(peer.events(), [EventKind::Gap { missed: 3 }, short]);
}

#[test]
#[ignore = "needs nats-server"]
fn an_ask_fails_if_it_or_its_answer_is_lost() {
    let broker = Broker::start();
    let (peer, mut puppet) = (broker.peer(), Puppet::new(&broker, "pinloop.actor.it"));
    let to = peer.node.import::<(RemoteReply<u8>, u8)>("it").unwrap();
    let asker =
        thread::spawn(move || [(); 3].map(|()| to.ask(TEST_TIMEOUT, |reply| (reply.into(), 1))));
    let inbox = puppet.next().reply.unwrap();
    puppet.send(&inbox, &[&[1, 1, 16], b"pinloop.actor.it"]);
    puppet.send(&inbox, &[&[1, 4, 0], &[0, 0, 8]]);

    // Serial 1 says that message 0 is lost.
    puppet.next_batch();
    puppet.send(&inbox, &[&[1, 4, 1], &[1, 0, 1, 4], b"gone"]);
    // Serial 2 would have answered message 1.
    puppet.next_batch();
    puppet.send(&inbox, &[&[1, 4, 3], &[0, 2, 8]]);
    puppet.next_batch();
    puppet.send(&inbox, &[&[1, 4, 4], &[2, 2, 0, 0], &[42]]);
    puppet.send(&inbox, &[&[1, 4, 5], &[0, 3, 8]]);

    let failed = |cause: &str| Err(Failure::Unavailable(cause.into()));
    let expected = [failed("gone"), failed("frames from the receiver were lost"), Ok(42)];
    assert_eq!((asker.join().unwrap(), peer.lost()), (expected, 2));
}
