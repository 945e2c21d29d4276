//! Appends what a rescue shell prints to the login's *spool file* in `RUN_DIR`, from which vsup
//! [sends it to the controller](super::reports). A recording that fails never holds the shell up.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use vsup_host::process::helper::Job;
use vsup_host::store::atomic::Durability;
use vsup_host::store::{atomic, locked};
use vsup_host::sys::clock;
use vsup_model::login_report::{CastEvent, CastKind, LoginId, MAX_RECORDING_BYTES};

use super::acceptor::{Acceptor, AcceptorReport};

/// A recording stops when less than this is free in `RUN_DIR`, which the rescue itself needs.
const SPARE_BYTES: u64 = 8 << 20;
/// How long a shell that has ended waits for its last output to be written.
const FINISH_TIMEOUT: Duration = Duration::from_millis(500);

/// What the acceptor tells a login's shells about the recording.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub id: LoginId,
    pub directory: PathBuf,
    /// When the login started, as the time since the box booted.
    pub started: Duration,
    pub acceptor_pid: u32,
}

pub struct Recording {
    started: Duration,
    /// The events for the thread that writes the spool file. `None` ends that thread.
    events: mpsc::Sender<Option<CastEvent>>,
    /// How much text has been queued. Nothing is queued past the size limit of a recording, which
    /// bounds the queue if the disk is frozen.
    queued_bytes: AtomicU64,
    written: Mutex<mpsc::Receiver<()>>,
    settings: Settings,
}

pub fn spool_file(directory: &Path, id: &LoginId) -> PathBuf {
    directory.join(&**id)
}

impl Settings {
    /// Tells vsup why the recording is missing or incomplete.
    pub fn report(&self, error: &anyhow::Error) {
        let reason = format!("{error:#}");
        let report = AcceptorReport::RecordingFailed { id: self.id.clone(), reason };
        Acceptor::report_through(self.acceptor_pid, report);
    }

    fn write(&self, events: &mpsc::Receiver<Option<CastEvent>>) -> Result<()> {
        atomic::make_dir(&self.directory, 0o700, Durability::ThisBoot)?;
        let path = spool_file(&self.directory, &self.id);
        let file = File::options().append(true).create(true).mode(0o600).open(path);
        let mut file = file.context("cannot write to run_dir")?;
        while let Ok(Some(event)) = events.recv() {
            let line = serde_json::to_string(&event)? + "\n";
            if file.metadata()?.len() + line.len() as u64 > MAX_RECORDING_BYTES {
                bail!("it was cut off at {} MiB", MAX_RECORDING_BYTES >> 20);
            }
            let space = nix::sys::statvfs::fstatvfs(&file)?;
            let free_bytes = space.blocks_available().saturating_mul(space.fragment_size());
            ensure!(free_bytes >= SPARE_BYTES, "run_dir is nearly full");
            // Write each line in one call, since several shells of one login share the file.
            file.write_all(line.as_bytes()).context("cannot write to run_dir")?;
        }
        Ok(())
    }
}

impl Recording {
    pub fn start(settings: &Settings) -> Result<Self> {
        let (events, queue) = mpsc::channel();
        let (writing, written) = mpsc::channel();
        let own_settings = settings.clone();
        vsup_host::sys::spawn_thread("recording", move || {
            if let Err(error) = own_settings.write(&queue) {
                own_settings.report(&error);
            }
            drop(writing);
        })?;
        Ok(Self {
            started: settings.started,
            events,
            queued_bytes: 0.into(),
            written: written.into(),
            settings: settings.clone(),
        })
    }

    pub fn add(&self, kind: CastKind, text: String) {
        let queued_before = self.queued_bytes.fetch_add(text.len() as u64, Ordering::Relaxed);
        if queued_before <= MAX_RECORDING_BYTES && !text.is_empty() {
            let elapsed = clock::since_boot().saturating_sub(self.started);
            let seconds = elapsed.as_millis() as f64 / 1000.;
            let _ = self.events.send(Some(CastEvent(seconds, kind, text)));
        }
    }

    pub fn finish(&self) {
        let _ = self.events.send(None);
        let written = locked(&self.written).recv_timeout(FINISH_TIMEOUT);
        if written == Err(mpsc::RecvTimeoutError::Timeout) {
            self.settings.report(&anyhow::anyhow!("run_dir was too slow to take its end"));
        }
    }
}
