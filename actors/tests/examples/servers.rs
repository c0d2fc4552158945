//! The examples `tls_echo` and `stall`, as processes.
#![allow(deprecated, reason = "the tests take ring, the only provider that they enable")]

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;

use crate::common;
use crate::common::{Client, Example};

struct Pems {
    _directory: TempDir,
    cert: String,
    key: String,
}

impl Pems {
    fn new() -> Self {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let directory = TempDir::new().unwrap();
        let files = [("cert.pem", made.cert.pem()), ("key.pem", made.signing_key.serialize_pem())];
        let [cert, key] = files.map(|(name, text)| {
            let path = directory.path().join(name);
            std::fs::write(&path, text).unwrap();
            path.display().to_string()
        });
        Self { _directory: directory, cert, key }
    }

    fn serve(&self) -> Example {
        Example::start("tls_echo", &["--cert", &self.cert, "--key", &self.key])
    }
}

#[test]
fn tls_echo_stays_small_under_a_flood_and_closes_cleanly_on_a_signal() {
    let (pems, mut roots) = (Pems::new(), RootCertStore::empty());
    roots.add(CertificateDer::from_pem_file(&pems.cert).unwrap()).unwrap();
    let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    let session = ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap());
    let mut example = pems.serve();
    let Client(socket) = example.client();
    let mut client = StreamOwned::new(session.unwrap(), socket.into_inner());
    client.flush().unwrap();
    let before = example.peak_memory();

    // Until the socket takes nothing for a while, or far more than it should have.
    let (line, mut lines) = (format!("{}\n", "x".repeat(9999)), 0);
    client.sock.set_write_timeout(Some(std::time::Duration::from_millis(300))).unwrap();
    while lines < 10_000 && client.flush().is_ok() {
        client.conn.writer().write_all(line.as_bytes()).unwrap();
        lines += 1;
    }
    assert!(lines < 10_000 && example.peak_memory() - before < 8 << 20);

    // The last line may be stuck in the client, which must read before it can write again.
    client.sock.set_write_timeout(Some(common::TEST_TIMEOUT)).unwrap();
    let mut reply = Vec::new();
    while reply.len() < (lines - 1) * line.len() {
        assert!(client.conn.read_tls(&mut client.sock).unwrap() > 0);
        let length = client.conn.process_new_packets().unwrap().plaintext_bytes_to_read();
        client.conn.reader().take(length as u64).read_to_end(&mut reply).unwrap();
    }
    let missing = lines * line.len() - reply.len();
    (&mut client).take(missing as u64).read_to_end(&mut reply).unwrap();
    assert!(reply == line.repeat(lines).as_bytes());
    example.signal("TERM");
    assert_eq!(client.read(&mut reply).unwrap(), 0);
    assert!(example.wait().success());
}

#[test]
#[ignore = "needs openssl"]
fn tls_echo_serves_openssl_in_both_versions() {
    let pems = Pems::new();
    let example = pems.serve();
    for version in ["-tls1_2", "-tls1_3"] {
        let mut openssl = Command::new("openssl")
            .args(["s_client", "-quiet", "-verify_return_error", version])
            .args(["-CAfile", &pems.cert, "-connect", &example.address])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        // The last line is too long, so the server closes.
        let request = format!("one\r\n\ntwo\n{}", "x".repeat((1 << 20) + 1));
        openssl.stdin.take().unwrap().write_all(request.as_bytes()).unwrap();
        let output = openssl.wait_with_output().unwrap();
        let expected = "one\n\ntwo\nerror: frame longer than the limit of 1048576 bytes\n";
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
        assert!(output.status.success());
    }
}

#[test]
fn tls_echo_says_what_is_wrong_with_its_files() {
    let (pems, other) = (Pems::new(), Pems::new());
    for (cert, key, problem) in [
        (&format!("{}.missing", pems.cert), &pems.key, "cannot read certificates from"),
        (&pems.key, &pems.key, "there is no certificate in"),
        (&pems.cert, &pems.cert, "cannot read a private key from"),
        (&pems.cert, &other.key, "cannot use this certificate and key"),
    ] {
        let arguments = ["--listen", "127.0.0.1:0", "--cert", cert, "--key", key];
        let output = Example::command("tls_echo").args(arguments).output().unwrap();
        assert!(!output.status.success() && output.stdout.is_empty());
        assert!(String::from_utf8_lossy(&output.stderr).contains(problem), "{output:?}");
    }
}

#[test]
fn stall_names_the_blocked_callback_and_both_paused_connections() {
    let output = Example::command("stall").args(["--listen", "127.0.0.1:0"]).output().unwrap();
    let [said, logged] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && said.starts_with("listening on "), "{said}{logged}");
    for text in [
        "archive-0 has been blocked for",
        "by the full mailbox of stall::Archive",
        "by the full output of stall::Ingest",
        "pinloop_loop_blocked_seconds",
    ] {
        assert!(said.contains(text), "no {text:?} in {said}");
    }
    assert!(logged.contains(r#"actor="stall::Archive" callback="message""#), "{logged}");
}
