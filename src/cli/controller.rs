//! Hands `vsup controller …` over to the separate program `vsup-controller`, which may not be
//! installed on a branch.

use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, bail};
use vsup_host::cli::Exit;
use vsup_host::process;

const PROGRAM: &str = "vsup-controller";

/// Replaces this process with the controller's program, which gets the same arguments. Returns only
/// on failure.
pub fn hand_over() -> Result<Exit> {
    let beside = std::env::current_exe()?.with_file_name(PROGRAM);
    let program = if beside.exists() { beside.clone() } else { PathBuf::from(PROGRAM) };
    // Pass vsup's installed path as `argv[0]`. The controller re-executes `argv[0]` on a reload, so
    // it follows a symlink that has moved to a new release.
    let error = Command::new(&program)
        .arg0(process::installed_path()?)
        .args(std::env::args_os().skip(1))
        .exec();
    if error.kind() == ErrorKind::NotFound {
        bail!(
            "the controller is not installed: there is no {}, and no {PROGRAM} on the PATH; \
             the package vsup has it, and vsup-branch does not",
            beside.display()
        );
    }
    bail!("cannot run {}: {error}", program.display())
}
