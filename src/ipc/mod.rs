//! The control socket: one line of JSON in, one line of JSON out.

pub mod client;
pub mod server;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

fn socket_path(run_dir: &Path) -> PathBuf {
    run_dir.join("control")
}

pub trait Privileged {
    /// Whether anyone on the machine may ask this.
    fn is_public(&self) -> bool;
}

#[derive(Clone, Debug, Serialize, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    Denied,
    InvalidFile(String),
    Failed(String),
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Denied => out.write_str("permission denied: this needs root, or vsup's own user"),
            Self::InvalidFile(why) | Self::Failed(why) => out.write_str(why),
        }
    }
}

impl std::error::Error for Refusal {}
