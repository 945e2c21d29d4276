//! Reads the files in which the first release kept the enrolment and the alarm table (the *board*).
//! The files are *sealed*: each has a checksum, and is kept in two copies.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vsup_host::store::sealed::{COPY_SUFFIXES, Format, Sealed};
use vsup_model::alarm::AlarmEvent;
use vsup_policy::alarm_queue::ConsumerKey;

use super::Dump;
use crate::enrolment;
use crate::policy::record::BranchRecord;

pub const WHOLE: Format = Format { kind: "board", version: 2 };
pub const CHANGES: Format = Format { kind: "board-changes", version: 1 };

#[derive(Default, Serialize, Deserialize)]
struct Whole {
    board: Board,
    unlogged: Vec<String>,
    #[serde(default)]
    generation: u64,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Board {
    branches: BTreeMap<String, BranchRecord>,
    queues: BTreeMap<ConsumerKey, Owed>,
}

#[derive(Serialize, Deserialize)]
struct Owed {
    owed: Vec<AlarmEvent>,
}

#[derive(Serialize, Deserialize)]
struct Numbered {
    /// Which version of the alarm table's file this change applies to. A power cut may have left
    /// changes to an older version in the file of changes, and those are ignored.
    generation: u64,
    number: u64,
    change: Change,
}

#[derive(Serialize, Deserialize)]
struct Change {
    board: BoardChange,
    unlogged: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct BoardChange {
    records: BTreeMap<String, Option<BranchRecord>>,
    /// The events that were queued for every consumer.
    published: Vec<AlarmEvent>,
    delivered: Vec<(ConsumerKey, String)>,
}

/// Returns the paths of the first release's store files that exist in `state_dir`.
pub fn files(state_dir: &Path) -> Vec<PathBuf> {
    let copies = |name| COPY_SUFFIXES.map(|suffix| state_dir.join(format!("{name}{suffix}")));
    let all = ["enrolment", "board", "board-changes"].into_iter().flat_map(copies);
    all.filter(|path| path.exists()).collect()
}

pub fn read(state_dir: &Path) -> Result<Dump> {
    let enrolment = Sealed::durable(enrolment::FORMAT, &state_dir.join("enrolment"));
    let enrolment = enrolment.not_held().read()?.unwrap_or_default();
    // If the alarm table cannot be read, warn and go on with an empty one, so that the controller
    // can still start. Branches re-send their active alarms, which fills the table again.
    let whole = Sealed::durable(WHOLE, &state_dir.join("board")).not_held().read::<Whole>();
    let whole = whole.inspect_err(|error| tracing::warn!("the alarm table is lost: {error:#}"));
    let Whole { board, unlogged, generation } = whole.ok().flatten().unwrap_or_default();
    let mut dump = Dump {
        enrolment,
        records: board.branches,
        queues: board.queues.into_iter().map(|(key, queue)| (key, queue.owed)).collect(),
        unlogged,
        ..Dump::default()
    };
    for Change { board, unlogged } in changes(state_dir, generation) {
        dump.unlogged = unlogged;
        for (name, record) in board.records {
            match record {
                Some(record) => dump.records.insert(name, record),
                None => dump.records.remove(&name),
            };
        }
        for queue in dump.queues.values_mut() {
            queue.extend(board.published.iter().cloned());
        }
        for (key, id) in board.delivered {
            dump.queues.entry(key).and_modify(|queue| remove_delivered(queue, &id));
        }
    }
    Ok(dump)
}

/// Reads the changes made to this `generation` of the alarm table, in order, from both copies of
/// the file of changes. Stops at the first change that neither copy has intact.
fn changes(state_dir: &Path, generation: u64) -> Vec<Change> {
    let mut found = BTreeMap::new();
    for suffix in COPY_SUFFIXES {
        let bytes =
            std::fs::read(state_dir.join(format!("board-changes{suffix}"))).unwrap_or_default();
        let lines: Vec<_> = bytes.split_inclusive(|byte| *byte == b'\n').collect();
        let sound = lines.windows(2).flat_map(|pair| CHANGES.open::<Numbered>(&pair.concat()));
        found.extend(
            sound.filter(|one| one.generation == generation).map(|one| (one.number, one.change)),
        );
    }
    (0..).map_while(|number| found.remove(&number)).collect()
}

/// Removes the delivered event `id` from a consumer's queue. Also removes the earlier events of the
/// same alarm, which would otherwise reach the consumer after the newer event.
fn remove_delivered(owed: &mut Vec<AlarmEvent>, id: &str) {
    let Some(at) = owed.iter().position(|event| event.id == id) else { return };
    let delivered = owed[at].clone();
    owed.extract_if(..=at, |event| event.is_about_same_alarm(&delivered)).for_each(drop);
}
