//! Sends each line through the worker pool and back. Replies keep the order of their requests.
//!
//! - `sleep N` first sleeps N milliseconds in its job, and `spin N` computes for N microseconds.
//! - `panic` panics in its job, and is answered with an error.
//! - A line that begins `now ` is answered on the loop.

mod common;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use pinloop::codec::Lines;
use pinloop::{Connection, Context, Exit, Outcome};

struct Session;

impl Connection for Session {
    type Codec = Lines;
    type Message = Outcome<Vec<u8>>;

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        if line.starts_with(b"now ") {
            return cx.write(line);
        }
        let line = line.to_vec();
        cx.offload(move || work(line));
    }

    fn message(&mut self, outcome: Self::Message, cx: &mut Context<Self>) {
        match outcome {
            Ok(line) => cx.write(line),
            Err(failure) => cx.write(format!("error: {failure}")),
        }
    }

    fn closing(&mut self, why: &Exit, cx: &mut Context<Self>) {
        if let Exit::Codec(error) = why {
            cx.write(format!("error: {error}"));
        }
    }
}

/// Runs on a worker, where it may block.
fn work(line: Vec<u8>) -> Vec<u8> {
    assert!(line != b"panic", "asked to panic");
    if let Some(millis) = line.strip_prefix(b"sleep ").and_then(number) {
        std::thread::sleep(Duration::from_millis(millis));
    } else if let Some(micros) = line.strip_prefix(b"spin ").and_then(number) {
        let start = Instant::now();
        while start.elapsed() < Duration::from_micros(micros) {}
    }
    line
}

fn number(words: &[u8]) -> Option<u64> {
    str::from_utf8(words).ok()?.split_whitespace().next()?.parse().ok()
}

fn main() -> ExitCode {
    common::serve(|runtime, options: common::Options| {
        Ok(runtime.listen(options.listen, || Session)?.address().clone())
    })
}
