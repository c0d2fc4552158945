//! Runs a case in the simulator.

use std::io::{ErrorKind, Write};
use std::time::Duration;

use pinloop::sim::{Peer, PollerFault, Server, Sim};
use pinloop::{SocketOptions, Source};

use super::case::{Case, Kind, SOURCES, Step};
use super::journal::{Event, Fault, Journal, Origin};
use super::program::{self, Cause, Program};

/// Longer than any planned timer, and than the 100 ms before a pause is lifted.
const QUIET_PERIOD: Duration = Duration::from_millis(250);
const SLOW_CLOCK_CREEP: Duration = Duration::from_micros(10);

/// A slow peer takes this many bytes once in this many polls of the shutdown, of up to 5 ms each.
const SLOW_READ: (usize, u32) = (16, 16);

/// The peers of all streams.
struct Clients<'a> {
    case: &'a Case,
    ends: Vec<RemotePeer>,
    /// With their nodes, and how many connections each has accepted.
    servers: Vec<(Server, usize, usize)>,
    journal: &'a Journal,
}

struct RemotePeer {
    peer: Peer,
    node: usize,
    stream: usize,
    frames_sent: usize,
    /// A write has had the error, so no read will.
    was_reset: bool,
}

pub fn run(case: &Case) -> Vec<Event> {
    let journal = Journal::default();
    let mut sim = program::builder(case, &journal).simulate(case.seed).unwrap();
    journal.record(Event::Simulated);
    let mut options = SocketOptions::default();
    options.send_buffer = Some(case.settings.buffer);
    options.receive_buffer = options.send_buffer;
    let mut clients = Clients { case, ends: Vec::new(), servers: Vec::new(), journal: &journal };
    let (program, addresses) = Program::start(case, &journal, &sim, options, |node| {
        clients.servers.push_mut((sim.server("127.0.0.1:0").unwrap(), node, 0)).0.address()
    });
    for (node, address) in addresses.into_iter().enumerate() {
        if let Some(address) = address {
            sim.settle();
            clients.add(sim.client(address).unwrap(), node, 0);
        }
        if case.nodes[node].kind.has_socket() && case.faults.resets + case.faults.half_closes > 0.0
        {
            journal.record(Event::FaultInjected { node, by: Fault::Network });
        }
    }
    sim.until(|| program.is_ready());
    sim.set_faults(case.faults);

    let sources = [(); SOURCES].map(|()| Source::new());
    for (index, step) in case.steps.iter().enumerate() {
        clients.accept();
        match *step {
            Step::Feed(by, count, ref plan) => {
                for _ in 0..count {
                    if sources[by].is_paused() {
                        clients.read_until(&sim, || !sources[by].is_paused());
                    }
                    journal.record(Event::Admitted { origin: Origin::Source(by) });
                    sources[by]
                        .enter(|| program.run_operations(plan, Cause::new(Origin::Source(by))));
                }
            }
            Step::Frames(node, ..)
            | Step::Read(node)
            | Step::HalfClose(node)
            | Step::Reset(node) => {
                if let Some(node) = program.connection(node) {
                    clients.act(node, index, step);
                }
            }
            Step::Advance(span) => sim.advance(span),
            Step::Settle => {
                sim.settle();
                journal.record(Event::Settled);
            }
            // On so slow a machine, a timer would break every run of empty polls.
            Step::BreakPollers(_)
                if case.faults.creep > SLOW_CLOCK_CREEP
                    || case.nodes.iter().any(|node| node.ticks.is_some()) =>
            {
                sim.break_pollers(PollerFault::Fails)
            }
            Step::BreakPollers(fault) => sim.break_pollers(fault),
        }
    }
    if !case.shuts_down_early {
        let mut before = 0;
        while std::mem::replace(&mut before, journal.len()) != before {
            while clients.read_all() {
                sim.settle();
            }
            sim.settle();
            clients.finish(usize::MAX, |kind| kind == Kind::Reconnecting);
            sim.advance(QUIET_PERIOD);
            clients.read_all();
        }
        let paused = sim.paused().into_iter().map(|actor| actor.name);
        let held = sources.iter().filter(|source| source.is_paused()).map(|_| "a source".into());
        journal.record(Event::Quiet { paused: paused.chain(held).collect() });
    }
    journal.record(Event::ShuttingDown);
    let mut poll_count = 0;
    let report = sim.shutdown_while(|| {
        poll_count += 1;
        clients.finish(if poll_count % SLOW_READ.1 == 0 { SLOW_READ.0 } else { 0 }, |_| true);
    });
    clients.finish(usize::MAX, |_| true);
    journal.record(Event::CopiesDropped(program.group.stats().dropped));
    journal.record(Event::ShutDown(report));
    journal.take()
}

impl Clients<'_> {
    fn add(&mut self, mut peer: Peer, node: usize, stream: usize) {
        peer.set_receive_buffer(self.case.settings.buffer);
        self.journal.record(Event::PeerAccepted { node, stream });
        self.ends.push(RemotePeer { peer, node, stream, frames_sent: 0, was_reset: false });
    }

    /// A node that has started has connected, so this does not run the simulation.
    fn accept(&mut self) {
        for at in 0..self.servers.len() {
            while let (server, node, accepted) = &mut self.servers[at]
                && *accepted < self.journal.count_starts(*node)
            {
                let (peer, node, stream) = (server.accept(), *node, *accepted);
                *accepted += 1;
                self.add(peer, node, stream);
            }
        }
    }

    fn act(&mut self, node: usize, index: usize, step: &Step) {
        let Some(at) = self.ends.iter().rposition(|end| end.node == node) else { return };
        let end = &mut self.ends[at];
        match step {
            Step::Frames(_, count, _) => {
                for _ in 0..*count {
                    let frame = format!("{} {index}\n", end.frames_sent);
                    if end.send(&frame) {
                        self.journal.record(Event::ClientSent { node, stream: end.stream });
                        end.frames_sent += 1;
                    }
                }
            }
            Step::HalfClose(_) => {
                self.journal.record(Event::FaultInjected { node, by: Fault::HalfClose });
                end.peer.close_write();
            }
            Step::Reset(_) => {
                self.journal.record(Event::FaultInjected { node, by: Fault::Network });
                self.ends.remove(at).peer.reset();
            }
            _ => drop(end.read(usize::MAX, self.journal)),
        }
    }

    fn read_all(&mut self) -> bool {
        self.accept();
        self.ends
            .iter_mut()
            .map(|end| end.read(usize::MAX, self.journal))
            .filter(|read| *read)
            .count()
            > 0
    }

    /// Reads only now and then, so that output stays full for long.
    fn read_until(&mut self, sim: &Sim, done: impl Fn() -> bool) {
        let mut next = sim.elapsed();
        sim.until(|| {
            if sim.elapsed() >= next + Duration::from_millis(2) {
                next = sim.elapsed();
                self.read_all();
            }
            done()
        });
    }

    /// Reads, and closes where the server has. A slow peer takes only `slow_read_bytes`.
    fn finish(&mut self, slow_read_bytes: usize, hangs_up: fn(Kind) -> bool) {
        self.accept();
        self.ends.retain_mut(|end| {
            let limit =
                if self.case.nodes[end.node].slow_peer { slow_read_bytes } else { usize::MAX };
            let has_more = limit == 0 || end.read(limit, self.journal) && limit < usize::MAX;
            if has_more && limit > 0 {
                end.send("\n");
            } else if !has_more && end.peer.is_closed() && hangs_up(self.case.nodes[end.node].kind)
            {
                let RemotePeer { node, stream, .. } = *end;
                self.journal.record(Event::ClientSawEnd {
                    node,
                    stream,
                    clean: end.peer.rest().is_ok() && !end.was_reset,
                });
                return false;
            }
            true
        });
    }
}

impl RemotePeer {
    fn send(&mut self, text: &str) -> bool {
        let sent = self.peer.write(text.as_bytes());
        self.was_reset |=
            sent.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionReset);
        sent.is_ok()
    }

    fn read(&mut self, limit: usize, journal: &Journal) -> bool {
        let bytes = Some(self.peer.received_up_to(limit)).filter(|bytes| !bytes.is_empty());
        let Self { node, stream, .. } = *self;
        bytes.map(|bytes| journal.record(Event::ClientRead { node, stream, bytes })).is_some()
    }
}
