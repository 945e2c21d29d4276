//! The store in `STATE_DIR`, in SQLite.

mod copies;
mod rows;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};

use super::{
    AUDIT_LENGTH, Alarms, Commit, Cursor, Delta, HISTORY_LENGTH, Scope, Store, first_release,
};
use crate::alarm::queue::{ConsumerKey, Queue};
use crate::config::controller::ControllerConfig;
use crate::controller::enrolment::audit::{self, Audit};
use crate::controller::enrolment::{self, Branch, Enrolment};
use crate::controller::policy::alarm_table::{AlarmTable, Past};
use crate::store::atomic::{self, Durability};
use crate::store::lock;
use crate::sys::clock;
use copies::Copies;
use rows::{ALARMS, AUDIT, BRANCHES, CHASSIS, HISTORY, META, QUEUES, REVOKED};

// The rows of `meta`.
const ENROLMENT: &str = "enrolment";
const COMMIT: &str = "commit";
const RESTORED: &str = "restored";
/// After more changes, a running controller reads the whole enrolment anew.
const MAX_LISTED_CHANGES: usize = 4096;

pub struct Sqlite {
    config: ControllerConfig,
    copies: Copies,
}

/// When it ends, the store holds the files that the work under it has left.
struct Locked<'a> {
    copies: &'a Copies,
    _lock: Option<File>,
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.copies.hold();
    }
}

/// What the enrolment has beside its branches and revocations.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Summary {
    highest: Option<IpAddr>,
    /// The pool and the reserved addresses that all branches are known to fit.
    fitted_to: String,
    generation: u64,
    /// The branches that have changed in this generation, in order.
    changed: Vec<String>,
    /// Those that keep the identity of a former name.
    #[serde(default)]
    renamed: BTreeSet<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct LastCommit {
    id: u64,
    consumers: Vec<ConsumerKey>,
    unlogged: Vec<String>,
}

impl Sqlite {
    pub fn new(config: &ControllerConfig) -> Self {
        Self { copies: Copies::new(&config.dirs.state), config: config.clone() }
    }

    fn lock(&self) -> Result<Locked<'_>> {
        let directory = &self.config.dirs.state;
        if self.copies.are_deleted() {
            atomic::make_dir(directory, 0o700, Durability::PowerCut)?;
        }
        let lock = directory.exists().then(|| lock::directory(directory)).transpose()?;
        if self.copies.are_deleted() {
            self.copies.write_back()?;
        }
        Ok(Locked { copies: &self.copies, _lock: lock })
    }

    /// Creates nothing.
    fn read<T: PartialEq>(&self, work: impl Fn(&Connection) -> Result<T>) -> Result<T> {
        let _lock = self.lock()?;
        if self.copies.exist() { self.copies.read(work) } else { work(&self.migrated()?) }
    }

    /// Under the lock.
    fn verified(&self) -> Result<Connection> {
        if self.copies.exist() { self.copies.mend() } else { self.migrated() }
    }

    fn lock_to_write(&self) -> Result<Locked<'_>> {
        let directory = &self.config.dirs.state;
        atomic::make_dir(directory, 0o700, Durability::PowerCut)?;
        let lock = self.lock()?;
        if !self.copies.exist() {
            self.copies.create(&self.migrated()?)?;
            first_release::files(directory)
                .iter()
                .try_for_each(|it| atomic::remove_if_present(it))?;
        }
        Ok(lock)
    }

    /// A new store in memory, with whatever the first release has left.
    fn migrated(&self) -> Result<Connection> {
        let (mut db, directory) = (Connection::open_in_memory()?, &self.config.dirs.state);
        let transaction = db.transaction()?;
        rows::create(&transaction)?;
        let enrolment = first_release::enrolment(directory)?;
        put_enrolment(&transaction, &Enrolment::default(), &enrolment)?;
        META.put(
            &transaction,
            ENROLMENT,
            0,
            &Summary { generation: fastrand::u64(..), ..Summary::default() },
        )?;
        put_commit(&transaction, &first_release::alarms(directory))?;
        transaction.commit()?;
        Ok(db)
    }
}

impl Store for Sqlite {
    fn is_absent(&self) -> bool {
        !self.copies.exist() && !self.needs_migration()
    }

    fn needs_migration(&self) -> bool {
        !self.copies.exist() && !first_release::files(&self.config.dirs.state).is_empty()
    }

    fn change(
        &self,
        who: &str,
        scope: Scope,
        change: &mut dyn FnMut(&mut Enrolment) -> Result<()>,
    ) -> Result<Vec<String>> {
        let (_lock, config) = (self.lock_to_write()?, &self.config);
        let pool = format!("{} {:?}", config.pool, enrolment::reserved(config));
        let (mut summary, before, is_whole) = self.copies.read(|db| {
            let summary: Summary = META.get(db, ENROLMENT)?.unwrap_or_default();
            let mut part = Enrolment { highest: summary.highest, ..Enrolment::default() };
            let fits = summary.fitted_to == pool && part.unused_addresses(config).next().is_some();
            let (Scope::Only(names, chassis_id), true) = (scope, fits) else {
                return Ok((summary, whole_enrolment(db)?, true));
            };
            let mut rows = BRANCHES.select(db, &format!("{CHASSIS} = lower(?)"), [chassis_id])?;
            for name in names.iter().copied().chain(summary.renamed.iter().map(String::as_str)) {
                rows.extend(BRANCHES.select(db, "name = ?", [name.to_lowercase()])?);
            }
            part.branches = rows.into_iter().map(|row| (row.name, row.value)).collect();
            Ok((summary, part, false))
        })?;
        let mut after = before.clone();
        let warnings = if is_whole { after.fit_pool(config)? } else { Vec::new() };
        change(&mut after)?;
        if after == before && summary.fitted_to == pool {
            return Ok(warnings);
        }
        summary.changed.extend(differences(&before, &after).map(|(name, _)| name.clone()));
        if summary.changed.len() > MAX_LISTED_CHANGES {
            (summary.generation, summary.changed) = (fastrand::u64(..), Vec::new());
        }
        (summary.highest, summary.fitted_to) = (after.highest, pool);
        let renamed = after.branches.iter().filter(|(_, it)| !it.former_names.is_empty());
        summary.renamed = renamed.map(|(name, _)| name.clone()).collect();
        let entries = audit::between(&before, &after, who, clock::wall());
        self.copies.write(|db| {
            put_enrolment(db, &before, &after)?;
            put_audit(db, &entries)?;
            META.put(db, ENROLMENT, 0, &summary)
        })?;
        Ok(warnings)
    }

    fn enrolment_since(&self, cursor: Option<Cursor>) -> Result<(Delta, Cursor)> {
        self.read(|db| {
            let Summary { generation, changed, .. } = META.get(db, ENROLMENT)?.unwrap_or_default();
            let unseen = cursor
                .filter(|it| it.generation == generation)
                .and_then(|it| changed.get(it.changes..));
            let branch = |name: &String| Ok((name.clone(), BRANCHES.get(db, name)?));
            let delta = match unseen {
                Some(names) => Delta::Branches(names.iter().map(branch).collect::<Result<_>>()?),
                None => Delta::Whole(whole_enrolment(db)?),
            };
            Ok((delta, Cursor { generation, changes: changed.len() }))
        })
    }

    fn alarms(&self) -> Result<Alarms> {
        let _lock = self.lock()?;
        let db = &self.verified()?;
        let LastCommit { consumers, unlogged, .. } = META.get(db, COMMIT)?.unwrap_or_default();
        let mut queues = BTreeMap::new();
        for key in consumers {
            let rows = QUEUES.select(db, "name = ?", [&key.0])?.into_iter();
            queues.insert(key, Queue::tracked(rows.map(|row| (row.number, row.value)).collect()));
        }
        let records = ALARMS.all(db)?.into_iter().map(|row| (row.name, row.value)).collect();
        let is_restored = META.get(db, RESTORED)?.unwrap_or_default();
        Ok(Alarms { table: AlarmTable::new(records, queues), unlogged, is_restored })
    }

    fn commit(&self, commit: &Commit) -> Result<()> {
        let _lock = self.lock_to_write()?;
        self.copies.write(|db| put_commit(db, commit))
    }

    fn history(&self, branch: &str) -> Result<Vec<Past>> {
        self.read(|db| {
            let rows = HISTORY.select(db, "name = ? ORDER BY number", [branch])?;
            Ok(rows.into_iter().map(|row| row.value).collect())
        })
    }

    fn audit(&self, branch: Option<&str>, count: u64) -> Result<Vec<Audit>> {
        let order = format!("ORDER BY number DESC LIMIT {}", count.min(AUDIT_LENGTH));
        self.read(|db| {
            let rows = match branch {
                Some(name) => AUDIT.select(db, &format!("name = ? {order}"), [name.to_lowercase()]),
                None => AUDIT.select(db, &format!("true {order}"), []),
            };
            Ok(rows?.into_iter().rev().map(|row| row.value).collect())
        })
    }

    fn backup(&self, to: &Path) -> Result<()> {
        let _lock = self.lock()?;
        copies::copy(&self.verified()?, to, true)
    }
}

fn whole_enrolment(db: &Connection) -> Result<Enrolment> {
    Ok(Enrolment {
        branches: BRANCHES.all(db)?.into_iter().map(|row| (row.name, row.value)).collect(),
        revoked: REVOKED.all(db)?.into_iter().map(|row| row.value).collect(),
        highest: META.get::<Summary>(db, ENROLMENT)?.and_then(|it| it.highest),
    })
}

fn differences<'a>(
    before: &'a Enrolment,
    after: &'a Enrolment,
) -> impl Iterator<Item = (&'a String, Option<&'a Branch>)> {
    let gone = before.branches.keys().filter(|name| !after.branches.contains_key(*name));
    let changed = after.branches.iter().filter(|(name, it)| before.branches.get(*name) != Some(it));
    gone.map(|name| (name, None)).chain(changed.map(|(name, branch)| (name, Some(branch))))
}

fn put_enrolment(db: &Connection, before: &Enrolment, after: &Enrolment) -> Result<()> {
    differences(before, after).try_for_each(|(name, branch)| BRANCHES.set(db, name, 0, branch))?;
    for (old, new) in after.renamed_since(before) {
        HISTORY.remove(db, "name = ?", [&*new.name])?;
        [ALARMS, HISTORY].iter().try_for_each(|table| table.rename(db, &old.name, &new.name))?;
        AUDIT.rename(db, &old.name.to_lowercase(), &new.name.to_lowercase())?;
    }
    let mut revoked = after.revoked.difference(&before.revoked);
    revoked.try_for_each(|key| REVOKED.put(db, &format!("{key:016x}"), 0, key))
}

fn put_audit(db: &Connection, entries: &[Audit]) -> Result<()> {
    let last = AUDIT.select::<Audit>(db, "true ORDER BY number DESC LIMIT 1", [])?.pop();
    let first = last.map_or(0, |row| row.number + 1);
    for (entry, number) in entries.iter().zip(first..) {
        AUDIT.put(db, &entry.branch.to_lowercase(), number, entry)?;
    }
    let oldest = (first + entries.len() as u64).saturating_sub(AUDIT_LENGTH);
    AUDIT.remove(db, "number < ?", [oldest.cast_signed()])
}

fn put_commit(db: &Connection, Commit { id, changes, unlogged }: &Commit) -> Result<()> {
    let last: LastCommit = META.get(db, COMMIT)?.unwrap_or_default();
    if last.id == *id {
        return Ok(());
    }
    if !changes.audit.is_empty() {
        put_audit(db, &changes.audit)?;
    }
    for (branch, past) in &changes.history {
        let number = HISTORY.next_number(db, branch)?;
        HISTORY.put(db, branch, number, past)?;
        let oldest = (number + 1).saturating_sub(HISTORY_LENGTH).cast_signed();
        HISTORY.remove(db, "name = ? AND number < ?", params![branch, oldest])?;
    }
    for (branch, record) in &changes.records {
        ALARMS.set(db, branch, 0, record.as_ref())?;
        if record.is_none() {
            HISTORY.remove(db, "name = ?", [branch])?;
        }
    }
    for gone in last.consumers.iter().filter(|key| !changes.queues.contains_key(key)) {
        QUEUES.remove(db, "name = ?", [&gone.0])?;
    }
    for (key, places) in &changes.queues {
        places
            .iter()
            .try_for_each(|(place, event)| QUEUES.set(db, &key.0, *place, event.as_ref()))?;
    }
    META.remove(db, "name = ?", [RESTORED])?;
    let consumers = changes.queues.keys().cloned().collect();
    META.put(db, COMMIT, 0, &LastCommit { id: *id, consumers, unlogged: unlogged.clone() })
}

#[cfg(test)]
mod tests;
