//! The example `axum_bridge`.

#[path = "../../../tests/common/postgres.rs"]
mod postgres;

use std::path::Path;

use crate::adopt;
use crate::common::{Example, wait_until};

/// The status and the body.
fn request(server: &Example, line: &str, body: &str) -> String {
    let (mut client, length) = (server.client(), body.len());
    client.send(format!(
        "{line} HTTP/1.1\r\nHost: test\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}"
    ));
    let response = String::from_utf8(client.rest()).unwrap();
    format!("{} {}", &response[9..12], response.split_once("\r\n\r\n").unwrap().1.trim_end())
}

#[test]
fn handlers_ask_actors_and_a_signal_stops_it() {
    let directory = tempfile::tempdir().unwrap();
    let nowhere = format!("unix:{}/absent", directory.path().display());
    let mut server = Example::start("axum_bridge", &["--loops", "2", "--postgres", &nowhere]);
    std::thread::scope(|scope| {
        for amount in 1..=10 {
            let server = &server;
            scope.spawn(move || {
                assert_eq!(request(server, &format!("POST /add/{amount}"), ""), "200 added")
            });
        }
    });
    assert_eq!(request(&server, "GET /total", ""), "200 55");
    assert_eq!(request(&server, "GET /ip", ""), "200 127.0.0.1");
    assert_eq!(request(&server, "GET /later/5", ""), "200 55");
    assert_eq!(request(&server, "GET /later/9000", ""), "400 the delay must be under 5s");
    assert!(request(&server, "POST /add/many", "").starts_with("400"));
    assert!(request(&server, "GET /notes/a", "").starts_with("503 unavailable: PostgreSQL"));

    let taken =
        Example::command("axum_bridge").args(["--listen", &server.address]).output().unwrap();
    assert!(
        !taken.status.success() && String::from_utf8_lossy(&taken.stderr).contains("cannot bind")
    );

    let _idle = server.client();
    server.signal("TERM");
    assert!(server.wait().success());
}

fn start_postgres(directory: &Path) -> Example {
    adopt(postgres::start_server(directory), format!("unix:{}/.s.PGSQL.5432", directory.display()))
}

#[test]
#[ignore = "needs postgresql"]
fn notes_go_to_postgresql_and_survive_its_restart() {
    let directory = tempfile::tempdir().unwrap();
    postgres::create_database(directory.path());
    let mut database = start_postgres(directory.path());
    let mut server = Example::start("axum_bridge", &["--postgres", &database.address]);
    wait_until("it has connected", || request(&server, "GET /notes/0", "").starts_with("404"));

    let text = |number: usize| format!("it's {number}; ").repeat(5000 * number) + "end";
    std::thread::scope(|scope| {
        for number in 0..16 {
            let server = &server;
            scope.spawn(move || {
                let stored = request(server, &format!("PUT /notes/{number}"), &text(number));
                assert!(stored == format!("200 {}", text(number)));
            });
        }
    });
    database.signal("INT");
    assert!(database.wait().success());
    assert!(request(&server, "GET /notes/3", "").starts_with("503"));

    let mut database = start_postgres(directory.path());
    wait_until("it has connected again", || request(&server, "GET /notes/0", "") == "200 end");
    assert!(request(&server, "GET /notes/15", "") == format!("200 {}", text(15)));
    for (process, signal) in [(&mut server, "TERM"), (&mut database, "INT")] {
        process.signal(signal);
        assert!(process.wait().success());
    }
}
