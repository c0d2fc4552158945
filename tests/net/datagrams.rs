//! Datagrams that are read and sent in batches.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use pinloop::sim::{self, Sim};
use pinloop::{Actor, Addr, Bind, Context, Loops, Runtime, SocketOptions, UdpActor};

use crate::common::fixtures::Latch;
use crate::common::script::Notes;
use crate::common::{TEST_TIMEOUT, logs, wait_until};

const ANY_PORT: &str = "127.0.0.1:0";

type Letters = Vec<(Vec<u8>, SocketAddr)>;

/// Returns each datagram, and sends all of each message. It notes the errors.
struct Mirror(Notes<ErrorKind>);

impl Actor for Mirror {
    type Message = Letters;

    fn message(&mut self, letters: Letters, cx: &mut Context<Self>) {
        letters.iter().for_each(|(bytes, to)| self.datagram(bytes, *to, cx));
    }
}

impl UdpActor for Mirror {
    fn datagram(&mut self, bytes: &[u8], from: SocketAddr, cx: &mut Context<Self>) {
        if let Err(error) = cx.send_to(bytes, from) {
            self.0.add(error.kind());
        }
        if bytes == b"stop" {
            cx.stop();
        }
    }
}

fn mirror(loops: &Loops, on: impl Into<Bind>) -> (Addr<Letters>, SocketAddr, Notes<ErrorKind>) {
    let (errors, note) = Notes::pair();
    let (actor, at) = loops.bind_udp(on, SocketOptions::default(), || Mirror(note)).unwrap();
    (actor, at.socket_addr().unwrap(), errors)
}

fn peer() -> UdpSocket {
    let socket = UdpSocket::bind(ANY_PORT).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket
}

fn receive(socket: &UdpSocket) -> Vec<u8> {
    let mut buffer = [0; 4096];
    let length = socket.recv(&mut buffer).unwrap();
    buffer[..length].into()
}

/// Runs of one length, broken by shorter, longer and empty datagrams.
fn assortment() -> Vec<Vec<u8>> {
    let lengths = [9, 9, 9, 4, 9, 0, 0, 1400, 1400, 1400, 1400, 3000, 3000, 1].into_iter();
    lengths.chain([5; 20]).zip(0..).map(|(length, n)| vec![n; length]).collect()
}

#[test]
fn each_peer_gets_its_own_datagrams_whole_and_in_order() {
    let runtime = Runtime::builder().loops(1).build().unwrap();
    for on in [Bind::new(ANY_PORT), Bind::adopt(peer())] {
        let ((_, at, _), peers) = (mirror(&runtime, on), [peer(), peer()]);
        // Only peers that have been answered before are sent batches.
        for in_a_row in [5, 5, 1] {
            let blocked = Latch::block(&runtime);
            for run in assortment().chunks(in_a_row) {
                for peer in &peers {
                    run.iter().for_each(|it| assert!(peer.send_to(it, at).is_ok()));
                }
            }
            blocked.open();
            for peer in &peers {
                assortment().iter().for_each(|it| assert_eq!(&receive(peer), it));
            }
        }
    }
    for seed in sim::seeds(20) {
        let sim = Sim::new(seed);
        let ((_, at, _), peers) = (mirror(&sim, ANY_PORT), [(); 2].map(|()| sim.udp(ANY_PORT)));
        let peers = peers.map(Result::unwrap);
        for run in assortment().chunks(1 + seed as usize % 5) {
            peers.iter().for_each(|peer| run.iter().for_each(|it| peer.send_to(it, at).unwrap()));
        }
        for peer in &peers {
            assortment().iter().for_each(|it| assert_eq!(&peer.receive().0, it));
        }
    }
}

#[test]
fn answers_go_on_when_the_socket_is_often_full_and_the_poller_is_rebuilt() {
    for seed in sim::seeds(10) {
        let (sim, mut faults) = (Sim::new(seed), sim::Faults::default());
        let ((_, at, _), peer) = (mirror(&sim, ANY_PORT), sim.udp(ANY_PORT).unwrap());
        faults.spurious = 0.5;
        sim.set_faults(faults);
        for datagram in assortment() {
            peer.send_to(&datagram, at).unwrap();
            if datagram.len() == 1400 {
                sim.break_pollers(sim::PollerFault::Fails);
            }
            assert_eq!(peer.receive().0, datagram);
        }
    }
}

#[test]
fn a_send_among_others_still_has_its_own_error() {
    let runtime = Runtime::builder().loops(1).build().unwrap();
    let ((actor, _, errors), peer) = (mirror(&runtime, ANY_PORT), peer());
    let (good, portless) = (peer.local_addr().unwrap(), ANY_PORT.parse().unwrap());
    let letters = [(1, good), (1, good), (70_000, good), (1, portless), (1, good), (1, portless)];
    actor.send(letters.map(|(length, to)| (vec![7; length], to)).into()).unwrap();
    actor.stop();
    actor.join(TEST_TIMEOUT).unwrap();
    assert_eq!(([(); 3].map(|()| receive(&peer)), errors.count()), ([[7]; 3].map(Vec::from), 3));
}

#[test]
fn what_an_actor_sends_as_it_stops_is_not_left_in_a_batch() {
    for seed in sim::seeds(20) {
        let sim = Sim::new(seed);
        let ((actor, at, _), peer) = (mirror(&sim, ANY_PORT), sim.udp(ANY_PORT).unwrap());
        let words = ["first", "next", "stop"];
        words.iter().for_each(|word| peer.send_to(word, at).unwrap());
        sim.join(&actor, TEST_TIMEOUT).unwrap();
        assert_eq!(words.map(|_| peer.receive().0), words.map(Vec::from));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn where_the_kernel_refuses_to_offload_the_datagrams_still_go() {
    use nix::sys::socket::{setsockopt, sockopt::SetBool};

    #[derive(Clone)]
    struct NoChecksum;
    nix::setsockopt_impl!(NoChecksum, libc::SOL_SOCKET, libc::SO_NO_CHECK, bool, SetBool);

    let runtime = Runtime::builder().loops(1).build().unwrap();
    // Offload needs checksums.
    let on = Bind::new(ANY_PORT).prepare(|it| Ok(setsockopt(it, NoChecksum, &true)?));
    let ((actor, _, errors), peer) = (mirror(&runtime, on), peer());
    let to = peer.local_addr().unwrap();
    actor.send(assortment().into_iter().map(|it| (it, to)).collect()).unwrap();
    assortment().iter().for_each(|it| assert_eq!(&receive(&peer), it));
    assert_eq!(errors.count(), 0);
}

#[test]
#[cfg(target_os = "linux")]
fn persistent_receive_error_backs_off_and_recovers() {
    logs::capture();
    let socket = UdpSocket::bind(ANY_PORT).unwrap();
    let (descriptor, duplicate) = (socket.as_raw_fd(), socket.try_clone().unwrap());
    let runtime = Runtime::builder().loops(1).build().unwrap();
    let make = || Mirror(Notes::pair().0);
    let (actor, at) =
        runtime.bind_udp(Bind::adopt(socket), SocketOptions::default(), make).unwrap();
    let (peer, at) = (UdpSocket::bind(ANY_PORT).unwrap(), at.socket_addr().unwrap());
    peer.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    actor.send(vec![(b"started".into(), peer.local_addr().unwrap())]).unwrap();
    peer.recv(&mut [0; 8]).unwrap();

    // SAFETY: both descriptors are open, and the actor's stays open.
    let replace_socket = |with: RawFd| assert!(unsafe { libc::dup2(with, descriptor) } >= 0);
    replace_socket(std::fs::File::open("/dev/null").unwrap().as_raw_fd());
    let start = Instant::now();
    peer.send_to(b"queued", at).unwrap();
    wait_until("12 reads have failed", || logs::with("cannot receive").len() >= 12);
    assert!(start.elapsed() >= Duration::from_millis(150), "it retried without a delay");
    assert_eq!(logs::with("cannot receive datagrams").len(), 1);

    replace_socket(duplicate.as_raw_fd());
    assert_eq!(peer.recv(&mut [0; 8]).unwrap(), "queued".len());
}
