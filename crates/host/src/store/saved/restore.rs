//! Restores saved files. A restore can be interrupted at any point, and safely run again.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::entry::{Entry, sha256};
use super::locks::Unlocked;
use super::places::Places;
use super::rejected::Rejected;
use super::{Attributes, DRAFT, Exempt, Item, Kind, Saved, within};
use crate::store::atomic::{Draft, Durability};
use crate::store::{atomic, if_present, read_only};

const MOUNTED_SINCE: &str = "something was mounted or unmounted there, and is left alone";

#[derive(Debug, Default)]
pub struct Restored {
    /// A message for each path that could not be restored, with the reason.
    pub failures: Vec<String>,
    /// Paths added since the save that were not removed, because something is mounted there.
    pub new_mounts: Vec<PathBuf>,
    /// The replaced or removed files of which no copy was kept, for lack of room.
    pub unkept: HashSet<PathBuf>,
    /// The hidden paths of replaced files that were too large to copy, and were therefore kept in
    /// their own directory.
    pub set_aside: Vec<PathBuf>,
}

struct Restorer<'a> {
    saved: &'a Saved,
    exempt: &'a Exempt,
    copies: &'a Path,
    known: HashSet<&'a Path>,
    present_places: Places,
    rejected: Rejected<'a>,
    new_mounts: Vec<PathBuf>,
    failures: Vec<(PathBuf, anyhow::Error)>,
}

impl Saved {
    /// Restores the saved files. Files that it replaces or removes are first kept in `rejected`. If
    /// one file fails, the others are still restored.
    pub fn restore(&self, exempt: &Exempt, copies: &Path, rejected: &Path) -> Result<Restored> {
        let mut restorer = Restorer {
            saved: self,
            exempt,
            copies,
            known: self.items.iter().map(|item| Path::new(&item.path)).collect(),
            present_places: Places::around(&self.roots().collect::<Vec<_>>())?,
            rejected: Rejected::new(rejected),
            new_mounts: Vec::new(),
            failures: Vec::new(),
        };
        restorer.restore_all();
        let read_only_paths: Vec<_> = (restorer.failures.iter())
            .filter(|(_, error)| kind_of(error) == Some(ErrorKind::ReadOnlyFilesystem))
            .map(|(path, _)| path.clone())
            .collect();
        if !read_only_paths.is_empty() {
            read_only::lifted_for(&read_only_paths, || restorer.restore_all())?;
        }
        let describe = |(path, error): &(PathBuf, _)| format!("{}: {error:#}", path.display());
        let unsynced = self.sync().err().map(|error| format!("{error:#}"));
        Ok(Restored {
            failures: restorer.failures.iter().map(describe).chain(unsynced).collect(),
            new_mounts: restorer.new_mounts,
            set_aside: restorer.rejected.hidden_names(),
            unkept: restorer.rejected.unkept,
        })
    }
}

impl Restorer<'_> {
    fn restore_all(&mut self) {
        self.failures.clear();
        self.new_mounts.clear();
        let mut failed: Option<&Path> = None;
        for Item { path, kind } in &self.saved.items {
            let path = Path::new(path);
            if failed.is_some_and(|directory| path.starts_with(directory)) {
                continue;
            }
            let mut restored = self.restore(path, kind);
            while restored.as_ref().is_err_and(is_for_lack_of_room) && self.rejected.make_room() {
                restored = self.restore(path, kind);
            }
            if let Err(error) = restored {
                self.failures.push((path.to_owned(), error));
                failed = Some(path);
            }
        }
    }

    fn restore(&mut self, path: &Path, kind: &Kind) -> Result<()> {
        match kind {
            Kind::Special => Ok(()),
            Kind::Absent => self.remove(path),
            Kind::Directory { attributes, is_mount } => self.directory(path, attributes, *is_mount),
            Kind::Symlink { target, owner } => self.symlink(path, target, *owner),
            Kind::HardLink(first) => self.hard_link(path, Path::new(first)),
            Kind::File { attributes, sha256, inode } => self.file(path, attributes, sha256, *inode),
        }
    }

    fn directory(&mut self, path: &Path, attributes: &Attributes, is_mount: bool) -> Result<()> {
        let entry = self.entry(path)?;
        if !entry.metadata()?.is_some_and(|present| present.is_dir()) {
            let _unlocked = self.make_way(path, &entry)?;
            atomic::remove_if_present(&entry.path)?;
            fs::create_dir(&entry.path)?;
        }
        let directory = entry.open(false)?;
        // Check that the directory is a mount point only if it was one when saved. The earlier
        // check against the mount table is not enough, because a btrfs subvolume is a separate
        // device that the mount table does not list.
        ensure!(entry.is_mount(&directory.metadata()?)? == is_mount, MOUNTED_SINCE);
        for added in entry.children(path)? {
            if !self.known.contains(&*added)
                && !is_special(&added)
                && let Err(error) = self.remove(&added)
            {
                self.failures.push((added, error));
            }
        }
        Ok(attributes.apply(&directory)?)
    }

    fn symlink(&mut self, path: &Path, target: &OsString, owner: (u32, u32)) -> Result<()> {
        let entry = self.entry(path)?;
        if !fs::read_link(&entry.path).is_ok_and(|present| present.as_os_str() == target) {
            let _unlocked = self.make_way(path, &entry)?;
            replace(&entry, |draft| symlink(target, draft))?;
        }
        if entry.metadata()?.map(|link| (link.uid(), link.gid())) != Some(owner) {
            lchown(&entry.path, Some(owner.0), Some(owner.1))?;
        }
        Ok(())
    }

    fn hard_link(&mut self, path: &Path, first_name: &Path) -> Result<()> {
        let entry = self.entry(path)?;
        let first = self.entry(first_name)?;
        let inode = |metadata: Option<Metadata>| metadata.map(|file| (file.dev(), file.ino()));
        if inode(entry.metadata()?) != inode(first.metadata()?) {
            let mut unlocked = self.make_way(path, &entry)?;
            unlocked.add(first.open(false)?)?;
            replace(&entry, |draft| fs::hard_link(&first.path, draft))?;
        }
        Ok(())
    }

    fn file(&mut self, path: &Path, attributes: &Attributes, sum: &str, inode: u64) -> Result<()> {
        let entry = self.entry(path)?;
        // A file that has become a hard link to another is replaced: writing to it would change the
        // content under all of its names.
        let is_own = |file: &Metadata| file.is_file() && (file.nlink() == 1 || file.ino() == inode);
        let present = entry.metadata()?.filter(is_own);
        if present.is_none() || sha256(&entry.content()?) != sum {
            let content = fs::read(within(self.copies, path)).context("its copy is lost")?;
            ensure!(sha256(&content) == sum, "its copy is damaged");
            let _unlocked = self.make_way(path, &entry)?;
            write(&entry, present.as_ref(), &content, &attributes.without_locks())?;
            if let Some(restored) = entry.metadata()? {
                self.rejected.forget_if_overwritten(path, &restored);
            }
        }
        Ok(attributes.apply(&entry.open(false)?)?)
    }

    /// Opens the directory entry of a saved item, recreating any parent directories that the change
    /// removed.
    fn entry(&self, path: &Path) -> Result<Entry> {
        ensure!(self.is_same_place(path), MOUNTED_SINCE);
        let missing: Vec<_> = path.ancestors().skip(1).take_while(|dir| !dir.is_dir()).collect();
        for parent in missing.into_iter().rev() {
            let entry = Entry::at(parent)?;
            let _unlocked = entry.unlock()?;
            fs::create_dir(&entry.path)?;
            if let Some((_, attributes)) = self.saved.parents.iter().find(|(dir, _)| dir == parent)
            {
                attributes.apply(&entry.open(false)?)?;
            }
        }
        Ok(Entry::at(path)?)
    }

    fn is_same_place(&self, path: &Path) -> bool {
        self.saved.places.agree_on(&self.present_places, path)
    }

    /// Prepares for a rename onto `entry`: keeps a copy of the file that is there now, or removes a
    /// directory that is there, which a rename cannot replace.
    fn make_way(&mut self, path: &Path, entry: &Entry) -> Result<Unlocked> {
        if entry.metadata()?.is_some_and(|present| present.is_dir()) {
            self.remove(path)?;
        }
        let unlocked = entry.unlock()?;
        // The saved file must be restored even if the current one cannot be copied, so fall back to
        // giving the current one a hidden name.
        if let Some(present) = entry.metadata()?
            && self.rejected.keep(path, entry, &present).is_err()
        {
            self.rejected.set_aside(path, entry, &present);
        }
        Ok(unlocked)
    }

    /// Removes `path` recursively. Mounts, vsup's own files, and files too large to keep a copy of
    /// are left in place, with their parent directories.
    fn remove(&mut self, path: &Path) -> Result<()> {
        let mut too_large = None;
        let mut pending = vec![(path.to_owned(), false)];
        while let Some((path, was_emptied)) = pending.pop() {
            let Some(entry) = if_present(Entry::at(&path))? else { continue };
            let Some(present) = entry.metadata()? else { continue };
            if self.exempt.has(&path) {
                continue;
            }
            if !self.is_same_place(&path) {
                self.new_mounts.push(path);
                continue;
            }
            let _unlocked = entry.unlock()?;
            if !present.is_dir() {
                match self.rejected.keep(&path, &entry, &present) {
                    Ok(()) => fs::remove_file(&entry.path)?,
                    Err(_) => too_large = Some(path),
                }
                continue;
            }
            match fs::remove_dir(&entry.path) {
                Err(error) if error.kind() != ErrorKind::DirectoryNotEmpty => bail!(error),
                Err(_) if !was_emptied => {
                    let children = entry.children(&path)?;
                    pending.push((path, true));
                    pending.extend(children.into_iter().map(|child| (child, false)));
                }
                Ok(()) | Err(_) => {}
            }
        }
        match too_large {
            Some(file) => bail!("{} is too large to keep a copy of, so it stays", file.display()),
            None => Ok(()),
        }
    }
}

fn kind_of(error: &anyhow::Error) -> Option<ErrorKind> {
    error.downcast_ref().map(io::Error::kind)
}

fn is_for_lack_of_room(error: &anyhow::Error) -> bool {
    matches!(kind_of(error), Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}

fn is_special(path: &Path) -> bool {
    path.symlink_metadata()
        .is_ok_and(|file| !file.is_file() && !file.is_dir() && !file.is_symlink())
}

/// Writes `content` to the file at `entry`, normally by renaming a new file over it. Overwrites the
/// file in place instead if it has other hard links, or if a rename is impossible because the disk
/// is full or the file is a mount point.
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
    // Write a hard-linked file in place. If it cannot be opened for writing, as with a running
    // program, replace it below, so that at least this name gets the saved content.
    if present.is_some_and(|file| file.nlink() > 1)
        && let Ok(file) = entry.open(true)
    {
        return fill(file);
    }
    match (replace(entry, |draft| fill(atomic::create(draft)?)), present) {
        (Err(error), Some(present))
            if error.kind() == ErrorKind::ResourceBusy
                || (matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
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
