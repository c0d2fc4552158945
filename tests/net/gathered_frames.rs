//! A connection can gather frames into fewer requests, and keep its replies in order.

use pinloop::codec::Lines;
use pinloop::{Actor, Addr, Connection, Context, Outcome, Reply, Runtime};

use crate::common::{Client, TEST_TIMEOUT};

/// Answers each pair of requests, the second first.
struct Backwards(Option<(String, Reply<String>)>);

impl Actor for Backwards {
    type Message = (String, Reply<String>);

    fn message(&mut self, second: Self::Message, _: &mut Context<Self>) {
        match self.0.take() {
            Some(first) => [second, first].into_iter().for_each(|(text, reply)| reply.send(text)),
            None => self.0 = Some(second),
        }
    }
}

/// Gathers lines until an empty one, which it answers itself.
struct Gatherer {
    helper: Addr<(String, Reply<String>)>,
    gathered: String,
    closed: bool,
}

impl Gatherer {
    fn pass_on(&mut self, cx: &mut Context<Self>) {
        cx.ask(&self.helper, TEST_TIMEOUT, |reply| (std::mem::take(&mut self.gathered), reply));
    }
}

impl Connection for Gatherer {
    type Codec = Lines;
    type Message = Outcome<String>;

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        match line {
            b"close" => {
                self.closed = true;
                cx.close();
            }
            b"" => {
                self.pass_on(cx);
                cx.next_reply();
                cx.write("-");
            }
            _ => self.gathered += str::from_utf8(line).unwrap(),
        }
    }

    fn after_frames(&mut self, cx: &mut Context<Self>) {
        // A delivery may end after any frame, so only the last gives a fixed result.
        if self.closed {
            self.pass_on(cx);
        }
    }

    fn message(&mut self, answer: Self::Message, cx: &mut Context<Self>) {
        // In an outcome, this must not take the write out of its place.
        cx.next_reply();
        cx.write(answer.unwrap());
    }
}

#[test]
fn gathered_frames_are_passed_on_even_at_a_close_and_answered_in_order() {
    let runtime = Runtime::new().unwrap();
    let helper = runtime.spawn(|| Backwards(None)).unwrap();
    let gatherer =
        move || Gatherer { helper: helper.clone(), gathered: String::new(), closed: false };
    let mut client = Client::connect(runtime.listen("127.0.0.1:0", gatherer).unwrap().address());
    client.send("a\nb\n\nc\nd\nclose\ne\n");
    assert_eq!(String::from_utf8(client.rest()).unwrap(), "ab\n-\ncd\n");
}
