//! The wire format of check-ins, a branch's periodic reports to a controller. Later releases may
//! add fields, but must not rename any.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::alarm::{Alarm, MAX_RELEASE_BYTES};
use super::join::PublicKey;
use super::login::{LoginState, MAX_KEYS, Server};
use super::offer::{HeldSnapshot, OfferTag};
use super::snapshot::Identity;
use super::text::cut;
use super::time::Interval;
use crate::config::snapshot_rules::MAX_ENTRIES;
use crate::fallback::{BootCredential, BootRequest, Fallbacks};
use crate::wan::WanReport;

pub const PATH: &str = "/v1/check-ins";
pub const MAX_SERVICES: usize = 64;
const MAX_TEXT_BYTES: usize = 1024;
const MAX_WORD_BYTES: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckIn {
    pub report: HealthReport,
    pub login: Option<Server>,
    /// When and why the branch's last drill (a test of the rescue path) failed, if it did.
    pub failed_drill: Option<String>,
    /// The alarms that were active as of the alarm event that `epoch` and `seq` identify.
    pub alarms: Vec<Alarm>,
    pub epoch: String,
    pub seq: u64,
    /// The id of the last summons (a controller's request to open the tunnel) that the branch has
    /// accepted.
    pub summons: Option<u64>,
    /// The IKE identity in the snapshot that is stored on the branch's disk.
    pub stored_id: Option<Identity>,
    /// True if the branch opened this tunnel only to test a snapshot that a controller offered.
    pub is_trial: bool,
    /// If the box makes its own keys, the one that it would use after a rotation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next_key: Option<PublicKey>,
    /// Set if the box wants a credential for its initramfs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot: Option<BootRequest>,
    /// The tag of an offer that would change nothing on the box.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_offer: Option<OfferTag>,
}

/// The part of a check-in that describes the branch's health. A controller stores the latest one
/// for each branch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HealthReport {
    pub version: String,
    /// The longest time until the branch's next check-in.
    pub interval: Interval,
    /// Whether `interval` is longer than the snapshot's `check_in` on purpose: for a metered WAN's
    /// budget, or to leave time for a standby WAN's turn.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_stretched: bool,
    /// The state of each service. If there are too many, the running ones are left out.
    pub services: BTreeMap<String, String>,
    pub login: LoginState,
    /// Why the drill could not log in to a shell, or why its test alarm was not accepted.
    pub problem: Option<String>,
    /// Why the branch did not keep the last snapshot that a controller offered.
    pub update_problem: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<HeldSnapshot>,
    #[serde(default, skip_serializing_if = "Fallbacks::are_off")]
    pub fallbacks: Fallbacks,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub wans: Vec<WanReport>,
    /// The longest time until the branch's next beat, or until the check-in that stands in for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heartbeat: Option<Interval>,
    /// Why check-ins stand in for the beats.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heartbeat_problem: Option<String>,
    /// The release that the box runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release: Option<String>,
    /// Whether the branch is in normal mode, with its critical services ready and not crashing.
    /// Earlier releases do not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub is_healthy: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Answer {
    pub summons: Option<Summons>,
    /// The snapshot that the controller offers the branch. It is an `Offer`, kept as raw JSON and
    /// parsed separately. If this release cannot parse the offer, the branch can still act on the
    /// summons in the same answer.
    pub snapshot: Option<serde_json::Value>,
    /// The credential for the box's initramfs, if the box has asked and holds another or none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot: Option<Box<BootCredential>>,
    /// The tag by which the answers to beats name this offer. `None` if the offer is not whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fetched: Option<OfferTag>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summons {
    pub id: u64,
    pub seconds: u64,
}

impl HealthReport {
    /// A report that says nothing of services, snapshots or WANs.
    pub fn bare(version: String, interval: Interval, login: LoginState) -> Self {
        Self {
            version,
            interval,
            is_stretched: false,
            services: BTreeMap::new(),
            login,
            problem: None,
            update_problem: None,
            snapshot: None,
            fallbacks: Fallbacks::default(),
            wans: Vec::new(),
            heartbeat: None,
            heartbeat_problem: None,
            release: None,
            is_healthy: None,
        }
    }
}

impl CheckIn {
    /// Truncates the fields, since they come from the network and may be of any length.
    pub fn bounded(mut self) -> Self {
        let HealthReport {
            version,
            services,
            problem,
            update_problem,
            snapshot,
            fallbacks,
            wans,
            heartbeat_problem,
            release,
            ..
        } = &mut self.report;
        let texts = problem.iter_mut().chain(update_problem).chain(&mut self.failed_drill);
        for text in texts.chain(heartbeat_problem).chain(fallbacks.problems_mut()) {
            cut(text, MAX_TEXT_BYTES);
        }
        cut(version, MAX_WORD_BYTES);
        release.iter_mut().for_each(|release| cut(release, MAX_RELEASE_BYTES));
        wans.truncate(MAX_ENTRIES);
        for WanReport { wan, problem, .. } in wans {
            cut(wan, MAX_WORD_BYTES);
            problem.iter_mut().for_each(|text| cut(text, MAX_TEXT_BYTES));
        }
        services.retain(|name, state| name.len().max(state.len()) <= MAX_WORD_BYTES);
        *services = std::mem::take(services).into_iter().take(MAX_SERVICES).collect();
        snapshot.take_if(|held| {
            let keys = held.login_keys.iter().chain(held.addable_keys.iter().flatten());
            held.shorter_wans.len() > MAX_ENTRIES
                || keys.clone().count() > 2 * MAX_KEYS
                || keys.clone().any(|key| key.len() > MAX_WORD_BYTES)
        });
        self
    }
}
