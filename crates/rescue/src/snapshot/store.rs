//! The sealed snapshots, stored twice under `STATE_DIR/snapshots` and once beside the config, so
//! that a rescue needs only one of the two disks. Either disk may be restored to an older state, so
//! the newer copy wins.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use vsup_host::store::atomic::Durability;
use vsup_host::store::sealed::{COPY_SUFFIXES, Sealed};
use vsup_host::store::{atomic, lock, locked, mounts};
use vsup_model::config::dirs::Dirs;
use vsup_model::name::SnapshotName;
use vsup_model::snapshot::Snapshot;

use super::copy::{FORMAT, StoredCopy};
use super::spares;
use super::spares::Spares;

pub struct Store {
    config: PathBuf,
    dir: PathBuf,
    spares: Spares,
    /// The copy of each snapshot that was last loaded. If the files are later lost or damaged, this
    /// may be the only good copy left.
    last_loaded: Mutex<BTreeMap<SnapshotName, StoredCopy>>,
}

/// All snapshots, in the order in which they are tried.
#[derive(Default)]
pub struct Snapshots {
    pub usable: Vec<(SnapshotName, Arc<Snapshot>)>,
    /// Spare copies (from beside the config) that conflict with their main copy in `usable`, where
    /// either may be the newer. Only opening a tunnel shows which copy is right.
    pub rivals: Vec<(SnapshotName, Arc<Snapshot>)>,
    pub damaged: Vec<(SnapshotName, String)>,
    /// Warnings about stored copies that conflict, or that could not be updated or removed.
    pub warnings: Vec<String>,
}

impl Snapshots {
    /// The usable snapshots that are this box's own, and not for joining.
    pub fn own(&self) -> impl Iterator<Item = &(SnapshotName, Arc<Snapshot>)> {
        self.usable.iter().filter(|(_, snapshot)| !snapshot.is_for_joining())
    }
}

impl Store {
    pub fn new(state_dir: &Path, config: &Path) -> Self {
        let dir = state_dir.join("snapshots");
        let spares = Spares::new(config, &dir);
        Self { config: config.to_owned(), dir, spares, last_loaded: Mutex::default() }
    }

    /// Stores `snapshot` under `name`. Returns warnings.
    pub fn save(&self, name: &SnapshotName, snapshot: &Snapshot) -> Result<Vec<String>> {
        atomic::make_dir(&self.dir, 0o700, Durability::PowerCut)?;
        let _lock = lock::directory(&self.dir)?;
        let copy = StoredCopy::imported_over(&self.copies(name), snapshot);
        self.main(name).write(&copy)?;
        let spare = self.write_spare(name, &copy);
        Ok(spare.err().into_iter().chain(self.unmounted_warning()).collect())
    }

    /// Replaces `base` with `new`, and fails if an operator has replaced `base` meanwhile. The next
    /// load updates the spare copy.
    pub fn update(&self, name: &SnapshotName, base: &Snapshot, new: &Snapshot) -> Result<()> {
        // Refuse while `state_dir` is not mounted. Mounting it later would bring back the old
        // snapshot, whose key would no longer work.
        ensure!(self.is_mounted(), "state_dir is not mounted");
        let _lock = lock::directory(&self.dir)?;
        let present = self.read(name, &mut Snapshots::default())?;
        let present = present.filter(|copy| *copy.snapshot == *base);
        let present = present.context("it was replaced meanwhile")?;
        let copy = StoredCopy::after(&self.copies(name), new);
        // Before storing a new key, test that the spare copy (beside the config) can be written, by
        // rewriting it. If its disk is full or failing, refuse the key until the disk is repaired.
        // A read-only spare directory is exempt.
        let has_spare = self.spare_names().contains(name);
        if !copy.has_same_key(&present) && has_spare && !self.spares.is_read_only() {
            self.write_spare(name, &present).map_err(anyhow::Error::msg)?;
        }
        self.main(name).write(&copy)
    }

    /// Resolves a conflict between two copies in favour of the copy that has opened a tunnel.
    pub fn keep_proven(&self, name: &SnapshotName, proven: &Snapshot) -> Result<()> {
        let _lock = lock::directory(&self.dir)?;
        let copies = self.copies(name);
        let are_rivals = matches!(&copies[..], [spare, main] if spare.is_rival_of(main));
        if !are_rivals || copies.iter().all(|copy| *copy.snapshot != *proven) {
            return Ok(());
        }
        self.main(name).write(&StoredCopy::after(&copies, proven))
    }

    /// Removes the snapshot `name`. Returns warnings.
    pub fn remove(&self, name: &SnapshotName) -> Result<Vec<String>> {
        let has_spare = !matches!(self.spares.read(name), Ok(None));
        ensure!(has_spare || self.main_names()?.contains(name), "there is no snapshot {name}");
        atomic::make_dir(&self.dir, 0o700, Durability::PowerCut)?;
        let _lock = lock::directory(&self.dir)?;
        let spare = self.remove_spare(name);
        if spare.is_err() {
            self.spares.make_void(name)?;
        }
        self.main(name).remove()?;
        Ok(spare.err().into_iter().chain(self.unmounted_warning()).collect())
    }

    /// Loads all snapshots, and heals a damaged, missing or outdated copy on the way.
    pub fn load(&self) -> Result<Snapshots> {
        let mut names = self.spare_names();
        match self.main_names() {
            Ok(main) => names.extend(main),
            Err(error) if names.is_empty() => return Err(error),
            Err(_) => {}
        }
        let mut names: Vec<_> = names.into_iter().collect();
        names.sort_by_key(SnapshotName::rank);
        // Go on even if the directory cannot be locked, since a stuck import that holds the lock
        // must not stop a rescue from loading its snapshots.
        let _lock = if names.is_empty() { None } else { Some(lock::directory(&self.dir)) };
        let mut stored = Snapshots::default();
        let mut loaded = BTreeMap::new();
        for name in names {
            match self.read(&name, &mut stored) {
                Ok(Some(copy)) => {
                    stored.usable.push((name.clone(), copy.snapshot.clone()));
                    loaded.insert(name, copy);
                }
                Ok(None) => {}
                Err(error) => {
                    loaded.extend(self.last_loaded(&name).map(|copy| (name.clone(), copy)));
                    stored.damaged.push((name, format!("{error:#}")));
                }
            }
        }
        *locked(&self.last_loaded) = loaded;
        Ok(stored)
    }

    /// Whether `STATE_DIR` itself has a usable snapshot.
    pub fn has_main_copy(&self) -> bool {
        let _lock = lock::directory(&self.dir);
        let usable = |name| matches!(self.main(name).read::<StoredCopy>(), Ok(Some(_)));
        self.main_names().unwrap_or_default().iter().any(usable)
    }

    /// Rewrites the last loaded snapshots from memory, if their directory is gone.
    /// `vsup snapshot remove` leaves the directory in place, so a missing one was deleted by
    /// accident.
    pub fn write_back(&self) -> Result<()> {
        let known = locked(&self.last_loaded).clone();
        if known.is_empty() || self.dir.exists() || !self.is_mounted() {
            return Ok(());
        }
        if let Some(state) = self.dir.parent() {
            atomic::make_dir(state, 0o700, Durability::PowerCut)?;
        }
        for (name, copy) in &known {
            self.main(name).write(copy)?;
        }
        Ok(())
    }

    /// Returns the newest copy of the snapshot `name`, and updates the other copies to match. Adds
    /// any warnings to `found`, and also a spare copy that conflicts with the main one.
    fn read(&self, name: &SnapshotName, found: &mut Snapshots) -> Result<Option<StoredCopy>> {
        let spare = self.spares.read(name);
        let sound_spare = spare.as_ref().ok().and_then(Option::as_ref);
        // While `state_dir` is not mounted, ignore the files beneath the mount point. They hold at
        // most what was imported during an earlier outage.
        if let Some(spare) = sound_spare
            && !self.is_mounted()
        {
            return Ok(Some(self.instead_of_main(name, spare)));
        }
        let main = self.main(name).read::<StoredCopy>();
        let sound_main = main.as_ref().ok().and_then(Option::as_ref);
        let on_disk = match (sound_main, sound_spare) {
            (Some(main), Some(spare)) if main.is_rival_of(spare) => {
                found.rivals.push((name.clone(), spare.snapshot.clone()));
                found.warnings.push(format!(
                    "snapshot {name} differs from its copy beside the config, and either may be \
                     newer; the first to open a tunnel is kept, as in `vsup drill`"
                ));
                return Ok(Some(main.clone()));
            }
            (Some(main), Some(spare)) if spare.is_newer_than(main) => spare.clone(),
            (Some(main), _) => main.clone(),
            (None, Some(spare)) => self.instead_of_main(name, spare),
            (None, None) => {
                if self.spares.is_marked(name) && !self.spares.is_read_only() {
                    found.warnings.extend(self.remove_spare(name).err());
                }
                return main.and(spare);
            }
        };
        let newer = self.last_loaded(name).filter(|known| known.is_newer_than(&on_disk));
        let newest = newer.unwrap_or(on_disk);
        if sound_main != Some(&newest)
            && let Err(error) = self.restore_main(name, &newest)
        {
            let warning = format!("snapshot {name} has only its copy beside the config: {error:#}");
            found.warnings.push(warning);
        }
        let mended = if sound_spare == Some(&newest) {
            self.spares.hide_from_git().map_err(|error| format!("{error:#}"))
        } else {
            self.write_spare(name, &newest)
        };
        // Do not warn about a spare directory that is meant to be read-only, since there is nothing
        // to repair.
        if let Err(warning) = mended
            && !self.spares.is_read_only()
        {
            found.warnings.push(warning);
        }
        Ok(Some(newest))
    }

    /// The copy to use when there is no main copy: the spare, or the last loaded copy if that is
    /// better. A read-only spare has missed all updates, so it is used only if it is newer.
    fn instead_of_main(&self, name: &SnapshotName, spare: &StoredCopy) -> StoredCopy {
        let is_read_only = self.spares.is_read_only();
        let is_better = |known: &StoredCopy| {
            known.is_newer_than(spare) || (is_read_only && !spare.is_newer_than(known))
        };
        if let Some(known) = self.last_loaded(name).filter(is_better) {
            return known;
        }
        if is_read_only {
            tracing::warn!(
                "snapshot {name} is the read-only copy beside the config; \
                 if its key was rotated since, that key has ended"
            );
        }
        spare.clone()
    }

    /// Returns the readable copies of the snapshot `name`, with the spare (the copy beside the
    /// config) first. A new copy continues the revisions of the first one, and so counts as newer
    /// than the spare even if the spare cannot be overwritten.
    fn copies(&self, name: &SnapshotName) -> Vec<StoredCopy> {
        [self.spares.read(name), self.main(name).read()].into_iter().flatten().flatten().collect()
    }

    fn last_loaded(&self, name: &SnapshotName) -> Option<StoredCopy> {
        locked(&self.last_loaded).get(name).cloned()
    }

    fn restore_main(&self, name: &SnapshotName, copy: &StoredCopy) -> Result<()> {
        // Restore only into a `state_dir` that is in use. A truncated config can name the wrong
        // directory, and vsup would move there if it held snapshots.
        let last = Dirs::last_used(&self.config).unwrap_or_else(Dirs::branch).state;
        let in_use = self.dir.is_dir() || self.dir.parent() == Some(&last);
        ensure!(in_use, "{} does not exist", self.dir.display());
        self.main(name).write(copy)?;
        tracing::warn!("snapshot {name} was missing or outdated in state_dir, and is restored");
        Ok(())
    }

    /// Writes the spare copy, beside the config. If that fails and the old spare has a different
    /// key, marks the old spare as unusable, so that vsup never falls back to that key.
    fn write_spare(&self, name: &SnapshotName, copy: &StoredCopy) -> Result<(), String> {
        let Err(mut error) = self.spares.write(name, copy) else { return Ok(()) };
        let left = self.spares.read(name).ok().flatten();
        if left.is_some_and(|spare| !spare.has_same_key(copy)) {
            error = self.spares.make_void(name).err().unwrap_or(error);
        }
        Err(format!("snapshot {name} has no current copy beside the config: {error:#}"))
    }

    fn remove_spare(&self, name: &SnapshotName) -> Result<(), String> {
        if !self.spare_names().contains(name) {
            return Ok(());
        }
        self.spares.remove(name).map_err(|error| {
            format!("the removed snapshot {name} still has its copy beside the config: {error:#}")
        })
    }

    fn is_mounted(&self) -> bool {
        mounts::missing_for(&self.dir).is_none()
    }

    fn unmounted_warning(&self) -> Option<String> {
        let point = mounts::missing_for(&self.dir)?;
        Some(format!("{} is not mounted; run this command again once it is", point.display()))
    }

    fn main_names(&self) -> Result<BTreeSet<SnapshotName>> {
        names_in(&self.dir, &COPY_SUFFIXES)
    }

    fn spare_names(&self) -> BTreeSet<SnapshotName> {
        names_in(&self.spares.dir, &[spares::SUFFIX]).unwrap_or_default()
    }

    fn main(&self, name: &SnapshotName) -> Sealed {
        Sealed::durable(FORMAT, &self.dir.join(&**name)).not_held()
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
    vsup_testing::assert_samples_open_whole!(FORMAT, StoredCopy);
}
