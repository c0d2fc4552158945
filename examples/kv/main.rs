//! A server for a subset of Redis. Keys live in shard actors, one on each loop.
//!
//! ```text
//! cargo run --release --example kv -- --listen 127.0.0.1:6379
//! redis-cli set greeting hello ex 60
//! ```
//!
//! It speaks RESP2 and RESP3, and takes these commands, inline or as arrays, in any letter case.
//! Any other gets an error. There is no `MULTI`, so redis-py needs
//! `pipeline(transaction=False)`.
//!
//! | Runs on | Commands |
//! |---|---|
//! | the connection | `PING [text]`, `ECHO text`, `QUIT`, `HELLO [2 \| 3]`, `INFO` |
//! | the key's shard | `GET key`, `SET key value [EX s \| PX ms]`, `INCR key`, `INCRBY key n` |
//! | several shards | `MGET key...`, `DEL key...`, `DBSIZE` |
//! | the broker | `PUBLISH channel text`, `SUBSCRIBE channel...`, `UNSUBSCRIBE [channel...]` |
//! | the pool | `DEBUG SLEEP seconds`, up to 60, which holds up only its own client |
//!
//! Replies leave in the order of their commands, and whoever has seen the effect of a command
//! then sees those of the same client's earlier ones. Shards run in parallel, so reads that are
//! under way together, as in one `MGET`, are not a snapshot.
//!
//! A command may have 16 MiB and 65,536 words, or 64 KiB inline. A client may leave 32 MiB of
//! replies unread before it is paused, and is dropped if it then reads nothing for 30 s. Keys stay
//! in memory until they expire or are deleted.

#[path = "../common/mod.rs"]
mod common;

mod broker;
mod request;
mod resp;
mod session;
mod shard;

use std::process::ExitCode;

use pinloop::{Listen, Marks};
use pinloop_actors::websocket::Tunnel;

use self::broker::Broker;
use self::session::Session;
use self::shard::Shards;

#[derive(clap::Args)]
struct Extra {
    /// Serve the same bytes inside WebSocket messages
    #[arg(long)]
    websocket: bool,
}

fn main() -> ExitCode {
    common::serve(|runtime, options: common::Options<Extra>| {
        let shards = Shards::spawn(runtime)?;
        let broker = runtime.spawn(Broker::default)?;

        // Redis clients write a whole pipeline before they read any of its replies.
        let limits = runtime.limits().output(Marks::bytes(16 << 20, 32 << 20));

        let mut listen = Listen::new(options.listen);
        if options.extra.websocket {
            listen = listen.stage(Tunnel::default);
        }
        let session = move || Session::new(shards.clone(), broker.clone());
        Ok(runtime.with_limits(limits)?.listen(listen, session)?.address().clone())
    })
}
