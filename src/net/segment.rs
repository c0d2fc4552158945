//! Bytes that are passed on without being looked at, and so need not leave the kernel.

use std::{fmt, io};

use crate::codec::{Codec, CodecError, Encode, Raw};
use crate::driver::os::Pipe;

/// From this size on, moving a segment costs less than copying it.
pub(super) const LARGE: usize = 16 * 1024;

/// A codec for input that is only passed on. Its frames are [`Segment`]s, which any connection can
/// write with [`write_segment`](crate::Context::write_segment). It writes bytes as [`Raw`] does.
///
/// On Linux, bulk input from a socket with no stages stays in the kernel, and is never copied.
///
/// ```
/// use pinloop::{Connection, Context, Passthrough, Segment};
///
/// struct Mirror;
///
/// impl Connection for Mirror {
///     type Codec = Passthrough;
///     type Message = ();
///
///     fn frame(&mut self, segment: Segment, cx: &mut Context<Self>) {
///         cx.write_segment(segment);
///     }
/// }
/// ```
#[derive(Debug, Default)]
#[doc(alias("splice", "zero_copy"))]
pub struct Passthrough {
    /// What the connection has read for it, in place of input to decode.
    pub(super) next: Option<Segment>,
    /// The last read was large, so the next is likely to be.
    pub(super) is_bulk: bool,
    /// It never splices, and a large segment is the very block that the socket was read into.
    pub(super) reads_blocks: bool,
    /// The actor reads the socket itself, so an empty segment only says that input has arrived.
    pub(super) skips_read: bool,
}

/// Part of a stream, in memory or in a kernel pipe. It can be sent to any loop.
///
/// A process has at most 128 such pipes, and copies when they are all in use. So write a segment
/// or drop it soon.
pub struct Segment(Storage);

enum Storage {
    Memory(Vec<u8>),
    /// `len` includes what has been sent from the pipe.
    Kernel {
        pipe: Pipe,
        len: usize,
    },
}

impl Codec for Passthrough {
    type Frame<'a> = Segment;

    #[inline]
    fn decode(&mut self, input: &mut &[u8]) -> Result<Option<Segment>, CodecError> {
        let copy = || (!input.is_empty()).then(|| Segment::memory(std::mem::take(input).to_vec()));
        Ok(self.next.take().or_else(copy))
    }
}

impl<T: AsRef<[u8]>> Encode<T> for Passthrough {
    #[inline]
    fn encode(&mut self, bytes: T, output: &mut Vec<u8>) -> Result<(), CodecError> {
        Raw::default().encode(bytes, output)
    }
}

impl Segment {
    /// How many bytes it has.
    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Storage::Memory(bytes) => bytes.len(),
            Storage::Kernel { len, .. } => *len,
        }
    }

    /// Whether it has none. A frame always has some.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub(super) fn memory(bytes: Vec<u8>) -> Self {
        Self(Storage::Memory(bytes))
    }

    pub(super) fn kernel(pipe: Pipe) -> Self {
        Self(Storage::Kernel { len: pipe.len(), pipe })
    }

    /// `None` while it is in the kernel.
    #[inline]
    pub(super) fn bytes(&self) -> Option<&[u8]> {
        if let Storage::Memory(bytes) = &self.0 { Some(bytes) } else { None }
    }

    pub(super) fn pipe(&mut self) -> Option<&mut Pipe> {
        if let Storage::Kernel { pipe, .. } = &mut self.0 { Some(pipe) } else { None }
    }

    /// Brings it into memory. Zeros stand for what has been sent, so that positions in it hold.
    pub(super) fn load(&mut self) -> io::Result<&[u8]> {
        if let Storage::Kernel { pipe, len } = &mut self.0 {
            let mut bytes = vec![0; *len];
            pipe.empty_into(&mut bytes)?;
            self.0 = Storage::Memory(bytes);
        }
        Ok(self.bytes().unwrap_or_default())
    }

    /// Its memory, if it has any, to be used again.
    pub(super) fn into_buffer(self) -> Vec<u8> {
        if let Storage::Memory(bytes) = self.0 { bytes } else { Vec::new() }
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_kernel = self.bytes().is_none();
        f.debug_struct("Segment").field("len", &self.len()).field("in_kernel", &in_kernel).finish()
    }
}
