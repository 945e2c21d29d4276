//! Writes logs on a dedicated thread. Lines that cannot be buffered or written are dropped and
//! counted.

use std::collections::{HashMap, HashSet};
use std::io;
use std::mem::take;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use vsup_model::config::dirs::Dirs;

use super::LogFile;
use super::staging::{Staging, Written, count_lines};
use crate::store::locked;

const BUFFER_BYTES_EACH: usize = 1 << 20;
const BUFFER_BYTES_IN_ALL: usize = 8 << 20;
/// How long a caller waits for the writer thread to empty a full log buffer. A healthy disk catches
/// up within this time, so a burst of output loses no lines.
const WRITE_TIMEOUT: Duration = Duration::from_millis(100);

pub fn own_log(log_dir: &Path, name: &str) -> LogFile {
    log_dir.join(format!("{name}.log")).into()
}

pub fn service_log(log_dir: &Path, name: &str) -> LogFile {
    own_log(&log_dir.join("services"), name)
}

pub fn journal(log_dir: &Path) -> LogFile {
    log_dir.join("events.jsonl").into()
}

#[derive(Clone)]
pub struct Logs(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    work: Condvar,
    progress: Condvar,
}

#[derive(Default)]
struct State {
    waiting: HashMap<LogFile, Vec<u8>>,
    waiting_bytes: usize,
    /// The log files of services that have just failed. The writer thread uses them to detect crash
    /// loops.
    failed: HashSet<LogFile>,
    urgent: HashSet<LogFile>,
    is_flushing: bool,
    writing: bool,
    /// Whether a caller's wait for room in a buffer has timed out. If so, later callers do not wait
    /// until the writer thread has finished its current batch.
    stalled: bool,
    dropped: HashMap<LogFile, u64>,
    problem: Option<(LogFile, String)>,
}

impl State {
    fn has_work(&self) -> bool {
        !self.waiting.is_empty() || !self.urgent.is_empty() || self.is_flushing
    }

    fn is_full(&self, file: &LogFile) -> bool {
        let own = self.waiting.get(file).map_or(0, Vec::len);
        // Each log may buffer 16 KiB even when the shared limit is reached, so that noisy logs
        // cannot crowd out a quiet one.
        own >= BUFFER_BYTES_EACH || (self.waiting_bytes >= BUFFER_BYTES_IN_ALL && own >= 16 << 10)
    }

    fn drop_lines(&mut self, file: &LogFile, lines: &[u8]) {
        *self.dropped.entry(file.clone()).or_default() += count_lines(lines);
    }
}

impl Logs {
    pub fn start(dirs: &Dirs) -> io::Result<Self> {
        let logs = Self(Arc::default());
        // Start with a flush, to write out the lines that an earlier vsup process left waiting.
        locked(&logs.0.state).is_flushing = true;
        let shared = logs.0.clone();
        let dirs = dirs.clone();
        crate::sys::spawn_thread("log-writer", move || {
            shared.serve(Staging::open(dirs, Instant::now()))
        })?;
        Ok(logs)
    }

    /// Queues whole `lines` for `file` without blocking. Drops them if the buffer is full.
    pub fn append(&self, file: &LogFile, lines: &[u8]) {
        let mut state = locked(&self.0.state);
        if state.is_full(file) {
            return state.drop_lines(file, lines);
        }
        state.waiting.entry(file.clone()).or_default().extend_from_slice(lines);
        state.waiting_bytes += lines.len();
        if !state.writing {
            self.0.work.notify_one();
        }
    }

    /// Records a service's failure, for crash loop detection. Does not wake the writer thread,
    /// because the journal entry that follows will.
    pub fn note_failure(&self, service_log: LogFile) {
        locked(&self.0.state).failed.insert(service_log);
    }

    /// Asks the writer thread to put the lines appended to `file` on the disk now, even during a
    /// crash loop, when lines are normally held back in `RUN_DIR`.
    pub fn write_through(&self, file: &LogFile) {
        locked(&self.0.state).urgent.insert(file.clone());
        self.0.work.notify_one();
    }

    /// Blocks for up to `WRITE_TIMEOUT` while the buffer for `file` is full. Do not call this on
    /// the event loop.
    pub fn wait_for_room(&self, file: &LogFile) {
        let full = |state: &mut State| state.is_full(file) && !state.stalled;
        let waited = self.0.progress.wait_timeout_while(locked(&self.0.state), WRITE_TIMEOUT, full);
        let (mut state, outcome) = waited.unwrap_or_else(PoisonError::into_inner);
        state.stalled |= outcome.timed_out();
    }

    /// Blocks until the writer thread has handled all queued log lines, or `limit` has passed.
    pub fn flush(&self, limit: Duration) {
        locked(&self.0.state).is_flushing = true;
        self.0.work.notify_one();
        let busy = |state: &mut State| state.writing || state.has_work();
        drop(self.0.progress.wait_timeout_while(locked(&self.0.state), limit, busy));
    }

    pub fn has_dropped_lines(&self) -> bool {
        !locked(&self.0.state).dropped.is_empty()
    }

    pub fn dropped_lines(&self, file: &LogFile) -> u64 {
        locked(&self.0.state).dropped.get(file).copied().unwrap_or_default()
    }

    pub fn problem(&self) -> Option<String> {
        locked(&self.0.state).problem.as_ref().map(|(_, problem)| problem.clone())
    }
}

impl Shared {
    fn serve(&self, mut staging: Staging) {
        loop {
            let limit = staging
                .deadline()
                .map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
            let waited =
                self.work.wait_timeout_while(locked(&self.state), limit, |state| !state.has_work());
            let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            let batch = take(&mut state.waiting);
            let failed = take(&mut state.failed);
            let urgent = take(&mut state.urgent);
            let is_flushing = take(&mut state.is_flushing);
            state.waiting_bytes = 0;
            state.writing = true;
            drop(state);
            self.progress.notify_all();
            let now = Instant::now();
            for (file, lines) in batch {
                self.note(staging.write(&file, &lines, now), file);
            }
            for log in failed {
                staging.note_failure(log, now);
            }
            for file in staging.due(now, |file| is_flushing || urgent.contains(file)) {
                self.note(staging.move_to_disk(&file, now), file);
            }
            let mut state = locked(&self.state);
            state.writing = false;
            state.stalled = false;
            self.progress.notify_all();
        }
    }

    fn note(&self, written: Written, file: LogFile) {
        let mut state = locked(&self.state);
        state.problem.take_if(|(failed, _)| *failed == file);
        if written.dropped_lines > 0 {
            *state.dropped.entry(file.clone()).or_default() += written.dropped_lines;
        }
        if let Some(error) = written.error {
            let problem = format!("cannot write {}: {error:#}", file.display());
            state.problem = Some((file, problem));
        }
    }
}
