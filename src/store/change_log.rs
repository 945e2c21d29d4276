//! The changes since a large sealed file was last written whole, so that a small change costs a
//! small write. Each is sealed by itself and appended to two copies, either of which fills the
//! other's gaps.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::atomic::{self, Durability, PRIVATE};
use super::sealed::{COPY_SUFFIXES, Format};

#[derive(Clone, Debug)]
pub struct ChangeLog {
    format: Format,
    copies: [PathBuf; 2],
}

#[derive(Serialize, Deserialize)]
pub struct Numbered<Change> {
    /// The whole file that this change applies to. A power cut may leave an older file's changes.
    pub generation: u64,
    /// From 0.
    pub number: u64,
    pub change: Change,
}

impl ChangeLog {
    pub fn new(format: Format, path: &Path) -> Self {
        Self { format, copies: COPY_SUFFIXES.map(|suffix| atomic::with_suffix(path, suffix)) }
    }

    /// In order, up to the first that both copies have lost.
    pub fn read<Change: DeserializeOwned>(&self, generation: u64) -> Vec<Change> {
        let mut found = BTreeMap::new();
        for copy in &self.copies {
            let read = super::if_present(std::fs::read(copy))
                .inspect_err(|error| tracing::warn!("cannot read {}: {error}", copy.display()));
            let Ok(Some(bytes)) = read else { continue };
            let lines: Vec<_> = bytes.split_inclusive(|byte| *byte == b'\n').collect();
            let sound = lines.windows(2).flat_map(|pair| self.format.open(&pair.concat()));
            let own = sound.filter(|it: &Numbered<Change>| it.generation == generation);
            found.extend(own.map(|it| (it.number, it.change)));
        }
        let changes: Vec<_> = (0..).map_while(|number| found.remove(&number)).collect();
        if !found.is_empty() {
            let [first, _] = &self.copies;
            tracing::warn!("{} and its copy are damaged; recent changes are lost", first.display());
        }
        changes
    }

    /// Returns the bytes added to each copy. After a failure, start a new generation.
    pub fn append(&self, change: &Numbered<impl Serialize>) -> Result<usize> {
        let bytes = self.format.seal(change)?;
        for copy in &self.copies {
            let append = || -> io::Result<()> {
                let mut file = OpenOptions::new().append(true).open(copy)?;
                file.write_all(&bytes)?;
                file.sync_data()
            };
            append().with_context(|| format!("cannot write {}", copy.display()))?;
        }
        Ok(bytes.len())
    }

    pub fn empty(&self) -> Result<()> {
        self.copies
            .iter()
            .try_for_each(|it| atomic::replace(it, &[], PRIVATE, Durability::PowerCut))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_of(directory: &Path, changes: &[&str]) -> ChangeLog {
        let log = ChangeLog::new(Format { kind: "test", version: 1 }, &directory.join("changes"));
        log.empty().unwrap();
        for (change, number) in changes.iter().zip(0..) {
            log.append(&Numbered { generation: 7, number, change }).unwrap();
        }
        log
    }

    #[test]
    fn any_damage_to_one_copy_loses_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let log = log_of(directory.path(), &["a", "b", "c"]);
        let good = std::fs::read(&log.copies[0]).unwrap();
        for (at, copy) in (0..good.len()).flat_map(|at| log.copies.each_ref().map(|it| (at, it))) {
            let mut altered = good.clone();
            altered[at] ^= 1;
            for damaged in [&altered, &good[..at]] {
                std::fs::write(copy, damaged).unwrap();
                assert_eq!(log.read::<String>(7), ["a", "b", "c"]);
            }
            std::fs::write(copy, &good).unwrap();
        }
    }

    #[test]
    fn no_change_is_read_past_a_gap_or_into_another_generation() {
        let directory = tempfile::tempdir().unwrap();
        let log = log_of(directory.path(), &["a", "b", "c"]);
        assert_eq!(log.read::<String>(8), [""; 0]);
        let damaged = std::fs::read_to_string(&log.copies[0]).unwrap().replace("\"b\"", "\"x\"");
        log.copies.iter().for_each(|copy| std::fs::write(copy, &damaged).unwrap());
        assert_eq!(log.read::<String>(7), ["a"]);
    }
}
