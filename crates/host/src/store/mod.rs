//! The ways in which vsup writes to disk: atomic and checksummed files, locks and saved copies.

pub mod append;
pub mod atomic;
pub mod blocking;
pub mod freeze;
pub mod held;
pub mod lock;
pub mod mount_table;
pub mod mounts;
pub mod read_only;
pub mod saved;
pub mod sealed;
pub mod writer;

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use blocking::off_loop;

/// Locks `mutex`, ignoring poisoning. A panic aborts vsup, so only tests can see a poisoned lock.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Turns a "not found" error into `Ok(None)`.
pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
