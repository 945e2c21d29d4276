//! The `downtimes` table: the times in which no controller took check-ins.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vsup_model::time::WallTime;

use super::sql::Tx;

const KEPT: usize = 100;

#[derive(Serialize, Deserialize)]
pub struct Downtime {
    pub began_at: WallTime,
    pub ended_at: WallTime,
}

/// Notes that a controller takes check-ins now. If the last such note is more than `longest_gap`
/// ago, the time between them is a downtime.
pub fn note_listening(tx: &Tx, now: WallTime, longest_gap: Duration) -> Result<()> {
    let last: Option<WallTime> = tx.one("SELECT listened_at FROM fleet", ())?;
    if let Some(began_at) = last.filter(|last| now.since(*last) > longest_gap) {
        tx.upsert("downtimes", "began_at", [Downtime { began_at, ended_at: now }])?;
        let trim = "DELETE FROM downtimes
            WHERE began_at NOT IN (SELECT began_at FROM downtimes ORDER BY began_at DESC LIMIT $1)";
        tx.execute(trim, KEPT)?;
    }
    tx.execute("UPDATE fleet SET listened_at = $1", now)
}

pub fn all(tx: &Tx) -> Result<Vec<Downtime>> {
    tx.select("SELECT began_at, ended_at FROM downtimes", ())
}
