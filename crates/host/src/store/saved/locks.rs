//! The immutable (`chattr +i`) and append-only (`chattr +a`) flags, which stop even root from
//! replacing a file.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Locks {
    immutable: bool,
    append_only: bool,
}

impl Locks {
    /// Reads the file's immutable and append-only flags. Both are false if the file system lacks
    /// them.
    pub fn of(file: &File) -> Self {
        let flags = ioctl_getflags(file).unwrap_or(IFlags::empty());
        Self {
            immutable: flags.contains(IFlags::IMMUTABLE),
            append_only: flags.contains(IFlags::APPEND),
        }
    }

    pub fn apply(self, file: &File) -> io::Result<()> {
        if Self::of(file) == self {
            return Ok(());
        }
        let mut flags = ioctl_getflags(file)?;
        flags.set(IFlags::IMMUTABLE, self.immutable);
        flags.set(IFlags::APPEND, self.append_only);
        Ok(ioctl_setflags(file, flags)?)
    }
}

/// Files whose immutable and append-only flags are cleared until this value is dropped.
#[derive(Default)]
pub struct Unlocked(Vec<(File, Locks)>);

impl Unlocked {
    pub fn add(&mut self, file: File) -> io::Result<()> {
        let locks = Locks::of(&file);
        Locks::default().apply(&file)?;
        self.0.push((file, locks));
        Ok(())
    }
}

impl Drop for Unlocked {
    fn drop(&mut self) {
        for (file, locks) in self.0.iter().rev() {
            if file.metadata().is_ok_and(|metadata| metadata.nlink() > 0) {
                let _ = locks.apply(file);
            }
        }
    }
}
