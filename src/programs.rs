//! Runs a system program to its end. This blocks, so the supervisor's own process must not use it.

use std::ffi::OsStr;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use vsup_host::process::PATH;

/// A command that inherits none of vsup's environment.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", PATH).stdin(Stdio::null());
    command
}

/// Returns what `command` prints. If it fails, the error has its last complaints.
pub fn output(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let ran = command.output().with_context(|| format!("cannot run {name}"))?;
    let errors = String::from_utf8_lossy(&ran.stderr);
    let mut last_lines = Vec::from_iter(errors.lines().rev().take(3));
    last_lines.reverse();
    ensure!(ran.status.success(), "{name} failed: {}", last_lines.join("; "));
    Ok(String::from_utf8_lossy(&ran.stdout).into_owned())
}
