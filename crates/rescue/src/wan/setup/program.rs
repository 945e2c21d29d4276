//! A program that dials a link. It outlives vsup, and what it prints stays in memory.

use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::os::unix::fs::FileExt;
use tokio::time::Instant;
use vsup_host::process::{Child, Identity, Launch, Reaper};
use vsup_model::config::command::Command;
use vsup_model::failure::Exit;
use vsup_model::text::printable;

/// What a program prints beyond this is lost.
const MAX_OUTPUT_BYTES: usize = 64 << 10;
const MAX_LINE_CHARS: usize = 200;
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct Program {
    child: Child,
    pub process: Identity,
    output: Option<Arc<File>>,
}

impl Program {
    pub fn start(reaper: &Reaper, command: &Command, input: &str) -> Result<Self> {
        let mut launch = Launch::helper();
        let output = Arc::new(in_memory(&[0; MAX_OUTPUT_BYTES])?);
        launch.input = Some(Arc::new(in_memory(input.as_bytes())?));
        launch.output = Some(output.clone());
        let (child, executed) = launch.spawn(reaper, command)?;
        let process = child.identity().context("cannot read /proc")?;
        // If the program cannot be run, the reason stands for its output.
        tokio::task::spawn_local({
            let mut output = output.clone();
            async move {
                if let Err(error) = executed.await {
                    let _ = writeln!(output, "{error:#}");
                }
            }
        });
        Ok(Self { child, process, output: Some(output) })
    }

    pub fn adopt(reaper: &Reaper, process: Identity) -> Option<Self> {
        let child = Child::adopt(reaper, &process)?;
        let path = format!("/proc/{}/fd/2", process.pid);
        let is_in_memory =
            fs::read_link(&path).is_ok_and(|link| link.to_string_lossy().starts_with("/memfd:"));
        let output = if is_in_memory { File::open(path).ok().map(Arc::new) } else { None };
        Some(Self { child, process, output })
    }

    /// Safe to cancel.
    pub async fn wait(&mut self) -> Exit {
        self.child.wait().await
    }

    pub fn output(&self) -> String {
        let mut bytes = vec![0; MAX_OUTPUT_BYTES];
        if let Some(output) = &self.output {
            let _ = output.read_exact_at(&mut bytes, 0);
        }
        String::from_utf8_lossy(&bytes).trim_end_matches('\0').into()
    }

    /// The exit with the last line that the program printed.
    pub fn ending(&self, exit: Exit) -> String {
        match self.output().lines().rfind(|line| !line.trim().is_empty()) {
            Some(line) => format!("{exit}: {:.MAX_LINE_CHARS$}", printable(line.trim())),
            None => exit.to_string(),
        }
    }
}

/// A file with these bytes, which cannot grow.
fn in_memory(bytes: &[u8]) -> Result<File> {
    let file =
        File::from(memfd_create("vsup", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
    file.write_all_at(bytes, 0)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_GROW))?;
    Ok(file)
}

/// The last failure of a program, and the growing pause before it is run again.
pub struct Failure {
    pub cause: String,
    at: Instant,
    pause: Duration,
}

impl Failure {
    pub fn after(last: Option<Self>, cause: String) -> Option<Self> {
        let pause = last.map_or(FIRST_PAUSE, |last| (2 * last.pause).min(LONGEST_PAUSE));
        Some(Self { cause, at: Instant::now(), pause })
    }

    pub fn is_recent(&self) -> bool {
        self.at.elapsed() < self.pause
    }

    pub fn is_old(&self) -> bool {
        self.at.elapsed() > 2 * LONGEST_PAUSE
    }
}
