//! Servers on one loop. Most are the library's examples without their error replies.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use anyhow::Result;
use hyper::Request;
use hyper::http::uri::Authority;
use pinloop::codec::{Encoded, Lines};
use pinloop::{
    Actor, Addr, Address, Connection, Context, Group, Listen, Outcome, Reply, Runtime,
    SocketOptions, UdpActor,
};
use pinloop_actors::file::Extent;
use pinloop_actors::http::{self, Http};
use pinloop_actors::hyper::{Client, Server, TimedBody};
use pinloop_actors::relay::Relay;
use pinloop_actors::tls::Tls;
use pinloop_actors::websocket::{Event, Message, WebSocket};

use crate::common::server::{self, HTTP_BODY, LISTEN_ADDRESS};
use crate::common::{Options, WORKER_COUNT};

/// Starts a runtime, calls `listen` on it, and serves until the process is killed.
fn serve(listen: impl FnOnce(&Runtime) -> Result<Address>) -> Result<()> {
    let runtime = Runtime::builder().loops(1).workers(WORKER_COUNT).build()?;
    server::print_address(listen(&runtime)?);
    loop {
        thread::park();
    }
}

fn serve_connections<C: Connection<Codec: Default>>(
    listen: impl Into<Listen>,
    make: impl Fn() -> C + Send + Sync + 'static,
) -> Result<()> {
    serve(|runtime| Ok(runtime.listen(listen, make)?.address().clone()))
}

struct Echo;

impl Connection for Echo {
    type Codec = Lines;
    type Message = !;

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        cx.write(line);
    }
}

pub fn serve_echo(_: &Options) -> Result<()> {
    serve_connections(LISTEN_ADDRESS, || Echo)
}

pub fn serve_tls(options: &Options) -> Result<()> {
    let config = server::load_tls_config(&options.directory)?;
    let listen = Listen::new(LISTEN_ADDRESS).stage(move || Tls::server(config.clone()));
    serve_connections(listen, || Echo)
}

struct Offload;

impl Connection for Offload {
    type Codec = Lines;
    type Message = Outcome<Vec<u8>>;

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        let line = line.to_vec();
        cx.offload(move || line);
    }

    fn message(&mut self, outcome: Self::Message, cx: &mut Context<Self>) {
        write_outcome(outcome, cx);
    }
}

fn write_outcome<C: Connection<Codec = Lines>>(outcome: Outcome<Vec<u8>>, cx: &mut Context<C>) {
    match outcome {
        Ok(line) => cx.write(line),
        Err(failure) => cx.write(format!("error: {failure}")),
    }
}

pub fn serve_offload(_: &Options) -> Result<()> {
    serve_connections(LISTEN_ADDRESS, || Offload)
}

type EchoRequest = (Vec<u8>, Reply<Vec<u8>>);

struct SharedActor;

impl Actor for SharedActor {
    type Message = EchoRequest;

    fn message(&mut self, (line, reply): EchoRequest, _: &mut Context<Self>) {
        reply.send(line);
    }
}

struct Ask(Addr<EchoRequest>);

impl Connection for Ask {
    type Codec = Lines;
    type Message = Outcome<Vec<u8>>;

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        cx.ask(&self.0, Duration::from_secs(5), |reply| (line.to_vec(), reply));
    }

    fn message(&mut self, outcome: Self::Message, cx: &mut Context<Self>) {
        write_outcome(outcome, cx);
    }
}

pub fn serve_ask(_: &Options) -> Result<()> {
    serve(|runtime| {
        let shared = runtime.spawn(|| SharedActor)?;
        Ok(runtime.listen(LISTEN_ADDRESS, move || Ask(shared.clone()))?.address().clone())
    })
}

struct Chat(Group<Encoded<Lines>>);

impl Connection for Chat {
    type Codec = Lines;
    type Message = Encoded<Lines>;

    fn started(&mut self, cx: &mut Context<Self>) {
        self.0.join(cx.addr());
    }

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        if !Encoded::new(cx.codec(), line).is_ok_and(|line| self.0.publish(line).is_ok()) {
            cx.write("error: the line was not published");
        }
    }

    fn message(&mut self, line: Encoded<Lines>, cx: &mut Context<Self>) {
        cx.write_encoded(&line);
    }
}

pub fn serve_chat(_: &Options) -> Result<()> {
    let group = Group::new();
    serve_connections(LISTEN_ADDRESS, move || Chat(group.clone()))
}

struct UdpEcho;

impl Actor for UdpEcho {
    type Message = !;

    fn message(&mut self, _: !, _: &mut Context<Self>) {}
}

impl UdpActor for UdpEcho {
    fn datagram(&mut self, bytes: &[u8], from: SocketAddr, cx: &mut Context<Self>) {
        cx.send_to(bytes, from).expect("the send buffer has room");
    }
}

pub fn serve_udp(_: &Options) -> Result<()> {
    let options = SocketOptions::default();
    serve(|runtime| Ok(runtime.bind_udp_per_loop(LISTEN_ADDRESS, options, || UdpEcho)?.1))
}

pub fn serve_relay(options: &Options) -> Result<()> {
    let upstream = Address::from(options.get_upstream()?);
    serve_connections(LISTEN_ADDRESS, move || Relay::to(&upstream))
}

struct Files(Arc<Path>);

impl Connection for Files {
    type Codec = Lines;
    type Message = Outcome<io::Result<Extent>>;

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        if let Some(path) = server::parse_file_request(&self.0, line) {
            cx.offload(|| Extent::open(path));
        }
    }

    fn message(&mut self, opened: Self::Message, cx: &mut Context<Self>) {
        let Ok(Ok(file)) = opened else { return cx.abort() };
        cx.write_bytes(server::format_response_head(file.len()).as_bytes());
        cx.write_from(file);
    }
}

pub fn serve_files(options: &Options) -> Result<()> {
    let directory: Arc<Path> = options.directory.as_path().into();
    serve_connections(LISTEN_ADDRESS, move || Files(directory.clone()))
}

struct WebSocketEcho;

impl Connection for WebSocketEcho {
    type Codec = WebSocket;
    type Message = !;

    fn frame(&mut self, event: Event, cx: &mut Context<Self>) {
        match event {
            Event::Upgrade(upgrade) => cx.write(upgrade.accept()),
            Event::Text(text) => cx.write(Message::Text(&text)),
            _ => cx.abort(),
        }
    }
}

pub fn serve_websocket(_: &Options) -> Result<()> {
    serve_connections(LISTEN_ADDRESS, || WebSocketEcho)
}

struct Site;

impl Connection for Site {
    type Codec = Http;
    type Message = !;

    fn frame(&mut self, request: http::Request, cx: &mut Context<Self>) {
        cx.write(request.respond(200).text(HTTP_BODY));
    }
}

pub fn serve_http(_: &Options) -> Result<()> {
    serve_connections(LISTEN_ADDRESS, || Site)
}

pub fn serve_stream(_: &Options) -> Result<()> {
    // Clients disconnect by reset, so an error is the normal end.
    let echo = async |stream: pinloop::Stream| drop(server::echo_bytes(stream).await);
    serve(|runtime| Ok(runtime.listen_streams(LISTEN_ADDRESS, echo)?.address().clone()))
}

pub fn serve_axum(_: &Options) -> Result<()> {
    let http = Server::new().configure(|http| _ = http.http1().pipeline_flush(true));
    let router = server::build_router();
    serve(|runtime| Ok(http.listen(runtime, LISTEN_ADDRESS, router)?.address().clone()))
}

pub fn serve_gateway(options: &Options) -> Result<()> {
    let upstream: Authority = options.get_upstream()?.to_string().parse()?;
    serve(|runtime| {
        let client = Client::new(runtime)?;
        let service = tower::service_fn(move |request: Request<TimedBody>| {
            client.request(server::set_upstream(request, &upstream))
        });
        Ok(Server::new().listen(runtime, LISTEN_ADDRESS, service)?.address().clone())
    })
}
