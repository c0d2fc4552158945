//! The codecs give the same frames for any split of a stream.

use std::time::Duration;

use bytes::Bytes;
use pinloop::codec::{Codec, CodecError, Duty, Encode, Encoded, LengthPrefixed, Lines};
use pinloop::sim::{self, Sim};
use pinloop::{Connection, Context, Exit, Frame};
use pinloop_actors::codec::{Delimited, Either, First, Json, Second, Switch, Tokio};
use pinloop_actors::log::Logged;
use proptest::collection::vec;
use proptest::prelude::*;
use tokio_util::codec::{LengthDelimitedCodec, LinesCodec};

use crate::common::split;

type Decoded<T> = (Vec<T>, Option<String>);

fn decode<K: Codec, T>(
    codec: K,
    stream: &[u8],
    sizes: &[u8],
    keep: impl Fn(K::Frame<'_>) -> T,
) -> Decoded<T> {
    let decoded = split::decode(codec, split::reads(stream, sizes), |frame, _| keep(frame));
    let pinloop::Exit::Codec(error) = decoded.exit else { return (decoded.frames, None) };
    (decoded.frames, Some(format!("{error:?}")))
}

fn encode<T>(codec: &mut impl Encode<T>, items: impl IntoIterator<Item = T>) -> Vec<u8> {
    let mut stream = Vec::new();
    items.into_iter().for_each(|item| codec.encode(item, &mut stream).unwrap());
    stream
}

/// From so few letters that delimiters overlap themselves and the frames.
fn letters(length: std::ops::Range<usize>) -> impl Strategy<Value = Vec<u8>> {
    vec(b'a'..=b'c', length)
}

fn read_sizes() -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![1..8u8, any::<u8>()], 0..6)
}

fn expected_frames(mut stream: &[u8], delimiter: &[u8], limit: usize) -> Decoded<Vec<u8>> {
    let mut frames = Vec::new();
    while !stream.is_empty() {
        let may_end = |&at: &usize| stream[at..].iter().zip(delimiter).all(|(a, b)| a == b);
        let end = (0..=stream.len()).find(may_end).unwrap();
        let error = match stream[end..].strip_prefix(delimiter) {
            _ if end > limit => CodecError::TooLong { limit },
            None => CodecError::Truncated(stream.into()),
            Some(rest) => {
                frames.push(std::mem::replace(&mut stream, rest)[..end].into());
                continue;
            }
        };
        return (frames, Some(format!("{error:?}")));
    }
    (frames, None)
}

proptest! {
    #[test]
    fn delimited_frames_match_the_model(
        stream in letters(0..80), delimiter in letters(1..4), limit in 0..30usize,
        sizes in read_sizes(),
    ) {
        let codec = Delimited::new(&delimiter).unwrap().limit(limit);
        let expected = expected_frames(&stream, &delimiter, limit);
        prop_assert_eq!(&decode(codec.clone(), &stream, &sizes, |f| f.to_vec()), &expected);
        prop_assert_eq!(decode(Logged::new("", codec), &stream, &sizes, |f| f.to_vec()), expected);
    }

    #[test]
    fn a_delimited_write_is_refused_unless_it_reads_back(
        frame in letters(0..6), delimiter in letters(1..4),
    ) {
        let mut codec = Delimited::new(&delimiter).unwrap();
        let wire = [&frame[..], &delimiter].concat();
        let reads_back = codec.decode(&mut &wire[..]).unwrap() == Some(&frame);
        let written = Encoded::new(&mut codec, &frame).ok().map(|it| it.as_bytes().to_vec());
        prop_assert_eq!(written, reads_back.then_some(wire));
    }

    #[test]
    fn json_reads_back_over_any_framing(values in vec("(?s).{0,9}", 0..8), sizes in read_sizes()) {
        let mut lines = Json::<String>::default();
        let mut prefixed = Json::<String, LengthPrefixed>::default();
        let (a, b) = (encode(&mut lines, &values), encode(&mut prefixed, &values));
        prop_assert_eq!(decode(lines, &a, &sizes, |v| v.unwrap()), (values.clone(), None));
        prop_assert_eq!(decode(prefixed, &b, &sizes, |v| v.unwrap()), (values, None));
    }

    #[test]
    fn json_skips_blanks_and_goes_on_after_a_bad_frame(sizes in read_sizes()) {
        let stream = b"1\r\n\n \t\r\n{\n\"two\"\n 3 \n\n4";
        let codec = Json::<u8>::new(Lines::default().allow_unterminated());
        let expected = vec![Some(1), None, None, Some(3), Some(4)];
        prop_assert_eq!(decode(codec, stream, &sizes, |value| value.ok()), (expected, None));
    }

    #[test]
    fn tokios_length_codec_agrees_with_ours(
        frames in vec(vec(any::<u8>(), 0..700), 0..6), sizes in read_sizes(),
    ) {
        let mut theirs = Tokio::new(LengthDelimitedCodec::new());
        let stream = encode(&mut theirs, frames.iter().cloned().map(Bytes::from));
        prop_assert_eq!(&stream, &encode(&mut LengthPrefixed::default(), &frames));
        prop_assert_eq!(decode(theirs, &stream, &sizes, |frame| frame.to_vec()), (frames, None));
    }

    #[test]
    fn a_tokio_codec_with_no_limit_gets_one(
        lengths in vec(0..700usize, 0..6), limit in 1..800usize, sizes in read_sizes(),
    ) {
        let stream = encode(&mut Lines::default(), lengths.iter().map(|&n| "x".repeat(n)));
        let codec = Tokio::new(LinesCodec::new()).limit(limit);
        let fit: Vec<_> = lengths.iter().copied().take_while(|&n| n < limit).collect();
        let error = (fit != lengths).then(|| format!("{:?}", CodecError::TooLong { limit }));
        prop_assert_eq!(decode(codec, &stream, &sizes, |line| line.len()), (fit, error));
    }
}

#[test]
fn an_empty_delimiter_is_refused() {
    let error = Delimited::new("").unwrap_err();
    assert_eq!(error.to_string(), "bad configuration: a delimiter cannot be empty");
}

#[test]
fn a_tokio_codecs_errors_and_cut_frames_are_reported() {
    let (_, error) = decode(Tokio::new(LinesCodec::new()), b"\xff\n", &[], |_| ());
    assert!(error.unwrap().contains("UTF8"));
    let (_, error) = decode(Tokio::new(LengthDelimitedCodec::new()), b"\0\0\0\x09ab", &[], |_| ());
    assert_eq!(error.unwrap(), "Truncated([97, 98])");
}

/// Echoes lines from the pool and length-prefixed frames inline. `switch` changes over.
struct Switching;

impl Connection for Switching {
    type Codec = Switch<Tokio<LinesCodec>, LengthPrefixed>;
    type Message = !;

    fn frame(&mut self, frame: Frame<Self>, cx: &mut Context<Self>) {
        match frame {
            Either::First(line) => {
                if line == "switch" {
                    cx.codec().use_second();
                }
                cx.offload_then(|| line, |_, line, cx| cx.write(First(line.unwrap())));
            }
            Either::Second(body) => {
                if body == b"switch" {
                    cx.codec().use_first();
                }
                cx.write(Second(body));
            }
        }
    }

    fn message(&mut self, _: !, _: &mut Context<Self>) {}
}

#[test]
fn a_switch_keeps_the_buffered_bytes_and_late_replies_keep_their_codec() {
    let stream = b"one\nswitch\n\0\0\0\x03a\nb\0\0\0\x06switchtwo\nswitch\n\0\0\0\0";
    for seed in sim::seeds(100) {
        let sim = Sim::new(seed);
        let listener = sim.listen("127.0.0.1:0", || Switching).unwrap();
        let mut client = sim.client(listener.address()).unwrap();
        let (early, late) = stream.split_at(seed as usize % stream.len());
        client.send(early);
        sim.settle();
        client.send(late);
        client.close_write();
        assert_eq!(client.rest().unwrap(), stream);
    }
}

/// Has something to say in every way that a codec can.
#[derive(Default)]
struct Dutiful;

impl Codec for Dutiful {
    type Frame<'a> = &'a [u8];

    fn decode<'a>(&mut self, _: &mut &'a [u8]) -> Result<Option<&'a [u8]>, CodecError> {
        Ok(None)
    }

    fn duty(&mut self) -> Option<Duty> {
        Some(Duty::Close(Exit::Stopped))
    }

    fn patience(&self) -> Option<Duration> {
        Some(Duration::MAX)
    }

    fn overdue(&mut self) -> Duty {
        Duty::Push(Vec::new())
    }

    fn goodbye(&mut self, _: &Exit, output: &mut Vec<u8>) {
        output.push(0);
    }
}

#[test]
fn wrappers_pass_on_the_duties_of_the_codec_in_use() {
    let mut codec = Switch::<Lines, Json<u8, Logged<Dutiful>>>::default();
    for dutiful in [false, true] {
        let mut last = Vec::new();
        codec.goodbye(&Exit::Stopped, &mut last);
        let pings = matches!(codec.overdue(), Duty::Push(_));
        let signs = [codec.duty().is_some(), codec.patience().is_some(), pings, last == [0]];
        assert_eq!(signs, [dutiful; 4]);
        codec.use_second();
    }
}
