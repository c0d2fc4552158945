//! What travels: subjects, envelopes, and the messages in a batch.

use async_nats::Subject;
use bytes::Bytes;
use pinloop::{Error, Failure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The first byte of every envelope.
const VERSION: u8 = 1;
/// Escaped, this still fits the broker's default control line of 4 KiB.
const LONGEST_NAME: usize = 1024;
/// The most that an envelope and a length add to one message or answer.
pub const OVERHEAD: usize = 64;
/// The size of the length before each message of a batch.
pub const PREFIX: usize = size_of::<u32>();

/// Follows the version. The order of variants and fields is part of the format.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Frame {
    /// Who has this name?
    Open,
    /// The subject that belongs to one export, or to one node of a group, for its life.
    Hello { subject: String },
    /// The body is a batch, whose messages are numbered from `first`. A heartbeat has none.
    /// A receiver that does not know the sender counts from `confirmed`.
    Data { sender: u64, confirmed: u64, first: u64, count: u32 },
    /// The sender is done, and `next` would have been its next number.
    Close { sender: u64, next: u64, why: Farewell },
    /// From a receiver. These are numbered, so that a sender notices a loss.
    Back { serial: u64, news: News },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Farewell {
    Done,
    GaveUp,
    Evicted,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum News {
    /// Every message below `settled` is delivered or lost, and `window` batches may follow.
    Credit { settled: u64, window: u16 },
    /// These messages were not delivered.
    Lost { from: u64, to: u64, cause: String },
    /// Without a fault, the body is the value.
    Answer { ask: AskId, fault: Option<Fault> },
}

/// The number of a message, and of a reply handle within it.
pub type AskId = (u64, u32);

/// A [`Failure`] on the wire.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    Closed,
    Full,
    Busy,
    TimedOut,
    Unanswered,
    Panicked(String),
    Unavailable(String),
}

/// `pinloop.<kind>.<name>`, with the name escaped into one token.
pub fn subject(kind: &str, name: &str) -> Result<Subject, Error> {
    if name.len() > LONGEST_NAME {
        return Err(Error::Config(format!("a name may have at most {LONGEST_NAME} bytes")));
    }
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    let token: String =
        if name.is_empty() { "%".into() } else { name.bytes().map(escape).collect() };
    Ok(format!("pinloop.{kind}.{token}").into())
}

pub fn seal(frame: &Frame, body: &[u8]) -> Bytes {
    let mut envelope = Vec::with_capacity(OVERHEAD + body.len());
    envelope.push(VERSION);
    postcard::to_extend(frame, &mut envelope).expect("a frame has only plain fields");
    envelope.extend_from_slice(body);
    envelope.into()
}

pub fn open(envelope: &Bytes) -> Result<(Frame, Bytes), String> {
    match envelope.split_first() {
        Some((&VERSION, rest)) => match postcard::take_from_bytes(rest) {
            Ok((frame, body)) => Ok((frame, envelope.slice_ref(body))),
            Err(error) => Err(format!("cannot decode an envelope: {error}")),
        },
        Some((other, _)) => Err(format!("an envelope has version {other}, and not {VERSION}")),
        None => Err("an envelope is empty".into()),
    }
}

/// Appends a value to `output`.
pub fn encode<T: Serialize>(value: &T, output: &mut Vec<u8>) -> Result<(), String> {
    postcard::to_extend(value, output).map_err(|error| cannot::<T>("encode", error))
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        Ok((_, rest)) => Err(cannot::<T>("decode", format!("{} bytes are left over", rest.len()))),
        Err(error) => Err(cannot::<T>("decode", error)),
    }
}

pub fn cannot<T>(verb: &str, cause: impl std::fmt::Display) -> String {
    format!("cannot {verb} {}: {cause}", std::any::type_name::<T>())
}

/// Takes the first message off a batch.
pub fn next_message<'a>(batch: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = batch.split_off(..PREFIX)?.try_into().ok()?;
    batch.split_off(..u32::from_le_bytes(length) as usize)
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        // A text of any length must not keep the fault from being sent.
        let short = |text: &str| text[..text.floor_char_boundary(512)].to_owned();
        match failure {
            Failure::Closed => Self::Closed,
            Failure::Full => Self::Full,
            Failure::Busy => Self::Busy,
            Failure::TimedOut => Self::TimedOut,
            Failure::Unanswered => Self::Unanswered,
            Failure::Panicked(text) => Self::Panicked(short(&text)),
            Failure::Unavailable(text) => Self::Unavailable(short(&text)),
            other => Self::Unavailable(other.to_string()),
        }
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Closed => Self::Closed,
            Fault::Full => Self::Full,
            Fault::Busy => Self::Busy,
            Fault::TimedOut => Self::TimedOut,
            Fault::Unanswered => Self::Unanswered,
            Fault::Panicked(text) => Self::Panicked(text.into()),
            Fault::Unavailable(text) => Self::Unavailable(text.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_format_is_fixed_and_fits_its_allowance() {
        let data = Frame::Data { sender: 300, confirmed: 4, first: 5, count: 1 };
        assert_eq!(*seal(&data, b"body"), *b"\x01\x02\xac\x02\x04\x05\x01body");

        let most = u64::MAX;
        let data = Frame::Data { sender: most, confirmed: most, first: most, count: u32::MAX };
        let news = News::Answer { ask: (most, u32::MAX), fault: None };
        for frame in [data, Frame::Back { serial: most, news }] {
            let envelope = seal(&frame, b"");
            assert!(envelope.len() + PREFIX <= OVERHEAD);
            assert_eq!(open(&envelope), Ok((frame, Bytes::new())));
        }
    }

    proptest! {
        #[test]
        fn a_name_is_one_token_of_its_own(one in "(?s)[.*> %2E]{0,3}|.*", other in "[.%2E]{0,3}") {
            let escaped = subject("actor", &one).unwrap();
            let token = escaped.strip_prefix("pinloop.actor.").unwrap();
            prop_assert!(!token.is_empty());
            prop_assert!(token.chars().all(|c| c.is_ascii_graphic() && !".*>".contains(c)));
            prop_assert_eq!(escaped == subject("actor", &other).unwrap(), one == other);
        }
    }
}
