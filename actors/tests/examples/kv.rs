//! The `kv` example, on three shards, through plain sockets.

use std::io::Read;

use crate::common::{Client, Example, wait_until};

fn start() -> Example {
    Example::start("kv", &["--loops", "3"])
}

/// Reads as many lines as `expected` has words.
#[track_caller]
fn expect(client: &mut Client, expected: &str) {
    for word in expected.split_whitespace() {
        assert_eq!(client.line(), format!("{word}\r"));
    }
}

fn ask(client: &mut Client, command: &str) -> String {
    client.send(format!("{command}\r\n"));
    client.line().trim_end().into()
}

fn set(key: &str, value: &[u8]) -> Vec<u8> {
    let head = format!("*3\r\n$3\r\nSET\r\n${}\r\n{key}\r\n${}\r\n", key.len(), value.len());
    [head.as_bytes(), value, b"\r\n"].concat()
}

#[test]
fn a_pipeline_is_answered_in_order_from_every_place() {
    for loops in ["1", "3"] {
        let server = Example::start("kv", &["--loops", loops]);
        let mut client = server.client();
        let (mut commands, mut expected) = (String::new(), String::new());
        for n in 1000..2000 {
            commands += &format!(
                "set a{n} {n}\nINCR a{n}\nPing\nGET a{n}\nSET b{n} x\nMGET b{n} c{n} a{n}\n\
                 DEBUG SLEEP 0\nGET b{n}\nPUBLISH a b\nDEL a{n} b{n} c{n}\nGET a{n}\nECHO {n}\n"
            );
            let m = n + 1;
            expected +=
                &format!("+OK :{m} +PONG $4 {m} +OK *3 $1 x $-1 $4 {m} +OK $1 x :0 :2 $-1 $4 {n} ");
        }
        client.send(commands);
        client.close_write();
        expect(&mut client, &expected);
        assert_eq!(client.rest(), b"");
    }
}

#[test]
fn a_slow_command_holds_up_only_its_own_client() {
    let server = start();
    let (mut slow, mut other) = (server.client(), server.client());
    slow.send("SET before 1\nDEBUG SLEEP 60\nSET after 1\n");
    expect(&mut slow, "+OK");
    other.send("DEBUG SLEEP 0.05\nMGET before after\n");
    expect(&mut other, "+OK *2 $1 1 $-1");
}

#[test]
fn keys_expire_unless_they_are_set_again() {
    let server = start();
    let mut client = server.client();
    client.send("SET a 1 PX 50\nSET b 1 PX 50\nSET b 2\nSET c 1 PX 50\nSET c 3 EX 1000\n");
    client.send("SET d 1 PX 50\nDEL x\nDEBUG SLEEP 0.1\nMGET a b c\nINCR d\n");
    expect(&mut client, "+OK +OK +OK +OK +OK +OK :0 +OK *3 $-1 $1 2 $1 3 :1");
}

#[test]
fn expired_keys_are_freed_without_being_read() {
    let server = start();
    let mut client = server.client();
    for round in 0..40 {
        let value = "v".repeat(10_000);
        (0..200).for_each(|n| client.send(format!("SET {round}:{n} {value} PX 1\n")));
        expect(&mut client, &"+OK ".repeat(200));
        wait_until("the keys are gone", || ask(&mut client, "DBSIZE") == ":0");
    }
    assert!(server.peak_memory() < 40 << 20, "80 MB of values took {}", server.peak_memory());
}

#[test]
fn news_from_one_publisher_keeps_its_order_across_channels() {
    let server = start();
    let (mut subscriber, mut publisher) = (server.client(), server.client());
    subscriber.send("GET a\nSUBSCRIBE 0 1\nPING\n");
    expect(&mut subscriber, "$-1 *3 $9 subscribe $1 0 :1 *3 $9 subscribe $1 1 :2 *2 $4 pong $0");
    assert_eq!(subscriber.line(), "\r");
    assert!(ask(&mut subscriber, "GET a").starts_with("-ERR only SUBSCRIBE"));

    let publish = |n: u32| format!("INCR count\nPUBLISH {} {n}\n", n % 2);
    publisher.send((1000..3000).map(publish).collect::<String>());
    for n in 1000..3000 {
        expect(&mut subscriber, &format!("*3 $7 message $1 {} $4 {n}", n % 2));
        expect(&mut publisher, &format!(":{} :1", n - 999));
    }
    drop(subscriber);
    wait_until("the subscriber has left", || ask(&mut publisher, "PUBLISH 0 x") == ":0");
}

#[test]
fn news_comes_only_between_subscribing_and_unsubscribing() {
    let server = start();
    let (mut subscriber, mut publisher) = (server.client(), server.client());
    for _ in 0..100 {
        publisher.send("PUBLISH c x\n".repeat(50));
        subscriber.send("GET a\nSUBSCRIBE c\nUNSUBSCRIBE\nPING\n");
        expect(&mut subscriber, "$-1 *3 $9 subscribe $1 c :1 *3");
        while subscriber.line() == "$7\r" {
            expect(&mut subscriber, "message $1 c $1 x *3");
        }
        expect(&mut subscriber, "unsubscribe $1 c :0 +PONG");
        (0..50).for_each(|_| assert!(publisher.line().starts_with(':')));
    }
}

#[test]
fn a_subscriber_that_stops_reading_is_evicted() {
    let server = start();
    let (mut subscriber, mut publisher) = (server.client(), server.client());
    subscriber.send("SUBSCRIBE c\n");
    expect(&mut subscriber, "*3 $9 subscribe $1 c :1");
    let publish = format!("*3\r\n$7\r\nPUBLISH\r\n$1\r\nc\r\n$500000\r\n{}", "x".repeat(500_000));
    wait_until("it is evicted", || ask(&mut publisher, &publish) == ":0");
    let mut received = Vec::new();
    let error = subscriber.0.read_to_end(&mut received).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    assert!(received.ends_with(b"x\r\n-ERR evicted for falling behind\r\n"));
}

#[test]
fn a_short_pipeline_can_fetch_far_more_than_the_server_holds() {
    let server = start();
    let (mut client, value) = (server.client(), vec![b'v'; 1_000_000]);
    client.send(set("k", &value));
    client.send(format!("MGET{}\n{}", " k".repeat(300), "GET k\n".repeat(300)));
    expect(&mut client, "+OK *300");
    let mut read = value.clone();
    for _ in 0..600 {
        expect(&mut client, "$1000000");
        client.0.read_exact(&mut read).unwrap();
        assert!(read == value && client.line() == "\r");
    }
    assert!(server.peak_memory() < 150 << 20, "600 MB of replies took {}", server.peak_memory());
}

#[test]
fn a_client_can_write_a_large_pipeline_before_it_reads() {
    let server = start();
    let (mut client, text) = (server.client(), "x".repeat(10_000));
    client.send(format!("*2\r\n$4\r\nECHO\r\n$10000\r\n{text}\r\n").repeat(2000));
    expect(&mut client, &format!("$10000 {text} ").repeat(2000));
}

#[test]
fn a_protocol_error_comes_after_earlier_replies_and_closes() {
    let server = start();
    let mut client = server.client();
    client.send("SET a 1\nGET a\n*1\r\n$99999999\r\n");
    expect(&mut client, "+OK $1 1");
    let error = "-ERR Protocol error: frame longer than the limit of 16777216 bytes\r\n";
    assert_eq!(client.rest(), error.as_bytes());
}

#[test]
fn the_body_of_an_http_request_is_not_run() {
    let server = start();
    let mut browser = server.client();
    browser.send("POST / HTTP/1.1\r\nHost: localhost\r\n\r\nSET a 1\r\n");
    browser.rest();
    assert_eq!(ask(&mut server.client(), "GET a"), "$-1");
}

#[test]
fn a_signal_lets_accepted_commands_finish() {
    let mut server = start();
    let mut client = server.client();
    client.send("PING\nDEBUG SLEEP 0.3\nINCR a\n");
    expect(&mut client, "+PONG");
    server.signal("TERM");
    assert_eq!(client.rest(), b"+OK\r\n:1\r\n");
    assert!(server.wait().success());
}

#[test]
fn hello_changes_the_protocol_for_the_commands_after_it() {
    let server = start();
    let mut client = server.client();
    client.send("GET a\nHELLO 3\nGET a\nHELLO 2\nGET a\nHELLO 4\nINFO\nQUIT\n");
    let replies = String::from_utf8(client.rest()).unwrap().replace("\r\n", " ");
    assert!(replies.starts_with("$-1 %6 "), "{replies}");
    for part in ["proto :3", "*0 _ *12", "proto :2", "*0 $-1 -NOPROTO", "loading:0"] {
        assert!(replies.contains(part), "{part}: {replies}");
    }
}
