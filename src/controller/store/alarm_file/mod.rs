//! The alarm table on disk: the whole of it now and then, and in between only what changed.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::config::dirs::Dirs;
use crate::controller::policy::alarm_table::{AlarmTable, Changes};
use crate::store::change_log::{ChangeLog, Numbered};
use crate::store::sealed::{Format, Sealed};

const WHOLE: Format = Format { kind: "board", version: 2 };
const CHANGES: Format = Format { kind: "board-changes", version: 1 };
/// The table is rewritten once its changes outgrow both it and this size. So the cost of a change
/// stays the same, however large the table.
const LEAST_ROOM: usize = 256 << 10;

#[derive(Default, Serialize, Deserialize)]
pub struct Stored {
    #[serde(rename = "board")]
    pub table: AlarmTable,
    /// Lines that may not be in the alarm log yet. Stored first, so that a crash between the two
    /// writes neither loses nor repeats one.
    pub unlogged: Vec<String>,
    /// Ties changes to this very file.
    #[serde(default)]
    generation: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Changed {
    #[serde(rename = "board")]
    table: Changes,
    unlogged: Vec<String>,
}

pub enum Commit {
    Whole(Stored),
    Change(Numbered<Changed>, usize),
}

/// Where the next change goes. With none, as after a start or a failure, the whole is written.
pub struct Position {
    generation: u64,
    number: u64,
    room: usize,
}

#[derive(Clone)]
pub struct AlarmFile {
    whole: Sealed,
    changes: ChangeLog,
}

impl Stored {
    /// What to write, to bring the disk from `position` up to date.
    pub fn commit(&mut self, position: Option<Position>) -> Commit {
        let (table, unlogged) = (self.table.take_changes(), self.unlogged.clone());
        match position {
            Some(Position { generation, number, room: room @ 1.. }) => {
                let change = Changed { table, unlogged };
                Commit::Change(Numbered { generation, number, change }, room)
            }
            Some(_) | None => {
                let generation = fastrand::u64(1..);
                Commit::Whole(Self { table: self.table.clone(), unlogged, generation })
            }
        }
    }
}

impl AlarmFile {
    pub fn of(dirs: &Dirs) -> Self {
        Self {
            whole: Sealed::durable(WHOLE, &dirs.state.join("board")),
            changes: ChangeLog::new(CHANGES, &dirs.state.join("board-changes")),
        }
    }

    pub fn read(&self) -> Result<Option<Stored>> {
        let Some(mut stored) = self.whole.read::<Stored>()? else { return Ok(None) };
        for Changed { table, unlogged } in self.changes.read(stored.generation) {
            stored.table.apply(table);
            stored.unlogged = unlogged;
        }
        Ok(Some(stored))
    }

    pub fn write(&self, commit: &Commit) -> Result<Position> {
        match commit {
            Commit::Whole(stored) => {
                let room = self.whole.write_counting(stored)?.max(LEAST_ROOM);
                self.changes.empty()?;
                Ok(Position { generation: stored.generation, number: 0, room })
            }
            Commit::Change(change, room) => {
                let room = room.saturating_sub(self.changes.append(change)?);
                Ok(Position { generation: change.generation, number: change.number + 1, room })
            }
        }
    }
}

#[cfg(test)]
mod tests;
