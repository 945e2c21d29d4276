//! The program that the rescue login's sshd starts as root's shell. It enters the box's mount
//! namespace, and then executes one of the box's real shells.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use nix::sched::{CloneFlags, setns};
use vsup_host::process::{PATH, find_program};

use super::{recorded_shell, recording};

/// The environment variable that holds the path of the box's mount namespace. If it is set, vsup
/// acts as the rescue login's shell.
const VARIABLE: &str = "VSUP_LOGIN_MOUNTS";
const CONFIG_VARIABLE: &str = "VSUP_LOGIN_CONFIG";
const RECORDING_VARIABLE: &str = "VSUP_LOGIN_RECORDING";
const MARK_VARIABLE: &str = "VSUP_RESCUE_LOGIN";
/// The shells to try, in order. No start-up file is read, since one may be what is broken.
const SHELLS: [(&str, &[&str]); 4] =
    [("bash", &["--noprofile", "--norc"]), ("sh", &[]), ("dash", &[]), ("busybox", &["sh"])];

/// The variables for sshd's `SetEnv`. The config's path and the settings of the recording are in
/// hex, so that nothing in them needs quoting.
pub(super) fn variables(
    mounts: &str,
    config: &Path,
    recording: Option<&recording::Settings>,
) -> Result<String> {
    let config = hex::encode(config.to_string_lossy().as_bytes());
    let mut variables = format!("{VARIABLE}={mounts} {CONFIG_VARIABLE}={config}");
    if let Some(settings) = recording {
        variables +=
            &format!(" {RECORDING_VARIABLE}={}", hex::encode(serde_json::to_vec(settings)?));
    }
    Ok(variables)
}

pub fn is_in_rescue_login() -> bool {
    std::env::var_os(MARK_VARIABLE).is_some()
}

/// If the rescue login's sshd started this process as root's shell, enters the box's mounts and
/// executes a real shell, returning only on failure. In any other process, returns `Ok` at once.
pub fn become_if_asked() -> Result<()> {
    let Some(mounts) = std::env::var_os(VARIABLE) else { return Ok(()) };
    setns(File::open(mounts)?, CloneFlags::CLONE_NEWNS).context("cannot enter the box's mounts")?;
    if let Ok(settings) = std::env::var(RECORDING_VARIABLE) {
        let settings: recording::Settings = serde_json::from_slice(&hex::decode(settings)?)?;
        // The recorded child is this program again, which then goes on to a real shell.
        let mut child = Command::new("/proc/self/exe");
        child.args(std::env::args_os().skip(1)).env_remove(RECORDING_VARIABLE);
        let Err(error) = recorded_shell::run(child, &settings);
        settings.report(&error);
    }
    let _ = recorded_shell::take_terminal();
    let _ = std::env::set_current_dir("/root");
    let config = String::from_utf8(hex::decode(std::env::var(CONFIG_VARIABLE)?)?)?;
    for (name, options) in SHELLS {
        let Some(program) = find_program(name) else { continue };
        let mut shell = Command::new(&program);
        shell.args(options).args(std::env::args_os().skip(1));
        shell.env_remove(VARIABLE).env_remove(CONFIG_VARIABLE).env("VSUP_CONFIG", &config);
        shell.env_remove(RECORDING_VARIABLE).env_remove(recorded_shell::TERMINAL_VARIABLE);
        shell.env(MARK_VARIABLE, "1");
        // `exec` returns only if this shell cannot be run, and the loop then tries the next shell.
        let _ = shell.env("SHELL", program).env("PATH", PATH).env("PS1", "rescue:$PWD# ").exec();
    }
    bail!("the box has no bash, sh, dash or busybox that runs; copy one in with scp")
}
