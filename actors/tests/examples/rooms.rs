//! The `rooms` example, across a restart.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use tempfile::TempDir;

use crate::common::{Example, TEST_TIMEOUT, wait_until};

const ROOM_COUNT: usize = 24;
const CLIENT_COUNT: usize = 4;

/// The cap is below `ROOM_COUNT`, so rooms are passivated under the load.
fn start_server(directory: &TempDir) -> Example {
    let database = directory.path().join("rooms.db").display().to_string();
    Example::start("rooms", &["--database", &database, "--loops", "2", "--max-active", "16"])
}

/// Returns the score, or `None` if the request was not acknowledged.
fn request_score(address: &str, method: &str, path: &str) -> Option<u64> {
    let (mut socket, mut response) = (TcpStream::connect(address).ok()?, String::new());
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let request =
        format!("{method} /rooms/{path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n");
    socket.write_all(request.as_bytes()).ok()?;
    socket.read_to_string(&mut response).ok()?;
    response.strip_prefix("HTTP/1.1 200")?.lines().last()?.parse().ok()
}

#[test]
fn every_acknowledged_update_survives_sigterm_under_load() {
    let directory = TempDir::new().unwrap();
    let acknowledged = [const { AtomicU64::new(0) }; ROOM_COUNT];
    let count_updates = || acknowledged.iter().map(|count| count.load(SeqCst)).sum::<u64>();
    for _ in 0..2 {
        let (mut server, target_count) = (start_server(&directory), count_updates() + 300);
        thread::scope(|scope| {
            for _ in 0..CLIENT_COUNT {
                scope.spawn(|| {
                    let mut room = fastrand::usize(..ROOM_COUNT);
                    while request_score(&server.address, "POST", &format!("{room}/1")).is_some() {
                        acknowledged[room].fetch_add(1, SeqCst);
                        room = fastrand::usize(..ROOM_COUNT);
                    }
                });
            }
            wait_until("the load is running", || count_updates() >= target_count);
            server.signal("TERM");
        });
        assert!(server.wait().success());
    }
    let server = start_server(&directory);
    for (room, count) in acknowledged.into_iter().enumerate() {
        let stored = request_score(&server.address, "GET", &room.to_string());
        assert_eq!(stored, Some(count.into_inner()), "room {room}");
    }
}

#[test]
fn subscriber_gets_each_score_while_other_rooms_exceed_the_cap() {
    let directory = TempDir::new().unwrap();
    let mut server = start_server(&directory);
    let socket = TcpStream::connect(&server.address).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let url = format!("ws://{}/rooms/lobby/live", server.address);
    let (mut subscriber, _) = tungstenite::client(url, socket).unwrap();
    for score in 0..3 {
        assert_eq!(subscriber.read().unwrap().to_text().unwrap(), score.to_string());
        for room in 0..2 * ROOM_COUNT {
            request_score(&server.address, "POST", &format!("{room}/1")).unwrap();
        }
        assert_eq!(request_score(&server.address, "POST", "lobby/1"), Some(score + 1));
    }
    server.signal("TERM");
    while subscriber.read().is_ok() {}
    drop(subscriber);
    assert!(server.wait().success());
    assert_eq!(request_score(&start_server(&directory).address, "GET", "lobby"), Some(3));
}
