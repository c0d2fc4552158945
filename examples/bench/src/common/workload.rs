//! The parameters and the timing of in-process rows.

use std::time::{Duration, Instant};
use std::{fmt, process, thread};

use anyhow::Result;
use nix::time::ClockId;

use super::read_resident_bytes;

pub const SENDER_COUNT: usize = 4;
/// The number of actors, tasks or timers that exist at once.
pub const BATCH_SIZE: u64 = 100;
/// Long enough that no timer or timeout fires.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// The cost of one operation.
pub struct Measurement {
    pub cpu_seconds: f64,
    pub wall_seconds: f64,
    pub resident_bytes: f64,
}

impl fmt::Display for Measurement {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {} {}", self.cpu_seconds, self.wall_seconds, self.resident_bytes)
    }
}

/// Times `work`, which does `count` operations. Memory is read before its result is dropped.
pub fn measure<T>(count: u64, work: impl FnOnce() -> Result<T>) -> Result<Measurement> {
    let resident_before = read_resident_bytes(process::id())?;
    let cpu_before = read_cpu_time()?;
    let start = Instant::now();
    let _result = work()?;
    let wall_time = start.elapsed();
    let cpu_time = read_cpu_time()? - cpu_before;
    Ok(Measurement {
        cpu_seconds: cpu_time.as_secs_f64() / count as f64,
        wall_seconds: wall_time.as_secs_f64() / count as f64,
        resident_bytes: (read_resident_bytes(process::id())? - resident_before) / count as f64,
    })
}

/// Uses the process clock, which unlike `schedstat` includes threads that have exited.
fn read_cpu_time() -> Result<Duration> {
    // The clock lags for a thread that is running, so the other threads get time to park.
    thread::sleep(Duration::from_millis(1));
    Ok(ClockId::CLOCK_PROCESS_CPUTIME_ID.now()?.into())
}

/// A sender's index, and its sequence number.
pub type Sequenced = (usize, u64);

/// Checks that each sender's messages arrive in order.
pub struct OrderChecker {
    expected: [u64; SENDER_COUNT],
    remaining: u64,
}

impl OrderChecker {
    pub fn new(count: u64) -> Self {
        Self { expected: [0; SENDER_COUNT], remaining: count }
    }

    /// Returns whether this was the last message.
    pub fn check_message(&mut self, (sender, number): Sequenced) -> bool {
        assert_eq!(number, self.expected[sender], "a message of sender {sender} is out of order");
        self.expected[sender] += 1;
        self.remaining -= 1;
        self.remaining == 0
    }
}

/// Sends `count` messages in all, from [`SENDER_COUNT`] plain threads.
pub fn send_from_threads(count: u64, send: impl Fn(Sequenced) + Sync) {
    thread::scope(|scope| {
        for sender in 0..SENDER_COUNT {
            let send = &send;
            scope.spawn(move || {
                for number in 0..count / SENDER_COUNT as u64 {
                    send((sender, number));
                }
            });
        }
    });
}
