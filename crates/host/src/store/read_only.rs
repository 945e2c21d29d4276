//! Writes to a file system that someone has mounted read-only, and leaves it read-only.
//!
//! The work runs on a thread with a private mount namespace, so the host's `ro` mounts stay
//! read-only even if vsup crashes. A host mount of the same disk that has the `rw` option is
//! writable during the work, and stays writable if a file on it is open for writing at the end.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use super::mount_table;
use super::mount_table::Mount;

/// The mount options that a remount must repeat, because the kernel would otherwise clear them.
const KEPT_OPTIONS: [(&str, MsFlags); 5] = [
    ("nosuid", MsFlags::MS_NOSUID),
    ("nodev", MsFlags::MS_NODEV),
    ("noexec", MsFlags::MS_NOEXEC),
    ("sync", MsFlags::MS_SYNCHRONOUS),
    ("lazytime", MsFlags::MS_LAZYTIME),
];

/// Runs `work` with the read-only mounts that hold `paths` made temporarily writable. If a mount
/// cannot be made writable, `work` still runs and gets the usual read-only error.
pub fn lifted_for<T: Send>(paths: &[PathBuf], work: impl FnOnce() -> T + Send) -> Result<T> {
    if read_only_mounts(paths).is_empty() {
        return Ok(work());
    }
    let lifted = || {
        let has_namespace = unshare(CloneFlags::CLONE_NEWNS).is_ok();
        let mut mounts = if has_namespace { read_only_mounts(paths) } else { Vec::new() };
        mounts.retain(|mount| remount(mount, MsFlags::empty()).is_ok());
        let outcome = work();
        for mount in &mounts {
            // This remount fails with EBUSY while a replaced file is still open. A warning is
            // enough, because the mount outside this thread's namespace stays read-only.
            if let Err(error) = remount(mount, MsFlags::MS_RDONLY) {
                tracing::warn!("cannot make {} read-only again: {error}", mount.point.display());
            }
        }
        outcome
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, lifted);
        thread.context("cannot start a thread")?.join().map_err(|_| anyhow!("a thread panicked"))
    })
}

/// The mounts of `paths` that were deliberately made read-only. Excludes a file system that the
/// kernel made read-only after errors, which has no mount with the `ro` option.
fn read_only_mounts(paths: &[PathBuf]) -> Vec<Mount> {
    let table = mount_table::read().unwrap_or_default();
    let id_of = |path: &PathBuf| Path::ancestors(path).find_map(mount_table::id_at);
    let ids: Vec<_> = paths.iter().filter_map(id_of).collect();
    let was_asked_for = |mount: &Mount| {
        let is_alike = |other: &&Mount| other.device == mount.device;
        let any_is_read_only = table.iter().filter(is_alike).any(|other| has_ro(&other.options));
        has_ro(&mount.options) || (has_ro(&mount.shared_options) && any_is_read_only)
    };
    table.iter().filter(|mount| ids.contains(&mount.id) && was_asked_for(mount)).cloned().collect()
}

fn remount(of: &Mount, mut flags: MsFlags) -> nix::Result<()> {
    flags |= MsFlags::MS_REMOUNT;
    if !has_ro(&of.shared_options) {
        flags |= MsFlags::MS_BIND;
    }
    for (name, flag) in KEPT_OPTIONS {
        flags.set(flag, of.options.iter().chain(&of.shared_options).any(|option| option == name));
    }
    mount(None::<&str>, &of.point, None::<&str>, flags, None::<&str>)
}

fn has_ro(options: &[String]) -> bool {
    options.iter().any(|option| option == "ro")
}
