//! A pause is lifted on a wait-for cycle, and nowhere else.

use std::assert_matches;
use std::collections::VecDeque;

use pinloop::codec::Lines;
use pinloop::sim::{self, Faults, Sim};
use pinloop::{Addr, Backlog, Capacity, Connection, Context, Exit, Marks, Reply};

use crate::common::fixtures::{Count, handler};
use crate::common::script::{Notes, On, noting_exits, script};
use crate::{AT, MILLISECOND, SECOND, sims, time_until};

const UPSTREAM: &str = "127.0.0.1:9";

#[test]
fn heartbeats_and_notifications_do_not_lift_a_pause() {
    for sim in sims(2).take(3) {
        let ask_count = Count::default();
        let (count, mut replies) = (ask_count.clone(), Vec::new());
        let store = handler(&sim, move |(session, reply): (Addr<String>, Reply<()>), _| {
            session.send("notification".into()).unwrap();
            replies.push(reply);
            count.add(1);
        });
        let server = script(move |on, cx| match on {
            On::Started => _ = cx.every(10 * MILLISECOND, || "heartbeat".into()).unwrap(),
            On::Message(text) => cx.write(text),
            On::Line(_) => {
                let session = cx.addr();
                cx.ask_then(&store, 60 * SECOND, |reply| (session, reply), |_, _, _| ());
            }
            _ => {}
        });
        sim.listen(AT, server).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("get\n".repeat(1000));
        sim.advance(5 * SECOND);
        assert_eq!(ask_count.get(), 17);
    }
}

#[test]
fn a_feed_is_paced_by_a_backlog_that_drains_slowly() {
    for sim in sims(2).take(3) {
        let (lengths, recorded_lengths) = Notes::pair();
        let mut backlog = None;
        let batcher = handler(&sim, move |record: Option<()>, cx| {
            let backlog = backlog.get_or_insert_with(|| {
                cx.every(250 * MILLISECOND, || None).unwrap();
                cx.backlog(Capacity::items(50, 100)).unwrap()
            });
            match record {
                Some(()) => backlog.push(1, ()).unwrap(),
                None => {
                    recorded_lengths.add(backlog.len());
                    (0..100).for_each(|_| _ = backlog.pop());
                }
            }
        });
        let server = sim.server(UPSTREAM).unwrap();
        let feed = script(move |on, _| {
            if let On::Line(_) = on {
                batcher.send(Some(())).unwrap();
            }
        });
        sim.connect(UPSTREAM, feed).unwrap();
        let mut backend = server.accept();
        backend.send("record\n".repeat(20_000));
        sim.advance(5 * SECOND);
        assert!(lengths.all().into_iter().max().unwrap() < 2000);
    }
}

#[test]
fn a_connection_is_read_past_its_own_backlog_for_the_acknowledgements() {
    struct Consumer(Backlog<usize>, usize);

    impl Consumer {
        fn deliver_messages(&mut self, cx: &mut Context<Self>) {
            while self.1 > 0
                && let Some(number) = self.0.pop()
            {
                self.1 -= 1;
                cx.push(number.to_string());
            }
        }
    }

    impl Connection for Consumer {
        type Codec = Lines;
        type Message = !;

        fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
            if line == b"ack" {
                self.1 += 1;
                return self.deliver_messages(cx);
            }
            cx.offload_then(
                || 0..100,
                |consumer, stored, cx| {
                    stored.unwrap().for_each(|number| consumer.0.push(1, number).unwrap());
                    consumer.deliver_messages(cx);
                },
            );
        }
    }

    for sim in sims(2) {
        sim.listen(AT, || Consumer(Backlog::new(Capacity::items(4, 8)).unwrap(), 2)).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("fetch\n");
        for number in 0..100 {
            assert_eq!(client.line(), number.to_string());
            client.send("ack\n");
        }
        assert!(sim.elapsed() < SECOND);
    }
}

#[test]
fn a_lifted_pause_applies_again_at_the_hard_limit_and_then_times_out() {
    struct Hoarder(Backlog<()>, Count);

    impl Connection for Hoarder {
        type Codec = Lines;
        type Message = !;

        fn frame(&mut self, _: &[u8], _: &mut Context<Self>) {
            self.0.push(1, ()).unwrap();
            self.1.add(1);
        }
    }

    for sim in sims(2).take(3) {
        let (server, frame_count) = (sim.server(UPSTREAM).unwrap(), Count::default());
        let items = Marks { low: 4, high: 8, hard: 100 };
        let (capacity, count) = (Capacity { items, ..Capacity::items(0, 0) }, frame_count.clone());
        let hoarder =
            sim.connect(UPSTREAM, move || Hoarder(Backlog::new(capacity).unwrap(), count));
        let mut backend = server.accept();
        backend.send("row\n".repeat(1000));
        sim.advance(29 * SECOND);
        assert_eq!(frame_count.get(), 108);
        assert_matches!(sim.join(&hoarder.unwrap(), 3 * SECOND), Ok(Exit::TimedOut));
    }
}

#[test]
fn two_clients_that_call_each_other_through_a_router_both_finish() {
    type Call = (Addr<Reply<()>>, Option<Reply<()>>);
    struct Peer(Addr<Call>, VecDeque<Reply<()>>, Count);

    impl Connection for Peer {
        type Codec = Lines;
        type Message = Reply<()>;
        const MULTIPLEXED: bool = true;

        fn started(&mut self, cx: &mut Context<Self>) {
            self.0.send((cx.addr(), None)).unwrap();
        }

        fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
            if line == b"answer" {
                return self.1.pop_front().unwrap().send(());
            }
            let caller = cx.addr();
            let count_answer = |peer: &mut Self, outcome: Result<(), _>, _: &mut Context<Self>| {
                peer.2.add(outcome.is_ok().into());
            };
            cx.ask_then(&self.0, 60 * SECOND, |reply| (caller, Some(reply)), count_answer);
        }

        fn message(&mut self, reply: Reply<()>, cx: &mut Context<Self>) {
            self.1.push_back(reply);
            cx.write("request");
        }
    }

    for sim in sims(2).take(3) {
        let (mut peers, answer_count) = (Vec::<Addr<Reply<()>>>::new(), Count::default());
        let router = handler(&sim, move |(caller, reply), _| match reply {
            Some(reply) => peers.iter().find(|peer| **peer != caller).unwrap().send(reply).unwrap(),
            None => peers.push(caller),
        });
        let count = answer_count.clone();
        sim.listen(AT, move || Peer(router.clone(), VecDeque::new(), count.clone())).unwrap();
        let mut clients = [(); 2].map(|()| sim.client(AT).unwrap());
        sim.settle();
        clients.iter_mut().for_each(|client| client.send("call\n".repeat(500)));
        while answer_count.get() < 1000 {
            sim.advance(10 * MILLISECOND);
            for client in &mut clients {
                let request_count = client.received().iter().filter(|byte| **byte == b'\n').count();
                client.send("answer\n".repeat(request_count));
            }
            assert!(sim.elapsed() < 3 * SECOND);
        }
    }
}

#[test]
fn a_task_that_asks_its_own_connection_is_not_deadlocked_by_the_request_limit() {
    struct Caller(VecDeque<Reply<()>>, Count);

    impl Connection for Caller {
        type Codec = Lines;
        type Message = Reply<()>;

        fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
            if line == b"answer" {
                return self.0.pop_front().unwrap().send(());
            }
            let (addr, count) = (cx.addr(), self.1.clone());
            cx.spawn(async move |task| {
                task.ask(&addr, 60 * SECOND, |reply| reply).await.map(|()| _ = count.add(1))
            });
        }

        fn message(&mut self, reply: Reply<()>, cx: &mut Context<Self>) {
            self.0.push_back(reply);
            cx.write("call");
        }
    }

    for sim in sims(2).take(3) {
        let (server, answer_count) = (sim.server(UPSTREAM).unwrap(), Count::default());
        let count = answer_count.clone();
        sim.connect(UPSTREAM, || Caller(VecDeque::new(), count)).unwrap();
        let mut backend = server.accept();
        backend.send("event\n".repeat(200));
        for _ in 0..200 {
            assert_eq!(backend.line(), "call");
            backend.send("answer\n");
        }
        assert!(time_until(&sim, || answer_count.get() == 200) < SECOND && sim.elapsed() < SECOND);
    }
}

#[test]
fn an_outbound_connection_is_paused_by_its_own_output_at_the_hard_limit_and_loses_nothing() {
    for seed in sim::seeds(2) {
        let output = Marks::bytes(1 << 14, 1 << 16).hard(1 << 20);
        let limits = pinloop::Limits::default().output(output);
        let sim = Sim::builder().limits(limits).simulate(seed).unwrap();
        sim.set_faults(Faults::NONE);
        let (server, request_count) = (sim.server(UPSTREAM).unwrap(), Count::default());
        let count = request_count.clone();
        let (worker, exits) = noting_exits(move |on, cx| {
            if let On::Line(_) = on {
                count.add(1);
                cx.write("x".repeat(49_999));
            }
        });
        sim.connect(UPSTREAM, worker).unwrap();
        let mut backend = server.accept();
        backend.send("get\n".repeat(100));
        sim.advance(5 * SECOND);
        assert!((20..30).contains(&request_count.get()), "{}", request_count.get());
        (0..100).for_each(|_| assert_eq!(backend.line().len(), 49_999));
        assert_eq!(exits.count(), 0);
    }
}

#[test]
fn a_multiplexed_connection_has_all_of_its_request_limit_from_the_start() {
    struct Session(Addr<Reply<()>>);

    impl Connection for Session {
        type Codec = Lines;
        type Message = !;
        const MULTIPLEXED: bool = true;

        fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
            match line {
                b"poll" => cx.ask_then(&self.0, 60 * SECOND, |reply| reply, |_, _, _| ()),
                b"list" => cx.offload_then(|| (), |_, _, cx| cx.write("x".repeat(300_000))),
                _ => cx.write("pong"),
            }
        }
    }

    for sim in sims(2).take(3) {
        let mut replies = Vec::new();
        let polls = handler(&sim, move |reply: Reply<()>, _| replies.push(reply));
        sim.listen(AT, move || Session(polls.clone())).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("list\n");
        client.line();
        client.send("poll\n".repeat(128) + "ping\n");
        assert_eq!(client.line(), "pong");
        assert!(sim.elapsed() < SECOND);
    }
}
