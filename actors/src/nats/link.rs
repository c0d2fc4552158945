//! The sending side of an import. It finds the receiver, limits how many batches are unconfirmed,
//! and reports each message or ask that is lost. Nothing is ever sent twice.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use async_nats::{Message, StatusCode, Subject};
use futures_util::{FutureExt, StreamExt, stream};
use pinloop::Failure;
use tokio::sync::mpsc::UnboundedReceiver;

use super::EventKind;
use super::broker::{BEATS, Broker};
use super::proxy::{Batch, Handover};
use super::reply::Waiter;
use super::wire::{self, AskId, Farewell, Frame, News};

const NOBODY: &str = "nothing is exported under this name";
const GONE: &str = "it has ended, or has left the broker";

/// Where a link leads.
pub struct Route {
    pub name: Arc<str>,
    /// Where to ask for the receiver's own subject.
    pub subject: Subject,
    /// Links with one `sender` come one after another, and the receiver keeps them in order.
    pub sender: u64,
    /// Whether to look for a receiver again after losing one, or to end.
    pub rejoins: bool,
}

struct Link {
    broker: Arc<Broker>,
    route: Route,
    inbox: Subject,
    stop_proxy: Box<dyn Fn() + Send>,
    contact: Contact,
    /// The subject of the latest receiver.
    peer: Option<Subject>,
    /// Heartbeats since the receiver was heard.
    silent: u32,
    window: usize,
    /// The serial that the next frame from the receiver should have.
    serial: u64,
    waiting: VecDeque<Batch>,
    sent: VecDeque<Batch>,
    asks: BTreeMap<AskId, Waiter>,
    /// The number after the last message that was sent or given up.
    next: u64,
    /// The receiver has settled every message below this.
    confirmed: u64,
    /// No message below this is reported lost again.
    written_off: u64,
    /// Messages given up since the last heartbeat, which are reported together.
    unreported: u64,
    farewell: Option<Farewell>,
}

enum Contact {
    /// Batches wait, for up to the timeout. `told` is whether an event has said so.
    Seeking {
        told: bool,
    },
    Open,
    /// Batches are given up, for this reason.
    Down(Arc<str>),
}

/// Runs until the proxy has ended and all that it handed over is accounted for.
pub fn run(
    broker: Arc<Broker>,
    route: Route,
    mut batches: UnboundedReceiver<Handover>,
    stop_proxy: Box<dyn Fn() + Send>,
) -> impl Future<Output = ()> {
    let unfinished = broker.links.subscribe();
    let mut link = Link::new(broker.clone(), route, stop_proxy);
    async move {
        let _unfinished = unfinished;
        let (inbox, subject) = (link.inbox.clone(), link.route.subject.clone());
        // The client may take its time while the broker is away, and heartbeats cannot wait.
        let subscribing = async {
            let subscriber = broker.client.subscribe(inbox.clone()).await;
            broker.post(&subject, Some(&inbox), &Frame::Open, &[]);
            stream::iter(subscriber).flatten()
        };
        let (mut frames, mut beats) = (pin!(subscribing.flatten_stream()), broker.heartbeat());
        while !link.is_finished() {
            tokio::select! {
                Some(frame) = frames.next() => link.receive(&frame),
                handover = batches.recv(), if link.farewell.is_none() => link.take(handover),
                _ = beats.tick() => link.beat(),
            }
            link.send_waiting();
        }
        link.close();
    }
}

impl Link {
    fn new(broker: Arc<Broker>, route: Route, stop_proxy: Box<dyn Fn() + Send>) -> Self {
        Self {
            inbox: broker.inbox(),
            broker,
            route,
            stop_proxy,
            contact: Contact::Seeking { told: false },
            peer: None,
            silent: 0,
            window: 0,
            serial: 0,
            waiting: VecDeque::new(),
            sent: VecDeque::new(),
            asks: BTreeMap::new(),
            next: 0,
            confirmed: 0,
            written_off: 0,
            unreported: 0,
            farewell: None,
        }
    }

    fn take(&mut self, handover: Option<Handover>) {
        match handover {
            Some(Handover::Batch(batch)) => {
                self.waiting.push_back(batch);
                // The receiver may be back, so the batch gets one try.
                match self.contact {
                    Contact::Down(_) if !self.route.rejoins => self.give_up_waiting(),
                    Contact::Down(_) if self.waiting.len() == 1 => self.probe(),
                    _ => {}
                }
            }
            Some(Handover::End { evicted: true }) => {
                self.report(EventKind::EvictedPeer);
                self.farewell = Some(Farewell::Evicted);
            }
            _ => self.farewell = Some(Farewell::Done),
        }
    }

    fn send_waiting(&mut self) {
        while matches!(self.contact, Contact::Open)
            && self.sent.len() < self.window
            && self.broker.is_connected()
            && let Some(mut batch) = self.waiting.pop_front()
        {
            self.send_data(batch.first, batch.count, &mem::take(&mut batch.body));
            self.asks.extend(mem::take(&mut batch.asks));
            self.next = batch.end();
            self.sent.push_back(batch);
        }
    }

    fn receive(&mut self, message: &Message) {
        let is_open = matches!(self.contact, Contact::Open);
        if message.status == Some(StatusCode::NO_RESPONDERS) {
            match is_open || !self.route.rejoins {
                true => self.lose_contact(GONE, !self.route.rejoins),
                false if self.silent >= BEATS => self.lose_contact(NOBODY, true),
                false => {}
            }
            return;
        }
        match wire::open(&message.payload) {
            Ok((Frame::Hello { subject }, _)) if self.is_seeking() => self.meet(subject.into()),
            Ok((Frame::Back { serial, news }, body)) if is_open => {
                if mem::replace(&mut self.serial, serial.wrapping_add(1)) != serial {
                    self.write_off(0..self.next, "frames from the receiver were lost");
                }
                self.silent = 0;
                self.learn(news, &body);
            }
            Ok(_) => {}
            Err(cause) => self.lose_contact(&cause, true),
        }
    }

    fn meet(&mut self, peer: Subject) {
        self.report_given_up();
        if self.peer.replace(peer.clone()).is_some_and(|old| old != peer) {
            self.report(EventKind::Restarted);
            self.serial = 0;
        }
        // No batch leaves before the first credit, by when earlier losses have come to light.
        (self.contact, self.silent, self.window) = (Contact::Open, 0, 0);
        self.probe();
    }

    fn learn(&mut self, news: News, body: &[u8]) {
        match news {
            News::Credit { settled, window } => {
                (self.confirmed, self.window) = (settled.min(self.next), window.into());
                while self.sent.pop_front_if(|batch| batch.end() <= settled).is_some() {}
            }
            News::Lost { from, to, cause } => self.write_off(from..to.min(self.next), &cause),
            News::Answer { ask, fault } => {
                if let Some(tell) = self.asks.remove(&ask) {
                    tell(fault.map_or(Ok(body), |fault| Err(fault.into())));
                }
            }
        }
    }

    fn beat(&mut self) {
        self.silent = self.silent.saturating_add(1);
        match self.contact {
            Contact::Down(_) => self.give_up_waiting(),
            // One beat late, so that the broker can say first that nobody has the name.
            _ if self.silent > BEATS => self.lose_contact(&self.broker.silence(), true),
            _ => {}
        }
        self.report_given_up();
        self.probe();
    }

    /// Sends a heartbeat, or asks for a receiver.
    fn probe(&self) {
        if matches!(self.contact, Contact::Open) {
            self.send_data(self.next, 0, &[]);
        } else if self.is_seeking() {
            self.broker.post(&self.route.subject, Some(&self.inbox), &Frame::Open, &[]);
        }
    }

    /// Writes off what was sent. What waits is given up too if `is_final`.
    fn lose_contact(&mut self, cause: &str, is_final: bool) {
        if matches!(self.contact, Contact::Open | Contact::Seeking { told: false }) {
            self.report(EventKind::Unreachable(cause.into()));
        }
        self.write_off(0..self.next, cause);
        self.sent.clear();
        if is_final {
            self.contact = Contact::Down(cause.into());
            self.give_up_waiting();
        } else {
            self.contact = Contact::Seeking { told: true };
            self.probe();
        }
        if !self.route.rejoins {
            (self.stop_proxy)();
        }
    }

    /// Reports those of these messages that are unconfirmed, and fails all their asks.
    fn write_off(&mut self, numbers: Range<u64>, cause: &str) {
        if numbers.is_empty() {
            return;
        }
        let from = numbers.start.max(self.written_off);
        let overlap =
            |batch: &Batch| batch.end().min(numbers.end).saturating_sub(batch.first.max(from));
        let (count, cause) = (self.sent.iter().map(overlap).sum(), Arc::<str>::from(cause));
        self.written_off = self.written_off.max(numbers.end);
        if count > 0 {
            self.report(EventKind::Lost { count, cause: cause.clone() });
        }
        for (_, tell) in self.asks.extract_if((numbers.start, 0)..(numbers.end, 0), |_, _| true) {
            tell(Err(Failure::Unavailable(cause.clone())));
        }
    }

    fn give_up_waiting(&mut self) {
        let Contact::Down(cause) = &self.contact else { return };
        for batch in self.waiting.drain(..) {
            self.next = batch.end();
            self.unreported += u64::from(batch.count);
            for (_, tell) in batch.asks {
                tell(Err(Failure::Unavailable(cause.clone())));
            }
        }
    }

    fn report_given_up(&mut self) {
        if let (Contact::Down(cause), count @ 1..) =
            (&self.contact, mem::take(&mut self.unreported))
        {
            self.report(EventKind::Lost { count, cause: cause.clone() });
        }
    }

    fn close(&mut self) {
        self.report_given_up();
        let why = match (self.farewell, &self.contact) {
            (Some(Farewell::Evicted), _) => Farewell::Evicted,
            (_, Contact::Open) => Farewell::Done,
            _ => Farewell::GaveUp,
        };
        self.send(&Frame::Close { sender: self.route.sender, next: self.next, why }, &[]);
    }

    fn is_seeking(&self) -> bool {
        match self.contact {
            Contact::Seeking { .. } => true,
            Contact::Open => false,
            Contact::Down(_) => self.route.rejoins,
        }
    }

    fn is_finished(&self) -> bool {
        self.farewell.is_some()
            && self.waiting.is_empty()
            && self.sent.is_empty()
            && self.asks.is_empty()
    }

    fn send_data(&self, first: u64, count: u32, body: &[u8]) {
        let (sender, confirmed) = (self.route.sender, self.confirmed);
        self.send(&Frame::Data { sender, confirmed, first, count }, body);
    }

    fn send(&self, frame: &Frame, body: &[u8]) {
        if let Some(peer) = &self.peer {
            self.broker.post(peer, Some(&self.inbox), frame, body);
        }
    }

    fn report(&self, kind: EventKind) {
        self.broker.report(&self.route.name, kind);
    }
}

/// The node's thread drops the links that are not finished when its runtime has shut down.
impl Drop for Link {
    fn drop(&mut self) {
        let cause = "this node has shut down";
        self.write_off(0..self.next, cause);
        self.contact = Contact::Down(cause.into());
        self.give_up_waiting();
        self.report_given_up();
    }
}
