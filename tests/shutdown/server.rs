//! The connections. Every line is a letter and a number, and has [`LINE_BYTES`] bytes.

use std::collections::BTreeMap;
use std::time::Duration;

use pinloop::codec::Lines;
use pinloop::sim::{self, Sim};
use pinloop::{
    Actor, Addr, Connection, Context, Exit, Group, Listen, Reply, SocketOptions, StreamReply,
};

use super::case::{Case, Client, NEVER_FINISHES, Request, STEP};
use super::pipeline::{self, SharedLedger};
use crate::relay::Relay;

pub const UPSTREAM_ADDRESS: &str = "127.0.0.1:9";
pub const LINE_BYTES: usize = 6;
/// Request numbers are unique: those of a client begin at its index times this.
pub const NUMBERS_PER_CLIENT: usize = 100;
const HEARTBEAT_PERIOD: Duration = STEP.saturating_mul(7);

/// Returns a line without its line feed.
pub fn format_line(letter: char, number: usize) -> String {
    format!("{letter}{number:04}")
}

pub fn parse_number(line: &[u8]) -> usize {
    str::from_utf8(&line[1..LINE_BYTES - 1]).unwrap().parse().unwrap()
}

pub fn get_listen_address(client: usize) -> String {
    format!("127.0.0.1:{}", 20 + client)
}

/// The address of the server behind the relay of `client`.
pub fn get_origin_server_address(client: usize) -> String {
    format!("127.0.0.1:{}", 30 + client)
}

/// Starts one listener for each client.
pub fn start_server(
    case: &Case,
    sim: &Sim,
    ledger: &SharedLedger,
    entrance: &Addr<pipeline::Message>,
) {
    let feed = Group::new();
    let shared_feed = feed.clone();
    let make_upstream = || Upstream { feed: shared_feed, waiters: BTreeMap::new() };
    let upstream = sim.connect(UPSTREAM_ADDRESS, make_upstream).unwrap();
    let table = sim.spawn(|| Table).unwrap();
    for (index, &config) in case.clients.iter().enumerate() {
        let options = SocketOptions::default().send_buffer(LINE_BYTES);
        let listen = Listen::new(get_listen_address(index)).options(options);
        if let Request::Relay(_) = config.request {
            sim.listen(listen, move || Relay::to(get_origin_server_address(index))).unwrap();
            continue;
        }
        let session = Session {
            index,
            config,
            has_heartbeats: case.has_heartbeats,
            feed: feed.clone(),
            upstream: upstream.clone(),
            table: table.clone(),
            entrance: entrance.clone(),
            ledger: ledger.clone(),
        };
        sim.listen(listen, move || session.clone()).unwrap();
    }
}

enum Waiter {
    Ask(Reply<()>),
    Send(Addr<String>),
}

struct Upstream {
    feed: Group<String>,
    waiters: BTreeMap<usize, Waiter>,
}

impl Connection for Upstream {
    type Codec = Lines;
    type Message = (usize, Waiter);

    fn frame(&mut self, line: &[u8], _: &mut Context<Self>) {
        if line[0] == b'f' {
            let _ = self.feed.publish(format_line('f', 0));
            return;
        }
        let number = parse_number(line);
        match self.waiters.remove(&number).unwrap() {
            Waiter::Ask(reply) => reply.send(()),
            Waiter::Send(session) => _ = session.send(format_line('a', number)),
        }
    }

    fn message(&mut self, (number, waiter): Self::Message, cx: &mut Context<Self>) {
        self.waiters.insert(number, waiter);
        cx.write(format_line('q', number));
    }
}

struct Table;

impl Actor for Table {
    type Message = (Vec<String>, StreamReply<String>);

    fn message(&mut self, (rows, reply): Self::Message, cx: &mut Context<Self>) {
        cx.answer_from(reply, rows);
    }
}

#[derive(Clone)]
struct Session {
    index: usize,
    config: Client,
    has_heartbeats: bool,
    feed: Group<String>,
    upstream: Addr<(usize, Waiter)>,
    table: Addr<(Vec<String>, StreamReply<String>)>,
    entrance: Addr<pipeline::Message>,
    ledger: SharedLedger,
}

impl Connection for Session {
    type Codec = Lines;
    type Message = String;

    fn started(&mut self, cx: &mut Context<Self>) {
        self.ledger.lock().open_client_count += 1;
        self.feed.join(cx.addr());
        if self.has_heartbeats {
            cx.every(HEARTBEAT_PERIOD, || format_line('h', 0)).unwrap();
        }
    }

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        let number = parse_number(line);
        let line_count = if self.config.request == Request::Export { self.config.count } else { 1 };
        let lines: Vec<_> = (number..number + line_count).map(|it| format_line('a', it)).collect();
        let expected = lines.iter().map(|line| (self.index, line.clone()));
        self.ledger.lock().expected_lines.extend(expected);
        // A failed request gets no answer, so the report must count it.
        let write_answer =
            move |_: &mut Self, outcome: pinloop::Outcome<()>, cx: &mut Context<Self>| {
                if outcome.is_ok() {
                    cx.write(format_line('a', number));
                }
            };
        match self.config.request {
            Request::Put => {
                self.ledger.lock().accepted_items.push(number);
                let _ = self.entrance.send(pipeline::Message::Item(number));
                write_answer(self, Ok(()), cx);
            }
            Request::Job(duration) => cx.offload_then(move || sim::spend(duration), write_answer),
            Request::Ask(_) => {
                let make_request = |reply| (number, Waiter::Ask(reply));
                cx.ask_then(&self.upstream, NEVER_FINISHES, make_request, write_answer);
            }
            Request::Send(_) => _ = self.upstream.send((number, Waiter::Send(cx.addr()))),
            Request::Export => {
                let table = self.table.clone();
                cx.spawn(async move |session| {
                    let mut rows = table.ask_stream(4, |reply| (lines, reply))?;
                    while let Some(row) = rows.next().await? {
                        session.write(row).await?;
                    }
                    Ok(())
                });
            }
            Request::Relay(_) => unreachable!("a relay is not a `Session`"),
        }
    }

    fn message(&mut self, line: String, cx: &mut Context<Self>) {
        cx.write(line);
    }

    fn stopped(&mut self, _: &Exit, _: &mut Context<Self>) {
        self.ledger.lock().open_client_count -= 1;
    }
}
