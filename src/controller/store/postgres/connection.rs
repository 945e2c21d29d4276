//! One connection to PostgreSQL, on which nothing waits without end.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_postgres::config::{LoadBalanceHosts, TargetSessionAttrs};
use tokio_postgres::types::ToSql;
use tokio_postgres::{AsyncMessage, Client, Row};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::schema;
use crate::config::database::Database;
use crate::model::text::fingerprint;
use crate::net::tls;

/// For each host, unless the URL has `connect_timeout`.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// So many rows go in one statement, which is well within its time.
pub const BATCH: usize = 2000;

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
        let (mut config, name) =
            (database.connection.clone(), format!("vsup {:016x}", fastrand::u64(..)));
        let each_host = config.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT);
        config.application_name(&name).connect_timeout(each_host);
        // In a random order, a host that accepts and then hangs does not block every try.
        config
            .target_session_attrs(TargetSessionAttrs::ReadWrite)
            .load_balance_hosts(LoadBalanceHosts::Random);
        let tls = MakeRustlsConnect::new(tls::client(database.root_certificates.as_deref())?);
        let limit = each_host.saturating_mul(u32::try_from(config.get_hosts().len())? + 1);
        let (client, mut driver) = answer(limit, config.connect(tls)).await?;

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
        answer(ANSWER_TIMEOUT, self.client.batch_execute(statements)).await
    }

    pub async fn query(&self, statement: &str, values: Values<'_>) -> Result<Vec<Row>> {
        answer(ANSWER_TIMEOUT, self.client.query(statement, values)).await
    }

    pub async fn one(&self, statement: &str, values: Values<'_>) -> Result<Row> {
        answer(ANSWER_TIMEOUT, self.client.query_one(statement, values)).await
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

async fn answer<T>(
    limit: Duration,
    asking: impl Future<Output = Result<T, tokio_postgres::Error>>,
) -> Result<T> {
    let answer = match timeout(limit, asking).await {
        Ok(answer) => answer.map_err(|error| match error.as_db_error() {
            Some(refusal) => anyhow!("{}", refusal.message()),
            None => error.into(),
        }),
        Err(_) => Err(anyhow!("no answer within {} s", limit.as_secs())),
    };
    answer.context("cannot use the database")
}
