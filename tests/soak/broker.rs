//! The server that the crowd shares. It has no code for slow peers.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pinloop::codec::Lines;
use pinloop::{
    Addr, Backlog, Capacity, Connection, Context, Exit, Group, GroupConfig, Limits, Listen, Loops,
    Outcome, Reply, SocketOptions,
};

use crate::common::TEST_TIMEOUT;

/// Smaller than the defaults, so that a round is short.
pub const LAG: usize = 1 << 20;
const GRACE: Duration = Duration::from_millis(100);
/// Events that a client may leave unacknowledged.
const WINDOW: usize = 16;

type Line = Arc<[u8]>;

/// Where events come from. A client names it by its number.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    Group,
    /// Through the one upstream connection, which sends directly to each subscriber.
    Upstream,
}

/// How a session passes events on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Delivery {
    AtOnce,
    /// From a backlog, as the client acknowledges earlier ones.
    Acknowledged,
    /// After an ask to the upstream, whose answer may lie behind further events.
    LookedUp,
}

pub const SOURCES: [Source; 2] = [Source::Group, Source::Upstream];
pub const DELIVERIES: [Delivery; 3] =
    [Delivery::AtOnce, Delivery::Acknowledged, Delivery::LookedUp];

#[derive(Clone)]
pub struct Broker {
    pub group: Group<Line>,
    upstream: Addr<Request>,
    /// The client's address, for each eviction.
    pub evicted: Arc<Mutex<Vec<String>>>,
    /// Refusals, failed asks and unexpected ends.
    pub faults: Arc<Mutex<Vec<String>>>,
}

impl Broker {
    /// Returns it with its address. `upstream` must return every line.
    pub fn start(loops: &Loops, upstream: SocketAddr) -> (Self, String) {
        let (mut limits, mut terms) = (Limits::default(), GroupConfig::default());
        (limits.lag, limits.grace, terms.grace) = (LAG, GRACE, GRACE);
        // No deadline comes to the rescue: whoever is held up by a stalled peer runs out of patience.
        limits.stall = 10 * TEST_TIMEOUT;
        let loops = loops.with_limits(limits).unwrap();
        let broker = Self {
            group: Group::with_config(terms),
            upstream: loops.connect(upstream, Upstream::default).unwrap(),
            evicted: Arc::default(),
            faults: Arc::default(),
        };
        let shared = broker.clone();
        let session = move || Session {
            broker: shared.clone(),
            name: String::new(),
            delivery: Delivery::AtOnce,
            backlog: None,
            unacknowledged: 0,
        };
        // Or the kernel would hide megabytes of lag.
        let options = SocketOptions::default().send_buffer(64 << 10);
        let listener = loops.listen(Listen::new("127.0.0.1:0").options(options), session).unwrap();
        (broker, listener.address().to_string())
    }

    fn fault(&self, fault: String) {
        eprintln!("{fault}");
        self.faults.lock().unwrap().push(fault);
    }
}

enum Request {
    Ask(Line, Reply<Line>),
    Publish(Line),
    Subscribe(Addr<Line>),
}

#[derive(Default)]
struct Upstream {
    asks: VecDeque<Reply<Line>>,
    subscribers: Vec<Addr<Line>>,
}

impl Connection for Upstream {
    type Codec = Lines;
    type Message = Request;

    fn message(&mut self, request: Request, cx: &mut Context<Self>) {
        match request {
            Request::Ask(line, reply) => {
                self.asks.push_back(reply);
                cx.write([b"?", &*line].concat());
            }
            Request::Publish(line) => cx.write([b"!", &*line].concat()),
            Request::Subscribe(subscriber) => self.subscribers.push(subscriber),
        }
    }

    fn frame(&mut self, frame: &[u8], _: &mut Context<Self>) {
        let line = Line::from(&frame[1..]);
        match frame[0] {
            b'?' => self.asks.pop_front().unwrap().send(line),
            // A living subscriber that is refused misses the rest, and its client notices.
            _ => self.subscribers.retain(|subscriber| subscriber.send(line.clone()).is_ok()),
        }
    }
}

struct Session {
    broker: Broker,
    name: String,
    delivery: Delivery,
    backlog: Option<Backlog<Line>>,
    unacknowledged: usize,
}

impl Session {
    /// Writes the upstream's answer.
    fn ask(&self, line: Line, cx: &mut Context<Self>) {
        let request = |reply| Request::Ask(line, reply);
        cx.ask_then(&self.broker.upstream, TEST_TIMEOUT, request, Self::answer);
    }

    fn answer(&mut self, line: Outcome<Line>, cx: &mut Context<Self>) {
        match line {
            Ok(line) => cx.write(&*line),
            Err(failure) => self.broker.fault(format!("an ask failed: {failure}")),
        }
    }

    fn fill_window(&mut self, cx: &mut Context<Self>) {
        while self.unacknowledged < WINDOW
            && let Some(line) = self.backlog.as_mut().unwrap().pop()
        {
            self.unacknowledged += 1;
            cx.write(&*line);
        }
    }

    fn check<T>(&self, sent: Result<T, impl std::fmt::Display>) {
        if let Err(refused) = sent {
            self.broker.fault(format!("{} was refused: {refused}", self.name));
        }
    }
}

impl Connection for Session {
    type Codec = Lines;
    type Message = Line;

    fn started(&mut self, cx: &mut Context<Self>) {
        self.name = cx.peer_address().map(|peer| peer.to_string()).unwrap_or_default();
        self.backlog = Some(cx.backlog(Capacity::items(16, 64)).unwrap());
    }

    /// `s` subscribes, `p` publishes, `a` acknowledges and `?` asks.
    fn frame(&mut self, frame: &[u8], cx: &mut Context<Self>) {
        let number = |at: usize| usize::from(frame[at] - b'0');
        let Broker { group, upstream, .. } = &self.broker;
        match frame[0] {
            b's' => {
                self.delivery = DELIVERIES[number(2)];
                match SOURCES[number(1)] {
                    Source::Group => assert!(group.join(cx.addr())),
                    Source::Upstream => self.check(upstream.send(Request::Subscribe(cx.addr()))),
                }
                cx.write("subscribed");
            }
            b'p' => match SOURCES[number(1)] {
                Source::Group => self.check(group.publish(frame[2..].into())),
                Source::Upstream => self.check(upstream.send(Request::Publish(frame[2..].into()))),
            },
            b'a' => {
                self.unacknowledged -= 1;
                self.fill_window(cx);
            }
            _ => self.ask(frame.into(), cx),
        }
    }

    fn message(&mut self, line: Line, cx: &mut Context<Self>) {
        match self.delivery {
            Delivery::AtOnce => cx.write(&*line),
            Delivery::LookedUp => self.ask(line, cx),
            Delivery::Acknowledged => {
                let pushed = self.backlog.as_mut().unwrap().push(line.len(), line);
                self.check(pushed);
                self.fill_window(cx);
            }
        }
    }

    fn closing(&mut self, why: &Exit, _: &mut Context<Self>) {
        if matches!(why, Exit::Evicted) {
            self.broker.evicted.lock().unwrap().push(self.name.clone());
        }
    }

    fn stopped(&mut self, why: &Exit, _: &mut Context<Self>) {
        if !matches!(why, Exit::PeerClosed | Exit::Io(_) | Exit::Codec(_) | Exit::Evicted) {
            self.broker.fault(format!("{} ended: {why}", self.name));
        }
    }
}
