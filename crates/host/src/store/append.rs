//! Appends to a log whose lines must survive a power cut. logrotate may move or empty the log at
//! any time.

use std::collections::HashSet;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::atomic;
use super::atomic::Durability;

/// Appends `lines`, given without newlines, and syncs the file. Reopens the file on each call.
pub fn durably(path: &Path, lines: &[String]) -> Result<()> {
    if lines.is_empty() {
        return Ok(());
    }
    if let Some(parent) = path.parent() {
        atomic::make_dir(parent, 0o750, Durability::PowerCut)?;
    }
    let append = || -> io::Result<()> {
        let mut file =
            OpenOptions::new().read(true).append(true).create(true).mode(0o640).open(path)?;
        let size = file.metadata()?.len();
        let text = lines.join("\n") + "\n";
        let mut end = vec![0; size.min(text.len() as u64) as usize];
        let start = size - end.len() as u64;
        file.read_exact_at(&mut end, start)?;
        // A power cut or a full disk may have left a partial last line. If it is the start of
        // `text`, complete it; otherwise start a new line.
        let half = end.rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
        match text.as_bytes().strip_prefix(half) {
            Some(rest) => file.write_all(rest)?,
            None => file.write_all(format!("\n{text}").as_bytes())?,
        }
        file.sync_data()?;
        if size == 0 { atomic::sync_parent(path) } else { Ok(()) }
    };
    append().with_context(|| format!("cannot write {}", path.display()))
}

/// Retries a failed [`durably`] without duplicating lines: appends only the lines that the earlier
/// try did not write, and then syncs all of them to disk.
pub fn durably_again(path: &Path, lines: Vec<String>) -> Result<()> {
    if lines.is_empty() {
        return Ok(());
    }
    durably(path, &missing_from(path, lines))?;
    for path in with_rotated(path) {
        let context = || format!("cannot write {}", path.display());
        if let Some(file) = super::if_present(File::open(&path)).with_context(context)? {
            file.sync_data().and_then(|()| atomic::sync_parent(&path)).with_context(context)?;
        }
    }
    Ok(())
}

fn with_rotated(path: &Path) -> [PathBuf; 2] {
    [path.to_owned(), atomic::with_suffix(path, ".1")]
}

/// Returns those of `lines` that are not yet near the end of the log, or of its latest rotated
/// file.
fn missing_from(path: &Path, mut lines: Vec<String>) -> Vec<String> {
    let span = 2 * lines.iter().map(|line| line.len() as u64 + 1).sum::<u64>() + 4096;
    for path in with_rotated(path) {
        let mut end = Vec::new();
        let _ = File::open(path).and_then(|mut file| {
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(span)))?;
            file.read_to_end(&mut end)
        });
        let ended = end.split_inclusive(|byte| *byte == b'\n');
        let present: HashSet<&[u8]> = ended.filter_map(|line| line.strip_suffix(b"\n")).collect();
        lines.retain(|line| !present.contains(line.as_bytes()));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wherever_a_write_was_cut_short_each_line_ends_up_there_once() {
        let dir = tempfile::tempdir().unwrap();
        let log = dir.path().join("log");
        let whole = "old\nfirst\nsecond\n";
        for length in "old".len()..=whole.len() {
            std::fs::write(&log, &whole[..length]).unwrap();
            durably_again(&log, vec!["first".into(), "second".into()]).unwrap();
            assert_eq!(std::fs::read_to_string(&log).unwrap(), whole);
        }
    }
}
