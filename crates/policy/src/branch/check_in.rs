//! Check-ins: the branch periodically opens a tunnel to each controller in turn and reports its
//! health. The answer may hold a summons (a request to keep a tunnel open) or a new snapshot. A new
//! snapshot is stored only after a tunnel has been opened with it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_model::config::LoginKeys;
use vsup_model::login::{Login, Trial};
use vsup_model::name::SnapshotName;
use vsup_model::offer::OfferTag;
use vsup_model::route::StepError;
use vsup_model::snapshot::{ControllerKey, Snapshot};
use vsup_model::time::{Interval, Moment};

use super::call::Call;
use super::patience::Patience;
use crate::rounds::{AttemptId, Tunnel, WanChoice};

/// The first check-in after vsup starts is at a random time within this period, so that branches do
/// not all call at once after a regional power cut.
const FIRST_WITHIN: Duration = Duration::from_secs(60);
/// The longest interval that a new box waits after its first check-in, however long the snapshot's
/// `check_in` interval is.
const FIRST_PACE: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CheckIns {
    pub summons: Option<Summoned>,
    /// The check-in interval in use. It at most doubles at each check-in, so it may still be
    /// shorter than the interval that the snapshot's `check_in` sets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pace: Option<Interval>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unstored_login: Option<UnstoredLogin>,
    /// The snapshot update that is being written to disk.
    #[serde(skip)]
    pub storing: Option<Update>,
    #[serde(skip)]
    pub patience: Patience,
    #[serde(skip)]
    pub due: Option<Moment>,
    #[serde(skip)]
    pub cycle: Option<Cycle>,
    /// Whether the last check-in cycle reached no controller.
    #[serde(skip)]
    pub has_missed: bool,
    #[serde(skip)]
    pub update_problem: Option<String>,
    #[serde(skip)]
    pub held_offer: Option<HeldOffer>,
    /// Whether an offer could not be tried, because the tunnel was in use.
    #[serde(skip)]
    pub is_offer_waiting: bool,
}

/// The last offer, if it changed nothing, and what it was compared with.
#[derive(Clone, Debug)]
pub struct HeldOffer {
    pub tag: OfferTag,
    /// The snapshot that the offer was for.
    pub name: SnapshotName,
    pub snapshots: Vec<(SnapshotName, Arc<Snapshot>)>,
    pub login_keys: LoginKeys,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summoned {
    pub id: u64,
    pub controller: ControllerKey,
    /// When the summons (a controller's request to keep a tunnel open) ends. `None` once it has
    /// ended.
    pub until: Option<Moment>,
}

/// Login keys that a controller offered for a snapshot, and that are not stored yet. They apply
/// even if the disk write never succeeds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnstoredLogin {
    pub snapshot: SnapshotName,
    pub login: Option<Login>,
}

#[derive(Clone, Debug)]
pub struct Cycle {
    pub purpose: Purpose,
    /// The controllers that are still to be called, with the present one first.
    pub calls: VecDeque<ControllerKey>,
    pub stage: Stage,
    /// The metered WANs that this cycle may not use.
    pub withheld: Vec<String>,
    /// The WAN that this cycle has yet to prove.
    pub turn: Option<WanTurn>,
    /// The tunnel in which the turn has failed. The next call needs another.
    pub failed_tunnel: Option<AttemptId>,
}

#[derive(Clone, Debug)]
pub struct WanTurn {
    pub wan: String,
    pub failure: Option<String>,
    /// Whether the WAN has failed to reach the controller that is being called.
    pub has_failed_here: bool,
    /// Whether another WAN has reached a controller that this one could not.
    pub is_to_blame: bool,
}

#[derive(Clone, Debug)]
pub enum Purpose {
    Report {
        /// The result of the first call in this cycle that reached a controller.
        reached: Option<Reached>,
        failure: Option<StepError>,
        /// The first login failure of any call in this cycle.
        failed_login: Option<StepError>,
        update: Option<Update>,
    },
    Trial(Update),
}

#[derive(Clone, Debug)]
pub struct Reached {
    pub route: String,
    pub address: std::net::IpAddr,
    pub login: Trial,
    pub fetched: Option<OfferTag>,
}

#[derive(Clone, Debug)]
pub struct Update {
    pub name: SnapshotName,
    pub base: Arc<Snapshot>,
    pub snapshot: Arc<Snapshot>,
    /// The names of the offered WANs, if the update changes the WANs. Its trial must use one.
    pub new_wans: Option<Vec<String>>,
}

#[derive(Clone, Debug)]
pub enum Stage {
    /// The next call has not begun, because a tunnel to another controller may have to close first.
    /// Holds the time at which the wait began.
    Waiting(Moment),
    Calling(Call),
}

impl CheckIns {
    /// The controller that the branch needs a tunnel to now: the one that a check-in is calling, or
    /// else the one that has summoned the branch (asked it to keep a tunnel open).
    pub fn wanted(&self) -> Option<&ControllerKey> {
        let calling = self.cycle.as_ref().filter(|cycle| !matches!(cycle.stage, Stage::Waiting(_)));
        calling.and_then(|cycle| cycle.calls.front()).or(self.summoner())
    }

    /// The controller that the check-in will call next, while that call is waiting for a tunnel to
    /// another controller to close.
    pub fn next_call(&self) -> Option<&ControllerKey> {
        let waiting = self.cycle.as_ref().filter(|cycle| matches!(cycle.stage, Stage::Waiting(_)));
        waiting?.calls.front()
    }

    pub fn summoner(&self) -> Option<&ControllerKey> {
        self.summons
            .as_ref()
            .filter(|summons| summons.until.is_some())
            .map(|summons| &summons.controller)
    }

    pub fn trial(&self) -> Option<&Update> {
        match &self.cycle.as_ref()?.purpose {
            Purpose::Trial(update) => Some(update),
            Purpose::Report { .. } => None,
        }
    }

    /// Returns when the next cycle of check-ins is due. If none is scheduled, or the scheduled one
    /// is more than `interval` away, schedules one at a random time within the next minute.
    pub fn due_at(&mut self, now: Moment, interval: Duration, rng: &mut fastrand::Rng) -> Moment {
        let due = match self.due {
            Some(due) if due <= now + interval => due,
            Some(_) | None => now + interval.min(FIRST_WITHIN).mul_f64(rng.f64()),
        };
        self.due = Some(due);
        due
    }

    /// Schedules the next check-in cycle. The interval at most doubles per cycle. A branch gets new
    /// settings only at a check-in, so a `check_in` set far too long by mistake would otherwise
    /// delay its own correction. With doubling, the branch fetches the correction within about as
    /// long as the mistake had lasted. This one wait is at most `limit`.
    pub fn schedule_next(
        &mut self,
        now: Moment,
        interval: Interval,
        limit: Interval,
        rng: &mut fastrand::Rng,
    ) {
        let longest = match self.pace {
            None => FIRST_PACE,
            Some(Interval(pace)) if self.has_missed => pace,
            Some(Interval(pace)) => pace * 2,
        };
        let pace = interval.0.min(longest);
        self.pace = Some(Interval(pace));
        self.due = Some(now + pace.min(limit.0).mul_f64(0.8 + 0.2 * rng.f64()));
    }

    /// The longest time until the next check-in cycle: the snapshot's `interval`, or less while the
    /// interval in use is still growing towards it.
    pub fn pace(&self, interval: Interval) -> Interval {
        self.pace.map_or(interval, |pace| pace.min(interval))
    }

    pub fn is_stored_as(&self, stored: &Self) -> bool {
        self.summons == stored.summons
            && self.pace == stored.pace
            && self.unstored_login == stored.unstored_login
    }

    pub fn call(&mut self) -> Option<&mut Call> {
        match &mut self.cycle.as_mut()?.stage {
            Stage::Calling(call) => Some(call),
            Stage::Waiting(_) => None,
        }
    }
}

impl Cycle {
    /// Whether the present call may use only the WAN whose turn it is.
    pub fn is_turn(&self) -> bool {
        matches!(self.wans(), WanChoice::Only(_))
    }

    pub fn wans(&self) -> WanChoice {
        match (&self.purpose, &self.turn) {
            (Purpose::Trial(Update { new_wans: Some(names), .. }), _) => {
                WanChoice::AsWritten(names.clone())
            }
            (_, Some(turn)) if !turn.has_failed_here => WanChoice::Only(turn.wan.clone()),
            (_, Some(_) | None) => WanChoice::Except(self.withheld.clone()),
        }
    }

    /// Ends the present call, and returns its controller.
    pub fn end_call(&mut self) -> Option<ControllerKey> {
        if let Some(turn) = &mut self.turn {
            turn.has_failed_here = false;
        }
        self.calls.pop_front()
    }

    /// Whether the check-in's present call can use `tunnel`. The tunnel must lead to the controller
    /// being called and, if a new snapshot is on trial, must have been opened with that snapshot.
    pub fn fits(&self, tunnel: &Tunnel) -> bool {
        let has_keys = match &self.purpose {
            Purpose::Trial(update) => update.snapshot == tunnel.route.snapshot,
            Purpose::Report { .. } => true,
        };
        has_keys
            && self.failed_tunnel != Some(tunnel.id)
            && self.calls.front() == Some(&tunnel.route.controller.key())
    }
}

impl Update {
    /// What is left of an update of the WANs if they stay as they are, unless that is nothing.
    pub fn without_wans(&self) -> Option<Self> {
        self.new_wans.as_ref()?;
        let snapshot = Snapshot { wans: self.base.wans.clone(), ..Snapshot::clone(&self.snapshot) };
        let rest = Self { snapshot: snapshot.into(), new_wans: None, ..self.clone() };
        (rest.snapshot != rest.base).then_some(rest)
    }

    /// Whether the update changes the branch's id or credential. If so, every controller must
    /// accept the new key first, because the old key will be retired.
    pub fn has_new_key(&self) -> bool {
        (&self.base.id, &self.base.credential) != (&self.snapshot.id, &self.snapshot.credential)
    }

    /// The names of the snapshot's parts that the update changes.
    pub fn changes(&self) -> Vec<&'static str> {
        let old = &self.base;
        let new = &self.snapshot;
        let parts = [
            ("name", old.branch != new.branch),
            ("chassis id", old.chassis_id != new.chassis_id),
            ("credential", self.has_new_key()),
            ("controllers", old.controllers != new.controllers),
            ("WANs", old.wans != new.wans),
            ("login keys", old.login != new.login),
            ("check_in", old.check_in != new.check_in),
            ("heartbeat", old.heartbeat != new.heartbeat),
        ];
        parts.into_iter().filter_map(|(part, differs)| differs.then_some(part)).collect()
    }
}
