//! Has systemd start the kit's vsup when the installed one is broken.
//!
//! `vsup.service` looks for `vsup` in [`STAND_IN_DIR`] before `/usr/bin`. Each time that the unit
//! stops, it runs the kit's `vsup stand-in`, which links the kit's binary there after four failures.
//! None of this needs a shell or a library.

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
    let own = std::env::current_exe()?;
    let sum = sums::of(installed).unwrap_or_default();
    let runs = vsup_host::process::find_program(&installed.to_string_lossy()).is_some();
    // The kit's copy of the same binary would fail in the same way.
    if file("vsup").exists() || (runs && sum == sums::of(&own)?) {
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
    let ending = [result, variable("EXIT_STATUS")].join(" ");
    let reason = format!(
        "{} has failed {restarts} times ({}), so the kit's vsup runs; mend it, and run `vsup upgrade`",
        installed.display(),
        ending.trim()
    );
    fs::write(file("reason"), serde_json::to_vec(&(installed, reason))?)?;
    atomic::remove_if_present(&file("failures"))?;
    Ok(symlink(own, file("vsup"))?)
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
