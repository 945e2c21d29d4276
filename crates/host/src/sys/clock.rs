//! Clocks and a timer. Timing uses CLOCK_BOOTTIME, which does not jump when the wall clock is set,
//! and keeps counting during a suspend.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use tokio::io::unix::AsyncFd;
use vsup_model::time::WallTime;

pub fn since_boot() -> Duration {
    nix::time::clock_gettime(nix::time::ClockId::CLOCK_BOOTTIME).map(Into::into).unwrap_or_default()
}

/// Reads CLOCK_MONOTONIC, the clock of systemd's timestamps. It stands still during a suspend.
pub fn monotonic() -> Duration {
    nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC)
        .map(Duration::from)
        .unwrap_or_default()
}

pub fn wall() -> WallTime {
    WallTime(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Returns a warning if the wall clock shows a time before 2026, which must be wrong.
pub fn warning() -> Option<String> {
    let now = wall();
    now.is_implausible().then(|| format!("the clock says {now}; times shown and sent are wrong"))
}

pub fn boot_id() -> String {
    static BOOT_ID: LazyLock<String> = LazyLock::new(|| {
        let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        text.unwrap_or_default().trim().to_owned()
    });
    BOOT_ID.clone()
}

pub struct Timer {
    timer: TimerFd,
    expiries: AsyncFd<OwnedFd>,
}

impl Timer {
    pub fn new() -> io::Result<Self> {
        let flags = TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC;
        let timer = TimerFd::new(ClockId::CLOCK_BOOTTIME, flags)?;
        let expiries = super::fd::watch_readable(timer.as_fd().try_clone_to_owned()?)?;
        Ok(Self { timer, expiries })
    }

    /// Sleeps until `after_boot` has elapsed since boot, or for ever if it is `None`.
    pub async fn sleep_until(&self, after_boot: Option<Duration>) -> io::Result<()> {
        let timer = &self.timer;
        // Give the timer a relative time, since libfaketime, which fakes the clock in tests, takes
        // any absolute time to be on the wall clock.
        match after_boot.map(|time| time.saturating_sub(since_boot())) {
            // Wait at least 1 ns, because zero would disarm the timer.
            Some(wait) => timer.set(
                Expiration::OneShot(wait.max(Duration::from_nanos(1)).into()),
                TimerSetTimeFlags::empty(),
            )?,
            None => timer.unset()?,
        }
        let read = |expiries: &OwnedFd| Ok(nix::unistd::read(expiries, &mut [0; 8])?);
        self.expiries.async_io(tokio::io::Interest::READABLE, read).await.map(drop)
    }
}
