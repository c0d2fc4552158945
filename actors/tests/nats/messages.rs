//! Sends and asks between two nodes, and what cannot be sent.

use std::sync::mpsc::{self, Receiver};

use futures_util::StreamExt;
use pinloop::{Addr, Capacity, Failure, Outcome};
use pinloop_actors::nats::{EventKind, RemoteReply};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::common::each::each;
use crate::common::{TEST_TIMEOUT, wait_until};
use crate::rig::{Broker, Peer};

fn export_inbox<M: DeserializeOwned + Send + 'static>(peer: &Peer, name: &str) -> Receiver<M> {
    let (sender, received) = mpsc::channel();
    peer.node.export(name, each(&peer.runtime, move |message| drop(sender.send(message)))).unwrap();
    received
}

fn ask<Q: Send + 'static, A: Send + 'static>(
    to: &Addr<(Q, RemoteReply<A>)>,
    question: Q,
) -> Outcome<A> {
    to.ask(TEST_TIMEOUT, |reply| (question, reply.into()))
}

#[track_caller]
fn assert_unavailable<T>(outcome: Outcome<T>, cause: &str) {
    let failure = outcome.err();
    assert!(
        matches!(&failure, Some(Failure::Unavailable(text)) if text.contains(cause)),
        "{failure:?}"
    );
}

#[test]
#[ignore = "needs nats-server"]
fn each_senders_messages_arrive_once_and_in_order_even_if_it_then_shuts_down() {
    const COUNT: u32 = 50_000;
    let broker = Broker::start();
    let receiver = broker.peer();
    let received = export_inbox::<(usize, u32)>(&receiver, "numbers");
    std::thread::scope(|scope| {
        for sender in 0..3usize {
            let peer = broker.peer();
            scope.spawn(move || {
                let numbers = peer.node.import("numbers").unwrap();
                (0..COUNT).for_each(|number| numbers.send((sender, number)).unwrap());
                assert!(!peer.runtime.shutdown().unwrap().timed_out);
            });
        }
    });
    let mut next = [0; 3];
    while next != [COUNT; 3] {
        let (sender, number) = received.recv_timeout(TEST_TIMEOUT).unwrap();
        assert_eq!(number, next[sender]);
        next[sender] += 1;
    }
    assert_eq!(receiver.events(), []);
}

#[test]
#[ignore = "needs nats-server"]
fn stopping_an_import_delivers_what_it_had_accepted() {
    let broker = Broker::start();
    let peer = broker.peer();
    let received = export_inbox::<u32>(&peer, "numbers");
    let numbers = peer.node.import("numbers").unwrap();
    (0..20_000u32).for_each(|number| numbers.send(number).unwrap());
    numbers.stop();
    (0..20_000).for_each(|number| assert_eq!(received.recv_timeout(TEST_TIMEOUT), Ok(number)));
}

#[test]
#[ignore = "needs nats-server"]
fn a_batch_does_not_overrun_a_tiny_mailbox() {
    let broker = Broker::start();
    let (peer, (sender, received)) = (broker.peer(), mpsc::channel());
    let mut limits = peer.runtime.limits();
    limits.mailbox = Capacity::items(2, 4);
    limits.mailbox.items.hard = 2;
    let cramped = peer.runtime.with_limits(limits).unwrap();
    peer.node.export("tiny", each(&cramped, move |n: u32| sender.send(n).unwrap())).unwrap();
    let tiny = peer.node.import("tiny").unwrap();
    (0..2000u32).for_each(|number| tiny.send(number).unwrap());
    (0..2000).for_each(|number| assert_eq!(received.recv_timeout(TEST_TIMEOUT), Ok(number)));
}

#[test]
#[ignore = "needs nats-server"]
fn an_ask_gets_its_answer_or_its_failure_even_through_a_third_node() {
    type Question = (u32, RemoteReply<u32>);
    let broker = Broker::start();
    let [near, middle, far] = [(); 3].map(|()| broker.peer());
    let actor = each(&far.runtime, |(number, reply): Question| match number {
        0 => drop(reply),
        1 => reply.fail(Failure::Busy),
        _ => reply.send(2 * number),
    });
    far.node.export("far", actor.clone()).unwrap();
    middle.node.export("middle", middle.node.import::<Question>("far").unwrap()).unwrap();
    for to in [actor, near.node.import("far").unwrap(), near.node.import("middle").unwrap()] {
        let outcomes = [0, 1, 21].map(|number| ask(&to, number));
        assert_eq!(outcomes, [Err(Failure::Unanswered), Err(Failure::Busy), Ok(42)]);
    }
}

#[test]
#[ignore = "needs nats-server"]
fn any_name_reaches_one_actor_alone() {
    let broker = Broker::start();
    let (peer, long) = (broker.peer(), "\n".repeat(1024));
    let names = [">", "*", "a.b", "a%2Eb", "a b\r\nPING", "", "%", "é", &long];
    for name in names.map(String::from) {
        let own = name.clone();
        let tell = move |((), reply): ((), RemoteReply<String>)| reply.send(own.clone());
        peer.node.export(&name, each(&peer.runtime, tell)).unwrap();
    }
    for name in names {
        assert_eq!(ask::<(), String>(&peer.node.import(name).unwrap(), ()).unwrap(), name);
    }
    assert!(peer.node.import::<u8>(&(long + "!")).unwrap_err().to_string().contains("1024"));
}

#[test]
#[ignore = "needs nats-server"]
fn a_name_that_is_exported_twice_still_gets_each_message_once() {
    let broker = Broker::start();
    let (near, far) = (broker.peer(), broker.peer());
    let inboxes = [(); 2].map(|()| export_inbox::<u32>(&far, "twice"));
    let to = near.node.import("twice").unwrap();
    (0..100u32).for_each(|number| to.send(number).unwrap());
    drop((near, far));
    let mut counts = inboxes.map(|inbox| inbox.try_iter().count());
    counts.sort();
    assert_eq!(counts, [0, 100]);
}

#[test]
#[ignore = "needs nats-server"]
fn what_is_too_large_is_an_error_that_names_the_limit() {
    const LIMIT: usize = 1024 * 1024 - 64;
    let broker = Broker::start();
    let (near, far) = (broker.peer(), broker.peer());
    let repeat = |((_, size), reply): ((String, u32), RemoteReply<String>)| {
        reply.send("x".repeat(size as usize))
    };
    far.node.export("repeat", each(&far.runtime, repeat)).unwrap();
    let to = near.node.import::<((String, u32), RemoteReply<String>)>("repeat").unwrap();

    // A long string has three bytes of length. The number and the reply have one each.
    let cause = format!("too large: {} bytes, and the broker allows {LIMIT}", LIMIT + 1);
    assert_unavailable(ask(&to, ("x".repeat(LIMIT - 4), 0)), &cause);
    assert_eq!(near.events(), [EventKind::Lost { count: 1, cause: cause.as_str().into() }]);
    assert_unavailable(ask(&to, (String::new(), LIMIT as u32 - 2)), &cause);
    assert_eq!(ask(&to, ("x".repeat(LIMIT - 5), 1)).unwrap(), "x");
    assert_eq!(ask(&to, (String::new(), LIMIT as u32 - 3)).unwrap().len(), LIMIT - 3);
    assert_eq!(far.events(), [EventKind::Gap { missed: 1 }]);
}

#[test]
#[ignore = "needs nats-server"]
fn what_cannot_be_encoded_or_decoded_is_an_error_and_costs_only_itself() {
    struct Fussy(u8);
    impl Serialize for Fussy {
        fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            assert_ne!(self.0, 9, "a panic on purpose");
            serializer.serialize_u8(self.0)
        }
    }
    let broker = Broker::start();
    let (near, far) = (broker.peer(), broker.peer());
    let actor =
        each(&far.runtime, |(reply, flag): (RemoteReply<u8>, bool)| reply.send(2 * u8::from(flag)));
    far.node.export("flag", actor).unwrap();
    let to = near.node.import::<(RemoteReply<bool>, Fussy)>("flag").unwrap();
    let ask = |byte| to.ask(TEST_TIMEOUT, |reply| (reply.into(), Fussy(byte)));

    assert_unavailable(ask(2), "RemoteReply<u8>, bool)");
    far.expect("Undecodable(\"cannot decode");
    assert_unavailable(ask(9), "cannot encode");
    assert_unavailable(ask(1), "cannot decode bool");
    assert_eq!(ask(0), Ok(false));
    assert_eq!(near.lost(), 2);
}

#[test]
#[ignore = "needs nats-server"]
fn another_version_and_a_broken_envelope_are_named() {
    let broker = Broker::start();
    let (peer, tokio) = (broker.peer(), tokio::runtime::Runtime::new().unwrap());
    let received = export_inbox::<u8>(&peer, "old");
    let client = tokio.block_on(async_nats::connect(broker.url())).unwrap();
    let mut opens = tokio.block_on(client.subscribe("pinloop.actor.new")).unwrap();
    for (envelope, cause) in
        [(&b"\x02\x00"[..], "version 2"), (b"", "empty"), (b"\x01\x63", "cannot decode")]
    {
        let answer = tokio.block_on(client.request("pinloop.actor.old", envelope.into())).unwrap();
        assert_eq!(answer.payload[0], 1);
        peer.expect(cause);
    }
    peer.node.import("old").unwrap().send(7u8).unwrap();
    assert_eq!(received.recv_timeout(TEST_TIMEOUT), Ok(7));

    tokio.spawn(async move {
        while let Some(open) = opens.next().await {
            client.publish(open.reply.unwrap(), b"\x02\x01"[..].into()).await.unwrap();
        }
    });
    assert_unavailable(ask::<u8, u8>(&peer.node.import("new").unwrap(), 0), "version 2");
}

#[test]
#[ignore = "needs nats-server"]
fn a_name_is_unreachable_before_its_export_and_after_its_actor_ends() {
    let broker = Broker::start();
    let peer = broker.hasty_peer();
    let to = peer.node.import::<(u8, RemoteReply<u8>)>("late").unwrap();
    assert_unavailable(ask(&to, 1), "nothing is exported under this name");
    peer.expect("Lost { count: 1");

    let actor = each(&peer.runtime, |(number, reply): (u8, RemoteReply<u8>)| reply.send(number));
    peer.node.export("late", actor.clone()).unwrap();
    wait_until("it is found", || ask(&to, 2) == Ok(2));
    actor.stop();
    actor.join(TEST_TIMEOUT).unwrap();
    assert_unavailable(ask(&to, 3), "");
    peer.expect("Unreachable(\"it has ended");
}
