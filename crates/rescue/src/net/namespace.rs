//! A network namespace that the event loop's thread enters briefly. Sockets and processes that the
//! thread creates while inside stay in that namespace.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::pin::pin;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};

const NET: CloneFlags = CloneFlags::CLONE_NEWNET;
const CURRENT: &str = "/proc/thread-self/ns/net";

pub struct Namespace {
    inside: File,
    outside: File,
}

impl Namespace {
    pub fn create() -> Result<Self> {
        let create = || -> Result<_> {
            let outside = File::open(CURRENT)?;
            // A process may be allowed to leave its namespace but not to come back. So first test
            // the return, by entering the namespace that the thread is already in.
            setns(&outside, NET)?;
            unshare(NET)?;
            let inside = File::open(CURRENT);
            enter(&outside);
            Ok(Self { inside: inside?, outside })
        };
        create().context("cannot make a network namespace")
    }

    /// Opens a namespace by its link in `/proc`. `None` if that is the caller's own namespace, or
    /// if it cannot be used.
    pub fn open(path: impl AsRef<Path>) -> Option<Self> {
        let inside = File::open(path).ok()?;
        let outside = File::open(CURRENT).ok()?;
        let is_other = inside.metadata().ok()?.ino() != outside.metadata().ok()?.ino();
        (is_other && setns(&outside, NET).is_ok()).then_some(Self { inside, outside })
    }

    /// Runs `work` with the calling thread inside this namespace. `work` must not start a thread,
    /// because that thread would stay in the namespace.
    pub fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        enter(&self.inside);
        let outcome = work();
        enter(&self.outside);
        outcome
    }

    pub async fn run<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        std::future::poll_fn(|cx| self.within(|| work.as_mut().poll(cx))).await
    }

    pub fn file(&self) -> &File {
        &self.inside
    }
}

/// Enters `namespace`, or aborts the process. The right to enter was checked before, so only a
/// kernel that is out of memory refuses. Carrying on would start services in the wrong namespace,
/// while an abort is safe: the next vsup takes over the running processes.
fn enter(namespace: &File) {
    if setns(namespace, NET).is_err() {
        std::process::abort();
    }
}

/// Runs `work` in `namespace`, or in vsup's own network namespace if that is `None`.
pub fn within<T>(namespace: Option<&Namespace>, work: impl FnOnce() -> T) -> T {
    match namespace {
        Some(namespace) => namespace.within(work),
        None => work(),
    }
}
