//! Copies a database's rows unchanged, either into the cache or into a backup.
//!
//! The cache is a local SQLite file with the database's schema. It holds what the controller needs
//! to serve branches while the database is unavailable. The cache has no history and no tunnels,
//! and a routine check-in does not update it.

use anyhow::{Result, ensure};

use super::sql::Tx;
use super::{branches, fleet};

/// The tables in which each row belongs to one branch, each with the name of the column that holds
/// the branch's id.
const OF_A_BRANCH: [(&str, &str); 5] = [
    ("branches", "id"),
    ("labels", "branch_id"),
    ("old_keys", "branch_id"),
    ("statuses", "branch_id"),
    ("alarms", "branch_id"),
];
const SMALL: [&str; 6] = ["fleet", "members", "tokens", "join_keys", "mutes", "moved_stores"];
/// The tables whose rows are added and deleted but never changed. A new row always gets a higher
/// id, so the cache can find the new rows by id.
const GROWING: [&str; 2] = ["audit", "deliveries"];
const LONG_QUEUE: usize = 200;

/// The error for a database that has lost changes which this controller has already seen. The cache
/// may hold the only copy of those changes, so it must not be updated from that database.
#[derive(Debug, thiserror::Error)]
#[error("the database lacks changes that it once had")]
pub struct LostChanges;

/// Fills the new, empty cache `to` with the rows that it needs from the database `from`.
pub fn copy(from: &Tx, to: &Tx) -> Result<()> {
    let tables = OF_A_BRANCH.map(|(table, _)| table).into_iter().chain(SMALL).chain(GROWING);
    for table in tables.chain(["ended"]) {
        from.copy(table, "TRUE", to)?;
    }
    from.copy("revisions", "revision = (SELECT revision FROM fleet)", to)
}

/// Fills the new, empty backup `to` with all that a cache holds, plus the branches' history and
/// logins. Recordings are left out, so that none outlives its age limit in a backup.
pub fn copy_with_history(from: &Tx, to: &Tx) -> Result<()> {
    copy(from, to)?;
    from.copy("logins", "TRUE", to)?;
    from.copy("downtimes", "TRUE", to)?;
    from.copy("history", "TRUE", to)
}

/// Copies into `cache` what has changed in the database `from` since the cache was last updated.
pub fn update(from: &Tx, cache: &Tx) -> Result<()> {
    let cached = fleet::head(cache)?;
    if cached == fleet::head(from)? {
        return Ok(());
    }
    ensure!(fleet::has_had(from, cached)?, LostChanges);
    let is_new = format!("revision > {}", cached.revision);
    let changed = branches::ids(from, &is_new, ())?;
    for (table, column) in OF_A_BRANCH {
        cache.execute_each(&format!("DELETE FROM {table} WHERE {column} = $1"), &changed)?;
        from.copy(table, &format!("{column} IN (SELECT id FROM branches WHERE {is_new})"), cache)?;
    }
    from.copy("ended", &is_new, cache)?;
    for table in SMALL.into_iter().chain(["revisions"]) {
        cache.script(&format!("DELETE FROM {table}"))?;
    }
    SMALL.into_iter().try_for_each(|table| from.copy(table, "TRUE", cache))?;
    from.copy("revisions", "revision = (SELECT revision FROM fleet)", cache)?;
    let oldest: Option<i64> = from.one("SELECT min(id) FROM audit", ())?;
    cache.execute("DELETE FROM audit WHERE id < $1", oldest.unwrap_or(i64::MAX))?;
    let last_of =
        |table| cache.one::<i64>(&format!("SELECT coalesce(max(id), 0) FROM {table}"), ());
    let last_delivery = last_of("deliveries")?;
    drop_delivered(from, cache, last_delivery)?;
    from.copy("audit", &format!("id > {}", last_of("audit")?), cache)?;
    from.copy("deliveries", &format!("id > {last_delivery}"), cache)
}

/// Removes the events up to the id `last` that have left their queues in the database. A long queue
/// whose first events are all still there belongs to a consumer that is down, and is not read.
fn drop_delivered(from: &Tx, cache: &Tx, last: i64) -> Result<()> {
    let next = "SELECT min(consumer) FROM deliveries WHERE consumer > $1";
    let first_ids =
        "SELECT id FROM deliveries WHERE consumer = $1 AND id <= $2 ORDER BY id LIMIT $3";
    let mut consumer = String::new();
    while let Some(following) = cache.one::<Option<String>>(next, &consumer)? {
        consumer = following;
        let ids = |tx: &Tx, most: usize| tx.select::<i64>(first_ids, (&consumer, last, most));
        let head = ids(cache, LONG_QUEUE)?;
        if head.len() == LONG_QUEUE && head == ids(from, LONG_QUEUE)? {
            continue;
        }
        let kept = ids(from, u32::MAX as usize)?;
        let cached = ids(cache, u32::MAX as usize)?.into_iter();
        let gone = cached.filter(|id| kept.binary_search(id).is_err());
        cache.execute_each("DELETE FROM deliveries WHERE id = $1", gone)?;
    }
    Ok(())
}
