//! All writing to disk.

pub mod append;
pub mod atomic;
pub mod lock;
pub mod mounts;
#[cfg(test)]
pub mod samples;
pub mod sealed;
pub mod writer;

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic aborts vsup, so a poisoned lock can be seen only in tests.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For work on a file that need not exist.
pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Runs file work off the event loop. A stuck disk keeps the thread, but not the caller.
pub async fn off_loop<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let limit = std::time::Duration::from_secs(20);
    match tokio::time::timeout(limit, tokio::task::spawn_blocking(work)).await {
        Ok(finished) => finished?,
        Err(_) => anyhow::bail!("the disk did not answer within {} s", limit.as_secs()),
    }
}
