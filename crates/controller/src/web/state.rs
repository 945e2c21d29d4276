//! The short label that the console shows for a branch's state, and the filters that select
//! branches by state.

use vsup_model::alarm::Alarm;

use crate::report::BranchReport;
use crate::store::lists;

#[derive(Clone, Copy)]
pub struct State {
    pub word: &'static str,
    /// The CSS class that gives the state's label its colour and its shape.
    pub tone: &'static str,
}

pub struct Filter {
    /// The filter's name in the URL.
    pub key: &'static str,
    pub title: &'static str,
    pub state: lists::State,
}

pub const FILTERS: &[Filter] = &[
    Filter { key: "attention", title: "Needs someone", state: lists::State::Attention },
    Filter { key: "acknowledged", title: "Acknowledged", state: lists::State::Acknowledged },
    Filter { key: "maintenance", title: "In maintenance", state: lists::State::Maintenance },
    Filter { key: "silent", title: "Silent", state: lists::State::Silent },
    Filter { key: "alarm", title: "With any alarm", state: lists::State::Alarm },
    Filter {
        key: "not-rescuable",
        title: "Could not be rescued",
        state: lists::State::NotRescuable,
    },
    Filter { key: "unproven", title: "Rescue unproven", state: lists::State::Unproven },
    Filter { key: "rescuable", title: "Rescuable", state: lists::State::Rescuable },
    Filter { key: "connected", title: "With a tunnel", state: lists::State::Connected },
];

impl State {
    pub fn of(branch: &BranchReport) -> Self {
        let (word, tone) = match (branch.alarms.first(), branch.rescuable) {
            _ if branch.revoked_at.is_some() => ("Revoked", "faint"),
            (Some(gravest), _) => return Self::of_alarm(gravest),
            (None, Some(true)) => ("Rescuable", "good"),
            (None, Some(false)) => ("Not rescuable", "wary"),
            (None, None) if branch.last_seen.is_none() => ("Never seen", "faint"),
            (None, None) => ("Unproven", "faint"),
        };
        Self { word, tone }
    }

    pub fn of_alarm(alarm: &Alarm) -> Self {
        let (word, tone) = match alarm {
            Alarm::Maintenance => ("In maintenance", "bad"),
            Alarm::RescueFailed => ("Rescue failed", "bad"),
            Alarm::CutOff => ("Cut off", "bad"),
            Alarm::Silent => ("Silent", "wary"),
            Alarm::Duplicate => ("Two boxes", "wary"),
            Alarm::AuthFailed => ("Wrong key", "wary"),
            Alarm::RescueNotReady => ("Rescue not ready", "wary"),
            Alarm::RolledBack => ("Rolled back", "wary"),
            Alarm::WanFailed => ("WAN failed", "wary"),
            Alarm::Unknown(_) => ("Alarm", "wary"),
        };
        Self { word, tone }
    }
}
