//! Decides which loop or worker takes the next step, and when the clock jumps.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use super::world::{Shared, World};
use crate::driver::{Step, Time, Worker};
use crate::event_loop::{EventLoop, LoopHandle, MakeLoop};
use crate::pressure::thread_context;

const PATIENCE: Duration = Duration::from_secs(3600);
const PATIENCE_IN_STEPS: u32 = 5_000_000;
/// mio rounds a wait up to this.
const POLL_NANOS: u128 = 1_000_000;

thread_local! {
    /// The simulations that live on this thread.
    static LIVING: Cell<usize> = const { Cell::new(0) };
    static RUNNING: RefCell<Option<Running>> = const { RefCell::new(None) };
}

enum Running {
    Callback(Shared),
    /// With the time that it has spent.
    Job(Duration),
}

/// Makes the callback or job that calls it take this much virtual time. Outside a simulation,
/// it sleeps.
///
/// A job keeps its worker for that long, and its outcome comes at the end, while all else goes
/// on. A callback is one step, so nothing else runs meanwhile; to hold up one loop alone, use
/// [`Sim::stall`](super::Sim::stall).
pub fn spend(span: Duration) {
    RUNNING.with_borrow_mut(|running| match running {
        Some(Running::Callback(world)) => {
            let mut world = world.lock();
            world.now = world.now + span;
        }
        Some(Running::Job(spent)) => *spent = spent.saturating_add(span),
        None => std::thread::sleep(span),
    });
}

pub(super) struct Scheduler {
    pub world: Shared,
    threads: RefCell<Vec<Thread>>,
}

struct Thread {
    name: String,
    body: Body,
    /// Its share of the steps. Uneven shares reach the orders in which one gets far ahead.
    weight: u32,
    /// Until then it is in a slow job, or was stalled by the test.
    busy_until: Time,
    /// Until then it was stalled by chance.
    stalled_until: Time,
}

enum Body {
    /// Choosing the wait is a step of its own, so that a send can come just before it.
    Loop {
        event_loop: Box<EventLoop>,
        loop_handle: Arc<LoopHandle>,
        poller: usize,
        wait: Option<Wait>,
    },
    /// It is `idle` if it has found no job, and nothing has happened since.
    Worker { worker: Box<dyn Worker>, idle: bool },
}

#[derive(Clone, Copy)]
struct Wait {
    chosen: Option<Duration>,
    until: Time,
}

impl Scheduler {
    pub fn new(world: Shared, loops: impl Iterator<Item = (Arc<LoopHandle>, MakeLoop)>) -> Self {
        LIVING.set(LIVING.get() + 1);
        thread_context::allow_blocking(false);
        let threads = loops.enumerate().map(|(poller, (loop_handle, make))| {
            Thread::new(
                loop_handle.name.to_string(),
                Body::Loop { event_loop: Box::new(make()), loop_handle, poller, wait: None },
                &world,
            )
        });
        let scheduler = Self { threads: RefCell::new(threads.collect()), world };
        scheduler.hire();
        scheduler
    }

    pub fn now(&self) -> Time {
        self.world.lock().now
    }

    /// Runs one step, or else moves the clock to the next. False when it has reached `end`, or
    /// nothing will ever happen.
    pub fn step(&self, end: Time) -> bool {
        self.hire();
        let mut threads = self.threads.borrow_mut();
        let mut world = self.world.lock();
        world.ring_alarms();
        if world.now >= end {
            return false;
        }
        let Some(chosen) = choose(&threads, &mut world) else {
            let timer_id = world.alarms.first().map(|(at, _)| *at);
            let next = threads.iter().map(|thread| thread.due(&world)).chain(timer_id);
            let next = next.fold(end, Time::min);
            if next != Time::NEVER {
                world.now = next;
            }
            return next != Time::NEVER;
        };
        let faults = world.faults;
        if world.chance(faults.stalls.min(0.9)) {
            threads[chosen].stalled_until = world.now + world.up_to(faults.longest_stall);
            return true;
        }
        drop(world);
        match threads[chosen].run(&self.world) {
            Step::Worked => threads.iter_mut().for_each(Thread::rouse),
            Step::Idle => {}
            Step::Finished => drop(threads.remove(chosen)),
        }
        true
    }

    #[track_caller]
    pub fn wait_for<T>(&self, mut look: impl FnMut() -> Option<T>) -> T {
        let (mut end, mut in_time) = (None, true);
        for _ in 0..PATIENCE_IN_STEPS {
            if let Some(found) = look() {
                return found;
            }
            assert!(in_time, "it did not happen within a virtual hour");
            in_time = self.step(*end.get_or_insert_with(|| self.now() + PATIENCE));
        }
        panic!("it did not happen within {PATIENCE_IN_STEPS} steps");
    }

    pub fn is_settled(&self) -> bool {
        let world = self.world.lock();
        let waits = |thread: &Thread| thread.ready_at(&world).max(thread.busy_until) > world.now;
        world.hired.is_empty() && !world.is_connecting() && self.threads.borrow().iter().all(waits)
    }

    /// Returns whether there is a thread of that name.
    pub fn stall(&self, name: &str, span: Duration) -> bool {
        self.hire();
        let mut threads = self.threads.borrow_mut();
        let thread = threads.iter_mut().find(|thread| thread.name == name);
        thread.map(|thread| thread.block(self.now(), span)).is_some()
    }

    /// Has the idle workers look at their pools again.
    pub fn rouse(&self) {
        self.threads.borrow_mut().iter_mut().for_each(Thread::rouse);
    }

    pub fn unfinished(&self) -> Vec<String> {
        self.threads.borrow().iter().map(|thread| thread.name.clone()).collect()
    }

    /// Lets every thread act on the order to exit, however long it was to be held up.
    pub fn wind_up(&self) {
        self.hire();
        for mut thread in self.threads.take() {
            while thread.run(&self.world) == Step::Worked {}
        }
        LIVING.set(LIVING.get() - 1);
        thread_context::allow_blocking(LIVING.get() == 0);
    }

    fn hire(&self) {
        let hired = std::mem::take(&mut self.world.lock().hired);
        for (name, make) in hired {
            let body = Body::Worker { worker: make(), idle: false };
            self.threads.borrow_mut().push(Thread::new(name, body, &self.world));
        }
    }
}

/// Draws lots among the threads that can run now.
fn choose(threads: &[Thread], world: &mut World) -> Option<usize> {
    let (mut chosen, mut total) = (None, 0);
    for (index, thread) in threads.iter().enumerate() {
        if thread.due(world) <= world.now {
            total += thread.weight;
            if world.rng.u32(..total) < thread.weight {
                chosen = Some(index);
            }
        }
    }
    chosen
}

impl Thread {
    fn new(name: String, body: Body, world: &Shared) -> Self {
        let weight = 1 << world.lock().rng.u32(..4);
        Self { name, body, weight, busy_until: Time(0), stalled_until: Time(0) }
    }

    /// When it has something to do. A loop that nobody wakes sleeps on, whatever its inbox holds.
    fn ready_at(&self, world: &World) -> Time {
        match self.body {
            Body::Loop { poller, wait: Some(wait), .. } if !world.has_pending_input(poller) => {
                wait.until
            }
            Body::Worker { idle: true, .. } => Time::NEVER,
            _ => Time(0),
        }
    }

    fn due(&self, world: &World) -> Time {
        self.ready_at(world).max(self.busy_until).max(self.stalled_until)
    }

    fn block(&mut self, now: Time, span: Duration) {
        if let Body::Loop { loop_handle, wait, .. } = &mut self.body
            && self.busy_until <= now
        {
            loop_handle.stats.beat(now.max(Time(1)));
            // So that it takes a step when the block ends, and is seen to be free.
            *wait = None;
        }
        self.busy_until = self.busy_until.max(now + span);
    }

    fn rouse(&mut self) {
        if let Body::Worker { idle, .. } = &mut self.body {
            *idle = false;
        }
    }

    fn run(&mut self, world: &Shared) -> Step {
        match &mut self.body {
            Body::Loop { event_loop, loop_handle, wait, .. } => {
                let Some(Wait { chosen, .. }) = wait.take() else {
                    let chosen = event_loop.choose_wait();
                    loop_handle.stats.rest();
                    *wait = Some(Wait::new(chosen, world.lock().now));
                    return Step::Worked;
                };
                let outer = RUNNING.replace(Some(Running::Callback(world.clone())));
                event_loop.turn(chosen);
                loop_handle.stats.rest();
                RUNNING.set(outer);
                if event_loop.is_finished() { Step::Finished } else { Step::Worked }
            }
            Body::Worker { worker, idle } => {
                let outer = RUNNING.replace(Some(Running::Job(Duration::ZERO)));
                let step = worker.step();
                if let Some(Running::Job(spent)) = RUNNING.replace(outer) {
                    self.busy_until = world.lock().now + spent;
                }
                *idle = step == Step::Idle;
                step
            }
        }
    }
}

impl Wait {
    fn new(chosen: Option<Duration>, now: Time) -> Self {
        let rounded = chosen.map(|span| span.as_nanos().next_multiple_of(POLL_NANOS));
        let until = rounded.map_or(Time::NEVER, |span| now + Duration::from_nanos_u128(span));
        Self { chosen, until }
    }
}
