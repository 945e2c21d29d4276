//! The store in `STATE_DIR`, in SQLite.

mod copies;
pub mod replica;
mod rows;
mod terms;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use copies::Copies;
use rows::{ALARMS, AUDIT, BRANCHES, CHASSIS, HISTORY, META, QUEUES, REVOKED};
use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};
use vsup_host::store::atomic::Durability;
use vsup_host::store::{atomic, lock};
use vsup_policy::alarm_queue::{ConsumerKey, Queue};

use super::{
    AUDIT_LENGTH, Alarms, Commit, Cursor, Delta, Edit, HISTORY_LENGTH, Scope, Store, first_release,
};
use crate::config::ControllerConfig;
use crate::enrolment;
use crate::enrolment::Enrolment;
use crate::enrolment::audit::Audit;
use crate::policy::alarm_table::{AlarmTable, Past};

// The rows of `meta`.
const ENROLMENT: &str = "enrolment";
const COMMON: &str = "common";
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

#[derive(PartialEq)]
struct Part {
    summary: Summary,
    enrolment: Enrolment,
    is_whole: bool,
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

    fn needs_migration(&self) -> bool {
        !self.copies.exist() && !first_release::files(&self.config.dirs.state).is_empty()
    }

    /// A new store in memory, with whatever the first release has left.
    fn migrated(&self) -> Result<Connection> {
        let (mut db, directory) = (Connection::open_in_memory()?, &self.config.dirs.state);
        let transaction = db.transaction()?;
        rows::create(&transaction)?;
        let enrolment = first_release::enrolment(directory)?;
        put_enrolment(&transaction, &Edit { before: Enrolment::default(), after: enrolment })?;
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

    /// All of it, where `scope` would not do.
    fn part(&self, db: &Connection, scope: Scope) -> Result<Part> {
        let summary: Summary = META.get(db, ENROLMENT)?.unwrap_or_default();
        let common = META.get(db, COMMON)?.unwrap_or_default();
        let mut enrolment = Enrolment { highest: summary.highest, common, ..Enrolment::default() };
        let fits = summary.fitted_to == pool_of(&self.config)
            && enrolment.unused_addresses(&self.config).next().is_some();
        let (Scope::Only(names, chassis_id), true) = (scope, fits) else {
            return Ok(Part { summary, enrolment: whole_enrolment(db)?, is_whole: true });
        };
        let mut rows = BRANCHES.select(db, &format!("{CHASSIS} = lower(?)"), [chassis_id])?;
        for name in names.iter().copied().chain(summary.renamed.iter().map(String::as_str)) {
            rows.extend(BRANCHES.select(db, "name = ?", [name.to_lowercase()])?);
        }
        enrolment.branches = rows.into_iter().map(|row| (row.name, row.value)).collect();
        Ok(Part { summary, enrolment, is_whole: false })
    }
}

impl Part {
    /// With the warnings about addresses that had to be replaced.
    fn fitted(self, config: &ControllerConfig) -> Result<(Summary, Edit, Vec<String>)> {
        let mut after = self.enrolment.clone();
        let warnings = if self.is_whole { after.fit_pool(config)? } else { Vec::new() };
        Ok((self.summary, Edit { before: self.enrolment, after }, warnings))
    }
}

impl Summary {
    fn note(&mut self, edit: &Edit, fitted_to: String) {
        self.changed.extend(edit.branches().map(|(name, _)| name.clone()));
        if self.changed.len() > MAX_LISTED_CHANGES {
            (self.generation, self.changed) = (fastrand::u64(..), Vec::new());
        }
        (self.highest, self.fitted_to) = (edit.after.highest, fitted_to);
        let renamed = edit.after.branches.iter().filter(|(_, it)| !it.former_names.is_empty());
        self.renamed = renamed.map(|(name, _)| name.clone()).collect();
    }
}

impl Store for Sqlite {
    fn is_absent(&self) -> bool {
        !self.copies.exist() && !self.needs_migration()
    }

    fn change(
        &self,
        who: &str,
        scope: Scope,
        change: &mut dyn FnMut(&mut Enrolment) -> Result<()>,
    ) -> Result<Vec<String>> {
        let _lock = self.lock_to_write()?;
        let (mut summary, mut edit, warnings) =
            self.copies.read(|db| self.part(db, scope))?.fitted(&self.config)?;
        change(&mut edit.after)?;
        if edit.after == edit.before && summary.fitted_to == pool_of(&self.config) {
            return Ok(warnings);
        }
        summary.note(&edit, pool_of(&self.config));
        let entries = edit.audit(who);
        self.copies.write(|db| {
            put_enrolment(db, &edit)?;
            put_audit(db, &entries)?;
            // It is now no copy of a database.
            META.remove(db, "name = ?", [replica::POSITION])?;
            META.put(db, ENROLMENT, 0, &summary)
        })?;
        Ok(warnings)
    }

    fn refresh(&self) -> Result<()> {
        Ok(())
    }

    fn enrolment_since(&self, cursor: Option<Cursor>) -> Result<(Delta, Cursor)> {
        self.read(|db| {
            let Summary { generation, changed, .. } = META.get(db, ENROLMENT)?.unwrap_or_default();
            let unseen = cursor
                .filter(|it| it.generation == generation)
                .and_then(|it| changed.get(it.changes..));
            let branch = |name: &String| Ok((name.clone(), BRANCHES.get(db, name)?));
            let delta = match unseen {
                Some(names) => Delta::Branches(
                    names.iter().map(branch).collect::<Result<_>>()?,
                    META.get(db, COMMON)?.unwrap_or_default(),
                ),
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
        self.copies.write(|db| {
            if self.config.database.is_some() {
                replica::put_outbox(db, commit)?;
            }
            put_commit(db, commit)
        })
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
        common: META.get(db, COMMON)?.unwrap_or_default(),
    })
}

fn pool_of(config: &ControllerConfig) -> String {
    format!("{} {:?}", config.pool, enrolment::reserved(config))
}

fn put_enrolment(db: &Connection, edit: &Edit) -> Result<()> {
    edit.branches().try_for_each(|(name, branch)| BRANCHES.set(db, name, 0, branch))?;
    if edit.before.common != edit.after.common {
        META.put(db, COMMON, 0, &edit.after.common)?;
    }
    for (old, new) in edit.after.renamed_since(&edit.before) {
        HISTORY.remove(db, "name = ?", [&*new.name])?;
        [ALARMS, HISTORY].iter().try_for_each(|table| table.rename(db, &old.name, &new.name))?;
        AUDIT.rename(db, &old.name.to_lowercase(), &new.name.to_lowercase())?;
    }
    edit.revoked().try_for_each(|key| REVOKED.put(db, &format!("{key:016x}"), 0, key))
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
