//! vsup's own process: its signals, its OOM score and its binary.

use std::cell::Cell;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::SigSet;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

thread_local! {
    static STOP_ASKED: Cell<bool> = const { Cell::new(false) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignalRequest {
    Stop,
    Reload,
}

pub struct Signals(mpsc::Receiver<SignalRequest>);

impl Signals {
    pub fn install() -> Result<Self> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut hang_up = signal(SignalKind::hangup())?;
        // By default these signals would kill a daemon. With a handler, they do nothing.
        for stray in [libc::SIGUSR1, libc::SIGUSR2, libc::SIGXFSZ] {
            drop(signal(SignalKind::from_raw(stray))?);
        }
        // Unblock all signals: whoever started this process may have blocked some, as `re_execute`
        // does.
        SigSet::empty().thread_set_mask()?;
        let (sender, receiver) = mpsc::channel(4);
        tokio::task::spawn_local(async move {
            loop {
                let asked = tokio::select! {
                    biased;
                    _ = terminate.recv() => SignalRequest::Stop,
                    _ = interrupt.recv() => SignalRequest::Stop,
                    _ = hang_up.recv() => SignalRequest::Reload,
                };
                STOP_ASKED.set(STOP_ASKED.get() || asked == SignalRequest::Stop);
                // If the queue is full, drop the reload request, because the stop or reload
                // requests that are already queued make it redundant.
                if asked == SignalRequest::Reload {
                    let _ = sender.try_send(asked);
                } else if sender.send(asked).await.is_err() {
                    return;
                }
            }
        });
        Ok(Self(receiver))
    }

    pub async fn next(&mut self) -> SignalRequest {
        self.0.recv().await.unwrap_or(SignalRequest::Stop)
    }
}

/// Makes this process and its helpers the OOM killer's last choice. Call this before
/// [`super::Reaper::start`], which reads the OOM score to learn whether other children must have
/// their inherited score reset.
pub fn protect_from_oom_killer() -> std::io::Result<()> {
    const FILE: &str = "/proc/self/oom_score_adj";
    // Use -999, not -1000, which would exempt vsup and its helpers from the OOM killer entirely. If
    // a helper then leaked memory, the kernel could not kill it.
    const LAST: i32 = -999;
    if std::fs::read_to_string(FILE)?.trim().parse().is_ok_and(|score: i32| score <= LAST) {
        return Ok(());
    }
    std::fs::write(FILE, LAST.to_string())
}

/// The path that vsup was started with. Symlinks stay unresolved, so that a re-exec follows a
/// symlink's new target.
pub fn installed_path() -> Result<PathBuf> {
    match crate::sys::proc::executed_path()
        .filter(|path| !path.starts_with("/proc") && path.is_file())
    {
        Some(path) => Ok(std::path::absolute(path)?),
        None => std::env::current_exe().context("cannot find vsup's own binary"),
    }
}

/// Replaces this process with `program`, which gets the same arguments. Returns only on failure.
pub async fn re_execute(program: &Path) -> anyhow::Error {
    if !threads_are_awake().await {
        return anyhow!("a disk does not answer; try again once it does");
    }
    // Block the stop and reload signals, so that they stay pending until the new program has
    // installed its handlers.
    let held = crate::sys::init_signals();
    let _ = held.thread_block();
    // Let the event loop run twice, so that a signal caught earlier is read and then recorded in
    // `STOP_ASKED`.
    for _ in 0..2 {
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    }
    let error = if STOP_ASKED.get() {
        anyhow!("vsup is shutting down")
    } else {
        let error = std::process::Command::new(program).args(std::env::args_os().skip(1)).exec();
        anyhow!(error).context(format!("cannot run {}", program.display()))
    };
    let _ = held.thread_unblock();
    error
}

/// Waits up to 3 s until no thread is in uninterruptible sleep, and returns whether that happened.
/// An exec waits for all other threads to end, so a thread stuck on a frozen disk would hang it.
async fn threads_are_awake() -> bool {
    for _ in 0..300 {
        if !crate::sys::proc::has_uninterruptible_thread() {
            return true;
        }
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    false
}
