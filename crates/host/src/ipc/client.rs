//! The client side of the control socket, by which a `vsup` command sends a request to the daemon.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Refusal, socket_path};
use crate::store::lock;

#[derive(Debug, thiserror::Error)]
pub enum Unanswered {
    #[error("vsup is not running: nothing listens on {0}")]
    NotRunning(PathBuf),
    /// The daemon ended, or re-executed, before it answered.
    #[error("vsup is not running: it ended before it answered")]
    HungUp { has_read_request: bool },
}

#[derive(Debug, thiserror::Error)]
#[error("vsup is hung: it gave no answer in {} s", .0.as_secs())]
pub struct Hung(Duration);

pub fn connect(run_dir: &Path) -> io::Result<UnixStream> {
    let connect = |dir: &Path| UnixStream::connect(socket_path(dir));
    connect(run_dir).or_else(|error| connect(&lock::spare_dir(run_dir)).map_err(|_| error))
}

pub fn ask<Answer: DeserializeOwned>(
    run_dir: &Path,
    request: &impl Serialize,
    limit: Duration,
) -> Result<Answer> {
    let exchange = || -> io::Result<Vec<u8>> {
        let mut stream = connect(run_dir)?;
        stream.set_read_timeout(Some(limit))?;
        stream.set_write_timeout(Some(limit))?;
        stream.write_all(&[serde_json::to_vec(request)?, b"\n".into()].concat())?;
        let mut line = Vec::new();
        BufReader::new(stream).read_until(b'\n', &mut line)?;
        Ok(line)
    };
    let line = exchange().map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => Hung(limit).into(),
        _ => explain(error, run_dir),
    })?;
    anyhow::ensure!(line.ends_with(b"\n"), Unanswered::HungUp { has_read_request: true });
    let answer: Result<Answer, Refusal> = serde_json::from_slice(&line)
        .context("cannot read the answer; if vsup was updated, run `vsup upgrade`")?;
    Ok(answer?)
}

/// Says what an error on the control socket of `run_dir` means.
pub fn explain(error: io::Error, run_dir: &Path) -> anyhow::Error {
    let socket = socket_path(run_dir);
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
            Unanswered::NotRunning(socket).into()
        }
        // The kernel resets a Unix socket only if the other end was closed with data unread, so
        // these errors mean that the daemon never read the request.
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
            Unanswered::HungUp { has_read_request: false }.into()
        }
        _ => anyhow!(error).context(format!("cannot use {}", socket.display())),
    }
}
