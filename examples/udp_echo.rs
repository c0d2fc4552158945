//! Returns each datagram to its sender, with a socket and an actor for each loop.

mod common;

use std::net::SocketAddr;
use std::process::ExitCode;

use pinloop::{Actor, Context, SocketOptions, UdpActor};

struct Echo;

impl Actor for Echo {
    type Message = !;

    fn message(&mut self, _: !, _: &mut Context<Self>) {}
}

impl UdpActor for Echo {
    fn datagram(&mut self, bytes: &[u8], from: SocketAddr, cx: &mut Context<Self>) {
        if let Err(error) = cx.send_to(bytes, from) {
            tracing::warn!(%from, %error, "cannot return a datagram");
        }
    }
}

fn main() -> ExitCode {
    common::serve(|runtime, options: common::Options| {
        let (_, address) =
            runtime.bind_udp_per_loop(options.listen, SocketOptions::default(), || Echo)?;
        Ok(address)
    })
}
