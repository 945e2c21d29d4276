//! The context of one running operation: its access to the store, and the warnings that it gathers.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use tokio::runtime::Handle;
use vsup_host::sys::clock;

use super::{Actor, Error, ErrorKind, Operations, Role};
use crate::config::ControllerConfig;
use crate::enrolment::Enrolment;
use crate::enrolment::audit::AuditEntry;
use crate::link::{Link, Standing};
use crate::policy::signs::Outcome;
use crate::responder::orphan;
use crate::store;
use crate::store::arrivals::{Arrival, Content};
use crate::store::enrolment::Subset;
use crate::store::lists::Vantage;
use crate::store::outbox::Entry;
use crate::store::sql::{Damaged, Database, Tx};
use crate::store::{Store, Verify, audit, enrolment, members};

/// How long an operation waits for the running controller to switch between the database and its
/// local copy of the data.
const SWITCH_TIMEOUT: Duration = Duration::from_secs(9);

pub struct Call<'a> {
    operations: &'a Operations,
    pub actor: &'a Actor,
    pub warnings: Vec<String>,
}

/// How a stored change affects the branches' keys, which the IKE daemon charon must be told about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keys {
    Unchanged,
    /// No key was withdrawn, but charon may have new keys or names to load. If charon cannot be
    /// updated at once, the operation succeeds with a warning.
    Added,
    /// Keys may have been withdrawn. If charon cannot be updated at once, the operation fails,
    /// because a box with a withdrawn key may still have its tunnel.
    Ended,
}

impl<'a> Call<'a> {
    pub(super) fn new(operations: &'a Operations, actor: &'a Actor) -> Self {
        let refusal = operations.verdict.as_ref().and_then(|verdict| verdict.refusal_as_warning());
        let mut call = Self { operations, actor, warnings: Vec::from_iter(refusal) };
        if call.config().own != call.running_config().own {
            let advice = "the running controller has not loaded the address, id or ports that its \
                          config now has, so it gives branches the old ones; reload it";
            call.warnings.push(advice.into());
        }
        call
    }

    /// The config to use when enrolling branches. For a local command, this is the config file as
    /// it is now, with any refused changes undone. Otherwise, it is the running controller's
    /// config.
    pub fn config(&self) -> &'a ControllerConfig {
        let verdict = self.operations.verdict.as_ref();
        verdict.map_or(self.running_config(), |verdict| &verdict.in_force)
    }

    pub fn running_config(&self) -> &'a ControllerConfig {
        self.operations.running_config()
    }

    pub fn config_path(&self) -> &'a Path {
        &self.operations.config_path
    }

    pub fn store(&self) -> &'a Store {
        &self.operations.store
    }

    pub(crate) fn link(&self) -> Option<&'a Link> {
        self.operations.link.as_ref()
    }

    /// Runs a read-only query on the database, or on this controller's local copy while the
    /// database is unavailable.
    pub fn view<T>(
        &mut self,
        query: impl Fn(&Tx, &Vantage) -> anyhow::Result<T>,
    ) -> Result<T, Error> {
        let interval = self.running_config().check_in;
        let scope = self.actor.scope(Role::Viewer);
        let pulses = self.link().map(|link| link.pulses.clone()).unwrap_or_default();
        let tallies = self.link().map(|link| link.tallies.clone()).unwrap_or_default();
        let vantage = |running| Vantage {
            now: clock::wall(),
            interval,
            running,
            scope: scope.clone(),
            pulses: pulses.clone(),
            tallies: tallies.clone(),
        };
        let Some(link) = self.link() else {
            let query = |tx: &Tx| query(tx, &vantage(members::running(tx)?));
            return match self.source_without_controller()?.read(query) {
                Err(error) if error.is::<Damaged>() => {
                    self.repair().and_then(|store| Ok(store.read(query)?))
                }
                outcome => Ok(outcome?),
            };
        };
        let read = |standing: &Standing| {
            standing.source()?.read(|tx| query(tx, &vantage(standing.running.clone())))
        };
        let standing = await_standing(link, |standing| standing.source().is_ok());
        match read(&standing) {
            Err(error) if standing.has_database() && !error.is::<Error>() => {
                link.report(&error);
                Ok(read(&await_standing(link, |now| now.epoch != standing.epoch))?)
            }
            outcome => Ok(outcome?),
        }
    }

    /// Runs a read-only query for data that the controller's local copy lacks, such as the history.
    pub fn read<T>(&mut self, query: impl Fn(&Tx) -> anyhow::Result<T>) -> Result<T, Error> {
        let store = self.store();
        if store.config.database.is_some() {
            self.connect()?;
            return Ok(store.database.read(query)?);
        }
        // The controller falls back to its local copy when the SQLite file cannot be written. That
        // file may still be readable and has more data than the copy, so try the file first.
        let is_alone = self.link().is_some_and(|link| link.standing.borrow().is_alone());
        let found = is_alone.then(|| store.database.read(&query).ok()).flatten();
        found.map_or_else(|| self.view(|tx, _| query(tx)), Ok)
    }

    /// Runs a transaction that writes to the database. Call [`Self::settle`] afterwards, to pass
    /// the change on to this host's cache and to charon.
    pub fn write<T>(&mut self, work: impl Fn(&Tx) -> anyhow::Result<T>) -> Result<T, Error> {
        self.connect()?;
        match self.store().database.write(&work) {
            Err(error) if error.is::<Damaged>() => Ok(self.repair()?.write(work)?),
            outcome => Ok(outcome?),
        }
    }

    /// Applies `change` to the enrolled branches in one transaction, and then updates this host's
    /// cache and charon. Each difference gets an audit entry, and `change` may return further
    /// entries. Nothing is stored if the change would reach beyond the actor's scope. `claims` are
    /// the names and chassis ids that the change may read or give to a branch.
    pub fn change<T>(
        &mut self,
        subset: Subset,
        claims: &[&str],
        keys: Keys,
        change: impl Fn(&mut Enrolment) -> Result<(T, Vec<AuditEntry>), Error>,
    ) -> Result<T, Error> {
        let config = self.config();
        let actor = self.actor;
        let is_scoped = !actor.scope(Role::Admin).is_whole_fleet();
        let within_scope = |all: &mut Enrolment| {
            let before = is_scoped.then(|| all.clone());
            let outcome = change(all)?;
            before.map_or(Ok(()), |before| actor.require_within_scope(&before, all))?;
            Ok(outcome)
        };
        let (outcome, moved) = self.write(|tx| {
            actor.require_unclaimed(tx, claims.iter().copied())?;
            let ((outcome, entries), moved) =
                enrolment::change(tx, config, &actor.who, subset, within_scope)?;
            audit::add(tx, entries).map(|()| (outcome, moved))
        })?;
        self.warnings.extend(moved.into_iter().filter(|_| !is_scoped));
        self.settle(keys).map(|()| outcome)
    }

    /// Like [`Self::change`], for a change to the known branch `names[0]`. It may give that branch
    /// one of the other `names`, or `chassis_id`.
    pub fn change_branch<T>(
        &mut self,
        (names, chassis_id): (&[&str], Option<&str>),
        keys: Keys,
        change: impl Fn(&mut Enrolment) -> Result<(T, Vec<AuditEntry>), Error>,
    ) -> Result<T, Error> {
        let actor = self.actor;
        if let Some(name) = names.first().filter(|_| !actor.scope(Role::Admin).is_whole_fleet()) {
            self.view(|tx, _| actor.branches_named(tx, name, Role::Admin))?;
        }
        let claims = [names, chassis_id.as_slice()].concat();
        self.change(Subset::Only(names, chassis_id), &claims, keys, change)
    }

    /// Makes a change that was just written to the database take effect on this host, by updating
    /// the cache and, if `keys` calls for it, the IKE daemon charon.
    pub fn settle(&mut self, keys: Keys) -> Result<(), Error> {
        let store = self.store();
        if let Err(error) = store.fill_cache() {
            self.warnings.push(format!("the cache is not up to date: {error:#}"));
        }
        let in_force = match (self.link(), keys) {
            (Some(link), Keys::Unchanged) => {
                Handle::current().block_on(link.log_and_deliver());
                Ok(())
            }
            (Some(link), Keys::Added | Keys::Ended) => Handle::current().block_on(link.catch_up()),
            (None, Keys::Ended) => {
                orphan::withdraw_ended_keys(&store.config, || store.database.read(enrolment::whole))
            }
            (None, Keys::Unchanged | Keys::Added) => Ok(()),
        };
        let Err(error) = in_force else { return Ok(()) };
        let text = format!("stored, but the controller has not taken it on: {error:#}");
        if keys == Keys::Ended {
            let advice =
                "a box whose key has ended may still have its tunnel, so repeat the command";
            return Err(ErrorKind::Unavailable.because(format!("{text}; {advice}")));
        }
        self.warnings.push(text);
        Ok(())
    }

    /// Records the controller settings in the snapshots that this operation has handed out, so that
    /// a later config change that would cut those branches off can be detected.
    pub fn remember_given(&mut self) {
        if let Some(Err(error)) =
            self.operations.verdict.as_ref().map(|verdict| verdict.remember_given())
        {
            self.warnings.push(format!("cannot record what the branches are given: {error:#}"));
        }
    }

    /// Writes an audit entry that is about the whole fleet. If the database cannot be written,
    /// queues the entry in the outbox on this host's disk, and returns the database's error as
    /// `Ok(Some(_))`.
    pub fn audit(&mut self, what: String) -> Result<Option<Error>, Error> {
        let entry = AuditEntry::about_fleet(&self.actor.who, what);
        let Err(error) = self.write(|tx| audit::add(tx, vec![entry.clone()])) else {
            return self.settle(Keys::Unchanged).map(|()| None);
        };
        let entry = Entry::new(Arrival::now(Content::Audit(entry)), &Outcome::default());
        self.store()
            .outbox
            .add(&[entry])
            .with_context(|| format!("{error}; so the audit entry cannot be written"))?;
        Ok(Some(error))
    }

    /// Writes the audit entry for an operation that hands out every key, such as an export. Returns
    /// the store to read the keys from: the database, or the local copy if the database cannot be
    /// written.
    pub fn audited_source(&mut self, what: &str) -> Result<Database, Error> {
        match self.audit(what.into())? {
            Some(error) => self.copy_in_place_of_database(error),
            None => Ok(self.store().database.clone()),
        }
    }

    /// Fails if the config file names a different `database` or different directories from those
    /// that the running controller uses.
    pub fn require_reloaded(&self) -> Result<(), Error> {
        let running = self.running_config();
        if self.config().database == running.database && self.config().dirs == running.dirs {
            return Ok(());
        }
        Err(Error::conflict(
            "the controller runs with another `database` or `state_dir`; reload or restart it first",
        ))
    }

    /// Connects to the database so that it can be written, and repairs it if it is damaged. There
    /// is nothing to do if the running controller already uses the database.
    pub fn connect(&mut self) -> Result<(), Error> {
        self.require_reloaded()?;
        if self
            .link()
            .is_some_and(|link| await_standing(link, |now| now.source().is_ok()).has_database())
        {
            return Ok(());
        }
        match self.store().connect(Verify::WhatIsUsed) {
            Err(error) if error.is::<Damaged>() => self.repair().map(drop)?,
            connected => self.warnings.extend(connected?),
        }
        // Wait for the running controller to reconnect too. It then stores the events that it
        // queued while the database was down, which may include the alarm that this operation is
        // about.
        if let Some(link) = self.link() {
            link.nudge();
            await_standing(link, Standing::has_database);
        }
        Ok(())
    }

    fn repair(&mut self) -> Result<&'a Database, Error> {
        self.warnings.extend(self.store().connect(Verify::Everything)?);
        Ok(&self.store().database)
    }

    /// Returns the store that a command reads when no controller is running: the database, or else
    /// the local copy. If no store exists yet, returns an empty one and creates no files.
    fn source_without_controller(&mut self) -> Result<Database, Error> {
        if self.store().is_absent() {
            return Ok(store::empty(0)?);
        }
        match self.connect() {
            Ok(()) => Ok(self.store().database.clone()),
            Err(error) => self.copy_in_place_of_database(error),
        }
    }

    fn copy_in_place_of_database(&mut self, error: Error) -> Result<Database, Error> {
        let copy = self.store().working_copy().ok();
        let Some(copy) =
            copy.filter(|copy| copy.read(enrolment::is_empty).is_ok_and(|is_empty| !is_empty))
        else {
            return Err(error);
        };
        self.warnings
            .push(format!("this is the enrolment as this controller last had it: {error}"));
        Ok(copy)
    }
}

/// Waits until the controller's `Standing` (its current data source and duties) satisfies
/// `is_wanted`, for at most `SWITCH_TIMEOUT`. Returns the latest `Standing` in either case.
fn await_standing(link: &Link, is_wanted: impl Fn(&Standing) -> bool) -> Standing {
    let mut standing = link.standing.subscribe();
    Handle::current().block_on(async {
        tokio::time::timeout(SWITCH_TIMEOUT, standing.wait_for(is_wanted)).await.is_ok()
    });
    link.standing.borrow().clone()
}
