//! vsup's own binary.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};

/// The path that vsup was started by, so that a symlink that has moved is followed anew.
pub fn installed_path() -> Result<PathBuf> {
    let started_as = std::env::args_os().next().map(PathBuf::from);
    match started_as.filter(|path| path.components().count() > 1 && path.is_file()) {
        Some(path) => Ok(std::path::absolute(path)?),
        None => std::env::current_exe().context("cannot find vsup's own binary"),
    }
}

/// Replaces this process, keeping its arguments. Returns only on failure.
pub fn re_execute(program: &Path) -> anyhow::Error {
    let error = std::process::Command::new(program).args(std::env::args_os().skip(1)).exec();
    anyhow!(error).context(format!("cannot run {}", program.display()))
}
