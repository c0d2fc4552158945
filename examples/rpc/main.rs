//! A store of texts in a SQLite file, and a client for it that reconnects.
//!
//! ```text
//! cargo run --release --example rpc -- --listen 127.0.0.1:7000 --database texts.db
//! echo '{"method": "get", "key": "a"}' |
//!     cargo run --release --example rpc -- --connect 127.0.0.1:7000
//! ```
//!
//! Each frame is a four-byte big-endian length, then up to 1 MiB of JSON. Blank ones are skipped.
//! Requests may be pipelined: they take effect in order, and each gets one response, in that order.
//!
//! | Request | Response |
//! |---|---|
//! | `{"method": "put", "key": "a", "value": "b"}` | `{"result": null}`, once it is on disk |
//! | `{"method": "get", "key": "a"}` | `{"result": "b"}`, or `{"result": null}` |
//! | `{"method": "delete", "key": "a"}` | `{"result": null}`, once it is on disk |
//! | anything else, or a failure | `{"error": "the reason"}` |
//!
//! The client sends each line of its standard input as a request, and prints the response.
//! It repeats a request whose connection is lost, and gives up after a minute without a response.

#[path = "../common/mod.rs"]
mod common;

mod client;
mod server;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use pinloop::Address;

#[derive(clap::Args)]
struct Rpc {
    /// The SQLite file, which is created if it is missing
    #[arg(long, value_name = "PATH", default_value = "rpc.db")]
    database: PathBuf,
    /// Be a client of the server at this address
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["listen", "database"])]
    connect: Option<Address>,
}

fn main() -> ExitCode {
    let options = common::Options::<Rpc>::parse();
    match &options.extra.connect {
        Some(server) => common::run(|| client::run(&options.runtime()?, server)),
        None => common::serve(server::start),
    }
}
