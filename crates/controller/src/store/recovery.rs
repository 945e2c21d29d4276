//! Makes the database fit for use: creates or migrates it, and restores what it has lost from the
//! cache or a backup.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use vsup_host::store::atomic::Durability;
use vsup_host::store::{atomic, lock};

use super::enrolment::Subset;
use super::released::Released;
use super::sql::{Damaged, Database};
use super::transfer::{Precedence, transfer};
use super::{
    Store, audit, backups, cache, cache_path, enrolment, files, fleet, released, schema, store_path,
};
use crate::enrolment::audit::{AuditEntry, ITSELF, entries_between};

const NOT_MOVED: &str =
    "the branches in state_dir are not in this database; run `vsup controller migrate`";
const NOTHING_LATER: &str = "there was no store here to say what has ended since the backup; \
     repeat each revoke, replace, rotate and token revoke since then";
/// A larger cache is not checked page by page, which would take minutes. The database can fill it
/// anew, and each branch's row has a checksum.
const MOST_CHECKED_BYTES: u64 = 256 << 20;

/// Whether to read every page of the SQLite files in search of damage.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verify {
    Everything,
    WhatIsUsed,
}

/// A copy in memory of a store on this host, such as the cache or an earlier release's files, whose
/// data is to be merged into the database.
struct Source {
    copy: Database,
    precedence: Precedence,
}

impl Store {
    /// Makes the database ready for use: creates, migrates or repairs it as needed, and updates the
    /// cache. Call this before the first use, and again after a failure. Returns warnings.
    pub fn connect(&self, verify: Verify) -> Result<Vec<String>> {
        self.connect_with(verify, None)
    }

    /// Reads the cache and, with SQLite, the database's file in full, and fails if either is
    /// damaged.
    pub fn verify_files(&self) -> Result<()> {
        if self.config.database.is_none() {
            self.examine(&store_path(&self.config), &self.database, Verify::Everything)?;
        }
        // Check a copy of the cache in memory. The check is slow, and a long read of the file
        // itself would block updates to the cache.
        let path = cache_path(&self.config);
        let copy = (path.exists() && !self.has_large_cache())
            .then(|| Database::memory(Some(&path)))
            .transpose()?;
        copy.map_or(Ok(()), |copy| self.examine(&path, &copy, Verify::Everything).map(drop))
    }

    /// Merges a backup into the database, and records in the audit log that `who` restored it.
    /// Returns warnings for the operator.
    pub fn restore(&self, who: &str, backup: &Database) -> Result<Vec<String>> {
        let mut warnings = self.connect_with(Verify::Everything, Some(backup))?;
        warnings.extend(self.database.write(|to| {
            let before = enrolment::whole(to)?;
            self.require_own(backup, to)?;
            let mut warnings =
                backup.read(|from| transfer(from, to, &self.config, Precedence::Backup))?;
            if before.branches.is_empty() && before.revoked.is_empty() {
                warnings.push(NOTHING_LATER.into());
            } else {
                audit::add(to, entries_between(&before, &enrolment::whole(to)?, who))?;
            }
            audit::add(to, vec![AuditEntry::about_fleet(who, "restored a backup".into())])?;
            Ok(warnings)
        })?);
        warnings.extend(self.fit_pool()?);
        Ok(warnings)
    }

    /// Merges this host's SQLite stores into PostgreSQL, and returns warnings. The files stay in
    /// place until a controller or a command next connects, because a running controller that has
    /// not yet been reloaded still uses them.
    pub fn move_in(&self, who: &str) -> Result<Vec<String>> {
        let mut sources = self.sources(true)?;
        sources.extend(self.released_sources()?);
        schema::migrate(&self.database, &self.config)?;
        self.database.write(|to| {
            let mut warnings = Vec::new();
            let mut is_new = false;
            for source in &sources {
                let fleet_id = source.copy.read(fleet::head)?.fleet_id;
                is_new |= !fleet::includes(to, fleet_id)?;
                fleet::note_moved(to, fleet_id)?;
                let moved =
                    source.copy.read(|from| transfer(from, to, &self.config, source.precedence));
                warnings.extend(moved?);
            }
            let what = format!("moved the store of {} into the database", self.config.own.address);
            audit::add(to, Vec::from_iter(is_new.then(|| AuditEntry::about_fleet(who, what))))?;
            Ok(warnings)
        })
    }

    /// Copies into memory the first usable store on this host: the cache, else the SQLite database,
    /// else an earlier release's files. Changes no file, and does not contact PostgreSQL.
    pub fn local_copy(&self) -> Result<Database> {
        let cache = cache_path(&self.config);
        let store = store_path(&self.config);
        let mut failure = None;
        for path in [&cache, &store].into_iter().filter(|path| path.exists()) {
            let copy = Database::memory(Some(path))?;
            let is_trusted = *path == cache && self.has_large_cache();
            let verify =
                |tx: &super::sql::Tx| if is_trusted { Ok(()) } else { backups::verify(tx) };
            let opened = copy
                .read(|tx| verify(tx).and_then(|()| fleet::head(tx)))
                .and_then(|_| schema::migrate(&copy, &self.config))
                .and_then(|()| copy.read(enrolment::is_empty));
            match opened {
                // A failed upgrade leaves an empty store beside the earlier release's files. Skip
                // the empty store, because the branches are in those files.
                Ok(true) if released::is_present(&self.config) => {}
                Ok(_) => return Ok(copy),
                Err(error) => failure = Some(error),
            }
        }
        match released::open(&self.config)? {
            Some(released) => Ok(released.copy),
            None => failure.map_or_else(|| super::empty(0), Err),
        }
    }

    /// Runs a read-only query on what [`Self::local_copy`] would copy. A cache of this release's
    /// version is read in place.
    pub fn read_local<T>(&self, query: impl Fn(&super::sql::Tx) -> Result<T>) -> Result<T> {
        let in_place = self.cache.read(|tx| {
            ensure!(schema::version(tx)? == schema::VERSION && !enrolment::is_empty(tx)?, Damaged);
            query(tx)
        });
        in_place.or_else(|_| self.local_copy()?.read(query))
    }

    fn has_large_cache(&self) -> bool {
        cache_path(&self.config).metadata().is_ok_and(|file| file.len() > MOST_CHECKED_BYTES)
    }

    /// Runs a read-only query on the database, or on this host's local copy if the database is not
    /// ready for use. Creates, migrates and repairs no file.
    pub fn peek<T>(&self, query: impl Fn(&super::sql::Tx) -> Result<T>) -> Result<T> {
        let seen = self.cache.read(fleet::head).ok();
        if !released::is_present(&self.config)
            && let Ok(found) =
                self.database.read(|tx| self.check(tx, seen).and_then(|()| query(tx)))
        {
            return Ok(found);
        }
        self.local_copy()?.read(query)
    }

    /// Whether there is no store at all: no PostgreSQL in the config, and no store file on this
    /// host. A command that only reads can then answer without creating a database.
    pub fn is_absent(&self) -> bool {
        let files = [store_path(&self.config), cache_path(&self.config)];
        self.config.database.is_none()
            && !files.iter().any(|path| path.exists())
            && !released::is_present(&self.config)
    }

    /// Does the work of `connect`. `backup` is a backup that the caller is about to restore. With
    /// one, damaged files are set aside even if no sound copy of the store is left on this host.
    fn connect_with(&self, verify: Verify, backup: Option<&Database>) -> Result<Vec<String>> {
        let state_dir = &self.config.dirs.state;
        if self.config.database.is_some() {
            self.prepare_postgres()?;
        }
        let made = atomic::make_dir(state_dir, 0o700, Durability::PowerCut);
        let _lock = state_dir.exists().then(|| lock::directory(state_dir)).transpose()?;
        self.write_back()?;
        let examine_cache = |verify| self.examine(&cache_path(&self.config), &self.cache, verify);
        let mut cached = examine_cache(verify);
        let mut warnings = Vec::new();
        let mut repaired = None;
        if self.config.database.is_none() {
            made?;
            let stored = self.examine(&store_path(&self.config), &self.database, verify);
            if !matches!(stored, Ok(Some(_))) {
                cached = examine_cache(Verify::Everything);
                let was_damaged = stored.is_err();
                let repair = self.create_sqlite(stored.err(), &cached, backup.is_some())?;
                repaired = repair.map(|repair| (repair, was_damaged));
            }
        }
        let is_cache_current = match &cached {
            Ok(Some(position)) => self.database.read(|tx| fleet::has_had(tx, *position))?,
            Ok(None) | Err(_) => false,
        };
        let gives_back = matches!(cached, Ok(Some(_))) && !is_cache_current;
        warnings.extend(self.take_in(self.sources(gives_back)?)?);
        if let Some((repair, was_damaged)) = repaired {
            warnings.insert(0, format!("{repair}; {}", self.salvage_history(was_damaged)));
        }
        let can_do_without =
            || backup.is_some() || self.database.read(enrolment::is_empty).is_ok_and(|is| !is);
        match self.released_sources() {
            Err(error) if error.is::<Damaged>() && can_do_without() => {
                warnings
                    .push(format!("{error:#}; it is not used, and goes to backups/before-upgrade"));
            }
            sources => warnings.extend(self.take_in(sources?)?),
        }
        warnings.extend(self.fit_pool()?);
        // A cache that takes no update may be damaged, and holds nothing that the database lacks.
        let is_filled = is_cache_current && self.fill_cache().is_ok();
        let filled = if is_filled { Ok(()) } else { self.make_cache() };
        match filled.and_then(|()| self.put_sources_away()) {
            Ok(()) => {}
            Err(error) => warnings.push(format!("the cache is not up to date: {error:#}")),
        }
        Ok(warnings)
    }

    /// Creates or migrates the tables in PostgreSQL. Refuses to create them if this host's local
    /// copy has branches: the database may then be empty only because a dump is about to be
    /// restored into it.
    fn prepare_postgres(&self) -> Result<()> {
        if self.database.read(schema::version)? == 0 {
            ensure!(self.local_copy()?.read(enrolment::is_empty)?, NOT_MOVED);
        }
        schema::migrate(&self.database, &self.config)
    }

    /// Creates the SQLite database's file, either because it is absent or because opening it failed
    /// with `fault`. Returns a warning if this replaces a lost or damaged file.
    fn create_sqlite(
        &self,
        fault: Option<anyhow::Error>,
        cached: &Result<Option<fleet::Position>>,
        has_backup: bool,
    ) -> Result<Option<String>> {
        let path = store_path(&self.config);
        let cached_id = cached.as_ref().ok().copied().flatten().map(|position| position.fleet_id);
        let has_other_copy =
            cached_id.is_some() || has_backup || released::is_present(&self.config);
        let advice = || {
            let latest = backups::daily(&self.config).into_iter().next().unwrap_or("FILE".into());
            format!("no sound copy is left; run `vsup controller restore {}`", latest.display())
        };
        let loss = match (fault, cached) {
            (Some(error), _) if has_other_copy || !error.is::<Damaged>() => {
                Some(files::set_aside_if_damaged(&path, &self.database, error)?)
            }
            (Some(error), _) => bail!("{error:#}; {}", advice()),
            (None, Err(error)) if !has_other_copy => bail!("{error:#}; {}", advice()),
            (None, _) => {
                cached_id.map(|_| format!("{} was gone, and is made anew", path.display()))
            }
        };
        // The cache will restore the branches, but it holds no history. So start the new file from
        // the latest daily backup of the same fleet, if there is one.
        let is_same_fleet = |backup: &Database| {
            backup.read(fleet::head).is_ok_and(|head| Some(head.fleet_id) == cached_id)
        };
        let daily = backups::daily(&self.config).into_iter().filter(|_| cached_id.is_some());
        let daily =
            daily.filter_map(|path| backups::open(&path, &self.config).ok()).find(is_same_fleet);
        files::create(&path, |to| {
            schema::create(to)?;
            match &daily {
                Some(daily) => daily.read(|from| cache::copy_with_history(from, to))?,
                None => fleet::create(to, cached_id.unwrap_or_else(|| fastrand::i64(1..)))?,
            }
            // The backup's delivery queues are outdated, so delete them. Also change the revisions'
            // random numbers. The database then does not know the cache's revision, so the caller
            // merges the cache into it, with the cache's newer queues.
            to.script("DELETE FROM deliveries; UPDATE revisions SET nonce = random()")
        })?;
        Ok(loss)
    }

    /// Takes back what can be read of the file that was set aside, and says what is lost.
    fn salvage_history(&self, was_damaged: bool) -> String {
        let damaged = atomic::with_suffix(&store_path(&self.config), ".damaged");
        match was_damaged.then(|| super::salvage::salvage(&damaged, &self.database)) {
            Some(Ok(0)) => {
                "its history, logins and recordings could all be read, and are kept".into()
            }
            Some(Ok(count)) => {
                format!("the history since the last backup is lost in part, for {count} branches")
            }
            Some(Err(_)) | None => "the history since the last backup is lost".into(),
        }
    }

    /// Opens the SQLite file at `path`, which is the database or the cache, migrates it and checks
    /// it as `verify` says. Returns the file's latest revision, or `None` if there is no file.
    fn examine(
        &self,
        path: &Path,
        database: &Database,
        verify: Verify,
    ) -> Result<Option<fleet::Position>> {
        if !path.exists() {
            return Ok(None);
        }
        let position = database.read(|tx| {
            let position = fleet::head(tx)?;
            if verify == Verify::Everything {
                backups::verify(tx)?;
            }
            Ok(position)
        })?;
        schema::migrate(database, &self.config)?;
        if verify == Verify::Everything {
            database.read(super::soundness::verify)?;
        }
        Ok(Some(position))
    }

    fn sources(&self, with_cache: bool) -> Result<Vec<Source>> {
        let own_store = self.config.database.is_some().then(|| store_path(&self.config));
        let cache = with_cache.then(|| cache_path(&self.config));
        let mut sources = Vec::new();
        for path in own_store.into_iter().chain(cache).filter(|path| path.exists()) {
            let copy = backups::open(&path, &self.config)?;
            sources.push(Source { copy, precedence: Precedence::LaterChange });
        }
        Ok(sources)
    }

    fn released_sources(&self) -> Result<Vec<Source>> {
        let later_change = |copy| Source { copy, precedence: Precedence::LaterChange };
        Ok(match released::open(&self.config)? {
            Some(Released { copy, is_backup: true }) => {
                let overwritten = released::open_overwritten(&self.config)?.map(later_change);
                overwritten
                    .into_iter()
                    .chain([Source { copy, precedence: Precedence::Backup }])
                    .collect()
            }
            found => Vec::from_iter(found.map(|released| later_change(released.copy))),
        })
    }

    fn take_in(&self, sources: Vec<Source>) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for Source { copy, precedence } in sources {
            let fleet_id = copy.read(fleet::head)?.fleet_id;
            if copy.read(enrolment::is_empty)? {
                continue;
            }
            warnings.extend(self.database.write(|to| {
                let belongs = !to.is_postgres() || fleet::includes(to, fleet_id)?;
                ensure!(belongs, NOT_MOVED);
                copy.read(|from| transfer(from, to, &self.config, precedence))
            })?);
            tracing::info!("the database has taken in what it lacked of the copy in state_dir");
        }
        Ok(warnings)
    }

    /// Gives a new management address to each branch whose address is outside the config's pool,
    /// and returns warnings. Does nothing with PostgreSQL, where other controllers share the
    /// addresses.
    fn fit_pool(&self) -> Result<Vec<String>> {
        let config = &self.config;
        if config.database.is_some() || self.database.read(|tx| enrolment::fits(tx, config))? {
            return Ok(Vec::new());
        }
        let fit =
            |tx: &super::sql::Tx| enrolment::change(tx, config, ITSELF, Subset::All, |_| Ok(()));
        Ok(self.database.write(fit)?.1)
    }

    fn make_cache(&self) -> Result<()> {
        let fill = |to: &super::sql::Tx| {
            schema::create(to)?;
            self.database.read(|from| cache::copy(from, to))
        };
        files::create(&cache_path(&self.config), fill)?;
        // An empty write opens a connection to the new cache file. While that stays open, the file
        // can be recreated from it if someone deletes the file.
        self.cache.write(|_| Ok(()))
    }

    /// Renames or moves the old store files whose data has been merged into the database, so that
    /// the next start does not merge them again.
    fn put_sources_away(&self) -> Result<()> {
        let own_store = store_path(&self.config);
        if self.config.database.is_some() && own_store.exists() {
            files::set_aside(&own_store, &Database::memory(None)?, ".moved")?;
        }
        released::put_away(&self.config).context("cannot put the earlier release's store away")
    }

    /// Refuses another fleet's backup, since no command takes its branches and tokens out again.
    fn require_own(&self, backup: &Database, store: &super::sql::Tx) -> Result<()> {
        if fleet::includes(store, backup.read(fleet::head)?.fleet_id)? {
            return Ok(());
        }
        let config = &self.config;
        let own_ids: Vec<_> = config.peers.iter().chain([&config.own]).map(|own| &own.id).collect();
        let members = backup.read(super::members::active)?;
        let mut their_ids = members.values().map(|member| &member.controller.id);
        match their_ids.clone().next() {
            Some(other) if !their_ids.any(|id| own_ids.contains(&id)) => bail!(
                "nothing was restored: this is a backup of the controller {other}, and this \
                 controller's id is {}",
                config.own.id
            ),
            _ => Ok(()),
        }
    }
}
