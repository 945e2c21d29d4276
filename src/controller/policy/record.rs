//! What a controller knows of one branch.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::model::alarm::{Alarm, AlarmEvent, AlarmState};
use crate::model::check_in::{Report, Summons};
use crate::model::login::{LoginState, Server};
use crate::model::time::{Moment, WallTime};

pub const MAX_UNKNOWN_ALARMS: usize = 16;
/// A check-in proves a branch for this many intervals, and a branch that misses as many is silent.
pub const INTERVALS: u32 = 3;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub(super) alarms: BTreeMap<Alarm, Latest>,
    pub(super) seen: VecDeque<String>,
    pub last_drill: Option<WallTime>,
    /// Of its last check-in or new event.
    pub last_seen: Option<WallTime>,
    /// As last reported. A re-sent event may bring a new host key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub login: Option<Server>,
    pub check_in: Option<(WallTime, Report)>,
    /// Until the branch says that it has taken it.
    pub summons: Option<Summons>,
    /// The controller's own alarms that an operator has cleared, until the branch gets in.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) dismissed: BTreeSet<Alarm>,
    /// It comes from a backup, and the branch has not drilled since.
    pub(super) is_restored: bool,
    /// For each cleared alarm, since when the branch has been re-sending its old raise.
    #[serde(skip)]
    pub(super) repeated_since: BTreeMap<Alarm, Moment>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Latest {
    pub event: AlarmEvent,
    /// When the alarm took this state, by the controller's clock.
    pub since: WallTime,
    /// The consumers have one alarm for many branches in its place.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_withheld: bool,
}

impl Record {
    pub fn active(&self) -> impl Iterator<Item = &Latest> {
        self.alarms.values().filter(|latest| latest.event.state == AlarmState::Raised)
    }

    pub fn raised(&self, alarm: Alarm) -> Option<&Latest> {
        self.alarms.get(&alarm).filter(|latest| latest.event.state == AlarmState::Raised)
    }

    /// A branch cannot grow its record without end, by inventing alarms.
    pub fn has_room_for(&self, alarm: Alarm) -> bool {
        let unknown = self.alarms.keys().filter(|it| matches!(it, Alarm::Unknown(_)));
        !matches!(alarm, Alarm::Unknown(_))
            || self.alarms.contains_key(&alarm)
            || unknown.count() < MAX_UNKNOWN_ALARMS
    }

    pub fn newest(&self) -> Option<&AlarmEvent> {
        self.alarms.values().max_by_key(|latest| latest.since).map(|latest| &latest.event)
    }

    /// Whether a rescue would end in a shell, if that is known, and unless it would, why.
    pub fn rescuable(&self, now: WallTime) -> (Option<bool>, Option<String>) {
        let lost = [Alarm::Silent, Alarm::CutOff].into_iter().find_map(|alarm| self.raised(alarm));
        match (lost, &self.check_in) {
            (Some(lost), _) => (Some(false), Some(lost.event.cause.summary())),
            (None, None) => (None, Some("it has never checked in".into())),
            (None, Some((time, report))) if *time + report.interval.0 * INTERVALS < now => {
                (None, Some(format!("it has not checked in here since {}", time.plain())))
            }
            (None, Some((_, report))) => match report.login {
                LoginState::Proven => (Some(true), None),
                LoginState::Unproven => (None, report.problem.clone()),
                LoginState::Blocked => (Some(false), report.problem.clone()),
            },
        }
    }
}
