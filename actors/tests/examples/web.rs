//! The `http`, `ws_echo` and `webchat` examples, checked by clients written elsewhere.

use std::process::Command;

use crate::common::Example;
use crate::common::web::response;

fn run(program: &str, arguments: &[&str]) -> String {
    let mut command = Command::new(program);
    let output = command.args(arguments).current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Debian's packages are for the system's Python.
fn python(arguments: &[&str]) {
    run("/usr/bin/python3", arguments);
}

#[test]
fn http_answers_a_pipeline_in_order_and_drains() {
    let mut server = Example::start("http", &[]);
    let mut client = server.client();
    let lines = ["GET /metrics", "GET /", "PUT /", "GET /other"];
    client.send(lines.map(|line| format!("{line} HTTP/1.1\r\nHost: a\r\n\r\n")).concat());
    assert!(response(&mut client).body.contains("# TYPE pinloop_"));
    assert_eq!(response(&mut client).body, "Hello from pinloop\n");
    assert_eq!([(); 2].map(|()| response(&mut client).status), [405, 404]);
    server.signal("TERM");
    assert_eq!(client.rest(), b"");
    assert!(server.wait().success());
}

#[test]
fn webchat_serves_its_page() {
    let server = Example::start("webchat", &[]);
    let mut client = server.client();
    for (path, kind) in [("", "html"), ("chat.css", "css"), ("chat.js", "javascript")] {
        client.send(format!("GET /{path} HTTP/1.1\r\nHost: a\r\n\r\n"));
        let head = response(&mut client).head;
        assert!(head.contains(&format!("text/{kind}")) && head.contains("default-src"), "{head}");
    }
}

#[test]
#[ignore = "needs curl"]
fn http_works_with_curl() {
    let server = Example::start("http", &[]);
    let url = format!("http://{}/", server.address);
    let curl = |options: &[&str]| {
        let format = "%{http_code} after %{num_connects}\n";
        run("curl", &[&["-qsS", "--noproxy", "*", "-m60", "-w", format, &url], options].concat())
    };
    assert_eq!(curl(&[&url]), "Hello from pinloop\n200 after 1\nHello from pinloop\n200 after 0\n");
    assert!(curl(&["--head", &url]).ends_with("Content-Length: 19\r\n\r\n200 after 0\n"));
    assert!(curl(&["--http1.0", &url]).ends_with("200 after 1\n"));
    assert!(curl(&["--http2"]).ends_with("200 after 1\n"));
    assert!(curl(&["-i", "-da", "-HExpect: 100-continue"]).ends_with("405 after 1\n"));
    assert!(curl(&["-da", "-HTransfer-Encoding: chunked"]).ends_with("405 after 1\n"));
}

#[test]
#[ignore = "needs wrk"]
fn http_works_with_wrk() {
    let server = Example::start("http", &[]);
    let url = format!("http://{}/", server.address);
    for connection in ["Connection: keep-alive", "Connection: close"] {
        let report = run("wrk", &["-t1", "-c16", "-d1", "--timeout", "60", "-H", connection, &url]);
        assert!(report.contains(" requests in ") && !report.contains(" 0 requests"), "{report}");
        assert!(!report.contains("errors") && !report.contains("Non-2xx"), "{report}");
    }
}

#[test]
#[ignore = "needs python3-websockets"]
fn ws_echo_works_with_python() {
    python(&["tests/examples/web/clients.py", "echo", &Example::start("ws_echo", &[]).address]);
}

#[test]
#[ignore = "needs python3-websockets"]
fn webchat_works_with_python() {
    python(&["tests/examples/web/clients.py", "chat", &Example::start("webchat", &[]).address]);
}

#[test]
#[ignore = "needs chromium and python3-websockets"]
fn webchat_works_in_a_browser() {
    let server = Example::command("webchat");
    python(&["-B", "tests/examples/web/browser.py", server.get_program().to_str().unwrap()]);
}
