//! The locks, atomics and channel that threads share. Under `--cfg loom` they are loom's, so that
//! its models run the real code.

#[cfg(loom)]
pub(crate) mod channel;

use std::sync::PoisonError;

#[cfg(not(loom))]
pub(crate) use flume as channel;
#[cfg(loom)]
pub(crate) use loom::sync::{Mutex, MutexGuard, atomic};
#[cfg(not(loom))]
pub(crate) use std::sync::{Mutex, MutexGuard, atomic};

/// A mutex without poisoning: a contained panic must not spread to the next user.
#[derive(Debug, Default)]
pub(crate) struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(not(loom))]
pub(crate) use quick::{QuickGuard, QuickLock};
#[cfg(loom)]
pub(crate) use {Lock as QuickLock, MutexGuard as QuickGuard};

#[cfg(not(loom))]
mod quick {
    use ::spin::mutex::SpinMutex;
    pub(crate) use ::spin::mutex::SpinMutexGuard as QuickGuard;
    use crossbeam_utils::Backoff;

    /// A lock for a few instructions on the path of every message. It keeps no list of waiters,
    /// so it costs one atomic operation where a mutex costs two.
    #[derive(Default)]
    pub(crate) struct QuickLock<T>(SpinMutex<T>);

    impl<T> QuickLock<T> {
        pub fn new(value: T) -> Self {
            Self(SpinMutex::new(value))
        }

        #[inline]
        pub fn lock(&self) -> QuickGuard<'_, T> {
            self.0.try_lock().unwrap_or_else(|| self.contend())
        }

        /// Spins, and then yields to a holder that may have lost its CPU. It never sleeps.
        #[cold]
        fn contend(&self) -> QuickGuard<'_, T> {
            let backoff = Backoff::new();
            loop {
                backoff.snooze();
                if let Some(guard) = self.0.try_lock() {
                    return guard;
                }
            }
        }
    }
}
