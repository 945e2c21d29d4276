//! Running programs, waiting for them, and timing them.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::unistd::Pid;

#[track_caller]
pub fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// `line` is split at spaces, and its output dropped. cargo's `LD_LIBRARY_PATH` would slow every
/// dynamically linked peer, so the environment is a bare one.
pub fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).env_clear().env("PATH", "/usr/bin:/usr/sbin:/bin:/sbin");
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

/// Starts a background process, which `Rig::reset` later ends and reaps.
pub fn start(command: &mut Command) -> Pid {
    let pid = command.spawn().map(|child| Pid::from_raw(child.id() as i32));
    pid.unwrap_or_else(|error| panic!("{command:?}: {error}"))
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(900);
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The clock that the tiny program reads.
pub fn now() -> Duration {
    nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC).unwrap().into()
}

pub fn timed(work: impl FnOnce()) -> Duration {
    let started = now();
    work();
    now() - started
}
