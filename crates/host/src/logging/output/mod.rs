//! Captures what services print.
//!
//! A service writes to a FIFO that it also holds open for reading. The FIFO thus always has a
//! reader, so the service gets no SIGPIPE if vsup exits. What the service prints while vsup is down
//! waits in the FIFO for the next vsup process.

mod lines;
mod reader;

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use reader::{Reader, Request, Subscription};
use tokio::sync::mpsc::Receiver;
use vsup_model::journal::{Entry, Kind};

use crate::logging::logs::Logs;
use crate::logging::{LogFile, logs};
use crate::store::atomic;
use crate::store::atomic::Durability;

/// The capacity of the reader thread's request queue. It is enough for every service to start and
/// fail at once.
const QUEUED_REQUESTS: usize = 4096;

pub struct Output {
    fifo_dir: PathBuf,
    log_dir: PathBuf,
    requests: Arc<reader::Inbox>,
    captured: RefCell<HashSet<LogFile>>,
}

/// Waits up to about 50 ms for the reader thread to drain `fifo`, so that a failed process's last
/// output is captured.
pub async fn await_read(fifo: &File) {
    for _ in 0..50 {
        let mut unread = [PollFd::new(fifo.as_fd(), PollFlags::POLLIN)];
        if nix::poll::poll(&mut unread, PollTimeout::ZERO) != Ok(1) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

fn open_to_capture(fifo: &Path) -> std::io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(fifo)
}

impl Output {
    /// Starts the reader thread, which sleeps for `interval` between reads. A longer interval uses
    /// less CPU for occasional lines, but lowers throughput.
    pub fn start(run_dir: &Path, log_dir: &Path, logs: Logs, interval: Duration) -> Result<Self> {
        let wake = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let requests = Arc::new(reader::Inbox { queue: Default::default(), wake });
        let reader = Reader::new(requests.clone(), logs, logs::journal(log_dir))?;
        crate::sys::spawn_thread("log-reader", move || reader.serve(interval))?;
        Ok(Self {
            fifo_dir: run_dir.join("output"),
            log_dir: log_dir.to_owned(),
            requests,
            captured: RefCell::default(),
        })
    }

    /// Opens the FIFO to which the service `name` should write its output. Returns `None` if the
    /// FIFO cannot be opened; the service then still runs, but its output is lost.
    pub fn for_service(&self, name: &str) -> Option<Arc<File>> {
        self.open(name, logs::service_log(&self.log_dir, name))
    }

    /// Resumes capturing the output of a process that an earlier vsup started, if its FIFO has been
    /// deleted, by opening the FIFO through `/proc`. Otherwise the process would block once the
    /// FIFO is full.
    pub fn adopt(&self, name: &str, pid: i32) {
        let deleted = format!("/output/{name} (deleted)");
        let mut descriptors = (1..=2).map(|number| format!("/proc/{pid}/fd/{number}"));
        let found = descriptors.find(|descriptor| {
            std::fs::read_link(descriptor).is_ok_and(|to| to.to_string_lossy().ends_with(&deleted))
        });
        let Some(descriptor) = found else { return };
        if let Ok(source) = open_to_capture(descriptor.as_ref()) {
            self.ask(Request::Capture(source, logs::service_log(&self.log_dir, name)));
        }
    }

    /// The descriptor to which one of vsup's own helper processes writes its output.
    pub fn for_helper(&self, name: &str) -> Option<Arc<File>> {
        self.open(&format!("@{name}"), logs::own_log(&self.log_dir, name))
    }

    /// Returns a channel of the helper's future output lines that match `is_wanted`. A line is
    /// dropped if the channel is full.
    pub fn subscribe(&self, helper: &str, is_wanted: fn(&str) -> bool) -> Receiver<String> {
        let (lines, received) = tokio::sync::mpsc::channel(QUEUED_REQUESTS);
        let log = logs::own_log(&self.log_dir, helper);
        self.ask(Request::Subscribe(Subscription { log, is_wanted, lines }));
        received
    }

    /// Marks the start of a new run, so that the service's next failure report quotes no earlier
    /// output.
    pub fn begin_run(&self, service: &str) {
        let log = logs::service_log(&self.log_dir, service);
        if self.captured.borrow().contains(&log) {
            self.ask(Request::BeginRun(log));
        }
    }

    /// Logs an entry and adds it to the journal. A failure entry gets the service's last output
    /// lines attached.
    pub fn record(&self, entry: Entry) {
        drop(self.record_for_lines(entry));
    }

    /// Records the entry at once, as [`Output::record`] does. If the entry reports a service's
    /// failure, the returned future yields that service's last output lines.
    pub fn record_for_lines(&self, entry: Entry) -> impl Future<Output = Vec<String>> + use<> {
        let (lines, received) = tokio::sync::oneshot::channel();
        match entry.kind {
            Kind::Failure | Kind::Guard => tracing::warn!("{}", entry.text),
            _ => tracing::info!("{}", entry.text),
        }
        let log = entry.service.as_ref().map(|name| logs::service_log(&self.log_dir, name));
        if crate::store::locked(&self.requests.queue).len() < QUEUED_REQUESTS {
            self.ask(Request::Record(entry, log, lines));
        }
        async { received.await.unwrap_or_default() }
    }

    /// Stops reading the FIFOs, and logs what has been read. Unread output stays in the FIFOs.
    pub fn pause(&self, limit: Duration) {
        let (done, paused) = mpsc::sync_channel(1);
        self.ask(Request::Pause(done));
        let _ = paused.recv_timeout(limit);
    }

    pub fn resume(&self) {
        self.ask(Request::Resume);
    }

    fn open(&self, name: &str, log: LogFile) -> Option<Arc<File>> {
        let opened = self.capture(name, log).and_then(|fifo| {
            let file = File::options().read(true).write(true).open(&fifo);
            file.with_context(|| format!("cannot open {}", fifo.display()))
        });
        opened.inspect_err(|error| tracing::warn!("output is lost: {error:#}")).ok().map(Arc::new)
    }

    fn capture(&self, name: &str, log: LogFile) -> Result<PathBuf> {
        let fifo = self.fifo_dir.join(name);
        let present = fifo.metadata().is_ok_and(|meta| meta.file_type().is_fifo());
        if present && self.captured.borrow().contains(&log) {
            return Ok(fifo);
        }
        let context = || format!("cannot create {}", fifo.display());
        if !present {
            atomic::make_dir(&self.fifo_dir, 0o700, Durability::ThisBoot)?;
            atomic::remove_if_present(&fifo).with_context(context)?;
            // Make the FIFO world-writable, so that a service running as any user can reopen
            // /dev/stdout. The directory's mode keeps other users out.
            nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRUSR).with_context(context)?;
            let anyone = std::os::unix::fs::PermissionsExt::from_mode(0o666);
            std::fs::set_permissions(&fifo, anyone).with_context(context)?;
        }
        self.ask(Request::Capture(open_to_capture(&fifo).with_context(context)?, log.clone()));
        self.captured.borrow_mut().insert(log);
        Ok(fifo)
    }

    fn ask(&self, request: Request) {
        crate::store::locked(&self.requests.queue).push(request);
        let _ = self.requests.wake.write(1);
    }
}
