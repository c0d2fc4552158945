//! Changing from one type of codec to another mid-stream.

use std::time::Duration;

use pinloop::Exit;
use pinloop::codec::{Codec, CodecError, Duty, Encode};

/// Decodes with `A` or with `B`, as a protocol upgrade needs. It begins with `A`.
///
/// Switch while handling a frame, and the other codec gets every byte after that frame. A write
/// names its codec with [`First`] or [`Second`], so a late reply can still use the old one.
/// Only the codec that decodes is asked for its duties and deadlines.
///
/// ```
/// use pinloop::codec::{LengthPrefixed, Lines};
/// use pinloop::{Connection, Context, Frame};
/// use pinloop_actors::codec::{Either, First, Second, Switch};
///
/// struct Upgrading;
///
/// impl Connection for Upgrading {
///     type Codec = Switch<Lines, LengthPrefixed>;
///     type Message = !;
///
///     fn frame(&mut self, frame: Frame<Self>, cx: &mut Context<Self>) {
///         match frame {
///             Either::First(b"BINARY") => cx.codec().use_second(),
///             Either::First(line) => cx.write(First(line)),
///             Either::Second(body) => cx.write(Second(body)),
///         }
///     }
/// }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Switch<A, B> {
    /// The codec that it begins with.
    pub first: A,
    /// The other one.
    pub second: B,
    on_second: bool,
}

/// A frame of a [`Switch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Either<A, B> {
    /// From its first codec.
    First(A),
    /// From its second codec.
    Second(B),
}

/// A write for the first codec of a [`Switch`].
#[derive(Clone, Copy, Debug)]
pub struct First<T>(pub T);

/// A write for the second codec of a [`Switch`].
#[derive(Clone, Copy, Debug)]
pub struct Second<T>(pub T);

impl<A, B> Switch<A, B> {
    /// Begins with `first`.
    pub fn new(first: A, second: B) -> Self {
        Self { first, second, on_second: false }
    }

    /// Decodes what follows with the first codec.
    pub fn use_first(&mut self) {
        self.on_second = false;
    }

    /// Decodes what follows with the second codec.
    pub fn use_second(&mut self) {
        self.on_second = true;
    }
}

impl<A: Codec, B: Codec> Codec for Switch<A, B> {
    type Frame<'a> = Either<A::Frame<'a>, B::Frame<'a>>;

    fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Self::Frame<'a>>, CodecError> {
        Ok(match self.on_second {
            false => self.first.decode(input)?.map(Either::First),
            true => self.second.decode(input)?.map(Either::Second),
        })
    }

    fn finish<'a>(&mut self, rest: &mut &'a [u8]) -> Result<Option<Self::Frame<'a>>, CodecError> {
        Ok(match self.on_second {
            false => self.first.finish(rest)?.map(Either::First),
            true => self.second.finish(rest)?.map(Either::Second),
        })
    }

    fn duty(&mut self) -> Option<Duty> {
        if self.on_second { self.second.duty() } else { self.first.duty() }
    }

    fn patience(&self) -> Option<Duration> {
        if self.on_second { self.second.patience() } else { self.first.patience() }
    }

    fn overdue(&mut self) -> Duty {
        if self.on_second { self.second.overdue() } else { self.first.overdue() }
    }

    fn shutting_down(&mut self) -> bool {
        if self.on_second { self.second.shutting_down() } else { self.first.shutting_down() }
    }

    fn goodbye(&mut self, why: &Exit, output: &mut Vec<u8>) {
        match self.on_second {
            false => self.first.goodbye(why, output),
            true => self.second.goodbye(why, output),
        }
    }
}

impl<A: Encode<T>, B, T> Encode<First<T>> for Switch<A, B> {
    fn encode(&mut self, First(item): First<T>, output: &mut Vec<u8>) -> Result<(), CodecError> {
        self.first.encode(item, output)
    }
}

impl<A, B: Encode<T>, T> Encode<Second<T>> for Switch<A, B> {
    fn encode(&mut self, Second(item): Second<T>, output: &mut Vec<u8>) -> Result<(), CodecError> {
        self.second.encode(item, output)
    }
}
