//! What a controller keeps on disk. Commands use it with or without a running controller.

mod first_release;
pub mod postgres;
mod sqlite;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
pub use sqlite::Sqlite;
use vsup_host::sys::clock;

use super::enrolment::audit::Audit;
use super::enrolment::{Branch, Common, Enrolment, audit};
use super::policy::alarm_table::{AlarmTable, Changes, Past};
use crate::config::ControllerConfig;

/// Of each branch. The oldest makes room.
pub const HISTORY_LENGTH: u64 = 200;
/// Of the whole fleet.
pub const AUDIT_LENGTH: u64 = 200_000;

/// Each call blocks, and is atomic. What it has written is on disk when it returns.
pub trait Store: Send + Sync {
    fn is_absent(&self) -> bool;
    /// The branches in `scope` go through `change`, and the audit log gets what `who` has done to them.
    /// Returns warnings about replaced addresses.
    fn change(
        &self,
        who: &str,
        scope: Scope,
        change: &mut dyn FnMut(&mut Enrolment) -> Result<()>,
    ) -> Result<Vec<String>>;
    /// Fetches what other controllers have enrolled. No other reading of the enrolment does.
    fn refresh(&self) -> Result<()>;
    /// As stored, with addresses that may be outside the config's pool.
    fn enrolment_since(&self, cursor: Option<Cursor>) -> Result<(Delta, Cursor)>;
    /// It also verifies the whole store, and mends what it can.
    fn alarms(&self) -> Result<Alarms>;
    /// Safe to repeat.
    fn commit(&self, commit: &Commit) -> Result<()>;
    /// The oldest first.
    fn history(&self, branch: &str) -> Result<Vec<Past>>;
    /// The latest `count`, the oldest first.
    fn audit(&self, branch: Option<&str>, count: u64) -> Result<Vec<Audit>>;
    fn backup(&self, to: &Path) -> Result<()>;
}

pub fn open(config: &ControllerConfig) -> Arc<dyn Store> {
    match postgres::Postgres::new(config) {
        Some(store) => Arc::new(store),
        None => open_local(config),
    }
}

/// With a database, this has only the history and the audit log of this controller.
pub fn open_local(config: &ControllerConfig) -> Arc<dyn Store> {
    Arc::new(Sqlite::new(config))
}

/// The branches that a change must see.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    All,
    /// Those with one of these names, or with this chassis id, and all that were renamed.
    Only(&'a [&'a str], Option<&'a str>),
}

/// How much of the enrolment's changes a reader has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// It changes when a reader must start over.
    generation: u64,
    changes: usize,
}

#[derive(PartialEq)]
pub enum Delta {
    Whole(Enrolment),
    /// By name in lower case. `None` for one that is revoked.
    Branches(Vec<(String, Option<Branch>)>, Common),
}

impl Delta {
    pub fn common(&self) -> &Common {
        match self {
            Self::Whole(enrolment) => &enrolment.common,
            Self::Branches(_, common) => common,
        }
    }
}

#[derive(Default)]
pub struct Alarms {
    pub table: AlarmTable,
    /// Lines that may not be in the alarm log yet. Stored first, so that a crash between the two
    /// writes neither loses nor repeats one.
    pub unlogged: Vec<String>,
    /// It is a backup, put back since the last commit.
    pub is_restored: bool,
}

pub struct Commit {
    /// Random.
    pub id: u64,
    pub changes: Changes,
    pub unlogged: Vec<String>,
}

/// Lines of the history and of the audit log.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Lines {
    history: Vec<(String, Past)>,
    audit: Vec<Audit>,
}

/// An enrolment, or a part of it, before and after a change.
struct Edit {
    before: Enrolment,
    after: Enrolment,
}

impl Edit {
    fn branches(&self) -> impl Iterator<Item = (&String, Option<&Branch>)> {
        let (before, after) = (&self.before.branches, &self.after.branches);
        let gone = before.keys().filter(|name| !after.contains_key(*name));
        let changed = after.iter().filter(|(name, it)| before.get(*name) != Some(it));
        gone.map(|name| (name, None)).chain(changed.map(|(name, branch)| (name, Some(branch))))
    }

    fn revoked(&self) -> impl Iterator<Item = &u64> {
        self.after.revoked.difference(&self.before.revoked)
    }

    fn audit(&self, who: &str) -> Vec<Audit> {
        audit::between(&self.before, &self.after, who, clock::wall())
    }
}

impl dyn Store {
    /// With its addresses as a change would leave them, and the warnings about those.
    pub fn enrolment(&self, config: &ControllerConfig) -> Result<(Enrolment, Vec<String>)> {
        let (Delta::Whole(mut enrolment), _) = self.enrolment_since(None)? else {
            anyhow::bail!("the store gave only a part of the enrolment");
        };
        let warnings = enrolment.fit_pool(config)?;
        Ok((enrolment, warnings))
    }
}
