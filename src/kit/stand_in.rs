//! Has systemd start the kit's vsup when the installed one is broken.
//!
//! `vsup.service` looks for `vsup` in [`STAND_IN_DIR`] before `/usr/bin`. Each time that the unit
//! stops, it runs the kit's `vsup stand-in`, which links the kit's binary there after four failures.
//! None of this needs a shell or a library. Where vsup is process 1, that links its own binary there.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use vsup_host::store::atomic;
use vsup_host::sys::clock;
use vsup_model::config::Maintenance;
use vsup_rescue::kit::sums;
use vsup_rescue::login::shell::STAND_IN_DIR;

pub struct StandIn {
    pub installed: PathBuf,
    pub reason: String,
}

/// Notes how the unit has ended, from the variables that systemd gives `ExecStopPost`.
pub fn note_stop(installed: &Path) -> Result<()> {
    let variable = |name| std::env::var(name).unwrap_or_default();
    let result = variable("SERVICE_RESULT");
    if result == "success" {
        return Ok(atomic::remove_dir_if_present(STAND_IN_DIR.as_ref())?);
    }
    let ending = [result, variable("EXIT_STATUS")].join(" ");
    note_failure(installed, &std::env::current_exe()?, ending.trim())
}

/// Has the binary `own` stand in for `installed`, if that has now failed too often.
pub fn note_failure(installed: &Path, own: &Path, ending: &str) -> Result<()> {
    let sum = sums::of(installed).unwrap_or_default();
    let runs = vsup_host::process::find_program(&installed.to_string_lossy()).is_some();
    // The kit's copy of the same binary would fail in the same way.
    if file("vsup").exists() || (runs && sum == sums::of(own)?) {
        return Ok(());
    }
    fs::create_dir_all(STAND_IN_DIR)?;
    let Maintenance { restarts, window, .. } = Maintenance::default();
    let now = clock::since_boot().as_secs();
    let earlier = fs::read(file("failures")).unwrap_or_default();
    let mut failures: Vec<(u64, String)> = serde_json::from_slice(&earlier).unwrap_or_default();
    failures.retain(|(at, binary)| at + window.as_secs() > now && *binary == sum);
    failures.push((now, sum));
    if failures.len() < restarts {
        return Ok(fs::write(file("failures"), serde_json::to_vec(&failures)?)?);
    }
    let spare = if own.starts_with("/proc") { "the vsup of process 1" } else { "the kit's vsup" };
    let reason = format!(
        "{} has failed {restarts} times ({ending}), so {spare} runs; mend it, and run `vsup upgrade`",
        installed.display()
    );
    fs::write(file("reason"), serde_json::to_vec(&(installed, reason))?)?;
    atomic::remove_if_present(&file("failures"))?;
    Ok(symlink(own, file("vsup"))?)
}

/// The binary to start: the stand-in if there is one, and otherwise `installed`.
pub fn binary_for(installed: &Path) -> PathBuf {
    Some(file("vsup")).filter(|link| link.exists()).unwrap_or(installed.into())
}

/// What this vsup stands in for, if it was started as `executable` for that.
pub fn of(executable: &Path) -> Option<StandIn> {
    if executable != file("vsup") {
        return None;
    }
    let (installed, reason) = serde_json::from_slice(&fs::read(file("reason")).ok()?).ok()?;
    Some(StandIn { installed, reason })
}

/// Ends the stand-in, if `executable` is the binary that it stood in for.
pub fn end(executable: &Path) {
    if of(&file("vsup")).is_some_and(|stand_in| stand_in.installed == executable) {
        let _ = fs::remove_file(file("vsup"));
    }
}

fn file(name: &str) -> PathBuf {
    Path::new(STAND_IN_DIR).join(name)
}
