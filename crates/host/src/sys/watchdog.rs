//! The hardware watchdog.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::time::Duration;

const DEVICE: &str = "/dev/watchdog0";

nix::ioctl_readwrite!(set_timeout, b'W', 6, libc::c_int);

/// Starts the watchdog and leaves it running. It resets the box unless another process feeds it
/// within `timeout`.
pub fn arm(timeout: Duration) -> io::Result<()> {
    let mut device = open()?;
    let mut seconds = timeout.as_secs().try_into().unwrap_or(libc::c_int::MAX);
    // SAFETY: the request reads and writes one int, which `seconds` is.
    let set = unsafe { set_timeout(device.as_raw_fd(), &raw mut seconds) };
    if set.is_err() {
        stop_at_close(&mut device)?;
    }
    Ok(set.map(drop)?)
}

/// Stops the watchdog. Fails if another process has it open, and so feeds it.
pub fn disarm() -> io::Result<()> {
    stop_at_close(&mut open()?)
}

fn stop_at_close(device: &mut File) -> io::Result<()> {
    device.write_all(b"V")
}

/// Starts the watchdog, if the box has one. Each write to the file feeds it.
pub fn open() -> io::Result<File> {
    File::options().write(true).open(DEVICE)
}
