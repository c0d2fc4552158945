//! A receiver in a process of its own, which is killed, stalled or cut off.

use std::assert_matches;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::{env, thread};

use pinloop::codec::Lines;
use pinloop::{Addr, Connection, Context, Failure, Outcome, Reason};
use pinloop_actors::nats::{EventKind, Node, RemoteReply};
use serde::{Deserialize, Serialize};

use crate::common::each::each;
use crate::common::{Client, Example, TEST_TIMEOUT, wait_until};
use crate::rig::{Broker, Peer, SHORT, suspend};

/// Its value is the broker's URL, in the process that receives.
const ROLE: &str = "PINLOOP_TEST_RECEIVER";

#[derive(Serialize, Deserialize)]
enum Request {
    /// A number, which must be above the last, and ballast.
    Note(u64, String),
    Tally(RemoteReply<Tally>),
    /// Never answered.
    Keep(RemoteReply<()>),
    /// Blocks the actor's loop until `gate` is asked.
    Stall,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Tally {
    notes: u64,
    /// The numbers that were skipped.
    holes: u64,
    /// The sum of the gaps that its node reported.
    gaps: u64,
}

/// Each test's program runs that same test again to be the receiver, and then never returns.
struct Stage {
    test: &'static str,
    near: Peer,
    notes: Addr<Request>,
}

impl Stage {
    fn new(test: &'static str) -> (Self, Broker, Example) {
        if let Ok(url) = env::var(ROLE) {
            receive(url);
        }
        let broker = Broker::start();
        let near = broker.hasty_peer();
        let stage = Self { test, notes: near.node.import("notes").unwrap(), near };
        let receiver = stage.start_receiver(&broker);
        (stage, broker, receiver)
    }

    fn start_receiver(&self, broker: &Broker) -> Example {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--ignored", "--exact", &format!("processes::{}", self.test)]);
        command.env(ROLE, broker.url()).stdin(Stdio::piped()).stdout(Stdio::null());
        let receiver = Example { child: command.spawn().unwrap(), address: String::new() };
        self.tally_when_reachable();
        receiver
    }

    fn tally(&self) -> Outcome<Tally> {
        self.notes.ask(TEST_TIMEOUT, |reply| Request::Tally(reply.into()))
    }

    fn tally_when_reachable(&self) -> Tally {
        wait_until("the receiver answers", || self.tally().is_ok());
        self.tally().unwrap()
    }

    fn note(&self, numbers: std::ops::Range<u64>) {
        numbers.for_each(|number| self.notes.send(Request::Note(number, String::new())).unwrap());
    }

    /// Leaves an ask with the receiver, and returns the check that it has failed.
    fn leave_an_ask(&self) -> impl FnOnce() + use<> {
        let (notes, (sent, sending)) = (self.notes.clone(), mpsc::channel());
        let relay =
            each(&self.near.runtime, move |request| sent.send(notes.send(request)).unwrap());
        let asker =
            thread::spawn(move || relay.ask(TEST_TIMEOUT, |reply| Request::Keep(reply.into())));
        sending.recv().unwrap().unwrap();
        self.tally().unwrap();
        || assert!(matches!(asker.join().unwrap(), Err(Failure::Unavailable(_))))
    }
}

fn receive(url: String) -> ! {
    let runtime = pinloop::Runtime::builder().loops(1).extra_loops("aside", 1).build().unwrap();
    let gaps = Arc::new(AtomicU64::new(0));
    let reported = gaps.clone();
    let node = Node::builder(url).timeout(SHORT).on_event(move |event| {
        if let EventKind::Gap { missed } = event.kind {
            reported.fetch_add(missed, SeqCst);
        }
    });
    let node = node.connect(&runtime).unwrap();

    let (open, opened) = mpsc::channel();
    let gate = each(&runtime, move |(opens, reply): (bool, RemoteReply<()>)| {
        if opens {
            open.send(()).unwrap();
        }
        reply.send(());
    });
    let (mut tally, mut next, mut kept) = (Tally::default(), 0, Vec::new());
    let notes = each(&runtime.named("aside").unwrap(), move |request| match request {
        Request::Note(number, _) => {
            tally.holes += number.checked_sub(next).expect("out of order, or twice");
            (tally.notes, next) = (tally.notes + 1, number + 1);
        }
        Request::Tally(reply) => reply.send(Tally { gaps: gaps.load(SeqCst), ..tally }),
        Request::Keep(reply) => kept.push(reply),
        Request::Stall => opened.recv().unwrap(),
    });
    node.export("gate", gate).unwrap();
    node.export("notes", notes).unwrap();
    // The pipe closes if the test's process dies.
    std::io::stdin().lines().count();
    std::process::exit(0)
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_is_killed_and_restarted() {
    let (stage, broker, receiver) = Stage::new("a_node_is_killed_and_restarted");
    stage.note(0..1000);
    let ask_has_failed = stage.leave_an_ask();
    assert_eq!(stage.tally().unwrap().notes, 1000);

    let lost = stage.near.lost();
    drop(receiver);
    ask_has_failed();
    stage.near.expect("Unreachable");
    // Far more than the backlog holds, so an absent peer does not hold a sender for ever.
    stage.note(1000..51_000);
    assert_matches!(stage.tally(), Err(Failure::Unavailable(_)));
    wait_until("every loss is reported", || stage.near.lost() == lost + 50_001);

    let _receiver = stage.start_receiver(&broker);
    stage.near.expect("Restarted");
    stage.note(51_000..52_000);
    let tally = stage.tally().unwrap();
    assert!(tally.notes == 1000 && tally.gaps >= 50_001, "{tally:?}");
}

#[test]
#[ignore = "needs nats-server"]
fn the_broker_is_killed_and_restarted_in_mid_stream() {
    let (stage, broker, _receiver) = Stage::new("the_broker_is_killed_and_restarted_in_mid_stream");
    stage.note(0..10_000);
    stage.tally().unwrap();
    // What is sent to a suspended broker dies with it.
    suspend(&broker.0);
    stage.note(10_000..12_000);
    let _broker =
        broker.restart(|| wait_until("the node notices", || !stage.near.node.is_connected()));
    stage.tally_when_reachable();
    stage.note(12_000..20_000);

    let Tally { notes, holes, gaps } = stage.tally().unwrap();
    assert_eq!(notes + holes, 20_000);
    assert!(
        gaps >= holes && stage.near.lost() >= holes,
        "{holes} {gaps} {:?}",
        stage.near.events()
    );
    assert!(!stage.near.events().contains(&EventKind::Restarted));
}

#[test]
#[ignore = "needs nats-server"]
fn the_broker_stays_away_past_the_timeout() {
    let (stage, broker, _receiver) = Stage::new("the_broker_stays_away_past_the_timeout");
    let (ask_has_failed, lost) = (stage.leave_an_ask(), stage.near.lost());
    let _broker = broker.restart(|| {
        ask_has_failed();
        stage.near.expect("Unreachable(\"the connection to the broker is down");
        stage.note(0..20_000);
        assert_matches!(stage.tally(), Err(Failure::Unavailable(_)));
        wait_until("every loss is reported", || stage.near.lost() == lost + 20_001);
    });
    let tally = stage.tally_when_reachable();
    assert!(tally.notes == 0 && tally.gaps >= 20_001, "{tally:?}");
}

#[test]
#[ignore = "needs nats-server"]
fn a_suspended_node_is_unreachable_and_then_goes_on() {
    let (stage, _broker, receiver) = Stage::new("a_suspended_node_is_unreachable_and_then_goes_on");
    let ask_has_failed = stage.leave_an_ask();
    suspend(&receiver);
    stage.note(0..50_000);
    ask_has_failed();
    stage.near.expect("Unreachable(\"nothing was heard");
    receiver.signal("CONT");
    stage.tally_when_reachable();
    stage.note(50_000..50_001);

    let Tally { notes, holes, gaps } = stage.tally().unwrap();
    assert_eq!(notes + holes, 50_001);
    assert!(holes > 0 && gaps >= holes && stage.near.lost() >= holes);
}

/// Passes each line on as a note.
struct Feeder(Addr<Request>, Arc<AtomicU64>);

impl Connection for Feeder {
    type Codec = Lines;
    type Message = ();

    fn frame(&mut self, line: &[u8], _: &mut Context<Self>) {
        let note = Request::Note(self.1.fetch_add(1, SeqCst), String::from_utf8_lossy(line).into());
        self.0.send(note).unwrap();
    }

    fn message(&mut self, (): (), _: &mut Context<Self>) {}
}

#[test]
#[ignore = "needs nats-server"]
fn a_stalled_actor_pauses_the_socket_that_feeds_it_and_nothing_else() {
    const LINES: u64 = 60_000;
    let (stage, _broker, receiver) =
        Stage::new("a_stalled_actor_pauses_the_socket_that_feeds_it_and_nothing_else");
    let gate = stage.near.node.import::<(bool, RemoteReply<()>)>("gate").unwrap();
    let knock = |opens| gate.ask(TEST_TIMEOUT, |reply| (opens, reply.into())).unwrap();
    let (memory, events) = (receiver.peak_memory(), stage.near.events());
    stage.notes.send(Request::Stall).unwrap();

    let fed = Arc::new(AtomicU64::new(0));
    let (notes, count) = (stage.notes.clone(), fed.clone());
    let listener =
        stage.near.runtime.listen("127.0.0.1:0", move || Feeder(notes.clone(), count.clone()));
    let listener = listener.unwrap();
    let (client, line) = (Client::connect(listener.address().to_string()), "x".repeat(999) + "\n");
    let flood = thread::spawn(move || (0..LINES).for_each(|_| client.send(&line)));

    // A pause that outlasts the timeout shows that slow is not taken for unreachable.
    wait_until("the socket stays paused", || {
        knock(false);
        let mut pauses = stage.near.runtime.paused().into_iter().flat_map(|actor| actor.pauses);
        pauses.any(|pause| pause.reason == Reason::Backlog && pause.lasted > 2 * SHORT)
    });
    assert!(fed.load(SeqCst) < 5000, "{fed:?} kB were read");
    assert!(receiver.peak_memory() - memory < 10 << 20);

    knock(true);
    flood.join().unwrap();
    wait_until("all is handled", || stage.tally().unwrap().notes == LINES);
    assert_eq!((stage.tally().unwrap().holes, stage.near.events()), (0, events));
    assert!(receiver.peak_memory() - memory < 20 << 20);
}
