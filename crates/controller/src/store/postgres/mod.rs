//! The store of controllers that share a PostgreSQL database.
//!
//! The enrolment is changed there, and copied into each controller's SQLite store. Alarms go the other
//! way: each is committed to that store, and `fleet/` then shares it. So a rescue needs no database.

mod alarms;
mod connection;
mod enrolment;
mod lines;
mod schema;
mod sessions;
pub mod tls;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
pub use connection::{BATCH, Connection};
use vsup_host::sys::clock;

use super::sqlite::Sqlite;
pub use super::sqlite::replica::Position;
use super::{Alarms, Commit, Cursor, Delta, Edit, Lines, Scope, Store};
use crate::config::ControllerConfig;
use crate::config::database::Database;
use crate::enrolment::Enrolment;
use crate::enrolment::audit::Audit;
use crate::policy::alarm_table::Past;
use crate::policy::sharing::Mirror;

/// A change may take this long between two statements, as a large spreadsheet does.
const LONGEST_CHANGE: Duration = Duration::from_secs(120);

pub struct Postgres {
    config: ControllerConfig,
    pub database: Database,
    pub replica: Sqlite,
}

impl Postgres {
    pub fn new(config: &ControllerConfig) -> Option<Self> {
        Some(Self {
            database: config.database.clone()?,
            replica: Sqlite::new(config),
            config: config.clone(),
        })
    }

    /// Adds all that the SQLite store holds to the database, as an import would. Safe to repeat.
    /// Returns its warnings.
    pub fn migrate(&self, who: &str) -> Result<Vec<String>> {
        self.connected(async |db| {
            let mut table = self.replica.alarms()?.table;
            table
                .branches()
                .keys()
                .cloned()
                .collect::<Vec<_>>()
                .iter()
                .for_each(|it| table.share(it));
            db.put_lines(&self.replica.all_lines()?).await?;
            let warnings = self.put_back(db, who).await?;
            db.begin_sharing().await?;
            let mut revision = 0;
            while let records @ [_, ..] = &*db.records_since(&mut revision).await? {
                records.iter().for_each(|(name, it)| table.merge(name, it.clone(), true));
            }
            for batch in table.take_unshared(clock::wall()).chunks(BATCH) {
                db.put_records(batch).await?;
            }
            for consumer in table.queues().keys() {
                db.put_queue(consumer, &table.queue_changes(consumer, &Mirror::default())).await?;
            }
            db.commit().await.map(|()| warnings)
        })
    }

    /// The database's enrolment. Unlike a refresh, this leaves the local copy as it is.
    pub fn peek(&self) -> Result<Enrolment> {
        self.connected(async |db| {
            db.begin_reading().await?;
            Ok(db.update_since(None).await?.applied_to(Enrolment::default()))
        })
    }

    /// The addresses of those that are connected to the database now.
    pub fn running_controllers(&self) -> Result<Vec<String>> {
        self.connected(async |db| Ok(db.controllers().await?.into_iter().map(|it| it.0).collect()))
    }

    /// It blocks, so the controller's loop must not call it.
    fn connected<T>(&self, work: impl AsyncFnOnce(&Connection) -> Result<T>) -> Result<T> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(async {
            work(&Connection::open(&self.database, LONGEST_CHANGE).await?).await
        });
        // A name lookup may still hang.
        runtime.shutdown_background();
        outcome
    }

    async fn catch_up(&self, db: &Connection) -> Result<()> {
        let ((from, is_empty), head) = (self.replica.position()?, db.head().await?);
        let known = match from {
            Some(from) if from == head => return Ok(()),
            Some(from) if db.has_had(from).await? => Some(from),
            // A failover or a restore has lost changes, which this copy has.
            Some(from) if from.fleet == head.fleet => {
                tracing::warn!("the database lacks changes that it once had; they are put back");
                let warnings =
                    self.put_back(db, "a controller, after the database lost it").await?;
                warnings.iter().for_each(|it| tracing::warn!("{it}"));
                return Ok(());
            }
            _ if is_empty => None,
            _ => bail!(
                "the branches in state_dir are not in this database; run `vsup controller migrate`"
            ),
        };
        db.begin_reading().await?;
        let update = db.update_since(known).await?;
        db.end_reading().await?;
        self.replica.follow(from, update)
    }

    /// Merges the copy into the database, and then replaces it.
    async fn put_back(&self, db: &Connection, who: &str) -> Result<Vec<String>> {
        let (from, own) = (self.replica.position()?.0, self.replica.whole()?);
        db.begin_change().await?;
        let before = db.update_since(None).await?.applied_to(Enrolment::default());
        let mut edit = Edit { after: before.clone(), before };
        // A new database has yet to hear of the other members, and so of their consumers.
        if from.map(|it| it.fleet) != Some(db.head().await?.fleet) {
            for (address, member) in &own.common.members {
                edit.after.common.members.entry(address.clone()).or_insert_with(|| member.clone());
            }
        }
        let warnings =
            [edit.after.merge(own)?.warnings, edit.after.fit_pool(&self.config)?].concat();
        db.put_enrolment(&edit).await?;
        // Into an empty database, the store's own audit log tells all.
        if edit.before.branches().len() > 0 {
            db.put_lines(&Lines { audit: edit.audit(who), ..Lines::default() }).await?;
        }
        let update = db.update_since(None).await?;
        db.commit().await?;
        self.replica.follow(from, update).map(|()| warnings)
    }

    /// With the lines that this controller has yet to send.
    fn read_lines<T>(&self, read: impl AsyncFnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.connected(async |db| {
            db.put_lines(&self.replica.outbox()?.0).await?;
            read(db).await
        })
    }
}

impl Store for Postgres {
    fn is_absent(&self) -> bool {
        self.replica.is_absent()
    }

    fn change(
        &self,
        who: &str,
        scope: Scope,
        change: &mut dyn FnMut(&mut Enrolment) -> Result<()>,
    ) -> Result<Vec<String>> {
        self.connected(async |db| {
            // First without the lock, which a slow disk here must not hold.
            self.catch_up(db).await?;
            db.begin_change().await?;
            let from = self.replica.position()?.0;
            if from != Some(db.head().await?) {
                self.replica.follow(from, db.update_since(from).await?)?;
            }
            let mut edit = self.replica.edit(scope)?;
            change(&mut edit.after)?;
            if edit.after != edit.before {
                db.put_enrolment(&edit).await?;
                db.put_lines(&Lines { audit: edit.audit(who), ..Lines::default() }).await?;
                db.commit()
                    .await
                    .context("the change may or may not be stored; repeat the command")?;
                self.catch_up(db)
                    .await
                    .context("the change is stored, but not yet on this controller")?;
            }
            Ok(Vec::new())
        })
    }

    fn refresh(&self) -> Result<()> {
        self.connected(async |db| self.catch_up(db).await)
    }

    fn enrolment_since(&self, cursor: Option<Cursor>) -> Result<(Delta, Cursor)> {
        self.replica.enrolment_since(cursor)
    }

    fn alarms(&self) -> Result<Alarms> {
        self.replica.alarms()
    }

    fn commit(&self, commit: &Commit) -> Result<()> {
        self.replica.commit(commit)
    }

    fn history(&self, branch: &str) -> Result<Vec<Past>> {
        self.read_lines(async |db| db.history(branch).await)
    }

    fn audit(&self, branch: Option<&str>, count: u64) -> Result<Vec<Audit>> {
        self.read_lines(async |db| db.audit(branch, count).await)
    }

    fn backup(&self, to: &Path) -> Result<()> {
        self.replica.backup(to)
    }
}
