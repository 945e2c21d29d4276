//! The program that the rescue login's sshd starts as root's shell. It enters the box's mount
//! namespace, and then executes one of the box's real shells.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use nix::sched::{CloneFlags, setns};
use vsup_host::cli::out;
use vsup_host::process::{PATH, find_program};

use super::recorded_shell::TERMINAL_VARIABLE;
use super::{recorded_shell, recording};
use crate::kit::{Kit, view};

/// The environment variable that holds the path of the box's mount namespace. If it is set, vsup
/// acts as the rescue login's shell.
const VARIABLE: &str = "VSUP_LOGIN_MOUNTS";
const CONFIG_VARIABLE: &str = "VSUP_LOGIN_CONFIG";
const RECORDING_VARIABLE: &str = "VSUP_LOGIN_RECORDING";
const MARK_VARIABLE: &str = "VSUP_RESCUE_LOGIN";
const KIT_VARIABLE: &str = "VSUP_LOGIN_KIT";
/// The directory whose `vsup` is the kit's, or that of process 1, while the installed one is broken.
pub const STAND_IN_DIR: &str = "/run/vsup-stand-in";
pub(super) const NO_SHELL: &str = "the box has no bash, sh, dash or busybox that runs";
/// The shells to try, in order. No start-up file is read, since one may be what is broken. With
/// `+h`, bash looks each command up anew, since a repair moves programs.
const SHELLS: [(&str, &[&str]); 4] =
    [("bash", &["--noprofile", "--norc", "+h"]), ("sh", &[]), ("dash", &[]), ("busybox", &["sh"])];

/// The variables for sshd's `SetEnv`. The paths and the settings of the recording are in
/// hex, so that nothing in them needs quoting.
pub(super) fn variables(
    mounts: &str,
    config: &Path,
    kit: Option<&Kit>,
    recording: Option<&recording::Settings>,
) -> Result<String> {
    let config = hex::encode(config.to_string_lossy().as_bytes());
    let mut variables = format!("{VARIABLE}={mounts} {CONFIG_VARIABLE}={config}");
    if let Some(kit) = kit {
        variables +=
            &format!(" {KIT_VARIABLE}={}", hex::encode(kit.dir.to_string_lossy().as_bytes()));
    }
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
    let kit = decoded(KIT_VARIABLE).ok().map(|dir| Kit { dir: dir.into() });
    // In an initramfs, /root is where the operator mounts and unmounts the box's root.
    if !kit.as_ref().is_some_and(Kit::is_in_initramfs) {
        let _ = std::env::set_current_dir("/root");
    }
    let config = decoded(CONFIG_VARIABLE)?;
    let shell = |program: &Path, options: &[&str]| {
        let mut shell = Command::new(program);
        shell.args(options).args(std::env::args_os().skip(1));
        for variable in
            [VARIABLE, CONFIG_VARIABLE, KIT_VARIABLE, RECORDING_VARIABLE, TERMINAL_VARIABLE]
        {
            shell.env_remove(variable);
        }
        shell.env("VSUP_CONFIG", &config).env(MARK_VARIABLE, "1").env("SHELL", program);
        shell.env("PATH", format!("{STAND_IN_DIR}:{PATH}")).env("PS1", "rescue:$PWD# ");
        if let Some(kit) = &kit {
            shell.env("VSUP_KIT", &kit.dir);
            shell.env("PATH", format!("{STAND_IN_DIR}:{PATH}:{}", kit.bin().display()));
        }
        shell
    };
    for (name, options) in SHELLS {
        if let Some(program) = find_program(name).filter(|program| runs(program, options)) {
            // `exec` returns only on failure, and the loop then tries the next shell.
            let _ = shell(&program, options).exec();
        }
    }
    let Some(kit) = &kit else { bail!("{NO_SHELL}; copy one in with scp") };
    kit.enter().context(NO_SHELL)?;
    out::problem(&format!(
        "vsup: {NO_SHELL}. This is the kit's shell, and the box's root is {}.",
        view::BOX
    ));
    Err(shell(Path::new("/bin/sh"), &[]).env("PATH", PATH).env("PS1", "kit:$PWD# ").exec())
        .context(NO_SHELL)
}

/// Whether a shell starts. One that has lost a library can still be executed, and then exits.
fn runs(program: &Path, options: &[&str]) -> bool {
    let mut trial = Command::new(program);
    trial.args(options).args(["-c", "echo runs"]).env_clear();
    trial.stdin(Stdio::piped()).output().is_ok_and(|ran| ran.stdout == b"runs\n")
}

fn decoded(variable: &str) -> Result<String> {
    Ok(String::from_utf8(hex::decode(std::env::var(variable)?)?)?)
}
