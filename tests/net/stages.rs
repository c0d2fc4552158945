//! Stacking stages, and changing stages and codecs mid-stream.

use std::assert_matches;
use std::io::{self, ErrorKind, Read, Write};
use std::time::Duration;

use pinloop::codec::Lines;
use pinloop::sim::{self, Peer, Sim};
use pinloop::{Below, Exit, Listen, Stage};

use crate::common::script::{On, echo, noting_exits, script};

const AT: &str = "127.0.0.1:7";

/// Applies one function to each byte inbound, and its inverse outbound.
struct Cipher(fn(u8) -> u8, fn(u8) -> u8);

const FLIP: Cipher = Cipher(|byte| byte ^ 0x55, |byte| byte ^ 0x55);
const SHIFT: Cipher = Cipher(|byte| byte.wrapping_sub(3), |byte| byte.wrapping_add(3));

impl Cipher {
    fn seal(&self, plain: impl AsRef<[u8]>) -> Vec<u8> {
        plain.as_ref().iter().copied().map(self.1).collect()
    }
}

impl Stage for Cipher {
    fn read(&mut self, below: &mut Below, buffer: &mut [u8]) -> io::Result<usize> {
        let length = below.read(buffer)?;
        buffer[..length].iter_mut().for_each(|byte| *byte = self.0(*byte));
        Ok(length)
    }

    fn write(&mut self, below: &mut Below, bytes: &[u8]) -> io::Result<usize> {
        below.write(&self.seal(bytes))
    }
}

/// Waits for one byte from the peer, which must be `!`.
struct Knock;

impl Stage for Knock {
    fn handshake(&mut self, below: &mut Below) -> io::Result<()> {
        let mut byte = [0];
        below.read_exact(&mut byte)?;
        assert_ne!(byte, *b"?", "a stage panics");
        if byte == *b"!" { Ok(()) } else { Err(ErrorKind::InvalidData.into()) }
    }
}

/// Reads ahead, and gives out a byte at a time.
#[derive(Default)]
struct Trickle(std::collections::VecDeque<u8>);

impl Stage for Trickle {
    fn read(&mut self, below: &mut Below, buffer: &mut [u8]) -> io::Result<usize> {
        if self.0.is_empty() {
            let length = below.read(buffer)?;
            self.0.extend(&buffer[..length]);
        }
        self.0.read(&mut buffer[..1])
    }

    fn take_unread(&mut self) -> Vec<u8> {
        self.0.drain(..).collect()
    }
}

fn exchange(sim: &Sim, request: impl AsRef<[u8]>) -> io::Result<Vec<u8>> {
    let mut client: Peer = sim.client(AT)?;
    client.send(request);
    client.close_write();
    client.rest()
}

#[test]
fn the_first_stage_is_next_to_the_socket() {
    for seed in sim::seeds(20) {
        let sim = Sim::new(seed);
        let listen = Listen::new(AT).stage(|| FLIP).stage(|| Knock).stage(|| SHIFT);
        sim.listen(listen, script(echo)).unwrap();
        let lines = FLIP.seal(SHIFT.seal("one\ntwo\n"));
        assert_eq!(exchange(&sim, [FLIP.seal("!"), lines.clone()].concat()).unwrap(), lines);
    }
}

#[test]
fn an_added_stage_gets_the_pipelined_bytes_and_only_later_replies() {
    for seed in sim::seeds(50) {
        let sim = Sim::new(seed);
        let server = script(|on, cx| match on {
            On::Line("slow") => {
                let job = || sim::spend(Duration::from_secs(1));
                cx.offload_then(job, |_, _, cx| cx.write("slow"));
            }
            On::Line("flip") => {
                cx.write("flip");
                cx.add_stage(FLIP);
            }
            _ => echo(on, cx),
        });
        sim.listen(AT, server).unwrap();
        let stream = [b"a\nslow\nflip\n", &FLIP.seal("b\nslow\nflip\n")[..], b"c\n"].concat();
        assert_eq!(exchange(&sim, &stream).unwrap(), stream);
    }
}

#[test]
fn a_removed_stage_passes_earlier_writes_and_gives_back_what_it_read_ahead() {
    for seed in sim::seeds(50) {
        let sim = Sim::new(seed);
        let server = script(|on, cx| {
            echo(on, cx);
            if let On::Line("plain") = on {
                cx.remove_stage::<Cipher>();
                cx.remove_stage::<Knock>();
                cx.remove_stage::<Trickle>();
            }
        });
        sim.listen(Listen::new(AT).stage(Trickle::default).stage(|| FLIP), server).unwrap();
        let stream = [&FLIP.seal("a\nplain\n")[..], b"b\nc\n"].concat();
        assert_eq!(exchange(&sim, &stream).unwrap(), stream);
    }
}

#[test]
fn a_new_codec_gets_the_bytes_that_were_buffered() {
    for seed in sim::seeds(20) {
        let sim = Sim::new(seed);
        let (server, exits) = noting_exits(|on, cx| match on {
            On::Line("strict") => *cx.codec() = Lines::with_limit(3),
            _ => echo(on, cx),
        });
        sim.listen(AT, server).unwrap();
        assert_eq!(exchange(&sim, "long\nstrict\nabc\nlong\n").unwrap(), b"long\nabc\n");
        sim.until(|| exits.count() == 1);
        assert_matches!(exits.all()[..], [Exit::Codec(_)]);
    }
}

#[test]
fn a_handshake_that_fails_panics_or_stalls_ends_only_its_connection() {
    let sim = Sim::new(1);
    let (server, exits) = noting_exits(echo);
    sim.listen(Listen::new(AT).stage(|| Knock), server).unwrap();
    assert!(exchange(&sim, "x").is_err());
    assert!(exchange(&sim, "?").is_err());
    assert!(sim.client(AT).unwrap().rest().is_err());
    assert_matches!(exits.all()[..], [Exit::Io(_), Exit::Panicked(_), Exit::TimedOut]);
    assert_eq!(sim.elapsed().as_secs(), 10);
    assert_eq!(exchange(&sim, "!hi\n").unwrap(), b"hi\n");
}

#[test]
fn a_close_waits_for_a_handshake_that_holds_back_writes() {
    for seed in sim::seeds(20) {
        let sim = Sim::new(seed);
        let (server, exits) = noting_exits(|_, cx| {
            cx.write("before");
            cx.add_stage(Knock);
            cx.write("after");
            cx.close();
        });
        sim.listen(AT, server).unwrap();
        let [mut prompt, _silent] = [(); 2].map(|()| sim.client(AT).unwrap());
        assert_eq!(prompt.line(), "before");
        sim.advance(Duration::from_secs(1));
        prompt.send("!");
        assert_eq!(prompt.rest().unwrap(), b"after\n");
        sim.until(|| exits.count() == 2);
        assert!(matches!(exits.all()[..], [Exit::Stopped, Exit::TimedOut]), "{:?}", exits.all());
    }
}
