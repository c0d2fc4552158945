//! A shutdown goes from the outside in, loses nothing that it has time for, and reports the rest.

use std::assert_matches;
use std::time::Duration;

use pinloop::sim::{self, Sim};
use pinloop::{Actor, Addr, Capacity, Context, Exit, Loops, Report};

use crate::common::fixtures::{Count, handler};
use crate::common::script::{Notes, On, echo, noting_exits, script};
use crate::{AT, MILLISECOND, SECOND, sims};

const UPSTREAM: &str = "127.0.0.1:9";

type LastWords<const N: u8> = Box<dyn FnOnce(&mut Context<Leaver<N>>) + Send>;

/// Each `N` is a type of its own, and so stops in a step of its own.
struct Leaver<const N: u8>(Option<LastWords<N>>, Count);

impl<const N: u8> Actor for Leaver<N> {
    type Message = ();

    fn message(&mut self, (): (), _: &mut Context<Self>) {
        self.1.add(1);
    }

    fn stopped(&mut self, _: &Exit, cx: &mut Context<Self>) {
        self.0.take().into_iter().for_each(|words| words(cx));
    }
}

/// An actor that counts its mail, and calls `words` in `stopped`.
fn leaver<const N: u8>(
    loops: &Loops,
    words: impl FnOnce(&mut Context<Leaver<N>>) + Send + 'static,
) -> (Addr<()>, Count) {
    let got = Count::default();
    let count = got.clone();
    (loops.spawn(|| Leaver(Some(Box::new(words)), count)).unwrap(), got)
}

/// 200 actors whose final saves take 10 ms each.
fn accounts(sim: &Sim) -> Count {
    let saved = Count::default();
    for _ in 0..200 {
        let saved = saved.clone();
        let save = move || (sim::spend(10 * MILLISECOND), saved.add(1));
        leaver::<0>(sim, |cx| cx.offload_then(save, |_, _, _| ()));
    }
    saved
}

fn timed_shutdown(sim: &mut Sim, meanwhile: impl FnMut()) -> (Report, Duration) {
    let start = sim.elapsed();
    (sim.shutdown_while(meanwhile), sim.elapsed() - start)
}

#[test]
fn a_client_that_does_not_read_is_cut_and_named_and_costs_nobody_else_anything() {
    for mut sim in sims(2) {
        let (saved, (store, stored)) = (accounts(&sim), leaver::<1>(&sim, |_| ()));
        let server = script(move |on, cx| match on {
            On::Line(_) => cx.write_bytes(&vec![0; 2_000_000]),
            On::Stopped(_) => store.send(()).unwrap(),
            _ => {}
        });
        sim.listen(AT, server).unwrap();
        let (mut stalled, idle) = (sim.client(AT).unwrap(), sim.client(AT).unwrap());
        stalled.send("download\n");
        sim.settle();

        let mut looks_until_closed = 0;
        let report = sim.shutdown_while(|| looks_until_closed += usize::from(!idle.is_closed()));
        assert!(looks_until_closed < 200, "the idle client waited for the stalled one");
        assert_eq!((saved.get(), stored.get()), (200, 2));
        assert!(stalled.rest().is_err(), "a cut stream must not look whole");
        assert!(report.timed_out && report.lost.is_empty(), "{report:?}");
        assert!(report.cut.len() == 1 && report.cut[0].contains("Script"), "{report:?}");
        assert_eq!(report.held_up_by, report.cut);
    }
}

#[test]
fn a_download_that_moves_has_three_quarters_of_the_deadline() {
    for mut sim in sims(2) {
        let server = script(|on, cx| {
            if let On::Line(_) = on {
                cx.write_bytes(&vec![0; 1_300_000]);
            }
        });
        sim.listen(AT, server).unwrap();
        let (mut client, mut got) = (sim.client(AT).unwrap(), 0);
        client.send("download\n");
        sim.settle();
        let (report, took) = timed_shutdown(&mut sim, || got += client.received_up_to(900).len());
        assert!(report.is_clean() && took > 6 * SECOND, "{report:?} after {took:?}");
        assert_eq!(got + client.rest().unwrap().len(), 1_300_000);
    }
}

#[test]
fn timers_and_an_endless_feed_keep_no_step_open() {
    for mut sim in sims(2) {
        let sink = handler(&sim, |(), _| sim::spend(MILLISECOND / 10));
        let (to, server) = (sink.clone(), sim.server(UPSTREAM).unwrap());
        let feed = script(move |on, cx| match on {
            On::Started => drop(cx.every(MILLISECOND / 2, String::new)),
            On::Line(_) | On::Message(_) => drop(to.send(())),
            _ => {}
        });
        sim.connect(UPSTREAM, feed).unwrap();
        let mut peer = server.accept();
        sim.advance(10 * MILLISECOND);
        let (report, took) = timed_shutdown(&mut sim, || match peer.is_closed() {
            true => peer.close_write(),
            false => peer.send("price\n"),
        });
        assert!(report.is_clean() && took < SECOND, "{report:?} after {took:?}");
    }
}

#[test]
fn last_words_pass_from_a_client_through_each_type_of_actor_to_an_upstream() {
    for mut sim in sims(2) {
        let server = sim.server(UPSTREAM).unwrap();
        let upstream = sim.connect(UPSTREAM, script(echo)).unwrap();
        let (store, stored) = leaver::<0>(&sim, move |_| upstream.send("saved".into()).unwrap());
        let (batcher, batched) = leaver::<1>(&sim, |cx| {
            let flush = move || (sim::spend(SECOND), store.send(()).unwrap());
            cx.offload_then(flush, |_, _, _| ());
        });
        let session = script(move |on, _| {
            if let On::Stopped(_) = on {
                batcher.send(()).unwrap();
            }
        });
        sim.listen(AT, session).unwrap();
        let (_client, mut peer) = (sim.client(AT).unwrap(), server.accept());
        sim.settle();
        assert_eq!(sim.shutdown(), Report::default());
        assert_eq!((batched.get(), stored.get()), (1, 1));
        assert_eq!(peer.rest().unwrap(), b"saved\n");
    }
}

#[test]
fn a_last_word_that_comes_too_late_is_in_the_report() {
    for mut sim in sims(2) {
        let (later, known) = Notes::<Addr<()>>::pair();
        leaver::<0>(&sim, move |_| assert!(known.all()[0].send(()).is_err()));
        later.add(leaver::<1>(&sim, |_| ()).0);
        let Report { lost, timed_out, .. } = sim.shutdown();
        assert_matches!(&lost[..], [(name, 1)] if name.contains("Leaver<1>"));
        assert!(!timed_out);
    }
}

#[test]
fn mail_for_an_upstream_that_is_down_is_in_the_report() {
    for mut sim in sims(2) {
        let again = |_: &pinloop::Ended| Some(SECOND);
        let upstream = sim.connect_supervised(UPSTREAM, again, script(echo)).unwrap();
        (0..3).for_each(|_| upstream.send("event".into()).unwrap());
        sim.settle();
        assert_matches!(sim.shutdown().lost[..], [(_, 3)]);
    }
}

#[test]
fn a_frame_that_has_had_no_answer_is_waited_for_until_it_is_two_seconds_old() {
    for (delay, expected) in [(SECOND, "late\n"), (5 * SECOND, "")] {
        for mut sim in sims(2) {
            let server = script(move |on, cx| match on {
                On::Line(_) => drop(cx.after(delay, "late".into())),
                _ => echo(on, cx),
            });
            sim.listen(AT, server).unwrap();
            let mut client = sim.client(AT).unwrap();
            client.send("request\n");
            sim.advance(SECOND / 2);
            let (report, took) = timed_shutdown(&mut sim, || {});
            // A write that a timer has caused is no answer.
            let expected_duration = 2 * SECOND - SECOND / 2;
            assert!(
                report.is_clean() && took.abs_diff(expected_duration) < SECOND / 4,
                "{report:?} {took:?}"
            );
            assert_eq!(client.rest().unwrap(), expected.as_bytes());
        }
    }
}

#[test]
fn a_client_that_finishes_its_exchange_is_read_until_it_closes_or_is_cut() {
    for commits in [true, false] {
        for mut sim in sims(2) {
            let (server, exits) = noting_exits(|on, cx| match on {
                On::ShuttingDown => (cx.write("hurry"), cx.finish_exchange()).0,
                On::Line(_) => (cx.write("committed"), cx.close()).0,
                _ => {}
            });
            sim.listen(AT, server).unwrap();
            let (mut client, mut looks) = (sim.client(AT).unwrap(), 0);
            sim.settle();
            let report = sim.shutdown_while(|| {
                looks += 1;
                if commits && looks == 800 {
                    client.send("commit\n");
                }
            });
            assert_eq!(client.line(), "hurry");
            assert_eq!(client.rest().ok(), commits.then(|| b"committed\n".to_vec()));
            assert_eq!((report.is_clean(), exits.all()[0].is_clean()), (commits, commits));
        }
    }
}

#[test]
fn a_heartbeat_or_an_answer_to_an_earlier_frame_does_not_end_the_wait_for_an_answer() {
    for mut sim in sims(2).take(3) {
        let mut delay = Duration::ZERO;
        let backend =
            handler(&sim, move |(client, is_due): (Addr<String>, bool), cx| match is_due {
                true => _ = client.send("answer".into()),
                false => {
                    delay += SECOND / 2;
                    let (backend, delay) = (cx.addr(), delay);
                    // A background task is not awaited, as an upstream's input is not.
                    cx.spawn_background(async move |_| {
                        pinloop::task::sleep(delay).await;
                        Ok(backend.send((client, true))?)
                    });
                }
            });
        let server = script(move |on, cx| match on {
            On::Line(_) => {
                backend.send((cx.addr(), false)).unwrap();
                cx.after(20 * MILLISECOND, "heartbeat".into());
            }
            _ => echo(on, cx),
        });
        sim.listen(AT, server).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("first\nsecond\n");
        sim.advance(100 * MILLISECOND);
        let (report, took) = timed_shutdown(&mut sim, || {});
        assert!(report.is_clean() && took < 3 * SECOND / 2, "{report:?} after {took:?}");
        assert_eq!(client.rest().unwrap(), b"heartbeat\nheartbeat\nanswer\nanswer\n");
    }
}

#[test]
fn a_job_that_a_timer_began_is_finished_and_its_refused_send_is_reported() {
    for (mut sim, is_store_first) in sims(2).zip([true, false].repeat(3)) {
        let (stores, known) = Notes::<(Addr<()>, Count)>::pair();
        let spawn_store = || stores.add(leaver::<0>(&sim, |_| ()));
        is_store_first.then(spawn_store);
        let batcher = handler(&sim, move |is_tick: bool, cx| match is_tick {
            false => _ = cx.every(100 * MILLISECOND, || true).unwrap(),
            true => {
                let store = known.all()[0].0.clone();
                cx.offload_then(
                    || sim::spend(150 * MILLISECOND),
                    move |_, _, _| _ = store.send(()),
                );
            }
        });
        (!is_store_first).then(spawn_store);
        batcher.send(false).unwrap();
        sim.advance(220 * MILLISECOND);
        let report = sim.shutdown();
        assert_eq!(
            (report.is_clean(), stores.all()[0].1.get()),
            (is_store_first, 2 * usize::from(is_store_first)),
            "{report:?}"
        );
    }
}

#[test]
fn a_backlog_is_awaited_while_it_moves_and_what_it_still_holds_is_reported() {
    for (mut sim, period) in sims(2).zip([10 * MILLISECOND, 5 * SECOND].repeat(2)) {
        let (mut backlog, (stores, known)) = (None, Notes::<Addr<()>>::pair());
        let limiter = handler(&sim, move |item: Option<()>, cx| {
            let backlog = backlog.get_or_insert_with(|| {
                cx.every(period, || None).unwrap();
                cx.backlog(Capacity::items(500, 1000)).unwrap()
            });
            match item {
                Some(()) => backlog.push(1, ()).unwrap(),
                None => backlog.pop().into_iter().for_each(|()| known.all()[0].send(()).unwrap()),
            }
        });
        // It stops before the limiter, so the backlog must have drained by then.
        let (store, stored) = leaver::<0>(&sim, |_| ());
        stores.add(store);
        (0..200).for_each(|_| limiter.send(Some(())).unwrap());
        let report = sim.shutdown();
        let lost_count: u64 = report.lost.iter().map(|(_, count)| count).sum();
        let expected = if period < SECOND { (200, 0) } else { (0, 200) };
        assert_eq!((stored.get(), lost_count), expected, "{report:?}");
    }
}

#[test]
fn plain_actors_stop_in_reverse_order_of_their_spawns_whatever_their_types() {
    for mut sim in sims(1).take(3) {
        let (order, recorded) = Notes::pair();
        for index in 0..200 {
            let recorded = recorded.clone();
            match index % 5 {
                0 | 1 => leaver::<0>(&sim, move |_| recorded.add(index)),
                2 => leaver::<1>(&sim, move |_| recorded.add(index)),
                _ => leaver::<2>(&sim, move |_| recorded.add(index)),
            };
        }
        assert!(sim.shutdown().is_clean());
        assert!(order.all().into_iter().eq((0..200).rev()));
    }
}

#[test]
fn a_store_outlives_its_batcher_although_the_batchers_type_was_spawned_first() {
    for mut sim in sims(2) {
        leaver::<0>(&sim, |_| ());
        let (store, stored) = leaver::<1>(&sim, |_| ());
        leaver::<0>(&sim, |cx| {
            cx.offload_then(move || (sim::spend(SECOND), store.send(()).unwrap()), |_, _, _| ());
        });
        assert!(sim.shutdown().is_clean() && stored.get() == 1);
    }
}

#[test]
fn twenty_thousand_actors_of_mixed_types_all_save() {
    let (mut sim, saved) = (Sim::builder().loops(2).simulate(1).unwrap(), Count::default());
    for index in 0..20_000 {
        let saved = saved.clone();
        let save = move || saved.add(1);
        match index % 2 {
            0 => leaver::<0>(&sim, |cx| cx.offload_then(save, |_, _, _| ())),
            _ => leaver::<1>(&sim, |cx| cx.offload_then(save, |_, _, _| ())),
        };
        if index % 500 == 0 {
            sim.settle();
        }
    }
    assert!(sim.shutdown().is_clean() && saved.get() == 20_000);
}

#[test]
fn no_plain_actor_stops_while_a_client_is_open() {
    for mut sim in sims(2).take(3) {
        let store = handler(&sim, |reply: pinloop::Reply<()>, _| reply.send(()));
        let server = script(move |on, cx| match on {
            On::ShuttingDown => cx.finish_exchange(),
            On::Line(_) => {
                cx.ask_then(
                    &store,
                    SECOND,
                    |reply| reply,
                    |_, outcome, cx| cx.write(format!("{outcome:?}")),
                );
                cx.close();
            }
            _ => {}
        });
        sim.listen(AT, server).unwrap();
        let mut client = sim.client(AT).unwrap();
        sim.settle();
        // Polls are at most 5 ms apart, so this is after 6 s and before 7.5 s.
        let mut poll_count = 0;
        let report = sim.shutdown_while(|| {
            poll_count += 1;
            if poll_count == 1400 {
                client.send("commit\n");
            }
        });
        assert!(report.is_clean() && sim.elapsed() > 6 * SECOND, "{report:?}");
        assert_eq!(client.rest().unwrap(), b"Ok(())\n");
    }
}

#[test]
fn an_actor_that_fails_or_drops_mail_during_a_shutdown_is_reported() {
    let endings: [fn(&mut Context<_>); 3] =
        [|_| panic!("in a handler"), |cx| cx.abort(), |cx| cx.stop()];
    for end in endings {
        let mut sim = Sim::new(1);
        let actor = handler(&sim, move |(), cx| {
            cx.offload_then(
                || sim::spend(SECOND),
                move |_, _, cx| (cx.addr().send(()).unwrap(), end(cx)).1,
            );
        });
        actor.send(()).unwrap();
        assert_matches!(sim.shutdown().lost[..], [(_, 1)]);
    }
}

#[test]
fn every_actor_is_told_once_after_its_queued_mail() {
    struct Teller(Notes<&'static str>);

    impl Actor for Teller {
        type Message = ();

        fn message(&mut self, (): (), _: &mut Context<Self>) {
            self.0.add("mail");
        }

        fn shutting_down(&mut self, _: &mut Context<Self>) {
            self.0.add("told");
        }
    }

    for mut sim in sims(2) {
        let (notes, note) = Notes::pair();
        sim.spawn(|| Teller(note)).unwrap().send(()).unwrap();
        let (report, took) = timed_shutdown(&mut sim, || {});
        assert!(report.is_clean() && took < 100 * MILLISECOND, "{report:?} after {took:?}");
        assert_eq!(notes.all(), ["mail", "told"]);
    }
}

#[test]
fn one_listener_drains_while_the_others_go_on() {
    for sim in sims(2) {
        let (server, exits) = noting_exits(|on, cx| match on {
            On::Line("slow") => cx.offload_then(|| sim::spend(SECOND), |_, _, cx| cx.write("done")),
            On::Line("download") => cx.write_bytes(&vec![0; 2_000_000]),
            _ => echo(on, cx),
        });
        let old = sim.listen(AT, server).unwrap();
        sim.listen(UPSTREAM, script(echo)).unwrap();
        let [mut busy, mut stalled, mut new, mut other] =
            [AT, AT, AT, UPSTREAM].map(|to| sim.client(to).unwrap());
        busy.send("slow\n");
        stalled.send("download\n");
        sim.advance(100 * MILLISECOND);

        old.drain(5 * SECOND).unwrap();
        sim.advance(100 * MILLISECOND);
        assert!(sim.client(AT).is_err());
        new.send("first\n");
        assert_eq!(new.rest().unwrap(), b"first\n");
        assert_eq!(busy.rest().unwrap(), b"done\n");
        sim.until(|| exits.count() == 3);
        assert_matches!(exits.all()[..], [Exit::Shutdown, Exit::Shutdown, Exit::TimedOut]);
        assert!(stalled.rest().is_err());
        other.send("alive\n");
        assert_eq!(other.line(), "alive");
    }
}

#[test]
fn a_publish_for_a_member_that_the_shutdown_has_stopped_is_in_the_report() {
    for mut sim in sims(2) {
        let group = pinloop::Group::new();
        let publisher = group.clone();
        leaver::<0>(&sim, move |_| drop(publisher.publish(())));
        group.join(leaver::<1>(&sim, |_| ()).0);
        assert_matches!(&sim.shutdown().lost[..], [(name, 1)] if name.contains("Leaver<1>"));
        drop(sim);
        assert_eq!(group.len(), 0);
    }
}
