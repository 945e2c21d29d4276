//! One connection to a SQLite database, in a file or in memory.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rusqlite::backup::Backup;
use rusqlite::types::{Value as SqlValue, ValueRef};
use rusqlite::{ErrorCode, OpenFlags, params_from_iter};
use serde_json::Value;
use vsup_host::store::atomic;
use vsup_host::store::atomic::{Draft, Durability};

use super::{Damaged, PAGE_ROWS, Rows};

const BUSY_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Failure(String);

#[derive(Clone, Copy)]
pub enum Journal {
    /// With a write-ahead log, a reader never delays a writer.
    WriteAhead,
    /// With a rollback journal, the file can be read on a full or read-only disk.
    Rollback,
    /// The file is only read, with whatever journal it has, and even if it is cut short.
    OfDamagedFile,
}

pub struct Connection {
    open: rusqlite::Connection,
    /// The path of the database's file, and the inode that it had when it was opened, which shows
    /// later whether the file was replaced. `None` for a database in memory.
    file: Option<(PathBuf, u64)>,
}

/// Whether the file that a connection has open is still at its path, or has been deleted, or has
/// been replaced by another file.
#[derive(PartialEq, Eq)]
pub enum Whereabouts {
    InPlace,
    Deleted,
    Replaced,
}

pub fn open(path: &Path, journal: Journal) -> Result<Connection> {
    let inode = path.metadata().with_context(|| format!("cannot open {}", path.display()))?.ino();
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let open = rusqlite::Connection::open_with_flags(path, flags).map_err(described)?;
    if matches!(journal, Journal::OfDamagedFile) {
        open.execute_batch("PRAGMA writable_schema = ON").map_err(described)?;
    }
    let connection = Connection::new(open, Some((path.to_owned(), inode)))?;
    connection.script(match journal {
        Journal::WriteAhead => "PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 8388608",
        Journal::Rollback => "PRAGMA journal_mode = TRUNCATE",
        Journal::OfDamagedFile => "PRAGMA query_only = ON",
    })?;
    Ok(connection)
}

pub fn in_memory(original: Option<&Path>) -> Result<Connection> {
    let mut open = rusqlite::Connection::open_in_memory()?;
    if let Some(path) = original {
        path.metadata().with_context(|| format!("cannot open {}", path.display()))?;
        let mut copy = || {
            let flags = OpenFlags::SQLITE_OPEN_READ_WRITE;
            let original = rusqlite::Connection::open_with_flags(path, flags)?;
            Backup::new(&original, &mut open)?.run_to_completion(i32::MAX, Duration::ZERO, None)
        };
        copy().map_err(described)?;
    }
    Connection::new(open, None)
}

impl Connection {
    fn new(open: rusqlite::Connection, file: Option<(PathBuf, u64)>) -> Result<Self> {
        open.busy_timeout(BUSY_TIMEOUT)?;
        open.set_prepared_statement_cache_capacity(64);
        let connection = Self { open, file };
        connection.script(
            "PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY; PRAGMA foreign_keys = ON",
        )?;
        // rusqlite panics if a damaged file has a column name or type that is not UTF-8. Reading
        // the schema's text first turns such damage into an ordinary error.
        connection.run("SELECT sql FROM sqlite_schema", &[Vec::new()], |_| Ok(()))?;
        Ok(connection)
    }

    pub fn script(&self, sql: &str) -> Result<()> {
        self.open.execute_batch(sql).map_err(described)
    }

    pub fn run(
        &self,
        sql: &str,
        each: &[Vec<Value>],
        mut take: impl FnMut(Rows) -> Result<()>,
    ) -> Result<()> {
        let mut statement = self.open.prepare_cached(&sql.replace('$', "?")).map_err(unprepared)?;
        let declared: Vec<_> = statement.columns().collect();
        let columns: Vec<_> = declared.iter().map(|column| column.name().to_owned()).collect();
        let types: Vec<_> =
            declared.iter().map(|column| column.decl_type().map(String::from)).collect();
        let mut cells = Vec::new();
        for parameters in each {
            let parameters = params_from_iter(parameters.iter().map(to_sql));
            let mut rows = statement.query(parameters).map_err(described)?;
            while let Some(row) = rows.next().map_err(described)? {
                let cell = |(index, declared): (usize, &Option<String>)| {
                    from_sql(row.get_ref(index).ok()?, declared.as_deref())
                };
                cells.push(
                    types.iter().enumerate().map(cell).collect::<Option<_>>().ok_or(Damaged)?,
                );
                if cells.len() == PAGE_ROWS {
                    take(Rows { columns: columns.clone(), cells: std::mem::take(&mut cells) })?;
                }
            }
        }
        take(Rows { columns, cells })
    }

    pub fn whereabouts(&self) -> Whereabouts {
        let Some((path, inode)) = &self.file else { return Whereabouts::InPlace };
        match path.metadata() {
            Ok(present) if present.ino() != *inode => Whereabouts::Replaced,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Whereabouts::Deleted,
            Ok(_) | Err(_) => Whereabouts::InPlace,
        }
    }

    /// Recreates the database's deleted file at its old path, from the content that this open
    /// connection can still read.
    pub fn write_back(&self) -> Result<()> {
        let Some((path, _)) = &self.file else { return Ok(()) };
        atomic::make_dir(path.parent().unwrap_or(path), 0o700, Durability::PowerCut)?;
        let fill = |draft: &Path| -> Result<()> {
            let file = atomic::create(draft)?;
            self.open.execute("VACUUM INTO ?", [draft.to_string_lossy()]).map_err(described)?;
            Ok(file.sync_all()?)
        };
        let written = Draft::make(atomic::with_suffix(path, ".back"), fill).and_then(|draft| {
            crate::store::files::remove_journals(path)?;
            Ok(draft.commit(path, Durability::PowerCut)?)
        });
        written.with_context(|| format!("cannot write back {}", path.display()))?;
        tracing::warn!("{} was deleted, and is written back", path.display());
        Ok(())
    }
}

fn to_sql(cell: &Value) -> SqlValue {
    match cell {
        Value::Null => SqlValue::Null,
        Value::Bool(flag) => (*flag).into(),
        Value::Number(number) => number.as_i64().unwrap_or(i64::MAX).into(),
        Value::String(text) => text.clone().into(),
        Value::Array(_) | Value::Object(_) => cell.to_string().into(),
    }
}

/// Converts a SQLite value to JSON, or returns `None` if it is not one that vsup writes. SQLite
/// stores a boolean as a number and JSON as text, so the column's declared type is needed too.
fn from_sql(cell: ValueRef, declared: Option<&str>) -> Option<Value> {
    match (cell, declared) {
        (ValueRef::Null, _) => Some(Value::Null),
        (ValueRef::Integer(number), Some("BOOLEAN")) => Some((number != 0).into()),
        (ValueRef::Integer(number), _) => Some(number.into()),
        (ValueRef::Text(text), Some("JSON")) => serde_json::from_slice(text).ok(),
        (ValueRef::Text(text), _) => str::from_utf8(text).ok().map(Value::from),
        (ValueRef::Real(_) | ValueRef::Blob(_), _) => None,
    }
}

/// Each of vsup's statements fits a sound schema, so one that does not compile has met damage.
fn unprepared(error: rusqlite::Error) -> anyhow::Error {
    match error.sqlite_error_code() {
        Some(ErrorCode::Unknown) | None => anyhow::Error::new(Damaged).context(error.to_string()),
        Some(_) => described(error),
    }
}

fn described(error: rusqlite::Error) -> anyhow::Error {
    // Damage to the stored schema shows as a table or column that vsup's statements cannot find, or
    // as a constraint that refuses a proper row.
    let lacks_part = [
        "no such table",
        "no such column",
        "no column named",
        "unsupported file",
        "CHECK constraint",
        "JSON cannot hold",
    ]
    .iter()
    .any(|words| error.to_string().contains(words));
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => Damaged.into(),
        _ if lacks_part => anyhow::Error::new(Damaged).context(error.to_string()),
        _ => Failure(error.to_string()).into(),
    }
}
