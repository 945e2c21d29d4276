//! Runs blocking file work on other threads, so that a slow disk does not hold up the event loop.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use super::locked;

const LIMIT: Duration = Duration::from_secs(20);

/// The claims (exclusive locks on named pieces of work) that are held now. Each entry has the time
/// at which the claim was taken, and a channel that closes when it is released.
static CLAIMS: Mutex<BTreeMap<String, (Instant, watch::Receiver<()>)>> =
    Mutex::new(BTreeMap::new());

/// Runs `work` on another thread, with a time limit. A stuck disk holds that thread, but not the
/// caller.
pub async fn off_loop<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    timeout(LIMIT, tokio::task::spawn_blocking(work)).await.map_err(|_| no_answer())??
}

/// Like [`off_loop`], but runs at most one thread for each `name`, so that retrying stuck work does
/// not pile up threads.
pub async fn one_at_a_time<T: Send + 'static>(
    name: String,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let claim = Claim::take(name).await?;
    off_loop(move || {
        let _claim = claim;
        work()
    })
    .await
}

/// An exclusive lock on a named piece of work, held while a thread or process is doing that work.
pub struct Claim {
    name: String,
    _held: watch::Sender<()>,
}

impl Claim {
    /// Acquires the claim on `name`, waiting for its holder. Fails once that holder has had it for
    /// `LIMIT`.
    pub async fn take(name: String) -> Result<Self> {
        let (held, ended) = watch::channel(());
        loop {
            let own = (Instant::now(), ended.clone());
            let (since, mut holder) = locked(&CLAIMS).entry(name.clone()).or_insert(own).clone();
            if holder.same_channel(&ended) {
                return Ok(Self { name, _held: held });
            }
            let _ = timeout_at(since + LIMIT, holder.changed()).await.map_err(|_| no_answer())?;
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        locked(&CLAIMS).remove(&self.name);
    }
}

fn no_answer() -> anyhow::Error {
    anyhow!("the disk did not answer within {} s", LIMIT.as_secs())
}
