//! What `vsup boot` sets up: a rescue in the initramfs, and safeguards for a system that hangs,
//! panics or is broken by an update.

mod attendance;
pub mod count;
pub mod crashes;
mod drivers;
pub mod early;
pub mod image;
pub mod keys;
pub mod payload;
pub mod safeguards;
pub mod setup;
pub mod verdict;

use std::path::{Path, PathBuf};

use vsup_model::config::dirs::Dirs;

/// Whether `vsup boot enable` is in force for the vsup that has this config.
pub fn is_enabled(config: &Path) -> bool {
    marker(config).exists()
}

fn marker(config: &Path) -> PathBuf {
    Dirs::beside(config, "boot")
}

/// A value of the kernel's in `/proc` or `/sys`. It is empty if there is none.
fn kernel_value(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

fn kernel_release() -> String {
    kernel_value("/proc/sys/kernel/osrelease")
}

/// Tells the boot loader's entries apart, by their kernel and its command line.
fn boot_entry() -> u64 {
    vsup_model::text::fingerprint(kernel_value("/proc/version") + &kernel_value("/proc/cmdline"))
}

fn entries_of(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
    paths.sort();
    paths
}
