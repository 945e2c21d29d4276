//! The process that sleeps through a sound boot, and runs the supervisor in a troubled one.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{SIGKILL, SIGTERM, kill};
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;
use vsup_host::process::{Child, Identity, Launch, Reaper};
use vsup_host::sys::{self, proc};
use vsup_model::config::command::Command;

use super::{MODULES, Trouble, config, in_home};
use crate::boot::{entries_of, kernel_value};
use crate::programs;

/// How long a boot may take, or wait for a passphrase, before the box calls home.
const STALLED_AFTER: Duration = Duration::from_secs(60);
const PASSPHRASE_WAIT: Duration = Duration::from_secs(20);
const LOOK_EVERY: Duration = Duration::from_millis(500);
const MODPROBE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the supervisor gets to close its tunnel and put the network back.
const STOP_GRACE: Duration = Duration::from_secs(30);

/// Starts the watcher, unless it runs.
pub fn start() -> Result<()> {
    if running().is_some() {
        return Ok(());
    }
    let mut watcher = programs::command(std::env::current_exe()?);
    watcher
        .args(["initramfs", "watch"])
        .process_group(0)
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let identity = Identity::of(watcher.spawn()?.id().cast_signed());
    Ok(fs::write(in_home("watcher"), serde_json::to_vec(&identity)?)?)
}

/// Ends the watcher, and with it every process of a rescue.
pub fn stop() {
    let Some(watcher) = running() else { return };
    let _ = kill(Pid::from_raw(watcher.pid), SIGTERM);
    let deadline = Instant::now() + 2 * STOP_GRACE;
    while watcher.is_alive() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn running() -> Option<Identity> {
    let noted = fs::read(in_home("watcher")).ok()?;
    serde_json::from_slice(&noted).ok().filter(Identity::is_alive)
}

pub fn watch() -> Result<()> {
    sys::run_daemon(async {
        let reaper = Reaper::start()?;
        let mut stop = signal(SignalKind::terminate())?;
        let mut supervisor = None;
        tokio::select! {
            _ = stop.recv() => {}
            () = rescue(&reaper, &mut supervisor) => {}
        }
        if let Some(mut supervisor) = supervisor {
            supervisor.end(SIGTERM, STOP_GRACE).await;
            let _ = tokio::time::timeout(STOP_GRACE, kill_orphans()).await;
        }
        Ok(())
    })
}

async fn rescue(reaper: &Reaper, supervisor: &mut Option<Child>) {
    await_trouble().await;
    let mut modprobe = Command::new("modprobe", &["-a", "-b", "-q"]);
    modprobe.arguments.extend(kernel_value(in_home(MODULES)).lines().map(String::from));
    let _ = Launch::default().run(reaper, &modprobe, MODPROBE_TIMEOUT).await;
    let run = Command::new("/proc/self/exe", &["run", "--config", &config().to_string_lossy()]);
    loop {
        if let Ok((child, _)) = Launch::default().spawn(reaper, &run) {
            supervisor.insert(child).wait().await;
        }
        sleep(Duration::from_secs(1)).await;
    }
}

async fn await_trouble() {
    let began = Instant::now();
    while Trouble::read().is_none() {
        sleep(LOOK_EVERY).await;
        let why = if began.elapsed() >= PASSPHRASE_WAIT && is_passphrase_asked_for() {
            "an encrypted disk needs its passphrase".into()
        } else if began.elapsed() >= STALLED_AFTER {
            let options = kernel_value("/proc/cmdline");
            let root = options.split(' ').rfind(|option| option.starts_with("root="));
            let root = root.unwrap_or("the root");
            format!("{root} is not mounted after {} s", STALLED_AFTER.as_secs())
        } else {
            continue;
        };
        if Trouble::read().is_none() {
            let _ = Trouble::now(format!("the boot waits in the initramfs: {why}")).report();
        }
    }
}

fn is_passphrase_asked_for() -> bool {
    let is_askpass = |pid| kernel_value(format!("/proc/{pid}/comm")) == "askpass";
    !entries_of("/run/systemd/ask-password").is_empty() || proc::all_pids().any(is_askpass)
}

/// Kills what the supervisor and the operators' shells have left. All of it ends up as a child here.
async fn kill_orphans() {
    loop {
        let orphans = proc::children(std::process::id().cast_signed());
        if orphans.is_empty() {
            return;
        }
        for orphan in orphans {
            let _ = kill(Pid::from_raw(orphan), SIGKILL);
        }
        sleep(Duration::from_millis(10)).await;
    }
}
