//! The examples `echo`, `offload`, `ask` and `chat`, as outside scripts use them.

use std::io::Read;
use std::net::TcpListener;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;

use crate::common::fixtures::*;
use crate::common::{Client, Example, wait_until};

const SERVERS: [&str; 3] = ["echo", "offload", "chat"];

fn start(name: &str) -> Example {
    Example::start(name, &["--loops", "2", "--workers", "2"])
}

#[test]
fn each_says_where_it_listens_and_nothing_else_and_exits_cleanly_on_a_signal() {
    for name in SERVERS {
        for signal in ["INT", "TERM"] {
            let mut example = start(name);
            assert!(example.address.starts_with("127.0.0.1:") && !example.address.ends_with(":0"));
            let mut client = example.client();
            client.ping();
            example.signal(signal);
            assert_eq!(client.rest(), b"");
            assert_eq!(example.wait().code(), Some(0));
            assert_eq!(example.child.stdout.take().unwrap().read(&mut [0]).unwrap(), 0);
        }
    }
}

#[test]
fn each_names_the_cause_when_it_cannot_start() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    for name in SERVERS {
        for (flag, value, cause) in [
            ("--loops", "0", "loops"),
            ("--workers", "0", "worker"),
            ("--loops", "many", "--loops"),
            ("--workers", "1", "in use"),
        ] {
            let output =
                Example::command(name).args(["--listen", &taken, flag, value]).output().unwrap();
            assert!(!output.status.success() && output.stdout.is_empty());
            assert!(text(&output.stderr).contains(cause), "{}", text(&output.stderr));
        }
    }
}

#[test]
fn each_returns_any_line_up_to_the_limit_and_refuses_a_longer_one() {
    for name in SERVERS {
        let example = start(name);
        let mut client = example.client();
        client.send(b"crlf\r\n\n\xff\0\n");
        client.close_write();
        assert_eq!(client.rest(), b"crlf\n\n\xff\0\n");

        let (mut client, longest) = (example.client(), "x".repeat(1 << 20));
        client.send(format!("{longest}\r\n"));
        assert!(client.line() == longest);
        client.send(format!("first\n{longest}{longest}\nnever\n"));
        assert_eq!(
            text(&client.rest()),
            "first\nerror: frame longer than the limit of 1048576 bytes\n"
        );
    }
}

#[test]
fn ask_counts_the_lines_of_clients_on_every_loop() {
    let example = start("ask");
    let mut clients = [(); 2].map(|()| example.client());
    for client in &mut clients {
        client.send(numbered_lines(500, 10));
    }
    clients.iter_mut().for_each(|client| client.expect_numbered(500, 10));
    clients[0].send("count\n");
    assert_eq!(clients[0].line(), "1001");
}

#[test]
fn offload_answers_in_request_order() {
    let example = start("offload");
    let mut client = example.client();
    client.send("sleep 30\nnow one\npanic\nplain\nnow two\n");
    client.close_write();
    let replies = text(&client.rest());
    assert_eq!(
        replies,
        "sleep 30\nnow one\nerror: the job panicked: \"asked to panic\"\nplain\nnow two\n"
    );
}

#[test]
fn offload_serves_others_while_a_job_sleeps() {
    let example = start("offload");
    let mut sleeper = example.client();
    sleeper.send("ping\nsleep 600000\n");
    assert_eq!(sleeper.line(), "ping");
    (0..4).for_each(|_| example.client().ping());
}

#[test]
fn offload_finishes_its_jobs_after_a_signal() {
    let mut example = start("offload");
    let mut client = example.client();
    client.send("now read\nsleep 200\nnow last\n");
    assert_eq!(client.line(), "now read");
    example.signal("TERM");
    assert_eq!(client.rest(), b"sleep 200\nnow last\n");
    assert!(example.wait().success());
}

#[test]
fn a_second_interrupt_ends_the_process_at_once() {
    let mut example = start("offload");
    let mut client = example.client();
    client.send("now read\nsleep 600000\n");
    assert_eq!(client.line(), "now read");
    example.signal("INT");
    wait_until("the listener has closed", || {
        std::net::TcpStream::connect(&example.address).is_err()
    });
    example.signal("INT");
    assert_eq!(example.wait().signal(), Some(libc::SIGINT));
}

#[test]
fn a_signal_has_its_usual_effect_again_after_the_shutdown() {
    const IS_CHILD: &str = "PINLOOP_TEST_CHILD";
    if std::env::var_os(IS_CHILD).is_some() {
        let mut runtime = pinloop::Runtime::builder().loops(1).build().unwrap();
        runtime.catch_signals().unwrap();
        signal_hook::low_level::raise(libc::SIGTERM).unwrap();
        runtime.shutdown().unwrap();
        println!("outlived the first");
        return signal_hook::low_level::raise(libc::SIGTERM).unwrap();
    }
    let mut this_test = std::process::Command::new(std::env::current_exe().unwrap());
    this_test.args(["--nocapture", "--exact", std::thread::current().name().unwrap()]);
    let output = this_test.env(IS_CHILD, "1").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("outlived the first"));
    assert_eq!(output.status.signal(), Some(libc::SIGTERM));
}

#[test]
fn chat_sends_each_line_to_everyone_in_one_order() {
    let example = start("chat");
    let mut clients: Vec<Client> = Vec::new();
    for _ in 0..4 {
        // Its own line shows that a client has joined.
        clients.push_mut(example.client()).send("hello\n");
        clients.iter_mut().for_each(|client| assert_eq!(client.line(), "hello"));
    }
    clients.pop().unwrap().reset();
    for (from, client) in clients.iter().enumerate() {
        client.send((0..200).map(|number| format!("{from} {number}\n")).collect::<String>());
    }
    let seen: Vec<Vec<_>> =
        clients.iter_mut().map(|client| (0..600).map(|_| client.line()).collect()).collect();
    assert!(seen.iter().all(|order| *order == seen[0]));
    for from in ["0 ", "1 ", "2 "] {
        let numbers = seen[0].iter().filter_map(|line| line.strip_prefix(from));
        assert!(numbers.map(|number| number.parse::<usize>().unwrap()).eq(0..200));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn near_the_descriptor_limit_newcomers_are_closed_at_once_and_room_is_left() {
    let example = Example::start("echo", &["--loops", "1"]);
    limit_descriptors(&example, 64);
    let mut clients: Vec<_> = (0..100).map(|_| example.client()).collect();
    assert_eq!(clients[99].rest(), b"");
    clients[0].ping();
    wait_until("the last is closed", || lowest_free_descriptor(&example) == 48);
}

#[cfg(target_os = "linux")]
fn lowest_free_descriptor(example: &Example) -> u64 {
    let is_free =
        |fd: &u64| std::fs::read_link(format!("/proc/{}/fd/{fd}", example.child.id())).is_err();
    (0..).find(is_free).unwrap()
}

#[cfg(target_os = "linux")]
fn limit_descriptors(example: &Example, limit: u64) {
    let (process, limit) =
        (example.child.id() as i32, libc::rlimit { rlim_cur: limit, rlim_max: limit });
    // SAFETY: the new limit is a valid struct, and the old one is not asked for.
    assert_eq!(
        unsafe { libc::prlimit(process, libc::RLIMIT_NOFILE, &limit, std::ptr::null_mut()) },
        0
    );
}

#[test]
#[cfg(target_os = "linux")]
fn out_of_descriptors_it_logs_once_rests_and_takes_the_backlog_when_some_are_free() {
    let mut command = Example::command("echo");
    command.args(["--listen", "127.0.0.1:0", "--loops", "1"]).stderr(Stdio::piped());
    let mut example = Example::spawn(command);
    let process = format!("/proc/{}", example.child.id());
    let mut served: Vec<_> = (0..24).map(|_| example.client()).collect();
    served.iter_mut().for_each(Client::ping);
    limit_descriptors(&example, lowest_free_descriptor(&example));
    let mut waiting = [(); 5].map(|()| example.client());

    let cpu_ticks = || {
        let stat = std::fs::read_to_string(format!("{process}/stat")).unwrap();
        stat.split(' ').skip(13).take(2).map(String::from).collect::<Vec<_>>()
    };
    wait_until("it uses no CPU", || {
        let before = cpu_ticks();
        std::thread::sleep(Duration::from_millis(200));
        cpu_ticks() == before
    });
    served.iter_mut().for_each(Client::ping);
    drop(served);
    waiting.iter_mut().for_each(Client::ping);

    example.signal("TERM");
    let log = std::io::read_to_string(example.child.stderr.take().unwrap()).unwrap();
    assert_eq!(log.matches("cannot accept").count(), 1, "{log}");
}
