//! `echo` over TLS. The actor is the same: only the listener differs.

mod common;
#[path = "common/identity.rs"]
mod identity;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use pinloop::codec::Lines;
use pinloop::{Connection, Context, Exit, Listen};
use pinloop_actors::tls::Tls;

struct Echo;

impl Connection for Echo {
    type Codec = Lines;
    type Message = !;

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        cx.write(line);
    }

    fn closing(&mut self, why: &Exit, cx: &mut Context<Self>) {
        if let Exit::Codec(error) = why {
            cx.write(format!("error: {error}"));
        }
    }
}

#[derive(clap::Args)]
struct Identity {
    /// The server's certificate, then the rest of its chain
    #[arg(long, value_name = "PEM")]
    cert: PathBuf,
    /// The certificate's private key
    #[arg(long, value_name = "PEM")]
    key: PathBuf,
}

fn main() -> ExitCode {
    common::serve(|runtime, options: common::Options<Identity>| {
        let config = Arc::new(identity::server_config(&options.extra.cert, &options.extra.key)?);
        let listen = Listen::new(options.listen).stage(move || Tls::server(config.clone()));
        Ok(runtime.listen(listen, || Echo)?.address().clone())
    })
}
