//! Memory, as a counting allocator sees it: what steady work allocates, and where floods level off.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use common::fixtures::*;
use common::{Client, TEST_TIMEOUT, wait_until};
use pinloop::codec::LengthPrefixed;
use pinloop::{Addr, Connection, Context, Group, Loops, Reason};

const KB: usize = 1000;
const MB: usize = 1000 * KB;

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The counts are the whole process's, so one test runs at a time.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Baseline(usize);

impl Baseline {
    fn now() -> Self {
        let live = LIVE.load(Relaxed);
        PEAK.store(live, Relaxed);
        Self(live)
    }

    fn growth(&self) -> usize {
        LIVE.load(Relaxed).saturating_sub(self.0)
    }

    #[track_caller]
    fn expect_peak_below(&self, limit: usize, what: &str) {
        let peak = PEAK.load(Relaxed).saturating_sub(self.0);
        assert!(peak < limit, "{what}: memory grew by {peak} bytes");
    }
}

/// Repeats `rounds` until one leaves `allocations` unchanged. The first warm the queues up, and
/// one may meet the loop's trim, which comes once a second.
#[track_caller]
fn expect_steady(mut rounds: impl FnMut() -> usize) {
    let counts = [(); 8].map(|()| rounds());
    assert!(counts.windows(2).any(|pair| pair[0] == pair[1]), "allocations so far: {counts:?}");
}

/// Echoes frames. The first byte says how: inline, through the pool, or after the latch opens.
struct Mirror(Latch);

impl Connection for Mirror {
    type Codec = LengthPrefixed;
    type Message = !;

    fn frame(&mut self, frame: &[u8], cx: &mut Context<Self>) {
        if frame[0] == b'i' {
            return cx.write(frame);
        }
        let (frame, latch) = (frame.to_vec(), self.0.clone());
        let work = move || {
            if frame[0] == b's' {
                latch.wait();
            }
            frame
        };
        cx.offload_then(work, |_, frame, cx| cx.write(frame.unwrap()));
    }

    fn message(&mut self, _: !, _: &mut Context<Self>) {}
}

fn mirror(loops: &Loops, latch: &Latch) -> impl Fn() -> Client + use<> {
    let latch = latch.clone();
    let listener = loops.listen(narrow(), move || Mirror(latch.clone())).unwrap();
    move || narrow_client(listener.address())
}

fn frame(how: u8, length: usize) -> Vec<u8> {
    [&(length as u32).to_be_bytes()[..], &vec![how; length]].concat()
}

fn exchange(client: &mut Client, frame: &[u8]) {
    client.send(frame);
    let mut reply = vec![0; frame.len()];
    client.0.read_exact(&mut reply).unwrap();
    assert!(reply == frame);
}

#[test]
fn steady_inline_echo_allocates_nothing() {
    let (_alone, runtime) = (alone(), runtime(1));
    let allocations = Count::default();
    let count = allocations.clone();
    let server = Server::new(&runtime, move |line, cx| {
        cx.write(line);
        count.add(ALLOCATIONS.take());
    });
    let mut clients = [(); 4].map(|()| server.connect().0);
    let lines = numbered_lines(16, 60);
    expect_steady(|| {
        for _ in 0..100 {
            clients.iter().for_each(|client| client.send(&lines));
            clients.iter_mut().for_each(|client| client.expect_numbered(16, 60));
        }
        allocations.get()
    });
}

#[test]
fn steady_mail_allocates_nothing_on_one_loop_or_across_two() {
    #[derive(Clone)]
    struct Ball(usize, Addr<Ball>);

    let (_alone, runtime) = (alone(), runtime(2));
    for homes in [[0, 0], [0, 1]] {
        let (allocations, hits) = (Count::default(), Count::default());
        let [first, second] = homes.map(|home| {
            let (allocations, hits) = (allocations.clone(), hits.clone());
            handler(&nth(&runtime, home), move |Ball(left, from), cx| {
                if left > 1 {
                    from.send(Ball(left - 1, cx.addr())).unwrap();
                }
                allocations.add(ALLOCATIONS.take());
                hits.add(1);
            })
        });
        expect_steady(|| {
            let (goal, before) = (hits.get() + 1000, ALLOCATIONS.get());
            first.send(Ball(1000, second.clone())).unwrap();
            allocations.add(ALLOCATIONS.get() - before);
            wait_until("the rally is over", || hits.get() == goal);
            allocations.get()
        });
    }
}

#[test]
fn a_new_connection_takes_about_half_a_kilobyte() {
    // Just under a size at which the loop's tables double.
    const CLIENTS: usize = 250;
    let (_alone, runtime) = (alone(), runtime(1));
    let latch = Latch::default();
    let listener = runtime.listen("127.0.0.1:0", move || Mirror(latch.clone())).unwrap();
    // Neither what threads allocate as they start, nor queues that a burst has grown, should count.
    until_at_rest(&runtime);
    let before = Baseline::now();
    let _clients: [_; CLIENTS] = std::array::from_fn(|earlier| {
        let client = TcpStream::connect(listener.address()).unwrap();
        wait_until("it is accepted", || runtime.snapshot().loops[0].connections > earlier as u64);
        client
    });
    wait_until("they take little", || before.growth() < CLIENTS * 600);
}

#[test]
fn an_actor_that_got_single_messages_frees_its_mailbox() {
    let (_alone, runtime) = (alone(), runtime(1));
    let handled = Count::default();
    let actors = [(); 100].map(|()| {
        let handled = handled.clone();
        handler(&runtime, move |_: [u8; KB], _| _ = handled.add(1))
    });
    until_at_rest(&runtime);
    let before = Baseline::now();
    for round in 1..=3 {
        actors.iter().for_each(|actor| actor.send([0; KB]).unwrap());
        wait_until("all are handled", || handled.get() == round * actors.len());
    }
    wait_until("the buffers are freed", || before.growth() < 20 * KB);
}

#[test]
fn an_idle_connection_holds_no_buffer() {
    const CLIENTS: usize = 100;
    let (_alone, runtime) = (alone(), runtime(1));
    let connect = mirror(&runtime, &Latch::default());
    exchange(&mut connect(), &frame(b'p', 4));
    let mut clients = [(); CLIENTS].map(|()| connect());
    wait_until("all are accepted", || runtime.snapshot().loops[0].connections == CLIENTS as u64);
    let unused = Baseline::now();
    for client in &mut clients {
        b"ip".iter().copied().for_each(|how| exchange(client, &frame(how, 100 * KB)));
    }
    // What stays is the empty tables of an actor that has had jobs.
    wait_until("the buffers are freed", || unused.growth() < CLIENTS * KB);
}

#[test]
fn memory_returns_after_large_frames_while_pings_go_on() {
    let (_alone, runtime) = (alone(), runtime(1));
    let connect = mirror(&runtime, &Latch::default());
    let mut clients = [(); 150].map(|()| connect());
    let (large, ping) = (frame(b'i', 900 * KB), frame(b'i', 4));
    clients.iter_mut().for_each(|client| exchange(client, &ping));
    let idle = Baseline::now();
    // Ten at once, so that the loop needs many buffers.
    for clients in clients.chunks_mut(10) {
        clients.iter().for_each(|client| client.send(&large));
        for client in clients {
            let reply = &mut (&mut client.0).take(large.len() as u64);
            assert_eq!(std::io::copy(reply, &mut std::io::sink()).unwrap(), large.len() as u64);
        }
    }
    wait_until("memory is back", || {
        clients.iter_mut().for_each(|client| exchange(client, &ping));
        idle.growth() < 300 * KB
    });
}

#[test]
fn a_client_that_floods_and_never_reads_costs_a_few_megabytes_and_loses_nothing() {
    let _alone = alone();
    for (length, total) in [(64, 10 * MB), (900 * KB, 40 * MB)] {
        for (head, rest) in [(b'i', b'i'), (b'p', b'p'), (b's', b'i'), (b's', b'p')] {
            let (runtime, latch) = (runtime(1), Latch::default());
            let connect = mirror(&runtime, &latch);
            let mut flood = frame(head, length);
            flood.extend(frame(rest, length).repeat(total / length));
            let flood: Arc<[u8]> = flood.into();
            let (mut flooder, mut other) = (connect(), connect());

            let before = Baseline::now();
            let upload = flooder.upload(flood.clone());
            wait_until("the flooder is paused", || !runtime.paused().is_empty());
            until_at_rest(&runtime);
            b"ip".iter().copied().for_each(|how| exchange(&mut other, &frame(how, 4)));
            assert!(!upload.is_finished());
            latch.open();
            let mut reply = [0; 16 * KB];
            for expected in flood.chunks(reply.len()) {
                flooder.0.read_exact(&mut reply[..expected.len()]).unwrap();
                assert!(reply.starts_with(expected));
            }
            let what = format!("{length} bytes, {} then {}", head as char, rest as char);
            before.expect_peak_below(3 * MB + 12 * length, &what);
        }
    }
}

#[test]
fn a_stalled_actor_that_is_flooded_by_every_route_levels_off() {
    let (_alone, runtime) = (alone(), runtime(2));
    let (near, far) = (nth(&runtime, 0), nth(&runtime, 1));
    let victim = handler(&far, |_: Vec<u8>, _| ());
    let stalled = Latch::block(&far);
    let before = Baseline::now();
    let sends = Count::default();
    let (to, count) = (victim.clone(), sends.clone());
    let send = move || to.send(vec![0; KB]).map(|()| count.add(1)).is_ok();

    let (direct, pooled) = (send.clone(), send.clone());
    let sockets = [
        Server::new(&near, move |_, _| _ = direct()).connect(),
        Server::new(&near, move |_, cx| cx.offload_then(pooled.clone(), |_, _, _| ())).connect(),
    ];
    let mut threads = Vec::new();
    for (client, _) in &sockets {
        let mut stream = client.stream().try_clone().unwrap();
        threads.push(thread::spawn(move || while stream.write_all(&[b'\n'; KB]).is_ok() {}));
    }
    let (by_thread, by_actor, by_timer) = (send.clone(), send.clone(), send);
    threads.push(thread::spawn(move || while by_thread() {}));
    let relay = handler(&near, move |(), _| _ = by_actor());
    threads.push(thread::spawn(move || while relay.send(()).is_ok() {}));
    let ticker = puppet(&near);
    let tick = move || {
        let send = by_timer.clone();
        step(move |cx| _ = cx.is_paused() || send())
    };
    inside(&ticker, |cx| cx.every(Duration::from_millis(1), tick).unwrap());
    let group = Group::new();
    group.join(victim.clone());
    threads.push(thread::spawn(move || while group.publish(vec![0; KB]) == Ok(1) {}));

    sockets.iter().for_each(|(_, peer)| until_paused(peer, Reason::Mailbox));
    until_paused(&ticker, Reason::Mailbox);
    wait_until("the flood has stopped", || {
        let sent = sends.get();
        thread::sleep(Duration::from_millis(100));
        sends.get() == sent
    });
    before.expect_peak_below(4 * MB, "six floods");
    stalled.open();
    let sent = sends.get();
    wait_until("the flood goes on", || sends.get() > sent + 1000);
    sockets
        .iter()
        .for_each(|(client, _)| client.stream().shutdown(std::net::Shutdown::Both).unwrap());
    sockets.iter().for_each(|(_, peer)| peer.stop());
    runtime.shutdown().unwrap();
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn memory_follows_the_live_timers_through_a_million_that_are_cancelled() {
    const LIVE_TIMERS: usize = 10_000;
    let (_alone, runtime) = (alone(), runtime(1));
    let actor = puppet(&runtime);
    let before = Baseline::now();
    let cancelled = inside(&actor, |cx| {
        let (mut timers, mut cancelled) = (Vec::new(), 0);
        for number in 0..1_000_000 + LIVE_TIMERS {
            let random = number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
            if number < 1_000_000 {
                // All are due when this callback ends, so one that survives its cancel fires.
                let delay = Duration::from_nanos(random as u64 % 1000);
                timers.push(cx.after(delay, step(|_| unreachable!())));
            }
            if number >= LIVE_TIMERS {
                cancelled += usize::from(cx.cancel(timers.swap_remove(random % timers.len())));
            }
        }
        cx.after(Duration::from_millis(1), step(|cx| cx.stop()));
        cancelled
    });
    assert_eq!(cancelled, 1_000_000);
    assert!(actor.join(TEST_TIMEOUT).unwrap().is_clean());
    before.expect_peak_below(500 * LIVE_TIMERS, "timers");
    assert!(before.growth() < 100 * KB, "{} bytes are left", before.growth());
}
