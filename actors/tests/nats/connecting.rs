//! Settings, credentials and TLS.

use std::assert_matches;
use std::net::TcpListener;
use std::sync::mpsc;
use std::time::Duration;

use pinloop::{Error, Failure, GroupConfig, Runtime};
use pinloop_actors::nats::{ConnectOptions, Node, NodeBuilder, RemoteReply};
use tempfile::TempDir;

use crate::common::each::each;
use crate::common::{Client, TEST_TIMEOUT, wait_until};
use crate::rig::{Broker, Peer, SHORT, suspend};

fn refusal(builder: NodeBuilder) -> String {
    builder.connect(&Runtime::new().unwrap()).unwrap_err().to_string()
}

fn assert_carries_a_message(builder: NodeBuilder) {
    let (peer, (sender, received)) = (Peer::new(builder), mpsc::channel());
    peer.node.export("it", each(&peer.runtime, move |n: u8| sender.send(n).unwrap())).unwrap();
    peer.node.import("it").unwrap().send(7u8).unwrap();
    assert_eq!(received.recv_timeout(TEST_TIMEOUT), Ok(7));
}

#[test]
fn bad_settings_and_a_silent_broker_are_errors_that_keep_passwords_secret() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap();
    let builder = || Node::builder(format!("nats://me:secret@{address}"));
    assert!(refusal(builder().window(0)).contains("window"));
    assert!(refusal(builder().timeout(Duration::ZERO)).contains("timeout"));
    assert!(refusal(Node::builder(format!("gopher://{address}"))).contains("the broker's URL"));

    let error = refusal(builder().timeout(Duration::from_millis(50)));
    assert!(error.contains(&format!("cannot connect to the NATS broker at {address}")), "{error}");
    assert!(!format!("{error} {:?}", builder()).contains("secret"));
}

#[test]
#[ignore = "needs nats-server"]
fn credentials_pass_through() {
    let broker = Broker::with(&["--port", "-1", "--user", "me", "--pass", "r@ght"]);
    let with = |password: &str| {
        let options = ConnectOptions::with_user_and_password("me".into(), password.into());
        Node::builder(broker.url()).options(options)
    };
    assert!(refusal(with("wrong")).contains("authorization violation"));
    assert_carries_a_message(with("r@ght"));
    assert_carries_a_message(Node::builder(format!("nats://me:r%40ght@{}", broker.0.address)));

    let broker = Broker::with(&["--port", "-1", "--auth", "token"]);
    assert_carries_a_message(Node::builder(format!("nats://token@{}", broker.0.address)));
}

#[test]
#[ignore = "needs nats-server"]
fn tls_passes_through() {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let directory = TempDir::new().unwrap();
    let [cert, key] = ["cert", "key"].map(|name| format!("{}/{name}", directory.path().display()));
    std::fs::write(&cert, made.cert.pem()).unwrap();
    std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    let broker = Broker::with(&["--port", "-1", "--tls", "--tlscert", &cert, "--tlskey", &key]);

    assert!(refusal(Node::builder(broker.url())).contains("cannot connect"));
    let options = ConnectOptions::new().require_tls(true).add_root_certificates(cert.into());
    assert_carries_a_message(Node::builder(broker.url()).options(options));
}

#[test]
#[ignore = "needs nats-server"]
fn a_call_that_would_block_a_loop_is_an_error() {
    let broker = Broker::start();
    let (peer, (sender, result)) = (broker.peer(), mpsc::channel());
    let (node, actor) = (peer.node.clone(), each(&peer.runtime, |(): ()| {}));
    let aside = peer.runtime.named("aside").unwrap();
    aside.run(move || sender.send(node.export("it", actor)).unwrap()).unwrap();
    assert_matches!(result.recv_timeout(TEST_TIMEOUT), Ok(Err(Error::Failed(Failure::WouldBlock))));
}

#[test]
#[ignore = "needs nats-server"]
fn a_monitor_of_every_subject_does_not_stop_a_node() {
    let broker = Broker::start();
    let mut monitor = Client::connect(&broker.0.address);
    monitor.send("CONNECT {\"verbose\":false}\r\nSUB > 1\r\nPING\r\n");
    while monitor.line() != "PONG\r" {}
    assert_carries_a_message(Node::builder(broker.url()));
    broker.peer().node.group::<u8>("all", GroupConfig::default()).unwrap();
}

#[test]
#[ignore = "needs nats-server"]
fn a_silent_url_does_not_keep_a_node_from_the_next() {
    let (broker, silent) = (Broker::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let urls = format!("nats://{},{}", silent.local_addr().unwrap(), broker.url());
    let in_order = ConnectOptions::new().retain_servers_order();
    assert_carries_a_message(Node::builder(urls).options(in_order).timeout(SHORT));
}

#[test]
#[ignore = "needs nats-server"]
fn a_denied_permission_or_no_echo_is_an_error() {
    let directory = TempDir::new().unwrap();
    let config = directory.path().join("config");
    let users = r#"authorization { users = [
        { user: deaf, password: x, permissions: { subscribe: { deny: "pinloop.*.secret" } } }
        { user: mute, password: x, permissions: { publish: { deny: "pinloop.*.secret" } } }
        { user: alone, password: x, permissions: { subscribe: { deny: "_INBOX.>" } } }
    ] }"#;
    std::fs::write(&config, users).unwrap();
    let broker = Broker::with(&["--port", "-1", "--config", config.to_str().unwrap()]);
    let user = |name| Node::builder(format!("nats://{name}:x@{}", broker.0.address));
    for peer in ["deaf", "mute"].map(user).map(Peer::new) {
        let export = |name| peer.node.export(name, each(&peer.runtime, |(): ()| {}));
        export("open").unwrap();
        let error = export("secret").unwrap_err().to_string();
        assert!(error.contains("no permission") && error.ends_with("actor.secret"), "{error}");
        assert!(peer.node.group::<u8>("secret", GroupConfig::default()).is_err());
    }
    assert!(refusal(user("alone").timeout(SHORT)).contains("permission"));
    let no_echo = ConnectOptions::new().no_echo();
    assert!(refusal(user("mute").options(no_echo).timeout(SHORT)).contains("no_echo"));
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_leaves_a_frozen_broker_for_the_other_of_its_cluster() {
    let [frozen, healthy] = Broker::cluster();
    let (client, server) = (frozen.hasty_peer(), healthy.hasty_peer());
    let answer = |reply: RemoteReply<u8>| reply.send(42);
    server.node.export("it", each(&server.runtime, answer)).unwrap();
    let remote = client.node.import::<RemoteReply<u8>>("it").unwrap();
    let answers = || remote.ask(SHORT, RemoteReply::from) == Ok(42);
    wait_until("an ask crosses the route", answers);

    suspend(&frozen.0);
    // The client's own pings would take three minutes.
    wait_until("an ask is answered again", answers);
}
