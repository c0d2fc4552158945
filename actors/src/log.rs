//! Logging of traffic, at any depth of a pipeline.
//!
//! Events are at the `DEBUG` level with the target `pinloop_actors::log`. Each has the `label`
//! that it was given, an `id` that tells connections apart, a `length`, and the first 256 `bytes`,
//! escaped.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicU64, Ordering};

use pinloop::codec::{Codec, CodecError, Encode};
use pinloop::{Below, Stage};

const SHOWN: usize = 256;

/// A stage that logs each read and write that passes it.
///
/// ```
/// use pinloop_actors::log::Log;
///
/// let listen = pinloop::Listen::new("127.0.0.1:0").stage(|| Log::new("wire"));
/// ```
#[derive(Debug)]
pub struct Log {
    label: &'static str,
    id: u64,
}

/// A codec that logs the bytes of each frame of the codec `C`, and its errors.
///
/// ```
/// use pinloop::codec::{Codec, Lines};
/// use pinloop_actors::log::Logged;
///
/// let mut codec = Logged::new("requests", Lines::default());
/// assert_eq!(codec.decode(&mut &b"PING\n"[..])?, Some(&b"PING"[..]));
/// # Ok::<(), pinloop::codec::CodecError>(())
/// ```
#[derive(Debug)]
pub struct Logged<C> {
    /// The codec that it wraps.
    pub inner: C,
    log: Log,
}

impl Log {
    /// Logs under `label`.
    pub fn new(label: &'static str) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { label, id: NEXT.fetch_add(1, Ordering::Relaxed) }
    }

    fn bytes(&self, event: &str, bytes: &[u8]) {
        let (Self { label, id }, length) = (self, bytes.len());
        tracing::debug!(label, id, length, bytes = %bytes[..length.min(SHOWN)].escape_ascii(), "{event}");
    }

    fn refusal(&self, error: &CodecError) {
        tracing::debug!(label = self.label, id = self.id, error = error.to_string(), "refused");
    }
}

impl Stage for Log {
    fn read(&mut self, below: &mut Below, buffer: &mut [u8]) -> io::Result<usize> {
        below.read(buffer).inspect(|&length| self.bytes("read", &buffer[..length]))
    }

    fn write(&mut self, below: &mut Below, bytes: &[u8]) -> io::Result<usize> {
        below.write(bytes).inspect(|&length| self.bytes("wrote", &bytes[..length]))
    }
}

impl<C> Logged<C> {
    /// Logs the frames of `inner` under `label`. By default the label is the codec's type.
    pub fn new(label: &'static str, inner: C) -> Self {
        Self { inner, log: Log::new(label) }
    }

    fn take<'a, T>(
        &mut self,
        input: &mut &'a [u8],
        decode: impl FnOnce(&mut C, &mut &'a [u8]) -> Result<T, CodecError>,
    ) -> Result<T, CodecError> {
        let before = *input;
        let frame = decode(&mut self.inner, input).inspect_err(|error| self.log.refusal(error))?;
        if input.len() < before.len() {
            self.log.bytes("decoded", &before[..before.len() - input.len()]);
        }
        Ok(frame)
    }
}

impl<C: Default> Default for Logged<C> {
    fn default() -> Self {
        Self::new(std::any::type_name::<C>(), C::default())
    }
}

impl<C: Codec> Codec for Logged<C> {
    type Frame<'a> = C::Frame<'a>;

    fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<C::Frame<'a>>, CodecError> {
        self.take(input, C::decode)
    }

    fn finish<'a>(&mut self, rest: &mut &'a [u8]) -> Result<Option<C::Frame<'a>>, CodecError> {
        self.take(rest, C::finish)
    }

    crate::codec::forward_duties!(inner);
}

impl<C: Encode<T>, T> Encode<T> for Logged<C> {
    fn encode(&mut self, item: T, output: &mut Vec<u8>) -> Result<(), CodecError> {
        let start = output.len();
        self.inner.encode(item, output).inspect_err(|error| self.log.refusal(error))?;
        self.log.bytes("encoded", &output[start..]);
        Ok(())
    }
}
