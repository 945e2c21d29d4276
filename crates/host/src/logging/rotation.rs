//! Log rotation. A log is one current file, plus older files with the suffixes `.1`, `.2` and `.3`.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::store::atomic;
use crate::store::atomic::Durability;

pub const OLDER_FILES: usize = 3;

/// Returns the paths of a log's rotated files and of its current file, the oldest first.
pub fn generations(file: &Path) -> impl DoubleEndedIterator<Item = PathBuf> {
    let older = (1..=OLDER_FILES).rev().map(|age| atomic::with_suffix(file, &format!(".{age}")));
    older.chain([file.to_owned()])
}

/// Appends `lines` to the log, leaving in `lines` what could not be written. Reopens the file on
/// each call, so other programs may move it.
pub fn append(
    path: &Path,
    lines: &mut &[u8],
    file_bytes: usize,
    mut rotate: impl FnMut() -> io::Result<()>,
) -> anyhow::Result<()> {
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
        let room = file_bytes.saturating_sub(size as usize).min(lines.len());
        let end = lines.get(..room).and_then(|fitting| memchr::memrchr(b'\n', fitting));
        let end = end.map_or(if size == 0 { lines.len() } else { 0 }, |newline| newline + 1);
        let (now, later) = lines.split_at(end);
        // If the write fails, truncate to the old size, so that no partial line merges with the
        // next.
        file.write_all(now).inspect_err(|_| _ = file.set_len(size))?;
        *lines = later;
        if !later.is_empty() {
            rotate()?;
        }
    }
    Ok(())
}

/// Rotates the log: deletes the file numbered `depth`, and renames each newer file to the next
/// number. Older files are left alone.
pub fn rotate(path: &Path, depth: usize) -> io::Result<()> {
    let files: Vec<PathBuf> = generations(path).skip(OLDER_FILES - depth).collect();
    for (older, newer) in files.iter().zip(files.iter().skip(1)) {
        // Remove the target first, because on ext4 renaming over a file forces a flush to disk.
        atomic::remove_if_present(older)?;
        if newer.exists() {
            fs::rename(newer, older)?;
        }
    }
    Ok(())
}
