//! Makes and removes SQLite's files, so that a power cut leaves a whole database or none.

use std::path::Path;

use anyhow::{Context, Result};
use vsup_host::store::atomic;
use vsup_host::store::atomic::{Draft, Durability};

use super::sql::{Damaged, Database, Journal, Tx};

/// Creates a SQLite database at `path`, with the content that `fill` writes. The new file replaces
/// any existing one only once it is complete.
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

/// Deletes the journal files of the SQLite database at `path`. Otherwise SQLite would apply an old
/// file's journal to a new file of the same name.
pub fn remove_journals(path: &Path) -> std::io::Result<()> {
    let remove = |suffix| atomic::remove_if_present(&atomic::with_suffix(path, suffix));
    ["-journal", "-wal", "-shm"].into_iter().try_for_each(remove)
}

/// Closes the database's idle connections, and renames its file and write-ahead log by adding
/// `suffix` to the name.
pub fn set_aside(path: &Path, database: &Database, suffix: &str) -> Result<()> {
    database.disconnect();
    let aside = atomic::with_suffix(path, suffix);
    remove_journals(&aside)?;
    std::fs::rename(path, &aside).with_context(|| format!("cannot move {}", path.display()))?;
    let _ = std::fs::rename(atomic::with_suffix(path, "-wal"), atomic::with_suffix(&aside, "-wal"));
    Ok(atomic::sync_parent(path)?)
}

/// If `error` says that the file is damaged, adds `.damaged` to the file's name and returns a
/// warning for the operator. Any other error is returned unchanged.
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
        // With SQLite's usual 2 MB, the indexes of a large fleet would be written again and again.
        let fill = |tx: &Tx| tx.script("PRAGMA cache_size = -131072").and_then(|()| fill(tx));
        let filled = Database::file(draft, Journal::Rollback)?.write(fill);
        remove_journals(draft)?;
        filled
    })
}
