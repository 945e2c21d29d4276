//! The wire format in which a hub tells its main controller whether its branches are rescuable.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::alarm::MAX_RELEASE_BYTES;
use crate::label::{Labels, MAX_LABELS, MAX_VALUE_BYTES};
use crate::name::Label;
use crate::text::cut;
use crate::time::{Interval, WallTime};

pub const PATH: &str = "/v1/hub-branches";
const MAX_REASON_BYTES: usize = 1024;
const MAX_VERSION_BYTES: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
pub struct Verdicts {
    /// The longest time until the hub reports these branches again.
    pub interval: Interval,
    pub branches: Vec<Verdict>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Verdict {
    pub branch: Label,
    pub chassis_id: Label,
    pub management_ip: Option<IpAddr>,
    pub labels: Labels,
    pub rescuable: Option<bool>,
    pub reason: Option<String>,
    pub version: String,
    pub last_seen: Option<WallTime>,
    #[serde(default)]
    pub release: Option<String>,
    #[serde(default)]
    pub is_healthy: Option<bool>,
    /// How long ago the branch last checked in. The two controllers' clocks need not agree on this.
    #[serde(default)]
    pub checked_in_ms_ago: Option<u64>,
}

impl Verdicts {
    /// Truncates the texts, since they come from the network and may be of any length.
    pub fn bounded(mut self) -> Self {
        self.branches.retain(|verdict| {
            verdict.labels.len() <= MAX_LABELS
                && verdict.labels.values().all(|value| value.len() <= MAX_VALUE_BYTES)
        });
        for verdict in &mut self.branches {
            cut(&mut verdict.version, MAX_VERSION_BYTES);
            verdict.release.iter_mut().for_each(|release| cut(release, MAX_RELEASE_BYTES));
            verdict.reason.iter_mut().for_each(|reason| cut(reason, MAX_REASON_BYTES));
        }
        self
    }
}
