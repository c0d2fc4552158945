//! The tokio runtime that the loops enter, and the cooperative budget.

use std::assert_matches;
use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use pinloop::sim::Sim;
use pinloop::{Error, Failure, Outcome, Reply, Runtime, Stream, StreamReply, task};
use tokio::io::AsyncWriteExt;
use tokio::runtime::Builder;
use tokio::sync::mpsc::unbounded_channel;

use crate::common::fixtures::handler;
use crate::common::{Client, TEST_TIMEOUT};
use crate::{AT, HOUR, Runner, run, run_on_threads, start_task};

/// Uses a tokio timer, and returns the names of `tokio::spawn`'s thread and of the task's own.
async fn get_thread_names() -> [String; 2] {
    let get_name = || std::thread::current().name().unwrap().to_owned();
    tokio::time::sleep(Duration::from_millis(1)).await;
    [tokio::spawn(async move { get_name() }).await.unwrap(), get_name()]
}

#[test]
fn tasks_use_tokio_with_no_setup_and_shutdown_stops_it() {
    let runtime = Runtime::builder().loops(1).build().unwrap();
    let names = run_on_threads(&runtime, async |_| get_thread_names().await);
    assert_eq!(names, ["tokio-worker", "loop-0"]);

    let pending = runtime.tokio_handle().spawn(std::future::pending::<()>());
    assert!(runtime.shutdown().unwrap().is_clean());
    assert!(pending.now_or_never().unwrap().unwrap_err().is_cancelled());
}

#[test]
fn runtime_starts_and_stops_inside_async_code() {
    Builder::new_current_thread().build().unwrap().block_on(async {
        assert!(Runtime::builder().loops(1).build().unwrap().shutdown().unwrap().is_clean());
    });
}

#[test]
fn tasks_use_the_entered_runtime() {
    let mut tokio = Builder::new_multi_thread();
    let tokio = tokio.worker_threads(1).thread_name("foreign").enable_time().build().unwrap();
    let runtime = Runtime::builder().loops(1).enter_tokio(tokio.handle().clone()).build().unwrap();
    assert_eq!(run_on_threads(&runtime, async |_| get_thread_names().await), ["foreign", "loop-0"]);
}

#[test]
fn tokio_tasks_may_ask_during_a_shutdown_until_clients_have_closed() {
    let runtime = Runtime::builder().loops(1).build().unwrap();
    let responder = handler(&runtime, |reply: Reply<u32>, _| reply.send(42));
    let serve = move |mut stream: Stream| {
        let responder = responder.clone();
        async move {
            let mut notice = stream.shutdown_notice().unwrap();
            stream.write_all(b"ready\n").await.unwrap();
            (&mut notice).await;
            let ask = async move { responder.ask_async(TEST_TIMEOUT, |reply| reply).await };
            let outcome = tokio::spawn(ask).await.unwrap();
            stream.write_all(format!("{outcome:?}\n").as_bytes()).await.unwrap();
        }
    };
    let listener = runtime.listen_streams("127.0.0.1:0", serve).unwrap();
    let mut client = Client::connect(listener.address().to_string());
    assert_eq!(client.line(), "ready");
    assert!(runtime.shutdown().unwrap().is_clean());
    assert_eq!(client.line(), "Ok(42)");
}

#[test]
fn current_thread_runtime_is_refused() {
    let tokio = Builder::new_current_thread().build().unwrap();
    let result = Runtime::builder().enter_tokio(tokio.handle().clone()).build();
    assert_matches!(result, Err(Error::Config(text)) if text.contains("multi-thread"));
}

#[test]
fn simulator_explains_the_panic_of_a_tokio_timer() {
    let sim = Sim::new(1);
    let outcome: Outcome<_> = sim.ask(&sim.spawn(|| Runner).unwrap(), HOUR, |reply| {
        start_task(async |_| get_thread_names().await, reply)
    });
    assert_matches!(outcome, Err(Failure::Panicked(text)) if text.contains("the simulator"));
}

/// Calls `step` 10,000 times, and asserts that another task runs after every budget.
async fn assert_yields(mut step: impl AsyncFnMut()) {
    let run_length = Rc::new(Cell::new(0));
    let observed = run_length.clone();
    task::spawn(async move {
        loop {
            observed.set(0);
            task::yield_now().await;
        }
    });
    let mut longest_run = 0;
    for _ in 0..10_000 {
        step().await;
        run_length.update(|length| length + 1);
        longest_run = longest_run.max(run_length.get());
    }
    assert!((100..=256).contains(&longest_run), "{longest_run}");
}

#[test]
fn task_yields_while_a_tokio_channel_is_ready() {
    run_on_threads(&Runtime::builder().loops(1).build().unwrap(), async |_| {
        let (sender, mut receiver) = unbounded_channel();
        assert_yields(async || {
            sender.send(()).unwrap();
            receiver.recv().await.unwrap();
        })
        .await;
    });
}

#[test]
fn task_yields_while_answers_are_ready() {
    let sim = Sim::new(1);
    let table = handler(&sim, |reply: StreamReply<u32>, _| {
        assert!((0..10_000).all(|row| reply.try_send(row).is_ok()));
    });
    run(&sim, async move |_| {
        let mut rows = table.ask_stream(10_000, |reply| reply).unwrap();
        assert_yields(async || assert!(rows.next().await.unwrap().is_some())).await;
    });
}

#[test]
fn task_yields_while_sends_have_room() {
    let sim = Sim::new(1);
    let sink = handler(&sim, |(): (), _| {});
    run(&sim, async move |_| assert_yields(async || sink.send_async(()).await.unwrap()).await);
}

#[test]
fn task_yields_while_a_stream_is_ready() {
    let sim = Sim::new(1);
    let _server = sim.server(AT).unwrap();
    run(&sim, async |loops| {
        let mut stream = loops.connect_stream(AT).await.unwrap();
        assert_yields(async || stream.write_u8(0).await.unwrap()).await;
    });
}

#[test]
fn callbacks_have_no_tokio_budget() {
    let runtime = Runtime::builder().loops(1).build().unwrap();
    run_on_threads(&runtime, async |_| tokio::task::coop::consume_budget().await);
    let count_ready = |reply: Reply<usize>| -> <Runner as pinloop::Actor>::Message {
        let is_ready = |_: &u32| tokio::task::coop::consume_budget().now_or_never().is_some();
        Box::new(move |_| reply.send((0..1000).filter(is_ready).count()))
    };
    assert_eq!(runtime.spawn(|| Runner).unwrap().ask(TEST_TIMEOUT, count_ready), Ok(1000));
}
