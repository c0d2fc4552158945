//! What the tests of HTTP and WebSocket share.

use std::io::Read;

use pinloop::codec::Codec;
use proptest::prelude::*;

use crate::common::Client;

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub head: String,
    pub body: String,
}

/// The lines of a response's head, each ended by LF alone.
pub fn head(client: &mut Client) -> String {
    let lines = std::iter::repeat_with(|| client.line().replace('\r', "\n"));
    lines.take_while(|line| line != "\n").collect()
}

pub fn response(client: &mut Client) -> Answer {
    let head = head(client);
    let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    client.0.read_exact(&mut body).unwrap();
    let status = head.strip_prefix("HTTP/1.1 ").expect(&head)[..3].parse().unwrap();
    Answer { status, head, body: String::from_utf8(body).unwrap() }
}

/// The lengths of reads, to be repeated.
pub fn sizes() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(prop_oneof![1..4_usize, 1..200_usize], 1..8)
}

/// Drives a codec as a connection would, up to the end of the stream or the first error.
pub fn decode_in_pieces<C: Codec, T>(
    mut codec: C,
    stream: &[u8],
    sizes: &[usize],
    keep: impl Fn(C::Frame<'_>) -> T,
) -> Vec<Result<T, String>> {
    let (mut frames, mut sizes) = (Vec::new(), sizes.iter().cycle());
    let (mut start, mut end) = (0, 0);
    loop {
        let mut input = &stream[start..end];
        let decoded = codec.decode(&mut input);
        let waits = matches!(decoded, Ok(None)) && input.len() == end - start;
        let ended = waits && end == stream.len();
        let decoded = if ended { codec.finish(&mut input) } else { decoded };
        start = end - input.len();
        match decoded {
            Ok(Some(frame)) => frames.push(Ok(keep(frame))),
            Ok(None) if ended => return frames,
            Ok(None) if waits => end = stream.len().min(end + sizes.next().unwrap()),
            Ok(None) => {}
            Err(error) => {
                frames.push(Err(error.to_string()));
                return frames;
            }
        }
    }
}
