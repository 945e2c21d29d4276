//! Stores the files that `vsup change begin` saves, so that the change can be undone later. The
//! name of their directory records how far the undo has got, because renaming a directory is atomic
//! and needs no free space.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use vsup_host::store::atomic::Durability;
use vsup_host::store::saved::{Exempt, Restored, Saved};
use vsup_host::store::sealed::{Format, Sealed};
use vsup_host::store::{atomic, freeze, if_present, mounts, read_only};
use vsup_model::change::Change;
use vsup_model::config::dirs::Dirs;

const FORMAT: Format = Format { kind: "change", version: 1 };
const KEPT_UNDOS: usize = 3;
/// The name of a scratch directory, which holds a change that is half saved or is being deleted.
/// vsup never loads a change from it.
const SCRAP: &str = "scrap";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Open,
    Undoing,
    /// The saved files have been put back, and the operator's undo command, if any, has been
    /// started.
    Restored,
    /// The undo command was interrupted, and has been started a second time.
    Retried,
}

#[derive(Serialize, Deserialize)]
pub struct ChangeRecord {
    pub change: Change,
    pub saved: Saved,
    /// The change's serial number. If the change is undone, the edited files are kept in the
    /// directory `rejected/NUMBER`.
    number: u64,
}

#[derive(Clone)]
pub struct ChangeStore {
    dir: PathBuf,
    rejected: PathBuf,
    dirs: Dirs,
    config: PathBuf,
}

impl Stage {
    const ALL: [Self; 4] = [Self::Open, Self::Undoing, Self::Restored, Self::Retried];

    fn name(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Undoing => "undoing",
            Self::Restored => "restored",
            Self::Retried => "retried",
        }
    }
}

impl ChangeStore {
    pub fn new(dirs: &Dirs, config: &Path) -> Self {
        let dir = dirs.state.join("change");
        let rejected = dirs.state.join("rejected");
        Self { dir, rejected, dirs: dirs.clone(), config: config.to_owned() }
    }

    pub fn exempt(&self) -> Exempt {
        Exempt::new(&self.dirs, &self.config)
    }

    pub fn ensure_thawed(&self) -> Result<()> {
        freeze::ensure_thawed(&self.dir)
    }

    /// Lists the directories that hold copies of files: the originals that a change saved, and the
    /// edited versions that an undo rejected. Each copy is stored there under its full original
    /// path.
    pub fn copy_dirs(&self) -> Vec<PathBuf> {
        let mut dirs = Vec::new();
        for number in self.undo_numbers() {
            let undo = self.rejected.join(number.to_string());
            dirs.extend([undo.join("new"), undo.join("old")]);
        }
        if let Some(stage) = self.stage() {
            dirs.push(self.dir_of(stage).join("files"));
        }
        dirs
    }

    pub fn stage(&self) -> Option<Stage> {
        Stage::ALL.into_iter().find(|stage| self.dir_of(*stage).is_dir())
    }

    pub fn read(&self) -> Result<Option<ChangeRecord>> {
        let Some(dir) = self.stage().map(|stage| self.dir_of(stage)) else { return Ok(None) };
        let lost = || format!("the change in {} is lost; remove that directory", dir.display());
        record_in(&dir).read().with_context(lost)?.with_context(lost).map(Some)
    }

    /// Copies the files that `change` is about to edit, so that they can be put back. Returns the
    /// change's stored record, and any warnings.
    pub fn save(&self, change: Change) -> Result<(ChangeRecord, Vec<String>)> {
        if let Some(point) = mounts::missing_for(&self.dir) {
            bail!("{} is not mounted, so nothing can be saved", point.display());
        }
        ensure!(self.read()?.is_none(), "an earlier change is still stored; restart vsup");
        let scrap = self.emptied_scrap()?;
        atomic::make_dir(&self.dir, 0o700, Durability::PowerCut)?;
        let number = self.undo_numbers().last().map_or(1, |last| last + 1);
        let write = || {
            let (saved, warnings) =
                Saved::take(&change.plan.paths, &self.exempt(), &scrap.join("files"))?;
            let record = ChangeRecord { change, saved, number };
            record_in(&scrap).write(&record)?;
            rename(&scrap, &self.dir_of(Stage::Open))?;
            Ok((record, warnings))
        };
        write().inspect_err(|_| {
            let _ = self.drop_record();
            let _ = self.emptied_scrap();
        })
    }

    /// Makes the change permanent. Syncs the edited files to the disk before it deletes the saved
    /// originals, so that a power cut cannot lose both.
    pub fn confirm(&self, record: &ChangeRecord) -> Result<()> {
        record.saved.sync()?;
        self.drop_record()
    }

    /// Runs `work` with write access to `STATE_DIR`, even if the operator's change has left that
    /// directory mounted read-only.
    pub fn writable<T: Send>(&self, work: impl FnOnce(&Self) -> Result<T> + Send) -> Result<T> {
        read_only::lifted_for(std::slice::from_ref(&self.dir), || work(self))?
    }

    /// Puts the saved files back, even if `STATE_DIR` is not writable.
    pub fn restore(&self, record: &ChangeRecord) -> Result<Restored> {
        if self.stage() == Some(Stage::Open) {
            let _ = self.move_to(Stage::Undoing);
        }
        let Some(stage @ (Stage::Open | Stage::Undoing)) = self.stage() else {
            ensure!(self.stage().is_some(), "the saved files are gone");
            return Ok(Restored::default());
        };
        let earlier_undos =
            self.undo_numbers().into_iter().filter(|number| *number != record.number);
        for old in earlier_undos.rev().skip(KEPT_UNDOS - 1) {
            let _ = fs::remove_dir_all(self.rejected.join(old.to_string()));
        }
        let copies = self.dir_of(stage).join("files");
        let rejected = self.rejected_by(record);
        record.saved.restore(&self.exempt(), &copies, &rejected.join("new"))
    }

    pub fn rejected_by(&self, record: &ChangeRecord) -> PathBuf {
        self.rejected.join(record.number.to_string())
    }

    /// After a failed restore, moves the saved originals to `rejected/NUMBER/old`, from where an
    /// operator can put them back by hand. Returns that directory.
    pub fn keep_copies(&self, record: &ChangeRecord) -> Result<PathBuf> {
        ensure!(self.stage().is_some(), "they are gone");
        let kept = self.rejected_by(record);
        atomic::make_dir(&kept, 0o700, Durability::PowerCut)?;
        // Record the restore as done before moving the saved files. Otherwise, after a crash, the
        // next vsup would try to restore files that are no longer there.
        self.move_to(Stage::Restored)?;
        let from = self.dir_of(Stage::Restored);
        let old_files = kept.join("old");
        rename(&from.join("files"), &old_files)?;
        Ok(old_files)
    }

    /// Returns whether to run the undo command, and records the attempt. An interrupted command is
    /// retried only once, because the command may itself be `reboot` and so never finish.
    pub fn begin_command(&self, is_first: bool) -> bool {
        let next = match self.stage() {
            Some(Stage::Retried) => return false,
            Some(Stage::Restored) if !is_first => Stage::Retried,
            Some(Stage::Open | Stage::Undoing | Stage::Restored) | None => Stage::Restored,
        };
        let _ = self.move_to(next);
        true
    }

    pub fn drop_record(&self) -> Result<()> {
        if let Some(stage) = self.stage() {
            rename(&self.dir_of(stage), &self.emptied_scrap()?)?;
            let _ = self.emptied_scrap();
        }
        Ok(())
    }

    fn move_to(&self, next: Stage) -> Result<()> {
        let Some(stage) = self.stage() else { return Ok(()) };
        rename(&self.dir_of(stage), &self.dir_of(next))
    }

    fn emptied_scrap(&self) -> Result<PathBuf> {
        let scrap = self.dir.join(SCRAP);
        if_present(fs::remove_dir_all(&scrap))
            .with_context(|| format!("cannot remove {}", scrap.display()))?;
        Ok(scrap)
    }

    /// The serial numbers of the undone changes that have a directory under `rejected`, in order.
    fn undo_numbers(&self) -> Vec<u64> {
        let entries = self.rejected.read_dir().into_iter().flatten().flatten();
        let mut numbers: Vec<_> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        numbers.sort_unstable();
        numbers
    }

    fn dir_of(&self, stage: Stage) -> PathBuf {
        self.dir.join(stage.name())
    }
}

fn record_in(dir: &Path) -> Sealed {
    Sealed::durable(FORMAT, &dir.join("record")).not_held()
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    let renamed = fs::rename(from, to).and_then(|()| atomic::sync_parent(to));
    renamed.with_context(|| format!("cannot write {}", to.display()))
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, ChangeRecord);
}
