//! JSON values, one to a frame.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;

use pinloop::codec::{Codec, CodecError, Encode, Lines};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The most that a loop keeps of its buffer for encoding.
const KEPT: usize = 64 * 1024;

thread_local! {
    static TEXT: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Reads a `T` from each frame of the codec `F`, and writes anything that serde can.
///
/// A frame that is not a `T` leaves the framing intact, so it reaches the actor as an `Err` to
/// answer in its place. Blank frames are skipped.
///
/// ```
/// use pinloop::{Connection, Context, Frame};
/// use pinloop_actors::codec::Json;
///
/// struct Adder;
///
/// impl Connection for Adder {
///     type Codec = Json<Vec<f64>>;
///     type Message = !;
///
///     fn frame(&mut self, terms: Frame<Self>, cx: &mut Context<Self>) {
///         match terms {
///             Ok(terms) => cx.write(terms.iter().sum::<f64>()),
///             Err(error) => cx.write(error.to_string()),
///         }
///     }
/// }
/// ```
pub struct Json<T, F = Lines> {
    framing: F,
    value: PhantomData<fn() -> T>,
}

impl<T, F> Json<T, F> {
    /// JSON in the frames of `framing`, which sets the limit on their size.
    pub fn new(framing: F) -> Self {
        Self { framing, value: PhantomData }
    }
}

impl<T, F> Codec for Json<T, F>
where
    T: DeserializeOwned + 'static,
    F: for<'a> Codec<Frame<'a>: AsRef<[u8]>>,
{
    type Frame<'a> = Result<T, serde_json::Error>;

    fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Self::Frame<'a>>, CodecError> {
        parse_next(|| self.framing.decode(input))
    }

    fn finish<'a>(&mut self, rest: &mut &'a [u8]) -> Result<Option<Self::Frame<'a>>, CodecError> {
        parse_next(|| self.framing.finish(rest))
    }

    super::forward_duties!(framing);
}

fn parse_next<T: DeserializeOwned, B: AsRef<[u8]>>(
    mut next: impl FnMut() -> Result<Option<B>, CodecError>,
) -> Result<Option<serde_json::Result<T>>, CodecError> {
    while let Some(frame) = next()? {
        if !frame.as_ref().trim_ascii_start().is_empty() {
            return Ok(Some(serde_json::from_slice(frame.as_ref())));
        }
    }
    Ok(None)
}

impl<T, F: for<'a> Encode<&'a [u8]>, V: Serialize> Encode<V> for Json<T, F> {
    fn encode(&mut self, value: V, output: &mut Vec<u8>) -> Result<(), CodecError> {
        let mut text = TEXT.take();
        serde_json::to_writer(&mut text, &value).map_err(CodecError::invalid)?;
        self.framing.encode(&text, output)?;
        text.clear();
        text.shrink_to(KEPT);
        TEXT.set(text);
        Ok(())
    }
}

impl<T, F: Default> Default for Json<T, F> {
    fn default() -> Self {
        Self::new(F::default())
    }
}

impl<T, F: fmt::Debug> fmt::Debug for Json<T, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Json").field(&self.framing).finish()
    }
}
