//! `chat` with one room across every process that is given the same NATS broker.

mod common;

use std::process::ExitCode;

use bytes::Bytes;
use pinloop::codec::Lines;
use pinloop::{Connection, Context, Exit, Group, GroupConfig};
use pinloop_actors::nats::{ClusterGroup, Node};

#[derive(clap::Args)]
struct Cluster {
    /// The broker, such as nats://127.0.0.1:4222. Without it, the server runs alone
    #[arg(long, value_name = "URL")]
    nats: Option<String>,
}

#[derive(Clone)]
enum Room {
    Alone(Group<Bytes>),
    Shared(ClusterGroup<Bytes>),
}

struct Member(Room);

impl Connection for Member {
    type Codec = Lines;
    type Message = Bytes;

    fn started(&mut self, cx: &mut Context<Self>) {
        match &self.0 {
            Room::Alone(room) => room.join(cx.addr()),
            Room::Shared(room) => room.local().join(cx.addr()),
        };
    }

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        let line = Bytes::copy_from_slice(line);
        let published = match &self.0 {
            Room::Alone(room) => room.publish(line).map(drop),
            Room::Shared(room) => room.publish(line),
        };
        if let Err(refused) = published {
            cx.write(format!("error: the line was not sent: {}", refused.reason));
        }
    }

    fn message(&mut self, line: Bytes, cx: &mut Context<Self>) {
        cx.write(line);
    }

    fn lagged(&mut self, missed: u64, cx: &mut Context<Self>) {
        cx.write(format!("error: {missed} lines from another server were lost"));
    }

    fn closing(&mut self, why: &Exit, cx: &mut Context<Self>) {
        if !why.is_clean() {
            cx.write(format!("error: {why}"));
        }
    }
}

fn main() -> ExitCode {
    common::serve(|runtime, options: common::Options<Cluster>| {
        let room = match options.extra.nats {
            Some(url) => {
                let node = Node::builder(url).connect(runtime)?;
                Room::Shared(node.group("chat", GroupConfig::default())?)
            }
            None => Room::Alone(Group::new()),
        };
        Ok(runtime.listen(options.listen, move || Member(room.clone()))?.address().clone())
    })
}
