//! Takes the loops through the phases. Nothing here blocks, so that the simulator can run it too.
//!
//! It polls each loop for its blockers. One round with none is not enough, since a message may be
//! on its way from a loop that has yet to answer to one that has. So a step ends after two such
//! rounds with no work done between them, or at its deadline.

use std::sync::Arc;
use std::time::Duration;

use super::order::{Step, StopOrder};
use super::{Phase, Report, loop_state};
use crate::actor::System;
use crate::arena::Id;
use crate::driver::Time;
use crate::event_loop::{Signal, Wake};

/// Each phase, with the percentage of the deadline by which it ends. The rest is for threads to end.
const PHASES: [(Phase, u32); 6] = [
    (Phase::Drain, 45),
    (Phase::CloseClients, 60),
    (Phase::ResetStalledClients, 75),
    (Phase::ResetClients, 80),
    (Phase::StopActors, 95),
    (Phase::CloseOutbound, 98),
];

pub(crate) struct ShutdownCoordinator {
    system: Arc<System>,
    start: Time,
    timeout: Duration,
    phase: Phase,
    stop_order: StopOrder,
    step_deadline: Time,
    poll_count: u64,
    /// The loops' activity at the last poll, if that found no blocker.
    quiet_activity: Option<u64>,
    /// From the last poll of this step that found any.
    blockers: Vec<String>,
    held_up_by: Vec<String>,
}

impl ShutdownCoordinator {
    pub fn begin(system: Arc<System>, timeout: Duration) -> Self {
        for loop_handle in system.loop_handles() {
            loop_handle.shutdown.begin();
        }
        let start = system.driver.clock().now();
        let mut coordinator = Self {
            system,
            start,
            timeout,
            phase: Phase::Running,
            stop_order: StopOrder::default(),
            step_deadline: start,
            poll_count: 0,
            quiet_activity: None,
            blockers: Vec::new(),
            held_up_by: Vec::new(),
        };
        coordinator.begin_next_step(start);
        coordinator.send_poll();
        coordinator
    }

    /// Returns true once the loops have been told to exit.
    pub fn step(&mut self) -> bool {
        if self.phase == Phase::Exit {
            return true;
        }
        let now = self.system.driver.clock().now();
        let (mut blockers, mut activity, mut has_all_answers) = (Vec::new(), 0, true);
        for loop_handle in self.system.loop_handles() {
            let status = loop_handle.shutdown.status.lock().clone();
            has_all_answers &= status.poll_count == self.poll_count;
            activity += status.activity;
            blockers.extend(status.blockers);
        }
        let is_overdue = now >= self.step_deadline;
        if !has_all_answers && !is_overdue {
            return false;
        }
        // After the loops, since an actor that ends leaves its jobs to the pool.
        for pool in self.system.pools() {
            if pool.has_detached_jobs() || self.phase == Phase::CloseOutbound && pool.queued() > 0 {
                blockers.push(format!("pool {}", pool.config.name));
            }
        }
        let activity = (has_all_answers && blockers.is_empty()).then_some(activity);
        let is_done =
            std::mem::replace(&mut self.quiet_activity, activity) == activity && activity.is_some();
        if !blockers.is_empty() {
            self.blockers = blockers;
        }
        if is_overdue && !is_done {
            self.record_blockers(now);
        }
        if is_overdue || is_done {
            self.begin_next_step(now);
        }
        self.send_poll();
        if self.phase == Phase::Exit {
            self.system.close_pools();
        }
        self.phase == Phase::Exit
    }

    /// Whether threads that have not ended count as stuck.
    pub fn is_overdue(&self) -> bool {
        self.system.driver.clock().now() >= self.start + self.timeout
    }

    pub fn finish(self, stuck_threads: Vec<String>) -> Report {
        let abandoned_jobs = self.system.pools().iter().map(|pool| pool.unstarted()).sum();
        let mut report = Report { abandoned_jobs, stuck_threads, ..Report::default() };
        for loop_handle in self.system.loop_handles() {
            // A stuck loop cannot account for its mail, or release those who wait on it.
            loop_handle.close();
            loop_handle.shutdown.add_to(&mut report);
        }
        if !report.is_clean() {
            report.timed_out = !self.held_up_by.is_empty();
            report.held_up_by = self.held_up_by;
            let Report { cut, lost, stuck_threads, held_up_by, .. } = &report;
            let (cut, lost) = (cut.len(), lost.iter().map(|(_, count)| count).sum::<u64>());
            tracing::warn!(
                cut,
                lost,
                abandoned_jobs,
                ?stuck_threads,
                ?held_up_by,
                "shutdown left work undone"
            );
        }
        report
    }

    /// Names those who have used up a step's time.
    fn record_blockers(&mut self, now: Time) {
        let blocked_loops = self.system.loop_handles().filter_map(|loop_handle| {
            let (since, actor, _) = loop_handle.stats.running()?;
            (now - since > self.timeout / 100).then(|| format!("{actor} ({})", loop_handle.name))
        });
        for name in blocked_loops.chain(self.blockers.drain(..)) {
            if !self.held_up_by.contains(&name) {
                self.held_up_by.push(name);
            }
        }
    }

    fn begin_next_step(&mut self, now: Time) {
        let mut step = Step::new();
        let mut phases = PHASES.into_iter().filter(|(phase, _)| *phase >= self.phase);
        self.phase = loop {
            let Some((phase, percent)) = phases.next() else { break Phase::Exit };
            self.step_deadline = self.start + self.timeout / 100 * percent;
            if phase == Phase::StopActors
                && now < self.step_deadline
                && let Some((next_step, later_count)) = self.stop_order.take_step(&self.system)
            {
                // The steps that follow keep a share, however long this one takes.
                let (remaining, later_count) = (self.step_deadline - now, later_count as u32);
                self.step_deadline =
                    now + (remaining - remaining / (later_count + 3) * later_count / 2);
                step = next_step;
                break phase;
            } else if phase > self.phase && phase != Phase::StopActors {
                break phase;
            }
        };
        self.quiet_activity = None;
        self.blockers.clear();
        let (phase, stall_timeout) = (self.phase, self.timeout / 10);
        for (loop_index, loop_handle) in self.system.loop_handles().enumerate() {
            if phase >= Phase::ResetClients {
                loop_handle.shutdown.close_gate();
            }
            let keys: Vec<Id> =
                step.iter().filter(|it| it.0 == loop_index).map(|it| it.1).collect();
            loop_handle.signal(Signal::Call(Box::new(move |local| {
                loop_state::begin_step(local, phase, stall_timeout, keys);
            })));
        }
    }

    fn send_poll(&mut self) {
        self.poll_count += 1;
        for loop_handle in self.system.loop_handles() {
            loop_handle.signal(Signal::Wake(Id::default(), Wake::ShutdownPoll));
        }
    }
}
