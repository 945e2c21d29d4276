//! Reads an earlier release's PostgreSQL database (format 1), in which each row is a name and a
//! JSON body.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use vsup_policy::alarm_queue::ConsumerKey;

use super::Dump;
use crate::policy::record::BranchRecord;
use crate::store::sql::Tx;

const TABLES: &str =
    "format, fleet, revisions, branches, revoked, records, queues, history, audit, sessions";

#[derive(Deserialize)]
struct Row {
    /// The row's name, encoded in hexadecimal. The name of a branch that a hub relays for may
    /// contain a NUL, which PostgreSQL's text type cannot hold.
    name: String,
    body: String,
}

#[derive(Deserialize)]
struct Fleet {
    id: i64,
    highest: String,
    common: String,
}

/// The JSON body of a row of the old `records` table, with one branch's alarms. If the record was
/// deleted, the JSON has another field instead of `kept`, and `kept` is `None`.
#[derive(Deserialize)]
struct Shared {
    kept: Option<BranchRecord>,
}

/// Reads all the tables of the old format into memory, and then drops them from the database.
pub fn take_out(tx: &Tx) -> Result<Dump> {
    tx.script(&format!("LOCK TABLE {TABLES}"))?;
    // The `fleet` table should have one row. It has a second, empty one if a dump was restored
    // while a controller was running, so pick the row with the most content.
    let fullest = "SELECT * FROM fleet ORDER BY highest = 'null', length(common) DESC";
    let fleet: Fleet = tx.one(fullest, ())?;
    let records = rows::<Shared>(tx, "name", "records")?.into_iter();
    let mut dump = Dump {
        fleet_id: Some(fleet.id),
        records: records.filter_map(|(name, shared)| Some((name, shared.kept?))).collect(),
        history: rows(tx, "branch", "history ORDER BY time, place")?,
        audit: rows(tx, "branch", "audit ORDER BY place")?,
        ..Dump::default()
    };
    let enrolment = &mut dump.enrolment;
    enrolment.branches = rows(tx, "name", "branches WHERE body IS NOT NULL")?.into_iter().collect();
    let revoked: Vec<i64> = tx.select("SELECT fingerprint FROM revoked", ())?;
    enrolment.revoked = revoked.into_iter().map(i64::cast_unsigned).collect();
    enrolment.highest = parse(&fleet.highest)?;
    enrolment.common = parse(&fleet.common)?;
    for (consumer, event) in rows(tx, "convert_to(consumer, 'UTF8')", "queues ORDER BY place")? {
        dump.queues.entry(ConsumerKey(consumer)).or_default().push(event);
    }
    tx.script(&format!("DROP TABLE {TABLES}"))?;
    Ok(dump)
}

fn rows<T: DeserializeOwned>(tx: &Tx, name: &str, from: &str) -> Result<Vec<(String, T)>> {
    let mut all = Vec::new();
    tx.pages(&format!("SELECT encode({name}, 'hex') AS name, body FROM {from}"), (), |page| {
        for Row { name, body } in page.parse()? {
            all.push((String::from_utf8(hex::decode(name)?)?, parse(&body)?));
        }
        Ok(())
    })?;
    Ok(all)
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    // Drop the JSON parser's error message, because it may quote a secret key from the row.
    serde_json::from_str(json).ok().context("the database has a row that this release cannot read")
}
