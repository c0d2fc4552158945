//! The timer of HTTP/1.1's header timeout, which hyper restarts for each request.
//!
//! hyper always asks for `now()` plus the same timeout. So this timer gives it a constant, and
//! reads the clock only when a connection has to wait for a request.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::rt;
use pinloop::task;

pub(super) struct HeaderTimer {
    pub epoch: Instant,
}

struct HeaderSleep {
    timeout: Duration,
    sleep: task::Sleep,
}

impl rt::Timer for HeaderTimer {
    fn sleep(&self, timeout: Duration) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(HeaderSleep { timeout, sleep: task::sleep(timeout) })
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn rt::Sleep>> {
        self.sleep(deadline.saturating_duration_since(self.epoch))
    }

    fn now(&self) -> Instant {
        self.epoch
    }

    fn reset(&self, sleep: &mut Pin<Box<dyn rt::Sleep>>, deadline: Instant) {
        match sleep.as_mut().downcast_mut_pin::<HeaderSleep>() {
            Some(mut this) => this.sleep = task::sleep(this.timeout),
            None => *sleep = self.sleep_until(deadline),
        }
    }
}

impl Future for HeaderSleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.sleep).poll(cx)
    }
}

impl rt::Sleep for HeaderSleep {}
