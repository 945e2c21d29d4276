//! Reads an earlier release's SQLite store (formats 1 and 2). That store is two files with the same
//! rows, and each row is a name and a JSON body.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use vsup_model::text::fingerprint;
use vsup_policy::alarm_queue::ConsumerKey;

use super::Dump;
use crate::enrolment::audit::Audit;
use crate::policy::ledger::Past;
use crate::store::backups;
use crate::store::sql::{Damaged, Database, Tx};

#[derive(Deserialize)]
struct Row {
    name: String,
    number: i64,
    body: String,
    checksum: i64,
}

/// Decides which of the old store's two files to use: the one with the greater stamp. A backup wins
/// over a file that is not a backup, and otherwise the higher revision wins.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct Stamp {
    is_backup: bool,
    revision: u64,
}

#[derive(Default, Deserialize)]
struct Summary {
    highest: Option<IpAddr>,
}

#[derive(Default, Deserialize)]
struct LastCommit {
    consumers: Vec<ConsumerKey>,
    unlogged: Vec<String>,
}

#[derive(Deserialize)]
struct Position {
    fleet: i64,
}

/// The history lines and audit entries that a controller had stored locally, and had not yet sent
/// to its PostgreSQL database.
#[derive(Deserialize)]
struct Unsent {
    history: Vec<(String, Past)>,
    audit: Vec<Audit>,
}

pub fn paths(state_dir: &Path) -> [PathBuf; 2] {
    ["store.a.sqlite", "store.b.sqlite"].map(|name| state_dir.join(name))
}

/// Reads the better of the old store's two files: an undamaged one, and of two undamaged ones the
/// backup or else the newer. Returns `None` if neither exists, and fails if none can be read.
pub fn read_best(state_dir: &Path) -> Result<Option<Dump>> {
    let mut sound = Vec::new();
    let mut failure = None;
    for path in paths(state_dir).iter().filter(|path| path.exists()) {
        let copy = Database::memory(Some(path))?;
        let stamp = copy.read(|tx| backups::verify(tx).and_then(|()| meta::<Stamp>(tx, "stamp")));
        match stamp.and_then(|stamp| Ok((stamp, read(&copy)?))) {
            Ok(found) => sound.push(found),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    match sound.into_iter().max_by(|(one, _), (other, _)| one.cmp(other)) {
        Some((_, dump)) => Ok(Some(dump)),
        None => failure.map_or(Ok(None), Err),
    }
}

/// Reads the second of the old store's two files, unless it is unreadable or is a backup. When the
/// first file is a backup, `read_best` prefers that, so the second must be read separately.
pub fn read_second(state_dir: &Path) -> Option<Dump> {
    let [_, second] = paths(state_dir);
    let copy = Database::memory(Some(&second)).ok()?;
    read(&copy).ok().filter(|dump| !dump.is_backup)
}

pub fn read(copy: &Database) -> Result<Dump> {
    copy.read(|tx| {
        let stamp: Stamp = meta(tx, "stamp")?.context(Damaged)?;
        let commit: LastCommit = meta(tx, "commit")?.unwrap_or_default();
        let mut dump = Dump {
            fleet_id: meta::<Position>(tx, "position")?.map(|position| position.fleet),
            records: rows(tx, "alarms", "TRUE")?.into_iter().collect(),
            queues: commit.consumers.into_iter().map(|key| (key, Vec::new())).collect(),
            history: rows(tx, "history", "TRUE")?,
            unlogged: commit.unlogged,
            is_backup: stamp.is_backup,
            ..Dump::default()
        };
        let enrolment = &mut dump.enrolment;
        enrolment.branches = rows(tx, "branches", "TRUE")?.into_iter().collect();
        enrolment.revoked = rows(tx, "revoked", "TRUE")?.into_iter().map(|(_, key)| key).collect();
        enrolment.highest = meta::<Summary>(tx, "enrolment")?.unwrap_or_default().highest;
        enrolment.common = meta(tx, "common")?.unwrap_or_default();
        for (consumer, event) in rows(tx, "queues", "TRUE")? {
            dump.queues.entry(ConsumerKey(consumer)).or_default().push(event);
        }
        // Format 1 has no audit log.
        if tx.one::<i64>("PRAGMA user_version", ())? > 1 {
            dump.audit = rows(tx, "audit", "TRUE")?;
        }
        for (_, unsent) in rows::<Unsent>(tx, "meta", "name = 'outbox'")? {
            let history = unsent.history.into_iter().filter(|line| !dump.history.contains(line));
            let history: Vec<_> = history.collect();
            dump.history.extend(history);
            for entry in unsent.audit {
                if dump.audit.iter().all(|(_, known)| *known != entry) {
                    dump.audit.push((entry.branch.to_lowercase(), entry));
                }
            }
        }
        Ok(dump)
    })
}

fn meta<T: DeserializeOwned>(tx: &Tx, name: &str) -> Result<Option<T>> {
    Ok(rows(tx, "meta", &format!("name = '{name}'"))?.pop().map(|(_, value)| value))
}

fn rows<T: DeserializeOwned>(tx: &Tx, table: &str, condition: &str) -> Result<Vec<(String, T)>> {
    let select = format!("SELECT * FROM {table} WHERE {condition} ORDER BY number");
    let parse = |Row { name, number, body, checksum }| {
        let content = [name.as_bytes(), &number.to_be_bytes(), body.as_bytes()].concat();
        ensure!(fingerprint(content).cast_signed() == checksum, Damaged);
        Ok((name, serde_json::from_str(&body).ok().context(Damaged)?))
    };
    tx.select(&select, ())?.into_iter().map(parse).collect()
}
