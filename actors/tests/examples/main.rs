//! The examples, as processes.

#[path = "../../../tests/common/mod.rs"]
mod common;

mod axum_bridge;
mod gateway;
mod kv;
mod kv_clients;
mod kv_parser;
mod restart;
mod rooms;
mod rpc;
mod servers;
mod web;

use common::Example;
use std::process::{Child, Command};

/// Runs a program to a successful end, and returns its output.
#[track_caller]
fn run(program: &str, arguments: &[&str]) -> String {
    let mut command = Command::new(program);
    let output = command.args(arguments).current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Takes charge of another program's server, which is killed when this is dropped.
fn adopt(child: Child, address: String) -> Example {
    Example { child, address }
}

#[test]
#[ignore = "needs python3-grpcio and python3-grpc-tools"]
fn grpc_works_with_python_and_ends_its_streams_at_a_signal() {
    let mut server = Example::start("grpc", &["--loops", "2"]);
    let (script, process) = ("tests/examples/grpc_client.py", server.child.id().to_string());
    run("/usr/bin/python3", &[script, &server.address, &process]);
    assert!(server.wait().success());
}
