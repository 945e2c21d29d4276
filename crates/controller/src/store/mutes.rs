//! The `mutes` table.

use std::time::Duration;

use anyhow::Result;
use vsup_model::time::WallTime;

use super::fleet;
use super::sql::Tx;
use crate::enrolment::BranchId;
use crate::policy::mute::Mute;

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
