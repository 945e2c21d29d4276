//! Reads a log from its oldest line on, and then follows the lines that are added. Also reads the
//! staging files in `RUN_DIR`, where lines wait until they can be written to the disk.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use vsup_host::logging::{LogFile, rotation, staging};
use vsup_host::store::if_present;
use vsup_model::config::dirs::Dirs;
use vsup_model::text::fingerprint;

const REMEMBERED_LINES: usize = 200_000;

pub struct Tail {
    on_disk: Files,
    staged: [Files; 2],
    /// For each line's hash, how often the line was read from the log on the disk, minus how often
    /// it was read from the staging files in `RUN_DIR`. A line can appear first in a staging file
    /// and then on the disk, and this count keeps it from being returned twice.
    balance: HashMap<u64, i64>,
}

struct Files {
    log: PathBuf,
    current: Option<File>,
    unfinished: Vec<u8>,
}

impl Tail {
    pub fn new(dirs: &Dirs, log: LogFile) -> Self {
        let files = |log| Files { log, current: None, unfinished: Vec::new() };
        let staged = staging::places(dirs, &log).map(files);
        Self { on_disk: files(log.to_path_buf()), staged, balance: HashMap::new() }
    }

    /// Returns the complete lines added since the last call. A line that first waits in `RUN_DIR`
    /// and later moves to the log on the disk is returned only once.
    pub fn new_lines(&mut self) -> Result<Vec<String>> {
        if self.balance.len() > REMEMBERED_LINES {
            self.balance.clear();
        }
        // Read the lines that wait in `RUN_DIR` before the log on the disk. In the other order, a
        // line that moved to the disk between the two reads would be missed by both.
        let staged: Vec<_> = self.staged.iter_mut().flat_map(Files::new_lines).flatten().collect();
        let on_disk = self.on_disk.new_lines()?;
        let mut new_lines = Vec::new();
        for (lines, side) in [(on_disk, 1), (staged, -1)] {
            for line in lines {
                let balance = self.balance.entry(fingerprint(&line)).or_default();
                *balance += side;
                // Skip a line that moves the balance towards zero: it was already read from the
                // other source (the disk or the staging files).
                if balance.signum() == side {
                    new_lines.push(line);
                }
            }
        }
        Ok(new_lines)
    }
}

impl Files {
    fn new_lines(&mut self) -> Result<Vec<String>> {
        self.catch_up().with_context(|| format!("cannot read {}", self.log.display()))?;
        let end = memchr::memrchr(b'\n', &self.unfinished).map_or(0, |newline| newline + 1);
        let whole: Vec<u8> = self.unfinished.drain(..end).collect();
        Ok(String::from_utf8_lossy(&whole).lines().map(String::from).collect())
    }

    fn catch_up(&mut self) -> std::io::Result<()> {
        let inode = |file: &File| file.metadata().map(|metadata| metadata.ino()).ok();
        // Open the log's files from newest to oldest. If the log is rotated meanwhile, this order
        // may meet the same file twice, which is detected below, but never skips one.
        let mut newer: Vec<File> = Vec::new();
        for path in rotation::generations(&self.log).rev() {
            let Some(file) = if_present(File::open(path))? else { continue };
            if self.current.as_ref().is_some_and(|current| inode(current) == inode(&file)) {
                break;
            }
            if !newer.iter().any(|opened| inode(opened) == inode(&file)) {
                newer.push(file);
            }
        }
        for mut file in self.current.take().into_iter().chain(newer.into_iter().rev()) {
            file.read_to_end(&mut self.unfinished)?;
            self.current = Some(file);
        }
        Ok(())
    }
}
