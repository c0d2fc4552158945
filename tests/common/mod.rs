//! What the tests of both crates share. Every wait is on a condition, and bounded.
#![allow(dead_code, unused_imports, unused_macros, reason = "each test binary uses a part")]

pub mod cases;
pub mod each;
pub mod fixtures;
pub mod logs;
pub mod script;
pub mod split;
pub mod web;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

/// Long enough that only a hang reaches it.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TEST_TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Bytes that repeat with a prime period, so that a piece that is lost or repeated shows.
pub fn body(length: usize) -> Vec<u8> {
    (0..251).collect::<Vec<u8>>().repeat(length / 251 + 1)[..length].into()
}

/// A stage that changes nothing, but makes its connection copy what it would splice.
pub struct Copying;

impl pinloop::Stage for Copying {}

/// A blocking client.
pub struct Client(pub BufReader<TcpStream>);

impl Client {
    pub fn connect(address: impl ToSocketAddrs) -> Self {
        Self::over(TcpStream::connect(address).unwrap())
    }

    pub fn over(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TEST_TIMEOUT)).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn stream(&self) -> &TcpStream {
        self.0.get_ref()
    }

    #[track_caller]
    pub fn send(&self, bytes: impl AsRef<[u8]>) {
        self.stream().write_all(bytes.as_ref()).unwrap();
    }

    /// The next line, without its LF.
    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        assert_eq!(line.pop(), Some('\n'), "the stream ended after {line:?}");
        line
    }

    pub fn close_write(&self) {
        self.stream().shutdown(Shutdown::Write).unwrap();
    }

    /// Everything up to a clean end of the stream.
    #[track_caller]
    pub fn rest(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.0.read_to_end(&mut bytes).unwrap();
        bytes
    }
}

/// An example server in a process of its own, which is killed when this is dropped.
pub struct Example {
    pub child: Child,
    pub address: String,
}

impl Example {
    /// Starts it on a free port, unless `arguments` name an address.
    pub fn start(name: &str, arguments: &[&str]) -> Self {
        let mut command = Self::command(name);
        if !arguments.contains(&"--listen") {
            command.args(["--listen", "127.0.0.1:0"]);
        }
        command.args(arguments);
        Self::spawn(command)
    }

    /// Starts a command, and waits until it listens.
    pub fn spawn(mut command: Command) -> Self {
        let child = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut example = Self { child, address: String::new() };
        let mut line = String::new();
        BufReader::new(example.child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        example.address = line.trim_end().strip_prefix("listening on ").expect(&line).into();
        example
    }

    /// Has Cargo build the example `name`, and returns a command that runs it.
    pub fn command(name: &str) -> Command {
        let mut build =
            escargot::CargoBuild::new().arg("--workspace").example(name).current_release();
        // Cargo sets these for a test. Build scripts that track them would run again on every build.
        let is_package_variable =
            |key: &String| key.starts_with("CARGO_PKG_") || key.starts_with("CARGO_MANIFEST_");
        for key in std::env::vars().map(|(key, _)| key).filter(is_package_variable) {
            build = build.env_remove(key);
        }
        build.run().unwrap().command()
    }

    pub fn client(&self) -> Client {
        Client::connect(&self.address)
    }

    /// Sends a signal by name, such as `TERM`.
    pub fn signal(&self, signal: &str) {
        let kill = format!("kill -{signal} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_until("the example exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    /// The most memory that it has had resident, in bytes.
    pub fn peak_memory(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        1024 * line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    }
}

impl Drop for Example {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
