//! Pinning a thread to a CPU. A new thread inherits the pin, which is undone for our own.

use core_affinity::CoreId;

pub(super) use self::inherited::unpinned;

/// Returns whether the calling thread is now pinned.
pub(crate) fn pin_to_cpu(cpu: CoreId) -> bool {
    inherited::remember_cpus();
    core_affinity::set_for_current(cpu)
}

#[cfg(target_os = "linux")]
mod inherited {
    use std::cell::Cell;

    use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
    use nix::unistd::Pid;

    const THIS_THREAD: Pid = Pid::from_raw(0);

    thread_local! {
        /// The CPUs that this thread had before it was pinned.
        static CPUS: Cell<Option<CpuSet>> = const { Cell::new(None) };
    }

    pub fn remember_cpus() {
        CPUS.set(sched_getaffinity(THIS_THREAD).ok());
    }

    /// The body for a thread that the caller starts.
    pub fn unpinned(body: impl FnOnce() + Send) -> impl FnOnce() + Send {
        let cpus = CPUS.get();
        move || {
            if let Some(Err(error)) = cpus.map(|cpus| sched_setaffinity(THIS_THREAD, &cpus)) {
                tracing::warn!(%error, "this thread shares the CPU of the loop that started it");
            }
            body();
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod inherited {
    pub fn remember_cpus() {}

    pub fn unpinned(body: impl FnOnce() + Send) -> impl FnOnce() + Send {
        body
    }
}
