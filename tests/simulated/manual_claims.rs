//! Limits that `docs/guarantees.md` and `docs/backpressure.md` state, at the default settings.

use std::assert_matches;

use pinloop::codec::Lines;
use pinloop::sim::Sim;
use pinloop::{Addr, Backlog, Capacity, Connection, Context, Exit, Failure, Reply, Source};

use crate::common::fixtures::handler;
use crate::common::script::{Notes, On, echo, noting_exits, script};
use crate::{AT, SECOND, sims, time_until};

#[test]
fn ask_outcomes_arrive_in_answer_order() {
    for sim in sims(2) {
        let mut replies = Vec::new();
        let responder = handler(&sim, move |(number, reply): (u32, Reply<u32>), _| {
            replies.push((number, reply));
            if replies.len() == 3 {
                for (number, reply) in replies.drain(..).rev() {
                    reply.send(number);
                }
            }
        });
        let (outcomes, recorder) = Notes::pair();
        let asker = handler(&sim, move |number: u32, cx| {
            let recorder = recorder.clone();
            let request = |reply| (number, reply);
            cx.ask_then(&responder, SECOND, request, move |_, outcome, _| recorder.add(outcome));
        });
        for number in 0..3 {
            asker.send(number).unwrap();
        }
        sim.until(|| outcomes.count() == 3);
        assert_eq!(outcomes.all(), [Ok(2), Ok(1), Ok(0)]);
    }
}

#[test]
fn timed_out_ask_is_still_handled() {
    for sim in sims(2) {
        let (handled, recorder) = Notes::pair();
        let responder = handler(&sim, move |reply: Option<Reply<()>>, cx| match reply {
            Some(reply) => recorder.add(reply.is_closed()),
            None => {
                let suspension = cx.suspend_mail();
                cx.offload_then(|| pinloop::sim::spend(5 * SECOND), |_, _, _| drop(suspension));
            }
        });
        responder.send(None).unwrap();
        assert_eq!(sim.ask(&responder, SECOND, Some), Err(Failure::TimedOut));
        assert_eq!(handled.count(), 0);
        sim.advance(5 * SECOND);
        assert_eq!(handled.count(), 1);
    }
}

#[test]
fn message_without_frame_or_weight_counts_only_as_an_item() {
    for (is_weighed, expected_count) in [(false, 1025), (true, 11)] {
        let (sim, source) = (Sim::new(1), Source::new());
        let plain = handler(&sim, |_: Vec<u8>, _| ());
        let receiver = if is_weighed { plain.weigh(Vec::len) } else { plain };
        let mut sent_count = 0;
        while !source.is_paused() {
            source.enter(|| receiver.send(vec![0; 100_000])).unwrap();
            sent_count += 1;
        }
        assert_eq!(sent_count, expected_count);
    }
}

#[test]
fn mutually_dependent_asks_wait_until_their_timeout() {
    for sim in sims(2) {
        let (addrs, outcomes) = (Notes::<Addr<Option<Reply<()>>>>::pair().0, Notes::pair().0);
        for peer_index in [1, 0] {
            let (peers, recorder) = (addrs.clone(), outcomes.clone());
            let mut withheld_replies = Vec::new();
            addrs.add(handler(&sim, move |reply: Option<Reply<()>>, cx| match reply {
                Some(reply) => withheld_replies.push(reply),
                None => {
                    let (peer, recorder) = (&peers.all()[peer_index], recorder.clone());
                    cx.ask_then(peer, 5 * SECOND, Some, move |_, outcome, _| recorder.add(outcome));
                }
            }));
        }
        for addr in addrs.all() {
            addr.send(None).unwrap();
        }
        assert_eq!(time_until(&sim, || outcomes.count() == 2).as_secs(), 5);
        assert_eq!(outcomes.all(), [Err(Failure::TimedOut), Err(Failure::TimedOut)]);
    }
}

#[test]
fn stalled_outbound_connection_pauses_even_a_shared_origin_until_the_stall_timeout() {
    for sim in sims(2).take(3) {
        let (server, source) = (sim.server(AT).unwrap(), Source::new());
        source.declare_shared();
        let (connection, exits) = noting_exits(echo);
        let upstream = sim.connect(AT, connection).unwrap();
        let _stalled_peer = server.accept();
        for _ in 0..20 {
            if !source.is_paused() {
                source.enter(|| upstream.send("x".repeat(100_000))).unwrap();
                sim.settle();
            }
        }
        assert_eq!(time_until(&sim, || !source.is_paused()).as_secs_f64().round(), 30.0);
        assert_matches!(exits.all()[..], [Exit::Stalled]);
    }
}

#[test]
fn silent_peer_has_no_timeout() {
    for sim in sims(2).take(3) {
        sim.listen(AT, script(echo)).unwrap();
        let mut client = sim.client(AT).unwrap();
        sim.advance(3600 * SECOND);
        client.send("ping\n");
        assert_eq!(client.line(), "ping");
    }
}

#[test]
fn pause_reading_and_reply_to_have_no_timeout_after_the_peers_end_of_stream() {
    for (sim, request) in sims(2).zip(["pause\n", "reply_to\n"]) {
        let (addrs, addr_recorder) = Notes::pair();
        let mut replies = Vec::new();
        let holder = handler(&sim, move |reply: Reply<()>, _| replies.push(reply));
        let (connection, exits) = noting_exits(move |on, cx| match on {
            On::Started => addr_recorder.add(cx.addr()),
            On::Line("pause") => cx.pause_reading(),
            On::Line(_) => holder.send(cx.reply_to(|_, _, _| ())).unwrap(),
            _ => {}
        });
        sim.listen(AT, connection).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send(request);
        client.close_write();
        sim.advance(3600 * SECOND);
        assert_eq!(exits.count(), 0, "{request}");
        addrs.all()[0].abort();
        sim.settle();
        assert_matches!(exits.all()[..], [Exit::Aborted]);
    }
}

#[test]
fn shutdown_neither_delivers_nor_reports_frames_behind_pause_reading() {
    for mut sim in sims(2) {
        let connection = script(|on, cx| {
            if let On::Line(line) = on {
                cx.write(line);
                cx.pause_reading();
            }
        });
        sim.listen(AT, connection).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("first\nsecond\n");
        assert_eq!(client.line(), "first");
        let report = sim.shutdown();
        assert!(report.is_clean(), "{report:?}");
        assert_eq!(client.received(), b"");
    }
}

#[test]
fn abort_is_a_reset_on_tcp_and_a_clean_end_on_a_unix_socket() {
    for (address, is_reset_expected) in [(AT, true), ("unix:/simulated.sock", false)] {
        let sim = Sim::new(1);
        let connection = script(|on, cx| {
            if let On::Line(_) = on {
                cx.abort();
            }
        });
        sim.listen(address, connection).unwrap();
        let mut client = sim.client(address).unwrap();
        client.send("abort\n");
        assert_eq!(client.rest().is_err(), is_reset_expected, "{address}");
    }
}

#[test]
fn unacknowledged_backlog_pauses_a_direct_sender_until_the_stall_timeout() {
    struct Consumer(Backlog<u32>, Notes<Addr<u32>>);

    impl Connection for Consumer {
        type Codec = Lines;
        type Message = u32;

        fn started(&mut self, cx: &mut Context<Self>) {
            self.1.add(cx.addr());
        }

        fn frame(&mut self, _: &[u8], _: &mut Context<Self>) {}

        fn message(&mut self, number: u32, _: &mut Context<Self>) {
            self.0.push(1, number).unwrap();
        }
    }

    let (sim, source) = (Sim::new(1), Source::new());
    let (addrs, recorder) = Notes::pair();
    let capacity = Capacity::items(4, 8);
    sim.listen(AT, move || Consumer(Backlog::new(capacity).unwrap(), recorder.clone())).unwrap();
    let _client = sim.client(AT).unwrap();
    sim.until(|| addrs.count() == 1);
    for number in 0..20 {
        source.enter(|| addrs.all()[0].send(number)).unwrap();
    }
    sim.advance(sim.limits().stall - SECOND);
    assert!(source.is_paused());
    sim.advance(2 * SECOND);
    assert!(!source.is_paused() && addrs.all()[0].has_ended());
}
