//! The order of the wire: replies by request, and pushes after what was already written.

use pinloop::codec::Lines;
use pinloop::{Addr, Connection, Context, Group, Job, Loops, Order, Reply};

use crate::common::fixtures::*;
use crate::common::{Client, TEST_TIMEOUT};

type Question = (Vec<u8>, Reply<Vec<u8>>);

fn mirror(loops: &Loops) -> Addr<Question> {
    handler(loops, |(line, reply): Question, _| reply.send(line))
}

fn echo_through(mirror: &Addr<Question>, line: Vec<u8>, cx: &mut Context<Peer>) {
    cx.ask_then(mirror, TEST_TIMEOUT, |reply| (line, reply), |_, line, cx| cx.write(line.unwrap()));
}

#[test]
fn replies_leave_in_request_order_however_they_were_produced() {
    let runtime = runtime(2);
    let (mirror, seen) = (mirror(&nth(&runtime, 1)), Count::default());
    let server = Server::new(&nth(&runtime, 0), move |line, cx| {
        let (owned, mirror) = (line.to_vec(), mirror.clone());
        // An irregular sequence, in which each way follows every other.
        match (seen.add(1) as u32).wrapping_mul(2_654_435_761).rotate_left(9) % 5 {
            0 => cx.write(line),
            1 => echo_after(|| (), line, cx),
            2 => echo_through(&mirror, owned, cx),
            3 => cx.offload_then(Job::new(|| owned).order(Order::Unordered), |_, line, cx| {
                cx.write(line.unwrap());
            }),
            _ => cx.offload_then(
                || owned,
                move |_, line, cx| echo_through(&mirror, line.unwrap(), cx),
            ),
        }
    });
    let mut client = server.connect().0;
    let upload = client.upload(numbered_lines(5000, 100));
    client.expect_numbered(5000, 100);
    upload.join().unwrap();
}

#[test]
fn a_push_follows_every_write_already_made_and_waits_for_nothing_else() {
    let (runtime, latch) = (runtime(1), Latch::default());
    let (slow, (log, seen)) = (latch.clone(), recorder(&runtime));
    let server = Server::new(&runtime, move |line, cx| {
        if line == b"slow" {
            echo_after(slow.job(), line, cx)
        } else {
            cx.write(line)
        }
        log.send(()).unwrap();
    });
    let (mut client, peer) = server.connect();
    client.send("slow\n");
    next(&seen);
    inside(&peer, |cx| cx.write("heartbeat"));
    assert_eq!(client.line(), "heartbeat");

    client.send("held\n");
    next(&seen);
    inside(&peer, |cx| cx.write("push"));
    latch.open();
    assert_eq!([(); 3].map(|()| client.line()), ["slow", "held", "push"]);
}

#[test]
fn a_publish_between_two_direct_sends_reaches_the_wire_between_them() {
    let runtime = runtime(2);
    let (mut client, peer) = Server::echo(&nth(&runtime, 0)).connect();
    let direct =
        peer.map(|number| step(move |cx: &mut Context<Peer>| cx.write(numbered(number, 0))));
    let group = Group::new();
    group.join(direct.clone());
    let play = move || {
        for first in (0..300).step_by(3) {
            direct.send(first).unwrap();
            group.publish(first + 1).unwrap();
            direct.send(first + 2).unwrap();
        }
    };
    for one in runtime.each() {
        on_loop(&one, play.clone());
        client.expect_numbered(300, 0);
    }
    play();
    client.expect_numbered(300, 0);
}

#[test]
fn a_multiplexed_reply_leaves_when_it_is_written() {
    struct Multiplexed(Latch);
    impl Connection for Multiplexed {
        type Codec = Lines;
        type Message = !;
        const MULTIPLEXED: bool = true;
        fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
            match line {
                b"slow" => cx.offload_then(self.0.job(), |_, _, cx| cx.write("slow")),
                _ => cx.write(line),
            }
        }
        fn message(&mut self, _: !, _: &mut Context<Self>) {}
    }

    let (runtime, latch) = (runtime(1), Latch::default());
    let slow = latch.clone();
    let listener = runtime.listen(narrow(), move || Multiplexed(slow.clone())).unwrap();
    let mut client = Client::connect(listener.address());
    client.send("slow\n");
    client.ping();
    latch.open();
    assert_eq!(client.line(), "slow");
}

#[test]
fn a_flush_notice_comes_when_the_kernel_has_everything_and_keeps_the_place_of_its_reply() {
    let (runtime, flushed) = (runtime(1), Latch::default());
    let notice = flushed.clone();
    let server = Server::new(&runtime, move |line, cx| {
        if line != b"big" {
            return cx.write(line);
        }
        let notice = notice.clone();
        cx.write(numbered(0, 1 << 20));
        cx.when_flushed(move |_, outcome, cx| {
            notice.open();
            cx.write(format!("{outcome:?}"));
        });
    });
    let mut client = server.connect().0;
    client.send("big\nsmall\n");
    until_at_rest(&runtime);
    assert!(!flushed.is_open());
    client.expect_numbered(1, 1 << 20);
    assert_eq!([client.line(), client.line()], ["Ok(())", "small"]);
}
