//! Any split of a stream into reads gives the same frames, and the same error.

use std::sync::mpsc::{self, Sender};
use std::time::Instant;

use pinloop::codec::{Codec, CodecError, DEFAULT_LIMIT, Encode, LengthPrefixed, Lines, Raw};
use pinloop::{Connection, Context, Exit, Runtime};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::common::split;
use crate::common::{Client, TEST_TIMEOUT};

/// How a stream ended.
#[derive(Debug, PartialEq)]
enum End {
    Clean,
    TooLong(usize),
    Truncated(Vec<u8>),
}

type Decoded = (Vec<Vec<u8>>, End);

impl From<&Exit> for End {
    fn from(exit: &Exit) -> Self {
        match exit {
            Exit::PeerClosed => Self::Clean,
            Exit::Codec(CodecError::TooLong { limit }) => Self::TooLong(*limit),
            Exit::Codec(CodecError::Truncated(rest)) => Self::Truncated(rest.to_vec()),
            other => panic!("unexpected: {other}"),
        }
    }
}

trait Bytes: for<'a> Codec<Frame<'a> = &'a [u8]> {}

impl<K: for<'a> Codec<Frame<'a> = &'a [u8]>> Bytes for K {}

fn decode<'a>(codec: impl Bytes, reads: impl IntoIterator<Item = &'a [u8]>) -> Decoded {
    let decoded = split::decode(codec, reads.into_iter(), |frame, _| frame.to_vec());
    (decoded.frames, End::from(&decoded.exit))
}

fn encode(mut codec: impl for<'a> Encode<&'a [u8]>, frames: &[Vec<u8>]) -> Vec<u8> {
    let mut stream = Vec::new();
    frames.iter().for_each(|frame| codec.encode(frame, &mut stream).unwrap());
    stream
}

/// What `Lines` must make of a whole stream.
fn expected_lines(stream: &[u8], limit: usize, unterminated: bool) -> Decoded {
    let mut frames = Vec::new();
    for line in stream.split_inclusive(|&byte| byte == b'\n') {
        let frame = match line {
            [frame @ .., b'\r', b'\n'] | [frame @ .., b'\n'] => frame,
            _ if unterminated => line,
            _ if line.strip_suffix(b"\r").unwrap_or(line).len() > limit => line,
            _ => return (frames, End::Truncated(line.into())),
        };
        if frame.len() > limit {
            return (frames, End::TooLong(limit));
        }
        frames.push(frame.into());
    }
    (frames, End::Clean)
}

/// Rich in line endings, and seldom UTF-8.
fn text(longest: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![1 => Just(b'\n'), 1 => Just(b'\r'), 3 => any::<u8>()], 0..longest)
}

fn read_sizes() -> impl Strategy<Value = Vec<u8>> {
    vec(1..20u8, 0..8)
}

proptest! {
    #[test]
    fn lines_match_the_model(
        stream in text(80), sizes in read_sizes(), limit in 0..20usize, unterminated: bool,
    ) {
        let lines = Lines::with_limit(limit);
        let lines = if unterminated { lines.allow_unterminated() } else { lines };
        let decoded = decode(lines, split::reads(&stream, &sizes));
        prop_assert_eq!(decoded, expected_lines(&stream, limit, unterminated));
    }

    #[test]
    fn a_written_line_is_one_line_or_is_refused(line in text(8)) {
        let mut stream = Vec::new();
        match Lines::default().encode(&line, &mut stream) {
            Ok(()) => prop_assert_eq!(decode(Lines::default(), [&stream[..]]).0.len(), 1),
            Err(_) => prop_assert!(line.contains(&b'\n')),
        }
    }

    #[test]
    fn prefixed_frames_return_up_to_the_first_that_is_too_long_or_cut_off(
        frames in vec(text(20), 0..8), sizes in read_sizes(), limit in 10..30usize, cut in 0..6usize,
    ) {
        let mut stream = encode(LengthPrefixed::default(), &frames);
        stream.truncate(stream.len().saturating_sub(cut));

        let (mut expected, mut rest) = ((Vec::new(), End::Clean), &stream[..]);
        for frame in frames {
            if rest.len() >= 4 && frame.len() > limit {
                expected.1 = End::TooLong(limit);
            } else if rest.split_off(..4 + frame.len()).is_some() {
                expected.0.push(frame);
                continue;
            } else if !rest.is_empty() {
                expected.1 = End::Truncated(rest.into());
            }
            break;
        }
        let decoded = decode(LengthPrefixed::with_limit(limit), split::reads(&stream, &sizes));
        prop_assert_eq!(decoded, expected);
    }

    #[test]
    fn raw_pieces_add_up_to_the_stream(stream in text(80), sizes in read_sizes(), limit in 0..9usize) {
        let (pieces, end) = decode(Raw::with_limit(limit), split::reads(&stream, &sizes));
        prop_assert!(pieces.iter().all(|piece| (1..=limit.max(1)).contains(&piece.len())));
        prop_assert_eq!((encode(Raw::default(), &pieces), end), (stream, End::Clean));
    }
}

#[test]
fn a_line_feed_is_found_at_any_position() {
    for at in 0..600 {
        let mut bytes = vec![b'x'; at + 1 + at % 3 * 200];
        bytes[at] = b'\n';
        assert_eq!(Lines::default().decode(&mut &bytes[..]).unwrap(), Some(&bytes[..at]));
        assert!(Lines::default().encode(&bytes, &mut Vec::new()).is_err());
    }
}

#[test]
fn a_line_of_exactly_the_limit_passes_when_a_read_ends_between_cr_and_lf() {
    let decoded = decode(Lines::with_limit(3), [&b"abc\r"[..], b"\n"]);
    assert_eq!(decoded, (vec![b"abc".into()], End::Clean));
    assert_eq!(decode(Lines::with_limit(3), [&b"abc\r"[..], b"\r\n"]).1, End::TooLong(3));
}

#[test]
fn an_oversized_frame_is_refused_as_soon_as_that_is_known() {
    let line = Lines::with_limit(70).decode(&mut &[b'x'; 71][..]).unwrap_err();
    let prefix = LengthPrefixed::with_limit(70).decode(&mut &[0, 0, 0, 71][..]).unwrap_err();
    for error in [line, prefix] {
        assert_eq!(error.to_string(), "frame longer than the limit of 70 bytes");
    }
}

/// Searching the waiting bytes again at each read would take hours.
#[test]
fn the_longest_frame_can_arrive_byte_by_byte() {
    fn check(codec: impl Bytes + Clone + for<'a> Encode<&'a [u8]>) {
        let (frames, start) = (vec![vec![b'x'; DEFAULT_LIMIT]], Instant::now());
        let stream = encode(codec.clone(), &frames);
        let reads = stream.chunks(1).inspect(|_| assert!(start.elapsed() < TEST_TIMEOUT));
        assert!(decode(codec, reads) == (frames, End::Clean));
    }
    check(Lines::default());
    check(LengthPrefixed::default());
}

/// What a connection has seen.
enum Seen {
    /// Its codec wants more, having been shown this much of the stream.
    Waiting(usize),
    Frame(Vec<u8>),
    End(End),
}

/// Lines that report, so that a client can make each write a read of its own.
#[derive(Default)]
struct Reporting {
    lines: Lines,
    taken: usize,
    seen: Option<Sender<Seen>>,
}

impl Codec for Reporting {
    type Frame<'a> = &'a [u8];

    fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, CodecError> {
        let shown = self.taken + input.len();
        let frame = self.lines.decode(input)?;
        self.taken = shown - input.len();
        if let (None, Some(seen)) = (frame, &self.seen) {
            seen.send(Seen::Waiting(shown)).unwrap();
        }
        Ok(frame)
    }

    fn finish<'a>(&mut self, rest: &mut &'a [u8]) -> Result<Option<&'a [u8]>, CodecError> {
        let frame = self.lines.finish(rest)?;
        self.taken += frame.map_or(0, <[u8]>::len);
        Ok(frame)
    }
}

struct Recorder(Lines, Sender<Seen>);

impl Connection for Recorder {
    type Codec = Reporting;
    type Message = !;

    fn codec(&self) -> Reporting {
        Reporting { lines: self.0.clone(), taken: 0, seen: Some(self.1.clone()) }
    }

    fn frame(&mut self, line: &[u8], _: &mut Context<Self>) {
        self.1.send(Seen::Frame(line.into())).unwrap();
    }

    fn message(&mut self, _: !, _: &mut Context<Self>) {}

    fn closing(&mut self, why: &Exit, _: &mut Context<Self>) {
        self.1.send(Seen::End(why.into())).unwrap();
    }
}

/// Sends each read once the last has been decoded. The stream ends only if they all have been.
fn over_a_socket<'a>(
    runtime: &Runtime,
    lines: Lines,
    mut reads: impl Iterator<Item = &'a [u8]>,
) -> Decoded {
    let (report, seen) = mpsc::channel();
    let recorder = move || Recorder(lines.clone(), report.clone());
    let listener = runtime.listen("127.0.0.1:0", recorder).unwrap();
    let client = Client::connect(listener.address().to_string());
    let mut send_next = || {
        let read = reads.next();
        read.map_or_else(|| client.close_write(), |read| client.send(read));
        read.map(<[u8]>::len)
    };
    let (mut frames, mut sent) = (Vec::new(), send_next());
    loop {
        match seen.recv_timeout(TEST_TIMEOUT).unwrap() {
            Seen::Waiting(shown) if Some(shown) == sent => sent = send_next().map(|n| shown + n),
            Seen::Waiting(_) => {}
            Seen::Frame(frame) => frames.push(frame),
            Seen::End(end) => {
                listener.close();
                return (frames, end);
            }
        }
    }
}

#[test]
fn a_connection_matches_the_model() {
    let runtime = Runtime::builder().loops(1).workers(1).build().unwrap();
    proptest!(|(stream in text(60), sizes in read_sizes(), limit in 4..30usize, unterminated: bool)| {
        let lines = Lines::with_limit(limit);
        let lines = if unterminated { lines.allow_unterminated() } else { lines };
        let decoded = over_a_socket(&runtime, lines, split::reads(&stream, &sizes));
        prop_assert_eq!(decoded, expected_lines(&stream, limit, unterminated));
    });
}

#[test]
fn a_connection_keeps_long_lines_whole_and_refuses_an_endless_one_at_the_limit() {
    let runtime = Runtime::builder().loops(1).workers(1).build().unwrap();
    let line = |length: usize| (0..length).map(|at| b'a' + (at % 23) as u8).collect();
    let frames = [DEFAULT_LIMIT, 0, 70_000, 3, 300_000].map(line).to_vec();
    let stream = encode(Lines::default(), &frames);
    let reads = stream.chunks(50_001).chain(std::iter::repeat(&[b'x'; 4096][..]));

    let mut sent = 0;
    let reads = reads.inspect(|read| sent += read.len());
    let decoded = over_a_socket(&runtime, Lines::default(), reads);
    assert!(decoded == (frames, End::TooLong(DEFAULT_LIMIT)));
    assert_eq!(sent, stream.len() + DEFAULT_LIMIT + 4096);
}
