//! The trait that users implement for a connection.

use crate::actor::{Actor, Context};
use crate::codec::Codec;
use crate::error::{Exit, Failure};

/// The frame type of a connection's codec.
pub type Frame<'a, C> = <<C as Connection>::Codec as Codec>::Frame<'a>;

/// An actor with a stream socket, from [`Loops::listen`](crate::Loops::listen) or
/// [`Loops::connect`](crate::Loops::connect). Implementing it also implements [`Actor`].
///
/// What is written while handling a frame, or the outcome of a job or ask begun from that frame,
/// is its *reply*. Replies leave in the order of their frames. Any other write is a *push*: it
/// follows every write already made, and waits for nothing else.
///
/// ```
/// use pinloop::{Connection, Context, Outcome, Runtime, codec::Lines};
///
/// struct Shout;
///
/// impl Connection for Shout {
///     type Codec = Lines;
///     type Message = Outcome<Vec<u8>>;
///
///     fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
///         let line = line.to_vec();
///         cx.offload(move || line.to_ascii_uppercase());
///     }
///
///     fn message(&mut self, loud: Self::Message, cx: &mut Context<Self>) {
///         cx.write(loud.as_deref().unwrap_or(b"error"));
///     }
/// }
///
/// let runtime = Runtime::new()?;
/// runtime.listen("127.0.0.1:0", || Shout)?;
/// # Ok::<(), pinloop::Error>(())
/// ```
#[allow(unused_variables)]
#[doc(alias("ChannelHandler", "StreamHandler"))]
pub trait Connection: Sized + 'static {
    /// Turns its bytes into frames, and its writes into bytes.
    ///
    /// Wrap one that has no default in [`Configured`](crate::codec::Configured).
    type Codec: Codec + Default;
    /// What it can be sent. `!` if nothing.
    type Message: Send + 'static;

    /// Set this if replies name their requests, so that each may leave as soon as it is written.
    const MULTIPLEXED: bool = false;

    /// By default, a peer that does not read its replies is not read from. Clear this if the
    /// peer may have to write before it can read. Its replies then queue up to the hard limit.
    const PAUSE_ON_OWN_WRITES: bool = true;

    /// The codec to begin with.
    fn codec(&self) -> Self::Codec {
        Self::Codec::default()
    }

    /// Called first, once the socket is connected and its stages have shaken hands.
    #[doc(alias = "channelActive")]
    fn started(&mut self, cx: &mut Context<Self>) {}

    /// Called for each frame, in the order of arrival.
    #[doc(alias = "channelRead")]
    fn frame(&mut self, frame: Frame<'_, Self>, cx: &mut Context<Self>);

    /// Called after the frames that were delivered together, even if the last paused or closed.
    /// This is the place to pass on, as one message or job, what `frame` has gathered.
    ///
    /// It has a reply of its own, like one more frame, and weighs as much as all of them.
    #[doc(alias = "channelReadComplete")]
    fn after_frames(&mut self, cx: &mut Context<Self>) {}

    /// Called for each message. It may be left out only if a message carries nothing, as with
    /// `!` or `()`. Any that arrives is then a [dead letter](crate::DeadLetter).
    ///
    /// ```compile_fail,E0080
    /// # use pinloop::{Connection, Context, codec::Lines};
    /// # struct Deaf;
    /// impl Connection for Deaf {
    ///     type Codec = Lines;
    ///     type Message = String;
    ///
    ///     fn frame(&mut self, _: &[u8], _: &mut Context<Self>) {}
    /// }
    /// # pinloop::Runtime::new().unwrap().listen("127.0.0.1:0", || Deaf).unwrap();
    /// ```
    fn message(&mut self, message: Self::Message, cx: &mut Context<Self>) {
        const { assert!(size_of::<Self::Message>() == 0, "this connection needs a `message` method") };
        cx.reject(message, Failure::Closed);
    }

    /// The output was above its high watermark, and has fallen to its low watermark.
    #[doc(alias = "channelWritabilityChanged")]
    fn writable(&mut self, cx: &mut Context<Self>) {}

    /// See [`Actor::resumed`].
    fn resumed(&mut self, cx: &mut Context<Self>) {}

    /// See [`Actor::lagged`].
    fn lagged(&mut self, missed: u64, cx: &mut Context<Self>) {}

    /// A period set with [`Context::set_idle`] has passed in silence.
    fn idle(&mut self, kind: Idle, cx: &mut Context<Self>) {}

    /// The peer will send no more. The default closes, after every reply. Override it to go on
    /// writing; the connection then ends when it is closed or its own half is.
    fn eof(&mut self, cx: &mut Context<Self>) {
        cx.close();
    }

    /// The peer has ended its stream while the connection is paused, so frames may still wait before
    /// [`eof`](Self::eof). If they no longer matter, as during a login, call [`Context::abort`].
    #[doc(alias("peer_closed", "EPOLLRDHUP"))]
    fn hung_up(&mut self, cx: &mut Context<Self>) {}

    /// The runtime has begun to shut down, or this client's listener to
    /// [drain](crate::Listener::drain). Called once, after the mail that was queued by then.
    ///
    /// A client is no longer read, and is closed as soon as it has had its answers, unless it calls
    /// [`Context::finish_exchange`].
    fn shutting_down(&mut self, cx: &mut Context<Self>) {}

    /// A graceful close has written every reply. This is the place for last words, such as the
    /// answer to an [`Exit::Codec`].
    fn closing(&mut self, why: &Exit, cx: &mut Context<Self>) {}

    /// Called last, when nothing more can be written. If connecting or a handshake failed, it
    /// is the only call.
    #[doc(alias = "channelInactive")]
    fn stopped(&mut self, why: &Exit, cx: &mut Context<Self>) {}
}

/// The kinds of silence that [`Connection::idle`] can report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Idle {
    /// Nothing has arrived. Time spent paused does not count.
    Read,
    /// The peer has taken no output.
    Write,
    /// Both.
    All,
}

impl<C: Connection> Actor for C {
    type Message = <C as Connection>::Message;

    const NEEDS_SOCKET: bool = true;
    const ORDERS_REPLIES: bool = !C::MULTIPLEXED;

    fn started(&mut self, cx: &mut Context<Self>) {
        Connection::started(self, cx);
    }

    #[inline]
    fn message(&mut self, message: Self::Message, cx: &mut Context<Self>) {
        Connection::message(self, message, cx);
    }

    fn resumed(&mut self, cx: &mut Context<Self>) {
        Connection::resumed(self, cx);
    }

    fn lagged(&mut self, missed: u64, cx: &mut Context<Self>) {
        Connection::lagged(self, missed, cx);
    }

    fn shutting_down(&mut self, cx: &mut Context<Self>) {
        Connection::shutting_down(self, cx);
    }

    fn stopped(&mut self, why: &Exit, cx: &mut Context<Self>) {
        Connection::stopped(self, why, cx);
    }
}
