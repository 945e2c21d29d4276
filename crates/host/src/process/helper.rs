//! Runs helpers. A helper is vsup's own binary, started as a separate process for one job that must
//! keep running if the supervisor exits.
//!
//! A helper gets its settings as JSON in an environment variable, and reports in lines of JSON
//! through a pipe. The helper holds that pipe open for reading too, so its reports wait there for
//! the next vsup.

use std::fs::File;
use std::io::Write;
use std::marker::PhantomData;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::fcntl::OFlag;
use nix::sys::signal::Signal;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, BufReader, Split};
use tokio::net::unix::pipe;
use vsup_model::config::command::Command;

use super::{Child, Identity, Launch, Reaper};
use crate::sys::proc;

const STOP_GRACE: Duration = Duration::from_secs(1);

pub trait Job: Serialize + DeserializeOwned {
    /// The name of the helper's process, as `ps` shows it.
    const NAME: &str;
    const VARIABLE: &str;
    /// What the helper tells the supervisor. A later release of vsup must be able to read it.
    type Report: Serialize + DeserializeOwned;

    fn run(self) -> impl Future<Output = Result<()>>;

    /// Sends a report from the helper process to the supervisor. Never blocks: if the supervisor
    /// has stopped reading and the pipe is full, the report is lost.
    fn report(report: Self::Report) {
        send(std::io::stderr(), &Ok::<_, String>(report));
    }

    /// Like [`Self::report`], but for a descendant of the helper process `pid`.
    fn report_through(pid: u32, report: Self::Report) {
        let mut options = File::options();
        options.write(true).custom_flags(libc::O_NONBLOCK);
        if let Ok(pipe) = options.open(format!("/proc/{pid}/fd/2")) {
            send(pipe, &Ok::<_, String>(report));
        }
    }

    /// Runs the job if this process was started as its helper, and returns whether it succeeded.
    /// Returns `None` in any other process.
    fn run_if_asked() -> Option<bool> {
        let settings = std::env::var(Self::VARIABLE).ok()?;
        let _ = std::fs::write("/proc/self/comm", Self::NAME);
        let outcome =
            crate::sys::run_daemon(async { serde_json::from_str::<Self>(&settings)?.run().await });
        if let Err(error) = &outcome {
            send(std::io::stderr(), &Err::<(), _>(format!("{error:#}")));
        }
        Some(outcome.is_ok())
    }
}

fn send(mut pipe: impl Write, report: &impl Serialize) {
    if let Ok(json) = serde_json::to_string(report) {
        let _ = pipe.write_all(format!("{json}\n").as_bytes());
    }
}

pub struct Helper<J> {
    child: Child,
    pub process: Identity,
    lines: Split<BufReader<pipe::Receiver>>,
    job: PhantomData<J>,
}

impl<J: Job> Helper<J> {
    pub fn spawn(reaper: &Reaper, job: &J, input: File) -> Result<Self> {
        let (reading, _writing) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        let mut both_ends = File::options();
        both_ends.read(true).write(true).custom_flags(libc::O_NONBLOCK);
        let mut launch = Launch::helper();
        launch.output =
            Some(Arc::new(both_ends.open(format!("/proc/self/fd/{}", reading.as_raw_fd()))?));
        launch.set(J::VARIABLE, &serde_json::to_string(job)?).input = Some(Arc::new(input));
        // Run vsup's own binary as `/proc/self/exe`, which still works after the file on disk has
        // been replaced.
        let (child, _) = launch.spawn(reaper, &Command::new("/proc/self/exe", &[J::NAME]))?;
        let process = child.identity().context("cannot read /proc")?;
        Ok(Self::new(child, process, pipe::Receiver::from_owned_fd(reading)?))
    }

    pub fn adopt(reaper: &Reaper, process: &Identity) -> Option<Self> {
        let child = Child::adopt(reaper, process)?;
        let reports = pipe::OpenOptions::new().open_receiver(format!("/proc/{}/fd/2", process.pid));
        Some(Self::new(child, process.clone(), reports.ok()?))
    }

    fn new(child: Child, process: Identity, reports: pipe::Receiver) -> Self {
        Self { child, process, lines: BufReader::new(reports).split(b'\n'), job: PhantomData }
    }

    /// Waits for the helper's next report. Fails if the helper has ended. Safe to cancel.
    pub async fn next_report(&mut self) -> Result<J::Report> {
        while let Some(line) = self.lines.next_segment().await? {
            match serde_json::from_slice::<Result<_, String>>(&line) {
                Ok(Ok(report)) => return Ok(report),
                Ok(Err(why)) => bail!("{} failed: {why}", J::NAME),
                Err(_) => tracing::warn!("{}: {}", J::NAME, String::from_utf8_lossy(&line)),
            }
        }
        bail!("{} ended: {}", J::NAME, self.child.wait().await)
    }

    /// Suspends the helper with SIGSTOP, so that it starts no more children, and returns its
    /// children.
    pub fn freeze(&mut self) -> Vec<Identity> {
        if !self.child.is_running() {
            return Vec::new();
        }
        self.child.signal(Signal::SIGSTOP);
        proc::children(self.process.pid).into_iter().filter_map(Identity::of).collect()
    }

    pub async fn end(&mut self, signal: Signal) {
        self.child.end(signal, STOP_GRACE).await;
    }
}
