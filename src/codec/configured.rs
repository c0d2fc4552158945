//! A codec that has no default.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::{Codec, CodecError, Duty, Encode};
use crate::error::Exit;

const UNSET: &str = "a `Configured` codec must be made in `Connection::codec`";

/// Lets a connection use a codec that needs a key, a schema or the like, and so has no `Default`.
/// It derefs to that codec.
///
/// Make it in [`Connection::codec`](crate::Connection::codec). Without that, the connection panics.
///
/// ```
/// use pinloop::codec::{Codec, CodecError, Configured};
/// use pinloop::{Connection, Context};
///
/// /// Frames of a fixed size.
/// struct Records(usize);
///
/// impl Codec for Records {
///     type Frame<'a> = &'a [u8];
///
///     fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, CodecError> {
///         Ok(input.split_off(..self.0))
///     }
/// }
///
/// struct Reader {
///     record_size: usize,
/// }
///
/// impl Connection for Reader {
///     type Codec = Configured<Records>;
///     type Message = ();
///
///     fn codec(&self) -> Self::Codec {
///         Records(self.record_size).into()
///     }
///
///     fn frame(&mut self, record: &[u8], cx: &mut Context<Self>) {
///         assert_eq!(record.len(), cx.codec().0);
///     }
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Configured<K>(Option<K>);

impl<K> From<K> for Configured<K> {
    fn from(codec: K) -> Self {
        Self(Some(codec))
    }
}

impl<K> Default for Configured<K> {
    fn default() -> Self {
        Self(None)
    }
}

impl<K> Deref for Configured<K> {
    type Target = K;

    fn deref(&self) -> &K {
        self.0.as_ref().expect(UNSET)
    }
}

impl<K> DerefMut for Configured<K> {
    fn deref_mut(&mut self) -> &mut K {
        self.0.as_mut().expect(UNSET)
    }
}

impl<K: Codec> Codec for Configured<K> {
    type Frame<'a> = K::Frame<'a>;

    fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<K::Frame<'a>>, CodecError> {
        K::decode(self, input)
    }

    fn finish<'a>(&mut self, rest: &mut &'a [u8]) -> Result<Option<K::Frame<'a>>, CodecError> {
        K::finish(self, rest)
    }

    fn duty(&mut self) -> Option<Duty> {
        K::duty(self)
    }

    fn patience(&self) -> Option<Duration> {
        K::patience(self)
    }

    fn overdue(&mut self) -> Duty {
        K::overdue(self)
    }

    fn shutting_down(&mut self) -> bool {
        K::shutting_down(self)
    }

    fn goodbye(&mut self, why: &Exit, output: &mut Vec<u8>) {
        K::goodbye(self, why, output);
    }
}

impl<K: Encode<T>, T> Encode<T> for Configured<K> {
    fn encode(&mut self, item: T, output: &mut Vec<u8>) -> Result<(), CodecError> {
        K::encode(self, item, output)
    }
}
