//! Creates the tables, and migrates them to this release's version.
//!
//! If a migration only adds tables, or columns with defaults, controllers of an older release can
//! keep using the migrated database. Any other migration must raise `oldest_reader` in the `format`
//! table. Each controller checks that value as it polls, and stops using the database if its own
//! schema version is lower.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use super::sql::{Database, Tx};
use super::{audit, branches, fleet, ledgers, released};
use crate::config::ControllerConfig;

/// The migration scripts, each with the schema version that it produces. Stores older than the
/// first of these versions are converted by the code in `released/`.
const MIGRATIONS: [(i32, &str); 5] = [
    (3, include_str!("schema.3.sql")),
    (4, include_str!("schema.4.sql")),
    (5, include_str!("schema.5.sql")),
    (6, include_str!("schema.6.sql")),
    (7, include_str!("schema.7.sql")),
];
pub const FIRST_VERSION: i32 = MIGRATIONS[0].0;
pub const VERSION: i32 = MIGRATIONS[MIGRATIONS.len() - 1].0;
const IN_SQLITE: [(&str, &str); 3] =
    [(" COLLATE \"C\"", ""), ("BIGINT", "INTEGER"), ("-- Only in SQLite: ", "")];

#[derive(Default, Deserialize)]
struct Format {
    version: i32,
    oldest_reader: i32,
}

/// Returns the database's schema version, or 0 if it has no tables. Fails if a later release has
/// migrated the database to a format that this release must not use.
pub fn version(tx: &Tx) -> Result<i32> {
    let has_format = if tx.is_postgres() {
        // Query `pg_tables` instead of resolving the table's name. Only this query sees a table
        // that another controller created while this transaction waited for the write lock.
        "SELECT count(*) FROM pg_tables WHERE schemaname = 'vsup' AND tablename = 'format'"
    } else {
        "SELECT count(*) FROM sqlite_schema WHERE name = 'format'"
    };
    if tx.one::<i64>(has_format, ())? == 0 {
        return Ok(0);
    }
    let Format { version, oldest_reader } =
        tx.one("SELECT version, oldest_reader FROM format", ())?;
    ensure!(
        oldest_reader <= VERSION,
        "a later vsup has taken the database to format {oldest_reader}; upgrade this controller"
    );
    Ok(version)
}

/// Fails if some PostgreSQL table lacks its primary key. That is a sign that `psql` or `pg_restore`
/// is still loading a dump, because a dump adds the primary keys last.
pub fn require_whole(tx: &Tx) -> Result<()> {
    let keyless = "SELECT count(*) FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
        WHERE nspname = 'vsup' AND relkind = 'r' AND relname NOT IN ('format', 'fleet')
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary)";
    if tx.is_postgres() && tx.one::<i64>(keyless, ())? > 0 {
        bail!("some tables of the database have no primary key; is a dump still being restored?");
    }
    Ok(())
}

/// Brings the database to this release's version, in one transaction.
pub fn migrate(database: &Database, config: &ControllerConfig) -> Result<()> {
    if database.read(|tx| require_whole(tx).and_then(|()| version(tx)))? >= VERSION {
        return Ok(());
    }
    database.write(|tx| {
        tx.allow_pauses()?;
        let found = version(tx)?;
        let dump = (1..FIRST_VERSION).contains(&found).then(|| released::postgres::take_out(tx));
        let dump = dump.transpose()?;
        if found == 0 && tx.is_postgres() {
            create_namespace(tx)?;
        }
        for (reached, script) in MIGRATIONS.into_iter().filter(|(reached, _)| *reached > found) {
            apply(tx, reached, script)?;
        }
        if found < FIRST_VERSION {
            fleet::create(tx, fastrand::i64(1..))?;
        } else if found < VERSION {
            work_out_derived_columns(tx)?;
        }
        dump.map_or(Ok(()), |dump| dump.write(tx, config))
    })
}

/// Creates the tables in a new SQLite database, with no row in `fleet` yet.
pub fn create(tx: &Tx) -> Result<()> {
    MIGRATIONS.into_iter().try_for_each(|(reached, script)| apply(tx, reached, script))
}

fn create_namespace(tx: &Tx) -> Result<()> {
    let encoding: String = tx.one("SHOW server_encoding", ())?;
    ensure!(
        ["UTF8", "SQL_ASCII"].contains(&&*encoding),
        "the database is in {encoding}; create it in UTF8"
    );
    let exists = tx.one::<i64>("SELECT count(*) FROM pg_namespace WHERE nspname = 'vsup'", ())? > 0;
    if exists { Ok(()) } else { tx.script("CREATE SCHEMA vsup") }
}

fn apply(tx: &Tx, reached: i32, script: &str) -> Result<()> {
    let mut script = format!("{script}; UPDATE format SET version = {reached}");
    if !tx.is_postgres() {
        for (postgres, sqlite) in IN_SQLITE {
            script = script.replace(postgres, sqlite);
        }
        script += &format!("; PRAGMA user_version = {reached}");
    }
    tx.script(&script)
}

/// Fills the columns by which rows are searched, sorted and grouped, which follow from the others.
fn work_out_derived_columns(tx: &Tx) -> Result<()> {
    for page in branches::ids(tx, "TRUE", ())?.chunks(ledgers::PAGE) {
        branches::rewrite_search_keys(tx, page)?;
        ledgers::rewrite_summaries(tx, page)?;
    }
    audit::rewrite_search_texts(tx)
}
