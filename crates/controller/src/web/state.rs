//! A branch's state in a word, and the filters by state.

use vsup_model::alarm::Alarm;

use crate::report::{Fleet, Listed};

#[derive(Clone, Copy)]
pub struct State {
    pub word: &'static str,
    /// A CSS class, which gives the word a shape as well as a colour.
    pub tone: &'static str,
}

pub struct Filter {
    /// The filter's name in the URL.
    pub key: &'static str,
    pub title: &'static str,
    pub holds: fn(&Fleet, &Listed) -> bool,
}

pub const ATTENTION: Filter =
    Filter { key: "attention", title: "Needs someone", holds: |_, branch| needs_someone(branch) };
pub const NOT_RESCUABLE: Filter = Filter {
    key: "not-rescuable",
    title: "Could not be rescued",
    holds: |fleet, branch| {
        fleet.is_rescuable(branch) == Some(false) || has(branch, Alarm::RescueNotReady)
    },
};
pub const UNPROVEN: Filter = Filter {
    key: "unproven",
    title: "Rescue unproven",
    holds: |fleet, branch| {
        fleet.is_rescuable(branch).is_none() && !has(branch, Alarm::RescueNotReady)
    },
};
pub const MAINTENANCE: Filter = Filter {
    key: "maintenance",
    title: "In maintenance",
    holds: |_, branch| has(branch, Alarm::Maintenance),
};
pub const ACKNOWLEDGED: Filter = Filter {
    key: "acknowledged",
    title: "Acknowledged",
    holds: |_, branch| branch.gravest().is_some_and(|latest| latest.ack.is_some()),
};
pub const FILTERS: &[Filter] = &[
    ATTENTION,
    ACKNOWLEDGED,
    MAINTENANCE,
    Filter { key: "silent", title: "Silent", holds: |_, branch| has(branch, Alarm::Silent) },
    Filter { key: "alarm", title: "With any alarm", holds: |_, branch| branch.gravest().is_some() },
    NOT_RESCUABLE,
    UNPROVEN,
    Filter {
        key: "rescuable",
        title: "Rescuable",
        holds: |fleet, branch| fleet.is_rescuable(branch) == Some(true),
    },
    Filter {
        key: "connected",
        title: "With a tunnel",
        holds: |fleet, branch| fleet.is_connected(branch),
    },
];

impl State {
    pub fn of(fleet: &Fleet, branch: &Listed) -> Self {
        let (word, tone) = match (branch.gravest(), fleet.is_rescuable(branch)) {
            (Some(latest), _) => return Self::of_alarm(&latest.event.alarm),
            (None, Some(true)) => ("Rescuable", "good"),
            (None, Some(false)) => ("Not rescuable", "wary"),
            (None, None) if branch.record.last_seen.is_none() => ("Never seen", "faint"),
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
            Alarm::Unknown(_) => ("Alarm", "wary"),
        };
        Self { word, tone }
    }
}

/// The two alarms that are left out say that a rescue would fail, and have a list of their own.
fn needs_someone(branch: &Listed) -> bool {
    let mut unacknowledged = branch.record.active().filter(|latest| latest.ack.is_none());
    unacknowledged
        .any(|latest| !matches!(latest.event.alarm, Alarm::Silent | Alarm::RescueNotReady))
}

fn has(branch: &Listed, alarm: Alarm) -> bool {
    branch.record.raised(alarm).is_some()
}
