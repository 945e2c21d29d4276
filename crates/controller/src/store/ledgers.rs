//! Loads and stores *ledgers*. A ledger is one branch's alarms and last check-in, read from the
//! tables `statuses` and `alarms` so that the controller's rules can change them in memory.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vsup_model::alarm::{Ack, Alarm, AlarmEvent, AlarmState, Via};
use vsup_model::check_in::HealthReport;
use vsup_model::offer;
use vsup_model::time::WallTime;
use vsup_policy::context::Context;

use super::branches::BranchRow;
use super::sql::Tx;
use super::{branches, deliveries, fleet, history, mutes, summary};
use crate::config::ControllerConfig;
use crate::enrolment::BranchId;
use crate::enrolment::keys::KeyKind;
use crate::policy::incident::IncidentId;
use crate::policy::ledger::{Expected, Ledger, Subject, Surroundings};
use crate::policy::record::{BranchRecord, Latest};

/// How many branches' ledgers (alarms and last check-in) are loaded into memory at a time.
pub const PAGE: usize = 500;
const ONLY_CHECKS_IN: &str = "checked_in_at IS NOT NULL AND heartbeat_seconds IS NULL";
const BEATS: &str = "heartbeat_seconds IS NOT NULL";

#[derive(Deserialize)]
pub struct Beating {
    pub branch_id: BranchId,
    pub heartbeat_seconds: u64,
}

#[derive(Serialize, Deserialize)]
struct StatusRow {
    branch_id: BranchId,
    checked_in_at: Option<WallTime>,
    report: Option<HealthReport>,
    heartbeat_seconds: Option<u64>,
    #[serde(flatten)]
    record: BranchRecord,
}

#[derive(Serialize, Deserialize)]
struct AlarmRow {
    branch_id: BranchId,
    alarm: Alarm,
    is_raised: bool,
    is_withheld: bool,
    is_muted: bool,
    incident: Option<IncidentId>,
    fell_at: Option<WallTime>,
    since: WallTime,
    taken: WallTime,
    repeated_since: Option<WallTime>,
    ack: Option<Ack>,
    event: AlarmEvent,
}

/// Loads the ledger (alarms and last check-in) of each of these branches, in the order of the ids.
/// An unknown id is skipped.
pub fn load(tx: &Tx, ids: &[BranchId]) -> Result<Vec<Ledger>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let mut records = HashMap::<_, BranchRecord>::new();
    for row in tx.select_each::<StatusRow>("SELECT * FROM statuses WHERE branch_id = $1", ids)? {
        let check_in = row.checked_in_at.zip(row.report);
        records.insert(row.branch_id, BranchRecord { check_in, ..row.record });
    }
    for row in tx.select_each::<AlarmRow>("SELECT * FROM alarms WHERE branch_id = $1", ids)? {
        records.entry(row.branch_id).or_default().alarms.insert(row.alarm, row.into_latest());
    }
    let rows = branches::load(tx, ids)?;
    let mut hub_ids: Vec<_> = rows.iter().filter_map(|row| row.hub_id).collect();
    hub_ids.sort();
    hub_ids.dedup();
    let hubs = branches::load(tx, &hub_ids)?;
    let surroundings = Arc::new(surroundings(tx)?);
    let ledger = |row: BranchRow| {
        let record = records.remove(&row.id).unwrap_or_default();
        Ledger::new(subject(row, &hubs), record, surroundings.clone())
    };
    Ok(rows.into_iter().map(ledger).collect())
}

/// Loads the ledger (alarms and last check-in) of each of these branches, calls `policy` on it, and
/// stores the changes. Returns the result of each call.
pub fn change<T>(
    tx: &Tx,
    config: &ControllerConfig,
    ids: &[BranchId],
    mut policy: impl FnMut(&mut Context, &mut Ledger) -> T,
) -> Result<Vec<T>> {
    let mut outcomes = Vec::new();
    for page in ids.chunks(PAGE) {
        let mut ledgers = load(tx, page)?;
        for ledger in &mut ledgers {
            outcomes.push(crate::decide(|cx| policy(cx, ledger)).0);
        }
        save(tx, config, ledgers)?;
    }
    Ok(outcomes)
}

/// Stores each ledger (a branch's alarms and last check-in) that has changed. Also appends its new
/// lines to the branch's history, and queues its new events for the consumers.
pub fn save(tx: &Tx, config: &ControllerConfig, mut ledgers: Vec<Ledger>) -> Result<()> {
    ledgers.retain(Ledger::has_changed);
    ledgers.iter_mut().for_each(Ledger::fill_in_incidents);
    let statuses = ledgers.iter().map(|Ledger { subject, record, .. }| {
        let (checked_in_at, report) = record.check_in.clone().unzip();
        let heartbeat_seconds = record.heartbeat().map(|every| every.0.as_secs());
        let record = record.clone();
        StatusRow { branch_id: subject.id, checked_in_at, report, heartbeat_seconds, record }
    });
    tx.upsert("statuses", "branch_id", statuses)?;
    let alarms = ledgers
        .iter()
        .flat_map(|ledger| ledger.changed_alarms().map(|latest| AlarmRow::of(ledger, latest)));
    tx.upsert("alarms", "branch_id, alarm", alarms)?;
    summary::save(tx, &ledgers)?;
    for ledger in ledgers.iter().filter(|ledger| ledger.matters_to_a_rescue()) {
        let bump = (ledger.subject.id, fleet::revision(tx)?);
        tx.execute("UPDATE branches SET revision = $2 WHERE id = $1", bump)?;
    }
    let mut lines = Vec::new();
    let mut published = Vec::new();
    for ledger in ledgers {
        lines.extend(ledger.history.into_iter().map(|line| (ledger.subject.id, line)));
        published.extend(ledger.published);
    }
    history::add(tx, lines)?;
    deliveries::publish(tx, config, published)
}

/// Works out anew the columns by which these branches and their alarms are listed, for a migration.
pub fn rewrite_summaries(tx: &Tx, ids: &[BranchId]) -> Result<()> {
    let mut ledgers = load(tx, ids)?;
    ledgers.iter_mut().for_each(Ledger::fill_in_incidents);
    let alarms = ledgers
        .iter()
        .flat_map(|ledger| ledger.record.active().map(|latest| AlarmRow::of(ledger, latest)));
    tx.upsert("alarms", "branch_id, alarm", alarms)?;
    summary::save(tx, &ledgers)
}

/// Returns the branches that the periodic review of the fleet must look at: those with a raised
/// alarm, those that have called with a wrong or old key, and those that check in with no heartbeat
/// but were last heard at a time outside `recent`.
pub fn to_review(tx: &Tx, recent: std::ops::Range<WallTime>) -> Result<Vec<BranchId>> {
    let select = format!(
        "SELECT branch_id FROM alarms WHERE is_raised
        UNION SELECT branch_id FROM statuses
            WHERE wrong_key_at IS NOT NULL OR old_key_calls IS NOT NULL
        UNION SELECT branch_id FROM statuses WHERE {ONLY_CHECKS_IN} AND heard_at < $1
        UNION SELECT branch_id FROM statuses WHERE {ONLY_CHECKS_IN} AND heard_at > $2"
    );
    tx.select(&select, (recent.start, recent.end))
}

pub fn count_checking_in(tx: &Tx) -> Result<usize> {
    let count = |condition| {
        tx.one::<usize>(&format!("SELECT count(*) FROM statuses WHERE {condition}"), ())
    };
    Ok(count(ONLY_CHECKS_IN)? + count(BEATS)?)
}

/// Hands `take` the branches that have promised a heartbeat, a page at a time.
pub fn for_each_beating(tx: &Tx, mut take: impl FnMut(Vec<Beating>)) -> Result<()> {
    let select = format!("SELECT branch_id, heartbeat_seconds FROM statuses WHERE {BEATS}");
    tx.pages(&select, (), |rows| rows.parse().map(&mut take))
}

impl AlarmRow {
    fn of(ledger: &Ledger, latest: &Latest) -> Self {
        let Latest { event, since, taken, is_withheld, is_muted, incident, repeated_since, ack } =
            latest.clone();
        Self {
            branch_id: ledger.subject.id,
            alarm: event.alarm,
            is_raised: event.state == AlarmState::Raised,
            is_withheld,
            is_muted,
            incident,
            fell_at: Some(ledger.fell_at(latest)),
            since,
            taken,
            repeated_since,
            ack,
            event,
        }
    }

    fn into_latest(self) -> Latest {
        let Self {
            event, since, taken, is_withheld, is_muted, incident, repeated_since, ack, ..
        } = self;
        Latest { event, since, taken, is_withheld, is_muted, incident, repeated_since, ack }
    }
}

fn surroundings(tx: &Tx) -> Result<Surroundings> {
    let last_silence = "SELECT since, incident FROM alarms
        WHERE is_raised AND alarm = 'branch-silent' AND incident IS NOT NULL ORDER BY since DESC LIMIT 1";
    Ok(Surroundings { mutes: mutes::standing(tx)?, last_silence: tx.first(last_silence, ())? })
}

fn subject(row: BranchRow, hubs: &[BranchRow]) -> Subject {
    let hub = hubs.iter().find(|hub| Some(hub.id) == row.hub_id);
    let via = hub.and_then(|hub| Some(Via { hub: hub.name.clone(), address: hub.management_ip? }));
    let expected = || {
        let identity = row.next_identity.as_ref().or(row.identity.as_ref())?;
        let name = row.name.parse().ok()?;
        Some(Expected {
            identity: offer::identity_digest(&name, &row.chassis_id.parse().ok()?, identity),
            wans: (!row.wans.is_empty()).then(|| offer::wans_digest(&row.wans)),
            is_rotating: row.next_identity.is_some(),
            is_awaited: row.key_kind() == Some(KeyKind::Awaited),
        })
    };
    Subject {
        expected: expected(),
        id: row.id,
        kind: row.kind,
        hub_id: row.hub_id,
        is_hub: row.is_hub,
        via,
        name: row.name,
        chassis_id: row.chassis_id,
        management_ip: row.management_ip,
        labels: row.labels,
        old_keys: row.old_keys,
        replaced_at: row.replaced_at,
        revoked_at: row.revoked_at,
    }
}
