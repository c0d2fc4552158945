//! Good and bad peers at once, on real sockets. Every reply is checked, the good peers must not
//! suffer for the bad, and memory and descriptors must stay flat.
//!
//! It runs for a few seconds, or for as many as `PINLOOP_SOAK_SECONDS` says.
#![cfg(target_os = "linux")]

mod broker;
mod churn;
#[path = "../common/mod.rs"]
mod common;
mod crowd;
mod heap;

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use churn::Churn;
use common::{Client, wait_until};
use crowd::Crowd;
use pinloop::Runtime;
use socket2::SockRef;

/// The most that the server and its clients may have on the heap together.
const HEAP_CEILING: usize = 48 << 20;
/// Tables keep the size of their busiest moment. A long run has far more requests than this.
const HEAP_SLACK: usize = 256 << 10;

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Closes by reset.
fn vanish(client: Client) {
    SockRef::from(client.stream()).set_linger(Some(Duration::ZERO)).unwrap();
}

#[test]
fn memory_and_descriptors_stay_flat() {
    let seconds = env::var("PINLOOP_SOAK_SECONDS").map_or(3, |text| text.parse().unwrap());
    let runtime = Runtime::builder().loops(2).workers(2).build().unwrap();
    let (churn, mut crowd) = (Churn::start(&runtime), Crowd::start(&runtime));
    let actors = || runtime.snapshot().loops.iter().map(|each| each.actors).sum::<usize>();
    let at_rest = (descriptors(), actors());
    let come_to_rest = || {
        wait_until("the round's sockets and actors are gone", || {
            (descriptors(), actors()) == at_rest
        })
    };
    let idle_heap = heap::live();

    let (start, mut rounds) = (Instant::now(), 0);
    while rounds < 2 || start.elapsed().as_secs() < seconds {
        thread::scope(|scope| {
            scope.spawn(|| churn.round());
            crowd.round();
        });
        crowd.outage(come_to_rest);
        rounds += 1;
        let peak = heap::peak();
        assert!(peak < HEAP_CEILING, "the heap reached {peak} bytes in round {rounds}");
    }

    let growth = || heap::live().saturating_sub(idle_heap);
    println!("in {rounds} rounds the heap peaked at {} bytes", heap::peak());
    wait_until("the heap is back at its idle size", || growth() < HEAP_SLACK);
    println!("and came back to {} above idle", growth());
    churn.finish(rounds);
    crowd.finish(rounds);
}
