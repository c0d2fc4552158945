//! The ways that a connection ends.

use std::assert_matches;
use std::io::{ErrorKind, Read};
use std::time::Duration;

use pinloop::codec::Lines;
use pinloop::{Connection, Context, Exit};

use crate::common::fixtures::*;
use crate::common::{Client, TEST_TIMEOUT, wait_until};

#[test]
fn a_client_that_half_closes_gets_every_reply_then_the_end() {
    let (runtime, latch) = (runtime(1), Latch::default());
    let slow = latch.clone();
    let server = Server::new(&runtime, move |line, cx| match line[0] % 2 {
        0 => echo_after(slow.job(), line, cx),
        _ => cx.write(line),
    });
    let (mut client, peer) = server.connect();
    client.send(numbered_lines(30, 10));
    client.close_write();
    wait_until("the end of the stream is seen", || server.ends_of_stream.get() == 1);
    latch.open();
    assert_eq!(text(&client.rest()), numbered_lines(30, 10));
    assert_matches!(peer.join(TEST_TIMEOUT), Ok(Exit::PeerClosed));
}

#[test]
fn a_client_that_is_still_uploading_reads_our_last_words_and_no_reset() {
    let runtime = runtime(1);
    let server = Server::new(&runtime, |_, cx| {
        cx.write("error: go away");
        cx.close();
    });
    let (mut client, peer) = server.connect();
    client.send(vec![b'\n'; 8 << 20]);
    assert_eq!(client.rest(), b"error: go away\n");
    drop(client);
    assert_matches!(peer.join(TEST_TIMEOUT), Ok(Exit::Stopped));
}

#[test]
fn a_stop_from_outside_delivers_the_mail_and_the_output_that_came_before() {
    let runtime = runtime(1);
    let (mut client, peer) = Server::echo(&runtime).connect();
    peer.send(step(|cx| cx.write(numbered(0, 1 << 20)))).unwrap();
    peer.stop();
    wait_until("it is leaving", || peer.is_closed());
    client.expect_numbered(1, 1 << 20);
    assert_eq!(client.rest(), b"");
}

#[test]
fn a_peer_that_never_answers_a_close_is_not_waited_for() {
    let runtime = runtime(1);
    let loops = limited(&runtime, |limits| limits.linger = Duration::from_millis(10));
    let (mut client, peer) = Server::echo(&loops).connect();
    peer.stop();
    assert_matches!(peer.join(TEST_TIMEOUT), Ok(Exit::Stopped));
    assert_eq!(client.rest(), b"");
}

#[test]
fn an_abort_from_outside_ends_a_close_that_waits_for_a_stuck_job() {
    let (runtime, latch) = (runtime(1), Latch::default());
    let (_client, peer) = Server::echo(&runtime).connect();
    let job = latch.job();
    inside(&peer, |cx| echo_after(job, b"never", cx));
    peer.stop();
    inside(&peer, |_| ());
    peer.abort();
    assert_matches!(peer.join(TEST_TIMEOUT), Ok(Exit::Aborted));
    latch.open();
}

#[test]
#[cfg(target_os = "linux")]
fn a_close_neither_spins_nor_lingers_while_the_kernel_has_yet_to_send_its_output() {
    const LENGTH: usize = 200_000;
    let runtime = runtime(1);
    let loops = limited(&runtime, |limits| limits.linger = Duration::ZERO);
    let server = Server::on(&loops, "127.0.0.1:0", echo);
    let (mut client, peer) = server.connect();
    let flushed = Latch::default();
    let told = flushed.clone();
    inside(&peer, move |cx| {
        cx.write_bytes(&[0; LENGTH]);
        cx.when_flushed(move |_, _, _| told.open());
        cx.close();
    });
    flushed.wait();
    until_at_rest(&runtime);
    // A socket that had been closed by now would answer this with a reset.
    client.send("ping\n");
    assert_eq!(client.rest().len(), LENGTH);
    assert!(peer.join(TEST_TIMEOUT).unwrap().is_clean());
}

#[test]
fn our_half_close_follows_the_replies_and_we_go_on_reading() {
    let runtime = runtime(1);
    let (log, seen) = recorder(&runtime);
    let server = Server::new(&runtime, move |line, cx| {
        if line == b"first" {
            echo_after(|| (), line, cx);
            cx.close_write();
        }
        log.send(text(line)).unwrap();
    });
    let (mut client, peer) = server.connect();
    client.send("first\n");
    assert_eq!(client.rest(), b"first\n");
    client.send("second\n");
    assert_eq!(take(&seen, 2), ["first", "second"]);
    client.close_write();
    assert_matches!(peer.join(TEST_TIMEOUT), Ok(Exit::PeerClosed));
}

#[test]
fn a_write_after_our_half_close_is_an_error() {
    let runtime = runtime(1);
    let (mut client, peer) = Server::echo(&runtime).connect();
    inside(&peer, |cx| cx.close_write());
    assert_eq!(client.rest(), b"");
    inside(&peer, |cx| cx.write("late"));
    assert!(peer.join(TEST_TIMEOUT).unwrap().to_string().contains("close_write"));
}

#[test]
fn a_connection_may_go_on_writing_after_the_peers_end() {
    struct Afterword;
    impl Connection for Afterword {
        type Codec = Lines;
        type Message = ();
        fn frame(&mut self, _: &[u8], _: &mut Context<Self>) {}
        fn eof(&mut self, cx: &mut Context<Self>) {
            cx.after(Duration::from_millis(5), ());
        }
        fn message(&mut self, (): (), cx: &mut Context<Self>) {
            cx.write("afterword");
            cx.close_write();
        }
    }

    let runtime = runtime(1);
    let mut client = Client::connect(runtime.listen(narrow(), || Afterword).unwrap().address());
    client.close_write();
    assert_eq!(client.rest(), b"afterword\n");
    wait_until("it has ended", || runtime.snapshot().loops[0].connections == 0);
}

#[test]
fn an_abort_discards_the_output_and_resets_the_peer() {
    let runtime = runtime(1);
    let (mut client, peer) = Server::echo(&runtime).connect();
    inside(&peer, |cx| {
        cx.write("never sent");
        cx.abort();
    });
    assert_eq!(client.0.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_matches!(peer.join(TEST_TIMEOUT), Ok(Exit::Aborted));
}

#[test]
fn last_words_may_come_from_a_job() {
    struct Farewell;
    impl Connection for Farewell {
        type Codec = Lines;
        type Message = !;
        fn frame(&mut self, _: &[u8], _: &mut Context<Self>) {}
        fn message(&mut self, _: !, _: &mut Context<Self>) {}
        fn closing(&mut self, _: &Exit, cx: &mut Context<Self>) {
            cx.offload_then(|| "farewell", |_, words, cx| cx.write(words.unwrap()));
        }
    }

    let runtime = runtime(1);
    let mut client = Client::connect(runtime.listen(narrow(), || Farewell).unwrap().address());
    client.close_write();
    assert_eq!(client.rest(), b"farewell\n");
}
