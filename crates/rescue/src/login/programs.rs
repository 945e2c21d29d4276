//! Checks that OpenSSH's programs can run. A program that is installed may still lack a library.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use vsup_host::process::{Launch, Reaper, find_program};
use vsup_model::config::command::Command;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_OUTPUT_BYTES: u64 = 4096;

/// Fails unless both sshd and ssh can run. The rescue login needs sshd, and a drill needs ssh to
/// test that login.
pub async fn require_both(reaper: &Reaper) -> Result<()> {
    require_sshd(reaper).await?;
    require_ssh(reaper).await.context("a drill of the rescue login needs ssh")
}

pub async fn require_sshd(reaper: &Reaper) -> Result<()> {
    require_version(reaper, &super::find_sshd()?).await.context("the rescue login needs sshd")
}

pub async fn require_ssh(reaper: &Reaper) -> Result<()> {
    let ssh = find_program("ssh").context("ssh is not installed; install openssh-client")?;
    require_version(reaper, &ssh).await
}

/// Checks that `program` runs, by asking for its version. An sshd too old for `-V` still prints its
/// version in the error message.
async fn require_version(reaper: &Reaper, program: &Path) -> Result<()> {
    let command = Command::new(program.to_string_lossy(), &["-V"]);
    let (exit, said) = Launch::helper()
        .with_sound_devices()
        .output_of(reaper, &command, TIMEOUT, MAX_OUTPUT_BYTES)
        .await?;
    let last_words = said.lines().next_back().unwrap_or("it says nothing");
    ensure!(said.contains("OpenSSH_"), "{} cannot run ({exit}): {last_words}", program.display());
    Ok(())
}
