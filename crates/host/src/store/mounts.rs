//! Detects a directory whose file system is not mounted yet. Files written there would go to the
//! underlying file system, and be hidden by the later mount.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tokio::io::Interest;

const MOUNTED: &str = "/proc/self/mounts";

/// A mount point at or above `dir` that /etc/fstab lists, and on which nothing is mounted.
pub fn missing_for(dir: &Path) -> Option<PathBuf> {
    let read = |file| fs::read(file).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let listed = read("/etc/fstab")?;
    let dir = resolved(dir);
    let mut needed: Vec<_> = mount_points(&listed).map(|point| resolved(&point)).collect();
    needed.retain(|point| dir.starts_with(point) && point.parent().is_some());
    let mounted: Vec<_> = mount_points(&read(MOUNTED)?).collect();
    needed.into_iter().find(|point| !mounted.contains(point))
}

/// Waits until the file system of `dir` is mounted. Wakes only when the mount table changes.
pub async fn mounted(dir: &Path) -> io::Result<()> {
    let table = crate::sys::fd::watch_changes(File::open(MOUNTED)?.into())?;
    while missing_for(dir).is_some() {
        table.ready(Interest::PRIORITY).await?.clear_ready();
    }
    Ok(())
}

/// Resolves symlinks in the part of `path` that exists, and appends the rest unchanged.
pub fn resolved(path: &Path) -> PathBuf {
    let within = |base: &Path| {
        let mut real = base.canonicalize().ok()?;
        real.extend(path.strip_prefix(base).ok()?);
        Some(real)
    };
    path.ancestors().find_map(within).unwrap_or_else(|| path.to_owned())
}

/// The mount points in a table in fstab(5) format, except those marked `noauto`.
fn mount_points(table: &str) -> impl Iterator<Item = PathBuf> {
    table.lines().filter(|line| !line.trim_start().starts_with('#')).filter_map(|line| {
        let mut fields = line.split_whitespace();
        let point = fields.nth(1).filter(|point| point.starts_with('/'))?;
        let by_hand = fields
            .nth(1)
            .is_some_and(|options| options.split(',').any(|option| option == "noauto"));
        (!by_hand).then(|| point.replace("\\040", " ").into())
    })
}

#[test]
fn only_what_the_boot_mounts_is_waited_for() {
    let table = "# /dev/a /old ext4 defaults\n\n/dev/b none swap sw\n/dev/c /usb vfat ro,noauto\n\
                 LABEL=var\t/var  ext4 nofail 0 2\n/dev/d /my\\040data\n";
    assert_eq!(mount_points(table).collect::<Vec<_>>(), ["/var", "/my data"].map(PathBuf::from));
}
