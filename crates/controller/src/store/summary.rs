//! Writes the columns of `branches` that summarise each branch's alarms and last check-in, so that
//! a list of branches can be filtered and sorted from that one table.

use anyhow::Result;
use vsup_model::alarm::Alarm;
use vsup_model::login::LoginState;
use vsup_model::time::WallTime;

use super::search;
use super::sql::Tx;
use crate::policy::ledger::Ledger;
use crate::policy::record::{BranchRecord, INTERVALS};

/// The `urgency` column sorts the most urgent branches first. This is its value for a branch with
/// no alarm whose login is blocked. A branch with an alarm has that alarm's `rank`, which is lower,
/// and any other branch has `URGENCY_NONE`.
pub const URGENCY_BLOCKED: usize = 20;
pub const URGENCY_NONE: usize = 30;

pub fn save(tx: &Tx, ledgers: &[Ledger]) -> Result<()> {
    let update = "UPDATE branches SET urgency = $2, alarm_since = $3, cause_text = $4,
        needs_someone = $5, is_acknowledged = $6, is_not_ready = $7, verdict = $8, proven_at = $9,
        proof_ends_at = $10, seen_at = $11, version = $12, version_key = $13, release = $14,
        network = $15 WHERE id = $1";
    let summaries = ledgers.iter().map(|ledger| {
        let Ledger { subject, record, .. } = ledger;
        let gravest = record.active().next();
        let (checked_in_at, report) = record.check_in.clone().unzip();
        let verdict = match report.as_ref().map(|report| report.login) {
            _ if record.lost().is_some() => "lost",
            Some(LoginState::Proven) => "proven",
            Some(LoginState::Blocked) => "blocked",
            Some(LoginState::Unproven) | None => "unproven",
        };
        let urgency = match gravest {
            Some(latest) => rank(latest.event.alarm),
            None if verdict == "blocked" => URGENCY_BLOCKED,
            None => URGENCY_NONE,
        };
        let proof_lasts = report.as_ref().map(|report| report.interval.0 * INTERVALS);
        let proof_ends_at = checked_in_at.unwrap_or_default() + proof_lasts.unwrap_or_default();
        // A list also wants `proven_at` within the config's intervals, which a stretched one outlasts.
        let is_stretched = report.as_ref().is_some_and(|report| report.is_stretched);
        let proven_at =
            if is_stretched { proof_ends_at } else { checked_in_at.unwrap_or_default() };
        let version = report.map(|report| report.version).unwrap_or_default();
        (
            subject.id,
            urgency,
            gravest.map_or(WallTime(0), |latest| ledger.fell_at(latest)),
            cause_text(record),
            record.needs_someone(),
            record.is_acknowledged(),
            record.raised(Alarm::RescueNotReady).is_some(),
            verdict,
            proven_at,
            proof_ends_at,
            record.last_seen.unwrap_or_default(),
            version.clone(),
            version_key(&version),
            record.release.clone().unwrap_or_default(),
            record.networks.front().map(ToString::to_string).unwrap_or_default(),
        )
    });
    tx.execute_each(update, summaries)
}

/// What a search finds a branch by, beyond what it was enrolled with.
fn cause_text(record: &BranchRecord) -> String {
    let mut texts = Vec::from_iter(record.active().map(|latest| latest.event.cause.summary()));
    if let Some((_, report)) = &record.check_in {
        let problems = [&report.problem, &report.update_problem, &report.heartbeat_problem];
        texts.extend(problems.into_iter().flatten().cloned());
    }
    texts.extend(record.active().filter_map(|latest| Some(latest.ack.as_ref()?.note.clone())));
    texts.extend(record.release.clone());
    texts.extend(record.addresses.front().map(ToString::to_string));
    search::key(&texts.join(" "))
}

/// Returns the alarm's place in the order of severity, where 0 is the gravest alarm.
pub fn rank(alarm: Alarm) -> usize {
    Alarm::KNOWN.iter().position(|known| *known == alarm).unwrap_or(Alarm::KNOWN.len())
}

/// Encodes a version as text whose alphabetical order is the order of versions, so that 0.10 comes
/// after 0.9.
pub fn version_key(version: &str) -> String {
    let parts = version.split('.').filter(|_| !version.is_empty());
    parts.map(|part| format!("{:02}{part}", part.len())).collect()
}
