//! Clients that each mind their own requests: churn, resets, floods and stalled readers.

use std::io::{ErrorKind, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use pinloop::codec::Lines;
use pinloop::{Actor, Addr, Connection, Context, Exit, Group, Limits, Loops, Outcome, Reply};

use crate::common::{Client, TEST_TIMEOUT};
use crate::vanish;

pub struct Churn {
    session: Session,
    address: String,
    /// A listener with a short stall deadline.
    strict: String,
    /// It outlives every round, so that what leaks inside a connection shows too.
    veteran: Client,
}

impl Churn {
    pub fn start(loops: &Loops) -> Self {
        let mirror = loops.spawn(|| Mirror).unwrap();
        let session = Session { mirror, everyone: Group::new(), ends: Arc::default() };
        let mut impatient = Limits::default();
        impatient.stall = Duration::from_millis(200);
        let address = session.listen(loops);
        let strict = session.listen(&loops.with_limits(impatient).unwrap());
        let veteran = Client::connect(&address);
        flood(&veteran, 10);
        Self { session, address, strict, veteran }
    }

    pub fn round(&self) {
        let Self { address, strict, veteran, .. } = self;
        thread::scope(|scope| {
            scope.spawn(|| flood(veteran, 5000));
            scope.spawn(|| flood(&Client::connect(address), 5000));
            scope.spawn(|| (0..40).for_each(|count| visit(address, count)));
            scope.spawn(|| (1..40).for_each(|count| reset(address, count)));
            scope.spawn(|| read_late(address));
            scope.spawn(|| never_read(strict));
        });
    }

    pub fn finish(self, rounds: usize) {
        let Session { ends, everyone, .. } = &self.session;
        println!("{} connections in the churn", ends.all.load(Relaxed));
        assert_eq!(ends.stalled.load(Relaxed), rounds);
        assert_eq!(ends.unexpected.load(Relaxed), 0);
        assert_eq!(everyone.len(), 1);
        flood(&self.veteran, 10);
    }
}

struct Mirror;

impl Actor for Mirror {
    type Message = (Vec<u8>, Reply<Vec<u8>>);

    fn message(&mut self, (line, reply): Self::Message, _: &mut Context<Self>) {
        reply.send(line);
    }
}

/// Returns each line, by the route that its first byte names.
#[derive(Clone)]
struct Session {
    mirror: Addr<(Vec<u8>, Reply<Vec<u8>>)>,
    everyone: Group<()>,
    ends: Arc<Ends>,
}

#[derive(Default)]
struct Ends {
    all: AtomicUsize,
    stalled: AtomicUsize,
    unexpected: AtomicUsize,
}

impl Session {
    fn answer(&mut self, line: Outcome<Vec<u8>>, cx: &mut Context<Self>) {
        cx.write(line.unwrap());
    }

    fn listen(&self, loops: &Loops) -> String {
        let session = self.clone();
        loops.listen("127.0.0.1:0", move || session.clone()).unwrap().address().to_string()
    }
}

impl Connection for Session {
    type Codec = Lines;
    type Message = ();

    fn started(&mut self, cx: &mut Context<Self>) {
        self.everyone.join(cx.addr());
        cx.every(Duration::from_millis(20), || ()).unwrap();
    }

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        let owned = line.to_vec();
        match line[0] {
            b'p' => cx.offload_then(move || owned, Self::answer),
            b'a' => cx.ask_then(&self.mirror, TEST_TIMEOUT, |reply| (owned, reply), Self::answer),
            b'g' => {
                self.everyone.publish(()).unwrap();
                cx.write(line);
            }
            _ => cx.write(line),
        }
    }

    fn message(&mut self, (): (), _: &mut Context<Self>) {}

    fn stopped(&mut self, why: &Exit, _: &mut Context<Self>) {
        self.ends.all.fetch_add(1, Relaxed);
        match why {
            Exit::PeerClosed | Exit::Io(_) | Exit::Codec(_) => {}
            Exit::Stalled => drop(self.ends.stalled.fetch_add(1, Relaxed)),
            _ => {
                eprintln!("a connection ended: {why}");
                self.ends.unexpected.fetch_add(1, Relaxed);
            }
        }
    }
}

/// Requests of mixed routes and sizes. No two in a run are alike, so none can pass for another.
fn requests(count: usize) -> Vec<u8> {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let first = NEXT.fetch_add(count, Relaxed);
    let mut bytes = Vec::new();
    for number in first..first + count {
        let mixed = number.wrapping_mul(0x9E37_79B9) >> 16;
        write!(bytes, "{}{number}", b"iiipppaaag"[mixed % 10] as char).unwrap();
        let padding = if number % 1500 == 0 { 150_000 } else { mixed % 200 };
        bytes.resize(bytes.len() + padding, b'.');
        bytes.push(b'\n');
    }
    bytes
}

#[track_caller]
fn expect(client: &Client, replies: &[u8]) {
    let mut buffer = [0; 8192];
    for expected in replies.chunks(buffer.len()) {
        let got = &mut buffer[..expected.len()];
        client.stream().read_exact(got).unwrap();
        assert!(got == expected, "got {}\nnot {}", got.escape_ascii(), expected.escape_ascii());
    }
}

/// Writes as fast as the server reads, while reading.
fn flood(client: &Client, count: usize) {
    let requests = requests(count);
    thread::scope(|scope| {
        scope.spawn(|| client.send(&requests));
        expect(client, &requests);
    });
}

fn visit(address: &str, count: usize) {
    let (mut client, requests) = (Client::connect(address), requests(count));
    client.send(&requests);
    client.close_write();
    assert!(client.rest() == requests);
}

/// Resets with half a request sent, and replies under way.
fn reset(address: &str, count: usize) {
    let (client, requests) = (Client::connect(address), requests(count));
    client.send(&requests[..requests.len() - 1]);
    expect(&client, &requests[..if count > 1 { count } else { 0 }]);
    vanish(client);
}

/// Reads nothing until the server has stopped reading, and then must get every reply.
fn read_late(address: &str) {
    let (mut client, requests) = (Client::connect(address), requests(1500));
    client.stream().set_write_timeout(Some(Duration::from_millis(50))).unwrap();
    let mut sent = 0;
    while let Ok(length) = client.stream().write(&requests[sent % requests.len()..]) {
        sent += length;
    }
    client.stream().set_write_timeout(Some(TEST_TIMEOUT)).unwrap();
    let stream = client.stream();
    thread::scope(|scope| {
        scope.spawn(|| { stream }.write_all(&requests[sent % requests.len()..]).unwrap());
        (0..=sent / requests.len()).for_each(|_| expect(&client, &requests));
    });
    client.close_write();
    assert_eq!(client.rest(), b"");
}

/// Writes until the server gives up on it.
fn never_read(address: &str) {
    let (client, requests) = (Client::connect(address), requests(1500));
    let error = std::iter::repeat(&requests).find_map(|all| client.stream().write_all(all).err());
    let kind = error.unwrap().kind();
    assert!(matches!(kind, ErrorKind::ConnectionReset | ErrorKind::BrokenPipe), "{kind}");
}
