//! Each test serves an axum router whose handler uses one library, on a default runtime.

#[path = "../common/postgres.rs"]
mod postgres;

use std::future::pending;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::ws::{WebSocket, WebSocketUpgrade};
use axum::http::StatusCode;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::routing::get;
use futures_util::{StreamExt, stream};
use pinloop::Runtime;
use pinloop_actors::hyper::Server;
use redis::AsyncCommands;
use sqlx::postgres::{PgConnectOptions, PgPool};
use tower_http::timeout::TimeoutLayer;

const TEST_TIMEOUT: Duration = Duration::from_secs(30);

struct Service {
    runtime: Runtime,
    address: String,
}

impl Service {
    fn start(router: Router) -> Self {
        Self::start_on(Runtime::new().unwrap(), router)
    }

    fn start_on(runtime: Runtime, router: Router) -> Self {
        let listener = Server::new().listen(&runtime, "127.0.0.1:0", router).unwrap();
        Self { address: listener.address().to_string(), runtime }
    }

    fn connect(&self) -> TcpStream {
        let socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        socket
    }

    fn send_request(&self) -> TcpStream {
        let mut socket = self.connect();
        socket.write_all(b"GET / HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n").unwrap();
        socket
    }

    /// Returns the status and the body, separated by a space.
    fn get_response(&self) -> String {
        let mut response = String::new();
        self.send_request().read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").expect("a response");
        format!("{} {body}", &head[9..12])
    }

    fn assert_clean_shutdown(self) {
        let report = self.runtime.shutdown().unwrap();
        assert!(report.is_clean(), "{report:?}");
    }
}

/// Stops a database server when the test ends.
struct ServerProcess(Child);

impl Drop for ServerProcess {
    fn drop(&mut self) {
        Command::new("kill").args(["-INT", &self.0.id().to_string()]).status().unwrap();
        self.0.wait().unwrap();
    }
}

fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition was false for {TEST_TIMEOUT:?}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn reqwest_calls_an_upstream() {
    let upstream = Service::start(Router::new().route("/", get(async || "upstream")));
    let url = format!("http://{}/", upstream.address.replace("127.0.0.1", "localhost"));
    let client = reqwest::Client::builder().no_proxy().timeout(TEST_TIMEOUT).build().unwrap();
    let handler = async move || client.get(url).send().await.unwrap().text().await.unwrap();
    let service = Service::start(Router::new().route("/", get(handler)));
    assert_eq!([service.get_response(), service.get_response()], ["200 upstream"; 2]);
    service.assert_clean_shutdown();
}

#[test]
fn tower_http_times_a_handler_out() {
    let timeout =
        TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, Duration::from_millis(10));
    let service = Service::start(Router::new().route("/", get(pending::<()>)).layer(timeout));
    assert_eq!(service.get_response(), "504 ");
    service.assert_clean_shutdown();
}

#[test]
fn axum_echoes_on_a_websocket() {
    let echo = async |mut socket: WebSocket| {
        while let Some(Ok(message)) = socket.recv().await
            && socket.send(message).await.is_ok()
        {}
    };
    let upgrade = async move |upgrade: WebSocketUpgrade| upgrade.on_upgrade(echo);
    let service = Service::start(Router::new().route("/", get(upgrade)));
    let (mut client, _) = tungstenite::client("ws://test/", service.connect()).unwrap();
    for length in [1, 5000, 1 << 20] {
        let message = tungstenite::Message::text("x".repeat(length));
        client.send(message.clone()).unwrap();
        assert!(client.read().unwrap() == message);
    }
    service.assert_clean_shutdown();
}

#[test]
fn axum_sends_events_and_keep_alive_comments() {
    let handler = async || {
        let first = stream::iter([Ok::<_, !>(Event::default().data("first"))]);
        let keep_alive = KeepAlive::new().interval(Duration::from_millis(10)).text("alive");
        Sse::new(first.chain(stream::pending())).keep_alive(keep_alive)
    };
    let service = Service::start(Router::new().route("/", get(handler)));
    let (mut socket, mut received) = (service.send_request(), String::new());
    while !received.contains("data: first\n") || received.matches(": alive\n").count() < 2 {
        let mut buffer = [0; 1024];
        let length = socket.read(&mut buffer).unwrap();
        assert!(length > 0, "the response ended after {received:?}");
        received += str::from_utf8(&buffer[..length]).unwrap();
    }
}

#[test]
#[ignore = "needs redis-server"]
fn redis_increments_a_counter() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("redis");
    let mut command = Command::new("redis-server");
    command.args(["--port", "0", "--save", "", "--unixsocket"]).arg(&path).stdout(Stdio::null());
    let _server = ServerProcess(command.spawn().unwrap());
    wait_until(|| UnixStream::connect(&path).is_ok());

    let client = redis::Client::open(format!("unix://{}", path.display())).unwrap();
    let handler = async move || {
        let mut connection = client.get_multiplexed_async_connection().await.unwrap();
        connection.incr::<_, _, u64>("hits", 1).await.unwrap().to_string()
    };
    let service = Service::start(Router::new().route("/", get(handler)));
    assert_eq!([service.get_response(), service.get_response()], ["200 1", "200 2"]);
    service.assert_clean_shutdown();
}

#[test]
#[ignore = "needs postgresql"]
fn sqlx_queries_through_a_pool() {
    let directory = tempfile::tempdir().unwrap();
    postgres::create_database(directory.path());
    let _server = ServerProcess(postgres::start_server(directory.path()));

    let runtime = Runtime::new().unwrap();
    let options = PgConnectOptions::new().socket(directory.path()).port(5432).username("postgres");
    let connect = || runtime.tokio_handle().block_on(PgPool::connect_with(options.clone()));
    wait_until(|| connect().is_ok());
    let pool = connect().unwrap();
    let handler = async move || {
        let query = sqlx::query_scalar::<_, i32>("SELECT $1 + 1").bind(41);
        query.fetch_one(&pool).await.unwrap().to_string()
    };
    let service = Service::start_on(runtime, Router::new().route("/", get(handler)));
    assert_eq!([service.get_response(), service.get_response()], ["200 42"; 2]);
    service.assert_clean_shutdown();
}
