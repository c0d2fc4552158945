//! An unchanged axum router on the loops. Its handlers ask actors, and one of those runs
//! tokio-postgres on a pinloop stream.
//!
//! - `POST /add/N` adds to a total, and `GET /total` reads it.
//! - `GET /later/MS` reads it after that many milliseconds, from a task of its actor.
//! - `GET /ip` gives the client's address, through axum's `ConnectInfo`.
//! - `PUT /notes/NAME` stores its body in PostgreSQL, and `GET /notes/NAME` reads it.

mod common;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use axum::Router;
use axum::extract::{ConnectInfo, Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use pinloop::{Actor, Addr, Context, Failure, Loops, Reply, task};
use pinloop_actors::hyper::Server;
use tokio::sync::Mutex;
use tokio_postgres::{Client, Config, NoTls};

const TIMEOUT: Duration = Duration::from_secs(5);

type Response = Result<String, (StatusCode, String)>;

enum Count {
    Add(u64),
    Total(Reply<u64>),
    Later(Duration, Reply<u64>),
}

struct Counter(u64);

impl Actor for Counter {
    type Message = Count;

    fn message(&mut self, request: Count, cx: &mut Context<Self>) {
        match request {
            Count::Add(amount) => self.0 = self.0.saturating_add(amount),
            Count::Total(reply) => reply.send(self.0),
            Count::Later(delay, reply) => {
                cx.spawn(async move |me| {
                    task::sleep(delay).await;
                    me.with(|counter, _| reply.send(counter.0)).await
                });
            }
        }
    }
}

/// Reads a note, or with a text stores it.
struct Query {
    name: String,
    text: Option<String>,
    reply: Reply<Option<String>>,
}

/// Runs each query as a task, so they are pipelined on one connection.
struct Notes(Rc<Database>);

#[derive(clap::Args)]
struct Postgres {
    /// Where PostgreSQL listens
    #[arg(long, value_name = "ADDR", default_value = "localhost:5432")]
    postgres: String,
    /// Its user, password and dbname
    #[arg(long, value_name = "SETTINGS", default_value = "user=postgres")]
    login: Config,
}

struct Database {
    settings: Postgres,
    client: Mutex<Option<Rc<Client>>>,
}

impl Actor for Notes {
    type Message = Query;

    fn message(&mut self, Query { name, text, reply }: Query, cx: &mut Context<Self>) {
        let (database, here) = (self.0.clone(), cx.here());
        let query = async move |_| {
            let found = task::timeout(TIMEOUT, database.query(&here, name, text)).await?;
            found.map_err(|error| Failure::Unavailable(format!("PostgreSQL: {error}").into()))
        };
        cx.spawn_then(query, |_, found, _| reply.pass_on(found));
    }
}

impl Database {
    async fn query(
        &self,
        here: &Loops,
        name: String,
        text: Option<String>,
    ) -> common::Result<Option<String>> {
        let client = self.client(here).await?;
        let store = "INSERT INTO notes VALUES ($1, $2) \
                     ON CONFLICT (name) DO UPDATE SET text = $2 RETURNING text";
        let row = match text {
            Some(text) => client.query_opt(store, &[&name, &text]).await?,
            None => client.query_opt("SELECT text FROM notes WHERE name = $1", &[&name]).await?,
        };
        Ok(row.map(|row| row.get(0)))
    }

    /// Connects at first use, and again after a loss.
    async fn client(&self, here: &Loops) -> common::Result<Rc<Client>> {
        let mut kept = self.client.lock().await;
        if let Some(client) = kept.as_ref().filter(|client| !client.is_closed()) {
            return Ok(client.clone());
        }
        let stream = here.connect_stream(&*self.settings.postgres).await?;
        let (client, connection) = self.settings.login.connect_raw(stream, NoTls).await?;
        task::spawn(async {
            if let Err(error) = connection.await {
                tracing::warn!(%error, "lost PostgreSQL");
            }
        });
        let table = "CREATE TABLE IF NOT EXISTS notes (name text PRIMARY KEY, text text NOT NULL)";
        client.batch_execute(table).await?;
        Ok(kept.insert(Rc::new(client)).clone())
    }
}

async fn add(State(counter): State<Addr<Count>>, Path(amount): Path<u64>) -> Response {
    counter.send_async(Count::Add(amount)).await.map_err(failed)?;
    Ok("added\n".into())
}

async fn total(State(counter): State<Addr<Count>>) -> Response {
    Ok(format!("{}\n", counter.ask_async(TIMEOUT, Count::Total).await.map_err(failed)?))
}

async fn later(State(counter): State<Addr<Count>>, Path(millis): Path<u64>) -> Response {
    let delay = Duration::from_millis(millis);
    if delay >= TIMEOUT {
        return Err((StatusCode::BAD_REQUEST, format!("the delay must be under {TIMEOUT:?}\n")));
    }
    let total = counter.ask_async(TIMEOUT, |reply| Count::Later(delay, reply)).await;
    Ok(format!("{}\n", total.map_err(failed)?))
}

async fn get_ip(ConnectInfo(peer): ConnectInfo<SocketAddr>) -> String {
    format!("{}\n", peer.ip())
}

async fn note(notes: Addr<Query>, name: String, text: Option<String>) -> Response {
    let found = notes.ask_async(TIMEOUT, |reply| Query { name, text, reply }).await;
    found.map_err(failed)?.ok_or((StatusCode::NOT_FOUND, "there is no such note\n".into()))
}

fn failed(failure: impl Into<Failure>) -> (StatusCode, String) {
    (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", failure.into()))
}

fn main() -> ExitCode {
    common::serve(|runtime, options: common::Options<Postgres>| {
        let database = || Database { settings: options.extra, client: Mutex::default() };
        let notes = get(|State(notes), Path(name)| note(notes, name, None))
            .put(|State(notes), Path(name), text: String| note(notes, name, Some(text)))
            .with_state(runtime.spawn(|| Notes(Rc::new(database())))?);
        let app = Router::new()
            .route("/add/{amount}", post(add))
            .route("/total", get(total))
            .route("/later/{millis}", get(later))
            .route("/ip", get(get_ip))
            .route("/notes/{name}", notes)
            .with_state(runtime.spawn(|| Counter(0))?);
        let server = Server::new().connect_info(ConnectInfo);
        Ok(server.listen(runtime, options.listen, app)?.address().clone())
    })
}
