//! Reaps every child process, including orphans. A process must have only one reaper, because
//! `waitpid(-1)` collects the exit status of any child.

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::rc::Rc;

use anyhow::{Context, Result};
use nix::sys::signal::killpg;
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use vsup_model::failure::Exit;

use crate::sys::{devices, proc};

#[derive(Clone)]
pub struct Reaper(Rc<Shared>);

struct Shared {
    watched: RefCell<HashMap<i32, oneshot::Sender<Exit>>>,
    /// Values to keep alive until a killed process group has exited, keyed by the group's id.
    held: RefCell<HashMap<i32, Box<dyn Any>>>,
    null: File,
    oom_score_adjusted: bool,
}

impl Reaper {
    /// Starts the task that reaps child processes. The task first runs when the caller yields, so
    /// the caller can first adopt an earlier vsup's children without missing their exit status.
    pub fn start() -> Result<Self> {
        nix::sys::prctl::set_child_subreaper(true).context("cannot become a subreaper")?;
        let mut exits = signal(SignalKind::child()).context("cannot watch for SIGCHLD")?;
        let oom_score = std::fs::read_to_string("/proc/self/oom_score_adj").unwrap_or_default();
        let reaper = Self(Rc::new(Shared {
            watched: RefCell::default(),
            held: RefCell::default(),
            null: open_null().context("cannot open /dev/null")?,
            oom_score_adjusted: oom_score.starts_with('-'),
        }));
        let task = reaper.clone();
        tokio::task::spawn_local(async move {
            task.reap();
            while exits.recv().await.is_some() {
                task.reap();
            }
        });
        Ok(reaper)
    }

    pub(super) fn watch(&self, pid: i32) -> oneshot::Receiver<Exit> {
        let (sender, exit) = oneshot::channel();
        self.0.watched.borrow_mut().insert(pid, sender);
        exit
    }

    pub(super) fn hold_for_group(&self, group: i32, held: Box<dyn Any>) {
        self.0.held.borrow_mut().insert(group, held);
    }

    pub(super) fn null(&self) -> &File {
        &self.0.null
    }

    /// Whether vsup has a negative OOM score. If so, children other than vsup's helpers must have
    /// theirs reset.
    pub(super) fn oom_score_adjusted(&self) -> bool {
        self.0.oom_score_adjusted
    }

    fn reap(&self) {
        while let Some((pid, status)) = proc::reap_any() {
            if let Some(watcher) = self.0.watched.borrow_mut().remove(&pid) {
                let _ = watcher.send(Exit::from_wait_status(status));
            }
        }
        self.0.held.borrow_mut().retain(|group, _| killpg(Pid::from_raw(*group), None).is_ok());
    }
}

/// Opens `/dev/null`. If the box's node was deleted, or replaced with a plain file by a `>
/// /dev/null`, opens the device from a thread with a private `/dev`.
fn open_null() -> Result<File> {
    let open = || Ok(File::options().read(true).write(true).open("/dev/null")?);
    if devices::are_sound() {
        return open();
    }
    let opening = std::thread::Builder::new().spawn(move || {
        let _ = devices::mount_own();
        open()
    });
    opening?.join().ok().context("a thread panicked")?
}
