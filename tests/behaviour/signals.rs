//! Waiting for a signal apart from the shutdown, and awaiting a shutdown.

use std::process::Command;
use std::time::{Duration, Instant};

use pinloop::{Runtime, ShutdownSignal};
use signal_hook::low_level::raise;

use crate::common::Client;
use crate::common::script::{echo, script};

/// Runs `test` in a child process, because a signal would reach every test of this one.
fn run_in_child_process(test: impl FnOnce()) {
    const IS_CHILD: &str = "PINLOOP_TEST_CHILD";
    if std::env::var_os(IS_CHILD).is_some() {
        return test();
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).env(IS_CHILD, "1");
    let output = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && stdout.contains("1 passed"), "{stdout}");
}

fn start_runtime(sigterm_delay: Duration) -> Runtime {
    let mut runtime = Runtime::builder().loops(1).sigterm_delay(sigterm_delay).build().unwrap();
    runtime.catch_signals().unwrap();
    runtime
}

#[test]
fn clients_are_served_until_sigterm_delay_has_passed() {
    run_in_child_process(|| {
        let delay = Duration::from_millis(300);
        let mut runtime = start_runtime(delay);
        let listener = runtime.listen("127.0.0.1:0", script(echo)).unwrap();
        let start = Instant::now();
        raise(libc::SIGTERM).unwrap();
        assert_eq!(runtime.wait_for_signal().unwrap(), ShutdownSignal::Terminate);
        let mut client = Client::connect(listener.address());
        client.send("ping\n");
        assert_eq!(client.line(), "ping");
        let shutdown = std::thread::spawn(|| runtime.shutdown().unwrap());
        assert_eq!(client.rest(), b"");
        assert!(start.elapsed() >= delay);
        drop(client);
        assert!(shutdown.join().unwrap().is_clean());
    });
}

#[test]
fn sigint_has_no_delay() {
    run_in_child_process(|| {
        let mut runtime = start_runtime(2 * crate::common::TEST_TIMEOUT);
        let start = Instant::now();
        raise(libc::SIGINT).unwrap();
        assert_eq!(runtime.wait_for_signal().unwrap(), ShutdownSignal::Interrupt);
        assert!(runtime.shutdown().unwrap().is_clean());
        assert!(start.elapsed() < crate::common::TEST_TIMEOUT);
    });
}

#[cfg(feature = "tokio")]
#[test]
fn shutdown_async_leaves_its_executor_free_to_finish_accepted_work() {
    let runtime = Runtime::builder().loops(1).build().unwrap();
    let (sender, receiver) = std::sync::mpsc::channel();
    runtime.run(move || receiver.recv().unwrap()).unwrap();
    let executor = tokio::runtime::Builder::new_current_thread().build().unwrap();
    executor.spawn(async move { sender.send(()).unwrap() });
    assert!(executor.block_on(runtime.shutdown_async()).unwrap().is_clean());
}
