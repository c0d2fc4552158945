//! The examples `cluster_chat` and `bridge_rate`, as processes.

use std::net::TcpListener;
use std::thread;

use crate::common::{Client, Example};
use crate::rig::Broker;

fn chat(broker: &Broker) -> Example {
    Example::start("cluster_chat", &["--loops", "1", "--nats", &broker.url()])
}

/// A client that is in the room.
fn enter(server: &Example) -> Client {
    let (mut client, greeting) = (server.client(), format!("hello from {}", server.address));
    client.send(format!("{greeting}\n"));
    while client.line() != greeting {}
    client
}

/// Returns when a line of `from` has reached `to`, and both have read all that it sent.
fn reach(from: &mut Client, to: &mut Client) {
    let speaker = Client::over(from.stream().try_clone().unwrap());
    thread::scope(|scope| {
        let listener = scope.spawn(|| while to.line() != "anyone?" {});
        crate::common::wait_until("a line crosses", || {
            speaker.send("anyone?\n");
            listener.is_finished()
        });
    });
    from.send("good\n");
    [from, to].into_iter().for_each(|client| while client.line() != "good" {});
}

#[test]
fn cluster_chat_runs_alone_and_stops_on_a_signal() {
    let mut server = Example::start("cluster_chat", &[]);
    let (mut first, mut second) = (enter(&server), enter(&server));
    reach(&mut first, &mut second);
    drop(second);
    server.signal("TERM");
    assert_eq!(first.rest(), b"");
    drop(first);
    assert!(server.wait().success());
}

#[test]
fn cluster_chat_says_that_its_broker_is_unreachable() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let hang_up = thread::spawn(move || drop(listener.accept()));
    let mut command = Example::command("cluster_chat");
    let output = command
        .args(["--listen", "127.0.0.1:0", "--nats", &format!("nats://{address}")])
        .output()
        .unwrap();
    hang_up.join().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(error.contains(&format!("cannot connect to the NATS broker at {address}")), "{error}");
    assert!(output.status.code() == Some(1) && output.stdout.is_empty());
}

#[test]
#[ignore = "needs nats-server"]
fn cluster_chat_is_one_room_that_outlives_a_server_and_the_broker() {
    let broker = Broker::start();
    let (mut one, other) = (chat(&broker), chat(&broker));
    let (mut here, mut there) = (enter(&one), enter(&other));
    reach(&mut here, &mut there);
    reach(&mut there, &mut here);

    drop(other);
    let other = chat(&broker);
    let mut there = enter(&other);
    reach(&mut here, &mut there);

    let _broker = broker.restart(|| {
        here.send("still here\n");
        while here.line() != "still here" {}
    });
    reach(&mut here, &mut there);
    reach(&mut there, &mut here);
    drop(here);
    one.signal("TERM");
    assert!(one.wait().success());
}

#[test]
#[ignore = "needs nats-server"]
fn cluster_chat_stays_small_under_a_flood_with_a_client_that_never_reads() {
    const LINES: usize = 60_000;
    let broker = Broker::start();
    let servers = [chat(&broker), chat(&broker)];
    let (_deaf, mut reader, mut writer) =
        (enter(&servers[1]), enter(&servers[1]), enter(&servers[0]));
    reach(&mut reader, &mut writer);
    reach(&mut writer, &mut reader);
    let before = servers.each_ref().map(Example::peak_memory);

    let (speaker, line) =
        (Client::over(writer.stream().try_clone().unwrap()), |n| format!("{n:<999}"));
    thread::scope(|scope| {
        for mut client in [reader, writer] {
            scope.spawn(move || {
                (0..LINES).for_each(|number| assert_eq!(client.line(), line(number)))
            });
        }
        (0..LINES).for_each(|number| speaker.send(line(number) + "\n"));
    });
    for (server, before) in servers.iter().zip(before) {
        assert!(server.peak_memory() - before < 20 << 20);
    }
}

#[test]
#[ignore = "needs nats-server"]
fn bridge_rate_prints_every_row() {
    let (broker, mut command) = (Broker::start(), Example::command("bridge_rate"));
    let output = command
        .args(["--rounds", "1", "--messages", "1000", "--nats", &broker.url()])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(String::from_utf8(output.stdout).unwrap().matches("beside").count(), 5);
}
