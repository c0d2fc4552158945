//! How a port's clients are spread over loops: past a blocked one, or by a socket for each.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::time::Duration;

use pinloop::sim::{self, Peer, Sim};
use pinloop::{Actor, Bind, Context, Listen, Loops, PoolConfig, Runtime, SocketOptions, UdpActor};

use crate::common::fixtures::Latch;
use crate::common::script::{On, Script, echo, noting_exits, script};
use crate::common::{Client, TEST_TIMEOUT, wait_until};

const ANY_PORT: &str = "127.0.0.1:0";
const AT: &str = "127.0.0.1:7000";
const SECOND: Duration = Duration::from_secs(1);

fn simulate(seed: u64) -> Sim {
    Sim::builder().loops(3).simulate(seed).unwrap()
}

fn per_loop(address: &str) -> Listen {
    Listen::new(address).socket_per_loop()
}

/// Greets each client with the name of its loop.
fn naming_loop() -> impl Fn() -> Script + Send + Sync {
    script(|on, cx| match on {
        On::Started => cx.write(format!("{:?}", cx.here())),
        _ => echo(on, cx),
    })
}

fn greeted(sim: &Sim) -> (Peer, String) {
    let mut client = sim.client(AT).unwrap();
    let home = client.line();
    (client, home)
}

fn homes(sim: &Sim, clients: usize) -> BTreeSet<String> {
    let all: Vec<_> = (0..clients).map(|_| greeted(sim)).collect();
    all.into_iter().map(|(_, home)| home).collect()
}

#[test]
fn a_blocked_loop_gets_no_clients_until_it_goes_on() {
    for (seed, is_by_load) in sim::seeds(10).zip([false, true].into_iter().cycle()) {
        let sim = simulate(seed);
        let loops = if is_by_load { sim.least_loaded() } else { Loops::clone(&sim) };
        loops.listen(AT, naming_loop()).unwrap();
        sim.stall("loop-1", 100 * SECOND);
        sim.advance(SECOND);
        assert_eq!(Vec::from_iter(homes(&sim, 6)), [r#"["loop-0"]"#, r#"["loop-2"]"#]);
        sim.advance(100 * SECOND);
        assert_eq!(homes(&sim, 6).len(), 3);
    }
}

#[test]
fn other_loops_accept_while_the_accepting_loop_is_blocked() {
    for seed in sim::seeds(10) {
        let sim = simulate(seed);
        let listener = sim.listen(AT, naming_loop()).unwrap();
        for _ in 0..2 {
            assert_eq!(homes(&sim, 6).len(), 3);
            sim.break_pollers(sim::PollerFault::Fails);
            sim.settle();
            sim.stall("loop-0", 100 * SECOND);
            let start = sim.elapsed();
            assert_eq!(Vec::from_iter(homes(&sim, 6)), [r#"["loop-1"]"#, r#"["loop-2"]"#]);
            assert!(sim.elapsed() - start < SECOND / 5);
            sim.advance(101 * SECOND);
        }
        listener.close();
        sim.settle();
        assert_eq!(sim.client(AT).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
}

#[test]
fn a_callback_that_blocks_keeps_clients_from_its_loop() {
    for (blocked_index, expected) in [(0, r#"["loop-1"]"#), (1, r#"["loop-0"]"#)] {
        let runtime = Runtime::builder().loops(2).build().unwrap();
        let listener = runtime.listen(ANY_PORT, naming_loop()).unwrap();
        let blocked = Latch::block(&runtime.each().nth(blocked_index).unwrap());
        let get_blocked_time = || runtime.snapshot().loops[blocked_index].blocked_for;
        wait_until("it is blocked", || get_blocked_time() > SECOND / 10);
        for _ in 0..4 {
            assert_eq!(Client::connect(listener.address()).line(), expected);
        }
        blocked.open();
    }
}

#[test]
fn if_every_loop_is_blocked_clients_wait_their_turn() {
    let sim = Sim::builder().loops(2).extra_loops("boss", 1).simulate(1).unwrap();
    sim.listen(Listen::new(AT).accept_on(sim.named("boss").unwrap()), naming_loop()).unwrap();
    ["loop-0", "loop-1"].iter().for_each(|name| sim.stall(name, 2 * SECOND));
    sim.advance(SECOND);
    let clients = [(); 2].map(|()| sim.client(AT).unwrap());
    assert_eq!(clients.map(|mut client| client.line()), [r#"["loop-0"]"#, r#"["loop-1"]"#]);
}

#[test]
#[cfg(target_os = "linux")]
fn real_sockets_share_a_port_and_an_exact_cap_with_nobody_else() {
    let runtime = Runtime::builder().loops(3).build().unwrap();
    let listener = runtime.listen(per_loop(ANY_PORT).max_connections(90), naming_loop()).unwrap();
    let address = listener.address();
    assert!(runtime.listen(Listen::new(address).socket_per_loop(), script(echo)).is_err());
    assert_eq!(listener.descriptor().unwrap_err().kind(), ErrorKind::Unsupported);

    let clients: Vec<_> = (0..120).map(|_| Client::connect(address)).collect();
    let first_line = |client: &Client| {
        std::io::BufRead::lines(std::io::BufReader::new(client.stream())).next().map(Result::unwrap)
    };
    let homes: Vec<_> = clients.iter().filter_map(first_line).collect();
    assert_eq!((homes.len(), BTreeSet::from_iter(homes).len()), (90, 3));
    let figures = listener.snapshot();
    assert_eq!((figures.open, figures.accepted, figures.refused), (90, 90, 30));

    listener.close();
    listener.join(TEST_TIMEOUT).unwrap();
    // A process that another test is starting holds a copy of the sockets for a moment.
    wait_until("the port is free", || TcpListener::bind(address).is_ok());
}

#[test]
fn a_socket_that_cannot_be_shared_still_feeds_every_loop() {
    let (runtime, sim) = (Runtime::builder().loops(2).build().unwrap(), simulate(1));
    let adopted = Listen::adopt(TcpListener::bind(ANY_PORT).unwrap()).socket_per_loop();
    let listener = runtime.listen(adopted, naming_loop()).unwrap();
    let [first, second] = [(); 2].map(|()| Client::connect(listener.address()).line());
    assert!(first != second && listener.descriptor().is_ok());

    let path = std::path::Path::new("/simulated.sock");
    sim.listen(Listen::new(path).socket_per_loop(), naming_loop()).unwrap();
    assert_eq!(BTreeSet::from([(); 3].map(|()| sim.client(path).unwrap().line())).len(), 3);
}

#[test]
fn sockets_on_loops_of_their_own_feed_the_others() {
    let sim = Sim::builder().loops(3).extra_loops("boss", 2).simulate(1).unwrap();
    sim.listen(per_loop(AT).accept_on(sim.named("boss").unwrap()), naming_loop()).unwrap();
    assert_eq!(homes(&sim, 12).iter().filter(|home| home.contains("loop-")).count(), 3);
    assert!(sim.snapshot().loops[3..].iter().all(|boss| boss.actors == 1));
}

#[test]
fn at_the_cap_a_silent_client_makes_way_whichever_socket_it_came_by() {
    for seed in sim::seeds(10) {
        let (sim, (server, exits)) = (simulate(seed), noting_exits(echo));
        let listener = sim.listen(per_loop(AT).max_connections(1), server).unwrap();
        let mut clients = Vec::new();
        for left in 0..6 {
            clients.push(sim.client(AT).unwrap());
            sim.advance(sim.limits().handshake + SECOND);
            assert_eq!((exits.count(), listener.snapshot().open), (left, 1));
        }
    }
}

#[test]
fn a_drain_or_a_shutdown_closes_every_socket_and_its_clients() {
    for (seed, drains) in sim::seeds(10).zip([false, true].into_iter().cycle()) {
        let mut sim = simulate(seed);
        let listener = sim.listen(per_loop(AT), naming_loop()).unwrap();
        let (clients, homes): (Vec<_>, BTreeSet<_>) = (0..20).map(|_| greeted(&sim)).unzip();
        assert_eq!((homes.len(), listener.snapshot().sent_bytes), (3, 20 * 11));
        match drains {
            true => listener.drain(10 * SECOND).unwrap(),
            false => assert!(sim.shutdown().is_clean()),
        }
        clients.into_iter().for_each(|mut client| assert_eq!(client.rest().unwrap(), b""));
        sim.until(|| sim.snapshot().loops.iter().all(|one| one.actors == 0));
        assert_eq!(listener.snapshot().open, 0);
        assert_eq!(sim.client(AT).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
}

/// Answers each datagram with the name of its loop.
struct Namer;

impl Actor for Namer {
    type Message = !;

    fn message(&mut self, _: !, _: &mut Context<Self>) {}
}

impl UdpActor for Namer {
    fn datagram(&mut self, _: &[u8], from: SocketAddr, cx: &mut Context<Self>) {
        cx.send_to(format!("{:?}", cx.here()).as_bytes(), from).unwrap();
    }
}

#[test]
#[cfg(target_os = "linux")]
fn udp_peers_are_spread_over_the_loops_and_each_stays_with_one() {
    let check = |loops: &Loops, ask_twice: &dyn Fn(SocketAddr) -> [Vec<u8>; 2]| {
        let bind = |on: Bind| loops.bind_udp_per_loop(on, SocketOptions::default(), || Namer);
        let (actors, at) = bind(ANY_PORT.into()).unwrap();
        let answers: BTreeSet<_> = (0..90).map(|_| ask_twice(at.socket_addr().unwrap())).collect();
        assert!(answers.iter().all(|[first, second]| first == second));
        assert_eq!((actors.len(), answers.len(), bind(at.into()).is_err()), (3, 3, true));
    };
    check(&Runtime::builder().loops(3).build().unwrap(), &|to| {
        let (peer, mut buffer) = (UdpSocket::bind(ANY_PORT).unwrap(), [0; 16]);
        peer.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        [(); 2].map(|()| {
            let length = peer.send_to(b"?", to).and_then(|_| peer.recv(&mut buffer)).unwrap();
            buffer[..length].into()
        })
    });
    let sim = simulate(1);
    check(&sim, &|to| {
        let peer = sim.udp(ANY_PORT).unwrap();
        [(); 2].map(|()| peer.send_to("?", to).map(|()| peer.receive().0).unwrap())
    });
}

#[test]
fn the_work_of_clients_that_have_left_pauses_every_socket_at_the_hard_limit() {
    let mut pool = PoolConfig::new("pool", 1);
    pool.queue.items.hard = 1000;
    let sim = Sim::builder().loops(3).pool_config(pool).simulate(1).unwrap();
    let server = script(|on, cx| {
        if let On::Started = on {
            cx.offload_then(|| sim::spend(SECOND / 2), |_, _, _| {});
            cx.abort();
        }
    });
    let listener = sim.listen(per_loop(AT), server).unwrap();
    let mut clients = 0;
    while sim.paused().len() < 3 {
        clients += 1;
        assert!(clients < 20_000, "{:?}", sim.paused());
        drop(sim.client(AT).unwrap());
        sim.settle();
    }
    assert!(clients > 4096 + 1000, "paused after {clients} clients");
    let accepted = listener.snapshot().accepted;
    let _late = [(); 9].map(|()| sim.client(AT).unwrap());
    sim.settle();
    assert_eq!(listener.snapshot().accepted, accepted);
    sim.until(|| listener.snapshot().accepted == clients + 9);
}
