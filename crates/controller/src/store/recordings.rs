//! The `recordings` table: what each rescue login's shells have printed, in the pieces in which
//! the box sent it.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vsup_model::login_report::{LoginId, MAX_RECORDING_BYTES, Piece};
use vsup_model::time::WallTime;

use super::sql::Tx;
use crate::enrolment::BranchId;

const KEPT_FOR: Duration = Duration::from_secs(90 * 24 * 3600);
/// The most that is kept of one branch. More is refused, so that a stolen box can push out neither
/// its own earlier recordings nor those of the others.
const MAX_BYTES_OF_A_BRANCH: u64 = 128 << 20;
/// The most that is kept of the whole fleet. The oldest recordings go first.
const MAX_BYTES: u64 = 4 << 30;
/// What a piece counts for at least, for the room that its row takes.
const ROW_BYTES: u64 = 128;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TooLarge {
    #[error("a recording may have {} MiB", MAX_RECORDING_BYTES >> 20)]
    Recording,
    #[error("a branch may have {} MiB of recordings", MAX_BYTES_OF_A_BRANCH >> 20)]
    Branch,
}

#[derive(Serialize, Deserialize)]
pub struct PieceRow {
    login_id: LoginId,
    pub branch_id: BranchId,
    place: u64,
    bytes: u64,
    received_at: WallTime,
    lines: String,
}

#[derive(Deserialize)]
struct Size {
    branch_id: BranchId,
    login_id: LoginId,
    began_at: WallTime,
    bytes: u64,
}

/// Appends `piece` if it starts where the recording ends. Returns the recording's length, from
/// which the box sends the next piece.
pub fn append(
    tx: &Tx,
    branch: BranchId,
    piece: &Piece,
    now: WallTime,
) -> Result<Result<u64, TooLarge>> {
    let length = length(tx, branch, &piece.id)?;
    let bytes = piece.lines.len() as u64;
    if piece.offset != length || bytes == 0 {
        return Ok(Ok(length));
    }
    if length + bytes > MAX_RECORDING_BYTES {
        return Ok(Err(TooLarge::Recording));
    }
    let used = format!("SELECT {} FROM recordings WHERE branch_id = $1", room_taken());
    if tx.one::<u64>(&used, branch)? + bytes > MAX_BYTES_OF_A_BRANCH {
        return Ok(Err(TooLarge::Branch));
    }
    let row = PieceRow {
        login_id: piece.id.clone(),
        branch_id: branch,
        place: length,
        bytes,
        received_at: now,
        lines: piece.lines.clone(),
    };
    tx.insert_new("recordings", [row]).map(|()| Ok(length + bytes))
}

pub fn length(tx: &Tx, branch: BranchId, login: &LoginId) -> Result<u64> {
    let select = "SELECT place + bytes FROM recordings WHERE branch_id = $1 AND login_id = $2
        ORDER BY place DESC LIMIT 1";
    Ok(tx.first(select, (branch, login))?.unwrap_or_default())
}

/// The recording's events, one line of JSON each.
pub fn lines(tx: &Tx, branch: BranchId, login: &LoginId) -> Result<String> {
    let select =
        "SELECT lines FROM recordings WHERE branch_id = $1 AND login_id = $2 ORDER BY place";
    Ok(tx.select::<String>(select, (branch, login))?.concat())
}

/// Returns the recordings that are too old, or that lie beyond the fleet's size limit.
pub fn expired(tx: &Tx, now: WallTime) -> Result<Vec<(BranchId, LoginId)>> {
    let select = format!(
        "SELECT first.branch_id, first.login_id, first.received_at AS began_at, whole.bytes
         FROM (SELECT branch_id, login_id, {} AS bytes FROM recordings GROUP BY branch_id, login_id) whole
         JOIN recordings first USING (branch_id, login_id) WHERE place = 0 ORDER BY began_at DESC",
        room_taken()
    );
    let mut total = 0;
    let mut expired = Vec::new();
    for Size { branch_id, login_id, began_at, bytes } in tx.select(&select, ())? {
        total += bytes;
        if total > MAX_BYTES || began_at + KEPT_FOR < now {
            expired.push((branch_id, login_id));
        }
    }
    Ok(expired)
}

pub fn delete(tx: &Tx, recordings: &[(BranchId, LoginId)]) -> Result<()> {
    tx.execute_each("DELETE FROM recordings WHERE branch_id = $1 AND login_id = $2", recordings)
}

/// The SQL expression for the room that the selected pieces take.
fn room_taken() -> String {
    format!("CAST(coalesce(sum(bytes + {ROW_BYTES}), 0) AS BIGINT)")
}
