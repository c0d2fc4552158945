//! Drives a codec as a connection does, with the reads chosen by the caller.

use pinloop::Exit;
use pinloop::codec::{Codec, Duty};

/// What a codec made of a stream.
pub struct Decoded<T> {
    pub frames: Vec<T>,
    /// What it wrote by itself, such as pongs.
    #[allow(dead_code, reason = "only some codecs write")]
    pub written: Vec<u8>,
    pub exit: Exit,
}

/// Cuts `stream` into reads of these sizes, over and over. With no sizes it is one read.
pub fn reads<'a>(mut stream: &'a [u8], sizes: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    let mut sizes = sizes.iter().map(|&size| usize::from(size).max(1)).cycle();
    std::iter::from_fn(move || {
        let size = sizes.next().unwrap_or(usize::MAX).min(stream.len());
        stream.split_off(..size).filter(|read| !read.is_empty())
    })
}

/// Decodes a stream that ends after `reads`. `handle` stands for the actor.
pub fn decode<'a, K: Codec, T>(
    mut codec: K,
    reads: impl Iterator<Item = &'a [u8]>,
    handle: impl Fn(K::Frame<'_>, &mut K) -> T,
) -> Decoded<T> {
    let (mut frames, mut written, mut kept, mut length) = (Vec::new(), Vec::new(), Vec::new(), 0);
    let exit = reads.map(Some).chain([None]).find_map(|read| {
        kept.extend_from_slice(read.unwrap_or_default());
        length += read.map_or(0, <[u8]>::len);
        let (mut input, mut progress) = (&kept[..], true);
        while progress {
            let before = input.len();
            let decoded = match codec.decode(&mut input) {
                Ok(None) if read.is_none() && input.len() == before => codec.finish(&mut input),
                decoded => decoded,
            };
            progress = input.len() < before || matches!(decoded, Ok(Some(_)));
            match decoded {
                Ok(frame) => frames.extend(frame.map(|frame| handle(frame, &mut codec))),
                Err(error) => return Some(Exit::Codec(error)),
            }
            assert!(frames.len() <= length + 1, "frames keep coming from no input");
            while let Some(duty) = codec.duty() {
                match duty {
                    Duty::Reply(bytes) | Duty::Push(bytes) => written.extend(bytes),
                    Duty::Close(why) => return Some(why),
                    // `Duty` is non-exhaustive, so a new kind must fail here and not be ignored.
                    other => panic!("an unknown duty: {other:?}"),
                }
            }
        }
        kept.drain(..kept.len() - input.len());
        None
    });
    let exit = exit.unwrap_or(Exit::PeerClosed);
    codec.goodbye(&exit, &mut written);
    Decoded { frames, written, exit }
}
