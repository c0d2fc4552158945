//! Work that is divided equally among `--loops` pinned loops.

use anyhow::Result;
use pinloop::codec::{Encoded, Lines};
use pinloop::{Actor, Addr, Context, Group, Loops, Outcome, Runtime};

use crate::actors::{Parent, Producer, Receiver, join_actor};
use crate::common::Options;
use crate::common::workload::{Measurement, OrderChecker, measure};

const MEMBERS_PER_LOOP: u64 = 500;
const SUBMITTERS_PER_LOOP: u64 = 50;
const JOBS_IN_FLIGHT: u64 = 16;

fn start_pinned_runtime(options: &Options) -> Result<(Runtime, Vec<Loops>)> {
    let builder = Runtime::builder().loops(options.loops).workers(options.loops);
    let runtime = builder.pin_to_cpus(true).build()?;
    let loops = runtime.each().collect();
    Ok((runtime, loops))
}

fn spawn_on_each<A: Actor>(
    loops: &[Loops],
    count_per_loop: u64,
    make: impl FnOnce() -> A + Copy + Send + 'static,
) -> Result<Vec<Addr<A::Message>>> {
    let mut actors = Vec::new();
    for target in loops {
        for _ in 0..count_per_loop {
            actors.push(target.spawn(make)?);
        }
    }
    Ok(actors)
}

pub fn spawn_actors(options: &Options, count: u64) -> Result<Measurement> {
    let (_runtime, loops) = start_pinned_runtime(options)?;
    let share = count / loops.len() as u64;
    measure(count, || {
        spawn_on_each(&loops, 1, move || Parent::new(share))?.iter().try_for_each(join_actor)
    })
}

pub fn publish_lines(options: &Options, count: u64) -> Result<Measurement> {
    let (_runtime, loops) = start_pinned_runtime(options)?;
    let member_count = MEMBERS_PER_LOOP * loops.len() as u64;
    let share = count.div_ceil(member_count * loops.len() as u64);
    let line_count = share * loops.len() as u64;
    let members = spawn_on_each(&loops, MEMBERS_PER_LOOP, move || Member(line_count))?;
    let group = Group::new();
    for member in &members {
        group.join(member.clone());
    }
    measure(line_count * member_count, || {
        for target in &loops {
            let group = group.clone();
            let publish = move |_| {
                Encoded::new(&mut Lines::default(), [b'x'; 63])
                    .is_ok_and(|line| group.publish(line).is_ok())
            };
            target.spawn(move || Producer::new(share, publish))?;
        }
        members.iter().try_for_each(join_actor)
    })
}

pub fn send_to_one_actor(options: &Options, count: u64) -> Result<Measurement> {
    let (_runtime, loops) = start_pinned_runtime(options)?;
    let share = count / loops.len() as u64;
    let receiver = loops[0].spawn(move || Receiver(OrderChecker::new(count)))?;
    measure(count, || {
        for (index, target) in loops.iter().enumerate() {
            let addr = receiver.clone();
            target.spawn(move || Producer::new(share, move |n| addr.send((index, n)).is_ok()))?;
        }
        join_actor(&receiver)
    })
}

pub fn offload_jobs(options: &Options, count: u64) -> Result<Measurement> {
    let (_runtime, loops) = start_pinned_runtime(options)?;
    let share = count / (SUBMITTERS_PER_LOOP * loops.len() as u64);
    let make = move || Submitter { submitted: 0, finished: 0, count: share };
    measure(count, || {
        spawn_on_each(&loops, SUBMITTERS_PER_LOOP, make)?.iter().try_for_each(join_actor)
    })
}

/// Stops after this many lines.
struct Member(u64);

impl Actor for Member {
    type Message = Encoded<Lines>;

    fn message(&mut self, _: Encoded<Lines>, cx: &mut Context<Self>) {
        self.0 -= 1;
        if self.0 == 0 {
            cx.stop();
        }
    }
}

struct Submitter {
    submitted: u64,
    finished: u64,
    count: u64,
}

impl Submitter {
    fn submit_job(&mut self, cx: &mut Context<Self>) {
        let number = self.submitted;
        if number < self.count {
            self.submitted += 1;
            cx.offload(move || number);
        }
    }
}

impl Actor for Submitter {
    type Message = Outcome<u64>;

    fn started(&mut self, cx: &mut Context<Self>) {
        for _ in 0..JOBS_IN_FLIGHT {
            self.submit_job(cx);
        }
    }

    fn message(&mut self, outcome: Outcome<u64>, cx: &mut Context<Self>) {
        assert_eq!(outcome, Ok(self.finished));
        self.finished += 1;
        if self.finished == self.count { cx.stop() } else { self.submit_job(cx) }
    }
}
