//! Holds the boot up between two tries, and for as long as an operator is at work.

use std::fs;
use std::io::stdin;
use std::os::fd::AsFd;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use vsup_host::cli::out;

use super::{RUN_DIR, config, in_home};
use crate::boot::attendance::{Attendance, LOOK_EVERY};

/// `vsup boot continue` makes the file `GO`. A pause that it ends renames it to `GONE`, which lets
/// the boot finish under the operator's login unless it fails again.
const GO: &str = "go";
const GONE: &str = "gone";
/// How long the operator's ssh gets to return, before the boot may end its tunnel.
const FAREWELL: Duration = Duration::from_secs(3);

/// `vsup boot continue`.
pub fn go_on() -> Result<()> {
    ensure!(config().exists(), "the boot is not waiting: this is not the initramfs");
    Ok(fs::write(in_home(GO), "")?)
}

/// Waits for `length` after a failure, and then until nobody is at work.
pub fn pause(length: Duration, console: Option<&str>) {
    let _ = fs::remove_file(in_home(GONE));
    if console.is_some() {
        out::problem("vsup: the boot will be tried again. For a shell here, type: shell");
    }
    wait(length, console);
}

/// Waits until nobody is at work, unless the operator has said to go on.
pub fn until_let_go(console: Option<&str>) {
    if !in_home(GONE).exists() {
        wait(Duration::ZERO, console);
    }
}

fn wait(length: Duration, console: Option<&str>) {
    let until = Instant::now() + length;
    let mut attendance = Attendance::at(RUN_DIR.as_ref());
    while fs::rename(in_home(GO), in_home(GONE)).is_err() {
        if !attendance.is_attended() && Instant::now() >= until {
            return;
        }
        if let Some(shell) = console.filter(|_| is_shell_asked_for()) {
            let _ = Command::new("/bin/sh").args(["-c", shell]).status();
            return;
        }
        std::thread::sleep(LOOK_EVERY);
    }
    std::thread::sleep(FAREWELL);
}

/// It takes a word, so that noise on a serial line does not stop the retries.
fn is_shell_asked_for() -> bool {
    let console = stdin();
    let mut typed = [0; 256];
    let is_ready =
        poll(&mut [PollFd::new(console.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1);
    is_ready
        && nix::unistd::read(&console, &mut typed)
            .is_ok_and(|length| typed[..length].trim_ascii() == b"shell")
}
