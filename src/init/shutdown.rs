//! The last steps before a reboot, a halt or a power-off.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sys::reboot::{RebootMode, reboot};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use vsup_host::store::mount_table;
use vsup_host::sys::{spawn_thread, watchdog};

use super::say;

const GRACE: Duration = Duration::from_secs(5);
const DISK_TIMEOUT: Duration = Duration::from_secs(120);
const NONE: Option<&str> = None;

pub async fn end_all_processes() {
    // Kernel threads aside, every process descends from process 1.
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    let has_children = || waitid(Id::All, peek) != Err(Errno::ECHILD);
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let _ = kill(Pid::from_raw(-1), signal);
        let began = Instant::now();
        while has_children() && began.elapsed() < GRACE {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

/// Makes every disk read-only, which leaves it clean, and hands over to the kernel.
pub fn finish(mode: RebootMode) -> Result<Infallible> {
    if mode != RebootMode::RB_AUTOBOOT {
        let _ = watchdog::disarm();
    }
    // The tunnel is gone by now, so a dead disk must not keep the box from its reboot.
    let _ = spawn_thread("deadline", move || {
        std::thread::sleep(DISK_TIMEOUT);
        let _ = reboot(mode);
    });
    nix::unistd::sync();
    for mounted in mount_table::read().unwrap_or_default().iter().rev() {
        let read_only = MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY;
        if let Err(error) = mount(NONE, &mounted.point, NONE, read_only, NONE)
            && mounted.source.starts_with("/dev/")
        {
            say(&format!("cannot make {} read-only: {error}", mounted.point.display()));
        }
    }
    reboot(mode).context("the kernel refuses to shut down")
}
