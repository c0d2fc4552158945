//! The RESP codec of the `kv` example gives the same commands however its input is split.

#[allow(dead_code, reason = "the example uses the rest")]
#[path = "../../../examples/kv/resp.rs"]
mod resp;

use pinloop::codec::{Codec, Encode};
use proptest::collection::vec;
use proptest::prelude::*;
use resp::{ARRAY_LIMIT, Answer, INLINE_LIMIT, Resp, WORD_LIMIT};

type Words = Vec<Vec<u8>>;

/// The commands in `stream`, read in pieces of these sizes, and the error that ended it.
fn decode(mut stream: &[u8], sizes: &[usize]) -> (Vec<Words>, Option<String>) {
    let (mut codec, mut kept, mut commands) = (Resp::default(), Vec::new(), Vec::new());
    for size in sizes.iter().cycle() {
        kept.extend_from_slice(stream.split_off(..stream.len().min(*size)).unwrap());
        let mut input = &kept[..];
        loop {
            match codec.decode(&mut input) {
                Ok(Some(command)) => commands.push(command.words().map(Vec::from).collect()),
                Ok(None) => break,
                Err(error) => return (commands, Some(error.to_string())),
            }
        }
        kept.drain(..kept.len() - input.len());
        if stream.is_empty() {
            break;
        }
    }
    (commands, None)
}

fn as_array(words: &Words) -> Vec<u8> {
    let bulks = words.iter().map(|word| [format!("${}\r\n", word.len()).as_bytes(), word].concat());
    let lines = std::iter::once(format!("*{}", words.len()).into_bytes()).chain(bulks);
    lines.flat_map(|line| [&line[..], b"\r\n"].concat()).collect()
}

fn as_inline(words: &Words) -> Vec<u8> {
    let quoted: String = words.iter().map(|word| format!(" \"{}\"", word.escape_ascii())).collect();
    format!("{quoted}\n").into_bytes()
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn commands_survive_any_split(
        commands in vec((vec(vec(any::<u8>(), 0..20), 0..5), any::<bool>()), 0..8),
        sizes in vec(1..40usize, 1..8),
    ) {
        let write = |(words, inline): &_| if *inline { as_inline(words) } else { as_array(words) };
        let stream: Vec<u8> = commands.iter().flat_map(write).collect();
        let sent = commands.into_iter().map(|(words, _)| words).filter(|words| !words.is_empty());
        prop_assert_eq!(decode(&stream, &sizes), (sent.collect(), None));
    }

    #[test]
    fn garbage_has_one_result_for_any_split(
        stream in r#"(\*[12]\r\n|\$1\r\na\r\n|\$0\r\n\r\n|\r\n|[-*$019ax \r\n"'\\]){0,24}"#,
        sizes in vec(1..6usize, 1..8),
    ) {
        let stream = stream.as_bytes();
        prop_assert_eq!(decode(stream, &sizes), decode(stream, &[usize::MAX]));
    }
}

#[test]
fn inline_commands_take_quotes_and_any_spacing() {
    let (commands, error) = decode(b"\r\n\n set\t 'it\\'s \\n' a\"b \\x41\\xg\" \"\" \r\n", &[1]);
    assert_eq!(error, None);
    assert_eq!(commands, [[&b"set"[..], b"it's \\n", b"ab Axg", b""]]);
}

#[test]
fn bad_input_is_refused_as_soon_as_that_is_known() {
    for (stream, problem) in [
        ("*x".into(), "invalid multibulk length".into()),
        ("*1\n".into(), "invalid multibulk length".into()),
        (format!("*{}", "0".repeat(19)), "invalid multibulk length".into()),
        ("*1\r\n$-1\r\n".into(), "invalid bulk length".into()),
        ("*1\r\n:".into(), "expected '$', got ':'".into()),
        ("*1\r\n$1\r\nabc".into(), "expected CRLF".into()),
        ("get \"a\n".into(), "unbalanced quotes".into()),
        ("get 'a'b\n".into(), "unbalanced quotes".into()),
        (format!("*{}\r\n", WORD_LIMIT + 1), WORD_LIMIT.to_string()),
        (format!("*1\r\n${ARRAY_LIMIT}\r\n"), ARRAY_LIMIT.to_string()),
        ("a".repeat(INLINE_LIMIT + 1), INLINE_LIMIT.to_string()),
    ] {
        let error = decode(stream.as_bytes(), &[1]).1.expect(&stream);
        assert!(error.contains(&problem), "{stream:?} gave {error:?}");
    }
}

/// Starting again at each byte would take 10^10 steps.
#[test]
fn the_most_words_can_arrive_a_byte_at_a_time() {
    let words = vec![b"a".to_vec(); WORD_LIMIT];
    assert!(decode(&as_array(&words), &[1]) == (vec![words], None));
}

#[test]
fn an_error_cannot_end_its_line() {
    let mut output = Vec::new();
    Resp::default().encode(Answer::error("a\r\n+OK"), &mut output).unwrap();
    assert_eq!(output, b"-ERR a  +OK\r\n");
}
