//! A gateway, written as the manual advises. Each input line is a command and an optional number.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use pinloop::codec::Lines;
use pinloop::sim::Sim;
use pinloop::{
    Actor, Addr, Backlog, Connection, Context, Ended, Exit, Failure, Group, GroupConfig, Limits,
    Listen, Reply, SocketOptions, Source,
};

use super::case::{Activity, Case, KEEPALIVE, LINE_BYTES, Route, TICK, WINDOW_LINES};
use super::events::{Event, Message, Origin, TimedEvent};
use crate::common::fixtures::handler;

pub const LISTEN_ADDRESS: &str = "127.0.0.1:7";
pub const UPSTREAM_ADDRESS: &str = "127.0.0.1:9";
pub const DOWNLOAD_ADDRESS: &str = "127.0.0.1:10";

/// The state that the actors of one run share.
pub struct Gateway {
    case: Case,
    /// The `Instant` of virtual time zero.
    epoch: OnceLock<Instant>,
    events: Mutex<Vec<TimedEvent>>,
    client_group: Group<Message>,
    relay_group: Group<Message>,
    registry: Mutex<Registry>,
    /// Whether the upstream has sent to several clients, which a restart does not reset.
    has_broadcast: AtomicBool,
}

#[derive(Default)]
struct Registry {
    sessions: BTreeMap<usize, Addr<Message>>,
    subscribers: BTreeSet<usize>,
    downloads: BTreeMap<usize, Addr<()>>,
}

enum Request {
    /// With the id of its `Event::Asked`.
    Ask(usize, Reply<()>),
    NoOperation,
    /// The store begins to answer.
    Ready,
}

impl Gateway {
    /// Starts the actors. `accept_download` is called after each download has begun to connect.
    pub fn start(case: &Case, sim: &Sim, mut accept_download: impl FnMut(usize)) -> Arc<Self> {
        let limits = case.get_limits();
        let config = GroupConfig::default().grace(limits.grace).normal_speed(limits.normal_speed);
        let gateway = Arc::new(Self {
            case: case.clone(),
            epoch: OnceLock::new(),
            events: Mutex::new(Vec::with_capacity(2048)),
            client_group: Group::with_config(config.policy(case.policy)),
            relay_group: Group::with_config(config),
            registry: Mutex::default(),
            has_broadcast: AtomicBool::new(false),
        });
        let (shared, elapsed) = (gateway.clone(), sim.elapsed());
        let store = sim.spawn(move || Store { gateway: shared, elapsed, pending: None }).unwrap();
        sim.settle();
        for (client, config) in case.clients.iter().enumerate() {
            if let Activity::Downloads(_) = config.activity {
                let shared = gateway.clone();
                let make = move || Download { gateway: shared, client };
                let download = sim.connect(DOWNLOAD_ADDRESS, make).unwrap();
                gateway.registry.lock().unwrap().downloads.insert(client, download);
                accept_download(client);
            }
        }
        // A `Source` is never blocked, however small the loops' queues are.
        Source::new().enter(|| gateway.start_shared_actors(sim, store));
        sim.settle();
        gateway
    }

    fn start_shared_actors(self: &Arc<Self>, sim: &Sim, store: Addr<Request>) {
        let gateway = self.clone();
        self.relay_group.join(sim.spawn(|| Relay(gateway)).unwrap());
        for one_loop in sim.each() {
            for _ in 0..self.case.idle_member_count {
                self.client_group.join(handler(&one_loop, |_, _| {}));
            }
        }
        let gateway = self.clone();
        let notifier = sim.spawn(|| NotificationHandler(gateway)).unwrap();
        let gateway = self.clone();
        let make_upstream = move || Upstream {
            gateway: gateway.clone(),
            notifier: notifier.clone(),
            replies: VecDeque::new(),
        };
        let restart = |_: &Ended| Some(TICK);
        // Mailboxes are not modeled here, and this one does not drain during an outage.
        let loops =
            sim.with_limits(self.case.get_limits().mailbox(Limits::default().mailbox)).unwrap();
        let upstream = loops.connect_supervised(UPSTREAM_ADDRESS, restart, make_upstream).unwrap();
        let gateway = self.clone();
        let make_session = move || Session {
            gateway: gateway.clone(),
            upstream: upstream.clone(),
            store: store.clone(),
            client: usize::MAX,
            frame_count: 0,
            window: None,
        };
        // With a one-byte send buffer, the kernel's share of the output follows from the peer's reads.
        let options = SocketOptions::default().send_buffer(1).keepalive(Some(KEEPALIVE));
        sim.listen(Listen::new(LISTEN_ADDRESS).options(options), make_session).unwrap();
    }

    pub fn record_at(&self, time: Duration, event: Event) {
        self.events.lock().unwrap().push((time, event));
    }

    pub fn get_event_count(&self) -> usize {
        self.events.lock().unwrap().len()
    }

    /// Takes the events, and breaks the reference cycles between the registry and the actors.
    pub fn finish(&self) -> Vec<TimedEvent> {
        *self.registry.lock().unwrap() = Registry::default();
        std::mem::take(&mut self.events.lock().unwrap())
    }

    fn record<A: Actor>(&self, event: Event, cx: &Context<A>) {
        self.record_at(cx.now() - *self.epoch.get().unwrap(), event);
    }

    fn send<A: Actor>(&self, client: usize, message: Message, cx: &Context<A>) {
        let session = self.registry.lock().unwrap().sessions.get(&client).cloned();
        match session.map(|session| session.send(message).map_err(|refused| refused.reason)) {
            Some(Ok(())) => self.record(Event::Sent { client, message }, cx),
            None | Some(Err(Failure::Closed)) => {}
            Some(Err(failure)) => self.record(Event::Refused { failure }, cx),
        }
    }

    fn publish<A: Actor>(&self, message: Message, cx: &Context<A>) {
        if let Err(refused) = self.client_group.publish(message) {
            return self.record(Event::Refused { failure: refused.reason }, cx);
        }
        for &client in &self.registry.lock().unwrap().subscribers {
            self.record(Event::Sent { client, message }, cx);
        }
    }

    fn record_ask<A: Actor>(&self, origin: Origin, is_for_store: bool, cx: &Context<A>) -> usize {
        let id = self.get_event_count();
        self.record(Event::Asked { id, origin, is_for_store }, cx);
        id
    }
}

fn parse_command(line: &[u8]) -> (&str, usize) {
    let line = str::from_utf8(line).unwrap();
    line.split_once(' ').map_or((line, 0), |(command, number)| (command, number.parse().unwrap()))
}

/// Pads `text` so that it has `LINE_BYTES` bytes with its line feed.
fn pad_line(text: std::fmt::Arguments) -> [u8; LINE_BYTES - 1] {
    let mut line = [b' '; LINE_BYTES - 1];
    std::io::Write::write_fmt(&mut &mut line[..], text).unwrap();
    line
}

/// Holds its answers until `Case::store_ready_tick`.
struct Store {
    gateway: Arc<Gateway>,
    /// The virtual time of its spawn.
    elapsed: Duration,
    pending: Option<Vec<Reply<()>>>,
}

impl Actor for Store {
    type Message = Request;

    fn started(&mut self, cx: &mut Context<Self>) {
        self.gateway.epoch.set(cx.now() - self.elapsed).unwrap();
        self.pending = Some(Vec::new());
        cx.after(self.gateway.case.store_ready_tick * TICK + TICK / 2, Request::Ready);
    }

    fn message(&mut self, request: Request, _: &mut Context<Self>) {
        match (request, &mut self.pending) {
            (Request::Ask(_, reply), Some(pending)) => pending.push(reply),
            (Request::Ask(_, reply), None) => reply.send(()),
            (Request::NoOperation, _) => {}
            (Request::Ready, _) => {
                for reply in self.pending.take().unwrap() {
                    reply.send(());
                }
            }
        }
    }
}

struct Relay(Arc<Gateway>);

impl Actor for Relay {
    type Message = Message;

    fn message(&mut self, message: Message, cx: &mut Context<Self>) {
        self.0.publish(message, cx);
    }
}

/// Asks the upstream about each of its notifications, which makes a wait-for cycle.
struct NotificationHandler(Arc<Gateway>);

impl Actor for NotificationHandler {
    type Message = Addr<Request>;

    fn message(&mut self, upstream: Addr<Request>, cx: &mut Context<Self>) {
        let id = self.0.record_ask(Origin::Upstream, false, cx);
        let make_request = |reply| Request::Ask(id, reply);
        cx.ask_then(&upstream, self.0.case.ask_timeout, make_request, move |actor, outcome, cx| {
            actor.0.record(Event::Concluded { id, failure: outcome.err() }, cx);
        });
    }
}

struct Upstream {
    gateway: Arc<Gateway>,
    notifier: Addr<Addr<Request>>,
    replies: VecDeque<Reply<()>>,
}

impl Upstream {
    fn route_feed(&self, sequence: usize, cx: &Context<Self>) {
        let gateway = &self.gateway;
        let message = Message { origin: Origin::Upstream, sequence, is_shared: true };
        match gateway.case.route {
            Route::Group => gateway.publish(message, cx),
            Route::Relayed => assert_eq!(gateway.relay_group.publish(message).ok(), Some(1)),
            Route::Declared => {
                let client = gateway.case.clients.iter().rposition(|client| client.is_subscriber);
                gateway.send(client.unwrap(), message, cx);
            }
            Route::ManualBroadcast => {
                // The first recipient of the first broadcast gets a direct send.
                let subscribers = gateway.registry.lock().unwrap().subscribers.clone();
                for client in subscribers.into_iter().rev() {
                    let is_shared = gateway.has_broadcast.swap(true, Relaxed);
                    gateway.send(client, Message { is_shared, ..message }, cx);
                }
            }
        }
    }
}

impl Connection for Upstream {
    type Codec = Lines;
    type Message = Request;

    fn started(&mut self, cx: &mut Context<Self>) {
        if self.gateway.case.route == Route::Declared {
            cx.declare_shared();
        }
    }

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        self.gateway.record(Event::FrameHandled { origin: Origin::Upstream }, cx);
        match parse_command(line) {
            ("answer", _) => self.replies.pop_front().unwrap().send(()),
            ("notification", _) => self.notifier.send(cx.addr()).unwrap(),
            (_, sequence) => self.route_feed(sequence, cx),
        }
    }

    fn message(&mut self, request: Request, cx: &mut Context<Self>) {
        if let Request::Ask(id, reply) = request {
            self.gateway.record(Event::Forwarded { id }, cx);
            self.replies.push_back(reply);
            cx.write("");
        }
    }

    fn stopped(&mut self, exit: &Exit, cx: &mut Context<Self>) {
        self.gateway.record(Event::UpstreamStopped { exit: exit.clone() }, cx);
    }
}

/// An upstream that serves one client. It ignores its messages.
struct Download {
    gateway: Arc<Gateway>,
    client: usize,
}

impl Connection for Download {
    type Codec = Lines;
    type Message = ();

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        let origin = Origin::Download(self.client);
        self.gateway.record(Event::FrameHandled { origin }, cx);
        let message = Message { origin, sequence: parse_command(line).1, is_shared: false };
        self.gateway.send(self.client, message, cx);
    }
}

struct Session {
    gateway: Arc<Gateway>,
    upstream: Addr<Request>,
    store: Addr<Request>,
    client: usize,
    frame_count: usize,
    window: Option<Window>,
}

struct Window {
    backlog: Backlog<Message>,
    item_weight: usize,
    credit: usize,
}

impl Session {
    fn register(&mut self, cx: &mut Context<Self>) {
        let (client, case) = (self.client, &self.gateway.case);
        self.window = case.clients[client].backlog.map(|unit| {
            let (capacity, item_weight) = unit.get_capacity_and_weight();
            Window { backlog: cx.backlog(capacity).unwrap(), item_weight, credit: WINDOW_LINES }
        });
        let mut registry = self.gateway.registry.lock().unwrap();
        registry.sessions.insert(client, cx.addr());
        if let Some(download) = registry.downloads.get(&client) {
            download.send(()).unwrap();
        }
        for sequence in (0..3).filter(|_| case.has_heartbeats) {
            let heartbeat = Message { origin: Origin::Timer(client), sequence, is_shared: false };
            cx.after(TICK / 2 + 7 * sequence as u32 * TICK, heartbeat);
        }
    }

    fn ask(&mut self, is_for_store: bool, cx: &mut Context<Self>) {
        let (client, sequence) = (self.client, self.frame_count);
        let origin = Origin::Client(client);
        let id = self.gateway.record_ask(origin, is_for_store, cx);
        let (receiver, timeout) = match is_for_store {
            true => (&self.store, Duration::from_secs(60)),
            false => (&self.upstream, self.gateway.case.ask_timeout),
        };
        let make_request = |reply| Request::Ask(id, reply);
        cx.ask_then(receiver, timeout, make_request, move |session, outcome, cx| {
            cx.write(pad_line(format_args!("Reply {sequence} {outcome:?}")));
            session.gateway.record(Event::Concluded { id, failure: outcome.err() }, cx);
            session.gateway.record(Event::Written { client, origin, is_shared: false }, cx);
        });
    }

    /// `origin` and `is_shared` describe the current callback, which is not always that of `message`.
    fn write(&self, message: Message, origin: Origin, is_shared: bool, cx: &mut Context<Self>) {
        self.gateway.record(Event::Written { client: self.client, origin, is_shared }, cx);
        cx.push(pad_line(format_args!("{:?} {}", message.origin, message.sequence)));
    }

    fn drain_backlog(&mut self, origin: Origin, is_shared: bool, cx: &mut Context<Self>) {
        while let Some(window) = self.window.as_mut().filter(|window| window.credit > 0)
            && let Some(message) = window.backlog.pop()
        {
            window.credit -= 1;
            self.gateway.record(Event::BacklogPopped { client: self.client }, cx);
            self.write(message, origin, is_shared, cx);
        }
    }
}

impl Connection for Session {
    type Codec = Lines;
    type Message = Message;

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        let (command, number) = parse_command(line);
        if command == "hello" {
            self.client = number;
        }
        let origin = Origin::Client(self.client);
        self.gateway.record(Event::FrameHandled { origin }, cx);
        // Acknowledgements are left out, since their position among the frames depends on timing.
        self.frame_count += usize::from(command != "ack");
        match command {
            "hello" => self.register(cx),
            "join" => {
                self.gateway.client_group.join(cx.addr());
                self.gateway.registry.lock().unwrap().subscribers.insert(self.client);
            }
            "leave" => {
                self.gateway.client_group.leave(&cx.addr());
                self.gateway.registry.lock().unwrap().subscribers.remove(&self.client);
            }
            "ack" => {
                self.window.as_mut().unwrap().credit += 1;
                self.drain_backlog(origin, false, cx);
            }
            "send" => {
                let message = Message { origin, sequence: self.frame_count, is_shared: false };
                self.gateway.send(number, message, cx);
            }
            "noop" => {
                self.upstream.send(Request::NoOperation).unwrap();
                self.store.send(Request::NoOperation).unwrap();
                for download in self.gateway.registry.lock().unwrap().downloads.values() {
                    download.send(()).unwrap();
                }
            }
            "get" => self.ask(false, cx),
            "put" => self.ask(true, cx),
            _ => unreachable!("unknown command {command:?}"),
        }
    }

    fn message(&mut self, message: Message, cx: &mut Context<Self>) {
        let (client, Message { origin, is_shared, .. }) = (self.client, message);
        if let Origin::Timer(_) = origin {
            return self.write(message, origin, is_shared, cx);
        }
        self.gateway.record(Event::Delivered { client, message }, cx);
        let Some(window) = &mut self.window else {
            return self.write(message, origin, is_shared, cx);
        };
        let event = match window.backlog.push(window.item_weight, message) {
            Ok(()) => Event::BacklogPushed { client, message },
            Err(refused) => Event::Refused { failure: refused.reason },
        };
        self.gateway.record(event, cx);
        self.drain_backlog(origin, is_shared, cx);
    }

    fn lagged(&mut self, missed_count: u64, cx: &mut Context<Self>) {
        self.gateway.record(Event::Lagged { client: self.client, missed_count }, cx);
    }

    fn stopped(&mut self, exit: &Exit, cx: &mut Context<Self>) {
        self.gateway.registry.lock().unwrap().subscribers.remove(&self.client);
        self.gateway.record(Event::Stopped { client: self.client, exit: exit.clone() }, cx);
    }
}
