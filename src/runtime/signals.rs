//! Catching SIGINT and SIGTERM, and giving them back their usual effect afterwards.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::{SigId, flag, low_level};

/// A handler cannot be uninstalled, so one that lasts for ever ends the process when it is told to.
static FALLBACK: Mutex<Option<Fallback>> = Mutex::new(None);

#[derive(Default)]
struct Fallback {
    catchers: usize,
    /// Whether SIGINT, and whether SIGTERM, ends the process.
    fatal: [Arc<AtomicBool>; 2],
}

/// The signal that [`Runtime::wait_for_signal`](crate::Runtime::wait_for_signal) received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ShutdownSignal {
    /// SIGINT.
    Interrupt,
    /// SIGTERM.
    Terminate,
}

/// While it lives, only a SIGINT that follows another signal ends the process.
pub(super) struct Catcher {
    signals: Signals,
    arming: [SigId; 2],
}

impl Catcher {
    pub fn new() -> io::Result<Self> {
        let mut fallback = FALLBACK.lock().unwrap_or_else(PoisonError::into_inner);
        let fallback = match &mut *fallback {
            Some(fallback) => fallback,
            none => none.insert(Fallback::install()?),
        };
        let signals = Signals::new([SIGINT, SIGTERM])?;
        fallback.set_fatal(false);
        // Actions run in the order of their registration, so the first signal only arms the next.
        let arm = |signal| flag::register(signal, fallback.fatal[0].clone());
        let arming = [arm(SIGINT)?, arm(SIGTERM)?];
        fallback.catchers += 1;
        Ok(Self { signals, arming })
    }

    pub fn wait(&mut self) -> ShutdownSignal {
        match self.signals.forever().next() {
            Some(SIGTERM) => ShutdownSignal::Terminate,
            _ => ShutdownSignal::Interrupt,
        }
    }
}

impl Drop for Catcher {
    fn drop(&mut self) {
        self.arming.into_iter().for_each(|action| _ = low_level::unregister(action));
        if let Some(fallback) = &mut *FALLBACK.lock().unwrap_or_else(PoisonError::into_inner) {
            fallback.catchers -= 1;
            fallback.set_fatal(fallback.catchers == 0);
        }
    }
}

impl Fallback {
    fn install() -> io::Result<Self> {
        let fallback = Self::default();
        for (signal, fatal) in [SIGINT, SIGTERM].into_iter().zip(&fallback.fatal) {
            flag::register_conditional_default(signal, fatal.clone())?;
        }
        Ok(fallback)
    }

    fn set_fatal(&self, is_fatal: bool) {
        self.fatal.iter().for_each(|fatal| fatal.store(is_fatal, SeqCst));
    }
}
