//! Work that `stopped` begins, suspended mailboxes, and asks that are cancelled or never handled.

use std::assert_matches;

use pinloop::sim::{self, Sim};
use pinloop::{
    Actor, Addr, Capacity, Context, Ended, Exit, Failure, Job, Loops, Reply, Source, task,
};

use crate::common::fixtures::{Count, handler, limited};
use crate::common::script::{Notes, On, noting_exits};
use crate::{AT, MILLISECOND, SECOND, assert_about, sims, time_until};

type StopHook = fn(&Count, &mut Context<Saver>);

/// Calls its hook in `stopped`, and panics on any message.
struct Saver(Count, StopHook);

impl Actor for Saver {
    type Message = ();

    fn message(&mut self, (): (), _: &mut Context<Self>) {
        panic!("a message");
    }

    fn stopped(&mut self, _: &Exit, cx: &mut Context<Self>) {
        self.1(&self.0, cx);
    }
}

fn spawn_saver(loops: &Loops, hook: StopHook) -> (Addr<()>, Count) {
    let save_count = Count::default();
    let count = save_count.clone();
    (loops.spawn(move || Saver(count, hook)).unwrap(), save_count)
}

fn save_in_job(count: &Count, cx: &mut Context<Saver>) {
    let count = count.clone();
    cx.offload_then(
        move || (sim::spend(SECOND), count.add(1)),
        |_, _, _| panic!("after `stopped`"),
    );
}

fn save_in_task(_: &Count, cx: &mut Context<Saver>) {
    cx.spawn(async |task| {
        task::sleep(SECOND / 2).await;
        task.offload(|| sim::spend(SECOND / 2)).await?;
        task.with(|saver, _| _ = saver.0.add(1)).await
    });
}

#[test]
fn an_actor_has_ended_only_when_its_stop_work_is_done() {
    for (sim, hook) in sims(2).zip([save_in_job as StopHook, save_in_task].repeat(3)) {
        let (saver, save_count) = spawn_saver(&sim, hook);
        saver.stop();
        sim.advance(SECOND / 4);
        assert!(saver.is_closed() && !saver.has_ended());
        assert_matches!(sim.join(&saver, 5 * SECOND), Ok(Exit::Stopped));
        assert_about(sim.elapsed(), SECOND);
        assert!(save_count.get() == 1 && saver.has_ended());
    }
}

#[test]
fn a_restart_waits_for_stop_work_and_keeps_the_queued_mail() {
    for sim in sims(2).take(3) {
        let (save_count, (saves_at_build, recorded)) = (Count::default(), Notes::pair());
        let count = save_count.clone();
        let build = move || {
            recorded.add(count.get());
            Saver(count.clone(), save_in_task)
        };
        let saver = sim.spawn_supervised(|_: &Ended| Some(MILLISECOND), build).unwrap();
        (0..2).for_each(|_| saver.send(()).unwrap());
        sim.until(|| saves_at_build.count() == 3);
        assert_eq!(saves_at_build.all(), [0, 1, 2]);
    }
}

#[test]
fn stop_work_is_cancelled_after_the_shutdown_deadline() {
    let sim = Sim::builder().shutdown_deadline(3 * SECOND).simulate(1).unwrap();
    let (saver, _) =
        spawn_saver(&sim, |_, cx| _ = cx.spawn(async |_| std::future::pending().await));
    saver.stop();
    assert_about(time_until(&sim, || saver.has_ended()), 3 * SECOND);
}

#[test]
fn a_shutdown_runs_stop_work_and_reports_any_that_fails() {
    let failing_hooks: [StopHook; 4] = [
        |_, cx| _ = cx.spawn(async |_| Err(Failure::TimedOut)),
        |_, cx| _ = cx.spawn(async |_| std::future::pending().await),
        |_, cx| cx.offload_then(Job::new(|| panic!("in a save")), |_, _: Result<(), _>, _| ()),
        |_, _| panic!("in `stopped`"),
    ];
    for hook in failing_hooks {
        let mut sim = Sim::new(1);
        let save_counts = [save_in_job, save_in_task].map(|hook| spawn_saver(&sim, hook).1);
        spawn_saver(&sim, hook);
        let report = sim.shutdown();
        assert_eq!(report.lost.len() + report.cut.len(), 1, "{report:?}");
        assert_eq!(save_counts.map(|count| count.get()), [1, 1]);
    }
}

#[test]
fn a_connection_closes_its_socket_before_its_stop_work_is_done() {
    let sim = Sim::new(1);
    let server = crate::common::script::script(|on, cx| match on {
        On::Line(_) => cx.abort(),
        On::Stopped(_) => {
            cx.spawn(async |_| {
                task::sleep(5 * SECOND).await;
                Ok(())
            });
        }
        _ => {}
    });
    sim.listen(AT, server).unwrap();
    let mut client = sim.client(AT).unwrap();
    client.send("bye\n");
    assert!(time_until(&sim, || client.is_closed()) < SECOND);
}

#[test]
fn suspended_mail_waits_in_order_under_backpressure_while_outcomes_arrive() {
    for sim in sims(2) {
        let (events, recorded) = Notes::pair();
        let loops = limited(&sim, |limits| limits.mailbox = Capacity::items(2, 4));
        let actor = handler(&loops, move |number: u32, cx| {
            recorded.add(number);
            if number == 0 {
                let suspension = cx.suspend_mail();
                for (outcome, suspension) in [(100, None), (101, Some(suspension))] {
                    let recorded = recorded.clone();
                    let then = move |_: &mut _, _, _: &mut Context<_>| {
                        (recorded.add(outcome), drop(suspension)).0
                    };
                    cx.offload_then(|| sim::spend(SECOND), then);
                }
            }
        });
        let source = Source::new();
        source.enter(|| (0..8).for_each(|number| actor.send(number).unwrap()));
        actor.stop();
        sim.advance(3 * SECOND / 2);
        assert!(source.is_paused() && events.all() == [0, 100]);
        assert_matches!(sim.join(&actor, 5 * SECOND), Ok(Exit::Stopped));
        assert_eq!(events.all(), [0, 100, 101, 1, 2, 3, 4, 5, 6, 7]);
    }
}

#[test]
fn a_watch_notice_follows_the_last_message_through_a_suspension() {
    for sim in sims(2) {
        let (events, recorded) = Notes::pair();
        let (senders, known) = Notes::<Addr<()>>::pair();
        let watcher = handler(&sim, move |event: &'static str, cx| {
            recorded.add(event);
            if event == "watch" {
                cx.watch(&known.all()[0], |_| "ended");
                let suspension = cx.suspend_mail();
                cx.offload_then(|| sim::spend(SECOND), |_, _, _| drop(suspension));
            }
        });
        let receiver = watcher.clone();
        senders.add(handler(&sim, move |(), cx| (receiver.send("last").unwrap(), cx.stop()).1));
        watcher.send("watch").unwrap();
        sim.advance(MILLISECOND);
        senders.all()[0].send(()).unwrap();
        sim.until(|| events.count() == 3);
        assert_eq!(events.all(), ["watch", "last", "ended"]);
    }
}

#[test]
fn an_ask_fails_with_closed_if_it_was_never_handled_and_with_unanswered_if_it_was() {
    for sim in sims(1) {
        let target = handler(&sim, |_: Reply<()>, cx| cx.stop());
        let (outcomes, recorded) = Notes::pair();
        let asker = handler(&sim, move |(), cx| {
            for recorded in [recorded.clone(), recorded.clone()] {
                cx.ask_then(
                    &target,
                    SECOND,
                    |reply| reply,
                    move |_, outcome, _| recorded.add(outcome),
                );
            }
        });
        asker.send(()).unwrap();
        sim.until(|| outcomes.count() == 2);
        assert_eq!(outcomes.all(), [Err(Failure::Unanswered), Err(Failure::Closed)]);
    }
}

#[test]
fn a_close_does_not_wait_for_a_cancelled_ask() {
    for sim in sims(2) {
        let (open_states, recorded) = Notes::pair();
        let mut reply = None::<Reply<()>>;
        let pooler = handler(&sim, move |new_reply: Option<Reply<()>>, _| match new_reply {
            Some(new_reply) => reply = Some(new_reply),
            None => recorded.add(!reply.as_ref().unwrap().is_closed()),
        });
        let (target, mut ask) = (pooler.clone(), None);
        let (server, exits) = noting_exits(move |on, cx| match on {
            On::Line("lease") => {
                let write_outcome =
                    |_: &mut _, outcome, cx: &mut Context<crate::common::script::Script>| {
                        cx.write(format!("{outcome:?}"));
                    };
                ask = Some(cx.ask_cancellable(&target, 60 * SECOND, Some, write_outcome));
            }
            On::Line(_) => {
                assert!(cx.cancel_ask(ask.unwrap()));
                cx.close();
            }
            _ => {}
        });
        sim.listen(AT, server).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("lease\nquit\n");
        assert_eq!(client.rest().unwrap(), b"Err(Cancelled)\n");
        client.close_write();
        pooler.send(None).unwrap();
        sim.until(|| exits.count() == 1 && open_states.count() == 1);
        assert!(sim.elapsed() < SECOND && open_states.all() == [false]);
    }
}

#[test]
fn mail_for_a_connection_with_no_message_method_is_a_dead_letter() {
    struct Announcer(std::sync::mpsc::Sender<Addr<()>>);

    impl pinloop::Connection for Announcer {
        type Codec = pinloop::codec::Lines;
        type Message = ();

        fn frame(&mut self, _: &[u8], cx: &mut Context<Self>) {
            self.0.send(cx.addr()).unwrap();
        }
    }

    let (dead_letter_count, (sender, addresses)) = (Count::default(), std::sync::mpsc::channel());
    let count = dead_letter_count.clone();
    let sim = Sim::builder().on_dead_letter(move |_| _ = count.add(1)).simulate(0).unwrap();
    sim.listen(AT, move || Announcer(sender.clone())).unwrap();
    let mut client = sim.client(AT).unwrap();
    client.send("hello\n");
    sim.advance(SECOND);
    addresses.try_recv().unwrap().send(()).unwrap();
    sim.advance(SECOND);
    assert_eq!(dead_letter_count.get(), 1);
}
