//! The control socket: a Unix socket on which a command sends the daemon one line of JSON, and gets
//! one line of JSON back.

pub mod client;
pub mod server;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub fn socket_path(run_dir: &Path) -> PathBuf {
    run_dir.join("control")
}

pub trait Privileged {
    /// The longest request that root may send. Any other user may send 64 KiB.
    const MAX_BYTES: u64 = server::MAX_REQUEST_BYTES;

    /// Whether any local user may send this request.
    fn is_public(&self) -> bool;
}

#[derive(Clone, Debug, Serialize, Deserialize, PartialEq, Eq, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    #[error("permission denied: this needs root, or vsup's own user")]
    Denied,
    #[error("{0}")]
    InvalidFile(String),
    #[error("{0}")]
    Failed(String),
}
