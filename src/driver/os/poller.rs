//! mio's poller and waker.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use crate::driver::{Poller, Ready};
use crate::sync::Lock;

const WAKE_UP: Token = Token(usize::MAX);
/// Events that do not fit wait in the kernel for the next turn.
const EVENTS_PER_POLL: usize = 1024;

/// Urgent data cuts a read short, so the poller must tell of it.
#[cfg(target_os = "linux")]
const INTEREST: Interest = Interest::READABLE.add(Interest::WRITABLE).add(Interest::PRIORITY);
#[cfg(not(target_os = "linux"))]
const INTEREST: Interest = Interest::READABLE.add(Interest::WRITABLE);

const _: () = assert!(usize::BITS >= 64, "a token holds a slot and its generation");

struct Mio {
    poll: Poll,
    events: Events,
    poll_waker: Arc<PollWaker>,
}

/// Behind a lock because a rebuilt poller needs a new waker.
struct PollWaker(Lock<mio::Waker>);

pub(super) fn new() -> io::Result<(Box<dyn Poller>, Waker)> {
    let (poll, waker) = poll_and_waker()?;
    let poll_waker = Arc::new(PollWaker(Lock::new(waker)));
    let events = Events::with_capacity(EVENTS_PER_POLL);
    Ok((Box::new(Mio { poll, events, poll_waker: poll_waker.clone() }), poll_waker.into()))
}

fn poll_and_waker() -> io::Result<(Poll, mio::Waker)> {
    let poll = Poll::new()?;
    let waker = mio::Waker::new(poll.registry(), WAKE_UP)?;
    Ok((poll, waker))
}

impl Wake for PollWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let woken = self.0.lock().wake();
        if let Err(error) = woken {
            tracing::error!(%error, "cannot wake a loop");
        }
    }
}

impl Poller for Mio {
    fn poll(&mut self, wait: Option<Duration>, events: &mut Vec<(u64, Ready)>) -> io::Result<()> {
        self.poll.poll(&mut self.events, wait)?;
        events.extend(self.events.iter().map(|event| {
            let failed = event.is_error();
            let hung_up = event.is_read_closed();
            let saw_hangup_or_urgent = failed || hung_up || event.is_priority();
            let readable = saw_hangup_or_urgent || event.is_readable();
            let writable = event.is_writable() || event.is_write_closed();
            (
                event.token().0 as u64,
                Ready { readable, writable, saw_hangup_or_urgent, hung_up, failed },
            )
        }));
        Ok(())
    }

    // By descriptor, since mio's own socket types can never move to a rebuilt poller.
    fn register(&mut self, socket: RawFd, token: u64) -> io::Result<()> {
        let (registry, token) = (self.poll.registry(), Token(token as usize));
        match registry.register(&mut SourceFd(&socket), token, INTEREST) {
            // epoll keeps a closed descriptor for as long as a duplicate of it is open.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                registry.reregister(&mut SourceFd(&socket), token, INTEREST)
            }
            registered => registered,
        }
    }

    fn deregister(&mut self, socket: RawFd) -> io::Result<()> {
        self.poll.registry().deregister(&mut SourceFd(&socket))
    }

    fn watch_room(&mut self, socket: RawFd, token: u64, watch: bool) -> io::Result<()> {
        let interest = if watch { INTEREST } else { Interest::READABLE };
        self.poll.registry().reregister(&mut SourceFd(&socket), Token(token as usize), interest)
    }

    fn rebuild(&mut self) -> io::Result<()> {
        (self.poll, *self.poll_waker.0.lock()) = poll_and_waker()?;
        Ok(())
    }
}
