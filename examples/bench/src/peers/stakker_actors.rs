//! stakker: the lower bound for mail on one loop, with no capacity limits and no threads.

use std::time::Instant;

use anyhow::Result;
use stakker::{Actor, CX, Stakker, actor_new, call, ret_nop, ret_shutdown, stop};

use crate::common::Options;
use crate::common::workload::{Measurement, measure};

pub fn send_local(_: &Options, count: u64) -> Result<Measurement> {
    let core = &mut Stakker::new(Instant::now());
    let first = actor_new!(core, PingPong, ret_nop!());
    // `count` is even, so the second actor gets the last message.
    let second = actor_new!(core, PingPong, ret_shutdown!(core));
    call!([first], PingPong::init(second.clone(), count));
    call!([second], PingPong::init(first.clone(), count));
    measure(count, || {
        call!([first], return_counter(1));
        while core.not_shutdown() {
            core.run(Instant::now(), false);
        }
        Ok(())
    })
}

struct PingPong {
    peer: Actor<PingPong>,
    count: u64,
}

impl PingPong {
    fn init(_: CX![], peer: Actor<PingPong>, count: u64) -> Option<Self> {
        Some(Self { peer, count })
    }

    fn return_counter(&mut self, cx: CX![], n: u64) {
        if n < self.count {
            call!([self.peer], return_counter(n + 1));
        } else {
            stop!(cx);
        }
    }
}
