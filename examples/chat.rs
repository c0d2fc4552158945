//! Sends each line to every client, the sender too. A client that stops reading is evicted.

mod common;

use std::process::ExitCode;

use pinloop::codec::{Encoded, Lines};
use pinloop::{Connection, Context, Exit, Group};

struct Member {
    room: Group<Encoded<Lines>>,
}

impl Connection for Member {
    type Codec = Lines;
    type Message = Encoded<Lines>;

    fn started(&mut self, cx: &mut Context<Self>) {
        self.room.join(cx.addr());
    }

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        let published =
            Encoded::new(cx.codec(), line).is_ok_and(|line| self.room.publish(line).is_ok());
        if !published {
            cx.write("error: the line was not sent");
        }
    }

    fn message(&mut self, line: Encoded<Lines>, cx: &mut Context<Self>) {
        cx.write_encoded(&line);
    }

    fn closing(&mut self, why: &Exit, cx: &mut Context<Self>) {
        if !why.is_clean() {
            cx.write(format!("error: {why}"));
        }
    }
}

fn main() -> ExitCode {
    common::serve(|runtime, options: common::Options| {
        let room = Group::new();
        Ok(runtime.listen(options.listen, move || Member { room: room.clone() })?.address().clone())
    })
}
