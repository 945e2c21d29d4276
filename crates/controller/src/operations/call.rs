//! One operation while it runs: its way to the store, and the warnings that it gathers.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use tokio::runtime::Handle;
use vsup_host::sys::clock;

use super::{Actor, Error, ErrorKind, Operations};
use crate::config::ControllerConfig;
use crate::enrolment::Enrolment;
use crate::enrolment::audit::AuditEntry;
use crate::link::{Link, Standing};
use crate::policy::signs::Outcome;
use crate::responder::orphan;
use crate::store;
use crate::store::arrivals::{Arrival, Content};
use crate::store::enrolment::Scope;
use crate::store::lists::Vantage;
use crate::store::outbox::Entry;
use crate::store::sql::{Damaged, Database, Tx};
use crate::store::{Store, Verify, audit, enrolment, members};

/// How long an operation waits for the controller to turn to the database, or from it.
const SWITCH_TIMEOUT: Duration = Duration::from_secs(6);

pub struct Call<'a> {
    operations: &'a Operations,
    pub actor: &'a Actor,
    pub warnings: Vec<String>,
}

/// What a stored change means for charon.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keys {
    Unchanged,
    /// If charon cannot be given the change at once, that is a warning.
    Added,
    /// If charon cannot be given the change at once, the operator must not take it for done.
    Ended,
}

impl<'a> Call<'a> {
    pub(super) fn new(operations: &'a Operations, actor: &'a Actor) -> Self {
        let refusal = operations.verdict.as_ref().and_then(|verdict| verdict.refusal_as_warning());
        Self { operations, actor, warnings: Vec::from_iter(refusal) }
    }

    /// The config by which branches are enrolled.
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

    /// Runs a query on the database, or while that is away on this controller's copy.
    pub fn view<T>(
        &mut self,
        query: impl Fn(&Tx, &Vantage) -> anyhow::Result<T>,
    ) -> Result<T, Error> {
        let interval = self.running_config().check_in;
        let vantage = |running| Vantage { now: clock::wall(), interval, running };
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

    /// Runs a query for what only the database has, such as the history.
    pub fn read<T>(&mut self, query: impl Fn(&Tx) -> anyhow::Result<T>) -> Result<T, Error> {
        let store = self.store();
        if store.config.database.is_some() {
            self.connect()?;
            return Ok(store.database.read(query)?);
        }
        // A SQLite file that takes no writes can still be read.
        let is_alone = self.link().is_some_and(|link| link.standing.borrow().is_alone());
        let found = is_alone.then(|| store.database.read(&query).ok()).flatten();
        found.map_or_else(|| self.view(|tx, _| query(tx)), Ok)
    }

    /// Runs a transaction. Call [`Self::settle`] after it.
    pub fn write<T>(&mut self, work: impl Fn(&Tx) -> anyhow::Result<T>) -> Result<T, Error> {
        self.connect()?;
        match self.store().database.write(&work) {
            Err(error) if error.is::<Damaged>() => Ok(self.repair()?.write(work)?),
            outcome => Ok(outcome?),
        }
    }

    /// Changes the enrolment, with audit entries for all that differs afterwards. `change` may
    /// return further entries.
    pub fn change<T>(
        &mut self,
        scope: Scope,
        keys: Keys,
        change: impl Fn(&mut Enrolment) -> Result<(T, Vec<AuditEntry>), Error>,
    ) -> Result<T, Error> {
        let config = self.config();
        let who = &self.actor.who;
        let (outcome, moved) = self.write(|tx| {
            let ((outcome, entries), moved) =
                enrolment::change(tx, config, who, scope, |all| Ok(change(all)?))?;
            audit::add(tx, entries).map(|()| (outcome, moved))
        })?;
        self.warnings.extend(moved);
        self.settle(keys).map(|()| outcome)
    }

    /// Puts what was just written in force on this host: in the cache, and in charon.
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

    /// Records that snapshots have gone out by the config in force.
    pub fn remember_given(&mut self) {
        if let Some(Err(error)) =
            self.operations.verdict.as_ref().map(|verdict| verdict.remember_given())
        {
            self.warnings.push(format!("cannot record what the branches are given: {error:#}"));
        }
    }

    /// Writes an audit entry about the whole fleet, to the outbox if the database is away. Returns
    /// the database's error in that case.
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

    /// For an operation that hands out every key: writes its audit entry, and returns what to read.
    pub fn audited_source(&mut self, what: &str) -> Result<Database, Error> {
        match self.audit(what.into())? {
            Some(error) => self.copy_in_place_of_database(error),
            None => Ok(self.store().database.clone()),
        }
    }

    /// Fails if the config file names another store than the one that the controller runs on.
    pub fn require_reloaded(&self) -> Result<(), Error> {
        let running = self.running_config();
        if self.config().database == running.database && self.config().dirs == running.dirs {
            return Ok(());
        }
        Err(Error::conflict(
            "the controller runs with another `database` or `state_dir`; reload or restart it first",
        ))
    }

    /// Makes the database fit for a change, unless the running controller already uses it.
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
        // The controller first replays its outbox, which may have the alarm that this operation is about.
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

    /// What a command reads if no controller runs. Where there is no store, this creates none.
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

/// The controller's standing once it is as wanted, or as it is after waiting some seconds for that.
fn await_standing(link: &Link, is_wanted: impl Fn(&Standing) -> bool) -> Standing {
    let mut standing = link.standing.subscribe();
    Handle::current().block_on(async {
        tokio::time::timeout(SWITCH_TIMEOUT, standing.wait_for(is_wanted)).await.is_ok()
    });
    link.standing.borrow().clone()
}
