//! Writes the support bundle as a tar.gz, with limits on its size and on the time spent collecting
//! it. The archive is streamed to its destination, so it needs no temporary disk space.

use std::fs::File;
use std::io;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use flate2::Compression;
use flate2::write::GzEncoder;
use tokio::time::{Instant, timeout};
use vsup_host::sys::clock;

pub const PART_TIMEOUT: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_BYTES: usize = 32 << 20;

pub struct Archive {
    /// The archive being written, or the first write error. Nothing more is collected after an
    /// error.
    tar: io::Result<tar::Builder<GzEncoder<File>>>,
    began: Instant,
    bytes: usize,
    missing: Vec<String>,
}

/// Runs `work` on another thread with a time limit. If a disk hangs, only the part that `work`
/// collects is missing from the support bundle.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let done = timeout(PART_TIMEOUT, tokio::task::spawn_blocking(work)).await;
    done.ok().context("no answer in time")??
}

impl Archive {
    pub fn new(output: File) -> Self {
        let tar = Ok(tar::Builder::new(GzEncoder::new(output, Compression::default())));
        Self { tar, began: Instant::now(), bytes: 0, missing: Vec::new() }
    }

    pub async fn add(&mut self, name: &str, part: impl Future<Output = Result<String>>) {
        let can_add = self.began.elapsed() < TIMEOUT && self.tar.is_ok();
        let part = if can_add { part.await } else { Err(anyhow!("the bundle's time is up")) };
        match part {
            Ok(text) if self.bytes + text.len() <= MAX_BYTES => self.append(name, &text),
            Ok(_) => self.note(format!("{name}: the bundle is full")),
            Err(error) => self.note(format!("{name}: {error:#}")),
        }
    }

    pub fn note(&mut self, missing: String) {
        self.missing.push(missing);
    }

    /// Finishes the archive, and returns a note for each part that could not be collected.
    pub fn finish(mut self) -> io::Result<Vec<String>> {
        let notes: String = self.missing.iter().map(|note| format!("{note}\n")).collect();
        let version = vsup_model::VERSION;
        let time = clock::wall().plain();
        self.append("about", &format!("vsup {version}, {time}\n{notes}"));
        let file = self.tar?.into_inner()?.finish()?;
        if file.metadata()?.is_file() {
            file.sync_all()?;
        }
        Ok(self.missing)
    }

    fn append(&mut self, name: &str, text: &str) {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(clock::wall().unix_seconds().try_into().unwrap_or_default());
        self.bytes += text.len();
        if let Ok(tar) = &mut self.tar
            && let Err(error) =
                tar.append_data(&mut header, format!("vsup-bundle/{name}"), text.as_bytes())
        {
            self.tar = Err(error);
        }
    }
}
