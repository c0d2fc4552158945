//! What a connection may hold, and what all may hold together.

use pinloop::codec::{Encoded, Lines};
use pinloop::sim::{self, Sim};
use pinloop::{Addr, Backlog, Capacity, Connection, Context, Exit, Failure, Reply};

use crate::common::fixtures::{Count, handler};
use crate::common::script::{Notes, On, echo, noting_exits, script};
use crate::{AT, MILLISECOND, SECOND, assert_about, sims, time_until};

const MB: usize = 1_000_000;

#[test]
fn a_client_that_never_reads_holds_a_few_large_replies_even_after_many_small_ones() {
    for sim in sims(2).take(3) {
        let made = Count::default();
        let count = made.clone();
        let server = script(move |on, cx| {
            if let On::Line(size) = on {
                let (size, count) = (size.parse().unwrap(), count.clone());
                let page = move || (sim::spend(MILLISECOND), count.add(size), "x".repeat(size)).2;
                cx.offload_then(page, |_, page, cx| cx.write(page.unwrap()));
            }
        });
        sim.listen(AT, server).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("0\n".repeat(300) + &"1000000\n".repeat(150));
        sim.advance(10 * SECOND);
        assert!(made.get() <= 5 * MB, "{}", made.get());
        assert_eq!(sim.snapshot().pools[0].queued_jobs, 0, "its jobs must not fill the pool");
        sim.until(|| !client.received().is_empty() && made.get() > 20 * MB);
    }
}

#[test]
fn the_window_of_asks_begins_at_sixteen_and_shrinks_with_large_replies() {
    for sim in sims(2).take(3) {
        sim.set_faults(sim::Faults::NONE);
        let (open, most) = (Count::default(), Notes::pair());
        let (asked, note) = (open.clone(), most.1);
        let store = handler(&sim, move |reply: Reply<()>, cx| {
            let later = handler(&cx.here(), |reply: Reply<()>, cx| (reply.send(()), cx.stop()).0);
            asked.add(1);
            later.send(reply).unwrap();
        });
        let (answered, sent) = (Count::default(), Count::default());
        let server = script(move |on, cx| {
            if let On::Line(_) = on {
                note.add(sent.add(1) + 1 - answered.get());
                let answered = answered.clone();
                cx.ask_then(
                    &store,
                    60 * SECOND,
                    |reply| reply,
                    move |_, _, cx| {
                        answered.add(1);
                        cx.write("x".repeat(MB / 2));
                    },
                );
            }
        });
        sim.listen(AT, server).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("get\n".repeat(40));
        sim.advance(SECOND);
        assert_eq!(open.get(), 17);
        sim.until(|| (client.received(), open.get() == 40).1);
        assert_eq!(most.0.all()[17..].iter().max(), Some(&5));
    }
}

#[test]
fn a_payload_that_many_clients_wait_for_counts_once() {
    for sim in sims(2).take(3) {
        let payload = Encoded::new(&mut Lines::with_limit(8 * MB), "x".repeat(5 * MB)).unwrap();
        let server = script(move |on, cx| {
            if let On::Started = on {
                (cx.write("before"), cx.write_encoded(&payload), cx.write("after")).0
            }
        });
        sim.listen(AT, server).unwrap();
        let mut clients: Vec<_> = (0..30).map(|_| sim.client(AT).unwrap()).collect();
        sim.settle();
        assert!((5 * MB..6 * MB).contains(&sim.snapshot().memory_used));
        clients[0].close_write();
        let expected = format!("before\n{}\nafter\n", "x".repeat(5 * MB));
        assert!(clients[0].rest().unwrap() == expected.as_bytes());
    }
}

#[test]
fn above_the_budget_the_clients_that_hold_most_and_move_least_are_reset() {
    for seed in sim::seeds(3) {
        let sim = Sim::builder().memory_budget(10 * MB).simulate(seed).unwrap();
        let (server, exits) = noting_exits(|on, cx| {
            if let On::Line(size) = on {
                cx.write_bytes(&vec![b'x'; size.parse().unwrap()]);
            }
        });
        sim.listen(AT, server).unwrap();
        let [mut reader, mut small] = [(); 2].map(|()| sim.client(AT).unwrap());
        reader.send("4000000\n");
        small.send("150000\n");
        let mut hoarders = Vec::new();
        for round in 0..20 {
            let hoarder = hoarders.push_mut(sim.client(AT).unwrap());
            // Output and unfinished frames count alike.
            hoarder.send(if round % 2 == 0 { "1000000\n".into() } else { "9".repeat(MB) });
            sim.advance(50 * MILLISECOND);
            assert!(!reader.received().is_empty() && sim.snapshot().memory_used <= 11 * MB);
        }
        assert!(
            !reader.is_closed()
                && !small.is_closed()
                && hoarders[..8].iter().all(|it| it.is_closed())
        );
        assert!(exits.all().iter().all(|exit| matches!(exit, Exit::OverBudget)));
        drop((reader, small, hoarders));
        sim.advance(60 * SECOND);
        assert!(sim.snapshot().memory_used < MB / 2);
    }
}

#[test]
fn above_the_budget_stalled_uploads_are_reset_and_a_moving_download_is_not() {
    let sim = Sim::builder().memory_budget(10 * MB).simulate(1).unwrap();
    let write_bytes = |count| {
        noting_exits(move |on, cx| {
            if let On::Started = on {
                cx.write_bytes(&vec![b'x'; count]);
            }
        })
    };
    let ((download, download_exits), (upload, upload_exits)) =
        (write_bytes(8 * MB), write_bytes(3 * MB));
    sim.listen(AT, download).unwrap();
    let (mut client, server) = (sim.client(AT).unwrap(), sim.server("127.0.0.1:9").unwrap());
    (0..5).for_each(|_| _ = sim.connect(server.address(), upload.clone()).unwrap());
    let _stalled = [(); 5].map(|()| server.accept());
    for _ in 0..30 {
        sim.advance(20 * MILLISECOND);
        client.received();
    }
    assert!(download_exits.count() == 0 && sim.snapshot().memory_used <= 10 * MB);
    assert!(
        upload_exits.count() >= 3
            && upload_exits.all().iter().all(|it| matches!(it, Exit::OverBudget))
    );
}

#[test]
fn a_backlog_counts_in_the_budget_and_its_connection_is_reset_above_that() {
    struct Session(Backlog<()>);

    impl Connection for Session {
        type Codec = Lines;
        type Message = !;

        fn frame(&mut self, _: &[u8], _: &mut Context<Self>) {
            self.0.push(MB, ()).unwrap();
        }
    }

    let sim = Sim::builder().memory_budget(10 * MB).simulate(1).unwrap();
    sim.listen(AT, || Session(Backlog::new(Capacity::items(4, 8)).unwrap())).unwrap();
    let mut client = sim.client(AT).unwrap();
    client.send("row\n".repeat(5));
    sim.advance(SECOND);
    assert!(sim.snapshot().memory_used.abs_diff(5 * MB) < MB / 10 && !client.is_closed());
    client.send("row\n".repeat(20));
    sim.advance(SECOND);
    assert!(sim.snapshot().memory_used == 0 && client.is_closed());
}

#[test]
fn a_large_frame_has_to_keep_growing_and_a_small_one_does_not() {
    for sim in sims(2) {
        let (server, exits) = noting_exits(echo);
        sim.listen(AT, server).unwrap();
        let [mut large, mut small] = [(); 2].map(|()| sim.client(AT).unwrap());
        small.send("x".repeat(60_000));
        large.send("x".repeat(70_000));
        for _ in 0..3 {
            sim.advance(29 * SECOND);
            large.send("x");
        }
        assert_about(time_until(&sim, || exits.count() == 1), 30 * SECOND);
        assert!(matches!(exits.all()[0], Exit::Stalled) && large.is_closed() && !small.is_closed());
    }
}

#[test]
fn what_is_sent_for_a_paused_origin_meets_a_flat_limit_unless_the_client_keeps_up() {
    for reads in [false, true] {
        let sim = Sim::new(1);
        let (refused, count) = Notes::pair();
        let store = handler(&sim, move |to: Addr<String>, _| {
            sim::spend(MILLISECOND);
            to.weigh(String::len).send("x".repeat(MB)).unwrap_or_else(|no| count.add(no.reason));
        });
        let written = Count::default();
        let count = written.clone();
        let (server, exits) = noting_exits(move |on, cx| match on {
            On::Line(_) => store.send(cx.addr()).unwrap(),
            On::Message(page) => (cx.write(page), count.add(1)).0,
            _ => {}
        });
        sim.listen(AT, server).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("get\n".repeat(100));
        for _ in 0..200 {
            sim.advance(MILLISECOND);
            client.received_up_to(if reads { MB } else { 0 });
        }
        match reads {
            true => assert_eq!((written.get(), exits.count(), refused.count()), (100, 0, 0)),
            false => assert!(
                written.get() < 72
                    && refused
                        .all()
                        .iter()
                        .all(|why| matches!(why, Failure::Full | Failure::Closed))
            ),
        }
    }
}
