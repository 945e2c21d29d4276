//! The fleet's *members*, which are the controllers that use the database, and the tunnels that
//! each member has open.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use vsup_host::sys::clock;
use vsup_model::config::snapshot_rules::MAX_ENTRIES;
use vsup_model::route::Carrier;
use vsup_model::time::WallTime;

use super::branches::BranchRow;
use super::sql::{Tx, lock_key};
use super::{audit, branches, deliveries, fleet};
use crate::config::ControllerConfig;
use crate::enrolment::audit::{AuditEntry, ITSELF};
use crate::enrolment::{BranchId, Member};
use crate::policy::agreement;

/// The settings that decide who gets in, each with its name in the audit log.
const AUDITED_SETTINGS: [(&str, &str); 4] = [
    ("login.keys", "login keys"),
    ("login.operators", "`login.operators`"),
    ("login.record", "`login.record`"),
    ("operators.roles", "roles"),
];

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct MemberRow {
    pub address: String,
    #[serde(flatten)]
    pub member: Member,
    pub changed_at: WallTime,
    pub is_retired: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tunnel {
    pub branch_id: BranchId,
    /// The address of the controller that has the tunnel.
    pub member: String,
    pub since: WallTime,
    pub carrier: Option<Carrier>,
    /// Where the tunnel comes from: the branch's own address, or that of its NAT or proxy.
    pub address: Option<IpAddr>,
}

/// The tunnels that have opened and closed at one controller since it last stored its tunnels.
#[derive(Clone, Default)]
pub struct TunnelChanges {
    /// Whether `opened` lists all of the controller's tunnels, so that any other tunnel stored for
    /// this controller must be deleted.
    pub is_whole: bool,
    pub opened: Vec<Tunnel>,
    pub closed: Vec<BranchId>,
}

pub fn rows(tx: &Tx) -> Result<Vec<MemberRow>> {
    tx.select("SELECT * FROM members", ())
}

/// Returns the fleet's controllers by address, except those that an operator has retired.
pub fn active(tx: &Tx) -> Result<BTreeMap<String, Member>> {
    let active = rows(tx)?.into_iter().filter(|row| !row.is_retired);
    Ok(active.map(|row| (row.address, row.member)).collect())
}

pub fn save(tx: &Tx, rows: &[MemberRow]) -> Result<()> {
    if !rows.is_empty() {
        fleet::revision(tx)?;
    }
    tx.upsert("members", "address", rows)
}

/// Adds this controller to the fleet's list of controllers, or updates its entry from its config.
pub fn join(tx: &Tx, config: &ControllerConfig) -> Result<()> {
    let address = config.own.address.to_string();
    let member = Member {
        controller: config.own.clone(),
        consumers: config.consumer_keys(),
        ack_takers: config.ack_taker_keys(),
        settings: agreement::settings(config),
    };
    let before = active(tx)?;
    let is_standalone = config.database.is_none();
    if !is_standalone {
        fleet::make_channel_key_if_absent(tx)?;
    }
    if before.get(&address) == Some(&member) && !(is_standalone && before.len() > 1) {
        return Ok(());
    }
    let earlier = before.get(&address).or(before.values().next().filter(|_| is_standalone));
    for (key, title) in AUDITED_SETTINGS {
        let value_of = |member: &Member| member.settings.get(key).cloned();
        if let Some((old, new)) = earlier.and_then(value_of).zip(value_of(&member))
            && old != new
        {
            let what = format!("{title} of {address}: {old} to {new}");
            audit::add(tx, vec![AuditEntry::about_fleet(ITSELF, what)])?;
        }
    }
    let mut new_consumers = member.consumers.clone();
    new_consumers.retain(|key| before.values().all(|member| !member.consumers.contains(key)));
    if is_standalone {
        tx.execute("DELETE FROM members", ())?;
    }
    let changed_at = next_change(tx, &address)?;
    save(tx, &[MemberRow { address, member, changed_at, is_retired: false }])?;
    ensure!(
        active(tx)?.len() <= MAX_ENTRIES,
        "a fleet may have {MAX_ENTRIES} controllers; `retire` one"
    );
    deliveries::follow_consumers(tx, config, &new_consumers)
}

pub fn retire(tx: &Tx, config: &ControllerConfig, address: &str) -> Result<()> {
    fleet::revision(tx)?;
    let update = "UPDATE members SET is_retired = TRUE, changed_at = $2 WHERE address = $1";
    tx.execute(update, (address, next_change(tx, address)?))?;
    tx.execute("DELETE FROM tunnels WHERE member = $1", address)?;
    deliveries::follow_consumers(tx, config, &[])
}

/// Gives each of these members the row that holds its alarm, if it has none.
pub fn make_ledgers(tx: &Tx, addresses: &[String]) -> Result<()> {
    let mut rows =
        Vec::from_iter(addresses.iter().map(|address| BranchRow::unenrolled(None, address)));
    let known = branches::load(tx, &Vec::from_iter(rows.iter().map(|row| row.id)))?;
    rows.retain(|row| known.iter().all(|known| known.id != row.id));
    branches::save(tx, rows)
}

/// Returns the key of the PostgreSQL advisory lock that the controller at `address` holds while it
/// runs. The other controllers look for that lock to see whether it is alive.
pub fn presence_lock(address: &str) -> i64 {
    lock_key(&format!("member {address}"))
}

/// Returns the addresses of the controllers that are connected to PostgreSQL now. With SQLite the
/// list is always empty.
pub fn running(tx: &Tx) -> Result<Vec<String>> {
    if !tx.is_postgres() {
        return Ok(Vec::new());
    }
    let locks = "SELECT classid::bigint << 32 | objid::bigint FROM pg_locks
        WHERE locktype = 'advisory' AND mode = 'ShareLock' AND granted
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    let held: Vec<i64> = tx.select(locks, ())?;
    let addresses = active(tx)?.into_keys();
    Ok(addresses.filter(|address| held.contains(&presence_lock(address))).collect())
}

pub fn save_tunnels(tx: &Tx, member: &str, changes: &TunnelChanges) -> Result<()> {
    if changes.is_whole {
        tx.execute("DELETE FROM tunnels WHERE member = $1", member)?;
    }
    let closed = changes.closed.iter().map(|branch| (branch, member));
    tx.execute_each("DELETE FROM tunnels WHERE branch_id = $1 AND member = $2", closed)?;
    tx.upsert("tunnels", "branch_id, member", &changes.opened)
}

/// Returns each branch's newest tunnel among those that end at a controller in `running`. A branch
/// can have several, because a tunnel that it has left stays listed until its controller notices.
pub fn tunnels(
    tx: &Tx,
    running: &[String],
    branches: impl Iterator<Item = BranchId>,
) -> Result<BTreeMap<BranchId, Tunnel>> {
    let select = "SELECT * FROM tunnels WHERE branch_id = $1 ORDER BY since";
    let all = tx.select_each::<Tunnel>(select, branches)?.into_iter();
    let live = all.filter(|tunnel| running.contains(&tunnel.member));
    Ok(live.map(|tunnel| (tunnel.branch_id, tunnel)).collect())
}

/// Returns the `changed_at` time for a change to this controller's row. That is the present time
/// or, if the clock has gone back, a time just after the row's previous change.
fn next_change(tx: &Tx, address: &str) -> Result<WallTime> {
    let last = tx.first("SELECT changed_at FROM members WHERE address = $1", address)?;
    Ok(clock::wall().after(last.unwrap_or_default()))
}
