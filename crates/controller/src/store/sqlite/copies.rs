//! Two databases with the same contents, so that either can mend the other.
//!
//! Each write goes to both, in turn, and counts up their revision. They are opened anew under a lock
//! for each use, so any process may replace a damaged one.

use std::fs::File;
use std::io::Seek;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rusqlite::{Connection, OpenFlags};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use vsup_host::store::atomic::{Draft, Durability};
use vsup_host::store::{atomic, locked};

use super::rows::{FORMAT, META, TABLES, VERSION};

const STAMP: &str = "stamp";

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Stamp {
    /// One that was put in place of a copy wins over the other.
    is_backup: bool,
    revision: u64,
    /// Random. Two stores may well have the same revision.
    last_write: u64,
}

/// The paths, and the files as they were last seen there.
pub struct Copies([PathBuf; 2], Mutex<[Option<File>; 2]>);

#[derive(Debug, thiserror::Error)]
#[error("a later vsup wrote it, in format {0}")]
struct LaterFormat(u32);

impl Copies {
    pub fn new(state_dir: &Path) -> Self {
        Self(
            ["store.a.sqlite", "store.b.sqlite"].map(|name| state_dir.join(name)),
            Mutex::default(),
        )
    }

    pub fn exist(&self) -> bool {
        self.0.iter().any(|path| path.exists())
    }

    /// An open file outlasts its deletion.
    pub fn hold(&self) {
        for (held, path) in locked(&self.1).iter_mut().zip(&self.0) {
            *held = File::open(path).ok().or(held.take());
        }
    }

    pub fn are_deleted(&self) -> bool {
        !self.exist() && locked(&self.1).iter().any(Option::is_some)
    }

    pub fn write_back(&self) -> Result<()> {
        for (held, path) in locked(&self.1).iter().zip(&self.0) {
            let Some(mut held) = held.as_ref() else { continue };
            let draft = Draft::make(atomic::with_suffix(path, ".new"), |draft| {
                let mut file = atomic::create(draft)?;
                held.rewind()?;
                std::io::copy(&mut held, &mut file)?;
                file.sync_all()
            });
            let written = draft.and_then(|draft| draft.commit(path, Durability::PowerCut));
            written.with_context(|| format!("cannot write back {}", path.display()))?;
            tracing::warn!("{} was deleted, and is written back", path.display());
        }
        Ok(())
    }

    /// Makes both from `source`.
    pub fn create(&self, source: &Connection) -> Result<()> {
        META.put(source, STAMP, 0, &Stamp::default())?;
        self.0.iter().try_for_each(|path| copy(source, path, false))
    }

    /// From both, since a damaged page can hide a row without any error.
    pub fn read<T: PartialEq>(&self, work: impl Fn(&Connection) -> Result<T>) -> Result<T> {
        match self.in_step().map(|both| both.map(|db| work(&db))) {
            Ok([Ok(first), Ok(second)]) if first == second => Ok(first),
            _ => work(&self.mend()?),
        }
    }

    pub fn write(&self, work: impl Fn(&Connection) -> Result<()>) -> Result<()> {
        let both = self.in_step().or_else(|_| self.mend().and_then(|_| self.in_step()))?;
        let before = stamp(&both[0])?;
        let stamp = Stamp {
            is_backup: false,
            revision: before.revision + 1,
            last_write: fastrand::u64(..),
        };
        for (mut db, path) in both.into_iter().zip(&self.0) {
            let mut write = || -> Result<()> {
                let transaction = db.transaction()?;
                work(&transaction)?;
                META.put(&transaction, STAMP, 0, &stamp)?;
                Ok(transaction.commit()?)
            };
            if let Err(error) = write() {
                // If damage was the cause, the next try succeeds.
                drop(db);
                let _ = self.mend();
                bail!("cannot write {}: {error}", path.display());
            }
        }
        Ok(())
    }

    /// Reads all of both, and returns the newer sound one. That replaces the other, if they differ
    /// and the disk allows.
    pub fn mend(&self) -> Result<Connection> {
        let [first, second] = self.0.each_ref().map(|path| {
            let verified = open(path).and_then(|db| Ok((verify(&db)?, db)));
            verified.with_context(|| format!("cannot read {}", path.display()))
        });
        let stamps = [&first, &second].map(|it| it.as_ref().ok().map(|(stamp, _)| *stamp));
        let (best, other, path) = match stamps[0] >= stamps[1] {
            true => (first, second, &self.0[1]),
            false => (second, first, &self.0[0]),
        };
        let (_, best) = best?;
        match other {
            Err(error) if error.is::<LaterFormat>() => return Err(error),
            _ if stamps[0] == stamps[1] => {}
            other => match (drop(other), copy(&best, path, false)).1 {
                Ok(()) => tracing::warn!("healed {} from its other copy", path.display()),
                Err(error) => tracing::warn!("cannot heal a damaged copy: {error:#}"),
            },
        }
        Ok(best)
    }

    fn in_step(&self) -> Result<[Connection; 2]> {
        let both = [open(&self.0[0])?, open(&self.0[1])?];
        ensure!(
            stamp(&both[0])? == stamp(&both[1])?,
            "the store's copies differ, and the disk takes no repair"
        );
        Ok(both)
    }
}

/// Replaces `to` atomically.
pub fn copy(source: &Connection, to: &Path, as_backup: bool) -> Result<()> {
    let fill = |new: &Path| -> Result<()> {
        let file = atomic::create(new)?;
        source.execute("VACUUM INTO ?", [new.to_str().context("the path is not UTF-8")?])?;
        if as_backup {
            let db = open(new)?;
            db.pragma_update(None, "journal_mode", "OFF")?;
            META.put(&db, STAMP, 0, &Stamp { is_backup: true, ..stamp(&db)? })?;
            META.put(&db, super::RESTORED, 0, &true)?;
        }
        Ok(file.sync_all()?)
    };
    let written = Draft::make(atomic::with_suffix(to, ".new"), fill).and_then(|draft| {
        // SQLite would apply the old file's journal to the new one.
        atomic::remove_if_present(&atomic::with_suffix(to, "-journal"))?;
        Ok(draft.commit(to, Durability::PowerCut)?)
    });
    written.with_context(|| format!("cannot write {}", to.display()))
}

fn open(path: &Path) -> Result<Connection> {
    let mut db = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    db.execute_batch(
        "PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY",
    )?;
    let version: u32 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
    // A damaged header may show any version, so the rows decide.
    let is_true = version == VERSION || META.get(&db, FORMAT).is_ok_and(|it| it == Some(version));
    ensure!(is_true, "it is cut short or altered");
    ensure!(version <= VERSION, LaterFormat(version));
    if version < VERSION {
        let transaction = db.transaction()?;
        super::rows::create(&transaction)?;
        transaction.commit()?;
    }
    Ok(db)
}

fn stamp(db: &Connection) -> Result<Stamp> {
    META.get(db, STAMP)?.ok_or_else(|| anyhow!("it is cut short or altered"))
}

fn verify(db: &Connection) -> Result<Stamp> {
    let verdict: String = db.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
    ensure!(verdict == "ok", "it is cut short or altered");
    TABLES.iter().try_for_each(|table| table.all::<IgnoredAny>(db).map(drop))?;
    stamp(db)
}
