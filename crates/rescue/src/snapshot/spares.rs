//! The spare copies of the snapshots. They are kept beside the config file, for when `STATE_DIR` is
//! unavailable.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::unistd::AccessFlags;
use vsup_host::store::atomic::{Durability, PRIVATE};
use vsup_host::store::sealed::Sealed;
use vsup_host::store::{atomic, freeze};
use vsup_model::config::dirs::Dirs;
use vsup_model::name::SnapshotName;

use super::copy::{FORMAT, StoredCopy};

pub const SUFFIX: &str = ".c";

pub struct Spares {
    pub dir: PathBuf,
    /// The directory for the marker files that say that a spare copy must not be used. It is the
    /// directory of the main copies, since `dir` may be read-only.
    marks_dir: PathBuf,
}

impl Spares {
    pub fn new(config: &Path, marks_dir: &Path) -> Self {
        Self { dir: Dirs::beside(config, "snapshots"), marks_dir: marks_dir.to_owned() }
    }

    /// Reads the spare copy of the snapshot `name`. `None` if there is none, or if a marker file
    /// says that it must not be used.
    pub fn read(&self, name: &SnapshotName) -> Result<Option<StoredCopy>> {
        let spare = self.file(name).read::<StoredCopy>();
        let Ok(mark) = std::fs::read_to_string(self.mark(name)) else { return spare };
        // A marker file voids the copy whose label it holds, or any copy if it is empty. A marker
        // with another label comes from a restored old `state_dir`, and is ignored.
        let is_void = |copy: &StoredCopy| mark.is_empty() || mark == copy.label();
        Ok(spare.ok().flatten().filter(|copy| !is_void(copy)))
    }

    pub fn write(&self, name: &SnapshotName, copy: &StoredCopy) -> Result<()> {
        self.hide_from_git()?;
        self.file(name).write(copy)?;
        self.unmark(name)
    }

    pub fn remove(&self, name: &SnapshotName) -> Result<()> {
        self.file(name).remove()?;
        if self.dir.read_dir().is_ok_and(|entries| entries.count() == 1) {
            let _ = atomic::remove_if_present(&self.git_ignore());
        }
        self.unmark(name)
    }

    /// Writes a marker file that stops the present spare copy from ever being used again. This is
    /// for an outdated spare that cannot be replaced or deleted.
    pub fn make_void(&self, name: &SnapshotName) -> Result<()> {
        let copy = self.file(name).read::<StoredCopy>().ok().flatten();
        let label = copy.as_ref().map(StoredCopy::label).unwrap_or_default();
        freeze::ensure_thawed(&self.marks_dir)?;
        atomic::replace(&self.mark(name), label.as_bytes(), PRIVATE, Durability::PowerCut)
    }

    pub fn is_marked(&self, name: &SnapshotName) -> bool {
        self.mark(name).exists()
    }

    /// Adds a `.gitignore` for the spare copies. They hold secret keys, and etckeeper commits
    /// everything in `/etc` that git does not ignore.
    pub fn hide_from_git(&self) -> Result<()> {
        if self.git_ignore().exists() {
            return Ok(());
        }
        freeze::ensure_thawed(&self.dir)?;
        atomic::make_dir(&self.dir, 0o700, Durability::PowerCut)?;
        atomic::replace(&self.git_ignore(), b"*\n", PRIVATE, Durability::PowerCut)
    }

    /// Whether the directory of spare copies is read-only by its mount or its permissions. A full
    /// or failing disk does not count.
    pub fn is_read_only(&self) -> bool {
        let Some(dir) = self.dir.ancestors().find(|dir| dir.is_dir()) else { return false };
        let access = nix::unistd::access(dir, AccessFlags::W_OK);
        matches!(access, Err(Errno::EROFS | Errno::EPERM | Errno::EACCES))
    }

    fn unmark(&self, name: &SnapshotName) -> Result<()> {
        let mark = self.mark(name);
        if !mark.exists() {
            return Ok(());
        }
        std::fs::remove_file(&mark).with_context(|| format!("cannot remove {}", mark.display()))
    }

    fn mark(&self, name: &SnapshotName) -> PathBuf {
        self.marks_dir.join(format!("{name}.removed"))
    }

    fn git_ignore(&self) -> PathBuf {
        self.dir.join(".gitignore")
    }

    fn file(&self, name: &SnapshotName) -> Sealed {
        Sealed::single(FORMAT, &self.dir.join(format!("{name}{SUFFIX}")))
    }
}
