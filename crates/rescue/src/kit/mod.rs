//! Runs the rescue from the *kit*: a directory with a proven copy of every program that a rescue
//! needs, and of their libraries.

mod programs;
pub mod sums;
pub mod view;

use std::path::{Path, PathBuf};

pub use programs::Programs;
use serde::{Deserialize, Serialize};

/// The directory that vsup has in an initramfs.
pub const INITRAMFS_HOME: &str = "/vsup";
/// The kit's list of checksums, in the format of `sha256sum`.
pub const SUMS: &str = "SHA256SUMS";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kit {
    pub dir: PathBuf,
}

impl Kit {
    pub fn kept(state_dir: &Path) -> Self {
        Self { dir: state_dir.join("kit") }
    }

    /// The copy that replaces the kit once it has passed a drill.
    pub fn draft(state_dir: &Path) -> Self {
        Self { dir: state_dir.join("kit.new") }
    }

    pub fn exists(&self) -> bool {
        self.dir.join(SUMS).exists()
    }

    /// The directory of all the kit's programs.
    pub fn bin(&self) -> PathBuf {
        self.dir.join("bin")
    }

    pub fn is_in_initramfs(&self) -> bool {
        self.dir.starts_with(INITRAMFS_HOME)
    }
}
