//! Locks that end with the process that holds them.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::fcntl::{FcntlArg, fcntl};

use super::atomic::{self, Durability};
use crate::model::text::fingerprint;

const WHOLE_FILE: libc::flock = libc::flock {
    l_type: libc::F_WRLCK as _,
    l_whence: libc::SEEK_SET as _,
    l_start: 0,
    l_len: 0,
    l_pid: 0,
};

/// Where the lock and the control socket go when `run_dir` is full or read-only. Only root can
/// create anything in `/run`, so a client may trust what it finds there.
pub fn spare_dir(run_dir: &Path) -> PathBuf {
    format!("/run/vsup-spare-{:016x}", fingerprint(run_dir.as_os_str().as_encoded_bytes())).into()
}

/// Does `work` in `run_dir`, or in its spare if the disk has no room or takes no writes.
pub fn in_run_dir<T>(run_dir: &Path, work: impl Fn(&Path) -> Result<T>) -> Result<T> {
    let within =
        |dir: &Path| atomic::make_dir(dir, 0o755, Durability::ThisBoot).and_then(|()| work(dir));
    within(run_dir).or_else(|error| {
        match error.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error) {
            Some(libc::ENOSPC | libc::EDQUOT | libc::EROFS | libc::EIO) => {
                within(&spare_dir(run_dir)).map_err(|_| error)
            }
            _ => Err(error),
        }
    })
}

/// Keeps a second daemon out of `run_dir`. Unlike `flock`, a child does not inherit this lock.
pub fn sole_daemon(run_dir: &Path) -> Result<File> {
    let (taken, path) = in_run_dir(run_dir, |dir| {
        let (path, mut options) = (dir.join("lock"), OpenOptions::new());
        let file = options.write(true).create(true).mode(0o600).open(&path);
        let file = file.with_context(|| format!("cannot lock {}", path.display()))?;
        Ok((fcntl(&file, FcntlArg::F_SETLK(&WHOLE_FILE)).map(|_| file), path))
    })?;
    // The disk may have been in another state when the first daemon started.
    let others = [run_dir.to_owned(), spare_dir(run_dir)].map(|dir| dir.join("lock"));
    // Closing any descriptor of a file would release the lock just taken on it.
    let mut others = others.iter().filter(|other| taken.is_err() || **other != path);
    if let Some(pid) = others.find_map(|other| holder(other)) {
        bail!("vsup is already running in {}, as pid {pid}", run_dir.display());
    }
    taken.with_context(|| format!("cannot lock {}", path.display()))
}

fn holder(path: &Path) -> Option<libc::pid_t> {
    let mut lock = WHOLE_FILE;
    fcntl(File::open(path).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
    (lock.l_type == WHOLE_FILE.l_type).then_some(lock.l_pid)
}

/// Orders the commands that read and write the files of one directory.
pub fn directory(path: &Path) -> Result<File> {
    let context = || format!("cannot open {}", path.display());
    let directory = File::open(path).with_context(context)?;
    let deadline = Instant::now() + Duration::from_secs(15);
    loop {
        match directory.try_lock() {
            Ok(()) => return Ok(directory),
            Err(std::fs::TryLockError::WouldBlock) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5));
            }
            Err(error) => return Err(error).context(format!("cannot lock {}", path.display())),
        }
    }
}
