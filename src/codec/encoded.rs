//! One frame for many connections.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

use super::{CodecError, Encode};
use crate::pressure::Charge;

/// A frame that the codec `K` encoded once, to be written to many connections of that codec with
/// [`Context::write_encoded`](crate::Context::write_encoded). Clones share the bytes, and so do the
/// outputs of slow peers.
///
/// ```
/// use pinloop::codec::{Encoded, Lines};
///
/// let news = Encoded::new(&mut Lines::default(), "hello")?;
/// assert_eq!(news.as_bytes(), b"hello\n");
/// # Ok::<(), pinloop::codec::CodecError>(())
/// ```
pub struct Encoded<K>(pub(crate) Arc<Payload>, PhantomData<fn() -> K>);

pub(crate) struct Payload {
    pub bytes: Vec<u8>,
    /// It counts against the memory budget once, from when an output first holds it.
    pub charge: OnceLock<Charge>,
}

impl<K> Encoded<K> {
    /// Encodes `item` with `codec`.
    pub fn new<T>(codec: &mut K, item: T) -> Result<Self, CodecError>
    where
        K: Encode<T>,
    {
        let mut bytes = Vec::new();
        codec.encode(item, &mut bytes)?;
        bytes.shrink_to_fit();
        Ok(Self(Arc::new(Payload { bytes, charge: OnceLock::new() }), PhantomData))
    }

    /// The frame as it goes on the wire.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0.bytes
    }
}

impl<K> Clone for Encoded<K> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<K> fmt::Debug for Encoded<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Encoded({})", self.as_bytes().escape_ascii())
    }
}
