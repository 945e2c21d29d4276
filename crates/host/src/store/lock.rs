//! File locks that the kernel releases when the process that holds them ends.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::fcntl::{FcntlArg, fcntl};
use vsup_model::text::fingerprint;

use super::atomic::Durability;
use super::{atomic, held};
use crate::sys::proc;

const WHOLE_FILE: libc::flock = libc::flock {
    l_type: libc::F_WRLCK as _,
    l_whence: libc::SEEK_SET as _,
    l_start: 0,
    l_len: 0,
    l_pid: 0,
};

/// Returns the spare run directory: a second place for the lock and the control socket, since
/// `run_dir` may be full, read-only or deleted. Only root can create anything in `/run`, so a
/// client may trust what it finds there.
pub fn spare_dir(run_dir: &Path) -> PathBuf {
    format!("/run/vsup-spare-{:016x}", fingerprint(run_dir.as_os_str().as_encoded_bytes())).into()
}

pub fn with_spare(run_dir: &Path) -> [PathBuf; 2] {
    [run_dir.to_owned(), spare_dir(run_dir)]
}

/// Runs `work` once for `run_dir` and once for its spare, the fallback directory in `/run`. If
/// `run_dir` is full or unwritable, it is enough that `work` succeeds for the spare.
pub fn in_run_dirs(run_dir: &Path, mut work: impl FnMut(&Path) -> Result<()>) -> Result<()> {
    let mut within =
        |dir: &Path| atomic::make_dir(dir, 0o755, Durability::ThisBoot).and_then(|()| work(dir));
    let Err(error) = within(run_dir) else {
        let _ = within(&spare_dir(run_dir));
        return Ok(());
    };
    match error.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error) {
        Some(libc::ENOSPC | libc::EDQUOT | libc::EROFS | libc::EIO) => {
            within(&spare_dir(run_dir)).map_err(|_| error)
        }
        _ => Err(error),
    }
}

/// Locks `run_dir` against a second daemon for as long as this process runs. Children do not
/// inherit this lock, as they would a `flock`.
pub fn sole_daemon(run_dir: &Path) -> Result<()> {
    let run_dir = run_dir.to_owned();
    let mut locks = BTreeMap::new();
    held::keep_in_run_dir(move || take_missing(&run_dir, &mut locks))
}

fn take_missing(run_dir: &Path, locks: &mut BTreeMap<PathBuf, File>) -> Result<()> {
    let inode = |metadata: io::Result<Metadata>| metadata.ok().map(|file| (file.dev(), file.ino()));
    locks.retain(|path, file| inode(path.metadata()) == inode(file.metadata()));
    let paths = with_spare(run_dir).map(|dir| dir.join("lock"));
    let ensure_free = |locks: &BTreeMap<PathBuf, File>| {
        // Skip the files that this process has locked. Checking one opens and closes it, and
        // closing any descriptor of a file releases the lock.
        for path in paths.iter().filter(|path| !locks.contains_key(*path)) {
            match holder(path) {
                // The holder is exiting, so remove its lock file. A killed daemon keeps its lock
                // while one of its threads is stuck on a frozen disk.
                Some(pid) if proc::stat(pid).is_some_and(|stat| stat.exiting) => {
                    _ = fs::remove_file(path)
                }
                Some(pid) => {
                    bail!("vsup is already running in {}, as pid {pid}", run_dir.display())
                }
                None => {}
            }
        }
        Ok(())
    };
    ensure_free(locks)?;
    let taken = in_run_dirs(run_dir, |dir| {
        if let Entry::Vacant(place) = locks.entry(dir.join("lock")) {
            let lock = || -> io::Result<File> {
                let file = File::options()
                    .write(true)
                    .create(true)
                    .truncate(false)
                    .mode(0o600)
                    .open(place.key())?;
                fcntl(&file, FcntlArg::F_SETLK(&WHOLE_FILE))?;
                Ok(file)
            };
            let file = lock().with_context(|| format!("cannot lock {}", place.key().display()))?;
            place.insert(file);
        }
        Ok(())
    });
    // Check again that no other process holds either lock file, since another daemon may have
    // started at the same moment.
    ensure_free(locks).and(taken)
}

fn holder(path: &Path) -> Option<libc::pid_t> {
    let mut lock = WHOLE_FILE;
    fcntl(File::open(path).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
    (lock.l_type == WHOLE_FILE.l_type).then_some(lock.l_pid)
}

/// Takes another program's lock file, as that program would. `None` if some process has it.
pub fn try_file(path: &Path) -> io::Result<Option<File>> {
    let file = File::options().write(true).open(path)?;
    Ok(fcntl(&file, FcntlArg::F_SETLK(&WHOLE_FILE)).ok().map(|_| file))
}

/// Locks a directory, to serialise the commands that read and write its files. Waits up to 15 s for
/// the lock.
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
