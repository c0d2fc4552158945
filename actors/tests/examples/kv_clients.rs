//! The `kv` example with Redis's own clients, and beside Redis itself.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use crate::common::{Example, TEST_TIMEOUT, wait_until};

const SCRIPT: &str = r#"
PING
ping "two words"
PING a b
eChO 'it\'s'
ECHO "\x00\xff\r\n"
ECHO
GET
GET missing
SET a
SET a 1
SET "" ""
SET a-key-that-is-too-long-to-be-kept-inline v ex 1000
MGET a "" missing a a-key-that-is-too-long-to-be-kept-inline
SET a 1 EX
SET a 1 EX 0
SET a 1 PX -1
SET a 1 EX 1.5
SET a 1 EX 9223372036854775807
SET a 1 EX 1 PX 1
SET a 1 WHAT 1
INCR a
INCR new
INCR ""
INCRBY a -10
INCRBY a +1
INCRBY a 01
INCRBY a -0
SET n 9223372036854775807
INCR n
INCRBY m -9223372036854775808
INCRBY m -1
DBSIZE
DEL a a new missing
DEL
SET brief 1 PX 200
DEBUG SLEEP 0.3
GET brief
DEL brief
INCR brief
NOSUCH
NoSuch a "b\r\nc"
a-name-that-is-longer-than-any-command x
PUBLISH c x
UNSUBSCRIBE
SUBSCRIBE
SUBSCRIBE c d c
PING
PING x
UNSUBSCRIBE e d
UNSUBSCRIBE
GET n
QUIT
PING
"#;

/// Runs a client of `server`, given its port after `arguments`, and returns what it printed.
fn run(server: &Example, program: &str, arguments: &[&str], last: &[&str]) -> String {
    let port = server.address.rsplit(':').next().unwrap();
    let mut command = Command::new("timeout");
    command.args(["120", program]).args(arguments).arg(port).args(last);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{program}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn converse(mut stream: impl Read + Write, script: &str) -> String {
    let mut replies = Vec::new();
    stream.write_all(script.as_bytes()).unwrap();
    stream.read_to_end(&mut replies).unwrap();
    replies.escape_ascii().to_string()
}

#[test]
#[ignore = "needs redis-server"]
fn answers_are_those_of_redis() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("socket");
    let mut command = Command::new("redis-server");
    command.args(["--port", "0", "--enable-debug-command", "yes", "--unixsocket"]).arg(&socket);
    let child = command.current_dir(&directory).stdout(Stdio::null()).spawn().unwrap();
    let _redis = Example { child, address: String::new() };
    wait_until("Redis listens", || UnixStream::connect(&socket).is_ok());

    let server = Example::start("kv", &["--loops", "3"]);
    let broken = ["*0\r\n*-1\r\nPING\r\n*x\r\n", "*1\r\n$-2\r\n", "*1\r\n+a\r\n", "GET \"a\n"];
    for script in [SCRIPT].into_iter().chain(broken) {
        let redis = UnixStream::connect(&socket).unwrap();
        redis.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        assert_eq!(converse(server.client().stream(), script), converse(redis, script));
    }

    // The greetings differ, in the version and the client's id.
    let script = "HELLO 3\nHELLO 4\nMGET x\nUNSUBSCRIBE\nSUBSCRIBE c\nPING\nGET x\nQUIT\n";
    let ours = converse(server.client().stream(), script);
    let theirs = converse(UnixStream::connect(&socket).unwrap(), script);
    assert_eq!(ours.split_once("modules").unwrap().1, theirs.split_once("modules").unwrap().1);
}

#[test]
#[ignore = "needs redis-cli"]
fn redis_cli_works() {
    let server = Example::start("kv", &["--loops", "3"]);
    let cli = |command: &[&str]| run(&server, "redis-cli", &["--no-raw", "-p"], command);
    assert_eq!(cli(&["set", "a", "two words", "ex", "1000"]), "OK\n");
    assert_eq!(cli(&["mget", "a", "b"]), "1) \"two words\"\n2) (nil)\n");
    assert!(cli(&["lpush", "a", "b"]).starts_with("(error) ERR unknown command 'lpush'"));
}

#[test]
#[ignore = "needs redis-benchmark"]
fn redis_benchmark_has_every_command_counted() {
    let server = Example::start("kv", &["--loops", "3"]);
    let arguments = ["--csv", "-n", "8000", "-P", "16", "-t", "ping,set,get,incr", "-p"];
    assert_eq!(run(&server, "redis-benchmark", &arguments, &[]).lines().count(), 6);
    assert_eq!(run(&server, "redis-cli", &["-p"], &["get", "counter:__rand_int__"]), "8000\n");
}

#[test]
#[ignore = "needs python3-redis"]
fn redis_py_works_even_with_a_20_mb_pipeline() {
    let server = Example::start("kv", &["--loops", "3"]);
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/examples/kv_clients.py");
    assert_eq!(run(&server, "/usr/bin/python3", &[script], &[]), "done\n");
}

#[test]
#[ignore = "needs node, with ioredis and redis on NODE_PATH"]
fn ioredis_and_node_redis_work_with_their_defaults() {
    let server = Example::start("kv", &["--loops", "3"]);
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/examples/kv_clients.js");
    assert_eq!(run(&server, "node", &[script], &[]), "done\n");
}
