//! The rows of the audit log.

use anyhow::Result;
use serde::Serialize;
use vsup_model::time::WallTime;

use super::scope::Scope;
use super::sql::{Bindings, Tx};
use super::{fleet, search};
use crate::enrolment::BranchId;
use crate::enrolment::audit::{Audit, AuditEntry};

/// The most entries that the audit log keeps, for the whole fleet. Older ones are deleted.
pub const LENGTH: i64 = 200_000;

/// Selects which entries of the audit log to read.
#[derive(Default)]
pub struct Filter<'a> {
    /// Read only the entries about the branches whose present name, or whose id, is this one.
    pub branch: Option<&'a str>,
    /// Read only the entries that have each of these words.
    pub search: &'a str,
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

#[derive(Serialize)]
struct Written {
    search_text: String,
    #[serde(flatten)]
    row: AuditRow,
}

/// Returns the latest `count` audit entries that match `filter`, the latest first. An entry about
/// the whole fleet is in no narrower scope.
pub fn latest(tx: &Tx, scope: &Scope, filter: &Filter, count: usize) -> Result<Vec<AuditRow>> {
    let mut bindings = Bindings::default();
    let mut conditions = vec![scope.condition("branch_id", &mut bindings)];
    conditions.extend(filter.before.map(|id| format!("id < {}", bindings.bind(id))));
    conditions.extend(filter.since.map(|time| format!("time >= {}", bindings.bind(time))));
    if let Some(name) = filter.branch {
        let name_key = bindings.bind(name.to_lowercase());
        let id = bindings.bind(BranchId::written_as(name));
        conditions.push(format!(
            "id IN (SELECT id FROM audit WHERE orphan_key = {name_key} UNION SELECT audit.id
             FROM branches JOIN audit ON branch_id = branches.id WHERE name_key = {name_key}
             UNION SELECT id FROM audit WHERE branch_id = {id})"
        ));
    }
    let likes = search::likes(filter.search, &mut bindings);
    conditions.extend(likes.iter().map(|like| format!("search_text {like}")));
    let condition = conditions.join(" AND ");
    let limit = bindings.bind(count);
    tx.select(
        &format!("SELECT * FROM audit WHERE {condition} ORDER BY id DESC LIMIT {limit}"),
        bindings,
    )
}

/// Returns up to `count` of the entries that have not been sent to syslog, the oldest first.
pub fn unsent(tx: &Tx, count: usize) -> Result<Vec<AuditRow>> {
    let select =
        "SELECT * FROM audit WHERE id > (SELECT audit_sent FROM fleet) ORDER BY id LIMIT $1";
    tx.select(select, count)
}

pub fn note_sent(tx: &Tx, last_id: i64) -> Result<()> {
    tx.execute("UPDATE fleet SET audit_sent = $1 WHERE audit_sent < $1", last_id)
}

/// Counts as sent all but the entries that `from`, whose log `to` has just taken over, had not sent.
pub fn continue_sending(from: &Tx, to: &Tx) -> Result<()> {
    let unsent = "SELECT count(*) FROM audit WHERE id > (SELECT audit_sent FROM fleet)";
    let unsent: i64 = from.one(unsent, ())?;
    let taken: i64 = from.one("SELECT count(*) FROM audit", ())?;
    let last: i64 = to.one("SELECT coalesce(max(id), 0) FROM audit", ())?;
    if unsent == taken { Ok(()) } else { note_sent(to, last - unsent) }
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
    let rows = entries.into_iter().zip(last + 1..).map(|(entry, id)| AuditRow { id, entry });
    tx.insert_new("audit", rows.map(|row| Written { search_text: row.search_text(), row }))?;
    if !may_be_full {
        return Ok(());
    }
    let surplus = format!("SELECT id FROM audit ORDER BY {newest_by} DESC LIMIT $1 OFFSET $2");
    tx.execute(&format!("DELETE FROM audit WHERE id IN ({surplus})"), (i64::from(i32::MAX), LENGTH))
}

/// Works out anew the text by which each entry is found, for a migration.
pub fn rewrite_search_texts(tx: &Tx) -> Result<()> {
    let rows: Vec<AuditRow> = tx.select("SELECT * FROM audit", ())?;
    let texts = rows.iter().map(|row| (row.id, row.search_text()));
    tx.execute_each("UPDATE audit SET search_text = $2 WHERE id = $1", texts)
}

impl AuditRow {
    fn search_text(&self) -> String {
        let Audit { who, branch, what, .. } = &self.entry.audit;
        search::key(&format!("{who} {branch} {what}"))
    }
}
