//! The fleet's one row, and the revisions by which a cache follows the database.

use anyhow::Result;
use serde::Deserialize;

use super::sql::Tx;

const REVISIONS_KEPT: i64 = 100_000;

/// One state of one database.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Position {
    pub fleet_id: i64,
    pub revision: i64,
    nonce: i64,
}

pub fn create(tx: &Tx, fleet_id: i64) -> Result<()> {
    tx.execute("INSERT INTO fleet (id, fleet_id) VALUES (1, $1)", fleet_id)?;
    tx.execute("INSERT INTO revisions VALUES (0, $1)", fastrand::i64(..))
}

pub fn set_id(tx: &Tx, fleet_id: i64) -> Result<()> {
    tx.execute("UPDATE fleet SET fleet_id = $1", fleet_id)
}

pub fn head(tx: &Tx) -> Result<Position> {
    tx.one("SELECT fleet_id, revision, nonce FROM fleet JOIN revisions USING (revision)", ())
}

/// Whether the database has gone through `position`. If not, it has lost the changes up to there,
/// or is another database, or has made so many since that it cannot tell.
pub fn has_had(tx: &Tx, position: Position) -> Result<bool> {
    let count = "SELECT count(*) FROM revisions WHERE revision = $1 AND nonce = $2";
    Ok(tx.one::<i64>(count, (position.revision, position.nonce))? > 0)
}

/// Whether the store with this id is the database itself, or has been moved into it.
pub fn includes(tx: &Tx, fleet_id: i64) -> Result<bool> {
    let count = "SELECT count(*) FROM fleet
        WHERE fleet_id = $1 OR $1 IN (SELECT fleet_id FROM moved_stores)";
    Ok(tx.one::<i64>(count, fleet_id)? > 0)
}

pub fn note_moved(tx: &Tx, fleet_id: i64) -> Result<()> {
    tx.execute("INSERT INTO moved_stores VALUES ($1) ON CONFLICT DO NOTHING", fleet_id)
}

/// The revision that this transaction makes. Taking it wakes the other controllers at the commit.
pub fn revision(tx: &Tx) -> Result<i64> {
    if let Some(taken) = tx.revision.get() {
        return Ok(*taken);
    }
    let revision: i64 =
        tx.one("UPDATE fleet SET revision = revision + 1 RETURNING revision", ())?;
    tx.execute("INSERT INTO revisions VALUES ($1, $2)", (revision, fastrand::i64(..)))?;
    tx.execute("DELETE FROM revisions WHERE revision = $1", revision - REVISIONS_KEPT)?;
    if tx.is_postgres() {
        tx.script("NOTIFY vsup")?;
    }
    Ok(*tx.revision.get_or_init(|| revision))
}

/// Reserves `count` rising ids, which no row has had.
pub fn new_ids(tx: &Tx, count: usize) -> Result<std::ops::RangeFrom<i64>> {
    if count == 0 {
        return Ok(0..);
    }
    let last: i64 = tx.one("UPDATE fleet SET last_id = last_id + $1 RETURNING last_id", count)?;
    Ok(last + 1 - i64::try_from(count)?..)
}
