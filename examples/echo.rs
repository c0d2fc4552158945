//! Returns each line. A line that is too long gets an error, then a graceful close.

mod common;

use std::process::ExitCode;

use pinloop::codec::Lines;
use pinloop::{Connection, Context, Exit};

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

fn main() -> ExitCode {
    common::serve(|runtime, options: common::Options| {
        Ok(runtime.listen(options.listen, || Echo)?.address().clone())
    })
}
