//! Locks that end with the process that holds them.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use super::atomic::{self, Lasting};

/// Keeps a second daemon out of `run_dir`. Unlike `flock`, a child does not inherit this lock.
pub fn sole_daemon(run_dir: &Path) -> Result<File> {
    atomic::make_dir(run_dir, 0o755, Lasting::ThisBoot)?;
    let path = run_dir.join("lock");
    let context = || format!("cannot lock {}", path.display());
    let mut options = OpenOptions::new();
    let file = options.write(true).create(true).mode(0o600).open(&path).with_context(context)?;
    let mut whole = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    match fcntl(&file, FcntlArg::F_SETLK(&whole)) {
        Ok(_) => Ok(file),
        Err(Errno::EAGAIN | Errno::EACCES) => {
            fcntl(&file, FcntlArg::F_GETLK(&mut whole)).with_context(context)?;
            bail!("vsup is already running in {}, as pid {}", run_dir.display(), whole.l_pid)
        }
        Err(error) => Err(error).with_context(context),
    }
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
