//! The server. SQLite blocks, so requests run on a pool whose workers each have a connection.

use std::path::Path;
use std::time::Duration;

use pinloop::codec::LengthPrefixed;
use pinloop::{Address, Connection, Context, Exit, Frame, Outcome, Pool, PoolConfig, Runtime};
use pinloop_actors::codec::Json;
use rusqlite::{Connection as Database, OptionalExtension};
use serde::{Deserialize, Serialize};

use crate::{Rpc, common};

#[derive(Deserialize)]
#[serde(tag = "method", rename_all = "lowercase", deny_unknown_fields)]
#[serde(expecting = "an object with a method")]
enum Request {
    Put { key: String, value: String },
    Get { key: String },
    Delete { key: String },
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Response {
    Result(Option<String>),
    Error(String),
}

struct Session {
    pool: Pool<Database>,
}

pub fn start(runtime: &Runtime, options: common::Options<Rpc>) -> common::Result<Address> {
    let path = options.extra.database;
    create(&path).map_err(|error| format!("cannot use {}: {error}", path.display()))?;
    let config = PoolConfig::new("sqlite", options.workers.unwrap_or(4));
    let pool = runtime.pool(config, move || open(&path))?;
    Ok(runtime.listen(options.listen, move || Session { pool: pool.clone() })?.address().clone())
}

impl Connection for Session {
    type Codec = Json<Request, LengthPrefixed>;
    type Message = Outcome<rusqlite::Result<Option<String>>>;

    fn frame(&mut self, request: Frame<Self>, cx: &mut Context<Self>) {
        match request {
            Ok(request) => cx.offload(self.pool.job(|database| execute(request, database))),
            Err(error) => cx.write(Response::Error(format!("bad request: {error}"))),
        }
    }

    fn message(&mut self, outcome: Self::Message, cx: &mut Context<Self>) {
        cx.write(match outcome {
            Ok(Ok(value)) => Response::Result(value),
            Ok(Err(error)) => Response::Error(error.to_string()),
            Err(failure) => Response::Error(failure.to_string()),
        });
    }

    fn closing(&mut self, why: &Exit, cx: &mut Context<Self>) {
        if let Exit::Codec(error) = why {
            cx.write(Response::Error(error.to_string()));
        }
    }
}

/// Each statement is a transaction of its own, which has committed when this returns.
fn execute(request: Request, database: &Database) -> rusqlite::Result<Option<String>> {
    let statement = |sql: &str| database.prepare_cached(sql);
    match request {
        Request::Put { key, value } => {
            statement("REPLACE INTO texts VALUES (?, ?)")?.execute([key, value]).map(|_| None)
        }
        Request::Get { key } => statement("SELECT value FROM texts WHERE key = ?")?
            .query_row([key], |row| row.get(0))
            .optional(),
        Request::Delete { key } => {
            statement("DELETE FROM texts WHERE key = ?")?.execute([key]).map(|_| None)
        }
    }
}

/// With a write-ahead log, readers do not wait for the writer.
fn create(path: &Path) -> rusqlite::Result<()> {
    open(path)?.execute_batch(
        "PRAGMA journal_mode = WAL;
         CREATE TABLE IF NOT EXISTS texts (key TEXT PRIMARY KEY, value TEXT NOT NULL);",
    )
}

fn open(path: &Path) -> rusqlite::Result<Database> {
    let database = Database::open(path)?;
    // Writers take turns, and each commit waits for the disk.
    database.busy_timeout(Duration::from_secs(30))?;
    database.pragma_update(None, "synchronous", "FULL")?;
    Ok(database)
}
