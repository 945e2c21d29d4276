//! Detects a frozen file system, which blocks every thread that writes to it, even after SIGKILL.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::locked;

const LIMIT: Duration = Duration::from_secs(3);

/// The devices for which a freeze-check thread has not returned yet.
static ASKED: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

/// Fails if the file system of `path` is frozen, so that the caller can skip a write that would
/// block the daemon's event loop. On any thread but the event loop's, blocking is acceptable, so
/// this succeeds without checking.
pub fn ensure_thawed(path: &Path) -> Result<()> {
    let is_main = nix::unistd::gettid() == nix::unistd::getpid();
    if !is_main || tokio::runtime::Handle::try_current().is_err() {
        return Ok(());
    }
    let Some(dir) = path.ancestors().find(|ancestor| ancestor.is_dir()) else { return Ok(()) };
    let device = dir.metadata()?.dev();
    let absent = dir.join(".vsup-absent");
    let is_first = locked(&ASKED).insert(device);
    let answers = || {
        let (done, answered) = mpsc::channel::<()>();
        let asking = crate::sys::spawn_thread("freeze-check", move || {
            // Probe by removing a file that does not exist. On a frozen file system this blocks,
            // because the kernel waits for the thaw before it looks up the name.
            let _ = std::fs::remove_file(absent);
            locked(&ASKED).remove(&device);
            drop(done);
        });
        if asking.is_err() {
            locked(&ASKED).remove(&device);
        }
        answered.recv_timeout(LIMIT) != Err(mpsc::RecvTimeoutError::Timeout)
    };
    ensure!(is_first && answers(), "the disk of {} does not answer", dir.display());
    Ok(())
}
