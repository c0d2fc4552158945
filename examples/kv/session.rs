//! One client. Its commands are answered here, by shards, by the broker and by the pool, and
//! pinloop puts the replies back in order.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;
use std::{mem, thread, vec};

use pinloop::codec::Encoded;
use pinloop::{Addr, Connection, Context, Exit, Job, Outcome, Reply};

use crate::broker;
use crate::request::Request;
use crate::resp::{Answer, Command, Resp};
use crate::shard::{self, Key, Operation, Shards};

/// How long a shard or the broker may take to answer.
const PATIENCE: Duration = Duration::from_secs(30);
/// The Redis whose answers these are. Clients choose their commands by it.
const VERSION: &str = "7.0.0";

pub struct Session {
    shards: Shards,
    broker: Addr<broker::Message>,
    /// Pipelined operations in a row for one shard, which travel as one message.
    run: Vec<Operation>,
    run_shard: usize,
    channels: BTreeSet<Key>,
    resp3: bool,
}

impl Connection for Session {
    type Codec = Resp;
    /// News from a channel.
    type Message = Encoded<Resp>;

    fn frame(&mut self, command: Command<'_>, cx: &mut Context<Self>) {
        let request = Request::parse(command.words());
        if !matches!(request, Ok(Request::Get(_) | Request::Set { .. } | Request::Add(..))) {
            self.send_run(cx);
        }
        match request {
            Ok(request) if !self.only_listens() || request.suits_a_subscriber() => {
                self.serve(request, cx);
            }
            Ok(_) => cx.write(Answer::error(
                "only SUBSCRIBE / UNSUBSCRIBE / PING / QUIT are allowed in this context",
            )),
            Err(error) => cx.write(error),
        }
    }

    fn after_frames(&mut self, cx: &mut Context<Self>) {
        self.send_run(cx);
    }

    fn message(&mut self, news: Encoded<Resp>, cx: &mut Context<Self>) {
        if self.resp3 {
            cx.write_bytes(b">");
            cx.write_bytes(&news.as_bytes()[1..]);
        } else {
            cx.write_encoded(&news);
        }
    }

    fn closing(&mut self, why: &Exit, cx: &mut Context<Self>) {
        match why {
            Exit::Codec(error) => cx.write(Answer::error(format!("Protocol error: {error}"))),
            Exit::Evicted => cx.write(Answer::error(why)),
            _ => {}
        }
    }

    fn stopped(&mut self, _: &Exit, cx: &mut Context<Self>) {
        if !self.channels.is_empty() {
            let channels = mem::take(&mut self.channels).into_iter().collect();
            let _ = self.broker.send(broker::Message::Leave(channels, cx.addr(), None));
        }
    }
}

impl Session {
    pub fn new(shards: Shards, broker: Addr<broker::Message>) -> Self {
        Self {
            shards,
            broker,
            run: Vec::new(),
            run_shard: 0,
            channels: BTreeSet::new(),
            resp3: false,
        }
    }

    /// RESP2 cannot tell news from replies, so a subscriber may do little else.
    fn only_listens(&self) -> bool {
        !self.resp3 && !self.channels.is_empty()
    }

    #[inline]
    fn serve(&mut self, request: Request<'_>, cx: &mut Context<Self>) {
        match request {
            Request::Get(key) => self.queue(key, Operation::Get, cx),
            Request::Set { key, value, lifetime } => {
                let expires = lifetime.map(|lifetime| cx.now() + lifetime);
                self.queue(key, |key| Operation::Set { key, value: value.into(), expires }, cx);
            }
            Request::Add(key, step) => self.queue(key, |key| Operation::Add(key, step), cx),
            Request::GetMany(keys) => {
                cx.write(Answer::Array(keys.len()));
                keys.for_each(|key| self.queue(key, Operation::Get, cx));
            }
            Request::Delete(keys) => {
                let mut runs: Vec<_> = self.shards.all.iter().map(|_| Vec::new()).collect();
                keys.for_each(|key| {
                    runs[self.shards.find(key)].push(Operation::Delete(key.into()))
                });
                self.sum(runs, cx);
            }
            Request::Size => self.sum(self.shards.all.iter().map(|_| vec![Operation::Size]), cx),

            Request::Ping(text) if self.only_listens() => {
                cx.write([b"pong", text.unwrap_or_default()]);
            }
            Request::Ping(None) => cx.write(Answer::Status("PONG")),
            Request::Ping(Some(text)) | Request::Echo(text) => cx.write(text),
            Request::Quit => {
                cx.write(Answer::OK);
                cx.close();
            }
            Request::Hello(resp3) => {
                self.resp3 = resp3.unwrap_or(self.resp3);
                self.greet(cx);
            }
            Request::Info => {
                let server =
                    format!("# Server\r\nredis_version:{VERSION}\r\nredis_mode:standalone");
                cx.write(format!("{server}\r\n\r\n# Persistence\r\nloading:0\r\n").as_bytes());
            }

            Request::Publish { channel, text } => self.publish(channel, text, cx),
            Request::Subscribe(channels) => self.subscribe(channels.map(Key::from).collect(), cx),
            Request::Unsubscribe(channels) => {
                self.unsubscribe(channels.map(Key::from).collect(), cx)
            }

            Request::Sleep(time) => {
                // Replies would keep their order anyway. This makes later commands wait too.
                cx.pause_reading();
                let job = Job::new(move || thread::sleep(time)).cancel_on_stop();
                cx.offload_then(job, |_, slept, cx| {
                    cx.write(slept.map_or_else(Answer::error, |()| Answer::OK));
                    cx.resume_reading();
                });
            }
        }
    }

    fn greet(&self, cx: &mut Context<Self>) {
        let text = |text: &str| Answer::Bulk(text.as_bytes().into());
        let fields = [
            ("server", text("redis")),
            ("version", text(VERSION)),
            ("proto", Answer::Integer(2 + i64::from(self.resp3))),
            ("mode", text("standalone")),
            ("role", text("master")),
            ("modules", Answer::Array(0)),
        ];
        cx.write(if self.resp3 {
            Answer::Map(fields.len())
        } else {
            Answer::Array(2 * fields.len())
        });
        for (name, value) in fields {
            cx.write(name.as_bytes());
            cx.write(value);
        }
    }

    #[inline]
    fn queue(&mut self, key: &[u8], make: impl FnOnce(Key) -> Operation, cx: &mut Context<Self>) {
        let shard = self.shards.find(key);
        if shard != self.run_shard {
            self.send_run(cx);
            self.run_shard = shard;
        }
        self.run.push(make(Key::from(key)));
    }

    fn send_run(&mut self, cx: &mut Context<Self>) {
        let count @ 1.. = self.run.len() else { return };
        // A `HELLO` may follow before these are answered.
        let resp3 = self.resp3;
        let run = |reply| shard::Message::Run(mem::take(&mut self.run), reply);
        cx.ask_then(&self.shards.all[self.run_shard], PATIENCE, run, move |_, answers, cx| {
            let mut answers = answers.unwrap_or_else(|failure| vec![Answer::error(failure); count]);
            if resp3 {
                answers
                    .iter_mut()
                    .filter(|it| **it == Answer::Nil)
                    .for_each(|it| *it = Answer::Null);
            }
            write_all(answers.into_iter(), cx);
        });
        // At its hard limit, an ask fails without taking the run.
        self.run.clear();
        cx.next_reply();
    }

    /// Gives each shard its run, and answers with the sum of all their answers.
    fn sum(&self, runs: impl IntoIterator<Item = Vec<Operation>>, cx: &mut Context<Self>) {
        let parts = Rc::new(RefCell::new(Vec::new()));
        for (shard, run) in self.shards.all.iter().zip(runs).filter(|(_, run)| !run.is_empty()) {
            let (run, parts) = (|reply| shard::Message::Run(run, reply), parts.clone());
            cx.ask_then(shard, PATIENCE, run, |_, part, cx| {
                parts.borrow_mut().push(part);
                // Only the last to arrive gets them.
                if let Some(parts) = Rc::into_inner(parts) {
                    let parts: Outcome<Vec<_>> = parts.into_inner().into_iter().collect();
                    cx.write(parts.map_or_else(Answer::error, total));
                }
            });
        }
    }

    fn publish(&self, channel: &[u8], text: &[u8], cx: &mut Context<Self>) {
        let news = Encoded::new(cx.codec(), [b"message", channel, text]).expect("any bytes encode");
        let publish = |reply| broker::Message::Publish(channel.into(), news, reply);
        cx.ask_then(&self.broker, PATIENCE, publish, |_, reached, cx| {
            cx.write(reached.map_or_else(Answer::error, |count| Answer::Integer(count as i64)));
        });
    }

    fn subscribe(&mut self, channels: Vec<Key>, cx: &mut Context<Self>) {
        let mut notices = Vec::new();
        for channel in &channels {
            self.channels.insert(channel.clone());
            notices.extend(self.notice(b"subscribe", Some(channel)));
        }
        let me = cx.addr();
        self.confirm(notices, |reply| broker::Message::Join(channels, me, reply), cx);
    }

    fn unsubscribe(&mut self, mut channels: Vec<Key>, cx: &mut Context<Self>) {
        if channels.is_empty() {
            channels.extend(self.channels.iter().cloned());
        }
        let mut notices = Vec::new();
        for channel in &channels {
            self.channels.remove(channel);
            notices.extend(self.notice(b"unsubscribe", Some(channel)));
        }
        if notices.is_empty() {
            notices.extend(self.notice(b"unsubscribe", None));
        }
        let me = cx.addr();
        self.confirm(notices, |reply| broker::Message::Leave(channels, me, Some(reply)), cx);
    }

    fn notice(&self, kind: &[u8], channel: Option<&Key>) -> [Answer; 4] {
        let (head, nil) = if self.resp3 {
            (Answer::Push(3), Answer::Null)
        } else {
            (Answer::Array(3), Answer::Nil)
        };
        let channel = channel.map_or(nil, |channel| Answer::Bulk(channel[..].into()));
        let count = Answer::Integer(self.channels.len() as i64);
        [head, Answer::Bulk(kind.into()), channel, count]
    }

    /// Writes `notices` when the broker has made the change. Later commands wait until then, so
    /// that a channel's news falls between its two notices.
    fn confirm(
        &self,
        notices: Vec<Answer>,
        change: impl FnOnce(Reply<()>) -> broker::Message,
        cx: &mut Context<Self>,
    ) {
        cx.pause_reading();
        cx.ask_then(&self.broker, PATIENCE, change, |_, changed, cx| match changed {
            Ok(()) => {
                notices.into_iter().for_each(|notice| cx.write(notice));
                cx.resume_reading();
            }
            Err(failure) => {
                cx.write(Answer::error(failure));
                cx.close();
            }
        });
    }
}

/// A short pipeline can ask for gigabytes, so values are copied no faster than the client reads.
fn write_all(mut answers: vec::IntoIter<Answer>, cx: &mut Context<Session>) {
    while let Some(answer) = answers.next() {
        if !cx.is_writable() {
            return cx.when_flushed(|_, _, cx| {
                cx.write(answer);
                write_all(answers, cx);
            });
        }
        cx.write(answer);
    }
}

fn total(parts: Vec<Vec<Answer>>) -> Answer {
    let counts = parts.iter().flatten().map(|answer| match answer {
        Answer::Integer(count) => *count,
        _ => 0,
    });
    Answer::Integer(counts.sum())
}
