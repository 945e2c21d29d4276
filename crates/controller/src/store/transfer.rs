//! Merges the content of one store into another, for a restore, a repair or a move into PostgreSQL.
//!
//! A transfer is safe to repeat. It never brings back a branch, key or token that either store has
//! revoked or replaced.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use vsup_host::sys::clock;

use super::audit::AuditRow;
use super::branches::BranchRow;
use super::deliveries::Correct;
use super::logins::LoginRow;
use super::recordings::PieceRow;
use super::sql::Tx;
use super::{audit, branches, deliveries, enrolment, fleet, history, ledgers, members, tokens};
use crate::config::ControllerConfig;
use crate::enrolment::BranchId;

/// Decides which store's name, labels and WANs a branch gets when both stores in a merge have the
/// branch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precedence {
    LaterChange,
    /// The source store wins, because it is a backup that an operator is restoring.
    Backup,
}

/// Merges the store `from` into the store `to`. Returns warnings about the branches on which the
/// two stores differed.
pub fn transfer(
    from: &Tx,
    to: &Tx,
    config: &ControllerConfig,
    precedence: Precedence,
) -> Result<Vec<String>> {
    to.allow_pauses()?;
    let was_empty = enrolment::is_empty(to)?;
    transfer_members(from, to)?;
    tokens::save(to, &tokens::all(from)?)?;
    super::joins::save_keys(to, &super::joins::keys(from)?)?;
    super::mutes::save(to, &super::mutes::all(from)?)?;
    to.insert_new("downtimes", super::downtimes::all(from)?)?;

    let before = enrolment::whole(to)?;
    let mut after = before.clone();
    let mut theirs = enrolment::whole(from)?;
    let left_out = match precedence {
        Precedence::Backup => theirs.take_precedence_over(&before, clock::wall()),
        Precedence::LaterChange => Vec::new(),
    };
    let merged = after.merge(theirs)?;
    let mut warnings = [left_out, merged.warnings, merged.name_clashes].concat();
    warnings.extend(after.place_displaced(config)?);
    // Controllers that share PostgreSQL never move a stored branch's address. So an incoming
    // branch's address must be made to fit the pool now.
    if to.is_postgres() {
        warnings.extend(after.fit_newcomers(config, &before)?);
    }
    enrolment::put(to, config, &before, &after)?;
    to.execute("UPDATE fleet SET fitted_to = ''", ())?;

    // `merged.ids` maps the source's branch ids to the target's. Drop the ids that have no row in
    // the target: earlier releases kept no row for a branch that they revoked.
    let with_row: HashSet<_> = branches::ids(to, "TRUE", ())?.into_iter().collect();
    let mut ids = merged.ids;
    ids.retain(|_, own| with_row.contains(own));
    transfer_unenrolled(from, to, &mut ids)?;
    // Copy the source's queues of undelivered events, except from a backup, whose events have
    // probably been delivered since. If the target was empty, copy even a backup's queues.
    if was_empty || precedence == Precedence::LaterChange {
        let queued = deliveries::all(from)?;
        deliveries::add(to, queued)?;
    }
    transfer_ledgers(from, to, config, &ids, precedence)?;
    transfer_audit(from, to, &ids)?;
    if was_empty {
        audit::continue_sending(from, to)?;
    }
    transfer_logins(from, to, &ids)?;
    let queued =
        deliveries::all(to)?.into_iter().filter(|queued| !crate::config::is_log(&queued.consumer));
    deliveries::correct(
        to,
        queued.map(|queued| (queued.consumer, queued.event)),
        Correct::IfOutdated,
    )?;
    Ok(warnings)
}

fn transfer_members(from: &Tx, to: &Tx) -> Result<()> {
    let own = members::rows(to)?;
    if !own.is_empty() && !fleet::includes(to, fleet::head(from)?.fleet_id)? {
        return Ok(());
    }
    let mut theirs = members::rows(from)?;
    theirs.retain(|row| {
        own.iter().all(|known| known.address != row.address || known.changed_at < row.changed_at)
    });
    members::save(to, &theirs)
}

/// Copies the rows that `to` lacks for branches that a hub relays for, and for groups of silent
/// branches. `ids` maps the ids in `from` to those in `to`, and these rows are added to the map.
fn transfer_unenrolled(from: &Tx, to: &Tx, ids: &mut HashMap<BranchId, BranchId>) -> Result<()> {
    let mut missing = Vec::new();
    for theirs in branches::load(from, &branches::ids(from, "kind <> 'enrolled'", ())?)? {
        let hub_id = theirs.hub_id.and_then(|hub| ids.get(&hub).copied());
        if hub_id.is_none() && theirs.hub_id.is_some() {
            continue;
        }
        let mut row = BranchRow::unenrolled(hub_id, &theirs.name);
        ids.insert(theirs.id, row.id);
        if !branches::ids(to, "id = $1", row.id)?.is_empty() {
            continue;
        }
        let hub = branches::load(to, hub_id.as_slice())?.pop();
        row.revoked_at = theirs.revoked_at.or(hub.and_then(|hub| hub.revoked_at));
        row.chassis_id = theirs.chassis_id;
        row.management_ip = theirs.management_ip;
        row.labels = theirs.labels;
        missing.push(row);
    }
    branches::save(to, missing)
}

fn transfer_ledgers(
    from: &Tx,
    to: &Tx,
    config: &ControllerConfig,
    ids: &HashMap<BranchId, BranchId>,
    precedence: Precedence,
) -> Result<()> {
    let with_status: Vec<BranchId> = from.select("SELECT branch_id FROM statuses", ())?;
    for page in with_status.chunks(ledgers::PAGE) {
        let theirs = ledgers::load(from, page)?.into_iter();
        let mut theirs: HashMap<_, _> =
            theirs.filter_map(|ledger| Some((*ids.get(&ledger.subject.id)?, ledger))).collect();
        let own_ids: Vec<_> = theirs.keys().copied().collect();
        ledgers::change(to, config, &own_ids, |cx, own| {
            if let Some(theirs) = theirs.remove(&own.subject.id) {
                own.catch_up_with(cx, theirs, precedence == Precedence::Backup);
            }
        })?;
    }
    for branch in from.select::<BranchId>("SELECT DISTINCT branch_id FROM history", ())? {
        if let Some(own) = ids.get(&branch) {
            history::add_missing(to, *own, history::of(from, branch)?)?;
        }
    }
    Ok(())
}

fn transfer_logins(from: &Tx, to: &Tx, ids: &HashMap<BranchId, BranchId>) -> Result<()> {
    let map_id = |id: &mut BranchId| ids.get(id).map(|own| *id = *own).is_some();
    from.pages("SELECT * FROM logins", (), |rows| {
        let mut logins: Vec<LoginRow> = rows.parse()?;
        logins.retain_mut(|login| map_id(&mut login.branch_id));
        to.insert_new("logins", logins)
    })?;
    from.pages("SELECT * FROM recordings", (), |rows| {
        let mut pieces: Vec<PieceRow> = rows.parse()?;
        pieces.retain_mut(|piece| map_id(&mut piece.branch_id));
        to.insert_new("recordings", pieces)
    })
}

fn transfer_audit(from: &Tx, to: &Tx, ids: &HashMap<BranchId, BranchId>) -> Result<()> {
    let mut known: Vec<i64> = to.select("SELECT key FROM audit", ())?;
    known.sort_unstable();
    let mut missing = Vec::new();
    from.pages("SELECT * FROM audit ORDER BY id", (), |rows| {
        for AuditRow { mut entry, .. } in rows.parse()? {
            entry.branch_id = entry.branch_id.and_then(|id| ids.get(&id).copied());
            missing.extend(known.binary_search(&entry.key).is_err().then_some(entry));
        }
        Ok(())
    })?;
    audit::add_old(to, missing)
}
