//! Resolves a path to its file system, and to its location within that file system.
//!
//! If something is mounted or unmounted after files were saved, the saved paths may lead to
//! different files. An undo uses this module to detect that, and leaves those files alone.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use nix::sys::statvfs::statvfs;
use serde::{Deserialize, Serialize};

use crate::store::mount_table;
use crate::sys::clock;

/// A record of the visible mounts above and beneath the saved paths, taken at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Places {
    boot_id: String,
    mounts: Vec<Place>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Place {
    point: OsString,
    /// The directory or file of the file system that is mounted. For a bind mount, this is not `/`.
    root: OsString,
    kind: String,
    /// The device number, which is stable only within one boot.
    device: String,
    source: String,
    /// The file system's id from `statvfs`, or zero if it has none.
    file_system_id: u64,
}

impl Places {
    pub fn around(roots: &[&Path]) -> io::Result<Self> {
        let mut mounts = Vec::new();
        for mount in mount_table::read()? {
            let point = &mount.point;
            let is_near = |root: &&Path| root.starts_with(point) || point.starts_with(root);
            if !roots.iter().any(is_near) || !mount.is_visible() {
                continue;
            }
            mounts.push(Place {
                file_system_id: statvfs(point).map_or(0, |disk| disk.filesystem_id() as _),
                point: mount.point.into(),
                root: mount.root.into(),
                kind: mount.kind,
                device: mount.device,
                source: mount.source,
            });
        }
        Ok(Self { boot_id: clock::boot_id(), mounts })
    }

    pub fn is_empty(&self) -> bool {
        self.mounts.is_empty()
    }

    /// Whether `path` resolves to the same file system and location in `self` and in `later`.
    pub fn agree_on(&self, later: &Self, path: &Path) -> bool {
        let Some(((then, old_place), (now, new_place))) = self.find(path).zip(later.find(path))
        else {
            return true;
        };
        // Treat the root file system as unchanged, even if the box has since booted from another
        // root partition (as with A/B boot slots).
        if then.point == "/" && now.point == "/" {
            return true;
        }
        let has_same_id = then.file_system_id != 0 && then.file_system_id == now.file_system_id;
        let has_same_name = if self.boot_id == later.boot_id {
            then.device == now.device
        } else {
            then.source == now.source
        };
        old_place == new_place && then.kind == now.kind && (has_same_id || has_same_name)
    }

    /// Returns the mount that contains `path`, and the location of `path` within that mount's file
    /// system.
    fn find(&self, path: &Path) -> Option<(&Place, PathBuf)> {
        let above = self.mounts.iter().filter(|mount| path.starts_with(&mount.point));
        let mount = above.max_by_key(|mount| mount.point.len())?;
        let within = Path::new(&mount.root).join(path.strip_prefix(&mount.point).ok()?);
        Some((mount, within))
    }
}
