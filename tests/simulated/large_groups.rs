//! Publishes that wait on a loop, which delivers them to its members.

use std::assert_matches;
use std::sync::mpsc::{self, Receiver};

use pinloop::sim::{self, Sim};
use pinloop::{Addr, Capacity, Ended, Exit, Failure, Group, Limits, Marks, Reason, Source};

use crate::common::fixtures::{Count, Puppet, handler, nth, recorder, step};
use crate::{SECOND, sims, time_until};

const MEMBERS: usize = 20;

/// Members on the second loop, which then stalls, so that publishes wait there.
fn stalled<M: Clone + Send + 'static>(sim: &Sim, group: &Group<M>) -> Vec<(Addr<M>, Receiver<M>)> {
    let members: Vec<_> = (0..MEMBERS).map(|_| recorder(&nth(sim, 1))).collect();
    members.iter().for_each(|(addr, _)| assert!(group.join(addr.clone())));
    sim.settle();
    sim.stall("loop-1", SECOND);
    members
}

fn seen<M>((_, seen): &(Addr<M>, Receiver<M>)) -> Vec<M> {
    seen.try_iter().collect()
}

struct Counted(Count);

impl Clone for Counted {
    fn clone(&self) -> Self {
        self.0.add(1);
        Self(self.0.clone())
    }
}

#[test]
fn a_publisher_leaves_the_copying_to_the_members_loop() {
    for sim in sims(2) {
        let (group, clones) = (Group::new(), Count::default());
        let members = stalled(&sim, &group);
        assert_eq!(group.publish(Counted(clones.clone())).ok(), Some(MEMBERS));
        assert_eq!(clones.get(), 0);
        sim.advance(2 * SECOND);
        assert!(members.iter().all(|member| seen(member).len() == 1));
    }
}

#[test]
fn sends_stops_and_other_groups_keep_their_places_among_waiting_publishes() {
    for sim in sims(2) {
        let (large, small) = (Group::new(), Group::new());
        let members = stalled(&sim, &large);
        let [first, leaves, rest @ ..] = &members[..] else { unreachable!() };
        small.join(first.0.clone());
        for number in (0..300).step_by(3) {
            large.publish(number).unwrap();
            first.0.send(number + 1).unwrap();
            small.publish(number + 2).unwrap();
        }
        first.0.stop();
        large.leave(&leaves.0);
        leaves.0.send(300).unwrap();
        large.publish(300).unwrap();
        sim.advance(2 * SECOND);
        assert_eq!(seen(first), Vec::from_iter(0..300));
        for member in rest.iter().chain([leaves]) {
            assert_eq!(seen(member), Vec::from_iter((0..=300).step_by(3)));
        }
    }
}

#[test]
fn waiting_publishes_pause_their_publisher_and_meet_the_hard_limit() {
    let items = Marks { low: 4, high: 32, hard: 10 };
    let limits = Limits::default().mailbox(Capacity { items, ..Limits::default().mailbox });
    for seed in sim::seeds(10) {
        let sim = Sim::builder().loops(2).limits(limits).simulate(seed).unwrap();
        let (group, source) = (Group::new(), Source::new());
        let members = stalled(&sim, &group);
        let refused = source.enter(|| (0..).find_map(|number| group.publish(number).err()));
        assert_eq!(refused.map(|no| (no.message, no.reason)), Some((42, Failure::Full)));
        assert_eq!(source.pauses()[0].reason, Reason::Group);
        assert!(time_until(&sim, || !source.is_paused()) > SECOND / 2);
        sim.settle();
        assert!(members.iter().all(|member| seen(member) == Vec::from_iter(0..42)));
    }
}

#[test]
fn a_map_closure_may_use_its_group_and_its_panic_ends_only_that_member() {
    for (sim, member_count) in sims(2).zip([1, 7, 8]) {
        let (group, (addr, received)) = (Group::<usize>::new(), recorder(&sim));
        let same_group = group.clone();
        group.join(addr.map(move |_| same_group.len()));
        let failing: Vec<_> = (0..member_count).map(|_| recorder::<()>(&sim).0).collect();
        failing.iter().for_each(|addr| _ = group.join(addr.map(|_| panic!("in a map closure"))));
        assert_eq!(group.publish(0), Ok(member_count + 1));
        for addr in &failing {
            assert_matches!(sim.join(addr, SECOND), Ok(Exit::Panicked(_)));
        }
        sim.settle();
        assert!(received.try_recv().is_ok() && group.leave(&addr.map(|_| 0)));
    }
}

#[test]
fn mail_and_timers_do_not_wait_for_the_publishes_of_another_group() {
    struct SlowClone;

    impl Clone for SlowClone {
        fn clone(&self) -> Self {
            sim::spend(std::time::Duration::from_micros(10));
            Self
        }
    }

    for sim in sims(1).take(2) {
        let (busy_group, quiet_group) = (Group::new(), Group::new());
        (0..500).for_each(|_| _ = busy_group.join(handler(&sim, |_: SlowClone, _| {})));
        let (bystander, received) = recorder(&sim);
        quiet_group.join(bystander.clone());
        sim.settle();
        (0..200).for_each(|_| assert!(busy_group.publish(SlowClone).is_ok()));
        bystander.send(()).unwrap();
        // One batch alone takes 320 ms to copy.
        assert!(time_until(&sim, || received.try_recv().is_ok()) < SECOND / 20);
    }
}

#[test]
fn weighed_members_pause_the_publisher_by_their_weights() {
    for sim in sims(2) {
        let (group, source) = (Group::new(), Source::new());
        for (addr, _) in stalled(&sim, &Group::<u8>::new()) {
            group.join(addr.weigh(|_| 2 << 20).map(|()| 0));
        }
        source.enter(|| group.publish(())).unwrap();
        assert!(source.is_paused());
    }
}

#[test]
fn a_shutdown_delivers_waiting_publishes_and_an_ended_members_copy_is_a_dead_letter() {
    for seed in sim::seeds(10) {
        let (sender, dead) = mpsc::channel();
        let builder = Sim::builder().loops(2).on_dead_letter(move |letter| {
            sender.send((letter.actor, *letter.message.downcast::<u8>().unwrap())).unwrap()
        });
        let (mut sim, group) = (builder.simulate(seed).unwrap(), Group::new());
        let members = stalled(&sim, &group);
        members[0].0.abort();
        assert_eq!(group.publish(7u8), Ok(MEMBERS));
        std::assert_matches!(sim.shutdown().lost[..], [(_, 1)]);
        assert_eq!(Vec::from_iter(dead.try_iter()), [(members[0].0.id(), 7)]);
        assert!(members[1..].iter().all(|member| seen(member) == [7]));
    }
}

#[test]
fn a_shutdown_reports_a_publish_that_a_restarting_member_never_gets() {
    for mut sim in sims(2) {
        let group = Group::new();
        let resting =
            nth(&sim, 1).spawn_supervised(|_: &Ended| Some(60 * SECOND), || Puppet).unwrap();
        group.join(resting.map(|()| step(|_| {})));
        resting.send(step(|_| panic!("as planned"))).unwrap();
        stalled(&sim, &group);
        group.publish(()).unwrap();
        assert_eq!(Vec::from_iter(sim.shutdown().lost.into_iter().map(|it| it.1)), [1]);
    }
}

#[test]
fn what_a_members_address_has_captured_may_use_the_group_as_it_is_dropped() {
    struct Farewell(Group<&'static str>);

    impl Drop for Farewell {
        fn drop(&mut self) {
            self.0.publish("left").unwrap();
        }
    }

    for sim in sims(2) {
        let (group, (leaves, _)) = (Group::new(), recorder::<()>(&sim));
        let (members, farewell) = (stalled(&sim, &group), Farewell(group.clone()));
        group.join(leaves.map(move |_| _ = &farewell));
        leaves.stop();
        sim.until(|| group.len() == MEMBERS);
        sim.advance(2 * SECOND);
        assert!(members.iter().all(|member| seen(member) == ["left"]));
    }
}

#[test]
fn a_member_whose_copy_cannot_be_made_ends_alone() {
    for sim in sims(2) {
        let group = Group::new();
        let members = stalled(&sim, &group);
        let (unlucky, _) = recorder::<u8>(&nth(&sim, 1));
        group.join(unlucky.map(|_: u8| panic!("no copy")));
        group.publish(7).unwrap();
        assert_matches!(sim.join(&unlucky, 2 * SECOND), Ok(Exit::Panicked(_)));
        sim.settle();
        assert!(members.iter().all(|member| seen(member) == [7]));
    }
}

#[test]
fn a_messages_clone_may_use_its_group() {
    struct Nosy(Group<Nosy>, usize);

    impl Clone for Nosy {
        fn clone(&self) -> Self {
            Self(self.0.clone(), self.0.len())
        }
    }

    for sim in sims(2) {
        let (group, (near, heard)) = (Group::new(), recorder(&nth(&sim, 0)));
        let members = stalled(&sim, &group);
        group.join(near);
        assert_eq!(group.publish(Nosy(group.clone(), MEMBERS + 1)).ok(), Some(MEMBERS + 1));
        sim.advance(2 * SECOND);
        let all = members.iter().flat_map(seen).chain(heard.try_iter());
        assert_eq!(Vec::from_iter(all.map(|it| it.1)), [MEMBERS + 1; MEMBERS + 1]);
    }
}
