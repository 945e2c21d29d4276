//! The `fleet` table, whose single row holds the fleet's id and counters, and the `revisions`
//! table. Each transaction that a cache must copy makes a numbered *revision*, so a cache can tell
//! what has changed since it was last updated.

use anyhow::Result;
use serde::Deserialize;
use vsup_rescue::login::grant::SigningKey;

use super::sql::Tx;

const REVISIONS_KEPT: i64 = 100_000;

/// Identifies a point in one database's sequence of changes: the fleet's id, a revision number, and
/// a random number that tells this revision from another database's with the same number.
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

/// Whether `position` is the database's present revision or one of its earlier ones. If not, the
/// database has lost changes, or is a different database, or has made so many revisions since that
/// it no longer remembers that one.
pub fn has_had(tx: &Tx, position: Position) -> Result<bool> {
    let count = "SELECT count(*) FROM revisions WHERE revision = $1 AND nonce = $2";
    Ok(tx.one::<i64>(count, (position.revision, position.nonce))? > 0)
}

/// Whether `fleet_id` is this database's own id, or the id of a store whose content was moved into
/// this database.
pub fn includes(tx: &Tx, fleet_id: i64) -> Result<bool> {
    let count = "SELECT count(*) FROM fleet
        WHERE fleet_id = $1 OR $1 IN (SELECT fleet_id FROM moved_stores)";
    Ok(tx.one::<i64>(count, fleet_id)? > 0)
}

pub fn note_moved(tx: &Tx, fleet_id: i64) -> Result<()> {
    tx.execute("INSERT INTO moved_stores VALUES ($1) ON CONFLICT DO NOTHING", fleet_id)
}

/// Returns this transaction's revision number, and allocates it on the first call. With PostgreSQL,
/// allocating it also notifies the other controllers when the transaction commits.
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

/// The key with which the members prove themselves to each other, once a member has made it.
pub fn channel_key(tx: &Tx) -> Result<Option<SigningKey>> {
    tx.one("SELECT channel_key FROM fleet", ())
}

pub fn make_channel_key_if_absent(tx: &Tx) -> Result<()> {
    if channel_key(tx)?.is_some() { Ok(()) } else { renew_channel_key(tx) }
}

pub fn renew_channel_key(tx: &Tx) -> Result<()> {
    revision(tx)?;
    tx.execute("UPDATE fleet SET channel_key = $1", SigningKey::random()?)
}

/// Makes a change that means nothing, so that the commit fails if the store takes no writes. SQLite
/// commits a transaction that changes nothing even then.
pub fn prove_writable(tx: &Tx) -> Result<()> {
    new_ids(tx, 1).map(drop)
}

/// Reserves `count` consecutive row ids, higher than any given out before. The caller may use only
/// the first `count` numbers of the returned range.
pub fn new_ids(tx: &Tx, count: usize) -> Result<std::ops::RangeFrom<i64>> {
    if count == 0 {
        return Ok(0..);
    }
    let last: i64 = tx.one("UPDATE fleet SET last_id = last_id + $1 RETURNING last_id", count)?;
    Ok(last + 1 - i64::try_from(count)?..)
}
