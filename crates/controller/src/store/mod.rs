//! The controller's database, and the two local files that let the controller serve branches while
//! the database is unavailable.
//!
//! The *database*, SQLite or PostgreSQL, is the one authority. The *cache* is a partial copy,
//! filled only from the database. The *outbox* holds what the controller received while the
//! database was unavailable, until that can be applied to the database.

pub mod arrivals;
pub mod audit;
pub mod backups;
pub mod branches;
mod cache;
pub mod deliveries;
pub mod delta;
pub mod downtimes;
pub mod enrolment;
mod files;
pub mod fleet;
pub mod history;
pub mod incidents;
pub mod joins;
pub mod ledgers;
pub mod lists;
pub mod logins;
pub mod members;
pub mod mutes;
pub mod outbox;
pub mod recordings;
mod recovery;
mod released;
mod salvage;
mod schema;
pub mod scope;
pub mod search;
mod soundness;
pub mod sql;
mod summary;
pub mod tallies;
#[cfg(test)]
pub mod tests;
pub mod tokens;
mod transfer;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::Result;
pub use cache::LostChanges;
use outbox::Outbox;
pub use recovery::Verify;
use sql::{Database, Journal};
use vsup_host::store::locked;

use crate::config::ControllerConfig;
use crate::policy::ledger::Timing;

/// How many entries of the outbox are applied in one transaction.
const REPLAYED_AT_ONCE: usize = 500;

pub struct Store {
    pub config: Arc<ControllerConfig>,
    pub database: Database,
    cache: Database,
    pub outbox: Outbox,
    /// The number of the last outbox entry that was applied to the database but could not be
    /// deleted from the outbox, as on a read-only disk, or else 0. The next replay starts after it.
    replayed: Mutex<i64>,
}

impl Store {
    /// Creates the handles for the database, the cache and the outbox. No file or connection is
    /// opened until it is first used.
    pub fn new(config: Arc<ControllerConfig>) -> Result<Self> {
        let database = match &config.database {
            Some(url) => Database::postgres(url)?,
            None => Database::file(&store_path(&config), Journal::WriteAhead)?,
        };
        Ok(Self {
            database,
            cache: Database::file(&cache_path(&config), Journal::Rollback)?,
            outbox: Outbox::new(&config.dirs.state)?,
            replayed: Mutex::new(0),
            config,
        })
    }

    /// Whether `path` is in the state directory under a name that the store reserves: one of its
    /// present files, or a name that the next start would read as an earlier release's store.
    pub fn owns(&self, path: &Path) -> bool {
        let real = |directory: &Path| directory.canonicalize().ok();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let stems = ["store.", "cache.", "outbox.", "terms.", "enrolment.", "board.", "upstream."];
        path.parent().and_then(real) == real(&self.config.dirs.state)
            && stems.iter().any(|stem| name.starts_with(stem))
    }

    /// Copies the database's latest changes into the cache.
    pub fn fill_cache(&self) -> Result<()> {
        self.cache.write(|cache| self.database.read(|from| cache::update(from, cache)))
    }

    /// Fails if the database's schema is one that this release cannot use, or if the database has
    /// lost the revision `seen`, which the caller read from it earlier.
    pub fn check(&self, tx: &sql::Tx, seen: Option<fleet::Position>) -> Result<()> {
        anyhow::ensure!(schema::version(tx)? >= schema::FIRST_VERSION, LostChanges);
        anyhow::ensure!(seen.map_or(Ok(true), |seen| fleet::has_had(tx, seen))?, LostChanges);
        Ok(())
    }

    /// Recreates any of the store's SQLite files that was deleted while this process had it open,
    /// from the content that the open connection can still read.
    pub fn write_back(&self) -> Result<()> {
        let is_shared = self.config.database.is_some();
        let database = if is_shared { Ok(()) } else { self.database.write_back() };
        let cache = self.cache.write_back();
        let outbox = self.outbox.database.write_back();
        // A damaged file cannot be written back. Once it is closed, it is made anew as a missing
        // one is. The database and the cache each need the other for that.
        let has_database = is_shared || store_path(&self.config).exists();
        let has_cache = cache_path(&self.config).exists();
        let files = [
            (&self.database, database, has_cache),
            (&self.cache, cache, has_database),
            (&self.outbox.database, outbox, true),
        ];
        for (file, outcome, can_be_made_anew) in files {
            match outcome {
                Err(error) if error.is::<sql::Damaged>() && can_be_made_anew => {
                    tracing::warn!("{error:#}");
                    file.disconnect();
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Applies the outbox (what arrived while the database was unavailable) to the database, and
    /// empties the outbox. Returns whether there was any entry to apply.
    pub fn replay(&self) -> Result<bool> {
        let mut replayed = locked(&self.replayed);
        let Some(last) = self.apply_outbox(&self.database, *replayed, Timing::Late)? else {
            return Ok(false);
        };
        *replayed = last;
        match self.outbox.remove_up_to(last) {
            Ok(()) => *replayed = 0,
            Err(error) => tracing::warn!("{error:#}"),
        }
        Ok(true)
    }

    /// Builds the temporary database in memory that the controller uses while the real one is
    /// unavailable. It is this host's copy of the fleet, with the outbox applied. It is discarded
    /// afterwards: changes reach the real database only through the outbox.
    pub fn working_copy(&self) -> Result<Database> {
        let copy = self.local_copy()?;
        self.apply_outbox(&copy, 0, Timing::Fresh)?;
        Ok(copy)
    }

    /// Applies the outbox's entries with a number above `after` to the database `to`. Returns the
    /// number of the last entry applied, or `None` if there was none.
    fn apply_outbox(&self, to: &Database, after: i64, timing: Timing) -> Result<Option<i64>> {
        let mut last = None;
        loop {
            let entries = self.outbox.after(last.unwrap_or(after), REPLAYED_AT_ONCE)?;
            let Some(number) = entries.last().map(|entry| entry.number) else { return Ok(last) };
            let batch: Vec<_> = entries.into_iter().map(|entry| entry.arrival).collect();
            to.write(|tx| arrivals::apply(tx, &self.config, &batch, timing))?;
            last = Some(number);
            // Stop after a batch that is not full, instead of waiting for an empty one. A
            // controller without its database keeps adding entries, so an empty batch may never
            // come.
            if batch.len() < REPLAYED_AT_ONCE {
                return Ok(last);
            }
        }
    }
}

fn store_path(config: &ControllerConfig) -> PathBuf {
    config.dirs.state.join("store.sqlite")
}

fn cache_path(config: &ControllerConfig) -> PathBuf {
    config.dirs.state.join("cache.sqlite")
}

/// Creates a database in memory that has all the tables, but no branches.
pub fn empty(fleet_id: i64) -> Result<Database> {
    let database = Database::memory(None)?;
    database.write(|tx| schema::create(tx).and_then(|()| fleet::create(tx, fleet_id)))?;
    Ok(database)
}
