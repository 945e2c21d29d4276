//! The control socket: one line of JSON in, one line of JSON out.

pub mod client;
pub mod server;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::model::status::TunnelStatus;
use crate::policy::Order;
use crate::tunnel::charon::EspIn;
use crate::tunnel::sa::Sa;

fn socket_path(run_dir: &Path) -> PathBuf {
    run_dir.join("control")
}

/// What a branch's supervisor answers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    Tunnel,
    Reload,
    Upgrade,
    ReadSnapshots,
    Order(Order),
}

pub trait Privileged {
    /// Whether anyone on the machine may ask this.
    fn is_public(&self) -> bool;
}

impl Privileged for Request {
    fn is_public(&self) -> bool {
        *self == Self::Status
    }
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

/// The answer to [`Request::Reload`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reloaded {
    pub added: Vec<String>,
    pub restarted: Vec<String>,
    pub removed: Vec<String>,
    pub warnings: Vec<String>,
}

/// The answer to [`Request::Tunnel`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TunnelReport {
    #[serde(flatten)]
    pub status: TunnelStatus,
    pub esp: Option<EspIn>,
    pub charon_pid: Option<i32>,
    pub sa: Option<Sa>,
}
