//! One connection to PostgreSQL, on which nothing waits without end.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_postgres::config::{LoadBalanceHosts, TargetSessionAttrs};
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::types::ToSql;
use tokio_postgres::{AsyncMessage, Client, Row, Socket};
use tokio_postgres_rustls::MakeRustlsConnect;
use vsup_model::text::fingerprint;

use super::{schema, tls};
use crate::config::database::{Database, Server, TLS_CHOICES};

/// For each host, unless the URL has `connect_timeout`.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// So many rows go in one statement, which is well within its time.
pub const BATCH: usize = 2000;
const CANNOT_USE: &str = "cannot use the database";

type Driver =
    tokio_postgres::Connection<Socket, <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream>;
pub type Values<'a> = &'a [&'a (dyn ToSql + Sync)];

/// Dropping it ends its transaction and frees its locks, so it is dropped after any error.
pub struct Connection {
    client: Client,
    /// Its `application_name`, by which others see that it is alive.
    pub name: String,
    /// Another connection has committed a change.
    pub notified: Arc<Notify>,
    _driver: JoinSet<()>,
}

impl Connection {
    /// The server ends it, and frees its locks, once it has been idle for `idle_limit`.
    pub async fn open(database: &Database, idle_limit: Duration) -> Result<Self> {
        let name = format!("vsup {:016x}", fastrand::u64(..));
        let (client, mut driver) = connect_to_any(database, &name).await.context(CANNOT_USE)?;

        let (notified, mut tasks) = (Arc::new(Notify::new()), JoinSet::new());
        let (notify, own_name) = (notified.clone(), name.clone());
        tasks.spawn(async move {
            while let Some(Ok(message)) = std::future::poll_fn(|cx| driver.poll_message(cx)).await {
                if matches!(message, AsyncMessage::Notification(it) if it.payload() != own_name) {
                    notify.notify_one();
                }
            }
        });
        let (db, idle) = (Self { client, name, notified, _driver: tasks }, idle_limit.as_millis());
        db.run(&format!(
            "SET search_path = vsup; SET default_transaction_isolation = 'read committed';
             SET idle_session_timeout = {idle}; SET idle_in_transaction_session_timeout = {idle};
             SET tcp_keepalives_idle = 4; SET tcp_keepalives_interval = 1; SET tcp_keepalives_count = 4;
             SET tcp_user_timeout = 8000"
        ))
        .await?;
        schema::migrate(&db).await.map(|()| db)
    }

    pub async fn run(&self, statements: &str) -> Result<()> {
        answer(self.client.batch_execute(statements)).await
    }

    pub async fn query(&self, statement: &str, values: Values<'_>) -> Result<Vec<Row>> {
        answer(self.client.query(statement, values)).await
    }

    pub async fn one(&self, statement: &str, values: Values<'_>) -> Result<Row> {
        answer(self.client.query_one(statement, values)).await
    }

    /// For any number of rows. It needs a transaction.
    pub async fn all<T>(
        &self,
        select: &str,
        values: Values<'_>,
        read: impl Fn(&Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.query(&format!("DECLARE rows NO SCROLL CURSOR FOR {select}"), values).await?;
        let mut all = Vec::new();
        loop {
            let rows = self.query(&format!("FETCH {BATCH} FROM rows"), &[]).await?;
            rows.iter().try_for_each(|row| read(row).map(|it| all.push(it)))?;
            if rows.len() < BATCH {
                return self.run("CLOSE rows").await.map(|()| all);
            }
        }
    }

    /// Starts a transaction, once no other has the lock `name`.
    pub async fn begin(&self, name: &str) -> Result<()> {
        self.run(&format!("BEGIN; SELECT pg_advisory_xact_lock({})", lock_key(name))).await
    }

    /// Until it ends, all is read as of one moment.
    pub async fn begin_reading(&self) -> Result<()> {
        self.run("BEGIN ISOLATION LEVEL REPEATABLE READ").await
    }

    pub async fn end_reading(&self) -> Result<()> {
        self.run("COMMIT").await
    }

    /// And wakes the controllers.
    pub async fn commit(&self) -> Result<()> {
        self.run(&format!("NOTIFY vsup, '{}'; COMMIT", self.name)).await
    }
}

pub fn lock_key(name: &str) -> i64 {
    fingerprint(format!("vsup {name}")).cast_signed()
}

pub fn json<T: DeserializeOwned>(text: &str) -> Result<T> {
    // The parser's own message may quote a key.
    serde_json::from_str(text)
        .map_err(|_| anyhow!("the database has a row that this release cannot read"))
}

/// Connects to the first server that takes writes.
async fn connect_to_any(database: &Database, name: &str) -> Result<(Client, Driver)> {
    let mut servers: Vec<_> = database.servers.iter().collect();
    // In a random order, a host that accepts and then hangs does not block every try.
    fastrand::shuffle(&mut servers);
    let each_host = servers.first().and_then(|server| server.connection.get_connect_timeout());
    let each_host = each_host.copied().unwrap_or(CONNECT_TIMEOUT);
    let limit = each_host.saturating_mul(u32::try_from(servers.len())? + 1);
    let try_each = async {
        let mut failures: Vec<String> = Vec::new();
        for server in servers {
            match connect(server, name, each_host).await {
                Ok(connected) => return Ok(connected),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        // The same faults must read the same in any order, or each try would log a new warning.
        failures.sort();
        failures.dedup();
        bail!("{}", failures.join("; "))
    };
    timeout(limit, try_each).await.unwrap_or_else(|_| Err(no_answer(limit)))
}

async fn connect(server: &Server, name: &str, limit: Duration) -> Result<(Client, Driver)> {
    let mut config = server.connection.clone();
    config.application_name(name).connect_timeout(limit);
    config.target_session_attrs(TargetSessionAttrs::ReadWrite);
    // A name may have several addresses.
    config.load_balance_hosts(LoadBalanceHosts::Random);
    let error = match config.connect(tls::connector(server)?).await {
        Ok(connected) => return Ok(connected),
        Err(error) => error,
    };
    // tokio-postgres tells the kind of an error only in words.
    if server.verification.is_some() && error.to_string().contains("TLS handshake") {
        bail!("{:#}; {TLS_CHOICES}", described(error));
    }
    Err(described(error))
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

async fn answer<T>(asking: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T> {
    let answer = match timeout(ANSWER_TIMEOUT, asking).await {
        Ok(answer) => answer.map_err(described),
        Err(_) => Err(no_answer(ANSWER_TIMEOUT)),
    };
    answer.context(CANNOT_USE)
}
