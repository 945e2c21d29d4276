//! Reads the stores that releases before schema version 3 wrote, so that they can be converted.
//! Those stores identify a branch by its name, not by an id.

pub mod postgres;
mod sealed;
pub mod sqlite;

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use vsup_host::store::atomic::Durability;
use vsup_host::store::{append, atomic};
use vsup_model::alarm::{AlarmEvent, AlarmState};
use vsup_model::text::fingerprint;
use vsup_model::time::WallTime;
use vsup_policy::alarm_queue::ConsumerKey;

use super::branches::BranchRow;
use super::deliveries::{Correct, Delivery};
use super::members::MemberRow;
use super::sql::{Database, Tx};
use super::{
    audit, backups, branches, deliveries, enrolment, files, fleet, history, ledgers, members,
};
use crate::config::ControllerConfig;
use crate::enrolment::audit::{Audit, AuditEntry};
use crate::enrolment::{BranchId, Enrolment, Member};
use crate::policy::ledger::Past;
use crate::policy::presence::MANY_BRANCHES;
use crate::policy::record::BranchRecord;

/// The whole content of a store that an earlier release wrote, read into memory.
#[derive(Default)]
pub struct Dump {
    /// The fleet id of the PostgreSQL database that the old store was, or was a local copy of.
    /// `None` if the store had nothing to do with PostgreSQL.
    fleet_id: Option<i64>,
    enrolment: Enrolment,
    records: BTreeMap<String, BranchRecord>,
    queues: BTreeMap<ConsumerKey, Vec<AlarmEvent>>,
    history: Vec<(String, Past)>,
    /// The audit log's entries, each paired with the present name of its branch in lower case.
    audit: Vec<(String, Audit)>,
    /// The lines that the earlier release had queued for the alarm log, and may not have written.
    unlogged: Vec<String>,
    is_backup: bool,
}

/// A store found in `state_dir` under an earlier release's file names, converted to the present
/// schema in memory. It is either that release's own store, or a backup that was copied over it.
pub struct Released {
    pub copy: Database,
    pub is_backup: bool,
}

pub fn is_present(config: &ControllerConfig) -> bool {
    sqlite::paths(&config.dirs.state).iter().any(|path| path.exists())
        || !sealed::files(&config.dirs.state).is_empty()
}

pub fn open(config: &ControllerConfig) -> Result<Option<Released>> {
    let state_dir = &config.dirs.state;
    let [first, _] = sqlite::paths(state_dir);
    let has_todays_schema = |tx: &Tx| Ok(super::schema::version(tx)? > 0);
    if first.exists() && Database::memory(Some(&first))?.read(has_todays_schema).unwrap_or(false) {
        return Ok(Some(Released { copy: backups::open(&first, config)?, is_backup: true }));
    }
    let Some(dump) = read(config)? else { return Ok(None) };
    Ok(Some(Released { is_backup: dump.is_backup, copy: dump.into_database(config)? }))
}

/// Opens the earlier release's second store file, for the case that a backup was copied over the
/// first. The second file records which keys and branches were revoked after the backup was made.
pub fn open_overwritten(config: &ControllerConfig) -> Result<Option<Database>> {
    sqlite::read_second(&config.dirs.state).map(|dump| dump.into_database(config)).transpose()
}

/// Finishes an upgrade: writes the earlier release's pending lines to the alarm log, and moves that
/// release's store files from `state_dir` to `backups/before-upgrade`.
pub fn put_away(config: &ControllerConfig) -> Result<()> {
    if !is_present(config) {
        return Ok(());
    }
    let state_dir = &config.dirs.state;
    if let Ok(Some(dump)) = read(config) {
        append::durably_again(&config.dirs.log.join("alarms"), dump.unlogged)?;
    }
    let kept = backups::directory(config).join("before-upgrade");
    atomic::make_dir(&kept, 0o700, Durability::PowerCut)?;
    let [first, second] = sqlite::paths(state_dir);
    // Move the first SQLite file last. It may hold a backup that overrides the other files, and if
    // the move is interrupted, the next start must not find the others without it.
    for path in sealed::files(state_dir).into_iter().chain([second, first]) {
        if let Some(name) = path.file_name().filter(|_| path.exists()) {
            // A file of this name that is already there was saved by the upgrade, and is needed for
            // a downgrade. Do not overwrite it: add `.later` to this file's name.
            let is_taken = kept.join(name).exists();
            std::fs::rename(
                &path,
                atomic::with_suffix(&kept.join(name), if is_taken { ".later" } else { "" }),
            )?;
        }
        files::remove_journals(&path)?;
    }
    Ok(atomic::sync_parent(&state_dir.join("store"))?)
}

fn read(config: &ControllerConfig) -> Result<Option<Dump>> {
    match sqlite::read_best(&config.dirs.state)? {
        None if !sealed::files(&config.dirs.state).is_empty() => {
            sealed::read(&config.dirs.state).map(Some)
        }
        found => Ok(found),
    }
}

impl Dump {
    pub fn into_database(self, config: &ControllerConfig) -> Result<Database> {
        let database = super::empty(fingerprint(config.own.address.to_string()).cast_signed())?;
        database.write(|tx| self.write(tx, config))?;
        Ok(database)
    }

    /// Writes the old store's whole content into the present schema's tables, which must be empty.
    pub fn write(mut self, tx: &Tx, config: &ControllerConfig) -> Result<()> {
        if let Some(fleet_id) = self.fleet_id {
            fleet::set_id(tx, fleet_id)?;
        }
        members::save(tx, &self.members(config))?;
        self.enrolment.give_ids();
        enrolment::put(tx, config, &Enrolment::default(), &self.enrolment)?;
        let queued = std::mem::take(&mut self.queues).into_iter().flat_map(|(consumer, events)| {
            events.into_iter().map(move |event| Delivery {
                consumer: consumer.clone(),
                queued_at: event.time,
                event,
            })
        });
        deliveries::add(tx, queued.collect())?;
        let unenrolled = self.write_records(tx, config)?;
        let id_of = |name: &str| {
            let enrolled = self.enrolment.get(name).map(|branch| branch.id);
            enrolled.or(unenrolled.get(&name.to_lowercase()).copied())
        };
        let lines = self.history.into_iter().filter_map(|(name, line)| Some((id_of(&name)?, line)));
        history::add(tx, lines.collect())?;
        let mut repeats = HashMap::<u64, u64>::new();
        let entries = self.audit.into_iter().map(|(name, audit)| {
            // Old audit entries have no unique key, so derive one from the entry's content. Every
            // copy of the old store then gives the entry the same key, and a merge adds it once.
            let content = fingerprint(serde_json::to_vec(&audit).unwrap_or_default());
            let repeat = repeats.entry(content).and_modify(|count| *count += 1).or_default();
            let branch_id = id_of(&name);
            let orphan_key = branch_id.is_none().then_some(name);
            AuditEntry {
                key: content.wrapping_add(*repeat).cast_signed(),
                branch_id,
                orphan_key,
                audit,
            }
        });
        audit::add(tx, entries.collect())
    }

    /// Returns the rows for the fleet's controllers. An old store that did not use PostgreSQL lists
    /// none, so make a row for this controller, with the consumers that the store has queues for.
    fn members(&self, config: &ControllerConfig) -> Vec<MemberRow> {
        let mut members = self.enrolment.common.members.clone();
        if members.is_empty() {
            let consumers = self.queues.keys().cloned().collect();
            let own = Member {
                controller: config.own.clone(),
                consumers,
                ack_takers: Vec::new(),
                settings: BTreeMap::new(),
            };
            members.insert(config.own.address.to_string(), own);
        }
        let row = |(address, member)| MemberRow {
            address,
            member,
            changed_at: WallTime(0),
            is_retired: false,
        };
        members.into_iter().map(row).collect()
    }

    /// Stores each branch's alarms and last check-in. Branches that a hub relays for, and groups of
    /// silent branches, get new rows. Returns the ids of those rows, by name in lower case.
    fn write_records(
        &mut self,
        tx: &Tx,
        config: &ControllerConfig,
    ) -> Result<HashMap<String, BranchId>> {
        let mut records = HashMap::new();
        let mut rows = Vec::new();
        let mut orphaned = Vec::new();
        for (name, record) in std::mem::take(&mut self.records) {
            let newest = record.newest();
            let hub = newest.and_then(|event| self.enrolment.get(&event.via.as_ref()?.hub));
            let id = if let Some(branch) = self.enrolment.get(&name) {
                branch.id
            } else if hub.is_some() || name.starts_with(MANY_BRANCHES) {
                let mut row = BranchRow::unenrolled(hub.map(|hub| hub.id), &name);
                if let Some(event) = newest {
                    row.chassis_id.clone_from(&event.chassis_id);
                    row.management_ip = event.management_ip;
                    row.labels.clone_from(&event.labels);
                }
                rows.push(row);
                BranchId::of_unenrolled(hub.map(|hub| hub.id), &name)
            } else {
                // This record belongs to no known branch: the branch was revoked while no
                // controller was running to clear its alarms. Collect the alarms, to clear them
                // below.
                orphaned.extend(record.active().map(|latest| latest.event.clone()));
                continue;
            };
            records.insert(id, record);
        }
        let unenrolled = rows.iter().map(|row| (row.name.to_lowercase(), row.id)).collect();
        branches::save(tx, rows)?;
        let ids: Vec<_> = records.keys().copied().collect();
        ledgers::change(tx, config, &ids, |cx, ledger| {
            ledger.record = records.remove(&ledger.subject.id).unwrap_or_default();
            ledger.record.heard_at = ledger.record.last_seen.unwrap_or_default();
            ledger.clear_under_former_name(cx);
            ledger.raise_under_present_name(cx);
        })?;
        orphaned.retain(|event| event.state == AlarmState::Raised);
        let consumers = members::active(tx)?.into_values().flat_map(|member| member.consumers);
        let uncleared = consumers
            .flat_map(|key| orphaned.iter().map(move |event| (key.clone(), event.clone())));
        deliveries::correct(tx, uncleared, Correct::Always)?;
        Ok(unenrolled)
    }
}
