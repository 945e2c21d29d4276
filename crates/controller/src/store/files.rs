//! Makes and removes SQLite's files, so that a power cut leaves a whole database or none.

use std::path::Path;

use anyhow::{Context, Result};
use vsup_host::store::atomic;
use vsup_host::store::atomic::{Draft, Durability};

use super::sql::{Damaged, Database, Journal, Tx};

/// Writes the database that `fill` makes to `path`, in place of any file there.
pub fn create(path: &Path, fill: impl FnOnce(&Tx) -> Result<()>) -> Result<()> {
    let written = draft(path, fill).and_then(|draft| {
        remove_journals(path)?;
        Ok(draft.commit(path, Durability::PowerCut)?)
    });
    written.with_context(|| format!("cannot write {}", path.display()))
}

pub fn create_if_absent(path: &Path, fill: impl FnOnce(&Tx) -> Result<()>) -> Result<()> {
    if path.exists() {
        return Ok(());
    }
    atomic::make_dir(path.parent().unwrap_or(path), 0o700, Durability::PowerCut)?;
    create(path, fill)
}

/// SQLite would apply an earlier file's journal to a new file of the same name.
pub fn remove_journals(path: &Path) -> std::io::Result<()> {
    let remove = |suffix| atomic::remove_if_present(&atomic::with_suffix(path, suffix));
    ["-journal", "-wal", "-shm"].into_iter().try_for_each(remove)
}

/// Renames the file, with its write-ahead log, by adding `suffix` to its name.
pub fn set_aside(path: &Path, database: &Database, suffix: &str) -> Result<()> {
    database.disconnect();
    let aside = atomic::with_suffix(path, suffix);
    remove_journals(&aside)?;
    std::fs::rename(path, &aside).with_context(|| format!("cannot move {}", path.display()))?;
    let _ = std::fs::rename(atomic::with_suffix(path, "-wal"), atomic::with_suffix(&aside, "-wal"));
    Ok(atomic::sync_parent(path)?)
}

/// Fails with `error`, unless that says that the file is damaged. Returns a warning.
pub fn set_aside_if_damaged(
    path: &Path,
    database: &Database,
    error: anyhow::Error,
) -> Result<String> {
    if !error.is::<Damaged>() {
        return Err(error);
    }
    set_aside(path, database, ".damaged")?;
    Ok(format!("{error:#}; the file is kept as {}.damaged, and made anew", path.display()))
}

fn draft(path: &Path, fill: impl FnOnce(&Tx) -> Result<()>) -> Result<Draft> {
    Draft::make(atomic::with_suffix(path, ".new"), |draft| {
        remove_journals(draft)?;
        atomic::create(draft)?;
        let filled = Database::file(draft, Journal::Rollback)?.write(fill);
        remove_journals(draft)?;
        filled
    })
}
