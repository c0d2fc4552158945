//! The local stand-in for a remote receiver. It numbers, encodes and batches messages.
//!
//! A message stays in the stand-in's backlog until the receiver has confirmed it, which is called
//! giving credit. So a slow receiver pauses the message's origin here, just as a full mailbox would.

use std::mem;
use std::sync::Arc;

use pinloop::{Actor, Addr, Backlog, Capacity, Context, Exit, Failure, Marks, Outcome, Reply};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::JoinHandle;

use super::EventKind;
use super::broker::Broker;
use super::link::{self, Route};
use super::reply::Waiter;
use super::wire::{AskId, PREFIX};

const BATCH_ITEMS: u32 = 4096;
const BATCH_BYTES: usize = 64 * 1024;
/// With fewer batches under way, a message leaves at once. Otherwise it waits for company.
const EAGER: usize = 4;

/// Appends a message, and returns its reply handles.
pub type Encode<M> = fn(&M, &mut Vec<u8>) -> (Result<(), String>, Vec<Waiter>);

/// What a proxy hands to its link.
pub enum Handover {
    Batch(Batch),
    End { evicted: bool },
}

#[derive(Default)]
pub struct Batch {
    pub first: u64,
    pub count: u32,
    pub body: Vec<u8>,
    pub asks: Vec<(AskId, Waiter)>,
    /// Dropped when the batch is settled. Shutdown waits for that, as for any request.
    pub receipt: Option<Reply<()>>,
}

struct Proxy<M> {
    broker: Arc<Broker>,
    name: Arc<str>,
    link: UnboundedSender<Handover>,
    encode: Encode<M>,
    /// It stands for another node of a group, which must not hold up the rest for long.
    is_member: bool,
    /// Made when the actor starts.
    backlog: Option<Backlog<()>>,
    scratch: Vec<u8>,
    open: Batch,
    /// Whether `open` has messages or a gap to tell of.
    has_news: bool,
    under_way: usize,
}

/// Starts a proxy and its link. The task ends when both have.
pub fn spawn<M: Send + 'static>(
    broker: &Arc<Broker>,
    route: Route,
    encode: Encode<M>,
) -> Outcome<(Addr<M>, JoinHandle<()>)> {
    let ((link, batches), name, shared) = (unbounded_channel(), route.name.clone(), broker.clone());
    let is_member = !route.rejoins;
    let proxy = broker.loops.spawn(move || Proxy {
        broker: shared,
        name,
        link,
        encode,
        is_member,
        backlog: None,
        scratch: Vec::new(),
        open: Batch::default(),
        has_news: false,
        under_way: 0,
    })?;
    let own = proxy.clone();
    let task = link::run(broker.clone(), route, batches, Box::new(move || own.stop()));
    Ok((proxy, broker.spawn(task)))
}

impl Batch {
    /// The number after that of its last message.
    pub fn end(&self) -> u64 {
        self.first + u64::from(self.count)
    }
}

impl<M: Send + 'static> Actor for Proxy<M> {
    type Message = M;

    fn started(&mut self, cx: &mut Context<Self>) {
        let window = usize::from(self.broker.window);
        let (items, bytes) = (window * BATCH_ITEMS as usize, window * BATCH_BYTES);
        let mut capacity = Capacity::items(items / 2, items);
        capacity.bytes = Marks::bytes(bytes / 2, bytes);
        // A sender that obeys its pause may have a full mailbox of the largest messages by then.
        let queued = cx.limits().mailbox.items.high;
        capacity.items.hard = capacity.items.hard.saturating_add(queued);
        // A member's mail is weighed, so its mailbox holds little. A flood pauses at half this limit.
        if !self.is_member {
            let queued_bytes = queued.saturating_mul(self.broker.limit());
            capacity.bytes.hard = capacity.bytes.hard.saturating_add(queued_bytes);
        }
        let backlog = cx.backlog(capacity).expect("the marks are in order");
        self.backlog = Some(if self.is_member { backlog.of_client() } else { backlog });
    }

    fn message(&mut self, message: M, cx: &mut Context<Self>) {
        self.scratch.clear();
        let (encoded, waiters) = (self.encode)(&message, &mut self.scratch);
        match encoded.and_then(|()| self.admit()) {
            Ok(()) => self.append(waiters, cx),
            Err(cause) => {
                let cause: Arc<str> = cause.into();
                self.broker.report(&self.name, EventKind::Lost { count: 1, cause: cause.clone() });
                waiters.into_iter().for_each(|tell| tell(Err(Failure::Unavailable(cause.clone()))));
                self.lagged(1, cx);
            }
        }
        if self.scratch.capacity() > BATCH_BYTES {
            self.scratch = Vec::new();
        }
    }

    /// Leaves out as many numbers, so that the receiver sees the gap in its place.
    fn lagged(&mut self, missed: u64, cx: &mut Context<Self>) {
        if self.open.count > 0 {
            self.hand_over(cx);
        }
        self.open.first += missed;
        self.has_news = true;
        self.offer(cx);
    }

    fn stopped(&mut self, why: &Exit, _: &mut Context<Self>) {
        if self.has_news {
            let _ = self.link.send(Handover::Batch(mem::take(&mut self.open)));
        }
        let _ = self.link.send(Handover::End { evicted: matches!(why, Exit::Evicted) });
    }
}

impl<M: Send + 'static> Proxy<M> {
    /// Counts the message in `scratch`.
    fn admit(&mut self) -> Result<(), String> {
        let size = self.scratch.len();
        self.broker.check_size(size)?;
        self.backlog().push(PREFIX + size, ()).map_err(|refused| refused.reason.to_string())
    }

    fn append(&mut self, waiters: Vec<Waiter>, cx: &mut Context<Self>) {
        let size = self.open.body.len() + PREFIX + self.scratch.len();
        let fits = self.open.count < BATCH_ITEMS && size <= BATCH_BYTES.min(self.broker.limit());
        if !fits && self.open.count > 0 {
            self.hand_over(cx);
        }
        let number = self.open.end();
        self.open.asks.extend((0..).map(|index| (number, index)).zip(waiters));
        self.open.body.extend_from_slice(&(self.scratch.len() as u32).to_le_bytes());
        self.open.body.extend_from_slice(&self.scratch);
        self.open.count += 1;
        self.has_news = true;
        self.offer(cx);
    }

    fn offer(&mut self, cx: &mut Context<Self>) {
        if self.has_news && self.under_way < EAGER {
            self.hand_over(cx);
        }
    }

    fn hand_over(&mut self, cx: &mut Context<Self>) {
        let next = Batch { first: self.open.end(), ..Batch::default() };
        let mut batch = mem::replace(&mut self.open, next);
        let count = batch.count;
        let settled = move |proxy: &mut Self, _, cx: &mut Context<Self>| {
            for _ in 0..count {
                proxy.backlog().pop();
            }
            proxy.under_way -= 1;
            proxy.offer(cx);
        };
        // The batch is many senders' work, so it is not charged to the one that completed it.
        batch.receipt = Some(self.broker.source.enter(|| cx.reply_to(settled)));
        self.under_way += 1;
        self.has_news = false;
        if self.link.send(Handover::Batch(batch)).is_err() {
            cx.stop();
        }
    }

    fn backlog(&mut self) -> &mut Backlog<()> {
        self.backlog.as_mut().expect("`started` is called first")
    }
}
