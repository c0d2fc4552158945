//! A stream of any kind, in two words.

use std::net::{SocketAddrV4, SocketAddrV6};
use std::ops::{Deref, DerefMut};

use super::{Stream, os};

pub(crate) enum OwnedStream {
    /// An allocation would be several times its size, for each connection.
    Tcp4(os::KernelStream<SocketAddrV4>),
    Tcp6(Box<os::KernelStream<SocketAddrV6>>),
    Other(Box<Boxed>),
}

const _: () = assert!(size_of::<Option<OwnedStream>>() == 16);

pub(crate) struct Boxed(Box<dyn Stream>);

impl OwnedStream {
    pub fn boxed(stream: impl Stream + 'static) -> Self {
        Self::Other(Box::new(Boxed(Box::new(stream))))
    }
}

impl Deref for OwnedStream {
    type Target = dyn Stream;

    #[inline]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Tcp4(stream) => stream,
            Self::Tcp6(stream) => &**stream,
            Self::Other(boxed) => &*boxed.0,
        }
    }
}

impl DerefMut for OwnedStream {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Tcp4(stream) => stream,
            Self::Tcp6(stream) => &mut **stream,
            Self::Other(boxed) => &mut *boxed.0,
        }
    }
}
