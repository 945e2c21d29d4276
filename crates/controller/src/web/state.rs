//! A branch's state in a word, and the filters by state.

use vsup_model::alarm::Alarm;

use crate::report::{Fleet, Listed};

#[derive(Clone, Copy)]
pub struct State {
    pub word: &'static str,
    /// A class, which gives it a shape as well as a colour.
    pub tone: &'static str,
}

pub struct Filter {
    /// As in the URL.
    pub key: &'static str,
    pub title: &'static str,
    pub holds: fn(&Fleet, &Listed) -> bool,
}

pub const ATTENTION: Filter =
    Filter { key: "attention", title: "Needs someone", holds: |_, it| needs_someone(it) };
pub const NOT_RESCUABLE: Filter = Filter {
    key: "not-rescuable",
    title: "Could not be rescued",
    holds: |fleet, it| fleet.is_rescuable(it) == Some(false) || has(it, Alarm::RescueNotReady),
};
pub const UNPROVEN: Filter = Filter {
    key: "unproven",
    title: "Rescue unproven",
    holds: |fleet, it| fleet.is_rescuable(it).is_none() && !has(it, Alarm::RescueNotReady),
};
pub const MAINTENANCE: Filter = Filter {
    key: "maintenance",
    title: "In maintenance",
    holds: |_, it| has(it, Alarm::Maintenance),
};
pub const ACKNOWLEDGED: Filter = Filter {
    key: "acknowledged",
    title: "Acknowledged",
    holds: |_, it| it.gravest().is_some_and(|it| it.ack.is_some()),
};
pub const FILTERS: &[Filter] = &[
    ATTENTION,
    ACKNOWLEDGED,
    MAINTENANCE,
    Filter { key: "silent", title: "Silent", holds: |_, it| has(it, Alarm::Silent) },
    Filter { key: "alarm", title: "With any alarm", holds: |_, it| it.gravest().is_some() },
    NOT_RESCUABLE,
    UNPROVEN,
    Filter {
        key: "rescuable",
        title: "Rescuable",
        holds: |fleet, it| fleet.is_rescuable(it) == Some(true),
    },
    Filter { key: "connected", title: "With a tunnel", holds: |fleet, it| fleet.is_connected(it) },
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
    let mut unacknowledged = branch.record.active().filter(|it| it.ack.is_none());
    unacknowledged.any(|it| !matches!(it.event.alarm, Alarm::Silent | Alarm::RescueNotReady))
}

fn has(branch: &Listed, alarm: Alarm) -> bool {
    branch.record.raised(alarm).is_some()
}
