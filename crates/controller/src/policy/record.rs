//! What a controller knows of one branch.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::alarm::{Alarm, AlarmEvent, AlarmState};
use vsup_model::check_in::{HealthReport, Summons};
use vsup_model::login::{LoginState, Server};
use vsup_model::route::Carrier;
use vsup_model::snapshot::Identity;
use vsup_model::time::{Interval, WallTime};

pub const MAX_UNKNOWN_ALARMS: usize = 16;
const MAX_SERIES: usize = 32;
/// A check-in proves a branch for this many intervals, and a branch that misses as many is silent.
pub const INTERVALS: u32 = 3;

/// The fields are the columns of `statuses`, but for the first two.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BranchRecord {
    #[serde(skip_serializing)]
    pub alarms: BTreeMap<Alarm, Latest>,
    #[serde(skip_serializing)]
    pub check_in: Option<(WallTime, HealthReport)>,
    /// The ids of the branch's latest events.
    pub seen: VecDeque<String>,
    pub last_drill: Option<WallTime>,
    /// The time of the branch's last check-in or new event.
    pub last_seen: Option<WallTime>,
    /// The rescue login, as last reported. A re-sent event may bring a new host key.
    pub login: Option<Server>,
    /// The branch's latest check-ins, the oldest first.
    pub series: VecDeque<Series>,
    /// A summons that waits until the branch says that it has taken it.
    pub summons: Option<Summons>,
    /// The controller's own alarms that an operator has cleared, until the branch gets in.
    pub dismissed: BTreeSet<Alarm>,
    /// The carrier of the branch's last tunnel.
    pub carrier: Option<Carrier>,
    pub old_key_calls: Option<OldKeyCalls>,
    /// The record comes from a backup, and the branch has not drilled or checked in since.
    pub is_restored: bool,
    /// The time of the branch's last request to any controller, a re-sent event included.
    pub heard_at: WallTime,
    /// The time of the branch's last new tunnel or request.
    pub got_in_at: WallTime,
    /// When the branch's identity last called with a wrong key, unless the branch has got in since.
    pub wrong_key_at: Option<WallTime>,
    /// The instances of vsup that have used the branch's identity, the latest first.
    pub boxes: VecDeque<String>,
    /// The tunnel that the latest of `boxes` used.
    pub last_tunnel: Option<i64>,
    /// When an instance last called again after another had.
    pub box_returned_at: Option<WallTime>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Latest {
    pub event: AlarmEvent,
    /// When the alarm took this state, by the controller's clock.
    pub since: WallTime,
    /// When the event was taken: later than the one that it replaced, whatever the clock said.
    #[serde(default)]
    pub taken: WallTime,
    /// The consumers are not sent this alarm, since they have one for many branches in its place.
    #[serde(default)]
    pub is_withheld: bool,
    /// For a cleared alarm, since when the branch has been re-sending its old raise.
    #[serde(default)]
    pub repeated_since: Option<WallTime>,
    #[serde(default)]
    pub ack: Option<Ack>,
}

/// The withdrawn keys of a branch that still call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OldKeyCalls {
    /// The keys' identities, in the order in which they began to call.
    pub identities: Vec<Identity>,
    pub last_call: WallTime,
    pub stage: OldKeyStage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OldKeyStage {
    #[default]
    Calling,
    /// The branch has got in since, and the alarm has ended.
    Mended,
    /// The key has called again after that, so another box has it. Only silence ends the alarm now.
    SecondBox,
}

/// An operator's note that they are on an alarm. Field names are a contract.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Ack {
    pub who: String,
    #[schemars(with = "String")]
    pub time: WallTime,
    pub note: String,
}

/// A run of check-ins with none missed between them, and all with the same login state.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Series {
    pub first: WallTime,
    pub last: WallTime,
    pub login: LoginState,
}

impl BranchRecord {
    pub fn active(&self) -> impl Iterator<Item = &Latest> {
        self.alarms.values().filter(|latest| latest.event.state == AlarmState::Raised)
    }

    pub fn raised(&self, alarm: Alarm) -> Option<&Latest> {
        self.alarms.get(&alarm).filter(|latest| latest.event.state == AlarmState::Raised)
    }

    /// A branch cannot grow its record without end, by inventing alarms.
    pub fn has_room_for(&self, alarm: Alarm) -> bool {
        let unknown = self.alarms.keys().filter(|known| matches!(known, Alarm::Unknown(_)));
        !matches!(alarm, Alarm::Unknown(_))
            || self.alarms.contains_key(&alarm)
            || unknown.count() < MAX_UNKNOWN_ALARMS
    }

    /// Records a check-in, and returns the report of the one before.
    pub fn note_check_in(&mut self, now: WallTime, report: HealthReport) -> Option<HealthReport> {
        let goes_on = |series: &&mut Series| {
            series.login == report.login && now <= series.last + report.interval.0.mul_f64(1.5)
        };
        match self.series.back_mut().filter(goes_on) {
            Some(series) => series.last = now,
            None => self.series.push_back(Series { first: now, last: now, login: report.login }),
        }
        self.series.drain(..self.series.len().saturating_sub(MAX_SERIES));
        self.check_in.replace((now, report)).map(|(_, before)| before)
    }

    pub fn newest(&self) -> Option<&AlarmEvent> {
        self.alarms.values().max_by_key(|latest| latest.since).map(|latest| &latest.event)
    }

    /// Whether a rescue would end in a shell, if that is known. `interval` is the config's.
    pub fn is_rescuable(&self, now: WallTime, interval: Option<Interval>) -> Option<bool> {
        match (self.lost(), self.recent_check_in(now, interval).map(|report| report.login)) {
            (Some(_), _) | (None, Some(LoginState::Blocked)) => Some(false),
            (None, Some(LoginState::Proven)) => Some(true),
            (None, Some(LoginState::Unproven) | None) => None,
        }
    }

    /// The answer of [`Self::is_rescuable`], with the reason unless that answer is yes.
    pub fn rescuable(
        &self,
        now: WallTime,
        interval: Option<Interval>,
    ) -> (Option<bool>, Option<String>) {
        let why = match (self.lost(), self.recent_check_in(now, interval), &self.check_in) {
            (Some(lost), ..) => Some(lost.event.cause.summary()),
            (None, Some(report), _) => report.problem.clone(),
            (None, None, Some((time, _))) => {
                Some(format!("it has not checked in here since {}", time.plain()))
            }
            (None, None, None) => Some("it has never checked in".into()),
        };
        let is_rescuable = self.is_rescuable(now, interval);
        (is_rescuable, why.filter(|_| is_rescuable != Some(true)))
    }

    /// Whether the branch has an alarm that nobody has acknowledged. Two alarms do not count, because
    /// they only say that a rescue would fail, and the console lists those apart.
    pub fn needs_someone(&self) -> bool {
        let mut unacknowledged = self.active().filter(|latest| latest.ack.is_none());
        unacknowledged
            .any(|latest| !matches!(latest.event.alarm, Alarm::Silent | Alarm::RescueNotReady))
    }

    /// The alarm that says that no controller hears the branch, if one is raised.
    pub fn lost(&self) -> Option<&Latest> {
        [Alarm::Silent, Alarm::CutOff].into_iter().find_map(|alarm| self.raised(alarm))
    }

    /// The last check-in, if it is recent enough to prove the branch. The shorter of the branch's
    /// interval and the config's counts.
    fn recent_check_in(&self, now: WallTime, interval: Option<Interval>) -> Option<&HealthReport> {
        let (time, report) = self.check_in.as_ref()?;
        let interval = interval.map_or(report.interval, |own| own.min(report.interval));
        (now <= *time + interval.0 * INTERVALS).then_some(report)
    }
}
