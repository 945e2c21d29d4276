//! Backups of the whole database, each one SQLite file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vsup_host::store::atomic;
use vsup_host::store::atomic::Durability;
use vsup_model::time::WallTime;

use super::sql::{Damaged, Database, Tx};
use super::{cache, enrolment, files, released, schema};
use crate::config::ControllerConfig;

pub const DAILY_KEPT: usize = 7;
const DAILY_PREFIX: &str = "daily-";

pub fn directory(config: &ControllerConfig) -> PathBuf {
    config.dirs.state.join("backups")
}

pub fn write(database: &Database, to: &Path) -> Result<()> {
    database.read(|from| {
        files::create(to, |to| schema::create(to).and_then(|()| cache::copy_with_history(from, to)))
    })
}

/// Writes the daily backup for the date of `now`, and deletes all but the latest few daily backups.
/// Does nothing if that day's backup exists, or if the database is empty.
pub fn write_daily(database: &Database, config: &ControllerConfig, now: WallTime) -> Result<()> {
    let day: String = now.plain().chars().take("2026-01-05".len()).collect();
    let today = directory(config).join(format!("{DAILY_PREFIX}{day}.sqlite"));
    if today.exists() || database.read(enrolment::is_empty)? {
        return Ok(());
    }
    atomic::make_dir(&directory(config), 0o700, Durability::PowerCut)?;
    write(database, &today)?;
    let mut others = daily(config);
    others.retain(|path| *path != today);
    Ok(others.iter().skip(DAILY_KEPT - 1).try_for_each(std::fs::remove_file)?)
}

/// Returns the paths of the daily backups, the latest first.
pub fn daily(config: &ControllerConfig) -> Vec<PathBuf> {
    let entries = directory(config).read_dir().into_iter().flatten().flatten();
    let is_daily = |name: &str| name.starts_with(DAILY_PREFIX) && name.ends_with(".sqlite");
    let daily = entries.filter(|entry| is_daily(&entry.file_name().to_string_lossy()));
    let mut paths: Vec<_> = daily.map(|entry| entry.path()).collect();
    paths.sort_by(|one, other| other.cmp(one));
    paths
}

/// Copies a backup, database file or cache file into memory, and checks the copy for damage. If an
/// earlier release wrote the file, the copy is converted to this release's schema.
pub fn open(path: &Path, config: &ControllerConfig) -> Result<Database> {
    let copy = Database::memory(Some(path))?;
    let version = copy.read(|tx| verify(tx).and_then(|()| schema::version(tx)))?;
    if version < schema::FIRST_VERSION {
        return released::sqlite::read(&copy)?.into_database(config);
    }
    schema::migrate(&copy, config)?;
    copy.read(enrolment::whole).map(|_| copy)
}

/// Checks a SQLite database for damage: SQLite reads every page, and compares each index with its
/// table.
pub fn verify(tx: &Tx) -> Result<()> {
    let verdict: String = tx.one("PRAGMA integrity_check(1)", ())?;
    (verdict == "ok").then_some(()).context(Damaged)
}
