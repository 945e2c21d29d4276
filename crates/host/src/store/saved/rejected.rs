//! Keeps the rejected files: those that an undo replaces or removes when it restores the saved
//! ones.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::entry::Entry;
use super::{DRAFT, MAX_BYTES, MAX_ITEMS, SET_ASIDE, within};
use crate::store::atomic;
use crate::store::atomic::{Draft, Durability, PRIVATE};

/// The largest file that an undo removes or replaces even if there is no room to keep a copy. A
/// small file may be the config that cut the box off, so it must go. A larger file is assumed to be
/// data worth keeping.
const LARGEST_DISPENSABLE: u64 = 1 << 20;

pub struct Rejected<'a> {
    dir: &'a Path,
    /// How many more bytes of files may be copied into `dir`.
    bytes_left: u64,
    files_left: usize,
    /// Whether the copies in `dir` were deleted to make room for the restored files. If so, no more
    /// copies are made.
    is_dropped: bool,
    kept: Vec<PathBuf>,
    pub unkept: HashSet<PathBuf>,
    /// The files that are kept as hard links instead of copies. Maps each file's original path to
    /// the path of its link.
    links: BTreeMap<PathBuf, PathBuf>,
}

/// The error for a file that an undo wants to keep, but can neither copy nor hard-link into the
/// directory of kept files.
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
            links: BTreeMap::new(),
        }
    }

    /// Keeps a copy of a file that the undo is about to replace or remove. A full or failing disk
    /// must not stop an undo, so a small file that cannot be copied is only added to `unkept`.
    pub fn keep(&mut self, path: &Path, entry: &Entry, present: &Metadata) -> Result<(), TooLarge> {
        let copy = within(self.dir, path);
        let is_worth_keeping =
            (present.is_file() || present.is_symlink()) && !path.ends_with(DRAFT);
        // Do not overwrite an existing copy. It comes from an undo that was interrupted, as by a
        // power cut, and the file may since have been half restored.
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
            self.links.insert(path.to_owned(), copy);
        }
        Ok(())
    }

    /// Keeps a file that is about to be replaced and is too large to copy, by hard-linking it under
    /// a hidden name in its own directory.
    pub fn set_aside(&mut self, path: &Path, entry: &Entry, present: &Metadata) {
        let mut name = OsString::from(".");
        name.push(path.file_name().unwrap_or_default());
        // Put the inode number in the name, to avoid a clash with a file that an earlier undo set
        // aside.
        name.push(format!(".{}{SET_ASIDE}", present.ino()));
        match fs::hard_link(&entry.path, entry.path.with_file_name(&name)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                self.unkept.insert(path.to_owned());
            }
            Ok(()) | Err(_) => _ = self.links.insert(path.to_owned(), path.with_file_name(name)),
        }
    }

    /// Returns the hidden paths under which [`Self::set_aside`] has kept files that were too large
    /// to copy.
    pub fn hidden_names(&self) -> Vec<PathBuf> {
        self.links.values().filter(|link| !link.starts_with(self.dir)).cloned().collect()
    }

    /// Removes the hard link that kept the pre-undo file at `path`, if the restore wrote into that
    /// same inode. The link then no longer holds the content that it was meant to keep.
    pub fn forget_if_overwritten(&mut self, path: &Path, restored: &Metadata) {
        let linked = self.links.get(path).and_then(|link| link.symlink_metadata().ok());
        if linked.is_some_and(|file| (file.dev(), file.ino()) == (restored.dev(), restored.ino())) {
            self.drop_link(path);
        }
    }

    /// Frees disk space for the restore by deleting what was kept of the replaced files: all copies
    /// on the first call, then one hard-linked file per call. Returns false once nothing is left to
    /// delete.
    pub fn make_room(&mut self) -> bool {
        if !self.is_dropped {
            self.is_dropped = true;
            for path in self.kept.drain(..) {
                let _ = fs::remove_file(within(self.dir, &path));
                self.unkept.insert(path);
            }
            return true;
        }
        let Some(path) = self.links.keys().next().cloned() else { return false };
        self.drop_link(&path);
        true
    }

    fn drop_link(&mut self, path: &Path) {
        if let Some(link) = self.links.remove(path) {
            let _ = fs::remove_file(link);
            self.unkept.insert(path.to_owned());
        }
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
        // Refuse a parent that is a symlink, so that a symlink kept earlier cannot redirect the
        // copy outside the directory.
        ensure!(!parent.ancestors().take_while(|dir| *dir != self.dir).any(Path::is_symlink));
        atomic::make_dir(parent, 0o700, Durability::PowerCut)?;
        Ok(parent)
    }
}
