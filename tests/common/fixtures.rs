//! Actors and connections that do what a test tells them, so that a test reads as one story.

use std::io::Write;
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use pinloop::codec::Lines;
use pinloop::socket2;
use pinloop::{
    Actor, Addr, Connection, Context, Exit, Limits, Listen, Listener, Loops, Reason, Runtime,
    SocketOptions,
};

use crate::common::{Client, TEST_TIMEOUT, wait_until};

pub fn runtime(loops: usize) -> Runtime {
    Runtime::builder().loops(loops).workers(2).build().unwrap()
}

pub fn nth(loops: &Loops, index: usize) -> Loops {
    loops.each().nth(index).unwrap()
}

pub fn limited(loops: &Loops, change: impl FnOnce(&mut Limits)) -> Loops {
    let mut limits = loops.limits();
    change(&mut limits);
    loops.with_limits(limits).unwrap()
}

pub fn thread_name() -> String {
    thread::current().name().unwrap().into()
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8(bytes.into()).unwrap()
}

#[track_caller]
pub fn next<T>(receiver: &Receiver<T>) -> T {
    receiver.recv_timeout(TEST_TIMEOUT).unwrap()
}

#[track_caller]
pub fn take<T>(receiver: &Receiver<T>, count: usize) -> Vec<T> {
    (0..count).map(|_| next(receiver)).collect()
}

pub fn on_loop<T: Send + 'static>(loops: &Loops, f: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, result) = mpsc::channel();
    loops.run(move || sender.send(f()).unwrap()).unwrap();
    next(&result)
}

/// Waits until no loop has turned for a while. So it has done all that it can, and does not spin.
#[track_caller]
pub fn until_at_rest(loops: &Loops) {
    let work = || -> Vec<_> {
        let each = loops.snapshot().loops.into_iter();
        each.map(|one| (one.io_time, one.task_time, one.empty_polls, one.blocked_for)).collect()
    };
    wait_until("the loops rest", || {
        let before = work();
        thread::sleep(Duration::from_millis(50));
        work() == before
    });
}

pub fn reasons<M: Send + 'static>(actor: &Addr<M>) -> Vec<Reason> {
    actor.pauses().iter().map(|pause| pause.reason).collect()
}

#[track_caller]
pub fn until_paused<M: Send + 'static>(actor: &Addr<M>, reason: Reason) {
    wait_until(&format!("it is paused by {reason:?}"), || reasons(actor).contains(&reason));
}

/// A count that threads share.
#[derive(Clone, Default)]
pub struct Count(Arc<AtomicUsize>);

impl Count {
    /// Returns the count from before.
    pub fn add(&self, amount: usize) -> usize {
        self.0.fetch_add(amount, SeqCst)
    }

    pub fn get(&self) -> usize {
        self.0.load(SeqCst)
    }
}

/// Holds threads until it is opened.
#[derive(Clone, Default)]
pub struct Latch(Arc<(Mutex<bool>, Condvar)>);

impl Latch {
    /// Blocks a loop, from when this returns until the latch is opened.
    pub fn block(one: &Loops) -> Self {
        let (latch, entered) = (Self::default(), Self::default());
        let (held, enter) = (latch.clone(), entered.clone());
        let task = move || {
            enter.open();
            held.wait();
        };
        one.run(task).unwrap();
        entered.wait();
        latch
    }

    pub fn open(&self) {
        *self.0.0.lock().unwrap() = true;
        self.0.1.notify_all();
    }

    pub fn is_open(&self) -> bool {
        *self.0.0.lock().unwrap()
    }

    pub fn wait(&self) {
        let (open, changed) = &*self.0;
        let waited = changed.wait_timeout_while(open.lock().unwrap(), TEST_TIMEOUT, |open| !*open);
        assert!(*waited.unwrap().0, "the latch was never opened");
    }

    /// A job that ends when the latch is open.
    pub fn job(&self) -> impl FnOnce() + Send + use<> {
        let latch = self.clone();
        move || latch.wait()
    }
}

/// Panics when it is dropped.
pub struct Bomb;

impl Drop for Bomb {
    fn drop(&mut self) {
        panic!("a bomb was dropped");
    }
}

type OnMessage<M> = Box<dyn FnMut(M, &mut Context<Handler<M>>)>;

/// An actor that is one closure.
pub struct Handler<M: Send + 'static>(OnMessage<M>);

impl<M: Send + 'static> Actor for Handler<M> {
    type Message = M;

    fn message(&mut self, message: M, cx: &mut Context<Self>) {
        self.0(message, cx);
    }
}

pub fn handler<M: Send + 'static>(
    loops: &Loops,
    on_message: impl FnMut(M, &mut Context<Handler<M>>) + Send + 'static,
) -> Addr<M> {
    loops.spawn(|| Handler(Box::new(on_message))).unwrap()
}

/// An actor that passes its mail to the test.
pub fn recorder<M: Send + 'static>(loops: &Loops) -> (Addr<M>, Receiver<M>) {
    let (sender, seen) = mpsc::channel();
    (handler(loops, move |message, _| drop(sender.send(message))), seen)
}

type Act<A> = Box<dyn FnOnce(&mut Context<A>) + Send>;

/// A message that says what to do.
pub struct Step<A: Actor>(Act<A>);

pub fn step<A: Actor>(act: impl FnOnce(&mut Context<A>) + Send + 'static) -> Step<A> {
    Step(Box::new(act))
}

/// Runs `f` as a callback of an actor, and waits for its value.
#[track_caller]
pub fn inside<A: Actor, T: Send + 'static>(
    actor: &Addr<Step<A>>,
    f: impl FnOnce(&mut Context<A>) -> T + Send + 'static,
) -> T {
    // As a source of its own, or what `f` fills would hold back the test's next send.
    let (sender, value) = mpsc::channel();
    let send = || actor.send(step(move |cx| drop(sender.send(f(cx)))));
    pinloop::Source::new().enter(send).unwrap();
    next(&value)
}

/// A plain actor that takes steps.
pub struct Puppet;

impl Actor for Puppet {
    type Message = Step<Self>;

    fn message(&mut self, step: Step<Self>, cx: &mut Context<Self>) {
        step.0(cx);
    }
}

pub fn puppet(loops: &Loops) -> Addr<Step<Puppet>> {
    loops.spawn(|| Puppet).unwrap()
}

type OnLine = Arc<dyn Fn(&[u8], &mut Context<Peer>) + Send + Sync>;

/// A connection that takes steps, and gives each line to a closure. Its last words are its error.
pub struct Peer {
    on_line: OnLine,
    started: Sender<Addr<Step<Peer>>>,
    ends_of_stream: Count,
}

impl Connection for Peer {
    type Codec = Lines;
    type Message = Step<Self>;

    fn started(&mut self, cx: &mut Context<Self>) {
        let _ = self.started.send(cx.addr());
    }

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        (self.on_line)(line, cx);
    }

    fn message(&mut self, step: Step<Self>, cx: &mut Context<Self>) {
        step.0(cx);
    }

    fn eof(&mut self, cx: &mut Context<Self>) {
        self.ends_of_stream.add(1);
        cx.close();
    }

    fn closing(&mut self, why: &Exit, cx: &mut Context<Self>) {
        if !why.is_clean() {
            cx.write(format!("error: {why}"));
        }
    }
}

/// A listener of [`Peer`]s.
pub struct Server {
    pub listener: Listener,
    pub ends_of_stream: Count,
    started: Receiver<Addr<Step<Peer>>>,
}

impl Server {
    pub fn new(
        loops: &Loops,
        on_line: impl Fn(&[u8], &mut Context<Peer>) + Send + Sync + 'static,
    ) -> Self {
        Self::on(loops, narrow(), on_line)
    }

    pub fn echo(loops: &Loops) -> Self {
        Self::new(loops, echo)
    }

    pub fn on(
        loops: &Loops,
        listen: impl Into<Listen>,
        on_line: impl Fn(&[u8], &mut Context<Peer>) + Send + Sync + 'static,
    ) -> Self {
        let (on_line, ends_of_stream): (OnLine, _) = (Arc::new(on_line), Count::default());
        let ((sender, started), ends) = (mpsc::channel(), ends_of_stream.clone());
        let make = move || Peer {
            on_line: on_line.clone(),
            started: sender.clone(),
            ends_of_stream: ends.clone(),
        };
        Self { listener: loops.listen(listen, make).unwrap(), ends_of_stream, started }
    }

    /// A client, and the actor that serves it.
    pub fn connect(&self) -> (Client, Addr<Step<Peer>>) {
        (narrow_client(self.listener.address()), next(&self.started))
    }
}

pub fn echo(line: &[u8], cx: &mut Context<Peer>) {
    cx.write(line);
}

/// Writes `line` back when `work` has run on the pool.
pub fn echo_after(work: impl FnOnce() + Send + 'static, line: &[u8], cx: &mut Context<Peer>) {
    let line = line.to_vec();
    cx.offload_then(work, |_, outcome, cx| match outcome {
        Ok(()) => cx.write(line),
        Err(failure) => cx.write(format!("error: {failure}")),
    });
}

/// Fixed buffers, so that the kernel hides little. Much smaller ones make loopback crawl.
const SOCKET_BUFFER: usize = 64 * 1024;

pub fn narrow_options() -> SocketOptions {
    let mut options = SocketOptions::default();
    (options.send_buffer, options.receive_buffer) = (Some(SOCKET_BUFFER), Some(SOCKET_BUFFER));
    options
}

pub fn narrow() -> Listen {
    Listen::new("127.0.0.1:0").options(narrow_options())
}

pub fn narrow_client(address: impl ToSocketAddrs) -> Client {
    let address = address.to_socket_addrs().unwrap().next().unwrap();
    let domain = socket2::Domain::for_address(address);
    let socket = socket2::Socket::new(domain, socket2::Type::STREAM, None).unwrap();
    socket.set_send_buffer_size(SOCKET_BUFFER).unwrap();
    socket.set_recv_buffer_size(SOCKET_BUFFER).unwrap();
    socket.connect(&address.into()).unwrap();
    Client::over(socket.into())
}

/// A line that carries its number, and is at least `length` bytes long.
pub fn numbered(number: usize, length: usize) -> String {
    format!("{number} {}", "x".repeat(length))
}

pub fn numbered_lines(count: usize, length: usize) -> String {
    (0..count).map(|number| numbered(number, length) + "\n").collect()
}

impl Client {
    #[track_caller]
    pub fn ping(&mut self) {
        self.send("ping\n");
        assert_eq!(self.line(), "ping");
    }

    #[track_caller]
    pub fn expect_numbered(&mut self, count: usize, length: usize) {
        for number in 0..count {
            assert!(self.line() == numbered(number, length), "line {number} is wrong");
        }
    }

    /// Sends from another thread, for as long as that takes.
    pub fn upload(&self, bytes: impl AsRef<[u8]> + Send + 'static) -> thread::JoinHandle<()> {
        let mut stream: TcpStream = self.stream().try_clone().unwrap();
        thread::spawn(move || stream.write_all(bytes.as_ref()).unwrap())
    }

    pub fn reset(self) {
        socket2::SockRef::from(self.stream()).set_linger(Some(Duration::ZERO)).unwrap();
    }
}
