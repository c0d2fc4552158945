//! The life of an actor: its states, and the one function that moves between them.
//!
//! ```text
//! Created -> Opening -> Running -> Stopping -> Draining -> Finishing -> Closing -> Flushing -> Ended
//!               ^                     '--- with no connection to close --------------^           |
//!               '----------------------- RestartPending <-- if it is restarted -- Finalizing <---'
//! ```

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lifecycle {
    /// It is not built yet. Mail queues.
    Created,
    /// It waits to be restarted. Mail queues.
    RestartPending,
    /// Its socket is connecting or shaking hands. Mail queues.
    Opening,
    Running,
    /// It was told to stop during the current callback.
    Stopping,
    /// It gets no more frames, and handles the mail that was queued when the close began.
    Draining,
    /// It waits for its requests. The `closing` callback is next.
    Finishing,
    /// It waits for the requests that `closing` made.
    Closing,
    /// It gets no more callbacks. Its socket delivers what was written.
    Flushing,
    /// `stopped` is next.
    Ended,
    /// `stopped` runs, and then the work that it began.
    Finalizing,
}

/// What can happen to an actor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Build,
    Start,
    /// A graceful end is asked for.
    Stop,
    /// A connection begins its close.
    Close,
    /// The mail from before the close has been handled.
    Drained,
    /// It has no request in flight to wait for.
    Settled,
    /// Its code panicked, or a task failed.
    Fail,
    End,
    /// `stopped` is about to run.
    Finalize,
    /// Its policy grants a restart.
    Rest,
}

impl Lifecycle {
    /// The state after `step`. A step that does not apply, such as a second stop, changes nothing.
    #[must_use]
    pub fn after(self, step: Step) -> Self {
        match (self, step) {
            (Self::Ended, Step::Finalize) => Self::Finalizing,
            (Self::Finalizing, Step::Rest) => Self::RestartPending,
            (Self::Finalizing, _) => self,
            (Self::Created | Self::RestartPending, Step::Build) => Self::Opening,
            (Self::Opening, Step::Start) => Self::Running,
            (Self::Running, Step::Stop) => Self::Stopping,
            (Self::Stopping, Step::Close) => Self::Draining,
            (Self::Draining, Step::Drained) => Self::Finishing,
            (Self::Finishing, Step::Settled) => Self::Closing,
            (Self::Stopping | Self::Closing, Step::Settled) => Self::Flushing,
            // What it wrote is still delivered, unless that is what fails.
            (Self::Flushing | Self::Ended, Step::Fail) => Self::Ended,
            (_, Step::Fail) => Self::Flushing,
            (_, Step::End) => Self::Ended,

            _ => self,
        }
    }

    /// Whether mail, timers and notices reach the actor.
    #[inline]
    pub fn is_active(self) -> bool {
        self == Self::Running || self.is_closing()
    }

    #[inline]
    pub fn runs_tasks(self) -> bool {
        self.is_active() || self == Self::Finalizing
    }

    /// Whether a connection is finishing what it had accepted.
    #[inline]
    pub fn is_closing(self) -> bool {
        matches!(self, Self::Draining | Self::Finishing | Self::Closing)
    }
}

#[cfg(test)]
mod tests {
    use super::Lifecycle::{self, *};
    use super::Step::{self, *};

    const STEPS: [Step; 10] =
        [Build, Start, Stop, Close, Drained, Settled, Fail, End, Finalize, Rest];

    /// Every step that changes a state, besides `End`.
    const TABLE: [(Lifecycle, &[(Step, Lifecycle)]); 11] = [
        (Created, &[(Build, Opening), (Fail, Flushing)]),
        (RestartPending, &[(Build, Opening), (Fail, Flushing)]),
        (Opening, &[(Start, Running), (Fail, Flushing)]),
        (Running, &[(Stop, Stopping), (Fail, Flushing)]),
        (Stopping, &[(Close, Draining), (Settled, Flushing), (Fail, Flushing)]),
        (Draining, &[(Drained, Finishing), (Fail, Flushing)]),
        (Finishing, &[(Settled, Closing), (Fail, Flushing)]),
        (Closing, &[(Settled, Flushing), (Fail, Flushing)]),
        (Flushing, &[(Fail, Ended)]),
        (Ended, &[(Finalize, Finalizing)]),
        (Finalizing, &[(Rest, RestartPending)]),
    ];

    #[test]
    fn every_step_from_every_state_follows_the_table() {
        for (lifecycle, changes) in TABLE {
            for step in STEPS {
                let listed = changes.iter().find(|(by, _)| *by == step).map(|(_, next)| *next);
                let expected = if step == End && lifecycle != Finalizing {
                    Ended
                } else {
                    listed.unwrap_or(lifecycle)
                };
                assert_eq!(lifecycle.after(step), expected, "{step:?} from {lifecycle:?}");
                assert!(expected >= lifecycle || step == Rest, "only a restart goes back");
            }
        }
    }
}
