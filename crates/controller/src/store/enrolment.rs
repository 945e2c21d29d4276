//! Reads and writes the enrolment: the fleet's branches with their keys and addresses. A change is
//! stored together with its consequences, such as audit entries and cleared alarms.

use std::collections::HashMap;
use std::net::IpAddr;

use anyhow::{Result, bail};
use serde::Deserialize;

use super::branches::{BranchRow, Enrolled};
use super::sql::Tx;
use super::{audit, branches, fleet, ledgers, members, schema};
use crate::config::ControllerConfig;
use crate::enrolment::audit::entries_between;
use crate::enrolment::authority::Authority;
use crate::enrolment::{BranchId, Common, Enrolment, plain_identity, reserved};
use crate::policy::ledger::Ledger;

/// How many branches are loaded from the database at a time.
const PAGE: usize = 1000;
const REPLACED: &str = "its box was replaced";

/// Which branches must be loaded from the database to make a change to the enrolment.
#[derive(Clone, Copy)]
pub enum Subset<'a> {
    All,
    /// Load only the branches that have one of these names or this chassis id, and the branches
    /// that hold an address or identity which a branch with one of these names could be given.
    Only(&'a [&'a str], Option<&'a str>),
}

#[derive(Deserialize)]
struct FleetRow {
    highest_address: Option<IpAddr>,
    fitted_to: String,
    authority: Option<Authority>,
}

pub fn common(tx: &Tx) -> Result<Common> {
    Ok(Common {
        authority: fleet_row(tx)?.authority,
        members: members::active(tx)?,
        join_keys: super::joins::identities(tx)?,
    })
}

pub fn is_empty(tx: &Tx) -> Result<bool> {
    let any = "SELECT id FROM branches UNION ALL SELECT fingerprint FROM ended UNION ALL SELECT used FROM join_keys LIMIT 1";
    Ok(tx.first::<i64>(any, ())?.is_none())
}

pub fn whole(tx: &Tx) -> Result<Enrolment> {
    let mut enrolment = part(tx, &branches::ids(tx, "kind = 'enrolled'", ())?)?;
    let ended: Vec<i64> = tx.select("SELECT fingerprint FROM ended", ())?;
    enrolment.revoked = ended.into_iter().map(i64::cast_unsigned).collect();
    Ok(enrolment)
}

/// Like [`whole`], but returns an empty enrolment if the database has no tables yet, and a clear
/// error if it still has an earlier release's tables.
pub fn whole_if_any(tx: &Tx) -> Result<Enrolment> {
    match schema::version(tx)? {
        0 => Ok(Enrolment::default()),
        schema::FIRST_VERSION.. => whole(tx),
        _ => bail!("the database has yet to be upgraded"),
    }
}

/// Runs `change` on the branches in `subset`, and stores the result with audit entries that name
/// `who` as the actor. Returns the result of `change`, and a warning for each branch that got a new
/// address because its old one did not fit the configured pool.
pub fn change<T>(
    tx: &Tx,
    config: &ControllerConfig,
    who: &str,
    subset: Subset,
    change: impl FnOnce(&mut Enrolment) -> Result<T>,
) -> Result<(T, Vec<String>)> {
    let (before, mut after, warnings) = fitted(tx, config, subset)?;
    let outcome = change(&mut after)?;
    put(tx, config, &before, &after)?;
    audit::add(tx, entries_between(&before, &after, who))?;
    tx.execute("UPDATE fleet SET fitted_to = $1 WHERE fitted_to <> $1", pool_of(config))?;
    Ok((outcome, warnings))
}

/// Loads the branches in `subset`, or all branches if addresses may have to move. Returns the
/// branches as stored, a copy in which every address fits the config's pool of management
/// addresses, and a warning for each address that differs between the two.
pub fn fitted(
    tx: &Tx,
    config: &ControllerConfig,
    subset: Subset,
) -> Result<(Enrolment, Enrolment, Vec<String>)> {
    if let Subset::Only(names, chassis_id) = subset
        && fits(tx, config)?
    {
        let stored = part(tx, &ids_in_subset(tx, config, names, chassis_id)?)?;
        if stored.unused_addresses(config).next().is_some() {
            return Ok((stored.clone(), stored, Vec::new()));
        }
    }
    tx.allow_pauses()?;
    let stored = whole(tx)?;
    let mut fitted = stored.clone();
    let warnings = fitted.fit_pool(config)?;
    // Controllers that share PostgreSQL never move a branch's address. If two of them had different
    // pools, each would keep moving the addresses into its own pool.
    if config.database.is_some() && !warnings.is_empty() {
        bail!(
            "{} of the fleet's addresses are outside {}; give every controller the same \
             management.pool, and only widen it",
            warnings.len(),
            config.pool
        );
    }
    Ok((stored, fitted, warnings))
}

/// Whether the branches' management addresses were last checked against the pool that the config
/// has now, so that they are all known to fit it.
pub fn fits(tx: &Tx, config: &ControllerConfig) -> Result<bool> {
    Ok(fleet_row(tx)?.fitted_to == pool_of(config))
}

/// Stores what differs between the enrolments `before` and `after`. Then clears the alarms of each
/// branch that was revoked or whose appliance was replaced. The alarms of a renamed branch are
/// cleared under its old name, and raised under its new one.
pub fn put(
    tx: &Tx,
    config: &ControllerConfig,
    before: &Enrolment,
    after: &Enrolment,
) -> Result<()> {
    if before == after {
        return Ok(());
    }
    let revision = fleet::revision(tx)?;
    let fleet = (after.highest, &after.common.authority);
    tx.execute("UPDATE fleet SET highest_address = $1, authority = $2", fleet)?;
    let ended = after.revoked.difference(&before.revoked).map(|key| (key.cast_signed(), revision));
    tx.execute_each("INSERT INTO ended VALUES ($1, $2) ON CONFLICT DO NOTHING", ended)?;

    let earlier: HashMap<_, _> = before.branches().map(|branch| (branch.id, branch)).collect();
    let changed = || after.branches().filter(|branch| earlier.get(&branch.id) != Some(branch));
    let revoked = || {
        let all = after.revoked_branches.values();
        all.filter(|branch| before.revoked_branches.get(&branch.id) != Some(branch))
    };
    branches::save(tx, changed().map(BranchRow::from).chain(revoked().map(Into::into)).collect())?;

    let mut departed: Vec<_> = revoked().map(|branch| (branch.id, "it was revoked")).collect();
    let mut renamed = Vec::new();
    for branch in changed() {
        match earlier.get(&branch.id) {
            Some(old) if old.replaced_at == branch.replaced_at => {
                renamed.extend((old.name != branch.name).then_some(branch.id));
            }
            None if !before.revoked_branches.contains_key(&branch.id) => {}
            Some(_) | None => departed.push((branch.id, REPLACED)),
        }
    }
    departed.extend(displace_relayed(tx, revision)?);
    let reasons: HashMap<_, _> = departed.into_iter().collect();
    let ids: Vec<_> = reasons.keys().copied().chain(renamed.iter().copied()).collect();
    // One branch may have taken over another's name. So queue all the clears before any raise, or
    // one branch's clear could cancel the alarm just raised for the other under that name.
    ledgers::change(tx, config, &ids, |cx, ledger: &mut Ledger| {
        match reasons.get(&ledger.subject.id) {
            Some(&REPLACED) if config.check_in.is_some() => ledger.await_new_box(cx, REPLACED),
            Some(why) => ledger.forget_box(cx, why),
            None => ledger.clear_under_former_name(cx),
        }
    })?;
    ledgers::change(tx, config, &renamed, |cx, ledger| ledger.raise_under_present_name(cx))?;
    Ok(())
}

/// Marks as revoked each branch that a hub relays for, if the change with this `revision` revoked
/// its hub or enrolled a branch of the same name. Returns their ids, each with the reason.
fn displace_relayed(tx: &Tx, revision: i64) -> Result<Vec<(BranchId, &'static str)>> {
    let relayed_where = |relation: &str| -> Result<Vec<BranchId>> {
        let select = format!(
            "SELECT relayed.id FROM branches changed CROSS JOIN branches relayed
             WHERE changed.revision = $1 AND {relation}
             AND relayed.kind = 'relayed' AND relayed.revoked_at IS NULL"
        );
        tx.select(&select, revision)
    };
    let orphans = relayed_where("changed.revoked_at IS NOT NULL AND relayed.hub_id = changed.id")?;
    let namesakes =
        relayed_where("changed.secret IS NOT NULL AND relayed.name_key = changed.name_key")?;
    let mut rows = branches::load(tx, &[&orphans[..], &namesakes].concat())?;
    for row in &mut rows {
        row.revoked_at = Some(vsup_host::sys::clock::wall());
    }
    branches::save(tx, rows)?;
    let orphans = orphans.into_iter().map(|id| (id, "it was revoked"));
    Ok(orphans.chain(namesakes.into_iter().map(|id| (id, "its name was enrolled"))).collect())
}

fn ids_in_subset(
    tx: &Tx,
    config: &ControllerConfig,
    names: &[&str],
    chassis_id: Option<&str>,
) -> Result<Vec<BranchId>> {
    let mut ids = branches::ids(tx, "chassis_key = $1", [chassis_id.map(str::to_lowercase)])?;
    for name in names {
        let same_address = "secret IS NOT NULL
            AND address_key IN (SELECT address_key FROM branches WHERE name_key = $1)";
        let same_identity = "identity = $1 OR id IN (SELECT branch_id FROM old_keys WHERE id = $1)";
        ids.extend(branches::named(tx, name)?);
        ids.extend(branches::ids(tx, same_address, name.to_lowercase())?);
        ids.extend(branches::ids(tx, same_identity, plain_identity(config, name))?);
    }
    ids.sort();
    ids.dedup();
    Ok(ids)
}

fn part(tx: &Tx, ids: &[BranchId]) -> Result<Enrolment> {
    let highest = fleet_row(tx)?.highest_address;
    let mut enrolment = Enrolment { highest, common: common(tx)?, ..Enrolment::default() };
    for branch in load(tx, ids)? {
        match branch {
            Enrolled::Live(branch) => enrolment.insert(branch),
            Enrolled::Revoked(branch) => drop(enrolment.revoked_branches.insert(branch.id, branch)),
        }
    }
    Ok(enrolment)
}

fn load(tx: &Tx, ids: &[BranchId]) -> Result<Vec<Enrolled>> {
    let mut all = Vec::with_capacity(ids.len());
    for page in ids.chunks(PAGE) {
        for row in branches::load(tx, page)?.into_iter().filter(|row| row.kind.is_enrolled()) {
            all.push(row.into_enrolled()?);
        }
    }
    Ok(all)
}

fn fleet_row(tx: &Tx) -> Result<FleetRow> {
    tx.one("SELECT highest_address, fitted_to, authority FROM fleet", ())
}

fn pool_of(config: &ControllerConfig) -> String {
    format!("{} {:?}", config.pool, reserved(config))
}
