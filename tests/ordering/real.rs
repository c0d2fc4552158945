//! Runs a case on real threads and sockets. Each source and each client is a thread.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;

use pinloop::SocketOptions;

use super::case::{Case, Kind, SOURCES, Step};
use super::journal::{Event, Fault, Journal, Origin};
use super::program::{self, Cause, Program};
use crate::common::{Client, wait_until};

/// Outbound connections are left to the simulator, which can tell their streams apart.
pub fn adapt(mut case: Case) -> Case {
    case.nodes
        .iter_mut()
        .filter(|node| node.kind.is_outbound())
        .for_each(|node| node.kind = Kind::Client);
    case
}

pub fn run(case: &Case) -> Vec<Event> {
    let journal = Journal::default();
    let runtime = program::builder(case, &journal).build().unwrap();
    let (program, addresses) =
        Program::start(case, &journal, &runtime, SocketOptions::default(), |_| unreachable!());
    let clients: Vec<_> = addresses.iter().map(|to| to.as_ref().map(Client::connect)).collect();
    wait_until("every node has started", || program.is_ready());

    thread::scope(|scope| {
        let program = &program;
        for source in 0..SOURCES {
            scope.spawn(move || {
                for step in &case.steps {
                    if let Step::Feed(by, count, plan) = step
                        && *by == source
                    {
                        (0..*count).for_each(|_| {
                            program.run_operations(plan, Cause::new(Origin::Source(*by)))
                        });
                    }
                }
            });
        }
        for (node, client) in clients.into_iter().enumerate() {
            scope.spawn(move || client.map(|client| run_client(program, node, client.stream())));
        }
    });
    journal.record(Event::ShuttingDown);
    let report = runtime.shutdown().unwrap();
    journal.record(Event::CopiesDropped(program.group.stats().dropped));
    journal.record(Event::ShutDown(report));
    journal.take()
}

/// The kernel's buffers hold a whole case, so it can all be sent before anything is read.
fn run_client(program: &Program, node: usize, mut stream: &TcpStream) {
    let steps = program.case.steps.iter().enumerate().flat_map(|(index, step)| match step {
        Step::Frames(to, count, _) if program.connection(*to) == Some(node) => vec![index; *count],
        _ => Vec::new(),
    });
    // A write that fails takes the socket's error, so that the read sees a clean end.
    let mut has_write_failed = false;
    for (number, index) in steps.enumerate() {
        program.journal.record(Event::ClientSent { node, stream: 0 });
        has_write_failed |= stream.write_all(format!("{number} {index}\n").as_bytes()).is_err();
    }
    program.journal.record(Event::FaultInjected { node, by: Fault::HalfClose });
    let _ = stream.shutdown(Shutdown::Write);
    let mut bytes = Vec::new();
    let clean = stream.read_to_end(&mut bytes).is_ok() && !has_write_failed;
    program.journal.record(Event::ClientRead { node, stream: 0, bytes });
    program.journal.record(Event::ClientSawEnd { node, stream: 0, clean });
}
