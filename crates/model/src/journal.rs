//! The entries that `vsup events` shows.

use serde::{Deserialize, Serialize};

use super::name::ServiceName;
use super::time::WallTime;

const VERSION: u32 = 1;
/// The maximum bytes of a service's output that are stored with a failure.
pub const LAST_BYTES: usize = 2048;
pub const LAST_LINES: usize = 10;

fn first_version() -> u32 {
    1
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(default = "first_version")]
    pub version: u32,
    pub time: WallTime,
    pub kind: Kind,
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceName>,
    /// What a failed service wrote last.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub last_lines: Vec<String>,
    /// systemd's invocation id for the unit's failed run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub invocation: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Failure,
    Mode,
    Tunnel,
    Alarm,
    Drill,
    Guard,
    Operator,
    Login,
    Change,
    Boot,
}

impl Entry {
    pub fn new(time: WallTime, kind: Kind, text: impl Into<String>) -> Self {
        Self {
            version: VERSION,
            time,
            kind,
            text: text.into(),
            service: None,
            last_lines: Vec::new(),
            invocation: None,
        }
    }

    pub fn about(self, service: &ServiceName) -> Self {
        Self { service: Some(service.clone()), ..self }
    }
}
