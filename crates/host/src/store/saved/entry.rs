//! A directory entry, accessed through an open descriptor of its directory. A user who swaps the
//! directory for a symlink therefore cannot redirect root's file operations.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use xattr::FileExt;

use super::locks::{Locks, Unlocked};
use super::{Attributes, MAX_BYTES};
use crate::store::if_present;

pub struct Entry {
    directory: File,
    /// The entry's path in the form `/proc/self/fd/N/NAME`, where `N` is the descriptor of
    /// `directory`.
    pub path: PathBuf,
}

impl Entry {
    pub fn at(path: &Path) -> io::Result<Self> {
        let (parent, name) =
            path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let directory = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(parent)?;
        if fs::read_link(through(&directory))? != parent {
            return Err(io::Error::other(format!("{} is now a link", parent.display())));
        }
        Ok(Self { path: through(&directory).join(name), directory })
    }

    pub fn metadata(&self) -> io::Result<Option<Metadata>> {
        if_present(self.path.symlink_metadata())
    }

    pub fn is_mount(&self, metadata: &Metadata) -> io::Result<bool> {
        Ok(self.directory.metadata()?.dev() != metadata.dev())
    }

    pub fn open(&self, writes: bool) -> io::Result<File> {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        File::options().read(true).write(writes).custom_flags(flags).open(&self.path)
    }

    /// Clears the immutable and append-only flags of the entry and its directory, until the result
    /// is dropped.
    pub fn unlock(&self) -> io::Result<Unlocked> {
        let mut unlocked = Unlocked::default();
        unlocked.add(self.directory.try_clone()?)?;
        if self.metadata()?.is_some_and(|present| present.is_file() || present.is_dir()) {
            unlocked.add(self.open(false)?)?;
        }
        Ok(unlocked)
    }

    /// Reads the file's content, up to `MAX_BYTES` plus one byte. The extra byte lets the caller
    /// tell that a file is too large.
    pub fn content(&self) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        self.open(false)?.take(MAX_BYTES + 1).read_to_end(&mut content)?;
        Ok(content)
    }

    /// Lists the children of this entry, which must be a directory, in sorted order. Each name is
    /// joined to `path`, the directory's ordinary path.
    pub fn children(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        let directory = self.open(false)?;
        let names =
            fs::read_dir(through(&directory))?.map(|child| Ok(path.join(child?.file_name())));
        let mut children = names.collect::<io::Result<Vec<_>>>()?;
        children.sort();
        Ok(children)
    }
}

fn through(directory: &File) -> PathBuf {
    format!("/proc/self/fd/{}", directory.as_raw_fd()).into()
}

pub fn sha256(content: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, content))
}

impl Attributes {
    pub fn of(file: &File) -> io::Result<Self> {
        let mut extended = Vec::new();
        // Treat an error as an empty list, because some file systems have no extended attributes.
        for name in file.list_xattr().into_iter().flatten() {
            extended.extend(file.get_xattr(&name)?.map(|value| (name, value)));
        }
        extended.sort();
        let metadata = file.metadata()?;
        Ok(Self {
            owner: (metadata.uid(), metadata.gid()),
            mode: metadata.mode() & 0o7777,
            extended,
            locks: Some(Locks::of(file)),
        })
    }

    /// These attributes without the immutable and append-only flags, which would prevent renaming
    /// the file.
    pub fn without_locks(&self) -> Self {
        Self { locks: Some(Locks::default()), ..self.clone() }
    }

    /// Applies these attributes to `file`. Sets the owner first, because `chown` clears the setuid
    /// bit and the capabilities.
    pub fn apply(&self, file: &File) -> io::Result<()> {
        let locks = self.locks.unwrap_or_else(|| Locks::of(file));
        if Self::of(file)?.without_locks() == self.without_locks() {
            return locks.apply(file);
        }
        Locks::default().apply(file)?;
        std::os::unix::fs::fchown(file, Some(self.owner.0), Some(self.owner.1))?;
        for (name, _) in Self::of(file)?.extended {
            if !self.extended.iter().any(|(saved, _)| *saved == name) {
                file.remove_xattr(name)?;
            }
        }
        for (name, value) in &self.extended {
            file.set_xattr(name, value)?;
        }
        file.set_permissions(Permissions::from_mode(self.mode))?;
        locks.apply(file)
    }
}
