//! Helps a vsup that starts early in the boot. Waits until the system is ready to run services, and
//! notices when `STATE_DIR` is mounted after vsup has started.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use vsup_host::process::Launch;
use vsup_host::store::mounts;
use vsup_model::config::command::Command;
use vsup_model::failure::Exit;
use vsup_model::time::brief;
use vsup_policy::branch::{Boot, Event};

use super::{Daemon, Input, Shared};
use crate::boot::early;
use crate::boot::early::Trouble;

/// The systemd target that a unit with default dependencies waits for.
const READY_TARGET: &str = "basic.target";
/// The systemd targets in which the boot has stopped and waits for a person at the console.
const CONSOLE_TARGETS: [&str; 2] = ["emergency.target", "rescue.target"];
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Polls systemd for the progress of the boot, reports each change to the event loop, and returns
/// once the boot has finished. A boot that takes longer than `limit` is reported as stalled.
pub async fn watch(shared: Rc<Shared>, limit: Duration) {
    let began = Instant::now();
    let mut reported = Boot::Waiting;
    while reported != Boot::Finished {
        let late =
            |why| Boot::Stalled(format!("the boot did not finish in {}: {why}", brief(limit)));
        let boot = match ask(&shared).await {
            Ok(Boot::Waiting) | Err(_) if began.elapsed() < limit => reported.clone(),
            Ok(Boot::Waiting) => late(format!("{READY_TARGET} is not reached")),
            Err(error) => late(format!("cannot ask systemd: {error:#}")),
            Ok(boot) => boot,
        };
        if boot == reported {
            tokio::time::sleep((began.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
            continue;
        }
        reported = boot.clone();
        shared.send(Input::Boot(boot)).await;
    }
}

/// In an initramfs, reports each new reason why the boot is held up.
pub async fn follow_initramfs(shared: Rc<Shared>, mut reported: Trouble) {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if let Some(trouble) = Trouble::read().filter(|trouble| *trouble != reported) {
            shared.tell(Event::Boot(Boot::InInitramfs(trouble.reason.clone()))).await;
            reported = trouble;
        }
    }
}

async fn ask(shared: &Shared) -> Result<Boot> {
    if any_is_active(shared, &[READY_TARGET]).await? {
        return Ok(Boot::Finished);
    }
    if any_is_active(shared, &CONSOLE_TARGETS).await? {
        return Ok(Boot::Stalled("the boot stopped in emergency or rescue mode".into()));
    }
    Ok(Boot::Waiting)
}

async fn any_is_active(shared: &Shared, units: &[&str]) -> Result<bool> {
    let command = Command::new("systemctl", &[&["is-active", "--quiet"], units].concat());
    match Launch::helper().run(&shared.reaper, &command, REPLY_TIMEOUT).await? {
        Exit::Code(0) => Ok(true),
        // Exit codes 3 and 4 are the LSB codes for "not running" and "no such unit".
        Exit::Code(3 | 4) => Ok(false),
        exit => bail!("systemctl failed: {exit}"),
    }
}

pub async fn await_state_dir(shared: Rc<Shared>) {
    match mounts::mounted(&shared.dirs.state).await {
        Ok(()) => shared.send(Input::StateDirMounted).await,
        Err(error) => tracing::warn!("cannot watch for mounts: {error}"),
    }
}

impl Daemon {
    pub(super) fn is_in_initramfs(&self) -> bool {
        self.configs.path == early::config()
    }

    pub(super) fn boot_changed(&mut self, boot: Boot) {
        if boot == Boot::Finished {
            // Recompute the resources that vsup keeps from the services for its rescue tunnel and
            // login. The boot may have changed the kernel's limits, or set memory aside as huge
            // pages.
            self.reserve_room();
        }
        self.handle(vec![Event::Boot(boot)]);
    }

    /// Re-executes vsup after `STATE_DIR` was mounted late. The new process reads the stored files,
    /// and adopts the running services.
    pub(super) async fn use_mounted_state_dir(&mut self) {
        let error = self.re_execute().await;
        let warning = format!("restart vsup to use state_dir, which is now mounted: {error:#}");
        self.shared.warn("mount", Some(warning));
    }
}
