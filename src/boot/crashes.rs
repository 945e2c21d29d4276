//! Finds out how the last boot ended, from pstore, the watchdog and vsup's own record.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vsup_host::store::sealed::{Format, Sealed};
use vsup_host::sys::clock;
use vsup_model::journal::LAST_LINES;
use vsup_model::text::fingerprint;
use vsup_policy::branch::LastBoot;

use super::{entries_of, kernel_value};

const FORMAT: Format = Format { kind: "last-boot", version: 1 };
pub const PSTORE: &str = "/sys/fs/pstore";
/// Where systemd moves the records of pstore, at about the time that vsup starts.
const ARCHIVE: &str = "/var/lib/systemd/pstore";
const MAX_RECORDS: usize = 1000;
const PANIC_PREFIX: &str = "Kernel panic - not syncing: ";
/// WDIOF_CARDRESET, in a watchdog's `bootstatus`.
const WAS_RESET: u32 = 0x20;
const WATCHDOG_CAUSE: &str = "a reset by the watchdog";

#[derive(Serialize, Deserialize)]
struct BootRecord {
    boot_id: String,
    /// Whether vsup was shut down in that boot.
    was_stopped: bool,
    /// The fingerprints of the records of panics that vsup has seen.
    seen: BTreeSet<u64>,
}

/// One record of pstore, which holds a part of the kernel's log. Part 1 has the last lines.
struct Part {
    fingerprint: u64,
    text: String,
}

/// Notes that vsup runs in this boot. The first call in a boot returns how the earlier ones ended.
/// `has_died_unseen` says that a boot since vsup's last has died before vsup could start.
pub fn note_start(state_dir: &Path, has_died_unseen: bool) -> Result<Vec<LastBoot>> {
    let file = file(state_dir);
    let stored = file.read::<BootRecord>().ok().flatten();
    let boot_id = clock::boot_id();
    if let Some(stored) = stored.as_ref().filter(|stored| stored.boot_id == boot_id) {
        if stored.was_stopped {
            file.write(&BootRecord { boot_id, was_stopped: false, seen: stored.seen.clone() })?;
        }
        return Ok(Vec::new());
    }
    let mut parts = panic_parts();
    let seen = parts.iter().map(|part| part.fingerprint).collect();
    file.write(&BootRecord { boot_id, was_stopped: false, seen })?;
    let Some(stored) = stored else { return Ok(Vec::new()) };
    parts.retain(|part| !stored.seen.contains(&part.fingerprint));
    let mut ends = panics(&parts);
    // Some boards also use the watchdog for an ordinary reboot.
    if ends.is_empty() && (has_died_unseen || !stored.was_stopped) {
        let reset = LastBoot::Crashed { cause: WATCHDOG_CAUSE.into(), last_lines: Vec::new() };
        ends.push(if was_reset_by_watchdog() { reset } else { LastBoot::PowerCut });
    }
    Ok(ends)
}

pub fn note_stop(state_dir: &Path) -> Result<()> {
    let file = file(state_dir);
    let Some(stored) = file.read::<BootRecord>()? else { return Ok(()) };
    file.write(&BootRecord { was_stopped: true, ..stored })
}

/// The cause of the latest crash that has left a trace, and the kernel's last lines before it.
pub fn latest() -> Option<(String, Vec<String>)> {
    match panics(&panic_parts()).pop() {
        Some(LastBoot::Crashed { cause, last_lines }) => Some((cause, last_lines)),
        _ => was_reset_by_watchdog().then(|| (WATCHDOG_CAUSE.into(), Vec::new())),
    }
}

/// The last lines of the running kernel's log.
pub fn kernel_lines() -> Vec<String> {
    let mut options = File::options();
    let Ok(mut log) = options.read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg") else {
        return Vec::new();
    };
    let mut lines = Vec::new();
    let mut record = [0; 8192];
    while let Ok(length @ 1..) = log.read(&mut record) {
        let record = String::from_utf8_lossy(&record[..length]);
        let text = record.lines().next().and_then(|line| line.split_once(';'));
        lines.extend(text.map(|(_, text)| text.to_owned()));
    }
    lines.split_off(lines.len().saturating_sub(LAST_LINES))
}

fn file(state_dir: &Path) -> Sealed {
    Sealed::single(FORMAT, &state_dir.join("last-boot"))
}

fn was_reset_by_watchdog() -> bool {
    let status = |dog: &PathBuf| kernel_value(dog.join("bootstatus")).parse::<u32>().ok();
    entries_of("/sys/class/watchdog").iter().filter_map(status).any(|bits| bits & WAS_RESET != 0)
}

/// The records of panics, in the order of their names, which is that of the panics and their parts.
fn panic_parts() -> Vec<Part> {
    let mut texts = BTreeMap::<OsString, String>::new();
    // pstore goes first, so that a record which is being moved is found in one place or the other.
    for (top, depth) in [(PSTORE, 0), (ARCHIVE, 2)] {
        for file in files_under(top.into(), depth).into_iter().rev().take(MAX_RECORDS) {
            let bytes = std::fs::read(&file).unwrap_or_default();
            if let Some(name) = file.file_name().filter(|_| bytes.starts_with(b"Panic#")) {
                texts
                    .entry(name.to_owned())
                    .or_insert_with(|| String::from_utf8_lossy(&bytes).into());
            }
        }
    }
    let part = |(name, text): (OsString, String)| Part {
        fingerprint: fingerprint([name.as_encoded_bytes(), text.as_bytes()].concat()),
        text,
    };
    texts.into_iter().map(part).collect()
}

fn files_under(dir: PathBuf, depth: usize) -> Vec<PathBuf> {
    let below = |path: PathBuf| {
        if depth > 0 && path.is_dir() { files_under(path, depth - 1) } else { vec![path] }
    };
    entries_of(dir).into_iter().flat_map(below).collect()
}

fn panics(parts: &[Part]) -> Vec<LastBoot> {
    let is_first =
        |part: &Part| part.text.lines().next().is_some_and(|head| head.ends_with(" Part1"));
    let crashed = |parts: &[Part]| {
        let lines = parts.iter().rev().flat_map(|part| part.text.lines().skip(1));
        let mut lines: Vec<_> = lines.map(without_prefix).collect();
        let start = lines.iter().rposition(|line| line.starts_with(PANIC_PREFIX));
        let cause = match start.and_then(|start| lines.get(start)?.strip_prefix(PANIC_PREFIX)) {
            Some(why) => format!("a kernel panic: {why}"),
            None => "a kernel panic".into(),
        };
        // What led to the panic says more than the call trace that follows it.
        lines.truncate(start.map_or(lines.len(), |start| start + 1));
        let last_lines = lines.split_off(lines.len().saturating_sub(LAST_LINES));
        LastBoot::Crashed { cause, last_lines: last_lines.into_iter().map(String::from).collect() }
    };
    parts.chunk_by(|_, next| !is_first(next)).map(crashed).collect()
}

/// Strips the level and the time, as in `<0>[   12.345678] `.
fn without_prefix(line: &str) -> &str {
    line.strip_prefix('<').and_then(|line| line.split_once("] ")).map_or(line, |(_, text)| text)
}

#[test]
fn each_panic_has_its_cause_whichever_part_holds_it() {
    let parts = [
        "Panic#1 Part1\n<4>[ 9.1] Call Trace:\n",
        "Panic#1 Part2\n<6>[ 8.0] sysrq: crash\n<0>[ 9.0] Kernel panic - not syncing: sysrq triggered crash\n",
        "Panic#1 Part1\n<4>[ 3.0] only a trace\n",
    ];
    let crashed = |cause: &str, lines: &[&str]| LastBoot::Crashed {
        cause: cause.into(),
        last_lines: lines.iter().map(ToString::to_string).collect(),
    };
    assert_eq!(
        panics(&parts.map(|text| Part { fingerprint: 0, text: text.into() })),
        [
            crashed(
                "a kernel panic: sysrq triggered crash",
                &["sysrq: crash", "Kernel panic - not syncing: sysrq triggered crash"]
            ),
            crashed("a kernel panic", &["only a trace"]),
        ]
    );
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, BootRecord);
}
