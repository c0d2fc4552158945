//! Limits on a connection's bytes a second.

use std::io::{self, ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use pinloop::{Below, Error, Stage};

/// After a silence, this much time's worth of bytes may pass at once.
const BURST: Duration = Duration::from_millis(100);
/// A stream that is held to its rate moves in steps of this much time's worth.
const STEP: Duration = Duration::from_millis(25);
/// Pollers keep time no finer than this.
const LEAST_WAIT: Duration = Duration::from_millis(1);

/// A stage that holds each direction of one connection to a rate. It buffers nothing: input waits
/// in the kernel, and output in the connection, under its usual marks.
///
/// ```
/// use pinloop_actors::throttle::Throttle;
///
/// let throttle = Throttle::default().inbound(100_000)?.outbound(1_000_000)?;
/// let listen = pinloop::Listen::new("127.0.0.1:0").stage(move || throttle.clone());
/// # Ok::<(), pinloop::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Throttle {
    inbound: Option<Bucket>,
    outbound: Option<Bucket>,
}

/// A token bucket.
#[derive(Clone, Debug)]
struct Bucket {
    rate: f64,
    /// The bytes that may pass, and when that was so. It begins full.
    level: Option<(f64, Instant)>,
}

impl Throttle {
    /// Reads no more than this many bytes a second.
    pub fn inbound(self, bytes_a_second: u64) -> Result<Self, Error> {
        Ok(Self { inbound: Some(Bucket::new(bytes_a_second)?), ..self })
    }

    /// Writes no more than this many bytes a second.
    pub fn outbound(self, bytes_a_second: u64) -> Result<Self, Error> {
        Ok(Self { outbound: Some(Bucket::new(bytes_a_second)?), ..self })
    }
}

impl Stage for Throttle {
    fn read(&mut self, below: &mut Below, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(bucket) = &mut self.inbound else { return below.read(buffer) };
        bucket.pass(below, buffer.len(), |below, allowed| below.read(&mut buffer[..allowed]))
    }

    fn write(&mut self, below: &mut Below, bytes: &[u8]) -> io::Result<usize> {
        let Some(bucket) = &mut self.outbound else { return below.write(bytes) };
        bucket.pass(below, bytes.len(), |below, allowed| below.write(&bytes[..allowed]))
    }
}

impl Bucket {
    fn new(rate: u64) -> Result<Self, Error> {
        match rate {
            0 => Err(Error::Config("a rate must be above zero".into())),
            _ => Ok(Self { rate: rate as f64, level: None }),
        }
    }

    /// Has `transfer` move as much of `wanted` as the rate allows.
    fn pass(
        &mut self,
        below: &mut Below,
        wanted: usize,
        transfer: impl FnOnce(&mut Below, usize) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let worth = |span: Duration| self.rate * span.as_secs_f64();
        // One more, so that a slow rate can reach a whole byte and keep the fraction beyond it.
        let (now, full) = (below.now(), worth(BURST) + 1.0);
        let level = self.level.map_or(full, |(level, then)| full.min(level + worth(now - then)));
        let least = worth(STEP).max(1.0).min(wanted as f64);
        if level < least {
            below.wake_after(Duration::from_secs_f64((least - level) / self.rate).max(LEAST_WAIT));
            return Err(ErrorKind::WouldBlock.into());
        }
        let length = transfer(below, wanted.min(level as usize))?;
        self.level = Some((level - length as f64, now));
        Ok(length)
    }
}
