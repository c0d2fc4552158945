//! A codec keeps its protocol's own rules, with no code in the actor.

use std::io::Write;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use pinloop::codec::{Codec, CodecError, Duty, Lines};
use pinloop::sim::{Faults, Sim};
use pinloop::{Connection, Context, Exit, Outcome, Runtime};

use crate::common::Client;

const BRIEF: Duration = Duration::from_millis(20);

/// Lines, of which it handles `ping`, `sync`, `quit` and `hurry` itself.
#[derive(Default)]
struct Polite {
    lines: Lines,
    duty: Option<Duty>,
    patience: Option<Duration>,
    warned: bool,
}

impl Codec for Polite {
    type Frame<'a> = &'a [u8];

    fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, CodecError> {
        match self.lines.decode(input)? {
            Some(b"ping") => self.duty = Some(Duty::Push(b"pong\n".into())),
            Some(b"sync") => self.duty = Some(Duty::Reply(b"synced\n".into())),
            Some(b"quit") => self.duty = Some(Duty::Close(Exit::PeerClosed)),
            Some(b"hurry") => self.patience = Some(BRIEF),
            line => return Ok(line),
        }
        Ok(None)
    }

    fn duty(&mut self) -> Option<Duty> {
        self.duty.take()
    }

    fn patience(&self) -> Option<Duration> {
        self.patience
    }

    fn overdue(&mut self) -> Duty {
        match std::mem::replace(&mut self.warned, true) {
            false => Duty::Push(b"well?\n".into()),
            true => Duty::Close(Exit::TimedOut),
        }
    }

    fn goodbye(&mut self, why: &Exit, output: &mut Vec<u8>) {
        writeln!(output, "bye: {why}").unwrap();
    }
}

static GATE: Mutex<()> = Mutex::new(());

/// Answers `gate` once that is free, and any other line after several times the codec's patience.
struct Slow;

impl Connection for Slow {
    type Codec = Polite;
    type Message = Outcome<()>;

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        match line {
            b"gate" => cx.offload(|| drop(GATE.lock())),
            _ => cx.offload(|| std::thread::sleep(5 * BRIEF)),
        }
    }

    fn message(&mut self, _: Outcome<()>, cx: &mut Context<Self>) {
        cx.write_bytes(b"done\n");
    }

    fn closing(&mut self, _: &Exit, cx: &mut Context<Self>) {
        cx.write_bytes(b"closing\n");
    }
}

fn connect() -> (Runtime, Client) {
    let runtime = Runtime::builder().loops(1).build().unwrap();
    let address = runtime.listen("127.0.0.1:0", || Slow).unwrap().address().to_string();
    (runtime, Client::connect(address))
}

#[test]
fn a_push_passes_a_slow_job_and_a_reply_waits_for_it() {
    let (_runtime, mut client) = connect();
    let gate = GATE.lock();
    client.send("gate\nping\nsync\nquit\nwork\n");
    assert_eq!(client.line(), "pong");
    drop(gate);
    assert_eq!(client.rest(), b"done\nsynced\nclosing\nbye: closed by the peer\n");
}

#[test]
fn patience_does_not_run_while_a_job_does() {
    let (_runtime, mut client) = connect();
    client.send("work\nhurry\n");
    assert_eq!(client.rest(), b"done\nwell?\nclosing\nbye: timed out\n");
}

#[test]
fn a_trickle_does_not_stretch_the_patience() {
    let (_runtime, mut client) = connect();
    client.send("hurry\n");
    let mut stream = client.stream().try_clone().unwrap();
    let (_trickling, finished) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        while finished.recv_timeout(BRIEF / 20) == Err(mpsc::RecvTimeoutError::Timeout) {
            let _ = stream.write(b"x");
        }
    });
    assert_eq!(client.rest(), b"well?\nclosing\nbye: timed out\n");
}

struct Greeter;

impl Connection for Greeter {
    type Codec = Polite;
    type Message = ();

    fn started(&mut self, cx: &mut Context<Self>) {
        cx.codec().duty = Some(Duty::Push(b"hello\n".into()));
    }

    fn frame(&mut self, _: &[u8], _: &mut Context<Self>) {}

    fn message(&mut self, (): (), _: &mut Context<Self>) {}
}

#[test]
fn a_duty_from_the_start_is_done_while_the_server_is_silent() {
    let sim = Sim::new(0);
    let server = sim.server("127.0.0.1:7").unwrap();
    sim.set_faults(Faults::NONE);
    sim.connect(server.address(), || Greeter).unwrap();
    let mut peer = server.accept();
    sim.settle();
    assert_eq!(peer.received(), b"hello\n");
}
