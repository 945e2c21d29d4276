//! Saves files and directories with their metadata before a config change, and restores them if the
//! change is undone.

mod entry;
mod locks;
mod places;
mod rejected;
mod restore;
mod save;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use locks::Locks;
use places::Places;
pub use restore::Restored;
use serde::{Deserialize, Serialize};
use vsup_model::config::dirs::Dirs;

use super::mounts::resolved;

pub const MAX_BYTES: u64 = 64 << 20;
pub const MAX_ITEMS: usize = 10_000;
/// The temporary name under which a file is written, before it is renamed to its real name.
const DRAFT: &str = ".vsup-draft";
/// The suffix for a file that an undo replaced, but kept under a hidden name in the same directory
/// because it could not be copied or linked elsewhere.
const SET_ASIDE: &str = ".vsup-rejected";

/// The metadata of the saved files. Their content is stored under the same paths in a separate
/// directory of copies.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Saved {
    /// The top-level saved paths. No parent directory of a root is a symlink, and no root lies
    /// within another.
    roots: Vec<OsString>,
    /// Everything that was saved at or below the roots. Each item is listed after its parent
    /// directory.
    items: Vec<Item>,
    /// The directories above the roots, with their attributes, so that a restore can recreate one
    /// that was removed after the save.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    parents: Vec<(OsString, Attributes)>,
    #[serde(default, skip_serializing_if = "Places::is_empty")]
    places: Places,
    /// A fingerprint of the files' metadata at the time of the save. If [`Saved::stamp`] later
    /// returns another value, the files have changed.
    pub stamp: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Item {
    path: OsString,
    kind: Kind,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Absent,
    File {
        attributes: Attributes,
        sha256: String,
        inode: u64,
    },
    /// A hard link to an earlier item.
    HardLink(OsString),
    Symlink {
        target: OsString,
        owner: (u32, u32),
    },
    Directory {
        attributes: Attributes,
        is_mount: bool,
    },
    /// A socket, a pipe or a device, which is left as it is.
    Special,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Attributes {
    owner: (u32, u32),
    mode: u32,
    /// The extended attributes, which hold ACLs, capabilities and security labels.
    extended: Vec<(OsString, Vec<u8>)>,
    /// The immutable and append-only flags. If `None`, a restore leaves them unchanged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    locks: Option<Locks>,
}

/// The paths of vsup's own files, which are neither saved nor restored. Restoring them would bring
/// back old keys and old state.
#[derive(Clone)]
pub struct Exempt {
    dirs: [PathBuf; 3],
    beside_config: PathBuf,
}

impl Exempt {
    pub fn new(dirs: &Dirs, config: &Path) -> Self {
        Self {
            dirs: [&dirs.state, &dirs.run, &dirs.log].map(|dir| resolved(dir)),
            beside_config: resolved(&Dirs::beside(config, "")),
        }
    }

    fn has(&self, path: &Path) -> bool {
        let start = self.beside_config.as_os_str().as_encoded_bytes();
        self.dirs.iter().any(|dir| path.starts_with(dir))
            || path.as_os_str().as_encoded_bytes().starts_with(start)
            || path.as_os_str().as_encoded_bytes().ends_with(SET_ASIDE.as_bytes())
    }
}

impl Saved {
    pub fn covers(&self, path: &Path) -> bool {
        let path = resolved(path);
        self.roots().any(|root| path.starts_with(root) || root.starts_with(&path))
    }

    /// Syncs the current files at the saved paths to disk, so that they survive a power cut.
    pub fn sync(&self) -> Result<()> {
        let is_mount = |item: &&Item| matches!(item.kind, Kind::Directory { is_mount: true, .. });
        let mounts = self.items.iter().filter(is_mount).map(|item| Path::new(&item.path));
        for path in self.roots().chain(mounts) {
            let is_there = |ancestor: &&Path| ancestor.is_dir() || ancestor.is_file();
            if let Some(nearest) = path.ancestors().find(is_there) {
                sync_file_system(nearest)?;
            }
        }
        Ok(())
    }

    fn roots(&self) -> impl Iterator<Item = &Path> {
        self.roots.iter().map(Path::new)
    }
}

fn sync_file_system(path: &Path) -> Result<()> {
    let synced = File::open(path).and_then(|file| Ok(nix::unistd::syncfs(file)?));
    synced.with_context(|| format!("cannot write {} to the disk", path.display()))
}

/// The location of the copy of `path` within the directory `copies`.
pub fn within(copies: &Path, path: &Path) -> PathBuf {
    copies.join(path.strip_prefix("/").unwrap_or(path))
}
