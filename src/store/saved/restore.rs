//! Puts saved files back. It can be cut off at any point, and run again.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::entry::{Entry, sha256};
use super::{Attributes, Exempt, Item, Kind, MAX_BYTES, MAX_ITEMS, Saved, within};
use crate::store::atomic::{self, Draft, Durability, PRIVATE};
use crate::store::if_present;

const DRAFT: &str = ".vsup-draft";

#[derive(Debug, Default)]
pub struct Restored {
    /// What is not as it was saved, and why.
    pub failures: Vec<String>,
    /// The rejected files that there was no room for.
    pub unkept: HashSet<PathBuf>,
}

struct Restorer<'a> {
    exempt: &'a Exempt,
    copies: &'a Path,
    rejected: &'a Path,
    known: HashSet<&'a Path>,
    parents: &'a [(OsString, Attributes)],
    /// What `rejected` may still take, in bytes and in files.
    room: (u64, usize),
    kept: Vec<PathBuf>,
    outcome: Restored,
}

impl Saved {
    /// What it replaces or removes is first copied to `rejected`. One failure stops no other file.
    pub fn restore(&self, exempt: &Exempt, copies: &Path, rejected: &Path) -> Restored {
        let known = self.items.iter().map(|item| Path::new(&item.path)).collect();
        let (room, outcome) = ((MAX_BYTES, MAX_ITEMS), Restored::default());
        let parents = &self.parents;
        let mut restorer =
            Restorer { exempt, copies, rejected, known, parents, room, kept: Vec::new(), outcome };
        let mut failed: Option<&Path> = None;
        for Item { path, kind } in &self.items {
            let path = Path::new(path);
            if failed.is_some_and(|directory| path.starts_with(directory)) {
                continue;
            }
            let mut restored = restorer.restore(path, kind);
            if restored.as_ref().is_err_and(is_for_lack_of_room) {
                restorer.drop_rejected();
                restored = restorer.restore(path, kind);
            }
            if let Err(error) = restored {
                restorer.fail(path, &error);
                failed = Some(path);
            }
        }
        restorer.outcome.failures.extend(self.sync().err().map(|error| format!("{error:#}")));
        restorer.outcome
    }
}

impl Restorer<'_> {
    fn restore(&mut self, path: &Path, kind: &Kind) -> Result<()> {
        if !matches!(kind, Kind::Absent | Kind::Special) {
            self.make_parents(path)?;
        }
        let Some(entry) = if_present(Entry::at(path))? else { return Ok(()) };
        let present = entry.metadata()?;
        let is = |is_kind: fn(&Metadata) -> bool| present.as_ref().is_some_and(is_kind);
        match kind {
            Kind::Special => Ok(()),
            Kind::Absent => self.remove(path),
            Kind::Directory { attributes, is_mount } => {
                if !is(Metadata::is_dir) {
                    self.remove(path)?;
                    fs::create_dir(&entry.path)?;
                }
                let directory = entry.open(false)?;
                let is_same = entry.is_mount(&directory.metadata()?)? == *is_mount;
                ensure!(is_same, "a file system was mounted or unmounted there");
                for added in entry.children(path)? {
                    if !self.known.contains(&*added) && !is_special(&added) {
                        self.remove(&added).unwrap_or_else(|error| self.fail(&added, &error));
                    }
                }
                Ok(attributes.apply(&directory)?)
            }
            Kind::Symlink { target, owner } => {
                if !fs::read_link(&entry.path).is_ok_and(|it| it.as_os_str() == target) {
                    self.make_way(path, &entry)?;
                    replace(&entry, |draft| symlink(target, draft))?;
                }
                if entry.metadata()?.map(|it| (it.uid(), it.gid())) != Some(*owner) {
                    lchown(&entry.path, Some(owner.0), Some(owner.1))?;
                }
                Ok(())
            }
            Kind::HardLink(first) => {
                let first = Entry::at(Path::new(first))?;
                let inode = |metadata: Option<Metadata>| metadata.map(|it| (it.dev(), it.ino()));
                if inode(present) != inode(first.metadata()?) {
                    self.make_way(path, &entry)?;
                    replace(&entry, |draft| fs::hard_link(&first.path, draft))?;
                }
                Ok(())
            }
            Kind::File { attributes, sha256: sum, inode } => {
                // What is done to another inode would reach all of its names.
                let present =
                    present.filter(|it| it.is_file() && (it.nlink() == 1 || it.ino() == *inode));
                if present.is_some() && sha256(&entry.content()?) == *sum {
                    return Ok(attributes.apply(&entry.open(false)?)?);
                }
                let content = fs::read(within(self.copies, path)).context("its copy is lost")?;
                ensure!(sha256(&content) == *sum, "its copy is damaged");
                self.make_way(path, &entry)?;
                Ok(write(&entry, present.as_ref(), &content, attributes)?)
            }
        }
    }

    fn make_parents(&self, path: &Path) -> Result<()> {
        let missing: Vec<_> = path.ancestors().skip(1).take_while(|it| !it.is_dir()).collect();
        for parent in missing.into_iter().rev() {
            atomic::make_dir(parent, 0o755, Durability::ThisBoot)?;
            if let Some((_, attributes)) = self.parents.iter().find(|it| it.0 == parent) {
                attributes.apply(&Entry::at(parent)?.open(false)?)?;
            }
        }
        Ok(())
    }

    /// The old files matter more than the rejected ones.
    fn drop_rejected(&mut self) {
        let _ = fs::remove_dir_all(self.rejected);
        self.outcome.unkept.extend(self.kept.drain(..));
        self.room = (0, 0);
    }

    /// A rename replaces anything but a directory.
    fn make_way(&mut self, path: &Path, entry: &Entry) -> Result<()> {
        match entry.metadata()? {
            Some(present) if present.is_dir() => return self.remove(path),
            Some(present) => self.keep(path, entry, &present),
            None => {}
        }
        Ok(())
    }

    fn remove(&mut self, path: &Path) -> Result<()> {
        let mut pending = vec![(path.to_owned(), false)];
        while let Some((path, was_emptied)) = pending.pop() {
            let entry = Entry::at(&path)?;
            match entry.metadata()?.filter(|_| !self.exempt.has(&path)) {
                None => {}
                // This fails on a mount point, and so nothing on that file system is removed.
                Some(present) if present.is_dir() => match fs::remove_dir(&entry.path) {
                    Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty && !was_emptied => {
                        let children = entry.children(&path)?;
                        pending.push((path, true));
                        pending.extend(children.into_iter().map(|child| (child, false)));
                    }
                    removed => removed?,
                },
                Some(present) => {
                    self.keep(&path, &entry, &present);
                    fs::remove_file(&entry.path)?;
                }
            }
        }
        Ok(())
    }

    /// A copy from before a power cut stands, since the file may be half restored.
    fn keep(&mut self, path: &Path, entry: &Entry, present: &Metadata) {
        let copy = within(self.rejected, path);
        let is_worth_keeping =
            (present.is_file() || present.is_symlink()) && !path.ends_with(DRAFT);
        if !is_worth_keeping || copy.symlink_metadata().is_ok() {
            return;
        }
        let left = self.room.0.checked_sub(present.len()).zip(self.room.1.checked_sub(1));
        let write = || -> Result<()> {
            let parent = copy.parent().context("no directory")?;
            // A link that was kept earlier must not lead a copy out of the directory.
            ensure!(
                !parent.ancestors().take_while(|it| *it != self.rejected).any(Path::is_symlink)
            );
            atomic::make_dir(parent, 0o700, Durability::PowerCut)?;
            let draft = parent.join(DRAFT);
            let draft = match present.is_symlink() {
                true => Draft::make(draft, |it| symlink(fs::read_link(&entry.path)?, it)),
                false => Draft::write(draft, &entry.content()?, PRIVATE, Durability::PowerCut),
            };
            Ok(draft?.commit(&copy, Durability::PowerCut)?)
        };
        match left.filter(|_| write().is_ok()) {
            Some(left) => {
                self.room = left;
                self.kept.push(path.to_owned());
            }
            None => _ = self.outcome.unkept.insert(path.to_owned()),
        }
    }

    fn fail(&mut self, path: &Path, error: &anyhow::Error) {
        self.outcome.failures.push(format!("{}: {error:#}", path.display()));
    }
}

fn is_for_lack_of_room(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    matches!(kind, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}

fn is_special(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|it| !it.is_file() && !it.is_dir() && !it.is_symlink())
}

/// It writes in place where the file has other names, or cannot be replaced: on a full disk, or at
/// a mount point.
fn write(
    entry: &Entry,
    present: Option<&Metadata>,
    content: &[u8],
    attributes: &Attributes,
) -> io::Result<()> {
    let fill = |mut file: File| {
        file.write_all(content)?;
        file.set_len(content.len() as u64)?;
        attributes.apply(&file)?;
        file.sync_all()
    };
    if present.is_some_and(|it| it.nlink() > 1) {
        return fill(entry.open(true)?);
    }
    match (replace(entry, |draft| fill(atomic::create(draft)?)), present) {
        (Err(error), Some(present))
            if error.kind() == ErrorKind::ResourceBusy
                || (error.kind() == ErrorKind::StorageFull
                    && present.blocks() * 512 >= content.len() as u64) =>
        {
            fill(entry.open(true)?)
        }
        (replaced, _) => replaced,
    }
}

fn replace(entry: &Entry, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let draft: PathBuf = entry.path.with_file_name(DRAFT);
    Draft::make(draft, make)?.commit(&entry.path, Durability::ThisBoot)
}
