//! The receiving side of one sender's messages. When they fill a local queue, later batches wait
//! here unconfirmed, and that stops the sender.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use async_nats::Subject;
use bytes::Bytes;
use pinloop::{Failure, Outcome, Source};
use tokio::sync::mpsc::UnboundedReceiver;

use super::broker::{BEATS, Broker};
use super::export::Target;
use super::wire::{self, AskId, Farewell, Frame, News};
use super::{EventKind, reply};

/// A batch, a heartbeat or a goodbye.
pub struct Arrival {
    pub first: u64,
    pub count: u32,
    pub body: Bytes,
    pub farewell: Option<Farewell>,
}

/// The way back to a sender, from any thread.
pub struct Upstream {
    pub broker: Arc<Broker>,
    inbox: Subject,
    serial: Mutex<u64>,
}

struct Stream<T> {
    name: Arc<str>,
    upstream: Arc<Upstream>,
    target: T,
    source: Source,
    queue: VecDeque<Arrival>,
    /// The number after the last message that has arrived.
    arrived: u64,
    /// Every message below this is delivered or reported.
    settled: u64,
}

/// Runs until the sender says goodbye, falls silent or is replaced.
pub async fn run(
    broker: Arc<Broker>,
    name: Arc<str>,
    inbox: Subject,
    start: u64,
    mut arrivals: UnboundedReceiver<Arrival>,
    target: impl Target,
) {
    let upstream = Arc::new(Upstream { broker: broker.clone(), inbox, serial: Mutex::new(0) });
    let (source, queue) = (Source::new(), VecDeque::new());
    let mut stream =
        Stream { name, upstream, target, source, queue, arrived: start, settled: start };
    let (mut beats, mut silent) = (broker.heartbeat(), 0);
    let unreachable = |cause: &str| Some(EventKind::Unreachable(cause.into()));
    let event = loop {
        tokio::select! {
            biased;
            () = poll_fn(|cx| stream.source.poll_ready(cx)), if !stream.queue.is_empty() => {
                stream.deliver_next();
                // Other streams and the connection share this thread.
                tokio::task::coop::consume_budget().await;
            }
            arrival = arrivals.recv() => match arrival {
                None if stream.target.is_closed() => break None,
                None => break unreachable("the sender lost contact, and has begun anew"),
                Some(arrival) => {
                    silent = 0;
                    match stream.accept(arrival) {
                        None => {}
                        Some(Farewell::Done) => break None,
                        Some(Farewell::GaveUp) => break unreachable("the sender lost contact"),
                        Some(Farewell::Evicted) => break Some(EventKind::Evicted),
                    }
                }
            },
            _ = beats.tick() => {
                silent += 1;
                if silent > BEATS {
                    break unreachable(&broker.silence());
                }
            }
        }
    };
    drop(arrivals);
    // There is nobody left to hold back, and a later stream of this sender must not overtake.
    while !stream.queue.is_empty() {
        stream.deliver_next();
    }
    if event == Some(EventKind::Evicted) {
        stream.target.evict();
    }
    event.into_iter().for_each(|event| stream.report(event));
}

impl Upstream {
    pub fn answer(&self, ask: AskId, outcome: Outcome<&[u8]>) {
        let body = *outcome.as_ref().unwrap_or(&&[][..]);
        self.tell(News::Answer { ask, fault: outcome.err().map(Into::into) }, body);
    }

    fn tell(&self, news: News, body: &[u8]) {
        // Held while posting, so that frames leave in the order of their serials.
        let mut serial = self.serial.lock().unwrap_or_else(PoisonError::into_inner);
        self.broker.post(&self.inbox, None, &Frame::Back { serial: *serial, news }, body);
        *serial += 1;
    }
}

impl<T: Target> Stream<T> {
    fn accept(&mut self, arrival: Arrival) -> Option<Farewell> {
        let (farewell, end) = (arrival.farewell, arrival.first.checked_add(arrival.count.into()));
        // A sender that has lost contact writes off one window, and sends another. What goes
        // beyond that is left out here, and shows as a gap when there is room again.
        let has_room = self.queue.len() <= 2 * usize::from(self.upstream.broker.window);
        match end {
            Some(end) if has_room && arrival.first >= self.arrived && end > self.arrived => {
                self.arrived = end;
                self.queue.push_back(arrival);
                if self.source.is_paused() {
                    self.give_credit();
                }
            }
            _ => self.give_credit(),
        }
        farewell
    }

    /// Delivers the oldest batch, as far as the message that pauses the source.
    fn deliver_next(&mut self) {
        let Some(Arrival { first, count, body, .. }) = self.queue.pop_front() else { return };
        if first > self.settled {
            let missed = first - self.settled;
            self.target.gap(missed);
            self.report(EventKind::Gap { missed });
            self.lose(self.settled, first, "it did not arrive".into());
        }
        let (end, mut rest) = (first + u64::from(count), &*body);
        // Entering once is cheaper, and the mean weight adds up to the same.
        let weight = body.len() / count.max(1) as usize;
        self.settled = self.source.enter_weighing(weight, || self.deliver(first..end, &mut rest));
        match (end - self.settled) as u32 {
            0 => self.give_credit(),
            count => {
                let (first, body) = (self.settled, body.slice_ref(rest));
                self.queue.push_front(Arrival { first, count, body, farewell: None });
            }
        }
    }

    /// Returns the number of the first message that is left.
    fn deliver(&self, numbers: Range<u64>, rest: &mut &[u8]) -> u64 {
        let end = numbers.end;
        for number in numbers {
            let Some(bytes) = wire::next_message(rest) else {
                self.reject(number, end, "a batch is cut short".into());
                break;
            };
            let decoded = reply::decode(bytes, number, &self.upstream);
            match decoded.map(|message| self.target.deliver(message)) {
                Ok(Ok(())) if self.source.is_paused() => return number + 1,
                Ok(Ok(())) => {}
                // Told before the message is dropped, when its reply would say "unanswered".
                Ok(Err(refused)) => {
                    if refused.reason != Failure::Closed {
                        self.target.gap(end - number);
                    }
                    self.lose(number, end, refused.reason.to_string());
                    break;
                }
                Err(cause) => self.reject(number, number + 1, cause),
            }
        }
        end
    }

    fn reject(&self, from: u64, to: u64, cause: String) {
        self.target.gap(to - from);
        self.report(EventKind::Undecodable(cause.as_str().into()));
        self.lose(from, to, cause);
    }

    fn lose(&self, from: u64, to: u64, cause: String) {
        self.upstream.tell(News::Lost { from, to, cause }, &[]);
    }

    /// It also shows the sender that this end is alive.
    fn give_credit(&self) {
        let window = self.upstream.broker.window;
        self.upstream.tell(News::Credit { settled: self.settled, window }, &[]);
    }

    fn report(&self, kind: EventKind) {
        self.upstream.broker.report(&self.name, kind);
    }
}
