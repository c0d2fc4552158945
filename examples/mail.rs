//! Times one message between two actors, on one loop and across two.

use std::error::Error;
use std::time::{Duration, Instant};

use pinloop::{Actor, Addr, Context, Loops, Runtime};

const MESSAGES: u64 = 20_000_000;
/// The most that one callback sends. If the consumer keeps up, no pause would end the callback.
const BATCH: u64 = 10_000;

/// Returns a counter to its partner, one higher.
struct Player {
    partner: Option<Addr<Rally>>,
}

enum Rally {
    Meet(Addr<Rally>),
    Ball(u64),
}

impl Actor for Player {
    type Message = Rally;

    fn message(&mut self, message: Rally, cx: &mut Context<Self>) {
        match (message, &self.partner) {
            (Rally::Meet(partner), _) => self.partner = Some(partner),
            (Rally::Ball(count @ ..MESSAGES), Some(partner)) => {
                partner.send(Rally::Ball(count + 1)).expect("the partner is alive");
            }
            _ => cx.stop(),
        }
    }
}

/// Sends counters for as long as there is room, and goes on when there is again.
struct Producer {
    to: Addr<u64>,
    next: u64,
}

impl Actor for Producer {
    type Message = ();

    fn started(&mut self, cx: &mut Context<Self>) {
        self.resumed(cx);
    }

    fn resumed(&mut self, cx: &mut Context<Self>) {
        let end = MESSAGES.min(self.next + BATCH);
        while self.next < end {
            if cx.is_paused() {
                return;
            }
            self.to.send(self.next).expect("the consumer is alive");
            self.next += 1;
        }
        if self.next < MESSAGES {
            cx.addr().send(()).expect("it is alive"); // lets the loop's other actors run first
        }
    }

    fn message(&mut self, (): (), cx: &mut Context<Self>) {
        self.resumed(cx);
    }
}

struct Consumer {
    expected: u64,
}

impl Actor for Consumer {
    type Message = u64;

    fn message(&mut self, count: u64, cx: &mut Context<Self>) {
        assert_eq!(count, self.expected);
        self.expected += 1;
        if self.expected == MESSAGES {
            cx.stop();
        }
    }
}

/// Waits for the actor that gets the last message, and prints the time for one.
fn report<M: Send + 'static>(
    name: &str,
    start: Instant,
    last: &Addr<M>,
) -> Result<(), Box<dyn Error>> {
    let exit = last.join(Duration::MAX)?;
    if !exit.is_clean() {
        return Err(exit.into());
    }
    println!("{name} ns={:.1}", start.elapsed().as_nanos() as f64 / MESSAGES as f64);
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let runtime = Runtime::builder().loops(2).build()?;
    let loops: Vec<Loops> = runtime.each().collect();

    let even = loops[0].spawn(|| Player { partner: None })?;
    let partner = Some(even.clone());
    even.send(Rally::Meet(loops[0].spawn(|| Player { partner })?))?;
    let start = Instant::now();
    even.send(Rally::Ball(0))?;
    report("local", start, &even)?;

    let consumer = loops[1].spawn(|| Consumer { expected: 0 })?;
    let (to, start) = (consumer.clone(), Instant::now());
    loops[0].spawn(|| Producer { to, next: 0 })?;
    report("cross", start, &consumer)
}
