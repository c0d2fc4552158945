//! The subset of Redis: what the words of a command mean.

use std::time::Duration;

use crate::resp::{Answer, Words};

const LONGEST_SLEEP: Duration = Duration::from_secs(60);
/// An error quotes about this much of what the client sent.
const QUOTED_BYTES: usize = 128;

pub enum Request<'a> {
    Ping(Option<&'a [u8]>),
    Echo(&'a [u8]),
    Quit,
    /// With whether to speak RESP3 from now on, if it says.
    Hello(Option<bool>),
    Info,
    Get(&'a [u8]),
    Set {
        key: &'a [u8],
        value: &'a [u8],
        lifetime: Option<Duration>,
    },
    Add(&'a [u8], i64),
    GetMany(Words<'a>),
    Delete(Words<'a>),
    Size,
    Publish {
        channel: &'a [u8],
        text: &'a [u8],
    },
    Subscribe(Words<'a>),
    Unsubscribe(Words<'a>),
    Sleep(Duration),
}

impl<'a> Request<'a> {
    /// The errors are worded as Redis words them.
    #[inline]
    pub fn parse(mut words: Words<'a>) -> Result<Self, Answer> {
        let name = words.next().unwrap_or_default();
        let mut buffer = [0; 16];
        let lower = buffer.get_mut(..name.len()).unwrap_or_default();
        lower.iter_mut().zip(name).for_each(|(to, from)| *to = from.to_ascii_lowercase());

        let count = words.len();
        let mut word = || words.next().unwrap_or_default();
        Ok(match (&*lower, count) {
            (b"get", 1) => Self::Get(word()),
            (b"set", 2..) => Self::Set { key: word(), value: word(), lifetime: lifetime(words)? },
            (b"incr", 1) => Self::Add(word(), 1),
            (b"incrby", 2) => Self::Add(word(), integer(word())?),
            (b"mget", 1..) => Self::GetMany(words),
            (b"del", 1..) => Self::Delete(words),
            (b"dbsize", 0) => Self::Size,
            (b"ping", 0..=1) => Self::Ping(words.next()),
            (b"echo", 1) => Self::Echo(word()),
            (b"hello", 0) => Self::Hello(None),
            (b"hello", 1) => match word() {
                version @ (b"2" | b"3") => Self::Hello(Some(version == b"3")),
                _ => return Err(Answer::NoProtocol),
            },
            (b"hello", _) => return Err(Answer::error("HELLO takes only a version")),
            (b"info", _) => Self::Info,
            (b"publish", 2) => Self::Publish { channel: word(), text: word() },
            (b"subscribe", 1..) => Self::Subscribe(words),
            (b"unsubscribe", _) => Self::Unsubscribe(words),
            (b"debug", 2) if word().eq_ignore_ascii_case(b"sleep") => Self::Sleep(seconds(word())?),
            (b"debug", _) => return Err(Answer::error("DEBUG takes only SLEEP seconds")),
            // A web page could otherwise send commands as the body of an HTTP request.
            (b"quit" | b"post" | b"host:", _) => Self::Quit,
            (
                b"get" | b"set" | b"incr" | b"incrby" | b"mget" | b"del" | b"dbsize" | b"ping"
                | b"echo" | b"publish" | b"subscribe",
                _,
            ) => {
                let name = lower.escape_ascii();
                let problem = format!("wrong number of arguments for '{name}' command");
                return Err(Answer::error(problem));
            }
            _ => return Err(unknown(name, words)),
        })
    }

    pub fn suits_a_subscriber(&self) -> bool {
        matches!(self, Self::Subscribe(_) | Self::Unsubscribe(_) | Self::Ping(_) | Self::Quit)
    }
}

/// Redis takes an integer only as it would write it: with no plus sign and no leading zero.
pub fn integer(word: &[u8]) -> Result<i64, Answer> {
    let plain = matches!(word, b"0" | [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..]);
    let number = str::from_utf8(word).ok().filter(|_| plain).and_then(|text| text.parse().ok());
    number.ok_or_else(|| Answer::error("value is not an integer or out of range"))
}

#[inline]
fn lifetime(mut options: Words<'_>) -> Result<Option<Duration>, Answer> {
    let (amount, unit) = match (options.next(), options.next(), options.len()) {
        (None, ..) => return Ok(None),
        (Some(name), Some(amount), 0) if name.eq_ignore_ascii_case(b"ex") => (amount, 1000),
        (Some(name), Some(amount), 0) if name.eq_ignore_ascii_case(b"px") => (amount, 1),
        _ => return Err(Answer::error("syntax error")),
    };
    match integer(amount)?.checked_mul(unit) {
        Some(millis @ 1..) => Ok(Some(Duration::from_millis(millis as u64))),
        _ => Err(Answer::error("invalid expire time in 'set' command")),
    }
}

fn seconds(word: &[u8]) -> Result<Duration, Answer> {
    let parse = || Duration::try_from_secs_f64(str::from_utf8(word).ok()?.parse().ok()?).ok();
    parse()
        .filter(|time| *time <= LONGEST_SLEEP)
        .ok_or_else(|| Answer::error(format!("a sleep must last from 0 to {LONGEST_SLEEP:?}")))
}

#[cold]
fn unknown(name: &[u8], arguments: Words<'_>) -> Answer {
    let quote = |word: &[u8], room: usize| {
        format!("'{}'", String::from_utf8_lossy(&word[..word.len().min(room)]))
    };
    let mut quoted = String::new();
    for word in arguments {
        let room @ 1.. = QUOTED_BYTES.saturating_sub(quoted.len()) else { break };
        quoted += &(quote(word, room) + " ");
    }
    let name = quote(name, QUOTED_BYTES);
    Answer::error(format!("unknown command {name}, with args beginning with: {quoted}"))
}
