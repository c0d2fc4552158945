//! Groups: membership, one order for all, and members that fall behind.

use std::assert_matches;
use std::io::Read;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use pinloop::codec::{Encoded, Raw};
use pinloop::{Actor, Capacity, Context, Exit, Group, GroupConfig, Marks, SlowMember};

use crate::common::fixtures::*;
use crate::common::script::{echo, script};
use crate::common::{TEST_TIMEOUT, wait_until};

fn impatient<M: Clone + Send + 'static>(policy: SlowMember) -> Group<M> {
    let mut config = GroupConfig::default();
    (config.policy, config.grace) = (policy, Duration::from_millis(10));
    Group::with_config(config)
}

#[test]
fn members_join_leave_and_drop_out() {
    let (runtime, group) = (runtime(2), Group::new());
    let [stays, leaves, dies] = [(); 3].map(|()| recorder(&runtime));
    assert!([&stays, &leaves, &dies].iter().all(|(addr, _)| group.join(addr.clone())));
    assert!(!group.join(stays.0.clone()));
    assert_eq!(group.publish(1), Ok(3));
    assert_eq!([group.leave(&leaves.0), group.leave(&leaves.0)], [true, false]);
    dies.0.stop();
    dies.0.join(TEST_TIMEOUT).unwrap();
    assert_eq!((group.len(), group.publish(2)), (1, Ok(1)));
    runtime.shutdown().unwrap();
    let seen = [stays, leaves, dies].map(|(_, seen)| Vec::from_iter(seen.try_iter()));
    assert_eq!(seen, [vec![1, 2], vec![1], vec![1]]);
}

#[test]
fn members_on_every_loop_see_racing_publishers_in_one_order() {
    let (runtime, group) = (runtime(3), impatient(SlowMember::Pace));
    let members = [(); 4].map(|()| recorder(&runtime));
    members.iter().for_each(|(addr, _)| assert!(group.join(addr.clone())));
    thread::scope(|scope| {
        for (publisher, group) in [&group; 3].into_iter().enumerate() {
            scope.spawn(move || {
                (0..2000).for_each(|n| assert_eq!(group.publish((publisher, n)), Ok(4)))
            });
        }
    });
    let seen = members.map(|(_, seen)| take(&seen, 6000));
    assert!(seen.iter().all(|order| *order == seen[0]));
    for publisher in 0..3 {
        assert!(seen[0].iter().filter(|(from, _)| *from == publisher).map(|(_, n)| *n).eq(0..2000));
    }
}

#[test]
fn members_share_one_encoded_payload() {
    let (runtime, group) = (runtime(2), Group::new());
    let members = [(); 2].map(|()| recorder(&runtime));
    members.iter().for_each(|(addr, _)| assert!(group.join(addr.clone())));
    let payload = Encoded::new(&mut Raw::default(), "news").unwrap();
    group.publish(payload.clone()).unwrap();
    assert!(
        members.iter().all(|(_, seen)| std::ptr::eq(next(seen).as_bytes(), payload.as_bytes()))
    );
}

#[test]
fn a_member_that_never_reads_is_evicted_and_the_others_get_everything() {
    const SIZE: usize = 10_000;
    const MESSAGES: usize = 6000;
    let (runtime, group) = (runtime(2), Group::<Encoded<Raw>>::new());
    let server = Server::echo(&runtime);
    let [(stuck, evicted), readers @ ..] = [(); 3].map(|()| {
        let (client, peer) = server.connect();
        group.join(peer.map(|bytes: Encoded<Raw>| {
            step(move |cx: &mut Context<Peer>| cx.write_bytes(bytes.as_bytes()))
        }));
        (client, peer)
    });
    let readers = readers.map(|(mut client, _)| {
        thread::spawn(move || {
            let mut message = [0; SIZE];
            for number in 0..MESSAGES {
                client.0.read_exact(&mut message).unwrap();
                assert!(message == [number as u8; SIZE]);
            }
        })
    });
    let publish =
        |n: usize| group.publish(Encoded::new(&mut Raw::default(), [n as u8; SIZE]).unwrap());
    let copies: usize = (0..MESSAGES).map(|number| publish(number).unwrap()).sum();
    readers.into_iter().for_each(|reader| reader.join().unwrap());

    let stats = group.stats();
    assert_eq!((stats.published, stats.delivered), (MESSAGES as u64, copies as u64));
    assert_matches!(evicted.join(TEST_TIMEOUT), Ok(Exit::Evicted));
    assert_eq!((group.stats().evicted, group.stats().dropped), (1, 0));
    let end = { stuck }.0.read_to_end(&mut Vec::new());
    assert_eq!(end.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}

fn build_runtime(mailbox: Capacity) -> pinloop::Runtime {
    let limits = pinloop::Limits::default().mailbox(mailbox);
    pinloop::Runtime::builder().loops(2).limits(limits).build().unwrap()
}

#[test]
fn a_thread_that_a_mailbox_has_paused_can_still_spawn_listen_and_drain() {
    let runtime = build_runtime(Capacity::items(2, 8));
    let (blocked_loop, free_loop) = (nth(&runtime, 0), nth(&runtime, 1));
    let (full, _received) = recorder(&blocked_loop);
    let latch = Latch::block(&blocked_loop);
    while full.try_send(()).is_ok() {}
    let listener = free_loop.listen("127.0.0.1:0", script(echo)).unwrap();
    listener.drain(TEST_TIMEOUT).unwrap();
    recorder::<()>(&free_loop).0.stop();
    assert!(full.try_send(()).is_err(), "the thread is still paused");
    latch.open();
}

#[test]
fn a_member_that_misses_messages_is_told_how_many_in_the_place_of_the_gap() {
    struct Follower(usize, Sender<usize>);
    impl Actor for Follower {
        type Message = usize;
        fn message(&mut self, number: usize, cx: &mut Context<Self>) {
            assert_eq!(number, self.0);
            self.lagged(1, cx);
        }
        fn lagged(&mut self, missed: u64, _: &mut Context<Self>) {
            self.0 += missed as usize;
            self.1.send(self.0).unwrap();
        }
    }

    let mailbox = Capacity { items: Marks { low: 2, high: 8, hard: 2 }, ..Capacity::items(0, 0) };
    let (runtime, group) = (build_runtime(mailbox), impatient(SlowMember::Drop));
    let owner_loop = nth(&runtime, 0);
    let (sender, reached) = mpsc::channel();
    group.join(owner_loop.spawn(|| Follower(0, sender)).unwrap());
    let blocked = Latch::block(&owner_loop);
    assert_eq!((0..1000).map(|number| group.publish(number).unwrap()).sum::<usize>(), 1000);
    let stats = group.stats();
    assert_eq!((stats.delivered, stats.dropped), (10, 990));
    blocked.open();
    assert_eq!(take(&reached, 11).pop(), Some(1000));
    assert_eq!(group.publish(1000), Ok(1));
    assert_eq!(next(&reached), 1001);
}

#[test]
fn a_plain_member_paces_its_publishers_beyond_the_grace() {
    let (runtime, group) = (build_runtime(Capacity::items(2, 8)), impatient(SlowMember::default()));
    let owner_loop = nth(&runtime, 0);
    let (member, seen) = recorder(&owner_loop);
    group.join(member);
    let blocked = Latch::block(&owner_loop);
    thread::scope(|scope| {
        scope.spawn(|| (0..100).for_each(|number| assert_eq!(group.publish(number), Ok(1))));
        wait_until("the publisher is held", || group.stats().published == 9);
        thread::sleep(Duration::from_millis(150));
        assert_eq!(group.stats().published, 9);
        blocked.open();
    });
    assert_eq!(take(&seen, 100), Vec::from_iter(0..100));
}

#[test]
fn a_relay_reports_a_gap_in_its_place_and_evicts_every_member() {
    struct Member(Sender<Result<u32, u64>>);
    impl Actor for Member {
        type Message = u32;
        fn message(&mut self, number: u32, _: &mut Context<Self>) {
            self.0.send(Ok(number)).unwrap();
        }
        fn lagged(&mut self, missed: u64, _: &mut Context<Self>) {
            self.0.send(Err(missed)).unwrap();
        }
    }
    let (runtime, group) = (runtime(2), Group::new());
    let members = [(); 2].map(|()| {
        let (sender, seen) = mpsc::channel();
        (runtime.spawn(|| Member(sender)).unwrap(), seen)
    });
    members.iter().for_each(|(addr, _)| assert!(group.join(addr.clone())));
    group.publish(1).unwrap();
    group.report_gap(3);
    group.publish(5).unwrap();
    group.evict_all();
    assert_eq!((group.publish(6), group.stats().evicted), (Ok(0), 2));
    for (addr, seen) in members {
        assert_matches!(addr.join(TEST_TIMEOUT), Ok(Exit::Evicted));
        assert_eq!(Vec::from_iter(seen.try_iter()), [Ok(1), Err(3), Ok(5)]);
    }
}
