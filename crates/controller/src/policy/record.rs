//! What a controller knows of one branch.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use vsup_model::alarm::{Ack, Alarm, AlarmEvent, AlarmState};
use vsup_model::check_in::{HealthReport, Summons};
use vsup_model::login::{LoginState, Server};
use vsup_model::route::Carrier;
use vsup_model::snapshot::Identity;
use vsup_model::time::{Interval, WallTime};

use super::incident::IncidentId;
use super::mute::MuteId;

pub const MAX_UNKNOWN_ALARMS: usize = 16;
const MAX_SERIES: usize = 32;
/// For how many check-in intervals a check-in counts as proof that the branch can be rescued. A
/// branch that misses this many check-ins counts as silent.
pub const INTERVALS: u32 = 3;

/// The stored state of one branch. Each field is a column of the database table `statuses`, except
/// `alarms` and `check_in`, which are stored separately.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BranchRecord {
    #[serde(skip_serializing)]
    pub alarms: BTreeMap<Alarm, Latest>,
    #[serde(skip_serializing)]
    pub check_in: Option<(WallTime, HealthReport)>,
    /// The ids of the branch's latest events, kept to recognise an event that is sent again.
    pub seen: VecDeque<String>,
    pub last_drill: Option<WallTime>,
    /// The time of the branch's last check-in or new event.
    pub last_seen: Option<WallTime>,
    /// The branch's SSH server for rescue logins, as last reported. Even a re-sent event can update
    /// it, for example with a new host key.
    pub login: Option<Server>,
    /// The branch's recent check-ins, grouped into unbroken runs, the oldest first.
    pub series: VecDeque<Series>,
    /// An operator's request that the branch open a tunnel. It is kept until a check-in confirms
    /// that the branch has received it.
    pub summons: Option<Summons>,
    /// When the last summons that was sent to the branch ends.
    pub summoned_until: Option<WallTime>,
    /// The alarms that the controller raised and an operator then cleared. They stay suppressed
    /// until the branch next opens a tunnel or sends a request.
    pub dismissed: BTreeSet<Alarm>,
    /// Whether the branch's last tunnel ran over UDP or TLS.
    pub carrier: Option<Carrier>,
    pub old_key_calls: Option<OldKeyCalls>,
    /// Whether the record was restored from a backup, and no drill or check-in of the branch has
    /// confirmed it since.
    pub is_restored: bool,
    /// The time of the branch's last request to any controller, a re-sent event included.
    pub heard_at: WallTime,
    /// The time of the branch's last new tunnel or request.
    pub got_in_at: WallTime,
    /// When a caller last claimed the branch's identity with a wrong key. Reset to `None` when the
    /// branch opens a tunnel or sends a request.
    pub wrong_key_at: Option<WallTime>,
    /// The instances of vsup that have used the branch's identity, the latest first.
    pub boxes: VecDeque<String>,
    /// The number of the tunnel that carried the branch's latest request.
    pub last_tunnel: Option<i64>,
    /// When a vsup instance in `boxes` last called again after a different one had called. That
    /// shows that two boxes share the branch's identity.
    pub box_returned_at: Option<WallTime>,
    /// The release that the box has last reported, in a check-in or with an alarm.
    pub release: Option<String>,
    /// The addresses and the networks that the box has called from, the latest first.
    pub addresses: VecDeque<IpAddr>,
    pub networks: VecDeque<IpNet>,
    /// The mutes that were made for this branch, other than by its labels.
    pub mutes: BTreeSet<MuteId>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Latest {
    pub event: AlarmEvent,
    /// When the alarm took this state, by the controller's clock.
    pub since: WallTime,
    /// When the controller stored this event. It is always later than the time of the event that
    /// this one replaced, even if the clock has gone back.
    #[serde(default)]
    pub taken: WallTime,
    /// Whether this alarm is kept from consumers, because they get one alarm about many silent
    /// branches in its place.
    #[serde(default)]
    pub is_withheld: bool,
    /// Whether a mute has kept this alarm from every consumer.
    #[serde(default)]
    pub is_muted: bool,
    /// `None` for a cleared alarm.
    #[serde(default)]
    pub incident: Option<IncidentId>,
    /// For a cleared alarm, since when the branch has been re-sending its old raise.
    #[serde(default)]
    pub repeated_since: Option<WallTime>,
    #[serde(default)]
    pub ack: Option<Ack>,
}

/// Tracks callers that still use keys which were withdrawn from this branch.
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
    /// The branch has connected with a valid key since the old key called, so the alarm is cleared.
    Mended,
    /// The old key has called again after the branch connected with a valid one, so a second box
    /// must have it. The alarm now clears only when the old key stops calling.
    SecondBox,
}

/// A run of check-ins with none missed between them, and all with the same login state.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Series {
    pub first: WallTime,
    pub last: WallTime,
    pub login: LoginState,
}

impl Latest {
    pub fn with_ack(&self) -> AlarmEvent {
        AlarmEvent { ack: self.ack.clone(), ..self.event.clone() }
    }
}

impl BranchRecord {
    pub fn active(&self) -> impl Iterator<Item = &Latest> {
        self.alarms.values().filter(|latest| latest.event.state == AlarmState::Raised)
    }

    pub fn raised(&self, alarm: Alarm) -> Option<&Latest> {
        self.alarms.get(&alarm).filter(|latest| latest.event.state == AlarmState::Raised)
    }

    /// Whether the record may store `alarm`. The number of alarms with unknown names is limited, so
    /// that a branch cannot grow its record without end by inventing names.
    pub fn has_room_for(&self, alarm: Alarm) -> bool {
        let unknown = self.alarms.keys().filter(|known| matches!(known, Alarm::Unknown(_)));
        !matches!(alarm, Alarm::Unknown(_))
            || self.alarms.contains_key(&alarm)
            || unknown.count() < MAX_UNKNOWN_ALARMS
    }

    /// Records a check-in, and returns the report of the one before.
    pub fn note_check_in(
        &mut self,
        now: WallTime,
        mut report: HealthReport,
    ) -> Option<HealthReport> {
        // A box forgets its WANs' last shells when vsup restarts.
        for wan in &mut report.wans {
            let known = self.check_in.as_ref().and_then(|(time, last)| {
                let last = last.wans.iter().find(|last| last.wan == wan.wan)?;
                Some(last.shell_seconds_ago?.saturating_add(now.seconds_since(*time)))
            });
            wan.shell_seconds_ago = wan.shell_seconds_ago.or(known);
        }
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

    /// The interval that the last check-in has promised for the beats.
    pub fn heartbeat(&self) -> Option<Interval> {
        self.check_in.as_ref()?.1.heartbeat
    }

    pub fn newest(&self) -> Option<&AlarmEvent> {
        self.alarms.values().max_by_key(|latest| latest.since).map(|latest| &latest.event)
    }

    /// Whether an engineer could log in to the branch in a rescue, or `None` if that is unknown.
    /// `interval` is the check-in interval in the controller's config.
    pub fn is_rescuable(&self, now: WallTime, interval: Option<Interval>) -> Option<bool> {
        match (self.obstacle(), self.recent_check_in(now, interval).map(|report| report.login)) {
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
        let why = match (self.obstacle(), self.recent_check_in(now, interval), &self.check_in) {
            (Some(obstacle), ..) => Some(obstacle.event.cause.summary()),
            (None, Some(report), _) => report.problem.clone(),
            (None, None, Some((time, _))) => {
                Some(format!("it has not checked in here since {}", time.plain()))
            }
            (None, None, None) => Some("it has never checked in".into()),
        };
        let is_rescuable = self.is_rescuable(now, interval);
        (is_rescuable, why.filter(|_| is_rescuable != Some(true)))
    }

    /// Whether the branch has an active alarm that nobody has acknowledged. `Silent` and
    /// `RescueNotReady` do not count: they only say that a rescue would fail, and the console lists
    /// them separately.
    pub fn needs_someone(&self) -> bool {
        let mut unacknowledged = self.active().filter(|latest| latest.ack.is_none());
        unacknowledged
            .any(|latest| !matches!(latest.event.alarm, Alarm::Silent | Alarm::RescueNotReady))
    }

    /// The branch's active `Silent` or `CutOff` alarm, if any. Either means that no controller
    /// hears from the branch.
    pub fn lost(&self) -> Option<&Latest> {
        [Alarm::Silent, Alarm::CutOff].into_iter().find_map(|alarm| self.raised(alarm))
    }

    /// Whether the branch has active alarms, and someone has acknowledged each.
    pub fn is_acknowledged(&self) -> bool {
        self.active().next().is_some() && self.active().all(|latest| latest.ack.is_some())
    }

    /// The active alarm which says that a rescue would fail, if any.
    fn obstacle(&self) -> Option<&Latest> {
        self.lost().or(self.raised(Alarm::RescueNotReady))
    }

    /// The last check-in's report, if it is at most `INTERVALS` check-in intervals old. The
    /// interval is the shorter of the one that the branch reported and the config's `interval`,
    /// unless the branch has stretched its own.
    fn recent_check_in(&self, now: WallTime, interval: Option<Interval>) -> Option<&HealthReport> {
        let (time, report) = self.check_in.as_ref()?;
        let interval = interval
            .filter(|_| !report.is_stretched)
            .map_or(report.interval, |own| own.min(report.interval));
        (now <= *time + interval.0 * INTERVALS).then_some(report)
    }
}
