//! Runs the same SQL on SQLite and on PostgreSQL, in transactions on pooled connections.
//!
//! Rows are serde types whose fields are named as the columns. Parameters are a tuple, and are
//! written `$1`, `$2` and so on. Every call blocks its thread, so the controller's event loop must
//! not call this module directly.

mod postgres;
mod sqlite;
pub mod tls;

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use deadpool::managed::{Manager, Metrics, Object, Pool, PoolError, RecycleError, RecycleResult};
pub use postgres::{Session, lock_key};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;
use serde_json::Value;
pub use sqlite::Journal;
use sqlite::Whereabouts;
use tokio::runtime::Handle;

use crate::config::database::DatabaseUrl;

const READERS: usize = 8;
const POOL_TIMEOUT: Duration = Duration::from_secs(20);
/// How many rows [`Tx::pages`] reads at a time, and how many statements go in one round trip.
const PAGE_ROWS: usize = 1000;

/// The error for a store file that is truncated or corrupted, where trying again will not help.
#[derive(Debug, thiserror::Error)]
#[error("it is cut short or altered")]
pub struct Damaged;

#[derive(Clone)]
pub struct Database {
    readers: Pool<Target>,
    /// The pool for transactions that write. It has one connection, because only one transaction
    /// may write at a time.
    writer: Pool<Target>,
}

#[derive(Clone)]
enum Target {
    File(PathBuf, Journal),
    /// A database in memory, which starts as a copy of this file, or else empty.
    Memory(Option<PathBuf>),
    Postgres(DatabaseUrl),
}

enum Connection {
    Sqlite(sqlite::Connection),
    Postgres(postgres::Connection),
}

/// An open transaction.
pub struct Tx<'a> {
    connection: &'a Connection,
    /// The revision number that `fleet::revision` has allocated for this transaction's changes. It
    /// is unset until that function is first called.
    pub(super) revision: OnceCell<i64>,
}

/// The parameters of a query that is built piece by piece.
#[derive(Default, Serialize)]
pub struct Bindings(Vec<Value>);

impl Bindings {
    /// Adds a parameter, and returns its SQL placeholder, such as `$3`.
    pub fn bind(&mut self, value: impl Serialize) -> String {
        self.0.push(serde_json::json!(value));
        format!("${}", self.0.len())
    }
}

#[derive(Default)]
pub struct Rows {
    columns: Vec<String>,
    cells: Vec<Vec<Value>>,
}

impl Database {
    /// Creates a handle for the SQLite file at `path`. The file is neither opened nor created here,
    /// and must exist by the time of the first transaction.
    pub fn file(path: &Path, journal: Journal) -> Result<Self> {
        let target = Target::File(path.to_owned(), journal);
        Ok(Self { readers: target.pool(READERS)?, writer: target.pool(1)? })
    }

    pub fn memory(copy_of: Option<&Path>) -> Result<Self> {
        let only = Target::Memory(copy_of.map(Path::to_owned)).pool(1)?;
        Ok(Self { readers: only.clone(), writer: only })
    }

    pub fn postgres(url: &DatabaseUrl) -> Result<Self> {
        let target = Target::Postgres(url.clone());
        Ok(Self { readers: target.pool(READERS)?, writer: target.pool(1)? })
    }

    /// Runs `work` in a read transaction, which sees the whole database as of one moment.
    pub fn read<T>(&self, work: impl FnOnce(&Tx) -> Result<T>) -> Result<T> {
        let outcome = take(&self.readers).and_then(|connection| connection.transact(false, work));
        outcome.map_err(|error| self.naming_file(error))
    }

    /// Runs `work` in a write transaction, while no other transaction writes. The changes are
    /// committed if `work` succeeds, and are then on disk unless the database is in memory.
    pub fn write<T>(&self, work: impl FnOnce(&Tx) -> Result<T>) -> Result<T> {
        let outcome = self.writer().and_then(|connection| connection.transact(true, work));
        outcome.map_err(|error| self.naming_file(error))
    }

    /// Recreates the database's SQLite file if it was deleted while the writing connection had it
    /// open. That connection can still read the deleted file's content.
    pub fn write_back(&self) -> Result<()> {
        let is_open = self.writer.status().size > 0;
        if is_open { self.writer().map(drop) } else { Ok(()) }
    }

    /// Closes the idle connections, so that the next transaction opens a new one. Use this when the
    /// server may be gone, or the file is being renamed.
    pub fn disconnect(&self) {
        for pool in [&self.readers, &self.writer] {
            let _ = pool.retain(|_, _| false);
        }
    }

    fn writer(&self) -> Result<Object<Target>> {
        let connection = take(&self.writer)?;
        match &*connection {
            Connection::Sqlite(open) if open.whereabouts() == Whereabouts::Deleted => {
                open.write_back()?;
                drop(connection);
                take(&self.writer)
            }
            Connection::Sqlite(_) | Connection::Postgres(_) => Ok(connection),
        }
    }

    fn naming_file(&self, error: anyhow::Error) -> anyhow::Error {
        let is_about_file = error.is::<Damaged>() || error.is::<sqlite::Failure>();
        match self.writer.manager() {
            Target::File(path, _) | Target::Memory(Some(path)) if is_about_file => {
                error.context(format!("cannot use {}", path.display()))
            }
            _ => error,
        }
    }
}

impl Target {
    fn pool(&self, size: usize) -> Result<Pool<Self>> {
        Ok(Pool::builder(self.clone()).max_size(size).build()?)
    }
}

impl Manager for Target {
    type Type = Connection;
    type Error = anyhow::Error;

    async fn create(&self) -> Result<Connection> {
        Ok(match self {
            Self::File(path, journal) => Connection::Sqlite(sqlite::open(path, *journal)?),
            Self::Memory(original) => Connection::Sqlite(sqlite::in_memory(original.as_deref())?),
            Self::Postgres(url) => Connection::Postgres(postgres::connect(url).await?),
        })
    }

    async fn recycle(&self, used: &mut Connection, _: &Metrics) -> RecycleResult<Self::Error> {
        let is_usable = match used {
            Connection::Sqlite(open) => open.whereabouts() != Whereabouts::Replaced,
            Connection::Postgres(open) => open.is_usable(),
        };
        if is_usable { Ok(()) } else { Err(RecycleError::message("it is of no more use")) }
    }
}

impl Connection {
    fn transact<T>(&self, writes: bool, work: impl FnOnce(&Tx) -> Result<T>) -> Result<T> {
        let tx = Tx { connection: self, revision: OnceCell::new() };
        let begin = match self {
            Self::Sqlite(_) if writes => "BEGIN IMMEDIATE".into(),
            Self::Sqlite(_) => "BEGIN".into(),
            Self::Postgres(_) => postgres::begin(writes),
        };
        let outcome = tx.script(&begin).and_then(|()| work(&tx));
        let outcome = outcome.and_then(|value| tx.script("COMMIT").map(|()| value));
        if outcome.is_err() {
            let _ = tx.script("ROLLBACK");
        }
        outcome
    }
}

impl Tx<'_> {
    pub fn is_postgres(&self) -> bool {
        matches!(self.connection, Connection::Postgres(_))
    }

    /// Runs statements that have no parameters.
    pub fn script(&self, sql: &str) -> Result<()> {
        match self.connection {
            Connection::Sqlite(open) => open.script(sql),
            Connection::Postgres(open) => open.script(sql),
        }
    }

    /// Lets this transaction stay idle for up to two minutes between statements, for a caller that
    /// has much to compute. PostgreSQL otherwise ends an idle write transaction after a few
    /// seconds, so that a frozen controller cannot keep the others from writing.
    pub fn allow_pauses(&self) -> Result<()> {
        if self.is_postgres() { self.script(postgres::ALLOW_PAUSES) } else { Ok(()) }
    }

    pub fn execute(&self, sql: &str, parameters: impl Serialize) -> Result<()> {
        self.execute_each(sql, [parameters])
    }

    pub fn execute_each(&self, sql: &str, each: impl Parameters) -> Result<()> {
        self.run(sql, each, |_| Ok(()))
    }

    pub fn select<T: DeserializeOwned>(&self, sql: &str, with: impl Serialize) -> Result<Vec<T>> {
        self.select_each(sql, [with])
    }

    /// Runs a query once for each set of parameters, and returns all the rows together.
    pub fn select_each<T: DeserializeOwned>(
        &self,
        sql: &str,
        each: impl Parameters,
    ) -> Result<Vec<T>> {
        let mut all = Vec::new();
        self.run(sql, each, |rows| rows.parse().map(|page| all.extend(page)))?;
        Ok(all)
    }

    pub fn first<T: DeserializeOwned>(&self, sql: &str, with: impl Serialize) -> Result<Option<T>> {
        Ok(self.select(sql, with)?.into_iter().next())
    }

    /// Returns the first row of a query that should always have one, such as a count. Fails if
    /// there is no row.
    pub fn one<T: DeserializeOwned>(&self, sql: &str, with: impl Serialize) -> Result<T> {
        self.first(sql, with)?.ok_or_else(|| self.unreadable())
    }

    /// Hands a query's rows to `take` page by page, so that a large table need not fit in memory.
    pub fn pages(
        &self,
        sql: &str,
        parameters: impl Serialize,
        take: impl FnMut(Rows) -> Result<()>,
    ) -> Result<()> {
        let parameters = as_cells(parameters)?;
        match self.connection {
            Connection::Sqlite(open) => open.run(sql, &[parameters], take),
            Connection::Postgres(open) => open.pages(sql, parameters, take),
        }
    }

    /// Inserts rows. A row whose `key` columns match an existing row updates that row.
    pub fn upsert(&self, table: &str, key: &str, rows: impl Parameters) -> Result<()> {
        self.insert_with(table, rows, |columns| {
            let updates: Vec<_> =
                columns.iter().map(|column| format!("{column} = excluded.{column}")).collect();
            format!("ON CONFLICT ({key}) DO UPDATE SET {}", updates.join(", "))
        })
    }

    /// Inserts the rows whose keys are not in the table yet.
    pub fn insert_new(&self, table: &str, rows: impl Parameters) -> Result<()> {
        self.insert_with(table, rows, |_| "ON CONFLICT DO NOTHING".into())
    }

    /// Copies the rows of `table` that meet `condition` to the same table in the SQLite database
    /// `to`. Only the columns that `to` has are copied, because a later release may have added
    /// columns to the source.
    pub fn copy(&self, table: &str, condition: &str, to: &Tx) -> Result<()> {
        let columns: Vec<String> = to.select("SELECT name FROM pragma_table_info($1)", table)?;
        anyhow::ensure!(!columns.is_empty(), Damaged);
        self.pages(
            &format!("SELECT {} FROM {table} WHERE {condition}", columns.join(", ")),
            (),
            |rows| to.execute_each(&insert_statement(table, &rows.columns), rows.cells),
        )
    }

    /// Returns the error for a row that is missing or makes no sense. The error quotes nothing from
    /// the row, since the row may hold a secret key.
    pub fn unreadable(&self) -> anyhow::Error {
        if self.is_postgres() {
            anyhow!("the database lacks a row of vsup's")
        } else {
            Damaged.into()
        }
    }

    fn insert_with(
        &self,
        table: &str,
        rows: impl Parameters,
        on_conflict: impl FnOnce(&[String]) -> String,
    ) -> Result<()> {
        let mut rows = rows.into_iter().peekable();
        let Some(first) = rows.peek() else { return Ok(()) };
        let Value::Object(first) = serde_json::to_value(first)? else { bail!("a row is a struct") };
        let columns: Vec<_> = first.keys().cloned().collect();
        let sql = format!("{} {}", insert_statement(table, &columns), on_conflict(&columns));
        self.execute_each(&sql, rows)
    }

    fn run(
        &self,
        sql: &str,
        each: impl Parameters,
        mut take: impl FnMut(Rows) -> Result<()>,
    ) -> Result<()> {
        let mut each = each.into_iter().map(as_cells).peekable();
        while each.peek().is_some() {
            let batch: Vec<_> = each.by_ref().take(PAGE_ROWS).collect::<Result<_>>()?;
            match self.connection {
                Connection::Sqlite(open) => open.run(sql, &batch, &mut take)?,
                Connection::Postgres(open) => take(open.run(sql, &batch)?)?,
            }
        }
        Ok(())
    }
}

/// A sequence of serialisable items, each of which is one row to insert, or the parameters for one
/// run of a statement.
pub trait Parameters: IntoIterator<Item: Serialize> {}

impl<T: IntoIterator<Item: Serialize>> Parameters for T {}

impl Rows {
    /// Reads each row as a struct, or as a plain value if the query has one column.
    pub fn parse<T: DeserializeOwned>(self) -> Result<Vec<T>> {
        let parse = |cells: Vec<Value>| match <[Value; 1]>::try_from(cells) {
            Ok([only]) => T::deserialize(only),
            Err(cells) => {
                let names = self.columns.iter().map(String::as_str);
                T::deserialize(MapDeserializer::new(names.zip(cells)))
            }
        };
        // Drop the parser's error message, because it may quote a secret key from the row.
        let parsed: Result<_, _> = self.cells.into_iter().map(parse).collect();
        let row_type = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
        parsed.map_err(|_| Damaged).with_context(|| format!("cannot read a {row_type}"))
    }
}

fn insert_statement(table: &str, columns: &[String]) -> String {
    let places: Vec<_> = (1..=columns.len()).map(|number| format!("${number}")).collect();
    format!("INSERT INTO {table} ({}) VALUES ({})", columns.join(", "), places.join(", "))
}

fn as_cells(parameters: impl Serialize) -> Result<Vec<Value>> {
    let mut cells = match serde_json::to_value(parameters)? {
        Value::Null => Vec::new(),
        Value::Array(cells) => cells,
        Value::Object(row) => row.into_values().collect(),
        only => vec![only],
    };
    // Replace each NUL with U+FFFD. PostgreSQL's text type cannot hold a NUL, and a hub may send
    // one in the name of a branch that it relays for.
    for cell in &mut cells {
        if let Value::String(text) = cell
            && text.contains('\0')
        {
            *text = text.replace('\0', "\u{fffd}");
        }
    }
    Ok(cells)
}

fn take(pool: &Pool<Target>) -> Result<Object<Target>> {
    let taken = block_on(async { tokio::time::timeout(POOL_TIMEOUT, pool.get()).await })?;
    let seconds = POOL_TIMEOUT.as_secs();
    match taken.ok().with_context(|| format!("the store did not answer within {seconds} s"))? {
        Ok(connection) => Ok(connection),
        Err(PoolError::Backend(error)) => Err(error),
        Err(other) => bail!("{other}"),
    }
}

/// Runs the future `work` to completion on the calling thread. One background thread drives the
/// sockets and timers of all connections, so that even an idle connection notices when its server
/// closes it.
fn block_on<T>(work: impl Future<Output = T>) -> Result<T> {
    static RUNTIME: LazyLock<std::io::Result<Handle>> = LazyLock::new(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        vsup_host::sys::spawn_thread("database", move || runtime.block_on(std::future::pending()))?;
        Ok(handle)
    });
    let handle = RUNTIME.as_ref().map_err(|error| anyhow!("cannot start a thread: {error}"))?;
    Ok(handle.block_on(work))
}
