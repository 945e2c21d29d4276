//! The rows of the audit log.

use anyhow::Result;
use serde::Serialize;
use vsup_model::time::WallTime;

use super::fleet;
use super::sql::Tx;
use crate::enrolment::audit::AuditEntry;

/// The most entries that the audit log keeps, for the whole fleet. Older ones are deleted.
pub const LENGTH: i64 = 200_000;

/// Selects which entries of the audit log to read.
#[derive(Default)]
pub struct Filter<'a> {
    /// Read only the entries about the branches whose present name is this one.
    pub branch: Option<&'a str>,
    pub since: Option<WallTime>,
    /// Read only the entries whose id is below this one.
    pub before: Option<i64>,
}

#[derive(Serialize, serde::Deserialize)]
pub struct AuditRow {
    pub id: i64,
    #[serde(flatten)]
    pub entry: AuditEntry,
}

/// Returns the latest `count` audit entries that match `filter`, the latest first.
pub fn latest(tx: &Tx, filter: &Filter, count: usize) -> Result<Vec<AuditRow>> {
    let before = filter.before.unwrap_or(i64::MAX);
    let since = filter.since.unwrap_or(WallTime(i64::MIN));
    let select = |condition: &str| {
        format!(
            "SELECT * FROM audit WHERE id < $1 AND time >= $2 {condition} ORDER BY id DESC LIMIT $3"
        )
    };
    let Some(name) = filter.branch else { return tx.select(&select(""), (before, since, count)) };
    let of_branch = "AND id IN (SELECT id FROM audit WHERE orphan_key = $4 UNION SELECT audit.id
        FROM branches JOIN audit ON branch_id = branches.id WHERE name_key = $4)";
    tx.select(&select(of_branch), (before, since, count, name.to_lowercase()))
}

/// Appends entries to the audit log, and skips those that the log already has.
pub fn add(tx: &Tx, entries: Vec<AuditEntry>) -> Result<()> {
    insert(tx, entries, "id")
}

/// Like [`add`], for entries from another store, such as a backup. These may be old, so a full log
/// is trimmed by each entry's time instead of its id, and no newer entry is lost to them.
pub fn add_old(tx: &Tx, entries: Vec<AuditEntry>) -> Result<()> {
    insert(tx, entries, "time DESC, id")
}

fn insert(tx: &Tx, entries: Vec<AuditEntry>, newest_by: &str) -> Result<()> {
    if entries.is_empty() {
        return Ok(());
    }
    fleet::revision(tx)?;
    let last: i64 = tx.one("SELECT coalesce(max(id), 0) FROM audit", ())?;
    let may_be_full = last + i64::try_from(entries.len())? > LENGTH;
    tx.insert_new(
        "audit",
        entries.into_iter().zip(last + 1..).map(|(entry, id)| AuditRow { id, entry }),
    )?;
    if !may_be_full {
        return Ok(());
    }
    let surplus = format!("SELECT id FROM audit ORDER BY {newest_by} DESC LIMIT $1 OFFSET $2");
    tx.execute(&format!("DELETE FROM audit WHERE id IN ({surplus})"), (i64::from(i32::MAX), LENGTH))
}
