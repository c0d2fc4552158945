//! hyper's client, against an axum app that asks an actor.
#![allow(deprecated, reason = "the tests take ring, the only provider that they enable")]

mod failures;
mod proxy;

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::http::{Request, Version};
use axum::routing::post;
use axum::{Extension, Router};
use futures_util::future::join_all;
use http_body_util::{BodyExt, Full};
use pinloop::sim::{self, Faults, Sim};
use pinloop::{Actor, Context, Listen, Reply, task};
use pinloop_actors::hyper::{Client, ClientBuilder, PeerInfo, Server};
use pinloop_actors::tls::Tls;
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::http_server::fixtures::make_trickle;
use crate::{AT, SECOND, connections, pattern, run, sims};

struct Tickets(u32);

impl Actor for Tickets {
    type Message = Reply<u32>;

    fn message(&mut self, reply: Reply<u32>, _: &mut Context<Self>) {
        self.0 += 1;
        reply.send(self.0);
    }
}

/// Returns each body, with a number that no other response has.
fn serve(sim: &Sim, on: impl Into<Listen>) {
    let tickets = sim.spawn(|| Tickets(0)).unwrap();
    let echo = async move |body: Bytes| {
        let ticket = tickets.ask_async(SECOND, |reply| reply).await.unwrap();
        ([("ticket", ticket.to_string())], body)
    };
    Server::new().listen(sim, on, Router::new().route("/", post(echo))).unwrap();
}

async fn echo(
    client: &Client<Full<Bytes>>,
    uri: &str,
    length: usize,
) -> Result<(Version, u32), String> {
    let request = Request::post(uri).body(pattern(length).into()).unwrap();
    let response = client.request(request).await.map_err(|error| format!("{error:?}"))?;
    let (head, body) = response.into_parts();
    let body = body.collect().await.map_err(|error| error.to_string())?.to_bytes();
    if !head.status.is_success() {
        return Err(head.status.to_string());
    }
    assert!(body == pattern(length));
    Ok((head.version, head.headers["ticket"].to_str().unwrap().parse().unwrap()))
}

/// Each request's ticket if it got one, and when it ended.
fn under_faults(seed: u64) -> Vec<(Option<u32>, Duration)> {
    let (sim, mut faults) = (Sim::new(seed), Faults::default());
    (faults.resets, faults.half_closes) = (0.003, 0.003);
    sim.set_faults(faults);
    serve(&sim, AT);
    let builder = ClientBuilder::new().configure(move |hyper| _ = hyper.http2_only(seed % 2 == 1));
    let client = builder.build(&sim).unwrap();
    let history = run(&sim, async move |_| {
        let start = task::now();
        let user = async |user: usize| {
            let mut history = Vec::new();
            for round in 0..10 {
                let request = echo(&client, "http://127.0.0.1/", 1000 * user * round);
                let answer = task::timeout(60 * SECOND, request).await.expect("a request hung");
                history.push((answer.ok().map(|(_, ticket)| ticket), task::now() - start));
            }
            history
        };
        join_all((0..6).map(user)).await.concat()
    });
    sim.until(|| connections(&sim) == 0);
    history
}

#[test]
fn under_faults_every_request_is_right_or_fails_and_a_seed_replays() {
    let (mut served, mut failed) = (0, 0);
    for seed in sim::seeds(16) {
        let history = under_faults(seed);
        assert_eq!(history, under_faults(seed), "seed {seed}");
        let mut tickets: Vec<_> = history.iter().filter_map(|(ticket, _)| *ticket).collect();
        tickets.sort_unstable();
        assert!(tickets.is_sorted_by(|a, b| a < b));
        (served, failed) = (served + tickets.len(), failed + history.len() - tickets.len());
    }
    assert!(served > failed && failed > 0, "{served} served, {failed} failed");
}

#[test]
fn a_connection_is_reused_outlives_its_first_user_and_ends_with_the_client() {
    for sim in sims() {
        serve(&sim, AT);
        let actors = || sim.snapshot().loops.iter().map(|one| one.actors).sum::<usize>();
        sim.settle();
        let before = actors();
        let client = Client::new(&sim.each().next().unwrap()).unwrap();
        for ticket in 1..=3 {
            let client = client.clone();
            let answer = run(&sim, async move |_| echo(&client, "http://localhost/", 10).await);
            assert_eq!(answer, Ok((Version::HTTP_11, ticket)));
            sim.advance(SECOND);
            assert_eq!(connections(&sim), 2);
        }
        drop(client);
        sim.advance(SECOND);
        assert_eq!((connections(&sim), actors()), (0, before));
    }
}

#[test]
fn by_default_a_server_may_be_slow_but_not_silent_for_a_minute() {
    let sim = Sim::new(1);
    let app = Router::new()
        .route("/silent", post(std::future::pending::<()>))
        .route("/{seconds}", post(async move |Path(seconds), _: Bytes| make_trickle(3, seconds)));
    Server::new().listen(&sim, AT, app).unwrap();
    let client = Client::new(&sim).unwrap();
    let fetch = |path: &str, upload: Body| {
        let request = Request::post(format!("http://127.0.0.1/{path}")).body(upload).unwrap();
        let (client, start) = (client.clone(), sim.elapsed());
        let answer = run(&sim, async move |_| {
            let response = client.request(request).await.map_err(|error| error.kind())?;
            let body = response.into_body().collect().await;
            body.map(|body| body.to_bytes())
                .map_err(|it| it.downcast::<io::Error>().unwrap().kind())
        });
        (answer, (sim.elapsed() - start).as_secs())
    };
    assert_eq!(fetch("silent", Body::empty()), (Err(ErrorKind::TimedOut), 60));
    assert_eq!(fetch("61", Body::empty()), (Err(ErrorKind::TimedOut), 60));
    sim.advance(5 * SECOND);
    assert_eq!(connections(&sim), 0);
    assert_eq!(fetch("59", make_trickle(10, 20)), (Ok("aaa".into()), 200 + 177));
}

#[test]
fn https_needs_a_config_and_alpn_chooses_the_version() {
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let (cert, key) = (made.cert.der().clone(), made.signing_key.serialize_der());
    let server = ServerConfig::builder().with_no_client_auth();
    let mut server = server.with_single_cert(vec![cert.clone()], key.try_into().unwrap()).unwrap();
    server.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let mut roots = RootCertStore::empty();
    roots.add(cert).unwrap();
    let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();

    let (sim, server) = (Sim::new(1), Arc::new(server));
    serve(&sim, Listen::new("127.0.0.1:443").stage(move || Tls::server(server.clone())));
    let fetch = |builder: ClientBuilder, uri| {
        let client = builder.build(&sim).unwrap();
        run(&sim, async move |_| echo(&client, uri, 200_000).await.map(|(version, _)| version))
    };
    let offering = |protocol: &[u8]| {
        let mut config = config.clone();
        config.alpn_protocols = vec![protocol.into()];
        ClientBuilder::new().tls(config.into())
    };
    assert_eq!(fetch(offering(b"h2"), "https://localhost/"), Ok(Version::HTTP_2));
    assert_eq!(fetch(offering(b"http/1.1"), "https://localhost/"), Ok(Version::HTTP_11));
    assert!(fetch(offering(b"h2"), "https://127.0.0.1/").unwrap_err().contains("NotValidForName"));
    assert!(fetch(ClientBuilder::new(), "https://localhost/").unwrap_err().contains("::tls`"));
}

#[test]
fn handler_gets_the_tls_identity() {
    let [(server_cert, server_key), (client_cert, client_key)] = [(); 2].map(|()| {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        (made.cert.der().clone(), made.signing_key.serialize_der().try_into().unwrap())
    });
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates([server_cert.clone(), client_cert.clone()]);
    let verifier = WebPkiClientVerifier::builder(roots.clone().into()).build().unwrap();
    let server = ServerConfig::builder().with_client_cert_verifier(verifier);
    let server = Arc::new(server.with_single_cert(vec![server_cert], server_key).unwrap());
    let config = ClientConfig::builder().with_root_certificates(roots);
    let config = config.with_client_auth_cert(vec![client_cert.clone()], client_key).unwrap();

    let sim = Sim::new(1);
    let describe = async |Extension(peer): Extension<PeerInfo>| {
        assert!(peer.is_tls());
        [peer.server_name().unwrap().as_bytes(), &peer.certificates()[0]].concat()
    };
    let listen = Listen::new("127.0.0.1:443").stage(move || Tls::server(server.clone()));
    Server::new().listen(&sim, listen, Router::new().fallback(describe)).unwrap();
    let client = ClientBuilder::new().tls(config.into()).build(&sim).unwrap();
    let body = run(&sim, async move |_| {
        let request = Request::get("https://localhost/").body(String::new()).unwrap();
        client.request(request).await.unwrap().collect().await.unwrap().to_bytes()
    });
    assert_eq!(body, [b"localhost", &client_cert[..]].concat());
}
