//! Simulates the upstreams and the clients, tick by tick.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::{ErrorKind, Write};
use std::sync::Arc;

use pinloop::sim::{Faults, Peer, Server, Sim};

use super::case::{
    Activity, Burst, Case, Client, FEED_TICKS, FREEZE, HANG_UP_ASK_COUNT, KERNEL_LINES, LINE_BYTES,
    Reader, STALL, TICK,
};
use super::events::{Event, Origin, TimedEvent};
use super::server::{DOWNLOAD_ADDRESS, Gateway, LISTEN_ADDRESS, UPSTREAM_ADDRESS};

pub struct Run {
    pub events: Vec<TimedEvent>,
    /// The bytes that each client read.
    pub received: Vec<Vec<u8>>,
}

struct Peers<'a> {
    case: &'a Case,
    sim: &'a Sim,
    gateway: Arc<Gateway>,
    upstream_server: Option<Server>,
    upstream: Option<Peer>,
    feed_length: usize,
    downloads: BTreeMap<usize, Peer>,
    clients: Vec<ClientPeer>,
}

#[derive(Default)]
struct ClientPeer {
    peer: Option<Peer>,
    received: Vec<u8>,
    pending_ack_count: usize,
    /// A write has returned the error, so no read will.
    was_reset: bool,
}

/// Runs until nothing has happened for longer than every timeout but that of asks.
pub fn run_case(case: &Case) -> Run {
    let builder = Sim::builder().loops(case.loop_count).workers(1).limits(case.get_limits());
    let sim = builder.simulate(case.seed).unwrap();
    let mut faults = Faults::NONE;
    faults.short_io = 0.05;
    faults.spurious = 0.02;
    faults.creep /= 4;
    sim.set_faults(faults);
    let upstream_server = Some(sim.server(UPSTREAM_ADDRESS).unwrap());
    let download_server = sim.server(DOWNLOAD_ADDRESS).unwrap();
    let mut downloads = BTreeMap::new();
    let gateway = Gateway::start(case, &sim, |client| {
        downloads.insert(client, download_server.accept());
    });
    let mut peers = Peers {
        case,
        sim: &sim,
        gateway,
        upstream_server,
        upstream: None,
        feed_length: 0,
        downloads,
        clients: case.clients.iter().map(|_| ClientPeer::default()).collect(),
    };

    let idle_tick_limit = STALL.div_duration_f64(TICK) as u32 + 6;
    let mut end_tick = case.outage.as_ref().map_or(0, |outage| outage.end) + idle_tick_limit;
    let mut tick = 0;
    while tick < end_tick {
        let event_count = peers.gateway.get_event_count();
        peers.run_tick(tick);
        if peers.gateway.get_event_count() > event_count {
            end_tick = end_tick.max(tick + idle_tick_limit);
        }
        peers.record(Event::TickEnded);
        tick += 1;
    }
    let received = peers.clients.iter_mut().map(|client| std::mem::take(&mut client.received));
    Run { received: received.collect(), events: peers.gateway.finish() }
}

fn get_burst_size(burst: Burst, tick: u32) -> usize {
    if burst.tick == tick { burst.count } else { 0 }
}

impl Peers<'_> {
    fn record(&self, event: Event) {
        self.gateway.record_at(self.sim.elapsed(), event);
    }

    fn record_input(&self, origin: Origin, input: &str) {
        if !input.is_empty() {
            self.record(Event::InputSent { origin, frame_count: input.lines().count() });
        }
    }

    fn run_tick(&mut self, tick: u32) {
        if self.case.freeze_tick == Some(tick) {
            self.record(Event::Frozen);
            for index in 0..self.case.loop_count {
                self.sim.stall(&format!("loop-{index}"), FREEZE);
            }
            self.sim.advance(FREEZE);
        }
        self.run_upstream(tick);
        for (index, client) in self.case.clients.iter().enumerate() {
            if let Some(age) = tick.checked_sub(client.connect_tick) {
                self.run_client(index, client, age);
            }
        }
        self.sim.advance(TICK);
        self.sim.settle();
    }

    fn run_upstream(&mut self, tick: u32) {
        if self.case.outage.as_ref().is_some_and(|outage| outage.contains(&tick)) {
            self.upstream_server = None;
            if let Some(upstream) = self.upstream.take() {
                self.record(Event::UpstreamDown);
                upstream.reset();
            }
            return;
        }
        if self.upstream_server.is_none() {
            self.upstream_server = Some(self.sim.server(UPSTREAM_ADDRESS).unwrap());
            // The gateway reconnects within this tick.
            return;
        }
        if self.upstream.is_none() {
            self.upstream = self.upstream_server.as_ref().map(Server::accept);
            self.record(Event::UpstreamUp);
        }
        let upstream = self.upstream.as_mut().unwrap();
        // Each request is one line feed.
        let mut input = "answer\n".repeat(upstream.received().len());
        input += &"notification\n".repeat(get_burst_size(self.case.notifications, tick));
        let line_count = usize::from(FEED_TICKS.contains(&tick));
        for _ in 0..line_count + get_burst_size(self.case.feed_burst, tick) {
            writeln!(input, "feed {}", self.feed_length).unwrap();
            self.feed_length += 1;
        }
        if !input.is_empty() {
            upstream.send(&input);
            self.record_input(Origin::Upstream, &input);
        }
    }

    fn run_client(&mut self, index: usize, client: &Client, age: u32) {
        let mut input = String::new();
        if age == 0 {
            let mut peer = self.sim.client(LISTEN_ADDRESS).unwrap();
            // The server's send buffer holds the remaining byte.
            peer.set_receive_buffer(KERNEL_LINES * LINE_BYTES - 1);
            self.clients[index].peer = Some(peer);
            input = format!("hello {index}\n{}", if client.is_subscriber { "join\n" } else { "" });
        }
        if client.reader == Reader::Vanishes(age) || client.reader == Reader::Resets(age) {
            match (self.clients[index].peer.take(), &client.reader) {
                (Some(peer), Reader::Vanishes(_)) => peer.vanish(),
                (Some(peer), _) => peer.reset(),
                (None, _) => return,
            }
            self.record(Event::PeerLeft { client: index });
        }
        self.read_lines(index, &client.reader, age);
        let state = &mut self.clients[index];
        let Some(peer) = &mut state.peer else { return };
        let withholds =
            matches!(&client.reader, Reader::WithholdsAcks(ages) if ages.contains(&age));
        if client.backlog.is_some() && !withholds {
            input += &"ack\n".repeat(std::mem::take(&mut state.pending_ack_count));
        }
        input += &get_requests(index, client, age);
        if !input.is_empty() {
            let result = peer.write(input.as_bytes());
            state.was_reset |=
                result.is_err_and(|error| error.kind() == ErrorKind::ConnectionReset);
            if let Activity::HangsUp = client.activity {
                peer.close_write();
            }
            self.record_input(Origin::Client(index), &input);
        }
        if let Activity::Downloads(burst) = client.activity
            && burst.tick == age
        {
            let input: String = (0..burst.count).map(|index| format!("line {index}\n")).collect();
            self.downloads.get_mut(&index).unwrap().send(&input);
            self.record_input(Origin::Download(index), &input);
        }
    }

    fn read_lines(&mut self, client: usize, reader: &Reader, age: u32) {
        let state = &mut self.clients[client];
        let Some(peer) = &mut state.peer else { return };
        let line_limit = match reader {
            Reader::NeverReads => return,
            Reader::Stalls(ages) if ages.contains(&age) => return,
            Reader::Trickles(ages) if ages.contains(&age) => usize::from(age.is_multiple_of(3)),
            Reader::Slow => KERNEL_LINES / 2,
            _ => KERNEL_LINES,
        };
        let bytes = peer.received_up_to(line_limit * LINE_BYTES);
        if bytes.len() < line_limit * LINE_BYTES && peer.is_closed() {
            let is_clean = peer.rest().is_ok() && !state.was_reset;
            state.peer = None;
            let line_count = bytes.len() / LINE_BYTES;
            state.received.extend(bytes);
            self.record(Event::PeerRead { client, line_count });
            self.record(Event::PeerSawEnd { client, is_clean });
        } else if !bytes.is_empty() {
            // Replies and heartbeats bypass the window.
            let needs_ack =
                |line: &&[u8]| !line.starts_with(b"Reply") && !line.starts_with(b"Timer");
            state.pending_ack_count += bytes.chunks(LINE_BYTES).filter(needs_ack).count();
            state.received.extend(&bytes);
            self.record(Event::PeerRead { client, line_count: bytes.len() / LINE_BYTES });
        }
    }
}

/// Returns the frames that the client with `index` sends, `age` ticks after it connected.
fn get_requests(index: usize, client: &Client, age: u32) -> String {
    let format_sends = |burst, targets: [usize; 2]| {
        let targets = targets.into_iter().cycle().take(get_burst_size(burst, age));
        targets.map(|target| format!("send {target}\n")).collect()
    };
    match client.activity {
        _ if age >= FEED_TICKS.end => String::new(),
        Activity::Polls if age % 8 == 7 => "get\n".into(),
        Activity::PipelinesToUpstream(burst) => "get\n".repeat(get_burst_size(burst, age)),
        Activity::PipelinesToStore(burst) => "put\n".repeat(get_burst_size(burst, age)),
        Activity::Sends(burst, targets) => format_sends(burst, targets),
        Activity::SendsToItself(burst) => format_sends(burst, [index; 2]),
        Activity::Rejoins if age % 4 == 3 => "leave\njoin\n".into(),
        Activity::HangsUp if age == 0 => "get\n".repeat(HANG_UP_ASK_COUNT),
        Activity::SendsUnrelated(target) if age % 4 == 2 => format!("send {target}\nnoop\n"),
        _ => String::new(),
    }
}
