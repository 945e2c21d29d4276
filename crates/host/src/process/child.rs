//! A process that vsup started, or adopted from an earlier vsup.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use vsup_model::failure::Exit;

use super::Reaper;
use crate::sys::{clock, fd, proc};

/// How long to wait for a process to exit after SIGKILL. A process in uninterruptible sleep
/// survives the signal, and must not block vsup.
pub const AFTER_SIGKILL: Duration = Duration::from_secs(5);

/// Identifies one process uniquely, even if its pid is reused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub boot_id: String,
    pub pid: i32,
    pub start_ticks: u64,
}

impl Identity {
    pub fn of(pid: i32) -> Option<Self> {
        Some(Self { boot_id: clock::boot_id(), pid, start_ticks: proc::stat(pid)?.start_ticks })
    }

    pub fn is_alive(&self) -> bool {
        self.boot_id == clock::boot_id() && self.stat().is_some_and(|stat| !stat.zombie)
    }

    /// Sends SIGKILL to the process group that this process leads. Returns whether the process was
    /// still alive and the signal was sent.
    pub fn kill_group(&self) -> bool {
        self.is_alive() && killpg(Pid::from_raw(self.pid), Signal::SIGKILL).is_ok()
    }

    fn stat(&self) -> Option<proc::Stat> {
        proc::stat(self.pid).filter(|stat| stat.start_ticks == self.start_ticks)
    }
}

pub struct Child {
    pid: i32,
    watch: Watch,
}

enum Watch {
    Own(oneshot::Receiver<Exit>),
    /// A process that an earlier vsup started, and whose parent is not this vsup. This vsup still
    /// reaps the process if its parent is a service that exits first.
    Adopted {
        identity: Identity,
        pidfd: Option<AsyncFd<OwnedFd>>,
        reaped: oneshot::Receiver<Exit>,
    },
    Ended(Exit),
}

impl Child {
    pub(super) fn own(reaper: &Reaper, pid: i32) -> Self {
        Self { pid, watch: Watch::Own(reaper.watch(pid)) }
    }

    /// Starts watching a process from an earlier vsup. Returns `None` if the process has ended.
    pub fn adopt(reaper: &Reaper, identity: &Identity) -> Option<Self> {
        let pid = identity.pid;
        // Open the pidfd before the identity is checked, so that it cannot be for a reused pid.
        let pidfd = proc::pidfd_open(pid).ok();
        let stat = identity.stat()?;
        if identity.boot_id != clock::boot_id() {
            return None;
        }
        if u32::try_from(stat.parent) == Ok(std::process::id()) {
            return Some(Self::own(reaper, pid));
        }
        if stat.zombie {
            return None;
        }
        let pidfd = pidfd.and_then(|fd| fd::watch_readable(fd).ok());
        let identity = identity.clone();
        let reaped = reaper.watch(pid);
        Some(Self { pid, watch: Watch::Adopted { identity, pidfd, reaped } })
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    pub fn identity(&self) -> Option<Identity> {
        Identity::of(self.pid)
    }

    /// Waits for the process to exit. Safe to cancel, and to call again.
    pub async fn wait(&mut self) -> Exit {
        let exit = match &mut self.watch {
            Watch::Ended(exit) => *exit,
            Watch::Own(exit) => exit.await.unwrap_or(Exit::Unknown),
            Watch::Adopted { identity, pidfd, reaped } => {
                match pidfd {
                    Some(pidfd) => drop(pidfd.readable().await),
                    None => {
                        while identity.stat().is_some_and(|stat| !stat.zombie) {
                            sleep(Duration::from_millis(250)).await;
                        }
                    }
                }
                let unreaped = identity.stat().map(|stat| stat.wait_status);
                let status = unreaped.or_else(|| proc::pidfd_wait_status(pidfd.as_ref()?.as_fd()));
                reaped
                    .try_recv()
                    .ok()
                    .or(status.map(Exit::from_wait_status))
                    .unwrap_or(Exit::Unknown)
            }
        };
        self.watch = Watch::Ended(exit);
        exit
    }

    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            let _ = kill(Pid::from_raw(self.pid), signal);
        }
    }

    /// Sends SIGKILL to the child's process group, which includes the descendants that have not
    /// left the group.
    pub fn kill_group(&mut self) {
        if self.is_running() {
            let _ = killpg(Pid::from_raw(self.pid), Signal::SIGKILL);
            self.signal(Signal::SIGKILL);
        }
    }

    /// Sends `signal`, then SIGKILL after `grace`. Returns whether the process exited within
    /// `grace`.
    pub async fn end(&mut self, signal: Signal, grace: Duration) -> bool {
        self.signal(signal);
        self.signal(Signal::SIGCONT);
        if timeout(grace, self.wait()).await.is_ok() {
            return true;
        }
        self.kill().await;
        false
    }

    pub async fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        if timeout(AFTER_SIGKILL, self.wait()).await.is_err() {
            tracing::warn!("process {} outlives SIGKILL; going on without it", self.pid);
        }
    }

    /// Whether the child has not been reaped yet. Until it is, its pid cannot be reused.
    pub fn is_running(&mut self) -> bool {
        match &mut self.watch {
            Watch::Ended(_) => false,
            Watch::Adopted { identity, .. } => identity.stat().is_some(),
            Watch::Own(exit) => match exit.try_recv() {
                Ok(exit) => {
                    self.watch = Watch::Ended(exit);
                    false
                }
                Err(_) => true,
            },
        }
    }
}
