//! Joins each client to a connection of its own to an upstream server.

use std::time::{Duration, Instant};

use pinloop::{Addr, Connect, Connection, Context, Error, Exit, Idle, Passthrough, Segment};

/// In a shutdown or a drain, a pair that has been silent for this long is ended.
const SHUTDOWN_SILENCE: Duration = Duration::from_secs(2);

/// A connection that passes bytes to an upstream server and back, unchanged.
///
/// - Both sockets are on one loop, with the same [`Limits`](pinloop::Limits). In each direction,
///   a slow reader pauses the other side's input and nothing else.
/// - On Linux, bulk traffic between sockets with no stages is spliced: it never leaves the kernel.
/// - When one side ends its stream, so does the relay, and the other direction goes on.
/// - When one side fails, the other is reset, so that it cannot take a part of the stream for the
///   whole. What had been read is written first. An upstream's failure is logged as a warning.
/// - In a shutdown or a drain, the pair goes on until it ends or has been silent for 2 s. It is then
///   reset, since an idle stream cannot be told from one that is cut, and a shutdown reports that.
///
/// ```
/// use pinloop::Runtime;
/// use pinloop_actors::relay::Relay;
///
/// let runtime = Runtime::new()?;
/// runtime.listen("127.0.0.1:0", || Relay::to("127.0.0.1:8080"))?;
/// # Ok::<(), pinloop::Error>(())
/// ```
#[derive(Debug)]
pub struct Relay {
    side: Side,
    other: Option<Addr<Relayed>>,
    /// The other side has seen the end of its stream, so this one has been sent all of it.
    is_whole: bool,
    /// When bytes last passed, in either direction.
    last_transfer: Option<Instant>,
}

/// What one side of a [`Relay`] tells the other.
#[derive(Debug)]
pub struct Relayed(News);

#[derive(Debug)]
enum Side {
    Client { upstream: Connect, silence: Duration },
    Upstream,
}

#[derive(Debug)]
enum News {
    Bytes(Segment),
    EndOfStream,
    Ended { clean: bool },
}

impl Relay {
    /// How long a pair may be silent unless [`silence`](Self::silence) says otherwise: 10 minutes.
    pub const DEFAULT_SILENCE: Duration = Duration::from_secs(600);

    /// A relay that connects to `upstream` when it starts. Stages, such as TLS, work on both sides.
    pub fn to(upstream: impl Into<Connect>) -> Self {
        let side = Side::Client { upstream: upstream.into(), silence: Self::DEFAULT_SILENCE };
        Self { side, other: None, is_whole: false, last_transfer: None }
    }

    /// Resets both sides when no byte has moved either way for `limit`, even if one has ended its
    /// stream. It must be above zero, and [`Duration::MAX`] is for ever.
    #[must_use]
    pub fn silence(mut self, limit: Duration) -> Self {
        if let Side::Client { silence, .. } = &mut self.side {
            *silence = limit;
        }
        self
    }

    fn join(&mut self, cx: &mut Context<Self>) -> Result<(), Error> {
        if let Side::Client { upstream, silence } = &self.side {
            // Both directions pass through this socket, so it alone keeps the time.
            cx.set_idle(Idle::All, Some(*silence))?;
            let other = Self {
                side: Side::Upstream,
                other: Some(cx.addr()),
                is_whole: false,
                last_transfer: None,
            };
            let here = cx.here().with_limits(cx.limits())?;
            self.other = Some(here.connect(upstream.clone(), || other)?);
        }
        if let Some(other) = &self.other {
            cx.watch(other, |why| Relayed(News::Ended { clean: why.is_clean() }));
        }
        Ok(())
    }

    fn tell(&self, news: News) {
        // Input obeys its pause, so this is refused only if the other side has ended.
        // The watch reports that.
        let _ = self.other.as_ref().map(|other| other.send(Relayed(news)));
    }
}

impl Connection for Relay {
    type Codec = Passthrough;
    type Message = Relayed;

    fn started(&mut self, cx: &mut Context<Self>) {
        if let Err(error) = self.join(cx) {
            tracing::error!(%error, "cannot start a relay");
            cx.abort();
        }
    }

    fn frame(&mut self, segment: Segment, cx: &mut Context<Self>) {
        self.last_transfer = Some(cx.now());
        self.tell(News::Bytes(segment));
    }

    fn eof(&mut self, _: &mut Context<Self>) {
        self.tell(News::EndOfStream);
    }

    fn message(&mut self, Relayed(news): Relayed, cx: &mut Context<Self>) {
        match news {
            News::Bytes(segment) => {
                self.last_transfer = Some(cx.now());
                cx.write_segment(segment);
            }
            News::EndOfStream => {
                self.is_whole = true;
                cx.close_write();
            }
            News::Ended { clean: true } => cx.close(),
            News::Ended { clean: false } => cx.when_flushed(|_, _, cx| cx.abort()),
        }
    }

    fn shutting_down(&mut self, cx: &mut Context<Self>) {
        let Side::Client { silence, .. } = self.side else { return };
        cx.finish_exchange();
        let is_silent = self.last_transfer.is_some_and(|at| cx.now() - at >= SHUTDOWN_SILENCE);
        if is_silent && cx.unsent() == 0
            || cx.set_idle(Idle::All, Some(silence.min(SHUTDOWN_SILENCE))).is_err()
        {
            cx.abort();
        }
    }

    fn idle(&mut self, _: Idle, cx: &mut Context<Self>) {
        tracing::info!("resetting a relayed pair that has been silent for too long");
        cx.abort();
    }

    fn closing(&mut self, _: &Exit, cx: &mut Context<Self>) {
        if !self.is_whole {
            cx.when_flushed(|_, _, cx| cx.abort());
        }
    }

    fn stopped(&mut self, why: &Exit, _: &mut Context<Self>) {
        if matches!(self.side, Side::Upstream) && !why.is_clean() && !matches!(why, Exit::Aborted) {
            tracing::warn!(%why, "the upstream failed");
        }
    }
}
