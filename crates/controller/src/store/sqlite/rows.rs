//! The tables. Each row is JSON under a name and a number, with a checksum, which SQLite lacks.

use anyhow::{Result, anyhow, ensure};
use rusqlite::{Connection, Params, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use vsup_model::text::fingerprint;

/// The row of `meta` that has the version too.
pub const FORMAT: &str = "format";
pub const VERSION: u32 = 2;

#[derive(Clone, Copy)]
pub struct Table(&'static str);

/// Single values, by name.
pub const META: Table = Table("meta");
/// By name in lower case.
pub const BRANCHES: Table = Table("branches");
/// By the fingerprint of the key.
pub const REVOKED: Table = Table("revoked");
/// By branch.
pub const ALARMS: Table = Table("alarms");
/// By consumer and place.
pub const QUEUES: Table = Table("queues");
/// By branch, and numbered in order.
pub const HISTORY: Table = Table("history");
/// By branch in lower case, and numbered in the order of the whole fleet.
pub const AUDIT: Table = Table("audit");
pub const TABLES: [Table; 7] = [META, BRANCHES, REVOKED, ALARMS, QUEUES, HISTORY, AUDIT];
pub const CHASSIS: &str = "lower(body ->> 'chassis_id')";

#[derive(PartialEq)]
pub struct Row<T> {
    pub name: String,
    pub number: u64,
    pub value: T,
}

/// Adds what the version before lacks, too.
pub fn create(db: &Connection) -> Result<()> {
    for Table(table) in TABLES {
        db.execute_batch(&format!(
            "CREATE TABLE IF NOT EXISTS {table} (name TEXT NOT NULL, number INTEGER NOT NULL,
                body TEXT NOT NULL, checksum INTEGER NOT NULL, PRIMARY KEY (name, number))"
        ))?;
    }
    db.execute_batch(&format!(
        "CREATE INDEX IF NOT EXISTS chassis ON branches ({CHASSIS});
         CREATE INDEX IF NOT EXISTS audit_order ON audit (number)"
    ))?;
    META.put(db, FORMAT, 0, &VERSION)?;
    Ok(db.pragma_update(None, "user_version", VERSION)?)
}

impl Table {
    pub fn put(
        self,
        db: &Connection,
        name: &str,
        number: u64,
        value: &impl Serialize,
    ) -> Result<()> {
        let (body, number) = (serde_json::to_string(value)?, number.cast_signed());
        let mut insert =
            db.prepare_cached(&format!("REPLACE INTO {} VALUES (?, ?, ?, ?)", self.0))?;
        Ok(insert.execute(params![name, number, body, checksum(name, number, &body)]).map(drop)?)
    }

    /// With no value, removes the row.
    pub fn set(
        self,
        db: &Connection,
        name: &str,
        number: u64,
        value: Option<&impl Serialize>,
    ) -> Result<()> {
        match value {
            Some(value) => self.put(db, name, number, value),
            None => self.remove(db, "name = ? AND number = ?", params![name, number.cast_signed()]),
        }
    }

    pub fn remove(self, db: &Connection, condition: &str, values: impl Params) -> Result<()> {
        let mut delete = db.prepare_cached(&format!("DELETE FROM {} WHERE {condition}", self.0))?;
        Ok(delete.execute(values).map(drop)?)
    }

    pub fn get<T: DeserializeOwned>(self, db: &Connection, name: &str) -> Result<Option<T>> {
        Ok(self.select(db, "name = ?", [name])?.pop().map(|row| row.value))
    }

    pub fn all<T: DeserializeOwned>(self, db: &Connection) -> Result<Vec<Row<T>>> {
        self.select(db, "true", [])
    }

    /// Gives all rows of one name to another, which has none.
    pub fn rename(self, db: &Connection, old: &str, new: &str) -> Result<()> {
        for row in self.select::<serde_json::Value>(db, "name = ?", [old])? {
            self.put(db, new, row.number, &row.value)?;
        }
        self.remove(db, "name = ? AND name != ?", [old, new])
    }

    pub fn next_number(self, db: &Connection, name: &str) -> Result<u64> {
        let sql = format!("SELECT coalesce(max(number) + 1, 0) FROM {} WHERE name = ?", self.0);
        Ok(db.prepare_cached(&sql)?.query_row([name], |row| row.get::<_, i64>(0))?.cast_unsigned())
    }

    /// `condition` is SQL, and may end in an order.
    pub fn select<T: DeserializeOwned>(
        self,
        db: &Connection,
        condition: &str,
        values: impl Params,
    ) -> Result<Vec<Row<T>>> {
        let sql = format!("SELECT name, number, body, checksum FROM {} WHERE {condition}", self.0);
        let mut select = db.prepare_cached(&sql)?;
        let rows = select.query_and_then(values, |row| {
            let (name, number, body) =
                (row.get::<_, String>(0)?, row.get(1)?, row.get_ref(2)?.as_str()?);
            ensure!(
                row.get::<_, i64>(3)? == checksum(&name, number, body),
                "a row of {} is altered",
                self.0
            );
            // The parser's own message may quote a key.
            let value = serde_json::from_str(body)
                .map_err(|_| anyhow!("a row of {} is invalid", self.0))?;
            Ok(Row { name, number: number.cast_unsigned(), value })
        })?;
        rows.collect()
    }
}

fn checksum(name: &str, number: i64, body: &str) -> i64 {
    fingerprint([name.as_bytes(), &number.to_be_bytes(), body.as_bytes()].concat()).cast_signed()
}
