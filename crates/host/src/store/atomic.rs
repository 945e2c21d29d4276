//! Replaces files so that a reader, or a power cut, sees the old content or the new.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    PowerCut,
    /// The write is not synced to disk. Meant for `RUN_DIR`, which a reboot empties anyway.
    ThisBoot,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ownership {
    pub mode: u32,
    /// The file's user id and group id. If `None`, the file belongs to the process that writes it.
    pub owner: Option<(u32, u32)>,
}

pub const PRIVATE: Ownership = Ownership { mode: 0o600, owner: None };
pub const PUBLIC: Ownership = Ownership { mode: 0o644, owner: None };

pub fn replace(
    path: &Path,
    bytes: &[u8],
    ownership: Ownership,
    durability: Durability,
) -> Result<()> {
    Draft::write(with_suffix(path, ".new"), bytes, ownership, durability)
        .and_then(|draft| draft.commit(path, durability))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// A temporary file that will replace another file. It is removed if dropped without a commit.
pub struct Draft(Option<PathBuf>);

impl Draft {
    pub fn write(
        path: PathBuf,
        bytes: &[u8],
        ownership: Ownership,
        durability: Durability,
    ) -> io::Result<Self> {
        Self::make(path, |path| {
            let mut file = create(path)?;
            file.write_all(bytes)?;
            if let Some((uid, gid)) = ownership.owner {
                std::os::unix::fs::fchown(&file, Some(uid), Some(gid))?;
            }
            file.set_permissions(Permissions::from_mode(ownership.mode))?;
            if durability == Durability::PowerCut { file.sync_all() } else { Ok(()) }
        })
    }

    pub fn make<E: From<io::Error>>(
        path: PathBuf,
        make: impl FnOnce(&Path) -> Result<(), E>,
    ) -> Result<Self, E> {
        remove_if_present(&path)?;
        let draft = Self(Some(path.clone()));
        make(&path).map(|()| draft)
    }

    pub fn commit(mut self, path: &Path, durability: Durability) -> io::Result<()> {
        if let Some(draft) = &self.0 {
            fs::rename(draft, path)?;
        }
        self.0 = None;
        if durability == Durability::PowerCut { sync_parent(path) } else { Ok(()) }
    }

    /// Moves this temporary file to `path`, unless a file exists there. An existing file is kept
    /// because another thread wrote it meanwhile, so it is newer.
    pub fn commit_if_absent(self, path: &Path, durability: Durability) -> io::Result<()> {
        match self.0.iter().try_for_each(|draft| fs::hard_link(draft, path)) {
            Err(_) if path.exists() => Ok(()),
            Ok(()) if durability == Durability::PowerCut => sync_parent(path),
            Ok(()) => Ok(()),
            Err(_) => self.commit(path, durability),
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(draft) = &self.0 {
            let _ = fs::remove_file(draft);
        }
    }
}

/// Creates a new file with mode 0600. Fails if the file exists.
pub fn create(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)
}

/// Creates a directory with `mode`, unless it exists. Missing parents get mode 0755.
pub fn make_dir(path: &Path, mode: u32, durability: Durability) -> Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    if let Some(parent) = path.parent().filter(|parent| !parent.as_os_str().is_empty()) {
        make_dir(parent, 0o755, durability)?;
    }
    let made = match DirBuilder::new().mode(mode).create(path) {
        Err(_) if path.is_dir() => Ok(()),
        Ok(()) if durability == Durability::PowerCut => sync_parent(path),
        other => other,
    };
    made.with_context(|| format!("cannot create {}", path.display()))
}

/// Puts the directory `draft` in the place of `path` in one step, and deletes what was there.
pub fn replace_dir(draft: &Path, path: &Path) -> Result<()> {
    let replace = || -> io::Result<()> {
        nix::unistd::syncfs(File::open(draft)?)?;
        if path.exists() {
            renameat_with(CWD, draft, CWD, path, RenameFlags::EXCHANGE)?;
        } else {
            fs::rename(draft, path)?;
        }
        sync_parent(path)?;
        remove_dir_if_present(draft)
    };
    replace().with_context(|| format!("cannot replace {}", path.display()))
}

pub fn remove_dir_if_present(path: &Path) -> io::Result<()> {
    super::if_present(fs::remove_dir_all(path)).map(drop)
}

pub fn remove_if_present(path: &Path) -> io::Result<()> {
    super::if_present(fs::remove_file(path)).map(drop)
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}

pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
