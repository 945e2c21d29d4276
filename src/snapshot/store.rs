//! The sealed snapshots: twice under `STATE_DIR/snapshots`, and once beside the config, so that a
//! rescue needs only one of the two disks.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::config::dirs::Dirs;
use crate::model::name::SnapshotName;
use crate::model::snapshot::Snapshot;
use crate::store::atomic::{self, Durability, PRIVATE};
use crate::store::sealed::{COPY_SUFFIXES, Format, Sealed};
use crate::store::{lock, mounts};

const FORMAT: Format = Format { kind: "snapshot", version: 1 };
const SPARE_SUFFIX: &str = ".c";

pub struct Store {
    config: PathBuf,
    dir: PathBuf,
    spare_dir: PathBuf,
}

/// All snapshots, in the order in which they are tried.
#[derive(Default)]
pub struct Snapshots {
    pub usable: Vec<(SnapshotName, Arc<Snapshot>)>,
    pub damaged: Vec<(SnapshotName, String)>,
    /// About copies that could not be brought in step.
    pub warnings: Vec<String>,
}

impl Store {
    pub fn new(state_dir: &Path, config: &Path) -> Self {
        Self {
            config: config.to_owned(),
            dir: state_dir.join("snapshots"),
            spare_dir: Dirs::beside(config, "snapshots"),
        }
    }

    /// Returns warnings.
    pub fn save(&self, name: &SnapshotName, snapshot: &Snapshot) -> Result<Vec<String>> {
        atomic::make_dir(&self.dir, 0o700, Durability::PowerCut)?;
        let _lock = lock::directory(&self.dir)?;
        self.main(name).write(snapshot)?;
        let spare = self.write_spare(name, snapshot);
        Ok(spare.err().into_iter().chain(self.unmounted_warning()).collect())
    }

    /// Replaces `base`, unless an operator has done so meanwhile. The next reading mends the spare.
    pub fn update(&self, name: &SnapshotName, base: &Snapshot, new: &Snapshot) -> Result<()> {
        // The old snapshot would be back with the mount, after its key has ended.
        ensure!(mounts::missing_for(&self.dir).is_none(), "state_dir is not mounted");
        let _lock = lock::directory(&self.dir)?;
        ensure!(self.main(name).read()?.as_ref() == Some(base), "it was replaced meanwhile");
        // A spare that cannot be replaced would be left with a key that has ended.
        if new.credential != base.credential && self.spare_names().contains(name) {
            self.write_spare(name, base).map_err(anyhow::Error::msg)?;
        }
        self.main(name).write(new)
    }

    /// Returns warnings.
    pub fn remove(&self, name: &SnapshotName) -> Result<Vec<String>> {
        let has_spare = self.spare_names().contains(name);
        let listed = has_spare && !self.removal_mark(name).exists();
        ensure!(listed || self.main_names()?.contains(name), "there is no snapshot {name}");
        atomic::make_dir(&self.dir, 0o700, Durability::PowerCut)?;
        let _lock = lock::directory(&self.dir)?;
        let spare = if has_spare { self.remove_spare(name) } else { Ok(()) };
        if spare.is_err() {
            atomic::replace(&self.removal_mark(name), b"", PRIVATE, Durability::PowerCut)?;
        }
        self.main(name).remove()?;
        Ok(spare.err().into_iter().chain(self.unmounted_warning()).collect())
    }

    /// `vsup snapshot remove` leaves the directory, so without that they were deleted by accident.
    pub fn write_back(&self, known: &[(SnapshotName, Arc<Snapshot>)]) -> Result<()> {
        if known.is_empty() || self.dir.exists() || mounts::missing_for(&self.dir).is_some() {
            return Ok(());
        }
        if let Some(state) = self.dir.parent() {
            atomic::make_dir(state, 0o700, Durability::PowerCut)?;
        }
        known.iter().try_for_each(|(name, snapshot)| self.main(name).write(snapshot))
    }

    /// Heals a damaged or missing copy on the way.
    pub fn load(&self) -> Result<Snapshots> {
        let mut names = self.spare_names();
        match self.main_names() {
            Ok(main) => names.extend(main),
            Err(error) if names.is_empty() => return Err(error),
            Err(_) => {}
        }
        let mut names: Vec<_> = names.into_iter().collect();
        names.sort_by_key(SnapshotName::rank);
        let mut stored = Snapshots::default();
        // A stuck importer must not keep a rescue from its snapshots.
        let _lock = names.first().map(|_| lock::directory(&self.dir));
        let mounted = mounts::missing_for(&self.dir).is_none();
        for name in names {
            // Beneath a mount point there is at most what was imported during some earlier outage.
            let spare = (!mounted).then(|| self.spare(&name).read().ok().flatten()).flatten();
            match spare.map_or_else(|| self.read(&name, &mut stored.warnings), |it| Ok(Some(it))) {
                Ok(Some(snapshot)) => stored.usable.push((name, Arc::new(snapshot))),
                Ok(None) => {}
                Err(error) => stored.damaged.push((name, format!("{error:#}"))),
            }
        }
        Ok(stored)
    }

    /// Whether `STATE_DIR` itself has a usable snapshot.
    pub fn has_main_copy(&self) -> bool {
        let _lock = lock::directory(&self.dir);
        let usable = |name| matches!(self.main(name).read::<Snapshot>(), Ok(Some(_)));
        self.main_names().unwrap_or_default().iter().any(usable)
    }

    /// The main copies come first: the spare one is out of date if its directory is read-only.
    fn read(&self, name: &SnapshotName, warnings: &mut Vec<String>) -> Result<Option<Snapshot>> {
        let (main, spare) = (self.main(name).read(), self.spare(name).read::<Snapshot>());
        let removed = self.removal_mark(name).exists();
        match (main, spare) {
            (Ok(Some(main)), spare) => {
                if removed || spare.ok().flatten().as_ref() != Some(&main) {
                    warnings.extend(self.write_spare(name, &main).err());
                }
                Ok(Some(main))
            }
            (main, _) if removed => {
                warnings.extend(self.remove_spare(name).err());
                main
            }
            (_, Ok(Some(spare))) => {
                warnings.extend(self.restore_main(name, &spare).err().map(|error| {
                    format!("snapshot {name} has only its copy beside the config: {error:#}")
                }));
                Ok(Some(spare))
            }
            (Ok(None), spare) => spare,
            (Err(error), _) => Err(error),
        }
    }

    fn restore_main(&self, name: &SnapshotName, snapshot: &Snapshot) -> Result<()> {
        // A cut-off config can name a wrong `state_dir`. With snapshots in it, vsup would move there.
        let last = Dirs::last_used(&self.config).unwrap_or_else(Dirs::branch).state;
        let in_use = self.dir.is_dir() || self.dir.parent() == Some(&last);
        ensure!(in_use, "{} does not exist", self.dir.display());
        self.main(name).write(snapshot)?;
        tracing::warn!("restored snapshot {name} from its copy beside the config");
        Ok(())
    }

    fn write_spare(&self, name: &SnapshotName, snapshot: &Snapshot) -> Result<(), String> {
        self.spare(name).write(snapshot).and_then(|()| self.unmark(name)).map_err(|error| {
            format!("snapshot {name} has no current copy beside the config: {error:#}")
        })
    }

    fn remove_spare(&self, name: &SnapshotName) -> Result<(), String> {
        self.spare(name).remove().and_then(|()| self.unmark(name)).map_err(|error| {
            format!("the removed snapshot {name} still has its copy beside the config: {error:#}")
        })
    }

    /// Keeps a spare copy that could not be deleted from bringing a removed snapshot back.
    fn removal_mark(&self, name: &SnapshotName) -> PathBuf {
        self.dir.join(format!("{name}.removed"))
    }

    fn unmark(&self, name: &SnapshotName) -> Result<()> {
        let mark = self.removal_mark(name);
        if mark.exists() {
            std::fs::remove_file(&mark)
                .with_context(|| format!("cannot remove {}", mark.display()))?;
        }
        Ok(())
    }

    fn unmounted_warning(&self) -> Option<String> {
        let point = mounts::missing_for(&self.dir)?;
        Some(format!("{} is not mounted; run this command again once it is", point.display()))
    }

    fn main_names(&self) -> Result<BTreeSet<SnapshotName>> {
        names_in(&self.dir, &COPY_SUFFIXES)
    }

    fn spare_names(&self) -> BTreeSet<SnapshotName> {
        names_in(&self.spare_dir, &[SPARE_SUFFIX]).unwrap_or_default()
    }

    fn main(&self, name: &SnapshotName) -> Sealed {
        Sealed::durable(FORMAT, &self.dir.join(&**name)).not_held()
    }

    fn spare(&self, name: &SnapshotName) -> Sealed {
        Sealed::single(FORMAT, &self.spare_dir.join(format!("{name}{SPARE_SUFFIX}")))
    }
}

fn names_in(dir: &Path, suffixes: &[&str]) -> Result<BTreeSet<SnapshotName>> {
    let entries = match std::fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(BTreeSet::new()),
        entries => entries.with_context(|| format!("cannot read {}", dir.display()))?,
    };
    let name_of =
        |file: &str| suffixes.iter().find_map(|suffix| file.strip_suffix(suffix)?.parse().ok());
    Ok(entries.flatten().filter_map(|entry| name_of(entry.file_name().to_str()?)).collect())
}

#[test]
fn samples_open_whole() {
    FORMAT.assert_samples_open_whole::<Snapshot>();
}
