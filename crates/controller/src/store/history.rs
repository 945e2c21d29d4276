//! The `history` table, which keeps the latest alarm events and changes of each branch.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::Serialize;
use vsup_model::alarm::AlarmEvent;
use vsup_model::time::WallTime;

use super::fleet;
use super::sql::Tx;
use crate::enrolment::BranchId;
use crate::policy::ledger::Past;

/// How many lines of history are kept for each branch. Older lines are deleted.
pub const LENGTH: usize = 200;

#[derive(Serialize)]
struct HistoryRow {
    id: i64,
    branch_id: BranchId,
    time: WallTime,
    text: String,
    event: Option<AlarmEvent>,
    output: Vec<String>,
}

/// Returns a branch's history, the oldest line first. Lines are sorted by time and not by id,
/// because events that arrived while the database was unavailable are inserted late.
pub fn of(tx: &Tx, branch: BranchId) -> Result<Vec<Past>> {
    let select =
        "SELECT time, text, event, output FROM history WHERE branch_id = $1 ORDER BY time, id";
    tx.select(select, branch)
}

pub fn add(tx: &Tx, lines: Vec<(BranchId, Past)>) -> Result<()> {
    let branches: BTreeSet<_> = lines.iter().map(|(branch, _)| *branch).collect();
    let ids = fleet::new_ids(tx, lines.len())?;
    let rows = lines.into_iter().zip(ids).map(|((branch_id, line), id)| {
        let Past { time, text, event, output } = line;
        HistoryRow { id, branch_id, time, text, event, output }
    });
    tx.insert_new("history", rows)?;
    // The latest line with a service's output stays, since its alarm may still be active.
    let trim = "DELETE FROM history WHERE branch_id = $1
        AND id <= (SELECT id FROM history WHERE branch_id = $1 ORDER BY id DESC LIMIT 1 OFFSET $2)
        AND id <> (SELECT coalesce(max(id), 0) FROM history
            WHERE branch_id = $1 AND CAST(output AS TEXT) <> '[]')";
    tx.execute_each(trim, branches.into_iter().map(|branch| (branch, LENGTH)))
}

/// Adds those of `lines` that the branch's history lacks. If the merged history is too long, the
/// lines with the oldest times are dropped.
pub fn add_missing(tx: &Tx, branch: BranchId, mut lines: Vec<Past>) -> Result<()> {
    let own = of(tx, branch)?;
    lines.retain(|line| !own.contains(line));
    if lines.is_empty() {
        return Ok(());
    }
    lines.extend(own);
    lines.sort_by_key(|line| line.time);
    tx.execute("DELETE FROM history WHERE branch_id = $1", branch)?;
    add(tx, lines.into_iter().map(|line| (branch, line)).collect())
}
