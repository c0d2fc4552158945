//! Overloads itself, prints the diagnosis and exits.
//!
//! One client floods `Ingest`, which passes each line to `Archive`, which blocks its loop. Another
//! asks for dumps and never reads them. The watchdog logs the callback that blocks, and the
//! runtime says who is paused and why.

mod common;

use std::io::Write;
use std::net::TcpStream;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use clap::Parser;
use pinloop::codec::Lines;
use pinloop::{Actor, Addr, Connection, Context, Runtime};
use pinloop_actors::prometheus;

struct Ingest(Addr<Vec<u8>>);

impl Connection for Ingest {
    type Codec = Lines;
    type Message = !;

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        if line == b"dump" {
            cx.write([b'x'; 64 * 1024]);
        } else if self.0.send(line.to_vec()).is_err() {
            cx.close();
        }
    }
}

struct Archive;

impl Actor for Archive {
    type Message = Vec<u8>;

    fn message(&mut self, line: Vec<u8>, _: &mut Context<Self>) {
        if line == b"sync" {
            // The mistake: this belongs in `cx.offload`.
            thread::sleep(Duration::from_secs(2));
        }
    }
}

/// Waits for the stall, then says what an operator would ask for.
fn diagnose(runtime: &Runtime) -> common::Result<()> {
    for _ in 0..200 {
        let snapshot = runtime.snapshot();
        if let Some(one) = snapshot.loops.iter().find(|one| one.blocked_for.as_secs() >= 1) {
            println!("{} has been blocked for {:.1?}", one.name, one.blocked_for);
            runtime.paused().iter().for_each(|paused| println!("{paused}"));
            println!("\n{}", prometheus::render(&snapshot));
            return Ok(());
        }
        thread::sleep(Duration::from_millis(50));
    }
    Err("no loop was blocked".into())
}

fn main() -> ExitCode {
    common::run(|| {
        let options = <common::Options>::parse();
        let mut runtime = options.builder().extra_loops("archive", 1).build()?;
        runtime.catch_signals()?;
        let archive = runtime.named("archive").ok_or("no such loops")?.spawn(|| Archive)?;
        let listener = runtime.listen(options.listen, move || Ingest(archive.clone()))?;
        println!("listening on {}", listener.address());

        let mut flooder = TcpStream::connect(listener.address())?;
        write!(flooder, "sync\n{}", "entry\n".repeat(2000))?;
        let mut hoarder = TcpStream::connect(listener.address())?;
        write!(hoarder, "{}", "dump\n".repeat(1000))?;
        diagnose(&runtime)?;

        drop((flooder, hoarder));
        runtime.shutdown()?;
        Ok(())
    })
}
