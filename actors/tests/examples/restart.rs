//! The `restart` example under load.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::Mutex;
use std::thread;

use crate::common::web;
use crate::common::{Client, Example, wait_until};

const RESTARTS: usize = 5;

/// The processes that have answered, in order. The last is ended when this is dropped.
#[derive(Default)]
struct Servers(Mutex<Vec<String>>);

impl Servers {
    fn all(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }

    fn note(&self, id: &str) {
        let mut all = self.0.lock().unwrap();
        if !all.iter().any(|known| known == id) {
            all.push(id.into());
        }
    }

    fn signal_last(&self, signal: &str) {
        let kill = self.all().last().map(|id| format!("kill -{signal} {id}"));
        Command::new("sh").args(["-c", &kill.unwrap_or_default()]).status().unwrap();
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        self.signal_last("TERM");
    }
}

/// Makes requests until the last process answers, and returns who did. Any failure is a panic.
fn load(address: &str, requests_per_connection: usize, servers: &Servers) -> BTreeSet<String> {
    let mut seen = BTreeSet::new();
    loop {
        let mut client = Client::connect(address);
        for _ in 0..requests_per_connection {
            client.send("GET / HTTP/1.1\r\nHost: a\r\n\r\n");
            let answer = web::response(&mut client);
            assert_eq!(answer.status, 200);
            let id = answer.body.trim().to_owned();
            servers.note(&id);
            seen.insert(id.clone());
            if servers.all().get(RESTARTS) == Some(&id) {
                return seen;
            } else if answer.head.contains("Connection: close") {
                break;
            }
        }
    }
}

#[test]
fn no_request_fails_while_the_server_replaces_itself() {
    let (mut first, servers) = (Example::start("restart", &["--loops", "2"]), Servers::default());
    let (address, servers) = (&first.address, &servers);
    thread::scope(|scope| {
        let clients = [1, 1, 5, usize::MAX].map(|n| scope.spawn(move || load(address, n, servers)));
        for restarts in 0..RESTARTS {
            wait_until("the next process answers", || servers.all().len() > restarts);
            servers.signal_last("HUP");
        }
        let seen: BTreeSet<_> = clients.into_iter().flat_map(|it| it.join().unwrap()).collect();
        assert_eq!(seen.len(), RESTARTS + 1);
    });
    assert!(first.wait().success());
}
