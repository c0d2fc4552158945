//! A TCP proxy for any protocol. Each client gets a connection of its own to the upstream.
//!
//! ```text
//! cargo run --release --example proxy -- --listen 127.0.0.1:7000 --upstream 127.0.0.1:8080
//! ```
//!
//! A slow reader slows its own sender, and a half-close is passed on. If the upstream fails or
//! cannot be reached, the reason is logged and the client is reset.

mod common;

use std::num::NonZeroU64;
use std::process::ExitCode;
use std::time::Duration;

use pinloop::Address;
use pinloop_actors::relay::Relay;

#[derive(clap::Args)]
struct Proxy {
    /// Where to send clients: HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDR")]
    upstream: Address,
    /// Reset a pair that has been silent for this long [default: 600]
    #[arg(long, value_name = "SECONDS")]
    silence: Option<NonZeroU64>,
}

fn main() -> ExitCode {
    common::serve(|runtime, options: common::Options<Proxy>| {
        let Proxy { upstream, silence } = options.extra;
        let silence = silence.map_or(Relay::DEFAULT_SILENCE, |it| Duration::from_secs(it.get()));
        let relay = move || Relay::to(&upstream).silence(silence);
        Ok(runtime.listen(options.listen, relay)?.address().clone())
    })
}
