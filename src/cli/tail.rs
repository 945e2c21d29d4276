//! Reads a rotated log from its oldest file on, and then whatever is added.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};

use crate::logging::logs::{self, LogFile};
use crate::store::if_present;

pub struct Tail {
    log: LogFile,
    current: Option<File>,
    unfinished: Vec<u8>,
}

impl Tail {
    pub fn new(log: LogFile) -> Self {
        Self { log, current: None, unfinished: Vec::new() }
    }

    /// The whole lines that have come since the last call.
    pub fn new_lines(&mut self) -> Result<Vec<String>> {
        self.catch_up().with_context(|| format!("cannot read {}", self.log.display()))?;
        let end = memchr::memrchr(b'\n', &self.unfinished).map_or(0, |newline| newline + 1);
        let whole: Vec<u8> = self.unfinished.drain(..end).collect();
        Ok(String::from_utf8_lossy(&whole).lines().map(String::from).collect())
    }

    fn catch_up(&mut self) -> std::io::Result<()> {
        let inode = |file: &File| file.metadata().map(|metadata| metadata.ino()).ok();
        // Open the newest first. A rotation meanwhile can then repeat a file, but not skip one.
        let mut newer: Vec<File> = Vec::new();
        for path in logs::generations(&self.log).rev() {
            let Some(file) = if_present(File::open(path))? else { continue };
            if self.current.as_ref().is_some_and(|it| inode(it) == inode(&file)) {
                break;
            }
            if !newer.iter().any(|it| inode(it) == inode(&file)) {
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
