//! One connection to PostgreSQL. Every request on it has a time limit.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use chrono::{DateTime, Utc};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use serde_json::Value;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_postgres::config::{Host, TargetSessionAttrs};
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{AsyncMessage, Client, Row, Statement};
use tokio_postgres_rustls::MakeRustlsConnect;
use vsup_model::text::fingerprint;
use vsup_model::time::WallTime;

use super::{PAGE_ROWS, Rows, block_on, tls};
use crate::config::database::{DatabaseUrl, Server, TLS_CHOICES};

/// How long a server may take to accept a connection, unless the URL has `connect_timeout`.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The time limit for a request, such as a rollback, on a connection that has already failed.
/// Cancelling a query that has timed out may take twice as long.
const PARTING_TIMEOUT: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_STATEMENTS: usize = 200;
const CANNOT_USE: &str = "cannot use the database";
/// The timeouts that are set on every connection. They make the server end a session that has
/// stalled or lost its network, so that it cannot keep holding the fleet's write lock. The lock
/// timeout is shorter than the client's `ANSWER_TIMEOUT`, so that no server process is left waiting
/// for a lock after its client has given up. A query gets no parallel workers, whose start takes
/// longer than most lists do, and which would leave no core for the alarms.
const SETTINGS: &str = "SET search_path = vsup; SET lock_timeout = '8s';
    SET max_parallel_workers_per_gather = 0; SET jit = off;
    SET idle_in_transaction_session_timeout = '5s'; SET tcp_user_timeout = 8000;
    SET tcp_keepalives_idle = 4; SET tcp_keepalives_interval = 1; SET tcp_keepalives_count = 4";
pub const ALLOW_PAUSES: &str = "SET LOCAL idle_in_transaction_session_timeout = '120s'";

pub struct Connection {
    client: Client,
    tls: MakeRustlsConnect,
    statements: RefCell<HashMap<String, Statement>>,
    has_failed: Cell<bool>,
    notified: Arc<Notify>,
    _driver: JoinSet<()>,
}

/// A long-lived connection that holds a controller's advisory locks, and receives notifications of
/// changes to the database. After 5 s with no request, the server ends the connection and frees the
/// locks, so that other controllers can take over from a frozen one.
pub struct Session(Connection);

pub fn begin(writes: bool) -> String {
    if writes {
        let lock = lock_key("write");
        format!("BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({lock})")
    } else {
        format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {ALLOW_PAUSES}")
    }
}

/// Returns the number that identifies the PostgreSQL advisory lock called `name`.
pub fn lock_key(name: &str) -> i64 {
    (fingerprint(format!("vsup {name}")) >> 1).cast_signed()
}

/// Connects to PostgreSQL. Tries every address of every host in the URL at once, so that one that
/// does not answer causes no delay. Returns the first connection that accepts writes.
pub async fn connect(url: &DatabaseUrl) -> Result<Connection> {
    let to_host = async |server: &Server| {
        let limit = server.connection.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT);
        let connecting = async {
            let addresses = addresses_of(server).await?;
            first_success(addresses.into_iter().map(|address| connect_to(server, address))).await
        };
        timeout(limit, connecting).await.unwrap_or_else(|_| Err(no_answer(limit)))
    };
    first_success(url.servers.iter().map(to_host)).await.context(CANNOT_USE)
}

/// Looks up the IP addresses of the server's host name. If the URL gives a `hostaddr` or a Unix
/// socket, no lookup is needed, and the result is a single `None`.
async fn addresses_of(server: &Server) -> Result<Vec<Option<IpAddr>>> {
    let config = &server.connection;
    let ([Host::Tcp(name)], []) = (config.get_hosts(), config.get_hostaddrs()) else {
        return Ok(vec![None]);
    };
    let found = tokio::net::lookup_host((name.as_str(), 0)).await;
    let found = found.context("cannot look up its host")?;
    Ok(found.map(|address| Some(address.ip())).collect())
}

async fn first_success<T>(tries: impl Iterator<Item: Future<Output = Result<T>>>) -> Result<T> {
    let mut tries: FuturesUnordered<_> = tries.collect();
    let mut failures = Vec::new();
    while let Some(outcome) = tries.next().await {
        match outcome {
            Ok(value) => return Ok(value),
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    // Sort the errors, so that the same failures give the same message in whatever order they
    // happened. Otherwise each retry could look like a new problem and be logged again.
    failures.sort();
    failures.dedup();
    bail!("{}", failures.join("; "))
}

async fn connect_to(server: &Server, address: Option<IpAddr>) -> Result<Connection> {
    let mut config = server.connection.clone();
    if let Some(address) = address {
        config.hostaddr(address);
    }
    if config.get_application_name().is_none() {
        config.application_name("vsup");
    }
    config.target_session_attrs(TargetSessionAttrs::ReadWrite);
    let tls = tls::connector(server)?;
    let (client, mut driver) = match config.connect(tls.clone()).await {
        Ok(connected) => connected,
        // Add advice on the TLS settings if the handshake failed. tokio-postgres does not expose
        // the kind of an error, so that case has to be recognised by the error's text.
        Err(error) if server.verification.is_some() && error.to_string().contains("TLS hand") => {
            bail!("{:#}; {TLS_CHOICES}", described(error))
        }
        Err(error) => return Err(described(error)),
    };
    let notified = Arc::new(Notify::new());
    let notify = notified.clone();
    let mut tasks = JoinSet::new();
    tasks.spawn(async move {
        while let Some(Ok(message)) = std::future::poll_fn(|cx| driver.poll_message(cx)).await {
            if matches!(message, AsyncMessage::Notification(_)) {
                notify.notify_one();
            }
        }
    });
    client.batch_execute(SETTINGS).await.map_err(described)?;
    let statements = RefCell::default();
    Ok(Connection { client, tls, statements, has_failed: false.into(), notified, _driver: tasks })
}

impl Connection {
    pub fn is_usable(&self) -> bool {
        !self.has_failed.get() && !self.client.is_closed()
    }

    pub fn script(&self, sql: &str) -> Result<()> {
        self.answer(self.client.batch_execute(sql))
    }

    /// Runs the statement once for each set of parameters, and returns all the rows. All requests
    /// are sent before the first answer is awaited, to save round trips.
    pub fn run(&self, sql: &str, each: &[Vec<Value>]) -> Result<Rows> {
        let statement = self.prepared(sql)?;
        let bind = |cells: &Vec<Value>| cells.iter().zip(statement.params()).map(to_sql).collect();
        let each: Vec<Vec<_>> = each.iter().map(bind).collect::<Result<_>>()?;
        let query = async |values: &Vec<Box<dyn ToSql + Sync>>| {
            let values: Vec<_> = values.iter().map(Box::as_ref).collect();
            self.client.query(&statement, &values).await
        };
        let answers = self.answer(try_join_all(each.iter().map(query)))?;
        as_rows(answers.into_iter().flatten().collect())
    }

    pub fn pages(
        &self,
        sql: &str,
        parameters: Vec<Value>,
        mut take: impl FnMut(Rows) -> Result<()>,
    ) -> Result<()> {
        self.run(&format!("DECLARE pages NO SCROLL CURSOR FOR {sql}"), &[parameters])?;
        loop {
            let fetch = format!("FETCH {PAGE_ROWS} FROM pages");
            let page = self.answer(self.client.query(&fetch, &[]))?;
            if page.is_empty() {
                return self.script("CLOSE pages");
            }
            take(as_rows(page)?)?;
        }
    }

    fn prepared(&self, sql: &str) -> Result<Statement> {
        let mut statements = self.statements.borrow_mut();
        if let Some(known) = statements.get(sql) {
            return Ok(known.clone());
        }
        if statements.len() == MAX_STATEMENTS {
            statements.clear();
        }
        let statement = self.answer(self.client.prepare(sql))?;
        statements.insert(sql.to_owned(), statement.clone());
        Ok(statement)
    }

    fn answer<T>(
        &self,
        asking: impl Future<Output = Result<T, tokio_postgres::Error>>,
    ) -> Result<T> {
        let answer = block_on(async {
            let limit = if self.has_failed.get() { PARTING_TIMEOUT } else { ANSWER_TIMEOUT };
            let Ok(answer) = timeout(limit, asking).await else {
                // The request has timed out, so cancel it on the server. A server process that
                // waits for a synchronous standby does not notice that its client has gone, and
                // would otherwise keep waiting.
                let token = self.client.cancel_token();
                let _ = timeout(2 * PARTING_TIMEOUT, token.cancel_query(self.tls.clone())).await;
                return Err(no_answer(limit));
            };
            answer.map_err(described)
        })?;
        answer.inspect_err(|_| self.has_failed.set(true)).context(CANNOT_USE)
    }
}

impl Session {
    pub fn open(url: &DatabaseUrl) -> Result<Self> {
        let connection = block_on(connect(url))??;
        connection.script("SET idle_session_timeout = '5s'; LISTEN vsup")?;
        Ok(Self(connection))
    }

    /// Returns a signal that fires whenever any controller or command commits a change that makes a
    /// new revision of the database.
    pub fn notified(&self) -> Arc<Notify> {
        self.0.notified.clone()
    }

    /// Takes the shared advisory lock `key`, which the other controllers look for to see that this
    /// controller is running. The lock is shared so that taking it never waits for an old session.
    pub fn announce(&self, key: i64) -> Result<()> {
        self.0.script(&format!("SELECT pg_advisory_lock_shared({key})"))
    }

    pub fn try_lock(&self, name: &str) -> Result<bool> {
        let key = vec![lock_key(name).into()];
        Ok(self.0.run("SELECT pg_try_advisory_lock($1)", &[key])?.parse::<bool>()? == [true])
    }

    pub fn unlock(&self, name: &str) -> Result<()> {
        self.0.script(&format!("SELECT pg_advisory_unlock({})", lock_key(name)))
    }

    pub fn keep_alive(&self) -> Result<()> {
        self.0.script("SELECT")
    }
}

fn to_sql((cell, column): (&Value, &Type)) -> Result<Box<dyn ToSql + Sync>> {
    Ok(match *column {
        Type::BOOL => Box::new(cell.as_bool()),
        Type::INT8 => Box::new(cell.as_i64()),
        Type::JSON => Box::new(Some(cell.clone()).filter(|json| !json.is_null())),
        Type::TIMESTAMPTZ => Box::new(cell.as_str().map(str::parse::<DateTime<Utc>>).transpose()?),
        Type::INT4 => Box::new(cell.as_i64().map(i32::try_from).transpose()?),
        _ => Box::new(cell.as_str().map(String::from)),
    })
}

fn from_sql(row: &Row, index: usize, column: &Type) -> Result<Value> {
    Ok(match *column {
        Type::BOOL => row.try_get::<_, Option<bool>>(index)?.into(),
        Type::INT8 => row.try_get::<_, Option<i64>>(index)?.into(),
        Type::INT4 => row.try_get::<_, Option<i32>>(index)?.into(),
        Type::JSON => row.try_get::<_, Option<Value>>(index)?.unwrap_or_default(),
        Type::TIMESTAMPTZ => {
            let time = row.try_get::<_, Option<DateTime<Utc>>>(index)?;
            time.map(|time| WallTime(time.timestamp_millis()).to_string()).into()
        }
        _ => row.try_get::<_, Option<String>>(index)?.into(),
    })
}

fn as_rows(rows: Vec<Row>) -> Result<Rows> {
    let columns = rows.first().map(Row::columns).unwrap_or_default();
    let cells_of = |row: &Row| {
        columns.iter().enumerate().map(|(at, column)| from_sql(row, at, column.type_())).collect()
    };
    Ok(Rows {
        cells: rows.iter().map(cells_of).collect::<Result<_>>()?,
        columns: columns.iter().map(|column| column.name().to_owned()).collect(),
    })
}

fn described(error: tokio_postgres::Error) -> anyhow::Error {
    match error.as_db_error() {
        Some(refusal) => anyhow!("{}", refusal.message()),
        None => error.into(),
    }
}

fn no_answer(limit: Duration) -> anyhow::Error {
    anyhow!("no answer within {} s", limit.as_secs())
}
