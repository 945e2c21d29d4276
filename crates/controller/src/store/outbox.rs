//! The outbox: a local SQLite file that keeps the alarms, check-ins and delivery receipts which a
//! controller took in while its database was unavailable, until they are applied to the database.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;

use super::arrivals::{Arrival, Content};
use super::deliveries::Fate;
use super::files;
use super::sql::{Database, Journal};
use crate::policy::signs::Outcome;

const SCHEMA: &str = "PRAGMA user_version = 1; CREATE TABLE outbox
    (number INTEGER PRIMARY KEY AUTOINCREMENT, slot TEXT UNIQUE, arrival JSON NOT NULL)";

pub struct Outbox {
    pub path: PathBuf,
    pub database: Database,
}

#[derive(Clone)]
pub struct Entry {
    /// An optional key that is unique in the outbox. A later entry with the same key replaces this
    /// entry, so that repeats such as a branch's routine check-ins do not pile up.
    slot: Option<String>,
    pub arrival: Arrival,
}

#[derive(Deserialize)]
pub struct Stored {
    pub number: i64,
    pub arrival: Arrival,
}

impl Entry {
    pub fn new(arrival: Arrival, outcome: &Outcome) -> Self {
        let slot = match &arrival.content {
            Content::Sign { .. } if outcome.is_news => None,
            Content::Sign { branch, sign, .. } => Some(format!("{branch} {}", sign.kind())),
            Content::Login(news) => {
                Some(format!("{} login {} {}", news.branch, news.id, news.visitor.is_some()))
            }
            Content::WentAlone => Some("alone".into()),
            Content::Receipt(receipt) if receipt.fate == Fate::SentAlone => Some(format!(
                "{} {} {}",
                receipt.consumer.0, receipt.event.id, receipt.event.branch
            )),
            Content::OldKeyCalled { .. } | Content::Receipt(_) | Content::Audit(_) => None,
        };
        Self { slot, arrival }
    }
}

impl Outbox {
    pub fn new(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join("outbox.sqlite");
        Ok(Self { database: Database::file(&path, Journal::Rollback)?, path })
    }

    pub fn add(&self, entries: &[Entry]) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        self.database.write_back()?;
        files::create_if_absent(&self.path, |tx| tx.script(SCHEMA))?;
        let rows = entries.iter().map(|entry| (&entry.slot, &entry.arrival));
        let replace = "REPLACE INTO outbox (slot, arrival) VALUES ($1, $2)";
        self.database.write(|tx| tx.execute_each(replace, rows))
    }

    /// Up to `count` entries with a number above `after`, in order.
    pub fn after(&self, after: i64, count: usize) -> Result<Vec<Stored>> {
        if !self.path.exists() {
            return Ok(Vec::new());
        }
        let select =
            "SELECT number, arrival FROM outbox WHERE number > $1 ORDER BY number LIMIT $2";
        let read = self.database.read(|tx| tx.select(select, (after, count)));
        read.or_else(|error| {
            // If the outbox file is damaged, set it aside and treat it as empty, so that the
            // controller can go on. Branches re-send their active alarms, so those are not lost.
            let warning = files::set_aside_if_damaged(&self.path, &self.database, error)?;
            tracing::warn!("{warning}");
            Ok(Vec::new())
        })
    }

    pub fn remove_up_to(&self, number: i64) -> Result<()> {
        self.database.write(|tx| tx.execute("DELETE FROM outbox WHERE number <= $1", number))
    }
}
