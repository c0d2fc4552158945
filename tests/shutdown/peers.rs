//! Runs a case, and simulates its clients and servers before and during the shutdown.

use std::time::Duration;

use pinloop::sim::{Peer, Sim};
use pinloop::{Limits, Marks, Report, Source};

use super::case::{Case, Reader, Request, SHUTDOWN_DEADLINE, STEP, Sink};
use super::pipeline::{Ledger, Message, SINK_ADDRESS, SharedLedger, spawn_pipeline};
use super::server::{
    LINE_BYTES, NUMBERS_PER_CLIENT, UPSTREAM_ADDRESS, format_line, get_listen_address,
    get_origin_server_address, parse_number, start_server,
};

/// The numbers of the source's items begin here, above those of every client.
const FIRST_SOURCE_ITEM: usize = 9000;

#[derive(Debug)]
pub struct Run {
    pub report: Report,
    pub shutdown_duration: Duration,
    pub ledger: Ledger,
    pub clients: Vec<Received>,
}

#[derive(Debug, Default)]
pub struct Received {
    pub text: String,
    /// Whether the stream ended with a clean EOF, once it has ended.
    pub has_clean_end: Option<bool>,
}

/// A peer that reads until the end of the stream, and then closes.
struct ReadingPeer {
    peer: Option<Peer>,
    reader: Reader,
    received: Received,
}

/// The server behind a relay.
struct OriginServer {
    client: usize,
    peer: Option<Peer>,
    period: u32,
    /// The numbers of the lines that it has yet to send, once the request has arrived.
    remaining: Option<std::ops::Range<usize>>,
}

struct Peers<'a> {
    case: &'a Case,
    ledger: SharedLedger,
    step: u32,
    clients: Vec<ReadingPeer>,
    sink: Option<ReadingPeer>,
    upstream: ReadingPeer,
    /// The upstream's unanswered requests, with the step in which each is due.
    pending_answers: Vec<(u32, usize)>,
    origin_servers: Vec<OriginServer>,
}

pub fn run_case(case: &Case) -> Run {
    let limits = Limits::default().output(Marks::bytes(2 * LINE_BYTES, 4 * LINE_BYTES));
    let builder = Sim::builder().loops(case.loop_count).limits(limits);
    let mut sim = builder.shutdown_deadline(SHUTDOWN_DEADLINE).simulate(case.seed).unwrap();
    let ledger = SharedLedger::default();
    let servers = [SINK_ADDRESS, UPSTREAM_ADDRESS].map(|address| sim.server(address).unwrap());
    let entrance = spawn_pipeline(case, &sim, &ledger);
    start_server(case, &sim, &ledger, &entrance);
    sim.settle();
    let mut peers = Peers {
        case,
        ledger: ledger.clone(),
        step: 0,
        clients: Vec::new(),
        sink: match case.sink {
            Sink::Remote(reader) => Some(ReadingPeer::new(servers[0].accept(), reader)),
            _ => None,
        },
        upstream: ReadingPeer::new(servers[1].accept(), Reader::Fast),
        pending_answers: Vec::new(),
        origin_servers: Vec::new(),
    };
    peers.connect_clients(&sim);
    sim.settle();

    Source::new().enter(|| {
        for item in FIRST_SOURCE_ITEM..FIRST_SOURCE_ITEM + case.source_item_count {
            entrance.send(Message::Item(item)).unwrap();
            ledger.lock().accepted_items.push(item);
        }
    });
    for _ in 0..case.step_count {
        peers.run_step();
        sim.advance(STEP);
    }
    // A client that leads by no step sends now, and races the shutdown.
    peers.run_step();
    sim.advance(Duration::from_micros(case.seed % 100));
    ledger.lock().is_shutting_down = true;
    let start = sim.elapsed();
    let report = sim.shutdown_while(|| peers.run_step());
    let shutdown_duration = sim.elapsed() - start;

    let mut ledger = std::mem::take(&mut *ledger.lock());
    if let Some(sink) = peers.sink.map(ReadingPeer::finish) {
        let (lines, _) = sink.text.as_bytes().as_chunks::<LINE_BYTES>();
        ledger.stored_items.extend(lines.iter().map(|line| parse_number(line)));
    }
    let clients = peers.clients.into_iter().map(ReadingPeer::finish).collect();
    Run { report, shutdown_duration, ledger, clients }
}

impl Peers<'_> {
    fn connect_clients(&mut self, sim: &Sim) {
        for (client, config) in self.case.clients.iter().enumerate() {
            let server = sim.server(get_origin_server_address(client)).unwrap();
            let peer = sim.client(get_listen_address(client)).unwrap();
            self.clients.push(ReadingPeer::new(peer, config.reader));
            if let Request::Relay(period) = config.request {
                let peer = Some(server.accept());
                self.origin_servers.push(OriginServer { client, peer, period, remaining: None });
            }
        }
    }

    fn run_step(&mut self) {
        for (index, config) in self.case.clients.iter().enumerate() {
            self.clients[index].read();
            if self.step == self.case.step_count.saturating_sub(config.lead_steps) {
                let is_streamed = matches!(config.request, Request::Export | Request::Relay(_));
                for offset in 0..if is_streamed { 1 } else { config.count } {
                    self.clients[index].send_line('q', index * NUMBERS_PER_CLIENT + offset);
                }
            }
        }
        if let Some(sink) = &mut self.sink {
            sink.read();
        }
        self.run_upstream();
        for server in &mut self.origin_servers {
            server.run_step(self.step, self.case.clients[server.client].count, &self.ledger);
        }
        self.step += 1;
    }

    fn run_upstream(&mut self) {
        self.upstream.read();
        let requests = &mut self.upstream.received.text;
        while requests.len() >= LINE_BYTES {
            let number = parse_number(requests.as_bytes());
            requests.drain(..LINE_BYTES);
            let (Request::Ask(latency) | Request::Send(latency)) =
                self.case.clients[number / NUMBERS_PER_CLIENT].request
            else {
                unreachable!("request {number} is not for the upstream");
            };
            // Pipelined requests are answered one after another.
            let position = (number % NUMBERS_PER_CLIENT) as u32;
            self.pending_answers.push((self.step + latency * (position + 1), number));
        }
        for (_, number) in self.pending_answers.extract_if(.., |(due, _)| *due <= self.step) {
            self.upstream.send_line('a', number);
        }
        if self.case.has_feed && self.step.is_multiple_of(4) {
            self.upstream.send_line('f', 0);
        }
    }
}

impl OriginServer {
    fn run_step(&mut self, step: u32, line_count: usize, ledger: &SharedLedger) {
        let Some(peer) = &mut self.peer else { return };
        // The request may arrive in pieces.
        if peer.received().ends_with(b"\n") {
            self.remaining = Some(0..line_count);
            let lines = (0..line_count).map(|number| (self.client, format_line('a', number)));
            ledger.lock().expected_lines.extend(lines);
        }
        let is_finished = match &mut self.remaining {
            None => peer.is_closed(),
            Some(remaining) if step.is_multiple_of(self.period) => match remaining.next() {
                Some(number) => {
                    peer.send(format_line('a', number) + "\n");
                    false
                }
                None => true,
            },
            Some(_) => false,
        };
        if is_finished {
            self.peer = None;
        }
    }
}

impl ReadingPeer {
    fn new(mut peer: Peer, reader: Reader) -> Self {
        peer.set_receive_buffer(4 * LINE_BYTES);
        Self { peer: Some(peer), reader, received: Received::default() }
    }

    fn send_line(&mut self, letter: char, number: usize) {
        if let Some(peer) = &mut self.peer {
            peer.send(format_line(letter, number) + "\n");
        }
    }

    fn read(&mut self) {
        let limit = match self.reader {
            Reader::Fast => usize::MAX,
            Reader::Slow => LINE_BYTES,
            Reader::Stalled => return,
        };
        let Some(peer) = &mut self.peer else { return };
        let bytes = peer.received_up_to(limit);
        self.received.text += str::from_utf8(&bytes).unwrap();
        if bytes.len() < limit && peer.is_closed() {
            self.received.has_clean_end = Some(peer.rest().is_ok());
            self.peer = None;
        }
    }

    fn finish(mut self) -> Received {
        self.reader = Reader::Fast;
        self.read();
        self.received
    }
}
