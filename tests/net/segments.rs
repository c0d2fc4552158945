//! `Passthrough` and `write_segment` give the same stream, whether they splice or copy.

use std::io::Read;
use std::thread;
use std::time::Duration;

use pinloop::sim::{self, Sim};
use pinloop::{Connection, Context, Exit, Limits, Listen, Outcome, Passthrough, Runtime, Segment};

use crate::common::script::Notes;
use crate::common::{Client, Copying, body, wait_until};

const ANY_PORT: &str = "127.0.0.1:0";

/// Returns its input. Every third segment goes by a job, so that the next ones are held behind it.
struct Mirror {
    in_kernel: Notes<bool>,
    exits: Notes<Exit>,
}

impl Connection for Mirror {
    type Codec = Passthrough;
    type Message = Outcome<Segment>;

    fn frame(&mut self, segment: Segment, cx: &mut Context<Self>) {
        self.in_kernel.add(format!("{segment:?}").contains("in_kernel: true"));
        if self.in_kernel.count().is_multiple_of(3) {
            cx.offload(|| segment);
        } else {
            cx.write_segment(segment);
        }
    }

    fn message(&mut self, segment: Self::Message, cx: &mut Context<Self>) {
        segment.into_iter().for_each(|segment| cx.write_segment(segment));
    }

    fn stopped(&mut self, why: &Exit, _: &mut Context<Self>) {
        self.exits.add(why.clone());
    }
}

fn mirror() -> (impl Fn() -> Mirror + Send + Sync, Notes<bool>, Notes<Exit>) {
    let ((in_kernel, seen), (exits, ended)) = (Notes::pair(), Notes::pair());
    (move || Mirror { in_kernel: in_kernel.clone(), exits: exits.clone() }, seen, ended)
}

/// Each kind of listener, and whether it splices.
fn listens() -> [(Listen, bool); 2] {
    let splices = cfg!(target_os = "linux");
    [(Listen::new(ANY_PORT), splices), (Listen::new(ANY_PORT).stage(|| Copying), false)]
}

/// Sends `bytes` while it reads as many.
fn exchange(client: &mut Client, bytes: &[u8]) -> Vec<u8> {
    let (writer, mut got) =
        (Client::over(client.stream().try_clone().unwrap()), vec![0; bytes.len()]);
    thread::scope(|threads| {
        threads.spawn(|| writer.send(bytes));
        client.0.read_exact(&mut got).unwrap();
    });
    got
}

#[test]
fn bulk_and_small_input_comes_back_in_order_and_is_counted() {
    for (listen, splices) in listens() {
        let (runtime, (make, in_kernel, _)) = (Runtime::new().unwrap(), mirror());
        let listener = runtime.listen(listen, make).unwrap();
        let mut client = Client::connect(listener.address());
        let lengths = [1, 8 << 20, 1, 100, 16 << 10, (16 << 10) - 1, 300_000, 7];
        for length in lengths {
            assert!(exchange(&mut client, &body(length)) == body(length));
        }
        client.close_write();
        assert_eq!(client.rest(), b"");
        assert_eq!(in_kernel.all().contains(&true), splices);

        let (figures, all) = (listener.snapshot(), lengths.iter().sum::<usize>() as u64);
        assert_eq!((figures.received_bytes, figures.sent_bytes), (all, all));
    }
}

#[test]
fn the_simulator_copies() {
    for seed in sim::seeds(10) {
        let (sim, (make, in_kernel, _)) = (Sim::new(seed), mirror());
        sim.listen("127.0.0.1:7", make).unwrap();
        let mut client = sim.client("127.0.0.1:7").unwrap();
        client.send(body(200_000));
        client.close_write();
        assert!(client.rest().unwrap() == body(200_000));
        assert!(!in_kernel.all().contains(&true));
    }
}

#[test]
fn urgent_data_does_not_stop_the_stream() {
    for (listen, _) in listens() {
        let runtime = Runtime::new().unwrap();
        let mut client = Client::connect(runtime.listen(listen, mirror().0).unwrap().address());
        assert!(exchange(&mut client, &body(1 << 20)) == body(1 << 20));
        socket2::SockRef::from(client.stream()).send_out_of_band(b"!").unwrap();
        assert!(exchange(&mut client, &body(1 << 20)) == body(1 << 20));
    }
}

#[test]
fn a_peer_that_never_reads_meets_the_stall_deadline_or_the_memory_budget() {
    let stall = Limits::default().stall(Duration::from_millis(300));
    for (builder, expected) in [
        (Runtime::builder().limits(stall), "stalled"),
        (Runtime::builder().memory_budget(64 << 10), "over_budget"),
    ] {
        let runtime = builder.build().unwrap();
        for (listen, _) in listens() {
            let (make, _, exits) = mirror();
            let client = Client::connect(runtime.listen(listen, make).unwrap().address());
            std::io::copy(&mut std::io::repeat(0), &mut client.stream()).unwrap_err();
            wait_until("it has ended", || exits.count() == 1);
            assert_eq!(exits.all()[0].name(), expected);
        }
    }
}
