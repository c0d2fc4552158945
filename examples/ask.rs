//! Every connection asks one shared actor, which counts the lines and hands each back.
//! Replies keep the order of their requests. The line `count` is answered with the count.

mod common;

use std::process::ExitCode;
use std::time::Duration;

use pinloop::codec::Lines;
use pinloop::{Actor, Addr, Connection, Context, Outcome, Reply};

type Question = (Vec<u8>, Reply<Vec<u8>>);

/// State that would otherwise need a lock.
struct Counter(u64);

impl Actor for Counter {
    type Message = Question;

    fn message(&mut self, (line, reply): Question, _: &mut Context<Self>) {
        self.0 += 1;
        reply.send(if line == b"count" { self.0.to_string().into_bytes() } else { line });
    }
}

struct Session {
    counter: Addr<Question>,
}

impl Connection for Session {
    type Codec = Lines;
    type Message = Outcome<Vec<u8>>;

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        cx.ask(&self.counter, Duration::from_secs(5), |reply| (line.to_vec(), reply));
    }

    fn message(&mut self, answer: Self::Message, cx: &mut Context<Self>) {
        match answer {
            Ok(line) => cx.write(line),
            Err(failure) => cx.write(format!("error: {failure}")),
        }
    }
}

fn main() -> ExitCode {
    common::serve(|runtime, options: common::Options| {
        let counter = runtime.spawn(|| Counter(0))?;
        let session = move || Session { counter: counter.clone() };
        Ok(runtime.listen(options.listen, session)?.address().clone())
    })
}
