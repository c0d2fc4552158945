//! Replays the events of a run against the guarantees.
//!
//! Bounded: no frame is handled while its origin must be paused, and no shared message is delivered
//! after the `SlowMember` policy must have applied. Isolated: input waits, and a message is lost,
//! only where a rule permits it.

mod endings;

use std::collections::BTreeMap;
use std::time::Duration;

use pinloop::{Exit, SlowMember};

use super::case::{
    Activity, Case, FREEZE, HEALTHY_CLIENT_COUNT, KERNEL_LINES, MAILBOX, OUTPUT, REQUESTS, Reader,
    Route,
};
use super::events::{Event, Message, Origin, TimedEvent};
use super::queue::{CLOCK_TOLERANCE, Class, Queue};
use crate::common::cases::{CheckResult, Counters, ensure, print_events_on_failure};

pub fn check_run(case: &Case, events: &[TimedEvent], counters: &Counters) -> CheckResult {
    let mut model = Model::new(case, events, counters);
    let check_result = events
        .iter()
        .enumerate()
        .try_for_each(|(index, (time, event))| {
            model.advance(index, *time);
            model.apply(event).map_err(|violation| format!("{violation} (event {index})"))
        })
        .and_then(|()| model.check_end());
    print_events_on_failure(&check_result, events);
    check_result
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum QueueId {
    Output(usize),
    Backlog(usize),
    /// The asks in flight that this origin caused.
    Requests(Origin),
}

struct Model<'a> {
    case: &'a Case,
    counters: &'a Counters,
    event_index: usize,
    /// Virtual time, without the freeze.
    now: Duration,
    freeze_time: Option<Duration>,
    last_update_time: Duration,
    queues: BTreeMap<QueueId, Queue>,
    /// By queue, the index and time of the first shared message that found it certainly lagging.
    lagging_since: BTreeMap<QueueId, (usize, Duration)>,
    unhandled_frame_counts: BTreeMap<Origin, usize>,
    clients: Vec<ClientState>,
    asks: BTreeMap<usize, Ask>,
    timed_out_asks: Vec<usize>,
    is_upstream_up: bool,
}

#[derive(Default)]
struct ClientState {
    connect_time: Option<Duration>,
    /// Messages that were sent and not delivered yet, with the index of their `Event::Sent`.
    in_transit: Vec<(Message, usize)>,
    /// The index of the `Event::Sent` of the last message that was delivered.
    last_send_index: usize,
    written_count: usize,
    read_count: usize,
    missed_count: u64,
    reported_missed_count: u64,
    first_miss_time: Option<Duration>,
    /// How it ends, which is known in advance.
    exit: Option<Exit>,
    /// It ends with `Exit::Evicted`, and that has been permitted.
    may_be_evicted: bool,
    has_stopped: bool,
    peer_left_time: Option<Duration>,
}

struct Ask {
    origin: Origin,
    is_for_store: bool,
    overlaps_outage: bool,
    /// The ticks at whose end the upstream had no unhandled input. The second includes the answer.
    unpaused_tick_count: usize,
}

impl<'a> Model<'a> {
    fn new(case: &'a Case, events: &[TimedEvent], counters: &'a Counters) -> Self {
        let mut clients: Vec<_> = case.clients.iter().map(|_| ClientState::default()).collect();
        for (_, event) in events {
            if let Event::Stopped { client, exit } = event {
                // A client that is reset before its first frame has no index.
                if let Some(state) = clients.get_mut(*client) {
                    state.exit = Some(exit.clone());
                }
            }
        }
        Self {
            case,
            counters,
            event_index: 0,
            now: Duration::ZERO,
            freeze_time: None,
            last_update_time: Duration::ZERO,
            queues: BTreeMap::new(),
            lagging_since: BTreeMap::new(),
            unhandled_frame_counts: BTreeMap::new(),
            clients,
            asks: BTreeMap::new(),
            timed_out_asks: Vec::new(),
            is_upstream_up: true,
        }
    }

    fn advance(&mut self, event_index: usize, time: Duration) {
        self.event_index = event_index;
        self.now =
            self.now.max(time.saturating_sub(self.freeze_time.map_or(Duration::ZERO, |_| FREEZE)));
        if self.now > self.last_update_time + CLOCK_TOLERANCE / 5 {
            self.last_update_time = self.now;
            for queue in self.queues.values_mut() {
                queue.update(self.now);
            }
            self.mark_cycles();
        }
    }

    fn apply(&mut self, event: &Event) -> CheckResult {
        match *event {
            Event::InputSent { origin, frame_count } => {
                *self.unhandled_frame_counts.entry(origin).or_default() += frame_count;
                if let Origin::Client(client) = origin {
                    self.clients[client].connect_time.get_or_insert(self.now);
                }
            }
            Event::FrameHandled { origin } => {
                if let Some(count) = self.unhandled_frame_counts.get_mut(&origin) {
                    *count -= 1;
                }
                self.check_not_paused(origin)?;
            }
            Event::Sent { client, message } => {
                self.clients[client].in_transit.push((message, self.event_index));
            }
            Event::Refused { ref failure } => return Err(format!("Isolated: refused: {failure}")),
            Event::Delivered { client, message } => self.check_delivery(client, message)?,
            Event::Lagged { client, missed_count } => {
                self.clients[client].reported_missed_count += missed_count;
            }
            Event::BacklogPushed { client, message } => {
                let class = self.classify(client, message.origin, message.is_shared);
                self.push(QueueId::Backlog(client), message.origin, class)?;
            }
            Event::BacklogPopped { client } => self.pop(QueueId::Backlog(client)),
            Event::Written { client, origin, is_shared } => {
                self.clients[client].written_count += 1;
                let class = self.classify(client, origin, is_shared);
                self.push(QueueId::Output(client), origin, class)?;
            }
            Event::PeerRead { client, line_count } => {
                self.clients[client].read_count += line_count;
                if let Some(queue) = self.queues.get_mut(&QueueId::Output(client)) {
                    queue.drain_up_to(self.clients[client].read_count + KERNEL_LINES, self.now);
                    queue.update(self.now);
                }
            }
            Event::PeerLeft { client } => self.clients[client].peer_left_time = Some(self.now),
            Event::PeerSawEnd { client, is_clean } => {
                let state = &self.clients[client];
                let is_truncated = state.read_count < state.written_count
                    || !matches!(state.exit, Some(Exit::PeerClosed));
                ensure!(
                    is_clean != is_truncated,
                    "Isolated: client {client} saw is_clean={is_clean}, is_truncated={is_truncated}"
                );
            }
            Event::Stopped { client, ref exit } => self.check_exit(client, exit)?,
            Event::Asked { id, origin, is_for_store } => {
                let overlaps_outage = !self.is_upstream_up;
                let ask = Ask { origin, is_for_store, overlaps_outage, unpaused_tick_count: 0 };
                self.asks.insert(id, ask);
                self.push(QueueId::Requests(origin), origin, Class::Own)?;
            }
            Event::Forwarded { id } => {
                let is_expired = self.timed_out_asks.contains(&id);
                ensure!(!is_expired, "Reclaimed: ask {id} was forwarded after its timeout");
            }
            Event::Concluded { id, ref failure } => self.check_outcome(id, failure.as_ref())?,
            Event::UpstreamDown => {
                self.is_upstream_up = false;
                self.unhandled_frame_counts.remove(&Origin::Upstream);
                for ask in self.asks.values_mut() {
                    ask.overlaps_outage = true;
                }
            }
            Event::UpstreamUp => self.is_upstream_up = true,
            Event::UpstreamStopped { ref exit } => {
                ensure!(!self.is_upstream_up, "Isolated: the upstream ended with {exit:?}");
            }
            Event::Frozen => {
                self.freeze_time = Some(self.now);
                for queue in self.queues.values_mut() {
                    if self.counters.exempt_if(
                        !queue.is_empty(),
                        "queue with 100 ms of tolerance for the freeze",
                    ) {
                        queue.freeze_time = self.freeze_time;
                        queue.update(self.now);
                    }
                }
            }
            Event::TickEnded => self.check_idle_state()?,
        }
        Ok(())
    }

    fn classify(&self, client: usize, origin: Origin, is_shared: bool) -> Class {
        if origin == Origin::Client(client) {
            Class::Own
        } else if is_shared || self.case.get_slow_client_policy() != SlowMember::default() {
            Class::Shared
        } else {
            Class::Direct
        }
    }

    fn push(&mut self, id: QueueId, origin: Origin, class: Class) -> CheckResult {
        let (thresholds, drain_limit) = match id {
            QueueId::Output(client) => (OUTPUT, self.clients[client].read_count + KERNEL_LINES),
            QueueId::Backlog(client) => {
                (self.case.clients[client].backlog.unwrap().get_thresholds(), 0)
            }
            QueueId::Requests(_) => (REQUESTS, 0),
        };
        let queue = self.queues.entry(id).or_insert_with(|| Queue::new(thresholds));
        if let (QueueId::Output(client) | QueueId::Backlog(client), Class::Shared) = (id, class) {
            if !queue.is_certainly_lagging(self.now) {
                self.lagging_since.remove(&id);
            } else {
                let current = (self.event_index, self.now);
                let (index, time) = *self.lagging_since.entry(id).or_insert(current);
                // A message that was sent before the policy applied is still delivered.
                if self.clients[client].last_send_index > index {
                    let is_reading = queue.claim_reading(time);
                    ensure!(
                        is_reading,
                        "Bounded: {id:?} has grown since it lagged at event {index}"
                    );
                    self.lagging_since.insert(id, current);
                }
            }
        }
        queue.push(origin, class, drain_limit, self.now);

        // Each queue on the way holds one item above its high watermark.
        let hop_length = MAILBOX.items.high + 1;
        let in_flight_limit = match (origin, self.case.route) {
            // The outcomes of admitted requests are always written.
            _ if class == Class::Own => usize::MAX,
            (Origin::Upstream, Route::Group) => 2 * hop_length,
            (Origin::Upstream, Route::Relayed) => 3 * hop_length,
            _ => hop_length,
        };
        for pause in queue.pauses.iter().filter(|pause| !pause.may_be_lifted) {
            ensure!(
                pause.origin != origin || pause.overrun_count <= in_flight_limit,
                "Bounded: {id:?} received too many messages after {pause:?}"
            );
        }
        Ok(())
    }

    fn pop(&mut self, id: QueueId) {
        self.mark_cycles();
        if let Some(queue) = self.queues.get_mut(&id) {
            queue.pop(self.now);
        }
    }

    /// Returns the input that must be read for the queue to drain.
    fn get_awaited_input(&self, id: QueueId) -> Option<Origin> {
        match id {
            QueueId::Output(_) => None,
            QueueId::Backlog(client) => Some(Origin::Client(client)),
            // The store waits for no connection, since its askers send to none.
            QueueId::Requests(Origin::Client(client))
                if matches!(self.case.clients[client].activity, Activity::PipelinesToStore(_)) =>
            {
                None
            }
            QueueId::Requests(_) => Some(Origin::Upstream),
        }
    }

    /// Whether the queue `id` waits for the input of `origin`, through at most `depth` other pauses.
    fn waits_for(&self, id: QueueId, origin: Origin, depth: usize) -> bool {
        let Some(input) = self.get_awaited_input(id) else { return false };
        input == origin
            || depth > 0
                && self.queues.iter().any(|(next, queue)| {
                    *next != id
                        && queue.pauses.iter().any(|pause| pause.origin == input)
                        && self.waits_for(*next, origin, depth - 1)
                })
    }

    fn mark_cycles(&mut self) {
        let mut on_cycle = Vec::new();
        for (id, queue) in &self.queues {
            for (index, pause) in queue.pauses.iter().enumerate() {
                if !pause.may_be_lifted
                    && queue.is_at_standstill(self.now)
                    && self.waits_for(*id, pause.origin, self.clients.len())
                {
                    on_cycle.push((*id, index));
                }
            }
        }
        for (id, index) in on_cycle {
            self.queues.get_mut(&id).unwrap().pauses[index].may_be_lifted = true;
        }
    }

    fn is_loss_permitted(&self, client: usize) -> bool {
        self.clients[client].may_be_evicted
            || [QueueId::Output(client), QueueId::Backlog(client)]
                .iter()
                .any(|id| self.queues.get(id).is_some_and(|queue| queue.is_loss_permitted))
    }

    /// Whether the client owning queue `id` may be closing, so that the queue pauses nobody.
    fn may_be_closing(&self, id: QueueId) -> bool {
        let (QueueId::Output(client) | QueueId::Backlog(client)) = id else { return false };
        let state = &self.clients[client];
        matches!(state.exit, Some(Exit::Evicted)) && self.is_loss_permitted(client)
            || state.peer_left_time.is_some()
                && matches!(self.case.clients[client].reader, Reader::Resets(_))
    }

    fn check_not_paused(&mut self, origin: Origin) -> CheckResult {
        self.mark_cycles();
        for (id, queue) in &self.queues {
            for pause in queue.pauses.iter().filter(|pause| pause.origin == origin) {
                let Some(rule) = pause.required_by else { continue };
                ensure!(
                    self.counters
                        .exempt_if(pause.may_be_lifted, "pause lifted on a wait-for cycle")
                        || self.counters.exempt_if(
                            self.may_be_closing(*id),
                            "queue of an evicted or reset client"
                        ),
                    "Bounded: a frame of {origin:?} was handled, but {id:?} has {rule}"
                );
            }
        }
        Ok(())
    }

    fn check_delivery(&mut self, client: usize, message: Message) -> CheckResult {
        let in_transit = &mut self.clients[client].in_transit;
        let position = in_transit.iter().position(|(sent, _)| *sent == message);
        let position =
            position.ok_or(format!("Accounted: client {client} got {message:?} late"))?;
        let send_index = in_transit.remove(position).1;
        let skipped: Vec<_> =
            in_transit.extract_if(..position, |(sent, _)| sent.origin == message.origin).collect();
        self.clients[client].last_send_index = send_index;
        for (missed, _) in skipped {
            self.check_miss(client, missed)?;
        }
        let state = &self.clients[client];
        // The gap is reported before the next message that could have been part of it.
        ensure!(
            self.classify(client, message.origin, message.is_shared) != Class::Shared
                || state.missed_count <= state.reported_missed_count,
            "Accounted: client {client} got {message:?} after an unreported gap"
        );
        Ok(())
    }

    fn check_miss(&mut self, client: usize, message: Message) -> CheckResult {
        let class = self.classify(client, message.origin, message.is_shared);
        let is_permitted = self.is_loss_permitted(client) && client >= HEALTHY_CLIENT_COUNT;
        ensure!(
            class == Class::Shared && is_permitted,
            "Isolated: client {client} missed {message:?}"
        );
        self.counters.record_coverage("shared message missed");
        self.clients[client].missed_count += 1;
        self.clients[client].first_miss_time.get_or_insert(self.now);
        Ok(())
    }

    /// Every loop is idle, so unhandled input is paused, and an undelivered message is lost.
    fn check_idle_state(&mut self) -> CheckResult {
        for client in 0..self.clients.len() {
            if self.clients[client].has_stopped {
                continue;
            }
            if matches!(self.clients[client].exit, Some(Exit::Evicted))
                && self.is_loss_permitted(client)
            {
                self.clients[client].may_be_evicted = true;
            }
            for (message, _) in std::mem::take(&mut self.clients[client].in_transit) {
                if !self
                    .counters
                    .exempt_if(self.is_hanging_up(client), "publish to a closing client")
                {
                    self.check_miss(client, message)?;
                }
            }
            self.check_deadlines(client)?;
        }
        for queue in self.queues.values_mut() {
            queue.settle();
        }
        let counts = self.unhandled_frame_counts.iter();
        let paused: Vec<_> = counts.filter(|(_, count)| **count > 0).map(|(it, _)| *it).collect();
        for ask in self.asks.values_mut() {
            ask.unpaused_tick_count += usize::from(!paused.contains(&Origin::Upstream));
        }
        paused.into_iter().try_for_each(|origin| self.check_pause_is_permitted(origin))
    }

    /// Whether the server has read the end of the client's stream, and is closing the connection.
    fn is_hanging_up(&self, client: usize) -> bool {
        matches!(self.case.clients[client].activity, Activity::HangsUp)
            && self.unhandled_frame_counts.get(&Origin::Client(client)) == Some(&0)
    }

    fn check_pause_is_permitted(&mut self, origin: Origin) -> CheckResult {
        if let Origin::Client(client) = origin {
            let state = &self.clients[client];
            if state.has_stopped
                || self.counters.exempt_if(state.may_be_evicted, "input of an evicted client")
            {
                return Ok(());
            }
        }
        let mut reading_queues = Vec::new();
        for (id, queue) in &self.queues {
            for pause in queue.pauses.iter().filter(|pause| pause.origin == origin) {
                if let Some(rule) = pause.required_by {
                    self.counters.record_coverage(rule);
                }
                if pause.class != Class::Shared || queue.is_absorbing_flood(self.now) {
                    return Ok(());
                }
                if queue.may_be_reading(self.now) {
                    reading_queues.push(*id);
                }
            }
        }
        if let [id] = reading_queues[..] {
            self.queues.get_mut(&id).unwrap().claim_reading(self.now);
        }
        ensure!(!reading_queues.is_empty(), "Isolated: no rule permits the pause of {origin:?}");
        Ok(())
    }
}
