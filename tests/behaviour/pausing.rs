//! A paused connection delivers nothing and loses nothing.

use std::assert_matches;
use std::io::ErrorKind;
use std::sync::mpsc::Receiver;

use pinloop::{Addr, Capacity, Exit, Loops, PoolConfig, Reason, Runtime};

use crate::common::fixtures::*;
use crate::common::{Client, TEST_TIMEOUT, wait_until};

/// A connection that records its lines, and has paused itself on the first.
struct Paused {
    server: Server,
    client: Client,
    peer: Addr<Step<Peer>>,
    lines: Receiver<String>,
}

impl Paused {
    /// `with` arrives in the same write as that first line.
    fn new(loops: &Loops, with: &str) -> Self {
        let (sender, lines) = std::sync::mpsc::channel();
        let server = Server::new(loops, move |line, cx| match line {
            b"pause" => cx.pause_reading(),
            _ => sender.send(text(line)).unwrap(),
        });
        let (client, peer) = server.connect();
        client.send(format!("pause\n{with}"));
        until_paused(&peer, Reason::Manual);
        Self { server, client, peer, lines }
    }
}

#[track_caller]
fn expect_on_resume(peer: &Addr<Step<Peer>>, lines: &Receiver<String>, expected: &str) {
    assert_eq!(lines.try_iter().count(), 0, "lines were delivered during the pause");
    inside(peer, |cx| cx.resume_reading());
    expected.lines().for_each(|line| assert_eq!(next(lines), line));
}

#[test]
fn a_pause_holds_back_the_frames_of_the_same_read() {
    let (runtime, rest) = (runtime(1), numbered_lines(999, 0));
    let paused = Paused::new(&runtime, &rest);
    until_at_rest(&runtime);
    expect_on_resume(&paused.peer, &paused.lines, &rest);
}

#[test]
fn a_close_drops_the_frames_of_the_same_read() {
    let runtime = runtime(1);
    let server = Server::new(&runtime, |line, cx| {
        cx.write(line);
        cx.close();
    });
    let mut client = server.connect().0;
    client.send(numbered_lines(1000, 0));
    assert_eq!(client.rest(), b"0 \n");
}

#[test]
fn a_resume_delivers_from_the_buffer_and_the_kernel_with_no_new_arrival() {
    let (runtime, all) = (runtime(1), numbered_lines(1000, 80));
    let (buffered, in_kernel) = all.split_at(10_000);
    let paused = Paused::new(&runtime, buffered);
    paused.client.send(in_kernel);
    until_at_rest(&runtime);
    expect_on_resume(&paused.peer, &paused.lines, &all);
}

#[test]
fn a_close_by_the_peer_waits_behind_its_data_at_no_cost() {
    let (runtime, data) = (runtime(1), numbered_lines(32, 1024));
    let Paused { server, client, peer, lines } = Paused::new(&runtime, "");
    client.send(&data);
    drop(client);
    until_at_rest(&runtime);
    assert_eq!(server.ends_of_stream.get(), 0);
    expect_on_resume(&peer, &lines, &data);
    assert_matches!(peer.join(TEST_TIMEOUT), Ok(Exit::PeerClosed));
    assert_eq!(server.ends_of_stream.get(), 1);
}

#[test]
fn writing_to_a_peer_that_closed_cleanly_costs_none_of_its_data() {
    let (runtime, data) = (runtime(1), numbered_lines(32, 1024));
    let Paused { client, peer, lines, .. } = Paused::new(&runtime, "");
    client.send(&data);
    drop(client);
    for _ in 0..2 {
        until_at_rest(&runtime);
        inside(&peer, |cx| cx.write("heartbeat"));
    }
    until_at_rest(&runtime);
    expect_on_resume(&peer, &lines, &data);
    peer.join(TEST_TIMEOUT).unwrap();
}

#[test]
fn a_reset_during_a_pause_is_reported() {
    let runtime = runtime(1);
    let Paused { client, peer, .. } = Paused::new(&runtime, "unread\n");
    client.reset();
    let exit = peer.join(TEST_TIMEOUT).unwrap();
    assert!(
        matches!(&exit, Exit::Io(error) if error.kind() == ErrorKind::ConnectionReset),
        "{exit}"
    );
}

#[test]
fn reading_resumes_when_the_last_of_several_reasons_clears() {
    let mut pool = PoolConfig::new("tiny", 1);
    pool.queue = Capacity::items(0, 1);
    let runtime = Runtime::builder().loops(2).pool_config(pool).build().unwrap();
    let away = limited(&nth(&runtime, 1), |limits| limits.mailbox = Capacity::items(0, 1));
    let (stuck, jobs) = (Latch::block(&away), Latch::default());
    let doomed = handler(&away, |(), _| panic!("on purpose"));
    let (to, slow, delivered) = (doomed.clone(), jobs.clone(), Count::default());
    let count = delivered.clone();
    let server = Server::new(&nth(&runtime, 0), move |line, cx| {
        if count.add(1) > 0 {
            return cx.write(line);
        }
        cx.pause_reading();
        for _ in 0..3 {
            to.send(()).unwrap();
            cx.offload_then(slow.job(), |_, _, _| ());
        }
    });
    let (mut client, peer) = server.connect();
    client.send("fill\nnext\n");
    let expect = |expected: &[Reason]| {
        wait_until(&format!("the reasons are {expected:?}"), || reasons(&peer) == expected);
        inside(&peer, |_| ());
        assert_eq!(delivered.get(), 1);
    };
    expect(&[Reason::Manual, Reason::Mailbox, Reason::Pool]);
    inside(&peer, |cx| cx.resume_reading());
    expect(&[Reason::Mailbox, Reason::Pool]);
    stuck.open();
    doomed.join(TEST_TIMEOUT).unwrap();
    expect(&[Reason::Pool]);
    jobs.open();
    assert_eq!(client.line(), "next");
}
