//! vsup as process 1 of a whole system. It is a small program beside the supervisor, which it runs
//! as a child, so that the supervisor can crash and be upgraded as under any other init.

mod mounts;
mod shutdown;
mod supervisor;

use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nix::sys::reboot::{RebootMode, set_cad_enabled};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_local;
use vsup_host::process::{Launch, Reaper};
use vsup_host::sys::{fatal_signals, run_daemon, watchdog};
use vsup_model::config::command::Command;

use supervisor::Supervisor;

use crate::boot::safeguards;

/// The image's own steps at boot, such as loading drivers and mounting disks.
const START_SCRIPT: &str = "/etc/vsup/rc.start";
/// After so long the supervisor starts all the same, so that the box can be rescued.
const START_SCRIPT_TIMEOUT: Duration = Duration::from_secs(300);
const FEED_EVERY: Duration = Duration::from_millis(500);

/// Whether the kernel has started this binary by the name `init`, or with no command.
pub fn is_asked() -> bool {
    let mut words = std::env::args_os();
    let name = words.next().unwrap_or_default();
    std::process::id() == 1 && (Path::new(&name).ends_with("init") || words.next().is_none())
}

pub fn run() -> ! {
    if let Err(error) = fatal_signals::start_over_on_fault() {
        say(&format!("cannot catch its own faults: {error}"));
    }
    mounts::mount_kernel_file_systems();
    let Err(error) = run_daemon(serve());
    say(&format!("{error:#}"));
    fatal_signals::start_over()
}

async fn serve() -> Result<Infallible> {
    // These are the signals of BusyBox's `reboot`, `halt` and `poweroff`, and of Ctrl-Alt-Del.
    let mut reboot = signal(SignalKind::terminate())?;
    let mut halt = signal(SignalKind::user_defined1())?;
    let mut power_off = signal(SignalKind::user_defined2())?;
    let mut keys = signal(SignalKind::interrupt())?;
    // The kernel refuses this in a container, which must leave the watchdog and the disks alone.
    let owns_machine = set_cad_enabled(false).is_ok();
    if owns_machine && let Err(error) = safeguards::reboot_at_panic() {
        say(&format!("{error:#}"));
    }

    let reaper = Reaper::start()?;
    let mut supervisor = Supervisor::find(&reaper);
    let feeder = owns_machine.then(|| spawn_local(feed_watchdog()));
    let boot = async {
        if fatal_signals::has_started_over() {
            say("has started over after a fault of its own");
        } else {
            run_start_script(&reaper).await;
        }
        supervisor.keep_running().await
    };
    let mode = tokio::select! {
        never = boot => match never {},
        _ = reboot.recv() => RebootMode::RB_AUTOBOOT,
        _ = keys.recv() => RebootMode::RB_AUTOBOOT,
        _ = halt.recv() => RebootMode::RB_HALT_SYSTEM,
        _ = power_off.recv() => RebootMode::RB_POWER_OFF,
    };
    say("stopping the services");
    supervisor.stop().await;
    shutdown::end_all_processes().await;
    let Some(feeder) = feeder else { std::process::exit(0) };
    // From here on, the watchdog resets a box that hangs on its way to a reboot.
    feeder.abort();
    let _ = feeder.await;
    shutdown::finish(mode)
}

/// Leaves a script that takes too long running, since it may be in the middle of a repair.
async fn run_start_script(reaper: &Reaper) {
    if !Path::new(START_SCRIPT).exists() {
        return;
    }
    let script = async {
        let (mut child, executed) =
            on_console().spawn(reaper, &Command::new("sh", &[START_SCRIPT]))?;
        executed.await?;
        anyhow::Ok(child.wait().await)
    };
    match tokio::time::timeout(START_SCRIPT_TIMEOUT, script).await {
        Ok(Ok(exit)) => say(&format!("{START_SCRIPT} has ended: {exit}")),
        Ok(Err(error)) => say(&format!("{START_SCRIPT}: {error:#}")),
        Err(_) => say(&format!("{START_SCRIPT} takes too long; going on")),
    }
}

async fn feed_watchdog() {
    let mut device = None;
    loop {
        // Its driver may be loaded at any time.
        device = device.or_else(|| watchdog::open().ok());
        device.take_if(|device| device.write_all(b".").is_err());
        tokio::time::sleep(FEED_EVERY).await;
    }
}

fn on_console() -> Launch {
    let mut launch = Launch::default();
    let console = std::io::stderr().as_fd().try_clone_to_owned();
    launch.output = console.ok().map(File::from).map(Arc::new);
    launch
}

fn say(text: &str) {
    let _ = writeln!(std::io::stderr(), "vsup init: {text}");
}
