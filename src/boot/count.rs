//! Counts the boots in a row that have died young. The initramfs adds one at each boot, and vsup
//! sets the count back once the system runs.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount, umount};
use nix::sys::statvfs::{FsFlags, statvfs};
use serde::{Deserialize, Serialize};
use vsup_host::store::sealed::{Format, Sealed};
use vsup_host::store::{mount_table, mounts};
use vsup_rescue::kit::INITRAMFS_HOME;

use super::{boot_entry, entries_of};

const FORMAT: Format = Format { kind: "boot-count", version: 1 };
const NAME: &str = "boot-count";
/// The file in the initramfs that has the [`Place`].
pub const PLACE: &str = "state-place";

/// Every count has the same length, so the initramfs can write it in place. That is safe even on a
/// file system that has yet to be checked.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct Count {
    /// The boot loader's entry that these boots were of. Another entry starts from zero.
    entry: String,
    /// At most 9.
    boots: u32,
}

impl Count {
    fn of(entry: u64, boots: u32) -> Self {
        Self { entry: format!("{entry:016x}"), boots: boots.min(9) }
    }
}

/// Where the initramfs finds `STATE_DIR`.
#[derive(Serialize, Deserialize)]
pub enum Place {
    OnRoot(PathBuf),
    OnOwnDisk { device: PathBuf, kind: String, options: String, path: PathBuf },
}

/// Sets the count to zero. The initramfs counts only while the file exists.
pub fn reset(state_dir: &Path) -> Result<()> {
    let file = file(state_dir);
    if file.read().ok().flatten() == Some(Count::of(0, 0)) {
        Ok(())
    } else {
        file.write(&Count::of(0, 0))
    }
}

pub fn remove(state_dir: &Path) -> Result<()> {
    file(state_dir).remove()
}

/// Counts this boot, from the initramfs. Returns how many boots in a row had died before it.
pub fn add_this_boot(root: &Path) -> Result<u32> {
    let place = std::fs::read(Path::new(INITRAMFS_HOME).join(PLACE))?;
    match serde_json::from_slice(&place)? {
        Place::OnRoot(path) => while_writable(root, || add_one(&root.join(path))),
        Place::OnOwnDisk { device, kind, options, path } => {
            let point = Path::new(INITRAMFS_HOME).join("disk");
            std::fs::create_dir_all(&point)?;
            mount(Some(&device), &point, Some(&*kind), MsFlags::empty(), Some(&*options))
                .with_context(|| format!("cannot mount {}", device.display()))?;
            let earlier = add_one(&point.join(path));
            umount(&point)?;
            earlier
        }
    }
}

fn add_one(state_dir: &Path) -> Result<u32> {
    let stored: Count = file(state_dir).read()?.context("vsup keeps no count there")?;
    let entry = boot_entry();
    let earlier = if stored == Count::of(entry, stored.boots) { stored.boots } else { 0 };
    let mut in_place = File::options().write(true).open(state_dir.join(NAME))?;
    in_place.write_all(&FORMAT.seal(&Count::of(entry, earlier + 1))?)?;
    in_place.sync_data()?;
    Ok(earlier)
}

/// Runs `work` with the file system at `point` writable, and leaves it mounted as it was.
fn while_writable<T>(point: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let flags = statvfs(point)?.flags();
    if !flags.contains(FsFlags::ST_RDONLY) {
        return work();
    }
    let kept =
        FsFlags::ST_NOSUID | FsFlags::ST_NODEV | FsFlags::ST_NOEXEC | FsFlags::ST_SYNCHRONOUS;
    let remount = |more| {
        let flags = MsFlags::MS_REMOUNT | MsFlags::from_bits_truncate((flags & kept).bits());
        mount(None::<&str>, point, None::<&str>, flags | more, None::<&str>)
    };
    remount(MsFlags::empty()).context("cannot make the root writable")?;
    let outcome = work();
    remount(MsFlags::MS_RDONLY)?;
    outcome
}

fn file(state_dir: &Path) -> Sealed {
    Sealed::single(FORMAT, &state_dir.join(NAME))
}

impl Place {
    pub fn of(state_dir: &Path) -> Result<Self> {
        let state_dir = mounts::resolved(state_dir);
        let table = mount_table::read()?;
        let id = mount_table::id_at(&state_dir);
        let own = table.iter().find(|mount| Some(mount.id) == id);
        let Some(own) = own.filter(|mount| mount.point.parent().is_some()) else {
            return Ok(Self::OnRoot(state_dir.strip_prefix("/")?.into()));
        };
        let source = mounts::resolved(own.source.as_ref());
        let by_uuid = entries_of("/dev/disk/by-uuid")
            .into_iter()
            .find(|link| mounts::resolved(link) == source);
        Ok(Self::OnOwnDisk {
            device: by_uuid.unwrap_or(source),
            kind: own.kind.clone(),
            // The path is from the top of the file system, where btrfs would choose a subvolume.
            options: if own.kind == "btrfs" { "subvolid=5" } else { "" }.into(),
            path: own.root.strip_prefix("/")?.join(state_dir.strip_prefix(&own.point)?),
        })
    }
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, Count);
}
