//! A pause does not keep out the answer that would end it, and whoever gives up is let go of.

use std::assert_matches;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use pinloop::codec::Lines;
use pinloop::sim::{Peer, Sim};
use pinloop::{Addr, Connection, Context, Ended, Exit, Failure, Loops, ReadPause, Reply};

use crate::common::fixtures::{Count, handler, limited};
use crate::common::script::{Notes, On, echo, noting_exits, script};
use crate::{AT, MILLISECOND, SECOND, assert_about, sims, time_until};

const UPSTREAM: &str = "127.0.0.1:9";

/// Writes a line for each call, and takes `answer` for the answer to the oldest.
struct Caller(VecDeque<Reply<()>>, Count);

impl Connection for Caller {
    type Codec = Lines;
    type Message = Reply<()>;

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        match line {
            b"answer" => self.0.pop_front().unwrap().send(()),
            _ => cx.ask_then(
                &cx.addr(),
                60 * SECOND,
                |reply| reply,
                |me, got, _| _ = me.1.add(got.is_ok().into()),
            ),
        }
    }

    fn message(&mut self, reply: Reply<()>, cx: &mut Context<Self>) {
        self.0.push_back(reply);
        cx.write("call");
    }
}

fn reconnecting(loops: &Loops) -> Addr<Reply<()>> {
    let again = |_: &Ended| Some(100 * MILLISECOND);
    loops.connect_supervised(UPSTREAM, again, || Caller(VecDeque::new(), Count::default())).unwrap()
}

fn client(sim: &Sim, lines: &str) -> Peer {
    let mut client = sim.client(AT).unwrap();
    client.send(lines);
    sim.settle();
    client
}

#[test]
fn a_connection_is_read_past_the_asks_that_wait_for_its_own_input() {
    for sim in sims(2).take(3) {
        let (server, answered) = (sim.server(UPSTREAM).unwrap(), Count::default());
        let count = answered.clone();
        sim.connect(UPSTREAM, || Caller(VecDeque::new(), count)).unwrap();
        let mut backend = server.accept();
        backend.send("event\n".repeat(1000));
        for _ in 0..1000 {
            assert_eq!(backend.line(), "call");
            backend.send("answer\n");
        }
        sim.until(|| answered.get() == 1000);
        assert!(sim.elapsed() < SECOND);
    }
}

#[test]
fn a_client_that_merely_pipelines_to_a_slow_actor_stays_paused() {
    for sim in sims(2) {
        let asked = Count::default();
        let (count, mut kept) = (asked.clone(), Vec::new());
        let slow = handler(&sim, move |reply: Reply<()>, _| _ = (kept.push(reply), count.add(1)));
        let server = script(move |on, cx| match on {
            On::Started => cx.write("greeting"),
            On::Line(_) => cx.ask_then(&slow, 60 * SECOND, |reply| reply, |_, _, _| ()),
            _ => {}
        });
        sim.listen(AT, server).unwrap();
        let _client = client(&sim, &"get\n".repeat(1000));
        sim.advance(20 * SECOND);
        assert_eq!(asked.get(), 17);
    }
}

#[test]
fn two_peers_that_both_answer_with_more_than_they_read_both_finish() {
    for sim in sims(2).take(3) {
        let answers = Count::default();
        let count = answers.clone();
        let peer = script(move |on, cx| match on {
            On::Started => (0..100).for_each(|_| cx.write("?".repeat(2000))),
            On::Line(line) if line.starts_with('?') => cx.write("!".repeat(30_000)),
            On::Line(_) => _ = count.add(1),
            _ => {}
        });
        sim.listen(AT, peer.clone()).unwrap();
        sim.connect(AT, peer).unwrap();
        assert!(time_until(&sim, || answers.get() == 200) < 5 * SECOND);
    }
}

#[test]
fn an_ask_that_expires_while_its_receiver_is_down_times_out_and_is_never_carried_out() {
    for sim in sims(2) {
        let upstream =
            reconnecting(&limited(&sim, |limits| limits.mailbox = pinloop::Capacity::items(0, 1)));
        let server = script(move |on, cx| match on {
            On::Line("call") => cx.ask_then(
                &upstream,
                SECOND,
                |reply| reply,
                |_, got, cx| cx.write(format!("{got:?}")),
            ),
            _ => echo(on, cx),
        });
        sim.listen(AT, server).unwrap();
        let mut clients = [(); 5].map(|()| client(&sim, "call\nping\n"));
        for client in &mut clients {
            assert_eq!([client.line(), client.line()], ["Err(TimedOut)", "ping"]);
        }
        assert_about(sim.elapsed(), SECOND);
        let mut backend = sim.server(UPSTREAM).unwrap().accept();
        sim.advance(SECOND);
        assert_eq!(backend.received(), b"");
        assert_eq!(sim.snapshot().loops.iter().map(|one| one.dead_letters).sum::<u64>(), 5);
    }
}

#[test]
fn a_reconnecting_connection_can_fail_asks_at_once() {
    for sim in sims(2) {
        let upstream = reconnecting(&limited(&sim, |limits| limits.fail_asks_while_down = true));
        for _ in 0..2 {
            assert_matches!(
                sim.ask(&upstream, 60 * SECOND, |reply| reply),
                Err(Failure::Unavailable(_))
            );
        }
        assert!(sim.elapsed() < 50 * MILLISECOND);
        let mut backend = sim.server(UPSTREAM).unwrap().accept();
        sim.settle();
        assert_eq!(sim.ask(&upstream, SECOND, |reply| reply), Err(Failure::TimedOut));
        assert_eq!(backend.line(), "call");
    }
}

#[test]
fn a_client_that_has_hung_up_is_not_kept_for_ever_by_an_upstream_that_is_down() {
    for sim in sims(2) {
        let again = |_: &Ended| Some(SECOND);
        let upstream = sim.connect_supervised(UPSTREAM, again, script(echo)).unwrap();
        let (server, exits) = noting_exits(move |on, _| {
            if let On::Line(line) = on {
                upstream.send(line.into()).unwrap();
            }
        });
        sim.listen(AT, server).unwrap();
        let mut client = client(&sim, &"event\n".repeat(2000));
        sim.advance(100 * SECOND);
        client.close_write();
        assert_about(time_until(&sim, || exits.count() == 1), 30 * SECOND);
        assert_matches!(exits.all()[0], Exit::TimedOut);
        assert_eq!(sim.snapshot().listeners[0].timeouts, [("stall_after_hangup", 1)]);
    }
}

#[test]
fn two_pauses_do_not_undo_each_other_and_a_hang_up_is_told_of_meanwhile() {
    for sim in sims(2) {
        let (guards, (seen, note)) = (Arc::new(Mutex::new(Vec::<ReadPause>::new())), Notes::pair());
        let held = guards.clone();
        let server = script(move |on, cx| match on {
            On::Line("login") => {
                held.lock().unwrap().extend([cx.pause(), cx.pause()]);
                cx.resume_reading();
            }
            On::Line(line) => note.add(line.to_string()),
            On::HungUp => note.add("hung up".into()),
            _ => {}
        });
        sim.listen(AT, server).unwrap();
        client(&sim, "login\nnext\n").close_write();
        for expected in [&["hung up"][..], &["hung up"], &["hung up", "next"]] {
            sim.advance(100 * SECOND);
            assert_eq!(seen.all(), expected);
            guards.lock().unwrap().pop();
        }
    }
}

#[test]
fn a_reply_knows_when_its_asker_has_timed_out_or_ended() {
    for sim in sims(2) {
        let replies = Arc::new(Mutex::new(Vec::<Reply<()>>::new()));
        let kept = replies.clone();
        let slow = handler(&sim, move |reply, _| kept.lock().unwrap().push(reply));
        let asker = handler(&sim, move |seconds: u32, cx| {
            cx.ask_then(&slow, seconds * SECOND, |reply| reply, |_, _, _| ())
        });
        let closed = |after| {
            sim.advance(after);
            Vec::from_iter(replies.lock().unwrap().iter().map(Reply::is_closed))
        };
        [1, 60].into_iter().for_each(|seconds| asker.send(seconds).unwrap());
        assert_eq!(closed(SECOND / 2), [false, false]);
        assert_eq!(closed(SECOND), [true, false]);
        asker.abort();
        assert_eq!(closed(SECOND), [true, true]);
    }
}
