//! Listeners: addresses, placement, the backlog and the cap.

use std::net::{TcpListener, TcpStream};

use pinloop::{Error, Listen, Runtime};

use crate::common::fixtures::*;
use crate::common::{Client, TEST_TIMEOUT, wait_until};

#[test]
fn it_listens_on_either_ip_version_or_a_name_or_a_given_socket() {
    let runtime = runtime(1);
    let adopted = Listen::adopt(TcpListener::bind("127.0.0.1:0").unwrap());
    // Some containers have no IPv6.
    let v6 = TcpListener::bind("[::1]:0").is_ok().then(|| Listen::new("[::1]:0"));
    for listen in ["127.0.0.1:0".into(), "localhost:0".into(), adopted].into_iter().chain(v6) {
        let (mut client, peer) = Server::on(&runtime, listen, echo).connect();
        client.ping();
        let ends = inside(&peer, |cx| {
            (cx.peer_address().unwrap().socket_addr(), cx.local_address().unwrap().socket_addr())
        });
        assert_eq!(ends, (client.stream().local_addr().ok(), client.stream().peer_addr().ok()));
    }
}

#[test]
fn an_address_that_cannot_be_bound_is_an_error_that_names_it() {
    let runtime = runtime(1);
    let taken = Server::echo(&runtime).listener.address().to_string();
    for (address, cause) in [(taken.as_str(), "in use"), ("no-port", "invalid")] {
        let error = runtime.listen(address, || -> Peer { unreachable!() }).unwrap_err();
        let text = error.to_string();
        assert!(
            matches!(error, Error::Bind { .. }) && text.contains(address) && text.contains(cause),
            "{text}"
        );
    }
}

#[test]
fn acceptors_may_have_loops_of_their_own() {
    let runtime = Runtime::builder().loops(2).extra_loops("boss", 1).build().unwrap();
    let boss = runtime.named("boss").unwrap();
    let server = Server::on(&runtime, narrow().accept_on(boss), echo);
    let clients = [(); 4].map(|()| server.connect());
    let homes = clients.each_ref().map(|(_, peer)| inside(peer, |_| thread_name()));
    assert_eq!(homes, ["loop-0", "loop-1", "loop-0", "loop-1"]);
    let mut actors = runtime.snapshot().loops.into_iter().map(|one| (one.name, one.actors));
    assert_eq!(actors.next_back(), Some(("boss-0".into(), 1)));
}

#[test]
fn a_backlog_far_longer_than_one_turn_takes_is_all_accepted() {
    let runtime = runtime(1);
    let server = Server::echo(&runtime);
    let blocked = Latch::block(&runtime);
    let mut clients = [(); 200].map(|()| Client::connect(server.listener.address()));
    blocked.open();
    clients.iter_mut().for_each(Client::ping);
}

#[test]
fn at_the_cap_a_client_is_turned_away_until_another_leaves() {
    let runtime = runtime(1);
    let server = Server::on(&runtime, narrow().max_connections(2), echo);
    let [(mut stays, _), (leaves, peer)] = [(); 2].map(|()| server.connect());
    assert_eq!(Client::connect(server.listener.address()).rest(), b"");
    wait_until("the refusal is counted", || runtime.snapshot().loops[0].refused_connections == 1);
    stays.ping();
    drop(leaves);
    peer.join(TEST_TIMEOUT).unwrap();
    server.connect().0.ping();
}

#[test]
fn closing_a_listener_frees_its_port_and_spares_its_connections() {
    let runtime = runtime(1);
    let server = Server::echo(&runtime);
    let mut client = server.connect().0;
    server.listener.close();
    server.listener.join(TEST_TIMEOUT).unwrap();
    // A process that another test is starting holds a copy of the socket for a moment.
    wait_until("it refuses", || TcpStream::connect(server.listener.address()).is_err());
    client.ping();
    Server::on(&runtime, server.listener.address(), echo).connect().0.ping();
}

#[test]
fn connections_take_the_loops_in_turn_whatever_else_is_spawned() {
    let runtime = runtime(2);
    let [server, other] = [(); 2].map(|()| Server::echo(&runtime));
    let home = |()| {
        let ((_client, peer), _other) = (server.connect(), other.connect());
        let _helpers = [(); 2].map(|()| puppet(&runtime));
        inside(&peer, |_| thread_name())
    };
    assert_eq!([(); 4].map(home), ["loop-0", "loop-1", "loop-0", "loop-1"]);
}
