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
                // If the queue is full, a reload is dropped: the requests in the queue cover it.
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

/// Makes this process and its helpers the last that the OOM killer takes. Call this before
/// [`super::Reaper::start`], which notes that other children must have the score reset.
pub fn protect_from_oom_killer() -> std::io::Result<()> {
    const FILE: &str = "/proc/self/oom_score_adj";
    // Not -1000, which exempts a process: a leak in a helper would leave the kernel nothing to
    // kill.
    const LAST: i32 = -999;
    if std::fs::read_to_string(FILE)?.trim().parse().is_ok_and(|score: i32| score <= LAST) {
        return Ok(());
    }
    std::fs::write(FILE, LAST.to_string())
}

/// The path that vsup was started by, so that a symlink that has moved is followed anew.
pub fn installed_path() -> Result<PathBuf> {
    match crate::sys::proc::executed_path()
        .filter(|path| !path.starts_with("/proc") && path.is_file())
    {
        Some(path) => Ok(std::path::absolute(path)?),
        None => std::env::current_exe().context("cannot find vsup's own binary"),
    }
}

/// Replaces this process, keeping its arguments. Returns only on failure.
pub async fn re_execute(program: &Path) -> anyhow::Error {
    if !threads_are_awake().await {
        return anyhow!("a disk does not answer; try again once it does");
    }
    // A signal that comes from here on waits until the new program has its handlers.
    let held = crate::sys::init_signals();
    let _ = held.thread_block();
    // A signal that came earlier needs one turn of the loop to be read, and another to be noted.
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

/// An exec waits for every other thread to end, and a thread that waits for a frozen disk never
/// does. So this waits a few seconds for no thread to be in such a wait.
async fn threads_are_awake() -> bool {
    for _ in 0..300 {
        if !crate::sys::proc::has_uninterruptible_thread() {
            return true;
        }
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    false
}
