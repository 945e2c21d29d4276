//! Decides whether a log's lines go straight to the disk, or are first staged (held) in `RUN_DIR`.
//! Lines are staged while the disk refuses writes, and while a service's crash loop would wear the
//! disk out.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use vsup_model::config::dirs::Dirs;

use super::rotation::{OLDER_FILES, generations};
use super::{LogFile, rotation};
use crate::store::lock;

const FILE_BYTES: usize = 1 << 20;
const STAGED_FILE_BYTES: usize = 64 << 10;
/// A service is in a crash loop once it has failed this many times, with at least `LOOP_AFTER`
/// between the first failure and the last. The loop is over once there has been no failure for
/// `LOOP_ENDS_AFTER`.
const LOOP_FAILURES: u32 = 3;
const LOOP_AFTER: Duration = Duration::from_secs(45);
const LOOP_ENDS_AFTER: Duration = Duration::from_secs(5 * 60);
/// During a crash loop, at most this many bytes of each log are moved from `RUN_DIR` to the disk,
/// once every `MOVE_EVERY`. Older lines are dropped.
const MOVED_BYTES: usize = 32 << 10;
const MOVE_EVERY: Duration = Duration::from_secs(30 * 60);

pub struct Staging {
    dirs: Dirs,
    /// Each service's recent failures, keyed by the service's log file.
    failures: HashMap<LogFile, Failures>,
    staged: HashMap<LogFile, Staged>,
    /// How many times each log was rotated during the current crash loop.
    rotations: HashMap<LogFile, usize>,
}

struct Failures {
    first: Instant,
    last: Instant,
    count: u32,
}

struct Staged {
    since: Instant,
    is_of_a_loop: bool,
}

#[derive(Default)]
pub struct Written {
    pub dropped_lines: u64,
    pub error: Option<anyhow::Error>,
}

/// Returns the two files in which a log's latest lines may be waiting to go to the disk: the one in
/// `RUN_DIR`, and the one in the spare run directory, which is used if `RUN_DIR` is unwritable.
pub fn places(dirs: &Dirs, log: &Path) -> [PathBuf; 2] {
    let name = log.strip_prefix(&dirs.log).unwrap_or(Path::new("other.log"));
    lock::with_spare(&dirs.run).map(|dir| dir.join("logs").join(name))
}

impl Staging {
    /// Picks up the log lines that an earlier vsup process left waiting in `RUN_DIR`.
    pub fn open(dirs: Dirs, now: Instant) -> Self {
        let mut staged = HashMap::new();
        for dir in [dirs.log.clone(), dirs.log.join("services")] {
            let entries =
                places(&dirs, &dir).into_iter().flat_map(fs::read_dir).flatten().flatten();
            let logs = entries.map(|entry| dir.join(entry.file_name()));
            let logs = logs.filter(|log| {
                log.extension().is_some_and(|ending| ending == "log" || ending == "jsonl")
            });
            staged.extend(logs.map(|log| (log.into(), Staged { since: now, is_of_a_loop: false })));
        }
        Self { dirs, failures: HashMap::new(), staged, rotations: HashMap::new() }
    }

    pub fn note_failure(&mut self, service_log: LogFile, now: Instant) {
        self.failures.retain(|_, failures| now < failures.last + LOOP_ENDS_AFTER);
        let new = Failures { first: now, last: now, count: 0 };
        let failures = self.failures.entry(service_log).or_insert(new);
        failures.last = now;
        failures.count = failures.count.saturating_add(1);
    }

    pub fn write(&mut self, log: &LogFile, mut lines: &[u8], now: Instant) -> Written {
        let mut written = Written::default();
        let is_of_a_loop = self.is_in_a_loop(log, now);
        if is_of_a_loop {
            written.dropped_lines +=
                self.stage(log, &mut lines, Staged { since: now, is_of_a_loop });
        } else {
            self.rotations.remove(log);
        }
        if !lines.is_empty() {
            let moved = self.move_to_disk(log, now);
            written.dropped_lines += moved.dropped_lines;
            written.error = moved.error.or_else(|| self.append(log, &mut lines, now).err());
            written.dropped_lines +=
                self.stage(log, &mut lines, Staged { since: now, is_of_a_loop });
        }
        written.dropped_lines += count_lines(lines);
        written
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.staged.iter().map(|(log, staged)| self.due_at(log, staged)).min()
    }

    pub fn due(&self, now: Instant, is_urgent: impl Fn(&LogFile) -> bool) -> Vec<LogFile> {
        let due = self
            .staged
            .iter()
            .filter(|(log, staged)| is_urgent(log) || self.due_at(log, staged) <= now);
        due.map(|(log, _)| log.clone()).collect()
    }

    pub fn move_to_disk(&mut self, log: &LogFile, now: Instant) -> Written {
        let Some(staged) = self.staged.remove(log) else { return Written::default() };
        let places = places(&self.dirs, log);
        let files: Vec<_> = places.iter().flat_map(|place| generations(place)).collect();
        let all: Vec<u8> = files.iter().flat_map(fs::read).flatten().collect();
        let excess =
            all.len().saturating_sub(if staged.is_of_a_loop { MOVED_BYTES } else { usize::MAX });
        let start = all[..excess].iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        let (left_out, kept) = all.split_at(start);
        let lines = [&gap_note(log, left_out)[..], kept].concat();
        let mut rest = &lines[..];
        let error = self.append(log, &mut rest, now).err();
        let retry = Staged { since: now, is_of_a_loop: false };
        if rest.len() == lines.len() && error.is_some() {
            self.staged.insert(log.clone(), retry);
            return Written { dropped_lines: 0, error };
        }
        for file in &files {
            let _ = fs::remove_file(file);
        }
        let dropped_lines = count_lines(left_out) + self.stage(log, &mut rest, retry);
        Written { dropped_lines: dropped_lines + count_lines(rest), error }
    }

    /// Appends `lines` to the log on disk. Rotation is limited in a crash loop, so that the file
    /// with the loop's first output is never dropped.
    fn append(&mut self, log: &LogFile, lines: &mut &[u8], now: Instant) -> Result<()> {
        let is_in_a_loop = self.is_in_a_loop(log, now);
        rotation::append(log, lines, FILE_BYTES, || {
            let count = self.rotations.entry(log.clone()).or_default();
            *count += usize::from(is_in_a_loop);
            rotation::rotate(log, if *count > 2 { 1 } else { OLDER_FILES })
        })
    }

    /// Appends `lines` to the log's staging file in `RUN_DIR`, leaving in `lines` what could not be
    /// written. Returns how many older lines were dropped to make room.
    fn stage(&mut self, log: &LogFile, lines: &mut &[u8], staged: Staged) -> u64 {
        if lines.is_empty() {
            return 0;
        }
        let before = lines.len();
        let mut dropped = 0;
        for place in places(&self.dirs, log) {
            let _ = rotation::append(&place, lines, STAGED_FILE_BYTES, || {
                dropped += generations(&place)
                    .take(1)
                    .flat_map(fs::read)
                    .map(|oldest| count_lines(&oldest))
                    .sum::<u64>();
                rotation::rotate(&place, OLDER_FILES)
            });
        }
        if lines.len() < before {
            self.staged.entry(log.clone()).or_insert(staged);
        }
        dropped
    }

    fn due_at(&self, log: &LogFile, staged: &Staged) -> Instant {
        let latest = staged.since + MOVE_EVERY;
        if !staged.is_of_a_loop {
            return latest;
        }
        self.loop_ends(log).unwrap_or(staged.since).min(latest)
    }

    fn is_in_a_loop(&self, log: &LogFile, now: Instant) -> bool {
        self.loop_ends(log).is_some_and(|end| now < end)
    }

    /// Returns when the crash loop that affects `log` will be over, or `None` if there is no such
    /// loop. A service's log is affected by that service's loop only, and vsup's own logs by any
    /// service's.
    fn loop_ends(&self, log: &LogFile) -> Option<Instant> {
        let is_shared = log.parent() == Some(&self.dirs.log);
        let loops = self.failures.iter().filter(|(own, failures)| {
            (is_shared || *own == log)
                && failures.count >= LOOP_FAILURES
                && failures.last >= failures.first + LOOP_AFTER
        });
        loops.map(|(_, failures)| failures.last + LOOP_ENDS_AFTER).max()
    }
}

/// The line that marks a gap in a log, stamped with the time of the first omitted line. Empty for
/// the journal, which holds only JSON entries.
fn gap_note(log: &Path, left_out: &[u8]) -> Vec<u8> {
    if left_out.is_empty() || log.extension().is_none_or(|ending| ending != "log") {
        return Vec::new();
    }
    let time = left_out.split(|byte| *byte == b' ').next().unwrap_or_default();
    [time, b" vsup: lines of a crash loop are left out here, to spare the disk\n"].concat()
}

pub(super) fn count_lines(bytes: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', bytes).count() as u64
}

#[test]
fn days_of_a_talkative_crash_loop_write_little_and_keep_the_first_and_the_latest_output() {
    let home = tempfile::tempdir().unwrap();
    let [state, run, log] = ["state", "run", "log"].map(|name| home.path().join(name));
    fs::create_dir(&run).unwrap();
    let app = LogFile::from(log.join("services/app.log"));
    let began = Instant::now();
    let mut staging = Staging::open(Dirs { state, run, log }, began);
    let turns = 4 * 24 * 60;
    let mut writes = 0;
    let mut dropped = 0;
    for turn in 0..turns + 10 {
        let now = began + Duration::from_secs(60 * turn);
        if turn < turns {
            let output = format!("time run {turn} {}\n", "-".repeat(1000)).repeat(4);
            dropped += staging.write(&app, output.as_bytes(), now).dropped_lines;
            staging.note_failure(app.clone(), now);
        }
        for log in staging.due(now, |_| false) {
            writes += 1;
            dropped += staging.move_to_disk(&log, now).dropped_lines;
        }
    }
    let kept: String = generations(&app).flat_map(fs::read_to_string).collect();
    assert!(kept.starts_with("time run 0 ") && kept.contains(&format!("run {} ", turns - 1)));
    assert!(kept.contains("left out here") && staging.deadline().is_none());
    assert!((180..=192).contains(&writes), "{writes}");
    assert!((4 * turns - dropped) * 1015 < writes * 34_000, "{dropped}");
}
