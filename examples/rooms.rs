//! axum in front of entities that are stored in SQLite. Each room has a score.
//!
//! - `POST /rooms/NAME/N` adds to it, and `GET /rooms/NAME` reads it.
//! - A WebSocket to `/rooms/NAME/live` gets the score, and then each new one.

mod common;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use axum::Router;
use axum::extract::ws::{WebSocket, WebSocketUpgrade};
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use pinloop::{Failure, Group, Pool, PoolConfig, Reply, Subscription};
use pinloop_actors::entities::{Entities, Entity, EntityConfig, EntityContext, EntityTask};
use pinloop_actors::hyper::Server;
use rusqlite::{Connection, OptionalExtension};

const TIMEOUT: Duration = Duration::from_secs(5);

type Database = Pool<Connection>;
type Rooms = State<Entities<Room>>;
type Response<T = String> = Result<T, (StatusCode, String)>;
type StoreResult<T> = Result<T, Box<dyn Error + Send + Sync>>;

#[derive(clap::Args)]
struct Settings {
    /// The SQLite file
    #[arg(long, value_name = "PATH", default_value = "rooms.db")]
    database: PathBuf,
    /// The most rooms in memory, apart from those with subscribers
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    max_active: usize,
}

struct Room {
    score: i64,
    subscribers: Group<i64>,
}

enum Request {
    Add(i64, Reply<i64>),
    Subscribe(Reply<(i64, Subscription<i64>)>),
}

impl Entity for Room {
    type Key = String;
    type Message = Request;
    type Store = Database;
    type Error = Box<dyn Error + Send + Sync>;

    async fn load(name: &String, store: &Database, task: &EntityTask<Self>) -> StoreResult<Self> {
        let (sql, row) = ("SELECT score FROM rooms WHERE name = ?", [name.clone()]);
        let select = store.job(move |db| db.query_row(sql, row, |row| row.get(0)).optional());
        Ok(Self { score: task.offload(select).await??.unwrap_or(0), subscribers: Group::new() })
    }

    fn message(&mut self, request: Request, cx: &mut EntityContext<Self>) {
        match request {
            Request::Add(0, reply) => reply.send(self.score),
            Request::Add(amount, reply) => {
                self.score = self.score.saturating_add(amount);
                if let Err(refused) = self.subscribers.publish(self.score) {
                    tracing::warn!(room = cx.key(), %refused, "cannot publish the score");
                }
                reply.send(self.score);
            }
            Request::Subscribe(reply) => {
                reply.pass_on(self.subscribers.subscribe(&cx.here()).map(|it| (self.score, it)));
            }
        }
    }

    async fn save(
        &self,
        name: &String,
        store: &Database,
        task: &EntityTask<Self>,
    ) -> StoreResult<()> {
        let (sql, row) = ("REPLACE INTO rooms VALUES (?, ?)", (name.clone(), self.score));
        task.offload(store.job(move |db| db.execute(sql, row))).await??;
        Ok(())
    }

    fn can_passivate(&self) -> bool {
        self.subscribers.is_empty()
    }
}

async fn add_score(rooms: Rooms, Path((name, amount)): Path<(String, i64)>) -> Response {
    let score = rooms.ask_async(name, TIMEOUT, |reply| Request::Add(amount, reply)).await;
    Ok(format!("{}\n", score.map_err(report_failure)?))
}

async fn upgrade_socket(
    rooms: Rooms,
    Path(name): Path<String>,
    upgrade: WebSocketUpgrade,
) -> Response<axum::response::Response> {
    let subscribed = rooms.ask_async(name, TIMEOUT, Request::Subscribe).await;
    let (score, scores) = subscribed.map_err(report_failure)?;
    Ok(upgrade.on_upgrade(move |socket| send_scores(socket, score, scores)))
}

async fn send_scores(mut socket: WebSocket, first: i64, mut scores: Subscription<i64>) {
    let mut next = Ok(Some(first));
    while let Ok(Some(score)) = next
        && socket.send(score.to_string().into()).await.is_ok()
    {
        // Reading answers pings, and detects a close.
        let closed = async { while let Some(Ok(_)) = socket.recv().await {} };
        next = tokio::select! { next = scores.next() => next, () = closed => return };
    }
}

fn report_failure(failure: Failure) -> (StatusCode, String) {
    (StatusCode::SERVICE_UNAVAILABLE, format!("{failure}\n"))
}

fn main() -> ExitCode {
    common::serve(|runtime, options: common::Options<Settings>| {
        let Settings { database, max_active } = options.extra;
        let open_database = move || -> rusqlite::Result<Connection> {
            let connection = Connection::open(&database)?;
            connection.execute_batch(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
                 CREATE TABLE IF NOT EXISTS rooms (name TEXT PRIMARY KEY, score INTEGER NOT NULL)",
            )?;
            Ok(connection)
        };
        open_database()?;
        let store = runtime.pool(PoolConfig::new("sqlite", 1), open_database)?;
        let config = EntityConfig::default().max_active(max_active);
        let app = Router::new()
            .route("/rooms/{name}", get(|rooms, Path(name)| add_score(rooms, Path((name, 0)))))
            .route("/rooms/{name}/live", get(upgrade_socket))
            .route("/rooms/{name}/{amount}", post(add_score))
            .with_state(Entities::spawn_with_config(runtime, store, config)?);
        Ok(Server::new().listen(runtime, options.listen, app)?.address().clone())
    })
}
