//! A node's connection to the broker, and the tokio thread that runs its imports, exports and groups.

use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use async_nats::connection::State;
use async_nats::{Client, ConnectOptions, ServerAddr, Subject, Subscriber};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use percent_encoding::percent_decode_str;
use pinloop::{Actor, Addr, Context, Error, Exit, Failure, Loops, Reply, Source};
use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{self, Instant, Interval, MissedTickBehavior};

use super::wire::{self, Frame};
use super::{Event, EventKind, NodeBuilder};

/// The heartbeats in one timeout. Silence is counted in these and not by the clock, so that a
/// process that was itself suspended does not blame its peers.
pub const BEATS: u32 = 10;
/// How long the last frames may take to leave, once the runtime has stopped its actors.
const PARTING: Duration = Duration::from_millis(500);

pub struct Broker {
    pub client: Client,
    pub loops: Loops,
    pub window: u16,
    /// Sends from the node's thread are made inside this, since a plain thread's may wait.
    pub source: Source,
    /// Each link holds a receiver until it has said goodbye.
    pub links: watch::Sender<()>,
    timeout: Duration,
    tokio: Handle,
    /// Every wait for the thread is an ask of this, so that on a loop it is an error.
    keeper: Addr<Option<Thread>>,
    /// Windows bound it. Credit queues behind answers, so they are bounded too.
    outbox: UnboundedSender<Letter>,
    observer: Box<dyn Fn(Event) + Send + Sync>,
}

struct Letter {
    to: Subject,
    reply: Option<Subject>,
    envelope: Bytes,
}

/// Ends the node's thread with the runtime.
struct Keeper(Option<Thread>);

struct Thread {
    stop: oneshot::Sender<()>,
    handle: JoinHandle<()>,
}

impl Broker {
    pub fn connect(settings: NodeBuilder, loops: &Loops) -> Result<Arc<Self>, Error> {
        let keeper = loops.spawn(|| Keeper(None))?;
        let mut spawned = Ok(());
        let connected = keeper.ask(Duration::MAX, |reply| {
            let thread = Self::start(settings, loops.clone(), keeper.clone(), reply);
            thread.map_err(|error| spawned = Err(error)).ok()
        });
        let connected = spawned.map_err(Error::Io).and_then(|()| connected?);
        connected.inspect_err(|_| keeper.stop())
    }

    /// Subscribes to a name's subject and an inbox, and blocks until the broker has taken note.
    pub fn subscribe(&self, [name, inbox]: [Subject; 2]) -> Result<[Subscriber; 2], Error> {
        let client = self.client.clone();
        let subscribing = async move {
            let named = client.subscribe(name.clone()).await?;
            let subscribers = [named, client.subscribe(inbox).await?];
            check_permission(&client, name).await.map(|()| subscribers)
        };
        let timeout = self.timeout;
        let result = self.keeper.ask(Duration::MAX, |reply| {
            self.spawn(async move { reply.send(within(timeout, subscribing).await) });
            None
        })?;
        result.map_err(|cause| unavailable(format!("cannot subscribe at the broker: {cause}")))
    }

    pub fn spawn(
        &self,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> tokio::task::JoinHandle<()> {
        self.tokio.spawn(task)
    }

    /// Publishes in the order of the calls, and never waits. Nothing is kept for a broker that is
    /// away: the numbers on frames show such a loss like any other.
    pub fn post(&self, to: &Subject, reply: Option<&Subject>, frame: &Frame, body: &[u8]) {
        if self.is_connected() {
            let envelope = wire::seal(frame, body);
            let _ = self.outbox.send(Letter { to: to.clone(), reply: reply.cloned(), envelope });
        }
    }

    pub fn report(&self, name: &Arc<str>, kind: EventKind) {
        let observe = || self.source.enter(|| (self.observer)(Event { name: name.clone(), kind }));
        // The panic hook has told of it, and the link must go on.
        let _ = std::panic::catch_unwind(AssertUnwindSafe(observe));
    }

    pub fn is_connected(&self) -> bool {
        self.client.connection_state() == State::Connected
    }

    /// A subject that nobody else has.
    pub fn inbox(&self) -> Subject {
        self.client.new_inbox().into()
    }

    pub fn heartbeat(&self) -> Interval {
        let period = self.timeout / BEATS;
        let mut beats = time::interval_at(Instant::now() + period, period);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        beats
    }

    /// Why a peer counts as unreachable after [`BEATS`] silent heartbeats.
    pub fn silence(&self) -> String {
        match self.is_connected() {
            true => format!("nothing was heard for {:?}", self.timeout),
            false => "the connection to the broker is down".into(),
        }
    }

    /// The longest message or answer, in bytes.
    pub fn limit(&self) -> usize {
        self.client.max_payload().saturating_sub(wire::OVERHEAD)
    }

    pub fn check_size(&self, size: usize) -> Result<(), String> {
        match self.limit() {
            limit if size <= limit => Ok(()),
            limit => Err(format!("too large: {size} bytes, and the broker allows {limit}")),
        }
    }

    fn start(
        settings: NodeBuilder,
        loops: Loops,
        keeper: Addr<Option<Thread>>,
        connected: Reply<Result<Arc<Self>, Error>>,
    ) -> io::Result<Thread> {
        let (stop, stopped) = oneshot::channel();
        let life = async move {
            match Self::dial(settings, loops, keeper).await {
                Ok((broker, letters)) => {
                    connected.send(Ok(broker.clone()));
                    broker.run(letters, stopped).await;
                }
                Err(error) => connected.send(Err(error)),
            }
        };
        let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let thread = thread::Builder::new().name("pinloop-nats".into());
        Ok(Thread { stop, handle: thread.spawn(move || tokio.block_on(life))? })
    }

    async fn dial(
        settings: NodeBuilder,
        loops: Loops,
        keeper: Addr<Option<Thread>>,
    ) -> Result<(Arc<Self>, UnboundedReceiver<Letter>), Error> {
        let NodeBuilder { urls, options, window, timeout, observer } = settings;
        let servers = urls.split(',').map(|url| url.trim().parse());
        let servers: Vec<ServerAddr> = servers
            .collect::<Result<_, _>>()
            .map_err(|error| Error::Config(format!("the broker's URL: {error}")))?;
        let options = with_credentials(options, &servers);
        // The client drops what does not fit, and allocates only for what is there.
        let options = options.subscription_capacity(Semaphore::MAX_PERMITS);
        // The client leaves a broker that has been silent for three of its intervals.
        let options = options.connection_timeout(timeout).ping_interval(timeout / 3);
        let client = open(options, &servers, timeout).await.map_err(|cause| {
            // Not the URLs, which may hold credentials.
            let hosts = servers.iter().map(|server| format!("{}:{}", server.host(), server.port()));
            let hosts = hosts.collect::<Vec<_>>().join(", ");
            unavailable(format!("cannot connect to the NATS broker at {hosts}: {cause}"))
        })?;
        let (outbox, letters) = unbounded_channel();
        let (source, links, tokio) = (Source::new(), watch::Sender::new(()), Handle::current());
        let broker =
            Self { client, loops, window, source, links, timeout, tokio, keeper, outbox, observer };
        Ok((Arc::new(broker), letters))
    }

    async fn run(&self, mut letters: UnboundedReceiver<Letter>, stopped: oneshot::Receiver<()>) {
        let (parted, mut parting) = oneshot::channel();
        let publish = async {
            loop {
                tokio::select! {
                    biased;
                    Some(letter) = letters.recv() => self.publish(letter).await,
                    _ = &mut parting, if letters.is_empty() => break,
                }
            }
            let _ = self.client.flush().await;
        };
        let deadline = async {
            let _ = stopped.await;
            let _ = time::timeout(PARTING, self.links.closed()).await;
            let _ = parted.send(());
            time::sleep(PARTING).await;
        };
        tokio::select! {
            () = publish => {}
            () = deadline => {}
        }
    }

    async fn publish(&self, Letter { to, reply, envelope }: Letter) {
        let published = match reply {
            Some(reply) => self.client.publish_with_reply(to, reply, envelope).await,
            None => self.client.publish(to, envelope).await,
        };
        if let Err(error) = published {
            tracing::warn!(%error, "cannot publish to the broker");
        }
    }
}

impl Actor for Keeper {
    type Message = Option<Thread>;

    fn message(&mut self, thread: Option<Thread>, _: &mut Context<Self>) {
        self.0 = self.0.take().or(thread);
    }

    fn stopped(&mut self, _: &Exit, cx: &mut Context<Self>) {
        if let Some(Thread { stop, handle }) = self.0.take() {
            drop(stop);
            // Shutdown waits for a job, so the process does not exit before its last frames leave.
            cx.offload_then(move || drop(handle.join()), |_, _, _| {});
        }
    }
}

/// Connects to the first of the servers that answers, giving each the timeout.
async fn open(
    options: ConnectOptions,
    servers: &[ServerAddr],
    timeout: Duration,
) -> Result<Client, async_nats::Error> {
    // rustls panics if it cannot tell which provider to use.
    let client = AssertUnwindSafe(options.connect(servers)).catch_unwind().await.map_err(|_| {
        "the client panicked. TLS needs one crypto provider: enable `ring` or `aws-lc-rs` in rustls"
    })??;
    // With `retry_on_initial_connect` there is no broker to ask yet.
    if client.connection_state() == State::Connected {
        within(timeout, round_trip(&client)).await.map_err(|cause| {
            format!("{cause} to its own inbox: a node needs permission for that, and no `no_echo`")
        })?;
    }
    Ok(client)
}

/// Waits until the broker has handled all that was sent. The client's `flush` does not, and a
/// request to nobody gets no answer if anyone subscribes to every subject.
async fn round_trip(client: &Client) -> Result<(), async_nats::Error> {
    let inbox = client.new_inbox();
    let mut echo = client.subscribe(inbox.clone()).await?;
    client.publish(inbox, Bytes::new()).await?;
    echo.next().await.map(drop).ok_or_else(|| "the connection has closed".into())
}

/// The broker's refusals go to the user's `event_callback` alone, so this tries the subject out.
async fn check_permission(client: &Client, subject: Subject) -> Result<(), async_nats::Error> {
    // Every node ignores a question with no reply subject.
    let probe = wire::seal(&Frame::Open, &fastrand::u64(..).to_le_bytes());
    let mut heard = client.subscribe(subject.clone()).await?;
    client.publish(subject.clone(), probe.clone()).await?;
    round_trip(client).await?;
    // Unconstrained, or tokio might feign an empty queue to share the thread.
    while let Some(Some(message)) = tokio::task::unconstrained(heard.next()).now_or_never() {
        if message.payload == probe {
            return Ok(());
        }
    }
    Err(format!("no permission to publish and subscribe to {subject}").into())
}

/// The client parses the credentials in a URL, but does not use them.
fn with_credentials(options: ConnectOptions, servers: &[ServerAddr]) -> ConnectOptions {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    match servers.iter().find_map(|server| Some((server.username()?, server.password()))) {
        Some((user, Some(password))) => options.user_and_password(decode(user), decode(password)),
        Some((token, None)) => options.token(decode(token)),
        None => options,
    }
}

async fn within<T>(
    timeout: Duration,
    work: impl Future<Output = Result<T, async_nats::Error>>,
) -> Result<T, async_nats::Error> {
    time::timeout(timeout, work).await.map_err(|_| format!("no answer in {timeout:?}"))?
}

fn unavailable(text: String) -> Error {
    Failure::Unavailable(text.into()).into()
}
