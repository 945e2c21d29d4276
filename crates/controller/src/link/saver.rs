//! The saver: the task that writes the alarm log and the outbox (the file of what arrived while the
//! database was unavailable). It signals when each write is on disk, so that the branch which sent
//! the event can be acknowledged.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use vsup_host::store::append;
use vsup_model::text::fingerprint;
use vsup_rescue::alarm::log_line;

use super::Link;
use crate::blocking;
use crate::store::arrivals::{Arrival, Content};
use crate::store::deliveries::{Delivery, DeliveryRow, Fate, Receipt};
use crate::store::outbox::Entry;

const RETRY_EVERY: Duration = Duration::from_secs(2);
/// The most outbox entries that are kept in memory while the disk cannot be written. Further
/// entries are dropped and not acknowledged, so their branches send them again.
const MAX_UNSAVED: usize = 20_000;

pub struct Saver {
    link: Link,
    entries: RefCell<Vec<Entry>>,
    lines: RefCell<Vec<(String, Delivery)>>,
    /// Hashes of the lines recently written to the alarm log, in two sets: the newer and the older.
    /// The database and the copy in memory may both queue the same line, and these hashes keep it
    /// from being logged twice.
    known_lines: RefCell<[HashSet<u64>; 2]>,
    /// `wanted` counts the calls of [`Saver::save`] that had something to write. `saved` counts how
    /// many of those calls have their data on disk.
    wanted: watch::Sender<u64>,
    saved: watch::Sender<u64>,
}

#[derive(Clone)]
pub struct Ticket {
    number: u64,
    saved: watch::Receiver<u64>,
}

impl Ticket {
    pub async fn on_disk(mut self, limit: Duration) -> Result<()> {
        let waited = timeout(limit, self.saved.wait_for(|count| *count >= self.number)).await;
        waited.ok().context("the controller cannot write to its disk")??;
        Ok(())
    }
}

impl Saver {
    pub fn start(link: Link) -> Rc<Self> {
        let saver = Rc::new(Self {
            link,
            entries: RefCell::default(),
            lines: RefCell::default(),
            known_lines: RefCell::default(),
            wanted: watch::Sender::new(0),
            saved: watch::Sender::new(0),
        });
        tokio::task::spawn_local(saver.clone().run());
        saver
    }

    pub fn save(&self, entries: Vec<Entry>, rows: Vec<DeliveryRow>) -> Ticket {
        let has_work = !entries.is_empty() || !rows.is_empty();
        let room = MAX_UNSAVED.saturating_sub(self.entries.borrow().len());
        let overflows = entries.len() > room;
        self.entries.borrow_mut().extend(entries.into_iter().take(room));
        for DeliveryRow { delivery, .. } in rows {
            let line =
                log_line::of(&delivery.event, &self.link.store.config.tenant, delivery.queued_at);
            self.lines.borrow_mut().push((line, delivery));
        }
        self.wanted.send_modify(|count| *count += u64::from(has_work));
        let number = if overflows { u64::MAX } else { *self.wanted.borrow() };
        Ticket { number, saved: self.saved.subscribe() }
    }

    /// Waits up to `limit` for the pending entries to be written to the outbox file. Returns the
    /// arrivals of the entries that are still unwritten.
    pub async fn unsaved_after(&self, limit: Duration) -> Vec<Arrival> {
        if !self.entries.borrow().is_empty() {
            let _ = self.save(Vec::new(), Vec::new()).on_disk(limit).await;
        }
        self.entries.borrow().iter().map(|entry| entry.arrival.clone()).collect()
    }

    /// Drops the entries that are waiting to be written to the outbox file. Call this only once the
    /// database has all the arrivals that [`Self::unsaved_after`] returned.
    pub fn forget_unsaved(&self) {
        self.entries.borrow_mut().clear();
    }

    async fn run(self: Rc<Self>) {
        let mut wanted = self.wanted.subscribe();
        // After a start or a failed write, some of the pending lines may be in the alarm log
        // already. While this flag is set, a write checks the log and skips such lines.
        let mut is_unsure = true;
        loop {
            let _ = wanted.wait_for(|count| *count > *self.saved.borrow()).await;
            let count = *wanted.borrow();
            let written = self.write(is_unsure).await;
            let warning = |error| format!("alarms are not being acknowledged: {error:#}");
            self.link.warnings.set("saver", written.as_ref().err().map(warning));
            match written {
                Ok(has_logged) => {
                    is_unsure &= !has_logged;
                    self.saved.send_replace(count);
                }
                Err(_) => {
                    is_unsure = true;
                    sleep(RETRY_EVERY).await;
                }
            }
        }
    }

    /// Writes the pending outbox entries and alarm log lines to disk, and returns whether there
    /// were any log lines. If `is_unsure` is set, lines that the log file already has are skipped.
    async fn write(&self, is_unsure: bool) -> Result<bool> {
        let entries = self.entries.borrow().clone();
        let line_count = self.lines.borrow().len();
        if let Some(last) = entries.last().map(|entry| entry.arrival.key) {
            let store = self.link.store.clone();
            blocking(move || store.outbox.add(&entries)).await?;
            let mut entries = self.entries.borrow_mut();
            let saved = entries.iter().position(|entry| entry.arrival.key == last);
            entries.drain(..saved.map_or(0, |last| last + 1));
        }
        if line_count == 0 {
            return Ok(false);
        }
        let new_lines = self.new_lines(line_count);
        let path = self.link.store.config.dirs.log.join("alarms");
        blocking(move || {
            if is_unsure {
                append::durably_again(&path, new_lines)
            } else {
                append::durably(&path, &new_lines)
            }
        })
        .await?;
        let [latest, before] = &mut *self.known_lines.borrow_mut();
        for (line, Delivery { consumer, event, .. }) in self.lines.borrow_mut().drain(..line_count)
        {
            latest.insert(fingerprint(line));
            self.link
                .note(Content::Receipt(Receipt { consumer, event, fate: Fate::Settled }.into()));
        }
        if latest.len() > MAX_UNSAVED {
            *before = std::mem::take(latest);
        }
        Ok(true)
    }

    /// Returns the first `count` pending alarm log lines, without duplicates and without the lines
    /// that this process has recently written.
    fn new_lines(&self, count: usize) -> Vec<String> {
        let known = self.known_lines.borrow();
        let mut taken = HashSet::new();
        let mut is_new =
            |key: u64| known.iter().all(|known| !known.contains(&key)) && taken.insert(key);
        let lines = self.lines.borrow();
        lines
            .iter()
            .take(count)
            .map(|(line, _)| line.clone())
            .filter(|line| is_new(fingerprint(line)))
            .collect()
    }
}
