//! The sealed snapshots under `STATE_DIR/snapshots`.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::model::name::SnapshotName;
use crate::model::snapshot::Snapshot;
use crate::store::atomic::{self, Durability};
use crate::store::lock;
use crate::store::sealed::{COPY_SUFFIXES, Format, Sealed};

const FORMAT: Format = Format { kind: "snapshot", version: 1 };

pub struct Store {
    dir: PathBuf,
}

/// All snapshots, in the order in which they are tried.
#[derive(Default)]
pub struct Snapshots {
    pub usable: Vec<(SnapshotName, Arc<Snapshot>)>,
    pub damaged: Vec<(SnapshotName, String)>,
}

impl Store {
    pub fn new(state_dir: &Path) -> Self {
        Self { dir: state_dir.join("snapshots") }
    }

    pub fn save(&self, name: &SnapshotName, snapshot: &Snapshot) -> Result<()> {
        atomic::make_dir(&self.dir, 0o700, Durability::PowerCut)?;
        let _lock = lock::directory(&self.dir)?;
        self.sealed(name).write(snapshot)
    }

    pub fn remove(&self, name: &SnapshotName) -> Result<()> {
        ensure!(self.names()?.contains(name), "there is no snapshot {name}");
        let _lock = lock::directory(&self.dir)?;
        self.sealed(name).remove()
    }

    /// Heals a damaged copy on the way.
    pub fn load(&self) -> Result<Snapshots> {
        let mut names: Vec<_> = self.names()?.into_iter().collect();
        names.sort_by_key(SnapshotName::rank);
        let mut stored = Snapshots::default();
        // A stuck importer must not keep a rescue from its snapshots.
        let _lock = names.first().map(|_| lock::directory(&self.dir));
        for name in names {
            match self.sealed(&name).read() {
                Ok(Some(snapshot)) => stored.usable.push((name, snapshot)),
                Ok(None) => {}
                Err(error) => stored.damaged.push((name, format!("{error:#}"))),
            }
        }
        Ok(stored)
    }

    fn names(&self) -> Result<BTreeSet<SnapshotName>> {
        let entries = match std::fs::read_dir(&self.dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(BTreeSet::new()),
            entries => entries.with_context(|| format!("cannot read {}", self.dir.display()))?,
        };
        let name_of = |file: &str| {
            COPY_SUFFIXES.iter().find_map(|suffix| file.strip_suffix(suffix)?.parse().ok())
        };
        Ok(entries.flatten().filter_map(|entry| name_of(entry.file_name().to_str()?)).collect())
    }

    fn sealed(&self, name: &SnapshotName) -> Sealed {
        Sealed::durable(FORMAT, &self.dir.join(&**name))
    }
}

#[test]
fn samples_open_whole() {
    FORMAT.assert_samples_open_whole::<Snapshot>();
}
