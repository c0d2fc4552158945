//! The timer of one HTTP/2 connection's keep-alive.
//!
//! A PING waits behind the responses in the socket's buffers, so a slow reader answers it late.
//! This timer defers both the PING and its timeout while the socket makes progress. hyper does
//! not expose its keep-alive settings, so the timer takes them from the sleeps that it is given.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use hyper::rt;
use pinloop::task;

use crate::hyper::SyncFuture;
use crate::hyper::rt::{get_remaining, start_sleep};
use crate::hyper::transport::Meter;

pub(super) struct KeepAliveTimer(pub Arc<Meter>);

struct KeepAliveSleep {
    meter: Arc<Meter>,
    /// The duration of the first sleep, which is the interval between PINGs.
    interval: Duration,
    /// How long the socket must have made no progress for the current sleep to end.
    min_idle_time: Duration,
    sleep: task::Sleep,
    /// Present once `sleep` has ended.
    deferral: Option<SyncFuture>,
}

impl rt::Timer for KeepAliveTimer {
    fn sleep(&self, interval: Duration) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(KeepAliveSleep {
            meter: self.0.clone(),
            interval,
            min_idle_time: interval,
            sleep: start_sleep(interval),
            deferral: None,
        })
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn rt::Sleep>> {
        self.sleep(deadline.saturating_duration_since(task::now()))
    }

    fn now(&self) -> Instant {
        task::now()
    }

    fn reset(&self, sleep: &mut Pin<Box<dyn rt::Sleep>>, deadline: Instant) {
        let Some(mut this) = sleep.as_mut().downcast_mut_pin::<KeepAliveSleep>() else {
            *sleep = self.sleep_until(deadline);
            return;
        };
        this.min_idle_time = this.interval.max(deadline.saturating_duration_since(task::now()));
        this.sleep = task::sleep_until(deadline);
        this.deferral = None;
    }
}

impl Future for KeepAliveSleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Self { meter, min_idle_time, sleep, deferral, .. } = &mut *self;
        ready!(Pin::new(sleep).poll(cx));
        let wait = || -> SyncFuture { Box::pin(wait_until_idle(meter.clone(), *min_idle_time)) };
        ready!(deferral.get_or_insert_with(wait).as_mut().poll(cx));
        // hyper may poll a sleep again after it has ended.
        *deferral = None;
        Poll::Ready(())
    }
}

impl rt::Sleep for KeepAliveSleep {}

/// Returns once the client has neither sent input nor drained a backlog for `min_idle_time`.
async fn wait_until_idle(meter: Arc<Meter>, min_idle_time: Duration) {
    loop {
        let last_progress = meter.measure_drain().await.observed_at.max(meter.get_last_read());
        match get_remaining(last_progress, min_idle_time) {
            Some(remaining) => task::sleep(remaining).await,
            None => return,
        }
    }
}
