//! What a connection's tasks write.

use std::assert_matches;
use std::future::pending;
use std::io::ErrorKind;

use pinloop::sim::{self, Sim};
use pinloop::{Exit, Failure, task};

use crate::common::fixtures::{Count, numbered};
use crate::common::script::{Notes, On, noting_exits, script};
use crate::{AT, MILLISECOND, SECOND, assert_about, sims};

/// A number is answered twice by a task, which sleeps that many milliseconds in between.
fn answer(on: On<'_>, cx: &mut pinloop::Context<crate::common::script::Script>) {
    let On::Line(line) = on else { return };
    match (line, line.parse::<u32>()) {
        (_, Ok(delay)) => drop(cx.spawn(async move |me| {
            me.write(format!("begin {delay}")).await?;
            task::sleep(delay * MILLISECOND).await;
            me.with(move |_, cx| cx.write(format!("end {delay}"))).await
        })),
        ("fail", _) => drop(cx.spawn(async |_| task::timeout(SECOND, pending()).await)),
        ("give up", _) => drop(cx.spawn(async |me| {
            let job = me.offload(|| sim::spend(60 * SECOND));
            assert_eq!(task::timeout(SECOND, job).await, Err(Failure::TimedOut));
            me.write("gave up").await
        })),
        ("push", _) => drop(cx.spawn_background(async |me| {
            task::sleep(SECOND).await;
            me.write("pushed").await
        })),
        _ => cx.write(line),
    }
}

fn client(sim: &Sim, lines: &str) -> sim::Peer {
    sim.listen(AT, script(answer)).unwrap();
    let mut client = sim.client(AT).unwrap();
    client.send(lines);
    client
}

#[test]
fn replies_keep_their_order_and_a_close_waits_for_them() {
    for sim in sims(2) {
        let mut client = client(&sim, "900\ninline\n1\n800\n");
        client.close_write();
        let replies = String::from_utf8(client.rest().unwrap()).unwrap();
        assert_eq!(replies, "begin 900\nend 900\ninline\nbegin 1\nend 1\nbegin 800\nend 800\n");
        assert_about(sim.elapsed(), 900 * MILLISECOND);
    }
}

#[test]
fn a_background_task_and_an_abandoned_job_hold_no_place() {
    for sim in sims(1) {
        let mut client = client(&sim, "push\nfirst\n");
        assert_eq!([client.line(), client.line()], ["first", "pushed"]);
        client.send("give up\nnext\n");
        assert_eq!([client.line(), client.line()], ["gave up", "next"]);
        assert_about(sim.elapsed(), 2 * SECOND);
    }
}

#[test]
fn no_reply_takes_the_place_of_one_whose_task_failed() {
    for sim in sims(1) {
        let (make, exits) = noting_exits(answer);
        sim.listen(AT, make).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("before\nfail\nafter\n");
        assert_eq!(client.line(), "before");
        let rest = client.rest().map_err(|error| error.kind());
        assert_matches!(rest.as_deref(), Ok([]) | Err(ErrorKind::ConnectionReset));
        sim.until(|| exits.count() == 1);
        assert_matches!(&exits.all()[0], Exit::Failed(why) if **why == Failure::TimedOut);
    }
}

#[test]
fn long_answers_wait_for_the_reader_and_the_later_does_not_block_the_earlier() {
    const LINES: usize = 200;
    const LENGTH: usize = 20_000;
    for sim in sims(1).take(3) {
        let written = Count::default();
        let count = written.clone();
        let stream = script(move |on, cx| {
            let (On::Line(line), count) = (on, count.clone()) else { return };
            let delay = line.parse::<u32>().unwrap() * MILLISECOND;
            cx.spawn(async move |me| {
                task::sleep(delay).await;
                for number in 0..LINES {
                    me.write(numbered(number, LENGTH)).await?;
                    count.add(LENGTH);
                }
                Ok(())
            });
        });
        sim.listen(AT, stream).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("100\n0\n");
        sim.advance(SECOND);
        assert!(written.get() < 1 << 20, "{}", written.get());
        for number in (0..LINES).chain(0..LINES) {
            assert!(client.line() == numbered(number, LENGTH));
        }
    }
}

#[test]
fn at_shutdown_other_clients_wait_for_a_task_that_works_and_not_for_one_that_awaits_its_peer() {
    for mut sim in sims(1).take(3) {
        let (closed, note) = Notes::pair();
        let server = script(move |on, cx| match on {
            On::Line("flood") => drop(cx.spawn(async |me| {
                loop {
                    me.write("x".repeat(100_000)).await?;
                }
            })),
            On::Line(_) => {
                cx.spawn(async |_| task::timeout(2 * SECOND, task::sleep(SECOND)).await);
            }
            On::Started | On::Stopped(_) => note.add(cx.now()),
            _ => {}
        });
        sim.listen(AT, server).unwrap();
        let [mut blocked, _idle] = [(); 2].map(|()| sim.client(AT).unwrap());
        blocked.send("flood\nnap\n");
        sim.advance(100 * MILLISECOND);
        sim.shutdown();
        let [started, _, idle_closed, _] = closed.all()[..] else { panic!("not two connections") };
        assert!((SECOND..SECOND * 3 / 2).contains(&(idle_closed - started)));
    }
}

#[test]
fn large_replies_narrow_the_window_of_tasks() {
    let (sim, (ahead, note)) = (Sim::new(1), Notes::pair());
    let (started, ended) = (Count::default(), Count::default());
    let server = script(move |on, cx| {
        let (On::Line(_), ended) = (on, ended.clone()) else { return };
        note.add(started.add(1) - ended.get());
        cx.spawn(async move |me| {
            task::sleep(SECOND).await;
            me.write("x".repeat(250_000)).await.map(|()| _ = ended.add(1))
        });
    });
    sim.listen(AT, server).unwrap();
    let mut client = sim.client(AT).unwrap();
    client.send("go\n".repeat(60));
    client.close_write();
    assert_eq!(client.rest().unwrap().len(), 60 * 250_001);
    assert!(ahead.all()[30..].iter().all(|tasks| *tasks < 10), "{:?}", ahead.all());
}
