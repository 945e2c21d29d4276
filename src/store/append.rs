//! A log whose lines must survive a power cut, and that logrotate may move or empty at any time.

use std::collections::HashSet;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result};

use super::atomic::{self, Lasting};

/// Opens the file anew each time. `lines` come without their newlines.
pub fn durably(path: &Path, lines: &[String]) -> Result<()> {
    if lines.is_empty() {
        return Ok(());
    }
    if let Some(parent) = path.parent() {
        atomic::make_dir(parent, 0o750, Lasting::PowerCut)?;
    }
    let append = || -> io::Result<()> {
        let mut file =
            OpenOptions::new().read(true).append(true).create(true).mode(0o640).open(path)?;
        let (size, mut last) = (file.metadata()?.len(), [b'\n']);
        if let Some(end) = size.checked_sub(1) {
            file.read_at(&mut last, end)?;
        }
        // A power cut may have left half a line.
        let separator = if last == [b'\n'] { "" } else { "\n" };
        file.write_all(format!("{separator}{}\n", lines.join("\n")).as_bytes())?;
        file.sync_data()?;
        if size == 0 { atomic::sync_parent(path) } else { Ok(()) }
    };
    append().with_context(|| format!("cannot write {}", path.display()))
}

/// Those of `lines` that are at the end of neither the log nor the one rotated before it.
pub fn missing_from(path: &Path, mut lines: Vec<String>) -> Vec<String> {
    let span = 2 * lines.iter().map(|line| line.len() as u64 + 1).sum::<u64>() + 4096;
    for path in [path.to_owned(), atomic::with_suffix(path, ".1")] {
        let mut end = Vec::new();
        let _ = File::open(path).and_then(|mut file| {
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(span)))?;
            file.read_to_end(&mut end)
        });
        let present: HashSet<&[u8]> = end.split(|byte| *byte == b'\n').collect();
        lines.retain(|line| !present.contains(line.as_bytes()));
    }
    lines
}
