//! Peers that share an upstream and a group. Some stall, trickle, flood, vanish and rejoin. The
//! healthy ones stay for the whole run, and must get everything in order.

use std::io::{self, BufRead, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use pinloop::Loops;

use crate::broker::{Broker, DELIVERIES, Delivery, LAG, SOURCES, Source};
use crate::common::{Client, TEST_TIMEOUT};
use crate::vanish;

const LINE: usize = 1024;
/// Events sent at once: past every high mark, but within the lag limit. The healthy catch up
/// between bursts, so however busy the machine is, evicting one is a fault.
const BURST: usize = LAG / 2 / LINE;
/// The time that a trickler takes for a line, which is a tenth of normal speed.
const TRICKLE: Duration = Duration::from_millis(10);

pub struct Crowd {
    broker: Broker,
    address: String,
    audiences: [Audience; 2],
    asker: Client,
    /// The upstream stands still while this is locked.
    upstream: Arc<Mutex<()>>,
    evictions: usize,
}

/// The healthy subscribers of one source.
struct Audience {
    source: Source,
    healthy: [Subscriber; 3],
    published: usize,
}

struct Subscriber {
    client: Client,
    delivery: Delivery,
    name: String,
}

impl Crowd {
    pub fn start(loops: &Loops) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (broker, address) = Broker::start(loops, listener.local_addr().unwrap());
        let (stream, _) = listener.accept().unwrap();
        let upstream = Arc::default();
        let gate = Arc::clone(&upstream);
        thread::spawn(move || answer(stream, &gate));
        let audiences = SOURCES.map(|source| Audience {
            source,
            healthy: Subscriber::of_each_kind(&address, source),
            published: 0,
        });
        let mut asker = Client::connect(&address);
        ask(&mut asker, 0..1);
        Self { broker, address, audiences, asker, upstream, evictions: 0 }
    }

    pub fn round(&mut self) {
        let Self { broker, address, audiences, asker, .. } = self;
        let flooder = flood(address);
        thread::scope(|scope| {
            let feeds =
                audiences.each_mut().map(|it| scope.spawn(|| it.outlast_the_slow(broker, address)));
            let mut asked = 0;
            while !feeds.iter().all(|feed| feed.is_finished()) {
                let quitter = Client::connect(&*address);
                quitter.send(lines("?", 0..32));
                vanish(quitter);
                ask(asker, asked..asked + 200);
                asked += 200;
            }
        });
        vanish(flooder);
        self.evictions += broker.evicted.lock().unwrap().drain(..).count();
        assert_eq!(*broker.faults.lock().unwrap(), [""; 0]);
    }

    /// Clients that give up on a stalled upstream must be gone before it recovers. What they leave
    /// behind must not cost a client that waited its answers.
    pub fn outage(&mut self, until_gone: impl FnOnce()) {
        let stalled = self.upstream.lock().unwrap();
        thread::scope(|scope| {
            (0..16).for_each(|_| drop(scope.spawn(|| vanish(flood(&self.address)))));
        });
        self.asker.send("?patient\n");
        until_gone();
        drop(stalled);
        assert_eq!(self.asker.line(), "?patient");
    }

    pub fn finish(self, rounds: usize) {
        let events: usize = self.audiences.iter().map(|audience| audience.published).sum();
        println!("{events} events and {} evictions in the crowd", self.evictions);
        // Those that stalled or trickled, and nobody else.
        assert_eq!(self.evictions, rounds * 2 * SOURCES.len() * DELIVERIES.len());
        assert_eq!(self.broker.group.len(), DELIVERIES.len());
        assert_eq!(*self.broker.faults.lock().unwrap(), [""; 0]);
    }
}

impl Audience {
    /// Lets slow subscribers join, and publishes until each has been evicted.
    fn outlast_the_slow(&mut self, broker: &Broker, address: &str) {
        let [stalled, trickling] = [(); 2].map(|()| Subscriber::of_each_kind(address, self.source));
        let mut slow: Vec<_> =
            stalled.iter().chain(&trickling).map(|it| (it.name.clone(), it.delivery)).collect();
        let (start, first) = (Instant::now(), self.published);
        thread::scope(|scope| {
            let _keep_trickling = trickling.map(|subscriber| {
                let (keep, stop) = mpsc::channel();
                scope.spawn(move || subscriber.trickle(first, &stop));
                keep
            });
            while !slow.is_empty() {
                assert!(start.elapsed() < TEST_TIMEOUT, "{:?} kept {slow:?}", self.source);
                self.burst(address);
                slow.retain(|(name, _)| !broker.evicted.lock().unwrap().contains(name));
            }
        });
    }

    /// Floods the source, beside subscribers that join, read nothing and vanish.
    fn burst(&mut self, address: &str) {
        let numbers = self.published..self.published + BURST;
        let events = lines(&format!("p{}", self.source as u8), numbers.clone());
        let is_by_visitor = (self.published / BURST).is_multiple_of(2);
        self.published = numbers.end;
        let passing = Subscriber::of_each_kind(address, self.source);
        thread::scope(|scope| {
            for subscriber in &mut self.healthy {
                let (events, numbers) = (&events, numbers.clone());
                scope.spawn(move || {
                    // Its acknowledgements then lie behind the very events that fill its backlog.
                    if !is_by_visitor && subscriber.delivery == Delivery::Acknowledged {
                        subscriber.client.send(events);
                    }
                    for number in numbers {
                        let taken = subscriber.take(number);
                        taken.unwrap_or_else(|why| panic!("{:?}: {why}", subscriber.delivery));
                    }
                });
            }
            if is_by_visitor {
                // It closes at once, so its work outlives it.
                Client::connect(address).send(&events);
            }
        });
        passing.into_iter().for_each(|subscriber| vanish(subscriber.client));
    }
}

impl Subscriber {
    fn of_each_kind(address: &str, source: Source) -> [Self; 3] {
        DELIVERIES.map(|delivery| {
            let mut client = Client::connect(address);
            client.send(format!("s{}{}\n", source as u8, delivery as u8));
            assert_eq!(client.line(), "subscribed");
            Self { name: client.stream().local_addr().unwrap().to_string(), client, delivery }
        })
    }

    /// Reads the next event, which must be this one.
    fn take(&mut self, number: usize) -> io::Result<()> {
        let mut line = String::new();
        self.client.0.read_line(&mut line)?;
        if !line.ends_with('\n') {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        assert_eq!(line, lines("", number..number + 1), "{:?}", self.delivery);
        match self.delivery {
            Delivery::Acknowledged => self.client.stream().write_all(b"a\n"),
            _ => Ok(()),
        }
    }

    /// Until it is cut off, or the sender of `stop` is dropped.
    fn trickle(mut self, mut next: usize, stop: &Receiver<()>) {
        while stop.recv_timeout(TRICKLE) == Err(RecvTimeoutError::Timeout)
            && self.take(next).is_ok()
        {
            next += 1;
        }
    }
}

/// Returns every line, and reads no more while its answers wait. It ends with the runtime.
fn answer(mut stream: TcpStream, gate: &Mutex<()>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut buffer = [0; 8192];
    while let length @ 1.. = stream.read(&mut buffer)? {
        drop(gate.lock());
        stream.write_all(&buffer[..length])?;
    }
    Ok(())
}

fn lines(prefix: &str, numbers: Range<usize>) -> String {
    let padding = ".".repeat(LINE - 13);
    numbers.map(|number| format!("{prefix}{number:012}{padding}\n")).collect()
}

/// Asks the upstream, with more in flight than a connection's window.
fn ask(client: &mut Client, numbers: Range<usize>) {
    let asks: String = numbers.map(|number| format!("?{number}\n")).collect();
    client.send(&asks);
    asks.lines().for_each(|ask| assert_eq!(client.line(), ask));
}

/// Asks the upstream and reads no answer, until the server has stopped reading.
fn flood(address: &str) -> Client {
    let (client, asks) = (Client::connect(address), lines("?", 0..64));
    client.stream().set_write_timeout(Some(Duration::from_millis(50))).unwrap();
    while client.stream().write_all(asks.as_bytes()).is_ok() {}
    client
}
