//! What an actor keeps in a backlog, or waits for from outside, is known to the runtime.

use std::sync::mpsc;

use pinloop::{
    Actor, Backlog, Capacity, Context, Failure, Outcome, Reason, Reply, Runtime, Source,
};

use crate::common::{TEST_TIMEOUT, wait_until};

struct Valve {
    held: Backlog<u32>,
    out: mpsc::Sender<Outcome<u32>>,
}

enum Order {
    Hold(u32),
    Release,
    Expect(mpsc::Sender<Reply<u32>>),
}

fn backlog() -> Backlog<u32> {
    let mut capacity = Capacity::items(0, 2);
    capacity.items.hard = 2;
    Backlog::new(capacity).unwrap()
}

impl Actor for Valve {
    type Message = Order;

    fn message(&mut self, order: Order, cx: &mut Context<Self>) {
        let held = &mut self.held;
        match order {
            Order::Hold(number) => {
                if let Err(refused) = held.push(1, number) {
                    self.out.send(Err(refused.reason)).unwrap();
                }
            }
            Order::Release => self.out.send(Ok(held.pop().unwrap())).unwrap(),
            Order::Expect(pass) => {
                pass.send(cx.reply_to(|valve, got, _| valve.out.send(got).unwrap())).unwrap();
            }
        }
    }
}

#[test]
fn a_full_backlog_pauses_its_origin_and_refuses_at_the_hard_limit() {
    let (runtime, (out, results)) = (Runtime::new().unwrap(), mpsc::channel());
    let (valve, source) =
        (runtime.spawn(|| Valve { held: backlog(), out }).unwrap(), Source::new());
    (0..5).for_each(|number| source.enter(|| valve.send(Order::Hold(number))).unwrap());
    assert_eq!(results.recv_timeout(TEST_TIMEOUT), Ok(Err(Failure::Full)));
    let pause = source.pauses().remove(0);
    assert_eq!(pause.reason, Reason::Backlog);
    assert!(pause.owner.contains("Valve"), "{pause}");
    for number in 0..4 {
        assert!(source.is_paused());
        valve.send(Order::Release).unwrap();
        assert_eq!(results.recv_timeout(TEST_TIMEOUT), Ok(Ok(number)));
    }
    wait_until("the source resumes", || !source.is_paused());
}

#[test]
fn a_reply_handed_outside_comes_back_as_a_callback() {
    let (runtime, (out, results)) = (Runtime::new().unwrap(), mpsc::channel());
    let (valve, (pass, replies)) =
        (runtime.spawn(|| Valve { held: backlog(), out }).unwrap(), mpsc::channel());
    (0..2).for_each(|_| valve.send(Order::Expect(pass.clone())).unwrap());
    replies.recv_timeout(TEST_TIMEOUT).unwrap().send(7);
    drop(replies.recv_timeout(TEST_TIMEOUT));
    assert_eq!(results.recv_timeout(TEST_TIMEOUT), Ok(Ok(7)));
    assert_eq!(results.recv_timeout(TEST_TIMEOUT), Ok(Err(Failure::Unanswered)));
}

#[test]
fn a_backlog_cannot_be_made_for_nobody() {
    let (runtime, (sender, made)) = (Runtime::builder().loops(1).build().unwrap(), mpsc::channel());
    runtime.spawn(|| -> Valve { panic!("a constructor") }).unwrap().join(TEST_TIMEOUT).unwrap();
    runtime.run(move || sender.send(Backlog::<u32>::new(Capacity::items(0, 2))).unwrap()).unwrap();
    let error = made.recv_timeout(TEST_TIMEOUT).unwrap().unwrap_err();
    assert!(error.to_string().ends_with("only while an actor is built"), "{error}");
}
