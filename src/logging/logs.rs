//! Rotated log files, written on a thread of their own. What the disk cannot take is dropped and
//! counted.

use std::collections::HashMap;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::store::atomic::{self, Durability};
use crate::store::locked;

const FILE_BYTES: usize = 1 << 20;
const OLDER_FILES: usize = 3;
const BUFFER_BYTES_EACH: usize = 1 << 20;
const BUFFER_BYTES_IN_ALL: usize = 8 << 20;
/// A healthy disk catches up within this, and then a burst loses nothing.
const WRITE_TIMEOUT: Duration = Duration::from_millis(100);

pub type LogFile = Arc<Path>;

pub fn own_log(log_dir: &Path, name: &str) -> LogFile {
    log_dir.join(format!("{name}.log")).into()
}

pub fn service_log(log_dir: &Path, name: &str) -> LogFile {
    own_log(&log_dir.join("services"), name)
}

pub fn journal(log_dir: &Path) -> LogFile {
    log_dir.join("events.jsonl").into()
}

/// A log's files, the oldest first.
pub fn generations(file: &Path) -> impl DoubleEndedIterator<Item = PathBuf> {
    let older = (1..=OLDER_FILES).rev().map(|age| atomic::with_suffix(file, &format!(".{age}")));
    older.chain([file.to_owned()])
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
    writing: bool,
    /// A wait for the disk has timed out. Nobody waits again until a write finishes.
    stalled: bool,
    dropped: HashMap<LogFile, u64>,
    problem: Option<(LogFile, String)>,
}

impl State {
    fn is_full(&self, file: &LogFile) -> bool {
        let own = self.waiting.get(file).map_or(0, Vec::len);
        // A quiet log keeps a little room, however many others flood.
        own >= BUFFER_BYTES_EACH || (self.waiting_bytes >= BUFFER_BYTES_IN_ALL && own >= 16 << 10)
    }

    fn drop_lines(&mut self, file: &LogFile, lines: &[u8]) {
        let count = memchr::memchr_iter(b'\n', lines).count();
        *self.dropped.entry(file.clone()).or_default() += count as u64;
    }
}

impl Logs {
    pub fn start() -> io::Result<Self> {
        let logs = Self(Arc::default());
        let shared = logs.0.clone();
        crate::sys::spawn_thread("log-writer", move || shared.serve())?;
        Ok(logs)
    }

    /// Takes whole lines, and never waits.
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

    /// Gives the disk a moment to make room. Not for the event loop.
    pub fn wait_for_room(&self, file: &LogFile) {
        let full = |state: &mut State| state.is_full(file) && !state.stalled;
        let waited = self.0.progress.wait_timeout_while(locked(&self.0.state), WRITE_TIMEOUT, full);
        let (mut state, outcome) = waited.unwrap_or_else(PoisonError::into_inner);
        state.stalled |= outcome.timed_out();
    }

    /// Blocks until all is written, or `limit` has passed.
    pub fn flush(&self, limit: Duration) {
        let busy = |state: &mut State| state.writing || !state.waiting.is_empty();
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
    fn serve(&self) {
        loop {
            let idle = |state: &mut State| state.waiting.is_empty();
            let waited = self.work.wait_while(locked(&self.state), idle);
            let mut state = waited.unwrap_or_else(PoisonError::into_inner);
            let batch = std::mem::take(&mut state.waiting);
            (state.waiting_bytes, state.writing) = (0, true);
            drop(state);
            self.progress.notify_all();
            for (file, lines) in batch {
                let mut rest = lines.as_slice();
                let outcome = write_rotating(&file, &mut rest);
                let mut state = locked(&self.state);
                state.problem.take_if(|(failed, _)| *failed == file);
                if let Err(error) = outcome {
                    state.drop_lines(&file, rest);
                    let problem = format!("cannot write {}: {error:#}", file.display());
                    state.problem = Some((file, problem));
                }
            }
            let mut state = locked(&self.state);
            (state.writing, state.stalled) = (false, false);
            self.progress.notify_all();
        }
    }
}

/// Leaves in `lines` what it could not write. Opens the file anew, so others may move it.
fn write_rotating(path: &Path, lines: &mut &[u8]) -> anyhow::Result<()> {
    while !lines.is_empty() {
        let open = || OpenOptions::new().append(true).create(true).mode(0o600).open(path);
        let mut file = match (open(), path.parent()) {
            (Err(error), Some(parent)) if error.kind() == io::ErrorKind::NotFound => {
                atomic::make_dir(parent, 0o750, Durability::ThisBoot)?;
                open()?
            }
            (opened, _) => opened?,
        };
        let size = file.metadata()?.len();
        let room = FILE_BYTES.saturating_sub(size as usize).min(lines.len());
        let end = lines.get(..room).and_then(|fitting| memchr::memrchr(b'\n', fitting));
        let end = end.map_or(if size == 0 { lines.len() } else { 0 }, |newline| newline + 1);
        let (now, later) = lines.split_at(end);
        // Half a line would run into the next one.
        file.write_all(now).inspect_err(|_| _ = file.set_len(size))?;
        *lines = later;
        if !later.is_empty() {
            rotate(path)?;
        }
    }
    Ok(())
}

fn rotate(path: &Path) -> io::Result<()> {
    let files: Vec<PathBuf> = generations(path).collect();
    for (older, newer) in files.iter().zip(files.iter().skip(1)) {
        // On ext4, renaming over a file forces the data out; removing it first does not.
        atomic::remove_if_present(older)?;
        if newer.exists() {
            fs::rename(newer, older)?;
        }
    }
    Ok(())
}
