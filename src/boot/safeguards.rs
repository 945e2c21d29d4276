//! The two settings that bring back a box whose kernel has panicked or hangs.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

use super::{entries_of, kernel_value};

pub const WATCHDOG_TIMEOUT: Duration = Duration::from_secs(60);
pub const PANIC_SECONDS: u32 = 10;
const PANIC_SETTING: &str = "/proc/sys/kernel/panic";
/// The inode of the first pid namespace, which is the same on every kernel.
const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Watchdog {
    Fed,
    Unfed,
    Absent,
}

pub fn watchdog() -> Watchdog {
    let watchdogs = entries_of("/sys/class/watchdog");
    // A kernel that does not show a watchdog's state gets the benefit of the doubt.
    if watchdogs.iter().any(|dog| kernel_value(dog.join("state")) != "inactive") {
        Watchdog::Fed
    } else if watchdogs.is_empty() {
        Watchdog::Absent
    } else {
        Watchdog::Unfed
    }
}

pub fn is_watchdog_running() -> bool {
    kernel_value("/sys/class/watchdog/watchdog0/state") == "active"
}

pub fn panic_reboots() -> bool {
    kernel_value(PANIC_SETTING) != "0"
}

/// Has a panic reboot the box from now on. A delay that the box has set stays.
pub fn reboot_at_panic() -> Result<()> {
    if panic_reboots() {
        return Ok(());
    }
    std::fs::write(PANIC_SETTING, PANIC_SECONDS.to_string()).context("cannot set kernel.panic")
}

/// A container has no say in these settings, so it gets no warning.
pub fn warnings() -> Vec<String> {
    let namespace = std::fs::metadata("/proc/self/ns/pid");
    if namespace.is_ok_and(|namespace| namespace.ino() != FIRST_PID_NAMESPACE) {
        return Vec::new();
    }
    let panic =
        (!panic_reboots()).then_some("a kernel panic would hang the box; run `vsup boot enable`");
    let hang = match watchdog() {
        Watchdog::Fed => None,
        Watchdog::Unfed => {
            Some("nothing feeds the watchdog, so a hang would need a visit; run `vsup boot enable`")
        }
        Watchdog::Absent => {
            Some("there is no watchdog, so a hang would need a visit; load its driver")
        }
    };
    panic.into_iter().chain(hang).map(String::from).collect()
}
