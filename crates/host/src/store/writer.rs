//! Writes state on a thread of its own, so that a slow or failing disk stalls nothing.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;

use super::locked;

const RETRY_EVERY: Duration = Duration::from_secs(30);

type Job = Box<dyn Fn() -> Result<()> + Send>;

#[derive(Clone)]
pub struct Writer(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    work: Condvar,
    /// How many submitted jobs the writer thread has dealt with, whether or not they succeeded.
    tried: watch::Sender<u64>,
}

#[derive(Default)]
struct State {
    /// The pending write for each file. A new job replaces the previous one, which bounds the
    /// queue.
    waiting: BTreeMap<&'static str, Job>,
    submitted: u64,
    problems: BTreeMap<&'static str, String>,
}

impl Writer {
    pub fn start(name: &str) -> Result<Self> {
        let writer = Self(Arc::default());
        let shared = writer.0.clone();
        crate::sys::spawn_thread(name, move || shared.serve())?;
        Ok(writer)
    }

    /// Queues `job` to write `file`. A failed job is retried until it succeeds or a newer job for
    /// `file` replaces it.
    pub fn submit(&self, file: &'static str, job: impl Fn() -> Result<()> + Send + 'static) {
        let mut state = locked(&self.0.state);
        state.waiting.insert(file, Box::new(job));
        state.submitted += 1;
        self.0.work.notify_one();
    }

    /// Waits until the writer thread has tried every write submitted so far, but no longer than
    /// `limit`.
    pub async fn settled(&self, limit: Duration) {
        let submitted = locked(&self.0.state).submitted;
        let mut tried = self.0.tried.subscribe();
        let _ = tokio::time::timeout(limit, tried.wait_for(|tried| *tried >= submitted)).await;
    }

    pub fn problems(&self) -> Vec<String> {
        locked(&self.0.state).problems.values().cloned().collect()
    }
}

impl Shared {
    fn serve(&self) {
        let mut jobs = BTreeMap::new();
        loop {
            let idle = |state: &mut State| state.waiting.is_empty();
            let limit = if jobs.is_empty() { Duration::MAX } else { RETRY_EVERY };
            let waited = self.work.wait_timeout_while(locked(&self.state), limit, idle);
            let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            jobs.append(&mut state.waiting);
            let submitted = state.submitted;
            drop(state);
            jobs.retain(|file, job| !self.run(file, job));
            self.tried.send_replace(submitted);
        }
    }

    fn run(&self, file: &'static str, job: &Job) -> bool {
        let Err(error) = job() else {
            locked(&self.state).problems.remove(file);
            return true;
        };
        let problem = format!("{error:#}");
        if locked(&self.state).problems.insert(file, problem.clone()).is_none() {
            tracing::warn!("{problem}");
        }
        false
    }
}
