//! An HTTP server that replaces itself on SIGHUP, with no failed request.
//!
//! It starts its program anew and passes on its listening socket, so no client is refused. Then
//! it stops accepting, and tells each client that it still has to connect again.

mod common;

use std::io::{self, BufRead, BufReader};
use std::os::fd::AsFd;
use std::process::{self, Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, thread};

use clap::Parser;
use pinloop::{Connection, Context, Listen, Listener};
use pinloop_actors::http::{Http, Request};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// Set for a successor, whose standard input is the listening socket.
const INHERITS: &str = "LISTEN_ON_STDIN";
/// How long idle clients are waited for.
const DRAIN: Duration = Duration::from_secs(10);

static LEAVING: AtomicBool = AtomicBool::new(false);

struct Site;

impl Connection for Site {
    type Codec = Http;
    type Message = !;

    fn frame(&mut self, request: Request, cx: &mut Context<Self>) {
        let headers: &[_] = if LEAVING.load(Relaxed) { &[("Connection", "close")] } else { &[] };
        cx.write(request.respond(200).headers(headers).text(&format!("{}\n", process::id())));
    }
}

fn main() -> ExitCode {
    common::run(|| {
        let options = <common::Options>::parse();
        let (runtime, mut signals) = (options.runtime()?, Signals::new([SIGHUP, SIGINT, SIGTERM])?);
        let listen = match env::var_os(INHERITS) {
            Some(_) => Listen::adopt(io::stdin().as_fd().try_clone_to_owned()?),
            None => Listen::new(options.listen),
        };
        let listener = runtime.listen(listen, || Site)?;
        println!("listening on {}", listener.address());

        while signals.forever().next() == Some(SIGHUP) {
            match start_successor(&listener) {
                Ok(()) => {
                    drain(&listener)?;
                    break;
                }
                Err(error) => tracing::error!(%error, "cannot restart, so this process goes on"),
            }
        }
        runtime.shutdown()?;
        Ok(())
    })
}

/// Returns once the successor listens.
fn start_successor(listener: &Listener) -> common::Result<()> {
    let mut arguments = env::args_os();
    let mut successor = Command::new(arguments.next().ok_or("this program has no name")?)
        .args(arguments)
        .env(INHERITS, "1")
        .stdin(listener.descriptor()?)
        .stdout(Stdio::piped())
        .spawn()?;
    match successor.stdout.take().and_then(|output| BufReader::new(output).lines().next()) {
        Some(_) => Ok(()),
        None => Err(format!("the successor ended with {}", successor.wait()?).into()),
    }
}

fn drain(listener: &Listener) -> common::Result<()> {
    listener.close();
    listener.join(DRAIN)?;
    LEAVING.store(true, Relaxed);
    let start = Instant::now();
    while listener.snapshot().open > 0 && start.elapsed() < DRAIN {
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
