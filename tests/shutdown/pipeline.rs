//! The plain actors that items pass through, and the sinks.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use pinloop::codec::Lines;
use pinloop::sim::{self, Sim};
use pinloop::{
    Actor, Addr, Backlog, Capacity, Connect, Connection, Context, Exit, Group, SocketOptions, task,
};

use super::case::{Behavior, Case, Flush, STEP, Sink};

pub const SINK_ADDRESS: &str = "127.0.0.1:10";
/// The duration of the job or task that `stopped` starts.
const FLUSH_DURATION: Duration = Duration::from_millis(10);

pub type Item = usize;

/// What the actors of one run record.
#[derive(Debug, Default)]
pub struct Ledger {
    pub accepted_items: Vec<Item>,
    pub stored_items: Vec<Item>,
    /// The response lines that clients are owed, with the client's index.
    pub expected_lines: Vec<(usize, String)>,
    pub open_client_count: usize,
    /// The positions in the pipeline of its plain actors, in the order in which they stopped.
    pub stop_order: Vec<usize>,
    pub stopped_with_open_clients: bool,
    /// Items that entered a `Backlog` after the shutdown had begun.
    pub late_backlog_item_count: usize,
    pub is_shutting_down: bool,
}

#[derive(Clone, Default)]
pub struct SharedLedger(Arc<Mutex<Ledger>>);

impl SharedLedger {
    pub fn lock(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap()
    }

    fn record_stop(&self, position: usize) {
        let mut ledger = self.lock();
        ledger.stop_order.push(position);
        ledger.stopped_with_open_clients |= ledger.open_client_count > 0;
    }
}

#[derive(Clone)]
pub enum Message {
    Item(Item),
    /// From the actor's own timer.
    Timeout,
    /// From the ticker. It is ignored.
    Tick,
}

/// Spawns the pipeline, and returns its entrance.
pub fn spawn_pipeline(case: &Case, sim: &Sim, ledger: &SharedLedger) -> Addr<Message> {
    let entrance = Arc::new(Mutex::new(None));
    if case.has_ticker {
        let target = entrance.clone();
        sim.spawn(|| Ticker(target)).unwrap();
    }
    let slots: Vec<Slot> = (0..=case.stages.len()).map(|_| Slot::default()).collect();
    let mut positions: Vec<_> = (0..slots.len()).rev().collect();
    positions.rotate_left(usize::from(case.is_sink_spawned_last));
    for position in positions {
        let addr = match case.stages.get(position) {
            None => spawn_sink(case, sim, ledger.clone()),
            Some(stage) => {
                let loops = sim.each().nth(stage.loop_index % case.loop_count).unwrap();
                let config = StageConfig {
                    behavior: stage.behavior,
                    position,
                    next: slots[position + 1].clone(),
                    ledger: ledger.clone(),
                };
                match stage.type_index {
                    0 => loops.spawn(|| StageActor::<0>::new(config)).unwrap(),
                    1 => loops.spawn(|| StageActor::<1>::new(config)).unwrap(),
                    _ => loops.spawn(|| StageActor::<2>::new(config)).unwrap(),
                }
            }
        };
        *slots[position].lock().unwrap() = Some(addr);
    }
    let first = get_addr(&slots[0]);
    *entrance.lock().unwrap() = Some(first.clone());
    first
}

/// The address of an actor that may be spawned after its sender.
type Slot = Arc<Mutex<Option<Addr<Message>>>>;

fn get_addr(slot: &Slot) -> Addr<Message> {
    slot.lock().unwrap().clone().unwrap()
}

fn spawn_sink(case: &Case, sim: &Sim, ledger: SharedLedger) -> Addr<Message> {
    let (position, saves_on_stop) = (case.stages.len(), case.sink == Sink::FinalSave);
    if let Sink::Remote(_) = case.sink {
        let options = SocketOptions::default().send_buffer(4);
        return sim.connect(Connect::new(SINK_ADDRESS).options(options), || RemoteSink).unwrap();
    }
    sim.spawn(move || Store { position, saves_on_stop, items: Vec::new(), ledger }).unwrap()
}

struct Ticker(Slot);

impl Actor for Ticker {
    type Message = ();

    fn started(&mut self, cx: &mut Context<Self>) {
        cx.every(4 * STEP, || ()).unwrap();
    }

    fn message(&mut self, (): (), _: &mut Context<Self>) {
        let _ = get_addr(&self.0).send(Message::Tick);
    }
}

struct StageConfig {
    behavior: Behavior,
    position: usize,
    next: Slot,
    ledger: SharedLedger,
}

struct StageActor<const TYPE_INDEX: usize> {
    config: StageConfig,
    group: Group<Message>,
    batch: Vec<Item>,
    backlog: Backlog<Item>,
}

/// Ignores refusals, which the report must count.
fn send_items(receiver: &Addr<Message>, items: impl IntoIterator<Item = Item>) {
    for item in items {
        let _ = receiver.send(Message::Item(item));
    }
}

impl<const TYPE_INDEX: usize> StageActor<TYPE_INDEX> {
    fn new(config: StageConfig) -> Self {
        let backlog = Backlog::new(Capacity::items(100, 200)).unwrap();
        Self { config, group: Group::new(), batch: Vec::new(), backlog }
    }
}

impl<const TYPE_INDEX: usize> Actor for StageActor<TYPE_INDEX> {
    type Message = Message;

    fn started(&mut self, cx: &mut Context<Self>) {
        match self.config.behavior {
            Behavior::Publishes => _ = self.group.join(get_addr(&self.config.next)),
            Behavior::Throttles { period, .. } => _ = cx.every(period, || Message::Timeout),
            _ => {}
        }
    }

    fn message(&mut self, message: Message, cx: &mut Context<Self>) {
        let next = get_addr(&self.config.next);
        match (message, self.config.behavior) {
            (Message::Item(item), Behavior::Forwards) => send_items(&next, [item]),
            (message @ Message::Item(_), Behavior::Publishes) => _ = self.group.publish(message),
            (Message::Item(item), Behavior::Sleeps(duration)) => {
                cx.spawn(async move |_| {
                    task::sleep(duration).await;
                    send_items(&next, [item]);
                    Ok(())
                });
            }
            (Message::Item(item), Behavior::Batches { delay, .. }) => {
                if self.batch.is_empty() {
                    cx.after(delay, Message::Timeout);
                }
                self.batch.push(item);
            }
            (Message::Timeout, Behavior::Batches { job_duration, .. }) => {
                let batch = std::mem::take(&mut self.batch);
                let job = move || {
                    sim::spend(job_duration);
                    batch
                };
                cx.offload_then(job, move |_, batch, _| {
                    send_items(&next, batch.unwrap_or_default())
                });
            }
            (Message::Item(item), Behavior::Throttles { .. }) => {
                let mut ledger = self.config.ledger.lock();
                ledger.late_backlog_item_count += usize::from(ledger.is_shutting_down);
                self.backlog.push(1, item).unwrap();
            }
            (Message::Timeout, _) => send_items(&next, self.backlog.pop()),
            (Message::Tick, _) => {}
        }
    }

    fn stopped(&mut self, _: &Exit, cx: &mut Context<Self>) {
        self.config.ledger.record_stop(self.config.position);
        let (Behavior::Batches { flush, .. } | Behavior::Throttles { flush: Some(flush), .. }) =
            self.config.behavior
        else {
            return;
        };
        let next = get_addr(&self.config.next);
        let mut items = std::mem::take(&mut self.batch);
        items.extend(std::iter::from_fn(|| self.backlog.pop()));
        match flush {
            Flush::Send => send_items(&next, items),
            Flush::Job => {
                let job = move || {
                    sim::spend(FLUSH_DURATION);
                    send_items(&next, items);
                };
                cx.offload_then(job, |_, _, _| {});
            }
            Flush::Task => {
                cx.spawn(async move |_| {
                    task::sleep(FLUSH_DURATION).await;
                    send_items(&next, items);
                    Ok(())
                });
            }
            Flush::Panic => std::panic::resume_unwind(Box::new("the flush failed")),
        }
    }
}

struct Store {
    position: usize,
    saves_on_stop: bool,
    items: Vec<Item>,
    ledger: SharedLedger,
}

impl Actor for Store {
    type Message = Message;

    fn message(&mut self, message: Message, _: &mut Context<Self>) {
        match message {
            Message::Item(item) if self.saves_on_stop => self.items.push(item),
            Message::Item(item) => self.ledger.lock().stored_items.push(item),
            Message::Timeout | Message::Tick => {}
        }
    }

    fn stopped(&mut self, _: &Exit, cx: &mut Context<Self>) {
        self.ledger.record_stop(self.position);
        if self.saves_on_stop {
            let (ledger, items) = (self.ledger.clone(), std::mem::take(&mut self.items));
            cx.offload_then(move || ledger.lock().stored_items.extend(items), |_, _, _| {});
        }
    }
}

struct RemoteSink;

impl Connection for RemoteSink {
    type Codec = Lines;
    type Message = Message;

    fn frame(&mut self, _: &[u8], _: &mut Context<Self>) {}

    fn message(&mut self, message: Message, cx: &mut Context<Self>) {
        if let Message::Item(item) = message {
            cx.write(super::server::format_line('i', item));
        }
    }
}
