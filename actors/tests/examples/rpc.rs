//! The `rpc` example: its server on a real SQLite file, and its client.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{ChildStdout, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use crate::common;
use crate::common::{Client, Example};

fn start(directory: &Path, listen: &str) -> Example {
    let database = directory.join("texts.db");
    Example::start("rpc", &["--database", database.to_str().unwrap(), "--listen", listen])
}

fn framed(text: impl ToString) -> Vec<u8> {
    let text = text.to_string();
    [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
}

fn receive(from: &mut impl Read) -> Value {
    let mut length = [0; 4];
    from.read_exact(&mut length).unwrap();
    let mut text = vec![0; u32::from_be_bytes(length) as usize];
    from.read_exact(&mut text).unwrap();
    serde_json::from_slice(&text).unwrap()
}

fn put(key: impl ToString, value: &str) -> Value {
    json!({"method": "put", "key": key.to_string(), "value": value})
}

fn get(key: impl ToString) -> Value {
    json!({"method": "get", "key": key.to_string()})
}

#[track_caller]
fn expect(client: &mut Client, result: Option<&str>) {
    assert_eq!(receive(&mut client.0), json!({"result": result}));
}

#[track_caller]
fn expect_error(client: &mut Client, problem: &str) {
    let response = receive(&mut client.0);
    assert!(response["error"].as_str().is_some_and(|text| text.contains(problem)), "{response}");
}

/// The example as a client.
struct Caller(Example, BufReader<ChildStdout>);

impl Caller {
    fn start(server: &str) -> Self {
        let mut command = Example::command("rpc");
        command.args(["--connect", server]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.stderr(Stdio::null()).spawn().unwrap();
        let responses = BufReader::new(child.stdout.take().unwrap());
        Self(Example { child, address: String::new() }, responses)
    }

    fn send(&mut self, request: Value) {
        write!(self.0.child.stdin.as_mut().unwrap(), "\r\n{request}\r\n").unwrap();
    }

    fn response(&mut self) -> Value {
        serde_json::from_str(&self.1.by_ref().lines().next().unwrap().unwrap()).unwrap()
    }
}

#[test]
fn pipelined_requests_take_effect_and_are_answered_in_order() {
    let directory = tempfile::tempdir().unwrap();
    let server = start(directory.path(), "127.0.0.1:0");
    let (mut clients, text) = ([(); 4].map(|()| server.client()), "'); DROP TABLE texts; \0 é");
    for (key, client) in clients.iter().enumerate() {
        let (delete, unknown) =
            (json!({"method": "delete", "key": key.to_string()}), json!({"method": "nope"}));
        let round = [put(key, text), unknown, get(key), delete, get(key)].map(framed).concat();
        client.send([round, framed("{")].concat().repeat(10));
    }
    for client in &mut clients {
        for _ in 0..10 {
            expect(client, None);
            expect_error(client, "unknown variant `nope`");
            [Some(text), None, None].into_iter().for_each(|result| expect(client, result));
            expect_error(client, "bad request");
        }
        client.send(u32::MAX.to_be_bytes());
        expect_error(client, "limit of 1048576 bytes");
        assert_eq!(client.rest(), b"");
    }
}

#[test]
fn an_acknowledged_write_survives_sigkill() {
    let directory = tempfile::tempdir().unwrap();
    let mut server = start(directory.path(), "127.0.0.1:0");
    let mut client = server.client();
    client.send((0..1000).flat_map(|key| framed(put(key, "kept"))).collect::<Vec<_>>());
    (0..50).for_each(|_| expect(&mut client, None));
    server.child.kill().unwrap();
    server.wait();

    let server = start(directory.path(), "127.0.0.1:0");
    let mut client = server.client();
    for key in 0..50 {
        client.send(framed(get(key)));
        expect(&mut client, Some("kept"));
    }
}

#[test]
fn a_write_is_not_acknowledged_while_it_cannot_commit() {
    let directory = tempfile::tempdir().unwrap();
    let mut server = start(directory.path(), "127.0.0.1:0");
    let rival = rusqlite::Connection::open(directory.path().join("texts.db")).unwrap();
    rival.execute_batch("BEGIN IMMEDIATE").unwrap();
    let (mut writer, mut reader) = (server.client(), server.client());
    writer.send(framed(put("a", "b")));
    reader.send(framed(get("a")));
    expect(&mut reader, None);
    writer.stream().set_read_timeout(Some(Duration::from_millis(200))).unwrap();
    assert!(writer.0.fill_buf().is_err(), "it was acknowledged early");

    writer.stream().set_read_timeout(Some(common::TEST_TIMEOUT)).unwrap();
    rival.execute_batch("COMMIT").unwrap();
    expect(&mut writer, None);
    assert_eq!(
        rival.query_row("SELECT value FROM texts", [], |row| row.get(0)),
        Ok("b".to_owned())
    );
    server.signal("TERM");
    assert!(server.wait().success());
}

#[test]
fn a_file_that_is_no_database_is_named_and_left_alone() {
    let (file, text) = (tempfile::NamedTempFile::new().unwrap(), "not a database\n".repeat(100));
    std::fs::write(&file, &text).unwrap();
    let mut command = Example::command("rpc");
    let output = command.args(["--listen", "127.0.0.1:0", "--database"]).arg(file.path()).output();
    let log = String::from_utf8(output.unwrap().stderr).unwrap();
    assert!(log.contains(&format!("cannot use {}", file.path().display())), "{log}");
    assert_eq!(std::fs::read_to_string(&file).unwrap(), text);
}

#[test]
fn the_client_waits_for_its_server_and_reconnects() {
    let directory = tempfile::tempdir().unwrap();
    let address = format!("unix:{}", directory.path().join("socket").display());
    let mut caller = Caller::start(&address);
    caller.send(put("a", "b"));
    let mut server = start(directory.path(), &address);
    assert_eq!(caller.response(), json!({"result": null}));
    for signal in ["KILL", "TERM"] {
        server.signal(signal);
        server.wait();
        caller.send(get("a"));
        server = start(directory.path(), &address);
        assert_eq!(caller.response(), json!({"result": "b"}));
    }
    caller.0.child.stdin = None;
    assert!(caller.0.wait().success());
}

#[test]
fn the_client_repeats_a_request_whose_connection_was_lost() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let listener = UnixListener::bind(&path).unwrap();
    let mut caller = Caller::start(&format!("unix:{}", path.display()));
    caller.send(get("a"));
    assert_eq!(receive(&mut listener.accept().unwrap().0), get("a"));
    let mut second = listener.accept().unwrap().0;
    assert_eq!(receive(&mut second), get("a"));
    second.write_all(&framed(json!({"result": "b"}))).unwrap();
    assert_eq!(caller.response(), json!({"result": "b"}));
}
