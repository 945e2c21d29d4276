//! Keeps what an undo replaces or removes.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::entry::Entry;
use super::{DRAFT, MAX_BYTES, MAX_ITEMS, SET_ASIDE, within};
use crate::store::atomic;
use crate::store::atomic::{Draft, Durability, PRIVATE};

/// An added file up to this size is removed even if there is no room for its copy, since it may be
/// the config that has cut the box off. A larger file is taken for data.
const LARGEST_DISPENSABLE: u64 = 1 << 20;

pub struct Rejected<'a> {
    dir: &'a Path,
    /// What may still be copied.
    bytes_left: u64,
    files_left: usize,
    /// The copies were dropped to make room for the old files, and no more are made.
    is_dropped: bool,
    kept: Vec<PathBuf>,
    pub unkept: HashSet<PathBuf>,
    pub set_aside: Vec<PathBuf>,
}

/// No copy of the file can be made, and it is on another file system than the rejected files.
pub struct TooLarge;

impl<'a> Rejected<'a> {
    pub fn new(dir: &'a Path) -> Self {
        Self {
            dir,
            bytes_left: MAX_BYTES,
            files_left: MAX_ITEMS,
            is_dropped: false,
            kept: Vec::new(),
            unkept: HashSet::new(),
            set_aside: Vec::new(),
        }
    }

    /// Keeps a copy of the file. A full or failing disk must not stop an undo, so a small file that
    /// cannot be copied is only added to `unkept`.
    pub fn keep(&mut self, path: &Path, entry: &Entry, present: &Metadata) -> Result<(), TooLarge> {
        let copy = within(self.dir, path);
        let is_worth_keeping =
            (present.is_file() || present.is_symlink()) && !path.ends_with(DRAFT);
        // A copy from before a power cut stands, since the file may be half restored.
        if !is_worth_keeping || copy.symlink_metadata().is_ok() {
            return Ok(());
        }
        let fits = present.len() <= self.bytes_left && self.files_left > 0;
        if fits && !self.is_dropped && self.write_copy(&copy, entry, present).is_ok() {
            self.bytes_left -= present.len();
            self.files_left -= 1;
            self.kept.push(path.to_owned());
        } else if fits && (self.is_dropped || present.len() <= LARGEST_DISPENSABLE) {
            self.unkept.insert(path.to_owned());
        } else {
            // Keep the file as a hard link, which takes no room.
            self.make_parent(&copy).map_err(|_| TooLarge)?;
            fs::hard_link(&entry.path, &copy).map_err(|_| TooLarge)?;
        }
        Ok(())
    }

    /// Gives a file that is too large, and is about to be replaced, a hidden name in its directory.
    pub fn set_aside(&mut self, path: &Path, entry: &Entry) {
        let mut name = OsString::from(".");
        name.push(path.file_name().unwrap_or_default());
        name.push(SET_ASIDE);
        match fs::hard_link(&entry.path, entry.path.with_file_name(&name)) {
            Ok(()) => self.set_aside.push(path.with_file_name(name)),
            Err(_) => _ = self.unkept.insert(path.to_owned()),
        }
    }

    /// Drops the copies of the rejected files, since the old files matter more.
    pub fn make_room(&mut self) {
        for path in self.kept.drain(..) {
            let _ = fs::remove_file(within(self.dir, &path));
            self.unkept.insert(path);
        }
        self.is_dropped = true;
    }

    fn write_copy(&self, copy: &Path, entry: &Entry, present: &Metadata) -> Result<()> {
        let draft = self.make_parent(copy)?.join(DRAFT);
        let draft = if present.is_symlink() {
            Draft::make(draft, |link| symlink(fs::read_link(&entry.path)?, link))
        } else {
            Draft::write(draft, &entry.content()?, PRIVATE, Durability::PowerCut)
        };
        Ok(draft?.commit(copy, Durability::PowerCut)?)
    }

    fn make_parent<'p>(&self, copy: &'p Path) -> Result<&'p Path> {
        let parent = copy.parent().context("no directory")?;
        // A link that was kept earlier must not lead a copy out of the directory.
        ensure!(!parent.ancestors().take_while(|dir| *dir != self.dir).any(Path::is_symlink));
        atomic::make_dir(parent, 0o700, Durability::PowerCut)?;
        Ok(parent)
    }
}
