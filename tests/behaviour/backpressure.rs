//! Pressure goes to where the load entered, and always ends.

use std::assert_matches;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use pinloop::codec::{LengthPrefixed, Lines};
use pinloop::{
    Actor, Addr, Capacity, Connect, Connection, Context, Exit, Failure, Marks, Reason, Reply,
};

use crate::common::fixtures::*;
use crate::common::{TEST_TIMEOUT, wait_until};

#[test]
fn actors_of_capacity_one_can_flood_each_other() {
    const MESSAGES: usize = 2000;
    enum Mail {
        Flood(Addr<Mail>),
        Number(usize),
    }
    #[derive(Default)]
    struct Flooder {
        to: Option<Addr<Mail>>,
        sent: usize,
        received: Count,
    }
    impl Actor for Flooder {
        type Message = Mail;
        fn message(&mut self, mail: Mail, cx: &mut Context<Self>) {
            match mail {
                Mail::Flood(to) => {
                    self.to = Some(to);
                    self.resumed(cx);
                }
                Mail::Number(number) => assert_eq!(number, self.received.add(1)),
            }
        }
        fn resumed(&mut self, cx: &mut Context<Self>) {
            while self.sent < MESSAGES && !cx.is_paused() {
                self.to.as_ref().unwrap().send(Mail::Number(self.sent)).unwrap();
                self.sent += 1;
            }
        }
    }

    let runtime = runtime(2);
    // So low a hard limit fails a send as soon as a queue grows.
    let tight = limited(&runtime, |limits| {
        limits.mailbox = Capacity::items(0, 1);
        limits.mailbox.items.hard = 2;
    });
    for homes in [&[0][..], &[0, 0], &[0, 1]] {
        let spawn = |&home| {
            let count = Count::default();
            let received = count.clone();
            (nth(&tight, home).spawn(|| Flooder { received, ..Flooder::default() }).unwrap(), count)
        };
        let actors: Vec<_> = homes.iter().map(spawn).collect();
        for ((actor, _), (partner, _)) in actors.iter().zip(actors.iter().rev()) {
            pinloop::Source::new().enter(|| actor.send(Mail::Flood(partner.clone()))).unwrap();
        }
        wait_until("all have had their mail", || {
            actors.iter().all(|(_, count)| count.get() == MESSAGES)
        });
    }
}

#[test]
fn two_endpoints_can_stream_at_each_other_and_acknowledge_every_frame() {
    const FRAME: usize = 16 * 1024;
    const FRAMES: usize = (64 << 20) / FRAME;
    struct Streamer {
        sent: usize,
        received: usize,
        acknowledged: usize,
        done: Sender<()>,
    }
    impl Connection for Streamer {
        type Codec = LengthPrefixed;
        type Message = !;
        fn started(&mut self, cx: &mut Context<Self>) {
            self.writable(cx);
        }
        fn writable(&mut self, cx: &mut Context<Self>) {
            while self.sent < FRAMES && cx.is_writable() {
                cx.write([self.sent as u8; FRAME]);
                self.sent += 1;
            }
        }
        fn frame(&mut self, frame: &[u8], cx: &mut Context<Self>) {
            if frame == b"ack" {
                self.acknowledged += 1;
            } else {
                assert!(frame == [self.received as u8; FRAME]);
                self.received += 1;
                cx.write("ack");
            }
            if (self.received, self.acknowledged) == (FRAMES, FRAMES) {
                self.done.send(()).unwrap();
            }
        }
        fn message(&mut self, _: !, _: &mut Context<Self>) {}
    }

    let runtime = runtime(2);
    let (done, finished) = mpsc::channel();
    let make = move || Streamer { sent: 0, received: 0, acknowledged: 0, done: done.clone() };
    let listener = nth(&runtime, 0).listen(narrow(), make.clone()).unwrap();
    nth(&runtime, 1)
        .connect(Connect::new(listener.address()).options(narrow_options()), make)
        .unwrap();
    assert_eq!(take(&finished, 2).len(), 2);
}

#[test]
fn every_stall_is_followed_by_one_writable_and_frames_stay_whole() {
    const LINES: usize = 600;
    const LENGTH: usize = 1500;
    #[derive(Default)]
    struct Download {
        sent: usize,
        stalled: bool,
    }
    impl Download {
        fn fill(&mut self, cx: &mut Context<Self>) {
            while self.sent < LINES && cx.is_writable() {
                cx.write(numbered(self.sent, LENGTH));
                self.sent += 1;
            }
            // Set last, so that a notice inside a write would find it unset.
            self.stalled = !cx.is_writable();
            if !self.stalled {
                cx.close();
            }
        }
    }
    impl Connection for Download {
        type Codec = Lines;
        type Message = !;
        fn started(&mut self, cx: &mut Context<Self>) {
            self.fill(cx);
        }
        fn writable(&mut self, cx: &mut Context<Self>) {
            assert!(std::mem::take(&mut self.stalled) && cx.is_writable());
            self.fill(cx);
        }
        fn frame(&mut self, _: &[u8], _: &mut Context<Self>) {}
        fn message(&mut self, _: !, _: &mut Context<Self>) {}
    }

    let runtime = runtime(1);
    for (low, high) in [(0, 0), (0, 1), (1, 1), (0, 4000), (4000, 4000), (65_536, 262_144)] {
        let loops = limited(&runtime, |limits| limits.output = Marks::bytes(low, high));
        let mut client =
            narrow_client(loops.listen(narrow(), Download::default).unwrap().address());
        until_at_rest(&runtime);
        client.expect_numbered(LINES, LENGTH);
        assert_eq!(client.rest(), b"");
    }
}

#[test]
fn pressure_crosses_actors_loops_and_the_pool_to_the_one_socket_that_caused_it() {
    const LINES: usize = 20_000;
    let (runtime, latch, finished) = (runtime(2), Latch::default(), Count::default());
    let (slow, count) = (latch.clone(), finished.clone());
    let second = handler(&nth(&runtime, 1), move |line: String, cx| {
        let count = count.clone();
        cx.offload_then(slow.job(), move |_, _, _| assert_eq!(line, numbered(count.add(1), 20)));
    });
    let first = handler(&nth(&runtime, 0), move |(line, back): (String, Addr<Step<Peer>>), _| {
        match line.as_str() {
            "ping" => back.send(step(|cx| cx.write("ping"))).unwrap(),
            _ => second.send(line).unwrap(),
        }
    });
    let delivered = Count::default();
    let count = delivered.clone();
    let server = Server::new(&nth(&runtime, 0), move |line, cx| {
        count.add(1);
        first.send((text(line), cx.addr())).unwrap();
    });
    let ((flooder, flooded), (mut neighbour, quiet)) = (server.connect(), server.connect());
    let upload = flooder.upload(numbered_lines(LINES, 20));
    until_paused(&flooded, Reason::Requests);
    (0..10).for_each(|_| neighbour.ping());
    until_at_rest(&runtime);
    assert_eq!(reasons(&quiet), []);
    assert!(delivered.get() < 4000, "{} lines were read", delivered.get());
    latch.open();
    upload.join().unwrap();
    wait_until("every job is done", || finished.get() == LINES);
}

#[test]
fn a_thread_that_sends_to_a_slow_peer_waits_and_loses_nothing() {
    const LINES: usize = 5000;
    let (runtime, sent) = (runtime(1), Count::default());
    let (mut client, peer) = Server::echo(&runtime).connect();
    let count = sent.clone();
    let sender = thread::spawn(move || {
        for number in 0..LINES {
            peer.send(step(move |cx| cx.write(numbered(number, 1000)))).unwrap();
            count.add(1);
        }
    });
    wait_until("the output is full", || {
        runtime.snapshot().loops[0]
            .pauses
            .iter()
            .any(|&(reason, count)| reason == Reason::Output && count > 0)
    });
    until_at_rest(&runtime);
    assert!(sent.get() < LINES / 2, "{} lines were sent", sent.get());
    client.expect_numbered(LINES, 1000);
    sender.join().unwrap();
}

#[test]
fn mail_that_was_accepted_before_its_sender_was_paused_cannot_overflow_the_output() {
    const MESSAGES: usize = 800;
    let runtime = runtime(1);
    let (mut client, peer) = Server::echo(&runtime).connect();
    let chunk: Arc<[u8]> = vec![7; 100_000].into();
    let blocked = Latch::block(&runtime);
    for chunk in std::iter::repeat_n(chunk.clone(), MESSAGES) {
        peer.try_send(step(move |cx| cx.write_bytes(&chunk))).unwrap();
    }
    peer.stop();
    blocked.open();
    wait_until("the mail is handled", || peer.is_closed());
    let received = std::io::copy(&mut client.0, &mut std::io::sink()).unwrap();
    assert_eq!(received as usize, MESSAGES * chunk.len());
}

#[test]
fn a_slow_client_does_not_pause_an_upstream_connection_that_others_share() {
    type Question = (Vec<u8>, Reply<Vec<u8>>);
    #[derive(Default)]
    struct Upstream(std::collections::VecDeque<Reply<Vec<u8>>>);
    impl Connection for Upstream {
        type Codec = Lines;
        type Message = Question;
        fn message(&mut self, (line, reply): Question, cx: &mut Context<Self>) {
            self.0.push_back(reply);
            cx.write(line);
        }
        fn frame(&mut self, line: &[u8], _: &mut Context<Self>) {
            self.0.pop_front().unwrap().send(line.into());
        }
    }

    let runtime = runtime(2);
    let upstream =
        runtime.connect(Server::echo(&runtime).listener.address(), Upstream::default).unwrap();
    let to = upstream.clone();
    let front = Server::new(&runtime, move |line, cx| {
        cx.ask_then(
            &to,
            TEST_TIMEOUT,
            |reply| (line.into(), reply),
            |_, line, cx| cx.write(line.unwrap()),
        );
    });
    let ((mut slow, slow_peer), (mut other, _)) = (front.connect(), front.connect());
    let upload = slow.upload(numbered_lines(3000, 1000));
    until_paused(&slow_peer, Reason::Output);
    until_at_rest(&runtime);
    (0..10).for_each(|_| other.ping());
    assert_eq!(reasons(&upstream), []);
    slow.expect_numbered(3000, 1000);
    upload.join().unwrap();
}

#[test]
fn a_writer_that_ignores_its_pause_ends_the_connection_at_the_hard_limit() {
    let runtime = runtime(1);
    let loops = limited(&runtime, |limits| limits.output.hard = 1 << 20);
    let (_client, peer) = Server::echo(&loops).connect();
    let write = || step(|cx: &mut Context<Peer>| cx.write_bytes(&[0; 200_000]));
    inside(&peer, move |cx| cx.every(Duration::from_millis(1), write).unwrap());
    assert_matches!(peer.join(TEST_TIMEOUT), Ok(Exit::Overflow));
}

#[test]
fn a_peer_that_never_reads_is_closed_and_its_sender_is_released() {
    let runtime = runtime(1);
    let loops = limited(&runtime, |limits| limits.stall = Duration::from_millis(100));
    let (_client, peer) = Server::echo(&loops).connect();
    let send = || peer.send(step(|cx| cx.write_bytes(&[0; 1000]))).err();
    let refused = std::iter::repeat_with(send).flatten().next().unwrap();
    assert_eq!(refused.reason, Failure::Closed);
    assert_matches!(peer.join(TEST_TIMEOUT), Ok(Exit::Stalled));
}
