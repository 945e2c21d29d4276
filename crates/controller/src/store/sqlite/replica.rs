//! The store as a copy of a database, from which a controller works while that is down.

use std::net::IpAddr;

use anyhow::{Result, bail};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::rows::{AUDIT, BRANCHES, HISTORY, META, REVOKED};
use super::{COMMON, ENROLMENT, Part, Sqlite, pool_of, put_enrolment, whole_enrolment};
use crate::enrolment::{Branch, Common, Enrolment};
use crate::store::{Commit, Edit, Lines, Scope};

// The rows of `meta`.
pub(super) const POSITION: &str = "position";
/// Lines that the database has yet to get, numbered by their commit's id.
const OUTBOX: &str = "outbox";

/// A change of the enrolment in a database.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Random, and fixed when the database is set up.
    pub fleet: i64,
    pub revision: i64,
    /// Random. After a failover or a restore, another change may have the same revision.
    pub id: i64,
}

/// What a database has had since some position.
pub struct Update {
    pub position: Position,
    /// It is all, and replaces what is here.
    pub is_whole: bool,
    pub branches: Vec<(String, Option<Branch>)>,
    pub revoked: Vec<u64>,
    pub highest: Option<IpAddr>,
    pub common: Common,
}

impl Update {
    pub fn applied_to(self, mut enrolment: Enrolment) -> Enrolment {
        enrolment.branches.retain(|_, _| !self.is_whole);
        for (name, branch) in self.branches {
            match branch {
                Some(branch) => enrolment.branches.insert(name, branch),
                None => enrolment.branches.remove(&name),
            };
        }
        enrolment.revoked.extend(self.revoked);
        Enrolment { highest: self.highest, common: self.common, ..enrolment }
    }
}

impl Sqlite {
    /// Also says whether there is no enrolment that could be lost.
    pub fn position(&self) -> Result<(Option<Position>, bool)> {
        self.read(|db| {
            let is_empty = |table: super::rows::Table| {
                anyhow::Ok(
                    table.select::<serde::de::IgnoredAny>(db, "true LIMIT 1", [])?.is_empty(),
                )
            };
            Ok((META.get(db, POSITION)?, is_empty(BRANCHES)? && is_empty(REVOKED)?))
        })
    }

    /// `from` is the position that `update` was fetched for.
    pub fn follow(&self, from: Option<Position>, update: Update) -> Result<()> {
        let (_lock, to) = (self.lock_to_write()?, update.position);
        let names: Vec<_> = update.branches.iter().map(|(name, _)| name.as_str()).collect();
        let scope = if update.is_whole { Scope::All } else { Scope::Only(&names, None) };
        let (stored, Part { mut summary, enrolment, .. }) = self
            .copies
            .read(|db| Ok((META.get::<Position>(db, POSITION)?, self.part(db, scope)?)))?;
        // Another process has been quicker.
        if stored != from
            && stored.is_some_and(|it| it.fleet == to.fleet && it.revision >= to.revision)
        {
            return Ok(());
        }
        let edit = Edit { after: update.applied_to(enrolment.clone()), before: enrolment };
        let fits = edit.after.branches().all(|it| self.config.pool.contains(&it.management_ip));
        summary.note(&edit, if fits { pool_of(&self.config) } else { String::new() });
        self.copies.write(|db| {
            put_enrolment(db, &edit)?;
            META.put(db, POSITION, 0, &to)?;
            META.put(db, ENROLMENT, 0, &summary)
        })
    }

    /// The branches in `scope`, for a change that goes to the database.
    pub(in crate::store) fn edit(&self, scope: Scope) -> Result<Edit> {
        let (_, edit, misfits) = self.read(|db| self.part(db, scope))?.fitted(&self.config)?;
        // Or two controllers would move the fleet's addresses back and forth.
        if !misfits.is_empty() {
            bail!(
                "{} of the fleet's addresses are outside {}; give every controller the same management.pool, and only widen it",
                misfits.len(),
                self.config.pool
            );
        }
        Ok(edit)
    }

    pub fn whole(&self) -> Result<Enrolment> {
        self.read(whole_enrolment)
    }

    pub fn common(&self) -> Result<Common> {
        Ok(self.read(|db| META.get(db, COMMON))?.unwrap_or_default())
    }

    pub fn all_lines(&self) -> Result<Lines> {
        self.read(|db| {
            let history = HISTORY.select(db, "true ORDER BY name, number", [])?.into_iter();
            let audit = AUDIT.select(db, "true ORDER BY number", [])?.into_iter();
            Ok(Lines {
                history: history.map(|row| (row.name, row.value)).collect(),
                audit: audit.map(|row| row.value).collect(),
            })
        })
    }

    /// The oldest of it, and what to give to [`Sqlite::sent`] once the database has that.
    pub fn outbox(&self) -> Result<(Lines, Vec<u64>)> {
        let rows = self
            .read(|db| META.select::<Lines>(db, "name = ? ORDER BY rowid LIMIT 1000", [OUTBOX]))?;
        let (mut lines, numbers) = (Lines::default(), rows.iter().map(|row| row.number).collect());
        for row in rows {
            lines.history.extend(row.value.history);
            lines.audit.extend(row.value.audit);
        }
        Ok((lines, numbers))
    }

    pub fn sent(&self, numbers: &[u64]) -> Result<()> {
        let _lock = self.lock_to_write()?;
        self.copies
            .write(|db| numbers.iter().try_for_each(|it| META.set(db, OUTBOX, *it, None::<&()>)))
    }
}

pub(super) fn put_outbox(db: &Connection, Commit { id, changes, .. }: &Commit) -> Result<()> {
    let is_kept = |(name, _): &&(String, _)| !matches!(changes.records.get(name), Some(None));
    let history = changes.history.iter().filter(is_kept).cloned().collect();
    let lines = Lines { history, audit: changes.audit.clone() };
    if lines == Lines::default() { Ok(()) } else { META.put(db, OUTBOX, *id, &lines) }
}
