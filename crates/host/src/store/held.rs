//! Rewrites a daemon's checksummed state files from memory if they are deleted while it runs.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent};
use tokio::sync::watch;
use tokio::task::spawn_local;
use vsup_model::config::dirs::Dirs;

use super::atomic::{Draft, Durability, PRIVATE};
use super::blocking::one_at_a_time;
use super::{atomic, locked, mounts};

/// How long no file must have been deleted before the deleted files are rewritten. A running
/// `rm -r` would fail if a file reappeared.
const QUIET: Duration = Duration::from_millis(200);
const MAX_WAITS: usize = 25;
const RETRY_EVERY: Duration = Duration::from_secs(30);

/// The expected content of each file. It is kept in memory, because an open descriptor would
/// prevent unmounting the disk.
static HELD: Mutex<BTreeMap<PathBuf, Arc<[u8]>>> = Mutex::new(BTreeMap::new());
static RUN_DIR: LazyLock<watch::Sender<()>> = LazyLock::new(Default::default);

pub(super) fn hold(copies: &[PathBuf], bytes: &[u8]) {
    let bytes: Arc<[u8]> = bytes.into();
    locked(&HELD).extend(copies.iter().map(|copy| (copy.clone(), bytes.clone())));
}

pub(super) fn release(copy: &Path) {
    locked(&HELD).remove(copy);
}

/// A channel that fires after a deletion in `RUN_DIR`, so that the owners of locks and sockets can
/// recreate them.
pub fn run_dir_losses() -> watch::Receiver<()> {
    RUN_DIR.subscribe()
}

/// Runs `make_missing` now, and again after each deletion in `RUN_DIR`. A failure of the first run
/// is returned, and later ones are logged.
pub fn keep_in_run_dir(mut make_missing: impl FnMut() -> Result<()> + 'static) -> Result<()> {
    make_missing()?;
    let mut losses = run_dir_losses();
    spawn_local(async move {
        while losses.changed().await.is_ok() {
            if let Err(error) = make_missing() {
                tracing::warn!("{error:#}");
            }
        }
    });
    Ok(())
}

/// Watches the run and state directories, and rewrites from memory any sealed (checksummed) file
/// that is deleted. After a deletion in the state directory, also calls `after_state_loss`, which
/// should rewrite any other files.
pub fn watch(dirs: &Dirs, after_state_loss: impl AsyncFn() -> Result<()> + 'static) {
    let run = dirs.run.clone();
    let state = dirs.state.clone();
    let mode = run.metadata().map(|metadata| metadata.permissions());
    on_deletions(run.clone(), async move || {
        let made = atomic::make_dir(&run, 0o755, Durability::ThisBoot);
        // Restore the directory's mode. Another write may have recreated the directory as private,
        // which would lock services out of their sockets.
        if let Ok(mode) = &mode {
            let _ = std::fs::set_permissions(&run, mode.clone());
        }
        let written = made.and_then(|()| write_back(&run, Durability::ThisBoot));
        RUN_DIR.send_replace(());
        written
    });
    on_deletions(state.clone(), async move || {
        if mounts::missing_for(&state).is_some() {
            return Ok(());
        }
        let state = state.clone();
        let work = move || write_back(&state, Durability::PowerCut);
        let written = one_at_a_time("write back".into(), work).await;
        after_state_loss().await.and(written)
    });
}

fn on_deletions(dir: PathBuf, mend: impl AsyncFn() -> Result<()> + 'static) {
    spawn_local(async move {
        let mut is_due = false;
        loop {
            let watched = async {
                // Start watching before the repair, so that a deletion during the repair is not
                // missed.
                let inotify = arm(&dir)?;
                while is_due && let Err(error) = mend().await {
                    tracing::warn!("{error:#}");
                    let _ = tokio::time::timeout(RETRY_EVERY, deletion(&inotify)).await;
                }
                deletion(&inotify).await
            };
            match watched.await {
                Ok(is_deleted) => is_due = is_deleted,
                Err(error) => return tracing::warn!("cannot watch {}: {error:#}", dir.display()),
            }
        }
    });
}

/// Watches `dir` for deletions. While `dir` is missing, watches its nearest ancestor for it to
/// appear.
fn arm(dir: &Path) -> Result<Inotify> {
    let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
    let gone = AddWatchFlags::IN_DELETE_SELF | AddWatchFlags::IN_MOVE_SELF;
    let mut places = dir.ancestors().map(|place| {
        let own = if place == dir { AddWatchFlags::IN_DELETE } else { AddWatchFlags::IN_CREATE };
        inotify.add_watch(place, own | gone)
    });
    places.find(|added| *added != Err(nix::errno::Errno::ENOENT)).context("no directory")??;
    Ok(inotify)
}

/// Waits for inotify events and for deletions to stop. Returns whether anything was deleted.
async fn deletion(inotify: &Inotify) -> Result<bool> {
    let readable = crate::sys::fd::watch_readable(inotify.as_fd().try_clone_to_owned()?)?;
    let is_loss = |event: &InotifyEvent| {
        let gone =
            AddWatchFlags::IN_DELETE | AddWatchFlags::IN_DELETE_SELF | AddWatchFlags::IN_MOVE_SELF;
        event.mask.intersects(gone)
    };
    let mut is_deleted = false;
    let mut waits = 0;
    loop {
        let mut events: Vec<_> =
            std::iter::from_fn(|| inotify.read_events().ok()).flatten().collect();
        // Ignore events for temporary files, such as the one that a failed write removes.
        events.retain(|event| {
            let name = event.name.as_deref().unwrap_or_default().to_string_lossy();
            ![".new", ".back", "-journal"].iter().any(|ending| name.ends_with(ending))
        });
        if events.iter().any(is_loss) && waits < MAX_WAITS {
            is_deleted = true;
            waits += 1;
            tokio::time::sleep(QUIET).await;
        } else if is_deleted || !events.is_empty() {
            return Ok(is_deleted);
        } else {
            readable.readable().await?.clear_ready();
        }
    }
}

fn write_back(dir: &Path, durability: Durability) -> Result<()> {
    let held = locked(&HELD).clone();
    let lost = held.iter().filter(|(path, _)| path.starts_with(dir) && !path.exists());
    for (path, bytes) in lost {
        if let Some(parent) = path.parent() {
            atomic::make_dir(parent, 0o700, durability)?;
        }
        Draft::write(atomic::with_suffix(path, ".back"), bytes, PRIVATE, durability)
            .and_then(|draft| draft.commit_if_absent(path, durability))
            .with_context(|| format!("cannot write back {}", path.display()))?;
        tracing::warn!("{} was deleted, and is written back", path.display());
    }
    Ok(())
}
