//! Async code sends to actors and asks them.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{self, Poll, Wake, Waker};
use std::time::Duration;

use http_body_util::BodyExt;
use pinloop::{Addr, Failure, Loops, Reply, Runtime};
use pinloop_actors::hyper::{Client, Server};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::common::each::each;
use crate::common::logs;
use crate::common::{TEST_TIMEOUT, wait_until};

/// An executor that is not tokio.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (mut future, flag) = (pin!(future), Arc::new(Flag::default()));
    loop {
        if let Poll::Ready(value) = poll(&mut future, &flag) {
            return value;
        }
        wait_until("the task is woken", || flag.0.swap(0, SeqCst) > 0);
    }
}

#[derive(Default)]
struct Flag(AtomicUsize);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

fn poll<T>(future: &mut (impl Future<Output = T> + Unpin), flag: &Arc<Flag>) -> Poll<T> {
    pin!(future).poll(&mut task::Context::from_waker(&Waker::from(flag.clone())))
}

/// A relay to an actor that is stuck until `handled` is read, filled until async senders wait.
struct Jam {
    handled: mpsc::Receiver<u64>,
    relay: Addr<u64>,
    sent: u64,
    _runtime: Runtime,
}

impl Jam {
    fn new() -> Self {
        let runtime = Runtime::builder().loops(2).build().unwrap();
        let loops: Vec<Loops> = runtime.each().collect();
        let ((tell, handled), (note, relayed)) = (mpsc::sync_channel(0), mpsc::channel());
        let stuck = each(&loops[0], move |number| _ = tell.send(number));
        let relay = each(&loops[1], move |number| {
            stuck.send(number).unwrap();
            _ = note.send(());
        });
        // The relay's own mailbox never fills, so the pause comes from a hop further on.
        let mut sent = 0;
        while poll(&mut pin!(relay.send_async(sent)), &Arc::default()).is_ready() {
            sent += 1;
            assert!(sent < 5000, "async senders were never paused");
            relayed.recv_timeout(TEST_TIMEOUT).unwrap();
        }
        Self { handled, relay, sent, _runtime: runtime }
    }
}

#[test]
fn a_send_waits_for_a_queue_further_on_and_a_dropped_one_sends_nothing() {
    let jam = Jam::new();
    let flag = Arc::default();
    for _ in 0..1000 {
        assert!(poll(&mut pin!(jam.relay.send_async(u64::MAX)), &flag).is_pending());
    }
    assert_eq!(Arc::strong_count(&flag), 1, "a dropped send left its waker behind");

    let (relay, sent) = (jam.relay.clone(), jam.sent);
    let sender = std::thread::spawn(move || {
        (sent..10_000).try_for_each(|number| block_on(relay.send_async(number)))
    });
    assert!((0..10_000).eq(jam.handled.iter().take(10_000)));
    sender.join().unwrap().unwrap();
}

#[test]
fn a_waiting_send_gets_its_message_back_when_the_actor_ends() {
    let jam = Jam::new();
    let (mut send, flag) = (pin!(jam.relay.send_async(7)), Arc::default());
    assert!(poll(&mut send, &flag).is_pending());
    jam.relay.stop();
    wait_until("the sender is woken", || flag.0.load(SeqCst) > 0);
    let refused = block_on(send).unwrap_err();
    assert_eq!((refused.message, refused.reason), (7, Failure::Closed));
}

#[test]
fn the_timeout_of_an_ask_covers_the_wait_for_room() {
    let jam = Jam::new();
    let ask = jam.relay.ask_async(Duration::from_millis(10), |_: Reply<()>| 0);
    assert_eq!(block_on(ask), Err(Failure::TimedOut));
}

#[test]
fn an_ask_gets_one_outcome() {
    let runtime = Runtime::builder().loops(1).build().unwrap();
    let mut kept = Vec::new();
    let actor = each(&runtime, move |(number, reply): (u32, Reply<u32>)| match number {
        0 => drop(reply),
        1 => kept.push(reply),
        _ => reply.send(number * 2),
    });
    let ask = |number, timeout| block_on(actor.ask_async(timeout, move |reply| (number, reply)));
    assert_eq!(ask(21, Duration::MAX), Ok(42));
    assert_eq!(ask(0, TEST_TIMEOUT), Err(Failure::Unanswered));
    assert_eq!(ask(1, Duration::from_millis(10)), Err(Failure::TimedOut));
    runtime.shutdown().unwrap();
    assert_eq!(ask(21, TEST_TIMEOUT), Err(Failure::Closed));
}

#[test]
fn a_dropped_ask_is_still_handled_and_its_answer_is_a_dead_letter() {
    let (bury, letters) = mpsc::channel();
    let builder = Runtime::builder().on_dead_letter(move |letter| _ = bury.send(letter.message));
    let runtime = builder.build().unwrap();
    let (pass, replies) = mpsc::channel();
    let actor = each(&runtime, move |reply: Reply<u32>| pass.send(reply).unwrap());
    let flag = Arc::default();
    assert!(poll(&mut pin!(actor.ask_async(TEST_TIMEOUT, |reply| reply)), &flag).is_pending());
    replies.recv_timeout(TEST_TIMEOUT).unwrap().send(42);
    assert_eq!(letters.recv_timeout(TEST_TIMEOUT).unwrap().downcast_ref(), Some(&42_u32));
    wait_until("the waker is let go", || Arc::strong_count(&flag) == 1);
}

#[test]
fn many_tasks_each_keep_their_order() {
    let runtime = Runtime::builder().loops(1).build().unwrap();
    let (tell, handled) = mpsc::sync_channel(16);
    let actor = each(&runtime, move |pair: (usize, u32)| tell.send(pair).unwrap());
    let tokio = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
    for task in 0..50 {
        let actor = actor.clone();
        tokio.spawn(async move {
            for number in 0..500 {
                actor.send_async((task, number)).await.unwrap();
            }
        });
    }
    let mut next = [0; 50];
    for _ in 0..50 * 500 {
        let (task, number) = handled.recv_timeout(TEST_TIMEOUT).unwrap();
        assert_eq!(number, next[task]);
        next[task] += 1;
    }
}

#[test]
fn a_blocking_ask_warns_in_a_tokio_task_and_not_in_spawn_blocking() {
    logs::capture();
    let runtime = Runtime::builder().loops(1).build().unwrap();
    let actor = each(&runtime, |reply: Reply<u32>| reply.send(7));
    let ask = move || actor.ask(TEST_TIMEOUT, |reply| reply);
    let warnings = || logs::with("parking a tokio executor").len();
    let tokio = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();

    assert_eq!(tokio.block_on(tokio.spawn_blocking(ask.clone())).unwrap(), Ok(7));
    assert_eq!(warnings(), 0);
    let twice = tokio.spawn(async move { [ask(), ask()] });
    assert_eq!(tokio.block_on(twice).unwrap(), [Ok(7), Ok(7)]);
    assert_eq!(warnings(), 1);
}

#[test]
fn a_sleep_and_a_timeout_work_on_another_executor() {
    let (start, span) = (std::time::Instant::now(), Duration::from_millis(5));
    block_on(pinloop::task::sleep_until(start + span));
    let endless = pinloop::task::timeout(span, pinloop::task::sleep(Duration::MAX));
    assert_eq!(block_on(endless), Err(Failure::TimedOut));
    assert!(start.elapsed() >= 2 * span);
}

#[test]
fn hyper_s_client_and_its_streams_work_from_another_executor() {
    let runtime = Runtime::builder().loops(2).build().unwrap();
    let app = axum::Router::new().fallback(async |body: String| body);
    let listener = Server::new().listen(&runtime, "127.0.0.1:0", app).unwrap();
    let (client, text) = (Client::new(&runtime).unwrap(), "echo ".repeat(100_000));
    let request = axum::http::Request::post(format!("http://{}/", listener.address()));
    let response = block_on(client.request(request.body(text.clone()).unwrap())).unwrap();
    drop(client);
    assert!(block_on(response.into_body().collect()).unwrap().to_bytes() == text);

    let mut stream = block_on(runtime.connect_stream(listener.address().clone())).unwrap();
    let mut answer = String::new();
    block_on(stream.write_all(b"PUT / HTTP/1.0\r\nContent-Length: 2\r\n\r\nhi")).unwrap();
    block_on(stream.read_to_string(&mut answer)).unwrap();
    assert!(answer.ends_with("\r\n\r\nhi"), "{answer}");
}
