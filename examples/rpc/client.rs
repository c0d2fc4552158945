//! The client. Its connection keeps one address while it is lost and made again.

use std::collections::VecDeque;
use std::io::{self, BufRead, Write};
use std::time::{Duration, Instant};

use pinloop::codec::LengthPrefixed;
use pinloop::{Addr, Address, Connection, Context, Exit, Failure, Idle, Outcome, Reply, Runtime};
use pinloop_actors::supervise::Backoff;

use crate::common;

/// How long one request may take, with all its attempts.
const PATIENCE: Duration = Duration::from_secs(60);
/// A server that owes a response and is silent for this long is left for a new connection.
/// Its database may take 30 s.
const SILENCE: Duration = Duration::from_secs(40);

type Call = (Vec<u8>, Reply<Vec<u8>>);

#[derive(Default)]
struct Caller {
    /// These are dropped with the connection, which tells their askers.
    waiting: VecDeque<Reply<Vec<u8>>>,
}

pub fn run(runtime: &Runtime, server: &Address) -> common::Result<()> {
    let caller = runtime.connect_supervised(server, Backoff::reconnect(), Caller::default)?;
    for request in io::stdin().lock().split(b'\n') {
        let request = request?;
        // The server gives a blank frame no response.
        if !request.trim_ascii().is_empty() {
            let mut response = call(&caller, &request)
                .map_err(|failure| format!("no response from {server}: {failure}"))?;
            response.push(b'\n');
            io::stdout().write_all(&response)?;
        }
    }
    Ok(())
}

/// A request whose connection was lost may have run. Each method is safe to run twice.
fn call(caller: &Addr<Call>, request: &[u8]) -> Outcome<Vec<u8>> {
    let start = Instant::now();
    loop {
        let left = PATIENCE.checked_sub(start.elapsed()).ok_or(Failure::TimedOut)?;
        match caller.ask(left, |reply| (request.to_vec(), reply)) {
            Err(Failure::Unanswered) => {}
            outcome => return outcome,
        }
    }
}

impl Connection for Caller {
    type Codec = LengthPrefixed;
    type Message = Call;

    fn message(&mut self, (request, reply): Call, cx: &mut Context<Self>) {
        if self.waiting.is_empty() {
            cx.set_idle(Idle::Read, Some(SILENCE)).expect("it is not zero");
        }
        cx.write(request);
        self.waiting.push_back(reply);
    }

    fn frame(&mut self, response: &[u8], _: &mut Context<Self>) {
        if let Some(reply) = self.waiting.pop_front() {
            reply.send(response.to_vec());
        }
    }

    fn idle(&mut self, _: Idle, cx: &mut Context<Self>) {
        if !self.waiting.is_empty() {
            cx.abort_for("no response");
        }
    }

    fn stopped(&mut self, why: &Exit, cx: &mut Context<Self>) {
        if !cx.is_shutting_down() {
            tracing::warn!(%why, "not connected; trying again");
        }
    }
}
