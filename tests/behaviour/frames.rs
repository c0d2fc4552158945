//! From the bytes of a real socket to frames.

use pinloop::codec::{Codec, CodecError, LengthPrefixed, Lines, Raw};
use pinloop::{Connection, Context, Exit};
use socket2::SockRef;

use crate::common::fixtures::*;
use crate::common::{Client, TEST_TIMEOUT};

/// Lines, until the line `binary` makes it length-prefixed frames, until an empty one.
#[derive(Default)]
struct Switching {
    lines: Lines,
    binary: bool,
}

impl Codec for Switching {
    type Frame<'a> = &'a [u8];

    fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, CodecError> {
        if self.binary { LengthPrefixed::default().decode(input) } else { self.lines.decode(input) }
    }
}

struct Switcher;

impl Connection for Switcher {
    type Codec = Switching;
    type Message = !;

    fn frame(&mut self, frame: &[u8], cx: &mut Context<Self>) {
        match frame {
            b"binary" | b"" => {
                *cx.codec() = Switching { binary: !frame.is_empty(), ..Switching::default() }
            }
            _ => cx.write_bytes(&[b"<", frame, b">"].concat()),
        }
    }

    fn message(&mut self, _: !, _: &mut Context<Self>) {}

    fn closing(&mut self, why: &Exit, cx: &mut Context<Self>) {
        cx.write_bytes(why.to_string().as_bytes());
    }
}

#[test]
fn a_change_of_codec_keeps_the_bytes_already_read_wherever_the_stream_is_cut() {
    let runtime = runtime(1);
    let listener = runtime.listen(narrow(), || Switcher).unwrap();
    let mut other = Server::echo(&runtime).connect().0;
    let stream = b"one\r\nbinary\n\0\0\0\x03a\nb\0\0\0\0two\n";
    for cut in 0..stream.len() {
        let mut client = Client::connect(listener.address());
        client.send(&stream[..cut]);
        (0..3).for_each(|_| other.ping());
        client.send(&stream[cut..]);
        client.close_write();
        assert_eq!(text(&client.rest()), "<one><a\nb><two>closed by the peer");
    }
}

#[test]
fn an_oversized_frame_is_refused_as_soon_as_that_is_known() {
    let runtime = runtime(1);
    let listener = runtime.listen(narrow(), || Switcher).unwrap();
    for start in [b"binary\n\0\x10\0\x01".to_vec(), vec![b'x'; (1 << 20) + 1]] {
        let mut client = Client::connect(listener.address());
        client.send(start);
        assert_eq!(text(&client.rest()), "frame longer than the limit of 1048576 bytes");
    }
}

#[test]
fn a_frame_cut_off_by_the_end_of_the_stream_is_an_error_with_its_bytes() {
    let runtime = runtime(1);
    let (mut client, peer) = Server::echo(&runtime).connect();
    client.send("whole\nhal");
    client.close_write();
    assert_eq!(text(&client.rest()), "whole\nerror: the stream ended 3 bytes into a frame\n");
    assert!(
        matches!(peer.join(TEST_TIMEOUT), Ok(Exit::Codec(CodecError::Truncated(rest))) if *rest == *b"hal")
    );
}

#[test]
fn a_write_that_the_codec_refuses_closes_after_what_came_before() {
    let runtime = runtime(1);
    let (mut client, peer) = Server::echo(&runtime).connect();
    inside(&peer, |cx| ["good", "two\nlines"].map(|line| cx.write(line)));
    assert_eq!(
        text(&client.rest()),
        "good\nerror: cannot write a line that contains a line feed\n"
    );
}

#[test]
fn raw_bytes_pass_unchanged_in_pieces_within_the_limit() {
    struct Pipe;
    impl Connection for Pipe {
        type Codec = Raw;
        type Message = !;
        fn codec(&self) -> Raw {
            Raw::with_limit(1000)
        }
        fn frame(&mut self, bytes: &[u8], cx: &mut Context<Self>) {
            assert!((1..=1000).contains(&bytes.len()));
            cx.write(bytes);
        }
        fn message(&mut self, _: !, _: &mut Context<Self>) {}
    }

    let runtime = runtime(1);
    let mut client = Client::connect(runtime.listen(narrow(), || Pipe).unwrap().address());
    let bytes: Vec<u8> = (0..=255).cycle().take(100_000).collect();
    client.send(&bytes);
    client.close_write();
    assert!(client.rest() == bytes);
}

// A short read is taken to have emptied the socket. In these cases it has not.

#[test]
fn data_and_the_end_of_the_stream_in_one_event_are_both_seen() {
    let runtime = runtime(1);
    let server = Server::echo(&runtime);
    let registered = server.connect().0;
    let blocked = Latch::block(&runtime);
    let clients = [registered, Client::connect(server.listener.address())];
    for client in &clients {
        client.send("last\n");
        client.close_write();
    }
    blocked.open();
    assert_eq!(clients.map(|mut client| client.rest()), [b"last\n"; 2]);
}

#[test]
fn data_behind_urgent_data_is_read_with_no_new_arrival() {
    let runtime = runtime(1);
    let server = Server::echo(&runtime);
    for paused in [false, true] {
        let (mut client, peer) = server.connect();
        inside(&peer, move |cx| paused.then(|| cx.pause_reading()));
        let blocked = Latch::block(&runtime);
        client.send("before\n");
        SockRef::from(client.stream()).send_out_of_band(b"!").unwrap();
        client.send("after\n");
        blocked.open();
        until_at_rest(&runtime);
        inside(&peer, |cx| cx.resume_reading());
        assert_eq!([client.line(), client.line()], ["before", "after"]);
    }
}

#[test]
fn input_of_exactly_one_read_or_a_byte_more_is_all_delivered() {
    let runtime = runtime(1);
    let mut client = Server::echo(&runtime).connect().0;
    for length in 65_532..65_536 {
        let blocked = Latch::block(&runtime);
        client.send(numbered_lines(1, length));
        blocked.open();
        client.expect_numbered(1, length);
    }
}
