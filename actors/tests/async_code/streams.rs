//! Connections as streams.

use std::future::pending;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, mpsc};

use futures_util::future::join;
use pinloop::sim::Sim;
use pinloop::{Runtime, Stream, task};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy, split};

use crate::common::TEST_TIMEOUT;
use crate::common::script::{Notes, On, script};
use crate::{AT, HOUR, SECOND, connections, pattern, run, run_on_threads, sims};

async fn echo(stream: Stream) {
    let (mut from, mut to) = split(stream);
    let _ = copy(&mut from, &mut to).await;
}

#[test]
fn megabytes_cross_both_ways_at_once_and_each_half_ends_by_itself() {
    for sim in sims() {
        sim.listen_streams(AT, echo).unwrap();
        let back = run(&sim, async |loops| {
            let stream = loops.connect_stream(AT).await.unwrap();
            assert_eq!(stream.peer_address().unwrap().to_string(), AT);
            let ((mut from, mut to), mut back) = (split(stream), Vec::new());
            let send = async {
                to.write_all(&pattern(2 << 20)).await.unwrap();
                to.shutdown().await.unwrap();
                assert_eq!(to.write(b"more").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
            };
            join(send, from.read_to_end(&mut back)).await.1.unwrap();
            back
        });
        assert!(back == pattern(2 << 20));
        sim.until(|| connections(&sim) == 0);
        assert!(sim.elapsed() < SECOND);
    }
}

#[test]
fn unread_bytes_pause_the_socket_and_a_full_output_holds_the_writer_until_the_stall_deadline() {
    let sim = Sim::new(1);
    sim.listen_streams(AT, echo).unwrap();
    let mut client = sim.client(AT).unwrap();
    client.send(pattern(8 << 20));
    sim.advance(SECOND);
    assert!(client.unread() > 7 << 20, "{}", client.unread());
    sim.until(|| connections(&sim) == 0);
    assert!((30..35).contains(&sim.elapsed().as_secs()));
}

#[test]
fn a_refused_connection_and_a_reset_are_errors_after_what_had_arrived() {
    let sim = Sim::new(1);
    let refused = run(&sim, async |loops| loops.connect_stream(AT).await.unwrap_err().kind());
    assert_eq!(refused, ErrorKind::ConnectionRefused);

    let cut_short = script(|on, cx| match on {
        On::Started => {
            cx.write("half");
            cx.after(SECOND, String::new());
        }
        On::Message(_) => cx.abort(),
        _ => {}
    });
    sim.listen(AT, cut_short).unwrap();
    let (read, error) = run(&sim, async |loops| {
        let (mut stream, mut read) = (loops.connect_stream(AT).await.unwrap(), Vec::new());
        let error = stream.read_to_end(&mut read).await.unwrap_err();
        assert!(stream.write(b"x").await.is_err() && stream.flush().await.is_err());
        (read, error.kind())
    });
    assert_eq!((&*read, error), (&b"half\n"[..], ErrorKind::ConnectionReset));
}

#[test]
fn the_serving_future_outlasts_both_halves_of_its_stream() {
    for sim in sims() {
        let (saved, note) = Notes::pair();
        let serve = move |mut stream: Stream| {
            let note = note.clone();
            async move {
                stream.shutdown().await.unwrap();
                task::sleep(SECOND).await;
                let mut text = String::new();
                stream.read_to_string(&mut text).await.unwrap();
                drop(stream);
                task::sleep(SECOND).await;
                note.add(text);
            }
        };
        sim.listen_streams(AT, serve).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("upload");
        client.close_write();
        assert_eq!(client.rest().unwrap(), b"");
        sim.until(|| connections(&sim) == 0);
        assert_eq!(saved.all(), ["upload"]);
    }
}

#[test]
fn a_dropped_outbound_stream_delivers_its_writes_and_then_refuses_a_download() {
    for sim in sims() {
        let server = sim.server(AT).unwrap();
        for _ in 0..2 {
            run(&sim, async |loops| {
                loops.connect_stream(AT).await.unwrap().write_all(b"bye").await.unwrap();
            });
        }
        let [mut talker, mut silent] = [server.accept(), server.accept()];
        assert_eq!([talker.rest().unwrap(), silent.rest().unwrap()], [b"bye"; 2]);
        talker.send(pattern(1 << 20));
        sim.advance(SECOND);
        assert_eq!(connections(&sim), 1);
        sim.advance(5 * SECOND);
        assert_eq!(connections(&sim), 0);
    }
}

#[test]
fn a_shutdown_fails_a_read_and_delivers_the_last_words() {
    for mut sim in sims() {
        let serve = async |mut stream: Stream| {
            let error = stream.read_u8().await.unwrap_err();
            stream.write_all(error.to_string().as_bytes()).await.unwrap();
        };
        sim.listen_streams(AT, serve).unwrap();
        let mut client = sim.client(AT).unwrap();
        sim.settle();
        assert!(sim.shutdown().is_clean());
        assert_eq!(client.rest().unwrap(), b"shut down");
    }
}

#[test]
fn with_a_notice_a_client_is_read_until_its_exchange_ends() {
    for sim in sims() {
        let serve = async |mut stream: Stream| {
            let mut notice = stream.shutdown_notice().unwrap();
            assert!(stream.shutdown_notice().is_none());
            (&mut notice).await;
            stream.write_all(b"?").await.unwrap();
            let answer = stream.read_u8().await.unwrap();
            stream.write_u8(answer).await.unwrap();
            drop(notice);
            assert!(stream.read_u8().await.is_err());
        };
        let listener = sim.listen_streams(AT, serve).unwrap();
        let mut client = sim.client(AT).unwrap();
        sim.settle();
        listener.drain(HOUR).unwrap();
        client.read_exact(&mut [0]).unwrap();
        sim.advance(5 * SECOND);
        client.send("!");
        assert_eq!(client.rest().unwrap(), b"!");
    }
}

#[test]
fn a_serving_future_is_dropped_when_its_client_resets() {
    let (sim, held) = (Sim::new(1), Arc::new(()));
    let weak = Arc::downgrade(&held);
    let serve = move |stream| {
        let held = (weak.upgrade(), stream);
        async move { drop((task::timeout(HOUR, pending::<()>()).await, held)) }
    };
    sim.listen_streams(AT, serve).unwrap();
    let client = sim.client(AT).unwrap();
    sim.until(|| Arc::strong_count(&held) == 2);
    client.reset();
    sim.until(|| Arc::strong_count(&held) == 1);
    assert!(sim.elapsed() < SECOND);
}

#[test]
fn handle_reports_progress_and_aborts_the_connection() {
    let sim = Sim::new(1);
    let server = sim.server(AT).unwrap();
    let stream = run(&sim, async |loops| {
        let mut stream = loops.connect_stream(AT).await.unwrap();
        let _ = task::timeout(SECOND, stream.write_all(&pattern(8 << 20))).await;
        stream
    });
    let measure = || {
        let handle = stream.handle();
        run(&sim, async move |_| handle.measure_progress().await)
    };
    let first = measure().unwrap();
    sim.advance(SECOND);
    let stalled = measure().unwrap();
    assert_eq!((stalled.last_read, stalled.last_write), (first.last_read, first.last_write));
    assert!(stalled.unsent_bytes > 0);

    let mut peer = server.accept();
    peer.read_exact(&mut vec![0; stalled.unsent_bytes]).unwrap();
    let drained = measure().unwrap();
    assert!(drained.last_write > stalled.last_write);
    assert_eq!(drained.last_read, stalled.last_read);
    assert!(drained.unsent_bytes < stalled.unsent_bytes);

    stream.handle().abort();
    sim.until(|| connections(&sim) == 0);
    assert!(measure().is_none());
}

/// Checks each flush and the shutdown by reading `peer`, which blocks the loop.
async fn flush_and_read_back(stream: &mut Stream, peer: &mut TcpStream) {
    peer.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    for length in [1, 5000, 40_000] {
        stream.write_all(b"<").await.unwrap();
        stream.write_all(&pattern(length)).await.unwrap();
        stream.flush().await.unwrap();
        let mut received = vec![0; length + 1];
        peer.read_exact(&mut received).unwrap();
        assert!(received[0] == b'<' && received[1..] == pattern(length));
    }
    stream.write_all(b"last").await.unwrap();
    stream.shutdown().await.unwrap();
    let mut rest = String::new();
    peer.read_to_string(&mut rest).unwrap();
    assert_eq!(rest, "last");
}

#[test]
fn flush_and_shutdown_of_an_outbound_stream_wait_for_the_kernel() {
    let runtime = Runtime::builder().loops(1).build().unwrap();
    run_on_threads(&runtime, async |loops| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut stream = loops.connect_stream(listener.local_addr().unwrap()).await.unwrap();
        flush_and_read_back(&mut stream, &mut listener.accept().unwrap().0).await;
    });
}

#[test]
fn flush_and_shutdown_of_an_accepted_stream_wait_for_the_kernel() {
    let runtime = Runtime::builder().loops(1).build().unwrap();
    let (peer, (sender, events)) = (Arc::new(Mutex::new(None)), mpsc::channel());
    let shared_peer = peer.clone();
    let serve = move |mut stream: Stream| {
        let (peer, sender) = (shared_peer.clone(), sender.clone());
        async move {
            sender.send("reading").unwrap();
            stream.read_u8().await.unwrap();
            let mut peer = peer.lock().unwrap().take().unwrap();
            flush_and_read_back(&mut stream, &mut peer).await;
            sender.send("done").unwrap();
        }
    };
    let listener = runtime.listen_streams("127.0.0.1:0", serve).unwrap();
    let mut client = TcpStream::connect(listener.address().to_string()).unwrap();
    *peer.lock().unwrap() = Some(client.try_clone().unwrap());
    assert_eq!(events.recv_timeout(TEST_TIMEOUT), Ok("reading"));
    client.write_all(b"!").unwrap();
    assert_eq!(events.recv_timeout(TEST_TIMEOUT), Ok("done"));
}

/// Returns a stream whose peer has not read, and how many bytes it has accepted.
fn fill_stream(sim: &Sim) -> (Stream, usize) {
    run(sim, async |loops| {
        let (mut stream, mut total) = (loops.connect_stream(AT).await.unwrap(), 0);
        while let Ok(length) = task::timeout(SECOND, stream.write(&[0; 10_000])).await {
            total += length.unwrap();
        }
        assert!(task::timeout(SECOND, stream.flush()).await.is_err());
        (stream, total)
    })
}

#[test]
fn flush_waits_for_a_slow_peer() {
    for sim in sims() {
        let server = sim.server(AT).unwrap();
        let (mut stream, total) = fill_stream(&sim);
        let mut peer = server.accept();
        peer.read_exact(&mut vec![0; total]).unwrap();
        run(&sim, async move |_| stream.flush().await).unwrap();
    }
}

#[test]
fn flush_and_shutdown_report_a_reset_and_a_stall() {
    for sim in sims() {
        let server = sim.server(AT).unwrap();
        let (mut stream, _) = fill_stream(&sim);
        server.accept().reset();
        assert!(run(&sim, async move |_| stream.flush().await).is_err());

        let (mut stream, _) = fill_stream(&sim);
        let error = run(&sim, async move |_| stream.shutdown().await).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
    }
}

#[test]
fn dropped_outbound_stream_with_unread_input_delivers_its_writes() {
    for sim in sims() {
        let server = sim.server(AT).unwrap();
        let mut stream = run(&sim, async |loops| loops.connect_stream(AT).await.unwrap());
        let mut peer = server.accept();
        peer.send("greeting");
        sim.settle();
        run(&sim, async move |_| stream.write_all(&pattern(100_000)).await).unwrap();
        peer.send("more");
        let mut received = vec![0; 100_000];
        peer.read_exact(&mut received).unwrap();
        assert!(received == pattern(100_000));
    }
}

#[test]
fn direct_and_buffered_writes_keep_their_order() {
    const LENGTHS: [usize; 8] = [3, 40_000, 1, 5000, 700_000, 70_000, 9, 2_000_000];
    for sim in sims() {
        let serve = async |mut stream: Stream| {
            let expected = pattern(LENGTHS.iter().sum());
            while stream.read_u8().await.is_ok() {
                let mut rest = &expected[..];
                for length in LENGTHS {
                    stream.write_all(rest.split_off(..length).unwrap()).await.unwrap();
                }
            }
        };
        sim.listen_streams(AT, serve).unwrap();
        let mut client = sim.client(AT).unwrap();
        for _ in 0..2 {
            sim.settle();
            client.send("!");
            let mut received = vec![0; LENGTHS.iter().sum()];
            client.read_exact(&mut received).unwrap();
            assert!(received == pattern(received.len()));
        }
    }
}

#[test]
fn large_reads_deliver_all_input_before_its_end() {
    for (sim, buffer_size) in sims().zip([20_000, 65_536, 300_000].into_iter().cycle()) {
        let serve = move |mut stream: Stream| async move {
            let mut buffer = vec![0; buffer_size];
            while let length @ 1.. = stream.read(&mut buffer).await.unwrap() {
                stream.write_all(&buffer[..length]).await.unwrap();
            }
            stream.write_all(b"end").await.unwrap();
        };
        sim.listen_streams(AT, serve).unwrap();
        let mut client = sim.client(AT).unwrap();
        for length in [200_000, 131_072, 1, 3_000_000, 20_000, 500_000] {
            sim.settle();
            client.send(pattern(length));
            let mut received = vec![0; length];
            client.read_exact(&mut received).unwrap();
            assert!(received == pattern(length));
        }
        client.close_write();
        assert_eq!(client.rest().unwrap(), b"end");
    }
}

#[test]
fn charged_memory_above_the_budget_resets_a_peer_that_reads_nothing() {
    let sim = Sim::builder().memory_budget(1 << 20).simulate(1).unwrap();
    let serve = async |mut stream: Stream| {
        let mut charges = Vec::new();
        while let Ok(command) = stream.read_u8().await {
            match command {
                b'+' => charges.push(stream.handle().charge_memory(600_000)),
                _ => charges.clear(),
            }
        }
    };
    sim.listen_streams(AT, serve).unwrap();
    let mut client = sim.client(AT).unwrap();
    for (command, expected_count) in [("+", 1), ("-", 1), ("+", 1), ("+", 0)] {
        client.send(command);
        sim.advance(SECOND);
        assert_eq!(connections(&sim), expected_count);
    }
}

#[test]
fn unread_input_counts_against_the_budget() {
    let sim = Sim::builder().memory_budget(1 << 20).simulate(1).unwrap();
    sim.listen_streams(AT, async |_stream| pending().await).unwrap();
    let mut clients: Vec<_> = (0..20).map(|_| sim.client(AT).unwrap()).collect();
    for client in &mut clients {
        client.send(pattern(200_000));
    }
    sim.advance(5 * SECOND);
    assert!((1..=8).contains(&connections(&sim)), "{}", connections(&sim));
}

#[test]
fn shutdown_does_not_wait_for_a_stream_that_has_answered() {
    for (mut sim, is_delayed) in sims().zip([false, true].into_iter().cycle()) {
        let serve = move |mut stream: Stream| async move {
            while let Ok(request) = stream.read_u16().await {
                if is_delayed {
                    task::yield_now().await;
                }
                stream.write_u16(request).await.unwrap();
                stream.flush().await.unwrap();
            }
        };
        sim.listen_streams(AT, serve).unwrap();
        let mut client = sim.client(AT).unwrap();
        for byte in ["a", "b"] {
            sim.settle();
            client.send(byte);
        }
        client.read_exact(&mut [0; 2]).unwrap();
        assert!(sim.shutdown().is_clean());
        assert!(sim.elapsed() < SECOND, "{:?}", sim.elapsed());
    }
}
