//! The `mutes` table.

use std::time::Duration;

use anyhow::Result;
use vsup_model::time::WallTime;

use super::fleet;
use super::scope::Scope;
use super::sql::{Bindings, Tx};
use crate::enrolment::BranchId;
use crate::policy::mute::{Mute, MuteId};

const KEPT_AFTER_END: Duration = Duration::from_secs(24 * 3600);

/// Returns the mutes, those that are over too, the earliest first.
pub fn all(tx: &Tx) -> Result<Vec<Mute>> {
    tx.select("SELECT * FROM mutes ORDER BY starts_at, id", ())
}

/// Returns the mutes that nobody has ended early.
pub fn standing(tx: &Tx) -> Result<Vec<Mute>> {
    tx.select("SELECT * FROM mutes WHERE unmuted_at IS NULL", ())
}

/// Inserts the mutes that are new, and ends each stored one that `mutes` shows as ended.
pub fn save(tx: &Tx, mutes: &[Mute]) -> Result<()> {
    if !mutes.is_empty() {
        fleet::revision(tx)?;
    }
    tx.insert_new("mutes", mutes)?;
    let end = "UPDATE mutes SET unmuted_at = $2 WHERE id = $1 AND unmuted_at IS NULL";
    tx.execute_each(end, mutes.iter().map(|mute| (&mute.id, mute.unmuted_at)))
}

pub fn delete_old(tx: &Tx, now: WallTime) -> Result<()> {
    tx.execute("DELETE FROM mutes WHERE ends_at < $1", now.minus(KEPT_AFTER_END))
}

pub fn with_muted_alarms(tx: &Tx) -> Result<Vec<BranchId>> {
    tx.select("SELECT DISTINCT branch_id FROM alarms WHERE is_raised AND is_muted", ())
}

/// Returns the branches in `scope` whose records list the mute `id`.
pub fn listing(tx: &Tx, id: &MuteId, scope: &Scope) -> Result<Vec<BranchId>> {
    let mut bindings = Bindings::default();
    let pattern = bindings.bind(format!("%{id}%"));
    let is_in_scope = scope.condition("statuses.branch_id", &mut bindings);
    let select = format!(
        "SELECT branch_id FROM statuses WHERE CAST(mutes AS TEXT) LIKE {pattern} AND {is_in_scope}"
    );
    tx.select(&select, bindings)
}
