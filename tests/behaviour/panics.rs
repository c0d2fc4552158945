//! A panic ends one actor, and its loop goes on serving.

use std::assert_matches;
use std::time::Duration;

use pinloop::codec::{Codec, CodecError, Encode, Lines};
use pinloop::{Connection, Context, Exit, Report};

use crate::common::fixtures::*;
use crate::common::{Client, TEST_TIMEOUT};

#[derive(Default)]
struct Fragile(Lines);

impl Codec for Fragile {
    type Frame<'a> = &'a [u8];

    fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, CodecError> {
        self.0.decode(input).inspect(|line| assert!(*line != Some(b"decode"), "in decode"))
    }
}

impl Encode<&[u8]> for Fragile {
    fn encode(&mut self, line: &[u8], output: &mut Vec<u8>) -> Result<(), CodecError> {
        output.extend_from_slice(line);
        assert!(line != b"encode", "in encode");
        output.push(b'\n');
        Ok(())
    }
}

/// Echoes, and panics in the place that a line names.
#[derive(Default)]
struct Saboteur {
    place: String,
    bomb: Option<Bomb>,
}

impl Saboteur {
    fn reach(&self, place: &str) {
        assert!(self.place != place, "in {place}");
    }
}

impl Connection for Saboteur {
    type Codec = Fragile;
    type Message = &'static str;

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        self.place = text(line);
        self.reach("frame");
        match line {
            b"message" => cx.addr().send("message").unwrap(),
            b"timer" => drop(cx.after(Duration::ZERO, "timer")),
            b"outcome" => cx.offload_then(|| (), |this, _, _| this.reach("outcome")),
            b"closing" | b"stopped" | b"destructor" => {
                self.bomb = (line == b"destructor").then(|| Bomb);
                cx.close();
            }
            _ => cx.write(line),
        }
    }

    fn message(&mut self, place: &'static str, _: &mut Context<Self>) {
        self.reach(place);
    }

    fn closing(&mut self, _: &Exit, _: &mut Context<Self>) {
        self.reach("closing");
    }

    fn stopped(&mut self, _: &Exit, _: &mut Context<Self>) {
        self.reach("stopped");
    }
}

#[test]
fn a_panic_anywhere_in_a_connection_ends_it_alone_after_its_whole_writes() {
    let runtime = runtime(1);
    let listener = runtime.listen(narrow(), Saboteur::default).unwrap();
    let mut old = Client::connect(listener.address());
    for place in [
        "frame",
        "decode",
        "encode",
        "message",
        "timer",
        "outcome",
        "closing",
        "stopped",
        "destructor",
    ] {
        let mut client = Client::connect(listener.address());
        client.send(format!("before\n{place}\n"));
        let mut received = Vec::new();
        let end = std::io::Read::read_to_end(&mut client.0, &mut received);
        assert_eq!(text(&received), "before\n", "with a panic in {place}");
        // The stream is whole only if the panic came after its end.
        assert_eq!(end.is_ok(), matches!(place, "stopped" | "destructor"), "{place}: {end:?}");
        drop(client);
        crate::common::wait_until("it has ended", || runtime.snapshot().loops[0].connections == 1);
        old.ping();
    }
    drop(old);
    assert_eq!(runtime.shutdown().unwrap(), Report::default());
}

#[test]
fn a_panic_in_a_constructor_is_reported_and_closes_the_socket() {
    let runtime = runtime(1);
    let actor = runtime.spawn(|| -> Puppet { panic!("cannot build") }).unwrap();
    assert_matches!(actor.join(TEST_TIMEOUT), Ok(Exit::Panicked(text)) if &*text == "cannot build");

    let built = Count::default();
    let make = move || if built.add(1) == 0 { panic!("cannot build") } else { Saboteur::default() };
    let listener = runtime.listen(narrow(), make).unwrap();
    assert_eq!(Client::connect(listener.address()).rest(), b"");
    Client::connect(listener.address()).ping();
}

#[test]
fn a_panic_in_a_task_or_in_the_destructor_of_anything_left_over_spares_the_loop_and_the_worker() {
    let runtime = pinloop::Runtime::builder().loops(1).workers(1).build().unwrap();
    let mut client = Server::new(&runtime, |line, cx| echo_after(|| (), line, cx)).connect().0;
    runtime.run(|| std::panic::panic_any(Bomb)).unwrap();
    runtime.run_last(|| panic!("last")).unwrap();
    runtime.run_after(Duration::ZERO, || panic!("later")).unwrap();

    let actor = puppet(&runtime);
    inside(&actor, |cx| {
        for _ in 0..2 {
            let [mail, timer, job, then] = [Bomb, Bomb, Bomb, Bomb];
            cx.addr().send(step(|_| drop(mail))).unwrap();
            cx.after(TEST_TIMEOUT, step(|_| drop(timer)));
            cx.offload_then(|| Bomb, |_, _, _| drop(then));
            cx.offload_then(pinloop::Job::new(|| drop(job)).cancel_on_stop(), |_, _, _| ());
        }
        cx.stop();
    });
    assert_matches!(actor.join(TEST_TIMEOUT), Ok(Exit::Stopped));
    client.ping();
    drop(client);
    assert_eq!(runtime.shutdown().unwrap(), Report::default());
}
