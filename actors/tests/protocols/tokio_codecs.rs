//! `Tokio<C>` beside `FramedRead`, for decoders that do more than take from the front.

use std::io;

use bytes::{Bytes, BytesMut};
use futures_util::{FutureExt, StreamExt};
use pinloop::codec::Configured;
use pinloop::sim::Sim;
use pinloop::{Connection, Context, Exit};
use pinloop_actors::codec::Tokio;
use proptest::collection::vec;
use proptest::prelude::*;
use tokio_util::codec::{AnyDelimiterCodec, Decoder, FramedRead};

use crate::common::split;

/// Lines under a stream cipher, which it undoes in place as bytes arrive.
#[derive(Clone, Debug, Default)]
struct Cipher {
    key: u8,
    deciphered: usize,
    /// What it does at the end of the stream.
    ending: u8,
    ended: bool,
}

impl Cipher {
    fn line(&mut self, buffer: &mut BytesMut) -> Option<Vec<u8>> {
        buffer[self.deciphered..].iter_mut().for_each(|byte| *byte ^= self.key);
        let line = buffer.iter().position(|&byte| byte == b'\n').map(|at| buffer.split_to(at + 1));
        self.deciphered = buffer.len();
        line.map(Vec::from)
    }
}

impl Decoder for Cipher {
    type Item = Vec<u8>;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Vec<u8>>> {
        assert!(!self.ended, "`decode` was called after `decode_eof`");
        Ok(self.line(buffer))
    }

    fn decode_eof(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Vec<u8>>> {
        let is_first = !std::mem::replace(&mut self.ended, true);
        match self.ending {
            0 => Ok(None),
            1 => Err(io::Error::other("no goodbye")),
            2 => Ok(is_first.then(|| b"summary".into())),
            _ => Ok((!buffer.is_empty()).then(|| buffer.split_to(1).into())),
        }
    }
}

proptest! {
    #[test]
    fn it_gives_what_framed_read_gives(
        text in "([a-c]{0,12}\n){0,400}[a-c]{0,300}",
        key in 0..2_u8,
        ending in 0..4_u8,
        sizes in prop_oneof![Just(vec![]), vec(1..=255_u8, 1..6)],
    ) {
        let stream: Vec<u8> = text.bytes().map(|byte| byte ^ key).collect();
        let cipher = Cipher { key, ending, ..Cipher::default() };
        let mut framed = FramedRead::new(&stream[..], cipher.clone());
        let theirs = std::iter::from_fn(|| framed.next().now_or_never().unwrap());
        let theirs: Vec<_> = theirs.map(|frame| frame.map_err(|it| it.to_string())).collect();

        let codec = Tokio::new(cipher).limit(1000);
        let decoded = split::decode(codec, split::reads(&stream, &sizes), |frame, _| Ok(frame));
        let mut ours = decoded.frames;
        if let Exit::Codec(error) = decoded.exit {
            ours.push(Err(error.to_string()));
        }
        prop_assert_eq!(ours, theirs);
    }
}

/// Has no `Default`.
struct Splitter(AnyDelimiterCodec);

impl Decoder for Splitter {
    type Item = Bytes;
    type Error = <AnyDelimiterCodec as Decoder>::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<Bytes>, Self::Error> {
        self.0.decode(buffer)
    }
}

struct Fields<const GIVEN: bool>;

impl<const GIVEN: bool> Connection for Fields<GIVEN> {
    type Codec = Configured<Tokio<Splitter>>;
    type Message = ();

    fn codec(&self) -> Self::Codec {
        let codec = Tokio::new(Splitter(AnyDelimiterCodec::new(b"|".into(), Vec::new())));
        if GIVEN { codec.into() } else { Configured::default() }
    }

    fn frame(&mut self, field: Bytes, cx: &mut Context<Self>) {
        cx.write_bytes(&[&field[..], b"\n"].concat());
    }
}

#[test]
fn a_decoder_with_no_default_is_given_by_its_connection() {
    let sim = Sim::new(1);
    let listener = sim.listen("127.0.0.1:0", || Fields::<true>).unwrap();
    let mut client = sim.client(listener.address()).unwrap();
    client.send("a|b|");
    assert_eq!([client.line(), client.line()], ["a", "b"]);

    let forgetful = sim.connect(listener.address(), || Fields::<false>).unwrap();
    let exit = sim.join(&forgetful, std::time::Duration::from_secs(60)).unwrap();
    assert!(exit.to_string().contains("`Connection::codec`"), "{exit}");
}
